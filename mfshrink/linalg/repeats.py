"""Rows that repeat one another. To GCV and REML, one in a wide design proves there is no noise."""

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.limits import ROUNDING


def merged_weights(keys: Array, weights: Array | None) -> Array | None:
    """The weights, with each set of rows whose keys agree added up in one; None if all differ."""
    weights = np.ones(len(keys)) if weights is None else weights
    rows = np.flatnonzero(weights)
    keys = keys[rows] / np.maximum(np.abs(keys[rows]).max(axis=0), 1e-300)
    order = np.argsort(keys.sum(axis=1), kind="stable")
    is_first = np.r_[True, (np.abs(np.diff(keys[order], axis=0)) > ROUNDING).any(axis=1)]
    if is_first.all():
        return None
    merged, starts = np.zeros(len(weights)), np.flatnonzero(is_first)
    merged[rows[order[starts]]] = np.add.reduceat(weights[rows[order]], starts)
    return merged
