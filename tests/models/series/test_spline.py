import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

import mfshrink as mf

CRITERIA = ["reml", "gcv", "loo", "aicc"]


def scattered(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.permutation(np.arange(n) + rng.uniform(-0.4, 0.4, n)) / n
    return x, np.sin(8 * x) + 0.2 * rng.standard_normal(n), rng.uniform(0.5, 2, n)


@pytest.mark.parametrize("criterion", ["reml", "gcv", "aicc"])
@pytest.mark.parametrize("copies", [1, 10, 100])
def test_repeated_records_do_not_force_interpolation(criterion, copies):
    x, y, weights = scattered(100)
    y[3] = np.nan
    rows = np.r_[np.arange(100), np.arange(copies)]
    merged = mf.Spline(x, weights=weights * np.bincount(rows)).fit(y, criterion=criterion)
    fit = mf.Spline(x[rows], weights=weights[rows]).fit(y[rows], criterion=criterion)
    assert fit.lam == pytest.approx(merged.lam, rel=1e-2)
    assert fit.df.value < 25


def test_everything_matches_dense_algebra(ref):
    x, y, weights = scattered(30)
    y[[3, np.argmin(x)]], weights[7] = np.nan, 0
    exact = ref.dense_fit(y, 1e-3, ref.spline_penalty(x), 2, weights)
    ref.assert_same_fit(mf.Spline(x, weights=weights), y, 1e-3, exact, CRITERIA)


def test_curve_and_derivatives_agree_with_scipy():
    x, y, weights = scattered(40)
    order = np.argsort(x)
    theirs = make_smoothing_spline(x[order], y[order], weights[order], lam=1e-4)
    fit = mf.Spline(x, weights=weights).fit(y, 1e-4)
    new = np.r_[np.linspace(x.min(), x.max(), 97), x]
    for deriv in range(3):
        assert_allclose(fit.predict(new, deriv), theirs(new, deriv), atol=1e-7)
    for end, step in (x.min(), -3), (x.max(), 3):
        assert_allclose(fit.predict([end + step]), theirs(end) + step * theirs(end, 1))
        assert fit.predict([end + step], deriv=2) == 0


def test_gcv_agrees_with_scipy():
    x, y, _ = scattered(60)
    order = np.argsort(x)
    theirs = make_smoothing_spline(20 * x[order], y[order])
    assert_allclose(mf.smooth(y, x=x, criterion="gcv").fitted, theirs(20 * x), atol=1e-4)


def test_standard_errors_at_new_points_are_those_of_gaps(ref):
    x, y, weights = scattered(25)
    new = np.array([0.505, -0.2, 1.3, 0.111])
    values, stderr = mf.Spline(x, weights=weights).fit(y, 1e-3).predict(new, return_stderr=True)
    padded, penalty = np.r_[y, np.full(4, np.nan)], ref.spline_penalty(np.r_[x, new])
    exact = ref.dense_fit(padded, 1e-3, penalty, 2, np.r_[weights, np.ones(4)])
    assert_allclose(values, exact.fitted[25:])
    assert_allclose(stderr, exact.stderr[25:])


AWKWARD = {
    "ties": np.random.default_rng(0).integers(0, 12, 60) * 1.0,
    "spacings of 1e-14": (np.linspace(0, 1, 12)[:, None] + 1e-14 * np.arange(5)).ravel(),
    "twenty ones": np.r_[np.ones(20), 2, 3, 4],
    "sixteen decades": 10 ** np.random.default_rng(0).uniform(-8, 8, 60),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("lam", [1e-20, 1e-4, 1.0, 1e14])
def test_awkward_x_is_exact(ref, name, lam):
    rng = np.random.default_rng(1)
    x = rng.permutation(AWKWARD[name])
    y, weights = rng.standard_normal(len(x)), 10 ** rng.uniform(-8, 8, len(x))
    fit = mf.Spline(x, weights=weights).fit(y, lam)
    assert_allclose(fit.fitted, ref.precise_spline(x, y, lam, weights), rtol=1e-10, atol=1e-11)
    assert_allclose(fit.predict(x), fit.fitted, rtol=1e-10, atol=1e-11)


def test_ties_have_the_criteria_of_all_the_points(ref):
    rng = np.random.default_rng(0)
    index = rng.permutation(np.arange(30) % 10)
    y = np.sin(index) + 0.2 * rng.standard_normal(30)
    penalty = ref.spline_penalty(np.arange(10.0))
    exact = ref.dense_fit(y, 0.5, penalty, 2, basis=np.eye(10)[index])
    ref.assert_same_fit(mf.Spline(index), y, 0.5, exact, CRITERIA)


@pytest.mark.parametrize("lam", [1e14, np.inf])
def test_huge_lam_gives_the_weighted_line(lam):
    x, y, weights = scattered(60)
    line = np.polyval(np.polyfit(x, y, 1, w=np.sqrt(weights)), x)
    assert_allclose(mf.Spline(x, weights=weights).fit(y, lam).fitted, line, atol=1e-12)


@pytest.mark.parametrize("model", [mf.Spline, mf.PSpline])
@pytest.mark.parametrize("criterion", ["reml", "gcv"])
def test_automatic_fit_ignores_the_units_of_x_and_y(model, criterion):
    x, y, _ = scattered(40)
    seconds = np.rint(x * 1e6).astype(np.int64)
    times = np.datetime64("2024-01-01", "ns") + seconds.astype("m8[s]")
    expected = model(seconds).fit(y, criterion=criterion).fitted
    for other in seconds * 1e-12, seconds * 1e6, times, times.view(np.int64), times - times[0]:
        assert_allclose(model(other).fit(y, criterion=criterion).fitted, expected, atol=1e-6)
    assert_allclose(
        model(seconds).fit(y + 1e9, criterion=criterion).fitted - 1e9, expected, atol=1e-4
    )


def test_times_count_in_days_in_every_form():
    times = pd.date_range("2024-03-25", periods=20, freq="12h", tz="Europe/Paris")
    y = np.sin(np.arange(20.0))
    expected = mf.Spline(np.arange(20) / 2).fit(y, 0.1)
    for x in times, pd.Series(times), list(times.to_pydatetime()):
        fit = mf.Spline(x).fit(y, 0.1)
        assert_allclose(fit.fitted, expected.fitted)
        assert_allclose(fit.predict(times[3], 1), expected.predict(1.5, 1))
    by_duration = fit.model.fit(y, cutoff=datetime.timedelta(days=3))
    assert by_duration.lam == pytest.approx(expected.model.fit(y, cutoff=3).lam)
    months = mf.Spline(pd.period_range("2024-01", periods=3, freq="M")).fit([0, 31, 60], 1)
    assert_allclose(months.predict("2024-01-11"), 10)
    with pytest.raises(TypeError, match="must be dates"):
        fit.predict([1.0])


def test_cutoff_halves_that_period():
    x = np.arange(-150, 151) / 10
    assert mf.smooth(np.cos(np.pi * x), x=x, cutoff=2).fitted[150] == pytest.approx(0.5, abs=1e-4)


def test_penalty_weights_stiffen_or_cut_intervals():
    x, y, _ = scattered(40)
    left, penalty = x < np.sort(x)[20], np.r_[np.ones(19), 0, np.full(19, 50.0)]
    fit = mf.Spline(x, penalty=penalty).fit(y, 1e-4)
    for side, lam, new in (left, 1e-4, [0.2]), (~left, 5e-3, [0.8]):
        alone = mf.Spline(x[side]).fit(y[side], lam)
        assert_allclose(fit.fitted[side], alone.fitted)
        assert_allclose(fit.predict(new, 2), alone.predict(new, 2))
        stderrs = [f.predict(new, return_stderr=True)[1] / f.noise_var**0.5 for f in (fit, alone)]
        assert_allclose(*stderrs)


def test_one_sided_follows_the_order_of_x(ref):
    x, y, _ = scattered(15)
    found = mf.smooth(y, 1e-3, x=x).one_sided
    for i in np.argsort(x)[2:]:
        past = x <= x[i]
        exact = ref.precise_spline(x[past], y[past], 1e-3)[np.argmax(x[past])]
        assert found[i] == pytest.approx(exact)


def test_two_points_give_their_line():
    assert_allclose(mf.Spline([2, 0]).fit([5, 1]).predict([1, 4]), [3, 9])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([1], [1], "at least 2 distinct points"),
        ([1, 1, 1], [1, 2, 3], "at least 2 distinct points"),
        ([1, 1, 2], [1, 2, np.nan], "at 1 distinct points"),
        ([1, np.nan, 2], [1, 2, 3], "x must be finite.*index 1"),
        (np.ma.array([1, 5, 2], mask=[0, 1, 0]), [1, 2, 3], "x must be finite.*index 1"),
        (np.array(["2024-01-01", "NaT"], "M8[D]"), [1, 2], "missing time at index 1"),
        ([[1, 2]], [1, 2], "x must be a non-empty vector"),
        ([1, 2, 3], [1, 2], "y must have shape"),
        (pd.Series([1, 2, 3]), pd.Series([1, 2, 4], [2, 1, 0]), "in another order"),
    ],
)
def test_bad_input_is_explained(x, y, message):
    with pytest.raises(ValueError, match=message):
        mf.Spline(x).fit(y)
