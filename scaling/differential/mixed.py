"""The true answers for several penalties, in coordinates that make them all diagonal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.optimize import minimize

from scaling.differential.dense import Dense, Filter

_ALIASED = 1e-9
_REACH = 16  # of a search in log lam, past the range of the columns' lengths


@dataclass
class Part:
    """A term's columns, and the diagonal of each of its penalties: (lams, columns)."""

    name: object
    columns: np.ndarray
    spectra: np.ndarray


class Mixed:
    """A model of these parts, and its fits to y. It is never reduced to normal equations."""

    def __init__(self, parts, weights, y, intercept):
        self.parts, self.weights, self.y = parts, weights, y
        M = np.hstack([part.columns for part in parts])
        # Centring would leave a constant its rounding, as it would a computed null vector.
        is_constant = intercept & (np.ptp(M, axis=0) <= 1e-11 * np.abs(M).max(axis=0))
        M = (M - intercept * np.average(M, axis=0, weights=weights)) * ~is_constant
        self.M = np.hstack([M, np.ones((len(y), int(intercept)))])
        spectra = [part.spectra for part in parts]
        self.spectra = scipy.linalg.block_diag(*spectra, np.zeros((0, int(intercept))))
        self.is_penalised = self.spectra.any(axis=0)
        root = np.sqrt(weights[weights > 0])[:, None]
        white = root * self.M[weights > 0]
        free = np.flatnonzero(~self.is_penalised)
        lengths = np.linalg.norm(white[:, free], axis=0)
        free = free[lengths > 1e-13 * root.max()]
        unit = white[:, free] / np.linalg.norm(white[:, free], axis=0)
        Q, upper, order = scipy.linalg.qr(unit, mode="economic", pivoting=True)
        rank = np.count_nonzero(np.abs(upper.diagonal()) > _ALIASED)
        self.free, self.left_over = free[order[:rank]], len(white) - rank
        rest = np.hstack([white[:, self.is_penalised], root * y[weights > 0, None]])
        for _ in range(2):
            rest = rest - Q[:, :rank] @ (Q[:, :rank].T @ rest)
        self._upper = np.linalg.qr(rest, "r")

    def _shifts(self, lams):
        return np.minimum(lams, 1e200) @ self.spectra[:, self.is_penalised]

    def family(self, lams):
        """The one-parameter family that has these lams at 1."""
        units = np.eye(self.M.shape[1])
        shifts = self._shifts(lams)
        R = units[:, self.is_penalised] / np.sqrt(shifts) * (shifts < 1e150)
        return Dense(self.M, units[:, self.free], R, self.weights, self.y, Filter())

    def measures(self, lams):
        """REML's criterion, each penalty's df, and its size over the noise variance."""
        shifts = self._shifts(lams)
        rows = self._upper / np.sqrt(np.append(shifts, 1))
        # A root of the covariance of the data. Sorting lets QR keep the digits of short rows.
        stack = np.vstack([rows[:, :-1].T, np.eye(len(rows))])
        stack = stack[np.argsort(-np.abs(stack).max(axis=1))]
        upper, order = scipy.linalg.qr(stack, mode="r", pivoting=True)
        white = scipy.linalg.solve_triangular(upper[: len(rows)], rows[order], "T")
        white, y = white[:, :-1], white[:, -1]
        value = self.left_over * np.log(y @ y) + np.log(upper.diagonal() ** 2).sum()
        shares = np.minimum(lams, 1e200)[:, None] * self.spectra[:, self.is_penalised] / shifts
        df, penalty = np.sum(white**2, axis=0), (y @ white) ** 2 * self.left_over / (y @ y)
        return value, shares @ df, shares @ penalty

    @cached_property
    def range(self):
        """For each penalty, the least and the greatest log lam at which it halves a column."""
        squares = np.sum(self._upper[:, :-1] ** 2, axis=0)
        rows = self.spectra[:, self.is_penalised]
        ratios = [squares[row > 0] / row[row > 0] for row in rows]
        ratios = [np.log(r[r > 1e-22 * r.max()]) if r.any() else np.zeros(1) for r in ratios]
        return np.array([[r.min(), r.max()] for r in ratios])

    def descend(self, start):
        """The lams of the minimum below these log lams, and the criterion there."""

        def criterion(logs):
            value, df, penalty = self.measures(np.exp(logs))
            return value, penalty - df

        bounds = self.range + np.array([-_REACH, _REACH])
        start = np.clip(start, *bounds.T)
        found = minimize(criterion, start, jac=True, bounds=bounds, options={"ftol": 1e-6})
        return np.exp(found.x), found.fun

    @cached_property
    def best(self):
        """The best of the minima that lie below several starts."""
        (low, high), rng = self.range.T, np.random.default_rng(0)
        starts = [(low + high) / 2, low - 4, high, *rng.uniform(low - 8, high + 2, (3, len(low)))]
        return min(map(self.descend, starts), key=lambda found: found[1])
