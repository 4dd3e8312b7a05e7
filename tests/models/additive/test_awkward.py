"""Inputs on which models with several penalties once went wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink import terms
from mfshrink.linalg import cg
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
