"""Inputs on which models with several penalties once went wrong."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import stats

import mfshrink as mf
from mfshrink import terms
from mfshrink.fitting import reml
from mfshrink.linalg import cg
from mfshrink.structures.additive import routes, starts
from scaling.differential import problem
from scaling.differential.checks import check
from scaling.differential.mixed import Mixed, Part

ROUTES = ["direct", "iterative"]


def factors(table):
    return mf.Additive(table, list(map(terms.factor, table)))


@pytest.mark.parametrize("method", ROUTES)
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_y_whose_squares_are_out_of_range(table, method, scale):
    model = mf.Additive(table, [terms.factor("h"), terms.smooth("x")])
    plain, scaled = (model.fit(s * table.y, method=method) for s in (1, scale))
    assert scaled.lam == pytest.approx(plain.lam, rel=1e-3)
    assert_allclose(scaled.fitted / scale, plain.fitted, atol=1e-4)


def test_an_iteration_tells_nested_factors_apart_under_little_noise():
    rng, pupil = np.random.default_rng(0), np.arange(2700) // 3
    y = rng.normal(size=300)[pupil // 3] + rng.normal(size=900)[pupil] + rng.normal(size=2700) / 300
    model = factors({"class": pupil // 3, "pupil": pupil})
    exact, probed = (model.fit(y, method=method).terms for method in ROUTES)
    for name, term in exact.items():
        assert_allclose(probed[name].variance.value, term.variance.value, rtol=0.05)
        assert_allclose(probed[name].variance.interval, term.variance.interval, rtol=0.1)


@pytest.mark.parametrize("method", ROUTES)
def test_a_column_of_names_is_left_to_the_noise(table, method):
    named = table[["x", "g"]].assign(name=[f"row {i}" for i in table.index])
    fit = mf.Additive(named).fit(table.y, method=method)
    without = mf.Additive(table[["x", "g"]]).fit(table.y)
    assert fit.lam["name"] == np.inf
    assert fit.noise_var == pytest.approx(without.noise_var, rel=0.01)


@pytest.mark.parametrize("lam", [1e-15, 30.0])
def test_times_among_more_columns_than_rows(lam):
    rng, groups = np.random.default_rng(1), np.arange(700) // 350
    X, y = rng.normal(size=(40, 700)), rng.normal(size=40)
    X[:, [3, 500]] = 1.7e9 + rng.uniform(0, 3e7, (40, 2))
    parts = [Part(g, X[:, groups == g], np.ones((1, 350))) for g in (0, 1)]
    dense = Mixed(parts, np.ones(40), y, True).family(np.array([lam, lam]))
    fit = mf.Ridge(X, groups=groups).fit(y, lam)
    assert_allclose(fit.fitted, dense.fitted(1.0), atol=1e-6)
    assert_allclose(fit.df.value, dense.df(1.0), rtol=1e-6)


def test_an_iteration_that_fails_gives_way_to_the_direct_route(monkeypatch):
    monkeypatch.setattr("mfshrink.structures.additive.routes.DENSE_CORE", 0)
    rng = np.random.default_rng(2)
    model, y = factors({name: rng.integers(40, size=300) for name in "ab"}), rng.normal(size=300)
    exact, earlier = model.fit(y, 2.0, method="direct"), model.fit(y, 2.0)
    monkeypatch.setattr(cg, "DEFAULT_MAX_ITER", 1)
    assert earlier.method.startswith("iterative") and model.fit(y).method.startswith("direct")
    assert_allclose(earlier.df.value, exact.df.value)
    assert_allclose(earlier.stderr, exact.stderr, rtol=1e-5)
    with pytest.raises(mf.ConvergenceError):
        model.fit(y, method="iterative")


def test_boosting_is_refused_with_a_remedy(table):
    with pytest.raises(TypeError, match="twice"):
        mf.Boosted(factors(table[["g", "h"]]))


@pytest.mark.parametrize("followed", [0, 1])
def test_a_curve_with_a_trend_and_a_ripple_gets_the_lowest_minimum(followed, monkeypatch):
    monkeypatch.setattr(starts, "_MOST_LINES", followed)  # a model may have more curves than that
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.random(1000)
        y = 10 * np.sin(3 * x) + rng.uniform(0.3, 0.8) * np.sin(rng.uniform(60, 200) * x)
        y += rng.normal(size=1000)
        lam = mf.Additive({"x": x}, [terms.smooth("x", n_knots=80)]).fit(y).lam["x"]
        found, best = (mf.PSpline(x, n_knots=80).fit(y, at, criterion="reml") for at in (lam, None))
        assert found.score < best.score + 1


def test_an_iteration_finds_signal_between_near_copies():
    rng = np.random.default_rng(3)
    first, change = rng.normal(size=(2, 600, 40))
    X, y = np.hstack([first, first + 1e-3 * change]), change.sum(axis=1) + rng.normal(size=600)
    fit = mf.Ridge(X, groups=np.arange(80) % 2).fit(y, method="iterative")
    assert fit.noise_var == pytest.approx(1, rel=0.2)


def test_empty_columns_are_penalised_and_count_in_new_rows():
    rng = np.random.default_rng(4)
    X, y = sp.random_array((60, 20_000), density=2e-4, rng=rng, format="csr"), rng.normal(size=60)
    fit = mf.Ridge(X, groups=np.arange(20_000) % 2).fit(y, 0.5)
    plain, new = mf.Ridge(X).fit(y, 0.5), X[:, ::-1]
    assert_allclose(fit.coef, plain.coef, atol=1e-8)
    assert_allclose(*(own.predict(new, return_stderr=True)[1] for own in (fit, plain)))


def test_the_spectrum_of_a_large_iterative_fit():
    rng = np.random.default_rng(5)
    model = factors({name: rng.integers(400, size=3000) for name in "ab"})
    exact, probed = (mf.spectrum(model.smoother(5.0, method=method)) for method in ROUTES)
    assert_allclose([probed.mean(), probed.var()], [exact.mean(), exact.var()], rtol=0.03)


def test_a_level_seen_only_at_weight_zero_is_as_uncertain_as_a_new_one(table):
    asked = [terms.factor("h"), terms.factor("h", by="u")]
    fit = mf.Additive(table, asked, weights=table.w * (table.h != 3)).fit(table.y, 2.0)
    assert_allclose(fit.stderr, fit.predict(table, return_stderr=True)[1])
    own, new = (fit.terms["h:u"].effect(rows, return_stderr=True)[1] for rows in (None, table))
    assert_allclose(own, new)


def test_more_columns_than_rows_near_interpolation():
    rng, groups = np.random.default_rng(6), np.arange(400) // 200
    X = rng.normal(size=(150, 400))
    model, y = mf.Ridge(X, groups=groups), X @ (rng.normal(size=400) * (1 + groups))
    fit = model.fit(y)
    assert fit.at_boundary and fit._problem.shares[0].optimum.rounds <= 10
    exact, probed = (model.fit(y, {0: 0.6, 1: 0.1}, method=method) for method in ROUTES)
    assert_allclose(probed.noise_var, exact.noise_var, rtol=0.05)


@pytest.mark.parametrize(
    ("seed", "name"),
    [
        pytest.param(100198, "search", id="either axis of a tensor can take the signal"),
        pytest.param(100223, "search", id="lam is 1e-12 of collinear columns"),
        pytest.param(100439, "df", id="times without an intercept"),
        pytest.param(100523, "search", id="two groups go together or not at all"),
        pytest.param(100654, "search", id="next to no noise"),
        pytest.param(100900, "search", id="all the lams fall together"),
        pytest.param(101330, "search", id="a lower minimum with much the same df"),
        pytest.param(100676, "search", id="dummies times years"),
        pytest.param(101181, "search", id="a dropped group can stand in for another"),
        pytest.param(101265, "leverage", id="lam is 1e-11 of the rows' lengths"),
        pytest.param(101377, "search", id="slopes can stand in for intercepts"),
        pytest.param(102048, "search", id="two groups must change places"),
        pytest.param(102164, "search", id="steep slopes where a level's column is short"),
        pytest.param(102782, "search", id="a group with three scales"),
        pytest.param(103230, "search", id="lam is lost beside the squares of times"),
    ],
)
def test_problems_that_the_tester_found(seed, name):
    case = problem(seed)
    case.method = "direct"
    assert not check(case, [name]).findings


@pytest.mark.parametrize("method", ROUTES)
def test_slopes_on_years_beside_intercepts(method, monkeypatch):
    monkeypatch.setattr(routes, "MAX_CORE", 1 if method == "iterative" else routes.MAX_CORE)
    rng, firm, year = np.random.default_rng(7), np.arange(600) // 20, 2000 + np.arange(600) % 20
    y = rng.normal(size=30)[firm] * (year - 2009.5) + rng.normal(size=600)
    asked = [terms.factor("firm"), terms.factor("firm", by="year")]
    fit = mf.Additive({"firm": firm, "year": year}, asked).fit(y, method=method)
    assert fit.noise_var == pytest.approx(1, rel=0.2)


def test_an_iteration_that_is_slow_or_in_doubt_gives_way(monkeypatch):
    monkeypatch.setattr(routes, "DENSE_CORE", 0)
    rng, groups = np.random.default_rng(8), np.arange(90) // 30
    first, change = rng.normal(size=(2, 80, 15))
    X = np.hstack([rng.normal(size=(80, 60)), first, first + 1e-3 * change])
    model, y = mf.Ridge(X, groups=groups), 3 * change.sum(axis=1) + rng.normal(size=80)
    assert model.fit(y, 1.0).method.startswith("iterative")
    assert model.fit(y).method.startswith("direct")
    with pytest.raises(mf.ConvergenceError, match="too faint"):
        model.fit(y, method="iterative")
    monkeypatch.setattr(routes, "_LEAST_PATIENCE", 0)
    assert model.fit(X[:, 0] + rng.normal(size=80)).method.startswith("direct")


def test_a_fit_that_interpolates_has_honest_errors_in_new_rows():
    rng = np.random.default_rng(9)
    X = rng.normal(size=(300, 700))
    X[1] = X[0] + 1e-2 * X[1]
    y = X @ rng.normal(size=700)
    y[1] = y[0]
    fit = mf.Ridge(X[:100], groups=np.arange(700) % 2).fit(y[:100])
    values, errors = fit.predict(X[100:], return_stderr=True)
    assert fit.at_boundary and np.std((values - y[100:]) / errors) == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize(
    ("rows", "levels", "route"),
    [
        (20_010, 999, "direct"),
        (20_010, 1000, "iterative"),
        (3001, 1000, "iterative"),
        (700_000, 2499, "direct"),
    ],
)
def test_crossed_factors_are_iterated_sooner_on_fewer_rows(rows, levels, route):
    model = factors({"a": np.arange(rows) % levels, "b": np.arange(rows) % 3001})
    assert routes.choose(model._description.design, "auto").method.startswith(route)


@pytest.mark.parametrize("method", ROUTES)
def test_terms_that_fit_exactly_keep_their_variances(method):
    rng, a, b = np.random.default_rng(10), np.arange(600) // 15, np.arange(600) % 15
    effects = {"a": 5 * rng.normal(size=40), "b": rng.normal(size=15)}
    model = factors({"a": a, "b": b, "row": np.arange(600)})
    fit = model.fit(effects["a"][a] + effects["b"][b], method=method)
    for name, own in effects.items():
        variance, ends = fit.terms[name].variance, stats.chi2(len(own) - 1).ppf([0.975, 0.025])
        assert variance.value == pytest.approx(own.var(ddof=1), rel=0.08)
        assert_allclose(variance.interval, len(own) * own.var() / ends, rtol=0.25)
    assert fit.at_boundary and fit.noise_var < 1e-3


def test_noise_in_a_flat_gradient_does_not_keep_a_lam_swinging():
    def score_at(lams):
        """The penalty is just over the df while those are few, and otherwise just under."""
        df = 1 / lams
        return reml.Score(df, df * np.where(df < 0.5, 1.5, 0.7), np.diag(1e-2 * df**2), None, 1.0)

    found = reml.minimise(score_at, np.ones(1), tolerance=reml.PROBED_TOLERANCE)
    assert found.rounds < 40 and found.lams[0] > 0.5


def test_factors_with_no_core_to_couple_to():
    rng = np.random.default_rng(11)
    X = sp.hstack([sp.eye_array(40, format="csr")[rng.integers(40, size=300)] for _ in "ab"])
    model, y = mf.Ridge(X, groups=np.arange(80) // 40, intercept=False), rng.normal(size=300)
    assert_allclose(*(model.fit(y, 2.0, method=method).coef for method in ROUTES), atol=1e-5)


def test_a_search_does_not_overshoot_into_interpolation():
    rng, groups = np.random.default_rng(20), np.arange(900) // 300
    X = rng.normal(size=(200, 900))
    y = X @ (rng.normal(size=900) * (1 + groups)) + 10 * rng.normal(size=200)
    mixed = Mixed(
        [Part(g, X[:, groups == g], np.ones((1, 300))) for g in range(3)], np.ones(200), y, True
    )
    fit = mf.Ridge(X, groups=groups).fit(y)
    _, df, penalty = mixed.measures(np.array(list(fit.lam.values())))
    assert_allclose(penalty, df, atol=0.01)
    assert fit._problem.shares[0].optimum.rounds <= 8


def test_an_iteration_counts_the_faint_directions_of_a_wide_design():
    rng = np.random.default_rng(13)
    X = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 200)) + 1e-4 * rng.normal(size=(40, 200))
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    fit = mf.Ridge(X, groups=np.zeros(200)).fit(X[:, 0], 2e-6, method="iterative")
    assert fit.df.value == pytest.approx(1 + np.sum(squares / (squares + 2e-6)), rel=0.03)


def test_an_iteration_does_not_take_faint_noise_for_none(monkeypatch):
    monkeypatch.setattr(routes, "DENSE_CORE", 0)
    case = problem(101128)
    case.method = "auto"
    assert not check(case, ["search"]).findings
