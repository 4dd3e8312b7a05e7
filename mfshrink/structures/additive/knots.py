"""Knots that follow a skewed column, and the cubic B-splines on any knots."""

from typing import Any

import numpy as np

from mfshrink._types import Array

# Knots move if an interval holds so many times its even share of the rows, which Normal data do not
# reach, or that share of them all; and more than a few rows.
_CROWDING, _MOST_SHARE, _FEW_ROWS = 4, 0.4, 20
_AT_AN_END = 1 / 8  # of an even share: a logarithm bends ever faster towards a crowded end
_THIN, _EMPTY = 1 / 4, 0.1  # an interval's claim on the knots falls below one, down to the other
_LEAST_ROWS, _MAX_HALVINGS = 8, 150


def spread_knots(x: Array, start: float, stop: float, intervals: int) -> Array | None:
    """Knots that lie closer where x is crowded, or None if even ones will do.

    Intervals are halved until none has over an even share of the rows, and the knots are shared out
    among them. That grades them geometrically along a tail, which quantiles would leave bare.
    """
    x, edges, share = np.sort(x), np.linspace(start, stop, intervals + 1), len(x) / intervals
    distinct, width = x[np.r_[True, x[1:] > x[:-1]]], (stop - start) / intervals
    most: Any = max(min(_CROWDING * share, _MOST_SHARE * len(x)), _FEW_ROWS)
    for _ in range(_MAX_HALVINGS):
        is_crowded = (_counts(x, edges) > most) & (_counts(distinct, edges) > 2)
        if not is_crowded.any():
            break
        edges = np.union1d(edges, (edges[:-1] + np.diff(edges) / 2)[is_crowded])
        most = np.full(len(edges) - 1, max(share, _FEW_ROWS), float)
        ends = [end for end in (0, -1) if np.diff(edges)[end] < 0.6 * width]
        most[ends] = max(_AT_AN_END * share, _FEW_ROWS / 2)
    if len(edges) == intervals + 1:
        return None
    claims = np.r_[0, np.sqrt(_counts(x, edges) / (_THIN * share)).clip(_EMPTY, 1).cumsum()]
    knots = np.interp(np.linspace(0, claims[-1], intervals + 1), claims, edges)
    return _supported(x, knots)


def _supported(x: Array, knots: Array) -> Array:
    """Less the knots that too few rows lie between: a curve could swing freely there."""
    kept, seen = [knots[0]], 0
    for knot, below in zip(knots[1:-1], _counts(x, knots).cumsum(), strict=False):
        if min(below - seen, len(x) - below) >= _LEAST_ROWS and kept[-1] < knot < knots[-1]:
            kept.append(knot)
            seen = below
    return np.array([*kept, knots[-1]])


def _counts(ascending: Array, edges: Array) -> Array:
    """Whole numbers often lie on an edge, and must not change sides with their units."""
    inner = edges[1:-1] - 1e-6 * np.diff(edges[:-1])
    return np.diff(np.searchsorted(ascending, inner), prepend=0, append=len(ascending))


def _padded_widths(knots: Array) -> Array:
    """Of the intervals, with two more like the outermost at each end."""
    return np.pad(np.diff(knots), 2, "edge")


def cubics(knots: Array) -> Array:
    """The 4 B-splines over each interval, in powers of the share of it covered: (4, 4, intervals).

    This is the recurrence of Cox and de Boor, on polynomials.
    """
    widths = np.lib.stride_tricks.sliding_window_view(_padded_widths(knots), len(knots) - 1)
    splines = np.eye(4)[:1, :, None] * np.ones(len(knots) - 1)
    for degree in 1, 2, 3:
        lower, splines = splines, np.zeros((degree + 1, *splines.shape[1:]))
        for place, spline in enumerate(lower):
            first = 3 - degree + place
            rising = widths[first:2].sum(axis=0) * spline + widths[2] * np.roll(spline, 1, axis=0)
            rising /= widths[first : first + degree].sum(axis=0)
            splines[place] += spline - rising
            splines[place + 1] += rising
    return splines


def slope_changes(knots: Array) -> Array:
    """Second differences for uneven knots: those of a straight line are still 0.

    Each is a change of slope times the local spacing, so a curve may bend sooner where knots are
    close, as a logarithm does.
    """
    steps = np.convolve(_padded_widths(knots), np.ones(3), "valid")  # of Greville's abscissae
    slopes = np.diff(np.eye(len(steps) + 1), axis=0) / steps[:, None]
    return np.diff(slopes, axis=0) * np.minimum(steps[1:], steps[:-1])[:, None]
