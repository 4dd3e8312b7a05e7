"""Minimising many functions of one variable at once, by a scan and then interpolation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges, serial_blas

_LOG_TOLERANCE = 2e-3
_MAX_ROUNDS = 160
_GROUP = 256  # searches

# Chebyshev points: three that the scan has visited, and eight more, which fill a vector register.
_NODES = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 11))
_INNER = np.array([1, 2, 3, 4, 6, 7, 8, 9])
_NODE_ORDER = np.argsort([0, 5, 10, *_INNER])
_FINE = np.linspace(-1, 1, 129)
# From values at the nodes to the interpolant on a fine grid, and to two of lower degree that
# show its error.
_CURVES = np.array(
    [chebvander(_FINE, d) @ np.linalg.inv(chebvander(_NODES, 10))[: d + 1] for d in (10, 9, 8)]
)

# Maps points of shape (candidates, 1 or searches) to values of shape (candidates, searches).
Objective = Callable[[Array], Array]
# Whether values are clearly lower than the best so far.
Comparison = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Minimum:
    """One entry per search. `side` is -1 or 1 at the lower or upper end, and otherwise 0."""

    point: Array
    value: Array
    side: Array


def minimise(
    objective: Objective,
    low: float,
    high: float,
    step: float,
    tolerance: float = _LOG_TOLERANCE,
    is_lower: Comparison | None = None,
    unit: float = 0.0,
) -> Minimum:
    """Scan the range, and close in on its lowest point.

    With `is_lower`, do so too in each other dip of the scan that could hide a lower one. Values
    are rounded as if they were at least `unit` in size, as logarithms are.
    """
    count = max(2, math.ceil((high - low) / step - 1e-9))
    grid = np.arange(count + 1) * ((high - low) / count) + low  # `linspace`, without its overhead
    grid[-1] = high
    values = objective(grid[:, None])
    lowest = values.argmin(axis=0)
    near = partial(_minimum_near, objective, grid, values, tolerance, unit)
    best, searches = near(lowest), np.arange(len(lowest))
    if is_lower is None:
        return best
    hopes, inner = np.full(values.shape, np.inf), values[1:-1]
    with np.errstate(invalid="ignore"):
        rises = np.array([values[:-2], values[2:]]) - inner
        # A convex curve through three points dips under the middle one by at most the greater rise.
        depths = np.maximum(*np.where(rises < np.inf, rises, 0))
        np.subtract(inner, depths, out=hopes[1:-1], where=np.minimum(*rises) >= 0)
    hopes[lowest, searches] = np.inf
    while (is_open := is_lower(hopes.min(axis=0), best.value)).any():
        dip = np.where(is_open, np.argmin(hopes, axis=0), lowest)
        hopes[dip, searches], rival = np.inf, near(dip)
        pairs = zip(vars(rival).values(), vars(best).values(), strict=True)
        best = Minimum(*(np.where(is_open & (rival.value < best.value), *pair) for pair in pairs))
    return best


def _minimum_near(
    objective: Objective, grid: Array, values: Array, tolerance: float, unit: float, index: Array
) -> Minimum:
    """Interpolate around one point of each search's scan.

    Where the curve is not smooth enough for that, the bracket shrinks until it is, or is short.
    """
    ends, middle, searches = (
        (values[0], values[-1]),
        _inside(index, len(grid)),
        np.arange(len(index)),
    )
    centre, radius = grid[middle], grid[1] - grid[0]
    points = centre + radius * _NODES[:, None]
    around = values[middle + np.array([[-1], [0], [1]]), searches]
    values = np.concatenate([around, objective(points[_INNER])])[_NODE_ORDER]
    while True:
        (offsets, lowest), least = _in_groups(_interpolated_minima, values), values.min(axis=0)
        # The lower degrees err about ten times as much as the interpolant does.
        resolved = radius * (offsets.max(0) - offsets.min(0)) < 4 * tolerance
        best, side = values.argmin(axis=0), _side(ends, least, unit)
        if (resolved | (side != 0) | (radius < 2 * tolerance)).all():
            break
        bracket = _inside(best, len(_NODES)) + np.array([[-1], [1]]), searches
        (low, high), (first, last) = points[bracket], values[bracket]
        centre, radius = (low + high) / 2, (high - low) / 2
        points = centre + radius * _NODES[:, None]
        values = np.vstack([first, objective(points[1:-1]), last])
    vertex = np.where(resolved, centre + radius * offsets[0], points[best, searches])
    point = np.where(side == 0, vertex, np.where(side < 0, grid[0], grid[-1]))
    value = np.where(resolved, lowest, least)
    return Minimum(point, np.where(side == 0, value, np.minimum(least, np.minimum(*ends))), side)


def _inside(index: Array, length: int) -> Array:
    """The nearest index with a neighbour on each side. `np.clip` costs a small search 3%."""
    return np.minimum(np.maximum(index, 1), length - 2)


def _side(ends: tuple[Array, Array], least: Array, unit: float) -> Array:
    """Which end of the range is as low as `least`: on a plateau, rounding is no minimum."""
    level = least + 1e-11 * np.where(np.isfinite(least), np.abs(least) + unit, 0)
    return np.where(ends[1] <= level, 1, np.where(ends[0] <= level, -1, 0))


def _in_groups(function: Callable[[Array], tuple[Array, ...]], values: Array) -> tuple[Array, ...]:
    """The function of a few searches at a time, whose curves then stay in the cache."""
    if (count := values.shape[1]) <= _GROUP:
        return function(values)
    groups = spans(count, _GROUP)

    def part(first: int, last: int) -> list[tuple[Array, ...]]:
        return [function(values[:, group]) for group in groups[first:last]]

    with serial_blas:
        parts = chain(*map_ranges(part, len(groups), count * _CURVES.size))
    return tuple(np.concatenate(own, axis=-1) for own in zip(*parts, strict=True))


def _interpolated_minima(values: Array) -> tuple[Array, Array]:
    """Where each of `_CURVES` is lowest (NaN at an end), and the value of the first there."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        curves = _CURVES @ (values - values[len(values) // 2])
        best = curves.argmin(axis=1)
        inner = _inside(best, len(_FINE))
        near = inner + np.array([-1, 0, 1])[:, None, None]
        left, centre, right = curves[
            np.arange(len(curves))[:, None], near, np.arange(best.shape[1])
        ]
        shift = np.where(inner == best, (left - right) / (2 * (left + right - 2 * centre)), np.nan)
        lowest = (centre - shift * (left - right) / 4)[0] + values[len(values) // 2]
    return _FINE[inner] + shift * (_FINE[1] - _FINE[0]), lowest


def crossing(excess: Objective, low: float, high: float) -> Minimum:
    """Where a falling function crosses zero, by the Illinois form of false position."""
    ends = np.array([[low], [high]])
    values = excess(ends)
    side = np.where(values[0] <= 0, -1, np.where(values[1] >= 0, 1, 0))
    (a, b), (fa, fb) = np.broadcast_to(ends, values.shape), values
    for round_ in range(_MAX_ROUNDS):
        if ((side != 0) | (np.abs(fb) < 1e-12) | (np.abs(b - a) < 1e-12)).all():
            break
        with np.errstate(invalid="ignore", divide="ignore"):
            c = b - fb * (b - a) / (fb - fa)
        # Bisect at first, since df is flat near both ends of the range.
        c = np.where((side == 0) & np.isfinite(c) & (round_ >= 3), c, (a + b) / 2)
        fc = excess(c[None, :])[0]
        crossed = fc * fb < 0
        a, fa = np.where(crossed, b, a), np.where(crossed, fb, fa / 2)
        b, fb = c, fc
    point = np.where(side == 0, b, np.where(side < 0, ends[0], ends[1]))
    return Minimum(point, np.where(side == 0, fb, np.where(side < 0, *values)), side)
