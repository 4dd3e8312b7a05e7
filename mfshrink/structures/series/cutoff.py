"""The lam that halves a wave of a given period.

The wave's gain is ``w / (w + lam p)``, where p is its cost and w the weight that is observed, both
per unit of the axis. A gap counts as no longer than the period: the fit beside it feels no more.
"""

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
        lam, angle = of_differences(length, model.order)
    elif points.where is None:  # a cubic spline
        length = points.abscissa.length(period, "cutoff")
        lam, angle = (length / (2 * np.pi)) ** 4, 2 * np.pi * penalty.length / length
    else:
        if (length := points.abscissa.length(period, "cutoff") / penalty.width) < 2:
            raise ValueError(f"cutoff must span 2 intervals, {2 * penalty.width:g}: raise n_knots")
        x, (lam, angle) = np.add(*points.where), of_differences(length, model.order)
        # The basis itself damps the wave, which the penalty then meets in larger coefficients.
        lam *= np.sinc(1 / length) ** (2 * penalty.degree + 2)
    rho = model._description.correlation
    lam *= (1 + rho**2 - 2 * rho * np.cos(angle)) / (1 - rho**2)  # the noise's precision there
    lams = lam * (
        weight_along(x, weights, length) if points else _on_grid(model.shape, weights, length)
    )
    return lams[:1] if (lams == lams[0]).all() else lams


def of_differences(steps: float, order: int) -> tuple[float, float]:
    """1 / p for a wave of so many steps, and its radians per step."""
    angle = 2 * np.pi / steps
    with np.errstate(divide="ignore", over="ignore"):
        return float((2 * np.sin(angle / 2)) ** (-2.0 * order)), angle


def observed_weights(weights: Array | None, data: Data | None) -> Array:
    """A block that is 0 in the gaps. It has one row or column where all are alike."""
    block = np.ones((1, 1)) if weights is None else weights.reshape(len(weights), -1)
    return block if data is None or data.observed is None else block * data.observed


def weight_along(x: Array | None, weights: Array, period: float) -> Array:
    """Each column's w, per unit of x or else per step."""
    if (is_full := weights.all()) and x is None:
        return weights.mean(axis=0)
    order: Any = slice(None) if x is None else np.argsort(x, kind="stable")
    places = (np.arange(len(weights), dtype=float) if x is None else x[order])[:, None]
    if not is_full:
        places = np.fmax.accumulate(np.where(weights[order] > 0, places, np.nan))
    gaps = np.fmax(np.diff(places, axis=0), 0).clip(max=period)
    # The two ends reach beyond their points by half the usual gap each.
    extents = gaps.sum(axis=0) * (1 + 1 / np.maximum(np.count_nonzero(gaps, axis=0), 1))
    return weights.mean(axis=0) * len(places) / np.where(extents > 0, extents, 1)


def _on_grid(shape: tuple[int, ...], weights: Array, period: float) -> Array:
    """Each column's w, per cell."""
    if weights.all():
        return weights.mean(axis=0)
    from scipy.ndimage import maximum_filter

    window = (*(int(min(period, 2 * length)) for length in shape), 1)
    is_near = maximum_filter((weights > 0).reshape(*shape, -1), window).reshape(weights.shape)
    return weights.sum(axis=0) / np.maximum(is_near.sum(axis=0), 1)
