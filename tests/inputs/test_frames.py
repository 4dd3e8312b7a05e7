"""Tables from each library give the plain array's numbers, or an error that names the column."""

import subprocess
import sys
from decimal import Decimal

import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink.parallel.partitioned import PartitionedMatrix

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {"a": rng.normal(size=24), "b": rng.integers(9, size=24), "c": rng.random(24) < 0.5}
)
y = X.to_numpy(float) @ [1, 2, 3] + rng.normal(size=24)
PLAIN = mf.Ridge(X.to_numpy(float), penalty=[1, 2, 30]).fit(y, 2.0)
LIBRARIES = {
    "pandas": lambda table: table,
    "nullable": pd.DataFrame.convert_dtypes,
    "arrow types": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy polars": lambda table: pl.from_pandas(table).lazy(),
    "arrow": pa.table,
    "batch": pa.RecordBatch.from_pandas,
    "dask": lambda table: dd.from_pandas(table, npartitions=2),
}
each_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


@each_library
def test_columns_keep_their_names(convert):
    fit = mf.Ridge(convert(X), penalty=pd.Series({"c": 30, "a": 1, "b": 2})).fit(y, 2.0)
    pd.testing.assert_series_equal(fit.coef, pd.Series(PLAIN.coef, X.columns))
    found = fit.predict(convert(X[["c", "a", "b"]]), return_stderr=True)
    assert_allclose(found, (PLAIN.fitted, PLAIN.stderr))
    assert_allclose(mf.vif(convert(X)).variance, np.linalg.inv(X.corr()).diagonal())
    with pytest.raises(ValueError, match=r"missing \['c'\], unknown \['d'\]"):
        fit.predict(convert(X.rename(columns={"c": "d"})))


@each_library
@pytest.mark.parametrize(
    ("column", "error", "cause"),
    [
        (pd.Categorical([7, 3, 9] * 8), TypeError, "categories"),
        (["10115", "80331"] * 12, TypeError, "text"),
        (pd.date_range("2020", periods=24), TypeError, "dates"),
        (pd.to_timedelta(range(24), "s"), TypeError, "durations"),
        (pd.array([None, *range(23)], "Int64"), ValueError, "NaN"),
    ],
    ids=["categories", "text", "dates", "durations", "missing"],
)
def test_a_bad_column_is_named(convert, column, error, cause):
    table = convert(X.assign(store=column))
    if isinstance(table, pl.DataFrame | pl.LazyFrame) and cause == "categories":
        table = table.with_columns(pl.col("store").cast(pl.String).cast(pl.Categorical))
    with pytest.raises(error, match=f"'store'.*{cause}|{cause}.*'store'"):
        mf.Ridge(table)


@pytest.mark.parametrize(
    "wrap", [pd.Series, pd.Index, pd.Categorical, pa.array, lambda c: pd.Series(c).to_xarray()]
)
def test_categories_are_never_numbers(wrap):
    codes = wrap(pd.Categorical([1, 2, 3, 5]))
    for call in (mf.smooth, mf.Spline, lambda w: mf.Whittaker(4, weights=w)):
        with pytest.raises(TypeError, match="categories"):
            call(codes)


@each_library
def test_each_kind_of_missing_value_is_a_gap(convert):
    table = pd.DataFrame(
        {
            "real": [1.5, 2, None, 4, 6],
            "whole": pd.array([1, None, 3, 2**60, 4], "Int64"),
            "truth": pd.array([True, False, True, None, True], "boolean"),
            "time": pd.to_timedelta([1000, 2000, None, 4500, 5000], "ms"),
        }
    )
    values = [[1.5, 2, np.nan, 4, 6], [1, np.nan, 3, 2**60, 4], [1, 0, 1, np.nan, 1]]
    expected = mf.smooth([*values, [1, 2, np.nan, 4.5, 5]], 6.0, axis=1).fitted
    fitted = mf.smooth(convert(table), 6.0, axis=0).fitted
    assert_allclose([np.asarray(fitted[name]) for name in table], expected)


@pytest.mark.parametrize(
    "column",
    [
        [1, 2, pd.NA, 4],
        pd.Series([Decimal(1), 2, pd.NaT, 4]),
        pd.array([1, 2, None, 4]),
        pl.Series([1, 2, None, 4]),
        pa.chunked_array([[1, 2], [None, 4]]),
        np.array([1, 2, "NaT", 4], "m8[s]"),
        pd.Series(pd.arrays.SparseArray([1, 2, np.nan, 4])),
    ],
    ids=lambda column: type(column).__name__,
)
def test_single_columns(column):
    assert_allclose(np.asarray(mf.smooth(column, 5.0).fitted), [1, 2, 3, 4])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_times_as_the_points_of_a_spline(zone):
    times = pd.Timestamp("2020", tz=zone) + pd.to_timedelta([0, 1, 3, 7, 8], "D")
    expected = mf.smooth(y[:5], 2.0, x=[0, 1, 3, 7, 8]).fitted
    arrow = pa.array(times)
    for x in (arrow, pl.from_arrow(arrow), pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type))):
        assert_allclose(mf.smooth(y[:5], 2.0, x=x).predict(times), expected)
    with pytest.raises(ValueError, match="missing time at index 1"):
        mf.Spline(pa.array([times[0], None, times[2]]))


def test_awkward_pandas_tables():
    repeated = X.convert_dtypes().set_axis(["sparse", "matvec", "sparse"], axis=1)
    assert_allclose(mf.Ridge(repeated, penalty=[1, 2, 30]).fit(y, 2.0).coef, PLAIN.coef)
    with pytest.raises(ValueError, match=r"NaN.*column 'a'"):
        mf.Ridge(X.astype(float).mask(X.a == X.a[3]).astype(pd.SparseDtype(float)))


def test_a_dask_frame_is_streamed_and_keeps_its_rows():
    frame = dd.from_pandas(X, npartitions=3)
    model = mf.Ridge(frame, penalty=[1, 2, 30])
    assert isinstance(model.regression.design.matrix, PartitionedMatrix)
    assert_allclose(model.fit(dd.from_pandas(pd.Series(y), npartitions=2), 2.0).coef, PLAIN.coef)
    with pytest.raises(ValueError, match="another order"):
        model.fit(pd.Series(y)[::-1])


def test_a_networkx_graph_is_told_how_to_convert():
    with pytest.raises(TypeError, match=r"to_scipy_sparse_array\(G, nodelist"):
        mf.Graph(nx.path_graph(4))


def test_polars_needs_no_pandas_and_arrays_need_no_narwhals():
    program = """
import sys
sys.modules["pandas"] = None
import mfshrink as mf
rows, y = [[1, 0], [0, 2], [1, 3]], [1, 2, 4]
plain = mf.Ridge(rows).fit(y, 1.0)
assert "narwhals" not in sys.modules
import polars as pl
X = pl.DataFrame(rows, ["a", "b"], orient="row")
fit = mf.Ridge(X).fit(y, 1.0)
assert abs(fit.predict(X.select("b", "a")) - plain.fitted).max() < 1e-12
assert abs(mf.loe(fit.smoother, ["b"]).value - mf.loe(plain.smoother, [1]).value) < 1e-12
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_slope_on_a_duration_passes_through_its_zero():
    rng = np.random.default_rng(1)
    days, level = rng.uniform(4, 10, 80), np.arange(80) % 4
    y, asked = days * (level - 1.0), [mf.terms.factor("g", by="stay")]
    for stay in (days, pd.to_timedelta(days, "D")):
        fit = mf.Additive({"g": level, "stay": stay}, asked).fit(y, 1e-6)
        assert_allclose(fit.fitted, y, atol=1e-5)


def test_ordered_categories_have_one_baseline_in_every_library():
    order = ["low", "mid", "high"]
    column = pd.Series(pd.Categorical(order * 5, order, ordered=True))
    for own in (column, pl.Series(order * 5, dtype=pl.Enum(order)), pa.array(column)):
        fit = mf.Additive({"g": own}, [mf.terms.linear("g")]).fit(np.arange(15.0) % 3)
        assert fit.terms["g"].coef.to_dict() == pytest.approx({"g=mid": 1, "g=high": 2})


def test_a_list_of_masked_layers_keeps_its_masks():
    layers = [np.ma.masked_equal([1.0, 2, -9999, 4, 5], -9999)] * 2
    assert_allclose(mf.smooth(layers, 1.0, axis=1).fitted, [range(1, 6)] * 2)
    assert_allclose(mf.smooth([layers] * 2, 1.0, axis=2).fitted[1], [range(1, 6)] * 2)


def test_groups_may_map_columns_to_labels():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(30, 3)), columns=list("abc"))
    lams, y = {"u": 1.0, "v": 50.0}, table.sum(axis=1)
    found = mf.Ridge(table, groups={"c": "v", "a": "u", "b": "u"}).fit(y, lams)
    assert_allclose(found.coef, mf.Ridge(table, penalty=[1, 1, 50]).fit(y, 1.0).coef)


@pytest.mark.parametrize(
    "labels",
    [
        pa.chunked_array([pa.array(["no", "yes", None] * 9).dictionary_encode()]),
        np.ma.masked_equal([0, 1, -1] * 9, -1),
        ["no", "yes", np.nan] * 9,
    ],
)
def test_a_missing_label_is_no_class(labels):
    from mfshrink.estimators import RidgeLogisticClassifier

    with pytest.raises(ValueError, match="missing label"):
        RidgeLogisticClassifier().fit(np.arange(27.0)[:, None], labels)


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_an_entry_that_is_true_twice_is_one(form):
    places = np.array([0, 0, 1, 1, 2, 2]), np.array([1, 1, 0, 2, 1, 1])
    edges = sp.coo_array((np.ones(6, bool), places))
    if form == "csr":
        edges = sp.csr_array((edges.data, places[1], [0, 2, 4, 6]))
    y, dense = np.array([1.0, 5, 2]), edges.toarray().astype(float)
    for model in (mf.Ridge, mf.Graph):
        assert_allclose(model(edges).fit(y, 1.0).fitted, model(dense).fit(y, 1.0).fitted)
    assert edges.nnz == 6


@pytest.mark.parametrize("convert", [lambda table: table, pl.from_arrow])
@pytest.mark.parametrize("model", [mf.Ridge, mf.Additive])
def test_the_row_numbers_that_arrow_keeps_are_no_predictor(convert, model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((30, 2)), rng.permutation(30), ["a", "b"])
    y, table = frame.index.to_numpy(float), convert(pa.Table.from_pandas(frame))
    assert table.shape == (30, 3)
    assert_allclose(model(table).fit(y, 1.0).predict(table), model(frame).fit(y, 1.0).fitted)
