"""The part of y that a few far heavier columns explain, where that would swamp the rest.

A search reads sums of squares as differences from y'y. If y follows a column of Unix times, no
digit of the noise survives that. Such columns all but span eigenvectors, so their part can be taken
out first, and counted exactly.
"""

import numpy as np

from mfshrink._arrays import column_products, unit_columns
from mfshrink._types import Array
from mfshrink.smoothers.regression import Regression
from mfshrink.solvers.measure import Measure

_MOST_COLUMNS, _HEAVIER, _SWAMPS = 16, 1e4, 1e5


def without_dominant(regression: Regression, whitened: Array) -> tuple[Array, Measure | None]:
    """The rest of the whitened targets, and the spectral measure of what was taken out, if any."""
    squares, penalty = regression.squares, regression.penalty
    if penalty is not None:
        squares = squares * penalty if penalty.ndim == 1 else 0 * squares
    rank = max(0, len(squares) - 1 - _MOST_COLUMNS)
    floor = _HEAVIER * np.partition(squares, rank)[rank]
    if not (floor and (heavy := np.flatnonzero(squares > floor)).size):
        return whitened, None
    columns = regression.design.apply(unit_columns(len(squares), heavy))
    vectors, singular, _ = np.linalg.svd(columns, full_matrices=False)
    vectors, values = vectors[:, singular**2 > floor], singular[singular**2 > floor] ** 2
    amounts = vectors.T @ whitened
    rest = whitened - vectors @ amounts
    rest -= vectors @ (vectors.T @ rest)
    if not (column_products(amounts, amounts) > _SWAMPS * column_products(rest, rest)).any():
        return whitened, None
    return rest, Measure(values[:, None], amounts**2)
