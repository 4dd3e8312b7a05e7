"""A geometric multigrid preconditioner for ``W + lam P`` on grids with holes.

The cycle is a symmetric V-cycle with Chebyshev smoothing, so it is positive definite and runs on
any number of threads with the same result. Two things keep the iteration count flat over a hole.
Coarse corrections fade out on cells that the data pin down, so that heavy weights do not creep
into the hole level by level (compare the truncated multigrid of Kornhuber, 1994). And the cheap
coarse levels are smoothed more (the variable V-cycle of Bramble and Pasciak, 1987).
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._blocks import column_dots
from mfshrink._kernels.arguments import NOTHING, frozen
from mfshrink._types import Array
from mfshrink.linalg.chebyshev import chebyshev_steps
from mfshrink.parallel.passes import reduce_rows
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.grid.coarsening import Grid
from mfshrink.structures.grid.penalty import GridPenalty

_SWEEPS = 2
_MOST_EXTRA_SMOOTHING = 4.0
# Once the data outweigh the penalty this far in every cell, a few sweeps solve the level.
_EASY_SPREAD = 4.0
_EASY_SWEEPS = 4
# Rounding disturbs a cycle by the precision times the root of the condition number (McCormick,
# Benzaken and Tamstorf, 2021). Single precision also needs weights that lie well within its range.
_SINGLE_CONDITION, _SINGLE_WEIGHT = 1e12, 1e18
_NO_ROWS = np.empty(0, np.int64), np.empty(0), 0


def _smoothing_steps(spread: float, order: int, shrinkage: float) -> tuple[float, ...]:
    """The smoother of a level that has `shrinkage` times fewer cells than the finest."""
    extra = min(_MOST_EXTRA_SMOOTHING, math.sqrt(max(1.0, shrinkage)))
    plane_spread = 2 ** (order + 1)
    return chebyshev_steps(
        spread * extra, round(_SWEEPS * extra * math.sqrt(spread / plane_spread))
    )


class _Level:
    """``W + P`` on one grid, and its smoother.

    `cells` holds four fields: W; the inverse of a diagonal matrix that bounds the operator from
    above; the freedom, which is the share of the coarse correction that each cell takes; and W
    times that, which is pooled for the next grid. On the finest, W is read from a `block`.
    """

    def __init__(self, grid: Grid, cells: Array, block: tuple[Any, ...], finest: int) -> None:
        from mfshrink.structures.grid.kernels import smooth, weigh

        self.stencil = stencil = grid.stencil
        self.cells, table = cells, stencil.table.astype(cells.dtype)
        shares = 4.0**-stencil.order, 1 / _EASY_SPREAD
        fill = partial(weigh, cells, *block, *shares, table[-3:].ravel(), stencil.sizes)
        is_easy = all(map_ranges(fill, stencil.shape[0], cells.size))
        self.coarsening = step = None if is_easy else grid.coarsening
        if step:
            steps = _smoothing_steps(
                step.spread, stencil.order, finest / math.prod(stencil.lengths)
            )
        else:
            steps = (
                chebyshev_steps(_EASY_SPREAD, _EASY_SWEEPS) if stencil.stiffness.any() else (1.0,)
            )
        self._fixed = step.deepen if step else _NO_ROWS, cells, np.array(steps), stencil.even
        self._run = stencil.passes(smooth, table.ravel(), len(steps), 3)

    def is_held_by(self, least: float) -> bool:
        """Whether every weight exceeds `least` times its mass, and so every eigenvalue does."""
        slabs, rows, columns = (axis.mass for axis in self.stencil.axes)
        weights = self.cells.reshape(4, *self.stencil.shape)[0, ..., : len(columns)]
        return bool(((weights / columns).min(axis=2) > least * np.outer(slabs, rows)).all())

    def work_space(self, grids: int) -> list[Array]:
        """Fields for the output, the smoothed x, the next right-hand side and the correction."""
        size, step = self.stencil.size, self.coarsening
        sizes = (size, size, step.restrict.size, step.widen.size) if step else (size, 0, 0, 0)
        return [aligned_empty((grids * size,), self.cells.dtype) for size in sizes]

    def smooth(self, grids: int, *arguments: Any) -> None:
        self._run(grids, *arguments, *self._fixed)


class Multigrid:
    """An approximate inverse of ``W + lam P``, on blocks of flattened grids.

    It works in single precision wherever that is enough. Set-up costs about one pass over the grid.
    """

    def __init__(self, penalty: GridPenalty, grid: Grid, weights: Array, lam: float) -> None:
        self._penalty, self._lam = penalty, lam
        self._idle: list[tuple[int, Any]] = []  # work spaces that no thread is using
        heaviest = reduce_rows(np.maximum, np.max, weights)
        if not (heaviest < _SINGLE_WEIGHT * lam and self._build(grid, weights, np.float32)):
            self._build(grid, weights, np.float64)

    def _build(self, grid: Grid, weights: Array, dtype: Any) -> bool:
        """Make the levels of ``W / lam + P``, and tell whether single precision suits them."""
        count, block = len(weights), (frozen(weights), self._penalty.strides(1), 1 / self._lam)
        cells = aligned_empty((4 * grid.stencil.size,), dtype)
        self._levels = levels = [_Level(grid, cells, block, count)]
        while step := levels[-1].coarsening:
            cells, faded = aligned_empty((4 * step.pool.size,), dtype), cells[3 * len(cells) // 4 :]
            step.pool(cells[: step.pool.size], faded)
            levels.append(_Level(step.coarse, cells, (NOTHING, *block[1:]), count))
        least = len(self._penalty.grid) * 4**self._penalty.order / _SINGLE_CONDITION
        return any(level.is_held_by(least) for level in reversed(levels))

    def __call__(self, block: Array) -> Array:
        """One cycle."""
        # Powers of two bring each column into the range of single precision, and round nothing.
        sizes = np.ldexp(1.0, np.frexp(column_dots(block, block))[1] // 2)
        units, grids = np.concatenate([1 / sizes, sizes / self._lam]), block.shape[1]
        result = aligned_empty(block.shape)
        blocks = result.ravel(), frozen(block).ravel(), self._penalty.strides(grids), units
        try:
            count, spaces = self._idle.pop()
        except IndexError:
            count = 0
        if count != grids:
            spaces = [level.work_space(grids) for level in self._levels]
        self._cycle(0, grids, blocks, spaces, self._levels[0].cells[:0])
        self._idle.append((grids, spaces))
        return result

    def _cycle(self, depth: int, grids: int, blocks: Any, spaces: Any, rhs: Array) -> Array:
        level, (out, x, below, correction) = self._levels[depth], spaces[depth]
        if step := level.coarsening:
            level.smooth(grids, *blocks, rhs, x, out, correction[:0])
            absent = blocks[0], NOTHING, *blocks[2:]
            coarse = self._cycle(depth + 1, grids, absent, spaces, step.restrict(below, out))
            step.widen(correction, coarse)
        level.smooth(grids, *blocks, rhs, x, out, correction)
        return out
