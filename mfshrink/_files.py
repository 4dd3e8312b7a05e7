"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # a link stays, and the file behind it is replaced
    if os.path.lexists(target) and not target.is_file():
        kind = "a folder" if target.is_dir() else "not an ordinary file"
        raise ValueError(f"cannot write {path}: it is {kind}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    with TemporaryDirectory(dir=target.parent, prefix=".mfshrink-") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        with draft.open("rb+") as file:  # or a power cut could leave the new name with no data
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, draft)
        os.replace(draft, target)


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # a group needs its member, and an owner needs root
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    shutil.copymode(old, new)
