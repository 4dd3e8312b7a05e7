"""The Whittaker smoothers of 2-D and 3-D grids."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.probing.loop import Sampler
from mfshrink.probing.routes import Eigenvalues, TraceRequest
from mfshrink.smoothers.base import Smoother, Solution
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.grid_trace import GridTraceSampler
from mfshrink.smoothers.grid_variance import VarianceSampler
from mfshrink.smoothers.pencil import PencilSmoother
from mfshrink.solvers.grid import GridPencil, GridSetup
from mfshrink.solvers.modes import GridModes


class GridSmoother(PencilSmoother):
    """(W + lam P)^-1 W for any weights, applied by multigrid."""

    pencil: GridPencil

    def solve(self, block: Array, start: Array | None = None) -> Solution:
        if not self.pencil.interpolates(self.lam):
            return super().solve(block, start)
        observed = self.pencil.weights[:, None] > 0
        if observed.all():
            return Solution(block.copy())
        solution = super().solve(block, start)
        assert solution.fitted is not None
        np.copyto(solution.fitted, block, where=observed)
        return solution

    def apply_adjoint(self, block: Array) -> Array:
        # The solution is of size 1 / lam in the gaps, which the weights then drop.
        pencil = self.pencil
        tighter = np.sqrt(min(1.0, pencil.solvable(self.lam) / pencil.weights.max()))
        rtol = max(self.accuracy * tighter, min(self.accuracy, 1e-12))
        solution, report = pencil.solve(block, self.lam, rtol, self.max_iter)
        return report.require(pencil.gram(solution))

    def eigenvalues(self) -> Eigenvalues | None:
        if self.pencil.interpolates(self.lam):
            return Eigenvalues(np.ones(1), np.array([np.count_nonzero(self.pencil.weights)]))
        if self.pencil.is_trend(self.lam):
            return Eigenvalues(np.ones(1), np.array([self.n_unit]))
        return None

    def exact_diagonal(self) -> Array | None:
        if self.pencil.interpolates(self.lam):
            return (self.pencil.weights > 0).astype(np.float64)
        if self.pencil.is_trend(self.lam):
            return self.pencil.weights * self.pencil.trend.variance()
        return None

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        return GridTraceSampler(self.pencil, [self.lam], request, self.max_iter)

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        return VarianceSampler(self.pencil, self.lam, atol, self.max_iter, self.pencil.weights)


class CompleteGridSmoother(Smoother):
    """The smoother of a grid with one weight and no gaps, which the penalty's modes diagonalise."""

    lam: float
    _caches = ("_modes", "_nodes")

    def __init__(self, setup: GridSetup, weight: float, lam: float) -> None:
        super().__init__(setup.penalty.shape[0])
        self.setup, self.weight, self.lam = setup, weight, lam
        self.n_unit = setup.penalty.nullity

    @cached_property
    def _modes(self) -> GridModes:
        return self.setup.modes()

    @cached_property
    def _nodes(self) -> Array:
        return self._modes.nodes(self.weight)

    def apply(self, block: Array) -> Array:
        if self.lam == 0:
            return block.copy()
        offset = block[:1]  # constants pass unchanged, and a large one would cost digits
        amounts = self._modes.analyse(block - offset) * RIDGE.kept(self._nodes, self.lam)
        return self._modes.combine(amounts) + offset

    def eigenvalues(self) -> Eigenvalues:
        nodes = self._nodes[:, 0]
        return Eigenvalues(RIDGE.kept(nodes, self.lam), None, RIDGE.dropped(nodes, self.lam))

    def exact_diagonal(self) -> Array:
        return self._modes.combine(RIDGE.kept(self._nodes, self.lam), 2)[:, 0]
