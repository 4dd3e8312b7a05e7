"""Tables as users hold them, and what is refused."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink import terms

ASKED = [terms.smooth("x"), terms.linear("u", "g"), terms.factor("h"), terms.factor("h", "g")]
KINDS = {
    "polars": pl.from_pandas,
    "lazy polars": lambda t: pl.from_pandas(t).lazy(),
    "arrow": lambda t: pa.Table.from_pandas(t, preserve_index=False),
    "lists": lambda t: t.to_dict("list"),
    "categories": lambda t: t.astype({"g": "category", "h": "category"}),
    "nullable": lambda t: t.convert_dtypes(),
    "dask": lambda t: dd.from_pandas(t, npartitions=3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_gives_the_same_fit_and_a_missing_level_is_a_level(table, kind):
    table = table.assign(g=table.g.mask(table.g == "h"), h=table.h.mask(table.h == 29))
    filled = table.fillna({"g": "h", "h": 29})
    expected, given = mf.Additive(filled, ASKED).fit(table.y), KINDS[kind](table)
    fit = mf.Additive(given, ASKED).fit(table.y.to_numpy())
    assert_allclose(fit.fitted, expected.fitted)
    assert_allclose(fit.terms["u:g"].coef, expected.terms["u:g"].coef)
    for rows in table, table[:40]:
        assert_allclose(fit.predict(rows), expected.fitted[: len(rows)])
        assert_allclose(
            expected.predict(KINDS[kind](filled[: len(rows)])), expected.fitted[: len(rows)]
        )


def test_default_terms_labels_and_the_summary(table):
    days = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(1000 * table.x, "D")
    given = table[["z", "g"]].assign(day=days, is_high=table.u > 1e3)
    fit = mf.Additive(given).fit(table.y)
    assert [term.kind for term in fit.terms.values()] == ["smooth", "factor", "smooth", "factor"]
    assert_allclose(mf.Additive(given.assign(day=table.x)).fit(table.y).fitted, fit.fitted)
    assert fit.predict(given[::-1]).index.equals(table.index[::-1])
    assert list(fit.terms["g"].coef.index) == list("abcdefgh")
    assert fit.coef["g"].equals(fit.terms["g"].coef)
    assert all(f"\n  {name} " in fit.summary() for name in given)


def test_linear_terms_are_least_squares_with_contrasts(table):
    asked = [terms.linear("u", "g"), terms.linear("twice")]
    fit = mf.Additive(table.assign(u=table.u + 1e9, twice=2 * (table.u + 1e9)), asked).fit(table.y)
    X = np.column_stack(
        [table.u - 1e3, pd.get_dummies(table.g, drop_first=True), np.ones(len(table))]
    )
    coef, rss = np.linalg.lstsq(X.astype(float), table.y)[:2]
    errors = np.sqrt(np.linalg.inv(X.T @ X).diagonal() * rss / (len(X) - 9))
    assert list(fit.terms["u:g"].coef.index[:2]) == ["u", "g=b"]
    assert_allclose(
        [fit.terms["u:g"].coef, fit.terms["u:g"].coef_stderr], [coef[:8], errors[:8]], rtol=1e-5
    )
    assert fit.terms["twice"].coef.item() == 0 and fit.df.value == 9 and fit.lam == {}
    assert np.isnan(fit.terms["twice"].coef_stderr.item())
    errors = fit.predict(
        {"u": [1e9] * 2, "twice": [2e9] * 2, "g": ["a", "new"]}, return_stderr=True
    )
    assert np.isinf(errors[1]).tolist() == [False, True]


def test_rows_of_weight_zero_count_for_nothing(table):
    is_kept = (table.h != 3) & (table.x < 0.9)
    holed = table.assign(u=table.u.where(is_kept), y=table.y.where(is_kept))
    fit = mf.Additive(holed, ASKED, weights=table.w * is_kept).fit(holed.y)
    expected = mf.Additive(table[is_kept], ASKED, weights=table.w[is_kept]).fit(table.y[is_kept])
    assert_allclose(fit.coef, expected.coef, atol=1e-6)
    assert fit.fitted[~is_kept].isna().all()


def test_dask_arrays_as_a_table_and_as_groups(table):
    array, y = table[["x", "z", "u"]].to_numpy(), table.y.to_numpy()
    chunked, asked = da.from_array(array, (100, 2)), [terms.tensor(0, 1), terms.linear(2)]
    assert_allclose(
        mf.Additive(chunked, asked).fit(y).stderr, mf.Additive(array, asked).fit(y).stderr
    )
    fits = [mf.Ridge(X, groups=["a", "b", "b"]).fit(y) for X in (chunked, array)]
    assert_allclose(fits[0].coef, fits[1].coef)


def test_new_rows_of_a_dask_frame_are_fetched_without_its_other_columns(table, tmp_path):
    table.to_parquet(path := tmp_path / "table.parquet", row_group_size=80)
    fit, lazy = mf.Additive(table, ASKED).fit(table.y, 1), dd.read_parquet(path, blocksize=1)
    lazy["dear"] = lazy.z.map(lambda _: 1 / 0, meta=("z", float))
    pd.testing.assert_series_equal(fit.predict(lazy), fit.fitted, check_names=False)
    assert_allclose(fit.terms["x"].effect(lazy), fit.terms["x"].effect())
    with pytest.raises(ValueError, match="no column named 'u': its columns are 'x', 'z', 'g'"):
        fit.predict(lazy.drop(columns="u"))


def test_a_tensor_finds_the_columns_of_an_array_in_any_order(table):
    array = table[["x", "z", "u"]].to_numpy()
    for own, columns, new in (array[:, :2], (1, 0), array[:, :2]), (array, (2, 0), array[:, ::-2]):
        fit = mf.Additive(own, [terms.tensor(*columns)]).fit(table.y.to_numpy(), 1)
        assert_allclose(fit.predict(new), fit.fitted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: mf.Additive(t.assign(x=t.x.mask(t.h == 3))), "column 'x' has a missing"),
        (lambda t: mf.Additive(t, [terms.smooth("g")]), "column 'g' must hold numbers"),
        (lambda t: mf.Additive(t, [terms.factor("G")]), "no column named 'G'"),
        (lambda t: mf.Additive(t, ["x"]), "terms must come from"),
        (lambda t: mf.Additive(t, [terms.smooth("x"), terms.linear("x")]), "two terms are named"),
        (lambda t: mf.Additive(t[:0]), "no rows"),
        (lambda t: mf.Additive({"a": [1, 2], "b": [1, 2, 3]}), "3 rows, but the table has 2"),
        (lambda t: mf.Additive(t, [terms.smooth("x", bounds=(0, 0.5))]), "outside the bounds"),
        (lambda t: mf.Additive(t, [terms.block(np.eye(3), name="b")]), "block 'b' has 3 rows"),
        (lambda t: mf.Additive(t, ASKED).fit(t.y[::-1]), "another order"),
        (lambda t: mf.Additive(t, ASKED).fit(t.y, {"X": 1}), "lam names 'X'"),
        (lambda t: mf.Additive(t, ASKED).fit(t.y, {"x": -1}), "zero or positive"),
        (lambda t: mf.Additive(t, ASKED).fit(t.y, criterion="gcv"), "only REML"),
        (lambda t: mf.Additive(t, ASKED).smoother({"x": 1}), "every penalised term"),
        (lambda t: mf.Additive(t, ASKED).fit(t.y, 1).predict(t.astype({"h": str})), "convert it"),
        (lambda t: mf.Ridge(np.eye(3), groups=[1, 2]), "each of 3 columns"),
        (lambda t: mf.Ridge(np.eye(501), groups=range(501)), "500 distinct labels"),
        (lambda t: terms.tensor("x"), "2 or 3 columns"),
        (lambda t: terms.factor(t.g), "not their data"),
        (
            lambda t: mf.Additive({"a": np.arange(8001).astype(str)}, [terms.linear("a")]).fit(
                np.ones(8001)
            ),
            "limit is 8,000",
        ),
    ],
)
def test_refusals_name_the_cause(table, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(table)
