import dask.array
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.interpolate import make_smoothing_spline
from scipy.linalg import expm
from scipy.sparse.linalg import aslinearoperator
from sklearn import config_context, linear_model
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

from mfshrink import estimators as est

rng = np.random.default_rng(0)
X = rng.standard_normal((40, 8))
Y = X @ rng.standard_normal((8, 3)) + rng.standard_normal((40, 3)) * [0.3, 2, 6]
WEIGHTS = rng.uniform(0.5, 3, 40)
ALPHAS = np.logspace(-2, 3, 12)


@pytest.mark.parametrize("name", [name for name in est.__all__ if "Classifier" not in name])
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


def assert_same_fit(ours, theirs, rtol=1e-7):
    assert hasattr(ours, "cv_results_") == hasattr(theirs, "cv_results_")
    for name in {"coef_", "intercept_", "cv_results_"} & vars(theirs).keys():
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-10, strict=True)
    assert_allclose(ours.alpha_, theirs.alpha_, strict=True)
    assert_allclose(ours.best_score_, theirs.best_score_, rtol)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.lil_array])
@pytest.mark.parametrize("y", [Y[:, 1], Y[:, 1:2], Y], ids=["vector", "column", "matrix"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha_per_target": True},
        {"fit_intercept": False},
        {"store_cv_results": True, "gcv_mode": "eigen"},
        {"store_cv_results": True, "scoring": "neg_mean_absolute_error"},
    ],
    ids=str,
)
def test_ridge_cv_replaces_scikit_learns(form, y, options):
    ours = est.RidgeCV(ALPHAS, **options).fit(form(X), y, WEIGHTS)
    theirs = linear_model.RidgeCV(ALPHAS, **options).fit(X, y, WEIGHTS)
    assert_same_fit(ours, theirs)
    assert_allclose(ours.predict(form(X[:5])), theirs.predict(X[:5]), strict=True)


@pytest.mark.parametrize("form", [np.asarray, sparse.coo_array])
@pytest.mark.parametrize("y", [Y[:, 1], Y[:, 1:2], Y], ids=["vector", "column", "matrix"])
@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_ridge_cv_with_folds(form, y, scoring):
    options = {"alphas": [0, 0.3, 3, 30], "cv": 3, "scoring": scoring}
    theirs = linear_model.RidgeCV(**options).fit(X, y)
    assert_same_fit(est.RidgeCV(**options).fit(form(X), y), theirs)


@pytest.mark.parametrize("store", [False, True])
def test_ridge_cv_with_zero_weights_and_float32(store):
    data = X.astype(np.float32), Y[:, 0].astype(np.float32), WEIGHTS * (np.arange(40) % 4 > 0)
    ours = est.RidgeCV(ALPHAS, store_cv_results=store).fit(*data)
    theirs = linear_model.RidgeCV(ALPHAS, store_cv_results=store).fit(*data)
    assert_same_fit(ours, theirs, 1e-4)
    assert_allclose(ours.predict(data[0]), theirs.predict(data[0]), 1e-4, strict=True)


def test_ridge_cv_with_a_gcv_mode_is_exact_on_large_data():
    large = sparse.random_array((1200, 1050), density=0.01, rng=0, format="csr")
    y = large.sum(axis=1) + np.random.default_rng(1).standard_normal(1200)
    ours = est.RidgeCV([1, 10], gcv_mode="eigen").fit(large, y)
    assert_same_fit(ours, linear_model.RidgeCV([1, 10]).fit(large, y))


def test_ridge_cv_scores_each_target():
    ours = est.RidgeCV(ALPHAS, alpha_per_target=True, scoring="r2")
    theirs = linear_model.RidgeCV(ALPHAS, alpha_per_target=True, scoring="r2").fit(X, Y)
    assert_same_fit(ours.fit(X, Y), theirs)
    assert ours.fit(X, Y[:, 2]).alpha_ == theirs.alpha_[2]


def test_ridge_cv_routes_groups_and_weights():
    options = {"alphas": ALPHAS[::3], "cv": GroupKFold(4)}
    metadata = {"sample_weight": WEIGHTS, "groups": np.arange(40) % 7}
    with pytest.raises(TypeError, match="unexpected keyword argument 'groups'"):
        est.RidgeCV(**options).fit(X, Y, **metadata)
    with config_context(enable_metadata_routing=True):
        theirs = linear_model.RidgeCV(**options).fit(X, Y, **metadata)
        assert_same_fit(est.RidgeCV(**options).fit(X, Y, **metadata), theirs)


def test_ridge_cv_with_a_scorer_that_takes_no_weights():
    def worst(estimator, X, y):
        return -np.abs(y - estimator.predict(X)).max()

    train, test = np.arange(30), np.arange(30, 40)
    with pytest.warns(UserWarning, match="unweighted"):
        ours = est.RidgeCV([2], scoring=worst, cv=[(train, test)]).fit(X, Y, WEIGHTS)
    ridge = linear_model.Ridge(2).fit(X[train], Y[train], WEIGHTS[train])
    assert_allclose(ours.best_score_, worst(ridge, X[test], Y[test]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": [1, 0]}, r"alphas\[1\]"),
        ({"alphas": [1, np.nan]}, "nan"),
        ({"alphas": []}, "empty"),
        ({"gcv_mode": "qr"}, "gcv_mode"),
        ({"cv": 3, "alpha_per_target": True}, "incompatible"),
        ({"cv": 3, "criterion": "reml"}, "criterion"),
        ({"cv": []}, "no folds"),
    ],
)
def test_ridge_cv_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        est.RidgeCV(**options).fit(X, Y)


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


@pytest.mark.parametrize("name", [n for n in est.__all__ if n != "RowSmoother"])
def test_fitted_attributes_ignore_later_changes(name):
    def fitted():
        data = (
            X.copy(),
            1.0 * (Y[:, 0] > 0) if "Classifier" in name else Y[:, 0].copy(),
            WEIGHTS.copy(),
        )
        return getattr(est, name)(ALPHAS if name == "RidgeCV" else 2.0).fit(*data), data

    (right, _), (changed, data) = fitted(), fitted()
    for array in data:
        array *= np.random.default_rng(1).uniform(1, 100, array.shape)
    assert changed.df_.value == right.df_.value
    assert getattr(changed, "best_score_", 0) == getattr(right, "best_score_", 0)
    assert_allclose(changed.fit_.stderr, right.fit_.stderr)
    assert_allclose(changed.predict(X), right.predict(X))


def test_predict_uses_the_coefficients():
    ridge = est.RidgeRegressor(2.0).fit(X, Y)
    kept = ridge.fit_.predict(X)
    ridge.coef_[:, :4], ridge.intercept_[:] = 0, 7
    assert_allclose(ridge.predict(X), X[:, 4:] @ ridge.coef_[:, 4:].T + 7)
    assert_allclose(ridge.fit_.predict(X), kept)
    del ridge.fit_
    assert ridge.predict(X).shape == Y.shape


@pytest.mark.parametrize("penalty", [np.arange(8.0), np.diff(np.eye(8)) @ np.diff(np.eye(8)).T])
def test_penalty(penalty):
    centred, y = X - X.mean(0), Y[:, 0] - Y[:, 0].mean()
    system = centred.T @ centred + 5 * (np.diag(penalty) if penalty.ndim == 1 else penalty)
    once = np.linalg.solve(system, centred.T @ y)
    for ridge in est.RidgeRegressor(5), est.RidgeCV([5]), est.RidgeCV([5], cv=3):
        assert_allclose(ridge.set_params(penalty=penalty).fit(X, y).coef_, once)
    twice = once + np.linalg.solve(system, centred.T @ (y - centred @ once))
    assert_allclose(est.BoostedRidgeRegressor(5, penalty=penalty).fit(X, y).coef_, twice)


@pytest.mark.parametrize("name", ["RidgeRegressor", "RidgeCV", "SplineRegressor"])
def test_rows_in_another_order_are_refused(name):
    frame, y, weights = pd.DataFrame(X), pd.Series(Y[:, 0]), pd.Series(WEIGHTS)
    with pytest.raises(ValueError, match=r"^y has"):
        getattr(est, name)().fit(frame, y[::-1])
    for design in frame, X:
        with pytest.raises(ValueError, match=r"^sample_weight has"):
            getattr(est, name)().fit(design, y, weights[::-1])


def test_numbered_columns_are_paired_by_label():
    frame = pd.DataFrame(X, columns=range(400, 408))
    ridge = est.RidgeRegressor(1.0).fit(frame, Y[:, 0])
    assert_allclose(ridge.predict(frame.iloc[:, ::-1]), ridge.predict(X))


FRAME = pd.DataFrame(X, columns=list("abcdefgh"))
FRAMES = [pd.DataFrame, pl.from_pandas, pa.table, lambda frame: dd.from_pandas(frame, 2)]


@pytest.mark.parametrize("form", FRAMES, ids=["pandas", "polars", "arrow", "dask"])
def test_penalty_and_lam_are_paired_by_name(form):
    factors, lams = pd.Series(np.arange(8.0), FRAME.columns), pd.Series([1.0, 10, 100], list("uvw"))
    right = est.RidgeRegressor(lams.to_numpy(), penalty=factors.to_numpy()).fit(X, Y)
    ridge = est.RidgeRegressor(lams[::-1], penalty=factors[::-1])
    ridge.fit(form(FRAME), pd.DataFrame(Y, columns=lams.index))
    assert_allclose(ridge.coef_, right.coef_, strict=True)
    assert_allclose(ridge.predict(form(FRAME)), right.predict(X), strict=True)
    with pytest.raises(ValueError, match=r"names|column"):
        ridge.predict(form(FRAME.rename(columns={"a": "z"})))


@pytest.mark.parametrize("name", ["RidgeCV", "SplineRegressor", "RowSmoother"])
def test_a_categorical_column_is_refused_by_name(name):
    with pytest.raises(TypeError, match="column 'store'"):
        getattr(est, name)().fit(FRAME.assign(store=pd.Categorical([7, 3] * 20)), Y[:, 0])


def test_a_missing_value_is_refused_by_column():
    with pytest.raises(ValueError, match="column 'c'"):
        est.RidgeCV().fit(FRAME.assign(c=FRAME.c.shift()).convert_dtypes(), Y[:, 0])


def test_a_data_array_is_read_by_its_dimensions():
    cube = xr.DataArray(X, {"feature": FRAME.columns}, ("sample", "feature"))
    ridge = est.RidgeCV(ALPHAS, cv=3).fit(cube, Y[:, 0])
    assert_allclose(ridge.predict(cube.T[::-1]), ridge.predict(X))


def test_rows_are_filled_however_long_their_gaps():
    rows = np.cumsum(Y.T, axis=1)
    rows = np.hstack([rows, np.full((3, 400), np.nan)])
    smoother = est.RowSmoother()
    assert_allclose(smoother.fit_transform(rows), smoother.transform(rows), equal_nan=False)


def test_a_spline_passes_over_columns_with_too_few_values():
    x = np.linspace(0, 1, 40)
    assert est.SplineRegressor(df=5).fit(np.c_[x > 0.5, x], np.sin(6 * x)).feature_ == 1
    with pytest.raises(ValueError, match="df must be at most"):
        est.SplineRegressor(df=5).fit(np.c_[x > 0.5, x > 0.2], x)
