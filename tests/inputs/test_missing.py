"""A missing response drops its row for its own target, as if the row had been left out."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mfshrink as mf

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 5)) * [1, 2, 3, 4, 5] + 1
FULL = X @ rng.normal(size=(5, 3)) / 5 + rng.normal(size=(40, 3))
Y = np.where(rng.random((40, 3)) < 0.3, np.nan, FULL)
W, SEEN = rng.lognormal(size=40), ~np.isnan(Y)
MODELS = {
    "ridge": mf.Ridge,
    "standardised": partial(mf.Ridge, standardize=True, penalty=[0, 1, 2, 3, 4]),
    "flow": partial(mf.GradientFlow, start=[1, 0, 2, 0, 1]),
    "pcr": mf.PCR,
    "soft pcr": partial(mf.PCR, degree=4),
    "boosted": lambda X, **options: mf.Boosted(mf.Ridge(X, **options)),
    "subsets": partial(mf.RandomSubsets, n_columns=3, n_models=4),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def alone(model, target):
    rows = SEEN[:, target]
    return model(X[rows], weights=W[rows]), Y[rows, target], rows


@each_model
@pytest.mark.parametrize("options", [{"lam": 90.0}, {"df": 3}], ids=["lam", "df"])
def test_each_target_keeps_its_own_rows(model, options):
    fit = model(X, weights=W).fit(Y, **options)
    for target in range(3):
        own, y, rows = alone(model, target)
        expected = own.fit(y, **options)
        for name in ("coef", "intercept", "score", "noise_var"):
            assert_allclose(getattr(fit, name)[..., target], getattr(expected, name), 1e-6)
        for name in ("residuals", "loo_residuals", "stderr"):
            assert_allclose(getattr(fit, name)[rows, target], getattr(expected, name), 1e-6)
        assert fit.df.value[target] == pytest.approx(expected.df.value)
        assert_allclose(fit.fitted[:, target], expected.predict(X), 1e-6)
    assert_allclose(fit.predict(X), fit.fitted)
    assert (np.isnan(fit.residuals) == ~SEEN).all()


@each_model
@pytest.mark.parametrize("criterion", ["gcv", "loo"])
def test_each_target_chooses_its_own_lam(model, criterion):
    fit = model(X, weights=W).fit(Y, per_target=True, criterion=criterion)
    own, y, _ = alone(model, 1)
    assert_allclose(fit.fitted[:, 1], own.fit(y, criterion=criterion).predict(X), atol=2e-3)


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_paths_and_standard_errors(method):
    model, (own, y, _) = mf.Ridge(X, weights=W), alone(mf.Ridge, 2)
    path, expected = model.path(Y, [50, 1, 9], method=method), own.path(y, [50, 1, 9])
    assert_allclose(path.coef[..., 2], expected.coef, 1e-4)
    assert_allclose(path.df.value[:, 2], expected.df.value, 0.03)
    assert_allclose(path.score[:, 2], expected.score, 0.03)
    fit, single = model.fit(Y, 9.0, method=method), own.fit(y, 9.0)
    assert_allclose(fit.coef_stderr[:, 2], single.coef_stderr, 0.2)
    assert_allclose(
        fit.predict(X, return_stderr=True)[1][:, 2], single.predict(X, return_stderr=True)[1], 0.2
    )


@pytest.mark.parametrize("degree", [None, 4])
def test_components_are_counted_for_each_target(degree):
    model = partial(mf.PCR, degree=degree)
    own, y, _ = alone(model, 1)
    fit = model(X, weights=W).fit(Y, n_components=2)
    assert_allclose(fit.coef[:, 1], own.fit(y, n_components=2).coef)


def test_a_shared_lam_minimises_the_mean_score_of_the_targets_that_have_one():
    lonely = np.where(np.arange(40) == 3, 1.0, np.nan)
    lam = mf.Ridge(X, weights=W).fit(np.column_stack([Y, lonely])).lam
    lams = lam * np.array([0.9, 1, 1.1])
    scores = [own.path(y, lams).score for own, y, _ in map(partial(alone, mf.Ridge), range(3))]
    assert np.argmin(np.mean(scores, axis=0)) == 1


def test_a_target_with_no_values_is_named():
    with pytest.raises(ValueError, match=r"no observed value.*column 'late' of y"):
        mf.Ridge(X).fit(pd.DataFrame({"early": FULL[:, 0], "late": np.nan}))


@pytest.mark.parametrize("form", [np.asarray, sp.csc_array, partial(da.from_array, chunks=(15, 5))])
def test_a_row_of_weight_zero_may_hold_nan(form):
    own, y, rows = alone(mf.Ridge, 0)
    unknown = ~rows & (np.arange(40) % 2 == 0)
    design = np.where(unknown[:, None] & (np.arange(5) == 2), np.nan, X)
    fit, expected = mf.Ridge(form(design), weights=W * rows).fit(Y[:, 0]), own.fit(y)
    assert_allclose(fit.fitted, np.where(unknown, np.nan, expected.predict(X)), 1e-4)
    assert fit.score == pytest.approx(expected.score)
    with pytest.raises(ValueError, match="X must be finite"):
        mf.Ridge(form(design), weights=W * ~rows)


def test_gaps_in_dropped_rows_leave_one_smoother():
    complete = SEEN.all(axis=1)
    fit = mf.Ridge(X, weights=complete).fit(Y, 3.0)
    assert_allclose(fit.smoother @ FULL, fit.fitted)
    fits = mf.submodels(fit.smoother).all_subsets(Y[:, 0])
    assert_allclose(fits.weights @ fits.coef, fit.coef[:, 0])


@pytest.mark.parametrize(
    "fit",
    [
        lambda y, w: mf.Ridge(X, weights=w).fit(y, 3.0),
        lambda y, w: mf.Boosted(mf.Whittaker(40, weights=w)).fit(y, 3.0),
        lambda y, w: mf.Spline(X[:, 0], weights=w).fit(y, 3.0),
        lambda y, w: mf.PSpline(X[:, 0], weights=w).fit(y, 3.0),
        lambda y, w: mf.Circulant(40, weights=w).fit(y, 3.0),
        lambda y, w: mf.Graph(1 - np.eye(40), weights=w).fit(y, 3.0),
        lambda y, w: mf.smooth(y, 3.0, weights=w),
        lambda y, w: mf.smooth(y.reshape(5, 8), 3.0, axis=(1, 0), weights=w.reshape(5, 8)),
        lambda y, w: mf.smooth(y.reshape(2, 20), 3.0, axis=1, weights=w.reshape(2, 20)),
        lambda y, w: mf.smooth(da.stack([y, y]), 3.0, axis=1, weights=w),
    ],
)
def test_a_weight_may_be_nan_only_where_y_is_missing(fit):
    weights = np.where(SEEN[:, 0], W, np.nan)
    assert_allclose(fit(Y[:, 0], weights).fitted, fit(FULL[:, 0], W * SEEN[:, 0]).fitted, 1e-6)
    with pytest.raises(ValueError, match="weights must be finite where y is observed"):
        np.asarray(fit(FULL[:, 0], weights).fitted)


def test_the_lasso_drops_rows_of_weight_zero():
    rows, coef = SEEN[:, 0], [1, 0, 2, 0, 1]
    A = mf.lasso_smoother(np.where(rows[:, None], X, np.nan), coef, 3.0, weights=rows)
    assert_allclose((A @ FULL)[rows], mf.lasso_smoother(X[rows], coef, 3.0) @ FULL[rows])


def _masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == 6)


@pytest.mark.parametrize(
    "name", ["RidgeRegressor", "SplineRegressor", "AdditiveRegressor", "RidgeLogisticClassifier"]
)
def test_no_estimator_reads_under_a_mask(name):
    from mfshrink import estimators

    rows, labels = np.random.default_rng(0).random((40, 1)), np.arange(40.0) % 2
    estimator = getattr(estimators, name)()
    for given in ((_masked(rows), labels), (rows, _masked(labels))):
        with pytest.raises(ValueError, match="NaN"):
            estimator.fit(*given)
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(rows, labels).predict(_masked(rows))
    with pytest.raises((ValueError, TypeError), match=r"NaN|Masked"):
        estimator.score(rows, _masked(labels))


def test_a_row_smoother_fills_what_is_masked():
    from mfshrink.estimators import RowSmoother

    rows = np.ma.masked_equal([[1.0, 2, -9999, 4, 5]], -9999)
    assert RowSmoother(1.0).fit_transform(rows)[0, 2] == pytest.approx(3)


def test_masked_points_dates_and_groups_are_missing():
    values, days = np.arange(40.0), np.arange(40).astype("M8[D]").astype("M8[ns]")
    for call in (
        lambda: mf.Additive(_masked(np.random.default_rng(0).random((40, 2)))),
        lambda: mf.Additive({"t": _masked(days)}),
        lambda: mf.Spline(_masked(days)),
        lambda: mf.Spline(days).fit(values, 1.0).predict(_masked(days)),
        lambda: mf.trace(np.eye(40), groups=_masked(np.arange(40) % 2)),
    ):
        with pytest.raises(ValueError, match="missing"):
            call()
    fit = mf.Additive({"t": np.ma.array(days)}, [mf.terms.linear("t")]).fit(values)
    assert fit.terms["t"].coef.iloc[0] == pytest.approx(1)
