"""A surface through scattered points."""

from typing import Any

import numpy as np

from mfshrink import terms
from mfshrink._frames import column_names, in_memory
from mfshrink.models.additive import Additive
from mfshrink.models.fit import Fit

# Knots along each of 2 or 3 axes, for up to so many points. Each fit takes under a second or so.
_KNOTS = {600: {2: 20, 3: 6}, 2500: {2: 30, 3: 8}, np.inf: {2: 64, 3: 14}}
_UNUSED = {
    "order": 2,
    "penalty": None,
    "ar1": None,
    "period": None,
    "max_gap": None,
    "cutoff": None,
    "robust": False,
}


class Surface(Additive):
    """One tensor of all the columns of x."""

    _fills_gaps = True

    def __init__(self, x: Any, weights: Any) -> None:
        x = in_memory(x)
        n, axes = np.shape(x)
        if axes not in (2, 3):
            raise ValueError(f"x must be a vector, or have 2 or 3 columns, not shape {np.shape(x)}")
        names = column_names(x)
        columns = list(range(axes) if names is None else names)
        n_knots = next(knots[axes] for most, knots in _KNOTS.items() if n <= most)
        term = terms.tensor(*columns, n_knots=n_knots, even=False, name="surface")
        super().__init__(x, [term], weights=weights)


def smooth_points(y: Any, lam: Any, x: Any, weights: Any, axis: Any, **options: Any) -> Fit:
    """`smooth` for an x with several columns."""
    if axis not in (None, 0):
        raise ValueError("with scattered points, y has a row for each: axis must be 0")
    for name, default in _UNUSED.items():
        if options.pop(name, default) != default:
            raise ValueError(f"{name} is for a series or a grid, and not for scattered points")
    is_each = isinstance(lam, tuple | list) and len(lam) == np.shape(x)[1]
    return Surface(x, weights).fit(y, {"surface": lam} if is_each else lam, **options)
