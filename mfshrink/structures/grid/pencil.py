"""W + lam P on a grid, solved by conjugate gradients with multigrid."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._arrays import least_positive
from mfshrink._types import Array
from mfshrink.linalg.cg import System
from mfshrink.linalg.limits import NEAR_LIMIT
from mfshrink.linalg.weighted import WeightedPencil, block_for
from mfshrink.parallel.passes import reduce_rows
from mfshrink.structures.graph.dense import DensePenalty
from mfshrink.structures.grid.coarsening import Grid
from mfshrink.structures.grid.control import Control
from mfshrink.structures.grid.modes import ModeStore
from mfshrink.structures.grid.multigrid import Multigrid
from mfshrink.structures.grid.penalty import GridPenalty
from mfshrink.structures.grid.trend import Trend

# Threads that share one solve on a larger grid lose little, and need the memory of one.
_MOST_CELLS_SIDE_BY_SIDE = 2**22
# Between axes whose lams differ more, rounding in the stiffer one hides the other.
_MOST_RATIO = 1e16
TREND_RESIDUE = 1e-14  # what is left of y at this share of its length is rounding error


class GridSetup:
    """A penalty, and the set-up for it that depends on neither the weights nor lam."""

    def __init__(self, penalty: GridPenalty, store: ModeStore | None = None) -> None:
        self.penalty, self.store = penalty, store or ModeStore()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return GridSetup, (self.penalty, self.store)

    def with_factors(self, factors: tuple[float, ...]) -> "GridSetup":
        """The same with the sum along each axis multiplied by its factor, from 0 to 1."""
        penalty = GridPenalty(self.penalty.grid, self.penalty.order, factors)
        if any(0 < factor * _MOST_RATIO < 1 - 1e-9 for factor in penalty.factors):
            raise ValueError(
                f"lam must differ at most {_MOST_RATIO:g}-fold between axes: give 0 for an axis "
                "that should not be smoothed"
            )
        return GridSetup(penalty, self.store)

    @cached_property
    def dense(self) -> DensePenalty:
        penalty = self.penalty
        root = penalty.root(np.eye(penalty.shape[0]))
        return DensePenalty(root, penalty.nullity, shape=penalty.grid)

    @cached_property
    def finest(self) -> Grid:
        return Grid(self.penalty.stencil)

    def lam_range(self, least_weight: float, mean_weight: float) -> tuple[float, float]:
        """The lams at which the smoother is as good as an interpolation, and as the trend."""
        penalty, order = self.penalty, self.penalty.order
        slowest = [
            penalty.factors[axis] * (np.pi / penalty.grid[axis]) ** (2 * order)
            for axis in penalty.penalised_axes
        ]
        least_value = max(min(slowest, default=1.0), 1e-100)
        return NEAR_LIMIT * least_weight / 4**order, mean_weight / least_value / NEAR_LIMIT


class GridPencil(WeightedPencil):
    """The pencil of a grid with flat `weights`, which may be zero."""

    _caches = ("_roots",)
    _rounding = TREND_RESIDUE

    def __init__(self, setup: GridSetup, weights: Array, typical_lam: float | None = None) -> None:
        self.setup, self.weights = setup, weights
        self.size = self.rows = len(weights)
        self.free = Trend(setup.penalty, weights)
        self.nullity, self.root_rows = self.free.dimension, setup.penalty.root_rows
        self.block = block_for(self.size)
        self.concurrent = self.size <= _MOST_CELLS_SIDE_BY_SIDE
        mean = reduce_rows(np.add, np.sum, weights) / self.size
        self.lam_range = setup.lam_range(least_positive(weights), mean)
        self.lam_limits = self.lam_range[0] * NEAR_LIMIT**2, self.lam_range[1] / NEAR_LIMIT**3
        if typical_lam is None:  # here the smoother averages about 10 cells along each axis
            typical_lam = mean * 10.0**setup.penalty.order
        self.typical_lam = float(np.clip(typical_lam, *self.lam_range))

    def penalty(self, coef: Array) -> Array:
        return self.setup.penalty.apply(coef)

    @property
    def penalty_diagonal(self) -> Array:  # type: ignore[override]
        return self.setup.penalty.diagonal()

    def root_adjoint(self, block: Array) -> Array:
        return self.setup.penalty.root_adjoint(block)

    def control(self, lam: float) -> Control:
        return Control(self.setup.penalty, self.setup.store, self.weights, self.solvable(lam))

    def system(self, lam: float) -> System:
        penalty, lam = self.setup.penalty, self.solvable(lam)
        cycle = Multigrid(penalty, self.setup.finest, self.weights, lam)
        return System(
            partial(penalty.apply, weights=self.weights, lam=lam), cycle, block=self.block
        )
