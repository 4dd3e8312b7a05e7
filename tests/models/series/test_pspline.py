import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

import mfshrink as mf

CRITERIA = ["reml", "gcv", "loo", "aicc"]
INTERVALS = 7


def basis(x, degree, periodic, deriv=0):
    """B-splines on even knots over [0, 1]."""
    knots = np.arange(-degree, INTERVALS + degree + 1) / INTERVALS
    count = INTERVALS + degree
    wrap = np.eye(INTERVALS)[np.arange(count) % INTERVALS] if periodic else np.eye(count)
    return BSpline(knots, wrap, degree)(x, deriv)


def differences(degree, order, periodic):
    if not periodic:
        return np.diff(np.eye(INTERVALS + degree), order, axis=0)
    return np.diff(np.eye(INTERVALS)[np.arange(INTERVALS + order) % INTERVALS], order, axis=0)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("degree", "order"), [(3, 2), (0, 1), (1, 3), (2, 2), (5, 1), (3, 5)])
def test_everything_matches_dense_algebra(ref, degree, order, periodic):
    rng = np.random.default_rng(degree)
    x, weights = rng.random(40), rng.uniform(0.5, 2, 40)
    y = np.sin(2 * np.pi * x) + 0.2 * rng.standard_normal(40)
    y[5] = np.nan
    rows = differences(degree, order, periodic)
    penalty = rng.uniform(0.5, 2, len(rows))
    design = basis(x, degree, periodic)
    exact = ref.dense_fit(
        y, 0.3, rows.T * penalty @ rows, 1 if periodic else order, weights, design
    )
    options = {"degree": degree, "order": order, "periodic": periodic, "bounds": (0, 1)}
    model = mf.PSpline(x, n_knots=INTERVALS + 1, weights=weights, penalty=penalty, **options)
    fit = ref.assert_same_fit(model, y, 0.3, exact, CRITERIA)
    assert_allclose(fit.coef, exact.coef, atol=1e-9)
    new = rng.random(9)
    for deriv in range(min(degree, 2) + 1):
        values, stderr = fit.predict(new, deriv, return_stderr=True)
        rows = basis(new, degree, periodic, deriv)
        assert_allclose(values, rows @ exact.coef, atol=1e-8)
        assert_allclose(stderr**2, np.diag(rows @ exact.inverse @ rows.T) * exact.noise_var)


def test_beyond_the_bounds_it_is_straight_or_wraps(ref):
    x, y = np.linspace(0, 1, 50), ref.noisy_wave(50)
    fit = mf.PSpline(x).fit(y, 0.1)
    assert_allclose(fit.predict([3.0]), fit.predict([1.0]) + 2 * fit.predict([1.0], 1))
    ring = mf.PSpline(x, periodic=True).fit(y, 0.1)
    assert_allclose(ring.predict([-1.75, 4.25]), ring.predict([0.25, 0.25]))


@pytest.mark.parametrize("periodic", [False, True])
def test_limits_of_lam(periodic):
    rng = np.random.default_rng(0)
    x, y = rng.random(60), rng.standard_normal(60)
    model = mf.PSpline(x, n_knots=INTERVALS + 1, periodic=periodic, bounds=(0, 1))
    design = basis(x, 3, periodic)
    assert_allclose(model.fit(y, 0).fitted, design @ np.linalg.lstsq(design, y)[0], atol=1e-10)
    trend = np.polyval(np.polyfit(x, y, 0 if periodic else 1), x)
    for lam in 1e16, np.inf:
        assert_allclose(model.fit(y, lam).fitted, trend, atol=1e-11)


def test_more_knots_than_points_and_empty_intervals(ref):
    x, y = np.array([0, 0.01, 0.02, 0.02, 0.9, 1.0]), np.array([1.0, 2, 1, 3, 5, 4])
    rows = differences(3, 2, False)
    exact = ref.dense_fit(y, 0.01, rows.T @ rows, 2, basis=basis(x, 3, False))
    ref.assert_same_fit(mf.PSpline(x, n_knots=INTERVALS + 1), y, 0.01, exact, ["reml", "gcv"])


@pytest.mark.parametrize("criterion", CRITERIA)
def test_targets_with_their_own_gaps_and_lam(ref, criterion):
    model = mf.PSpline(np.linspace(0, 1, 60), n_knots=12)
    y = np.column_stack([ref.noisy_wave(60, 0), ref.noisy_wave(60, 1, 0.2), ref.noisy_wave(60, 2)])
    fit = model.fit(y, per_target=True, criterion=criterion)
    for j in range(3):
        alone = model.fit(y[:, j], criterion=criterion)
        assert fit.lam[j] == pytest.approx(alone.lam, rel=5e-3)
        assert_allclose(fit.predict([0.3], 1)[:, j], alone.predict([0.3], 1), rtol=1e-3)
        assert_allclose(fit.loo_residuals[:, j], alone.loo_residuals, atol=1e-3)


def test_penalty_weights_of_zero_free_coefficients(ref):
    x, y, penalty = np.linspace(0, 1, 30), ref.noisy_wave(30), np.ones(INTERVALS + 1)
    penalty[-2:] = 0
    rows = differences(3, 2, False)
    exact = ref.dense_fit(y, 2.0, rows.T * penalty @ rows, 4, basis=basis(x, 3, False))
    model = mf.PSpline(x, n_knots=INTERVALS + 1, penalty=penalty)
    ref.assert_same_fit(model, y, 2.0, exact, ["reml"])
    with pytest.raises(ValueError, match="cut off the interval after knot 6"):
        model.fit(np.where(x < 0.85, y, np.nan), 2.0)


def test_compiled_kernels_match_dense_algebra(ref, monkeypatch):
    monkeypatch.setattr("mfshrink.structures.series.kernels.launch.PATIENCE", 0)
    x, y = np.linspace(0, 1, 60), ref.noisy_wave(60, gaps=0.2)
    rows = differences(3, 2, False)
    exact = ref.dense_fit(y, 0.1, rows.T @ rows, 2, basis=basis(x, 3, False))
    fit = mf.PSpline(x, n_knots=INTERVALS + 1).fit(y, 0.1)
    assert_allclose(fit.fitted, exact.fitted)
    assert_allclose(fit.stderr, exact.stderr)
    assert_allclose(fit.smoother.T @ x, exact.matrix.T @ x, atol=1e-12)
    assert_allclose(mf.spectrum(fit.smoother).var(), exact.eigenvalues @ (1 - exact.eigenvalues))


def test_cutoff_halves_that_period():
    x = np.linspace(0, 4, 400, endpoint=False)
    fit = mf.PSpline(x, n_knots=41, periodic=True, bounds=(0, 4)).fit(
        np.cos(2 * np.pi * x), cutoff=1
    )
    assert fit.fitted[0] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_knots": 1}, "n_knots must be at least 2"),
        ({"degree": 6}, "degree must be from 0 to 5"),
        ({"bounds": (1, 3)}, "outside the bounds at index 0"),
        ({"bounds": (3, 1)}, "a lower and a higher"),
        ({"order": 4}, "needs 4 distinct points"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        mf.PSpline([0, 1, 1, 2], **options)
