import dask.array
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.interpolate import make_smoothing_spline
from scipy.linalg import expm
from scipy.sparse.linalg import aslinearoperator
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

from mfshrink import estimators as est

rng = np.random.default_rng(0)
X = rng.standard_normal((40, 8))
Y = X @ rng.standard_normal((8, 3)) + rng.standard_normal((40, 3)) * [0.3, 2, 6]
WEIGHTS = rng.uniform(0.5, 3, 40)
ALPHAS = np.logspace(-2, 3, 12)


@pytest.mark.parametrize("name", est.__all__)
def test_scikit_learn_checks(name):
    results = check_estimator(getattr(est, name)(), on_skip=None, on_fail=None)
    assert len(results) > 40
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert {k: v for k, v in failed.items() if "sample_weight_equivalence" not in k} == {}

    # Weights are precisions, which equal repeated rows only at a fixed lam.
    fixed = getattr(est, name)([0.5] if name == "RidgeCV" else 0.5)
    for estimator, check in estimator_checks_generator(fixed):
        if check.func.__name__ in failed:
            check(estimator)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.lil_array])
@pytest.mark.parametrize("y", [Y[:, 1], Y[:, 1:2], Y], ids=["vector", "column", "matrix"])
@pytest.mark.parametrize(
    "options", [{}, {"alpha_per_target": True}, {"fit_intercept": False}], ids=str
)
def test_ridge_cv_replaces_scikit_learns(form, y, options):
    ours = est.RidgeCV(ALPHAS, **options).fit(form(X), y, WEIGHTS)
    theirs = linear_model.RidgeCV(ALPHAS, **options).fit(X, y, WEIGHTS)
    for name in ("alpha_", "best_score_", "coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10, err_msg=name)
    assert_allclose(ours.predict(form(X[:5])), theirs.predict(X[:5]), strict=True)


@pytest.mark.parametrize("form", [aslinearoperator, lambda X: dask.array.from_array(X, (15, 8))])
def test_implicit_designs_pass_through(form):
    ours = est.RidgeRegressor(2.0).fit(form(X), Y[:, 0])
    assert_allclose(ours.predict(form(X)), linear_model.Ridge(2.0).fit(X, Y[:, 0]).predict(X), 1e-5)


def test_filters_match_their_dense_formulas():
    centred, y = X - X.mean(0), Y[:, 0] - Y[:, 0].mean()
    gram, least_squares = centred.T @ centred, np.linalg.lstsq(centred, y)[0]
    left_over = np.linalg.matrix_power(20 * np.linalg.inv(gram + 20 * np.eye(8)), 3)
    boosted = est.BoostedRidgeRegressor(20, rounds=3).fit(X, y)
    assert_allclose(boosted.coef_, least_squares - left_over @ least_squares)
    flow = est.GradientFlowRegressor(20).fit(X, y)
    assert_allclose(flow.coef_, least_squares - expm(-gram / 20) @ least_squares)
    pipeline = make_pipeline(PCA(3), linear_model.LinearRegression()).fit(X, y)
    assert_allclose(est.PCRegressor(n_components=3).fit(X, y).predict(X), pipeline.predict(X))


def test_spline_finds_its_feature():
    x = np.linspace(0, 6, 40)
    y = np.sin(x) + 0.1 * X[:, 0]
    features = np.column_stack([X[:, 1], np.ones(40), x])
    spline = est.SplineRegressor(0.1).fit(features, y, WEIGHTS)
    assert spline.feature_ == 2
    assert_allclose(spline.predict(features), make_smoothing_spline(x, y, WEIGHTS, 0.1)(x))
    assert est.SplineRegressor(feature=0).fit(features, y).feature_ == 0


def test_rows_too_short_for_the_order_are_interpolated():
    nan = np.nan
    rows = np.array([[0, 1, 4, 9, nan], [1, nan, 3, nan, nan], [nan, 7, nan, nan, nan], [nan] * 5])
    expected = [[0, 1, 4, 9, 16], [1, 2, 3, 4, 5], [7] * 5, [nan] * 5]
    assert_allclose(est.RowSmoother(1.0, order=3).fit_transform(rows), expected, atol=1e-12)


def test_pipeline_in_a_grid_search():
    curves = np.outer(Y[:, 0], np.sin(np.linspace(0, 3, 25))) + rng.standard_normal((40, 25))
    curves[rng.random(curves.shape) < 0.1] = np.nan
    frame = pd.DataFrame(curves, index=np.arange(40) + 100).add_prefix("nm")
    pipeline = make_pipeline(est.RowSmoother(), est.RidgeRegressor()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"ridgeregressor__lam": [10, 1e8]}, cv=3).fit(frame, Y[:, 0])
    assert search.best_params_ == {"ridgeregressor__lam": 10}
    assert search.best_score_ > 0.9
    smoothed = search.best_estimator_[0].transform(frame)
    assert smoothed.index.equals(frame.index) and smoothed.columns.equals(frame.columns)
