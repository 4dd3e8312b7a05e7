"""Sums over each column of a block, under weights that are None if they are all 1."""

from typing import Any

import numpy as np

from mfshrink._arrays import column_products, column_totals, quotient
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.parallel.passes import reduce_rows


def weighted_total(weights: Array | None, block: Array) -> Array:
    """Of each column. The weights, or the block, may have one column for all."""
    if weights is None:
        return column_totals(None, block)
    return column_products(*np.broadcast_arrays(weights, block))


def seen_count(weights: Array | None, block: Array) -> Any:
    return len(block) if weights is None else np.count_nonzero(weights, axis=0)


def total_weight(weights: Array | None, block: Array) -> Any:
    """Of each column of the block."""
    return len(block) if weights is None else column_totals(None, weights)


def seen_rows(weights: Array | None) -> Array | None:
    return None if weights is None else np.sign(weights)


def least_positives(block: Array) -> Array:
    """Of each column: the smallest entry above 0, or infinity."""
    return to_host(
        reduce_rows(np.minimum, lambda b: np.where(b > 0, b, np.inf).min(axis=0), block, cost=8)
    )


def are_whole(block: Array, most_off: float = 0.5) -> Array:
    """But for rounding to single precision, which from half a million up would excuse anything."""
    allowed = np.minimum(1e-6 * block, most_off)
    return to_host((np.abs(block - np.rint(block)) <= allowed).all(axis=0))


def design_effect(y: Array, weights: Array | None) -> Any:
    """The dispersion of yes or no: 1, unless the weights are not whole and so count no repeats.

    It is then the variance of the score over the curvature, at a constant fit. That grows with
    the weights, so their scale does not matter.
    """
    if weights is None or (are_repeats := are_whole(weights, 1e-3)).all():
        return 1.0
    squares = weights * (y - weighted_total(weights, y) / total_weight(weights, y)) ** 2
    effect = quotient(weighted_total(weights, squares), column_totals(None, squares))
    return np.where(are_repeats | (effect == 0), 1, effect)
