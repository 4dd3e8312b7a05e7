"""Sums over neighbouring residuals, in one pass that skips the gaps."""

from functools import partial

from mfshrink._types import Array
from mfshrink.structures.series.kernels.lanes import (
    Count,
    filled,
    if_observed,
    if_positive,
    put,
    take,
)
from mfshrink.structures.series.kernels.launch import Sweep


@partial(Sweep, effort=0.2)
def lag_one(
    y: Array, fitted: Array, totals: Array, scales: Array, memory: Array, lanes: Count
) -> None:
    """`totals` gets sums over pairs of scaled residuals: of products, of squares, and of 1."""
    for column in range(0, y.shape[1], len(lanes)):
        products = squares = pairs = last = was_seen = filled(0.0, take(y, 0, column, lanes))
        one = last + 1.0
        for t in range(len(y)):
            value, scale = take(y, t, column, lanes), take(scales, t, column, lanes)
            residual = if_observed(value, (value - take(fitted, t, column, lanes)) * scale)
            is_seen = if_observed(value, if_positive(scale, one))
            products, pairs = products + residual * last, pairs + is_seen * was_seen
            squares = squares + residual * residual * was_seen
            is_gap = one - is_seen
            last, was_seen = residual + is_gap * last, is_seen + is_gap * was_seen
        put(totals, 0, column, products)
        put(totals, 1, column, squares)
        put(totals, 2, column, pairs)
