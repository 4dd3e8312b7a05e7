"""The estimators that take a family."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import estimator_checks

import mfshrink as mf
from family_reference import draw, laplace, newton
from mfshrink import estimators as est


def test_scikit_learn_checks_of_ridge():
    estimator_checks.check_estimator(est.RidgeLogisticClassifier(0.5), on_skip=None)
    estimator_checks.check_sample_weight_equivalence_on_dense_data(
        "", est.RidgeLogisticClassifier()
    )


@pytest.mark.parametrize(
    "name",
    [
        "classifiers_one_label",
        "classifiers_one_label_sample_weights",
        "classifiers_regression_target",
        "requires_y_none",
        "sample_weight_equivalence_on_dense_data",
        "supervised_y_2d",
    ],
)
def test_scikit_learn_checks_of_the_additive_classifier(name):
    """The ones that it could most easily fail: all of them take 20 s."""
    getattr(estimator_checks, f"check_{name}")("AdditiveClassifier", est.AdditiveClassifier())


def test_several_classes_go_one_against_the_rest():
    X, y = load_iris(return_X_y=True)
    ours = est.RidgeLogisticClassifier(2.0).fit(X, y)
    theirs = OneVsRestClassifier(LogisticRegression(solver="newton-cholesky", tol=1e-12))
    Z = X / np.sqrt(2)  # as C=0.5, a name that scikit-learn 1.10 deprecates
    assert_allclose(ours.predict_proba(X), theirs.fit(Z, y).predict_proba(Z), atol=1e-6)


def test_a_class_that_an_unpenalised_term_separates_gets_finite_chances():
    table = pd.DataFrame({"x": np.linspace(-1, 1, 40), "kind": list("abcd") * 10})
    y = np.where(table["x"] > 0, "high", "low")
    model = pickle.loads(pickle.dumps(est.AdditiveClassifier().fit(table, y)))
    assert (model.predict(table) == y).all()
    assert 1e-6 < model.predict_proba(table).min() < 0.05


def test_a_sample_that_can_be_separated_predicts_as_well_as_a_fixed_ridge():
    X, y = load_breast_cancer(return_X_y=True)
    X, is_held = X[:, -10:] / X[:, -10:].std(axis=0), np.arange(len(y)) % 5 > 0
    *ours, ridge = (
        log_loss(y[is_held], model.fit(X[~is_held], y[~is_held]).predict_proba(X[is_held]))
        for model in (est.AdditiveClassifier(), est.RidgeLogisticClassifier(), LogisticRegression())
    )
    assert max(ours) < 1.2 * ridge


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_the_lines_of_three_curves_share_a_ridge_on_their_standard_slopes(method):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((150, 3)) @ [[1, 90, 0], [0, 40, 0.01], [0, 0, 0.01]]
    B = np.c_[np.ones(150), X / X.std(axis=0)]
    y, model = draw("binomial", B @ [0.5, 1, 0.5, -1], rng), mf.Additive(X)
    options = {"family": "binomial", "method": method}
    fit = model.fit(y, dict.fromkeys("012", np.inf) | {"(lines)": None}, **options)
    S = fit.lam["(lines)"] * np.diag([0.0, 1, 1, 1])
    assert np.argmin([laplace(B, t * S, y, "binomial") for t in (0.9, 1, 1.1)]) == 1
    coef, _, weights = newton(B, S, y, "binomial")
    assert_allclose(fit.linear_predictor, B @ coef, atol=1e-4)
    dfs = np.linalg.solve(B.T * weights @ B + S, B.T * weights @ B).diagonal()
    assert_allclose([term.df.value for term in fit.terms.values()], dfs[1:], 1e-3)
    chosen = model.fit(y, **options)
    assert chosen.model is model and "(lines)" in chosen.lam
    assert_allclose(model.fit(y, chosen.lam, **options).fitted, chosen.fitted, atol=1e-5)
    for other in (
        model.fit(y, 1.0, **options),
        model.fit(y),
        mf.Additive(X[:, 1:]).fit(y, **options),
    ):
        assert "(lines)" not in other.lam


def test_regressors_take_a_family():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (200, 3))
    y = draw("poisson", 1 + X[:, 1], rng)
    theirs = PoissonRegressor(alpha=4 / 200, solver="newton-cholesky", tol=1e-12).fit(X, y)
    ours = est.RidgeRegressor(4, family="poisson").fit(X, y)
    assert_allclose(ours.predict(X), theirs.predict(X), 1e-6)
    for kind in est.AdditiveRegressor, est.SplineRegressor:
        found = kind(family="poisson").fit(X, y).predict(X)
        assert np.std(np.log(found) - X[:, 1]) < 0.15
        assert_allclose(found.sum(), y.sum(), 1e-6)


@pytest.mark.parametrize("kind", [est.RidgeLogisticClassifier, est.AdditiveClassifier])
def test_the_scale_of_weights_that_are_not_whole_does_not_matter(kind):
    X, y = load_iris(return_X_y=True)
    X = X[:, :2]  # these separate one class, whose labels are then softened
    plain = kind().fit(X, y).predict_proba(X)
    for weight in 1 / len(y), 1234.5:
        chances = kind().fit(X, y, sample_weight=np.full(len(y), weight)).predict_proba(X)
        assert_allclose(chances, plain, atol=5e-3)


def test_survey_weights_give_standard_errors_that_match_the_spread_of_the_estimates():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((800, 1)), rng.lognormal(7, 0.7, 800)
    y = rng.random((800, 200)) < 0.3
    fit = mf.Ridge(x, weights=weights).fit(y, 0, family="binomial")
    assert np.median(fit.coef_stderr) == pytest.approx(fit.coef.std(), rel=0.15)
