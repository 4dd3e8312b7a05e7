"""Fitting a table, saving the model, and predicting from the file."""

import io
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression, Ridge

import mfshrink as mf
from mfshrink import terms

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "dose": rng.uniform(0, 5, 80).round(2),
        "day": pd.Timestamp("2024-01-13") + pd.to_timedelta(rng.integers(0, 200, 80), "D"),
        "site": rng.choice(np.array(["North", "=South", None]), 80),
        "lot": rng.integers(1, 4, 80),
        "wet": rng.random(80) < 0.5,
        "years": rng.integers(1, 9, 80),
    }
)
SIGNAL = np.sin(TABLE.dose) + (TABLE.site == "North") - TABLE.lot / 2 + TABLE.wet
TABLE["y"] = (SIGNAL + 0.3 * rng.standard_normal(80)).round(3)
TABLE["cases"] = rng.poisson(np.exp(SIGNAL) * TABLE.years)
TABLE["ill"] = np.where(SIGNAL + rng.logistic(size=80) > 0, "Yes", "No")


@pytest.fixture
def run(command):
    TABLE.to_csv("in.csv", index=False)
    return command


def predictions(text):
    return pd.read_csv(io.StringIO(text)).iloc[:, -1]


@pytest.mark.parametrize("source", ["in.csv", "german.csv", "in.parquet"])
def test_default_terms(run, source):
    table = TABLE.loc[:, :"y"].drop(columns="years")
    table.to_csv("in.csv", index=False)
    table.to_csv("german.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    table.to_parquet("in.parquet")
    line = f"additive {source} --target y --categorical lot --save m.mfs --coef c.csv --band"
    facts = json.loads(run(f"{line} --json -o out.parquet"))
    fit = mf.Additive(table.drop(columns="y").astype({"lot": "category"})).fit(table.y)
    assert {k: v["kind"] for k, v in facts["terms"].items()} == {
        name: term.kind for name, term in fit.terms.items()
    }
    assert_allclose(pd.read_parquet("out.parquet").y_lower, fit.band()[0], atol=1e-6)
    assert_allclose(mf.load("m.mfs").predict(table), fit.fitted, atol=1e-6)
    coef = pd.read_csv("c.csv").set_index(["term", "level"]).coef
    assert coef["site", "'=South"] == pytest.approx(fit.terms["site"].coef["=South"], abs=1e-6)
    fit.save("python.mfs")
    for model in "m.mfs", "python.mfs":
        run(f"predict {model} {source} -o again.parquet")
        assert_allclose(pd.read_parquet("again.parquet").iloc[:, -1], fit.fitted, atol=1e-6)
        assert not run.notes


def test_named_terms_with_an_exposure(run):
    line = "--smooth dose --linear wet --factor site:lot --tensor dose:day --lam 4"
    run(f"additive in.csv --target cases --family poisson --exposure years {line} --save m.mfs")
    listed = [terms.smooth("dose"), terms.linear("wet"), terms.factor("site", "lot")]
    model = mf.Additive(TABLE, [*listed, terms.tensor("dose", "day")])
    fit = model.fit(TABLE.cases, 4, family="poisson", offset=np.log(TABLE.years))
    assert_allclose(predictions(run("predict m.mfs in.csv")), fit.fitted, 1e-5)
    TABLE.drop(columns="years").to_csv("new.csv", index=False)
    assert "--no-offset" in run("predict m.mfs new.csv", 2)
    rates = predictions(run("predict m.mfs new.csv --no-offset"))
    assert_allclose(rates, fit.fitted / TABLE.years, 1e-5)


def test_outcomes_in_words(run):
    line = "ridge in.csv --predictors dose --categorical site lot --family binomial --lam 2"
    X = pd.get_dummies(TABLE[["dose", "site", "lot"]].fillna(""), columns=["site", "lot"])
    right = LogisticRegression(tol=1e-10).fit(X, TABLE.ill, sample_weight=0.5).predict_proba(X)
    for event, column in ("", 1), ("--event no", 0):
        run(f"{line} --target ill {event} --save m.mfs --plot p.png")
        assert_allclose(predictions(run("predict m.mfs in.csv")), right[:, column], atol=1e-4)
        assert_allclose(mf.load("m.mfs").predict(TABLE), right[:, column], atol=1e-4)
    assert "--family binomial" in run("ridge in.csv --target ill --predictors dose", 2)
    TABLE.replace({"Yes": "sick"}).to_csv("in.csv", index=False)
    assert "--event" in run(f"{line} --target ill", 2)


@pytest.mark.parametrize("name", ["additive", "ridge"])
def test_incomplete_rows_are_dropped_and_counted(run, name):
    table = TABLE.astype({"dose": object})
    table.loc[[1, 4], "dose"], table.loc[[4, 7], "y"], table.loc[9, "years"] = "NA", np.nan, np.nan
    table.to_csv("gaps.csv", index=False)
    TABLE.drop([1, 4, 7]).to_csv("in.csv", index=False)
    line = "--target y --predictors dose --categorical site --json"
    assert "--drop-incomplete" in run(f"{name} gaps.csv {line}", 2)
    facts = json.loads(run(f"{name} gaps.csv {line} --drop-incomplete --save m.mfs"))
    assert "dropped 3 incomplete rows of 80 (missing in y: 2, dose: 2)" in run.notes
    assert facts == json.loads(run(f"{name} in.csv {line}")) | {"dropped": 3}
    assert len(predictions(run("predict m.mfs gaps.csv --drop-incomplete"))) == 78
    table.loc[10, "dose"] = "1.2.3"
    table.to_csv("gaps.csv", index=False)
    assert "row 11, column 'dose'" in run(f"{name} gaps.csv {line} --drop-incomplete", 2)


def test_new_and_misspelled_levels(run):
    run("additive in.csv --target y --factor site lot --save m.mfs --plot p.png")
    Path("new.csv").write_text("Lot,SITE\n2.0,north\n9,East\n1,NA\n")
    assert "the model's 'North'" in run("predict m.mfs new.csv", 2)
    found = predictions(run("predict m.mfs new.csv --level-case ignore"))
    assert "1 row has a new level of site" in run.notes
    new = {"lot": [2, 9, 1], "site": ["North", "East", None]}
    assert_allclose(found, mf.load("m.mfs").predict(new))


@pytest.mark.parametrize(
    "spell", ["${}".format, "{} %".format, lambda x: x if x != 2 else "about 2"]
)
def test_numbers_that_cannot_be_read_do_not_become_levels(run, spell):
    TABLE.assign(lot=TABLE.lot.sort_values(key=lambda v: v != 2).map(spell).values).to_csv("in.csv")
    assert "is not a number" in run("additive in.csv --target y --predictors lot", 2)


SUMMER = pd.to_datetime(["2024-01-01", "2024-02-01", "2024-07-01"]).tz_localize("Europe/Paris")
CODES = {  # the levels in the fit, and in the new rows
    "pandas' whole numbers": ([1.0, 2.0, np.nan], ["1", "2", "NA"]),
    "R's gaps": (["1", "2", "NA"], ["1.0", "2.0", ""]),
    "fractions": (["0.5", "1", "1.5"], ["0.50", "1.0", "1.5"]),
    "truths": (["TRUE", "FALSE", "NA"], [True, False, ""]),
    "large": ([2**62 + 1, 2**62 + 2, 2**62 + 3],) * 2,
    "typed decimals": (list(map(Decimal, ["1.10", "2.20", "3.30"])), [1.1, 2.2, 3.3]),
    "typed padding": (["N  ", "SW ", "007"], ["N", "SW", "007"]),
    "padding": ([" N", "SW ", " "], ["N", " SW", ""]),
    "exponents": ([1e-5, 2.5e-7, 1e22], ["0.00001", "2.5e-07", "1e+22"]),
    "typed singles": (np.float32([0.1, 0.2, 1 / 3]),) * 2,
    "typed digits": (["1", "2", "3"], [1, 2, 3]),
    "typed zones": (SUMMER, SUMMER.tz_convert("UTC")),
}


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("model", ["additive", "ridge"])
def test_levels_are_matched_by_value(command, model, name):
    old, new = (
        pd.DataFrame({"g": pd.Series(levels).take([0, 1, 2] * 3), "y": [0.0, 5, 9] * 3})
        for levels in CODES[name]
    )
    source = "in.parquet" if name.startswith("typed") else "in.csv"
    old.to_parquet(source) if name.startswith("typed") else old.to_csv(source, index=False)
    new.to_csv("new.csv", index=False)
    command(f"{model} {source} --target y --categorical g --lam 1e-6 --save m.mfs")
    assert_allclose(predictions(command("predict m.mfs new.csv")), old.y, atol=1e-4)
    read = old if name.startswith("typed") else pd.read_csv(source)
    assert_allclose(mf.load("m.mfs").predict(read), old.y, atol=1e-4)


def test_levels_that_differ_only_in_spaces_or_last_digits_stay_apart(command):
    table = pd.DataFrame(
        {"g": ["a", " a", "b"], "id": [2.0**27, 2.0**27 + 16, 0.1], "y": [0, 5, 9]}
    )
    table.to_csv("new.csv", index=False)
    mf.Additive(table, [terms.factor("g")]).fit(table.y, 1e-6).save("m.mfs")
    assert_allclose(predictions(command("predict m.mfs new.csv")), table.y, atol=1e-4)
    fit = mf.Additive(table, [terms.factor("id")]).fit(table.y, 1e-6)
    assert_allclose(fit.predict({"id": [134217730.0, 0.10000001]}), fit.intercept)


def test_truths_and_events_as_numbers(run):
    TABLE.assign(code=TABLE.wet + 1.0, one=TABLE.wet * 1).to_csv("in.csv", index=False)
    line = "ridge in.csv --lam 1 --json --predictors dose"
    assert run(f"{line} wet --target y") == run(f"{line} one --target y")
    line += " --family binomial --target"
    assert run(f"{line} code --event 2") == run(f"{line} one")


def test_nanoseconds_keep_their_digits(run):
    steps = np.arange(20)
    pd.DataFrame({"t": 17 * 10**17 + 100 * steps, "y": steps}).to_csv("in.csv", index=False)
    for line in "smooth in.csv --column y --x t", "additive in.csv --target y":
        run(f"{line} --lam 1 --save m.mfs")
        assert_allclose(predictions(run("predict m.mfs in.csv")), steps, atol=1e-6)


def test_the_values_of_a_series_are_not_taken_for_new_points(run):
    TABLE[["y"]].to_csv("in.csv", index=False)
    run("smooth in.csv --save m.mfs")
    assert "is what was smoothed" in run("predict m.mfs in.csv", 2)


def test_a_date_format_leaves_numbers_alone(run):
    right = run("additive in.csv --target y --predictors day lot --lam 1")
    TABLE.to_csv("in.csv", date_format="%y%d%m")
    assert (
        run("additive in.csv --target y --predictors day lot --lam 1 --date-format %y%d%m") == right
    )


@pytest.mark.parametrize("name", ["additive", "ridge"])
def test_excluded_columns(run, name):
    line = f"{name} in.csv --target y --lam 1"
    right = run(f"{line} --predictors dose lot")
    assert run(f"{line} --exclude day site wet years cases ill") == right


def test_matrices(run):
    X, y = TABLE[["dose", "lot", "years"]].to_numpy(), TABLE.y.to_numpy()
    new = X * [0, 1, 0]  # so that an svmlight file shows neither its first feature nor its last
    np.save("new.npy", new)
    right = Ridge(2).fit(X, y).predict(new)
    for base in True, False:
        dump_svmlight_file(X, y, "in.svm", zero_based=base)
        dump_svmlight_file(new, y, "new.svm", zero_based=base)
        run("ridge in.svm --lam 2 --save m.mfs")
        assert_allclose(predictions(run("predict m.mfs new.svm")), right)
    run("predict m.mfs new.npy -o out.npy")
    assert_allclose(np.load("out.npy"), right)
    mf.Ridge(X).fit(y, 2).save("m.mfs")
    assert "--first-feature" in run("predict m.mfs new.svm", 2)
    assert "--predictors" in run("predict m.mfs in.csv", 2)
    found = json.loads(run("predict m.mfs in.csv --predictors dose lot years --json"))
    assert_allclose(found["predicted"], Ridge(2).fit(X, y).predict(X))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict in.csv m.mfs", "in.csv is not a saved model"),
        ("predict m.mfs few.csv", "no column called 'dose'"),
        ("predict m.mfs in.csv -o in.csv", "it is an input"),
        ("ridge in.csv --target y --predictors dose --save in.csv", "it is an input"),
        ("ridge in.csv --target y --predictors dose --save o.csv -o o.csv", "same name"),
        ("additive in.csv --target y --smooth site --save m.mfs", "column 'site'"),
        ("additive in.csv --target y --smooth y", "more than one role"),
        ("additive in.csv --target y --smooth dose --exposure years", "--exposure does not apply"),
        ("additive in.csv --target y --smooth dose --family poisson --save m.mfs", "poisson"),
    ],
)
def test_refusals_change_no_file(run, line, cause):
    run("ridge in.csv --target y --predictors dose lot --save m.mfs")
    TABLE[["lot", "y"]].to_csv("few.csv", index=False)
    assert cause in run(line, 2)


def test_a_model_from_python_is_not_used_without_its_offset(command):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.random(40), "holders": rng.uniform(50, 500, 40)})
    table.to_csv("new.csv", index=False)
    options = {"family": "poisson", "offset": np.log(table.holders)}
    fit = mf.Ridge(table[["x"]]).fit(rng.poisson(table.holders / 9), 1.0, **options)
    fit.save("claims.mfs")
    assert "the model has an offset" in command("predict claims.mfs new.csv", 2)
    command("predict claims.mfs new.csv --exposure holders -o out.csv")
    assert_allclose(pd.read_csv("out.csv").predicted, fit.fitted)


@pytest.mark.parametrize("fit", ["smooth {} --column y --x t", "additive {} --target y --smooth t"])
@pytest.mark.parametrize("file", ["local.csv", "local.parquet"])
def test_local_times_need_their_zone_after_a_fit_that_had_it(command, fit, file):
    times = pd.date_range("2023-06-01", periods=48, freq="h", tz="America/New_York")
    table = pd.DataFrame({"t": times, "y": np.arange(48.0)})
    (table.to_csv if file.endswith("csv") else table.to_parquet)(file, index=False)
    command(f"{fit.format(file)} --lam 1 --save hours.mfs")
    Path("naive.csv").write_text("t\n2023-06-01T12:00:00\n")
    assert "without a time zone" in command("predict hours.mfs naive.csv", 2)
    Path("utc.csv").write_text("t\n2023-06-01T16:00:00Z\n")
    assert float(command("predict hours.mfs utc.csv").split(",")[-1]) == pytest.approx(12)


@pytest.mark.parametrize("unit", [None, "M"])
def test_dates_as_levels_may_be_missing_or_periods(command, unit):
    dates = pd.to_datetime(["2020-01-01", "2020-02-01", None] * 9)
    y = np.arange(27.0) % 3
    pd.DataFrame({"d": dates.to_period(unit) if unit else dates, "y": y}).to_parquet("in.parquet")
    command("additive in.parquet --target y --factor d --lam 1e-6 --save dates.mfs")
    command("predict dates.mfs in.parquet -o out.csv")
    assert_allclose(pd.read_csv("out.csv").y_predicted, y, atol=1e-5)


@pytest.mark.parametrize(
    "way", ["%m/%Y", "%b %-d, %Y", "%d%b%Y", "%A, %B %d, %Y", "%Y-%b-%d", "%Y-%m-%d %I:%M %p"]
)
def test_any_spelling_of_dates_gets_a_curve(command, way):
    months = pd.date_range("2015", periods=48, freq="MS")
    table = pd.DataFrame({"month": months.strftime(way), "y": months.to_julian_date() - 2457000})
    table.to_csv("a.csv", index=False)
    command("additive a.csv --target y --df 2 -o o.csv")
    assert_allclose(pd.read_csv("o.csv").y_fitted, table.y)


@pytest.mark.parametrize("form", ["Market {}", "10{}-1", "20{}-2", "1/{}00", "A{}", "May"])
def test_names_that_are_a_little_like_dates_are_levels(command, form):
    names = [form.format(k) for k in (18, 19, 20)] * 5
    pd.DataFrame({"g": names, "y": rng.random(15)}).to_csv("a.csv", index=False)
    command("additive a.csv --target y --save m.mfs")
    assert mf.load("m.mfs")._rule.bases[0].kind == "factor"


def test_a_model_remembers_decimal_commas(command):
    Path("a.csv").write_text("x;y\n500;5,0\n1.250;12,5\n2.500;25,0\n3.750;37,5\n")
    Path("new.csv").write_text("x\n1.250\n2.500\n")
    command("ridge a.csv --target y --lam 0 --decimal , --save m.mfs")
    assert "--decimal" in command("predict m.mfs new.csv", 2)
    assert "12,5" in command("predict m.mfs new.csv --decimal ,")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("n,x,y\nA,1,2\nB,2,3\nC,3,5\nD,4,9\nAll,10,19\n", "sum of those above"),
        ("x,y\n15-Jun-48,1\n15-Jun-52,2\n15-Jun-60,4\n", "either century"),
        ("x,y\n2023.1,0\n2023.11,1\n2023.12,2\n2024.01,3\n2024.02,4\n", "not a date"),
    ],
)
def test_what_would_be_misread_is_refused(command, text, said):
    Path("a.csv").write_text(text)
    assert said in command("smooth a.csv --column y --x x --df 2", 2)


def test_decimal_commas_in_a_column_that_is_only_copied(command):
    Path("a.csv").write_text("count;temp\n5;1,5\n7;2,5\n6;2,0\n9;1,5\n")
    command("smooth a.csv --column count --lam 1 -o o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith("5;1,5;5,")
    Path("a.csv").write_text("y;codes\n0.5001;1,4\n0.7002;2,5\n0.6003;3,4\n")
    command("smooth a.csv --column y --lam 1 -o o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith('0.5001,"1,4",0.')


@pytest.mark.parametrize("way", ["%G-%V", "%B-%y", "%d %B %y"])
def test_dates_that_cannot_be_read_are_not_taken_for_levels(command, way):
    weeks = pd.date_range("2020", periods=52, freq="W").strftime(way)
    pd.DataFrame({"week": weeks, "y": rng.random(52)}).to_csv("a.csv", index=False)
    assert "--categorical" in command("additive a.csv --target y", 2)


def test_a_level_called_all_is_no_total(command):
    rows = [(cover, dose) for cover in ("none", "some", "all") for dose in (-1, 1, 0)] * 3
    table = pd.DataFrame(rows, columns=["cover", "dose"]).assign(y=rng.random(27))
    table.to_csv("a.csv", index=False)
    assert "27 rows" in command("additive a.csv --target y")
