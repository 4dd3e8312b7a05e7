"""Between a column of text and its values. A column with two meanings is refused, not guessed."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pandas.tseries.api import guess_datetime_format

from mfshrink._types import Array

TEXT = pd.StringDtype("pyarrow")
NOT_A_NUMBER = "is not a number"

_MISSING = "|na|n/a|#n/a|nan|null"
_MINUS = "\N{MINUS SIGN}"
_GROUPING = {
    mark: f"[{other} '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]" for mark, other in (".,", ",.")
}
_NUMBER = {
    mark: rf"[-+{_MINUS}]?(?:(?:\d+|[1-9]\d?\d?(?:{grouping}\d\d\d)+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][-+]?\d+)?"
    for mark, grouping in _GROUPING.items()
}
_PLAIN_NUMBER = {mark: rf"-?\d+(?:[{mark}]\d+)?" for mark in _NUMBER}  # most, and quick to match
_ANY_NUMBER = "|".join(_NUMBER.values())
_FORMULA_START = "(?:[\t\r]|[ \n]*[-=+@\uff0d\uff1d\uff0b\uff20])"  # the last four are full-width
_YEAR, _MONTH, _DAY = r"(?:1[6-9]|2[01])\d\d", "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_HOUR = rf"(?:19|20)\d\d{_MONTH}{_DAY}(?:[01]\d|2[0-3])"  # Unix times begin with 16 to 18
# Dates that would pass for numbers.
_DIGIT_DATES = {
    "%Y%m": _YEAR + _MONTH,
    "%Y%m%d": _YEAR + _MONTH + _DAY,
    "%Y%m%d.0": rf"{_YEAR}{_MONTH}{_DAY}\.0",
    "%Y%m%d%H": _HOUR,
    "%Y%m%d%H%M": _HOUR + r"[0-5]\d",
    "%Y%m%d%H%M%S": _HOUR + r"[0-5]\d[0-5]\d",
    "%Y.%m": rf"{_YEAR}\.{_MONTH}",
    "%m.%Y": rf"(?:0?[1-9]|1[0-2])\.{_YEAR}",
}
_NEARLY_ALL = 0.9
# Spellings that pandas does not guess.
_OTHER_DATES = [
    *(f"%{a}{mark}%{b}{mark}%{c}" for a, b, c in ("mdy", "dmy", "ymd") for mark in "/-."),
    *(f"{day} {time} %p" for day in ("%m/%d/%Y", "%d/%m/%Y") for time in ("%I:%M", "%I:%M:%S")),
    *(f"%{a}/%{b}/%y %H:%M" for a, b in ("md", "dm")),
    *("%m/%Y", "%b %Y", "%B %Y"),
    "%d-%b-%y",
]


class CellError(ValueError):
    """A cell that cannot be read; the table adds where it is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def as_text(cells: Any) -> Any:
    """A Series of stripped strings, empty where a value is missing."""
    return pd.Series(cells).astype(TEXT).fillna("").str.strip()


def are_filled(column: Any) -> Array:
    """Which cells of a column of text hold more than spaces."""
    return (column.ne("") & ~column.str.isspace()).to_numpy(bool, na_value=False)


def _match(text: Any, pattern: str) -> Array:
    return text.str.fullmatch(f"(?:{pattern})", case=False).to_numpy(bool)


def are_numbers(text: Any) -> Array:
    """Which cells are numbers, with either decimal mark."""
    return _match(text, _ANY_NUMBER)


def are_values(cells: Sequence[str]) -> bool:
    """Whether every cell is a number or a gap."""
    return bool(_match(as_text(cells), f"{_ANY_NUMBER}|{_MISSING}").all())


def _only_reading(
    read: Callable[[str], Array], ways: Sequence[str], remedy: str
) -> tuple[Array, str]:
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
            raise CellError(row, f"could be {first[row]} or {other[row]}; {remedy}")
    return readings[0]


def numbers(text: Any, marks: str) -> tuple[Array, str]:
    """The values, NaN where missing, and which of the decimal `marks` they are written with."""

    def read(mark: str) -> Array:
        odd = np.flatnonzero(~_match(text, _PLAIN_NUMBER[mark]))
        plain, rest = text.copy(), text.iloc[odd]
        missing = _match(rest, _MISSING)
        for row in odd[~(missing | _match(rest, f"{_NUMBER[mark]}|[-+]?inf(?:inity)?"))][:1]:
            raise CellError(row, NOT_A_NUMBER)
        if odd.size:
            rest = rest.mask(missing).str.replace(_GROUPING[mark], "", regex=True)
            plain.iloc[odd] = rest.str.replace(_MINUS, "-").array
        plain = plain if mark == "." else plain.str.replace(mark, ".")
        return plain.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)

    return _only_reading(read, marks, "give the decimal mark with --decimal")


def _digit_format(text: Any) -> str | None:
    """The format of dates that would pass for numbers. A few cells may be mistyped."""
    for way, pattern in _DIGIT_DATES.items():
        if _match(text[:100], pattern).any() and _match(text, pattern).mean() >= _NEARLY_ALL:
            # Months before years do not rise as numbers do, so 1.1600 to 1.2100 are numbers.
            is_rising = way == "%m.%Y" and pd.to_numeric(text, "coerce").is_monotonic_increasing
            return None if is_rising else way
    return None


def may_group_with_stops(text: Any) -> bool:
    """Whether 1.020 stands beside whole numbers: a writer of decimals drops all zeros, or none."""
    return bool(text.str.contains(r"\.\d\d0$").any() and _match(text, r"-?\d+").any())


def look_like_dates(text: Any) -> bool:
    """Whether a column of positions holds dates; 20240131 and 01.2024 count as dates."""
    return not are_numbers(text[:1])[0] or _digit_format(text) is not None


def _date_formats(text: Any) -> list[str]:
    if way := _digit_format(text):
        return [way]
    cell = text.iloc[0]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=first) or "" for first in (False, True)]
    # "May" does not tell whether month names are cut short, and no one writes year, day, month.
    guesses += [guess.replace("%B", "%b") for guess in guesses]
    guesses = [guess for guess in guesses if guess and not re.search("%Y.%d.%m", guess)]
    guesses += [way for way in _OTHER_DATES if _times(text[:1], way).notna().all()]
    return ["ISO8601", *dict.fromkeys(guesses)]


def _times(text: Any, way: str) -> Any:
    return pd.to_datetime(text, format=way, errors="coerce", utc=True)


def dates(text: Any, date_format: str | None) -> Array:
    """The times in UTC, all read by one format."""
    remedy = "give the format, as in --date-format %d/%m/%Y"

    def read(way: str) -> Array:
        times = _times(text, way)
        is_odd = times.isna().to_numpy()
        if way in _DIGIT_DATES and not date_format:  # pandas would take 2024026 for a date
            is_odd = is_odd | ~_match(text, _DIGIT_DATES[way])
        for row in np.flatnonzero(is_odd)[:1]:
            kind = "like the others" if row else "of a known form"
            raise CellError(row, f"is not a date {kind}; correct it or {remedy}")
        return times.dt.tz_localize(None).to_numpy()

    ways = [date_format] if date_format else _date_formats(text)
    return _only_reading(read, ways, remedy)[0]


def as_written(column: Any, decimal: str) -> Any:
    """Cells for a text file, with a leading apostrophe where a spreadsheet would run a formula."""
    if column.dtype.kind == "f":
        # Arrow writes floats many times faster than pandas.
        text = pyarrow.array(column, from_pandas=True).cast(pyarrow.string())
        text = text.to_pandas(types_mapper=lambda _: TEXT)
        return text if decimal == "." else text.str.replace(".", decimal)
    text = column.astype(TEXT)
    risky = text.str.match(_FORMULA_START).to_numpy(bool, na_value=False, copy=True)
    risky[risky] = ~are_numbers(text[risky].str.strip(" "))
    return text.mask(risky, "'" + text) if risky.any() else text
