import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfshrink as mf
from mfshrink.parallel.threads import thread_limit
from mfshrink.structures.series.kernels import filters, launch


@pytest.mark.parametrize("x", [None, np.linspace(0, 1, 40) ** 2])
@pytest.mark.parametrize("options", [{"lam": 3.0}, {"df": 6}, {"per_target": True}])
def test_each_series_has_its_own_gaps_weights_and_lam(ref, x, options):
    y = np.array([ref.noisy_wave(40, seed, 0.2) for seed in range(12)]).reshape(3, 4, 40)
    weights = np.random.default_rng(0).uniform(0.5, 2, y.shape)
    fit = mf.smooth(y.swapaxes(1, 2), x=x, axis=-2, weights=weights.swapaxes(1, 2), **options)
    for i, j in (0, 0), (1, 2), (2, 3):
        alone = mf.smooth(y[i, j], x=x, weights=weights[i, j], **options)
        for name in "fitted", "stderr", "loo_residuals", "one_sided":
            assert_allclose(getattr(fit, name)[i, :, j], getattr(alone, name), atol=2e-3)
        assert fit.df.value[i, j] == pytest.approx(alone.df.value, rel=1e-3)
    with pytest.raises(ValueError, match="share no smoother"):
        _ = fit.smoother


def test_masked_values_have_no_effect_and_inputs_are_untouched(ref):
    y = ref.noisy_wave(50, gaps=0.2)
    masked = np.ma.masked_equal(np.nan_to_num(y, nan=-9999), -9999)
    masked.data.flags.writeable = False
    assert_array_equal(mf.smooth(masked).fitted, mf.smooth(y).fitted)


def test_labels_are_kept(ref):
    import xarray as xr

    y = np.column_stack([ref.noisy_wave(30), ref.noisy_wave(30, 1, 0.2)])
    frame = pd.DataFrame(y, pd.date_range("2020", periods=30), ["a", "b"])
    fit = mf.smooth(frame, 5.0, x=frame.index, axis=0)
    assert fit.band()[0].columns.equals(frame.columns) and fit.fitted.index.equals(frame.index)
    cube = mf.smooth(xr.DataArray(y.T, dims=["site", "time"]), 5.0, axis="time").fitted
    assert cube.dims == ("site", "time")
    assert_array_equal(cube.T, mf.smooth(y, 5.0, axis=0).fitted)
    with pytest.raises(ValueError, match="weights has the same row labels"):
        mf.smooth(frame["a"], weights=frame["a"].abs()[::-1])


def test_a_tuple_of_axes_smooths_jointly(ref):
    y = np.random.default_rng(0).standard_normal((5, 2, 6))
    penalty = np.kron(ref.difference_penalty(5, 2), np.eye(6))
    penalty += np.kron(np.eye(5), ref.difference_penalty(6, 2))
    exact = np.linalg.solve(np.eye(30) + 2 * penalty, y[:, 1].ravel())
    assert_allclose(mf.smooth(y, 2.0, axis=(0, 2)).fitted[:, 1].ravel(), exact, atol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 19])
@pytest.mark.parametrize("x", [None, np.linspace(0, 1, 30) ** 2])
def test_compiling_and_threads_change_no_bit(ref, monkeypatch, count, x):
    y = np.array([ref.noisy_wave(30, seed, 0.2) for seed in range(count)])

    def results(patience):
        monkeypatch.setattr(launch, "PATIENCE", patience)
        for kernel in filters.solve, filters.likelihood, filters.leave_one_out:
            monkeypatch.setattr(kernel, "_variants", type(kernel._variants)(launch._Variant))
        fit = mf.smooth(y, 0.01, x=x, axis=1)
        return [fit.fitted, fit.stderr, fit.score, fit.one_sided]

    uncompiled = results(np.inf)
    monkeypatch.setattr("mfshrink.parallel.threads._HANDOVER", 1e-3)
    with thread_limit(2):
        for plain, compiled in zip(uncompiled, results(0), strict=True):
            assert_array_equal(plain, compiled)


@pytest.mark.parametrize("seed", range(60))
def test_awkward_smoothers_agree_with_their_own_matrices(seed):
    """Gaps at the ends, ties, cuts and the limits of lam, in every combination."""
    rng, n = np.random.default_rng(seed), 12
    x = rng.random(n) if seed % 2 else np.arange(n) // 2
    weights = rng.choice([0, 0.01, 1, 1, 5], n)
    weights[[2, 4, 7, 9]] = 1

    def penalty(count):
        cut = (np.arange(count) == count // 2) & (rng.random() < 0.3)
        return np.where(cut, 0, rng.choice([1, 30], count))

    ar1, order = rng.choice([0, 0, 0.8]), int(rng.integers(1, 4))
    knots = {"n_knots": 5, "degree": order, "periodic": seed % 4 == 0}
    model = [
        lambda: mf.Whittaker(n, order=order, weights=weights, penalty=penalty(n - order), ar1=ar1),
        lambda: mf.Spline(np.sort(x), weights=weights, penalty=penalty(n - 1), ar1=ar1),
        lambda: mf.PSpline(x, weights=weights, **knots),
    ][seed % 3]()
    smoother = model.smoother(rng.choice([1e-6 if ar1 and seed % 6 == 4 else 0, 1e-3, 1, np.inf]))
    matrix = smoother @ np.eye(n)
    close = {"atol": 1e-7 * np.abs(matrix).max()}
    assert_allclose(matrix.sum(axis=1), 1, **close)
    assert_allclose(smoother.T @ np.eye(n), matrix.T, **close)
    assert_allclose(mf.leverage(smoother).value, np.diag(matrix), atol=1e-7)
    assert_allclose(mf.trace(smoother, power=2).value, np.trace(matrix @ matrix), atol=1e-6)
    mean = mf.spectrum(smoother).pmf(np.arange(n + 1)) @ np.arange(n + 1)
    assert_allclose(mean, np.trace(matrix), atol=1e-6)


def test_leverages_are_right_across_checkpoints(ref):
    y = ref.noisy_wave(5000, gaps=0.1)
    residuals = mf.smooth(y, 1e5).loo_residuals
    for t in 2047, 2048, 4096:
        without = np.where(np.arange(5000) == t, np.nan, y)
        assert_allclose(residuals[t], y[t] - ref.precise_whittaker(without, 1e5, 2)[t])


def test_a_short_series_needs_no_numba():
    script = (
        "import sys, numpy as np, mfshrink as mf; y = np.sin(np.arange(100) ** 1.1);"
        "mf.smooth(y).band(); mf.smooth(y, x=range(100)).summary(); mf.PSpline(range(100)).fit(y);"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fits_and_smoothers_pickle(ref):
    y, x = ref.noisy_wave(20), np.arange(20.0)
    for model in mf.Whittaker(20), mf.Spline(x), mf.Spline(x, ar1=0.3), mf.PSpline(x):
        fit = model.fit(y, 1.0)
        assert_array_equal(pickle.loads(pickle.dumps(fit.smoother)) @ y, fit.fitted)
        assert_array_equal(pickle.loads(pickle.dumps(fit)).stderr, fit.stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give axis"),
        ({"axis": 2}, "axis must be from -2 to 1"),
        ({"axis": (0, 0)}, "different axes"),
        ({"axis": 0, "x": range(4)}, "x has 4 points, but y has 3"),
        ({"axis": 0, "x": range(3), "order": 3}, "order must be 2"),
        ({"axis": 0, "weights": [1, 0, 0]}, "series 0 of y is observed.*at 1 distinct"),
    ],
)
def test_bad_input_is_explained(options, message):
    y = np.array([[1, 2, 3, 5], [np.nan, 2, np.nan, np.nan], [1, 2, 3, 7]])
    with pytest.raises(ValueError, match=message):
        mf.smooth(y, **options)


@pytest.mark.parametrize("x", [None, [0, 1, 2]])
def test_a_criterion_that_is_zero_at_every_lam_gives_the_line(x):
    for y in [0, 0, 1], [0.1, 0.4, 1.7]:
        assert mf.smooth(y, x=x).lam == np.inf


@pytest.mark.parametrize("seen", [1000, 1001])
def test_a_spline_that_starts_late_gets_the_lam_of_its_observed_points(ref, seen):
    """Only 64 rows are counted at first, and the scan of over 1,000 starts from all the rows."""
    x, y = np.sort(np.random.default_rng(0).random(seen + 65)), ref.noisy_wave(seen + 65)
    y[:65] = np.nan
    assert mf.smooth(y, x=x).lam == pytest.approx(mf.smooth(y[65:], x=x[65:]).lam, 5e-3)


def test_the_last_of_257_searches_is_as_it_would_be_alone(ref):
    y = np.column_stack([ref.noisy_wave(30, seed) for seed in range(257)])
    lams = mf.smooth(y, axis=0, per_target=True).lam
    assert_allclose(lams[-2:], [mf.smooth(own).lam for own in y.T[-2:]], 5e-3)


def test_series_too_long_for_lanes_are_filtered_one_by_one(ref, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 0)
    monkeypatch.setattr(launch, "_MOST_CELLS", 0)
    y = np.column_stack([ref.noisy_wave(30, seed, 0.2) for seed in range(3)])
    exact = [ref.precise_whittaker(own, 5.0, 2) for own in y.T]
    assert_allclose(mf.smooth(y, 5.0, axis=0).fitted.T, exact)
