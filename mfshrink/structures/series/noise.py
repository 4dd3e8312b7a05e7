"""Noise that is correlated along a series: estimating it, and noticing it when it was ignored."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.minimise import minimise
from mfshrink.fitting.search import by_criterion, pooled
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.structures.series.flattening import lag_sums

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit

# At 1 the noise is a random walk, which has no variance and hides the curve's level.
_MAX_AR1 = 0.99
_STRONG = 0.5
_TRIAL_AR1 = 0.8  # fits better than 0 does from a true correlation of about `_STRONG`
_CLEAR_GAIN = 10.0  # in twice the log likelihood
_CLOSE_FIT = 0.05  # the df per point from which a fit may have absorbed correlated noise


def _best_score(model: Any, rho: float, data: Data, per_target: bool) -> float:
    """The REML score per target at the best lam, up to a constant that rho does not change."""
    problem = model._with_ar1(rho)._problem(data.moderated(), Settings())
    scores = by_criterion(problem, "reml", per_target).score
    return pooled("reml", scores[None, :])[0].item()


def estimate_ar1(model: Any, data: Data, per_target: bool) -> tuple[float, bool]:
    """The correlation that is best by REML, each at its own best lam; and if it is a bound."""

    def scores(points: Array) -> Array:
        rhos = np.tanh(points[:, 0]).tolist()
        return np.array([[_best_score(model, rho, data, per_target)] for rho in rhos])

    reach = np.arctanh(_MAX_AR1)
    best = minimise(scores, -reach, reach, reach / 4, tolerance=5e-3)
    if not abs(best.value[0]) < 1e200:  # data with no noise at all say nothing of its correlation
        return 0.0, False
    return float(np.tanh(best.point[0])), bool(best.side[0])


def _lag_one(fit: "Fit") -> tuple[float, int]:
    """The correlation of neighbouring residuals, with each target scaled alike; and the pairs."""
    data = fit._problem.data
    products, squares, pairs = lag_sums(
        fit.model._description, data.values, fit._fitted, data.largest or 1.0
    )
    weights = weight_block(fit.model)
    rounding = ROUNDING_SQUARED * (1.0 if weights is None else weights.max(axis=0))
    pairs = np.where(squares > rounding * pairs, pairs, 0)
    each = quotient(products, squares)
    return float(each @ pairs / max(pairs.sum(), 1)), int(pairs.sum())


def _follows_correlated_noise(fit: "Fit") -> bool:
    """Such a fit leaves little correlation in its residuals, so only the likelihood shows it."""
    model, problem = fit.model, fit._problem
    if np.mean(np.ravel(fit.df.value) / problem.n_observed) < _CLOSE_FIT:
        return False
    data, per_target = problem.data, np.ndim(fit._lam) > 0
    plain, linked = (_best_score(model, rho, data, per_target) for rho in (0.0, _TRIAL_AR1))
    return (plain - linked) * data.n_targets > _CLEAR_GAIN


def noise_remarks(fit: "Fit") -> Iterator[str]:
    """What the summary of a fit along one axis says of its noise."""
    if rho := fit.model.ar1:
        if fit.model.ar1_at_bound:
            kind = "cannot be told from a trend" if rho > 0 else "is an alternating wave"
            yield f"ar1 stopped at the bound of its search, {rho:g}: the noise {kind}, so give ar1"
        return
    takes_ar1 = fit.model._description.design.where is None
    remedy = "ar1='auto'" if takes_ar1 else "a Spline with ar1='auto'"
    correlation, pairs = _lag_one(fit)
    if correlation > max(_STRONG, 3 / np.sqrt(max(pairs, 1))):
        yield (
            f"neighbouring residuals are correlated ({correlation:.2f}), so the bands are too "
            f"narrow: use {remedy}, or smooth less with df or cutoff"
        )
    elif takes_ar1 and _follows_correlated_noise(fit):
        yield (
            "the fit may follow correlated noise, which explains the data better: use "
            f"{remedy}, or give df or cutoff"
        )
