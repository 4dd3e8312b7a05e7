"""Between a column of text and its values. A column with two meanings is refused, not guessed."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from mfshrink._types import Array

TEXT = pa.large_string()
NOT_A_NUMBER, NOT_A_DATE = "is not a number", "is not a date"
IS_MISSING = "is missing, but a value is needed"

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_GROUPING = {mark: f"[{other} '\u00a0\u202f]" for mark, other in (".,", ",.")}  # no-break spaces
_NUMBER = {
    mark: "[-+\N{MINUS SIGN}]?"
    rf"(?:(?:\d+|[1-9]\d?\d?(?:{grouping}\d\d\d)+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, grouping in _GROUPING.items()
}
ANY_NUMBER = "|".join(_NUMBER.values())
_YEAR, _MONTH, _DAY = r"(?:1[6-9]|2[01])\d\d", "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_HOUR = rf"(?:19|20)\d\d{_MONTH}{_DAY}(?:[01]\d|2[0-3])"  # Unix times begin with 16 to 18
_QUARTERS = "%YQ%q"  # which pandas does not read
_DIGIT_DATES = {  # those that are told by their digits
    "%Y%m": _YEAR + _MONTH,
    "%Y%m%d": _YEAR + _MONTH + _DAY,
    "%Y%m%d.0": rf"{_YEAR}{_MONTH}{_DAY}\.0",
    **{"%Y%m%d%H" + "%M%S"[: 2 * n]: _HOUR + r"[0-5]\d" * n for n in range(3)},
    "%Y.%m": rf"{_YEAR}\.{_MONTH}",
    "%m.%Y": rf"(?:0?[1-9]|1[0-2])\.{_YEAR}",
    _QUARTERS: f"{_YEAR}[- ]?Q[1-4]",
}
_OTHER_DATES = [  # those that pandas does not guess
    *(f"%{a}{mark}%{b}{mark}%{c}" for a, b, c in ("mdy", "dmy", "ymd") for mark in "/-."),
    *(
        f"{day} {time} %p"
        for day in ("%m/%d/%Y", "%d/%m/%Y", "%Y-%m-%d", "%b %d, %Y", "%B %d, %Y")
        for time in ("%I:%M", "%I:%M:%S")
    ),
    *("%m/%d/%y %H:%M", "%d/%m/%y %H:%M", "%m/%Y", "%b %Y", "%B %Y", "%d-%b-%y"),
]


class CellError(ValueError):
    """A cell that cannot be read; the table adds where it is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def is_text(column: Any) -> bool:
    return bool(column.type == TEXT or pa.types.is_string(column.type))


def strings(column: Any) -> Any:
    """An Arrow column of any type as text."""
    if column.type == TEXT:
        return column
    if pa.types.is_temporal(column.type) or pa.types.is_boolean(column.type):
        column = pa.table({"": column.to_pandas().astype("string")})[0]  # Arrow's are less plain
    with suppress(pa.ArrowException):
        return column.cast(TEXT)
    return pa.chunked_array([[None if v is None else str(v) for v in column.to_pylist()]], TEXT)


def joined(columns: Sequence[Any]) -> Any:
    """Columns end to end as text, so that a wide table takes one call, not thousands."""
    text = pa.chunked_array([part for column in columns for part in strings(column).chunks], TEXT)
    return text.combine_chunks().fill_null("")


def as_text(*columns: Any) -> Any:
    """Stripped strings, empty where a value is missing."""
    return pc.utf8_trim_whitespace(joined(columns))


def are_filled(column: Any) -> Array:
    """Which cells hold more than spaces."""
    return np.array(pc.binary_length(as_text(column))) > 0


def are_missing(text: Any) -> Array:
    """Which cells of stripped text are gaps."""
    return np.array(pc.is_in(pc.ascii_lower(text), pa.array(MISSING, TEXT)))


def match(text: Any, pattern: str) -> Array:
    """Which cells match as a whole, in any letter case."""
    return np.array(pc.match_substring_regex(text, f"(?i)^(?:{pattern})$").fill_null(False))


def are_values(cells: Sequence[str]) -> bool:
    """Whether every cell is a number or a gap."""
    return all(cell.lower() in MISSING or re.fullmatch(ANY_NUMBER, cell) for cell in cells)


def _only_reading(read: Callable[[str], Array], ways: Sequence[str], fix: str) -> tuple[Array, str]:
    """The values on which all the ways that can read the column agree, and the first such way."""
    readings, failures = [], []
    for way in ways:
        try:
            readings.append((read(way), way))
        except CellError as failure:
            failures.append(failure)
    if not readings:
        raise max(failures, key=lambda failure: failure.row)
    first = readings[0][0]
    for other, _ in readings[1:]:
        for row in np.flatnonzero((first != other) & ~np.isnan(first))[:1]:
            raise CellError(row, f"could be {first[row]} or {other[row]}; {fix}")
    return readings[0]


def numbers(text: Any, decimal: str | None, commas_expected: bool = False) -> tuple[Array, str]:
    """The values, NaN where missing, and the decimal mark that they are written with."""
    is_missing = are_missing(text)
    text = pc.if_else(is_missing, None, text) if is_missing.any() else text
    has = {mark: pc.any(pc.match_substring(text, mark)).as_py() for mark in ".,"}

    def floats(text: Any, mark: str) -> Array:
        return np.array((pc.replace_substring(text, ",", ".") if mark == "," else text).cast("f8"))

    def read(mark: str) -> Array:
        if not has["." if mark == "," else ","]:
            with suppress(pa.ArrowInvalid):
                return floats(text, mark)
        is_number = match(text, f"{_NUMBER[mark]}|[-+]?inf(?:inity)?")
        for row in np.flatnonzero(~(is_number | is_missing))[:1]:
            raise CellError(row, NOT_A_NUMBER)
        plain = pc.replace_substring_regex(text, _GROUPING[mark], "")
        return floats(pc.replace_substring(plain, "\N{MINUS SIGN}", "-"), mark)

    # 1.020 beside 990 is doubtful too: a writer of decimals drops all their zeros, or none.
    is_padded = match(text.filter(pc.ends_with(text, "0")), r"-?\d+\.\d\d0").any()
    is_doubtful = has[","] or commas_expected or (is_padded and match(text, r"-?\d+").any())
    marks = decimal or (".," if is_doubtful else ".")
    values, mark = _only_reading(read, marks, "give the decimal mark with --decimal")
    return values, mark if has[","] else "."


def _date_formats(text: Any) -> list[str]:
    """The formats that the first cell may have; none if the column holds numbers."""
    for way, pattern in _DIGIT_DATES.items():
        # Typos, and Octobers whose zero a spreadsheet has dropped, are then errors.
        loose = pattern + rf"|{_YEAR}\.1" * (way == "%Y.%m")
        if match(text[:100], pattern).any() and match(text, loose).mean() >= 0.9:
            # Rates from 1.1600 to 1.2100 are not all Januaries.
            return [] if way == "%m.%Y" and match(text, r"1\..*").all() else [way]
    if (are_numbers := match(text[:100], ANY_NUMBER))[0] or are_numbers.mean() > 0.5:
        return []
    cell = re.sub("[A-Za-z]{3,}(?=[ ,./-])", lambda name: name[0].title(), text[0].as_py())  # JAN
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=first) or "" for first in (False, True)]
    # "May" does not tell whether month names are cut short, and no one writes year, day, month.
    guesses += [guess.replace("%B", "%b") for guess in guesses]
    guesses = [guess for guess in guesses if guess and not re.search("%Y.%d.%m", guess)]
    guesses += [way for way in _OTHER_DATES if are_dates(text[:1], way)]
    return ["ISO8601", *dict.fromkeys(guesses)]


def _times(text: Any, way: str) -> Any:
    if way == _QUARTERS:
        for quarter in range(1, 5):
            text = pc.replace_substring_regex(text, f"[- ]?[Qq]{quarter}$", f"-{3 * quarter - 2}")
        way = "%Y-%m"
    return pd.to_datetime(text.to_pandas(), format=way, errors="coerce", utc=True)


def are_dates(text: Any, date_format: str) -> bool:
    """Whether the format reads every cell."""
    return bool(_times(text, date_format).notna().all())


def are_mostly_dates(text: Any, date_format: str | None) -> bool:
    """Whether most cells fit the given format, or else one with a year that the first has."""
    if date_format == "none":
        return False
    if date_format:
        return bool(_times(text, date_format).notna().mean() > 0.5)
    for way in (way for way in _date_formats(text) if "%Y" in way):
        times = _times(text, way)
        # Plot 1001-1, term 2000-2 and the dilution 1/2000 are codes.
        is_code = "%m" in way and "%d" not in way and times.dt.month.max() <= 4
        if times.dt.year.between(1800, 2100).mean() > 0.5 and not is_code:
            return True
    return False


def dates(text: Any, date_format: str | None) -> Array | None:
    """The times in UTC, all read by one format; None if the column holds numbers."""
    remedy = "give the format, as in --date-format %d/%m/%Y"

    def read(way: str) -> Array:
        times = _times(text, way)
        is_odd = times.isna().to_numpy()
        if way in _DIGIT_DATES and not date_format:  # pandas would take 2024026 for a date
            is_odd = is_odd | ~match(text, _DIGIT_DATES[way])
        for row in np.flatnonzero(is_odd)[:1]:
            kind = "like the others" if row else "of a known form"
            raise CellError(row, f"{NOT_A_DATE} {kind}; correct it or {remedy}")
        return times.dt.tz_localize(None).to_numpy()

    ways = [date_format] if date_format else _date_formats(text)
    if not ways or date_format == "none":
        return None
    times, way = _only_reading(read, ways, remedy)
    if "%y" in way:  # 69 is 1969, and 68 is 2068
        for row in np.flatnonzero(times >= np.datetime64("2050"))[:1]:
            raise CellError(row, "could be in either century; write the years in full")
    return times
