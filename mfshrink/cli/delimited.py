"""Between delimited text and columns. Lines that are left out are reported on stderr."""

import csv
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mfshrink.cli import cells

HEAD_LINES = 1000  # the header is among these
_QUOTED = r'"(?:[^"]++|"")*+"'
_STARTS_WITH_VALUE = re.compile(r'\s*"?-?\d[-+\d.:/TZ]*"?(?:[\s,;|]|$)')
_ERROR = "#N/A|#[A-Z/0]+[!?]"  # of a spreadsheet's formula
_FORMULA_START = "^(?:[\t\r]|[ \n]*[-=+@\uff0d\uff1d\uff0b\uff20])"  # the last four are full-width
csv.field_size_limit(2**31 - 1)


class Header(NamedTuple):
    """The names, the numbers of the lines before them and up to their end, and the delimiter."""

    names: list[str]
    start: int
    end: int
    delimiter: str  # a space stands for any run of spaces and tabs


def key(name: str) -> str:
    """What is left of a name without its letter case, letter width and final stop."""
    return unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()


@cache
def name_key(name: str) -> str:
    """What column names are matched by. A header may be written as a comment."""
    return key(name.removeprefix("#"))


def _has_text(line: str) -> bool:
    return bool(re.search(r'[^\s,;|"]', line))


def _readings(
    head: list[str], at: int, delimiter: str | None
) -> Iterator[tuple[Header, list[str]]]:
    """Each way to split a line, with the fields of the next line that is no comment."""
    marks = "".join(mark for mark in "\t;|, " if mark in head[at].strip())
    # Spaces separate fields only where nothing else does, but tabs may be there to align them.
    marks = {"": ", ", " ": ", ", "\t": "\t "}.get(marks, marks.rstrip(" "))
    for mark in delimiter or marks:
        lines = (" ".join(line.split()) if mark == " " else line for line in islice(head, at, None))
        rows = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        names = [name.strip() for name in next(rows)]
        names = names[1:] if mark == " " and names[0] == "#" else names
        header = Header(names, at, at + rows.line_num, mark)
        yield header, next((row for row in rows if any(row) and row[0][:2].strip() != "#"), [])


def first_row(path: Path, head: list[str], delimiter: str | None, hash_rows: str | None) -> Header:
    """For a table with no header: its columns are numbered."""
    for at, line in enumerate(head):
        is_comment = line[0] == "#" and hash_rows != "keep" and not re.match(_ERROR, line)
        if (_has_text(line) or line.strip() == '""') and not is_comment:  # "" is a gap
            readings = _readings(head, at, delimiter)
            first, _ = max(readings, key=lambda pair: len(pair[0].names) == len(pair[1]) > 1)
            return first._replace(names=[str(n + 1) for n in range(len(first.names))], end=at)
    raise ValueError(f"{path} is empty")


def find_header(
    path: Path, head: list[str], delimiter: str | None, wanted: Sequence[str]
) -> Header:
    """The first line with the most of the wanted names, preferring one that heads a table."""
    keys, ranked, n_values = set(map(name_key, wanted)), [], 0
    for at, line in enumerate(head):
        if not _has_text(line):
            continue
        for header, below in _readings(head, at, delimiter):
            found = len(keys.intersection(map(name_key, header.names)))
            is_named = bool(found) or not cells.are_values(header.names)
            is_table = len(below) == len(header.names) and sum(map(bool, header.names)) > 1
            is_table &= not found or any(cells.are_values([cell.strip()]) for cell in below)
            is_title = not any(map(_has_text, head[header.end : header.end + 1]))
            ranked.append(((found, is_named, line[0] != "#", is_table, not is_title), header))
        rank, best = max(ranked, key=lambda pair: pair[0])
        # One line of values may be part of a title, but two are data, which must not be skipped.
        fields = zip(map(name_key, best.names), line.split(best.delimiter), strict=False)
        under_names = [cell for name, cell in fields if name in keys and at >= best.end]
        n_values += any(map(_STARTS_WITH_VALUE.match, [line, *under_names]))
        if n_values > 1 or (rank[0] == len(keys) and all(rank[1:4])):
            break
    if not ranked:
        raise ValueError(f"{path} is empty")
    if not rank[1]:
        raise ValueError(
            f"{path} starts with values, {best.names[:5]}, where column names should be. With "
            "--no-header its columns are called 1, 2 and so on"
        )
    return best


def _tidied(path: Path, text: str, header: Header) -> str:
    """The text without the padding that Arrow would keep, and with its quotes checked."""
    mark = re.escape(header.delimiter)
    if header.delimiter == " ":
        parts = re.split(f"({_QUOTED})", text)
        parts[::2] = (re.sub(r"\t[ \t]*| [ \t]+", " ", part) for part in parts[::2])
        parts[::2] = (re.sub(r" (?=[\r\n])|(?<=[\r\n]) ", "", part) for part in parts[::2])
        text = "".join(parts).strip(" ")
    elif f'{header.delimiter} "' in text:
        text = re.sub(rf"(?<![^{mark}\r\n]) *({_QUOTED})", r"\1", text)
    # Arrow lets a stray quote swallow the rows up to the next one.
    sound = re.match(rf'(?:[^"]++|(?<=[^{mark}\r\n])"|{_QUOTED}(?= *(?:[{mark}\r\n]|$)))*+', text)
    if sound and sound.end() < len(text):
        line = header.end + len(text[: sound.end() + 1].splitlines())
        raise ValueError(f"{path}, line {line}: a quote does not close at the end of its field")
    return text


def split(path: Path, text: str, header: Header, hash_rows: str | None) -> Any:
    """The rows of the text below the header as an Arrow table, with null for an empty cell."""
    width, uneven = len(header.names), []
    skipped = Counter({"above the header": header.start})
    places = list(map(str, range(width)))
    data = (_tidied(path, text, header).rstrip("\r\n") + "\n").encode()

    def on_uneven(row: Any) -> str:
        if _has_text(row.text) and (hash_rows == "keep" or not row.text.lstrip().startswith("#")):
            uneven.append(row)
            return "error"
        skipped["of comment" if _has_text(row.text) else "with no values"] += 1
        return "skip"

    # Threads would lose the line numbers, and types the zeros of 007.
    reading = pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=1 << 26)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=header.delimiter,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_uneven,
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(places, cells.TEXT),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    try:
        rows = pyarrow.csv.read_csv(pa.BufferReader(data), reading, parsing, converting)
    except pa.ArrowInvalid:
        for row in uneven:
            raise ValueError(
                f"{path}, line {header.end + row.number}: {row.text[:80]!r} has "
                f"{row.actual_columns} fields, but line {header.start + 1} has {width}; correct it"
                + ", or pass --delimiter ';' if the commas belong to the numbers"
                * (width == 1)
            ) from None
        raise
    is_comment = _comments(path, rows[0], hash_rows)
    is_empty = _empty_rows(path, rows)
    skipped.update({"of comment": is_comment.sum(), "with no values": is_empty.sum()})
    if (is_comment | is_empty).all():
        raise ValueError(f"{path} has no rows of data below its header {header.names}")
    if said := [f"{n} line{'s' * int(n > 1)} {kind}" for kind, n in skipped.items() if n]:
        print(f"{path}: skipped {', '.join(said)}", file=sys.stderr)
    rows = rows.filter(~(is_comment | is_empty)) if (is_comment | is_empty).any() else rows
    named = header.names if header.end > header.start else [*header.names[:-1], ""]
    kept = [at for at, name in enumerate(named) if name or cells.are_filled(rows[at]).any()]
    return rows.rename_columns(header.names).select(kept)


def _comments(path: Path, first: Any, hash_rows: str | None) -> Any:
    """Which rows are comments, among those that have the right number of fields."""
    is_marked = np.array(pc.starts_with(first, "#").fill_null(False)) & (hash_rows != "keep")
    marked = first.filter(is_marked)
    is_error = cells.match(marked, _ERROR)
    is_doubtful = ~(is_error | cells.match(marked, r"#+(?:\s.*)?")) & (hash_rows is None)
    if is_doubtful.any() and (cells.are_filled(first) & ~is_marked).any():
        raise ValueError(
            f"{path}: the row that starts with {marked.filter(is_doubtful)[0].as_py()!r} may be "
            "data or a comment; pass --hash-rows keep or skip"
        )
    is_marked[is_marked] = ~(is_error | is_doubtful)
    return is_marked


def _empty_rows(path: Path, rows: Any) -> Any:
    is_empty = np.ones(len(rows), bool)
    for column in rows.itercolumns():
        if not (is_empty := is_empty & ~cells.are_filled(column)).any():
            break
    if rows.num_columns == 1:
        is_empty &= ~np.array(pc.equal(rows[0], "").fill_null(False))  # pandas writes a gap as ""
        for row in np.flatnonzero(is_empty[:-1] & ~is_empty[1:])[:1]:
            raise ValueError(
                f"{path}, data row {row + 1} is empty, which in a file of one column may or may "
                "not be a missing value; write NaN there, or delete the line"
            )
    return is_empty


def _fields(columns: Sequence[Any], delimiter: str) -> list[Any]:
    """Quoted where needed, with a leading apostrophe where a spreadsheet would run a formula."""
    text = cells.joined(columns)
    is_risky = np.array(pc.match_substring_regex(text, _FORMULA_START))
    if is_risky.any():
        is_risky[is_risky] = ~cells.match(
            text.filter(is_risky), f" *(?:(?:{cells.ANY_NUMBER})%?|-) *"
        )
        text = pc.if_else(is_risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)
    # Arrow's own writer quotes every string, or none.
    if pc.any(pc.match_substring_regex(text, special := f'["\r\n{delimiter}]')).as_py():
        doubled = pc.replace_substring(text, '"', '""')
        text = pc.replace_substring_regex(doubled, f"(?s)^.*{special}.*$", r'"\0"')
    return [text.slice(at * len(column), len(column)) for at, column in enumerate(columns)]


def write(path: Path, frame: Any, delimiter: str, decimal: str) -> None:
    """Write an Arrow table."""

    def lines(columns: list[Any]) -> str:
        texts = iter(_fields([c for c in columns if not pa.types.is_floating(c.type)], delimiter))
        fields = [
            pc.replace_substring(cells.joined([column]), ".", decimal)
            if pa.types.is_floating(column.type)
            else next(texts)
            for column in columns
        ]
        rows = pc.binary_join_element_wise(*fields, pa.scalar(delimiter, cells.TEXT))
        return "\n".join(rows.to_pylist()) + "\n"

    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(lines([pa.chunked_array([[name]], cells.TEXT) for name in frame.column_names]))
        file.write(lines(frame.columns))
