import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf


def problem(n, p, points=4):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + points, p)) * rng.uniform(0.3, 2, p) + 1
    X[:n, -1] = 0  # a category that only the new rows have
    return X[:n], X[n:], rng.standard_normal(n), rng.uniform(0.5, 2, n) * (np.arange(n) % 5 > 0)


def models(X, w, lam):
    """Each model with the penalty that it implies."""
    p, centred = X.shape[1], X - w @ X / w.sum()
    mu, V = np.linalg.eigh(centred.T * w @ centred)
    t, steps = np.maximum(mu, 1e-9) / lam, np.diff(np.eye(p), axis=0)
    factors, chain = np.arange(p) / p, steps.T @ steps
    return {
        "ridge": (lambda: mf.Ridge(X, weights=w), lam * np.eye(p)),
        "some free": (lambda: mf.Ridge(X, weights=w, penalty=factors), lam * np.diag(factors)),
        "chain": (lambda: mf.Ridge(X, weights=w, penalty=chain), lam * chain),
        "flow": (lambda: mf.GradientFlow(X, weights=w), V * (lam * t / np.expm1(t)) @ V.T),
        "boosted": (
            lambda: mf.Boosted(mf.Ridge(X, weights=w), 3),
            V * (lam * t / np.expm1(3 * np.log1p(t))) @ V.T,
        ),
    }


def check(name, X, new, y, w, lam, exact, probed, method="auto"):
    build, P = models(X, w, lam)[name]
    fit, (Z, points) = (
        build().fit(y, lam, method=method),
        (np.insert(a, 0, 1, axis=1) for a in (X, new)),
    )
    S = np.linalg.inv(Z.T * w @ Z + np.pad(P, (1, 0)))
    unit = np.sqrt(fit.noise_var)
    sampling = (S @ Z.T * w @ Z @ S).diagonal()[1:].clip(0)
    assert_allclose(fit.coef_stderr / unit, np.sqrt(sampling), probed, 1e-7)
    assert_allclose(fit.stderr / unit, np.sqrt((Z @ S * Z).sum(1)), probed)
    found = fit.predict(new, return_stderr=True)[1]
    assert_allclose(found / unit, np.sqrt((points @ S * points).sum(1)), exact)


NAMES = ["ridge", "some free", "chain", "flow", "boosted"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(30, 7), (8, 12)])
def test_small(name, shape):
    check(name, *problem(*shape), 3.0, 1e-7, 1e-7)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(300, 30), (30, 300)])
def test_large_route(name, shape):
    check(name, *problem(*shape), 100.0, 1e-4, 0.25, "iterative")


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_ridgeless_variance_is_infinite_off_the_row_space(method):
    X, new, y, _ = problem(30, 5)
    X[:, -1] = X[:, 0] + X[:, 1]
    fit = mf.Ridge(X).fit(y, 0, method=method)
    errors = fit.predict(np.vstack([X[:2], new[:1]]), return_stderr=True)[1]
    Z = np.insert(X, 0, 1, axis=1)
    leverages = (Z @ np.linalg.pinv(Z)).diagonal()
    assert_allclose(errors, [*np.sqrt(leverages[:2] * fit.noise_var), np.inf], 1e-5)


def test_forms_and_offsets_of_new_rows():
    X, new, y, _ = problem(8, 12)
    expected = mf.Ridge(X).fit(y, 2).predict(new, return_stderr=True)[1]
    shift = 1e8 * (np.arange(12) == 3)
    fit = mf.Ridge(sp.csr_array(X + shift)).fit(y, 2)
    for form in (np.asarray, sp.csc_array, aslinearoperator):
        assert_allclose(fit.predict(form(new + shift), return_stderr=True)[1], expected, 1e-6)


@pytest.mark.parametrize("points", [4, 60])
@pytest.mark.parametrize("penalty", [None, np.arange(30.0), np.eye(30) + 0.1])
def test_a_column_of_times_does_not_hide_what_the_data_miss(penalty, points):
    rng = np.random.default_rng(0)
    Z = np.c_[1.7e9 + rng.uniform(0, 3e7, 12 + points), rng.standard_normal((12 + points, 29))]
    X, new = Z[:12], Z[12:]
    if penalty is not None and penalty.ndim == 1:
        penalty = np.roll(penalty, 1)
    P = np.eye(30) if penalty is None else np.diag(penalty) if penalty.ndim == 1 else penalty
    units, centre = X.std(axis=0), X.mean(axis=0)
    D, rows = (X - centre) / units, (new - centre) / units
    S = np.linalg.inv(D.T @ D + 2 * P / np.outer(units, units))
    fit = mf.Ridge(X, penalty=penalty).fit(rng.standard_normal(12), 2)
    found = fit.predict(new, return_stderr=True)[1] ** 2 / fit.noise_var
    assert_allclose(found, 1 / 12 + (rows @ S * rows).sum(axis=1), 1e-5)


def test_ridgeless_variance_beside_a_column_of_times():
    X, new, y, _ = problem(30, 5)
    X[:, -1] = X[:, 0] + X[:, 1]
    X[:, 2], new[:, 2] = 1.7e9 + 1e7 * X[:, 2], 1.7e9 + 1e7 * new[:, 2]
    errors = mf.Ridge(X).fit(y, 0).predict(np.vstack([X, new]), return_stderr=True)[1]
    assert np.array_equal(np.isinf(errors), np.arange(34) >= 30)


def test_sampled_coefficient_errors_at_a_tiny_lam_on_columns_of_mixed_scales():
    rng = np.random.default_rng(0)
    base, scales = rng.standard_normal((400, 40)), np.logspace(-4, 4, 40)
    fit = mf.Ridge(base * scales).fit(rng.standard_normal(400), 1e-14, method="iterative")
    centred = base - base.mean(axis=0)
    expected = np.sqrt(np.linalg.inv(centred.T @ centred).diagonal() * fit.noise_var) / scales
    assert_allclose(fit.coef_stderr, expected, rtol=1e-3)
