"""`cutoff` halves its wave, wherever the observations lie."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf

PERIOD = 200
T = np.arange(8000.0)
WAVE = np.cos(2 * np.pi * T / PERIOD)
SEEN = {
    "weekly": T % 7 == 0,
    "at random": np.random.default_rng(0).random(len(T)) < 0.4,
    "two campaigns": (T < 3000) | (T > 7000),
    "a late start": T > 500,
}


def gain(fitted):
    return 2 * np.mean(np.asarray(fitted).T[..., 1000:2000] * WAVE[1000:2000], axis=-1)


@pytest.mark.parametrize("seen", SEEN.values(), ids=SEEN)
def test_however_the_gaps_are_given(seen):
    y, order = np.where(seen, WAVE, np.nan), np.random.default_rng(0).permutation(seen.sum())
    fits = [
        mf.smooth(y, cutoff=PERIOD),
        mf.smooth(y, x=T, cutoff=PERIOD),
        mf.smooth(WAVE, weights=3 * seen, cutoff=PERIOD),
        mf.smooth(WAVE[seen][order], x=T[seen][order], cutoff=PERIOD),
        mf.PSpline(T, n_knots=400).fit(y, cutoff=PERIOD),
    ]
    assert_allclose([gain(fit.predict(T)) for fit in fits], 0.5, atol=0.02)
    seasonal = mf.smooth(y, period=5, cutoff=PERIOD)
    assert seasonal.lam["trend"][0] == pytest.approx(fits[0].lam)


@pytest.mark.parametrize("array", [np.asarray, lambda y: da.from_array(y, (-1, 3))])
def test_in_each_series_of_a_batch(array):
    seen = np.column_stack(list(SEEN.values()))
    y = np.where(seen, WAVE[:, None], np.nan)
    for weights in None, seen * [1.0, 9, 0.1, 50]:
        fit = mf.smooth(array(y), axis=0, weights=weights, cutoff=PERIOD)
        assert_allclose(gain(fit.fitted), 0.5, atol=0.02)


def test_in_counts_of_unlike_size():
    rates = np.exp(0.01 * WAVE[:, None]) * [100, 1e4]
    fit = mf.smooth(rates, axis=0, family="poisson", cutoff=PERIOD)
    assert_allclose(gain(fit.linear_predictor), 0.005, rtol=0.01)


def test_on_a_grid_with_specks_and_a_hole():
    wave = np.cos(2 * np.pi * np.arange(240) / 24)
    y = np.where(np.random.default_rng(0).random((240, 60)) < 0.5, wave[:, None], np.nan)
    y[140:] = np.nan
    fitted = mf.smooth(y, axis=(0, 1), cutoff=24).fitted.mean(axis=1)
    assert 2 * np.mean((fitted * wave)[48:96]) == pytest.approx(0.5, abs=0.04)


def test_in_a_strip_of_a_grid():
    y = np.full((96, 60), np.nan)
    y[:, 28:32] = np.cos(2 * np.pi * np.arange(96) / 24)[:, None]
    assert mf.smooth(y, axis=(0, 1), cutoff=24).fitted[48, 30] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("ar1", [-0.5, 0.5, 0.9])
@pytest.mark.parametrize("x", [None, T])
def test_in_correlated_noise(ar1, x):
    y = np.where(np.column_stack(list(SEEN.values())), WAVE[:, None], np.nan)
    fit = mf.smooth(y, x=x, axis=0, ar1=ar1, cutoff=PERIOD)
    assert_allclose(gain(fit.fitted), 0.5, atol=0.02)


@pytest.mark.parametrize("count", [3, 4])  # the trend has four lams
def test_in_each_seasonal_series(count):
    y = (WAVE[:400, None] + np.random.default_rng(0).normal(size=(400, count))).round(3)
    y[::3, 0] = np.nan
    fit = mf.smooth(y, axis=0, period=5, cutoff=40, per_target=True)
    alone = [mf.smooth(own, period=5, cutoff=40).lam["trend"] for own in y.T]
    assert_allclose(fit.lam["trend"].T, alone)


def test_in_correlated_noise_of_uneven_precision():
    weights = np.random.default_rng(0).integers(1, 11, len(T))
    fit = mf.smooth(WAVE, weights=weights, ar1=0.8, cutoff=PERIOD)
    assert gain(fit.fitted) == pytest.approx(0.5, abs=0.03)
