import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfshrink as mf
from reference import differences, score

CRITERIA = ["reml", "gcv", "loo", "aicc"]


def relative_error(found, exact):
    return np.abs(found - exact).max() / np.abs(exact).max()


@pytest.mark.parametrize("order", range(1, 7))
def test_everything_matches_dense_algebra(ref, order):
    rng = np.random.default_rng(order)
    y, weights = ref.noisy_wave(30, gaps=0.15), rng.uniform(0.5, 2, 30)
    weights[11] = 0
    penalty = rng.uniform(0.5, 2, 30 - order)
    exact = ref.dense_fit(y, 0.7, ref.difference_penalty(30, order, penalty), order, weights)
    model = mf.Whittaker(30, order=order, weights=weights, penalty=penalty)
    ref.assert_same_fit(model, y, 0.7, exact, CRITERIA)


@pytest.mark.parametrize(("order", "lam"), [(1, 1e16), (3, 1e14), (3, 100), (4, 1e16), (6, 1e16)])
@pytest.mark.parametrize("gap", [slice(0), slice(200, 2200), slice(2000), slice(400, None)])
def test_large_lam_and_long_gaps_keep_their_digits(ref, order, lam, gap):
    y = ref.noisy_wave(2400)
    y[gap] = np.nan
    fitted = mf.smooth(y, lam, order=order).fitted
    assert relative_error(fitted, ref.precise_whittaker(y, lam, order)) < 1e-10


def test_hourly_hodrick_prescott(ref):
    y, lam = ref.noisy_wave(200_000), 1600 * 2190.0**4
    assert relative_error(mf.smooth(y, lam).fitted, ref.precise_whittaker(y, lam, 2)) < 1e-11


@pytest.mark.parametrize("order", [2, 4])
def test_weights_over_sixteen_decades(ref, order):
    y, weights = ref.noisy_wave(400), 10 ** np.random.default_rng(0).uniform(-8, 8, 400)
    fitted = mf.smooth(y, 1e-4, order=order, weights=weights).fitted
    assert relative_error(fitted, ref.precise_whittaker(y, 1e-4, order, weights)) < 1e-12


def test_agrees_with_statsmodels():
    import statsmodels.api as sm

    gdp = sm.datasets.macrodata.load_pandas().data["realgdp"]
    cycle, trend = sm.tsa.filters.hpfilter(gdp, 1600)
    fit = mf.smooth(gdp, 1600)
    assert_allclose(fit.fitted, trend, rtol=1e-10)
    assert_allclose(fit.residuals, cycle, atol=1e-6)
    assert fit.fitted.index.equals(gdp.index)


def test_reml_on_co2_counts_only_observed_weeks():
    import statsmodels.api as sm
    from scipy.linalg import cho_solve_banded, cholesky_banded
    from scipy.optimize import minimize_scalar

    y = sm.datasets.co2.load_pandas().data["co2"].to_numpy()
    seen, n = ~np.isnan(y), len(y)
    values = np.where(seen, y - 340, 0)
    bands = np.array([[1, 5, *[6] * (n - 4), 5, 1], [-2, *[-4] * (n - 3), -2, 0], [1] * n])

    def reml(log_lam):
        root = cholesky_banded(np.exp(log_lam) * bands + np.outer([1, 0, 0], seen), lower=True)
        energy = values @ (values - cho_solve_banded((root, True), values))
        return (seen.sum() - 2) * np.log(energy) + 2 * np.log(root[0]).sum() - (n - 2) * log_lam

    assert (~seen).sum() == 59
    best = minimize_scalar(reml, bounds=(-5, 10)).x
    assert mf.smooth(y).lam == pytest.approx(np.exp(best), rel=2e-3)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_automatic_lam_is_the_minimum_in_any_units(ref, criterion):
    y = ref.noisy_wave(80, gaps=0.1)
    fit = mf.smooth(y, criterion=criterion)
    others = fit.model.path(
        y, fit.lam * np.r_[0.98, 1.02, np.logspace(-3, 6, 12)], criterion=criterion
    )
    assert fit.score < others.score.min()
    assert_array_equal(mf.smooth(y, fit.lam).fitted, fit.fitted)
    for scale, shift in (1e-150, 0), (1e150, 0), (1, 1e9):
        moved = mf.smooth(y * scale + shift, criterion=criterion)
        assert moved.lam == pytest.approx(fit.lam, rel=1e-3)
        assert_allclose((moved.fitted - shift) / scale, fit.fitted, atol=1e-4)
    for weight in 1e-12, 2.0, 1e12:
        weighted = mf.smooth(y, weights=np.full(80, weight), criterion=criterion)
        assert weighted.lam == pytest.approx(fit.lam * weight, rel=1e-3)
        assert_allclose(weighted.stderr, fit.stderr, rtol=1e-3)


def test_limits_of_lam_are_reached_and_reported():
    t = np.arange(60.0)
    zigzag = 0.1 * t + (-1) ** t
    noise, clean = mf.smooth(zigzag), mf.smooth(np.sin(t / 5))
    assert (noise.lam, noise.at_boundary) == (np.inf, True)
    assert_allclose(noise.fitted, np.polyval(np.polyfit(t, zigzag, 1), t), atol=1e-12)
    assert (clean.lam, clean.at_boundary) == (0, True)
    assert_allclose(clean.fitted, np.sin(t / 5), atol=1e-14)
    for y in 3 + 0.1 * t, np.zeros(60), np.full(60, 1e9):
        fit = mf.smooth(y)
        assert (fit.lam, fit.noise_var) == (np.inf, 0)
        assert_allclose(fit.fitted, y, rtol=1e-13)


def test_lam_zero_fills_gaps_by_the_penalty(ref):
    y = ref.noisy_wave(40, gaps=0.3)
    assert_allclose(mf.smooth(y, 0).fitted, ref.precise_whittaker(y, 1e-30, 2), atol=1e-12)


@pytest.mark.parametrize("df", [2.00001, 7.5, 49.9999])
def test_df_is_met(df):
    assert float(mf.Whittaker(50).fit(np.sin(np.arange(50)), df=df).df) == pytest.approx(df, 1e-9)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("ar1", [None, 0.6])
def test_cutoff_halves_that_period(order, ar1):
    wave = np.cos(2 * np.pi * np.arange(-80, 81) / 8)
    fit = mf.smooth(wave, cutoff=8, order=order, ar1=ar1, weights=np.full(161, 3.0))
    assert fit.fitted[80] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_the_shortest_series(ref, n, order):
    y = np.array([1.0, 4.0, 2.0, 8.0])[:n]
    exact = np.linalg.solve(np.eye(n) + 3 * ref.difference_penalty(n, order), y)
    assert_allclose(mf.smooth(y, 3, order=order).fitted, exact)
    for criterion in CRITERIA:
        fit = mf.smooth(y, order=order, criterion=criterion)
        assert_allclose(fit.fitted, mf.smooth(y, fit.lam, order=order).fitted)
        assert min(n, order) - 1e-9 < float(fit.df) < n + 1e-9
        assert "df" in fit.summary()


def test_a_penalty_weight_of_zero_keeps_a_step(ref):
    t = np.arange(60.0)
    y = 0.1 * t + 5 * (t >= 30) + 0.1 * np.random.default_rng(0).standard_normal(60)
    penalty = np.ones(58)
    penalty[28:30] = 0
    model = mf.Whittaker(60, penalty=penalty)
    exact = ref.dense_fit(y, 50, ref.difference_penalty(60, 2, penalty), 4)
    ref.assert_same_fit(model, y, 50, exact, CRITERIA)
    lines = [np.polyval(np.polyfit(t[s], y[s], 1), t[s]) for s in (slice(30), slice(30, None))]
    assert_allclose(model.fit(y, np.inf).fitted, np.concatenate(lines), atol=1e-12)
    assert np.diff(model.fit(y).fitted)[29] > 4.8
    y[31:] = np.nan
    with pytest.raises(ValueError, match="cut off point 31"):
        model.fit(y, 1)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_one_sided_values_end_the_fits_so_far(ref, order):
    y = ref.noisy_wave(25)
    y[[1, 12, 13]] = np.nan
    found = mf.smooth(y, 20, order=order).one_sided
    for t in range(order + 1, 25):
        assert found[t] == pytest.approx(ref.precise_whittaker(y[: t + 1], 20, order)[-1])
    assert found[0] == pytest.approx(y[0])
    assert np.isnan(found[1]) == (order > 1)


def test_traces_and_spectrum_of_a_long_series():
    """Far from its ends the smoother is circulant, and each end adds a constant to the traces."""

    def excess(n):
        q = 1 / (1 + 16 * 1600 * np.sin(np.pi * np.arange(n) / n) ** 4)
        traces = mf.trace(mf.Whittaker(n).smoother(1600), power=(1, 2))
        return float(traces[0]) - q.sum(), float(traces[1]) - q @ q

    assert_allclose(excess(300_000), excess(400), atol=1e-6)
    smoother = mf.Whittaker(300_000).smoother(1e18)
    size = mf.spectrum(smoother, tol=1e-6)
    values = np.arange(40)
    mean = size.pmf(values) @ values
    first, second = map(float, mf.trace(smoother, power=(1, 2)))
    assert mean == pytest.approx(first, abs=1e-5)
    assert size.pmf(values) @ (values - mean) ** 2 == pytest.approx(first - second, abs=1e-5)


def test_bands_cover_the_truth_inside_gaps_too():
    rng = np.random.default_rng(0)
    truth = 0.02 * rng.standard_normal((200, 400)).cumsum(0).cumsum(0)
    y = truth + rng.standard_normal(truth.shape)
    y[80:120] = np.nan
    lower, upper = mf.Whittaker(200).fit(y).band()
    covered = (lower < truth) & (truth < upper)
    assert covered.mean() == pytest.approx(0.95, abs=0.01)
    assert covered[80:120].mean() == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, np.nan, np.nan], {}, "at 1 distinct points.*at least 2"),
        ([1, 2, 3], {"weights": [0, 0, 1]}, "at least 2"),
        ([np.nan] * 3, {}, "all are missing"),
        ([1, np.inf, 3], {}, "infinite at index 1"),
        ([1, 2, 3], {"weights": [1, -1, 1]}, "weights must not be negative"),
        ([1, 2, 3], {"order": 7}, "order must be from 1 to 6"),
        ([1, 2, 3], {"lam": -1}, "lam must be zero or positive"),
        ([1, 2, 3], {"penalty": [1, 1]}, r"penalty weights must have shape \(1,\)"),
        ([1, 2], {"penalty": []}, "penalty has nothing to weight"),
        ([1, 2, 3], {"cutoff": 1}, "cutoff must lie in"),
        ([1, 2, 3], {"cutoff": 4, "lam": 1}, "only one of lam, df and cutoff"),
        ([1, 2, 4, 3], {"df": 5}, "df must be at most 4"),
        ([1, 2, 4, 3], {"df": 1}, "df must be at least 2"),
        ([1, 2, 3], {"ar1": 1}, "ar1 must lie in"),
        ([1, 2, 3], {"ar1": "yes"}, "ar1 must be a correlation"),
    ],
)
def test_bad_input_is_explained(y, options, message):
    with pytest.raises(ValueError, match=message):
        mf.smooth(y, **options)


@pytest.mark.parametrize("seed", [47, 263, 401, 989, 2243])
def test_the_narrow_dip_that_one_wave_gives_a_criterion_is_found(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(8, 50 if seed < 2000 else 300)
    y = np.sin(np.arange(n) * rng.uniform(0.1, 2)) * 3 * rng.random()
    y += rng.standard_normal(n) * rng.uniform(0.05, 1)
    weights = np.exp(rng.standard_normal(n) * rng.choice([0, 2]))
    for criterion in ("gcv", "loo", "aicc"):
        order = int(rng.integers(1, 4))
        root, W = differences((n,), order), np.diag(weights)
        smoothers = (np.linalg.solve(W + lam * root.T @ root, W) for lam in np.logspace(-3, 4, 50))
        least = min(score(criterion, A, y, weights, order) for A in smoothers)
        found = mf.Whittaker(n, order=order, weights=weights).fit(y, criterion=criterion).score
        assert found <= least + 0.005 * (1 if criterion == "aicc" else least)
