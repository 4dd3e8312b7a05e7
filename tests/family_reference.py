"""Dense Newton's method and Laplace's criterion. They share no code with the package."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, xlogy


def parts(family, y, eta):
    """Each row's deviance, score and curvature, and its expected curvature."""
    if family == "binomial":
        mean, loss = expit(eta), np.logaddexp(0, eta) - y * eta
        curvature = mean * expit(-eta)
        return 2 * (loss + xlogy(y, y) + xlogy(1 - y, 1 - y)), y - mean, curvature, curvature
    if family == "poisson":
        mean = np.exp(eta)
        return 2 * (xlogy(y, y) - y * eta - y + mean), y - mean, mean, mean
    if family == "gamma":
        ratio = y * np.exp(-eta)
        return 2 * (ratio - 1 - np.log(ratio)), ratio - 1, ratio, np.ones(len(y))
    side = np.ones(len(y)) if family == "gaussian" else np.abs(family.tau - (y <= eta))
    return side * (y - eta) ** 2, side * (y - eta), side, side


def newton(X, S, y, family, w=1.0, offset=0.0):
    """The coefficients that minimise the deviance plus b'Sb; that minimum; the working weights."""

    def objective(b):
        with np.errstate(all="ignore"):
            return np.sum(w * parts(family, y, X @ b + offset)[0]) + b @ S @ b

    b = np.zeros(X.shape[1])
    for _ in range(200):
        _, score, curvature, expected = parts(family, y, X @ b + offset)
        step = np.linalg.solve(X.T * (w * curvature) @ X + S, X.T @ (w * score) - S @ b)
        if np.abs(step).max() < 1e-10:
            return b + step, objective(b), w * expected
        while not objective(b + step) <= objective(b) * (1 + 1e-10):
            step /= 2
        b = b + step
    raise AssertionError("the reference did not converge")


def laplace(X, S, y, family, *, profiled=False, caution=1.0):
    """The criterion at dispersion 1. With `profiled`, only penalised directions are integrated."""
    _, least, weights = newton(X, S, y, family)
    least /= caution
    values, vectors = np.linalg.eigh(S)
    is_free, gram = values < 1e-11 * values.max(), vectors.T @ (X.T * weights @ X) @ vectors

    def log_det(matrix, mask):
        return np.linalg.slogdet(matrix[np.ix_(mask, mask)])[1]

    hessian = gram + np.diag(values * ~is_free)
    if profiled:
        return least + log_det(hessian, ~is_free) - np.log(values[~is_free]).sum()
    whole = np.linalg.slogdet(hessian)[1]
    return least + whole - log_det(gram, is_free) - np.log(values[~is_free]).sum()


def caution_at(X, S, y, family):
    """What the search divides the penalised deviance by, near this penalty."""
    return 1 + (3 / max(newton(X, S, y, family)[2].sum(), 1)) ** 4


def marginal_variance(X, z, y, family, rows):
    """A factor's variance by maximum likelihood, on a fine grid of effects; its standard error."""
    grid = np.linspace(-6, 6, 61)

    def loss(point):
        eta = (X @ point[1:])[:, None] + np.exp(point[0] / 2) * np.outer(z, grid)
        each = y[:, None] * eta - (np.logaddexp(0, eta) if family == "binomial" else np.exp(eta))
        return -logsumexp(each.reshape(-1, rows, 61).sum(axis=1) - grid**2 / 2, axis=1).sum()

    best = minimize(loss, np.zeros(X.shape[1] + 1), tol=1e-3)
    return np.exp(best.x[0]) * np.array([1, best.hess_inv[0, 0] ** 0.5])


def draw(family, eta, rng):
    """A response with this linear predictor."""
    if family == "binomial":
        return 1.0 * (rng.random(eta.shape) < expit(eta))
    if family == "poisson":
        return 1.0 * rng.poisson(np.exp(eta))
    if family == "gamma":
        return rng.gamma(3, np.exp(eta) / 3)
    return eta + 0.5 * rng.standard_normal(eta.shape)
