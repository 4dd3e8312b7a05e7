"""The steps of the cubic smoothing spline as an information filter on the state (f, -f').

Every weight is a ratio of sums of positive terms, and nothing is divided by a spacing, so ties and
tiny spacings lose no accuracy. The model is that of Wecker and Ansley (1983).
"""

from typing import Any

from mfshrink.structures.series.kernels.lanes import Number, step

# Places in the factor: f is -_LEVEL, and f' is _INTERCEPT + _SLOPE * f, each with a weight.
_LEVEL, _LEVEL_WEIGHT, _INTERCEPT, _SLOPE, _SLOPE_WEIGHT = 1, 2, 3, 4, 5


@step
def advance(factor: Any, h: float, variance: Number) -> Number:
    """Move on by `h`, over which f' drifts by `variance`; return the fall in the determinant."""
    level_weight, slope_weight, slope = factor[_LEVEL_WEIGHT], factor[_SLOPE_WEIGHT], factor[_SLOPE]
    both = level_weight * slope_weight
    rise = h * slope
    carried = slope_weight * (1.0 + rise)
    spread = h * level_weight
    drift = variance * (h / 6.0) * both
    total = carried * (1.0 + rise) + h * (spread + 2.0 * drift)
    growth = 1.0 + variance * (
        carried
        + slope_weight * rise * rise * (1.0 / 3.0)
        + h * (spread * (1.0 / 3.0) + 0.5 * drift)
    )
    inverse, fall = 1.0 / total, 1.0 / growth
    level, intercept = factor[_LEVEL], factor[_INTERCEPT]
    keep, gain = (carried - h * drift) * inverse, (spread + (3.0 + rise) * drift) * inverse
    factor[_INTERCEPT] = keep * intercept + gain * level
    factor[_LEVEL] = (1.0 + rise) * level - h * intercept
    factor[_SLOPE] = (carried * slope + spread + 3.0 * drift) * inverse
    factor[_LEVEL_WEIGHT] = both * inverse
    factor[_SLOPE_WEIGHT] = total * fall
    return fall


@step
def merge(factor: Any, mirror: Any) -> None:
    """Add to the factor's first row what a filter that ran the other way knows."""
    left, right = factor[_SLOPE_WEIGHT], mirror[_SLOPE_WEIGHT]
    slope = factor[_SLOPE] + mirror[_SLOPE]
    pull = left * (right / (left + right)) * slope
    total = factor[_LEVEL_WEIGHT] + mirror[_LEVEL_WEIGHT] + pull * slope
    level = factor[_LEVEL_WEIGHT] * factor[_LEVEL] + mirror[_LEVEL_WEIGHT] * mirror[_LEVEL]
    factor[_LEVEL] = (level + pull * (factor[_INTERCEPT] + mirror[_INTERCEPT])) / total
    factor[_LEVEL_WEIGHT] = total


@step
def derivatives(factor: Any, mirror: Any, value: Number) -> tuple[Number, Number]:
    """f' and lam f'' at a point whose fitted value is known."""
    left, right = factor[_SLOPE_WEIGHT], mirror[_SLOPE_WEIGHT]
    from_left = factor[_INTERCEPT] + factor[_SLOPE] * value
    from_right = -1.0 * (mirror[_INTERCEPT] + mirror[_SLOPE] * value)
    inverse = 1.0 / (left + right)
    slope = (left * from_left + right * from_right) * inverse
    return slope, left * (right * inverse) * (from_right - from_left)
