"""The Normal distribution of N, for when Var(N) is large: only two traces are needed."""

import math
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.analysis.spectrum.distribution import Spectrum, confined, normal_table
from mfshrink.analysis.spectrum.plan import PER_SHIFT, PER_SPREAD, Subject
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.probing.hutchinson import ProductSampler
from mfshrink.probing.loop import Sampler, gather
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Measurable, TraceRequest
from mfshrink.probing.trace import cheapest_mean

# The Edgeworth terms of the most skewed Bernoulli sum, the Poisson, per 1/sd and per 1/variance.
_SKEWNESS, _KURTOSIS = 0.126, 0.06
_FIRST_PROBES = 64


def normal_error(variance: float) -> float:
    """The furthest that a Bernoulli sum with this variance lies from the rounded Normal."""
    variance = max(variance, 1e-300)
    return min(1.0, _SKEWNESS / math.sqrt(variance) + _KURTOSIS / variance)


def normal_spectrum(
    moments: tuple[float, float], support: tuple[int, int], error: float, n_probes: int = 0
) -> Spectrum:
    start, table = confined(*normal_table(*moments), *support)
    return Spectrum(start, table, moments, support, method="normal", error=error, n_probes=n_probes)


@dataclass(frozen=True)
class _Request(TraceRequest):
    """tr A is wanted to a fraction of the standard deviation, and tr A^2 only of the variance.

    That halves the steps of each solve. The variance is taken as `share` of tr A, or `variance`.
    """

    tol: float
    variance: float
    share: float

    def bias_allowed(self, values: Array) -> Array:
        variance = np.maximum(self.variance, self.share * np.abs(values[0]))
        return 0.1 * self.tol * np.array([np.sqrt(variance) / PER_SHIFT, variance / PER_SPREAD])


def _least_variance(tol: float) -> float:
    """The variance from which the Normal's own error takes at most half of `tol`."""
    return ((_SKEWNESS + math.sqrt(_SKEWNESS**2 + 2 * _KURTOSIS * tol)) / tol) ** 2


def _request(tol: float, variance: float, share: float) -> _Request:
    return _Request((1, 2), 0.0, tol * math.sqrt(variance), tol, variance, share)


def has_own_sampler(operator: Measurable, tol: float) -> bool:
    return operator.trace_sampler(_request(tol, 1.0, 0.0)) is not None


def _variance(traces: Estimate) -> float:
    return float(traces.value[0] - traces.value[1])


def _sampling_error(traces: Estimate) -> float:
    variance, widths = max(_variance(traces), 1e-300), traces.half_width
    return float(PER_SHIFT * widths[0] / math.sqrt(variance) + PER_SPREAD * widths.sum() / variance)


def by_traces(subject: Subject, tol: float, options: ProbeOptions) -> Spectrum | None:
    """The Normal with estimated moments; None as soon as the variance proves too small for it."""
    operator, form, least = subject.smoother, subject.form, _least_variance(tol)
    by_products = ProductSampler(operator, form.operator, (1, 2), form.n_unit)

    def sampler(variance: float, share: float) -> Sampler:
        return operator.trace_sampler(_request(tol, variance, share)) or by_products

    def excess(traces: Estimate) -> float:
        if _variance(traces) < least:
            return 0.0
        return _sampling_error(traces) / (tol - normal_error(_variance(traces)))

    def result(traces: Estimate) -> Spectrum:
        moments = float(traces.value[0]), max(_variance(traces), 0.0)
        error = min(1.0, normal_error(moments[1]) + _sampling_error(traces))
        return normal_spectrum(moments, subject.support, error, traces.n_probes)

    # The first run guesses how accurate its solves must be, and is usually the only one.
    first = gather(
        sampler(least, 0.1),
        options,
        excess,
        give_up=lambda moments, needed: moments.count >= 8 and needed > _FIRST_PROBES,
    )
    traces, unsure = first.estimate(""), float(np.sum(first.bias))
    if excess(traces) > 1 or _variance(traces) < least <= _variance(traces) + unsure - least:
        careful = sampler(max(least, 0.7 * (_variance(traces) - unsure)), 0.0)
        try:
            traces = cheapest_mean(careful, options, excess, by_products)
        except ConvergenceError as error:
            if not isinstance(error.result, Estimate):
                raise
            traces = error.result
    return result(traces) if _variance(traces) >= least else None
