"""Responses that have no finite fit, or that strain the loop; and baselines."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import mfshrink as mf
from family_reference import draw, newton, parts
from mfshrink import terms
from reference import differences

X = np.random.default_rng(0).standard_normal((120, 4))
SIDES, T = 1.0 * (X[:, 0] > 0), np.linspace(0, 1, 120)


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_separation_is_named_unless_a_penalty_holds_it(method):
    options, is_rare = {"family": "binomial", "method": method}, np.arange(120) < 6
    some = (X[:, 1] + np.sin(99 * T) > 0) & ~is_rare
    listed = [terms.smooth("x"), terms.linear("rare")]
    for model, y, lam in [
        (mf.Ridge(X), SIDES, 0),
        (mf.Ridge(X, penalty=[0, 1, 1, 1]), SIDES, None),
        (mf.Ridge(np.column_stack([X, is_rare])), some, 0),
        (mf.Additive({"x": X[:, 1], "rare": is_rare}, listed), some, None),
    ]:
        with pytest.raises(ValueError, match="separated"):
            model.fit(y, lam, **options)
    exact = newton(np.c_[np.ones(120), X], block_diag(0, 1e-6 * np.eye(4)), SIDES, "binomial")[0]
    assert_allclose(mf.Ridge(X).fit(SIDES, 1e-6, **options).coef, exact[1:], 1e-5)
    assert 0 < mf.Ridge(X).fit(SIDES, **options).lam < 1


@pytest.mark.parametrize("model", [mf.Ridge(X), mf.Whittaker(120), mf.Additive({"t": T})])
@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (np.ones(120), {"family": "binomial"}, "only one class"),
        (np.zeros(120), {"family": "poisson"}, "no events"),
        (2 * SIDES - 1, {"family": "binomial"}, "0 or 1.* -1 at index"),
        (SIDES - 0.5, {"family": "poisson"}, "zero or positive"),
        (SIDES, {"family": "gamma"}, "positive.* 0 at index"),
        (T, {"family": "poisson", "offset": np.full(120, -np.inf)}, "exposure is 0"),
        (T, {"family": "poisson", "offset": np.full(120, np.nan)}, "offset must be finite"),
        (T, {"offset": T[1:]}, "offset must be a number or have shape"),
        (T, {"family": "logistic"}, "family must be one of"),
        (T, {"family": "poisson", "dispersion": 0}, "dispersion"),
    ],
)
def test_an_error_names_the_cause(model, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(y, **options)


def test_what_a_family_cannot_be_combined_with():
    with pytest.raises(TypeError, match="squared error only"):
        mf.PCR(X).fit(SIDES, family="binomial")
    with pytest.raises(ValueError, match="ar1"):
        mf.smooth(T, ar1=0.5, family="poisson")
    with pytest.raises(ValueError, match="negative"):
        mf.Ridge(X).fit(T, -1, family="poisson")
    with pytest.raises(ValueError, match="tau"):
        mf.Expectile(1)
    with pytest.raises(mf.ConvergenceError, match="max_iter") as caught:
        mf.Ridge(X).fit(SIDES, 1, family="binomial", method="iterative", max_iter=1)
    assert 0 < caught.value.result.fitted.min() < caught.value.result.fitted.max() < 1


def test_zero_exposure_is_a_gap_that_expects_nothing():
    exposure = 3.0 * (np.arange(120) % 5 > 0)
    y = np.random.default_rng(1).poisson(exposure * np.exp(np.sin(6 * T)))
    with np.errstate(divide="ignore"):
        fit = mf.smooth(y, family="poisson", offset=np.log(exposure))
    rates = mf.smooth(y / 3, weights=exposure, family="poisson")
    assert_allclose(fit.fitted, exposure * rates.fitted, 1e-3)
    assert_allclose(fit.predict(np.arange(120)), rates.fitted, 1e-3)
    assert not fit.stderr[::5].any() and not fit.band()[1][::5].any()


def test_a_long_end_of_rare_counts_is_left_unfilled():
    y = draw("poisson", np.sin(np.arange(1000) / 40) - 1.2, np.random.default_rng(6))
    y[700:] = y[300:310] = np.nan
    fit = mf.smooth(y, family="poisson")
    assert np.isfinite(fit.fitted[:720]).all() and np.nanmax(fit.band()[1]) < 200


def test_series_without_a_finite_fit_are_empty_in_a_batch():
    Y = np.random.default_rng(2).poisson(2, (5, 120)).astype(float)
    Y[1], Y[2], Y[3] = 0, np.nan, np.arange(120) == 0
    fit = mf.smooth(Y, 100, axis=1, family="poisson", offset=np.ones(Y.shape))
    assert fit.empty.tolist() == [False, True, True, True, False]
    assert_allclose(fit.fitted[4], mf.smooth(Y[4], 100, family="poisson").fitted, 1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_the_gradient_vanishes_on_wild_series(seed):
    """Means from 1e-30 to 1e9, lone spikes, and heavy tails."""
    rng = np.random.default_rng(seed)
    family = ["poisson", "gamma", "binomial", mf.Expectile(1e-3)][seed % 4]
    eta = np.sin(rng.uniform(4, 15) * T) * rng.choice([1, 5, 20])
    if family == "poisson":
        y = draw(family, eta - eta.max() + rng.choice([1, np.log(1e9)]), rng)
    else:
        y = rng.gamma(0.1, np.exp(eta)) if family == "gamma" else draw(family, eta, rng)
    y[rng.integers(20, 100)] = 1 if family == "binomial" else 1e4 * y.max()
    lam, root = 10.0 ** rng.integers(-1, 5), differences((120,), 2)
    found = mf.smooth(y, lam, family=family, rtol=1e-9).linear_predictor
    _, score, curvature, _ = parts(family, y, found)
    hessian = np.diag(curvature) + lam * root.T @ root
    step = np.linalg.solve(hessian, score - lam * root.T @ np.diff(found, 2))
    assert np.abs(step).max() < 1e-6 * np.abs(found).max()


def test_counts_of_a_billion_keep_their_noise():
    mean = 1e9 * np.exp(X[:, 0])
    y = np.random.default_rng(3).poisson(mean)
    fit = mf.Ridge(X).fit(y, family="poisson")
    assert_allclose(fit.deviance, np.sum((y - fit.fitted) ** 2 / fit.fitted), 1e-4)
    assert 0.7 < fit.noise_var < 1.3 and np.abs(fit.coef - [1, 0, 0, 0]).max() < 1e-5
    mean = 1e9 * np.exp(np.sin(6 * T))
    low, high = mf.smooth(np.random.default_rng(3).poisson(mean), family="poisson").band()
    assert np.mean((low < mean) & (mean < high)) > 0.9


@pytest.mark.parametrize(("family", "level"), [("poisson", -1), ("poisson", 3), ("gamma", 0)])
def test_a_robust_fit_drops_the_spikes_alone(family, level):
    y = draw(family, level + np.sin(np.arange(600) / 60), np.random.default_rng(4))
    y[[100, 350]] = 50 * y.max()
    fit = mf.smooth(y, 1e5, family=family, robust=True)
    assert np.flatnonzero(fit.model.weights == 0).tolist() == [100, 350]
    y[[100, 350]] = np.nan
    assert_allclose(fit.fitted, mf.smooth(y, 1e5, family=family).fitted, 1e-5)
    assert fit.counts["dropped"] == 2


@pytest.mark.parametrize("side", [1, -1])
def test_by_default_an_extreme_expectile_passes_under_peaks_but_follows_a_wave(side):
    rng, t = np.random.default_rng(5), np.linspace(0, 1, 800)
    baseline, noise = 3 * np.exp(-3 * t) + np.sin(5 * t), 0.03 * rng.standard_normal(800)
    peaks = sum(h * np.exp(-(((t - c) / 0.01) ** 2)) for h, c in [(4, 0.2), (2, 0.55), (6, 0.7)])
    family, order = mf.Expectile(0.5 - 0.49 * side), rng.permutation(800)
    y = side * (baseline + peaks + noise)
    for fit, rows in (
        (mf.smooth(y, family=family), np.arange(800)),
        (
            mf.smooth(y[order], x=t[order], family=family),
            order,
        ),
    ):
        assert np.abs(side * fit.fitted - baseline[rows]).max() < 0.25
        assert "baseline" in fit.remarks[0]
    assert np.ptp(mf.smooth(y[100:250], family=family, criterion="reml").fitted) > 3
    wave = np.sin(60 * t)
    assert np.std(mf.smooth(wave + 5 * noise, family=family).fitted - wave) < 0.15


def test_a_dense_ring_keeps_weights_that_span_sixty_decades():
    y, D = 1.0 * (T > 0.5), np.diff(np.eye(120)[np.arange(122) % 120], 2, axis=0)
    fit = mf.Circulant(120).fit(y, 0.01, family="binomial")
    eta, penalty = fit.linear_predictor, 0.01 * D.T @ D
    _, score, weights, _ = parts("binomial", y, eta)
    inverse = np.linalg.inv(np.diag(weights) + penalty)
    assert_allclose(inverse @ (score - penalty @ eta), 0, atol=1e-3)
    assert fit.df.value == pytest.approx(inverse.diagonal() @ weights, rel=1e-4)
    assert mf.Circulant(120).fit(y, family="binomial").fitted[30] < 0.01


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_one_event_is_no_spike(family):
    for model in mf.Whittaker(120), mf.Additive({"t": T}):
        assert model.fit(np.arange(120) == 45, family=family).fitted.max() < 0.05


def test_skewed_pairs_are_fitted_no_worse_than_their_mean():
    rng, levels = np.random.default_rng(0), np.arange(8000) // 2
    means = np.exp(0.7 * rng.standard_normal(4000))[levels]
    model = mf.Additive({"g": levels}, [terms.factor("g")])
    ratios = means / model.fit(rng.gamma(0.5, 2 * means), family="gamma").fitted
    assert np.mean(ratios - 1 - np.log(ratios)) < 0.7**2 / 2  # the loss of one mean for all


def test_large_weights_that_are_not_whole_count_no_repeats():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(300, 1)), rng.random(300) < 0.3, rng.uniform(1, 3, 300)
    small, large = (mf.Ridge(x, weights=k * weights).fit(y, family="binomial") for k in (1, 1e7))
    np.testing.assert_allclose(large.stderr, small.stderr, rtol=0.02)
