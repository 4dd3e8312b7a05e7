"""Points that stand far from their neighbours, judged with no model at all."""

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array

_WINDOW, _FAR = 7, 5.0
_BEYOND_NOISE = 1.5  # with `_FAR`, 7 standard deviations, which no long series reaches by chance
_FEWEST = 5


def column_medians(block: Array, counts: Array) -> Array:
    """Of the `counts` entries of each column that are not NaN; quicker than `numpy.nanmedian`."""
    return np.sort(block, axis=0)[counts // 2, np.arange(block.shape[1])]


def spikes(values: Array, x: Array | None) -> Array:
    """How far each lone entry or pair lies from a running median, if that is far; otherwise 0."""
    rows = np.arange(len(values)) if x is None else np.argsort(x, kind="stable")
    rows, gaps = np.broadcast_to(rows[:, None], values.shape), np.isnan(values[rows])
    if gaps.any():
        rows = np.take_along_axis(rows, np.argsort(gaps, axis=0, kind="stable"), 0)
    packed, counts = np.take_along_axis(values, rows, 0), len(values) - gaps.sum(axis=0)
    found = np.zeros(values.shape)
    if len(values) < _FEWEST:
        return found
    steps = np.abs(np.diff(packed, axis=0))
    # Counts and rounded readings often stand still, so only their moves tell a usual step.
    moves = np.count_nonzero(steps > 0, axis=0)
    usual = column_medians(steps, np.maximum(2 * (counts - 1) - moves - 1, 0))
    usual = np.where((moves > _WINDOW) | (2 * moves > counts), _BEYOND_NOISE * usual, 0)
    # Only points near a large step can be far from the median.
    jumps, columns = np.nonzero((steps > (_FAR - 1) * usual) & (counts >= _FEWEST))
    near = np.clip(jumps + np.arange(-1, 3)[:, None], 0, counts[columns] - 1)
    places, columns = np.divmod(np.unique(near * len(counts) + columns), len(counts))
    starts = np.clip(places - _WINDOW // 2, 0, np.maximum(counts[columns] - _WINDOW, 0))
    members = starts + np.arange(_WINDOW)[:, None]
    members = np.where(members < counts[columns], members, (places + 2) % counts[columns])
    windows = packed[members, columns]
    middle = np.median(windows, axis=0)
    distances, own = np.abs(windows - middle), np.abs(packed[places, columns] - middle)
    # A steep curve leads up to its extremes through points at lesser distances. A spike does not.
    lesser = np.where(distances < own / 2, distances, 0).max(axis=0, initial=0)
    spread = np.maximum(np.maximum(lesser, np.median(distances, axis=0)), usual[columns])
    if x is not None:  # a point far from the others in x may be as far in y
        at = x[rows[members, columns]]
        reach = np.abs(x[rows[places, columns]] - (centre := np.median(at, axis=0)))
        spread *= np.maximum(1, quotient(reach, np.sort(np.abs(at - centre), axis=0)[-2]))
    is_brief = (distances >= own / 2).sum(axis=0) <= np.where(counts[columns] < 2 * _WINDOW, 1, 2)
    found[rows[places, columns], columns] = own * (is_brief & (own > _FAR * spread))
    return found
