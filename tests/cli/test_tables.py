"""A table as people save it gives the clean table's values, or an error that names the cause."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mfshrink.cli import cells
from mfshrink.cli.tables import Spelling, read_table

CLEAN = "day,site,level\n2024-01-02,a,1012.5\n2024-01-13,b,\n2024-05-01,a,-3.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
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
    CLEAN.replace(",b", ',"b'): "check its quotes",
    "day,level\n" + "1,2\n" * 30_000 + "1,2,3\n": "Line: 30002",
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
    assert_array_equal(read(with_days(*days)).positions("day"), DAYS[::step])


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


@pytest.mark.parametrize("cells", [["1.1600", "1.1650", "1.2100"], ["1701110100", "1701110400"]])
def test_numbers_that_only_resemble_dates(read, cells):
    assert_array_equal(read(with_days(*cells)).positions("day"), list(map(float, cells)))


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
    assert_array_equal(
        cells.numbers(cells.as_text(text), ".,")[0], [float(f"{value:.2f}") for value in values]
    )
