"""Sharp principal component regression, from all the components or only the leading ones."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import norm
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import mfshrink as mf
from routes import Routed

routes = pytest.mark.parametrize("method", ["direct", "iterative"])


def pcr(X, method, **options):
    return Routed(mf.PCR(X, **options), method)


def problem(n=500, p=320):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) * np.geomspace(1, 0.05, p) + 1
    return X, X[:, :8].sum(axis=1) + rng.standard_normal(n)


def exact(X, y, count):
    U, s, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    return y.mean() + U[:, :count] @ (U[:, :count].T @ (y - y.mean())), s**2, U[:, :count]


def with_eigenvalues(mu):
    return sp.diags_array(np.sqrt(mu)).tocsr()


@routes
@pytest.mark.parametrize("shape", [(500, 320), (330, 450)])
def test_it_matches_scikit_learn(method, shape):
    X, y = problem(*shape)
    peer = make_pipeline(PCA(20, svd_solver="full"), LinearRegression()).fit(X, y)
    fit = pickle.loads(pickle.dumps(pcr(X, method).fit(y, n_components=20)))
    assert_allclose(fit.predict(2 * X[:9]), peer.predict(2 * X[:9]), rtol=1e-6)
    fitted, mu, U = exact(X, y, 20)
    assert_allclose(fit.lam, np.sqrt(mu[19] * mu[20]), rtol=1e-3)
    assert (fit.df.value, mf.spectrum(fit.smoother).pmf(21)) == (21, 1)
    assert_allclose(mf.leverage(fit.smoother).value, (U**2).sum(axis=1) + 1 / len(y), atol=1e-7)
    assert_allclose(fit.score, np.mean((y - fitted) ** 2) / (1 - 21 / len(y)) ** 2, rtol=1e-6)
    for same in pcr(X, method).fit(y, fit.lam), pcr(X, method).fit(y, df=21):
        assert_allclose(same.fitted, fitted, atol=1e-6)


@pytest.mark.parametrize("rtol", [0.3, 1e-2, 1e-9])
def test_the_stated_error_holds(rtol):
    rng = np.random.default_rng(0)
    mu, y = np.linspace(1, 0.5, 3000), rng.standard_normal(3000)
    fit = mf.PCR(with_eigenvalues(mu), intercept=False).fit(y, n_components=12, rtol=rtol)
    error = norm(fit.fitted - y * (np.arange(3000) < 12)) / norm(y[:12])
    assert error <= fit.solve.error <= rtol


@routes
def test_paths_in_any_order_with_limits(method):
    X, y = problem()
    mu = exact(X, y, 0)[1]
    lams = [mu[4] * 1.001, np.inf, mu[25] * 0.999, 0, 2 * mu[0]]
    path = pcr(X, method).path(y, lams)
    assert_allclose(path.df.value, [5, 1, 27, 321, 1])
    for fitted, score, df in zip(path.fitted, path.score, path.df.value, strict=True):
        expected = exact(X, y, round(df) - 1)[0]
        assert_allclose(fitted, expected, atol=1e-5)
        assert_allclose(score, np.mean((y - expected) ** 2) / (1 - df / 500) ** 2, rtol=1e-2)


@routes
@pytest.mark.parametrize("criterion", ["gcv", "loo"])
def test_the_number_of_components_is_chosen(method, criterion):
    X, _ = problem()
    U = exact(X, X[:, 0], 100)[2]
    Y = 30 * U[:, [3, 11]] + 0.3 * np.random.default_rng(3).standard_normal((500, 2))

    def score(y, count):
        leverages = 1 / 500 + (U[:, :count] ** 2).sum(axis=1)
        residuals = y - y.mean() - U[:, :count] @ (U[:, :count].T @ y)
        return np.mean(
            (residuals / (1 - (leverages if criterion == "loo" else leverages.mean()))) ** 2
        )

    fit = pcr(X, method).fit(Y, criterion=criterion, per_target=True)
    scores = np.array([[score(y, count) for count in range(100)] for y in Y.T])
    assert_allclose(fit.df.value - 1, scores.argmin(axis=1))
    assert_allclose(fit.score, scores.min(axis=1), rtol=1e-6)


@pytest.mark.parametrize("copies", [3, 8, 30])
@pytest.mark.parametrize("spread", [0, 1e-7])
def test_repeated_eigenvalues_are_all_counted(copies, spread):
    mu = np.concatenate(
        [9 + spread * np.arange(copies), np.linspace(7, 5, 10), np.linspace(4, 0, 1500)]
    )
    y, count = np.random.default_rng(0).standard_normal(len(mu)), copies + 5
    model = mf.PCR(with_eigenvalues(mu), intercept=False)
    for fit in model.fit(y, n_components=count, rtol=1e-2), model.fit(y, 6.0, rtol=1e-2):
        assert fit.df.value == count
        assert_allclose(fit.fitted, y * (mu > 6), atol=1e-2)


@pytest.mark.parametrize("size", [50, 1200])
def test_a_cut_inside_a_tie_is_refused(size):
    model = mf.PCR(with_eigenvalues(np.repeat([3.0, 2.0, 1.0], [2, 20, size])), intercept=False)
    with pytest.raises(ValueError, match="components 5 and 6 of X have the same eigenvalue"):
        model.smoother(n_components=5)
    assert mf.trace(model.smoother(n_components=22)).value == 22


@routes
def test_a_design_of_low_rank(method):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((400, 5)) @ rng.standard_normal((5, 320)), rng.standard_normal(400)
    model = pcr(X, method)
    for fit in model.fit(y, n_components=5), model.fit(y, 1e-9):
        assert_allclose(fit.fitted, exact(X, y, 5)[0], atol=1e-7)
    assert model.fit(X[:, 0] + 1e-3 * y).df.value == 6
    with pytest.raises(ValueError, match="only 5 components"):
        model.fit(y, n_components=6)


@routes
@pytest.mark.parametrize("count", [1, 15])
def test_a_column_of_unix_times(method, count):
    X, y = problem()
    X[:, 0] = 1.7e9 + 3e7 * np.random.default_rng(2).random(500)
    assert_allclose(
        pcr(X, method).fit(y, n_components=count).fitted, exact(X, y, count)[0], atol=1e-5
    )


@routes
def test_zero_weights_drop_rows(method):
    X, y = problem()
    weights = (np.arange(500) % 7 > 0) * 2.0
    fit = pcr(X, method, weights=weights, standardize=True).fit(y, n_components=10)
    rest = mf.PCR(X[weights > 0], standardize=True).fit(y[weights > 0], n_components=10)
    assert_allclose(fit.coef, rest.coef, atol=1e-6)


def test_a_flat_spectrum_whatever_the_seed():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((100_000, 20)), rng.standard_normal(100_000)
    expected = exact(X, y, 7)[0]
    for seed in 1, 2:
        assert_allclose(mf.PCR(X).fit(y, n_components=7, rng=seed).fitted, expected, atol=1e-10)


def test_many_components_of_a_moderate_design_and_a_soft_cut_at_a_count():
    X, y = problem()
    fitted, mu, _ = exact(X, y, 200)
    assert_allclose(pcr(X, "iterative").fit(y, n_components=200).fitted, fitted, atol=1e-8)
    assert_allclose(pcr(X, "iterative").fit(y, mu[199] * 0.999).fitted, fitted, atol=1e-8)
    assert_allclose(mf.PCR(X, degree=10).smoother(n_components=200).lam, np.sqrt(mu[199] * mu[200]))


def test_limits_and_bad_input():
    large = mf.PCR(with_eigenvalues(np.linspace(1, 2, 20_000)), intercept=False)
    for options in {"n_components": 5000}, {"lam": 1.5}:
        with pytest.raises(ValueError, match="keeps at most 1000"):
            large.smoother(**options)
    with pytest.raises(mf.ConvergenceError, match="max_iter"):
        large.fit(np.ones(20_000), n_components=3, max_iter=5)
    X, y = problem(30, 5)
    for options, message in [
        ({"df": 2.5}, "whole number"),
        ({"lam": 1, "n_components": 2}, "only one of"),
        ({"n_components": 6}, "n_components must be from 0 to 5"),
        ({"criterion": "reml"}, "reml"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.PCR(X).fit(y, **options)
