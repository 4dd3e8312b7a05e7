"""Carrying pandas and xarray labels from inputs to results, without importing either."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._types import Array


def _is_a(value: Any, package: str, name: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and isinstance(value, getattr(module, name))


@dataclass(frozen=True)
class Axis:
    """The labels along one axis, and the package whose arrays should carry them."""

    package: str
    index: Any
    dim: Any = None


def axis_of(labelled: Any, position: int) -> Axis | None:
    """The labels of one axis of a Series, DataFrame or DataArray; None for anything else."""
    if _is_a(labelled, "pandas", "Series") or _is_a(labelled, "pandas", "DataFrame"):
        return Axis("pandas", labelled.axes[position])
    if _is_a(labelled, "xarray", "DataArray"):
        dim = labelled.dims[position]
        return Axis("xarray", labelled.get_index(dim), dim)
    return None


def label_rows(array: Array, rows: Axis | None, columns: Axis | None = None) -> Any:
    """A vector or matrix with these labels; the plain array if its rows have none."""
    if rows is None:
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
    if columns is None or array.ndim != 2:
        return array
    import pandas

    return label_rows(array, Axis(columns.package, pandas.Index(lams, name="lam"), "lam"), columns)


def check_aligned(rows: Axis | None, value: Any, name: str) -> None:
    """Refuse a value whose rows have the same labels in another order: rows pair by position."""
    own = axis_of(value, 0) if rows is not None and np.ndim(value) else None
    if rows is None or own is None or own.index.equals(rows.index):
        return
    if len(own.index) == len(rows.index) and own.index.isin(rows.index).all():
        raise ValueError(
            f"{name} has the same row labels as the rest of the data, but in another order: "
            "reindex it, or pass its plain values to pair the rows by position"
        )


def in_order(new: Any, columns: Axis | None) -> Any:
    """A labelled matrix with its columns in the given order; anything else unchanged."""
    own = axis_of(new, 1) if columns is not None and getattr(new, "ndim", 0) == 2 else None
    if columns is None or own is None or own.index.equals(columns.index):
        return new
    if not own.index.is_unique or set(own.index) != set(columns.index):
        missing = columns.index.difference(own.index, sort=False)[:5].tolist()
        unknown = own.index.difference(columns.index, sort=False)[:5].tolist()
        raise ValueError(
            f"the new rows must have each column of X once: missing {missing}, unknown {unknown}"
        )
    order = own.index.get_indexer(columns.index)
    return new.iloc[:, order] if own.package == "pandas" else new[:, order]


@dataclass(frozen=True)
class Labels:
    """All the labels of one array, to be put on results of the same shape."""

    package: str | None = None
    kind: str = ""
    keywords: Any = None

    @classmethod
    def of(cls, labelled: Any) -> "Labels":
        if _is_a(labelled, "pandas", "Series"):
            keywords = {"index": labelled.index, "name": labelled.name, "copy": False}
            return cls("pandas", "Series", keywords)
        if _is_a(labelled, "pandas", "DataFrame"):
            keywords = {"index": labelled.index, "columns": labelled.columns, "copy": False}
            return cls("pandas", "DataFrame", keywords)
        if _is_a(labelled, "xarray", "DataArray"):
            keywords = {name: getattr(labelled, name) for name in ("dims", "name", "attrs")}
            return cls("xarray", "DataArray", {"coords": labelled.coords.copy(), **keywords})
        return cls()

    def attach(self, array: Array) -> Any:
        if self.package is None:
            return array
        return getattr(__import__(self.package), self.kind)(array, **self.keywords)
