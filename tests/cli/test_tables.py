"""A table as people save it gives the clean table's values, or an error that names the cause."""

import csv
import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mfshrink.cli import cells
from mfshrink.cli.tables import Spelling, read_table, write_table

CLEAN = "day,site,level\n2024-01-02,a,1012.5\n2024-01-13,b,\n2024-05-01,a,-3.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ALIGNED = CLEAN.replace("b,", "b,NA").replace(",", " ")
LEVELS = [1012.5, np.nan, -3.25]
DAYS = np.array(["2024-01-02", "2024-01-13", "2024-05-01"], "M8[D]")


@pytest.fixture
def read(tmp_path):
    def read(text, wanted=("level",), saved_as="utf-8", **spelling):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(saved_as))
        return read_table(path, Spelling(**spelling), wanted)

    return read


def with_days(*days):
    return "day,level\n" + "".join(f'"{day}",1\n' for day in days)


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1012", "1.012"),
    "thousands spaces": SEMICOLONS.replace("1012", "1\u00a0012"),
    "thousands commas": CLEAN.replace("1012.5", '"1,012.5"'),
    "title": "Report, May\n\n" + SEMICOLONS,
    "title like a column": "Level,,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n2024-05", "\n\n  \n , ,\n2024-05") + ",,\n\n",
    "capitals": CLEAN.upper(),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "words for missing": CLEAN.replace("b,", "b,N/A"),
    "quotes after spaces": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "aligned with spaces": " " + ALIGNED.replace(" ", "   ").replace("\n", "  \n "),
    "spaces and tabs": ALIGNED.replace(" ", "\t ").replace("\t", "", 2).replace("\n", " \r\n"),
    "quoted spaces": ALIGNED.replace(" a ", ' "a  b, c" '),
    "title with spaces": "The level today\n" + ALIGNED,
    "comments": "# level, in m\n" * 200 + CLEAN.replace("\n", "\n#note\n# a, b, c\n", 2) + "#",
    "header as a comment": "# water level\n# " + ALIGNED,
    "header with a hash": "#" + CLEAN,
    "header of two lines": CLEAN.replace("site", '"site\n(code)"'),
    "export details": "Station,12\nExported,2024-05-02\n2024\n\n" + CLEAN,
    "aligned with tabs": ALIGNED.replace(" ", "\t").replace("a\t", "a\t\t"),
    "spaces on an old mac": ALIGNED.replace("\n", "\r "),
    "blank first line": "\u00a0\n" + CLEAN,
    "typographic minus": CLEAN.replace("-3", "\u22123"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_spellings_of_one_table(read, text):
    table = read(text)
    assert table.frame.shape == (3, 3)
    assert_array_equal(table.numbers("level", gaps=True), LEVELS)
    assert_array_equal(table.positions("day"), DAYS)


REFUSED = {
    "": "is empty",
    "day,level\n": "no rows of data",
    CLEAN + "Total,,1009.25\n": "ends in a row of totals",
    CLEAN + "Total 2024,,1009.25\nSource: us,,\n": "row of totals",
    CLEAN + "Average,,504.6\n": "of totals",
    "day,level\n1,2\n2,3.5\n3,4\n,9.5\n": "row 4.*sum of those above",
    "day\tlevel\n1\t990\n2\t1.010\n": "row 2.*could be 1.01 or 1010",
    CLEAN + "Source: us\n": "'Source: us' has 1 fields",
    CLEAN.replace("1012.5", "1,012.5"): "012.5' has 4 fields",
    CLEAN.replace("1012.5", "#DIV/0!"): "row 1, column 'level': '#DIV/0!' is not a number",
    CLEAN.replace("1012.5", "1_000"): "'1_000' is not a number",
    CLEAN.replace("1012.5", "inf"): "row 1.*infinite",
    CLEAN.replace(",b", ',"b'): "line 3: a quote does not close",
    CLEAN.replace(",a", ',"a'): "line 2: a quote does not close",
    CLEAN.replace(",b", ',"b" c'): "line 3: a quote",
    "day,level\n1,2\nday,level,rain\n" + "3,4,5\n" * 9: "line 3: 'day,level,rain' has 3 fields",
    "day\n1\n2\nday,level\n" + "3,4\n" * 9: "line 4: 'day,level' has 2 fields",
    "id,level\nname,m\na,3\nb,4\nid,level,rain\nc,5,0\n": "line 5: 'id,level,rain'",
    "day level\n1 603\n2\n3 675\n": "line 3: '2' has 1 fields",
    "level\n1 603\n2 645\n": "row 1.*may be two fields",
    "day,level\n1,603\n#2,645\n": "'#2' may be data or a comment.*--hash-rows",
    "day,level\n" + "1,2\n" * 30_000 + "1,2,3\n": "line 30002",
    CLEAN.replace("site", "level"): "2 columns called 'level'",
    CLEAN.replace("level", "height"): "no column called 'level'",
    "day;level\n1;1.234\n2;987\n": "row 1.*could be 1.234 or 1234.0.*--decimal",
    'day,level\n1,"1,234"\n2,987\n': "row 1.*--decimal",
    "day;level\n1;1,5\n2;2.5\n": "row 2.*not a number",
    "level\n1,5\n2,5\n3,5\n": "--delimiter",
    "level\n1\n\n3\n": "row 2 is empty",
    "level\n1\n2\n  \n3\n": "row 3 is empty",
    "1.5\n2.5\n": "--no-header",
}


@pytest.mark.parametrize(("text", "cause"), REFUSED.items(), ids=list(REFUSED.values()))
def test_doubtful_tables_are_refused(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text).numbers("level", gaps=True)


def test_options_settle_doubts(read):
    text = "day;level\n1;1.234\n"
    assert read(text, decimal=",").numbers("level") == [1234]
    assert read(text, decimal=".").numbers("level") == [1.234]
    assert_array_equal(read("level\n1,5\n2,5\n", delimiter=";").numbers("level"), [1.5, 2.5])
    assert_array_equal(read("1.5\n2.5\n", no_header=True).numbers("1"), [1.5, 2.5])
    with pytest.raises(ValueError, match="--encoding"):
        read("level,Zürich\n1,2\n", saved_as="cp1252")
    assert read("level,Zürich\n1,2\n", saved_as="utf-16", encoding="utf-16").numbers("zürich") == 2


def test_one_column_keeps_a_quoted_gap(read):
    assert_array_equal(read('level\n1\n""\n3\n\n').numbers("level", gaps=True), [1, np.nan, 3])


@pytest.mark.parametrize(
    "style", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%Y%m%d"]
)
@pytest.mark.parametrize("step", [1, -1])
def test_spellings_of_dates(read, style, step):
    days = [day.strftime(style) for day in DAYS[::step].tolist()]
    for case in (str, str.upper, str.lower):
        assert_array_equal(read(with_days(*map(case, days))).positions("day"), DAYS[::step])


@pytest.mark.parametrize(
    ("style", "step"),
    [
        *((style, "MS") for style in ("%m.%Y", "%Y.%m", "%Y%m", "%m/%Y")),
        *((style, "D") for style in ("%Y%m%d.0", "%m/%d/%y")),
        *((style, "h") for style in ("%Y%m%d%H", "%Y%m%d%H%M%S", "%m/%d/%Y %I:%M:%S %p")),
    ],
)
def test_dates_that_look_like_numbers_or_start_at_midnight(read, style, step):
    times = pd.date_range("2024-01-13", periods=40, freq=step)
    assert_array_equal(read(with_days(*times.strftime(style))).positions("day"), times)


@pytest.mark.parametrize("cells", [["1.1650", "1.1600", "1.2100"], ["1701110100", "1701110400"]])
def test_numbers_that_only_resemble_dates(read, cells):
    assert_array_equal(read(with_days(*cells)).positions("day"), list(map(float, cells)))


def test_quarters_months_of_one_year_and_short_years(read):
    for days in ("2024Q1", "2024-Q3"), ("01.2024", "07.2024"):
        times = read(with_days(*days)).positions("day")
        assert_array_equal(times, np.array(["2024-01", "2024-07"], "M8[M]"))
    assert np.diff(read(with_days("12/31/99", "01/13/00")).positions("day")) > np.timedelta64(
        0, "D"
    )
    with pytest.raises(ValueError, match=r"row 1.*either century"):
        read(with_days("12/31/68", "01/13/69")).positions("day")


def test_old_months_and_a_category_called_average(read):
    assert read(with_days(188001, 188002)).positions("day")[1] == np.datetime64("1880-02")
    assert_array_equal(read("grade,level\nGood,1\nAverage,2\n").numbers("level"), [1, 2])


def test_one_mistyped_date_does_not_make_the_rest_numbers(read):
    days = [*pd.date_range("2024-01-01", periods=30).strftime("%Y%m%d"), "2024026"]
    with pytest.raises(ValueError, match=r"row 31.*not a date"):
        read(with_days(*days)).positions("day")
    assert read(with_days(*days), date_format="none").positions("day")[-1] == 2024026


def test_parquet_with_durations_and_an_index_that_is_also_a_column(tmp_path):
    frame = pd.DataFrame({"after": pd.to_timedelta([1, 2], "h"), "level": [1.0, 2.0]})
    frame.set_index("after", drop=False).to_parquet(tmp_path / "table.pq")
    assert_array_equal(
        read_table(tmp_path / "table.pq", Spelling()).positions("after"), frame.after
    )


def test_dates_with_two_meanings_need_a_format(read):
    text = with_days("01/02/2024", "01/03/2024")
    with pytest.raises(ValueError, match=r"row 1.*could be 2024-01-02.*--date-format"):
        read(text).positions("day")
    assert read(text, date_format="%d/%m/%Y").positions("day")[1] == np.datetime64("2024-03-01")
    with pytest.raises(ValueError, match=r"row 2.*not a date"):
        read(with_days("13/01/2024", "01/14/2024")).positions("day")


def test_clock_changes_do_not_move_times(read):
    times = read(with_days("2024-03-31T01:30+01:00", "2024-03-31T03:30+02:00")).positions("day")
    assert np.diff(times) == np.timedelta64(1, "h")


def test_categories_that_differ_only_in_case(read):
    text = "site,level\nNorth,1\nnorth,2\n South ,3\n"
    with pytest.raises(ValueError, match=r"row 2.*--level-case"):
        read(text).levels("site")
    codes, names = read(text, level_case="ignore").levels("site")
    assert [names[code] for code in codes] == ["North", "North", "South"]
    assert len(read(text, level_case="keep").levels("site")[1]) == 3


def test_parquet_keeps_types_and_a_named_index(tmp_path):
    path = tmp_path / "table.PARQUET"
    frame = pd.DataFrame(
        {"level": pd.array([1012.5, None, -3.25], "Float64"), "date": DAYS.astype(datetime.date)},
        index=pd.DatetimeIndex(DAYS, name="day", tz="UTC"),
    )
    frame.to_parquet(path)
    table = read_table(path, Spelling())
    assert_array_equal(table.numbers("level", gaps=True), LEVELS)
    assert_array_equal(table.positions("day"), DAYS)
    assert_array_equal(table.positions("date"), DAYS)
    with pytest.raises(ValueError, match=r"row 2.*is missing"):
        table.numbers("level")
    path.write_text(CLEAN)
    with pytest.raises(ValueError, match="not a readable Parquet"):
        read_table(path, Spelling())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_numbers_survive_either_convention(values, grouped, comma):
    text = [format(value, ",.2f" if grouped else ".2f") for value in values]
    if comma:
        text = [cell.translate(str.maketrans(",.", ".,")) for cell in text]
    read = cells.numbers(pa.array(text, cells.TEXT), None, commas_expected=True)[0]
    assert_array_equal(read, [float(f"{value:.2f}") for value in values])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.text("a0 ,;\"'\n\r\té#").map("0{}".format), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([".csv", ".tsv"]),
)
def test_text_passes_through_unchanged(tmp_path_factory, notes, delimiter, suffix):
    folder, rows = tmp_path_factory.mktemp("text"), [["y", "note"], *(["1", n] for n in notes)]
    with open(folder / "in.txt", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    write_table(
        out := folder / f"out{suffix}", {}, read_table(folder / "in.txt", Spelling(), ["y"])
    )
    written = io.StringIO(out.read_bytes().decode(), newline="")
    assert list(csv.reader(written, delimiter="," if suffix == ".csv" else "\t")) == rows


def test_what_is_skipped_is_reported(read, capsys):
    read(CLEAN + "\n")
    assert not capsys.readouterr().err
    read("Title\n\n" + CLEAN.replace("\n2024-05", "\n,,\n\n# checked\n2024-05"))
    said = capsys.readouterr().err
    for part in ("2 lines above the header", "2 lines with no values", "1 line of comment"):
        assert part in said


def test_rows_that_start_with_a_hash(read):
    mixed = "id,level\n#1,5\n#N/A,6\nc,7\n"
    assert_array_equal(read(mixed, hash_rows="keep").numbers("level"), [5, 6, 7])
    assert_array_equal(read(mixed, hash_rows="skip").numbers("level"), [6, 7])
    assert_array_equal(read("#,level\n#1,5\n# note\n#2,6\n").numbers("level"), [5, 6])


def test_tables_whose_columns_are_not_named_by_the_user(read):
    assert read("Gauge\n\nwater level\n1\n2\n", ()).only_column("") == "water level"
    assert read('Gauge\n""\nlevel\n1\n2\n', ()).only_column("") == "level"
    assert_array_equal(read('""\n2\n', no_header=True).numbers("1", gaps=True), [np.nan, 2])
    assert read("A title, too\na;b\n1,5;2\n", ()).frame.column_names == ["a", "b"]
    assert_array_equal(read("# note\n1 603\n2 645\n", no_header=True).numbers("2"), [603, 645])
    table = read("#DIV/0!;1,5;\n2;2,5;\n", no_header=True)
    assert table.frame.to_pydict() == {"1": ["#DIV/0!", "2"], "2": ["1,5", "2,5"]}


def test_a_matrix_is_read_as_its_columns_are(read):
    assert_array_equal(read("a;b\n1,5;2\n3;4,5\n").matrix(["b", "a"]), [[2, 1.5], [4.5, 3]])
    assert_array_equal(read("a;b\n1,5;2\n3;4.5\n").matrix(["b", "a"]), [[2, 1.5], [4.5, 3]])
    with pytest.raises(ValueError, match="row 2, column 'b': '' is missing"):
        read("a,b\n1,2\n3,\n").matrix(["a", "b"])


def test_parquet_columns_pass_through_unchanged(tmp_path):
    columns = {
        "id": ([2**60 + 1, None], "1152921504606846977"),
        "price": ([decimal.Decimal("1.10"), None], "1.10"),
        "single": (pa.array([0.1, None], "f4"), "0.1"),
        "wet": ([True, None], "True"),
        "day": ([datetime.date(2024, 1, 31), None], "2024-01-31"),
        "site": (pa.array(["007", None]).dictionary_encode(), "007"),
        "list": ([list(range(2000)), None], str(list(range(2000)))),
        "nothing": ([None, None], ""),
    }
    source = pa.table({name: values for name, (values, _) in columns.items()})
    pq.write_table(source, tmp_path / "in.parquet")
    table = read_table(tmp_path / "in.parquet", Spelling())
    for name in ("out.parquet", "out.csv"):
        write_table(tmp_path / name, {"y": np.array([1.5, np.nan])}, table)
    assert pq.read_table(tmp_path / "out.parquet") == source.append_column("y", [[1.5, None]])
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[1:] == [[*(text for _, text in columns.values()), "1.5"], [""] * 9]


@pytest.mark.parametrize(
    ("index", "first"),
    [
        (pd.Index([7, 3]), []),
        (pd.Index([7, 3], name="__null_dask_index__"), []),
        (pd.RangeIndex(2, name="step"), ["step"]),
        (pd.date_range("2024", periods=2), ["index"]),
        (pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["site", "n"]), ["site", "n"]),
    ],
)
def test_the_index_of_a_pandas_frame(tmp_path, index, first):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")}, index)
    frame.to_parquet(tmp_path / "in.parquet")
    write_table(tmp_path / "out.parquet", {}, read_table(tmp_path / "in.parquet", Spelling()))
    out = pd.read_parquet(tmp_path / "out.parquet")
    assert list(out) == [*first, "id"]
    pd.testing.assert_frame_equal(out, frame.reset_index(drop=not first), check_dtype=False)
    assert out["id"].dtype == "Int64"


def test_a_parquet_folder_is_read_in_order_with_every_column(tmp_path):
    for month in range(1, 13):
        (tmp_path / f"month={month}").mkdir()
        part = {"level": [month + 0.5], "rain": [1]} if month > 6 else {"level": [month]}
        pd.DataFrame(part).to_parquet(tmp_path / f"month={month}" / "part.parquet")
    (tmp_path / "_SUCCESS").touch()
    table, months = read_table(tmp_path, Spelling()), np.arange(1, 13)
    assert_array_equal(table.numbers("month"), months)
    assert_array_equal(table.numbers("level"), months + 0.5 * (months > 6))
    assert_array_equal(table.numbers("rain", gaps=True), np.where(months > 6, 1, np.nan))


@pytest.mark.parametrize("above", [0, 999])
def test_rows_run_on_past_the_lines_that_are_searched_for_the_header(read, above):
    rows = "".join(f'"a\r\nb",{level}\r\n' for level in range(501))
    table = read("# note\r\n" * above + "site,level\r\n" + rows)
    assert_array_equal(table.numbers("level"), range(501))
    assert table.levels("site")[1] == ["a\r\nb"]
