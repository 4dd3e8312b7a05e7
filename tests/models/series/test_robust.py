"""Fits that drop outliers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf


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
