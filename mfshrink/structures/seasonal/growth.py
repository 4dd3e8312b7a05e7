"""Whether a seasonal series' seasons and noise grow or shrink together, and at what rate."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.seasonal.sources import Sources
from mfshrink.structures.seasonal.stretches import deviances, some_rows

# Over the whole series. A decay must be the larger, since a false one narrows the forecast's band.
_DECAY, _LEAST, _MOST, _PROBE = np.log([1 / 3, 1.4, 1e4, 1.3])
_GAIN = 6.0  # in twice the log likelihood
_BLOCKS, _FEWEST_MOVES = 16, 3
_STILL = 1e-12  # of the largest value: rounding


def _spread_rate(period: float, y: Array, weights: Array) -> float:
    """The rate at which a series' moves grow, from one block of whole cycles to the next."""
    seen = np.flatnonzero(weights)
    moves, span = np.diff(y[seen]), seen[-1] - seen[0]
    width = period * np.ceil(max(1 / _BLOCKS, _FEWEST_MOVES / len(moves)) * span / period)
    starts = np.linspace(seen[0], seen[-1] - width, int(np.ceil(span / width)))
    edges = seen.searchsorted(np.ceil([starts, starts + width]).astype(int))
    spreads = np.array([moves[a:b].std() if b - a > 1 else np.nan for a, b in edges.T])
    # Where it stands still, as before a launch, the likelihood would reward any rate at all.
    if (spreads <= _STILL * np.abs(y[seen]).max()).any():
        return 0.0
    times, logs = starts[spreads > 0], np.log(spreads[spreads > 0])
    i, j = np.triu_indices(len(times), 1)  # the median slope, which a wild block does not move
    return float(np.median((logs[j] - logs[i]) / (times[j] - times[i]))) if len(i) else 0.0


def with_growth(
    variances_at: Callable[[float], Array], sources: Sources, y: Array, weights: Array
) -> tuple[Array, float]:
    """The best variances and rate of growth, which is 0 unless REML clearly prefers another."""
    plain, period = variances_at(0.0), sources.periods.max()
    decay, least, most, probe = np.array([_DECAY, _LEAST, _MOST, _PROBE]) / sources.length
    rates = [_spread_rate(period, y[row], weights[row]) for row in some_rows(y)]
    if decay < (rate := np.clip(np.mean(rates), -most, most)) < least:
        return plain, 0.0
    score = partial(deviances, sources, y, weights, way=int(np.sign(rate)))
    variances = variances_at(rate)
    below, at, above = (score(variances, rate + side * probe)[0] for side in (-1, 0, 1))
    slope, curvature = (above - below) / 2, below - 2 * at + above
    if slope**2 > 2 * curvature > 0:  # a Newton step would gain 1 or more
        rate *= np.clip(1 - probe * slope / (curvature * rate), 0.5, min(2, most / abs(rate)))
        variances = variances_at(rate)
    growing = score(variances, rate)
    whole, _, late = score(plain, 0.0) - growing
    early = (score(variances, 0.0) - growing)[1]
    # A wild spell near the end gains nothing early, and a quiet start loses as much late.
    # A decay is judged in the same way, from the end.
    is_growing = whole > _GAIN and early > whole / 10 and late > -whole / 2
    return (variances, rate) if is_growing else (plain, 0.0)
