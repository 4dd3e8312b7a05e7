"""A saved model predicts as its fit does, and holds none of the data."""

import copy
import datetime
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mfshrink as mf
from mfshrink import estimators as est
from mfshrink import terms

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.standard_normal((40, 4)), columns=list("abcd"))
Y = pd.DataFrame(X.to_numpy()[:, :2] + rng.standard_normal((40, 2)), columns=["u", "v"])
y, x = Y["u"], np.round(rng.uniform(0, 9, 40), 1)
GAPPY = Y.mask(rng.random(Y.shape) < 0.2)
DAYS = np.datetime64("2024-03-01") + np.arange(0, 80, 2).astype("m8[D]")
MONTH = np.timedelta64(31, "D")
CUBE = xr.DataArray(rng.random((2, 40, 3)), {"site": ["p", "q"], "t": x}, ("site", "t", "z"), "sst")
ROWS, POINTS = X.iloc[5:9, ::-1], np.array([-3, 0, 0.5, x[0], 8.25, 39, 45.5])
TABLE = X.assign(
    day=DAYS,
    site=rng.choice(np.array(["N", "=S", None]), 40),
    size=pd.cut(x, 3),
    lot=rng.integers(0, 4, 40),
    wet=x > 4,
)
TERMS = [
    terms.smooth("day", n_knots=5),
    terms.smooth("a", n_knots=5, periodic=True, by="wet"),
    terms.tensor("b", "c", n_knots=4),
    terms.linear("d", "size"),
    terms.factor("site", "lot"),
    terms.factor("lot", by="a"),
]
NEW_TABLE = TABLE.iloc[::4].assign(lot=np.arange(10), a=np.linspace(-9, 9, 10))
COUNTS = rng.poisson(3, (40, 2))
WAVES, EIGHT_DAYS = GAPPY.add(np.tile([9, 0, 3, 1], 10), axis=0), datetime.timedelta(8)
BLOCK = [terms.block(X, name="X"), terms.factor("site")]

CASES = {
    "additive": (lambda: mf.Additive(TABLE, TERMS).fit(Y, 2.0), NEW_TABLE),
    "block": (lambda: mf.Additive(TABLE, BLOCK).fit(y), {"X": ROWS, "site": ["N", None, "W", "N"]}),
    "logistic": (lambda: mf.Ridge(X).fit(Y > 0, 1.0, family="binomial"), ROWS),
    "counts": (lambda: mf.PSpline(x).fit(COUNTS, 9.0, family="poisson", offset=x / 9), POINTS),
    "baseline": (lambda: mf.smooth(GAPPY, 9.0, axis=0, family=mf.Expectile(0.2)), POINTS),
    "gamma": (lambda: mf.Additive(TABLE, TERMS).fit(np.exp(y), 2.0, family="gamma"), NEW_TABLE),
    "surface": (lambda: mf.smooth(y, 1.0, x=X.to_numpy()[:, :2]), ROWS.to_numpy()[:, :2]),
    "seasons": (lambda: mf.smooth(WAVES, x=DAYS, axis=0, period=EIGHT_DAYS), DAYS[::5] + MONTH),
    "groups": (lambda: mf.Ridge(X, groups=[1, 1, 2, 2]).fit(y), ROWS),
    "ridge": (lambda: mf.Ridge(X, standardize=True).fit(y), ROWS),
    "sparse": (lambda: mf.Ridge(sparse.csr_array(X)).fit(y, np.inf), sparse.coo_array(ROWS)),
    "targets": (lambda: mf.Ridge(X).fit(GAPPY, per_target=True), ROWS),
    "flow": (lambda: mf.GradientFlow(X, start=np.arange(4)).fit(y, 9.0), ROWS),
    "pcr": (lambda: mf.PCR(X, intercept=False).fit(y, n_components=2), ROWS),
    "subsets": (lambda: mf.RandomSubsets(X, 2, 5).fit(y, 1.0), ROWS),
    "spline": (lambda: mf.Spline(x).fit(GAPPY, 1.0), pd.Series(POINTS, list("abcdefg"))),
    "cut": (lambda: mf.Spline(x, penalty=np.arange(39) != 20).fit(y, 1.0), np.sort(x) + 0.01),
    "dates": (lambda: mf.smooth(y, 5.0, x=DAYS, ar1=0.3), ["2024-03-04", "2025-01-01"]),
    "nanoseconds": (lambda: mf.Spline(2**60 + np.arange(40)).fit(y, 1.0), [2**60 + 3]),
    "pspline": (lambda: mf.PSpline(x).fit(GAPPY, [1.0, 9.0]), POINTS),
    "periodic": (lambda: mf.PSpline(x, periodic=True, degree=2).fit(y, 1.0), POINTS),
    "boosted": (lambda: mf.Boosted(mf.PSpline(x), 3).fit(y, 9.0), POINTS),
    "whittaker": (lambda: mf.Whittaker(40, order=3).fit(GAPPY, 9.0), POINTS),
    "empty": (lambda: mf.smooth(Y.assign(w=np.nan), 2.0, axis=0), POINTS),
    "cube": (lambda: mf.smooth(CUBE, 2.0, x=CUBE.t, axis="t"), POINTS),
}


def reloaded(thing):
    thing.save(file := io.BytesIO())
    return mf.load(io.BytesIO(file.getvalue()))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-11)
    elif isinstance(theirs, pd.Series):
        pd.testing.assert_series_equal(ours, theirs, rtol=1e-11)
    elif isinstance(theirs, xr.DataArray):
        xr.testing.assert_identical(ours, theirs)
    elif isinstance(theirs, str | dict | mf.Expectile | None):
        assert_equal(ours, theirs)
    else:
        assert_allclose(ours, theirs, 1e-8, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_predictor_answers_as_its_fit_does(name):
    make, new = CASES[name]
    fit = make()
    for predictor in fit.predictor(), reloaded(fit), pickle.loads(pickle.dumps(fit.predictor())):
        for deriv in range(1 if fit.intercept is not None else 3):
            assert_same(predictor.predict(new, deriv), fit.predict(new, deriv))
        assert_same(predictor.predict(new, offset=0.5), fit.predict(new, offset=0.5))
        for attribute in "coef", "intercept", "lam", "noise_var", "family":
            assert_same(getattr(predictor, attribute), getattr(fit, attribute))
        assert_equal(vars(predictor.df), vars(fit.df))
        assert repr(fit.model) in predictor.summary()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"x": x, "per_target": True},
        {"period": 4, "lam": 9.0},
        {"period": 4, "per_target": True},
    ],
    ids=["shared lam", "spline", "seasons", "own seasons"],
)
def test_a_lazy_batch_is_saved_as_one_in_memory_is(options):
    cube = CUBE.copy(data=CUBE.data + np.tile([[9], [0], [3], [1]], (10, 1)) * [0, 1, 2])
    cube[0, :, 2] = np.nan  # a whole chunk
    lazy = mf.smooth(cube.chunk(site=1, z=2), axis="t", **options)
    ours, new = reloaded(lazy), np.abs(POINTS)
    xr.testing.assert_allclose(ours.predict(new), lazy.predict(new).compute())
    assert_equal((ours.df.value, ours.noise_var), (lazy.df.compute(), lazy.noise_var.compute()))
    assert np.isnan(ours.df.value).sum() == 1


def test_a_saved_seasonal_fit_forecasts():
    fit = mf.smooth(WAVES.assign(w=np.nan), axis=0, period=4, per_target=True)
    assert_allclose(reloaded(fit).forecast(50), fit.forecast(50))
    with pytest.raises(TypeError, match="only a seasonal fit"):
        CASES["spline"][0]().predictor().forecast(3)


@pytest.mark.parametrize(("order", "lam"), [(6, 1e30), (6, 1e-3), (4, 1e12), (1, 1.0)])
def test_a_series_goes_on_as_its_gaps_would_be_filled(order, lam):
    values = 100 + np.sin(np.arange(150) / 50) + rng.standard_normal(150) / 100
    filled = mf.Whittaker(450, order=order).fit(np.pad(values, 150, constant_values=np.nan), lam)
    predictor = reloaded(mf.Whittaker(150, order=order).fit(values, lam))
    assert_allclose(predictor.predict(np.arange(-150, 300)), filled.fitted, 1e-8)


@pytest.mark.parametrize(
    "names",
    [
        pd.MultiIndex.from_product([["é\x00", "$array"], [1, 2]], names=["word", "lag"]),
        pd.date_range("2024-01-01", periods=4, tz="Europe/Paris"),
        pd.interval_range(0, 4),
        pd.period_range("2024-01", periods=4, freq="M"),
        pd.Index([0.5, np.inf, b"b", datetime.date(2024, 1, 1)]),
    ],
    ids=lambda names: type(names).__name__,
)
def test_columns_of_any_kind_are_paired_by_name(names):
    fit = mf.Ridge(frame := X.set_axis(names, axis=1)).fit(y, 1.0)
    assert_allclose(reloaded(fit).predict(frame.iloc[:, ::-1]), fit.fitted)
    with pytest.raises(ValueError, match="missing"):
        reloaded(fit).predict(frame.iloc[:, 1:])


def test_what_cannot_predict_or_be_named_is_refused(tmp_path):
    with pytest.raises(TypeError, match="no values at new points"):
        mf.Circulant(40).fit(y, 1.0).save(tmp_path / "ring.mfs")
    with pytest.raises(TypeError, match="convert such values"):
        mf.Ridge(X.set_axis([1j, 2j, 3j, 4j], axis=1)).fit(y, 1.0).save(tmp_path / "odd.mfs")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="cannot be boosted"):
        mf.Boosted(mf.Additive(X))


def test_a_model_is_saved_though_its_noise_is_out_of_range():
    fit = mf.Ridge(X).fit(y * 1e200, 1.0)
    with pytest.warns(UserWarning, match="noise_var is NaN"):
        assert_allclose(reloaded(fit).predict(X), fit.fitted)


@pytest.mark.parametrize("model", [mf.Ridge, lambda X: mf.PSpline(X[:, 0], n_knots=9)])
def test_the_file_does_not_grow_with_the_rows(model):
    def arrays(rows):
        design = rng.standard_normal((rows, 3))
        index = [f"patient {row}" for row in range(rows)]
        model(design).fit(pd.Series(design.sum(axis=1), index), 1.0).save(file := io.BytesIO())
        assert b"patient" not in file.getvalue()
        return [member.file_size for member in zipfile.ZipFile(file).infolist()[1:]]

    assert arrays(30) == arrays(300)


def test_predicting_needs_no_numba(tmp_path):
    names = ["sparse", "spline", "periodic", "whittaker"]
    mf.smooth(WAVES["u"], period=4).save(tmp_path / "seasons")
    mf.Additive(TABLE[["a", "site"]]).fit(y, 1.0).save(tmp_path / "table")
    for name in names:
        CASES[name][0]().save(tmp_path / name)
    code = f"""if True:
        import sys
        import numpy as np, scipy.sparse as sp, mfshrink as mf
        new = [sp.csr_array(np.ones((200_000, 4))), *[np.linspace(0, 9, 200_000)] * 3]
        for name, rows in zip({names}, new):
            assert len(mf.load(name).predict(rows)) == 200_000
        assert len(mf.load("table").predict(dict(a=new[1], site=["N"] * 200_000))) == 200_000
        assert len(mf.load("seasons").forecast(9)) == 9
        assert not (loaded := {{"numba", "sklearn", "pyamg"}} & set(sys.modules)), loaded
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", sorted(set(est.__all__) - {"RowSmoother"}))
def test_a_pickled_estimator_holds_no_data(name):
    y = Y["u"] > 0 if "Classifier" in name else Y["u"]
    estimator = getattr(est, name)().fit(X, y)
    stored = pickle.dumps(estimator)
    assert y.to_numpy(float)[:8].tobytes() not in stored
    assert name == "SplineRegressor" or X.to_numpy()[3, :1].tobytes() not in stored
    again = pickle.loads(pickle.dumps(pickle.loads(stored)))
    assert_array_equal(again.predict(X), estimator.predict(X))
    assert again.df_.value == estimator.df_.value
    with pytest.raises(AttributeError, match="training data"):
        _ = again.fit_.stderr
    for kept in estimator, copy.copy(estimator), copy.deepcopy(estimator), again.fit(X, y):
        assert kept.fit_.stderr.shape == y.shape


def test_a_pickled_pipeline_is_about_as_small_as_scikit_learns():
    wide = rng.standard_normal((40, 1000))
    ours, theirs = (
        len(pickle.dumps(make_pipeline(StandardScaler(), kind([1.0])).fit(wide, y)))
        for kind in (est.RidgeCV, linear_model.RidgeCV)
    )
    assert ours < theirs + 2000


def test_an_estimator_saves_its_names_and_its_edited_coefficients():
    ridge = est.RidgeRegressor(1.0).fit(X, Y)
    ridge.coef_[:, 0] = 0
    for predictor in reloaded(ridge), reloaded(pickle.loads(pickle.dumps(ridge))):
        assert_allclose(predictor.predict(X.iloc[:, ::-1]), ridge.predict(X))
