"""Grids in the padded layout of the stencil kernels, and the operators that act on them.

A field has shape (grids, planes, rows, pitch): one grid for each column of a block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mfshrink._arrays import aligned_zeros
from mfshrink._types import Array
from mfshrink.parallel.passes import product
from mfshrink.parallel.threads import map_ranges

_LANES = 4
_GUARD = 8
NO_CELLS = np.empty((0, 0, 0))
_NO_FIELD = np.empty((0, 0, 0, 0))


def _pitch(length: int) -> int:
    """The padded length of a row. Rows a power of two apart would evict each other from cache."""
    pitch = -(-length // _LANES) * _LANES
    return pitch + _LANES * 2 if pitch % 128 == 0 else pitch


def new_field(shape: tuple[int, ...]) -> Array:
    """A zero array with the zero margins that the stencil kernels read past its ends."""
    store = aligned_zeros((math.prod(shape) + 2 * _GUARD,))
    return store[_GUARD:-_GUARD].reshape(shape)


@dataclass(frozen=True)
class Axis:
    """One axis of a grid: the mass of each cell, and the weight of each squared difference."""

    mass: Array
    stiffness: Array

    @classmethod
    def plain(cls, length: int, order: int, lam: float) -> "Axis":
        return cls(np.ones(length), np.full(max(0, length - order), lam))

    def row_sums(self, order: int) -> Array:
        """The absolute row sums of this axis's penalty matrix."""
        if not len(self.stiffness):
            return np.zeros(len(self.mass))
        return np.convolve(self.stiffness, binomials(order)) * 2**order


def binomials(order: int) -> Array:
    return np.array([math.comb(order, k) for k in range(order + 1)], dtype=np.float64)


class Stencil:
    """``diag(weights) + lam * P`` on fields, for three axes of which the first may have one cell.

    P sums over the axes the weighted squared differences along each, times the masses across it.
    """

    def __init__(self, axes: Sequence[Axis], order: int) -> None:
        self.axes, self.order = tuple(axes), order
        planes, rows, columns = self.lengths = tuple(len(axis.mass) for axis in axes)
        self.shape = (planes, rows, _pitch(columns))
        self._table = np.zeros((3, 2, max(self.shape) + _GUARD))
        for table, axis in zip(self._table, axes, strict=True):
            table[0, order : order + len(axis.stiffness)] = axis.stiffness
            table[1, : len(axis.mass)] = axis.mass

    def table(self, lam: float) -> Array:
        """The axes as the kernel reads them."""
        return self._table * np.array([[lam], [1.0]])

    @cached_property
    def _bound_factors(self) -> tuple[Array, Array]:
        planes, rows, columns = self.axes
        across = np.outer(planes.row_sums(self.order), rows.mass)
        across += np.outer(planes.mass, rows.row_sums(self.order))
        left = np.column_stack([across.ravel(), np.outer(planes.mass, rows.mass).ravel()])
        right = np.zeros((2, self.shape[2]))
        right[:, : self.lengths[2]] = columns.mass, columns.row_sums(self.order)
        return left, right

    def bound(self, lam: float) -> Array:
        """The absolute row sums of ``lam * P``: a diagonal matrix that is at least as large."""
        left, right = self._bound_factors
        return product(left, lam * right).reshape(self.shape)

    def relax(
        self,
        out: Array,
        x: Array,
        weights: Array,
        table: Array,
        rhs: Array = _NO_FIELD,
        scale: Array = NO_CELLS,
        keep: float = 0.0,
        step: float = 1.0,
    ) -> None:
        """Set ``out = keep * x + step * scale * (rhs - K x)``, or ``K x`` without `rhs`."""
        from mfshrink.structures.grid.kernels import relax

        over_rows(relax, out, x, rhs, weights, scale, table, keep, step, (0,) * self.order)


def over_rows(loop: Callable[..., None], out: Array, *arguments: object) -> None:
    """Run a stencil kernel on all rows of the field `out`, sharing them among the threads."""
    rows = out.size // out.shape[-1]
    map_ranges(lambda start, stop: loop(out, *arguments, start, stop), rows, 5 * out.size)
