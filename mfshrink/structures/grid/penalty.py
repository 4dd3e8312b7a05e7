"""The difference penalty of a 2-D or 3-D grid, applied without forming it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.arguments import NOTHING, frozen
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.structures.grid.fields import Axis, Stencil, binomials

# The kernels run along rows, and are slow on rows shorter than this.
_SHORT_ROW = 32


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return values.reshape([-1 if other == axis else 1 for other in range(ndim)])


class GridPenalty(BlockOperator):
    """``P = sum over axes of factor * D'D`` on C-order flattened grids, with free edges.

    D takes differences of the given order along an axis. An axis of at most `order` cells has
    none, and its factor counts as zero.
    """

    symmetric = True
    _caches = ("stencil", "_multiply")

    def __init__(self, grid: Sequence[int], order: int, factors: Sequence[float]) -> None:
        self.grid, self.order = tuple(grid), order
        self.factors = tuple(
            float(factor) if length > order else 0.0
            for length, factor in zip(grid, factors, strict=True)
        )
        super().__init__((math.prod(grid), math.prod(grid)))
        # The kernels' slabs, rows and columns, as a length, a factor and a stride for each.
        strides = (math.prod(grid[axis + 1 :]) for axis in range(len(grid)))
        *others, last = zip(self.grid, self.factors, strides, strict=True)
        if last[0] < _SHORT_ROW:
            *others, last = sorted([*others, last])
        others.sort(key=lambda axis: -axis[0])
        self._layout = [*others, *[(1, 0.0, 0)] * (3 - len(grid)), last]

    @cached_property
    def stencil(self) -> Stencil:
        """The penalty as the kernels apply it."""
        return Stencil([Axis.plain(n, self.order, lam) for n, lam, _ in self._layout], self.order)

    def strides(self, columns: int) -> tuple[int, ...]:
        """Those of a block with so many columns."""
        return tuple([columns * stride for *_, stride in self._layout])

    @cached_property
    def _multiply(self) -> Callable[..., None]:
        from mfshrink.structures.grid.kernels import multiply

        return self.stencil.passes(multiply, self.stencil.stiffness, 1, 1)

    def apply(self, block: Array, weights: Array = NOTHING, lam: float = 1.0) -> Array:
        """``(W + lam P) @ block``, by default without W."""
        out, columns = aligned_empty(block.shape), block.shape[1]
        arrays = out.ravel(), frozen(block).ravel(), self.strides(columns), frozen(weights)
        self._multiply(columns, *arrays, float(lam))
        return out

    @property
    def penalised_axes(self) -> list[int]:
        return [axis for axis, factor in enumerate(self.factors) if factor > 0]

    @property
    def nullity(self) -> int:
        pairs = zip(self.grid, self.factors, strict=True)
        return math.prod(self.order if factor else length for length, factor in pairs)

    def diagonal(self) -> Array:
        total = np.zeros(self.grid)
        for axis in self.penalised_axes:
            line = np.convolve(np.ones(self.grid[axis] - self.order), binomials(self.order) ** 2)
            total += along(self.factors[axis] * line, axis, total.ndim)
        return total.ravel()

    @property
    def root_rows(self) -> int:
        """The number of rows of R, the scaled differences of all axes stacked, with P = R'R."""
        lengths = [self.grid[axis] for axis in self.penalised_axes]
        return sum(self.shape[0] // length * (length - self.order) for length in lengths)

    def root(self, block: Array) -> Array:
        """``R @ block``."""
        grids, columns = block.reshape(*self.grid, -1), block.shape[1]
        parts = [
            math.sqrt(self.factors[axis]) * np.diff(grids, self.order, axis).reshape(-1, columns)
            for axis in self.penalised_axes
        ]
        return np.concatenate([block[:0], *parts])

    def root_adjoint(self, block: Array) -> Array:
        """``R' @ block``."""
        total, start = np.zeros((*self.grid, block.shape[1])), 0
        for axis in self.penalised_axes:
            shape = list(total.shape)
            shape[axis] -= self.order
            stop = start + math.prod(shape[:-1])
            margins = [(self.order * (other == axis),) * 2 for other in range(total.ndim)]
            padded = np.pad(block[start:stop].reshape(shape), margins)
            scale = (-1) ** self.order * math.sqrt(self.factors[axis])
            total += scale * np.diff(padded, self.order, axis)
            start = stop
        return total.reshape(self.shape[0], -1)
