"""Least squares by square-root-free Givens rotations (Gentleman 1973).

A factor stands for the function ``sum_i weight_i (s_i + sum_{j<i} a_ij s_j)^2`` of a state
s_1..s_d, with s_0 = 1. It is a packed lower triangle: row i holds a_i0..a_i(i-1) and then weight_i,
so entry 0 is the function's minimum. Weights are only ever added and multiplied, which is why they
may differ by any number of orders of magnitude.
"""

from typing import Any

from mfshrink.structures.series.kernels.lanes import (
    Count,
    Number,
    filled,
    if_observed,
    split_exponent,
    step,
)

# The weight of a prior that stands for no knowledge, so that no rotation divides 0 by 0.
VAGUE = 1e-140


@step
def at(row: int, column: int) -> int:
    """The place of an entry in a packed lower triangle."""
    return (row * (row + 1) >> 1) + column


@step
def reset(factor: Any, size: Count, weight: float, like: Number) -> None:
    """Give each entry of the state the value 0 with that weight."""
    zero, diagonal = filled(0.0, like), filled(weight, like)
    for i in range(at(len(size) + 1, 0)):
        factor[i] = zero
    for i in range(1, len(size) + 1):
        factor[at(i, i)] = diagonal


@step
def copy(source: Any, start: int, target: Any, target_start: int, size: Count) -> None:
    """Copy a whole factor."""
    for i in range(at(len(size) + 1, 0)):
        target[target_start + i] = source[start + i]


@step
def absorb(factor: Any, size: Count, row: Any, weight: Number) -> None:
    """Add ``weight * (row . s)^2``. The row is overwritten."""
    for i in range(len(size), 0, -1):
        first, pivot = i * (i + 1) >> 1, row[i]  # uncompiled, a call of `at` costs a tenth more
        pull = weight * pivot
        total = factor[first + i] + pull * pivot
        inverse = 1.0 / total
        keep, gain = factor[first + i] * inverse, pull * inverse
        for j in range(i):
            old = factor[first + j]
            factor[first + j] = keep * old + gain * row[j]
            row[j] = row[j] - pivot * old
        factor[first + i] = total
        weight = weight * keep
    factor[0] = factor[0] + weight * row[0] * row[0]


@step
def observe(factor: Any, y: Number, weight: Number) -> None:
    """Add ``weight * (s_1 - y)^2``, unless y is NaN."""
    weight, y = if_observed(y, weight), if_observed(y, y)
    total = factor[at(1, 1)] + weight
    inverse = 1.0 / total
    keep = factor[at(1, 1)] * inverse
    error = factor[at(1, 0)] + y
    factor[0] = factor[0] + weight * keep * error * error
    factor[at(1, 0)] = keep * factor[at(1, 0)] - weight * inverse * y
    factor[at(1, 1)] = total


@step
def minimise(factor: Any, size: Count, state: Any) -> None:
    """Write the best state to ``state[1:]``."""
    for i in range(1, len(size) + 1):
        total = factor[at(i, 0)]
        for j in range(1, i):
            total = total + factor[at(i, j)] * state[j]
        state[i] = -1.0 * total


@step
def multiply(product: tuple[Number, Number], by: Number) -> tuple[Number, Number]:
    """Extend a product that is kept as a mantissa and a power of 2."""
    mantissa, exponent = split_exponent(product[0] * by)
    return mantissa, product[1] + exponent
