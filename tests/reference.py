"""Dense formulas that several test files compare with. They share no code with the package."""

from functools import reduce

import numpy as np


def error(found, truth):
    """The relative error."""
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def differences(shape, order, lam=1.0, periodic=False):
    """The differences along every axis of a grid, stacked, each times the root of its lam."""

    def along(axis, value):
        factors = [np.eye(length) for length in shape]
        if periodic:
            step = np.roll(factors[axis], 1, axis=1) - factors[axis]
            factors[axis] = np.linalg.matrix_power(step, order)
        else:
            factors[axis] = np.diff(factors[axis], order, axis=0)
        return np.sqrt(value) * reduce(np.kron, factors)

    return np.vstack([along(*pair) for pair in enumerate(np.broadcast_to(lam, len(shape)))])


def boosted(smoother, rounds):
    """The matrix of a smoother that is fitted again and again to its residuals."""
    identity = np.eye(smoother.shape[0])
    return identity - np.linalg.matrix_power(identity - smoother @ identity, rounds)


def score(criterion, A, y, w, n_unit):
    """A criterion of the smoother matrix A, which has weights w and `n_unit` unit eigenvalues."""
    n, e, df = np.count_nonzero(w), y - A @ y, np.trace(A)
    if criterion == "gcv":
        return n * (w @ e**2) / (n - df) ** 2
    if criterion == "aicc":
        return np.log(w @ e**2 / n) + 1 + 2 * (df + 1) / (n - df - 2) if df < n - 2 else np.inf
    if criterion == "loo":
        return w @ (e / (1 - np.diag(A))) ** 2 / n
    roots = np.sqrt(w[w > 0])
    q = np.linalg.eigvalsh(roots[:, None] * A[np.ix_(w > 0, w > 0)] / roots)[: n - n_unit]
    return (n - n_unit) * np.log(w @ (y * e)) - np.log1p(-q).sum()
