"""Correlated noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.signal import lfilter

import mfshrink as mf


def ar1_precision(rho, weights):
    seen = np.flatnonzero(weights)
    covariance = rho ** np.abs(seen[:, None] - seen) / np.sqrt(np.outer(*[weights[seen]] * 2))
    precision = np.zeros((len(weights), len(weights)))
    precision[np.ix_(seen, seen)] = np.linalg.inv(covariance)
    return precision


def dense_reml(y, lam, penalty, weights, rho):
    """Minus twice the log likelihood of the contrasts, with the variance profiled out."""
    seen = np.flatnonzero(~np.isnan(y))
    values, vectors = np.linalg.eigh(penalty)
    free = values < 1e-9
    curve = (vectors[:, ~free] / values[~free] @ vectors[:, ~free].T)[np.ix_(seen, seen)] / lam
    noise = rho ** np.abs(seen[:, None] - seen) / np.sqrt(np.outer(*[weights[seen]] * 2))
    contrasts = null_space(vectors[seen][:, free].T)
    covariance, z = contrasts.T @ (curve + noise) @ contrasts, contrasts.T @ y[seen]
    return len(z) * np.log(z @ np.linalg.solve(covariance, z)) + np.linalg.slogdet(covariance)[1]


@pytest.mark.parametrize(("order", "rho"), [(1, 0.5), (2, 0.8), (3, -0.4), (None, 0.7)])
def test_ar1_matches_generalised_least_squares(ref, order, rho):
    rng = np.random.default_rng(0)
    y, weights = ref.noisy_wave(24), rng.uniform(0.5, 2, 24)
    y[[0, 9, 10]] = np.nan
    if order is None:
        x = np.arange(24) + rng.uniform(-0.3, 0.3, 24)
        model, penalty = mf.Spline(x, weights=weights, ar1=rho), ref.spline_penalty(x)
    else:
        model = mf.Whittaker(24, order=order, weights=weights, ar1=rho)
        penalty = ref.difference_penalty(24, order)
    precision = ar1_precision(rho, weights * ~np.isnan(y))
    exact = ref.dense_fit(y, 2.0, penalty, order or 2, weights, precision=precision)
    fit = ref.assert_same_fit(model, y, 2.0, exact, ["gcv", "aicc"])
    gain = dense_reml(y, 2.0, penalty, weights, rho) - dense_reml(y, 2.0, penalty, weights, 0)
    independent = ref.dense_fit(y, 2.0, penalty, order or 2, weights).reml
    assert fit.score == pytest.approx(independent + gain, abs=1e-6)
    if order is None:
        new = np.array([-1.0, 9.5, 17.2])
        padded = np.pad(precision, (0, 3))
        exact = ref.dense_fit(
            np.r_[y, [np.nan] * 3], 2.0, ref.spline_penalty(np.r_[x, new]), 2, precision=padded
        )
        assert_allclose(fit.predict(new), exact.fitted[24:], atol=1e-8)


@pytest.mark.parametrize("spline", [False, True])
def test_modelled_noise_is_not_mistaken_for_signal(spline):
    t = np.linspace(0, 1, 1000)
    sine, x = np.sin(4 * np.pi * t), t if spline else None
    y = sine + lfilter([0.18], [1, -0.8], np.random.default_rng(0).standard_normal(1000))
    assert float(mf.smooth(y, x=x).df) > 100
    for ar1 in 0.8, "auto":
        fit = mf.smooth(y, x=x, ar1=ar1)
        assert fit.model.ar1 == pytest.approx(0.8, abs=0.05)
        assert float(fit.df) < 16
        assert np.std(fit.fitted - sine) < 0.12
        assert fit.noise_var == pytest.approx(0.09, rel=0.25)


@pytest.mark.parametrize(("order", "lam"), [(2, 1e-4), (4, 1e16), (6, 100)])
def test_ar1_keeps_its_digits(ref, order, lam):
    y = ref.noisy_wave(150)
    y[20:130] = np.nan
    exact = ref.precise_whittaker(y, lam, order)
    fitted = mf.smooth(y, lam, order=order, ar1=1e-14).fitted
    assert_allclose(fitted, exact, atol=1e-11 * np.abs(exact).max())


def test_ar1_at_lam_zero_with_ties_is_the_limit():
    model = mf.Spline([3, 4, 4, 0], weights=[1, 1, 5, 0], ar1=-0.5)
    y = [-2.2, -1.8, -0.6, 0]
    assert_allclose(model.fit(y, 0).fitted, model.fit(y, 1e-6).fitted, rtol=1e-5)


def test_ar1_refuses_what_it_cannot_mean(ref):
    y = ref.noisy_wave(20)
    with pytest.raises(ValueError, match='with ar1, use "reml"'):
        mf.smooth(y, ar1=0.5, criterion="loo")
    with pytest.raises(ValueError, match="cut off point 3"):
        mf.smooth(y[:5], 1, x=[0, 1, 2, 3, 3], penalty=[1, 1, 0, 1], ar1=0.5)
    with pytest.raises(ValueError, match="estimated by fit"):
        mf.Whittaker(20, ar1="auto").smoother(1)


@pytest.mark.parametrize("lam", [0, 1e-10])
def test_adjoints_keep_their_digits_over_a_gap_at_small_lam(lam):
    x, weights = np.sort(np.random.default_rng(0).random(40)), np.ones(40)
    weights[10:22] = weights[:2] = 0
    for model in (
        mf.Whittaker(40, weights=weights, ar1=0.8),
        mf.Spline(x, weights=weights, ar1=0.8),
        mf.PSpline(x.round(1), weights=weights, n_knots=30, degree=1),
        mf.PSpline(x, weights=weights, n_knots=30, periodic=True, penalty=1 + x[:29]),
    ):
        smoother = model.smoother(lam)
        matrix = smoother @ np.eye(40)
        assert_allclose(smoother.T @ np.eye(40), matrix.T, atol=1e-9 * np.abs(matrix).max())


def drifting(shape, rho=0.8, seed=0):
    noise = lfilter([0.18], [1, -rho], np.random.default_rng(seed).standard_normal(shape))
    return np.sin(np.linspace(0, 4 * np.pi, shape[-1])) + noise


@pytest.mark.parametrize("spline", [False, True])
@pytest.mark.parametrize("own_weights", [False, True])
@pytest.mark.parametrize("count", [3, 9])
def test_series_with_their_own_gaps_are_fitted_as_if_alone(spline, own_weights, count):
    rng, y = np.random.default_rng(1), drifting((count, 20))
    y[rng.random(y.shape) < 0.3] = np.nan
    weights = rng.uniform(1e7, 3e7, y.shape) * (rng.random(y.shape) < 0.9)
    shared = {"x": rng.permutation(20) // 1.5 if spline else None, "ar1": 0.6}
    batch = mf.smooth(y, 3e7, axis=1, weights=weights if own_weights else weights[0], **shared)
    for row in 0, count - 1:
        alone = mf.smooth(y[row], 3e7, weights=weights[row * own_weights], **shared)
        for name in "fitted", "stderr", "score":
            assert_allclose(getattr(batch, name)[row], getattr(alone, name), rtol=1e-8)


@pytest.mark.parametrize("per_target", [False, True])
def test_estimated_ar1_has_the_best_score(per_target):
    y = drifting((12, 80), 0.6)
    y[np.random.default_rng(2).random(y.shape) < 0.2] = np.nan
    options = {"axis": 1, "per_target": per_target, "criterion": "reml"}
    best = mf.smooth(y, ar1="auto", **options)
    for rho in 0, best.model.ar1 - 0.02, best.model.ar1 + 0.02:
        assert best.score.sum() < mf.smooth(y, ar1=rho, **options).score.sum()


def test_an_estimate_at_its_bound_says_so():
    walk = np.random.default_rng(0).standard_normal((4, 1500)).cumsum(axis=1)
    fit = mf.smooth(walk, axis=1, ar1="auto")
    assert fit.model.ar1 == pytest.approx(0.99)
    assert fit.model.ar1_at_bound
    assert "bound" in fit.summary()
    assert "bound" not in mf.smooth(walk, axis=1, ar1=0.99).summary()
    assert "bound" not in mf.smooth(drifting((300,)), ar1="auto").summary()


@pytest.mark.parametrize("lam", [None, 1e5])
@pytest.mark.parametrize("rho", [0, 0.2, 0.8])
@pytest.mark.parametrize("spline", [False, True])
def test_the_summary_tells_of_strongly_correlated_noise(lam, rho, spline):
    y, order = drifting((600,), rho), np.random.default_rng(0).permutation(600)
    y[50:60] = np.nan
    fit = mf.smooth(y[order], lam, x=order) if spline else mf.smooth(y, lam)
    assert ("ar1='auto'" in fit.summary()) == (rho > 0.5)


def test_rounding_error_is_not_correlated_noise():
    assert not mf.smooth(0.1 * np.arange(200) + 7, 100).remarks
