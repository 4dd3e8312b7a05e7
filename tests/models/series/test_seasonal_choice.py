"""What a seasonal model chooses from the data, against known signals and dense likelihoods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from statsmodels.datasets import co2
from statsmodels.tsa.seasonal import STL

import mfshrink as mf
from mfshrink.structures.seasonal.periodogram import Periodogram
from mfshrink.structures.seasonal.sources import Sources
from mfshrink.structures.seasonal.stretches import Stretch, _Likelihood
from mfshrink.structures.seasonal.whittle import Mixture
from scaling.differential.process import Process


def rms(errors):
    return np.sqrt(np.nanmean(np.square(errors)))


def wave(t, period, number=1):
    return np.sin(2 * np.pi * number * t / period + number)


def noise(shape, size=0.3, seed=0):
    return size * np.random.default_rng(seed).standard_normal(shape)


def hourly(n):
    t = np.arange(n)
    daily = (1 + 0.5 * wave(t, 8766)) * (wave(t, 24) + 0.4 * wave(t, 24, 2))
    return {"trend": np.sin(t / 5000), 24: daily, 168: (0.5 + 0.3 * t / n) * wave(t, 168)}


def test_the_score_is_the_slope_of_the_dense_likelihood():
    rng, n, growth = np.random.default_rng(0), 60, 0.01
    sources, y = Sources(n, [5.5]), rng.normal(size=n).cumsum()
    weights = rng.lognormal(size=n) * (rng.random(n) < 0.8)
    patterns, amounts = rng.lognormal(-4, 1, (4, sources.size)), rng.lognormal(size=4)

    def dense(amounts):
        lams = amounts[0] / (amounts @ patterns)
        process = Process(
            {"trend": lams[:4], 5.5: lams[4:].reshape(3, -1), "growth": growth}, weights
        )
        (scale, value), left = process.reml(y), np.count_nonzero(weights) - 2
        return value + left * (np.log(amounts[0] / (scale * left)) + scale / amounts[0])

    score = _Likelihood(sources, Mixture(patterns, amounts), growth).score(
        Stretch(0, y, weights), amounts
    )
    slopes = [(dense(amounts / e) - dense(amounts * e)) / 2e-4 for e in np.exp(1e-4 * np.eye(4))]
    assert_allclose(score.gradient, slopes, rtol=1e-4)


@pytest.mark.parametrize(("n", "periods"), [(60, [12]), (131, [7, 30.4]), (1500, [12])])
def test_the_periodogram_of_white_noise_is_flat_beside_strong_seasons(n, periods):
    y = noise((300, n), 1) + 50 * wave(np.arange(n), periods[-1]) + np.arange(n)
    gram = Periodogram(Sources(n, periods), y)
    between = slice(gram.lines.start)
    power = gram.power[between] * np.mean(gram.scales**2)
    assert np.average(power, weights=gram.counts[between]) == pytest.approx(1, rel=0.08)
    assert power.max() < 2.5


@pytest.mark.parametrize(
    ("n", "missing", "most"), [(100_000, 0, 0.031), (600_000, 0, 0.028), (30_000, 0.5, 0.045)]
)
def test_drifting_seasons_are_recovered(n, missing, most):
    parts = hourly(n)
    y = sum(parts.values()) + noise(n)
    y[np.random.default_rng(1).random(n) < missing] = np.nan
    fit = mf.smooth(y, period=(24, 168, 37.3))
    assert rms(fit.fitted - sum(parts.values())) < most
    assert all(rms(fit.components[name] - part) < most for name, part in parts.items())
    assert rms(fit.components[37.3]) < 0.005
    assert fit.noise_var == pytest.approx(0.09, rel=0.03)


def test_an_absent_period_of_a_short_series_is_left_out():
    fit = mf.smooth(
        noise((120, 6)) + np.sin(np.arange(120) / 30)[:, None], period=12, axis=0, per_target=True
    )
    assert not fit.components[12].any()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_series_without_noise_is_continued_exactly(offset):
    t = np.arange(130)
    signal = offset + 0.1 * t + wave(t, 12.5) + 0.3 * wave(t, 12.5, 4)
    fit = mf.smooth(np.where((t > 40) & (t < 70), np.nan, signal)[:100], period=12.5)
    assert_allclose(np.append(fit.fitted, fit.forecast(30)), signal, rtol=0, atol=1e-6)
    assert not mf.smooth(np.zeros(30), period=4).fitted.any()


def test_weights_of_any_range_leave_an_exact_season_exact():
    rng = np.random.default_rng(0)
    y = np.resize(rng.normal(size=12), 240)
    fit = mf.smooth(y, period=12, weights=10 ** rng.uniform(-12, 12, 240))
    assert_allclose(np.append(fit.fitted, fit.forecast(12)), np.resize(y, 252), atol=1e-6)


def test_a_sharp_shape_keeps_its_edge():
    t = np.arange(3000)
    y = t % 100 / 50 + noise(3000, 0.05)
    y[np.random.default_rng(1).random(3000) < 0.3] = np.nan
    assert np.abs(mf.smooth(y, period=100).fitted - t % 100 / 50).max() < 0.06


@pytest.mark.parametrize("period", [5.12, 30.4])
def test_a_fractional_period_shows_detail_finer_than_a_step(period):
    t = np.arange(2000)
    signal = wave(t, period) + wave(t, period, int(0.7 * period)) + wave(t, period, int(period) + 2)
    fit = mf.smooth(signal[:1900] + noise(1900, 0.1), period=period)
    assert rms(np.append(fit.fitted, fit.forecast(100)) - signal) < 0.02


def test_two_cycles_are_told_from_correlated_noise():
    t = np.arange(800)
    season = wave(t, 365.25) + 0.4 * wave(t, 365.25, 2)
    y = season + t / 1000 + lfilter([0.6], [1, -0.8], noise(800, seed=3))
    fit = mf.smooth(y, period=365.25)
    assert (
        rms(fit.components[365.25] - season) < 0.12
        and rms(fit.components["trend"] - t / 1000) < 0.12
    )


@pytest.mark.parametrize("kind", ["white", "correlated", "growing"])
def test_bands_cover_gaps_and_the_future(kind):
    t, errors, inside = np.arange(132)[:, None], noise((132, 12)), []
    y = (
        0.02 * t
        + wave(t, 12)
        + (lfilter([0.6], [1, -0.8], errors, axis=0) if kind == "correlated" else errors)
    )
    y = (y + 5) * np.exp(t / 60) if kind == "growing" else y
    hidden = np.random.default_rng(1).random((120, 12)) < 0.2
    fit = mf.smooth(np.where(hidden, np.nan, y[:120]), period=12, axis=0, per_target=True)
    (low, high), (values, stderr) = fit.band(prediction=True), fit.forecast(12, True)
    inside = ((low < y[:120]) & (y[:120] < high))[hidden], np.abs(y[120:] - values) < 1.96 * stderr
    assert all(0.89 < each.mean() <= 0.995 for each in inside)
    assert (np.mean(fit.lam.get("growth", 0)) > 0.01) == (kind == "growing")


def test_correlated_noise_stays_out_of_the_trend_and_is_carried_into_gaps():
    t, errors = np.arange(1500), lfilter([0.45], [1, -0.9], noise(1500, 1))
    y = t / 1000 + 3 * wave(t, 100) + errors
    fit = mf.smooth(np.where(gaps := t % 23 == 7, np.nan, y), period=100)
    assert (
        rms(fit.components["trend"] - t / 1000) < 0.3
        and rms(np.diff(fit.components["trend"])) < 0.02
    )
    assert rms((fit.fitted - y)[gaps]) < 0.45 and fit.noise_var == pytest.approx(1, rel=0.3)
    assert_allclose(sum(fit.components.values()), fit.fitted)


@pytest.mark.parametrize("phases", [1, 2, 12, 23])
def test_phases_that_are_never_seen_are_in_doubt(phases):
    t = np.arange(504)
    signal, seen = 2 * wave(t, 24) + wave(t, 24, 2), t[:480] % 24 < phases
    fit = mf.smooth(np.where(seen, signal[:480] + noise(480), np.nan), period=24)
    values, stderr = fit.predict(t, return_stderr=True)
    assert (np.abs(values - signal) < 3 * stderr)[t % 24 >= phases].all() and stderr[:480][
        seen
    ].max() < 0.3
    assert phases not in (1, 23) or fit.counts["unfilled"] == (460 if phases == 1 else 0)


@pytest.mark.parametrize("decay", [0.98, 0.9])
def test_weights_that_discount_the_past_do_not_make_it_interpolate(decay):
    t = np.arange(240)
    fit = mf.smooth(2 * wave(t, 12) + noise(240), period=12, weights=decay ** t[::-1])
    assert fit.df.value < 15 and rms((fit.fitted - 2 * wave(t, 12))[-24:]) < 0.25
    assert 0.2 < fit.forecast(1, True)[1][0] < 0.7


@pytest.mark.parametrize("shape", [[1, -1], [2, -1, -1], [1, 2, 0, -3]])
def test_two_short_cycles_keep_their_season(shape):
    y = np.tile(shape, 2)[:, None] + noise((2 * len(shape), 3), 0.1)
    fit = mf.smooth(y, period=len(shape), axis=0, per_target=True)
    assert np.abs(fit.forecast(len(shape)).T - shape).max() < 0.5


def test_bands_follow_restless_phases():
    t = np.arange(3000)
    is_restless, gaps = t % 50 < 10, np.random.default_rng(1).random(3000) < 0.2
    y = wave(t, 50) + noise(3000) * np.where(is_restless, 3, 1)
    low, high = mf.smooth(np.where(gaps, np.nan, y), period=50).band(prediction=True)
    for part in is_restless, ~is_restless:
        assert 0.89 < ((low < y) & (y < high))[gaps & part].mean() < 0.99


def test_growth_is_found_in_three_cycles():
    t = np.arange(180)
    y = (8 + wave(t, 60) + wave(t, 7) + noise(180, 0.1)) * np.exp(t / 90)
    assert mf.smooth(y, period=(7, 60)).lam["growth"] == pytest.approx(1 / 90, rel=0.2)


@pytest.mark.parametrize(("n", "period"), [(24, 12), (25, 12), (36, 12), (70, 7), (120, 24)])
def test_growth_is_found_in_few_cycles_with_gaps(n, period):
    t = np.arange(n + period // 2)
    y = (8 + wave(t, period) + noise(len(t), 0.02)) * np.exp(2 * t / n)
    fit = mf.smooth(np.where(t % 5 == 2, np.nan, y)[:n], period=period)
    values, stderr = fit.forecast(period // 2, True)
    assert fit.lam["growth"] == pytest.approx(2 / n, rel=0.25)
    assert (np.abs(values - y[n:]) < 3 * stderr).all()


@pytest.mark.parametrize("n", [72, 228])
@pytest.mark.parametrize("event", [[5, 0, 0, 0], [-3, -4, -3.5, -2, -2.5, -1], [5] * 14])
def test_a_wild_end_is_not_growth(n, event):
    y = wave(np.arange(n), 12) + noise(n, 0.15)
    y[-len(event) :] += event
    assert "growth" not in mf.smooth(y, period=12).lam | mf.smooth(y[::-1], period=12).lam


@pytest.mark.parametrize("rate", [-1.3, -4])
def test_a_shrinking_series_gets_the_band_of_its_end(rate):
    t = np.arange(132)
    y = (8 + wave(t, 12) + noise(132, 0.1)) * (size := np.exp(rate * t / 120))
    fit = mf.smooth(y[:120], period=12)
    values, stderr = fit.forecast(12, True)
    assert fit.lam["growth"] == pytest.approx(rate / 120, rel=0.2)
    assert (np.abs(values - y[120:]) < 3 * stderr).all() and stderr[0] < 0.25 * size[120]


def test_one_wild_reading_is_not_growth():
    y = wave(np.arange(1400), 24) + lfilter([1], [1, -0.8], noise(1400))
    y[1000] = 100
    assert "growth" not in mf.smooth(y, period=24).lam


def test_a_restless_end_widens_the_whole_forecast():
    t = np.arange(400)
    y = wave(t, 10) + noise(400) * np.where(t < 370, 1, 4)
    assert mf.smooth(y, {"growth": 0}, period=10).forecast(100, True)[1].min() > 2 * 0.3


@pytest.mark.parametrize("period", [4, 12])
def test_bands_for_the_signal_allow_for_noise_that_may_be_correlated(period):
    t = np.arange(60)[:, None]
    signal = t / 20 + wave(t, period)
    y = signal + lfilter([1], [1, -0.5], noise((60, 12)), axis=0)
    low, high = mf.smooth(y, period=period, axis=0, per_target=True).band()
    assert 0.9 < ((low < signal) & (signal < high)).mean() < 0.995


@pytest.mark.parametrize("n", [59, 143, 144])  # swings may join at 12 cycles
def test_a_drifting_season_is_followed_in_few_cycles_or_many(n):
    t = np.arange(n)
    season = (1 + 0.5 * np.sin(4 * t / n)) * wave(t, 12) + np.cos(3 * t / n) * wave(t, 12, 2)
    assert rms(mf.smooth(season + noise(n, 0.1), period=12).fitted - season) < 0.1


@pytest.mark.parametrize("count", [16, 17, 4097])  # REML reads 16 series, and Whittle 4,096
def test_shared_lams_suit_series_that_are_not_read(count):
    signal = wave(np.arange(48), 12)[:, None] * np.linspace(1, 2, count)
    fit = mf.smooth(signal + noise((48, count)), period=12, axis=0)
    assert rms(fit.fitted - signal) < 0.11


def test_the_band_of_a_season_that_is_left_out_holds_a_faint_one():
    season = 0.1 * wave(np.arange(48), 12)
    fit = mf.smooth(season + noise(48), period=12)
    low, high = fit.band(component=12)
    assert not fit.components[12].any()
    assert (low < season).all() and (season < high).all() and high.max() < 0.3


def test_a_step_from_a_quiet_start_is_not_growth():
    t = np.arange(228)
    fit = mf.smooth((5 + wave(t, 12) + noise(228, 0.1)) * (t > 120), period=12)
    assert "growth" not in fit.lam and fit.forecast(12, True)[1].max() < 2


def test_a_season_that_one_series_of_many_has_is_kept():
    y, season = noise((96, 300)), 2 * wave(np.arange(96), 12, 3)
    y[:, 101] += season
    assert rms(mf.smooth(y, period=12, axis=0).components[12][:, 101] - season) < 0.1


def test_a_robust_fit_drops_outliers_and_keeps_seasonal_peaks():
    t = np.arange(180)
    signal = 0.02 * t + wave(t, 12) + 4 * (t % 12 == 11)
    y, wild = signal + noise(180, 0.2), [0, 20, 32, 59, 100, 101, 179]
    clean = mf.smooth(y, period=12, robust=True)
    assert_allclose(clean.fitted, mf.smooth(y, period=12).fitted)
    y[wild] += [5, -8, 3, -4, 1e200, 4, 6]
    fit = mf.smooth(y, period=12, robust=True)
    assert np.flatnonzero(fit.model.weights == 0).tolist() == wild
    assert fit.counts["dropped"] == len(wild) and rms(fit.fitted - signal) < 0.08


@pytest.mark.parametrize("scale", [1, 1e120])
def test_fills_that_say_nothing_are_left_out(scale):
    y = np.append(noise(60).cumsum().cumsum() + wave(np.arange(60), 4), np.full(600, np.nan))
    is_left = np.isnan(mf.smooth(scale * y, period=4).fitted)
    assert not is_left[:70].any() and is_left[-1]


def test_the_trend_of_mauna_loa_is_near_that_of_stl():
    y, year = co2.load_pandas().data.co2, pd.Timedelta(days=365.25)
    fit, peer = mf.smooth(y, period=year), STL(y.interpolate(), 52, trend_jump=4).fit()
    assert rms(fit.components["trend"] - peer.trend) < 0.1
    assert rms(fit.components[year] - peer.seasonal) < 0.25


def test_a_drift_far_above_the_noise_beside_its_harmonic_is_reached():
    t = np.arange(400_000)
    season = (1 + 0.5 * wave(t, 2000)) * wave(t, 24)
    fit = mf.smooth(season + noise(len(t), 0.03), period=24)
    assert rms(fit.fitted - season) < 0.009 and np.isinf(fit.lam[24][2]).all()


def test_a_launch_or_a_lull_is_no_growth():
    t = np.arange(378)
    y = np.random.default_rng(0).poisson(30 + 10 * np.sin(2 * np.pi * t / 7)) * (t >= 200)
    assert np.std(mf.smooth(y[:350], period=7).forecast(28) - y[350:]) < 6
    events = 1.0 * np.isin(np.arange(60), [10, 16, 19, 20])
    assert mf.smooth(events, period=12).forecast(12, True)[1].min() > events.std() / 2
