"""Measures of a regression just past the size that is decomposed from the start."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mfshrink as mf

LAM = 0.35


@pytest.fixture(scope="module")
def totals():
    """Four factors, three amounts and their total, with the SVD of that design."""
    rng, n = np.random.default_rng(0), 1300
    codes = [np.eye(levels)[rng.integers(0, levels, n)] for levels in (132, 50, 12, 7)]
    amounts = np.round(np.exp(rng.normal(9, 1, (n, 3))))
    X = np.column_stack([*codes, amounts, amounts.sum(axis=1)])
    U, s, Vt = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    return X, U, s, Vt.T


def test_an_operator_is_read_where_that_takes_fewer_products(totals):
    (X, U, s, V), products = totals, []
    kept = s**2 / (s**2 + LAM)

    def counted(matrix):
        return lambda vector: products.append(1) or matrix @ vector

    operator = LinearOperator(X.shape, counted(X), counted(X.T), dtype=float)
    A = mf.Ridge(operator).smoother(LAM)
    assert_allclose(mf.loe(A), V**2 @ kept, atol=1e-7)
    assert_allclose(mf.leverage(A), 1 / len(X) + U**2 @ kept, atol=1e-7)
    assert mf.spectrum(A).var() == pytest.approx(kept @ (1 - kept))
    assert len(products) < 2 * X.shape[1]
    assert_allclose(mf.loe(A, range(201, 205)).value, 0, atol=1e-7)


@pytest.mark.parametrize("model", [mf.Ridge, mf.GradientFlow])
def test_standard_errors_and_risk_agree_with_those_of_the_array(totals, model):
    X, y = totals[0], np.random.default_rng(1).standard_normal(1300)
    fits = [model(form).fit(y, LAM) for form in (X, aslinearoperator(X))]
    for errors in (
        lambda fit: fit.stderr / np.sqrt(fit.noise_var),
        lambda fit: fit.coef_stderr / np.sqrt(fit.noise_var),
        lambda fit: fit.predict(X[:40] + 1, return_stderr=True)[1] / np.sqrt(fit.noise_var),
        lambda fit: mf.risk(fit.smoother, fits[0].coef, 1).mse,
    ):
        assert_allclose(*map(errors, fits), rtol=1e-4)


def test_a_named_route_or_a_limit_is_respected(totals):
    model = mf.Ridge(aslinearoperator(totals[0]))
    for options in ({"method": "iterative"}, {"max_iter": 500}):
        assert mf.trace(model.smoother(100, **options), rtol=0.1).n_probes > 0
    with pytest.raises(mf.ConvergenceError):
        mf.leverage(model.smoother(LAM, max_iter=2))


def test_an_easy_sparse_design_is_still_probed():
    X = sp.random_array((3000, 1100), density=3e-3, rng=0)
    assert mf.leverage(mf.Ridge(X).smoother(3)).n_probes > 0


@pytest.mark.parametrize("penalty", [np.arange(80) > 0, np.eye(80) + 0.01])
def test_df_counts_the_differences_of_nearly_equal_columns(penalty):
    rng = np.random.default_rng(0)
    first = rng.standard_normal((200, 40))
    X = np.hstack([first, first + 1e-3 * rng.standard_normal(first.shape)])
    G, P = X.T @ X, np.diag(penalty) if penalty.ndim == 1 else penalty
    A = mf.Ridge(X, penalty=1.0 * penalty, intercept=False).smoother(1e-4, method="iterative")
    assert mf.trace(A).value == pytest.approx(np.linalg.solve(G + 1e-4 * P, G).trace(), rel=0.02)


def test_a_wide_design_with_a_heavy_column_and_free_ones_is_exact():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 60)) * np.r_[1e6, 1e5, np.ones(58)]
    y, factors = rng.standard_normal(40), 1.0 * (np.arange(60) < 58)
    stacked, lengths = np.vstack([X, np.diag(factors)]), np.linalg.norm(X, axis=0)
    coef = np.linalg.lstsq(stacked / lengths, np.pad(y, (0, 60)))[0] / lengths
    fit = mf.Ridge(X, penalty=factors, intercept=False).fit(y, 1.0)
    assert_allclose(fit.fitted, X @ coef, atol=1e-8)
