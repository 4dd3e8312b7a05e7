"""Signal in columns so light that a search for lam has not yet come near their scale.

Where columns differ widely in length, a criterion can have a minimum at each of their scales, with
a plateau between. The residuals at one minimum show whether a lower one is worth looking for.
"""

from collections.abc import Callable

import numpy as np

from mfshrink._arrays import column_products, unit_columns
from mfshrink._types import Array
from mfshrink.smoothers.regression import Regression

_HEAVIEST, _ROUNDING = 16, 1e-13
_LIGHT = 3  # times below the least lam seen
# Noise gives each column a gain of 1. A decade of columns must do clearly and usefully better.
_PER_COLUMN, _BY_CHANCE, _SHARE_OF_RSS = 1.5, 12, 2e-3


def _contrasts(regression: Regression) -> tuple[Array, Array, Array]:
    """The heaviest columns, and their combinations that are not 0, with each one's sum of squares.

    Nearly equal columns have a light difference. Dense ones, such as two prices, are the heaviest.
    """
    squares, count = regression.squares, min(_HEAVIEST, len(regression.squares))
    heavy = np.argpartition(squares, -count)[-count:]
    values, vectors = np.linalg.eigh(
        regression.design.gram(unit_columns(len(squares), heavy))[heavy]
    )
    is_real = values > _ROUNDING * regression.raw_squares[heavy].max()
    return heavy, vectors[:, is_real], values[is_real]


def overlooked_scale(
    regression: Regression, least_seen: float, residuals: Callable[[], Array]
) -> float | None:
    """The least sum of squares at which light columns explain the whitened residuals, if any."""
    heavy, contrasts, values = _contrasts(regression)
    squares, n = np.concatenate([regression.squares, values]), regression.n_observed
    light = np.flatnonzero((squares > 0) & (squares < least_seen / _LIGHT))
    if not light.size:
        return None
    left = residuals()
    variances = np.maximum(column_products(left, left) / n, 1e-300)
    pulls = regression.design.apply_adjoint(left)
    gains = np.vstack([pulls, contrasts.T @ pulls[heavy]])[light] ** 2 / squares[light, None]
    decades = np.floor(np.log10(squares[light]))
    for decade in np.unique(decades):
        own = gains[decades == decade] / variances
        if own.sum(axis=0).max() > _PER_COLUMN * len(own) + max(_BY_CHANCE, _SHARE_OF_RSS * n):
            return float(10**decade)
    return None
