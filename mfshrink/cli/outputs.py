"""Writing results: whole or not at all, and never over an input."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mfshrink._files import replacing

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


@contextmanager
def staged(path: Path, suffixes: Collection[str] | None, inputs: Sequence[Path]) -> Iterator[Path]:
    """A place to write, which becomes `path` if the block succeeds. Checks come before the work."""
    if suffixes is not None and path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"cannot write {path}: it is an input; choose another name")
    if any(source.resolve() in Path(os.path.realpath(path)).parents for source in inputs):
        raise ValueError(f"cannot write {path}: its folder is an input; choose another")
    with replacing(path) as draft:
        yield draft
