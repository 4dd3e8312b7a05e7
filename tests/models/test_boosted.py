"""Boosted series, grids and graphs, against powers of the base model's dense matrix."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import norm
from numpy.testing import assert_allclose

import mfshrink as mf
from reference import boosted


def wave(n, seed=0):
    rng = np.random.default_rng(seed)
    return np.sin(np.linspace(0, 12, n)) + 0.3 * rng.standard_normal(n)


def ring(n):
    return sp.diags_array([1.0] * 4, offsets=[1, -1, n - 1, 1 - n], shape=(n, n))


X = np.sort(np.random.default_rng(0).random(120))
MODELS = {
    "whittaker": lambda: mf.Whittaker(230, weights=1 + np.arange(230) % 3),
    "ar1": lambda: mf.Whittaker(60, ar1=0.5),
    "spline": lambda: mf.Spline(100 * X),
    "pspline": lambda: mf.PSpline(X),
    "circulant": lambda: mf.Circulant(64),
    "grid": lambda: mf.Whittaker((8, 9)),
    "graph": lambda: mf.Graph(ring(50)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rounds", [2, 300])
@pytest.mark.parametrize("gaps", [False, True])
def test_every_model(name, rounds, gaps):
    base = MODELS[name]()
    y = wave(np.prod(base.shape))
    y[5:9] = np.nan if gaps else y[5:9]
    lam, given = 20.0 * rounds, y.reshape(base.shape)
    fit = pickle.loads(pickle.dumps(mf.Boosted(base, rounds).fit(given, lam)))
    smoother = base.fit(given, lam).smoother
    A, filled = boosted(smoother, rounds), np.nan_to_num(y)
    assert_allclose(fit.fitted.ravel(), A @ filled, atol=1e-7)
    assert_allclose(fit.smoother.T @ filled, A.T @ filled, atol=1e-7)
    assert_allclose(fit.df.value, np.trace(A), rtol=2e-5)
    assert_allclose(mf.trace(fit.smoother, power=2).value, np.trace(A @ A), rtol=2e-5)
    assert_allclose(mf.leverage(fit.smoother).value, A.diagonal(), atol=1e-5)
    if name != "ar1":
        w = np.ones(len(y)) if smoother.weights is None else smoother.weights
        n = np.count_nonzero(w)
        assert_allclose(
            fit.score, n * w @ (filled - A @ filled) ** 2 / (n - np.trace(A)) ** 2, 1e-5
        )


@pytest.mark.parametrize("model", [mf.Whittaker, mf.Circulant])
@pytest.mark.parametrize("rounds", [2, 100])
@pytest.mark.parametrize("criterion", ["gcv", "loo", "reml"])
def test_the_search_finds_the_dense_optimum(model, rounds, criterion):
    n, y = 80, wave(80)
    shares, vectors = np.linalg.eigh(model(n).smoother(1.0) @ np.eye(n))
    unit = 2 if model is mf.Whittaker else 1
    costs = np.append(1 / shares[:-unit] - 1, np.zeros(unit))

    def score(lam):
        rest = (lam * costs / (1 + lam * costs)) ** rounds
        residuals = vectors @ (rest * (vectors.T @ y))
        if criterion == "reml":
            return (n - unit) * np.log(y @ residuals) + rounds * np.log1p(
                1 / (lam * costs[:-unit])
            ).sum()
        room = rest.mean() if criterion == "gcv" else vectors**2 @ rest
        return np.mean((residuals / room) ** 2)

    fit = mf.Boosted(model(n), rounds).fit(y, criterion=criterion)
    best = min(score(lam) for lam in np.geomspace(rounds / 10, 1e9, 500))
    assert score(fit.lam) <= best + 1e-5 * abs(best)
    assert_allclose(fit.score, score(fit.lam), rtol=1e-5)


def test_df_paths_and_targets_with_their_own_lam_and_gaps():
    model, Y = (
        mf.Boosted(mf.Whittaker(60), 30),
        np.column_stack([wave(60), 5 * wave(60, 1)[::-1] ** 2]),
    )
    assert_allclose(np.trace(model.smoother(df=7.5) @ np.eye(60)), 7.5, rtol=1e-5)
    assert_allclose(model.path(Y, [0, np.inf]).df.value, [60, 2], atol=1e-4)
    for gap in 0.5, np.nan:
        Y[7, 0] = gap
        both = model.fit(Y, per_target=True)
        assert_allclose(both.lam, [model.fit(y).lam for y in Y.T], rtol=2e-2)


@pytest.mark.parametrize("rounds", [3, 60])
def test_a_spline_predicts_and_has_standard_errors_at_new_points(rounds):
    new, y, lam = np.array([0.2, 0.55, 1.1]), wave(120), 1e-3 * rounds
    values, errors = mf.Boosted(mf.Spline(X), rounds).fit(y, lam).predict(new, return_stderr=True)
    expected, residuals = 0, y
    for _ in range(rounds):
        step = mf.Spline(X).fit(residuals, lam)
        expected, residuals = expected + step.predict(new), step.residuals
    assert_allclose(values, expected, atol=1e-7)
    gapped = mf.Boosted(mf.Spline(np.append(X, new)), rounds).fit(np.append(y, [np.nan] * 3), lam)
    assert_allclose(errors, gapped.stderr[-3:], rtol=1e-3)
    assert_allclose(
        gapped.stderr[:-3] ** 2, gapped.noise_var * boosted(step.smoother, rounds).diagonal(), 1e-4
    )


def test_a_p_spline_has_coefficients():
    base, y, coef = mf.PSpline(X), wave(120), 0
    residuals = y
    for _ in range(20):
        step = base.fit(residuals, 50.0)
        coef, residuals = coef + step.coef, step.residuals
    assert_allclose(mf.Boosted(base, 20).fit(y, 50.0).coef, coef, atol=1e-7)


def test_one_lam_per_axis():
    base, y = mf.Whittaker((8, 9)), wave(72)
    fit = mf.Boosted(base, 5).fit(y.reshape(8, 9), (3.0, 40.0))
    assert_allclose(fit.fitted.ravel(), boosted(base.smoother((3.0, 40.0)), 5) @ y, atol=1e-8)


@pytest.mark.parametrize("rounds", [2, 100])
def test_a_base_that_iterates(rounds):
    n = 500
    y, penalty = wave(n), 2 * sp.eye_array(n) - ring(n)
    model = mf.Boosted(mf.Penalized(sp.linalg.aslinearoperator(penalty)), rounds)
    costs, vectors = np.linalg.eigh(penalty.toarray())

    def rest(lam):
        return (lam * np.abs(costs) / (1 + lam * np.abs(costs))) ** rounds

    def gcv(lam):
        return np.mean((rest(lam) * (vectors.T @ y)) ** 2) / rest(lam).mean() ** 2

    fit = model.fit(y)
    assert gcv(fit.lam) <= 1.003 * min(gcv(lam) for lam in np.geomspace(1, 1e7, 200))
    assert norm(fit.residuals - vectors @ (rest(fit.lam) * (vectors.T @ y))) <= 1e-6 * norm(y)
    assert abs(fit.df.value - n + rest(fit.lam).sum()) <= 2 * fit.df.half_width
