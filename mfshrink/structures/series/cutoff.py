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
from mfshrink.fitting.empty import weight_block


def cutoff_lam(model: Any, period: Any, data: Data | None) -> Array:
    """One lam, or one for each target if they differ."""
    points, (penalty,) = model._description.design, model._description.penalties
    x, weights = points and points.x, observed_weights(model, data)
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


def observed_weights(model: Any, data: Data | None) -> Array:
    """A block or mask that is 0 in the gaps. It has one row or column where all are alike."""
    seen = np.ones((1, 1), bool) if data is None or data.observed is None else data.observed
    return seen if (weights := weight_block(model)) is None else weights * seen


def weight_along(x: Array | None, weights: Array, period: float, rho: float = 0.0) -> Array:
    """Each column's w, per unit of x or else per step. The noise may have a correlation `rho`."""
    if x is None and len(weights) == 1:
        return _whitened(1.0 * weights[0], 1.0 * weights[0], rho, 1 / period)
    if x is not None:
        order = np.argsort(x, kind="stable")
        x, weights = x[order], weights[order] if len(weights) > 1 else weights
    by_series = np.broadcast_to(weights, (len(weights if x is None else x), weights.shape[1])).T
    totals = by_series.sum(axis=1)
    # The observations of all the series, end to end.
    flat = np.flatnonzero(by_series)
    starts = flat.searchsorted(by_series.shape[1] * np.arange(len(by_series) + 1))
    gaps = np.diff(flat if x is None else x[flat % len(x)], prepend=0, append=0)
    gaps = np.minimum(gaps, period)
    gaps[starts] = 0
    if rho:
        own, lags = 1.0 * by_series.ravel()[flat], np.diff(flat, prepend=-1)
        each = np.append(_whitened(own, np.roll(own, 1), rho**lags, gaps[:-1] / period), 0)
        each[starts] = 0
        totals = np.add.reduceat(each, starts[:-1]) * _with_ends(np.diff(starts) - 1)
    counts = np.diff(starts) - 1 if x is None else np.add.reduceat(gaps > 0, starts[:-1])
    extents = np.add.reduceat(gaps, starts[:-1]) * _with_ends(counts)
    return totals / np.where(extents > 0, extents, 1)


def _with_ends(gaps: Array) -> Array:
    """The two ends reach beyond their points by half of one of so many gaps each."""
    return 1 + 1 / np.maximum(gaps, 1)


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
