"""Writing results: whole or not at all, and never over an input."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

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
    target = Path(os.path.realpath(path))  # a link stays, and the file behind it is replaced
    if any(source.resolve() in target.parents for source in inputs):
        raise ValueError(f"cannot write {path}: its folder is an input; choose another")
    if os.path.lexists(target) and not target.is_file():
        kind = "a folder" if target.is_dir() else "not an ordinary file"
        raise ValueError(f"cannot write {path}: it is {kind}")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    with TemporaryDirectory(dir=target.parent, prefix=".mfshrink-") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        if target.exists():
            _copy_permissions(target, draft)
        os.replace(draft, target)


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # a group needs its member, and an owner needs root
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    shutil.copymode(old, new)
