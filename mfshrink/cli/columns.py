"""The columns of a table as a model takes them: numbers, times or levels."""

import datetime
import re
import sys
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mfshrink._types import Array
from mfshrink.cli import cells, delimited
from mfshrink.cli.tables import Table

ADVICE = "; correct it, list the column in --categorical, or leave it out of --predictors"

# Forms that are surely meant as dates, even where no format can read them. Market 12 is none.
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_MONTH += r"(?:(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\W+\d\d|[a-z]*\W+(?:\d\d?\W+)?\d{4})"
_LIKE_A_DATE = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d\d.*|\d{{4}}[-/]\d\d|(?:\d\d?\W+)?{_MONTH}.*"
_SIGNS = "[-+($\N{EURO SIGN}\N{POUND SIGN}\N{YEN SIGN}%) \u00a0]*"
_LIKE_A_NUMBER = f"{_SIGNS}(?:{cells.ANY_NUMBER}){_SIGNS}"
_PLAIN_NUMBER = r"-?(?:0|[1-9]\d{0,18})(?:\.\d+)?(?:e[-+]\d\d)?"  # 007 and 2e5 are codes
_TRUTHS = {"true": True, "yes": True, "y": True, "t": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "n": False, "f": False, "0": False}


def holds_levels(table: Table, name: str) -> bool:
    """Whether most cells are neither numbers nor times.

    Among those, a stray word or a price such as $1,200 is an error, and not a level.
    """
    column = table.frame[table.find(name)]
    if pa.types.is_boolean(column.type) or pa.types.is_dictionary(column.type):
        return True
    if not cells.is_text(column):
        return False
    text = cells.as_text(column)
    filled = text.filter(~cells.are_missing(text))
    count = cells.match(filled, f"{_LIKE_A_NUMBER}|{_LIKE_A_DATE}").sum()
    if count and 2 * count >= len(filled):
        return False
    return not (len(filled) and cells.are_mostly_dates(filled[:100], table.spelling.date_format))


def quantities(table: Table, name: str) -> Any:
    """Numbers or times. A format for the dates of one column leaves the others as numbers."""
    head, way = cells.as_text(table.frame[table.find(name)][:100]), table.spelling.date_format
    if cells.match(head, _LIKE_A_NUMBER).mean() > 0.5:
        is_plain = way is None and cells.match(head, cells.ANY_NUMBER).any()  # as 20240131 is
        if not (is_plain or (way not in (None, "none") and cells.are_dates(head[:1], str(way)))):
            return table.numbers(name, advice=ADVICE)
    return table.with_zone(name, table.positions(name, ADVICE))


def _typed(words: Sequence[str]) -> list[Any]:
    """Distinct words as the numbers or truth values that they all stand for, if they do."""
    filled = [word for word in words if word.lower() not in cells.MISSING]
    values: dict[str, Any] = {word: word for word in words if word}
    if all(word.lower() in ("true", "false") for word in filled):
        values = {word: _TRUTHS[word.lower()] for word in filled}
    elif all(re.fullmatch(_PLAIN_NUMBER, word) for word in filled):
        numbers = {word: Decimal(word) for word in filled}
        if all(number == int(number) for number in numbers.values()):
            values = {word: int(number) for word, number in numbers.items()}
        elif len(set(map(float, filled))) == len(filled):  # versions 1.1 and 1.10 stay apart
            values = {word: float(word) for word in filled}
    return list(map(values.get, words))


def levels(table: Table, name: str) -> Any:
    """Categories, with the types that pandas would give them, so that Python can predict too."""
    column = table.frame[table.find(name)]
    if not cells.is_text(column):
        return pd.Categorical(column.to_pandas(integer_object_nulls=True))
    codes, names = table.levels(name)
    firsts = np.unique(codes, return_index=True)[1]
    values = column.take(firsts).to_pylist() if table.is_typed else _typed(names)
    return pd.Categorical(np.array(values, object)).take(codes)


def coded(table: Table, name: str) -> tuple[Array, list[str], Array]:
    """Each row's code among the `levels`, and each code's spelling and value."""
    codes, spellings = table.levels(name)
    values = levels(table, name).take(np.unique(codes, return_index=True)[1])
    merged = pd.factorize(values, use_na_sentinel=False)[0]  # as 1 and 1.0 are
    firsts = np.unique(merged, return_index=True)[1]
    return merged[codes], [spellings[first] for first in firsts], values[firsts].astype(object)


def events(table: Table, name: str, event: str | None) -> Array:
    """A binomial response: numbers as they are, and 1 for the event among words."""
    if not holds_levels(table, name) and (event is None or re.fullmatch(_PLAIN_NUMBER, event)):
        values = table.numbers(name)
        if event is None:
            return values
        if (is_event := values == float(event)).any():
            return 1.0 * is_event
    text = cells.as_text(table.frame[name := table.find(name)])
    coded = text.dictionary_encode()
    keys = [delimited.key(word) for word in coded.dictionary.to_pylist()]
    with table.locating(name):
        for row in np.flatnonzero(cells.are_missing(text))[:1]:
            raise cells.CellError(row, cells.IS_MISSING)
    outcomes = sorted(set(keys))
    if event is None and not (len(outcomes) <= 2 and all(key in _TRUTHS for key in keys)):
        raise ValueError(f"column {name!r} holds {outcomes[:6]}: say which is 1 with --event")
    if event is not None and delimited.key(event) not in keys:
        raise ValueError(f"--event is {event!r}, but column {name!r} holds {outcomes[:6]}")
    ones = [_TRUTHS[key] if event is None else key == delimited.key(event) for key in keys]
    return np.array(ones, float)[np.array(coded.indices)]


def as_known(table: Table, name: str, known: Sequence[Any]) -> Any:
    """A column of levels, spelled and typed as those that a model knows."""
    name, present = table.find(name), [level for level in known if level is not None]
    if present and all(isinstance(level, Number) and type(level) is not bool for level in present):
        return _as_numbers(table, name, present)
    if present and all(isinstance(level, datetime.date | datetime.timedelta) for level in present):
        return _as_times(table, name)
    if isinstance(table.frame[name].type, pa.ExtensionType):  # such as pandas' periods
        return levels(table, name)
    return _as_words(table, name, present)


def _as_times(table: Table, name: str) -> Any:
    times, rows = pd.Series([None] * len(table.frame)), np.flatnonzero(~_gaps(table.frame[name]))
    if not rows.size:
        return times
    filled = table.take(rows)
    found = pd.Series(filled.with_zone(name, filled.positions(name)))
    return found.set_axis(rows).reindex(times.index)


def _as_numbers(table: Table, name: str, known: Sequence[Any]) -> Any:
    """Whole numbers keep all their digits. Others meet as floats, so that 1.10 is 1.1."""
    found = levels(table, name)
    if not all(isinstance(level, Number) for level in found.categories):
        found = pd.Categorical(table.numbers(name, gaps=True))
    fractions = {float(level): level for level in known if type(level) is not int}
    return found.rename_categories(lambda level: fractions.get(float(level), level))


def _as_words(table: Table, name: str, present: Sequence[Any]) -> Array:
    coded = cells.joined([table.frame[name]]).dictionary_encode()
    rows, padded = np.array(coded.indices), coded.dictionary.to_pylist()
    spellings, verbatim = [word.strip() for word in padded], set(present)
    exact = {unicodedata.normalize("NFC", str(level).strip()): level for level in present}
    alike = {delimited.key(spelling): level for spelling, level in exact.items()}
    if all(type(level) is bool for level in present):
        exact = {word: _TRUTHS[key] for word in spellings if (key := word.lower()) in _TRUTHS}
    values = np.empty(len(spellings), object)
    for code, word in enumerate(unicodedata.normalize("NFC", word) for word in spellings):
        near = alike.get(delimited.key(word)) if table.spelling.level_case != "keep" else None
        if word not in exact and near is not None and table.spelling.level_case is None:
            with table.locating(name):
                problem = f"differs from the model's {near!r} only in case or form"
                row = int(np.argmax(rows == code))
                raise cells.CellError(row, f"{problem}; pass --level-case ignore or keep")
        new = None if word.lower() in cells.MISSING else word
        level = exact.get(word, new if near is None else near)
        values[code] = padded[code] if padded[code] in verbatim else level
    return values[rows]


def without_incomplete(table: Table, names: Sequence[str]) -> tuple[Table, int]:
    """The rows that have a value in each of these columns, and how many do not."""
    found = dict.fromkeys(map(table.find, names))
    lacking = {name: _gaps(table.frame[name]) for name in found}
    is_dropped = np.any([np.zeros(len(table.frame), bool), *lacking.values()], axis=0)
    counts = ", ".join(f"{name}: {rows.sum():,}" for name, rows in lacking.items() if rows.any())
    if is_dropped.all():
        raise ValueError(f"{table.path} has no complete row (missing in {counts})")
    count = int(is_dropped.sum())
    said = f"dropped {count:,} incomplete row{'s' * (count != 1)} of {len(is_dropped):,}"
    print(f"{table.path}: {said}" + f" (missing in {counts})" * bool(count), file=sys.stderr)
    return table.take(np.flatnonzero(~is_dropped)), count


def _gaps(column: Any) -> Array:
    if cells.is_text(column):
        return cells.are_missing(cells.as_text(column))
    return np.array(column.is_null(nan_is_null=True))
