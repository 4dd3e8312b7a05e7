"""Ridge on large one-hot designs, whose heavy columns are collinear."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, lsqr

import mfshrink as mf
from mfshrink.datasets import flights


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_one_hot_codes_converge_quickly():
    rng = np.random.default_rng(0)
    fine = rng.integers(1200, size=20_000)
    codes = np.column_stack([fine, 1200 + fine // 40, 1230 + rng.integers(20, size=20_000)])
    X = sp.csr_array((np.ones(codes.size), codes.ravel(), np.arange(0, codes.size + 1, 3)))
    y = X @ rng.standard_normal(1250) + rng.standard_normal(20_000)
    fit = mf.Ridge(X).fit(y, 0.1)
    means = X.mean(axis=0)
    gram = (X.T @ X).toarray() - 20_000 * np.outer(means, means) + 0.1 * np.eye(1250)
    assert error(fit.coef, np.linalg.solve(gram, X.T @ (y - y.mean()))) <= 1e-6
    assert fit.solve.reason == "certified"


def test_ridgeless_on_collinear_one_hot_codes():
    X, y = flights(("tailnum", "dest", "hour", "month+day"), n_rows=70_000)
    fit, means = mf.Ridge(X).fit(y, 0), X.mean(axis=0)
    centred = LinearOperator(X.shape, lambda b: X @ b - means @ b, lambda r: X.T @ (r - r.mean()))
    assert error(fit.coef, lsqr(centred, y - y.mean(), atol=1e-12, btol=1e-12)[0]) <= 2e-6
    assert fit.df.value == pytest.approx(X.shape[1] - 3, rel=0.02)
