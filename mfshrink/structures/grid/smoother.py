"""The Whittaker smoothers of 2-D and 3-D grids."""

from collections.abc import Callable
from functools import partial

from mfshrink._types import Array
from mfshrink.engines.smoothers.pencil import PencilSmoother, in_shares
from mfshrink.linalg.measure import Measure
from mfshrink.probing.diagonal import VARIANCE_BIAS, variances_resolved
from mfshrink.probing.loop import Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.grid.control import Control, GridTraceSampler
from mfshrink.structures.grid.pencil import GridPencil
from mfshrink.structures.grid.variance import VarianceSampler


class GridSmoother(PencilSmoother):
    """(W + lam P)^-1 W for any weights, applied by multigrid."""

    method = "iterative: multigrid conjugate gradients"
    pencil: GridPencil

    def path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return GridTraceSampler(self.pencil, lams, request, self.max_iter)

    def control(self, widening: float) -> Callable[[Array], Measure]:
        return partial(in_shares, Control(self.pencil, self.lam / widening), self.lam)

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        return VarianceSampler(self.pencil, self.lam, atol, self.max_iter, self.pencil.weights)

    def variance(self, options: ProbeOptions) -> Array:
        if self.pencil.is_limit(self.lam):
            return super().variance(options)
        sampler = VarianceSampler(self.pencil, self.lam, VARIANCE_BIAS, self.max_iter)
        return estimate_mean(sampler, options, variances_resolved).value
