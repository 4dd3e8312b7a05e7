"""The smoother of a long signal under a general penalty."""

from functools import cached_property

import numpy as np
from scipy.special import ndtri

from mfshrink._arrays import scale_by
from mfshrink._types import Array
from mfshrink.engines.smoothers.pencil import PencilSampler, PencilSmoother
from mfshrink.estimate import Estimate
from mfshrink.probing.loop import MIN_PROBES, Moments, Sampler
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.graph.pencils import SignalPencil

_NEARLY_NORMAL = 1e4  # the df from which the skew of one sample cannot matter
_FEW_PROBES = 4  # the df * rtol^2 from which three probes are sure to be enough


class _Bounded(Moments):
    """Samples of a large df. Their variance is at most 2 df, so one of them gives an interval."""

    @property
    def least_count(self) -> int:
        return 1

    def __add__(self, other: Moments) -> Moments:
        return _Bounded(**vars(super().__add__(other)))

    def estimate(self, method: str) -> Estimate:
        if self.count >= MIN_PROBES:
            return super().estimate(method)
        stderr = np.sqrt(2 * self.mean / self.count)
        reach = ndtri(0.975) * stderr + self.bias
        interval = (self.mean - reach, self.mean + reach)
        return Estimate(self.mean, stderr, interval, self.count, method)


class _BoundedSampler(PencilSampler):
    first_probes = 1

    def __call__(self, probes: Probes) -> Moments:
        return _Bounded(**vars(super().__call__(probes)))


class PenalizedSmoother(PencilSmoother):
    """(W + lam P)^-1 W. Its limits are exact, and so are its leverages if P has a narrow band."""

    pencil: SignalPencil

    def apply_adjoint(self, block: Array) -> Array:
        pencil, solution = self.pencil, self.inverse(block)
        lam = pencil.solvable(self.lam)
        is_heavy = pencil.diagonal > 4 * lam * pencil.matrix.diagonal
        if pencil.is_limit(lam) or not is_heavy.any():
            return scale_by(solution, self.weights)
        # The solution is of size 1 / lam in the gaps, and its error would swamp the other rows.
        rest = block - lam * pencil.penalty(solution)
        return np.where(is_heavy[:, None], rest, scale_by(solution, self.weights))

    @cached_property
    def _exact_variance(self) -> Array | None:
        pencil = self.pencil
        if pencil.is_limit(self.lam):
            return pencil.limit.variance()
        return pencil.matrix.inverse_diagonal(pencil.diagonal, pencil.solvable(self.lam))

    def exact_diagonal(self) -> Array | None:
        if self.pencil.interpolates(self.lam):
            return super().exact_diagonal()
        variance = self._exact_variance
        return None if variance is None else np.minimum(self.pencil.diagonal * variance, 1)

    def exact_trace(self, power: int) -> float | None:
        if power == 1 and (diagonal := self.exact_diagonal()) is not None:
            return float(diagonal.sum())
        return super().exact_trace(power)

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        pencil = self.pencil
        if request.powers == (1,) and pencil.matrix.knows_diagonal:
            least_df = np.sum(pencil.weights / (pencil.weights + self.lam * pencil.matrix.diagonal))
            if least_df > _NEARLY_NORMAL and least_df * request.rtol**2 > _FEW_PROBES:
                sampler = _BoundedSampler(pencil, [self.lam], request, self.max_iter, self.n_unit)
                sampler.block = 1
                return sampler
        return super().trace_sampler(request)

    def nearby_variance(self, options: ProbeOptions) -> tuple[float, Array]:
        if (variance := self._exact_variance) is None:
            return super().nearby_variance(options)
        return self.pencil.solvable(self.lam), variance
