"""A user's table, read a column at a time."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mfshrink._checks import first_position, real_array
from mfshrink._frames import column_names, in_memory, is_a, is_frame, is_table, wrapped
from mfshrink._types import Array
from mfshrink.labels import Axis, axis_of, check_same_order
from mfshrink.parallel.threads import side_by_side, thread_limit, threads_for
from mfshrink.structures.additive.levels import Levels
from mfshrink.structures.series.abscissa import Abscissa, as_points

Names = tuple[Hashable, ...]


class Table:
    """A frame, a mapping of columns, or an array whose columns are named 0, 1, 2, ...

    Rows that are `dropped` have weight 0. They add no level and no range, and may lack numbers.
    """

    def __init__(self, data: Any, dropped: Array | None = None) -> None:
        data = in_memory(data)
        if is_table(data):
            self.names = list(column_names(data))
        elif isinstance(data, Mapping):
            self.names = list(data)
        elif (data := data if np.ma.isMaskedArray(data) else np.asarray(data)).dtype.names:
            self.names = list(data.dtype.names)
        elif data.ndim == 2:
            data, self.names = data.T, list(range(data.shape[1]))
        else:
            raise TypeError(
                "the table must be a frame, a mapping of columns or an array with 2 axes, "
                f"not of shape {data.shape}"
            )
        self.data, self.dropped = data, dropped
        self.length: int | None = len(data) if is_table(data) else None
        self.rows: Axis | None = axis_of(data, 0) if is_table(data) else None
        self.incomplete: Array | None = None  # the dropped rows that have lacked a number
        self._columns: dict[Hashable, Any] = {}
        self._numbers: dict[Hashable, Array] = {}
        self._levels: dict[Names, tuple[Levels, Array]] = {}

    def entry(self, name: Hashable) -> Any:
        """What the table holds under this name, as it is."""
        if (count := self.names.count(name)) != 1:
            shown = ", ".join(map(repr, self.names[:12])) + ", ..." * (len(self.names) > 12)
            raise ValueError(
                f"the table has {count or 'no'} column{'s' * (count > 1)} named {name!r}: "
                f"its columns are {shown}"
            )
        return self.data[name]

    def check_length(self, length: int, what: str) -> None:
        if self.length not in (None, length):
            raise ValueError(f"{what} has {length} rows, but the table has {self.length}")
        self.length = length

    def survey(self, numeric: list[Hashable], level_sets: list[Names]) -> None:
        """Make ready for questions about these columns."""
        for name in [*numeric, *(name for names in level_sets for name in names)]:
            self.column(name)

    def find_levels(self, level_sets: list[Names]) -> None:
        """Of all these sets of surveyed columns, side by side."""
        with thread_limit(threads_for(20 * self.n_rows * len(level_sets))):
            side_by_side([partial(self.levels, names) for names in level_sets])

    def column(self, name: Hashable) -> Any:
        if name not in self._columns:
            column = in_memory(self.entry(name))
            if not is_table(self.data):
                column = self._checked(column, f"column {name!r}")
            self._columns[name] = column
        return self._columns[name]

    def _checked(self, column: Any, what: str) -> Any:
        check_same_order(self.rows, rows := axis_of(column, 0), what)
        self.rows = self.rows or rows
        if is_a(column, "xarray", "DataArray") and is_frame(column.data):
            column = column.data  # which knows its zone or its categories
        if np.ma.isMaskedArray(column) and (column.dtype.kind in "Mm" or not column.mask.any()):
            column = as_points(column) if column.mask.any() else column.data
        if np.ma.isMaskedArray(column):
            column = np.where(column.mask, None, column.data)  # type: ignore[call-overload]
        elif is_a(column, "pandas.api.extensions", "ExtensionArray"):
            column = wrapped(column).to_native()
        elif not is_frame(column):
            array = np.atleast_1d(column)  # among text, NumPy would turn NaN into "nan"
            is_text = array.dtype.kind == "U" and isinstance(column, list | tuple)
            column = np.array(column, object) if is_text else array
            if column.ndim != 1:
                raise ValueError(f"{what} must have 1 axis, not shape {column.shape}")
        self.check_length(len(column), what)
        return column

    def is_categorical(self, name: Hashable) -> bool:
        """Whether the column holds text, categories or truth values."""
        column = self.column(name)
        if is_a(column, "pandas", "Series") and column.dtype.kind in "iufMm":
            return False
        if is_frame(column):
            import narwhals as nw

            if (kind := wrapped(column).dtype) not in (nw.Object, nw.Unknown):
                return kind in (nw.String, nw.Categorical, nw.Enum, nw.Boolean)
            column = wrapped(column).to_numpy()
        if column.dtype != object:
            return column.dtype.kind in "bUST"
        return any(isinstance(value, str | bytes | bool) for value in column)

    def numbers(self, name: Hashable) -> Array:
        """A column of finite numbers or of times."""
        if name not in self._numbers:
            self._numbers[name] = self._read_numbers(name)
        return self._numbers[name]

    def _read_numbers(self, name: Hashable) -> Array:
        what, column = f"column {name!r}", self.column(name)
        if type(column) is np.ndarray and column.dtype.kind in "iufb":
            points = column
        elif self.is_categorical(name) and np.asarray(column[:1]).dtype != bool:
            raise TypeError(f"{what} must hold numbers or times: for text or categories use factor")
        elif is_a(column, "pandas", "Series") and column.dtype == np.float64:
            points = column.to_numpy()
        else:
            points = as_points(column)
        if points.dtype.kind not in "iMm":
            points = real_array(points, what)
        if not (is_bad := ~np.isfinite(points)).any():
            return points
        if (is_wrong := is_bad if self.dropped is None else is_bad & ~self.dropped).any():
            row = first_position(is_wrong)
            cause = "an infinite" if np.isinf(points[row]) else "a missing (NaN)"
            raise ValueError(f"{what} has {cause} value in row {row}: fill it, or drop the row")
        self.incomplete = is_bad if self.incomplete is None else self.incomplete | is_bad
        return np.where(is_bad, points[np.argmin(is_bad)], points)

    def on_scale(self, name: Hashable, abscissa: Abscissa) -> Array:
        """A column of `numbers`, as floats."""
        return abscissa.read(self.numbers(name), f"column {name!r}", self.column(name))

    def observed(self, name: Hashable) -> Array:
        """A column of `numbers`, less the dropped rows."""
        return self.numbers(name) if self.dropped is None else self.numbers(name)[~self.dropped]

    def extent(self, name: Hashable) -> Array:
        """The least and the greatest value of a column of `numbers`."""
        points = self.observed(name)
        return np.array([points.min(), points.max()])

    def levels(self, names: Names) -> Levels:
        """The levels that these columns take together."""
        if names not in self._levels:
            levels, codes = Levels.of([self.column(name) for name in names])
            if self.dropped is not None:
                is_seen = np.bincount(codes[~self.dropped], minlength=len(levels)) > 0
                levels, codes = levels[is_seen], np.where(is_seen, is_seen.cumsum() - 1, -1)[codes]
            self._levels[names] = levels, codes
        return self._levels[names][0]

    def codes(self, names: Names, levels: Levels) -> Array:
        """Each row's place among the levels, or -1."""
        known, codes = self._levels.get(names, (None, None))
        if codes is not None and known is levels:
            return codes
        return levels.codes([self.column(name) for name in names], names)

    @property
    def n_rows(self) -> int:
        if self.length is None and self.names:
            self.column(self.names[0])
        return self.length or 0
