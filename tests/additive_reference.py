"""Dense algebra for models with several penalties, on SciPy's B-splines."""

import numpy as np
import scipy.linalg
from scipy.interpolate import BSpline
from scipy.optimize import minimize


def splines(x, n_knots, bounds=None):
    low, high = bounds or (np.min(x), np.max(x))
    width = (high - low) / (n_knots - 1)
    knots = low + width * np.arange(-3, n_knots + 3)
    return BSpline.design_matrix(np.asarray(x, float), knots, 3, extrapolate=True).toarray()


def roughness(size):
    differences = np.diff(np.eye(size), 2, axis=0)
    return differences.T @ differences


def indicators(codes):
    return (np.asarray(codes)[:, None] == np.unique(codes)).astype(float)


class Dense:
    """An intercept and parts, each a basis with a list of penalties, by the marginal model."""

    def __init__(self, parts, weights=None, intercept=True):
        n = len(parts[0][0])
        self.parts = [(np.ones((n, 1)), [])] * intercept + list(parts)
        self.X = np.hstack([basis for basis, _ in self.parts])
        self.w = np.ones(n) if weights is None else np.asarray(weights, float)
        self.count = sum(len(penalties) for _, penalties in parts)
        null = scipy.linalg.null_space(self.penalty(np.ones(self.count)), 1e-11)
        self.range = scipy.linalg.null_space(null.T) if null.size else np.eye(len(null))
        self.kept = self.w > 0
        self.white = (self.X * np.sqrt(self.w)[:, None])[self.kept]
        free = self.white @ null
        self.contrasts = scipy.linalg.null_space(free.T, 1e-9) if null.size else np.eye(len(free))

    def penalty(self, lams):
        lams = iter(lams)
        return scipy.linalg.block_diag(
            *(
                sum((next(lams) * P for P in penalties), np.zeros((basis.shape[1],) * 2))
                for basis, penalties in self.parts
            )
        )

    def inverse(self, lams):
        matrix = self.white.T @ self.white + self.penalty(lams)
        scale = np.outer(*[np.sqrt(matrix.diagonal())] * 2)
        return np.linalg.pinv(matrix / scale, 1e-13, hermitian=True) / scale

    def smoother(self, lams):
        return self.X @ self.inverse(lams) @ self.X.T * self.w

    def reml(self, y, lams):
        """Minus twice the log likelihood of the error contrasts, summed over targets."""
        Z = self.contrasts.T @ self.white @ self.range
        V = np.eye(len(Z)) + Z @ np.linalg.solve(
            self.range.T @ self.penalty(lams) @ self.range, Z.T
        )
        y = np.reshape(y, (len(self.w), -1))
        r = self.contrasts.T @ (y * np.sqrt(self.w)[:, None])[self.kept]
        squares = (r * np.linalg.solve(V, r)).sum(axis=0)
        return (len(V) * np.log(squares) + np.linalg.slogdet(V)[1]).sum()

    def best(self, y, start):
        bounds = [(v - 8, min(v + 8, 19)) for v in np.log(start)]
        found = minimize(lambda v: self.reml(y, np.exp(v)), np.log(start), bounds=bounds, tol=1e-13)
        return np.exp(found.x)
