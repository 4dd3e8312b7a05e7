"""How a table becomes rows of a design: all that prediction needs, besides the coefficients."""

from dataclasses import dataclass
from itertools import product as combinations
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._frames import is_a
from mfshrink._types import Array
from mfshrink.labels import Axis, axis_of, in_order
from mfshrink.operators.base import as_operator
from mfshrink.operators.implicit import implicit_matrix
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.operators.stored import is_operator
from mfshrink.parallel.partitioned import read_stored
from mfshrink.structures.additive.chunked import design_of, fetched
from mfshrink.structures.additive.margins import (
    BSplines,
    Indicators,
    Product,
    Slope,
    size_of,
)
from mfshrink.structures.additive.table import Table


@dataclass(frozen=True, eq=False)
class TableBasis:
    """A term's columns, as products of margins side by side."""

    name: str
    kind: str
    products: tuple[Product, ...]

    @property
    def size(self) -> int:
        return sum(map(size_of, self.products))

    @property
    def margins(self) -> list[Any]:
        return [margin for product in self.products for margin in product]

    @property
    def may_have_slopes(self) -> bool:
        """Whether it may be a slope for each level of a factor."""
        return self.kind == "factor" and len(self.margins) > 1

    @property
    def column_names(self) -> list[Any]:
        """Those of the table that it reads."""
        return [name for m in self.margins for name in getattr(m, "names", None) or [m.name]]

    def rows(self, table: Table) -> Matrix:
        if not self.size:
            return SparseMatrix(sp.csr_array((table.n_rows, 0)))
        return design_of(self.products, table)

    def labels(self) -> list[Any]:
        """For each coefficient: its level, its column, or its place along each axis."""
        if self.kind == "linear":
            named = (
                [m.name] if isinstance(m, Slope) else [f"{m.names[0]}={v}" for v in m.labels()]
                for m in self.margins
            )
            return [label for some in named for label in some]
        axes = [m.labels() for m in self.margins if isinstance(m, Indicators | BSplines)]
        return axes[0] if len(axes) == 1 else list(combinations(*axes))

    def unseen(self, table: Table) -> Array | float:
        """The variance that rows of a factor's new levels have, over that of a level's effect.

        For another kind of term, whether a row has a new level.
        """
        if self.kind != "factor":
            sets = (m for m in self.margins if isinstance(m, Indicators))
            return sum((table.codes(m.names, m.levels) < 0 for m in sets), 0.0)
        levels, *slope = (margin.read(table) for margin in self.margins)
        return (levels < 0) * (slope[0] ** 2 if slope else 1.0)


@dataclass(frozen=True, eq=False)
class MatrixBasis:
    """Columns that the user gives as a matrix, under the term's name."""

    name: str
    size: int
    axis: Axis | None
    kind, may_have_slopes = "block", True

    @property
    def column_names(self) -> list[Any]:
        return [self.name]

    def rows(self, table: Table) -> Matrix:
        if self.name not in table.names:
            raise ValueError(
                f"block {self.name!r} needs its new rows: pass a mapping that holds them under "
                "that name, beside the other columns"
            )
        X = in_order(table.entry(self.name), self.axis)
        if is_operator(X):
            matrix = implicit_matrix(as_operator(X, self.name, square=False), None, False)
        else:
            matrix = read_stored(X, self.name, keep=False)
            matrix.moments(None)  # refuses what is not finite
        if matrix.shape[1] != self.size:
            raise ValueError(f"{self.name} must have {self.size} columns, not {matrix.shape[1]}")
        table.check_length(matrix.shape[0], self.name)
        table.rows = table.rows or axis_of(X, 0)
        return matrix

    def labels(self) -> list[Any]:
        return list(range(self.size)) if self.axis is None else self.axis.index.tolist()

    def unseen(self, table: Table) -> float:
        return 0.0


Basis = TableBasis | MatrixBasis


def split_coefficients(bases: tuple[Basis, ...]) -> list[slice]:
    """Where each basis's coefficients lie among them all."""
    ends = np.cumsum([0, *(basis.size for basis in bases)]).tolist()
    return list(map(slice, ends, ends[1:]))


def new_table(bases: tuple[Basis, ...], new: Any) -> Table:
    """New rows. For a model of one tensor, a plain array may hold its columns in order."""
    names = [name for basis in bases for name in basis.column_names]
    if is_a(new, "dask.dataframe", "DataFrame"):
        return Table(fetched(new, names))
    is_plain = isinstance(new, np.ndarray | list) and np.shape(new)[1:] == (len(names),)
    has_them = set(names) == set(range(len(names)))  # so it is laid out as the model's own table
    if is_plain and not has_them and len(bases) == 1 and bases[0].kind == "tensor":
        return Table(dict(zip(names, np.asarray(new).T, strict=True)))
    return Table(new)


def predicted(bases: tuple[Basis, ...], coef: Array, table: Table) -> Array:
    """The sum of the terms' effects in each row, for a block of coefficients."""
    pairs = zip(bases, split_coefficients(bases), strict=True)
    return sum(basis.rows(table).product(np.ascontiguousarray(coef[own])) for basis, own in pairs)  # type: ignore[return-value]
