"""What the data show of the errors' size beyond the model, for standard errors and bands.

`squares` are those of the standardised errors of prediction, with a series in each row.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import expit, ndtri, stdtrit

from mfshrink._arrays import quotient
from mfshrink._types import Array

# In twice the log likelihood: what a larger noise must gain; and what gives a level even odds.
_EVIDENCE, _LEVEL_PRICE = 6.0, 2.0
_FEWEST_HEAVY = 12
_TIME_WIDTH, _PHASE_WIDTHS = 25, 12  # in steps; and to a period
_TIME_PRIOR, _PHASE_PRIOR = 4.0, 15.0  # points at the usual level, which join those of a window
_LEVEL_DOUBT = 1.1  # Student's widening, for a variance from about 25 points
_UNSEEN, _ROUGHNESS = 4.0, 0.75  # as the errors of real series were, with some phases hidden
_FAINT = 6.0  # the df of noise beside which a season may go unnoticed


def relevance(weights: Array) -> Array:
    """How much each point counts in judging the noise: in full, unless it is light.

    Weights are often made smaller than the noise warrants, to discount the past or an odd spell.
    Such points seem to have no noise, and would drag the estimate to 0.
    """
    shares = weights / weights.max()
    seen = shares[shares > 0]
    rank = max(len(seen) - _FEWEST_HEAVY, 0)
    usual = min(seen @ seen / seen.sum(), np.partition(seen, rank)[rank])
    return np.minimum(shares / usual, 1)


def understatement(squares: Array, counts: Array) -> Array:
    """The mean square of the points that count over that of all, where that is clearly more."""
    total, seen = counts.sum(), np.count_nonzero(counts)
    ratios = quotient(squares @ counts / total, squares.sum(axis=1) / seen)
    variance = max(2 * (counts @ counts / total**2 - 1 / seen), 1e-12)
    return np.where(ratios > 1 + np.sqrt(_EVIDENCE * variance), ratios, 1)


def _phases(period: float, length: int) -> Array:
    """Of each step, as one of `round(period)`."""
    return np.rint(np.arange(length) * (round(period) / period)).astype(int) % round(period)


def _nearby(block: Array) -> Array:
    from scipy.ndimage import uniform_filter1d

    for _ in range(2):
        block = uniform_filter1d(block, _TIME_WIDTH, mode="constant")
    return block * _TIME_WIDTH


def _in_phase(period: float, phases: Array, block: Array) -> Array:
    from scipy.ndimage import uniform_filter1d

    share = min(max(1 / _PHASE_WIDTHS, _TIME_WIDTH / len(phases)), 0.5)  # enough points to tell
    count, width = round(period), int(period * share) | 1
    keys = phases + count * np.arange(len(block))[:, None]
    sums = np.bincount(keys.ravel(), block.ravel(), count * len(block)).reshape(-1, count)
    return (uniform_filter1d(sums, width, mode="wrap") * width)[:, phases]


def _level(
    pool: Callable[[Array], Array], prior: float, squares: Array, counts: Array
) -> tuple[Array, Array]:
    """Each point's variance by the others of its pool, and the chance that it so varies."""
    level = (np.maximum(pool(squares) - squares, 0) + prior) / (pool(counts) - counts + prior)
    gains = (squares - squares / level - counts * np.log(level)).sum(axis=1, keepdims=True)
    chance = expit((gains - _LEVEL_PRICE) / 2)
    return 1 + chance * (level - 1), chance


def local_levels(squares: Array, counts: Array, periods: Array, ahead: int) -> Array:
    """The variance at each step over the usual: restless phases, times restless spells."""
    end = len(counts) - (counts[::-1] > 0).argmax()
    squares, counts = (np.pad(a, [(0, 0), (0, ahead)]) for a in (squares * counts, counts[None]))
    pools: list[tuple[Callable[[Array], Array], float]] = [
        (partial(_in_phase, p, _phases(p, counts.size)), _PHASE_PRIOR) for p in sorted(periods)
    ]
    levels, is_even = np.ones(squares.shape), np.ones(1)
    for pool, prior in [*pools, (_nearby, _TIME_PRIOR)]:
        level, chance = _level(pool, prior, squares / levels, counts)
        if pool is _nearby:  # a restless end spoils the states from which every forecast starts
            level[:, end:] = np.maximum(level[:, end:], level[:, end : end + 1])
        levels, is_even = levels * level, is_even * (1 - chance)
    return levels * (is_even + (1 - is_even) * _LEVEL_DOUBT)


def faint_season(weights: Array, correlated: float) -> float:
    """The variance of a season that so many points could miss. No fit can say that it is 0."""
    return float(_FAINT * (1 / weights.sum() + correlated / np.count_nonzero(weights)))


def unseen_phases(period: float, seen: Array, ahead: int) -> Array:
    """At each step, how far a season of size 1 may stray from its fit, if its phase is never seen.

    No likelihood can tell that. It is taken for a rough curve, which is pinned at the phases on
    each side, and which is the larger the less of its cycle is known.
    """
    count, phases = round(period), _phases(period, len(seen) + ahead)
    known, every = np.flatnonzero(np.bincount(phases[: len(seen)][seen])), np.arange(count)
    if len(known) == count:
        return np.zeros(len(phases))
    ring = np.concatenate([known[-1:] - count, known, known[:1] + count])
    place = ring.searchsorted(every)
    before, after = (every - ring[place - 1]) / count, (ring[place] - every) / count
    hole = before + after
    doubt = _UNSEEN * stdtrit(len(known), 0.975) / ndtri(0.975)  # few phases hardly show its size
    return (doubt * (before * after / hole) ** _ROUGHNESS / np.maximum(1 - hole, 1e-6))[phases]
