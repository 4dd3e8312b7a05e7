"""Opening an input: a file, a compressed file, or standard input."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

STDIN = Path("-")
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (ValueError, EOFError, KeyError, OverflowError, BadZipFile, zlib.error, lzma.LZMAError)


def format_of(path: Path) -> str:
    """The suffix that names the format: .mtx for X.MTX.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Blames the file for what a reading library raises."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # the libraries' own OSErrors have no number
            raise
        raise ValueError(f"{path} is not a readable {kind} file: {error}") from None


def open_bytes(path: Path) -> Any:
    """The unpacked bytes, as a file."""
    if path == STDIN:
        return io.BytesIO(sys.stdin.buffer.read())
    return _UNPACKERS.get(path.suffix.lower(), open)(path, "rb")
