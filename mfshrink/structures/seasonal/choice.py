"""Choosing the variances of a seasonal model, and its rate of growth, from the data.

Whittle's likelihood picks the harmonics and gives first values. Those stand for a long series with
few gaps. Otherwise REML refines them: on the whole series if that is quick, and else on a few
stretches of it, which settle all that changes fast enough for them to see.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mfshrink._arrays import EPS
from mfshrink._types import Array
from mfshrink.structures.seasonal.filtering import each_series
from mfshrink.structures.seasonal.growth import with_growth
from mfshrink.structures.seasonal.periodogram import Periodogram
from mfshrink.structures.seasonal.sources import WALK, Sources
from mfshrink.structures.seasonal.spread import relevance, unseen_phases
from mfshrink.structures.seasonal.states import States
from mfshrink.structures.seasonal.stretches import (
    MOST_SERIES,
    by_reml,
    deviances,
    steps_afforded,
    stretches_of,
)
from mfshrink.structures.seasonal.system import System
from mfshrink.structures.seasonal.whittle import Mixture, Whittle

_SPARE_COST = 2e7  # steps times squared states, within which harmonics need no evidence
_FEWEST_SAMPLED, _MOST_SAMPLED, _SAMPLED_POINTS = 4, 4096, 2**20
# The fills bias a pattern by about the share that is missing. Stretches do better only if they hold
# this many of its df, over that share.
_SEEN_DF = 100.0
_FEW_EDGES = 0.01  # of the observations: long gaps take as much from each pattern, and bias no lam
_FIRST_HARMONICS, _FIRST_SERIES, _MOST_FILLS = 8, 64, 5
_SEASON_GAIN = 8.0  # noise alone gives a season that much about once in a hundred
_AMPLE = 100  # observations. Fewer need less: the season was asked for, and they can prove little


def _is_patchy(weights: Array) -> bool:
    return bool(np.count_nonzero(np.diff(weights)) > _FEW_EDGES * np.count_nonzero(weights))


def _usual(weights: Array) -> float:
    return float(np.average(weights, weights=relevance(weights.ravel()).reshape(weights.shape)))


def _filled(states: States, variances: Array, series: tuple[Array, Array]) -> Array:
    """A season runs straight across phases never seen, where its harmonics could swing wildly."""
    (y, weights), steps = series, np.arange(len(series[0]))
    system = System(states, variances, weights)
    found = system.smooth(y[None])
    for part, period in enumerate(states.sources.periods, 1):
        if (unseen := unseen_phases(period, weights > 0, 0) > 0).any():
            own = system.part(found.dual, states.sources.parts == part)[0]
            found.fitted[0] += np.interp(steps, steps[~unseen], own[~unseen]) - own
    return found.fitted


def _by_whittle(sources: Sources, y: Array, weights: Array, given: Array) -> Whittle:
    """Gaps are filled from the trend and the harmonics found so far, until no more matter.

    In many short gaps, a drift would turn the noise near its harmonic into a peak, and so confirm
    itself.
    """
    if weights.min() >= 1:
        return Whittle(sources, Periodogram(sources, y.copy()), given, np.ones(1))
    trust, variances = np.sqrt(np.minimum(weights, 1)), np.zeros(sources.size)
    share, variances[WALK] = np.mean(trust**2), 0.1
    is_first = sources.is_slow & (sources.numbers <= _FIRST_HARMONICS)
    variances[sources.shapes] = 10 * is_first / sources.numbers**2
    for fills in range(_MOST_FILLS):
        is_filled = variances[sources.shapes] > 0
        fill = partial(_filled, States(sources, variances > 0), variances)
        rows = slice(None, None, 1 if fills else -(-len(y) // _FIRST_SERIES))
        series = list(zip(y[rows], weights[rows], strict=True))
        filled = np.vstack(each_series(fill, series, y.shape[1]))
        filled += trust[rows] * (y[rows] - filled)
        # The fills carry a line's noise on, and have none of their own.
        inflation = np.where(is_filled, share**-2, 1)
        found = Whittle(sources, Periodogram(sources, filled), given, inflation)
        if fills and (1 - share) * found.strengths[~is_filled].sum() < 0.25:
            break
        variances = found.mixture.only(found.active(0)[0]).variances()
        if _is_patchy(weights):
            variances[sources.drifts.start :] = 0
        variances[sources.shapes] = found.strengths / found.mixture.noise
    return found


def _in_stretches(
    whittle: Whittle, mixture: Mixture, rest: Array, weights: Array, growth: float
) -> Mixture:
    """REML on parts of the series, of which `rest` is what the mean shapes leave."""
    sources, (df, errors) = whittle.sources, whittle.measures(mixture)
    patterns = mixture.patterns.copy()
    patterns[:, sources.shapes] = patterns[:, sources.drifts] * sources.length / 6
    own = replace(mixture, patterns=patterns)
    stretches = stretches_of(rest, weights, steps_afforded(sources, own))
    read = sum(np.count_nonzero(stretch.weights) for stretch in stretches) / np.count_nonzero(
        weights
    )
    share = np.minimum(weights, 1).mean()
    is_quick = patterns[:, sources.waves] @ (sources.memories <= 4 / share**2) > 0
    is_free = (((1 - share) * df * read > _SEEN_DF) | is_quick) & patterns.any(axis=1)
    is_free[0] = True
    # Fills weaken a drift: by the share observed if the gaps are long, and by its square if short.
    is_weak = ~is_free & patterns[:, sources.drifts.start :].any(axis=1)
    amounts = mixture.amounts * np.where(is_weak, share**-1.5, 1)
    found = by_reml(
        sources, replace(own, amounts=amounts), errors, is_free, stretches, growth, _usual(weights)
    )
    return replace(mixture, amounts=found.amounts)


def _in_whole(whittle: Whittle, mixture: Mixture, y: Array, weights: Array, growth: float) -> Array:
    """REML on whole series. A season that adds little to it is left out."""
    sources, errors = whittle.sources, whittle.measures(mixture)[1]
    stretches = stretches_of(y, weights, steps_afforded(sources, mixture))
    variances = by_reml(
        sources, mixture, errors, errors > 0, stretches, growth, _usual(weights)
    ).variances()
    best = deviances(sources, y, weights, variances, growth)[0]
    needed = _SEASON_GAIN * min(np.count_nonzero(weights) / _AMPLE, 1)
    for part in range(1, len(sources.periods) + 1):
        without = variances * ((sources.parts != part) | mixture.patterns[0].astype(bool))
        loss = deviances(sources, y, weights, without, growth)[0] - best
        if loss * min(len(y), MOST_SERIES) < needed:
            variances = without
    return variances


def _at_growth(sources: Sources, y: Array, weights: Array, given: Array, growth: float) -> Array:
    seen = weights.sum(axis=0) > 0
    span = slice(seen.argmax(), len(seen) - seen[::-1].argmax())
    scale = np.exp(growth * (np.arange(span.start, span.stop) - len(seen) / 2)) if growth else 1.0
    whittle = _by_whittle(sources, y[:, span] / scale, weights[:, span], given)
    most = np.count_nonzero(weights, axis=1).max()
    clear, wider = whittle.active((_SPARE_COST / most) ** 0.5 / 2 - sources.waves.stop)
    mixture, gram = whittle.mixture.only(wider), whittle.gram
    if most <= steps_afforded(sources, mixture):
        variances = _in_whole(whittle, mixture, y / gram.scales[:, None], weights, growth)
    else:
        clear[sources.shapes] = wider[sources.shapes]
        mixture = whittle.fitted(whittle.mixture.only(clear))
        if _is_patchy(weights):
            rest = y.copy()
            rest[:, span] -= scale * gram.seasons(clear[sources.shapes])
            mixture = _in_stretches(whittle, mixture, rest / gram.scales[:, None], weights, growth)
        variances = mixture.variances()
    if len(y) > 1:  # a harmonic that only a few series have must not be averaged away
        needed = whittle.strong * gram.peaks / (gram.gain * whittle.mixture.noise)
        variances[sources.shapes] = np.maximum(variances[sources.shapes], needed)
    return variances


def _without_lines(y: Array, weights: Array) -> tuple[Array, Array]:
    """The series less their lines, with 0 in the gaps and 1 as the largest; and which are more."""
    seen = weights > 0
    y = np.where(seen, y, 0.0)
    y /= np.maximum(np.abs(y).max(axis=1, keepdims=True), 1e-300)
    time, count = np.linspace(-1, 1, y.shape[1]) * seen, seen.sum(axis=1, keepdims=True)
    for block in y, time:
        block -= seen * (block.sum(axis=1, keepdims=True) / count)
    y -= time * (np.einsum("ij,ij->i", y, time) / np.einsum("ij,ij->i", time, time))[:, None]
    largest = np.abs(y).max(axis=1)
    y /= np.maximum(largest, EPS)[:, None]
    return y, largest > 64 * EPS


def sampled(count: int, length: int) -> Array:
    """Which of so many series choose the variances that they all share."""
    size = min(count, _MOST_SAMPLED, max(_SAMPLED_POINTS // length, _FEWEST_SAMPLED))
    return ((np.arange(size) + 0.5) * count / size).astype(int)


def choose(
    sources: Sources, y: Array, weights: Array, given: Array, growth: float
) -> tuple[Array, float]:
    """The `given` variances and growth, with those that suit these rows in place of NaN."""
    y, is_varied = _without_lines(y, weights)
    if not is_varied.any():
        return np.nan_to_num(given), np.nan_to_num(growth)
    if not is_varied.all():
        y, weights = y[is_varied], weights[is_varied]
    unit = weights.max() if np.ptp(weights) == 0 else np.median(weights[weights > 0])
    weights, given = weights / unit, given * unit
    at = partial(_at_growth, sources, y, weights, given)
    variances, growth = (
        with_growth(at, sources, y, weights) if np.isnan(growth) else (at(growth), growth)
    )
    return np.where(np.isnan(given), variances, given) / unit, growth
