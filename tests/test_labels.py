"""Labels in, labels out: the plain result's values, under the input's index and names."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mfshrink as mf

rng = np.random.default_rng(0)
DAYS = pd.date_range("2024-01-01", periods=30, name="day")
X = pd.DataFrame(rng.standard_normal((30, 3)), DAYS, ["rain", "wind", "sun"])
Y = pd.DataFrame(X.to_numpy() @ rng.random((3, 2)) + rng.random((30, 2)), DAYS, ["low", "high"])
REGRESSIONS = {
    "ridge": mf.Ridge,
    "flow": mf.GradientFlow,
    "pcr": mf.PCR,
    "boosted": lambda X: mf.Boosted(mf.Ridge(X)),
}
SERIES = {
    "whittaker": lambda: mf.Whittaker(30),
    "circulant": lambda: mf.Circulant(30),
    "spline": lambda: mf.Spline(DAYS),
    "pspline": lambda: mf.PSpline(DAYS, n_knots=6),
    "graph": lambda: mf.Graph(np.eye(30, k=1) + np.eye(30, k=-1)),
    "boosted": lambda: mf.Boosted(mf.Whittaker(30)),
}


def assert_labelled(result, values, index, columns_or_name=None):
    if np.ndim(values) == 1:
        pd.testing.assert_series_equal(result, pd.Series(values, index, name=columns_or_name))
    else:
        pd.testing.assert_frame_equal(result, pd.DataFrame(values, index, columns_or_name))


@pytest.mark.parametrize("model", REGRESSIONS.values(), ids=REGRESSIONS)
@pytest.mark.parametrize("y", [Y["low"], Y], ids=["series", "frame"])
def test_regressions_keep_pandas_labels(model, y):
    fit, plain = model(X).fit(y, 2.0), model(X.to_numpy()).fit(y.to_numpy(), 2.0)
    targets = Y.columns if y is Y else None
    for name in ("fitted", "residuals", "stderr"):
        assert_labelled(getattr(fit, name), getattr(plain, name), DAYS, getattr(y, "name", targets))
    for name in ("coef", "coef_stderr"):
        assert_labelled(getattr(fit, name), getattr(plain, name), X.columns, targets)
    assert_labelled(fit.predict(X[:4]), plain.fitted[:4], DAYS[:4], targets)
    assert_labelled(mf.loe(fit.smoother).value, mf.loe(plain.smoother).value, X.columns)


@pytest.mark.parametrize("model", SERIES.values(), ids=SERIES)
def test_series_keep_pandas_labels(model):
    y = Y["low"].astype("Float64").mask(DAYS.day == 9)
    fit, plain = model().fit(y, 2.0), model().fit(y.to_numpy(float, na_value=np.nan), 2.0)
    assert_labelled(fit.fitted, plain.fitted, DAYS, "low")
    assert_labelled(fit.band()[1], plain.band()[1], DAYS, "low")


def test_a_path_has_a_labelled_row_for_each_lam():
    coef = mf.Ridge(X).path(Y["low"], [3.0, 1.0]).coef
    assert coef.index.name == "lam"
    assert_labelled(coef.loc[1.0], mf.Ridge(X).fit(Y["low"], 1.0).coef.to_numpy(), X.columns, 1.0)


def test_new_columns_are_matched_by_name():
    fit = mf.Ridge(X).fit(Y["low"], 2.0)
    assert_allclose(fit.predict(X[["sun", "rain", "wind"]]), fit.fitted)
    with pytest.raises(ValueError, match=r"missing \['sun'\], unknown \['snow'\]"):
        fit.predict(X.rename(columns={"sun": "snow"}))


@pytest.mark.parametrize(
    "call",
    [
        lambda y: mf.Ridge(X).fit(y),
        lambda y: mf.Ridge(X, weights=y.abs()),
        lambda y: mf.Boosted(mf.Ridge(X)).fit(y),
        lambda y: mf.smooth(y, x=X["rain"]),
        lambda y: mf.smooth(Y["low"], weights=y.abs()),
    ],
    ids=["y", "weights", "boosted", "spline x", "series weights"],
)
def test_rows_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match="another order"):
        call(Y["low"][::-1])


@pytest.mark.parametrize(("axis", "position"), [("day", 1), (("lat", "lon"), (0, 2))])
def test_a_cube_keeps_its_coordinates(axis, position):
    coords = {"lat": np.arange(5.0), "day": DAYS, "height": (("lat", "lon"), rng.random((5, 4)))}
    cube = xr.DataArray(
        rng.random((5, 30, 4)), coords, ("lat", "day", "lon"), "heat", {"unit": "K"}
    )
    expected = cube.copy(data=mf.smooth(cube.values, 3.0, axis=position).fitted)
    xr.testing.assert_identical(mf.smooth(cube, 3.0, axis=axis).fitted, expected)


def test_regressions_keep_xarray_labels():
    design = xr.DataArray(X, dims=("day", "cause"))
    fit = mf.Ridge(design).fit(xr.DataArray(Y, dims=("day", "tide")), 2.0)
    plain = mf.Ridge(X).fit(Y, 2.0)
    xr.testing.assert_allclose(fit.coef, xr.DataArray(plain.coef, dims=("cause", "tide")))
    xr.testing.assert_allclose(fit.predict(design[:, ::-1]), fit.fitted)
    assert mf.loe(fit.smoother).value.sel(cause="sun") == mf.loe(plain.smoother).value["sun"]
