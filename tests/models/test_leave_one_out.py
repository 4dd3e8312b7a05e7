import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink.engines.left_out import LeftOut
from routes import Routed


def uneven(n, p, targets=()):
    """Heavy-tailed rows, so that a few have leverages near 1."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) * rng.lognormal(0, 1, (n, 1))
    return X, X @ rng.standard_normal((p, *targets)) / 4 + rng.standard_normal((n, *targets))


def both_routes(X, **options):
    return [Routed(mf.Ridge(X, **options), method) for method in ("direct", "iterative")]


def test_six_real_refits():
    (X, y), w = uneven(6, 2), np.arange(1.0, 7)
    refits = [mf.Ridge(X, weights=w * (np.arange(6) != i)).fit(y, 0.5) for i in range(6)]
    expected = np.array([y[i] - refit.fitted[i] for i, refit in enumerate(refits)])
    for model in both_routes(X, weights=w):
        fit = model.fit(y, 0.5, criterion="loo")
        assert_allclose(fit.loo_residuals, expected, 1e-5)
        assert_allclose(fit.score, w @ expected**2 / 6, 1e-5)


@pytest.mark.parametrize("shape", [(1500, 100), (200, 400)])
def test_search_path_and_residuals(shape):
    X, y = uneven(*shape)
    exact, large = both_routes(X, weights=np.arange(len(X)) % 9)
    best, fit = (
        exact.fit(y, criterion="loo"),
        large.model.fit(y, criterion="loo", method="iterative"),
    )
    if shape[0] < shape[1]:  # for a tall X, the direct route may choose lam
        assert fit.method == "iterative: conjugate gradients"
    same = exact.fit(y, fit.lam, criterion="loo")
    assert same.score < best.score * 1.003
    assert_allclose(pickle.loads(pickle.dumps(fit)).score, same.score, 0.005)
    assert np.linalg.norm(fit.loo_residuals - same.loo_residuals) < 0.04 * np.linalg.norm(
        same.loo_residuals
    )
    lams = np.append(np.geomspace(10, 1000, 12), np.inf)
    found, expected = (model.path(y, lams, criterion="loo").score for model in (large, exact))
    assert_allclose(found, expected, 0.02)
    assert abs(exact.fit(y, 10).score / expected[0] - 1) > 0.05  # GCV is no substitute here


def test_choosing_rows_to_solve_adds_no_bias():
    X, y = uneven(3000, 120)
    exact, large = both_routes(X)
    scores = [large.fit(y, 20, criterion="loo", rng=seed).score for seed in range(5)]
    assert_allclose(np.mean(scores), exact.fit(y, 20, criterion="loo").score, 3 * 0.0015 / 5**0.5)


def test_one_lam_per_target():
    X, y = uneven(300, 40, (2,))
    y[:, 1] += 5 * np.random.default_rng(1).standard_normal(300)
    exact, large = both_routes(X)
    # The direct route may choose lam, but the scores are iterated.
    fit = large.model.fit(y, criterion="loo", per_target=True, method="iterative")
    assert_allclose(fit.score, exact.fit(y, criterion="loo", per_target=True).score, 0.01)


def test_limits_of_lam():
    X, y = uneven(120, 8)
    exact, large = both_routes(X)
    lams = [0, -1, np.inf]
    assert_allclose(*(m.path(y, lams, criterion="loo").score for m in (large, exact)), 0.005)
    assert large.fit(X[:, 0], criterion="loo").lam < 1e-3


def test_lam_0_under_a_general_penalty_keeps_a_faint_direction():
    X, y = uneven(60, 6)
    X[:, 1] = X[:, 0] + 1e-4 * y
    D = np.diff(np.eye(6), axis=0)
    y, Q = y + np.cos(np.arange(60)), np.linalg.qr(np.c_[np.ones(60), X])[0]
    fit = mf.Ridge(X, penalty=sp.csr_array(D.T @ D)).fit(y, 0, method="iterative", criterion="loo")
    expected = (y - Q @ (Q.T @ y)) / (1 - np.sum(Q**2, axis=1))
    assert_allclose(fit.score, np.mean(expected**2), 0.01)


def test_too_few_probes_raise():
    X, y = uneven(400, 200)
    fit = both_routes(X)[1].fit(y, 1, criterion="loo", max_probes=40)
    with pytest.raises(mf.ConvergenceError, match="max_probes"):
        _ = fit.score


def test_a_signal_with_gaps():
    side, rng = 24, np.random.default_rng(0)
    steps = sp.csr_array(np.diff(np.eye(side), axis=0))
    P = sp.kronsum(steps.T @ steps, steps.T @ steps).tocsr()
    y = np.sin(np.arange(side**2) / 90) + 0.3 * rng.standard_normal(side**2)
    seen = rng.random(side**2) > 0.2
    for model in (mf.Penalized(P), mf.Whittaker((side, side), order=1)):
        fit = model.fit(np.where(seen, y, np.nan).reshape(model.shape), criterion="loo")

        def score(lam):
            A = np.linalg.solve(np.diag(seen) + lam * P.toarray(), np.diag(seen))
            return np.mean(((y - A @ y) / (1 - A.diagonal()))[seen] ** 2)

        assert_allclose(fit.score, score(fit.lam), 0.005)
        assert score(fit.lam) < 1.002 * min(score(fit.lam / 2), score(fit.lam * 2))
        assert np.array_equal(np.isnan(fit.loo_residuals).ravel(), ~seen)


def test_a_plateau_down_to_light_columns_shares_its_probes(monkeypatch):
    rng, counts, probe = np.random.default_rng(0), [], LeftOut._probe
    X = sp.random_array((3000, 400), density=0.02, rng=rng).toarray()
    y = X @ rng.standard_normal(400) + 0.03 * rng.standard_normal(3000)
    X = np.hstack([X, 1e-5 * rng.standard_normal((3000, 3))])
    exact, large = both_routes(X)[0], both_routes(sp.csr_array(X))[1]

    def counted(self, count, **options):
        counts.append(count)
        probe(self, count, **options)

    monkeypatch.setattr(LeftOut, "_probe", counted)
    lams = np.geomspace(1e-9, 1, 40)
    found, expected = (model.path(y, lams, criterion="loo").score for model in (large, exact))
    assert_allclose(found[:-8], expected[:-8], 0.005)
    assert counts.count(32) < 10  # the knots, of 19, that went on to more probes


@pytest.mark.filterwarnings("error")
def test_a_constant_y_gives_no_warning():
    X = np.random.default_rng(0).random((30, 3))
    fit = mf.Ridge(X).fit(np.full(30, 3.0), criterion="loo", method="iterative")
    assert fit.fitted == pytest.approx(3)


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("kind", ["dummy", "isolated node"])
def test_a_row_that_no_others_can_predict_has_no_say(kind, method):
    rng = np.random.default_rng(0)
    if kind == "dummy":
        X = np.column_stack([np.eye(60)[0], rng.standard_normal((60, 20))])
        y = 0.4 * X @ rng.standard_normal(21) + rng.standard_normal(60)
        model, rest = mf.Ridge(X, penalty=np.arange(21) > 0), mf.Ridge(X[1:, 1:])
    else:
        edges = sp.diags_array([1.0 * (np.arange(59) > 0)] * 2, offsets=[-1, 1]).tocsr()
        y = np.sin(np.arange(60) / 8) + 0.3 * rng.standard_normal(60)
        model, rest = mf.Graph(edges), mf.Graph(edges[1:, 1:])
    fit, best = model.fit(y, criterion="loo", method=method), rest.fit(y[1:], criterion="loo")
    assert rest.fit(y[1:], fit.lam, criterion="loo").score < 1.01 * best.score
    assert fit.score * 60 == pytest.approx(best.score * 59, rel=0.02)
    assert np.flatnonzero(np.isnan(fit.loo_residuals)).tolist() == [0]


def test_a_point_that_a_cut_isolates_has_no_say():
    y, penalty = np.random.default_rng(0).normal(size=60).cumsum(), np.ones(59)
    penalty[26:28] = 0
    plain, moved = (
        mf.smooth(y + shift * (np.arange(60) == 27), order=1, penalty=penalty, criterion="loo")
        for shift in (0, 3000)
    )
    assert moved.lam == pytest.approx(plain.lam)
    assert moved.score == pytest.approx(np.nansum(plain.loo_residuals**2) / 60)


@pytest.mark.parametrize("model", [mf.Circulant(40), mf.Whittaker((5, 8))])
def test_left_out_residuals_have_a_limit_at_interpolation(model):
    y = np.random.default_rng(0).normal(size=model.shape)
    assert_allclose(model.fit(y, 0).loo_residuals, model.fit(y, 1e-8).loo_residuals, atol=1e-4)
