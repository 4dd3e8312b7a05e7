"""The arguments of `smooth` that run along y, paired with it."""

from typing import Any

import numpy as np

from mfshrink._frames import in_memory
from mfshrink.labels import all_axes, by_dims, check_along, lam_by_name, like


def paired(
    y: Any, axes: tuple[int, ...], *, x: Any, weights: Any, penalty: Any, lam: Any
) -> tuple[Any, Any, Any]:
    """x, weights and lam, such that they pair with y by position. A dask array stays lazy."""
    if x is None and weights is None and penalty is None and not np.ndim(lam):
        return x, weights, lam
    labels, x, weights = all_axes(y), in_memory(x), in_memory(weights)
    if weights is not None:
        dims, smoothed = set(getattr(weights, "dims", ())), [labels[axis] for axis in axes]
        smoothed_dims = {axis.dim for axis in smoothed if axis}
        is_across = dims and dims <= set(getattr(y, "dims", ())) and dims != smoothed_dims
        if is_across or len(np.shape(weights)) == len(labels):
            weights = like(weights, y, axes, "weights")
        else:
            weights = by_dims(weights, smoothed)
            check_along(weights, labels, axes, "weights")
    # A spline's penalty follows the order of x, and not that of the rows.
    check_along(*((penalty, labels, axes, "penalty") if x is None else (x, labels, axes, "x")))
    return x, weights, lam_by_name(lam, labels, axes)
