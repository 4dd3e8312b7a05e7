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
_COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])?"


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


def look_like_dates(text: Any) -> bool:
    """Whether a column of positions holds dates; 20240131 and 202401 count as dates."""
    return not are_numbers(text[:1])[0] or bool(_match(text, _COMPACT_DATE).all())


def _date_formats(cell: str) -> list[str]:
    if re.fullmatch(_COMPACT_DATE, cell):
        return ["%Y%m%d" if len(cell) == 8 else "%Y%m"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=first) or "" for first in (False, True)]
    # "May" does not tell whether month names are cut short, and no one writes year, day, month.
    guesses += [guess.replace("%B", "%b") for guess in guesses]
    guesses = [guess for guess in guesses if guess and not re.search("%Y.%d.%m", guess)]
    return ["ISO8601", *dict.fromkeys(guesses)]


def dates(text: Any, date_format: str | None) -> Array:
    """The times in UTC, all read by one format."""
    remedy = "give the format, as in --date-format %d/%m/%Y"

    def read(way: str) -> Array:
        times = pd.to_datetime(text, format=way, errors="coerce", utc=True)
        for row in np.flatnonzero(times.isna())[:1]:
            raise CellError(row, f"is not a date like the others; correct it or {remedy}")
        return times.dt.tz_localize(None).to_numpy()

    ways = [date_format] if date_format else _date_formats(text.iloc[0])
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
