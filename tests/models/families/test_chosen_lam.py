"""The choice of lam, the dispersion, and the bands that rest on them."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import expit

import mfshrink as mf
from family_reference import caution_at, draw, laplace, marginal_variance
from mfshrink import terms
from mfshrink.fitting.laplace import _Secant
from reference import differences
from scaling.differential import problem, responses


def least(criterion, lams):
    """For each lam with the others held, the vertex of a parabola in its log; and its value."""
    points = np.log(np.atleast_1d(lams))
    here, nudges = criterion(points), 0.02 * np.eye(len(points))
    up, down = (np.array([criterion(points + sign * n) for n in nudges]) for sign in (1, -1))
    assert (up + down > 2 * here).all()
    steps = -0.01 * (up - down) / (up + down - 2 * here)
    return np.exp(points + steps), here + (up - down) @ steps / 0.08


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("kind", ["tall", "wide", "free column", "series", "grid"])
def test_lam_minimises_laplaces_criterion(kind, family):
    rng = np.random.default_rng(0)
    if kind in ("series", "grid"):
        shape = (90,) if kind == "series" else (9, 10)
        model, B, root = mf.Whittaker(shape), np.eye(90), differences(shape, 2)
        P, eta = root.T @ root, 2 * np.sin(np.indices(shape).sum(axis=0) * 9 / sum(shape))
    else:
        p = 100 if kind == "wide" else 25
        X = rng.standard_normal((80, 4)) @ rng.standard_normal((4, p)) + rng.normal(size=(80, p))
        factors = 1.0 * (np.arange(p) >= (kind == "free column"))
        model, B = mf.Ridge(X, penalty=factors), np.column_stack([np.ones(80), X])
        P, eta = block_diag(0, np.diag(factors)), X @ rng.standard_normal(p) / (1.3 * p**0.5)
    y = draw(family, eta, rng)

    fit = model.fit(y, family=family, dispersion=1)
    caution = caution_at(B, fit.lam * P, y.ravel(), family)

    def criterion(point):
        return laplace(B, np.exp(point) * P, y.ravel(), family, caution=caution)

    best, lowest = least(criterion, fit.lam)
    assert_allclose(fit.lam, best, 0.02)
    assert_allclose(fit.score, laplace(B, fit.lam * P, y.ravel(), family), atol=1e-3)
    if kind != "series":  # a rise of 1 is one standard error
        probed = model.fit(y, family=family, dispersion=1, method="iterative")
        assert criterion(np.log(probed.lam)) < lowest + 0.3


@pytest.mark.parametrize(("method", "rtol"), [("auto", 0.03), ("iterative", 0.15)])
def test_variances_of_factors_with_many_rows_to_a_level_are_laplaces(method, rtol):
    rng = np.random.default_rng(1)
    table = {"g": np.arange(900) % 15, "h": rng.integers(8, size=900), "x": rng.random(900)}
    eta = 0.5 * rng.standard_normal(15)[table["g"]] + rng.standard_normal(8)[table["h"]]
    y = draw("binomial", eta + table["x"], rng)
    model = mf.Additive(table, [terms.linear("x"), terms.factor("g"), terms.factor("h")])
    fit = model.fit(y, family="binomial", method=method)
    B = np.column_stack([np.ones(900), table["x"], np.eye(15)[table["g"]], np.eye(8)[table["h"]]])

    def criterion(points):
        S = np.diag(np.repeat([0, *np.exp(points)], [2, 15, 8]))
        return laplace(B, S, y, "binomial", profiled=True)

    best = least(criterion, list(fit.lam.values()))[0]
    assert_allclose([fit.terms[name].variance.value for name in "gh"], 1 / best, rtol)


@pytest.mark.parametrize(
    ("family", "rows", "variance", "level", "kind"),
    [
        ("binomial", 2, 2, -1.5, "factor"),
        ("binomial", 3, 12, -2, "groups"),
        ("binomial", 5, 1, 0, "slope"),
        ("binomial", 30, 1, -1, "factor"),  # its levels straddle the size at which quadrature stops
        ("poisson", 2, 1, -1.5, "iterative"),
    ],
)
def test_a_variance_maximises_the_exact_likelihood(family, rows, variance, level, kind):
    rng, count = np.random.default_rng(rows), 900 // rows
    x, g = rng.standard_normal(900), np.arange(900) // rows
    z = rng.standard_normal(900) if kind == "slope" else np.ones(900)
    y = draw(family, level + 0.7 * x + z * rng.normal(0, variance**0.5, count)[g], rng)
    if kind == "groups":
        X, is_level = (
            sp.hstack([x[:, None], sp.eye_array(count).tocsr()[g]]),
            np.arange(count + 1) > 0,
        )
        model = mf.Ridge(X, penalty=1.0 * is_level, groups=np.where(is_level, "g", "x"))
    else:
        listed = [terms.linear("x"), terms.factor("g", by="z", name="g")]
        model = mf.Additive({"x": x, "g": g, "z": z}, listed)
    fit = model.fit(y, family=family, dispersion=1, method=kind if kind == "iterative" else "auto")
    best, stderr = marginal_variance(np.c_[np.ones(900), x], z, y, family, rows)
    assert_allclose(1 / fit.lam["g"], best, 0.04)
    assert kind == "groups" or 0.75 < fit.terms["g"].variance.stderr / stderr < 1.35


def test_variances_that_the_data_cannot_fix_stay_moderate():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(400)
    y, listed = 1.0 * (x + rng.standard_normal(400) > 1), [terms.linear("x"), terms.factor("g")]
    alone = mf.Additive({"x": x, "g": np.arange(400)}, listed).fit(y, family="binomial")
    assert alone.df.value < 10
    agreed = mf.Additive({"x": x, "g": np.arange(400) // 2}, listed)
    assert 20 < agreed.fit(np.repeat(y[:200], 2), family="binomial").terms["g"].variance.value < 200


def test_sparse_counts_are_not_taken_for_overdispersed():
    rng, g = np.random.default_rng(0), np.arange(6000) // 2
    y = draw("poisson", rng.normal(-2, 1.7, 3000)[g], rng)
    fit = mf.Additive({"g": g}, [terms.factor("g")]).fit(y, family="poisson")
    assert_allclose([fit.noise_var, fit.terms["g"].variance.value], [1, 1.7**2], 0.15)


@pytest.mark.parametrize("kind", ["ridge", "groups", "spline"])
def test_repeated_rows_with_offsets_choose_as_weights_do(kind):
    rng, rows = np.random.default_rng(1), np.r_[0:40, 0:15]
    X, offset, x = rng.standard_normal((40, 90)), rng.normal(0, 0.5, 40), rng.random(40)
    y = draw("gamma", X[:, 0] / 3 + np.sin(5 * x) + offset, rng)

    def chosen(rows, **weights):
        groups = np.arange(90) % 2 if kind == "groups" else None
        model = mf.Spline(x[rows], **weights) if kind == "spline" else None
        model = model or mf.Ridge(X[rows], groups=groups, **weights)
        return model.fit(y[rows], family="gamma", offset=offset[rows]).fitted[:40]

    assert_allclose(chosen(rows), chosen(slice(None), weights=np.bincount(rows)), 1e-3)


def test_shares_with_their_trials_are_the_rows_behind_them():
    rng = np.random.default_rng(2)
    x, trials = np.linspace(0, 1, 60), rng.integers(1, 12, 60)
    rows = np.repeat(np.arange(60), trials)
    y = draw("binomial", 2 * np.sin(7 * x[rows]), rng)
    each = mf.PSpline(x[rows], n_knots=15).fit(y, family="binomial")
    shares = np.bincount(rows, y) / trials
    pooled = mf.PSpline(x, n_knots=15, weights=trials).fit(shares, family="binomial")
    assert_allclose([pooled.lam, pooled.noise_var], [each.lam, 1], 0.01)


def test_overdispersed_counts_and_shares_are_not_undersmoothed():
    rng, t = np.random.default_rng(3), np.linspace(0, 1, 600)
    mean = 40 * np.exp(np.sin(7 * t))
    y = rng.poisson(rng.gamma(mean / 9, 9))  # its variance is 10 times its mean
    fit, plain = (mf.smooth(y, family="poisson", dispersion=known) for known in (None, 1))
    assert 8 < fit.noise_var < 12 and fit.df.value < 15 and plain.df.value > 100
    # A season with no cases says nothing about the dispersion.
    assert 8 < mf.smooth(np.r_[y, np.zeros(600)], 1e5, family="poisson").noise_var < 16
    shares = rng.binomial(200, expit(np.sin(7 * t) + 0.4 * rng.standard_normal(600))) / 200
    fit = mf.smooth(shares, weights=np.full(600, 200), family="binomial")
    assert fit.df.value < 15 and fit.noise_var > 5


def test_counts_whose_variance_grows_as_their_square_are_not_interpolated():
    rng, mean = np.random.default_rng(0), 1e4 * np.exp(-(((np.arange(200) - 100) / 20) ** 2))
    Y = rng.poisson(rng.gamma([[30], [1e9]], mean / np.array([[30], [1e9]])))
    fit = mf.smooth(Y, axis=1, family="poisson", per_target=True)
    assert (np.abs(fit.fitted - mean).max(axis=1) < [900, 100]).all() and fit.df.value[0] < 15
    assert "held-out" in fit.remarks[0]
    assert fit.band()[1][1, :20].max() < 20  # where every count is 0
    mean = np.outer(mean[60:140:4], mean[60:140:4]) / 1e5
    y = rng.poisson(rng.gamma(5, mean / 5))
    assert (
        np.std(mf.Whittaker(y.shape).fit(y, family="poisson", method="iterative").fitted - mean)
        < 40
    )


def test_uneven_weights_do_not_let_gcv_take_noise_for_a_season():
    mean = 4000 * np.exp(2 * np.sin(np.arange(300) / 30))
    Y = np.random.default_rng(0).poisson(np.random.default_rng(1).gamma(10, mean / 10, (64, 300)))
    assert mf.smooth(Y, axis=1, family="poisson", per_target=True).df.value.max() < 80


def test_closed_weekends_are_not_separation():
    days = np.arange(300)
    y = np.random.default_rng(0).poisson(50 + 30 * np.sin(days / 30)) * (days % 7 < 5)
    assert np.isfinite(mf.smooth(y, family="poisson").linear_predictor).all()


def test_shares_without_trials_have_their_own_dispersion():
    y = np.random.default_rng(0).beta(40 + 20 * np.sin(np.arange(300) / 30), 50)
    assert_allclose(mf.smooth(y, family="binomial").noise_var, 1 / 90, 0.2)


def test_a_close_fit_does_not_shrink_the_dispersion_of_gamma():
    rng, g = np.random.default_rng(0), np.arange(3000) // 2
    y = rng.gamma(2, np.exp(rng.standard_normal(1500)[g]) / 2)
    fit = mf.Additive({"g": g}, [terms.factor("g")]).fit(y, family="gamma")
    assert_allclose([fit.noise_var, fit.terms["g"].variance.value], [0.5, 1], 0.1)


def test_a_short_season_is_not_taken_for_overdispersion():
    mean = 50 * np.exp(0.3 * np.sin(np.arange(240) * np.pi / 3))
    fit = mf.smooth(np.random.default_rng(4).poisson(mean), family="poisson")
    assert np.std(fit.fitted - mean) < 0.7 * np.std(mean)


@pytest.mark.parametrize(("family", "level"), [("binomial", 0), ("poisson", -1), ("gamma", 9)])
def test_bands_cover_the_means_and_new_observations(family, level):
    rng = np.random.default_rng(5)
    eta = np.tile(level + 1.5 * np.sin(np.arange(400) / 50), (24, 1))
    fit = mf.smooth(draw(family, eta, rng), axis=1, family=family, per_target=True)
    mean, new = expit(eta) if family == "binomial" else np.exp(eta), draw(family, eta, rng)
    for values, (low, high) in (mean, fit.band()), (new, fit.band(prediction=True)):
        assert np.mean((low <= values) & (values <= high)) > 0.92
        assert low.min() >= 0 and np.mean(high - low) < 4.5 * np.mean(np.std(new, axis=0))


def test_a_search_that_nears_separation_does_not_leap_back():
    y = 1.0 * (np.sin(np.arange(120) / 6) > 0)
    root, lam = (
        differences((120,), 2),
        mf.Whittaker(120, weights=np.full(120, 5)).fit(y, family="binomial").lam,
    )
    B = np.repeat(np.eye(120), 5, axis=0)
    P, rows = root.T @ root, B @ y
    caution = caution_at(B, lam * P, rows, "binomial")
    best = least(lambda t: laplace(B, np.exp(t) * P, rows, "binomial", caution=caution), lam)[0]
    assert caution > 1.1 and lam == pytest.approx(best[0], rel=0.1)


@pytest.mark.parametrize("steps", [None, 1])
def test_an_iterative_search_finds_signal_between_columns_that_nearly_repeat(steps, monkeypatch):
    """If it takes too many steps, the direct route chooses lam."""
    monkeypatch.setattr("mfshrink.fitting.proposals.patience", lambda problem: steps)
    rng = np.random.default_rng(0)
    common, apart = rng.standard_normal((2, 400, 10))
    X = np.hstack([common, common + 1e-3 * apart])
    y = draw("poisson", common.sum(axis=1) / 6 + apart.sum(axis=1) / 4, rng)
    fits = [mf.Ridge(X).fit(y, family="poisson", method=m) for m in ("direct", "iterative")]
    assert fits[0].lam < 1e-3 and fits[1].lam == pytest.approx(fits[0].lam, rel=0.3)
    assert fits[1].method.startswith("iterative")


def test_df_cutoff_and_other_criteria():
    y = draw("poisson", 1 + np.sin(np.arange(200) / 20), np.random.default_rng(6))
    assert_allclose(mf.smooth(y, df=9, family="poisson").df.value, 9, 1e-4)
    model = mf.Additive({"t": np.arange(200)})
    assert_allclose(model.fit(y, df=9, family="poisson").df.value, 9, 1e-4)
    fit = mf.smooth(y, cutoff=50, family="poisson")
    assert_allclose(fit.lam, fit.fitted.mean() / (2 * np.sin(np.pi / 50)) ** 4, 1e-4)
    assert 5 < mf.smooth(y, criterion="gcv", family="poisson").df.value < 15
    with pytest.raises(ValueError, match="only REML"):
        model.fit(y, criterion="gcv", family="poisson")


def test_each_axis_of_a_surface_has_its_own_lam():
    eta = np.tile(2 + np.sin(np.arange(14) / 2), (12, 1))
    y = draw("poisson", eta, np.random.default_rng(7))
    lams = mf.smooth(y, axis=(0, 1), per_axis=True, family="poisson").lam
    assert lams[0] > 10 * lams[1]


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_no_signal_ends_at_infinity(method):
    X, y = np.repeat(np.eye(10), 4, axis=0), np.tile([0, 1, 1, 1], 10)
    for model in mf.Ridge(X), mf.Ridge(X, groups=np.arange(10) % 2):
        fit = model.fit(y, family="binomial", method=method)
        assert fit.at_boundary and fit.df.value == 1
        assert_allclose(fit.fitted, 0.75, 1e-6)


def test_an_iteration_with_no_signal_does_not_solve_at_the_top_of_its_range():
    case = problem(7007)  # a normalised Laplacian, whose null space holds only to rounding
    family, y = responses.draw(case)
    assert responses.is_separated(case.dense, family, y)
    with pytest.raises(ValueError, match="separated"):
        case.model().fit(y, family=family, method="iterative")


def test_the_secant_closes_in_on_a_jump_and_still_travels_after_turning_back():
    secant, point, is_inner = _Secant((1,)), np.zeros(1), np.ones(1, bool)
    for target in 0.7, 9.0:
        for _ in range(40 if target > 1 else 20):
            point += secant(np.where(point < target, 5.0, -0.4), is_inner)
        assert abs(point[0] - target) < 0.1


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("is_rate", [True, False])
def test_a_band_covers_rare_events_under_fractional_weights(family, is_rate):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(2000, 2)), rng.uniform(0.5, 3, 2000)
    if family == "poisson":
        exposures = weights if is_rate else 1
        y = rng.poisson(0.3 * np.exp(0.3 * X[:, 0]) * exposures) / exposures
    else:
        y, weights = 1.0 * (rng.random(2000) < 0.3), np.ceil(9 * weights) if is_rate else weights
    low, high = mf.Ridge(X, weights=weights).fit(y, family=family).band(prediction=True)
    assert np.mean((low <= y) & (y <= high)) > 0.95
    assert np.median(high) <= 3


@pytest.mark.parametrize("unit", [1, 1e5])
@pytest.mark.parametrize("digits", [3, 15])
def test_a_band_covers_rates_that_are_rounded_or_rescaled(unit, digits):
    rng = np.random.default_rng(0)
    X, people = rng.normal(size=(2000, 2)), rng.integers(20, 90, 2000)
    y = np.round(unit * rng.poisson(0.01 * np.exp(0.3 * X[:, 0]) * people) / people, digits)
    low, high = mf.Ridge(X, weights=people).fit(y, family="poisson").band(prediction=True)
    assert np.mean((low <= y) & (y <= high)) > 0.95
    assert np.median(high * people / unit) <= 4


def test_a_band_covers_the_zeros_among_large_whole_amounts():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 2)), np.rint(rng.gamma(2 * rng.poisson(2, 2000), 4000))
    low, high = mf.Ridge(X).fit(y, family="poisson").band(prediction=True)
    assert np.mean((low <= y) & (y <= high)) > 0.95
