"""The numbers in pandas, polars, Arrow and dask frames, read through narwhals."""

import sys
from typing import Any

import numpy as np

from mfshrink._types import Array

_TABLES = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch"),
    "dask.dataframe": ("DataFrame",),
}
_COLUMNS = {
    "pandas": ("Series", "Index"),
    "pandas.api.extensions": ("ExtensionArray",),
    "polars": ("Series",),
    "pyarrow": ("ChunkedArray", "Array"),
    "dask.dataframe": ("Series",),
}
_PANDAS_INDEX = "__index_level_0__", "__index_level_1__", "__null_dask_index__"
_CATEGORIES = "encode them, as pandas.get_dummies does, or convert them if they are quantities"


def is_a(value: Any, package: str, *names: str) -> bool:
    """`isinstance`, without importing the package."""
    module = sys.modules.get(package)
    return module is not None and any(isinstance(value, getattr(module, n, ())) for n in names)


def _is_among(value: Any, kinds: dict[str, tuple[str, ...]]) -> bool:
    if value is None or type(value) is np.ndarray:
        return False
    return any(is_a(value, package, *names) for package, names in kinds.items())


def is_table(value: Any) -> bool:
    return _is_among(value, _TABLES)


def is_frame(value: Any) -> bool:
    """Whether it is a table, or one column of a table."""
    return is_table(value) or _is_among(value, _COLUMNS)


def in_memory(value: Any) -> Any:
    """A frame computed, and without a stored index; anything else unchanged."""
    if value is None or type(value) is np.ndarray:
        return value
    if is_a(value, "dask.dataframe", "DataFrame", "Series"):
        return value.compute()
    return without_index(value.collect() if is_a(value, "polars", "LazyFrame") else value)


def without_index(table: Any) -> Any:
    """Through Arrow, the row numbers of a pandas table come as a column. They are no data."""
    if is_a(table, "pyarrow", "Table", "RecordBatch") or is_a(table, "polars", "DataFrame"):
        names = table.columns if is_a(table, "polars", "DataFrame") else table.schema.names
        stored = [name for name in _PANDAS_INDEX if name in names]
        if counters := [name for name in stored if wrapped(table[name]).dtype.is_integer()]:
            return table.select([name for name in names if name not in counters])
    return table


def wrapped(frame: Any) -> Any:
    """The narwhals form. The columns of a pandas table are numbered, since its names may repeat."""
    import narwhals

    if is_a(frame := without_index(frame), "pyarrow", "RecordBatch"):
        frame = sys.modules["pyarrow"].Table.from_batches([frame])
    elif is_a(frame, "pyarrow", "Array"):
        frame = sys.modules["pyarrow"].chunked_array([frame])
    elif is_a(frame, "pandas", "DataFrame"):
        frame = frame.set_axis(range(frame.shape[1]), axis=1)
    elif is_a(frame, "pandas", "Index") or is_a(frame, "pandas.api.extensions", "ExtensionArray"):
        frame = sys.modules["pandas"].Series(frame)
    return narwhals.from_native(frame, allow_series=True)


def lacks_labels(y: Any) -> bool:
    """In NumPy's form, a null, a masked value or a NaN among text could pass for a label."""
    if is_frame(y):
        columns = wrapped(y).iter_columns() if is_table(y) else [wrapped(y)]
        return any(column.null_count() for column in columns)
    if isinstance(y, list | tuple):
        return bool(np.not_equal(labels := np.array(y, object), labels).any())
    return bool(np.ma.is_masked(y))


def column_names(table: Any) -> Any:
    """The names of a table's columns; None for anything else."""
    if is_a(table, "pandas", "DataFrame") or is_a(table, "dask.dataframe", "DataFrame"):
        return table.columns
    return wrapped(table).collect_schema().names() if is_table(table) else None


def column_name(names: Any, position: int) -> str:
    """For messages. Slicing gives Python's own scalars, which print plainly."""
    return f"column {next(iter(names[position : position + 1]))!r}"


def frame_values(frame: Any, name: str, durations: bool) -> Array:
    """A frame as float64, with NaN for each kind of missing value."""
    frame = in_memory(frame)
    if is_a(frame, "pandas", "DataFrame", "Series"):
        kinds = set(frame.dtypes) if frame.ndim == 2 else {frame.dtype}
        if all(kind.kind in "biuf" for kind in kinds):  # often a view, and quick however wide
            return frame.to_numpy(np.float64, na_value=np.nan)
    if (names := column_names(frame)) is None:
        return _numbers(wrapped(frame), _describe_column(frame, name), durations)
    table = wrapped(frame)
    values = np.empty(table.shape, order="F")
    for position, column in enumerate(table.iter_columns()):
        what = f"{column_name(names, position)} of {name}"
        values[:, position] = _numbers(column, what, durations)
    return values


def column_points(column: Any, name: str) -> Any:
    """A column of numbers as NumPy's, keeping whole numbers, or of times, in UTC.

    Anything else is unchanged.
    """
    if is_a(column, "xarray", "DataArray") and is_frame(column.data):
        column = column.data
    if not is_frame(column) or is_table(column):
        return column
    import narwhals as nw

    series = wrapped(in_memory(column))
    kind = series.dtype
    if kind in (nw.Unknown, nw.Object):  # periods, or Python's own dates
        return series.to_native()
    if kind == nw.Datetime and kind.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if kind in (nw.Datetime, nw.Date, nw.Duration):
        return _times(series)
    if kind == nw.String or (kind.is_integer() and not series.null_count()):
        return series.to_numpy()
    return _numbers(series, _describe_column(column, name), False)


def _describe_column(column: Any, name: str) -> str:
    own = getattr(column, "name", None)
    return name if own in (None, "") else f"{name} (column {own!r})"


def _times(column: Any) -> Array:
    """Dates or durations as NumPy's, with NaT where one is missing."""
    import narwhals as nw

    kind = "m8" if column.dtype == nw.Duration else "M8"
    is_missing = column.is_null()
    times = np.full(len(column), "NaT", f"{kind}[{getattr(column.dtype, 'time_unit', 'D')}]")
    times[~is_missing.to_numpy()] = column.filter(~is_missing).to_numpy()
    return times


def _numbers(column: Any, what: str, durations: bool) -> Array:
    import narwhals as nw

    kind = column.dtype
    if kind in (nw.Categorical, nw.Enum):
        raise TypeError(f"{what} must hold real numbers, not categories: {_CATEGORIES}")
    if kind == nw.String and column.null_count() < len(column):
        raise TypeError(f"{what} must hold real numbers, not text: {_CATEGORIES}")
    if kind in (nw.Datetime, nw.Date, nw.Duration):
        return array_values(_times(column), what, durations)
    return array_values(column.to_numpy(), what, durations)


def array_values(array: Array, what: str, durations: bool) -> Array:
    """A NumPy array as float64. Durations, if they are allowed, count in seconds."""
    kind = array.dtype.kind
    if kind == "c":
        raise TypeError(f"{what} must be real, not complex")
    if kind == "m" and durations:
        return array / np.timedelta64(1, "s")
    if kind in "Mm":
        raise TypeError(
            f"{what} must hold real numbers, not {'dates' if kind == 'M' else 'durations'}: "
            "convert them to a number of days, or of another unit"
        )
    if kind == "O" and "pandas" in sys.modules:
        array = np.where(sys.modules["pandas"].isna(array), np.nan, array)
    try:
        return np.asarray(array, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must hold real numbers only: {error}") from None


def as_dask_array(table: Any, name: str) -> Any:
    """A dask table as a lazy array of float64, with a chunk for each partition."""
    return table.map_partitions(frame_values, name, False, meta=np.empty((0, len(table.columns))))
