"""New points and derivatives, with standard errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf

N = 30


def wave(size=N, noise=0.1):
    y = np.sin(np.arange(size) / 5) + noise * np.random.default_rng(0).standard_normal(size)
    y[10:13] = np.nan
    return y


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_whole_positions_match_the_dense_posterior_of_a_longer_series(order):
    weights = np.random.default_rng(1).uniform(1, 3, N) * 1e8
    fit = mf.smooth(wave(), 4e8, order=order, weights=weights)
    padded = np.pad(weights * ~np.isnan(wave()), 5)
    root = np.diff(np.eye(N + 10), order, axis=0)
    inverse = np.linalg.inv(np.diag(padded) + 4e8 * root.T @ root)
    mean = inverse @ (padded * np.pad(np.nan_to_num(wave()), 5))
    for deriv, rows in (0, np.eye(N + 10)[1:-1]), (2, np.diff(np.eye(N + 10), 2, axis=0)):
        values, stderr = fit.predict(np.arange(-4, N + 4), deriv, return_stderr=True)
        assert_allclose(values, rows @ mean, atol=1e-6)
        if deriv == 0 or order != 3:  # order 3 adds what differences miss of the derivative
            assert_allclose(stderr**2, np.diag(rows @ inverse @ rows.T) * fit.noise_var, 1e-5)


@pytest.mark.parametrize(("lam", "rtol"), [(300.0, 0.05), (0.0, 0.5)])
def test_between_the_points_it_is_much_like_a_spline(lam, rtol):
    y, new = wave(80), np.array([-3.5, 0.5, 11.25, 40.5, 78.7, 83.1])
    ours, spline = mf.smooth(y, lam), mf.smooth(y, lam, x=np.arange(80))
    for deriv in 0, 1:
        values, stderr = ours.predict(new, deriv, return_stderr=True)
        expected, spread = spline.predict(new, deriv, return_stderr=True)
        assert (np.abs(values - expected) < spread).all()
        assert_allclose(stderr[2:4], spread[2:4], rtol)


def test_derivatives_are_those_of_the_values():
    fit, new = mf.smooth(wave() + 1e3, 2.0), np.array([-2.3, 4.4, 11.5, 31.7])
    for deriv in 0, 1:
        slopes = (fit.predict(new + 1e-4, deriv) - fit.predict(new - 1e-4, deriv)) / 2e-4
        assert_allclose(fit.predict(new, deriv + 1), slopes, atol=1e-7)


def test_slope_of_a_spline_has_the_variance_of_its_gaussian_process():
    rng = np.random.default_rng(0)
    x, new, weights = rng.uniform(1, 9, N), np.array([0.5, 4.0, 11.0]), rng.uniform(1, 3, N)
    fit = mf.smooth(np.sin(x) + 0.1 * rng.standard_normal(N), 0.3, x=x, weights=weights)
    # An integrated Wiener process from 0, plus a line with a flat prior.
    low, high = np.minimum.outer(x, x), np.maximum.outer(x, x)
    covariance = (high * low**2 / 2 - low**3 / 6) / 0.3 + np.diag(1 / weights)
    early = np.minimum.outer(x, new)
    cross = np.vstack([(x[:, None] * early - early**2 / 2) / 0.3, [0] * 3, [1] * 3])
    line = np.vander(x, 2, increasing=True)
    system = np.block([[covariance, line], [line.T, np.zeros((2, 2))]])
    expected = new / 0.3 - (cross * np.linalg.solve(system, cross)).sum(axis=0)
    stderr = fit.predict(new, 1, return_stderr=True)[1]
    assert_allclose(stderr**2, expected * fit.noise_var, 1e-7)


@pytest.mark.parametrize("x", [None, np.arange(N)[::-1]], ids=["whittaker", "spline"])
@pytest.mark.parametrize("own_weights", [False, True])
def test_each_series_has_its_own_gaps_weights_and_lam(x, own_weights):
    y, lams = np.column_stack([wave(), wave()[::-1]]), np.array([1.0, np.inf])
    weights = np.random.default_rng(0).uniform(1, 3, y.shape) ** own_weights
    together = mf.smooth(y, lams, x=x, axis=0, weights=weights if own_weights else None)
    found = np.array(together.predict([11.5, 33], 1, return_stderr=True))
    for j in 0, 1:
        alone = mf.smooth(y[:, j], lams[j], x=x, weights=weights[:, j])
        assert_allclose(found[..., j], alone.predict([11.5, 33], 1, return_stderr=True))


def test_values_with_correlated_noise():
    fit = mf.smooth(wave(), 3.0, ar1=0.5)
    longer = mf.smooth(np.r_[wave(), [np.nan] * 3], 3.0, ar1=0.5)
    assert_allclose(fit.predict(np.arange(N + 3)), longer.fitted, atol=1e-8)


def test_new_points_that_are_not_positions():
    fit = mf.smooth(wave())
    with pytest.raises(TypeError, match=r"x=y\.index"):
        fit.predict(np.array(["2020-01-01"], "M8[D]"))
    with pytest.raises(ValueError, match="are positions"):
        fit.predict([1.7e9])


@pytest.mark.parametrize("order", [1, 2, 3])
def test_each_side_of_a_cut_is_the_curve_that_it_would_be_alone(order, tmp_path):
    rng = np.random.default_rng(0)
    y, penalty = rng.normal(size=40) + 100 * (np.arange(40) >= 20), np.ones(40 - order)
    penalty[20 - order : 20] = 0
    fit = mf.smooth(y, 10.0, order=order, penalty=penalty)
    fit.save(tmp_path / "fit.mfs")
    for first, x in (0, np.array([17.5, 18, 18.5, 19])), (20, np.array([20, 20.5, 21, 21.5])):
        alone = mf.smooth(y[first : first + 20], 10.0, order=order)
        for deriv in range(min(order, 2)):
            values, stderr = fit.predict(x, deriv, return_stderr=True)
            expected, their_stderr = alone.predict(x - first, deriv, return_stderr=True)
            assert_allclose(values, expected, atol=0.05)
            ratios = stderr / their_stderr * (alone.noise_var / fit.noise_var) ** 0.5
            assert ((ratios > 0.95) & (ratios < 1.35)).all()  # a cubic from one side errs more
            assert_allclose(mf.load(tmp_path / "fit.mfs").predict(x, deriv), values)
    within, stderr = fit.predict([19.25], return_stderr=True)
    assert within == pytest.approx([0.75, 0.25] @ fit.fitted[19:21])
    assert stderr == np.inf


def test_corners_short_pieces_and_cuts_at_the_ends():
    y = np.array([9.0, 0, 1, 2, 3, 2, 1, 0, 50, 51, 52, -7])
    penalty = [0, 1, 1, 0, 1, 1, 0, 0, 1, 0]
    fit, x = mf.smooth(y, 5.0, penalty=penalty), np.arange(0, 11.1, 0.25)
    assert_allclose(fit.predict(x), np.interp(x, np.arange(12), y), atol=1e-9)
    noisy = mf.smooth(y + np.cos(3 * y), 5.0, penalty=penalty)
    assert_allclose(noisy.predict(x, return_stderr=True)[1][::4], noisy.stderr)
    assert_allclose(fit.predict([1, 3.5, 4.5, 7, 8, 9.5], 1), [1, 1, -1, -1, 1, 1])


def test_points_that_repeat_exactly_leave_an_interpolant_its_doubt_between_them():
    x, new = np.r_[np.arange(10.0), 3, 3, 7], [0.5, 11]
    once, again = (mf.Spline(own).fit(np.sin(own), 0) for own in (x[:10], x))
    ratios = again.predict(new, return_stderr=True)[1] / once.predict(new, return_stderr=True)[1]
    assert ((ratios > 0.5) & (ratios < 3)).all()
    assert not again.stderr.any()
