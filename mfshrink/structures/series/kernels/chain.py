"""Least squares on any chain of small states, by the rotations of `factor`.

Step t has variables x = (state, extra), of which ``back[t] @ x`` is the state of the step before.
Its rows are ``bounds[t]`` to ``bounds[t + 1]``: row r adds
``weights[r] * (rows[r] @ x - y[sources[r]])^2``, with 0 for y if the source is negative.
A row whose y is NaN is left out.
"""

from functools import partial
from typing import Any

from mfshrink._types import Array
from mfshrink.structures.series.kernels.factor import VAGUE, absorb, at, copy, multiply, reset
from mfshrink.structures.series.kernels.lanes import (
    Count,
    Number,
    cells,
    filled,
    if_observed,
    put,
    registers,
    step,
    take,
)
from mfshrink.structures.series.kernels.launch import Sweep

# A PENALTY row's weight is multiplied by lam; DATA rows count towards df and RSS.
PENALTY, DATA, CONSTRAINT = 0, 1, 2
_NO_VARIANCE = 1e-200


@step
def _dot(coefficients: Array, vectors: Any, start: int) -> Number:
    total = float(coefficients[0]) * vectors[start + 1]
    for j in range(1, len(coefficients)):
        total = total + float(coefficients[j]) * vectors[start + 1 + j]
    return total


@step
def _complete(factor: Any, vectors: Any, start: int, known: int, size: int) -> None:
    """Extend a vector, whose entries 0 to `known` are set, by the factor's later rows."""
    for i in range(known + 1, size + 1):
        total = factor[at(i, 0)] * vectors[start]
        for j in range(1, i):
            total = total + factor[at(i, j)] * vectors[start + j]
        vectors[start + i] = -1.0 * total


@step
def _carry(previous: Any, back: Array, factor: Any, row: Any) -> None:
    """Start a step's factor from what the step before knew of its state."""
    factor[0], zero = previous[0], filled(0.0, previous[0])
    for i in range(1, len(back) + 1):
        first = at(i, 0)
        row[0] = previous[first]
        for k in range(back.shape[1]):
            total = zero + float(back[i - 1, k])
            for j in range(1, i):
                total = total + previous[first + j] * float(back[j - 1, k])
            row[k + 1] = total
        absorb(factor, back[0], row, previous[first + i])


@step
def _step_back(back: Array, vectors: Any, variances: Any, count: int, work: Any, row: Any) -> None:
    """Map the mean and `count` directions to the step before, and cut these to as few as needed."""
    kept, stride = len(back), back.shape[1] + 1
    zero = filled(0.0, variances[0])
    if count:
        reset(work, back, _NO_VARIANCE, zero)
    for v in range(count, -1, -1):
        row[0] = zero
        for i in range(kept):
            row[i + 1] = _dot(back[i], vectors, v * stride)
        if v:
            absorb(work, back, row, variances[v])
    for i in range(1, kept + 1):
        vectors[i] = row[i]
    for i in range(1, kept + 1 if count else 0):
        variances[i] = work[at(i, i)]
        for j in range(1, kept + 1):
            vectors[i * stride + j] = work[at(i, j)] if j < i else filled(1.0 * (i == j), zero)


@step
def _push(pull: Any, back: Array, readout: Array, forces: Any, room: Any) -> None:
    """Carry the linear term ``-2 pull . x`` to this step's variables, and add its own forces."""
    for k in range(back.shape[1]):
        total = filled(0.0, pull[0])
        for i in range(len(back)):
            total = total + float(back[i, k]) * pull[i + 1]
        for p in range(len(readout)):
            total = total + float(readout[p, k]) * forces[p]
        room[k] = total
    for k in range(back.shape[1]):
        pull[k + 1] = room[k]


@partial(Sweep, effort=3)
def smooth(
    y: Array,
    totals: Array,
    lams: Array,
    means: Array,
    spreads: Array,
    forces: Array,
    back: Array,
    bounds: Array,
    rows: Array,
    weights: Array,
    roles: Array,
    sources: Array,
    readout: Array,
    depth: int,
    memory: Array,
    lanes: Count,
) -> None:
    """Filter forward; at `depth` 1 go back for the means, and at 2 for the covariances too.

    `totals` gets the least objective, the mantissa and exponent of 1 / determinant, and at
    depth 2 the variance and the squared residuals summed over DATA rows. `means` gets
    ``readout @ x`` at each step, and `spreads` its covariance: directions as columns, then a row
    of their variances.
    `forces`, if it has rows, is laid out as `means` and is added to the right-hand side of the
    normal equations. `memory` holds each step's extra rows.
    """
    steps, kept, size = back.shape
    first, stride = at(kept + 1, 0), size + 1
    length = at(stride, 0) - first
    for column in range(0, y.shape[1], len(lanes)):
        lam = take(lams, 0, column, lanes)
        zero, one = filled(0.0, lam), filled(1.0, lam)
        factor, work, row, tape = registers(lam), registers(lam), registers(lam), cells(memory, lam)
        product, pull = (one, zero), registers(lam)
        for i in range(stride):
            pull[i] = zero
        for t in range(steps):
            copy(factor, 0, work, 0, back[0])
            reset(factor, back[0, 0], VAGUE, lam)
            if t:
                _carry(work, back[t], factor, row)
            for r in range(bounds[t], bounds[t + 1]):
                value = zero + take(y, sources[r], column, lanes) if sources[r] >= 0 else zero
                row[0] = zero - if_observed(value, value)
                for k in range(size):
                    row[k + 1] = zero + float(rows[r, k])
                weight = float(weights[r]) * (lam if roles[r] == PENALTY else one)
                absorb(factor, back[0, 0], row, if_observed(value, weight))
            if len(forces):
                for p in range(len(readout)):
                    row[p] = take(forces, t * len(readout) + p, column, lanes)
                _push(pull, back[t], readout, row, work)
            for i in range(size, 0 if t == steps - 1 else kept, -1):
                inverse = 1.0 / factor[at(i, i)]
                product = multiply(product, inverse)
                if len(forces):
                    factor[at(i, 0)] = factor[at(i, 0)] - pull[i] * inverse
                    for j in range(1, i):
                        pull[j] = pull[j] - pull[i] * factor[at(i, j)]
            for i in range(length if depth else 0):
                tape[t * length + i] = factor[first + i]
        put(totals, 0, column, factor[0])
        put(totals, 1, column, product[0])
        put(totals, 2, column, product[1])
        if not depth:
            continue

        # Vector 0 is the mean; the covariance is the sum of variances[v] times vector v squared.
        vectors, variances = registers(lam), registers(lam)
        variances[0] = trace = rss = zero
        count = size if depth > 1 else 0
        for t in range(steps - 1, -1, -1):
            known = 0 if t == steps - 1 else kept
            for i in range(length):
                factor[first + i] = tape[t * length + i]
            for v in range(count + 1):
                vectors[v * stride] = zero if v else one
                if v > known:
                    variances[v] = 1.0 / factor[at(v, v)]
                    for j in range(1, v + 1):
                        vectors[v * stride + j] = one if j == v else zero
                _complete(factor, vectors, v * stride, max(v, known), size)
            for r in range(bounds[t], bounds[t + 1] if count else 0):
                if roles[r] == DATA:
                    error = _dot(rows[r], vectors, 0)
                    if sources[r] >= 0:
                        error = error - take(y, sources[r], column, lanes)
                    rss = rss + float(weights[r]) * error * error
                    for v in range(1, count + 1):
                        part = _dot(rows[r], vectors, v * stride)
                        trace = trace + float(weights[r]) * variances[v] * part * part
            for p in range(len(readout) if len(means) else 0):
                put(means, t * len(readout) + p, column, _dot(readout[p], vectors, 0))
                for v in range(1, stride if len(spreads) else 0):
                    start = (t * (len(readout) + 1) + p) * size - 1
                    put(spreads, start + v, column, _dot(readout[p], vectors, v * stride))
                    put(spreads, start + (len(readout) - p) * size + v, column, variances[v])
            _step_back(back[t], vectors, variances, count, work, row)
        put(totals, 3, column, trace)
        put(totals, 4, column, rss)


@Sweep
def compress(
    y: Array,
    factors: Array,
    like: Array,
    pieces: Array,
    offsets: Array,
    weights: Array,
    terms: Count,
    memory: Array,
    lanes: Count,
) -> None:
    """The factor of a polynomial fit in `offsets`, with so many terms, for each piece of the data.

    Points may come in any order; those of weight 0 are skipped. `memory` holds the factors.
    """
    length = at(len(terms) + 1, 0)
    for column in range(0, y.shape[1], len(lanes)):
        zero = filled(0.0, take(like, 0, column, lanes))
        factor, row, tape = registers(zero), registers(zero), cells(memory, zero)
        reset(factor, terms, VAGUE, zero)
        for start in range(0, len(factors), length):
            copy(factor, 0, tape, start, terms)
        held = 0
        for t in range(len(y)):
            if weights[t] > 0:
                row[0], row[1] = zero - take(y, t, column, lanes), zero + 1.0
                offset = float(offsets[t])
                for j in range(1, len(terms)):
                    row[j + 1] = row[j] * offset
                if pieces[t] * length != held:
                    copy(factor, 0, tape, held, terms)
                    held = int(pieces[t]) * length
                    copy(tape, held, factor, 0, terms)
                absorb(factor, terms, row, zero + float(weights[t]))
        copy(factor, 0, tape, held, terms)
        for i in range(len(factors)):
            put(factors, i, column, tape[i])
