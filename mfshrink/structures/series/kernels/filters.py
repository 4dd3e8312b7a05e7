"""Passes of the Whittaker and cubic-spline filters along a series.

Arrays have one column per problem, and NaN in y is a missing value. `stiffness[t]` multiplies lam
in the step that ends at t, and `spacing[t]` is that step's length. `spline` is (0,) for the cubic
spline, whose order is 2, and () otherwise. An output with no rows is not computed.
"""

from typing import Any

from mfshrink._types import Array
from mfshrink.structures.series.kernels import cubic, whittaker
from mfshrink.structures.series.kernels.factor import (
    VAGUE,
    at,
    copy,
    minimise,
    multiply,
    observe,
    reset,
)
from mfshrink.structures.series.kernels.lanes import (
    Count,
    Number,
    cells,
    filled,
    if_observed,
    if_positive,
    put,
    registers,
    step,
    take,
)
from mfshrink.structures.series.kernels.launch import Sweep

# Less precision than this comes from the vague start alone.
UNKNOWN = 1e-100
# What a penalty weight of 0 becomes: far below any lam, and far above VAGUE.
SLACK = 1e-115


@step
def advance(
    factor: Any, lam: Number, t: int, stiffness: Array, spacing: Array, order: Count, spline: Count
) -> Number:
    lam = lam * float(stiffness[t]) + SLACK
    if len(spline):
        return cubic.advance(factor, float(spacing[t]), float(spacing[t]) / lam)
    return whittaker.advance(factor, order, lam, registers(lam))


@Sweep
def likelihood(
    y: Array,
    weights: Array,
    lams: Array,
    totals: Array,
    last_values: Array,
    last_precisions: Array,
    stiffness: Array,
    spacing: Array,
    order: Count,
    spline: Count,
    memory: Array,
    lanes: Count,
) -> None:
    """One pass, which also gives the one-sided fit.

    `totals` gets the least objective, and the mantissa and exponent of 1 / determinant. If it
    has room, the last factor follows.
    """
    for column in range(0, y.shape[1], len(lanes)):
        lam = take(lams, 0, column, lanes)
        factor = registers(lam)
        reset(factor, order, VAGUE, lam)
        product = (filled(1.0, lam), filled(0.0, lam))
        for t in range(len(y)):
            product = multiply(product, advance(factor, lam, t, stiffness, spacing, order, spline))
            observe(factor, take(y, t, column, lanes), take(weights, t, column, lanes))
            if len(last_values):
                put(last_values, t, column, -1.0 * factor[at(1, 0)])
                put(last_precisions, t, column, factor[at(1, 1)])
        for i in range(1, len(order) + 1):
            product = multiply(product, 1.0 / factor[at(i, i)])
        put(totals, 0, column, factor[0])
        put(totals, 1, column, product[0])
        put(totals, 2, column, product[1])
        if len(totals) > 3:
            for i in range(at(len(order) + 1, 0)):
                put(totals, 3 + i, column, factor[i])


@Sweep
def solve(
    y: Array,
    weights: Array,
    lams: Array,
    fitted: Array,
    last_state: Array,
    stiffness: Array,
    order: Count,
    memory: Array,
    lanes: Count,
) -> None:
    """The Whittaker fit, by filtering forward and substituting backward.

    `memory` holds `order` numbers a point. A `last_state` is given if the series goes on.
    """
    d = len(order)
    for column in range(0, y.shape[1], len(lanes)):
        lam = take(lams, 0, column, lanes)
        factor, rule, state = registers(lam), registers(lam), registers(lam)
        tape = cells(memory, lam)
        reset(factor, order, VAGUE, lam)
        for t in range(len(y)):
            whittaker.advance(factor, order, lam * float(stiffness[t]) + SLACK, rule)
            observe(factor, take(y, t, column, lanes), take(weights, t, column, lanes))
            put(fitted, t, column, rule[0])
            for j in range(d):
                tape[t * d + j] = rule[j + 1]
        minimise(factor, order, state)
        if len(last_state):
            for j in range(d):
                state[j + 1] = take(last_state, j, column, lanes)
        for t in range(len(y) - 1, -1, -1):
            total = take(fitted, t, column, lanes)
            put(fitted, t, column, state[1])
            for j in range(d):
                total = total + tape[t * d + j] * state[j + 1]
            for j in range(1, d):
                state[j] = state[j] + state[j + 1]
            state[d] = state[d] - total


@Sweep
def leave_one_out(
    y: Array,
    weights: Array,
    lams: Array,
    totals: Array,
    predictions: Array,
    precisions: Array,
    fitted: Array,
    slopes: Array,
    moments: Array,
    beyond: Array,
    block: int,
    stiffness: Array,
    spacing: Array,
    order: Count,
    spline: Count,
    memory: Array,
    lanes: Count,
) -> None:
    """What all other points say of each, from a filter in each direction.

    `totals` gets df, n - df, RSS and PRESS. Nothing is subtracted from a leverage, so those near 1
    keep their accuracy. The forward filter is saved at the start of each block and rerun a block
    at a time: `memory` holds one factor per block and one per point of a block. If the series goes
    on, `beyond` is the factor of a filter that ran back over the rest.
    """
    n, size = len(y), at(len(order) + 1, 0)
    reach = 1 if len(spline) else len(order)
    blocks = (n + block - 1) // block
    for column in range(0, y.shape[1], len(lanes)):
        lam = take(lams, 0, column, lanes)
        factor, mirror, ahead = registers(lam), registers(lam), registers(lam)
        tape = cells(memory, lam)
        reset(factor, order, VAGUE, lam)
        reset(mirror, order, VAGUE, lam)
        if len(beyond):
            for i in range(size):
                mirror[i] = take(beyond, i, column, lanes)
        sums = registers(lam)
        sums[0] = sums[1] = sums[2] = sums[3] = filled(0.0, lam)
        for visit in range(2 * blocks - 1):
            index = min(visit, 2 * blocks - 2 - visit)
            start, stop = index * block, min(n, (index + 1) * block)
            if visit < blocks:
                copy(factor, 0, tape, (block + index) * size, order)
            else:
                copy(tape, (block + index) * size, factor, 0, order)
            for t in range(start, stop):
                advance(factor, lam, t, stiffness, spacing, order, spline)
                copy(factor, 0, tape, (t - start) * size, order)
                observe(factor, take(y, t, column, lanes), take(weights, t, column, lanes))
            if visit < blocks - 1:
                continue
            df = rest_df = rss = press = filled(0.0, lam)
            for t in range(stop - 1, start - 1, -1):
                advance(mirror, lam, t + reach, stiffness, spacing, order, spline)
                copy(tape, (t - start) * size, factor, 0, order)
                if len(spline):
                    cubic.merge(factor, mirror)
                else:
                    copy(mirror, 0, ahead, 0, order)
                    for lag in range(reach - 1, 0, -1):
                        advance(ahead, lam, t + lag, stiffness, spacing, order, spline)
                    whittaker.merge(factor, ahead, order)
                value, weight = take(y, t, column, lanes), take(weights, t, column, lanes)
                observe(mirror, value, weight)

                prediction, precision = -1.0 * factor[at(1, 0)], factor[at(1, 1)]
                weight, value = if_observed(value, weight), if_observed(value, value)
                inverse = 1.0 / (precision + weight)
                leverage, rest = weight * inverse, precision * inverse
                loss = weight * (value - prediction) * (value - prediction)
                df, rest_df = df + leverage, rest_df + if_positive(weight, rest)
                rss = rss + loss * rest * rest
                press = press + if_positive(precision - filled(UNKNOWN, lam), loss)
                if len(predictions):
                    put(predictions, t, column, prediction)
                    put(precisions, t, column, precision)
                if len(fitted):
                    value = rest * prediction + leverage * value
                    put(fitted, t, column, value)
                    if len(spline) and len(slopes):
                        slope, moment = cubic.derivatives(factor, mirror, value)
                        put(slopes, t, column, slope)
                        put(moments, t, column, moment)
            sums[0], sums[1] = sums[0] + df, sums[1] + rest_df
            sums[2], sums[3] = sums[2] + rss, sums[3] + press
        for i in range(4):
            put(totals, i, column, sums[i])
