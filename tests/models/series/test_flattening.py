"""The default lam keeps a plain signal that REML would call noise."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import mfshrink as mf

MONTHS = np.arange(72.0)


def pixels(count=40):
    rng = np.random.default_rng(0)
    truth = np.sin(2 * np.pi * MONTHS[:, None] / 9 + rng.uniform(0, 6, count))
    y = truth + 0.3 * rng.standard_normal(truth.shape)
    y[1:-1][rng.random((70, count)) < 0.4] = np.nan
    return truth, y


def error(fit, truth):
    return np.sqrt(np.nanmean((np.asarray(fit.fitted) - truth) ** 2))


@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("x", [None, MONTHS], ids=["whittaker", "spline"])
def test_a_seasonal_wave_survives(x, per_target):
    truth, y = pixels()
    options = {"axis": 0, "x": x, "per_target": per_target}
    fit, reml, gcv = (mf.smooth(y, criterion=c, **options) for c in (None, "reml", "gcv"))
    assert error(reml, truth) > 0.55
    assert error(fit, truth) < 0.4
    assert np.all((fit.lam == reml.lam) | np.isclose(fit.lam, gcv.lam, rtol=0.01))
    assert "REML took a plain signal" in fit.summary()
    lazy = mf.smooth(da.from_array(y, (72, 16)), **options)
    assert_allclose(lazy.lam, fit.lam, rtol=0.01)


def test_the_choice_ignores_units_order_and_company():
    y = pixels(3)[1]
    lams = mf.smooth(y, axis=0, per_target=True).lam
    order = np.random.default_rng(1).permutation(72)
    assert lams[0] < 10 < mf.smooth(y[:, 0], criterion="reml").lam
    assert_allclose(mf.smooth(y.T.copy(), axis=1, per_target=True).lam, lams, rtol=0.01)
    for scaled in y[:, 0], 1e200 * y[:, 0], 1e-200 * y[:, 0], y[:, 0] + 1e9:
        assert_allclose(mf.smooth(scaled).lam, lams[0], rtol=0.01)
    shuffled = mf.smooth(y[order, 0], x=MONTHS[order], weights=np.full(72, 5.0))
    assert_allclose(shuffled.lam / 5, mf.smooth(y[:, 0], x=MONTHS).lam, rtol=0.01)


def test_rows_of_nan_do_not_make_noise_pass_for_a_wave():
    rng = np.random.default_rng(0)
    x = np.arange(400) / 8 + rng.random(400) / 8
    y = np.full((400, 200), np.nan)
    for column in y.T:
        rows = np.sort(rng.choice(400, 50, replace=False))
        column[rows] = np.sin(x[rows] / 8) + 0.3 * rng.standard_normal(50)
    df = mf.smooth(y, x=x, axis=0, per_target=True).df.value
    assert np.count_nonzero(df > 15) <= 2
    for j in np.argsort(df)[-5:]:
        seen = ~np.isnan(y[:, j])
        assert mf.smooth(y[seen, j], x=x[seen]).df.value == pytest.approx(df[j], 1e-3)


def test_pspline():
    y = pixels(10)[1]
    model = mf.PSpline(MONTHS, n_knots=25)
    assert model.fit(y, per_target=True, criterion="reml").df.value.min() < 3
    assert model.fit(y, per_target=True).df.value.min() > 15


def test_a_long_wave_no_stronger_than_its_noise():
    truth = np.sqrt(2) * np.sin(np.arange(1200) * np.pi / 6)
    y = truth + np.random.default_rng(0).standard_normal(1200)
    assert error(mf.smooth(y, criterion="reml"), truth) > 0.99
    assert error(mf.smooth(y), truth) < 0.6


@pytest.mark.parametrize("rho", [0, 0.3])
def test_noise_is_not_taken_for_signal(rho):
    noise = lfilter([1], [1, -rho], np.random.default_rng(0).standard_normal((400, 50)), axis=0)
    y = np.linspace(0, 9, 400)[:, None] + noise
    fit, reml = (mf.smooth(y, axis=0, per_target=True, criterion=c) for c in (None, "reml"))
    assert_array_equal(fit.lam, reml.lam)
