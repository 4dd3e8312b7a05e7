"""Text and Parquet tables, with errors that name the row, the column and the value."""

import io
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink._frames import without_index
from mfshrink._types import Array
from mfshrink.cli.sources import format_of, open_bytes, reading
from mfshrink.structures.series.abscissa import ZONE

with needs_extra("cli"):
    import pyarrow as pa
    import pyarrow.compute as pc

    from mfshrink.cli import cells, delimited

_NANOSECONDS = r"[1-8]\d{18}"  # since 1970, which floats would round
_TOTAL = r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?( [\d (].*)?"
_PERHAPS_TOTAL = r"all|overall|.*\btotals?\b.*"  # if its numbers are the sums too
# A field such as 1,5 in quotes or beside a space: like semicolons, a sign that 1.234 may be 1234.
_DECIMAL_COMMA = re.compile(r'(?:["\t|]|[^,] )-?[\d.]+,\d+["\s|]')


@dataclass(frozen=True)
class Spelling:
    """What the user has said about how a text table is written; None leaves it to the file."""

    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    level_case: str | None = None
    hash_rows: str | None = None
    no_header: bool = False
    drop_incomplete: bool | None = None  # None for a command that lacks the option


@dataclass
class Table:
    """The columns of an Arrow table. Those from a text file stay text until they are asked for."""

    path: Path
    frame: Any
    spelling: Spelling
    commas_expected: bool = False
    is_typed: bool = False  # so that its text is meant as text
    decimal: str = "."  # the mark that the table's numbers turned out to have
    kept: Array | None = None  # the file's rows that it holds, if some are dropped

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.frame.column_names:
            names[delimited.name_key(name)].append(name)
        return names

    def find(self, name: str) -> str:
        """The column of that name, in any letter case unless that is ambiguous."""
        alike = self._names_by_key[delimited.name_key(name)]
        found = [other for other in alike if other == name] or alike
        if len(found) != 1:
            count = f"{len(found)} columns" if found else "no column"
            raise ValueError(f"{self.path} has {count} called {name!r}; {self._listing()}")
        return found[0]

    @property
    def habits(self) -> dict[str, str]:
        """What a saved model should remember of how its numbers were written."""
        return {"decimal": ","} if self.decimal == "," else {}

    def has(self, name: str) -> bool:
        return bool(self._names_by_key[delimited.name_key(name)])

    def take(self, rows: Array) -> "Table":
        """Some rows, whose errors still name their place in the file."""
        kept = rows if self.kept is None else self.kept[rows]
        return replace(self, frame=self.frame.take(rows), kept=kept)

    def other_columns(self, roles: Sequence[str]) -> list[str]:
        """The predictors, where none are named."""
        if "" in (names := [name for name in self.frame.column_names if name not in roles]):
            raise ValueError(
                f"{self.path} has a column with no name, perhaps row numbers; "
                "name it, or choose the columns with --predictors"
            )
        return list(map(self.find, names))

    def require_one_role(self, names: Sequence[str]) -> None:
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise ValueError(f"column {name!r} is given more than one role")

    def only_column(self, option: str) -> str:
        """The name of the one column there is."""
        if self.frame.num_columns > 1:
            raise ValueError(f"{self.path}: {self._listing()}; choose one with {option}")
        return self.frame.column_names[0]

    def _listing(self) -> str:
        names = self.frame.column_names
        return f"its columns are {names[:50]}" + f" and {len(names) - 50} more" * (len(names) > 50)

    @contextmanager
    def locating(self, name: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            row = error.row if self.kept is None else self.kept[error.row]
            where = f"{self.path}, data row {row + 1}, column {name!r}"
            advice = advice if str(error).startswith((cells.NOT_A_NUMBER, cells.NOT_A_DATE)) else ""
            if str(error) == cells.IS_MISSING and self.spelling.drop_incomplete is False:
                advice = "; fill it, or pass --drop-incomplete"
            cell = cells.as_text(self.frame[name])[error.row].as_py()
            raise ValueError(f"{where}: {cell!r} {error}{advice}") from None

    def numbers(self, name: str, *, gaps: bool | Array = False, advice: str = "") -> Array:
        """A column as floats, with NaN for missing values in the rows where `gaps` allows them."""
        with self.locating(name := self.find(name), advice):
            return self._floats([self.frame[name]], gaps)[0]

    def amounts(self, name: str, *, gaps: bool | Array = False) -> Array:
        """As `numbers`, for weights and exposures."""
        values = self.numbers(name, gaps=gaps)
        with self.locating(self.find(name)):
            for row in np.flatnonzero(values < 0)[:1]:
                raise cells.CellError(row, "is negative")
        return values

    def matrix(self, names: Sequence[str], advice: str = "") -> Array:
        """Columns side by side. They are read in one piece, unless they differ in some way."""
        columns = self.frame.select(names).columns
        if len({column.type == cells.TEXT for column in columns}) == 1:
            with suppress(cells.CellError):
                return self._floats(columns, gaps=False).T

        def values(name: str, column: Any) -> Array:
            if cells.match(text := cells.as_text(column), "true|false").all():
                return 1.0 * cells.match(text, "true")
            return self.numbers(name, advice=advice)

        return np.array(list(map(values, names, columns))).T

    def _floats(self, columns: list[Any], gaps: bool | Array) -> Array:
        kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
        if all(any(is_kind(column.type) for is_kind in kinds) for column in columns):
            values = np.array([column.cast("f8", safe=False) for column in columns])
        else:
            text = cells.as_text(*columns)
            values, mark = cells.numbers(text, self.spelling.decimal, self.commas_expected)
            values = values.reshape(len(columns), -1)
            self.decimal = mark if mark == "," else self.decimal
        for row in np.flatnonzero(np.where(gaps, np.isinf(values), ~np.isfinite(values)))[:1]:
            infinite = "is infinite, but a finite number is needed"
            raise cells.CellError(row, infinite if np.isinf(values.flat[row]) else cells.IS_MISSING)
        above, last = values[:, :-1], values[:, -1]
        if (np.isclose(last, np.nansum(above, 1), 1e-4) & (np.count_nonzero(above, 1) > 2)).any():
            # A total with no label is the only row that leaves some column empty.
            others = (column for column in self.frame.columns if column[-1].as_py() in (None, ""))
            marks = (cells.match(cells.as_text(own), _PERHAPS_TOTAL) for own in self.frame.columns)
            is_named = any(mark[-1] and mark.sum() == 1 for mark in marks)
            if is_named or any(cells.are_filled(column)[:-1].all() for column in others):
                raise cells.CellError(above.shape[1], "is the sum of those above; delete the row")
        return values

    def positions(self, name: str, advice: str = "") -> Array:
        """A column of numbers or of times."""
        column = self.frame[name := self.find(name)]
        with self.locating(name, advice.replace("; correct it, ", "; or ")):
            for row in np.flatnonzero(column.is_null(nan_is_null=True))[:1]:
                raise cells.CellError(row, cells.IS_MISSING)
            if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
                return column.to_numpy()
            text = cells.as_text(column)
            if cells.match(text[:1], _NANOSECONDS)[0] and cells.match(text, _NANOSECONDS).all():
                return np.array(text.cast("i8"))
            for row in np.flatnonzero(cells.are_missing(text))[:1]:
                raise cells.CellError(row, cells.IS_MISSING)
            times = cells.dates(text, self.spelling.date_format)
        return self.numbers(name, advice=advice) if times is None else times

    def with_zone(self, name: str, positions: Array) -> Any:
        """A column's `positions`, whose times say if they had a zone, as a model needs to know."""
        import pandas as pd

        if positions.dtype.kind != "M":
            return positions
        column = self.frame[self.find(name)]
        if (zone := getattr(column.type, "tz", None)) is None and cells.is_text(column):
            found = pc.extract_regex(cells.as_text(column), ZONE).drop_null().field("zone")
            zones = [pd.Timestamp(f"2000-01-01 00:00{end}") for end in found.unique().to_pylist()]
            zone = max(zones, key=lambda time: abs(time.utcoffset())).tz if zones else None
        times = pd.Series(positions)
        return times if zone is None else times.dt.tz_localize("UTC").dt.tz_convert(zone)

    def levels(self, name: str) -> tuple[Array, list[str]]:
        """For a column of categories, each row's code and the name of each code."""
        coded = cells.as_text(self.frame[name := self.find(name)]).dictionary_encode()
        rows, composed = np.array(coded.indices), partial(unicodedata.normalize, "NFC")
        spellings = np.array([*map(composed, coded.dictionary.to_pylist())], object)
        keys = list(map(str if self.spelling.level_case == "keep" else delimited.key, spellings))
        _, firsts, codes = np.unique(np.array(keys, object), return_index=True, return_inverse=True)
        names = spellings[firsts]
        if self.spelling.level_case is None:
            with self.locating(name):
                for row in np.flatnonzero((spellings != names[codes])[rows])[:1]:
                    problem = f"differs from {names[codes[rows[row]]]!r} only in case or form"
                    raise cells.CellError(row, f"{problem}; pass --level-case ignore or keep")
        return codes[rows], list(names)


def _refuse_totals(path: Path, frame: Any) -> None:
    tail = frame[-5:]  # notes may follow the totals
    ends = cells.as_text(*tail.columns)
    for at in np.flatnonzero(cells.match(ends, _TOTAL)).tolist():
        label, column = ends[at].as_py(), cells.as_text(frame[at // len(tail)])
        # Among other words, "Average" may be a category.
        is_word = re.search("(?i)average|mean", label) and not cells.match(column, r"[-\d].*").any()
        if not is_word and pc.sum(pc.equal(column, label)).as_py() == 1:
            raise ValueError(f"{path} ends in a row of totals ({label!r}); delete it")


def _read_text(path: Path, spelling: Spelling, wanted: Sequence[str]) -> Table:
    with reading(path, "text"):
        try:
            with io.TextIOWrapper(open_bytes(path), spelling.encoding, newline="") as file:
                head, rest = list(islice(file, delimited.HEAD_LINES)), file.read()
        except (UnicodeError, LookupError) as error:
            remedy = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
            raise ValueError(f"{error}; {remedy}") from None
    head[:1] = (line.removeprefix("\ufeff") for line in head[:1])  # despite --encoding utf-8
    if spelling.no_header:
        header = delimited.first_row(path, head, spelling.delimiter, spelling.hash_rows)
    else:
        header = delimited.find_header(path, head, spelling.delimiter, wanted)
    text = "".join(head[header.end :]) + rest
    frame = delimited.split(path, text, header, spelling.hash_rows)
    _refuse_totals(path, frame)
    has_commas = header.delimiter == ";" or _DECIMAL_COMMA.search(text, endpos=10_000)
    table = Table(path, frame, spelling, bool(has_commas))
    marks = set(re.findall(r"(?:^|[;\n])-?\d+([.,])\d+(?=[;\s])", text[:10_000]))
    table.decimal = spelling.decimal or ("," if header.delimiter == ";" and marks == {","} else ".")
    if len(header.names) == 1 and spelling.delimiter is None:
        with table.locating(header.names[0]):
            for row in np.flatnonzero(cells.match(frame[0], r".*\d \d.*"))[:1]:
                raise cells.CellError(row, "may be two fields; if it is one, pass --delimiter ';'")
    return table


def _read_parquet(path: Path) -> Any:
    from pyarrow import dataset, parquet

    if path.is_dir():
        # Left to itself, Arrow reads part.10 before part.2, and only the first part's columns.
        options = {"partitioning": "hive", "partition_base_dir": str(path)}
        whole = dataset.dataset(path, **options)
        schemas = [whole.schema, *(part.physical_schema for part in whole.get_fragments())]
        files = sorted(whole.files, key=partial(re.sub, r"\d+", lambda run: run[0].zfill(20)))
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        frame = dataset.dataset(files, schema, **options).to_table()
    else:
        with open_bytes(path) as file:
            frame = parquet.ParquetFile(file).read()
    if not (notes := frame.schema.pandas_metadata):
        return without_index(frame)
    # pandas' index goes first, unless it only numbers the rows or repeats a column.
    stored = [name for name in notes["index_columns"] if name in frame.column_names]
    labels, frame = frame.select(stored).to_pandas(), frame.drop_columns(stored)
    is_counter = (
        labels.index.name in (None, "__null_dask_index__") and labels.index.dtype.kind == "i"
    )
    if not (is_counter or set(labels.index.names) <= set(frame.column_names)):
        for at, (name, values) in enumerate(labels.reset_index().items()):
            frame = frame.add_column(at, str(name), pa.array(values))
    notes = json.dumps(notes | {"index_columns": [], "column_indexes": []})
    return frame.replace_schema_metadata(frame.schema.metadata | {b"pandas": notes})


def read_table(path: Path, spelling: Spelling, wanted: Sequence[str] = ()) -> Table:
    """A Parquet file or folder, or delimited text whose header is the row with these names."""
    if format_of(path) in (".zip", ".zst", ".tar", ".xls", ".xlsx", ".ods"):
        raise ValueError(f"{path} is not plain text: unpack it, or save it as CSV")
    if format_of(path) not in (".parquet", ".pq") and not path.is_dir():
        return _read_text(path, spelling, wanted)
    with reading(path, "Parquet"):
        frame = _read_parquet(path)
    if not len(frame):
        raise ValueError(f"{path} has no rows of data")
    return Table(path, frame, spelling, is_typed=True)


def write_table(path: Path, added: Mapping[str, Any], source: Table | None = None) -> None:
    """Write a table's columns and the added ones, in the format that the path's suffix names."""
    frame = source.frame if source else pa.table({})
    for name, values in added.items():
        if source and name in frame.column_names:
            raise ValueError(f"{source.path} has a column {name!r} already; rename it")
        column = pa.array(values, from_pandas=True)  # NaN is written as missing
        frame = frame.append_column(name, column) if frame.num_columns else pa.table({name: column})
    if path.suffix == ".parquet":
        from pyarrow import parquet

        if len(set(frame.column_names)) < frame.num_columns:
            raise ValueError(
                "Parquet cannot hold two columns of one name; rename one, or write CSV"
            )
        parquet.write_table(frame, path)
        return
    decimal = source.decimal if source else "."
    delimiter = "\t" if path.suffix == ".tsv" else ";" if decimal == "," else ","
    delimited.write(path, frame, delimiter, decimal)
