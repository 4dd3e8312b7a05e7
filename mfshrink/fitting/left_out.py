"""A check on a close fit to counts or shares: how well it predicts what is left out.

Real counts vary more than in proportion to their mean. One dispersion is then too small for the
large ones, so a smoother follows their noise, and that lowers the dispersion further. A design's
held-out error gains nothing by this check.
"""

import numpy as np

from mfshrink._arrays import column_products, column_totals
from mfshrink._types import Array
from mfshrink.fitting.likelihood import Point
from mfshrink.fitting.one_penalty import OnePenalty
from mfshrink.fitting.search import by_criterion

LEFT_OUT_NOTE = "lam is by held-out error: REML followed the noise of the larger counts"
_CLOSE = 0.2  # the df over the effective number of rows, from which a fit may follow noise
_STRIDE, _MOST_STRIDES = 5.0, 20  # a ratio of lams that is worth a change
_HELD, _NO_WEIGHT = 0.15, 1e-9  # the share of the rows; and their weight, which keeps all observed
_RTOL = 1e-3


def _by_holding_out(working: OnePenalty, lams: Array, point: Point) -> Array:
    """The best of rising lams for some rows set aside, at one solve each."""
    rng, weights = np.random.default_rng(working.settings.probing.seed), point.curvature
    is_held = rng.random((len(weights), 1)) < _HELD
    values, scale = working.likelihood.response(point, weights), weights * is_held
    working.reweighted(weights * np.where(is_held, _NO_WEIGHT, 1))
    problem, solution, errors = working.problem_of(values, _RTOL), point.solution, []
    for stride in range(_MOST_STRIDES):
        solution = working.solve(problem, lams * _STRIDE**stride, solution)
        residuals = values - working.likelihood.masked(problem.fitted(solution))
        found = column_products(scale * residuals, residuals)
        errors.append(found if lams.size > 1 else found.sum(keepdims=True))
        if (np.argmin(errors, axis=0) < stride).all():
            break
    return lams * _STRIDE ** np.argmin(errors, axis=0)


def left_out_lams(working: OnePenalty, lams: Array, point: Point) -> Array | None:
    """Far higher lams than those that Laplace's criterion chose, if any predict better."""
    likelihood, weights = working.likelihood, point.curvature
    if working.is_design or likelihood.knows_dispersion or not likelihood.has_changing_weights:
        return None
    rows = column_totals(None, weights) ** 2 / column_products(weights, weights)
    is_close = working.df > _CLOSE * rows
    is_close = (is_close if lams.size > 1 else np.mean(is_close) >= 0.5) & np.isfinite(lams)
    if not is_close.any():
        return None
    problem = working.linearised(point, weights, _RTOL).problem
    if problem.exact:
        rival = by_criterion(problem, "loo", lams.size > 1)
        found = np.where(np.isfinite(rival.score), rival.lam, lams)
    else:  # probed leverages would take many times as long as the fit
        found = _by_holding_out(working, lams, point)
    wins = is_close & (found >= _STRIDE * lams)
    return np.where(wins, found, lams) if wins.any() else None
