"""Correlated noise and outliers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import mfshrink as mf


def ar1_precision(rho, weights):
    seen = np.flatnonzero(weights)
    covariance = rho ** np.abs(seen[:, None] - seen) / np.sqrt(np.outer(*[weights[seen]] * 2))
    precision = np.zeros((len(weights), len(weights)))
    precision[np.ix_(seen, seen)] = np.linalg.inv(covariance)
    return precision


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
    fit = ref.assert_same_fit(model, y, 2.0, exact, ["reml", "gcv", "aicc"])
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


@pytest.mark.parametrize(
    "model", [mf.Whittaker(300), mf.Spline(range(300)), mf.PSpline(range(300))]
)
def test_outliers_lose_their_influence(ref, model):
    clean = ref.noisy_wave(300, gaps=0.05)
    y, outliers = clean.copy(), [0, 40, 41, 42, 150, 222, 299]
    y[outliers] = [30, 10, 10, 10, -1e6, 8, -20]
    clean[outliers] = np.nan
    fit, expected = model.fit(y, robust=True), model.fit(clean)
    assert_allclose(fit.fitted, expected.fitted, atol=0.08)
    assert not fit.model.weights[outliers].any()
    assert fit.noise_var == pytest.approx(expected.noise_var, rel=0.15)
    assert_allclose(fit.model.fit(y, fit.lam).fitted, fit.fitted)
    assert model.weights is None


@pytest.mark.parametrize("spike", [100, 1e6, 9.97e36])
@pytest.mark.parametrize("end", [0, -1])
def test_a_spike_at_an_end_is_not_interpolated(end, spike):
    curve = np.sin(np.arange(60) / 10)
    y = curve + 0.1 * np.random.default_rng(1).standard_normal(60)
    y[end] = spike
    assert_allclose(mf.smooth(y, robust=True).fitted, curve, atol=0.25)


@pytest.mark.parametrize("size", [8, 20, 300])
@pytest.mark.parametrize("kind", [mf.Spline, mf.PSpline, lambda x: mf.Whittaker(len(x), order=3)])
def test_a_spike_on_a_point_of_high_leverage_is_dropped(kind, size):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = np.sort(rng.random(size))
        y = np.sin(3 * x) + 0.1 * rng.standard_normal(size)
        y[-(seed % 2)] += 10 ** rng.uniform(1.5, 6)
        assert np.abs(kind(x).fit(y, robust=True).fitted - np.sin(3 * x)).max() < 3


def test_a_lone_point_on_the_trend_is_no_spike():
    x = np.r_[np.arange(30.0), 300]
    y = x + 0.1 * np.random.default_rng(0).standard_normal(31)
    assert mf.Spline(x).fit(y, robust=True).model.weights[-1] > 0.5


@pytest.mark.parametrize("seed", range(6))
def test_counts_that_are_mostly_zero_settle(seed):
    rng = np.random.default_rng(seed)
    y = rng.poisson(0.15, 40)
    fitted = mf.Spline(np.sort(rng.random(40))).fit(y, robust=True).fitted
    assert -0.01 <= np.median(fitted) <= y.mean() + 0.1


def test_rounded_readings_are_not_outliers():
    y = np.round(2 * np.sin(np.arange(500) / 80) + 0.15 * np.random.default_rng(0).normal(size=500))
    plain = mf.smooth(y).fitted
    y[100] = 40
    assert_allclose(mf.smooth(y, robust=True).fitted, plain, atol=0.05)


def test_weights_that_do_not_settle_are_an_error(ref, monkeypatch):
    monkeypatch.setattr("mfshrink.models.series.robust._CAPPING_STEPS", 2)
    y = ref.noisy_wave(60)
    y[30:33] = 1e30
    with pytest.raises(mf.ConvergenceError, match="robust weights"):
        mf.smooth(y, 100, robust=True)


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


def test_robust_series_are_reweighted_apart(ref):
    y = np.array([ref.noisy_wave(120, seed, 0.1) * 10**seed for seed in range(3)])
    y[[0, 1, 2], [20, 50, 90]] = 1e4
    fit = mf.smooth(y, 100, axis=1, robust=True)
    for seed, row in enumerate(y):
        alone = mf.smooth(row, 100, robust=True)
        assert_allclose(fit.fitted[seed], alone.fitted, atol=0.02 * 10**seed)
        assert np.abs(alone.fitted).max() < 3 * 10**seed


@pytest.mark.parametrize("lam", [None, 100.0])
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("spike", [0, 5])
def test_bias_is_not_mistaken_for_outliers(lam, noise, spike):
    curve = np.sin(np.linspace(0, 9, 300))
    y = curve + noise * np.random.default_rng(0).standard_normal(300)
    y[20] += spike
    assert_allclose(mf.smooth(y, lam, robust=True).fitted, curve, atol=5e-3)


@pytest.mark.parametrize("lam", [None, 100.0])
def test_robust_fit_of_a_line_with_one_spike(lam):
    line = 2 + 0.5 * np.arange(50)
    y = line.copy()
    y[20] = 100
    assert_allclose(mf.smooth(y, lam, robust=True).fitted, line, atol=1e-6)
