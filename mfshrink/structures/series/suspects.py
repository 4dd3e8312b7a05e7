"""The points of a series that may be outliers, named with no model."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mfshrink._types import Array
from mfshrink.structures.series.neighbours import Observed, Places, deviation, median, ranked

LIMIT = 4.5  # standard deviations
HAMPEL = 4  # points to each side
_LONGEST_RUN = 20
_CODE = 10.0  # times the range of all other spells


def _tie_floor(packed: Array, counts: Array, ordered_steps: Array) -> Array:
    """The least residual that can be an outlier, where values repeat and so understate the noise.

    Counts and rounded readings may move by a few of their usual moves. Readings that mostly rest
    at one value may go as far as they ever stay. Both fade with the share of ties.
    """
    ties = np.count_nonzero(ordered_steps == 0, axis=0)
    if not ties.any():
        return np.zeros(len(counts))
    # A few spikes on a constant are not its usual moves.
    few, count = np.minimum(counts // 5 + 2, 10), counts - 1 - ties
    middle, quartile = (
        ranked(ordered_steps, counts - 1 - np.maximum(share * count, few)) for share in (0.5, 0.75)
    )
    # Many spikes can make the median move theirs, but not the lower quartile.
    moves = np.minimum(4 * ties / counts, 1) * np.minimum(3 * middle, 6 * quartile)
    resting = np.count_nonzero(packed == median(packed), axis=0) / counts
    if resting.max() <= 0.5:
        return moves
    width = min(2 * HAMPEL + 1, len(packed))
    windows = np.sort(sliding_window_view(packed, width, axis=0)[::3])
    levels = np.where(np.isnan(windows[..., -1]), np.nan, windows[..., width // 2])
    return np.fmax(moves, 1.3 * np.clip(4 * resting - 2, 0, 1) * _extent(levels))


def _next_above(block: Array, low: Array) -> Array:
    """Each column's least value over `low`, or infinity."""
    return np.min(block, axis=0, where=block > low, initial=np.inf)


def _extent(levels: Array) -> Array:
    """The range of each column, but for one value that lies far from all the rest, as -999 does."""
    low, high = np.fmin.reduce(levels, axis=0), np.fmax.reduce(levels, axis=0)
    without_low = high - _next_above(levels, low)
    without_high = -_next_above(-levels, -high) - low
    rest = np.fmin(*(np.where(own > 0, own, np.nan) for own in (without_low, without_high)))
    return np.where(_CODE * rest < high - low, rest, high - low)


def _hampel(series: Observed, jumps: Array, columns: Array, least: Array) -> Array:
    """How far the points near these jumps lie from a running median; 0 unless that stands out."""
    near = np.clip(
        jumps + np.arange(1 - HAMPEL, 1 + HAMPEL)[:, None], 0, series.counts[columns] - 1
    )
    places = series.at(*np.divmod(np.unique(near * len(least) + columns), len(least)))
    windows = series.around(series.values, places, HAMPEL, slide=True)
    middle = median(windows)
    spread = deviation(median(np.abs(windows - middle)))
    distance, found = np.abs(series.values[places] - middle), np.zeros(series.values.shape)
    found[places] = np.where(distance > np.maximum(2 * spread, least[places[1]]), distance, 0)
    return found


def _runs(series: Observed, jumps: Array, columns: Array, heights: Array) -> Places:
    """The points between a jump and a like one back, such as a run of a code for missing data."""
    lengths = np.diff(jumps)
    comes_back = np.abs(heights[1:] + heights[:-1]) < np.abs(heights[1:]) / 3
    runs = np.flatnonzero((np.diff(columns) == 0) & (lengths <= _LONGEST_RUN) & comes_back)
    covered = np.bincount(columns[runs], lengths[runs], len(series.counts))
    runs = runs[(covered <= series.counts / 5)[columns[runs]]]  # more would be a square wave
    return _stretches(series, jumps[runs] + 1, columns[runs], lengths[runs])


def _codes(series: Observed, packed: Array, floor: Array) -> Places:
    """The lowest values, if they lie further from the rest than those from each other."""
    low, high = np.fmin.reduce(packed, axis=0), np.fmax.reduce(packed, axis=0)
    is_low, rest = packed == low, _next_above(packed, low)
    is_far = rest - low > np.maximum(high - rest, floor)
    columns = np.flatnonzero(is_far & (is_low.sum(axis=0) <= series.counts / 5))
    which, edges = np.nonzero(np.diff(is_low[:, columns].T, prepend=False, append=False))
    lengths = edges[1::2] - edges[::2]
    return _stretches(series, edges[::2], columns[which[::2]], lengths * (lengths <= _LONGEST_RUN))


def _stretches(series: Observed, starts: Array, columns: Array, lengths: Array) -> Places:
    offsets, which = np.nonzero(np.arange(_LONGEST_RUN)[:, None] < lengths)
    return series.at(starts[which] + offsets, columns[which])


def first_suspects(values: Array) -> tuple[Array, Array, Array]:
    """The values in units of their moves, which are suspect, and each series' floor."""
    series = Observed(values)
    packed, counts = series.packed(), series.counts
    steps = np.diff(packed, axis=0)
    ordered = np.sort(sizes := np.abs(steps), axis=0)
    usual, floor = ranked(ordered, counts // 2 - 1), _tie_floor(packed, counts, ordered)
    least = np.maximum(LIMIT * usual, floor)
    columns, jumps = np.nonzero((sizes > least).T)
    distances, heights = _hampel(series, jumps, columns, least), steps[jumps, columns]
    is_suspect = distances > 0
    is_sheer = is_tall = np.abs(heights) > 2 * LIMIT * usual[columns]
    # The stretch between two spikes is no run. But near an end, a run sways the running median.
    are_outermost = np.diff(columns, prepend=-1) > 0, np.diff(columns, append=len(counts)) > 0
    for side, to_end in enumerate((jumps, counts[columns] - 2 - jumps)):
        is_spike = distances[series.at(jumps + side, columns)] > np.abs(heights) / 3
        is_sheer = is_sheer & (~is_spike | (are_outermost[side] & (to_end < HAMPEL)))
    is_suspect[_runs(series, jumps[is_sheer], columns[is_sheer], heights[is_sheer])] = True
    if is_tall.any():  # runs of a code that lie close together upset both of those
        for signed in packed, -packed:
            is_suspect[_codes(series, signed, 2 * least)] = True
    unit = np.where(usual > 0, usual, np.where(floor > 0, floor, 1.0))
    return np.clip(values / unit, -1e100, 1e100), is_suspect, floor / unit
