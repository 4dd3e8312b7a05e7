"""Carrying pandas and xarray labels from inputs to results, without importing either."""

import sys
from dataclasses import dataclass
from typing import Any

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
