"""The default lam of a series: REML's, unless that takes a plain signal for noise.

REML expects most of a curve's power at the slowest frequencies. A seasonal wave has none there, so
with few points to a period the likelihood may prefer a line and call the wave noise. GCV has no
such prior, but it follows weakly correlated noise, and has spurious minima on few points. So its
lam is taken only where it predicts far better, or somewhat better with residuals that oscillate,
as correlated noise does not. The constants were chosen on real series.

Lags count observed points, so rows of NaN change nothing. Among the few pairs that gaps leave at a
true lag, noise would pass for a wave.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, quotient, spans
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, score
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.direct import widened
from mfshrink.engines.problem import Problem
from mfshrink.fitting.empty import restricted
from mfshrink.fitting.search import by_criterion
from mfshrink.structures.series.kernels.residuals import lag_one
from mfshrink.structures.series.system import repeated

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit

# GCV must fall to this share of its value at REML's lam. Following noise whose neighbours correlate
# by 0.5 brings it to about 0.65.
_SHARE = 0.5
# Or to this intercept plus this slope times the depth of the residuals' lowest autocorrelation.
_SHARE_OF_WAVE = 0.2, 2.0
_EVIDENCE = 10.0  # n times the fall in log GCV: short white noise seldom gives as much
_CORRELATION = 0.18  # of neighbouring residuals: with less, no lam brings GCV down enough


def _in_order(description: LeastSquares, values: Array, fitted: Array, unit: float) -> list[Array]:
    """The values, the fit and the factor that gives a residual weight 1, in the order of x."""
    weights, rows = (
        description.weights,
        description.design.neighbouring_rows(*description.penalties),
    )
    weights = None if weights is None else weights.reshape(len(weights), -1)
    if rows is not None:
        values, fitted = values[rows], fitted[rows]
        weights = None if weights is None else weights[rows]
    if weights is None:
        return [values, fitted, repeated(1 / unit, values.shape)]
    scales = np.sqrt(weights / weights.max(initial=1e-300)) / unit
    return [values, fitted, widened(scales, values.shape[1])]


def lag_sums(description: LeastSquares, values: Array, fitted: Array, unit: float = 1.0) -> Array:
    """For each target, sums over neighbouring residuals: of products, of squares, and of pairs."""
    values, fitted, scales = _in_order(description, values, fitted, unit)
    sums = np.zeros((3, values.shape[1]))
    lag_one([values, fitted, sums, scales], (), cells=0, operations=20 * len(values))
    return sums


def may_hide_signal(sums: Array) -> Array:
    """From `lag_sums`: whether residuals could be correlated enough to repay a second search."""
    products, squares, pairs = sums
    return products * pairs > (_CORRELATION * pairs - np.sqrt(pairs)) * squares


def _troughs(description: LeastSquares, problem: Problem, lam: Any) -> Array:
    """How far below 0 each target's residual autocorrelation falls, at any lag."""
    fitted = problem.fitted(problem.solve(lam))
    values, fitted, scales = _in_order(description, problem.data.values, fitted, 1.0)
    depths = np.zeros(values.shape[1])
    for group in spans(len(depths), CACHED_ENTRIES // len(values)):
        own = scales[:, group]
        residuals = np.where(own > 0, (values[:, group] - fitted[:, group]) * own, np.nan)
        if (is_gap := np.isnan(residuals)).any():
            order = np.argsort(is_gap, axis=0, kind="stable")[: (~is_gap).sum(axis=0).max()]
            residuals = np.take_along_axis(residuals, order, axis=0)
        length = 2 << len(residuals).bit_length()
        spectrum = np.fft.rfft(np.nan_to_num(residuals), length, axis=0)
        products = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)
        depths[group] = quotient(-products.min(axis=0), products[0])
    return depths


def measure(description: LeastSquares, problem: Problem, lam: Any) -> Array:
    """For each target: GCV, the depth of its residuals' lowest autocorrelation, and its size."""
    terms = problem.terms(np.reshape(lam, (1, -1)), NEEDS["gcv"])
    gcv = score("gcv", terms, problem.n_observed, problem.n_unit)[0]
    return np.array(
        np.broadcast_arrays(gcv, _troughs(description, problem, lam), problem.n_observed)
    )


def as_one_target(measures: Array) -> Array:
    """`measure` for a lam that the targets share, leaving out those with no score."""
    gcv, depths, sizes = measures[:, np.isfinite(measures[0])]
    return np.array(
        [[gcv.sum() / max(len(gcv), 1)], [gcv @ depths / (gcv.sum() or 1)], [sizes.sum()]]
    )


def is_far_better(rival_gcv: Array, measures: Array) -> Array:
    """Whether the lam with this GCV should replace the one that gave these `measures`."""
    gcv, depths, sizes = measures
    needed = np.maximum(_SHARE, _SHARE_OF_WAVE[0] + _SHARE_OF_WAVE[1] * depths)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = rival_gcv / gcv
        return (share < needed) & (-sizes * np.log(share) > _EVIDENCE)


def unflattened(fit: "Fit") -> "Fit":
    """This fit by REML; or, if it flattens a signal, one with GCV's lam where it does."""
    model, data, lams = fit.model, fit._problem.data, np.array(fit._lam, ndmin=1)
    moderate = data.moderated()
    sums = lag_sums(
        model._description, data.values, fit._fitted, 1.0 if moderate is data else data.largest
    )
    is_shared = lams.size < data.n_targets
    suspects = may_hide_signal(sums.sum(axis=1, keepdims=True) if is_shared else sums) & (lams > 0)
    if not suspects.any():
        return fit
    if not suspects.all():
        model, moderate = restricted(model, moderate, suspects)
    model = model._for_search(moderate)
    problem, firm = model._problem(moderate, fit._problem.settings), lams[suspects]
    rival = by_criterion(problem, "gcv", not is_shared)
    measures = measure(model._description, problem, firm if firm.size > 1 else float(firm[0]))
    wins = is_far_better(rival.score, as_one_target(measures) if is_shared else measures)
    if not (wins := wins & (rival.lam < firm)).any():
        return fit
    changed, at_boundary = np.flatnonzero(suspects)[wins], fit._at_boundary.copy()
    lams[changed], at_boundary[changed] = rival.lam[wins], rival.at_boundary[wins]
    lam = lams if np.ndim(fit._lam) else float(lams[0])
    which = f" for {len(changed)} series" * (lams.size > 1)
    return fit._refitted(
        lam, at_boundary, f"lam is GCV's{which}: REML took a plain signal for noise"
    )
