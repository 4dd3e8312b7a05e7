"""The Whittaker smoothers of 2-D and 3-D grids."""

from mfshrink._types import Array
from mfshrink.engines.smoothers.pencil import PencilSmoother
from mfshrink.probing.diagonal import VARIANCE_BIAS, variances_resolved
from mfshrink.probing.loop import Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.grid.pencil import GridPencil
from mfshrink.structures.grid.variance import VarianceSampler


class GridSmoother(PencilSmoother):
    """(W + lam P)^-1 W for any weights, applied by multigrid."""

    method = "iterative: multigrid conjugate gradients"
    pencil: GridPencil

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        return VarianceSampler(self.pencil, self.lam, atol, self.max_iter, self.pencil.weights)

    def nearby_variance(self, options: ProbeOptions) -> tuple[float, Array]:
        sampler = VarianceSampler(self.pencil, self.lam, VARIANCE_BIAS, self.max_iter)
        return sampler.lam, estimate_mean(sampler, options, variances_resolved).value
