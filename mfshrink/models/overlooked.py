"""Signal in columns so light that a search for lam has not yet come near their scale.

Where columns differ widely in length, a criterion can have a minimum at each of their scales, with
a plateau between. The residuals at one minimum show whether a lower one is worth looking for.
"""

from collections.abc import Callable

import numpy as np

from mfshrink._arrays import column_products
from mfshrink._types import Array
from mfshrink.smoothers.regression import Regression

_LIGHT = 3  # times below the least lam seen
# Noise gives each column a gain of 1. A decade of columns must do clearly and usefully better.
_PER_COLUMN, _BY_CHANCE, _SHARE_OF_RSS = 1.5, 12, 2e-3


def overlooked_scale(
    regression: Regression, least_seen: float, residuals: Callable[[], Array]
) -> float | None:
    """The least sum of squares at which light columns explain the whitened residuals, if any."""
    squares, n = regression.squares, regression.n_observed
    light = np.flatnonzero((squares > 0) & (squares < least_seen / _LIGHT))
    if not light.size:
        return None
    left = residuals()
    variances = np.maximum(column_products(left, left) / n, 1e-300)
    gains = regression.design.apply_adjoint(left)[light] ** 2 / squares[light, None] / variances
    decades = np.floor(np.log10(squares[light]))
    for decade in np.unique(decades):
        own = gains[decades == decade]
        if own.sum(axis=0).max() > _PER_COLUMN * len(own) + max(_BY_CHANCE, _SHARE_OF_RSS * n):
            return float(10**decade)
    return None
