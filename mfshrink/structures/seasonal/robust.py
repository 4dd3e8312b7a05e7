"""Which points of a seasonal series are outliers.

Those that are spikes once the seasons are taken off are suspects. They stay out only if the model,
fitted without them, also predicts them badly. The first seasons are running medians, which an
outlier cannot draw onto itself and so echo in other cycles.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.fitting.empty import weight_block
from mfshrink.structures.seasonal.group import Group
from mfshrink.structures.seasonal.sources import Sources
from mfshrink.structures.series import robust

_CYCLES = 3  # to each side in a median, and the fewest in all that outvote an outlier
_ROUNDING = 1e-5  # of a season's size
_LIMIT, _MOST_ROUNDS = 4.0, 3


def _median_seasons(sources: Sources, y: Array) -> Array:
    """Those of one series, which has NaN in its gaps."""
    from scipy.ndimage import median_filter

    steps, seen, total = np.arange(len(y)), y == y, np.zeros(len(y))
    for period in np.sort(sources.periods[_CYCLES * sources.periods <= len(y)]):
        rest = y - total
        filled = np.interp(steps, steps[seen], rest[seen])
        rest -= median_filter(filled, 2 * int(period / 2 + 1) + 1, mode="reflect")
        # Near an end the cycles slide inward, so that as many have a vote.
        first = np.maximum(
            np.minimum(-_CYCLES, steps[::-1] // period - 2 * _CYCLES), -(steps // period)
        )
        rest = np.append(rest, np.nan)
        places = (steps + np.rint(period * (first + k)).astype(int) for k in range(2 * _CYCLES + 1))
        others = np.sort([rest.take(own, mode="clip") for own in places], axis=0)
        count = np.count_nonzero(others == others, axis=0)
        total += np.where(count >= _CYCLES, others[(count - 1) // 2, steps], 0)
    return total


def _sizes(fit: Any, values: Array, weights: Array, out: Array) -> Array:
    """The errors of predicting each point from the others that are in, over a robust scale."""
    problem = fit._problem
    scale = problem.by_row(lambda group: group.system.scale * np.ones(group.system.length))
    shares = weights * problem.by_row(lambda group: group.system.whole_variance)
    spreads = np.sqrt(np.maximum(np.where(out, 1 + shares, 1 - shares), 1e-15))
    sizes = (
        np.abs(values - problem.by_row(lambda group: group.smoothed.fitted))
        * np.sqrt(weights)
        / (scale * spreads)
    )
    usual = np.nanmedian(np.where(out, np.nan, sizes), axis=0) / ndtri(0.75)
    # Without noise, the usual error is so small that a peak's rounding would stand out.
    least = _ROUNDING * np.abs(problem.by_row(Group.seasons)).max(axis=0) * np.sqrt(weights) / scale
    return sizes / np.maximum(usual, least + 1e-300)


def _recurring(model: Any, values: Array, residuals: Array, out: Array) -> Array:
    """The points that are `out` much as others are at that phase of the nearest cycles.

    Most of those must be alike; or the last three, unless they are equal, as a code would be.
    """
    lattice, periods = model._lattice, model._sources.periods
    targets, steps = np.nonzero(lattice.spread(out.T))
    reach, is_seen = int(2 * _CYCLES * periods.max()) + 1, lattice.spread(values.T == values.T)
    found, edges = np.zeros(is_seen.shape, bool), ((0, 0), (reach, reach))
    values, residuals = (
        np.pad(np.where(is_seen, lattice.spread(block.T), np.nan), edges, constant_values=np.nan)
        for block in (values, residuals)
    )

    def away(rows: Array, lags: Any) -> Array:
        either = np.array([np.floor(lags), np.ceil(lags)], int)  # as after a leap day
        return rows[targets, reach + steps + either[..., None]]

    def are_alike(lags: Array) -> Any:
        ratios = away(residuals, lags) / away(residuals, [0])
        return ((ratios > 0.5) & (ratios < 2)).any(axis=0)

    nearest_first = np.outer(np.arange(1, 2 * _CYCLES + 1), [-1, 1]).ravel()
    for period in periods:
        lags, within = period * nearest_first, np.array([1, period // 2])
        alike, votes = are_alike(lags), np.isfinite(away(values, lags)).any(axis=0)
        votes &= votes.cumsum(axis=0) <= 2 * _CYCLES
        are_most = 2 * (alike & votes).sum(axis=0) > votes.sum(axis=0)
        are_three = (alike[[0, 0, 1]] & alike[[1, 2, 3]]).any(axis=0)
        are_three &= (alike | ~votes)[1::2].all(axis=0)  # in every later cycle
        is_code = (away(values, lags[:2]) == away(values, [0])).any(axis=(0, 1))
        is_run = are_alike(within).all(axis=0) | are_alike(-within).all(axis=0)
        found[targets, steps] |= (are_most | (are_three & ~is_code)) & ~is_run
    return lattice.gathered(found).T


def outliers(
    model: Any, values: Array, weights: Array | None, *, data: Data, per_target: bool
) -> Array:
    """A mask like `values`, which are those of `data`."""
    lattice, given = model._lattice, weight_block(model)
    weights = np.broadcast_to(1.0 if given is None else given, values.shape)
    values = np.where(weights > 0, values, np.nan)
    if not model._enough(values == values).all():
        return np.zeros(values.shape, bool)  # the fit says what is wrong
    rows = np.where(lattice.spread(values.T == values.T), lattice.spread(values.T), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        seasons = lattice.gathered(np.array([_median_seasons(model._sources, y) for y in rows])).T
        out = robust.outliers(model, values - seasons, given)
        for _ in range(_MOST_ROUNDS):
            rest = replace(data, largest=float(np.fmax.reduce(np.abs(values[~out]))))
            own = model.reweighted(weights * ~out) if out.any() else model
            fit, before = own.fit(rest, per_target=per_target), out
            seasons = fit._problem.by_row(Group.seasons)
            suspects = before | robust.outliers(model, values - seasons, given)
            out = suspects & (_sizes(fit, values, weights, before) > _LIMIT)
            fitted = fit._problem.by_row(lambda group: group.smoothed.fitted)
            out &= ~_recurring(model, values, values - fitted, out)
            if (out == before).all():
                break
    return out & model._enough((values == values) & ~out)
