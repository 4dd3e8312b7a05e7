"""W + lam P on a grid, solved by conjugate gradients with multigrid."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.operators.differences import GridPenalty
from mfshrink.solvers.cg import System, ratio_or_zero, solve
from mfshrink.solvers.coarsening import Coarsening, coarsenings
from mfshrink.solvers.modes import GridModes, ModeStore
from mfshrink.solvers.multigrid import Multigrid
from mfshrink.solvers.pencil import Pencil
from mfshrink.solvers.report import SolveReport, StopReason
from mfshrink.solvers.trend import Trend

# Columns share no work in a stencil, so only small grids gain from solving several at once.
_CELLS_PER_BLOCK = 2**17
# Threads that share one solve on a larger grid lose little, and need the memory of one.
_MOST_CELLS_SIDE_BY_SIDE = 2**22
# The search stops this close to the limits of lam, and solves treat them as reached at the cube.
_NEAR_LIMIT = 1e-4
ROUNDING = 1e-14  # what is left of y at this share of its length is rounding error


class GridSetup:
    """A penalty, and the set-up for it that depends on neither the weights nor lam."""

    def __init__(self, penalty: GridPenalty, store: ModeStore | None = None) -> None:
        self.penalty, self.store = penalty, store or ModeStore()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return GridSetup, (self.penalty, self.store)

    @cached_property
    def coarsenings(self) -> list[Coarsening]:
        return coarsenings(self.penalty.stencil)

    def modes(self, counts: tuple[int, ...] | None = None) -> GridModes:
        """The lowest `counts` modes along each axis; by default all."""
        return GridModes(self.penalty, counts or self.penalty.grid, self.store)

    def lam_range(self, least_weight: float, mean_weight: float) -> tuple[float, float]:
        """The lams at which the smoother is as good as an interpolation, and as the trend."""
        penalty, order = self.penalty, self.penalty.order
        slowest = [
            penalty.factors[axis] * (np.pi / penalty.grid[axis]) ** (2 * order)
            for axis in penalty.penalised_axes
        ]
        least_value = max(min(slowest, default=1.0), 1e-100)
        return _NEAR_LIMIT * least_weight / 4**order, mean_weight / least_value / _NEAR_LIMIT


class GridPencil(Pencil):
    """The pencil of a grid with flat `weights`, which may be zero."""

    _caches = ("_packed_weights", "_roots")

    def __init__(self, setup: GridSetup, weights: Array, typical_lam: float | None = None) -> None:
        self.setup, self.weights = setup, weights
        self.size = self.rows = len(weights)
        self.trend = Trend(setup.penalty, weights)
        self.n_unit, self.root_rows = self.trend.dimension, setup.penalty.root_rows
        self.block = int(np.clip(_CELLS_PER_BLOCK // self.size, 1, 8))
        self.concurrent = self.size <= _MOST_CELLS_SIDE_BY_SIDE
        least_weight = weights.min(where=weights > 0, initial=np.inf)
        self.lam_range = setup.lam_range(least_weight, weights.mean())
        if typical_lam is None:  # here the smoother averages about 10 cells along each axis
            typical_lam = weights.mean() * 10.0**setup.penalty.order
        self.typical_lam = float(np.clip(typical_lam, *self.lam_range))

    @cached_property
    def _packed_weights(self) -> Array:
        return self.setup.penalty.pack(self.weights)[0]

    @cached_property
    def _roots(self) -> Array:
        return np.sqrt(self.weights)[:, None]

    def expand(self, coef: Array) -> Array:
        return self._roots * coef

    def gather(self, whitened: Array) -> Array:
        return self._roots * whitened

    def gram(self, coef: Array) -> Array:
        return self.weights[:, None] * coef

    def penalty(self, coef: Array) -> Array:
        return self.setup.penalty.apply(coef)

    @property
    def penalty_diagonal(self) -> Array:  # type: ignore[override]
        return self.setup.penalty.diagonal()

    def root_adjoint(self, block: Array) -> Array:
        return self.setup.penalty.root_adjoint(block)

    def penalised_part(self, whitened: Array) -> Array:
        part = whitened * (self._roots > 0)
        for _ in range(2):  # the second pass removes the rounding of a large trend
            part -= self.expand(self.trend.solve(self.gather(part)))
        lengths = np.linalg.norm(part, axis=0), np.linalg.norm(whitened, axis=0)
        part[:, lengths[0] <= ROUNDING * lengths[1]] = 0
        return part

    def interpolates(self, lam: float) -> bool:
        """Whether lam is too small to tell from 0."""
        return lam <= self.lam_range[0] * _NEAR_LIMIT**2

    def is_trend(self, lam: float) -> bool:
        """Whether lam is too large to tell from infinity."""
        return lam >= self.lam_range[1] / _NEAR_LIMIT**3

    def solvable(self, lam: float) -> float:
        """A finite positive lam with the same smoother."""
        least, most = self.lam_range
        return min(max(lam, least * _NEAR_LIMIT**2), most / _NEAR_LIMIT**3)

    def system(self, lam: float) -> System:
        setup = self.setup
        cycle = Multigrid(
            setup.penalty, setup.coarsenings, self._packed_weights, self.solvable(lam)
        )
        return System(cycle.multiply, cycle, block=self.block)

    def solve(
        self,
        rhs: Array,
        lam: float,
        rtol: float,
        max_iter: int | None,
        start: Array | None = None,
        system: System | None = None,
    ) -> tuple[Array, SolveReport]:
        """As for any pencil, given its `system` if that is at hand.

        The trend is solved apart, so that neither an offset in y nor a huge lam costs digits.
        """
        trend = self.trend.solve(rhs)
        if self.is_trend(lam):
            return trend + self.trend.solve(rhs - self.gram(trend)), SolveReport()
        if start is not None:
            start = start - self.trend.solve(self.gram(start))
        rest = rhs - self.gram(trend)
        solution, report = solve(
            system or self.system(lam), rest, rtol=rtol, max_iter=max_iter, start=start
        )
        if not report.converged:
            # Near the trend the rest is too small to matter, and rounding may swamp it.
            sizes = (np.linalg.norm(part, axis=0) for part in (solution, solution + trend))
            if (error := report.error * float(ratio_or_zero(*sizes).max())) <= rtol:
                report = SolveReport(report.iterations, error, StopReason.ESTIMATED)
        solution += trend
        return solution, report
