"""Whittaker on grids against dense algebra, on each of its three routes."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar

import mfshrink as mf
from reference import differences, error, score

# Exact by modes, exact by dense factors, and by multigrid.
ROUTES = {"complete": (21, 24), "small": (11, 13), "multigrid": (21, 24)}


class Dense:
    """The model by the book."""

    def __init__(self, y, lam, order=2, weights=1.0):
        self.w, self.y = (~np.isnan(y) * weights).ravel(), np.nan_to_num(y).ravel()
        root = sparse.csr_array(differences(y.shape, order, lam))
        self.penalty = (root.T @ root).toarray()
        self.inverse = np.linalg.inv(np.diag(self.w) + self.penalty)
        self.matrix = self.inverse * self.w
        self.fitted = (self.matrix @ self.y).reshape(y.shape)
        self.n, self.df = np.count_nonzero(self.w), np.trace(self.matrix)
        self.residuals = self.y - self.fitted.ravel()
        self.rss, self.nullity = self.w @ self.residuals**2, order**y.ndim

    def score(self, criterion):
        return score(criterion, self.matrix, self.y, self.w, self.nullity)


def surface(shape, gaps="both", seed=0, waves=(4, 3, 2)):
    rng = np.random.default_rng(seed)
    places = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij")
    y = sum(np.sin(k * t) for k, t in zip(waves, places, strict=False))
    y = y + 0.3 * rng.standard_normal(shape)
    if gaps in ("random", "both"):
        y[rng.random(shape) < 0.25] = np.nan
    if gaps in ("hole", "both"):
        y[tuple(slice(n // 3, 2 * n // 3) for n in shape)] = np.nan
    return y


def on_route(route, **options):
    return surface(ROUTES[route], None if route == "complete" else "both", **options)


def smooth(y, lam=None, **options):
    return mf.smooth(y, lam, axis=tuple(range(y.ndim)), **options)


@cache
def pair(route):
    y = on_route(route)
    return smooth(y, 3.0), Dense(y, 3.0)


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    "shape", [(8, 9), (23, 19), (5, 101), (130, 4), (1, 450), (7, 9, 8), (14, 2, 17)], ids=str
)
def test_any_shape_with_weights_and_a_lam_per_axis(shape, order):
    rng = np.random.default_rng(order)
    weights, lam = rng.lognormal(size=shape), tuple(10 ** rng.uniform(-2, 3, len(shape)))
    y = surface(shape, "random" if min(shape) > 5 else None)
    fit = mf.Whittaker(shape, order=order, weights=weights).fit(y, lam)
    assert error(fit.fitted, Dense(y, lam, order, weights).fitted) < 1e-6
    assert_allclose(fit.lam, lam)


@pytest.mark.parametrize(("shape", "order"), [((9, 14), 1), ((2, 31), 2), ((7, 4, 9), 3)])
def test_a_complete_grid_is_exact(shape, order):
    y, lam = surface(shape, None), (30.0, 0.2, 4.0)[: len(shape)]
    fit, dense = smooth(y, lam, order=order, weights=np.full(shape, 2.0)), Dense(y, lam, order, 2)
    assert fit.solve.reason == "exact"
    assert error(fit.fitted, dense.fitted) < 1e-10
    assert_allclose(fit.df.value, dense.df)
    assert_allclose(mf.leverage(fit.smoother).value, dense.matrix.diagonal())


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("lam", [1e-10, 1e12])
def test_extreme_lam_matches_a_stacked_least_squares_fit(route, order, lam):
    y = on_route(route)
    seen = ~np.isnan(y).ravel()
    stack = np.vstack([differences(y.shape, order, lam), np.eye(y.size)[seen]])
    target = np.concatenate([np.zeros(len(stack) - seen.sum()), y.ravel()[seen]])
    expected = np.linalg.lstsq(stack, target, rcond=0)[0]
    assert error(smooth(y, lam, order=order).fitted.ravel(), expected) < 1e-6


def test_limits_of_lam(route):
    y = on_route(route)
    seen = ~np.isnan(y)
    interpolant, trend = smooth(y, 0), smooth(y, np.inf)
    assert_allclose(interpolant.fitted[seen], y[seen], atol=1e-10)
    assert error(interpolant.fitted, Dense(y, 1e-9).fitted) < 1e-5
    i, j = np.indices(y.shape)
    basis = np.stack([i * 0 + 1, i, j, i * j], axis=-1)
    assert_allclose(trend.fitted, basis @ np.linalg.lstsq(basis[seen], y[seen])[0], atol=1e-10)
    assert_allclose([interpolant.df.value, trend.df.value], [seen.sum(), 4])
    assert np.isnan(interpolant.noise_var)


@pytest.mark.parametrize("lam", [1e-7, 1e-3])
def test_scores_near_interpolation(lam):
    y = on_route("multigrid")
    fit, dense = smooth(y, lam), Dense(y, lam)
    assert fit.score == pytest.approx(dense.score("gcv"), rel=0.05)
    assert fit.noise_var == pytest.approx(dense.rss / (dense.n - dense.df), rel=0.05)


def test_lam_zero_on_one_axis_smooths_each_line_alone():
    y = surface((12, 40), "random")
    assert error(smooth(y, (0, 5.0)).fitted, mf.smooth(y, 5.0, axis=1).fitted) < 1e-6


@pytest.mark.parametrize("order", [2, 3])
def test_a_thin_grid_with_a_long_gap_matches_the_series(order):
    series = surface((5000,), "hole")
    fitted = smooth(np.column_stack([series, series + 1]), 1.0, order=order).fitted
    assert error(fitted[:, 0], mf.smooth(series, 1.0, order=order).fitted) < 1e-6


@pytest.mark.parametrize(("order", "most"), [(1, 10), (2, 18), (3, 40)])
@pytest.mark.parametrize("shape", [(150, 131), (25, 28, 33)], ids=str)
def test_iterations_stay_few_over_a_hole(shape, order, most):
    y = surface(shape, "hole")
    for lam in (1e-2, 1e3, 1e8, (1e6, 1.0, 1e3)[: len(shape)]):
        assert 0 < smooth(y, lam, order=order).solve.iterations <= most * (len(shape) - 1)


def test_the_smoother_is_the_matrix_and_pickles(route):
    fit, dense = pair(route)
    block = np.random.default_rng(1).standard_normal((len(dense.w), 3))
    copy = pickle.loads(pickle.dumps(fit.smoother))
    assert error(copy @ block, dense.matrix @ block) < 1e-6
    assert error(copy.T @ block, dense.matrix.T @ block) < 1e-6


def test_traces_and_spectrum(route):
    fit, dense = pair(route)
    first, second = mf.trace(fit.smoother, power=(1, 2))
    assert first.value == pytest.approx(dense.df, rel=0.015)
    assert second.value == pytest.approx(np.sum(dense.matrix * dense.matrix.T), rel=0.015)
    exact = mf.Spectrum.from_eigenvalues(np.linalg.eigvals(dense.matrix).real.clip(0, 1))
    sizes = np.arange(len(dense.w))
    assert np.abs(mf.spectrum(fit.smoother).pmf(sizes) - exact.pmf(sizes)).sum() / 2 < 0.05


def test_intervals_for_df_cover_and_the_control_cuts_the_variance():
    fit, dense = pair("multigrid")
    runs = [mf.trace(fit.smoother, n_probes=8, rng=seed) for seed in range(60)]
    assert sum(run.interval[0] <= dense.df <= run.interval[1] for run in runs) >= 54
    plain = mf.trace(fit.smoother, n_probes=32, method="hutchinson")
    assert np.mean([run.stderr**2 for run in runs]) * 8 < plain.stderr**2 * 32 / 10


def test_the_control_adds_no_variance_beside_heavy_weights():
    weights = np.where(np.random.default_rng(0).random((21, 24)) < 0.1, 1e4, 1.0)
    smoother = mf.Whittaker(weights.shape, weights=weights).smoother(1e3)
    roots = np.sqrt(weights.ravel())
    symmetric = roots[:, None] * Dense(0 * weights, 1e3, weights=weights).inverse * roots
    plain_variance = 2 * (np.sum(symmetric**2) - np.sum(symmetric.diagonal() ** 2))
    # Taking each of the 4 polynomials out of the probes may add 2.
    assert mf.trace(smoother, n_probes=64).stderr ** 2 * 64 < plain_variance + 8


def test_leverages_and_standard_errors(route):
    fit, dense = pair(route)
    leverages = mf.leverage(fit.smoother).value
    assert np.sqrt(np.mean((leverages - dense.matrix.diagonal()) ** 2)) < 1e-2
    expected = np.sqrt(dense.inverse.diagonal() * dense.rss / (dense.n - dense.df))
    ratios = fit.stderr.ravel() / expected
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert np.abs(ratios - 1).max() < 0.2


@pytest.mark.parametrize("criterion", ["gcv", "reml", "loo"])
def test_the_chosen_lam_is_the_dense_optimum(route, criterion):
    y = on_route(route, waves=(6, 5))
    best = minimize_scalar(
        lambda log: Dense(y, np.exp(log)).score(criterion), bounds=(-4, 6), options={"xatol": 0.02}
    )
    fit = smooth(y, criterion=criterion)
    assert np.log(fit.lam) == pytest.approx(best.x, abs=0.25 if route == "multigrid" else 0.03)
    assert fit.score == pytest.approx(best.fun, rel=0.02)
    assert error(smooth(y, fit.lam).fitted, fit.fitted) < 2e-6


@pytest.mark.parametrize("criterion", ["gcv", "reml"])
def test_a_lam_per_axis_is_the_dense_optimum(route, criterion):
    y = on_route(route, waves=(3, 12))
    fit = smooth(y, per_axis=True, criterion=criterion)
    start = np.log(fit.lam)
    best = minimize(
        lambda logs: Dense(y, np.exp(logs)).score(criterion),
        start,
        method="COBYQA",
        options={"final_tr_radius": 0.1},
    )
    assert fit.lam[0] > 10 * fit.lam[1]
    assert_allclose(start, best.x, atol=0.6)


@pytest.mark.parametrize("height", [0.1, 30])
def test_a_lam_per_axis_finds_stripes_that_one_lam_cannot(route, height):
    rng, gaps = np.random.default_rng(0), on_route(route) * 0
    gaps = np.tile(gaps, (1 if route == "small" else 4, 1))
    stripes = height * rng.standard_normal(gaps.shape[1]) * (3 if route == "small" else 1)
    y = gaps + stripes + 0.3 * rng.standard_normal(gaps.shape)
    assert error(smooth(y, per_axis=True).fitted, stripes) < 0.8 * error(smooth(y).fitted, stripes)


def test_a_large_grid_chooses_a_lam_near_the_best():
    # From this size on, the response and each probe are solved one at a time.
    y = surface((370, 370), "random")
    t = np.linspace(0, 1, 370)
    truth, fit = np.sin(4 * t)[:, None] + np.sin(3 * t), smooth(y)
    errors = [error(smooth(y, fit.lam * ratio).fitted, truth) for ratio in (0.1, 0.3, 3, 10)]
    assert error(fit.fitted, truth) < 1.05 * min(errors)
    assert fit.noise_var == pytest.approx(0.09, rel=0.02)


def test_a_wanted_df_and_a_path(route):
    y, lams = on_route(route), [10.0, 0.1, 1e3, 1.0]
    assert Dense(y, smooth(y, df=40).lam).df == pytest.approx(40, rel=0.02)
    path, references = mf.Whittaker(y.shape).path(y, lams), [Dense(y, lam) for lam in lams]
    assert error(path.fitted, np.array([dense.fitted for dense in references])) < 1e-6
    assert_allclose(path.df.value, [dense.df for dense in references], rtol=0.02, atol=0.3)
    assert_allclose(path.score, [dense.score("gcv") for dense in references], rtol=0.03)


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e150), (0, 1e-150)])
def test_units_do_not_change_the_automatic_fit(route, shift, scale):
    y = on_route(route)
    plain, moved = smooth(y), smooth(y * scale + shift)
    assert moved.lam == pytest.approx(plain.lam, rel=1e-3)
    assert_allclose((moved.fitted - shift) / scale, plain.fitted, atol=1e-4)


def test_data_without_noise_reach_a_limit(route):
    gaps = on_route(route) * 0
    i, j = np.indices(gaps.shape)
    plane, wave = smooth(gaps + 0.1 * i - 0.3 * j), smooth(gaps + np.sin(i / 4) * np.cos(j / 5))
    assert_allclose(plane.fitted, 0.1 * i - 0.3 * j, atol=1e-10)
    assert (plane.lam, plane.at_boundary) == (np.inf, True)
    assert (wave.lam, wave.at_boundary) == (0, True)


def test_masked_values_and_zero_weights_are_gaps(route):
    y = on_route(route)
    junk, gaps = np.nan_to_num(y, nan=-9999), np.isnan(y)
    before, expected = junk.copy(), smooth(y).fitted
    assert_allclose(smooth(np.ma.array(junk, mask=gaps)).fitted, expected, atol=1e-9)
    assert_allclose(smooth(junk, weights=1.0 * ~gaps).fitted, expected, atol=1e-5)
    assert_array_equal(junk, before)


def test_a_stack_of_images_with_different_gaps():
    images = np.array([surface((21, 24), seed=seed) for seed in range(3)])
    fitted = mf.smooth(images, 3.0, axis=(1, 2)).fitted
    assert error(fitted, np.array([Dense(image, 3.0).fitted for image in images])) < 1e-6


def test_too_few_iterations_raise_with_the_best_fit():
    with pytest.raises(mf.ConvergenceError, match="max_iter") as raised:
        smooth(on_route("multigrid"), 3.0, max_iter=2)
    assert error(raised.value.result.fitted, pair("multigrid")[1].fitted) < 0.1


@pytest.mark.parametrize(
    ("keep", "lam", "options", "message"),
    [
        (np.s_[3], 1.0, {}, "too few"),
        (np.s_[1:], (0, 1.0), {}, r"y\[0, :\]"),
        (np.s_[:], 1.0, {"order": 4}, "order"),
        (np.s_[:], (1.0, 2.0, 3.0), {}, "per axis"),
        (np.s_[:], (1e30, 1.0), {}, "differ at most"),
        (np.s_[:], (-1.0, 1.0), {}, "positive"),
    ],
)
def test_bad_input_is_named(keep, lam, options, message):
    y = np.full((21, 24), np.nan)
    y[keep] = 1.0
    with pytest.raises(ValueError, match=message):
        smooth(y, lam, **options)


def test_a_fit_that_finds_no_noise_says_so():
    clean = np.sin(np.add.outer(np.arange(30), np.arange(30)) / 3)
    assert "no noise" in mf.smooth(clean, axis=(0, 1)).remarks[0]
    assert not mf.smooth(clean, 0, axis=(0, 1)).remarks
    assert not mf.smooth(surface((30, 30)), axis=(0, 1)).remarks
