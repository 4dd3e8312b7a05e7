"""Writing results: whole or not at all, never over an input, and with text kept as text."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mfshrink.cli.cells import is_number

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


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


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(cell, bytes):
        return repr(cell)
    if not isinstance(cell, str):
        return cell
    start = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    risky = start in ("=", "+", "-", "@") or cell.startswith(("\t", "\r"))
    return f"'{cell}" if risky and not is_number(cell.strip()) else cell


def write_table(frame: Any, path: Path, delimiter: str = ",", decimal: str = ".") -> None:
    """Write a DataFrame in the format that the path's suffix names."""
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
        return
    safe = frame.rename(columns=_inert)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufmM":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_inert))
    delimiter = "\t" if path.suffix == ".tsv" else delimiter
    safe.to_csv(path, index=False, sep=delimiter, decimal=decimal)
