"""CSV and Parquet tables, with errors that name the row, the column and the value."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink._threads import thread_count
from mfshrink._types import Array

with needs_extra("cli"):
    import duckdb
    import pandas as pd
    import pyarrow.parquet

    from mfshrink.cli import cells

_TOTAL = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|(?P<mean>average|mean)):?( [\d (].*)?", re.IGNORECASE
)
# A semicolon, or a field such as 1,5 in quotes or beside a tab: signs that 1.234 may be 1234.
_COMMA_COUNTRY = re.compile(r';|["\t|]-?[\d.]+,\d+["\t|\n]')
_BLANK_LINE = re.compile(r"\n +(?=\n|$)")
_TITLE_ROWS = 100


@dataclass(frozen=True)
class Spelling:
    """What the user has said about how a text table is written; None leaves it to the file."""

    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    level_case: str | None = None
    no_header: bool = False


@cache
def _key(name: str) -> str:
    """What is left of a name without its letter case, letter width and final stop."""
    return unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()


@dataclass
class Table:
    """Named columns. Those from a text file stay text until they are asked for."""

    path: Path
    frame: Any
    spelling: Spelling
    commas_expected: bool = False
    decimal: str = "."  # the mark that the table's numbers turned out to have

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.frame.columns:
            names[_key(name)].append(name)
        return names

    def find(self, name: str) -> str:
        """The column of that name, in any letter case unless that is ambiguous."""
        alike = self._names_by_key[_key(name)]
        found = [other for other in alike if other == name] or alike
        if len(found) != 1:
            count, names = f"{len(found)} columns" if found else "no column", list(self.frame)
            raise ValueError(f"{self.path} has {count} called {name!r}; its columns are {names}")
        return found[0]

    def only_column(self, option: str) -> str:
        """The name of the one column there is."""
        names = list(self.frame.columns)
        if len(names) > 1:
            raise ValueError(f"{self.path} has the columns {names}; choose one with {option}")
        return names[0]

    def _text(self, name: str) -> Any:
        return cells.as_text(self.frame[name])

    @contextmanager
    def _locating(self, name: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            where = f"{self.path}, data row {error.row + 1}, column {name!r}"
            advice = advice if str(error) == cells.NOT_A_NUMBER else ""
            cell = self._text(name).iloc[error.row]
            raise ValueError(f"{where}: {cell!r} {error}{advice}") from None

    def numbers(self, name: str, *, gaps: bool = False, advice: str = "") -> Array:
        """A column as floats, with NaN for missing values if `gaps` are allowed."""
        name = self.find(name)
        with self._locating(name, advice):
            if pd.api.types.is_numeric_dtype(self.frame[name]):
                values = self.frame[name].to_numpy(np.float64, na_value=np.nan)
            else:
                text = self._text(name)
                has_commas = text.str.contains(",", regex=False).any()
                is_doubtful = has_commas or self.commas_expected or cells.may_group_with_stops(text)
                plausible = ".," if is_doubtful else "."
                values, mark = cells.numbers(text, self.spelling.decimal or plausible)
                self.decimal = mark if has_commas else self.decimal
            for row in np.flatnonzero(np.isinf(values) if gaps else ~np.isfinite(values))[:1]:
                problem = "is infinite" if np.isinf(values[row]) else "is missing"
                raise cells.CellError(row, f"{problem}, but a finite number is needed")
            if self._ends_in_its_sum(values):
                raise cells.CellError(len(values) - 1, "is the sum of those above; delete the row")
        return values

    def _ends_in_its_sum(self, values: Array) -> bool:
        """Whether the last row is a total with no label: it alone leaves some column empty."""
        if np.count_nonzero(values[:-1]) < 3 or not np.isclose(
            values[-1], np.nansum(values[:-1]), 1e-4
        ):
            return False
        filled = (cells.as_text(column).ne("").to_numpy(bool) for _, column in self.frame.items())
        return any(column[:-1].all() and not column[-1] for column in filled)

    def positions(self, name: str) -> Array:
        """A column of numbers or of times."""
        name = self.find(name)
        column, date_format = self.frame[name], self.spelling.date_format
        with self._locating(name):
            for row in np.flatnonzero(column.isna())[:1]:
                raise cells.CellError(row, "is missing, but every row needs a position")
            if pd.api.types.is_datetime64_any_dtype(column):
                return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy()
            if pd.api.types.is_timedelta64_dtype(column):
                return column.to_numpy()
            text = self._text(name)
            if date_format != "none" and (date_format or cells.look_like_dates(text)):
                return cells.dates(text, date_format)
        return self.numbers(name)

    def levels(self, name: str) -> tuple[Array, list[str]]:
        """For a column of categories, each row's code and the name of each code."""
        name = self.find(name)
        rows, spellings = pd.factorize(self._text(name))
        spellings = spellings.str.normalize("NFC").to_numpy(object)
        keys = spellings if self.spelling.level_case == "keep" else list(map(_key, spellings))
        _, firsts, codes = np.unique(np.array(keys, object), return_index=True, return_inverse=True)
        names = spellings[firsts]
        if self.spelling.level_case is None:
            with self._locating(name):
                for row in np.flatnonzero((spellings != names[codes])[rows])[:1]:
                    problem = f"differs from {names[codes[rows[row]]]!r} only in case or form"
                    raise cells.CellError(row, f"{problem}; pass --level-case ignore or keep")
        return codes[rows], list(names)


def _check_one_column(path: Path, column: Any) -> None:
    """The reader leaves lines whole where they do not split evenly; this names the odd one."""
    lines = column.dropna()
    for mark in ";\t|,":
        counts = lines.str.count(re.escape(mark)).to_numpy(int)
        usual = np.bincount(counts).argmax()
        if usual and (odd := np.flatnonzero(counts != usual)).size:
            row = next((row for row in odd if row > np.argmax(counts == usual)), odd[0])
            raise ValueError(
                f"{path}: the line {lines.iloc[row]!r} has {counts[row] + 1} fields, but most "
                f"have {usual + 1}; correct it, or pass --delimiter if that is not {mark!r}"
            )
        if usual:
            raise ValueError(f"{path} does not split at {mark!r}: check its quotes")


def _records(path: Path, rows: Any) -> Any:
    """The rows under the header that hold data."""
    present = np.column_stack([cells.are_filled(column) for _, column in rows.items()])
    # In a file of one column, pandas writes a gap as "".
    filled: Any = present.any(axis=1) if rows.shape[1] > 1 else rows.notna().to_numpy()[:, 0]
    if not filled.any():
        raise ValueError(f"{path} has no rows of data below its header {list(rows)}")
    if rows.shape[1] == 1:
        for row in np.flatnonzero(~filled[: np.flatnonzero(filled)[-1]])[:1]:
            raise ValueError(
                f"{path}, data row {row + 1} is empty, which in a file of one column may or may "
                "not be a missing value; write NaN there, or delete the line"
            )
    rows = rows[filled].reset_index(drop=True)
    # Notes of one cell may follow the last row of figures.
    notes = np.argmax(present[filled][::-1].sum(axis=1) > 1)
    for position, cell in enumerate(rows.iloc[-1 - notes].fillna("")):
        if label := _TOTAL.fullmatch(cell.strip()):
            column = rows.iloc[:, position].fillna("")
            # Among other words, "Average" may be a category.
            is_word = label["mean"] and not column.str.contains(r"^\s*[-\d]").any()
            if not is_word and (column == cell).sum() == 1:
                raise ValueError(f"{path} ends in a row of totals ({cell!r}); delete it")
    return rows.loc[:, (rows.columns != "") | present.any(axis=0)]


def _header(path: Path, rows: Any, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """The first row that holds the most of the wanted names, and is more than a title."""
    keys, top = set(map(_key, wanted)), rows.iloc[:_TITLE_ROWS].to_numpy(object, na_value="")
    found = [(len(keys.intersection(map(_key, row))), min(sum(row != ""), 2)) for row in top]
    at = found.index(max(found))
    header = [name.strip() for name in top[at]]
    if not found[at][0] and cells.are_values(header):
        raise ValueError(
            f"{path} starts with values, {header}, where column names should be. With "
            "--no-header its columns are called 1, 2 and so on; if it is one column with decimal "
            "commas, pass --delimiter ';'"
        )
    return at, header


def _read_text(path: Path, spelling: Spelling, wanted: Sequence[str]) -> Table:
    try:
        text = path.read_text(encoding=spelling.encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {spelling.encoding} text ({error}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    try:
        with duckdb.connect() as database:
            read = database.read_csv(
                io.StringIO(_BLANK_LINE.sub("\n", text)),
                sep=spelling.delimiter,
                skiprows=0 if spelling.no_header else None,
                header=False,
                all_varchar=True,  # typed columns would guess at 01/02/2024, and lose the 0s of 007
                allow_quoted_nulls=False,
                quotechar='"',
                escapechar='"',
                comment="",
            )
            rows = pyarrow.table(read).to_pandas(types_mapper=lambda _: cells.TEXT)
    except (duckdb.Error, OSError) as error:  # Arrow passes on late errors as OSError
        cause = " ".join(re.split(r"\n\n|Possible|The search space", str(error))[0].split())
        raise ValueError(
            f"{path} is not an even table: check its quotes and each line's number of fields "
            f"({cause})"
        ) from None
    if not rows.notna().any(axis=None):
        raise ValueError(f"{path} is empty")
    if rows.shape[1] == 1 and spelling.delimiter is None:
        _check_one_column(path, rows.iloc[:, 0])
    if spelling.no_header:
        at, header = -1, [str(number + 1) for number in range(rows.shape[1])]
    else:
        at, header = _header(path, rows, wanted)
    frame = _records(path, rows.iloc[at + 1 :].set_axis(header, axis=1))
    return Table(path, frame, spelling, bool(_COMMA_COUNTRY.search(text, endpos=10_000)))


def read_table(path: Path, spelling: Spelling, wanted: Sequence[str] = ()) -> Table:
    """A Parquet or delimited text file. In the latter, the header is the row with these names."""
    if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".zst", ".xls", ".xlsx", ".ods"):
        raise ValueError(f"{path} is not plain text: unpack it, or save it as CSV")
    if path.suffix.lower() not in (".parquet", ".pq"):
        return _read_text(path, spelling, wanted)
    with path.open("rb") as file:
        try:
            frame = pyarrow.parquet.read_table(file).to_pandas()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from None
    if frame.empty:
        raise ValueError(f"{path} has no rows of data")
    is_counter = not any(frame.index.names) and frame.index.dtype.kind == "i"
    frame = frame.reset_index(drop=is_counter or set(frame.index.names) <= set(frame.columns))
    return Table(path, frame.rename(columns=str), spelling)


def write_table(frame: Any, path: Path, decimal: str = ".") -> None:
    """Write a DataFrame in the format that the path's suffix names."""
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
        return
    # The header goes in as a row, since DuckDB would change empty and repeated names.
    header = cells.as_written(pd.Series(frame.columns), decimal)

    def written(at: int) -> Any:
        return pd.concat([header[at : at + 1], cells.as_written(frame.iloc[:, at], decimal)]).array

    with ThreadPoolExecutor(thread_count()) as pool:  # Arrow's kernels let other threads run
        columns = dict(zip(map(str, header.index), pool.map(written, header.index), strict=True))
    delimiter = "\t" if path.suffix == ".tsv" else ";" if decimal == "," else ","
    try:
        with duckdb.connect() as database:
            rows = database.from_arrow(pyarrow.table(columns))
            rows.write_csv(str(path.absolute()), sep=delimiter, header=False)
    except duckdb.IOException as error:
        raise OSError(str(error)) from None
