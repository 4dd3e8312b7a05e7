"""The likelihood of a Whittaker or cubic-spline model whose noise is a first-order autoregression.

The filter is that of `filters`, plus the noise e given the curve's state s: e has the mean
``-noise . s`` and a variance. An observation fixes e, and a gap lets it decay. Since no step's
shape depends on the data, the lanes may differ in their gaps and weights.
"""

from typing import Any

from mfshrink._types import Array
from mfshrink.structures.series.kernels import whittaker
from mfshrink.structures.series.kernels.factor import VAGUE, absorb, at, copy, multiply, reset
from mfshrink.structures.series.kernels.filters import SLACK
from mfshrink.structures.series.kernels.lanes import (
    Count,
    Number,
    filled,
    if_observed,
    if_positive,
    put,
    registers,
    step,
    take,
)
from mfshrink.structures.series.kernels.launch import Sweep


@step
def _advance_differences(
    factor: Any, noise: Any, order: Count, lam: Number, rule: Any
) -> tuple[Number, Number]:
    """Move one step on. Returns the determinant's fall, and the variance that e's mean loses."""
    d = len(order)
    last = noise[d]
    fall = whittaker.advance(factor, order, lam, rule)
    for j in range(d, 1, -1):
        noise[j] = noise[j] + noise[j - 1]
    for j in range(d + 1):
        noise[j] = noise[j] - last * rule[j]
    return fall, last * last * (fall / lam)


@step
def _rewrite(constant: Number, level: Number, slope: Number, h: float, row: Any) -> None:
    """A row in the state before a step of length h, in the new state and two penalised terms."""
    root = h**0.5
    row[0], row[1], row[2] = constant, level, slope + h * level
    row[3], row[4] = root * (slope + (0.5 * h) * level), (root * h / 12.0**0.5) * level


@step
def _advance_cubic(
    factor: Any, noise: Any, h: float, lam: Number, work: Any, row: Any
) -> tuple[Number, Number]:
    """As `_advance_differences`, for a spline."""
    four, zero, one = (0, 0, 0, 0), filled(0.0, lam), filled(1.0, lam)
    reset(work, four, VAGUE, lam)
    work[0], work[at(3, 3)], work[at(4, 4)] = factor[0], lam, lam
    _rewrite(factor[at(1, 0)], one, zero, h, row)
    absorb(work, four, row, factor[at(1, 1)])
    _rewrite(factor[at(2, 0)], factor[at(2, 1)], one, h, row)
    absorb(work, four, row, factor[at(2, 2)])
    copy(work, 0, factor, 0, (0, 0))
    _rewrite(noise[0], noise[1], noise[2], h, row)
    fall, lost = one, zero
    for i in range(4, 2, -1):
        inverse = 1.0 / work[at(i, i)]
        fall, lost = fall * (lam * inverse), lost + row[i] * row[i] * inverse
        for j in range(i):
            row[j] = row[j] - row[i] * work[at(i, j)]
    for j in range(3):
        noise[j] = row[j]
    return fall, lost


@Sweep
def likelihood(
    y: Array,
    roots: Array,
    lams: Array,
    totals: Array,
    rho: float,
    stiffness: Array,
    spacing: Array,
    order: Count,
    spline: Count,
    memory: Array,
    lanes: Count,
) -> None:
    """As `filters.likelihood`, given the roots of the weights; at rho = 0 the two agree."""
    d = len(order)
    for column in range(0, y.shape[1], len(lanes)):
        lam = take(lams, 0, column, lanes)
        zero, one = filled(0.0, lam), filled(1.0, lam)
        factor, noise, work, row = registers(lam), registers(lam), registers(lam), registers(lam)
        reset(factor, order, VAGUE, lam)
        for j in range(d + 1):
            noise[j] = zero
        product, variance = (one, zero), one
        for t in range(len(y)):
            local = lam * float(stiffness[t]) + SLACK
            if len(spline):
                fall, lost = _advance_cubic(factor, noise, float(spacing[t]), local, work, row)
            else:
                fall, lost = _advance_differences(factor, noise, order, local, row)
            variance = (rho * rho) * (variance + lost) + (1.0 - rho * rho)

            value = take(y, t, column, lanes)
            root = if_observed(value, take(roots, t, column, lanes))
            seen = if_positive(root, one)
            scaled, gap = root * if_observed(value, value), one - seen
            for j in range(d + 1):
                row[j] = rho * noise[j]
                noise[j] = gap * row[j]
            row[0], row[1] = row[0] + scaled, row[1] - root
            noise[0], noise[1] = noise[0] - scaled, noise[1] + root
            weight = seen / variance
            absorb(factor, order, row, weight)
            product = multiply(multiply(product, fall), weight + gap)
            variance = gap * variance
        for i in range(1, d + 1):
            product = multiply(product, 1.0 / factor[at(i, i)])
        put(totals, 0, column, factor[0])
        put(totals, 1, column, product[0])
        put(totals, 2, column, product[1])
