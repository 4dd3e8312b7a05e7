"""New rows meet their fit's levels, times and targets, in whatever form and number they come."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink import terms

LEVEL = np.arange(65) % 5  # one more row than are looked up singly
DAYS = pd.Series(pd.date_range("2024-03-29", periods=5)[LEVEL]).where(LEVEL > 0)
PARIS = DAYS.dt.tz_localize("Europe/Paris")
REPEATED = pd.Series(pd.date_range("2020-10-25", periods=5, freq="h", tz="Europe/Berlin")[LEVEL])
IDS = pd.Series(LEVEL + 2**60, dtype="Int64").where(LEVEL > 0)
WORDS = pd.Series(list("abcde") * 13).where(LEVEL > 0).astype("category")


def everywhere(column):
    return [column, pl.from_pandas(column), pa.chunked_array([pa.array(column)])]


FORMS = {
    "dates": [
        *everywhere(DAYS),
        pl.from_pandas(DAYS).dt.date(),
        pa.array(DAYS).cast(pa.date32()),
        DAYS.dt.date,
        DAYS.dt.to_period("D"),
    ],
    "zoned": [*everywhere(PARIS), PARIS.dt.tz_convert("UTC")],
    "a repeated hour": everywhere(REPEATED),
    "ordered": everywhere(WORDS.cat.reorder_categories(list("ecdb"), ordered=True)),
    "nanoseconds": everywhere(DAYS.dt.as_unit("ns") + pd.Timedelta(1, "ns")),
    "ids": [*everywhere(IDS), IDS.astype("category")],
    "words": everywhere(WORDS),
    "doses": [LEVEL / 10, pd.Series([Decimal(int(k)) / 10 for k in LEVEL])],
}


def both(fit, tmp_path):
    fit.save(tmp_path / "fit.mfs")
    return fit, mf.load(tmp_path / "fit.mfs")


@pytest.mark.parametrize("kind", FORMS)
def test_a_level_is_found_in_any_form_and_in_a_batch_of_any_size(kind, tmp_path):
    for column in FORMS[kind]:
        fit = mf.Additive({"g": column}, [terms.factor("g")]).fit(10.0 * LEVEL, 1e-6)
        for model in both(fit, tmp_path):
            for new in FORMS[kind]:
                for count in (64, 65):
                    found = model.predict({"g": new[:count]})
                    assert_allclose(found, 10 * LEVEL[:count], atol=1e-4)


@pytest.mark.parametrize("new", [DAYS, DAYS.astype(str), LEVEL])
def test_levels_of_another_kind_are_refused_though_the_missing_one_matches(new):
    fit = mf.Additive({"g": PARIS}, [terms.factor("g")]).fit(1.0 * LEVEL, 1.0)
    with pytest.raises(TypeError, match="convert it"):
        fit.predict({"g": new})


HOURS = pd.Series(pd.date_range("2013-07-01", periods=96, freq="h", tz="America/New_York"))
CURVES = {
    "spline": (mf.Spline, lambda new: new),
    "seasonal": (lambda x: mf.Seasonal(len(x), 24, x=x), lambda new: new),
    "additive": (lambda x: mf.Additive({"t": x}, [terms.smooth("t")]), lambda new: {"t": new}),
}


@pytest.mark.parametrize("name", CURVES)
def test_local_times_with_and_without_their_zone_are_not_mixed(name, tmp_path):
    (build, rows), naive = CURVES[name], HOURS.dt.tz_localize(None)
    y = np.sin(np.arange(96) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, 96)
    for model in both(fit := build(HOURS).fit(y), tmp_path):
        for new in (pl.from_pandas(HOURS), HOURS.dt.tz_convert("UTC"), HOURS.to_numpy("M8[s]")):
            assert_allclose(model.predict(rows(new)), fit.fitted, atol=1e-8)
        for new in (naive, pl.from_pandas(naive), [date(2013, 7, 2)]):
            with pytest.raises(TypeError, match="without a time zone"):
                model.predict(rows(new))
    with pytest.raises(TypeError, match="other than UTC"):
        build(naive).fit(y).predict(rows(HOURS))


def test_a_time_as_text_needs_its_zone_only_after_a_fit_in_local_time():
    y = np.arange(96.0)
    with pytest.raises(TypeError, match="without a time zone"):
        mf.Spline(HOURS).fit(y, 1.0).predict("2013-07-01 09:00")
    found = mf.Spline(HOURS.dt.tz_convert("UTC")).fit(y, 1.0).predict("2013-07-01 09:00")
    assert_allclose(found, 5)


@pytest.mark.parametrize("build", [mf.Ridge, mf.Additive])
def test_the_offsets_of_new_rows_pair_with_targets_by_name(build, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(60)})
    sizes = pd.DataFrame({"women": rng.uniform(90, 110, 60), "men": rng.uniform(9, 11, 60)})
    counts = pd.DataFrame({name: rng.poisson(sizes[name]) for name in ("men", "women")})
    fit = build(X).fit(counts, 1.0, family="poisson", offset=np.log(sizes))
    for model in both(fit, tmp_path):
        assert_allclose(model.predict(X, offset=np.log(sizes)), fit.fitted)


@pytest.mark.parametrize("days", [4, 30])
def test_the_offsets_of_a_cube_pair_by_dimension(days):
    rng, coords = np.random.default_rng(0), {"site": list("abcd"), "day": range(30)}
    sizes = xr.DataArray(rng.uniform(5, 500, (4, 30)), coords)
    counts, offset = sizes.copy(data=rng.poisson(sizes)), np.log(sizes)
    fit = mf.smooth(counts, 10.0, axis="day", family="poisson", offset=offset)
    found = fit.predict(np.arange(days), offset=offset[::-1, :days])
    assert_allclose(found, fit.fitted[:, :days])
    with pytest.raises(ValueError, match="not along 'site'"):
        fit.predict(np.arange(4), offset=offset[:, 0])


def test_an_offset_for_each_target_is_not_taken_for_one_for_each_row():
    rng = np.random.default_rng(0)
    counts, X = pd.DataFrame(rng.poisson(9, (3, 3)), columns=list("abc")), rng.random((3, 1))
    offset = pd.Series([0.0, 1, 2], list("cab"))
    with pytest.raises(ValueError, match="not along the targets"):
        mf.Ridge(X).fit(counts, 1.0, family="poisson", offset=offset)
    with pytest.raises(ValueError, match="not along the targets"):
        mf.Ridge(X).fit(counts, 1.0, family="poisson").predict(X, offset=offset)
    square = counts.set_axis(offset.index)  # as of flows between places
    found, plain = (
        mf.Ridge(X).fit(square, 1.0, family="poisson", offset=own).fitted
        for own in (offset, offset.to_numpy())
    )
    assert_allclose(found, plain)


def test_a_saved_surface_takes_a_plain_array():
    rng = np.random.default_rng(0)
    points = pd.DataFrame(rng.random((200, 2)), columns=["lon", "lat"])
    fit = mf.smooth(points.lon + rng.normal(size=200), 1.0, x=points)
    assert_allclose(fit.predictor().predict(points.to_numpy()), fit.fitted)


CALENDARS = {
    "month starts": pd.date_range("2001", periods=72, freq="MS"),
    "month ends": pd.date_range("2001-03", periods=72, freq="ME"),
    "mid-months": pd.date_range("2001", periods=72, freq="MS") + pd.Timedelta(days=14),
    "quarters": pd.date_range("2001", periods=72, freq="QE"),
    "years": pd.date_range("1950", periods=72, freq="YS"),
    "30 days": pd.date_range("2001", periods=72, freq="30D"),
    "local days": pd.date_range(end="2024-04-20", periods=72, tz="Europe/Paris"),
    "days before a change": pd.date_range(end="2024-04-05", periods=72, tz="Europe/Paris"),
    "quarters as months": pd.period_range("2001-01", periods=216, freq="M")[::3],
    "weeks as days": pd.date_range("2001", periods=72, freq="W").to_period("D"),
    "UTC days": pd.date_range(end="2024-04-05", periods=272, tz="UTC").tz_convert("Europe/Paris"),
    "even days": pd.date_range(end="2024-04-20", periods=72, freq="24h", tz="Europe/Paris"),
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("absent", [[], [-17]])
def test_a_forecast_keeps_to_the_calendar(name, absent):
    dates, noise = CALENDARS[name], np.random.default_rng(0).normal(size=len(CALENDARS[name]) - 12)
    y = pd.Series(noise, dates[:-12].tolist())
    ahead = mf.smooth(y.drop(dates[absent]), period=4).forecast(12)
    assert ahead.index.tolist() == dates[-12:].tolist()


@pytest.mark.parametrize(
    ("dates", "absent"),
    [
        (pd.bdate_range("2023-10-02", periods=72), [55]),
        (pd.date_range("2001", periods=72, freq="SMS"), []),
        (pd.date_range("2020", periods=72, freq="SME"), []),
        (
            pd.date_range("2020", periods=72, freq="W-FRI") - pd.to_timedelta(np.eye(72)[55], "D"),
            [],
        ),
        (pd.DatetimeIndex([f"{y}-{m}-1" for y in range(2000, 2018) for m in range(6, 10)]), []),
    ],
)
def test_a_forecast_by_rows_skips_the_dates_that_the_series_does(dates, absent):
    y = pd.Series(np.random.default_rng(0).normal(size=60), dates[:60].tolist()).drop(dates[absent])
    assert mf.smooth(y, period=4).forecast(12).index.tolist() == dates[60:].tolist()


@pytest.mark.parametrize(("absent", "days_out"), [(5, 0), (115, 3)])
def test_a_forecast_by_half_months_does_not_drift_for_an_absent_row(absent, days_out):
    dates = pd.date_range("2015", periods=168, freq="SMS")
    y = pd.Series(np.random.default_rng(0).normal(size=120), dates[:120]).drop(dates[absent])
    ahead = mf.smooth(y, period=24).forecast(48).index
    assert np.abs((ahead - dates[120:]).days).max() <= days_out


def test_periods_of_another_length_are_not_taken_for_their_first_month():
    months = pd.Series(pd.period_range("2024-01", periods=12, freq="M"))
    fit = mf.Additive({"g": months}, [terms.factor("g")]).fit(np.arange(12.0), 1.0)
    with pytest.raises(TypeError, match="convert it"):
        fit.predict({"g": months.dt.asfreq("Q")})


@pytest.mark.parametrize("form", [pd.Series, pl.from_pandas, list, lambda s: xr.DataArray(s.array)])
def test_a_missing_first_time_does_not_hide_the_zone(form):
    times, weights = form(HOURS.where(HOURS.index > 0)), 1.0 * (HOURS.index > 0)
    fit = mf.Additive({"t": times}, [terms.linear("t")], weights=weights).fit(np.arange(96.0))
    assert_allclose(fit.predict({"t": HOURS[5:7]}), [5, 6])
    with pytest.raises(TypeError, match="without a time zone"):
        fit.predict({"t": HOURS.dt.tz_localize(None)})


def test_first_mondays_keep_their_phase_past_an_absent_month():
    dates = pd.date_range("2000", periods=84, freq="WOM-1MON").delete(75)
    y = pd.Series(5.0 * (dates.month == 12) + np.random.default_rng(0).normal(0, 0.1, 83), dates)
    ahead = mf.smooth(y, period=12).forecast(12)
    assert_allclose(ahead, 5.0 * (ahead.index.month == 12), atol=0.3)


def test_a_forecast_after_a_holiday_aligns_with_other_series():
    dates = pd.bdate_range("2020", periods=140).delete(-3)
    y = pd.Series(np.random.default_rng(0).normal(size=139), dates)
    ahead = mf.smooth(y, period=5).forecast(5)
    assert (ahead - ahead[:3]).isna().sum() == 2


def test_levels_that_are_spans_of_time_are_saved(tmp_path):
    table = pd.DataFrame({"g": pd.cut(pd.date_range("2020", periods=60), 3)})
    fit = mf.Additive(table).fit(np.arange(60.0), 1.0)
    for model in both(fit, tmp_path):
        assert_allclose(model.predict(table), fit.fitted)
