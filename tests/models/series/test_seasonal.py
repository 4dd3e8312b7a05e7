"""Seasonal models at given lams, against dense algebra; and their interface."""

import datetime
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink.parallel import threads
from mfshrink.structures.seasonal import system
from scaling.differential.process import Process
from scaling.differential.seasons import plain_errors


def monthly(count=None, n=96, seed=0):
    rng, t = np.random.default_rng(seed), np.arange(n)
    signal = 0.02 * t + np.sin(2 * np.pi * t / 12) + 0.5 * np.cos(4 * np.pi * t / 12)
    return signal + 0.2 * rng.standard_normal(n if count is None else (count, n))


@pytest.mark.parametrize(
    ("seed", "periods"), [*enumerate([(2,), (12,), (7, 12.5), (24, 6), (4, 6, 30.4)])]
)
@plain_errors()
def test_every_result_is_that_of_the_gaussian_process(seed, periods, monkeypatch):
    if seed % 2:  # as for a long series, whose gains are not kept
        monkeypatch.setattr(system, "_KEPT_GAINS", 0)
        monkeypatch.setattr(system, "PIECE_GAINS", 400)
    rng, n, ahead = np.random.default_rng(seed), 95 + seed, 40
    y, weights = rng.normal(size=n).cumsum(), rng.lognormal(size=n) * (rng.random(n) < 0.7)
    model = mf.Seasonal(n, periods, weights=weights)
    shapes = {"trend": 4} | {p: (3, len(numbers)) for p, numbers in model.harmonics.items()}
    lams = {
        name: np.where(rng.random(shape) < 0.3, np.inf, 10 ** rng.uniform(0, 3, shape))
        for name, shape in shapes.items()
    }
    lams["growth"] = 0.01 * (seed % 3)
    fit, process = model.fit(y, lams), Process(lams, weights, ahead)
    (A, variance), noise_var = process.posterior(), process.reml(y)[0]
    close = {"rtol": 1e-6, "atol": 1e-8}
    assert_allclose(fit.fitted, A[:n] @ y, **close)
    assert_allclose(fit.noise_var, noise_var * (1 + process.correlated), **close)
    assert_allclose(fit.stderr**2, variance[:n] * noise_var, **close)
    assert_allclose(model.smoother(lams).T @ y, A[:n].T @ y, **close)
    assert_allclose(mf.leverage(fit.smoother).value, A.diagonal(), **close)
    assert_allclose(fit.residuals**2 @ weights, fit.deviance, **close)
    symmetric = fit.smoother.spectral_form()
    if symmetric is not None:
        values = np.linalg.eigvalsh(symmetric.operator @ np.eye(n))
        assert_allclose(values, np.sort(np.linalg.eigvals(A[:n]).real), atol=1e-6)
    without = Process(lams, weights * (np.arange(n) != 50)).posterior()[0]
    assert_allclose(fit.loo_residuals[50], y[50] - without[50] @ y, **close)
    other = lams | {"trend": np.array([5.0, 7, 9, 11]), "growth": 0.02}
    change = Process(other, weights).reml(y)[1] - process.reml(y)[1]
    assert_allclose(model.fit(y, other).score - fit.score, change, atol=1e-5)

    values, stderr = fit.forecast(ahead, return_stderr=True)
    noise = process.scale[n:] ** 2 * np.mean(1 / weights[weights > 0][-int(2 * max(periods)) :])
    assert_allclose(values, A[n:] @ y, **close)
    widening = (fit.band()[1] - fit.fitted)[0] / fit.stderr[0] / 1.959964
    assert_allclose(stderr**2, (variance[n:] + noise) * noise_var * widening**2, **close)
    values, stderr = fit.predict(np.arange(n + ahead), return_stderr=True)
    assert_allclose([values, stderr**2], [A @ y, variance * noise_var], **close)

    assert list(fit.components) == ["trend", *periods]
    for name, component in fit.components.items():
        A, variance = process.posterior(name)
        assert_allclose(component, A[:n] @ y, **close)
        assert_allclose(fit.component_df[name].value, np.trace(A), **close)
        assert_allclose(fit.component_stderr[name] ** 2, variance[:n] * noise_var, **close)
        reach = fit.band(component=name)[1] - component
        assert (np.abs(reach - 2.05 * fit.component_stderr[name]) <= 0.05 * reach + 1e-12).all()


@plain_errors()
def test_a_long_gap_keeps_its_values_and_standard_errors():
    y = np.sin(np.arange(2400) / 50)
    y[200:2200] = np.nan
    none = np.full((3, 6), np.inf)
    fit, plain = mf.Seasonal(2400, 12).fit(y, {"trend": 1e6, 12: none}), mf.smooth(y, 1e6)
    assert_allclose(fit.fitted, plain.fitted, atol=1e-7)
    ratios = fit.stderr / plain.stderr * np.sqrt(plain.noise_var / fit.noise_var)
    assert_allclose(ratios, 1, rtol=1e-2)


def test_numbers_fix_some_lams():
    y = monthly() * np.linspace(1, 2, 96)
    fit = mf.smooth(y, {"trend": 1600, 12: np.inf, "growth": 0}, period=12)
    assert_allclose(fit.lam["trend"][:2], [1600, np.inf])
    assert_allclose(fit.components[12][12:], fit.components[12][:-12], atol=1e-9)
    assert mf.smooth(y, period=12, df=20).df.value == pytest.approx(20, rel=1e-4)
    halved = mf.smooth(y, period=12, cutoff=40).lam["trend"][0]
    assert halved == pytest.approx(mf.smooth(y, cutoff=40).lam)


@pytest.mark.parametrize(
    ("index", "period"),
    [
        (pd.date_range("2001-01-01", periods=108, freq="MS"), datetime.timedelta(days=365)),
        (pd.date_range("2001-03-24", periods=108, freq="h", tz="CET"), pd.Timedelta("12h")),
        (pd.date_range("2001-01-01", periods=108, freq="D"), np.timedelta64(12, "D")),
        (pd.DatetimeIndex(pd.date_range("2001-01-01", periods=108, freq="QE").values), 12),
        (pd.period_range("2001-01", periods=108, freq="M"), 12),
        (pd.Index(np.arange(108) * 5 + 100), 12),
        (pd.Index(pd.date_range("2001-01-01", periods=108).date), datetime.timedelta(12)),
        (pd.date_range("2001-01-01", periods=108, freq="QS"), datetime.timedelta(3 * 365)),
    ],
)
def test_labels_are_kept_and_continued(index, period):
    y, lam = pd.Series(monthly(), index[:96], name="sales"), 300
    fit, plain = mf.smooth(y, lam, period=period), mf.smooth(y.to_numpy(), lam, period=12)
    for found, expected, rows in [
        (fit.components[period], plain.components[12], index[:96]),
        (fit.forecast(12), plain.forecast(12), index[96:]),
    ]:
        assert found.name == "sales" and list(found.index) == list(rows)
        assert_allclose(found, expected)


def test_a_forecast_is_labelled_by_the_steps_that_it_takes():
    y = pd.Series(monthly(), pd.bdate_range("2020-01-01", periods=96))
    fit = mf.smooth(y, 300, period=pd.Timedelta("7D"))
    assert_allclose(future := fit.forecast(9), fit.predict(future.index))
    backwards = mf.smooth(y[::-1], 300, period=5)
    assert list(backwards.forecast(2).index) == [96, 97] and "order" in backwards.remarks[0]
    with pytest.raises(ValueError, match="could count rows or steps"):
        mf.smooth(y, 300, x=y.index, period=5)


@pytest.mark.parametrize(("absent", "goes_by_dates"), [(1, True), (23, True), (24, False)])
def test_a_count_goes_by_the_dates_if_a_stray_few_are_absent(absent, goes_by_dates):
    y = pd.Series(monthly(), pd.date_range("2001-01-01", periods=96, freq="MS"))
    y.iloc[30 : 30 + absent] = np.nan
    fit, rows = mf.smooth(y.dropna(), 300, period=12), y if goes_by_dates else y.dropna()
    assert_allclose(fit.fitted, mf.smooth(rows.to_numpy(), 300, period=12).fitted[rows == rows])
    assert bool(fit.remarks) != goes_by_dates


def test_components_scale_with_y():
    usual, tiny = (mf.smooth(unit * monthly(), 300, period=12) for unit in (1, 1e-100))
    assert_allclose(tiny.components[12] * 1e100, usual.components[12], atol=1e-9)


def test_two_periods_may_fall_short_by_part_of_a_step():
    wave = np.sin(2 * np.pi * np.arange(110) / 52.18)
    assert_allclose(mf.smooth(wave[:104], period=52.18).forecast(6), wave[104:], atol=1e-3)


@pytest.mark.parametrize(
    ("enough", "too_few"), [([0, 5, 9, 17], [0, 5, 9, 16]), ([0, 5, 9, 23], [0, 9, 23])]
)
def test_four_points_over_one_and_a_half_periods_are_the_least(enough, too_few):
    y, t = monthly(n=24), np.arange(24)
    assert mf.Seasonal(24, 12, weights=np.isin(t, enough)).fit(y).df.value > 1.99
    with pytest.raises(ValueError, match="too few observed"):
        mf.Seasonal(24, 12, weights=np.isin(t, too_few)).fit(y)


def test_times_may_skip_100_steps_for_each_row():
    assert mf.Seasonal(5, 12, x=[0, 1, 2, 3, 500]).shape == (5,)
    with pytest.raises(ValueError, match="evenly spaced"):
        mf.Seasonal(5, 12, x=[0, 1, 2, 3, 501])


def test_a_robust_fit_keeps_an_exact_peak():
    y = 1.0 * (np.arange(48) % 12 == 5)
    assert_allclose(mf.smooth(y, period=12, robust=True).fitted, y, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_absent_rows_are_gaps():
    y = pd.Series(monthly(), pd.date_range("2020-01-01", periods=96, freq="2h"))
    y.iloc[[3, 4, 40, 77]] = np.nan
    day = pd.Timedelta("1D")
    whole, short = mf.smooth(y, period=day), y.dropna().sample(frac=1, random_state=0)
    fit = mf.smooth(short, period=day)
    assert_allclose(fit.fitted, whole.fitted[short.index])
    pd.testing.assert_series_equal(fit.forecast(5), whole.forecast(5), check_freq=False)
    assert_allclose(fit.predict(y.index[[3, 40]]), whole.fitted.iloc[[3, 40]])
    assert not whole.remarks


@pytest.mark.parametrize("per_target", [False, True])
def test_many_series_in_memory_and_in_chunks(per_target):
    values = monthly(6).reshape(2, 3, 96) * np.arange(1, 4)[:, None]
    values[0, 1, 20:30] = values[1, 2, 15:] = np.nan
    time = pd.date_range("2001-01-01", periods=96, freq="MS")
    y = xr.DataArray(values, {"time": time}, ("a", "b", "time")).transpose("a", "time", "b")
    options = {"period": 12, "axis": "time"}
    fit = mf.smooth(y, per_target=per_target, **options)
    lazy = mf.smooth(y.chunk({"a": 1, "b": 2}), per_target=per_target, **options)
    assert fit.empty.tolist() == [[False] * 3, [False, False, True]]
    assert isinstance(lazy.components[12].data, da.Array)
    assert fit.forecast(3).dims == y.dims and fit.forecast(3).time[0] == np.datetime64("2009-01")

    def results(f):
        arrays = f.components["trend"], f.band(component=12)[0], *f.forecast(3, True)
        return [
            *(a.data for a in arrays),
            f.lam[12],
            getattr(df := f.component_df[12], "value", df),
        ]

    for found, expected in zip(da.compute(*results(lazy)), results(fit), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-7)
    assert_allclose(mf.smooth(y, fit.lam, **options).fitted, fit.fitted)
    alone = mf.smooth(values[0, 1], None if per_target else fit.lam, period=12)
    assert_allclose(fit.components[12][0, :, 1], alone.components[12], atol=1e-7)


@pytest.mark.parametrize("shape", [(1, 6000), (3, 4096), (400, 200)])
def test_threads_change_nothing(shape, monkeypatch):
    if shape[0] == 1:  # as for a very long series
        monkeypatch.setattr(system, "_KEPT_GAINS", 0)
        monkeypatch.setattr(system, "PIECE_GAINS", 4000)
    monkeypatch.setattr(threads, "_HANDOVER", 100)
    y, found = monthly(*shape), []
    y[np.arange(3) % len(y) if len(y) < 4 else slice(None), [5, 50, 150]] = np.nan
    for count in 1, 3:
        with threads.thread_limit(count):
            fit = mf.smooth(y, 300, period=12, axis=1)
            found.append([fit.fitted, fit.stderr, fit.component_stderr[12]])
    assert_allclose(*found, rtol=1e-9, atol=1e-12)
    assert_allclose(fit.fitted[-1], mf.smooth(y[-1], 300, period=12).fitted, atol=1e-9)


def test_a_period_has_at_most_512_harmonics():
    assert [mf.Seasonal(2100, p).harmonics[p].max() for p in (1022, 1024, 1026)] == [511, 512, 512]


def test_a_fit_pickles_and_leaves_long_gaps_alone():
    y = monthly()
    y[10:12] = y[40:50] = np.nan
    fit = pickle.loads(pickle.dumps(mf.smooth(y, period=12, max_gap=5)))
    assert np.flatnonzero(np.isnan(fit.fitted)).tolist() == list(range(40, 50))
    assert_allclose(sum(fit.components.values()), fit.fitted)
    assert mf.spectrum(fit.smoother).mean() == pytest.approx(fit.df.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 48.5}, "two periods"),
        ({"period": 1}, "at least 2 steps"),
        ({"period": np.nan}, "a period must lie"),
        ({"period": "12"}, "a period must be a number"),
        ({"period": ()}, "one or more periods"),
        ({"period": (12, 12.0)}, "all different"),
        ({"period": (12, 12.01)}, "cannot tell"),
        ({"period": datetime.timedelta(1)}, "holds dates"),
        ({"period": 12, "x": np.arange(96) ** 1.1}, "evenly spaced"),
        ({"period": 12, "x": np.arange(96) // 2}, "distinct times"),
        ({"period": 12, "weights": np.arange(96) < 15}, "too few observed"),
        ({"period": 12, "ar1": "auto"}, "always allowed"),
        ({"period": 12, "criterion": "gcv"}, "only REML"),
        ({"period": 12, "family": "poisson"}, "no family"),
        ({"period": 12, "lam": {7: 1}}, "components are"),
        ({"period": 12, "lam": {12: [1, 2]}}, "shape"),
        ({"period": 12, "lam": {"trend": -1}}, "positive"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mf.smooth(monthly(), **options)
