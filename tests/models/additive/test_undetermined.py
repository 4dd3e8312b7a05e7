"""What neither the data nor a penalty holds has no finite standard error."""

import numpy as np
import pytest

import mfshrink as mf
from mfshrink import terms

RNG = np.random.default_rng(0)
X, G = RNG.random(90), np.arange(90) % 3
Y = np.sin(3 * X) + G + 0.1 * RNG.standard_normal(90)


def are_infinite(pair):
    return np.isinf(np.asarray(pair[1])).tolist()


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_the_curve_of_a_level_that_is_seen_at_one_x(method):
    table = {"x": np.where(G == 1, 0.25, X), "g": G.astype(str)}
    fit = mf.Additive(table, [terms.smooth("x", by="g")]).fit(Y, 1.0, method=method)
    new, (term,) = {"x": [0.25, 0.9, 0.9], "g": list("112")}, fit.terms.values()
    assert are_infinite(fit.predict(new, return_stderr=True)) == [False, True, False]
    assert are_infinite(term.effect(new, return_stderr=True)) == [False, True, False]
    assert np.isfinite(fit.stderr).all()


@pytest.mark.parametrize("term", [terms.linear, terms.smooth])
@pytest.mark.parametrize("value", [0.0, 5.1, 1.7e9])
def test_another_value_of_a_constant_column(term, value):
    fit = mf.Additive({"x": X, "c": np.full(90, value)}, [terms.linear("x"), term("c")]).fit(Y)
    new = {"x": [50, 0.5], "c": [value, 2 * value + 1]}
    assert are_infinite(fit.predict(new, return_stderr=True)) == [False, True]


def test_columns_that_no_longer_add_up():
    table = {"a": X, "b": 1e6 * G, "total": X + 1e6 * G}
    fit = mf.Additive(table, [terms.linear("a", "b", "total")]).fit(Y)
    new = {"a": [3.0, 3.0], "b": [7e6, 7e6], "total": [7e6 + 3, 6e6]}
    assert are_infinite(fit.predict(new, return_stderr=True)) == [False, True]


def test_a_variance_that_may_be_any_part_of_the_noise():
    fit = mf.Additive({"id": np.arange(90)}, [terms.factor("id")]).fit(Y)
    low, high = fit.terms["id"].variance.interval
    assert low == 0 and Y.var() < high < 1.5 * Y.var()
    assert "0 to 0)" not in fit.summary()


@pytest.mark.parametrize("groups", [None, list("ab")])
def test_an_unpenalised_dummy_that_was_never_seen(groups):
    fit = mf.Ridge(np.c_[0 * X, X], penalty=[0, 1], groups=groups).fit(Y)
    assert are_infinite(fit.predict([[0, 0.5], [1, 0.5]], return_stderr=True)) == [False, True]


def test_a_full_set_of_dummies_has_finite_effects():
    table = {"a": 1.0 * (G == 0), "b": 1.0 * (G > 0)}
    (term,) = mf.Additive(table, [terms.linear("a", "b")]).fit(Y).terms.values()
    assert not any(are_infinite(term.effect(table, return_stderr=True)))


def test_the_rows_of_a_level_that_has_one_observation():
    weights = (G > 0) | (np.arange(90) == 0)
    model = mf.Additive({"x": X, "g": G.astype(str)}, [terms.smooth("x", by="g")], weights=weights)
    fit = model.fit(Y, 1.0)
    assert np.flatnonzero(np.isnan(fit.loo_residuals)).tolist() == [0]
    assert fit.loo_residuals[3] == fit.residuals[3]
    low, high = model.fit(np.exp(Y), 1.0, family="gamma").band(prediction=True)
    assert (low[3], high[3]) == (0, np.inf)


@pytest.mark.parametrize("seed", [4, 5])
def test_a_factor_that_fixes_y_keeps_its_variance(seed):
    rng = np.random.default_rng(seed)
    homes = rng.integers(0, 300, 100)
    y = rng.normal(size=300)[homes]
    table = {"home": homes, "a": rng.integers(0, 10, 100), "b": rng.integers(0, 20, 100)}
    fit = mf.Additive(table, list(map(terms.factor, table))).fit(y)
    assert fit.terms["home"].variance.value == pytest.approx(np.unique(y).var(), rel=0.05)
    new = np.eye(300)[[np.setdiff1d(range(300), homes)[0]]]
    stderr = mf.Ridge(np.eye(300)[homes]).fit(y, 0).predict(new, return_stderr=True)[1]
    assert stderr == pytest.approx([np.unique(y).std()], rel=0.05)


def test_ten_curves_on_thirty_rows_leave_some_noise():
    found = {None: [], "reml": []}
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = rng.random((30, 10))
        model, y = mf.Additive(rows), rows @ rng.normal(size=10) + rng.normal(size=30)
        for criterion, variances in found.items():
            variances.append(model.fit(y, criterion=criterion).noise_var)
    assert min(found["reml"]) < 0.01 and min(found[None]) > 0.2


@pytest.mark.parametrize(("size", "is_restrained"), [(33, True), (35, False)])
def test_lams_are_charged_from_one_to_ten_rows(size, is_restrained):
    rows = np.random.default_rng(0).random((size, 3))
    fit = mf.Additive(rows).fit(np.sin(9 * rows).sum(axis=1) + 0.01 * Y[:size])
    assert any("few rows" in remark for remark in fit.remarks) == is_restrained


def test_a_close_fit_that_is_no_chance_stands():
    rows = np.random.default_rng(0).random((24, 7))
    model, y = mf.Additive(rows), np.exp(6 * rows[:, 0])
    np.testing.assert_allclose(model.fit(y).fitted, y, atol=1e-3 * y.std())
