"""The default lam of an extreme expectile, for a series with peaks on the other side.

Peaks are many points wide, so any criterion for independent noise takes them for signal, and the
expectile climbs them. For a baseline they are the noise. Its dispersion is then measured on sums
over blocks that are wider than a peak: the method of batch means.
"""

from dataclasses import replace

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.fitting import laplace
from mfshrink.fitting.families import Expectile
from mfshrink.fitting.irls import Linearised, converge_by_groups
from mfshrink.fitting.likelihood import Point
from mfshrink.fitting.one_penalty import OnePenalty, as_given
from mfshrink.fitting.proposals import scanned
from mfshrink.fitting.search import by_df

BASELINE_NOTE = "lam is for a baseline, with the peaks as noise: criterion='reml' follows them"
_EXTREME = 0.05  # the greatest tau, or 1 - tau, that stands for a baseline
_BLOCKS, _FEWEST_POINTS = 32, 100
_FIRST_DF, _MOST_DF = 8, 16  # about
_USUAL_WEIGHT = 3.0  # of a baseline's points on average, over tau
# Peaks leave residuals that are this skewed, and this like their neighbours. A wave is not skewed,
# and skewed noise is not correlated.
_SKEWNESS, _CORRELATION = 0.7, 0.5
_JUDGED = 32  # series of a batch
_TOLERANCE = 0.1  # on log lam


def _has_peaks(working: OnePenalty, lam: float, order: Array | slice, side: float) -> bool:
    count = working.likelihood.y.shape[1]
    some = working.targets(slice(None, None, -(-count // _JUDGED)))
    likelihood, fitted = (
        some.likelihood,
        converge_by_groups(some, np.full((1, 1), lam), None).fitted,
    )
    assert fitted is not None
    residuals = side * (likelihood.y - likelihood.eta(fitted))
    if likelihood.seen is not None:
        residuals = np.where(likelihood.seen, residuals, np.nan)
    centred = (residuals - np.nanmean(residuals, axis=0))[order]
    scaled = centred * quotient(1, np.nanstd(centred, axis=0))
    pairs = scaled[1:] * scaled[:-1]
    correlation = quotient(np.nansum(pairs, axis=0), 1.0 * np.isfinite(pairs).sum(axis=0))
    is_peaked = (np.nanmean(scaled**3, axis=0) > _SKEWNESS) & (correlation > _CORRELATION)
    return bool(is_peaked.mean() >= 0.5)


def for_baseline(working: OnePenalty, per_target: bool) -> laplace.Proposer | None:
    """The proposer of a baseline's lam, if that is what the family and the data call for."""
    family, (size, count) = working.likelihood.family, working.likelihood.y.shape
    if not isinstance(family, Expectile) or size < _FEWEST_POINTS:
        return None
    if (tail := min(family.tau, 1 - family.tau)) > _EXTREME + 1e-12:
        return None
    first, x = working.targets(slice(1)), working.model._description.design.x
    weights = working.likelihood.weights
    first.reweighted(np.ones((size, 1)) if weights is None else weights.mean(1, keepdims=True))
    try:
        problem = first.problem_of(np.zeros((size, 1)), working.settings.rtol)
        start, least = (
            _USUAL_WEIGHT * tail * float(by_df(problem, df).lam[0]) for df in (_FIRST_DF, _MOST_DF)
        )
    except ValueError:  # the model is too stiff to climb a peak
        return None
    order = slice(None) if x is None else np.argsort(x, kind="stable")
    if not _has_peaks(working, start, order, np.sign(0.5 - family.tau)):
        return None
    edges = np.arange(_BLOCKS) * size // _BLOCKS

    def propose(local: Linearised, point: Point, lams: Array | None) -> laplace.Proposal:
        if lams is None:
            lams = np.full((1, count if per_target else 1), start)
            return laplace.Proposal(lams, np.zeros(lams.shape), np.inf, _TOLERANCE, local)
        squares = (np.add.reduceat(point.score[order], edges) ** 2).sum(axis=0)
        left = np.maximum(1 - local.problem.df(as_given(lams)).value / _BLOCKS, 0.25)
        precision = quotient(left * local.weights.sum(axis=0), squares)

        def scores(terms: Terms) -> Array:
            return precision * terms.penalised_rss + terms.log_det

        return replace(scanned(local, scores, per_target, least), tolerance=_TOLERANCE)

    return propose
