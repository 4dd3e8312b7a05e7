"""A smoothing spline's fitted values, by elimination with 150 digits.

Points that nearly tie fix the slope beside a gap, and an SVD in double precision loses it.
"""

from decimal import Decimal, localcontext

import numpy as np

from scaling.differential.dense import Dense

_DIGITS, _BAND = 150, 3
_LAMS = 1e-70, 1e70  # as good as 0 and infinity


def _decimals(values):
    return np.array([Decimal(float(value)) for value in values])


def _eliminated(knots, weights, lam):
    """The upper band of U in ``W + lam P = U' inv(diag(U)) U``, over each value and slope."""
    upper = np.full((2 * len(knots) + _BAND, _BAND + 1), Decimal(0))
    upper[: 2 * len(knots) : 2, 0] = weights
    for at, h in enumerate(np.diff(knots)):
        # The integral of the squared second derivative of Hermite's cubic.
        rows = [12, 6 * h, -12, 6 * h], [4 * h * h, -6 * h, 2 * h * h], [12, -6 * h], [4 * h * h]
        for offset, row in enumerate(rows):
            upper[2 * at + offset, : len(row)] += np.array(row, object) * (lam / h**3)
    for at in range(2 * len(knots)):
        for k in range(1, _BAND + 1):
            upper[at + k, : _BAND + 1 - k] -= upper[at, k] / upper[at, 0] * upper[at, k:]
    return upper[:-_BAND]


def _solved(upper, sums):
    x = np.full(len(upper) + _BAND, Decimal(0))
    x[: len(upper) : 2] = sums
    for at, row in enumerate(upper):
        x[at + 1 : at + 1 + _BAND] -= row[1:] * (x[at] / row[0])
    for at, row in reversed(list(enumerate(upper))):
        x[at] = (x[at] - row[1:] @ x[at + 1 : at + 1 + _BAND]) / row[0]
    return x[: len(upper) : 2]


class DenseSpline(Dense):
    """`Dense` for a spline at the points x, or a boosted one, with exact fitted values."""

    def __init__(self, x, M, Z, R, weights, y, shrink):
        super().__init__(M, Z, R, weights, y, shrink)
        self._knots, self._places = np.unique(x, return_inverse=True)
        self._values = np.where(self.seen, y, 0)

    def _at_knots(self, values):
        sums = np.full(len(self._knots), Decimal(0))
        np.add.at(sums, self._places, values)
        return sums

    def fitted(self, lam):
        with localcontext(prec=_DIGITS):
            weights, y = _decimals(self.weights), _decimals(self._values)
            lam = Decimal(float(np.clip(lam, *_LAMS)))
            upper, fit = _eliminated(_decimals(self._knots), self._at_knots(weights), lam), 0 * y
            for _ in range(self.filter.degree):
                fit = fit + _solved(upper, self._at_knots(weights * (y - fit)))[self._places]
        return fit.astype(float)
