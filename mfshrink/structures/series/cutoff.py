"""The lam that halves a wave of a given period."""

from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink.engines.description import LeastSquares


def cutoff_lam(description: LeastSquares, order: int, period: Any) -> float:
    """The lam at which the gain ``w / (w + lam p)`` is 1/2, for that wave's weight w and cost p.

    w is the mean positive weight times the spectral precision of the noise.
    """
    lam, angle = _at_unit_weight(description, order, period)
    if (weights := description.weights) is not None:
        lam *= float(weights.mean(where=weights > 0))
    rho = description.correlation
    return lam * (1 + rho**2 - 2 * rho * np.cos(angle)) / (1 - rho**2)


def _at_unit_weight(description: LeastSquares, order: int, period: Any) -> tuple[float, float]:
    """1 / p, and the wave's radians per step."""
    points, (penalty,) = description.design, description.penalties
    if points is None or points.abscissa is None:
        return _of_differences(check_number(period, "cutoff", 2), order)
    length = points.abscissa.length(period, "cutoff")
    if points.where is None:  # a cubic spline
        frequency = 2 * np.pi / length
        return frequency**-4 / penalty.length, frequency * penalty.length
    if (steps := length / penalty.width) < 2:
        raise ValueError(f"cutoff must span 2 intervals, {2 * penalty.width:g}: raise n_knots")
    lam, angle = _of_differences(steps, order)
    # The basis itself damps the wave, which the penalty then meets in larger coefficients.
    damping = np.sinc(1 / steps) ** (2 * penalty.degree + 2)
    return lam * damping * points.size / penalty.intervals, angle


def _of_differences(steps: float, order: int) -> tuple[float, float]:
    angle = 2 * np.pi / steps
    with np.errstate(divide="ignore", over="ignore"):
        return float((2 * np.sin(angle / 2)) ** (-2.0 * order)), angle
