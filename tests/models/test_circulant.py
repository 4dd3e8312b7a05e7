import math
import pickle

import mpmath
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import mfshrink as mf
from reference import score
from routes import Routed

SEASON = [1, 0, 0, 0, -1]
LAPLACIAN = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]


def differences(order):
    return np.diff(np.eye(order + 1), order)[:, 0]


def dense_penalty(shape, stencil, lams):
    shape, stencil = np.atleast_1d(shape), np.asarray(stencil, float)
    cells = np.eye(shape.prod()).reshape(*shape, -1)

    def squared(axes):
        laid = sum(tap * np.roll(cells, at, axes) for at, tap in np.ndenumerate(stencil))
        root = laid.reshape(shape.prod(), -1)
        return root.T @ root

    if stencil.ndim > 1:
        return lams * squared(tuple(range(len(shape))))
    return sum(lam * squared(axis) for axis, lam in enumerate(np.broadcast_to(lams, len(shape))))


def dense_score(criterion, y, weights, penalty):
    return score(criterion, np.linalg.inv(np.diag(weights) + penalty) * weights, y, weights, 1)


def noisy_wave(shape, seed=0):
    phases = sum(np.ix_(*(np.arange(n) / n for n in np.atleast_1d(shape))))
    return np.sin(4 * np.pi * phases) + 0.3 * np.random.default_rng(seed).standard_normal(shape)


def uneven(shape):
    rng = np.random.default_rng(1)
    return rng.uniform(0.5, 2, shape) * (rng.random(shape) > 0.25)


METHODS = {
    "complete": "direct: Fourier transform",
    "dense": "direct: dense factorisation",
    "banded": "direct: banded factorisation",
    "iterative": "iterative: conjugate gradients",
}


@pytest.fixture(params=METHODS)
def route(request):
    return request.param


def circulant(route, shape, **options):
    method = {"banded": "direct", "iterative": "iterative"}.get(route, "auto")
    return Routed(mf.Circulant(shape, **options), method, METHODS[route])


def weights_for(route, shape):
    return np.full(shape, 2.0) if route == "complete" else uneven(shape)


def test_reference_values():
    A = mf.Circulant(200).smoother(1600)
    N, (df, second) = mf.spectrum(A), mf.trace(A, power=(1, 2))
    assert (df.value, df.value - second.value) == pytest.approx((11.215114, 2.821083), abs=1e-6)
    assert (N.mean(), N.var(), N.error) == pytest.approx((11.215114, 2.821083, 0), abs=1e-6)
    table = [0.036530, 0.104065, 0.191399, 0.237448, 0.205946, 0.128677, 0.059408]
    np.testing.assert_allclose(N.pmf(range(8, 15)), table, atol=1e-6)
    assert N.support() == (1, 200)


def test_fifty_plain_probes_have_the_published_scatter():
    A = mf.Circulant(200).smoother(1600)
    df = mf.trace(A, method="hutchinson", n_probes=4000)
    assert df.stderr * math.sqrt(4000 / 50) == pytest.approx(0.557, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "stencil", "lam"),
    [
        (31, differences(1), 3),
        (30, differences(2), 40.0),
        (29, differences(5), 0.1),
        (36, SEASON, 2.0),
        (24, [1, -math.sqrt(3), 1], 5.0),
        (17, [0.3, 1.0, 0.2], 1.0),
        (5, differences(7), 0.01),
        ((8, 9), differences(2), (30.0, 0.2)),
        ((7, 6), differences(1), (0.0, 4.0)),
        ((6, 7), LAPLACIAN, 2.0),
        ((4, 3, 5), differences(3), (1.0, 2.0, 0.5)),
        ((1, 12), differences(2), 7.0),
    ],
)
def test_matches_dense_algebra(route, shape, stencil, lam):
    if route == "banded" and np.ndim(shape):
        pytest.skip("a grid has no banded route")
    y, w = noisy_wave(shape), weights_for(route, shape)
    inverse = np.linalg.inv(np.diag(w.ravel()) + dense_penalty(shape, stencil, lam))
    expected, identity = inverse * w.ravel(), np.eye(y.size)
    fit = circulant(route, shape, stencil=stencil, weights=w).fit(y, lam, rtol=1e-9)
    A = pickle.loads(pickle.dumps(fit.smoother))
    np.testing.assert_allclose(fit.fitted.ravel(), expected @ y.ravel(), atol=1e-8)
    np.testing.assert_allclose(A @ identity, expected, atol=1e-8)
    np.testing.assert_allclose(A.T @ identity, expected.T, atol=1e-8)
    np.testing.assert_allclose(mf.leverage(A).value, expected.diagonal(), atol=1e-8)
    traces = [t.value for t in mf.trace(A, power=(1, 2), rtol=1e-8)]
    np.testing.assert_allclose(traces, [expected.trace(), (expected @ expected).trace()], 1e-7)
    q, sizes = np.linalg.eigvals(expected).real, np.arange(y.size + 1)
    exact = mf.Spectrum.from_eigenvalues(np.clip(q, 0, 1))
    N = mf.spectrum(A)
    np.testing.assert_allclose(N.pmf(sizes), exact.pmf(sizes), atol=1e-7)
    sampled = route == "iterative"
    variances = fit.stderr.ravel() ** 2 / fit.noise_var
    np.testing.assert_allclose(variances, inverse.diagonal(), 0.5 if sampled else 1e-8)


@pytest.mark.parametrize("criterion", ["gcv", "reml", "aicc", "loo"])
def test_automatic_lam_is_the_dense_optimum(route, criterion):
    y, w, penalty = noisy_wave(90), weights_for(route, 90), dense_penalty(90, differences(2), 1.0)
    fit = circulant(route, 90, weights=w).fit(y, criterion=criterion)
    best = minimize_scalar(
        lambda t: dense_score(criterion, y, w, np.exp(t) * penalty),
        bounds=(1, 9),
        method="bounded",
    )
    assert fit.lam == pytest.approx(np.exp(best.x), rel=0.4 if route == "iterative" else 5e-3)
    if route != "iterative":
        assert fit.score == pytest.approx(dense_score(criterion, y, w, fit.lam * penalty), 1e-8)


def test_limits_of_lam(route):
    y, w = noisy_wave(40), weights_for(route, 40)
    model, seen = circulant(route, 40, weights=w), w > 0
    level, exact = model.fit(y, np.inf), model.fit(y, 0)
    np.testing.assert_allclose(level.fitted, np.average(y, weights=w))
    np.testing.assert_allclose(exact.fitted[seen], y[seen], atol=1e-11)
    np.testing.assert_allclose(exact.fitted, model.fit(y, 1e-8).fitted, atol=1e-5)
    assert (level.df.value, exact.df.value) == pytest.approx((1, seen.sum()))
    assert mf.spectrum(exact.smoother).pmf(seen.sum()) == 1
    np.testing.assert_allclose(level.stderr**2, level.noise_var / w.sum())
    constant = model.fit(np.full(40, 3.1))
    assert (constant.lam, constant.at_boundary) == (np.inf, True)


def test_level_and_scale_of_y_do_not_matter(route):
    y, model = noisy_wave(64), circulant(route, 64, weights=weights_for(route, 64))
    fit = model.fit(y)
    np.testing.assert_allclose(model.fit(y + 1e9).fitted - 1e9, fit.fitted, atol=1e-4)
    for scale in (1e-150, 1e150):
        np.testing.assert_allclose(model.fit(y * scale).fitted / scale, fit.fitted, atol=1e-4)
    np.testing.assert_allclose(model.fit(y, fit.lam).fitted, fit.fitted, atol=1e-5)


def test_targets_with_their_own_gaps_and_lam(route):
    Y = np.column_stack(
        [noisy_wave(60, seed) + seed * np.cos(np.arange(60) * np.pi / 6) for seed in range(3)]
    )
    if route != "complete":
        Y[5:12, :2] = Y[30:33, 2] = np.nan
    model, penalty = circulant(route, 60), dense_penalty(60, differences(2), 1.0)
    together = model.fit(Y, per_target=True)
    for y, lam, fitted in zip(Y.T, together.lam, together.fitted.T, strict=True):
        scores = [
            dense_score("gcv", np.nan_to_num(y), 1.0 * np.isfinite(y), value * penalty)
            for value in (lam, model.fit(y).lam)
        ]
        assert scores[0] == pytest.approx(scores[1], rel=0.02 if route == "iterative" else 1e-6)
        np.testing.assert_allclose(fitted, model.fit(y, lam).fitted, atol=1e-5)


def test_leave_one_out_equals_refits(route):
    y, w = noisy_wave(20), weights_for(route, 20)
    residuals = circulant(route, 20, weights=w).fit(y, 3.0).loo_residuals
    for i in np.flatnonzero(w)[:4]:
        refit = mf.Circulant(20, weights=w * (np.arange(20) != i)).fit(y, 3.0)
        assert residuals[i] == pytest.approx(y[i] - refit.fitted[i], abs=1e-4)


def precise_fit(y, weights, order, lam):
    """Gaussian elimination on the sparse normal equations, with 90 digits."""
    with mpmath.workdps(90):
        n, taps = len(y), [int(tap) for tap in differences(order)]
        rows = [{i: mpmath.mpf(w)} for i, w in enumerate(weights)]
        for shift, tap in enumerate(np.convolve(taps, taps[::-1]).tolist(), -order):
            for i, row in enumerate(rows):
                row[(i + shift) % n] = row.get((i + shift) % n, 0) + tap * mpmath.mpf(lam)
        z = [mpmath.mpf(w) * value for w, value in zip(weights, y, strict=True)]
        for i, row in enumerate(rows):
            rows[i] = row = {j: value for j, value in row.items() if j >= i}
            for j in row.keys() - {i}:
                ratio = row[j] / row[i]
                z[j] -= ratio * z[i]
                for k in (k for k in row if k >= j):
                    rows[j][k] = rows[j].get(k, 0) - ratio * row[k]
        for i, row in reversed(list(enumerate(rows))):
            z[i] = (z[i] - sum(value * z[j] for j, value in row.items() if j > i)) / row[i]
        return np.array(z, float)


@pytest.mark.parametrize(
    ("n", "order", "lam", "gap", "decades"),
    [
        (2000, 2, 1600 * 2190.0**4 / 1e8, 0, 0),
        (600, 4, 1e16, 0, 0),
        (2300, 3, 100.0, 2000, 0),
        (900, 4, 1e16, 300, 0),
        (700, 6, 1e3, 400, 0),
        (500, 2, 1e-4, 0, 8),
        (100, 2, 1e-4, 0, 8),
        (100, 4, 1e9, 40, 0),
    ],
)
def test_hard_series_match_high_precision(n, order, lam, gap, decades):
    y, w = noisy_wave(n), 10 ** np.random.default_rng(2).uniform(-decades, decades, n)
    w[np.arange(gap) - gap // 3] = 0
    expected = precise_fit(y, w, order, lam)
    fitted = mf.Circulant(n, order=order, weights=w).fit(y, lam).fitted
    assert np.abs(fitted - expected).max() <= 1e-9 * np.abs(expected).max()


def test_slow_waves_keep_their_digits_under_a_users_stencil():
    n, lam = 200_000, 1600 * 2190.0**4
    wave = np.cos(2 * np.pi * 3 * np.arange(n) / n)
    gain = 1 / (1 + lam * 16 * math.sin(3 * math.pi / n) ** 4)
    for model, scaled in (
        (mf.Circulant(n), lam),
        (mf.Circulant(n, stencil=[0.1, -0.2, 0.1]), 100 * lam),
    ):
        np.testing.assert_allclose(model.fit(wave, scaled).fitted, gain * wave, atol=1e-12)


@pytest.mark.parametrize("shape", [30_011, (150, 131)])
def test_binning_moves_neither_lam_nor_df(shape, monkeypatch):
    y, model = noisy_wave(shape), mf.Circulant(shape)
    binned = [model.fit(y, criterion=name) for name in ("gcv", "reml")]
    assert mf.trace(model.smoother(df=77.7)).value == pytest.approx(77.7, rel=1e-8)
    monkeypatch.setattr("mfshrink.engines.spectral.MAX_UNBINNED", np.inf)
    for fit in binned:
        exact = model.fit(y, criterion=fit.criterion)
        assert exact.method == METHODS["complete"]
        assert fit.lam == pytest.approx(exact.lam, rel=3e-3)
        assert fit.score == pytest.approx(exact.score, rel=1e-7)


def test_lam_per_axis_follows_the_roughness():
    rows, columns = np.ix_(np.arange(48) / 48, np.arange(50) / 50)
    y = np.sin(2 * np.pi * rows) * np.sin(16 * np.pi * columns) + noisy_wave((48, 50)) % 0.5
    model = mf.Circulant(y.shape)
    fit = model.fit(y, per_axis=True)
    assert fit.lam[0] > 100 * fit.lam[1]
    assert fit.score < model.fit(y).score


@pytest.mark.parametrize("lam", [1e-3, 1.0, 1e4])
def test_a_hole_in_a_grid_takes_few_iterations(lam):
    y = noisy_wave((36, 40))
    y[-8:, 10:34] = y[:14, 10:34] = np.nan
    fit, w = circulant("iterative", y.shape).fit(y, lam), 1.0 * np.isfinite(y).ravel()
    system = np.diag(w) + dense_penalty(y.shape, differences(2), lam)
    expected = np.linalg.solve(system, np.nan_to_num(y).ravel())
    assert np.linalg.norm(fit.fitted.ravel() - expected) <= 1e-6 * np.linalg.norm(expected)
    assert fit.solve.iterations < 120


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_very_short_series(n):
    y = np.arange(n) ** 2.0
    expected = np.linalg.solve(np.eye(n) + dense_penalty(n, differences(2), 0.3), y)
    np.testing.assert_allclose(mf.Circulant(n).fit(y, 0.3).fitted, expected, atol=1e-14)
    assert np.isfinite(mf.Circulant(n).fit(y).fitted).all()
    np.testing.assert_allclose(mf.Circulant(n).fit([2.0] + [np.nan] * (n - 1)).fitted, 2)


def test_masked_values_have_no_effect_and_inputs_are_untouched():
    y, stencil = noisy_wave(30), np.array([1.0, -1.0])
    masked = np.ma.masked_array(np.where(np.arange(30) % 7, y, -9999), np.arange(30) % 7 == 0)
    model = mf.Circulant(30, stencil=stencil)
    stencil[0] = 5
    expected = mf.Circulant(30, order=1, weights=~masked.mask).fit(y, 2.0).fitted
    np.testing.assert_allclose(model.fit(masked, 2.0).fitted, expected)
    assert masked.data[0] == -9999


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.Circulant(0), "shape"),
        (lambda: mf.Circulant((2, 2, 2, 2)), "1 to 3 axes"),
        (lambda: mf.Circulant(9, order=0), "order"),
        (lambda: mf.Circulant(9, order=3, stencil=[1, -1]), "not both"),
        (lambda: mf.Circulant(9, stencil=[0, 0]), "nonzero"),
        (lambda: mf.Circulant(9, stencil=[]), "nonzero"),
        (lambda: mf.Circulant(9, stencil=[1, np.nan]), "finite"),
        (lambda: mf.Circulant(9, stencil=LAPLACIAN), "1 axis"),
        (lambda: mf.Circulant(3, weights=[1, -1, 1]), "negative"),
        (lambda: mf.Circulant(3).fit([np.nan] * 3), "all are missing"),
        (lambda: mf.Circulant(3).smoother(-1), "lam"),
        (lambda: mf.Circulant(9).smoother(df=0.5), "at least 1"),
        (lambda: mf.Circulant((4, 4), stencil=LAPLACIAN).smoother((1, 2)), "one number"),
        (lambda: mf.Circulant(8, stencil=SEASON, weights=[0, 1, 1, 1] * 2).smoother(1), "only 3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("stencil", [[1, -2, 1], LAPLACIAN])
def test_df_around_a_hole_takes_few_probes(stencil):
    weights = np.ones((30, 31))
    weights[5:20, 8:22] = 0
    system = np.diag(weights.ravel()) + dense_penalty(weights.shape, stencil, 3.0)
    expected = np.linalg.inv(system).diagonal() @ weights.ravel()
    A = mf.Circulant(weights.shape, stencil=stencil, weights=weights).smoother(3.0)
    df, plain = (mf.trace(A, n_probes=64, method=method) for method in ("auto", "hutchinson"))
    assert abs(df.value - expected) < 2 * df.half_width and df.stderr < plain.stderr / 2.5
