"""The bases of single columns, and their products row by row, which make up a table's design."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.additive.knots import cubics, slope_changes
from mfshrink.structures.additive.levels import Levels
from mfshrink.structures.additive.table import Names, Table
from mfshrink.structures.series.abscissa import Abscissa

_PIECE_ENTRIES = 2**18  # of the design, built in the cache at a time
_EVEN_CUBICS = cubics(np.arange(2.0))[..., 0]

Entries = tuple[Array, Array]  # columns and values, each of shape (width, rows)


@dataclass(frozen=True, eq=False)
class Indicators:
    """A column for each level after the first `skipped`. Other rows are zero."""

    names: Names
    levels: Levels
    skipped: int = 0
    width = 1

    @property
    def size(self) -> int:
        return len(self.levels) - self.skipped

    def read(self, table: Table) -> Array:
        return table.codes(self.names, self.levels) - self.skipped

    def entries(self, codes: Array) -> Entries:
        return np.maximum(codes, 0)[None], (codes >= 0)[None]

    def labels(self) -> list[Any]:
        return self.levels.keys()[self.skipped :]


@dataclass(frozen=True, eq=False)
class Slope:
    """The column itself, less `origin`."""

    name: Hashable
    abscissa: Abscissa
    origin: float = 0.0
    size = width = 1

    def read(self, table: Table) -> Array:
        return table.on_scale(self.name, self.abscissa) - self.origin

    def entries(self, x: Array) -> Entries:
        return np.zeros((1, 1), np.int32), x[None]


@dataclass(frozen=True, eq=False)
class BSplines:
    """Cubic B-splines, on even intervals unless they have `knots`.

    Beyond the bounds they wrap round, or go on straight.
    """

    name: Hashable
    abscissa: Abscissa
    start: float
    stop: float
    intervals: int
    periodic: bool
    knots: Array | None = None
    width = 4

    @property
    def size(self) -> int:
        return self.intervals + 3 * (not self.periodic)

    def read(self, table: Table) -> Array:
        return table.on_scale(self.name, self.abscissa)

    def _position(self, x: Array) -> Array:
        """In intervals from the start."""
        if (knots := self.knots) is not None:
            piece = np.searchsorted(knots[1:-1], x)
            return piece + (x - knots[piece]) / np.diff(knots)[piece]
        position = (x - self.start) * (self.intervals / (self.stop - self.start))
        return position % self.intervals if self.periodic else position

    @cached_property
    def _cubics(self) -> Array | None:
        return None if self.knots is None else cubics(self.knots)

    def entries(self, x: Array) -> Entries:
        position = self._position(x)
        inner = position.clip(0, self.intervals)
        piece = np.minimum(inner.astype(np.int32), self.intervals - 1)
        powers = np.ones((4, len(x)))
        powers[1] = t = inner - piece
        powers[2] = t * t
        powers[3] = t * powers[2]
        if (beyond := position - inner).any():
            powers[1:] += beyond * powers[:3] * np.array([[1], [2], [3]])
        columns = piece + np.arange(4, dtype=np.int32)[:, None]
        if self._cubics is not None:
            return columns, np.einsum("ijn,jn->in", self._cubics.take(piece, axis=2), powers)
        return columns % self.size if self.periodic else columns, _EVEN_CUBICS @ powers

    def differences(self) -> Array:
        """The second differences, whose squares the penalty sums."""
        if self.knots is not None:
            return slope_changes(self.knots)
        units = np.eye(self.size)
        return np.diff(np.vstack([units, units[:2]]) if self.periodic else units, 2, axis=0)

    def labels(self) -> list[Any]:
        return list(range(self.size))


@dataclass(frozen=True, eq=False)
class Combinations:
    """A few curves, whose B-spline coefficients are the columns of `vectors`."""

    splines: BSplines
    vectors: Array

    @property
    def size(self) -> int:
        return self.vectors.shape[1]

    width = size

    def read(self, table: Table) -> Array:
        return self.splines.read(table)

    def entries(self, x: Array) -> Entries:
        columns, values = self.splines.entries(x)
        return np.arange(self.size)[:, None], (self.vectors.T[:, columns] * values).sum(axis=1)


Margin = Indicators | Slope | BSplines | Combinations
Product = tuple[Margin, ...]  # of no margins: the constant


def size_of(product: Product) -> int:
    return math.prod(margin.size for margin in product)


def product_entries(product: Product, inputs: Sequence[Array]) -> Entries:
    """The Kronecker product of the margins' rows, in C order. The arrays broadcast."""
    if not product:
        return np.zeros((1, 1), np.int32), np.ones((1, 1))
    columns, values = product[0].entries(inputs[0])
    for margin, own in zip(product[1:], inputs[1:], strict=True):
        more_columns, more_values = margin.entries(own)
        columns, values = (
            columns[:, None] * margin.size + more_columns,
            values[:, None] * more_values,
        )
        columns, values = columns.reshape(-1, columns.shape[2]), values.reshape(-1, len(own))
    return columns, values


def design_rows(products: Sequence[Product], table: Table) -> sp.csr_array:
    """The products side by side. All rows store equally many entries, so some may be 0."""
    products = [product for product in products if size_of(product)]
    inputs = [[margin.read(table) for margin in product] for product in products]
    offsets = [0, *accumulate(map(size_of, products))]
    places = [0, *accumulate(math.prod(margin.width for margin in p) for p in products)]
    n, width = table.n_rows, places[-1]
    kind = np.int32 if max(n * width, offsets[-1]) < 2**31 else np.int64
    indices, data = np.empty((n, width), kind), np.empty((n, width))

    def fill(first: int, last: int) -> None:
        for rows in spans(last, _PIECE_ENTRIES // max(width, 8), first):
            shape = width, rows.stop - rows.start
            all_columns, all_values = np.empty(shape, kind), np.empty(shape)
            for index, product in enumerate(products):
                own = slice(places[index], places[index + 1])
                columns, all_values[own] = product_entries(
                    product, [x[rows] for x in inputs[index]]
                )
                all_columns[own] = columns + offsets[index]
            indices[rows], data[rows] = all_columns.T, all_values.T

    map_ranges(fill, n, n * width)
    starts = np.arange(n + 1, dtype=kind) * width
    return sp.csr_array((data.ravel(), indices.ravel(), starts), (n, offsets[-1]))
