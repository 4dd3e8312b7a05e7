"""The columns of a table as a model takes them: numbers, times or levels."""

import datetime
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mfshrink._types import Array
from mfshrink.cli import cells, delimited
from mfshrink.cli.tables import Table

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LIKE_A_DATE = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d\d.*|\d{{4}}[-/]\d\d|(?:\d\d?\W+)?{_MONTH}\W+\d\d.*"
_SIGNS = "[-+($\N{EURO SIGN}\N{POUND SIGN}\N{YEN SIGN}%) \u00a0]*"
_LIKE_A_NUMBER = f"{_SIGNS}(?:{cells.ANY_NUMBER}){_SIGNS}"
_TRUTHS = {"true": True, "yes": True, "y": True, "t": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "n": False, "f": False, "0": False}


def holds_levels(table: Table, name: str) -> bool:
    """Whether most cells are neither numbers nor times.

    Among those, a stray word or a price such as $1,200 is an error, and not a level.
    """
    column = table.frame[table.find(name)]
    if pa.types.is_boolean(column.type) or pa.types.is_dictionary(column.type):
        return True
    if not (pa.types.is_string(column.type) or column.type == cells.TEXT):
        return False
    text = cells.as_text(column)
    filled = text.filter(~cells.are_missing(text))
    count = cells.match(filled, f"{_LIKE_A_NUMBER}|{_LIKE_A_DATE}").sum()
    return bool(not count or 2 * count < len(filled))


def quantities(table: Table, name: str, advice: str = "") -> Array:
    """Numbers or times. A format for the dates of one column leaves the others as numbers."""
    head, way = cells.as_text(table.frame[table.find(name)][:100]), table.spelling.date_format
    if cells.match(head, _LIKE_A_NUMBER).mean() > 0.5:
        is_plain = way is None and cells.match(head, cells.ANY_NUMBER).any()  # as 20240131 is
        if not (is_plain or (way not in (None, "none") and cells.are_dates(head[:1], str(way)))):
            return table.numbers(name, advice=advice)
    return table.positions(name, advice)


def levels(table: Table, name: str) -> Any:
    """Categories, with the types that pandas would give them, so that Python can predict too."""
    column = table.frame[table.find(name)]
    if column.type != cells.TEXT and not pa.types.is_string(column.type):
        return pd.Categorical(column.to_pandas(integer_object_nulls=True))
    codes, names = table.levels(name)
    filled, values = list(filter(None, names)), np.array(names, object)
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", level) for level in filled):
        values[:] = [level and int(level) for level in names]
    elif sorted(map(str.lower, filled)) in (["false"], ["true"], ["false", "true"]):
        values[:] = [level and _TRUTHS[level.lower()] for level in names]
    values[values == ""] = None
    return pd.Categorical(values).take(codes)


def events(table: Table, name: str, event: str | None) -> Array:
    """A binomial response: numbers as they are, and 1 for the event among words."""
    if event is None and not holds_levels(table, name):
        return table.numbers(name)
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
    present = [level for level in known if level is not None]
    column = table.frame[name := table.find(name)]
    is_text = column.type == cells.TEXT or pa.types.is_string(column.type)
    if present and all(isinstance(level, Number) and type(level) is not bool for level in present):
        if not all(type(level) is int for level in present):
            return table.numbers(name, gaps=True) if is_text else column
        if is_text and not cells.match(cells.as_text(column), r"-?\d*").all():
            return table.numbers(name, gaps=True)
    elif present and all(isinstance(level, datetime.date) for level in present):
        times = table.positions(name)
        return times if type(present[0]) is not datetime.date else times.astype("M8[D]").tolist()
    coded = cells.as_text(column).dictionary_encode()
    rows, spellings = np.array(coded.indices), coded.dictionary.to_pylist()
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
        is_whole = type(present[0] if present else "") is int and word
        new = None if word.lower() in cells.MISSING else int(word) if is_whole else word
        values[code] = exact.get(word, new if near is None else near)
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
    kept = np.flatnonzero(~is_dropped)
    return replace(table, frame=table.frame.take(kept), kept=kept), count


def _gaps(column: Any) -> Array:
    if column.type == cells.TEXT or pa.types.is_string(column.type):
        return cells.are_missing(cells.as_text(column))
    return np.array(column.is_null(nan_is_null=True))
