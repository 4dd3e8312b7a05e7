"""Random subsets, the lasso's smoother, and comparing models at one df."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import Lasso

import mfshrink as mf
from mfshrink import datasets


def standardised(X):
    centred = X - X.mean(axis=0)
    return centred / np.linalg.norm(centred, axis=0)


def problem(n=40, p=12):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) * np.geomspace(3, 0.3, p) + 2
    return X, X[:, :3].sum(axis=1) + 3 * rng.standard_normal(n)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, aslinearoperator])
@pytest.mark.parametrize("lam", [0.0, 7.0])
def test_random_subsets_are_the_mean_of_their_fits(kind, lam):
    X, y = problem()
    X[:, 5] = X[:, 4]
    w = np.random.default_rng(1).random(40) * (np.arange(40) > 3)
    model = mf.RandomSubsets(kind(X), 6, 15, weights=w, rng=4)
    centred, coef_map = X - w @ X / w.sum(), np.zeros((12, 40))
    for subset in model.subsets:
        part = centred[:, subset]
        coef_map[subset] += (
            np.linalg.pinv((part.T * w) @ part + lam * np.eye(6), 1e-12) @ (part.T * w) / 15
        )
    A, fit = centred @ coef_map + w / w.sum(), pickle.loads(pickle.dumps(model.fit(y, lam)))
    assert_allclose(fit.coef, coef_map @ y, atol=1e-10)
    assert_allclose(fit.predict(X), A @ y)
    assert_allclose(fit.smoother.T @ y, A.T @ y, atol=1e-10)
    assert_allclose(mf.leverage(fit.smoother).value, A.diagonal(), atol=1e-10)
    N = mf.spectrum(fit.smoother)
    assert_allclose(
        [fit.df.value, N.mean(), N.var()], [np.trace(A), np.trace(A), np.trace(A - A @ A)]
    )


def test_the_spectrum_of_random_subsets_of_a_design_too_large_to_decompose():
    X = sp.random_array((1010, 1010), density=0.02, format="csr", rng=0)
    A = mf.RandomSubsets(X, 6, 15).smoother(7.0)
    matrix = A @ np.eye(1010)
    assert_allclose(
        mf.spectrum(A, method="exact").var(), np.trace(matrix) - np.sum(matrix * matrix.T)
    )


def test_random_subsets_choose_their_lam():
    X, y = problem()
    model = mf.RandomSubsets(X, 10)
    for criterion in "gcv", "loo":
        scores = model.path(y, np.geomspace(0.1, 1e4, 40), criterion=criterion).score
        assert model.fit(y, criterion=criterion).score <= scores.min() * (1 + 1e-6)
    assert_allclose(np.trace(model.smoother(df=4) @ np.eye(40)), 4)


def test_all_subsets_of_an_orthonormal_design_are_a_ridge():
    X = np.linalg.qr(problem(p=5)[0])[0]
    members = [mf.Ridge(X[:, J], intercept=False).smoother(0.5) for J in combinations(range(5), 2)]
    A = mf.ensemble(members)
    ridge = mf.Ridge(X, intercept=False).smoother(df=mf.trace(A).value)
    assert_allclose(ridge.lam, 5 / 2 * 1.5 - 1)
    assert mf.distance(A, ridge) < 1e-9


def test_the_ensemble_approaches_its_equivalent_ridge():
    rows = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((50, 100))
        X[:, :20] += 1.3 * rng.standard_normal((50, 1))
        row = []
        for count in 20, 100, 1000:
            model = mf.RandomSubsets(standardised(X), 10, count, intercept=False, rng=seed)
            A, ridge = model.smoother(0), model.equivalent_ridge()
            row += [mf.spectrum(A).var(), mf.distance(A, ridge)]
        rows.append([*row, ridge.lam, mf.spectrum(ridge).var(), mf.spectrum(A).mean()])
    medians = np.median(rows, axis=0)
    assert_allclose(medians[0:6:2], [6.67, 6.97, 7.04], atol=0.08)
    assert_allclose(medians[1:6:2], [0.21, 0.10, 0.08], atol=0.03)
    assert_allclose(medians[6:], [6.65, 7.10, 10], atol=0.15)


# Tables 1 and 2 of Knight's paper, for the data of Stamey et al. (1989).
PROSTATE = [
    (
        (0.164461, 6.902758, 0.082679),
        [0, 0, 0, 0, 0.006, 0.053, 0.233, 0.446, 0.262],
        [0, 0, 0, 0.001, 0.011, 0.065, 0.224, 0.404, 0.294],
    ),
    (
        (1.341098, 3.002798, 1.196408),
        [0.003, 0.054, 0.237, 0.400, 0.255, 0.051, 0, 0, 0],
        [0.014, 0.096, 0.243, 0.309, 0.221, 0.092, 0.022, 0.003, 0],
    ),
]


@pytest.mark.parametrize(("figures", "lasso_row", "ridge_row"), PROSTATE)
def test_the_prostate_tables(figures, lasso_row, ridge_row):
    X, y = (np.asarray(part, float) for part in datasets.prostate())
    X, y, lam = standardised(X), y - y.mean(), figures[0]
    coef = Lasso(lam / (2 * 97), tol=1e-14, max_iter=10**5).fit(X, y).coef_
    lasso = mf.spectrum(mf.lasso_smoother(X, coef, lam, intercept=False))
    ridge = mf.Ridge(X, intercept=False).smoother(df=lasso.mean())
    assert_allclose([lasso.mean(), ridge.lam], figures[1:], atol=5e-5)
    assert_allclose(lasso.pmf(np.arange(9)).round(3), lasso_row)
    assert_allclose(mf.spectrum(ridge).pmf(np.arange(9)).round(3), ridge_row)


@pytest.mark.parametrize("kind", [np.asarray, sp.csc_array, aslinearoperator])
@pytest.mark.parametrize("alpha", [0.3, 1e3])
def test_the_lasso_smoother_reproduces_the_fit(kind, alpha):
    X, y = problem(p=60)
    w = 0.1 + np.random.default_rng(1).random(40)
    peer = Lasso(alpha, tol=1e-13, max_iter=10**5).fit(X, y, sample_weight=w)
    A = mf.lasso_smoother(kind(X), peer.coef_, 2 * w.sum() * alpha, weights=w)
    assert_allclose(A @ y, peer.predict(X), atol=1e-7)
    assert 1 <= mf.trace(A).value <= 1 + np.count_nonzero(peer.coef_)


def test_compare_tabulates_models_at_one_df():
    X, y = problem()
    models = {
        "ridge": mf.Ridge(X),
        "twice": mf.Boosted(mf.Ridge(X)),
        "flow": mf.GradientFlow(X),
        "soft": mf.PCR(X, degree=20),
        "sharp": mf.PCR(X),
    }
    table = mf.compare(models, df=6, y=y)
    for name, lam, var, score in zip(table.names, table.lam, table.var, table.score, strict=True):
        A = models[name].smoother(lam) @ np.eye(40)
        expected = [6, np.trace(A - A @ A), np.mean((y - A @ y) ** 2) / (1 - 6 / 40) ** 2]
        assert_allclose([np.trace(A), var, score], expected, atol=1e-9)
    assert_allclose(table.mean, 6)
    assert (np.diff(table.var) < 0).all()
    assert list(pd.DataFrame(dict(table))) == ["model", "lam", "E(N)", "Var(N)", "gcv"]
    assert str(table).splitlines()[5].startswith("sharp")
    unnamed = mf.compare([mf.Ridge(X), mf.Ridge(2 * X), mf.Whittaker(40)], df=6)
    assert (len(set(unnamed.names)), unnamed.score) == (3, None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mf.RandomSubsets(np.eye(3), 4), ValueError, "n_columns must be from 1 to 3"),
        (lambda: mf.RandomSubsets(np.eye(90), 90, 10**6), ValueError, "lower n_columns"),
        (lambda: mf.Boosted(mf.RandomSubsets(np.eye(3), 2)), TypeError, "twice"),
        (lambda: mf.lasso_smoother(np.eye(3), [1, 2], 1), ValueError, "coef must have shape"),
        (lambda: mf.lasso_smoother(np.eye(2), [1, 2], 0), ValueError, "lam must lie"),
        (lambda: mf.compare([], df=2), ValueError, "empty"),
        (lambda: mf.compare([np.eye(3)], df=2), TypeError, "must hold models"),
        (lambda: mf.compare([mf.Whittaker(5), mf.Whittaker(6)], df=3), ValueError, "one shape"),
        (lambda: mf.compare([mf.Ridge(np.eye(3))], df=9), ValueError, "df must be at most"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(40, 8), (3000, 1200)])
def test_random_subsets_have_exact_standard_errors_at_any_size(shape):
    rng = np.random.default_rng(0)
    X = sp.random_array(shape, density=10 / shape[0], format="csc", rng=rng)
    weights = rng.integers(0, 3, shape[0])
    model = mf.RandomSubsets(X, 3, 30, weights=weights)
    fit, variances = model.fit(rng.standard_normal(shape[0]), 0.5), []
    for subset in model.subsets:
        Z = np.column_stack([np.ones(shape[0]), X[:, subset].toarray()])
        inverse = np.linalg.inv(Z.T * weights @ Z + np.diag([0, 0.5, 0.5, 0.5]))
        variances.append(np.sum(Z @ inverse * Z, axis=1))
    np.testing.assert_allclose(fit.stderr**2 / fit.noise_var, np.mean(variances, axis=0))
