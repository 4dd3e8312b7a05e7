"""A labelled argument in another order gives the same result, or is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mfshrink as mf

rng = np.random.default_rng(0)
DAYS = pd.date_range("2024", periods=12, name="time")
X = pd.DataFrame(rng.normal(size=(12, 3)), DAYS, list("abc"))
Y = pd.DataFrame(rng.normal(size=(12, 3)), DAYS, list("uvw"))
y, w = Y["u"], Y["v"].abs()
FACTORS = pd.Series([0.5, 2.0, 9.0], X.columns)
LAMS = pd.Series([0.5, 2.0, 9.0], Y.columns)
P = X.T @ X
A = mf.Ridge(X).smoother(2.0)
COORDS = {"lat": [10, 20, 30, 40], "time": DAYS, "lon": [1, 2, 3, 4]}
CUBE, CUBE_WEIGHTS = (xr.DataArray(rng.random((4, 12, 4)), COORDS, tuple(COORDS)) for _ in "ab")
MAP, MAP_WEIGHTS = CUBE[:, 0].drop_vars("time"), CUBE_WEIGHTS[:, 0].drop_vars("time")

BY_NAME = {
    "penalty": (FACTORS, lambda v: mf.Ridge(X, penalty=v).fit(y, 2.0).coef),
    "penalty matrix": (P, lambda v: mf.Ridge(X, penalty=v).fit(y, 2.0).coef),
    "start": (FACTORS, lambda v: mf.GradientFlow(X, start=v).fit(y, 9.0).coef),
    "lasso": (FACTORS, lambda v: mf.lasso_smoother(X, v, 2.0) @ y),
    "risk": (FACTORS, lambda v: mf.risk(A, v, 1.0).bias),
    "mask": (FACTORS > 1, lambda v: mf.loe(A, v).value),
    "lam": (LAMS, lambda v: mf.Ridge(X).fit(Y, v).fitted),
    "series lam": (LAMS, lambda v: mf.Whittaker(12).fit(Y, v).fitted),
    "smooth lam": (LAMS, lambda v: mf.smooth(Y.T, v, axis=1).fitted),
    "lam with an empty series": (LAMS, lambda v: mf.Whittaker(12).fit(Y.assign(u=None), v).fitted),
    "weights": (Y.abs().T, lambda v: mf.smooth(Y.T, 2.0, axis=1, weights=v).fitted),
}


@pytest.mark.parametrize(("value", "call"), BY_NAME.values(), ids=BY_NAME)
def test_predictors_and_targets_pair_by_name(value, call):
    expected = call(value.to_numpy())
    assert_allclose(call(value.iloc[[2, 0, 1]]), expected)
    renamed = value.rename(index={"a": "z", "u": "z"})
    with pytest.raises(ValueError, match=r"missing \['[au]'\], unknown \['z'\]"):
        call(renamed.rename(columns={"a": "z"}) if value.ndim == 2 else renamed)


@pytest.mark.parametrize(
    "call",
    [
        lambda M: mf.Ridge(X, penalty=M).fit(y, 2.0).coef,
        lambda M: mf.Penalized(M).fit([1, 2, 4], 2.0).fitted,
        lambda M: mf.Graph(abs(M)).fit([1, 2, 4], 2.0).fitted,
        lambda M: mf.trace(M).value,
        lambda M: mf.leverage(M).value,
    ],
)
def test_the_columns_of_a_square_matrix_pair_with_its_rows(call):
    assert_allclose(call(P[["c", "a", "b"]]), call(P.to_numpy()))


def test_a_null_space_pairs_with_the_rows_of_the_penalty():
    root = pd.DataFrame([[2, -1, 0], [0, 3, -2]], columns=X.columns)
    null = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
    fit = mf.Penalized(root.T @ root, null_space=null).fit([1, 2, 3], np.inf)
    assert_allclose(fit.fitted, [1, 2, 3])


REVERSED = y[::-1]
BY_POSITION = {
    "weights of a plain X": lambda: mf.Ridge(X.to_numpy(), weights=w).fit(REVERSED),
    "ring": lambda: mf.Circulant(12, weights=w).fit(REVERSED),
    "boosted": lambda: mf.Boosted(mf.Whittaker(12, weights=w)).fit(REVERSED),
    "index": lambda: mf.Spline(DAYS).fit(REVERSED),
    "index in smooth": lambda: mf.smooth(REVERSED, x=DAYS),
    "spline weights": lambda: mf.PSpline(np.arange(12), weights=w).fit(REVERSED),
    "differences": lambda: mf.smooth(y, penalty=w[:1:-1]),
    "overlap": lambda: mf.Ridge(X[1:]).fit(y[:-1][::-1]),
    "operand": lambda: A @ REVERSED,
    "matvec": lambda: A.matvec(REVERSED),
    "lasso": lambda: mf.lasso_smoother(X, FACTORS, 1.0) @ REVERSED,
    "fitted operand": lambda: mf.smooth(y, 2.0).smoother @ REVERSED,
    "twiced operand": lambda: mf.twice(A) @ REVERSED,
    "ensemble": lambda: mf.ensemble([A, mf.Ridge(X[::-1]).smoother(1.0)]),
    "distance": lambda: mf.distance(P, P.iloc[::-1, ::-1]),
    "grid": lambda: mf.Whittaker((4, 4), weights=MAP_WEIGHTS).fit(MAP[:, ::-1]),
    "smooth grid": lambda: mf.smooth(MAP, axis=(0, 1), weights=MAP_WEIGHTS[:, ::-1]),
    "cube": lambda: mf.smooth(CUBE, axis="time", weights=CUBE_WEIGHTS[:, ::-1]),
    "lazy cube": lambda: mf.smooth(CUBE.chunk(lat=2), axis="time", weights=w[::-1]),
}


@pytest.mark.parametrize("call", BY_POSITION.values(), ids=BY_POSITION)
def test_observations_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match="another order"):
        call()


def test_rows_with_other_labels_pair_by_position():
    expected = mf.Ridge(X.to_numpy()[:-1]).fit(y.to_numpy()[1:], 2.0).coef
    numbered = X[:-1].reset_index(drop=True)
    shuffled = y[1:].set_axis(rng.permutation(40)[:11])
    for design, response in (X[:-1], y[1:]), (numbered, y[1:]), (numbered, shuffled):
        assert_allclose(mf.Ridge(design).fit(response, 2.0).coef, expected)


def test_a_numbering_is_not_a_name():
    expected = mf.Ridge(X, penalty=FACTORS).fit(y, 2.0).coef
    assert_allclose(mf.Ridge(X, penalty=pd.Series([0.5, 2, 9])).fit(y, 2.0).coef, expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_cube_pairs_by_dimension_and_coordinate(lazy):
    cube = CUBE.chunk(lat=2) if lazy else CUBE

    def fitted(lam=2.0, **options):
        return np.asarray(mf.smooth(cube, lam, axis="time", **options).fitted)

    def mixed(array):
        return array.isel(lat=[3, 0, 2, 1], lon=slice(None, None, -1)).T

    assert_allclose(fitted(weights=mixed(CUBE_WEIGHTS)), fitted(weights=CUBE_WEIGHTS.values))
    assert_allclose(fitted(mixed(MAP_WEIGHTS)), fitted(MAP_WEIGHTS.values))
    assert_allclose(fitted(weights=mixed(MAP_WEIGHTS)), fitted(2 / MAP_WEIGHTS.values))
    with pytest.raises(ValueError, match=r"missing \[10\], unknown \[50\]"):
        fitted(weights=CUBE_WEIGHTS.assign_coords(lat=[20, 30, 40, 50]))
    with pytest.raises(ValueError, match="x must run along 'lat', not along 'lon'"):
        mf.smooth(cube, axis="lat", x=cube.lon)


def test_the_axes_of_a_grid_pair_by_name():
    expected = mf.Whittaker((4, 4), weights=MAP_WEIGHTS.values).fit(MAP.values, (1.0, 9.0)).fitted
    lams = pd.Series({"lon": 9.0, "lat": 1.0})
    model = mf.Whittaker((4, 4), weights=MAP_WEIGHTS)
    assert_allclose(model.fit(MAP.T, lams).fitted.T, expected)
    assert_allclose(model.smoother(lams) @ MAP.values.ravel(), expected.ravel())
    fit = mf.smooth(CUBE, lams, axis=("lat", "lon"), weights=MAP_WEIGHTS.T)
    assert_allclose(fit.fitted[:, 0], expected)


def test_a_regression_pairs_dimensions_by_name():
    design, targets = xr.DataArray(X, dims=("time", "cause")), xr.DataArray(Y, dims=("time", "k"))
    fit, expected = mf.Ridge(design).fit(targets.T, 2.0), mf.Ridge(X).fit(Y, 2.0)
    assert_allclose(fit.fitted.T, expected.fitted)
    assert_allclose(fit.predict(design[:3].T), expected.fitted[:3])


@pytest.mark.parametrize("new", [CUBE.time[2:5], DAYS[2:5], list(DAYS[2:5].astype(str))])
@pytest.mark.parametrize("lazy", [False, True])
def test_predict_on_a_cube_gives_a_cube(new, lazy):
    cube = (
        CUBE.assign_coords(height=MAP, day=CUBE.time.dt.day).rename("heat").assign_attrs(unit="K")
    )
    fit = mf.smooth(cube.chunk(lat=2) if lazy else cube, 2.0, x=cube.time, axis="time")
    for found, whole in zip(
        fit.predict(new, return_stderr=True), (fit.fitted, fit.stderr), strict=True
    ):
        xr.testing.assert_allclose(found, whole[:, 2:5].drop_vars("day"))
        assert (found.name, found.attrs) == ("heat", {"unit": "K"})


def test_a_square_table_with_names_on_one_side_has_them_on_both():
    other = P.iloc[[2, 0, 1], [2, 0, 1]]
    expected = mf.Ridge(X, penalty=P.to_numpy()).fit(y, 2.0).coef
    for table in (
        other.reset_index(drop=True),
        other.set_axis(range(3), axis=1),
        pl.DataFrame(other),
    ):
        assert_allclose(mf.Ridge(X, penalty=table).fit(y, 2.0).coef, expected)
        with pytest.raises(ValueError, match="another order"):
            mf.Penalized(table).fit(FACTORS)


def test_labelled_points_on_a_plain_cube():
    fit = mf.smooth(CUBE.values, 2.0, x=DAYS, axis=1)
    assert_allclose(fit.predict(pd.Series(DAYS)), np.moveaxis(fit.fitted, 1, 0))
