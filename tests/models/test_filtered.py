"""Boosted ridge, gradient flow and soft PCR on each route, against a dense SVD."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import aslinearoperator
from scipy.special import betainc

import mfshrink as mf
from mfshrink.structures.design import krylov
from routes import Routed

MODELS = {
    "twice": (lambda X, **o: mf.Boosted(mf.Ridge(X, **o)), lambda t: 1 - (1 + t) ** -2.0),
    "boost": (lambda X, **o: mf.Boosted(mf.Ridge(X, **o), 50), lambda t: 1 - (1 + t) ** -50.0),
    "flow": (mf.GradientFlow, lambda t: -np.expm1(-t)),
    "soft": (lambda X, **o: mf.PCR(X, degree=40, **o), lambda t: betainc(20, 21, t / (1 + t))),
}


def build(name, X, route, **options):
    return Routed(MODELS[name][0](X, **options), "direct" if route == "exact" else "iterative")


def problem(n=260, p=90, route="gram"):
    """On the ridge route, so many columns are heavy that each product is a ridge solve."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) * np.geomspace(1, 0.03, p) + rng.random(p)
    y = X @ rng.standard_normal(p) + rng.standard_normal(n)
    if route == "ridge":
        X[:, -40:] *= np.geomspace(1e5, 1e3, 40)
    return X, y


class Dense:
    """The reference: everything from the SVD of the centred, weighted X."""

    def __init__(self, name, X, weights=None):
        self.share, self.X = MODELS[name][1], X
        self.w = w = np.ones(len(X)) if weights is None else weights
        self.means = w @ X / w.sum()
        U, s, Vt = np.linalg.svd(np.sqrt(w)[:, None] * (X - self.means), full_matrices=False)
        rank = min(np.count_nonzero(w) - 1, X.shape[1])
        self.U, self.s, self.V = U[:, :rank], s[:rank], Vt[:rank].T

    def q(self, lam):
        return self.share(self.s**2 / lam)

    def coef_map(self, lam):
        return (self.V * (self.q(lam) / self.s)) @ self.U.T * np.sqrt(self.w)

    def matrix(self, lam):
        return (self.X - self.means) @ self.coef_map(lam) + self.w / self.w.sum()

    def gcv(self, y, lam):
        c, n = self.U.T @ (y - y.mean()), len(y)
        rss = max(n * y.var() - c @ c, 0) + norm((1 - self.q(lam)) * c) ** 2
        return n * rss / (n - 1 - self.q(lam).sum()) ** 2


def close(found, expected, rtol=1e-6):
    assert norm(found - expected) <= rtol * norm(expected)


routes = pytest.mark.parametrize("route", ["exact", "gram", "ridge"])
names = pytest.mark.parametrize("name", MODELS)


@routes
@names
@pytest.mark.parametrize("shape", [(260, 90), (210, 300)])
def test_fits_match_the_dense_formula(name, route, shape):
    X, y = problem(*shape, route)
    weights = np.random.default_rng(1).random(len(y)) * (np.arange(len(y)) % 5 > 0)
    model, dense = build(name, X, route, weights=weights), Dense(name, X, weights)
    fit, matrix = pickle.loads(pickle.dumps(model.fit(y, 8.0))), dense.matrix(8.0)
    close(fit.coef, dense.coef_map(8.0) @ y)
    if route != "exact":
        A = fit.smoother
        assert krylov.gram_serves(A.regression, A.filter, 8.0) == (route == "gram")
    close(fit.fitted, matrix @ y)
    close(fit.predict(X[:5]), matrix[:5] @ y, 1e-5)
    close(fit.smoother.T @ y, matrix.T @ y, 3e-6)


@names
@pytest.mark.parametrize("route", ["exact", "gram"])
def test_paths_limits_and_many_targets(name, route):
    X, y = problem()
    Y, lams = np.column_stack([y, 1e150 * y[::-1], 0 * y]), [30.0, np.inf, 2.0, 0.0, 300.0]
    model, dense = build(name, X, route), Dense(name, X)
    path = model.path(Y, lams)
    for lam, coef, df in zip(np.maximum(lams, 1e-12), path.coef, path.df.value, strict=True):
        expected = dense.coef_map(lam) @ Y
        for found, column, scale in zip(coef.T, expected.T, [1, 1e150, 1], strict=True):
            close(found / scale, column / scale, 2e-6)
        assert abs(df - 1 - dense.q(lam).sum()) <= 0.5 + 0.02 * df
    own = model.fit(Y[:, :2], [2.0, 30.0])
    close(own.coef[:, 0], path.coef[2, :, 0], 3e-6)


@pytest.mark.parametrize(
    ("name", "route"), [*((n, r) for n in MODELS for r in ("exact", "gram")), ("boost", "ridge")]
)
def test_the_search_finds_the_dense_optimum_and_the_df(name, route):
    X, y = problem(route=route)
    model, dense = build(name, X, route), Dense(name, X)
    best = min(dense.gcv(y, lam) for lam in np.geomspace(1e-2, 1e5, 600))
    fit, slack = model.fit(y), 1e-6 if route == "exact" else 5e-3
    assert dense.gcv(y, fit.lam) <= best * (1 + slack)
    assert_allclose(fit.score, dense.gcv(y, fit.lam), rtol=5 * slack)
    assert_allclose(1 + dense.q(model.smoother(df=40).lam).sum(), 40, rtol=3 * slack)


@pytest.mark.parametrize("route", ["exact", "gram"])
def test_a_wide_design(route):
    X, y = problem(210, 300)
    y = y + 2 * np.random.default_rng(5).standard_normal(210)
    dense, fit = Dense("flow", X), build("flow", X, route).fit(y)
    assert dense.gcv(y, fit.lam) <= 1.01 * min(dense.gcv(y, v) for v in np.geomspace(3, 1e4, 200))


@pytest.mark.parametrize("route", ["exact", "gram"])
@pytest.mark.parametrize("name", ["boost", "flow", "soft"])
def test_the_best_lam_may_be_a_limit(name, route):
    X, y = problem(p=30)
    model, centred = build(name, X, route), X - X.mean(axis=0)
    exact, noise = model.fit(X.sum(axis=1)), model.fit(y - centred @ np.linalg.lstsq(centred, y)[0])
    close(exact.coef, np.ones(30), 1e-5)
    assert (exact.lam, exact.at_boundary, noise.lam, noise.at_boundary) == (0, True, np.inf, True)


@pytest.mark.parametrize("route", ["exact", "gram"])
def test_other_criteria(route):
    X, y = problem(p=40)
    model, dense, n = build("flow", X, route), Dense("flow", X), len(y)

    def scores(lam):
        A = dense.matrix(lam)
        reml = (n - 1) * np.log(y @ (y - A @ y)) + (dense.s**2).sum() / lam
        return np.mean(((y - A @ y) / (1 - A.diagonal())) ** 2), reml

    best = np.min([scores(lam) for lam in np.geomspace(0.05, 500, 80)], axis=0)
    assert scores(model.fit(y, criterion="loo").lam)[0] <= 1.003 * best[0]
    assert scores(model.fit(y, criterion="reml").lam)[1] <= best[1] + 0.3


@routes
def test_measuring_a_filter(route):
    X, _ = problem(p=60, route=route)
    A, dense = build("boost", X, route).smoother(500.0), Dense("boost", X)
    q, k = np.append(dense.q(500.0), 1), np.arange(62)
    for estimate, truth in zip(mf.trace(A, power=(1, 2)), [q.sum(), q @ q], strict=True):
        assert abs(estimate.value - truth) <= 2 * estimate.half_width + 1e-9
    assert np.abs(mf.spectrum(A).pmf(k) - mf.Spectrum.from_eigenvalues(q).pmf(k)).sum() / 2 < 0.05
    error = mf.leverage(A, n_probes=16).value - dense.matrix(500.0).diagonal()
    assert np.sqrt(np.mean(error**2)) < 0.1


def test_a_cut_that_cancels_most_of_the_ridge_coefficients():
    X, y = problem()
    X[:, :40] *= np.geomspace(1e5, 1e3, 40)
    weights = np.random.default_rng(1).random(len(y)) * (np.arange(len(y)) % 5 > 0)
    fit = build("soft", X, "ridge", weights=weights).fit(y, 8.0)
    close(fit.coef, Dense("soft", X, weights).coef_map(8.0) @ y)


def test_a_lone_eigenvalue_just_above_a_steep_cut_is_counted():
    X = sp.diags_array(np.sqrt(np.append(np.linspace(0, 4, 5000), 6)))
    df = mf.trace(mf.PCR(X, degree=4000, intercept=False).smoother(5.0))
    assert_allclose(df.value, 1, atol=0.02)


@pytest.mark.parametrize("name", ["boost", "flow", "soft"])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_a_column_of_unix_times(name, kind):
    X, y = problem(p=40)
    X[:, 0] = 1.7e9 + 3e7 * np.random.default_rng(2).random(len(X))
    fit = build(name, kind(X), "gram").fit(y, 20.0)
    close(fit.fitted, Dense(name, X).matrix(20.0) @ (y - y.mean()) + y.mean())


@pytest.mark.parametrize("name", ["boost", "flow", "soft"])
def test_a_few_heavy_columns_keep_one_lanczos_run(name):
    X, y = problem(n=700, p=400)
    X[:, :4] = 400 * X[:, :4].cumsum(axis=1)
    fit, dense = build(name, X, "gram").fit(y, 200.0), Dense(name, X)
    assert krylov.gram_serves(fit.smoother.regression, fit.smoother.filter, 200.0)
    close(fit.coef, dense.coef_map(200.0) @ y)
    assert abs(fit.df.value - 1 - dense.q(200.0).sum()) <= 2 * fit.df.half_width


def test_the_storage_of_x_does_not_matter():
    X, y = problem()
    expected = Dense("flow", X).coef_map(5.0) @ y
    for given in sp.csc_array(X), sp.coo_array(X), aslinearoperator(X), np.asfortranarray(X):
        close(build("flow", given, "gram").fit(y, 5.0).coef, expected)


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("rounds", [3, 40])
@pytest.mark.parametrize("general", [False, True])
def test_boosting_under_a_penalty_follows_its_recurrence(method, rounds, general):
    X, y = problem(p=30)
    steps = np.diff(np.eye(30), axis=0)
    penalty = steps.T @ steps if general else np.arange(30.0) % 4
    model = mf.Boosted(mf.Ridge(X, penalty=penalty, intercept=False), rounds)
    coef = np.zeros(30)
    for _ in range(rounds):
        shift = 90 * (penalty if general else np.diag(penalty))
        coef += np.linalg.solve(X.T @ X + shift, X.T @ (y - X @ coef))
    close(Routed(model, method).fit(y, 90.0).coef, coef)


@pytest.mark.parametrize("route", ["exact", "gram"])
def test_flow_from_a_start_solves_its_differential_equation(route):
    X, y = problem(p=12)
    start, centred = np.arange(12.0), X - X.mean(axis=0)
    flow = solve_ivp(
        lambda _, b: centred.T @ (y - centred @ b), (0, 0.1), start, rtol=1e-10, atol=1e-12
    )
    model, coef = build("flow", X, route, start=start), flow.y[:, -1]
    fit = pickle.loads(pickle.dumps(model.fit(y, 10.0)))
    close(fit.coef, coef)
    close(fit.fitted, centred @ coef + y.mean())
    close(fit.predict(X), fit.fitted)
    close(fit.residuals, y - fit.fitted)
    close(fit.fitted, X @ start + fit.smoother @ (y - X @ start))
    assert_allclose(fit.score, np.mean(fit.residuals**2) / (1 - fit.df.value / len(y)) ** 2, 1e-2)
    close(model.path(y, [np.inf, 10.0]).coef, np.array([start, coef]))
    close(Routed(mf.Boosted(model.model, 4), model.method).fit(y, 40.0).coef, coef)


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_polynomials_of_ridge_are_the_models(method):
    X, y = problem()
    ridge = Routed(mf.Ridge(X), method)
    close(mf.bernstein(ridge.smoother(9.0), 40) @ y, mf.PCR(X, degree=40).fit(y, 9.0).fitted)
    coef = mf.twice(ridge.smoother(9.0), 50).solve(y[:, None]).coef[:, 0]
    close(coef, mf.Boosted(mf.Boosted(mf.Ridge(X), 5), 10).fit(y, 9.0).coef)


def test_the_tiny_published_case():
    X, y = [[1, 0, 1], [0, 1, 1]], [1, 2]
    boost = mf.Boosted(mf.Ridge(X, intercept=False)).fit(y, 1)
    flow = mf.GradientFlow(X, intercept=False).fit(y, 1)
    assert_allclose([*boost.coef, boost.df.value], [0.09375, 0.84375, 0.9375, 1.6875])
    assert_allclose(
        [*flow.coef, flow.df.value], [0.159046, 0.791167, 0.950213, 1.582333], atol=1e-6
    )


def test_too_few_iterations_raise_and_just_enough_succeed():
    X, y = problem()
    model = build("flow", X, "gram")
    steps = model.fit(y, 1.0).solve.iterations
    assert model.fit(y, 1.0, max_iter=steps).solve.converged
    with pytest.raises(mf.ConvergenceError, match="max_iter") as caught:
        model.fit(y, 1.0, max_iter=steps // 3)
    assert caught.value.result.coef.shape == (90,)


def test_filters_of_equal_designs_share_their_spectral_form():
    X, _ = problem()
    first, second, other = (
        build(name, given, "gram").smoother(9.0).spectral_form().operator
        for name, given in [("flow", X), ("soft", sp.csr_array(X)), ("flow", X * (1 + 1e-6))]
    )
    assert first == second
    assert first != other


def test_the_spectra_of_several_filters():
    mu = np.linspace(0.1, 9, 3000)
    X, k = sp.diags_array(np.sqrt(mu)), np.arange(3001)
    models = mf.Ridge(X, intercept=False), mf.GradientFlow(X, intercept=False)
    found = mf.spectrum([model.smoother(2.0) for model in models])
    for N, q in zip(found, [mu / (mu + 2), -np.expm1(-mu / 2)], strict=True):
        assert np.abs(N.pmf(k) - mf.Spectrum.from_eigenvalues(q).pmf(k)).sum() / 2 < 0.05


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mf.Boosted(mf.Ridge(np.eye(3)), 0), ValueError, "rounds must be at least 1"),
        (lambda: mf.Boosted(np.eye(3)), TypeError, "twice"),
        (lambda: mf.PCR(np.eye(3), degree=5), ValueError, "degree must be even"),
        (lambda: mf.GradientFlow(np.eye(3), start=[1, 2]), ValueError, "start must have shape"),
        (lambda: mf.GradientFlow(np.eye(3)).fit([1, 2]), ValueError, "y must have shape"),
        (lambda: mf.GradientFlow(np.eye(3)).smoother(-1), ValueError, "zero or positive"),
        (lambda: mf.Boosted(mf.Ridge(np.eye(2))).fit([1, np.nan]), ValueError, "missing value"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
