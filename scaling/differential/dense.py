"""The true answers, from one singular value decomposition. No code is shared with the package.

Every model fits ``M b`` with ``b = Z a + R c``, where a is free and the penalty is ``c'c``. Once
the free part is projected out, the fit is a filter of the singular values of ``sqrt(W) M R``. That
matrix is never squared, and one-sided Jacobi keeps its small singular values to high relative
accuracy however its rows and columns are scaled (Drmac and Veselic, 2008).
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.special import betainc, logsumexp

_NULL = 1e-12  # a singular value this far under the columns that make it is rounding error
_NO_ROOM = 1e-16  # one minus a leverage that is only the rounding of a nearly singular design
_EVEN = 1e4  # within this ratio of column norms, the usual SVD is accurate enough
_LIMIT = 1e7  # this far outside the spectrum, lam is as good as 0 or infinite
TIED = 1e-5  # a sharp cut cannot part eigenvalues that are this close


@dataclass(frozen=True)
class Filter:
    """The share of a direction that is kept, as a function of x = mu / lam."""

    kind: str = "boosting"  # or "flow", "soft", "sharp"; ridge is one round of boosting
    degree: int = 1

    def log_dropped(self, x):
        if self.kind == "boosting":
            return -self.degree * np.log1p(x)
        if self.kind == "flow":
            return -x
        if self.kind == "sharp":
            return np.where(x > 1, -np.inf, 0.0)
        with np.errstate(divide="ignore"):
            return np.log(betainc(self.degree / 2 + 1, self.degree / 2, 1 / (1 + x)))

    def kept(self, x):
        if self.kind == "soft":
            return betainc(self.degree / 2, self.degree / 2 + 1, x / (1 + x))
        return -np.expm1(self.log_dropped(x))

    @property
    def slope(self):
        """Of `kept` at 0: lam times the prior variance of a direction that the data miss."""
        return {"boosting": self.degree, "flow": 1, "soft": 2 * (self.degree == 2), "sharp": 0}[
            self.kind
        ]


def split_root(root, power=1):
    """Z and R for the penalty ``(root' root)^power``."""
    upper = scipy.linalg.qr(root, mode="r")[0][: root.shape[1]]
    _, values, vectors = np.linalg.svd(upper)
    rank = np.count_nonzero(values > _NULL * values[0])
    return vectors[rank:].T, vectors[:rank].T / values[:rank] ** power


def _graded(M, Z, R):
    """R turned, and that plus free directions, so that a long column of M enters few of M R."""
    norms, moved = np.linalg.norm(M, axis=0), R
    if Z.size:
        pivots = scipy.linalg.qr(Z.T * norms, mode="r", pivoting=True)[1][: Z.shape[1]]
        moved = R - Z @ np.linalg.solve(Z[pivots], R[pivots])
        moved[pivots] = 0
    order = np.argsort(-norms * moved.any(axis=1), kind="stable")
    turn, upper = np.linalg.qr(moved[order].T)
    return R @ turn, upper.T[np.argsort(order)]


def _svd(matrix):
    norms = np.linalg.norm(matrix, axis=0)
    if norms.max() < _EVEN * norms[norms > 0].min():
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        return left, values * (values > 1e-14 * values[0]), right.T
    is_wide = matrix.shape[0] < matrix.shape[1]
    values, left, right, work, _, info = scipy.linalg.lapack.dgejsv(
        matrix.T if is_wide else matrix, joba=2, jobu=0, jobv=0, jobr=0, jobt=0, jobp=0
    )
    assert info == 0
    values *= work[0] / work[1]
    return (right, values, left) if is_wide else (left, values, right)


class Dense:
    """The family of smoothers with design M (None for the identity), and its fits to y.

    Attributes
    ----------
    mu
        The positive eigenvalues of the penalised directions, largest first.
    n, nullity
        The numbers of observations and of free directions.
    can_leave_out
        False if some observation alone fixes a free direction, as an isolated node does.
    """

    def __init__(self, M, Z, R, weights, y, shrink):
        self.filter, self.seen, self.weights, self._model = shrink, weights > 0, weights, (M, Z, R)
        self.root_weights = root = np.sqrt(weights[self.seen])[:, None]
        self.n, self.nullity = len(root), Z.shape[1]
        is_mixed = M is not None and np.count_nonzero(R, axis=0).max(initial=0) > 1
        R, coefs = _graded(M, Z, R) if is_mixed else (R, R)
        free, rows = (Z, coefs) if M is None else (M @ Z, M @ coefs)
        rounding = np.linalg.norm(root * rows[self.seen], axis=0)
        Q, upper = np.linalg.qr(root * free[self.seen])
        Z, free = (np.linalg.solve(upper.T, part.T).T for part in (Z, free))
        for _ in range(2):  # the second pass removes what rounding left of a large mean
            taken = Q.T @ (root * rows[self.seen])
            rows, coefs = rows - free @ taken, coefs - Z @ taken
        whitened = root * rows[self.seen]
        whitened[:, np.linalg.norm(whitened, axis=0) <= _NULL * rounding] = 0
        U, s, V = _svd(whitened)
        rounding = np.maximum(rounding, rounding[rounding > 0].min())
        is_real = s > _NULL * np.linalg.norm(rounding[:, None] * V, axis=0)
        real = np.flatnonzero(is_real)[: self.n - self.nullity]
        U, s, V = U[:, real], s[real], V[:, real] * whitened.any(axis=0)[:, None]

        U, upper = np.linalg.qr(np.hstack([Q, U]))  # to rounding, which leave-one-out error needs
        self.mu, self._U = s**2, U * np.sign(upper.diagonal())
        self._coefs = np.hstack([Z, coefs @ V / s])
        self._rows = np.hstack([free, rows @ V / s])
        self._rows[self.seen] = self._U / root
        self._unreached = np.sum((rows - rows @ V @ V.T) ** 2, axis=1) * ~self.seen
        self._R, self._V, self._is_free = R, V, np.linalg.norm(Z, axis=1) > 0

        self.can_leave_out = bool(np.sum(Q**2, axis=1).max() < 1 - 1e-9)
        rest = root[:, 0] * y[self.seen]
        self._y = np.zeros(self._U.shape[1])
        for _ in range(2):
            self._y += (more := self._U.T @ rest)
            rest = rest - self._U @ more
        self._spare = self.n - self._U.shape[1]
        outside = np.linalg.qr(self._U, "complete")[0][:, self._U.shape[1] :]
        room = np.sum(outside**2, axis=1)
        self._room = room * (room > _NO_ROOM)
        self._rest = rest * (self._room > 0)

    def reweighted(self, factors, y):
        """The same model for another y, with its weights multiplied by these."""
        return Dense(*self._model, self.weights * factors, y, self.filter)

    @property
    def free(self):
        """The fitted values of the free directions, as columns."""
        return self._rows[:, : self.nullity]

    @property
    def basis(self):
        """The observed rows of the free directions, and then of those whose penalty is 1 / mu."""
        return self._rows[self.seen]

    def _ratios(self, lam):
        """mu / lam, with a row for each lam."""
        lams = np.clip(np.atleast_1d(lam), self.mu[-1] / _LIMIT**2, None)
        return self.mu / lams[:, None]

    def eigenvalues(self, lam):
        return np.append(np.ones(self.nullity), self.filter.kept(self._ratios(lam)[0]))

    def df(self, lam):
        return self.eigenvalues(lam).sum()

    def log_dropped(self, lam):
        return self.filter.log_dropped(self._ratios(lam)[0])

    def residual_df(self, lam):
        return self._spare + np.exp(self.log_dropped(lam)).sum()

    def fitted(self, lam):
        return self._rows @ (self.eigenvalues(lam) * self._y)

    def coef(self, lam):
        return self._coefs @ (self.eigenvalues(lam) * self._y)

    def leverages(self, lam):
        diagonal = np.zeros(len(self.seen))
        diagonal[self.seen] = self._U**2 @ self.eigenvalues(lam)
        return diagonal

    def noise_var(self, lam):
        dropped = np.exp(self.log_dropped(lam))
        rss = self._rest @ self._rest + np.sum((dropped * self._y[self.nullity :]) ** 2)
        return rss / self.residual_df(lam)

    def variance(self, lam):
        """The posterior variance of each fitted value, per unit of noise."""
        return self._rows**2 @ self.eigenvalues(lam) + self.filter.slope / lam * self._unreached

    def coef_variance(self, lam):
        """The sampling variance of each coefficient, per unit of noise."""
        return self._coefs**2 @ self.eigenvalues(lam) ** 2

    def pmf(self, lam):
        chances = np.ones(1)
        for q in self.eigenvalues(lam):
            chances = np.convolve(chances, [1 - q, q])
        return chances

    def loe(self, lam, zero=0.0):
        """The level of expression of each coefficient. Loadings under `zero` count as none."""
        x, lengths = self._ratios(lam)[0], np.linalg.norm(self._R, axis=1, keepdims=True)
        rows = self._R / np.where(lengths > 0, lengths, 1)
        loadings = rows @ self._V
        outside = np.linalg.norm(rows - loadings @ self._V.T, axis=1)
        loadings, kept = np.abs(np.column_stack([loadings, outside])), self.filter.kept(x)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The prior variance that the filter implies is kept / (mu * dropped).
            prior = np.log(kept / x) - np.maximum(self.filter.log_dropped(x), -1e300)
            logs = 2 * np.log(loadings * (loadings > zero))
            logs += np.append(prior, np.log(self.filter.slope))
            shares = np.nan_to_num(np.exp(logs - logs.max(axis=1, keepdims=True)))
        levels = shares[:, :-1] @ kept / np.maximum(shares.sum(axis=1), 1)
        return np.where(self._is_free, 1.0, levels)

    def _least(self, criterion):
        """With rows to spare, REML's lam falls with the noise, whatever the spectrum."""
        return self.mu[-1] / _LIMIT ** (2 if criterion == "reml" and self._spare else 1)

    def score(self, criterion, lam):
        """The criterion at each lam, with its limit where the fit interpolates."""
        lams = np.clip(np.atleast_1d(lam), self._least(criterion), None)
        logs, n = self.filter.log_dropped(self._ratios(lams)), self.n
        y, rest = self._y[self.nullity :], self._rest @ self._rest
        with np.errstate(all="ignore"):
            # Near interpolation all the dropped shares underflow, and only their ratios matter.
            unit = np.zeros(len(lams)) if self._spare else logs.max(axis=1)
            dropped = np.exp(logs - unit[:, None])
            rss, left = rest + dropped**2 @ y**2, self._spare + dropped.sum(axis=1)
            if criterion == "gcv":
                values = n * rss / left**2
            elif criterion == "aicc":
                left = left * np.exp(unit)
                values = np.log(rss / n) + 2 * unit + 1 + 2 * (n - left + 1) / (left - 2)
                values[left <= 2] = np.inf
            elif criterion == "reml":
                energy = np.logaddexp(np.log(rest), logsumexp(logs, b=y**2, axis=1))
                values = (n - self.nullity) * energy - logs.sum(axis=1)
            else:
                U = self._U[:, self.nullity :]
                residuals, room = self._rest + (dropped * y) @ U.T, self._room + dropped @ U.T**2
                values = np.mean((residuals / room) ** 2, axis=1)
        values = np.where(np.isnan(values), np.inf, values)
        return values if np.ndim(lam) else float(values[0])

    def cuts(self, gap=TIED):
        """A lam inside each gap of the spectrum that is wider than this share."""
        below = np.append(self.mu[1:], self.mu[-1] / 4)
        return np.sqrt(self.mu * below)[below < (1 - gap) * self.mu]

    def best(self, criterion):
        """The lam of the global minimum, and the criterion there."""
        if self.filter.kind == "sharp":
            lams = self.cuts()
        else:
            ends = np.log10([self._least(criterion), self.mu[0] * _LIMIT])
            lams = 10 ** np.arange(*ends, 0.04)
        lams = np.append(lams, np.inf)
        scores = self.score(criterion, lams)
        return float(lams[np.argmin(scores)]), float(scores.min())
