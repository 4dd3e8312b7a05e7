"""The Whittaker smoothers of 2-D and 3-D grids."""

from collections.abc import Callable
from functools import cached_property, partial

from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.smoothers.pencil import PencilSmoother, in_shares
from mfshrink.linalg.measure import Measure
from mfshrink.probing.loop import Sampler
from mfshrink.probing.routes import Eigenvalues, TraceRequest
from mfshrink.structures.grid.control import Control, GridTraceSampler
from mfshrink.structures.grid.modes import GridModes
from mfshrink.structures.grid.pencil import GridPencil, GridSetup
from mfshrink.structures.grid.variance import VarianceSampler


class GridSmoother(PencilSmoother):
    """(W + lam P)^-1 W for any weights, applied by multigrid."""

    pencil: GridPencil

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        return GridTraceSampler(self.pencil, [self.lam], request, self.max_iter)

    def control(self, widening: float) -> Callable[[Array], Measure]:
        return partial(in_shares, Control(self.pencil, self.lam / widening), self.lam)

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
