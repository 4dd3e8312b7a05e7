"""References that share no code with the package: dense algebra, and 90-digit elimination."""

import math
from decimal import Decimal, localcontext
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf


def solve_banded(bands, rhs):
    """Gaussian elimination on a symmetric matrix whose entry (i, i + k) is ``bands[i][k]``."""
    n, width = len(rhs), len(bands[0])
    for i, row in enumerate(bands):
        for k in range(1, min(width, n - i)):
            ratio, below = row[k] / row[0], bands[i + k]
            rhs[i + k] -= ratio * rhs[i]
            for j in range(k, width):
                below[j - k] -= ratio * row[j]
    for i in reversed(range(n)):
        known = sum(bands[i][k] * rhs[i + k] for k in range(1, min(width, n - i)))
        rhs[i] = (rhs[i] - known) / bands[i][0]
    return rhs


def precise_whittaker(y, lam, order, weights=1.0):
    weights = np.where(np.isnan(y), 0.0, weights).tolist()
    stencil = [(-1) ** k * math.comb(order, k) for k in range(order + 1)]
    gram = np.zeros((len(y), order + 1), int)
    for a in range(order + 1):
        for b in range(a, order + 1):
            gram[a : len(y) - order + a, b - a] += stencil[a] * stencil[b]
    with localcontext(prec=90):
        lam = Decimal(lam)
        bands = [[lam * entry for entry in row] for row in gram.tolist()]
        for row, weight in zip(bands, weights, strict=True):
            row[0] += Decimal(weight)
        pairs = zip(weights, np.nan_to_num(y).tolist(), strict=True)
        return np.array(solve_banded(bands, [Decimal(w) * Decimal(v) for w, v in pairs]), float)


def precise_spline(x, y, lam, weights=1.0):
    """Reinsch's equations on the distinct points, whose weights must be positive."""
    knots, index = np.unique(x, return_inverse=True)
    with localcontext(prec=90):
        exact = np.vectorize(Decimal, [object])
        lam, h = Decimal(lam), np.diff(exact(knots))
        weights = exact(weights * np.ones(len(x)))
        total, means = np.zeros((2, len(knots)), object)
        np.add.at(total, index, weights)
        np.add.at(means, index, weights * exact(y))
        means = means / total
        q = np.column_stack([1 / h[:-1], -1 / h[:-1] - 1 / h[1:], 1 / h[1:]])
        bands = [[(h[i] + h[i + 1]) / 3, h[i + 1] / 6, 0] for i in range(len(q))]
        for i, row in enumerate(bands):
            for k in range(min(3, len(q) - i)):
                row[k] += lam * sum(q[i, j] * q[i + k, j - k] / total[i + j] for j in range(k, 3))
        second = solve_banded(bands, [q[i] @ means[i : i + 3] for i in range(len(q))])
        for i, value in enumerate(second):
            means[i : i + 3] -= lam * value * q[i] / total[i : i + 3]
        return means.astype(float)[index]


def difference_penalty(n, order, weights=1.0):
    differences = np.diff(np.eye(n), order, axis=0)
    return differences.T * weights @ differences


def spline_penalty(x):
    """The integral of f''^2 as a form in the values at distinct points, in the order given."""
    rank = np.argsort(np.argsort(x))
    h = np.diff(np.sort(x))
    q = np.diff(np.diff(np.eye(len(x)), axis=0) / h[:, None], axis=0)[:, rank]
    r = np.diag(h[:-1] + h[1:]) / 3 + (np.diag(h[1:-1], 1) + np.diag(h[1:-1], -1)) / 6
    return q.T @ np.linalg.solve(r, q)


def dense_fit(y, lam, penalty, n_unit, weights=1.0, basis=None, precision=None):
    """Everything a fit reports. `precision` is the noise's, if it is not ``diag(weights)``."""
    weights = np.where(np.isnan(y), 0.0, weights)
    basis = np.eye(len(y)) if basis is None else basis
    precision = np.diag(weights) if precision is None else precision
    inverse = np.linalg.inv(basis.T @ precision @ basis + lam * penalty)
    covariance = basis @ inverse @ basis.T
    matrix, values, n = covariance @ precision, np.nan_to_num(y), np.count_nonzero(weights)
    errors, df = values - matrix @ values, np.trace(matrix)
    rss, loo = errors @ precision @ errors, errors / (1 - np.diag(matrix))
    eigenvalues = np.sort(np.linalg.eigvals(matrix).real)
    reml = (n - n_unit) * np.log(values @ precision @ errors)
    return SimpleNamespace(
        matrix=matrix,
        eigenvalues=np.clip(eigenvalues, 0, 1),
        inverse=inverse,
        coef=inverse @ basis.T @ precision @ values,
        fitted=matrix @ values,
        df=df,
        noise_var=rss / (n - df),
        stderr=np.sqrt(np.diag(covariance) * rss / (n - df)),
        loo_residuals=np.where(np.isnan(y), np.nan, loo),
        gcv=n * rss / (n - df) ** 2,
        loo=weights @ loo**2 / n,
        aicc=np.log(rss / n) + 1 + 2 * (df + 1) / (n - df - 2),
        reml=reml - np.log(1 - eigenvalues[:-n_unit]).sum(),
    )


def assert_same_fit(model, y, lam, exact, criteria, rtol=1e-7):
    """Compare a model's fit, smoother and scores with the result of `dense_fit`."""
    fit, matrix, close = model.fit(y, lam), exact.matrix, {"rtol": rtol, "atol": rtol / 10}
    for name in ["fitted", "noise_var", "stderr"] + ["loo_residuals"] * ("loo" in criteria):
        assert_allclose(getattr(fit, name), getattr(exact, name), err_msg=name, **close)
    for name in criteria:
        score = model.fit(y, lam, criterion=name).score
        assert_allclose(score, getattr(exact, name), err_msg=name, **close)
    block = np.random.default_rng(0).standard_normal((len(y), 2))
    assert_allclose(fit.smoother @ block, matrix @ block, **close)
    assert_allclose(fit.smoother.T @ block, matrix.T @ block, **close)
    assert_allclose(mf.leverage(fit.smoother).value, np.diag(matrix), **close)
    traces = [fit.df.value, *(each.value for each in mf.trace(fit.smoother, power=(1, 2)))]
    assert_allclose(traces, [exact.df, exact.df, np.trace(matrix @ matrix)], **close)
    pmf = reduce(np.convolve, [[1 - q, q] for q in exact.eigenvalues])
    assert_allclose(mf.spectrum(fit.smoother).pmf(np.arange(len(pmf))), pmf, **close)
    return fit


def noisy_wave(n, seed=0, gaps=0.0):
    rng = np.random.default_rng(seed)
    t = np.linspace(0, 1, n)
    y = np.sin(6 * np.pi * t) + t + 0.3 * rng.standard_normal(n)
    return np.where(rng.random(n) < gaps, np.nan, y)


@pytest.fixture(scope="session")
def ref():
    """The functions of this file."""
    return SimpleNamespace(**globals())
