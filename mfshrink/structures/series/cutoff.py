"""The lam that halves a wave of a given period.

The wave's gain is ``w / (w + lam p)``, where p is its cost and w the weight that is observed, both
per unit of the axis. A gap counts as no longer than the period: the fit beside it feels no more.
"""

import math
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.engines.data import Data


def cutoff_lam(model: Any, period: Any, data: Data | None) -> Array:
    """One lam, or one for each target if they differ."""
    points, (penalty,) = model._description.design, model._description.penalties
    x, weights = points and points.x, observed_weights(model.weights, data)
    if x is None:
        length = check_number(period, "cutoff", 2)
        lam = of_differences(length, model.order)
    elif points.where is None:  # a cubic spline
        length = points.abscissa.length(period, "cutoff")
        lam = (length / (2 * np.pi)) ** 4
    else:
        if (length := points.abscissa.length(period, "cutoff") / penalty.width) < 2:
            raise ValueError(f"cutoff must span 2 intervals, {2 * penalty.width:g}: raise n_knots")
        # The basis itself damps the wave, which the penalty then meets in larger coefficients.
        damping = np.sinc(1 / length) ** (2 * penalty.degree + 2)
        x, lam = np.add(*points.where), of_differences(length, model.order) * damping
    if points:
        lams = lam * weight_along(x, weights, length, model._description.correlation)
    else:
        lams = lam * _on_grid(model.shape, weights, length)
    return lams[:1] if (lams == lams[0]).all() else lams


def of_differences(steps: float, order: int) -> float:
    """1 / p for a wave of so many steps."""
    with np.errstate(divide="ignore", over="ignore"):
        return float((2 * np.sin(np.pi / steps)) ** (-2.0 * order))


def observed_weights(weights: Array | None, data: Data | None) -> Array:
    """A block that is 0 in the gaps. It has one row or column where all are alike."""
    block = np.ones((1, 1)) if weights is None else weights.reshape(len(weights), -1)
    return block if data is None or data.observed is None else block * data.observed


def weight_along(x: Array | None, weights: Array, period: float, rho: float = 0.0) -> Array:
    """Each column's w, per unit of x or else per step. The noise may have a correlation `rho`."""
    if x is None and len(weights) == 1:
        return _whitened(weights[0], weights[0], rho, 1 / period)
    order: Any = slice(None) if x is None else np.argsort(x, kind="stable")
    rows = np.arange(len(weights if x is None else x))[:, None]
    weights = np.broadcast_to(weights, (len(rows), weights.shape[1]))[order]
    # For each row but the first: the last observation before it, and whether the two are a pair.
    before = np.maximum.accumulate(np.where(weights > 0, rows, -1))[:-1]
    is_pair = (weights[1:] > 0) & (before >= 0)
    places = rows[:, 0] if x is None else x[order]
    gaps = np.minimum(places[1:, None] - places[before], period) * is_pair
    # The two ends reach beyond their points by half the usual gap each.
    extents = gaps.sum(axis=0) * (1 + 1 / np.maximum(np.count_nonzero(gaps, axis=0), 1))
    totals = weights.sum(axis=0)
    if rho:
        earlier, pairs = np.take_along_axis(weights, before, 0), is_pair.sum(axis=0)
        each = _whitened(weights[1:], earlier, rho ** (rows[1:] - before), gaps / period)
        totals = each.sum(axis=0, where=is_pair) * (1 + 1 / np.maximum(pairs, 1))
    return totals / np.where(extents > 0, extents, 1)


def _whitened(weight: Array, earlier: Array, rho: Any, turns: Any) -> Array:
    """The wave's weight at a point, given one so many periods before with this correlation."""
    shared = 2 * rho * np.sqrt(weight * earlier) * np.cos(2 * np.pi * turns)
    return (weight + rho**2 * earlier - shared) / (1 - rho**2)


def _on_grid(shape: tuple[int, ...], weights: Array, period: float) -> Array:
    """Each column's w, per cell."""
    if weights.all():
        return weights.mean(axis=0)
    from scipy.ndimage import maximum_filter

    # A wave dies away about a sixth of its period beyond the edge of the data.
    window = (*(math.ceil(min(period / 3, 2 * length)) for length in shape), 1)
    is_near = maximum_filter((weights > 0).reshape(*shape, -1), window).reshape(weights.shape)
    return weights.sum(axis=0) / np.maximum(is_near.sum(axis=0), 1)
