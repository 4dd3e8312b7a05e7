"""The difference penalty of a 2-D or 3-D grid, applied without forming it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.grid.fields import Axis, Stencil, binomials, new_field

# The kernels run along rows, and are slow on rows shorter than this.
_SHORT_ROW = 32


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return values.reshape([-1 if other == axis else 1 for other in range(ndim)])


def _copy(target: Array, source: Array) -> None:
    def part(start: int, stop: int) -> None:
        target[:, :, start:stop] = source[:, :, start:stop]

    map_ranges(part, source.shape[2], 3 * source.size)


class GridPenalty(BlockOperator):
    """``P = sum over axes of factor * D'D`` on C-order flattened grids, with free edges.

    D takes differences of the given order along an axis. An axis of at most `order` cells has
    none, and its factor counts as zero.
    """

    symmetric = True

    def __init__(self, grid: Sequence[int], order: int, factors: Sequence[float]) -> None:
        self.grid, self.order = tuple(grid), order
        self.factors = tuple(
            float(factor) if length > order else 0.0
            for length, factor in zip(grid, factors, strict=True)
        )
        super().__init__((math.prod(grid), math.prod(grid)))
        axes = range(len(grid))
        shuffle = grid[-1] < _SHORT_ROW or min(grid) == 1
        self._layout = sorted(axes, key=self.grid.__getitem__) if shuffle else list(axes)

    @cached_property
    def stencil(self) -> Stencil:
        """The penalty as it acts on fields."""
        axes = [Axis.plain(self.grid[a], self.order, self.factors[a]) for a in self._layout]
        return Stencil([Axis.plain(1, self.order, 0.0)] * (3 - len(axes)) + axes, self.order)

    def _as_field(self, block: Array) -> Array:
        grids = block.reshape(*self.grid, -1).transpose(-1, *self._layout)
        return grids if len(self.grid) == 3 else grids[:, None]

    def pack(self, block: Array, field: Array | None = None) -> Array:
        """The columns of a block as a field, written to `field` if that is given."""
        if field is None:
            field = new_field((block.size // self.shape[0], *self.stencil.shape))
        _copy(field[..., : self.stencil.lengths[2]], self._as_field(block))
        return field

    def unpack(self, field: Array) -> Array:
        """The grids of a field as the columns of a new block."""
        block = np.empty((self.shape[0], len(field)))
        _copy(self._as_field(block), field[..., : self.stencil.lengths[2]])
        return block

    def apply(self, block: Array) -> Array:
        field = self.pack(block)
        product = np.empty_like(field)
        self.stencil.relax(product, field, np.zeros(self.stencil.shape), self.stencil.table(1.0))
        return self.unpack(product)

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
