"""CSV and Parquet tables, with errors that name the line, the column and the value."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink._types import Array
from mfshrink.cli import cells

with needs_extra("cli"):
    import clevercsv
    import pandas as pd

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")

Rows = list[tuple[int, list[str]]]  # each with its line number


@dataclass(frozen=True)
class Spelling:
    """What the user has said about how a text table is written; None leaves it to the file."""

    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    level_case: str | None = None
    no_header: bool = False


def _key(name: str) -> str:
    """What is left of a name without its letter case, letter width and final stop."""
    return unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()


@dataclass
class Table:
    """Named columns. Those from a text file stay text until they are asked for."""

    path: Path
    frame: Any
    spelling: Spelling
    lines: Sequence[int] | None = None
    delimiter: str = ","
    decimal: str = "."  # the mark that the table's numbers turned out to have

    def find(self, name: str) -> str:
        """The column of that name, in any letter case unless that is ambiguous."""
        names = list(self.frame.columns)
        found = [n for n in names if n == name] or [n for n in names if _key(n) == _key(name)]
        if len(found) != 1:
            count = f"{len(found)} columns" if found else "no column"
            raise ValueError(f"{self.path} has {count} called {name!r}; its columns are {names}")
        return found[0]

    def only_column(self, option: str) -> str:
        """The name of the one column there is."""
        names = list(self.frame.columns)
        if len(names) > 1:
            raise ValueError(f"{self.path} has the columns {names}; choose one with {option}")
        return names[0]

    def _text(self, name: str) -> list[str]:
        return self.frame[name].astype("string").fillna("").str.strip().tolist()

    @contextmanager
    def _locating(self, name: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            where = f"line {self.lines[error.row]}" if self.lines else f"row {error.row + 1}"
            cell = self._text(name)[error.row]
            advice = advice if str(error) == "is not a number" else ""
            message = f"{self.path}, {where}, column {name!r}: {cell!r} {error}{advice}"
            raise ValueError(message) from None

    def _marks(self, text: list[str]) -> str:
        """The decimal marks that are plausible: 1.234 is in doubt only beside signs of a comma."""
        if self.spelling.decimal:
            return self.spelling.decimal
        nearby = (str(cell) for cell in self.frame.iloc[:20, :50].to_numpy().flat)
        if self.delimiter == ";" or any(map(_DECIMAL_COMMA.fullmatch, nearby)):
            return ",."
        return ".," if any("," in cell for cell in text) else "."

    def numbers(self, name: str, *, gaps: bool = False, advice: str = "") -> Array:
        """A column as floats, with NaN for missing values if `gaps` are allowed."""
        name = self.find(name)
        with self._locating(name, advice):
            if pd.api.types.is_numeric_dtype(self.frame[name]):
                values = self.frame[name].to_numpy(np.float64, na_value=np.nan)
            else:
                text = self._text(name)
                values, mark = cells.numbers(text, self._marks(text))
                if mark == "," and any("," in cell for cell in text):
                    self.decimal = mark
            for row in np.flatnonzero(np.isinf(values) if gaps else ~np.isfinite(values))[:1]:
                problem = "is infinite" if np.isinf(values[row]) else "is missing"
                raise cells.CellError(row, f"{problem}, but a finite number is needed")
        return values

    def positions(self, name: str) -> Array:
        """A column of numbers or of times."""
        name = self.find(name)
        column, date_format = self.frame[name], self.spelling.date_format
        with self._locating(name):
            for row in np.flatnonzero(column.isna() | (column == ""))[:1]:
                raise cells.CellError(row, "is missing, but every row needs a position")
            if pd.api.types.is_datetime64_any_dtype(column):
                return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy()
            text = self._text(name)
            if date_format or cells.look_like_dates(text):
                return cells.dates(text, date_format)
        return self.numbers(name)

    def levels(self, name: str) -> tuple[Array, list[str]]:
        """For a column of categories, each row's code and the name of each code."""
        name = self.find(name)
        text = pd.Series(self._text(name)).str.normalize("NFC")
        keys = text if self.spelling.level_case == "keep" else text.map(cache(_key))
        codes = pd.factorize(keys, sort=True)[0]
        names = text.groupby(codes).first().to_numpy()
        if self.spelling.level_case is None:
            with self._locating(name):
                for row in np.flatnonzero(text != names[codes])[:1]:
                    problem = f"differs from {names[codes[row]]!r} only in case or form"
                    raise cells.CellError(row, f"{problem}; pass --level-case ignore or keep")
        return codes, list(names)


def _split(path: Path, spelling: Spelling) -> tuple[Rows, str]:
    try:
        text = path.read_text(encoding=spelling.encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {spelling.encoding} text ({error}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line} holds a NUL byte; is it text, or UTF-16?")
    delimiter = spelling.delimiter
    if delimiter is None:
        head = "\n".join(text.split("\n", 200)[:200])
        dialect = clevercsv.Detector().detect(head, delimiters=[",", ";", "\t", "|"])
        delimiter = (dialect and dialect.delimiter) or ","
    lines = (line if line.strip(" \n") else "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, row) for row in reader], delimiter
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: check the quotes ({error})") from None


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _header_index(rows: Rows, wanted: Sequence[str]) -> int:
    """The first row that names the most wanted columns, passing over titles of one cell."""
    keys = {_key(name) for name in wanted}

    def merit(index: int) -> tuple[int, int]:
        names = _filled(rows[index][1])
        return len(keys.intersection(map(_key, names))), min(len(names), 2 if wanted else 1)

    return max(range(min(len(rows), 200)), key=merit)


def _records(path: Path, rows: Rows, header: list[str], delimiter: str) -> Rows:
    """The rows that hold data, each as long as the header."""
    width, records = len(header), []
    blank = None
    for line, row in rows:
        if not row or (width > 1 and not "".join(row).strip()):
            blank = blank or line
            continue
        if blank and width == 1:
            raise ValueError(
                f"{path}, line {blank} is empty, which in a file of one column may or may not "
                "be a missing value; write NaN there, or delete the line"
            )
        if len(row) != width:
            if len(row) < len(header) - (not header[-1]) or _filled(row[width:]):
                raise ValueError(
                    f"{path}, line {line} has {len(row)} fields, but the header {header} has "
                    f"{width}; correct the line, or pass --delimiter if it is not {delimiter!r}"
                )
            row = [*row, ""][:width]
        records.append((line, row))
    if not records:
        raise ValueError(f"{path} has no rows of data below its header {header}")
    line, last = records[-1]
    for column, cell in enumerate(last):
        if _TOTAL.fullmatch(cell.strip()) and sum(row[column] == cell for _, row in records) == 1:
            raise ValueError(f"{path}, line {line} is a row of totals ({cell!r}); delete it")
    return records


def _read_text(path: Path, spelling: Spelling, wanted: Sequence[str]) -> Table:
    rows, delimiter = _split(path, spelling)
    first = next((row for _, row in rows if _filled(row)), None)
    if first is None:
        raise ValueError(f"{path} is empty")
    if spelling.no_header:
        header = [str(number + 1) for number in range(len(first))]
    else:
        at = _header_index(rows, wanted)
        header, rows = [name.strip() for name in rows[at][1]], rows[at + 1 :]
        named = {_key(name) for name in wanted} & {_key(name) for name in header}
        if not named and all(cells.is_number(n) or n.lower() in cells.MISSING for n in header):
            raise ValueError(
                f"{path} starts with values, {header}, where column names should be; "
                "with --no-header its columns are called 1, 2 and so on"
            )
    lines, records = zip(*_records(path, rows, header, delimiter), strict=True)
    frame = pd.DataFrame(list(records), columns=header, dtype=object)
    used = [bool(name or "".join(frame.iloc[:, i]).strip()) for i, name in enumerate(header)]
    return Table(path, frame.loc[:, used], spelling, lines, delimiter)


def read_table(path: Path, spelling: Spelling, wanted: Sequence[str] = ()) -> Table:
    """A Parquet or delimited text file. In the latter, the `wanted` names locate the header."""
    if path.suffix.lower() != ".parquet":
        return _read_text(path, spelling, wanted)
    with needs_extra("cli"):
        import pyarrow.parquet
    with path.open("rb") as file:
        try:
            frame = pyarrow.parquet.read_table(file).to_pandas()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from None
    if frame.empty:
        raise ValueError(f"{path} has no rows of data")
    frame = frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind == "i")
    return Table(path, frame.rename(columns=str), spelling)
