"""The meaning of a column of text. A column with two meanings is refused, never guessed at."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfshrink._types import Array

MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}

_SEPARATORS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUPED = {
    mark: re.compile(
        rf"[+-]?[1-9]\d{{0,2}}([{other}{_SEPARATORS}])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?")


class CellError(ValueError):
    """A cell that cannot be read; the table adds where it is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _number(cell: str, mark: str) -> float:
    if cell.lower() in MISSING:
        return np.nan
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED[mark].fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if "_" in cell or (mark == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(mark, "."))


def is_number(cell: str) -> bool:
    """Whether the text is a finite number with either decimal mark."""
    for mark in ".,":
        try:
            return bool(np.isfinite(_number(cell, mark)))
        except ValueError:
            continue
    return False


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


def numbers(cells: Sequence[str], marks: str) -> tuple[Array, str]:
    """The values, NaN where missing, and which of the decimal `marks` they are written with."""

    def read(mark: str) -> Array:
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = _number(cell, mark)
            except ValueError:
                raise CellError(row, "is not a number") from None
        return values

    return _only_reading(read, marks, "give the decimal mark with --decimal")


def look_like_dates(cells: Sequence[str]) -> bool:
    """Whether a column of positions holds dates; 20240131 and 202401 count as dates."""
    return not is_number(cells[0]) or all(map(_COMPACT_DATE.fullmatch, cells))


def _date_formats(cell: str) -> list[str]:
    from pandas.tseries.api import guess_datetime_format

    if _COMPACT_DATE.fullmatch(cell):
        return ["%Y%m%d" if len(cell) == 8 else "%Y%m"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=first) or "" for first in (False, True)]
    # "May" does not tell whether month names are cut short, and no one writes year, day, month.
    guesses += [guess.replace("%B", "%b") for guess in guesses]
    guesses = [guess for guess in guesses if guess and not re.search("%Y.%d.%m", guess)]
    return ["ISO8601", *dict.fromkeys(guesses)]


def dates(cells: Sequence[str], date_format: str | None) -> Array:
    """The times in UTC, all read by one format."""
    import pandas as pd

    remedy = "give the format, as in --date-format %d/%m/%Y"

    def read(way: str) -> Array:
        times: Any = pd.to_datetime(cells, format=way, errors="coerce", utc=True)
        for row in np.flatnonzero(times.isna())[:1]:
            raise CellError(row, f"is not a date like the others; correct it or {remedy}")
        return times.tz_localize(None).to_numpy()

    ways = [date_format] if date_format else _date_formats(cells[0])
    return _only_reading(read, ways, remedy)[0]
