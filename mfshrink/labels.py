"""Pairing labelled arguments, and carrying labels from inputs to results.

There are two rules. Observations pair by position, and `check_aligned` refuses labels that
contradict that. Everything else, such as predictors and targets, pairs by name in `by_name`.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from mfshrink._checks import real_array
from mfshrink._frames import column_names, in_memory, is_a, is_frame, is_table, wrapped
from mfshrink._types import Array


@dataclass(frozen=True)
class Axis:
    """The labels along one axis, and the package whose arrays should carry them.

    `index` is a pandas Index. Where pandas is not installed it is an array, and `package` is None.
    """

    package: str | None
    index: Any
    dim: Any = None

    @classmethod
    def named(cls, names: Sequence[Any]) -> "Axis":
        if find_spec("pandas") is None:
            return cls(None, np.array(names, object))
        import pandas

        return cls("pandas", pandas.Index(names))

    def equals(self, other: "Axis") -> bool:
        if self.package is None:
            return np.array_equal(self.index, other.index)
        return bool(self.index.equals(other.index))

    @property
    def is_numbering(self) -> bool:
        """Whether the labels are just 0, 1, 2, ..., as those of unlabelled data are."""
        index = self.index
        return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))

    def places(self, labels: Any) -> Array:
        """The first position of each of these labels, or -1 if it has none."""
        if self.package is None:
            known = {label: place for place, label in enumerate(self.index)}
            return np.array([known.get(label, -1) for label in labels], np.intp)
        first = np.flatnonzero(~self.index.duplicated())
        if self.index.nlevels != getattr(labels, "nlevels", self.index.nlevels):
            return np.full(len(labels), -1)
        return np.append(first, -1)[self.index[first].get_indexer(labels)]


def _is_cube(value: Any) -> bool:
    return is_a(value, "xarray", "DataArray")


def axis_of(labelled: Any, position: int) -> Axis | None:
    """The labels of one axis of a frame or DataArray; None if it has none, or no such axis."""
    if type(labelled) is np.ndarray:
        return None
    if is_a(labelled, "pandas", "Series", "DataFrame"):
        return Axis("pandas", labelled.axes[position]) if position < labelled.ndim else None
    if _is_cube(labelled) and position < labelled.ndim:
        dim = labelled.dims[position]
        return Axis("xarray", labelled.get_index(dim), dim)
    if position == 0 and is_a(labelled, "dask.dataframe", "Series", "DataFrame"):
        return Axis("pandas", labelled.index.compute())
    return Axis.named(column_names(labelled)) if position == 1 and is_table(labelled) else None


def all_axes(labelled: Any) -> tuple[Axis | None, ...]:
    """The labels of each axis."""
    return tuple(axis_of(labelled, position) for position in range(len(np.shape(labelled))))


def points_axis(x: Any) -> Axis | None:
    """As `axis_of` for the points of a spline. An index of times or of floats labels itself."""
    is_own_label = is_a(x, "pandas", "Index") and x.dtype.kind not in "iu"
    return Axis("pandas", x) if is_own_label else axis_of(x, 0)


def check_same_order(rows: Axis | None, own: Axis | None, name: str) -> None:
    """Refuse labels which show that pairing observations by position would be a mistake.

    Unrelated labels pass, and so do shifted ones, as of a lagged series.
    """
    if rows is None or own is None or own.equals(rows):
        return
    if rows.package is None or own.package is None:  # the columns of tables, without pandas
        is_wrong = sorted(rows.index) == sorted(own.index)
    else:
        places = rows.places(own.index)
        if (
            len(places) == len(rows.index)
            and places.min() >= 0
            and rows.index.isin(own.index).all()
        ):
            is_wrong = True
        else:
            is_named = not (rows.is_numbering or own.is_numbering)
            shared = places[places >= 0]
            is_unique = rows.index.is_unique and own.index.is_unique
            is_wrong = is_named and is_unique and bool((np.diff(shared) < 0).any())
    if is_wrong:
        along = "row labels" if own.dim is None else f"labels along {own.dim!r}"
        raise ValueError(
            f"{name} has the same {along} as the rest of the data, but in another order: "
            "reindex it, or pass its plain values to pair the rows by position"
        )


def check_aligned(rows: Axis | None, value: Any, name: str) -> None:
    """`check_same_order` for the first axis of a value."""
    if rows is not None:
        check_same_order(rows, axis_of(value, 0), name)


def check_along(value: Any, labels: Sequence[Axis | None], axes: Sequence[int], name: str) -> None:
    """The same for a value that runs along some `axes` of y, which has these labels."""
    for position, axis in enumerate(axes):
        if (rows := labels[axis]) is None:
            continue
        own = axis_of(value, position) if position else points_axis(value)
        if own and own.dim != rows.dim and own.dim in [other.dim for other in labels if other]:
            raise ValueError(f"{name} must run along {rows.dim!r}, not along {own.dim!r}")
        check_same_order(rows, own, name)


def _order(wanted: Axis, own: Axis, name: str, what: str, strict: bool) -> Array | None:
    """The positions that put `own` in the order wanted; None to leave it as it is."""
    if own.equals(wanted):
        return None
    order = own.places(wanted.index)
    if len(order) == len(own.index) and np.array_equal(np.sort(order), np.arange(len(order))):
        return order
    if not strict and (own.is_numbering or (wanted.is_numbering and (order < 0).all())):
        return None
    missing = wanted.index[order < 0][:5].tolist()
    unknown = own.index[wanted.places(own.index) < 0][:5].tolist()
    cause = f"missing {missing}, unknown {unknown}" if missing or unknown else "some repeat"
    raise ValueError(f"{name} must have each {what} once: {cause}")


def _taken(value: Any, position: int, order: Array) -> Any:
    if _is_cube(value):
        return value.isel({value.dims[position]: order})
    if is_a(value, "pandas", "Series", "DataFrame"):
        return value.take(order, axis=position)
    names = column_names(value)
    if is_a(value, "dask.dataframe", "DataFrame"):  # narwhals is dropping dask
        return value[list(names[order])]
    return wrapped(value).select([names[place] for place in order]).to_native()


def by_dims(value: Any, axes: Sequence[Axis | None]) -> Any:
    """A DataArray with each dimension that one of the axes names moved to that axis's place."""
    if not _is_cube(value) or value.ndim != len(axes):
        return value
    named = [axis.dim if axis and axis.dim in value.dims else None for axis in axes]
    if len(set(named) - {None}) < len(named) - named.count(None):  # the two sides of a matrix
        return value
    others = (dim for dim in value.dims if dim not in named)
    return value.transpose(*(next(others) if dim is None else dim for dim in named))


def by_name(
    value: Any,
    axes: Sequence[Axis | None],
    name: str,
    what: str = "column of X",
    *,
    strict: bool = False,
) -> Any:
    """The value with each axis in the order of these labels. An axis without labels stays.

    Labels that are only a numbering count as none, unless they are `strict`.
    """
    value = by_dims(value, axes)
    for position, wanted in enumerate(axes):
        if wanted is None or (own := axis_of(value, position)) is None:
            continue
        if (order := _order(wanted, own, name, what, strict)) is not None:
            value = _taken(value if position else in_memory(value), position, order)
    return value


def in_order(new: Any, columns: Axis | None) -> Any:
    """New rows of X, with their columns in its order."""
    return by_name(new, (None, columns), "the new rows", strict=True)


def square_axis(matrix: Any) -> Axis | None:
    """The labels of a matrix whose columns stand for its rows: those of a side that has names."""
    rows, columns = axis_of(matrix, 0), axis_of(matrix, 1)
    is_unnamed = rows is None or rows.is_numbering
    return columns if is_unnamed and columns and columns.index.dtype.kind not in "iu" else rows


def as_square(matrix: Any, name: str, wanted: Axis | None = None) -> Any:
    """Such a matrix with both sides in one order: that of its rows, or else the one `wanted`."""
    rows, columns = axis_of(matrix, 0), axis_of(matrix, 1)
    if columns is None:
        return by_name(matrix, [wanted], name)
    if rows and len(rows.index) == len(columns.index) and (columns.places(rows.index) >= 0).any():
        matrix = by_name(
            matrix, (None, replace(rows, dim=None)), f"the columns of {name}", "row label"
        )
    own = square_axis(matrix)
    order = _order(wanted, own, name, "column of X", False) if wanted and own else None
    if order is None:
        return matrix
    values = real_array(matrix, name)  # the caller refuses another shape
    return values[np.ix_(order, order)] if values.shape == (len(order),) * 2 else values


def like(value: Any, y: Any, axes: Sequence[int], name: str) -> Any:
    """A value for each entry of y, arranged as y is. Observations run along `axes`.

    A DataArray may lack some of y's dimensions, and is then repeated along them.
    """
    labels = all_axes(y)
    if _is_cube(value) and _is_cube(y) and set(value.dims) < set(y.dims):
        value = value.expand_dims({d: y.sizes[d] for d in y.dims if d not in value.dims})
    value = by_dims(value, labels)
    for position in axes:
        check_same_order(labels[position], axis_of(value, position), name)
    targets = [None if position in axes else axis for position, axis in enumerate(labels)]
    return by_name(value, targets, name, "target of y")


def lam_by_name(lam: Any, labels: Sequence[Axis | None], axes: Sequence[int]) -> Any:
    """A lam for each target of a y with these labels, or for each of its smoothed `axes`."""
    if lam is None or isinstance(lam, float):
        return lam
    lam, dims = in_memory(lam), [own and own.dim for own in map(labels.__getitem__, axes)]
    own = axis_of(lam, 0)
    if own and lam.shape == (len(dims),) and all(dims) and (order := own.places(dims)).min() >= 0:
        return tuple(np.asarray(lam)[order].tolist())
    targets = [own for position, own in enumerate(labels) if position not in axes]
    return by_name(lam, targets, "lam", "target of y")


def label_rows(array: Array, rows: Axis | None, columns: Axis | None = None) -> Any:
    """A vector or matrix with these labels; the plain array if its rows have none."""
    if rows is None or rows.package is None:
        return array
    if rows.package == "xarray":
        import xarray

        dims = [rows.dim, (columns and columns.dim) or "target"][: array.ndim]
        axes = zip(dims, (rows, columns), strict=False)
        return xarray.DataArray(array, {dim: axis.index for dim, axis in axes if axis}, dims)
    import pandas

    if array.ndim == 1:
        return pandas.Series(array, rows.index, copy=False)
    return pandas.DataFrame(array, rows.index, columns.index if columns else None, copy=False)


def label_path(array: Array, lams: Array, columns: Axis | None) -> Any:
    """A matrix with a row per lam and these columns; the plain array if it is anything else."""
    if columns is None or columns.package is None or array.ndim != 2:
        return array
    import pandas

    index = pandas.Index(lams.copy(), name="lam")
    return label_rows(array, Axis(columns.package, index, "lam"), columns)


@dataclass(frozen=True)
class Labels:
    """All the labels of one array, to be put on results of the same shape."""

    package: str | None = None
    kind: str = ""
    keywords: Any = None

    @classmethod
    def of(cls, labelled: Any) -> "Labels":
        if type(labelled) is np.ndarray:
            return cls()
        if is_a(labelled, "pandas", "Series"):
            keywords = {"index": labelled.index, "name": labelled.name, "copy": False}
            return cls("pandas", "Series", keywords)
        if is_a(labelled, "pandas", "DataFrame"):
            keywords = {"index": labelled.index, "columns": labelled.columns, "copy": False}
            return cls("pandas", "DataFrame", keywords)
        if _is_cube(labelled):
            coords, attrs = labelled.coords.copy(deep=True), deepcopy(labelled.attrs)
            keywords = {"dims": labelled.dims, "name": labelled.name}
            return cls("xarray", "DataArray", {"coords": coords, "attrs": attrs, **keywords})
        if is_table(labelled) or is_a(labelled, "polars", "Series"):
            frame = wrapped(labelled)
            backend = frame.implementation.name.lower()
            if is_table(labelled):
                return cls("narwhals", "from_numpy", {"schema": frame.columns, "backend": backend})
            return cls("polars", "Series", {"name": frame.name})
        return cls()

    def attach(self, array: Array) -> Any:
        if self.package is None:
            return array
        make = getattr(__import__(self.package), self.kind)
        if self.package == "polars":
            return make(values=array, **self.keywords)
        result = make(array, **self.keywords)
        if self.package == "xarray":  # its coordinates and attributes can be edited in place
            return result.copy(deep=True, data=array)
        return result.to_native() if self.package == "narwhals" else result

    def at_points(self, position: int, new: Any) -> "Labels":
        """A DataArray's labels, with these new points in place of those along one axis."""
        dims, old = list(self.keywords["dims"]), self.keywords["dims"][position]
        coords = self.keywords["coords"].to_dataset().drop_dims(old, errors="ignore")
        if _is_cube(new) and new.ndim == 1 and new.dims[0] not in set(dims) - {old}:
            dims[position] = new.dims[0]
            own = {name: c.variable for name, c in new.coords.items() if c.ndim}
            coords = coords.assign_coords(own or {new.dims[0]: new.values})
        else:
            import pandas

            points = pandas.Index(new if is_frame(new) else np.atleast_1d(new))
            is_text = points.inferred_type == "string"
            coords = coords.assign_coords(
                {old: (old, pandas.to_datetime(points) if is_text else points)}
            )
        return replace(self, keywords=self.keywords | {"dims": dims, "coords": coords.coords})
