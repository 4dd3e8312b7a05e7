"""Which gaps `smooth` fills, and the bands in them."""

import datetime

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfshrink as mf


def station():
    noise = 1.5 * np.random.default_rng(0).standard_normal(600)
    y = 15 + 12 * np.sin(2 * np.pi * np.arange(600) / 12) + noise
    y[:240] = y[350:410] = y[500:502] = np.nan
    return y


def too_vague(exact, y):
    reach = exact.band()[1] - exact.fitted
    return np.isnan(y) & (reach > np.nanmax(y) - np.nanmin(y))


@pytest.mark.parametrize("x", [None, np.arange(600.0)], ids=["whittaker", "spline"])
def test_a_fill_whose_band_is_wider_than_the_data_stays_missing(x):
    y = station()
    fit, exact = mf.smooth(y, x=x), (mf.Whittaker(600) if x is None else mf.Spline(x)).fit(y)
    vague = too_vague(exact, y)
    assert np.abs(exact.fitted).max() > 500 and vague.sum() > 280 and not vague[500:].any()
    assert_array_equal(fit.fitted, np.where(vague, np.nan, exact.fitted))
    assert_array_equal(np.isnan(fit.band()[0]), vague)
    assert f"{vague.sum()} missing points" in fit.summary()
    for options in {"max_gap": np.inf}, {"lam": fit.lam}, {"df": 100}, {"cutoff": 6}:
        assert np.isfinite(mf.smooth(y, x=x, **options).fitted).all()


def test_the_rule_ignores_units_and_how_gaps_are_marked():
    y = station()
    vague = np.isnan(mf.smooth(y).fitted)
    marked = mf.smooth(np.nan_to_num(y, nan=-9999), weights=7.0 * ~np.isnan(y))
    for fit in mf.smooth(y * 1e200), mf.smooth(y * 1e-200), mf.smooth(y + 1e6), marked:
        assert_array_equal(np.isnan(fit.fitted), vague)


@pytest.mark.parametrize("per_target", [False, True])
def test_each_series_of_a_dask_array_is_judged_by_its_own_range(per_target):
    table = np.column_stack([station(), 1e3 * station()[::-1]])
    fit = mf.smooth(da.from_array(table, (600, 1)), axis=0, per_target=per_target)
    vague = np.isnan(mf.smooth(station()).fitted)
    assert_array_equal(np.isnan(fit.fitted), np.column_stack([vague, vague[::-1]]))
    assert fit.counts.compute()["unfilled"] == 2 * vague.sum()


def test_a_wide_margin_of_a_grid_stays_missing():
    rows, columns = np.ogrid[:8, :48]
    y = np.sin(rows) * np.cos(columns) + 0.05 * np.random.default_rng(0).standard_normal((8, 48))
    y[:, 16:] = np.nan
    assert np.isnan(mf.smooth(y, axis=(0, 1)).fitted[:, -1]).all()
    y[3, 4] = np.nan
    vague = too_vague(mf.Whittaker(y.shape).fit(y), y)
    assert vague[:, 30:].all() and not vague[3, 4]
    assert_array_equal(np.isnan(mf.smooth(y, axis=(0, 1)).fitted), vague)


@pytest.mark.parametrize("side", [6, 8, 10, 12])
@pytest.mark.parametrize("corner", [0, 3])
def test_holes_on_either_side_of_the_limit(side, corner):
    rows, columns = np.ogrid[:19, :20]
    y = np.sin(rows) * np.cos(columns) + 0.05 * np.random.default_rng(0).standard_normal((19, 20))
    y[corner : corner + side, corner : corner + side] = np.nan
    vague = too_vague(mf.Whittaker(y.shape).fit(y), y)
    assert_array_equal(np.isnan(mf.smooth(y, axis=(0, 1)).fitted), vague)


def test_data_with_no_noise_to_measure():
    nan = np.nan
    assert_allclose(mf.smooth([3, nan, 3, 3, nan]).fitted, [3] * 5)
    assert_allclose(mf.smooth([1, 2, 3, nan, nan]).fitted, [1, 2, 3, 4, 5])
    assert_allclose(mf.smooth([1, nan, 3, nan, nan]).fitted, [1, 2, 3, nan, nan])


@pytest.mark.parametrize("lam", [None, 5.0])
@pytest.mark.parametrize("max_gap, left", [(0, "abcd"), (1, "acd"), (2, "cd"), (3, "d"), (4, "")])
def test_max_gap_counts_missing_points(lam, max_gap, left):
    runs = np.array(list("aa....b....ccc.......dddd"))
    y = np.where(runs == ".", np.sin(np.arange(25.0)), np.nan)
    expected = np.isin(runs, list(left))
    assert_array_equal(np.isnan(mf.smooth(y, lam, max_gap=max_gap).fitted), expected)
    order = np.random.default_rng(0).permutation(25)
    shuffled = mf.smooth(y[order], lam, x=10.0 * order, max_gap=max_gap)
    assert_array_equal(np.isnan(shuffled.fitted), expected[order])


def test_max_gap_as_a_duration():
    x = np.datetime64("2020-01-01") + np.array([0, 1, 2, 3, 4, 5, 20, 21, 22])
    y = np.array([1, np.nan, np.nan, 2, 3, np.nan, 4, 2, np.nan])
    fit = mf.smooth(y, 1.0, x=x, max_gap=datetime.timedelta(days=3))
    assert_array_equal(np.flatnonzero(np.isnan(fit.fitted)), [5])


def test_max_gap_on_a_grid_fills_what_is_narrow_either_way():
    y = np.random.default_rng(0).random((10, 10))
    y[1] = y[4:7, 4:7] = np.nan
    expected = np.zeros((10, 10), bool)
    expected[4:7, 4:7] = True
    assert_array_equal(np.isnan(mf.smooth(y, 1.0, axis=(0, 1), max_gap=2).fitted), expected)


@pytest.mark.parametrize("bad", [-1, np.nan, "3", True, datetime.timedelta(1)])
def test_bad_max_gap(bad):
    with pytest.raises((TypeError, ValueError), match="max_gap"):
        mf.smooth([1.0, 2.0, 4.0], max_gap=bad)


def second_differences(n):
    return np.diff(np.eye(n), 2, axis=0)


@pytest.mark.parametrize(
    "model",
    [
        mf.Whittaker(40),
        mf.Penalized(second_differences(40).T @ second_differences(40)),
        mf.Whittaker(40, ar1=0.5),
    ],
    ids=repr,
)
def test_standard_errors_at_lam_zero_are_those_of_the_prior_given_the_data(model):
    y, gap = np.sin(np.arange(40) / 3), slice(15, 22)
    y[gap] = np.nan
    fit, root = model.fit(y, 0.0), second_differences(40)
    scale = np.sum((root @ fit.fitted) ** 2) / (33 - 2)
    expected = np.zeros(40)
    expected[gap] = np.sqrt(scale * np.linalg.inv(root[:, gap].T @ root[:, gap]).diagonal())
    if not getattr(model, "ar1", 0):
        # The noise variance is RSS / (n - df), whose limit weights the roughness differently.
        seen = ~np.isnan(y)
        cost = np.linalg.pinv(root[:, gap])
        left = root[:, seen] - root[:, gap] @ cost @ root[:, seen]
        penalty = left.T @ left
        expected *= np.sqrt(np.sum((penalty @ y[seen]) ** 2) / np.trace(penalty) / scale)
        assert_allclose(fit.stderr, expected, rtol=1e-4, atol=1e-4)
    assert_allclose(fit.stderr, model.fit(y, 1e-7).stderr, rtol=1e-3, atol=1e-4)


def test_prediction_band_adds_each_point_s_noise():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((50, 3)), rng.uniform(0.5, 4, 50)
    y = X[:, 0] + rng.standard_normal(50) / np.sqrt(weights)
    for model in mf.Ridge(X, weights=weights), mf.Whittaker(50, weights=weights):
        fit = model.fit(y, 2.0)
        reach = 1.6448536 * np.sqrt(fit.stderr**2 + fit.noise_var / weights)
        assert_allclose(
            fit.band(0.9, prediction=True), [fit.fitted - reach, fit.fitted + reach], 1e-5
        )


def test_prediction_band_covers_a_gap_in_a_curve_with_no_noise():
    truth = np.sin(np.arange(200) / 9)
    hidden = (np.arange(200) % 25 > 10) & (np.arange(200) % 25 < 17)
    fit = mf.smooth(np.where(hidden, np.nan, truth))
    lower, upper = fit.band(prediction=True)
    assert fit.lam == 0
    assert np.mean(((lower < truth) & (truth < upper))[hidden]) > 0.5


def test_prediction_band_covers_hidden_points():
    rng = np.random.default_rng(0)
    truth = np.sin(np.arange(200) / 9)[:, None] + 0.3 * rng.standard_normal((200, 60))
    hidden = rng.random(truth.shape) < 0.3
    fit = mf.smooth(da.from_array(np.where(hidden, np.nan, truth), (200, 30)), axis=0)
    lower, upper = da.compute(*fit.band(prediction=True))
    assert abs(np.mean(((lower < truth) & (truth < upper))[hidden]) - 0.95) < 0.015
