"""Surfaces, the estimator and the plots of additive models."""

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_sample_weight_equivalence_on_dense_data

import mfshrink as mf
from mfshrink import plots, terms
from mfshrink.estimators import AdditiveRegressor

matplotlib.use("Agg")


@pytest.mark.parametrize("columns", [["x", "z"], ["x", "z", "w"]])
def test_scattered_points_give_a_surface_and_fill_gaps(table, columns):
    truth = np.sin(5 * table.x * table.z) + (table.w**2 if "w" in columns else 0)
    y = (truth + 0.1 * np.random.default_rng(0).normal(size=len(table))).mask(table.h < 3)
    fit = mf.smooth(y, x=table[columns])
    assert np.std(fit.fitted - truth) < 0.07
    assert_allclose(fit.predict(table[columns].to_numpy()), fit.fitted)
    assert_allclose(mf.smooth(y, fit.lam, x=table[columns].to_numpy()).fitted, fit.fitted)
    with pytest.raises(ValueError, match="not for scattered points"):
        mf.smooth(y, x=table[columns], order=3)


def test_more_smooths_than_rows_shrink_and_do_not_interpolate():
    rng = np.random.default_rng(1)
    X = rng.random((540, 45))
    y = 6 * X[:, 44] + 0.3 * rng.normal(size=540)
    fit = mf.Additive(X[:40], [terms.smooth(i, n_knots=4) for i in range(45)]).fit(y[:40])
    assert np.std(fit.predict(X[40:]) - y[40:]) < 0.6 < y.std() / 2


def test_more_linear_columns_than_rows_keep_the_first():
    X = np.random.default_rng(2).normal(size=(30, 100))
    fit = mf.Additive(X, [terms.linear(*range(100), name="all")]).fit(y := X[:, 99])
    assert_allclose(fit.fitted, y, atol=1e-7)
    assert np.flatnonzero(fit.coef).tolist() == list(range(29))


def test_the_regressor_takes_a_frame_with_text(table):
    X = table[["x", "z", "u", "g"]].assign(h=table.h.astype(str))
    regressor = AdditiveRegressor().fit(X, table.y, table.w)
    assert_allclose(regressor.predict(X), mf.Additive(X, weights=table.w).fit(table.y).fitted)
    assert cross_val_score(AdditiveRegressor(), X, table.y, cv=3).min() > 0.75


def test_every_kind_of_term_is_drawn(table):
    dated = table.assign(day=np.datetime64("2020-01-01") + (table.z * 300).to_numpy("m8[D]"))
    asked = [terms.smooth("x"), terms.factor("g"), terms.tensor("x", "day"), terms.linear("u")]
    asked += [terms.smooth("day", by="g"), terms.smooth("x", by="w"), terms.factor("g", "h")]
    fit = mf.Additive(dated, asked).fit(table.y, 1.0)
    panels = plots.terms(fit)
    x, curve = panels[0].lines[1].get_data()
    assert_allclose(curve, fit.terms["x"].effect(x))
    assert [t.get_text() for t in panels[1].get_xticklabels()] == list(
        fit.terms["g"].coef.sort_values().index
    )
    assert len(panels) == 7 and len(panels[4].collections) == 8
    matplotlib.pyplot.close("all")


def test_a_repeated_row_of_a_wide_design_is_no_proof_that_there_is_no_noise():
    rng, groups = np.random.default_rng(3), np.arange(300) % 2
    X = rng.normal(size=(60, 300)) * 0.97 ** np.arange(300)
    y, rows = X @ rng.normal(size=300) + 2 * rng.normal(size=60), np.r_[:60, :5]
    twice = mf.Ridge(X[rows], groups=groups).fit(y[rows])
    weighted = mf.Ridge(X, groups=groups, weights=np.bincount(rows)).fit(y)
    assert_allclose(twice.coef, weighted.coef, atol=1e-8)
    assert (
        twice.df.value < 55 and twice.terms[0].variance.half_width > 0.3 * twice.terms[0].variance
    )


def test_the_regressor_takes_weights_as_repeats():
    check_sample_weight_equivalence_on_dense_data("", AdditiveRegressor())


def test_an_unobserved_component_of_a_graph_is_refused(table):
    pair = np.array([[1.0, -1], [-1, 1]])
    X = np.eye(4)[table.h % 2]
    with pytest.raises(ValueError, match="observe each component"):
        mf.Additive(table, [terms.block(X, name="region", penalty=np.kron(np.eye(2), pair))])


@pytest.mark.parametrize(("p", "method"), [(150, "direct"), (700, "direct"), (300, "iterative")])
def test_signal_in_a_few_long_directions_does_not_make_the_others_fit_noise(p, method):
    rng, groups = np.random.default_rng(4), np.arange(p) % 2
    topics = rng.normal(size=(1200, 5))
    X = rng.normal(size=(1200, p)) + topics @ rng.normal(size=(5, p))
    y = 30 * topics.sum(axis=1) + rng.normal(size=1200)
    model, X, new, y, truth = mf.Ridge(X[:200], groups=groups), X[:200], X[200:], y[:200], y[200:]
    fit, reml = model.fit(y, method=method), model.fit(y, criterion="reml")
    along = mf.Ridge(X, penalty=np.array(list(reml.lam.values()))[groups]).fit(y, criterion="gcv")
    ours, theirs, best = (np.mean((each.predict(new) - truth) ** 2) for each in (fit, reml, along))
    assert ours < 1.03 * best < 0.95 * theirs
    assert fit.noise_var == pytest.approx(along.noise_var, rel=0.25)
    assert fit.remarks and not reml.remarks


def test_strong_common_factors_do_not_drown_each_groups_probed_df():
    rng, groups = np.random.default_rng(0), np.arange(450) % 3
    X = rng.normal(size=(150, 450)) + 30 * rng.normal(size=(150, 5)) @ rng.normal(size=(5, 450))
    y = X @ (rng.normal(size=450) * np.array([0.1, 0.2, 0.4])[groups]) + rng.normal(size=150)
    model, lams = mf.Ridge(X, groups=groups), {0: 100.0, 1: 25.0, 2: 6.0}
    exact, probed = (model.fit(y, lams, method=name).terms for name in ("direct", "iterative"))
    for group in lams:
        assert abs(probed[group].df.value - exact[group].df.value) < 2 * probed[group].df.half_width
        assert probed[group].df.n_probes < 400
