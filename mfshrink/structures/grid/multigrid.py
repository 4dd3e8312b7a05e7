"""A geometric multigrid preconditioner for ``W + lam P`` on grids with holes.

The cycle is a symmetric V-cycle with Chebyshev smoothing, so it is positive definite and runs on
any number of threads with the same result. Two things keep the iteration count flat over a hole.
Coarse corrections fade out on cells that the data pin down, so that heavy weights do not creep
into the hole level by level (compare the truncated multigrid of Kornhuber, 1994). And the cheap
coarse levels are smoothed more (the variable V-cycle of Bramble and Pasciak, 1987).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.chebyshev import chebyshev_steps
from mfshrink.parallel.passes import map_rows
from mfshrink.structures.grid.coarsening import Coarsening
from mfshrink.structures.grid.fields import Stencil, new_field, over_rows
from mfshrink.structures.grid.penalty import GridPenalty

_SWEEPS = 2
_MOST_EXTRA_SMOOTHING = 4.0
# Once the data outweigh the penalty this far in every cell, a few sweeps solve the level.
_EASY_SPREAD = 4.0
_EASY_SWEEPS = 4


def _smoothing_steps(spread: float, order: int, shrinkage: float) -> tuple[float, ...]:
    """The smoother of a level that has `shrinkage` times fewer cells than the finest."""
    extra = min(_MOST_EXTRA_SMOOTHING, math.sqrt(max(1.0, shrinkage)))
    plane_spread = 2 ** (order + 1)
    return chebyshev_steps(
        spread * extra, round(_SWEEPS * extra * math.sqrt(spread / plane_spread))
    )


@dataclass(frozen=True)
class _Level:
    stencil: Stencil
    table: Array
    weights: Array
    inverse: Array  # of a diagonal matrix that bounds the operator from above
    steps: tuple[float, ...]
    freedom: Array  # the share of the coarse correction that each cell takes


@dataclass(frozen=True)
class _Scratch:
    rhs: Array
    fields: tuple[Array, Array]
    between: Array


def _scalings(weights: Array, bound: Array, stencil: Stencil) -> tuple[Array, Array, float]:
    """A level's `inverse` and `freedom`, with zeros in the padding, and the least share of a cell's
    diagonal that its weight makes up. `bound` becomes the weights times their freedom.
    """
    inverse, freedom, columns = np.empty(bound.shape), np.empty(bound.shape), stencil.lengths[2]

    def fill(weights: Array, bound: Array, inverse: Array, freedom: Array) -> float:
        np.add(weights, bound, out=inverse)
        bound /= 4**stencil.order
        np.add(weights, bound, out=freedom)
        inverse[:, columns:] = freedom[:, columns:] = np.inf
        np.divide(1.0, inverse, out=inverse)
        np.divide(bound, freedom, out=freedom)
        np.multiply(weights, freedom, out=bound)
        return (weights * inverse)[:, :columns].min()

    rows = (field.reshape(-1, bound.shape[-1]) for field in (weights, bound, inverse, freedom))
    return inverse, freedom, min(map_rows(fill, *rows, cost=12))


class Multigrid:
    """``K = W + lam P`` and an approximate inverse, on blocks of flattened grids.

    `weights` is W as one packed grid, and `steps` are the coarsenings of the penalty's stencil.
    Set-up costs a few passes over the grid.
    """

    def __init__(
        self, penalty: GridPenalty, steps: Sequence[Coarsening], weights: Array, lam: float
    ) -> None:
        self._penalty, self._steps = penalty, steps
        self._levels = list(self._build(weights, lam))
        self._idle: list[list[_Scratch]] = []

    def _build(self, weights: Array, lam: float) -> Iterator[_Level]:
        stencil = self._penalty.stencil
        for step in [*self._steps, None]:
            table, held = stencil.table(lam), stencil.bound(lam)
            inverse, freedom, least = _scalings(weights, held, stencil)
            if step is None or least > 1 / _EASY_SPREAD:
                steps = (1.0,) if step is None else chebyshev_steps(_EASY_SPREAD, _EASY_SWEEPS)
                yield _Level(stencil, table, weights, inverse, steps, inverse)
                return
            shrinkage = self._penalty.shape[0] / math.prod(stencil.lengths)
            steps = _smoothing_steps(step.spread, stencil.order, shrinkage)
            yield _Level(stencil, table, weights, inverse, steps, freedom)
            pooled = new_field((1, *step.coarse.shape))
            step.pool.shrink(pooled, held[None], np.empty(self._between(stencil, step.coarse, 1)))
            stencil, weights = step.coarse, pooled[0]

    @staticmethod
    def _between(fine: Stencil, coarse: Stencil, grids: int) -> tuple[int, ...]:
        return (grids, *coarse.shape[:2], fine.shape[2])

    @contextmanager
    def _scratch(self, grids: int) -> Iterator[list[_Scratch]]:
        """Work space for each level, which no other thread holds."""
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = []
        if not scratch or len(scratch[0].rhs) != grids:
            scratch = []
            for level, below in zip(self._levels, [*self._levels[1:], None], strict=True):
                rhs, first, second = (new_field((grids, *level.stencil.shape)) for _ in range(3))
                shape = self._between(level.stencil, below.stencil, grids) if below else (0,)
                scratch.append(_Scratch(rhs, (first, second), np.empty(shape)))
        yield scratch
        self._idle.append(scratch)

    def multiply(self, block: Array) -> Array:
        """``K @ block``."""
        top = self._levels[0]
        with self._scratch(block.shape[1]) as scratch:
            x, product = scratch[0].fields
            top.stencil.relax(product, self._penalty.pack(block, x), top.weights, top.table)
            return self._penalty.unpack(product)

    def __call__(self, block: Array) -> Array:
        """One cycle: roughly ``K^-1 @ block``."""
        with self._scratch(block.shape[1]) as scratch:
            self._penalty.pack(block, scratch[0].rhs)
            return self._penalty.unpack(self._cycle(0, scratch))

    def _cycle(self, depth: int, scratch: list[_Scratch]) -> Array:
        from mfshrink.structures.grid.kernels import scale_cells

        level, here = self._levels[depth], scratch[depth]

        def smooth(x: Array, spare: Array, steps: Sequence[float]) -> tuple[Array, Array]:
            for step in steps:
                level.stencil.relax(
                    spare, x, level.weights, level.table, here.rhs, level.inverse, 1.0, step
                )
                x, spare = spare, x
            return x, spare

        x, spare = here.fields
        over_rows(scale_cells, x, here.rhs, level.inverse, level.steps[0])
        x, spare = smooth(x, spare, level.steps[1:])
        if depth + 1 == len(self._levels):
            return x
        transfer = self._steps[depth]
        level.stencil.relax(spare, x, level.weights, level.table, here.rhs, level.freedom)
        transfer.restrict.shrink(scratch[depth + 1].rhs, spare, here.between)
        transfer.prolong.expand(x, self._cycle(depth + 1, scratch), here.between, level.freedom)
        return smooth(x, spare, level.steps)[0]
