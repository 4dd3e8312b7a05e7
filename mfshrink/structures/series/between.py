"""Values, derivatives and their variances away from the points of a Whittaker fit or a spline.

Between two points a Whittaker fit is the cubic through them and the next one on each side. Beyond
the ends it is what missing points there would be filled with. The variances need covariances
between neighbours, which the filters do not keep, so they come from a `Chain`.
"""

import math

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.series.chain import (
    COVARIANCES,
    Chain,
    Posterior,
    Rows,
    difference_steps,
    penalty_rows,
)
from mfshrink.structures.series.curves import NODES, piece_around, stencils
from mfshrink.structures.series.kernels.chain import DATA
from mfshrink.structures.series.kernels.filters import SLACK
from mfshrink.structures.series.steps import Steps


def _posterior(
    back: Array, penalties: list[Rows], readout: Array, y: Array, weights: Array, lams: Array
) -> Posterior:
    seen = np.flatnonzero(weights)
    data = Rows(seen, np.eye(back.shape[2])[0], weights[seen], DATA, seen)
    return Chain(back, [*penalties, data], readout).run(y, lams, COVARIANCES, read=True)


def _interpolation_variance(offsets: Array, rows: Array, order: int, deriv: int) -> Array:
    """Of a cubic's error at lam = 1, if the curve's derivative of this order is white noise."""
    if not deriv < order <= len(NODES):  # it is not finite, or no cubic removes the trend
        return np.zeros(len(offsets))

    def covariance(lags: Array, times: int) -> Array:
        power = 2 * order - 1 - times
        return np.sign(lags) ** times * np.abs(lags) ** power / (2 * math.factorial(power))

    among = rows @ covariance(NODES[:, None] - NODES, 0)
    total = (rows * (among - 2 * covariance(offsets[:, None] - NODES, deriv))).sum(axis=1)
    return np.maximum((-1) ** order * total, 0)


def whittaker_variance(
    steps: Steps, y: Array, weights: Array, lams: Array, x: Array, deriv: int
) -> Array:
    """At positions x that lie within `margins` of the ends, for one vector of weights."""
    order, kept = steps.order, max(steps.order, len(NODES) - 1)
    state = np.eye(kept + 1)

    def lagged(first: int, lag: int) -> Array:
        return np.sum([math.comb(lag, k) * state[first + k] for k in range(lag + 1)], axis=0)

    # A state that is longer than the order starts with differences that no step would penalise.
    every, stiffness = np.arange(steps.size), steps.stiffness[: steps.size]
    penalties = penalty_rows(every, state[order], stiffness)
    for lag in range(1, kept - order + 1):
        penalties += penalty_rows(every[:1], lagged(order, lag), np.ones(1))
    back = np.broadcast_to(difference_steps(kept), (steps.size, kept, kept + 1))
    readout = np.array([lagged(0, NODES[-1] - node) for node in NODES])
    result = _posterior(back, penalties, readout, y, weights, lams)

    starts, rows = stencils(x, deriv, breaks := steps.breaks())
    last = starts + NODES[-1]
    directions = np.einsum("pn,pnvc->pvc", rows, result.directions[last])
    rough = _interpolation_variance(x - starts, rows, order, deriv)[:, None]
    is_off = ((x % 1 > 0) | (deriv > 0))[:, None]  # at a point it is 0, but for rounding
    ends = np.minimum(np.floor(x) + 1, piece_around(x, breaks)[1]).astype(np.int64)
    # Of the differences that span an interval, the stiffest holds the curve there.
    local = steps.stiffness[ends[:, None] + np.arange(order)].max(axis=1, keepdims=True)
    rough = np.where(is_off, np.where(local > 0, rough / (lams * local + SLACK), np.inf), 0)
    return (directions**2 * result.variances[last]).sum(axis=1) + rough


def slope_variance(steps: Steps, y: Array, weights: Array, lams: Array) -> Array:
    """Of a spline's first derivative at its sorted points, for one vector of weights."""
    back, state, every = steps.cubic_back(), np.eye(4), np.arange(steps.size)
    stiffness = steps.stiffness[: steps.size]
    penalties = [rows for term in state[2:] for rows in penalty_rows(every, term, stiffness)]
    result = _posterior(back, penalties, state[1:2], y, weights, lams)
    return result.covariance(0, 0) / steps.length**2
