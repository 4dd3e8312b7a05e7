"""Writing results: whole or not at all, never over an input, and with text kept as text."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_FORMULA_START = "[-=+@\uff0d\uff1d\uff0b\uff20]"  # and their full-width forms


@contextmanager
def staged(
    path: Path | None, suffixes: Collection[str], inputs: Sequence[Path]
) -> Iterator[Path | None]:
    """A place to write, which becomes `path` if the block succeeds. Checks come before the work."""
    if path is None:
        yield None
        return
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"cannot write {path}: it is an input; choose another name")
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    with TemporaryDirectory(dir=path.parent, prefix=".mfshrink-") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        os.replace(draft, path)


def _inert(cells: Any) -> Any:
    """The cells as text, with a leading apostrophe where a spreadsheet would run a formula."""
    from mfshrink.cli.cells import TEXT, are_numbers, as_text

    text, stripped = cells.astype(TEXT).fillna(""), as_text(cells)
    risky = stripped.str.match(_FORMULA_START) | text.str.match("[\t\r]")
    return text.mask(risky & ~are_numbers(stripped), "'" + text)


def write_table(frame: Any, path: Path, decimal: str = ".") -> None:
    """Write a DataFrame in the format that the path's suffix names."""
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
        return
    safe = frame.set_axis(_inert(frame.columns.to_series()), axis=1)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufmM":
            safe.isetitem(position, _inert(frame.iloc[:, position]))
    delimiter = "\t" if path.suffix == ".tsv" else ";" if decimal == "," else ","
    safe.to_csv(path, index=False, sep=delimiter, decimal=decimal)
