"""Wide designs with unpenalised columns, against the stacked least-squares problem."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf


def coefficient_map(X, weights, factors, lam):
    """The matrix that takes y to the coefficients, with a free intercept."""
    roots = np.sqrt(weights)
    centred = roots[:, None] * (X - np.average(X, 0, weights))
    q, r = np.linalg.qr(np.vstack([centred, np.diag(np.sqrt(lam * factors))]))
    centring = roots[:, None] * (np.eye(len(X)) - weights / weights.sum())
    return np.linalg.solve(r, q[: len(X)].T @ centring)


@pytest.mark.parametrize("form", [np.array, sp.csr_array, aslinearoperator])
@pytest.mark.parametrize("seed", range(4))
def test_coefficients_and_their_errors(form, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((30, 70)), rng.standard_normal(30)
    weights, factors = rng.integers(0, 4, 30) * 1.0, rng.uniform(0.5, 2, 70)
    factors[: 1 + 3 * seed] = 0
    X[:, 0] *= 1e3**seed  # a heavy free column
    X[:, -1] = 1e3 * (X[:, 0] / 1e3**seed) + rng.standard_normal(30)  # nearly its copy
    X[3, 1 + 3 * seed :] = 0
    fit = mf.Ridge(form(X), weights=weights, penalty=factors).fit(y, 0.7, method="direct")
    mapping = coefficient_map(X, weights, factors, 0.7)
    assert_allclose(fit.coef, mapping @ y, 1e-6)
    variances = mapping[:, weights > 0] ** 2 @ (1 / weights[weights > 0])
    assert_allclose(fit.coef_stderr, np.sqrt(fit.noise_var * variances), 1e-6)


def test_penalised_columns_that_the_free_ones_span():
    rng = np.random.default_rng(0)
    free, y = rng.standard_normal((12, 3)), rng.standard_normal(12)
    X = np.hstack([free, free @ rng.standard_normal((3, 20))])
    fit = mf.Ridge(X, penalty=np.arange(23) > 2).fit(y, 0.0)
    assert fit.df.value == pytest.approx(4) and not fit.coef[3:].any()


@pytest.mark.parametrize("count", [9, 15])
def test_too_many_free_columns(count):
    X = np.random.default_rng(0).standard_normal((9, 20))
    with pytest.raises(ValueError, match=f"leaves {count} directions free"):
        mf.Ridge(X, penalty=np.arange(20) >= count).fit(X[:, 0], 1.0)


def test_the_iterative_route_near_interpolation_and_far_from_it():
    rng = np.random.default_rng(0)
    X = sp.hstack([rng.standard_normal((300, 6)), sp.random_array((300, 900), density=0.02, rng=0)])
    y = X @ (np.repeat([50, 1], [6, 900]) * rng.standard_normal(906))
    y += 3 * rng.standard_normal(300)
    model = mf.Ridge(X, weights=np.arange(300) % 7, penalty=np.arange(906) >= 6)
    for lam in (1e-2, 1e5):
        found, exact = (model.fit(y, lam, method=method) for method in ("iterative", "direct"))
        assert found.noise_var == pytest.approx(exact.noise_var, rel=0.04)
    for criterion in ("gcv", "reml"):
        fit = model.fit(y, criterion=criterion, method="iterative")
        same, best = (model.fit(y, lam, criterion=criterion) for lam in (fit.lam, None))
        assert same.score - best.score < (0.01 * best.score if criterion == "gcv" else 2.5)
        assert_allclose(fit.fitted, same.fitted, atol=1e-3)
