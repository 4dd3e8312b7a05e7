"""Choosing the variances of a seasonal model, and its rate of growth, from the data.

Whittle's likelihood picks the harmonics and gives first values. Those stand for a long series with
few gaps. Otherwise REML refines them: on the whole series if that is quick, and else on a few
stretches of it, which settle all that changes fast enough for them to see.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from mfshrink._arrays import EPS
from mfshrink._types import Array
from mfshrink.structures.seasonal.filtering import each_series
from mfshrink.structures.seasonal.periodogram import Periodogram
from mfshrink.structures.seasonal.sources import WALK, Sources
from mfshrink.structures.seasonal.spread import relevance, unseen_phases
from mfshrink.structures.seasonal.states import States
from mfshrink.structures.seasonal.stretches import (
    MOST_SERIES,
    by_reml,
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
_FIRST_HARMONICS, _MOST_FILLS = 8, 5
_LEAST_GROWTH, _GROWTH_GAIN = np.log(1.4), 6.0  # over the series; in twice the log likelihood
_SEASON_GAIN = 8.0  # noise alone gives a season that much about once in a hundred
_AMPLE = 100  # observations. Fewer need less: the season was asked for, and they can prove little
_MOST_GROWTH, _FEWEST_BLOCKS, _GROWTH_BLOCKS = np.log(1e4), 6, 16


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
    variances[sources.shapes] = 10 * (sources.numbers <= _FIRST_HARMONICS) / sources.numbers**2
    for fills in range(_MOST_FILLS):
        is_filled = variances[sources.shapes] > 0
        fill = partial(_filled, States(sources, variances > 0), variances)
        filled = np.vstack(each_series(fill, list(zip(y, weights, strict=True)), y.shape[1]))
        filled += trust * (y - filled)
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
    best = _deviance(sources, y, weights, variances, growth)
    needed = _SEASON_GAIN * min(np.count_nonzero(weights) / _AMPLE, 1)
    for part in range(1, len(sources.periods) + 1):
        without = variances * ((sources.parts != part) | mixture.patterns[0].astype(bool))
        loss = _deviance(sources, y, weights, without, growth) - best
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


def _slope(times: list[Array], logs: list[Array]) -> tuple[float, float]:
    """That which some series share, and the reach of its 98% interval."""
    time, log = (np.concatenate([own - np.mean(own) for own in each]) for each in (times, logs))
    if (left := len(time) - len(times) - 1) < 1:
        return 0.0, np.inf
    rate = log @ time / (time @ time)
    return rate, stdtrit(left, 0.99) * np.sqrt(
        np.sum((log - rate * time) ** 2) / (left * time @ time)
    )


def _spread_growth(sources: Sources, y: Array, weights: Array) -> float:
    """The rate at which the series' moves grow, if it is clear, large and lasts; or else 0."""
    # Blocks are whole cycles of the longest period that leaves enough of them to compare.
    fewest = sources.length / _FEWEST_BLOCKS
    cycle = max(sources.periods[sources.periods <= fewest], default=fewest)
    width = cycle * np.ceil(sources.length / cycle / _GROWTH_BLOCKS)
    times, logs = [], []
    for row in range(0, len(y), -(-len(y) // MOST_SERIES)):
        seen = np.flatnonzero(weights[row])
        edges = seen.searchsorted(np.arange(seen[-1] + 1, seen[0] - 1, -width)[::-1])
        blocks = [seen[a:b] for a, b in pairwise(edges) if b - a > 2]
        spreads = np.array([np.diff(y[row, block]).std() for block in blocks])
        if len(blocks) > 2 and spreads.all():
            times.append(np.array([block.mean() for block in blocks]))
            logs.append(np.log(spreads))
    if not logs:
        return 0.0
    rate, reach = _slope(times, logs)
    latest = [[own[-(len(own) * 2 // 5 + 1) :] for own in each] for each in (times, logs)]
    lasts = sum(_slope(*latest)) > rate / 2  # a step from a quiet start is no growth
    is_clear = rate > max(reach, _LEAST_GROWTH / sources.length)
    return min(rate, _MOST_GROWTH / sources.length) if is_clear and lasts else 0.0


def _deviance(sources: Sources, y: Array, weights: Array, variances: Array, growth: float) -> float:
    """REML's criterion, for a typical series."""
    states, values = States(sources, variances > 0), []
    for row in range(0, len(y), -(-len(y) // MOST_SERIES)):
        system = System(states, variances, weights[row], growth)
        squares = system.innovations(y[row : row + 1] / system.scale)[0][0] ** 2 @ system.precisions
        values.append(system.log_det + (system.n_observed - 2) * np.log(squares))
    return float(np.mean(values))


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
    variances = _at_growth(sources, y, weights, given, np.nan_to_num(growth))
    if np.isnan(growth) and (growth := _spread_growth(sources, y, weights)):
        rivals = (variances, 0.0), (_at_growth(sources, y, weights, given, growth), growth)
        plain, growing = (_deviance(sources, y, weights, *rival) for rival in rivals)
        variances, growth = rivals[plain - growing > _GROWTH_GAIN]
    return np.where(np.isnan(given), variances, given) / unit, growth
