"""The container of format 1: a zip file of one JSON document, and the arrays that it names.

Nothing here unpickles, and nothing is allocated on the word of the file alone.
"""

import datetime
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import IO, Any

import numpy as np

from mfshrink import __version__
from mfshrink._frames import is_a
from mfshrink._pickling import UPGRADE
from mfshrink._types import Array

VERSION = 1
DOCUMENT = "model.json"
# Members are written as they are. These allow for a file that a user has packed again.
_GROWTH, _ALWAYS_ALLOWED = 50, 2**24
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(EOFError, SyntaxError, zipfile.BadZipFile, zlib.error),
)


class Refusal(ValueError):
    """Its text follows the name of the file."""


def _pandas() -> Any:
    import pandas

    return pandas


_UNTAGGED: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$tuple": tuple,
    "$pairs": dict,
    "$datetime": datetime.datetime.fromisoformat,
    "$date": datetime.date.fromisoformat,
    "$time": datetime.time.fromisoformat,
    "$timedelta": lambda parts: datetime.timedelta(*parts),
    "$decimal": Decimal,
    "$bytes": bytes.fromhex,
    "$interval": lambda parts: _pandas().Interval(*_pandas().Index(parts[:2]), parts[2]),
    "$period": lambda parts: _pandas().Period(ordinal=parts[0], freq=parts[1]),
}


def _tagged(value: Any, arrays: list[Array]) -> Any:
    """The value in strict JSON's types. Its arrays are added to the list."""
    if value is None or type(value) in (str, int, bool):
        return value
    each = partial(_tagged, arrays=arrays)
    if isinstance(value, np.ndarray | np.datetime64 | np.timedelta64):
        arrays.append(np.asarray(value))
        return {"$array": f"{len(arrays) - 1}.npy"}
    if isinstance(value, np.generic):
        return each(value.item())
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, list):
        return list(map(each, value))
    if isinstance(value, tuple):
        return {"$tuple": list(map(each, value))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: each(item) for key, item in value.items()}
        return {"$pairs": [[each(key), each(item)] for key, item in value.items()]}
    return _tagged_label(value, each)


def _tagged_label(value: Any, each: Callable[[Any], Any]) -> Any:
    if isinstance(value, str | int):  # such as a member of a StrEnum, which equals its value
        return value
    if any(value is blank for blank in _pandas_blanks(value)):
        return None
    for kind in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, kind):
            return {f"${kind.__name__}": value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if is_a(value, "pandas", "Interval"):
        return {"$interval": each([value.left, value.right, value.closed])}
    if is_a(value, "pandas", "Period"):
        return {"$period": [value.ordinal, value.freqstr]}
    raise TypeError(
        f"the name or level {value!r} cannot be saved, since it is a {type(value).__name__}: "
        "convert such values to text or numbers, and fit again"
    )


def _pandas_blanks(value: Any) -> tuple[Any, ...]:
    return (_pandas().NA, _pandas().NaT) if type(value).__module__.startswith("pandas") else ()


def write(file: IO[bytes], document: dict[str, Any]) -> None:
    """Equal documents give equal bytes."""
    arrays: list[Array] = []
    header = {"format": "mfshrink", "version": VERSION, "written_by": __version__}
    text = json.dumps(_tagged(header | document, arrays), allow_nan=False)

    def member(name: str) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(name)
        info.external_attr = 0o644 << 16
        return info

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(DOCUMENT), text)
        for number, array in enumerate(arrays):
            is_large = array.nbytes > 2**30
            with archive.open(member(f"{number}.npy"), "w", force_zip64=is_large) as stream:
                np.lib.format.write_array(stream, array, (1, 0), allow_pickle=False)


def _array(name: str, data: bytes) -> Any:
    """A read-only view of the bytes; a scalar if it has no axes."""
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "biufMm":
        raise ValueError(f"{name} holds {dtype}, and not numbers")
    if (size := math.prod(shape) * dtype.itemsize) != (held := len(data) - stream.tell()):
        raise ValueError(f"{name} declares a size of {size:,} bytes, but holds {held:,}")
    flat = np.frombuffer(data, dtype, offset=stream.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C")[()]


def _document(archive: zipfile.ZipFile, size: int) -> dict[str, Any]:
    if DOCUMENT not in archive.namelist():
        raise Refusal(f"is not a saved model: it has no {DOCUMENT}")
    members = archive.infolist()
    if sum(member.file_size for member in members) > max(_GROWTH * size, _ALWAYS_ALLOWED):
        largest = max(members, key=lambda member: member.file_size)
        raise Refusal(
            f"has an oversized member: {largest.filename} would unpack to {largest.file_size:,} "
            f"bytes, which is too large for a file of {size:,}"
        )
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("its members are neither stored nor deflated")  # others unpack at once

    def content(name: str) -> bytes:
        with archive.open(name) as stream:  # with no length, it would unpack all that there is
            return stream.read(archive.getinfo(name).file_size + 1)

    document = json.loads(content(DOCUMENT))
    if document["format"] != "mfshrink":
        raise Refusal(f"is not a saved model: its format is {document['format']!r}")
    if (version := document["version"]) > VERSION:
        raise Refusal(
            f"has format version {version}, which is newer than the {VERSION} that mfshrink "
            f"{__version__} reads: upgrade mfshrink"
        )
    if version != VERSION:
        raise ValueError(f"there is no format version {version}")
    arrays: dict[str, Any] = {}

    def untagged(value: Any) -> Any:
        if type(value) is list:
            return [untagged(item) if type(item) in (list, dict) else item for item in value]
        if type(value) is not dict:
            return value
        if len(value) != 1 or not (tag := next(iter(value))).startswith("$"):
            return {key: untagged(item) for key, item in value.items()}
        if tag != "$array":
            return _UNTAGGED[tag](untagged(value[tag]))
        if (name := value[tag]) in arrays:
            raise ValueError(f"{name} is used twice")
        return arrays.setdefault(name, _array(name, content(name)))

    return untagged(document)


@contextmanager
def reading(file: IO[bytes], name: Any) -> Iterator[dict[str, Any]]:
    """The document. What goes wrong within the block is blamed on the file."""
    try:
        if not (start := file.read(2)):
            raise Refusal("is empty")
        if start[0] == 0x80:
            raise Refusal(
                "is a pickle, which load never opens: fit.save writes the file that it reads. "
                f"If the pickle is from mfshrink 0.1.0, {UPGRADE}"
            )
        if start != b"PK":
            raise Refusal("is not a saved model: fit.save, or --save, writes one")
        size = file.seek(0, io.SEEK_END)
        if not zipfile.is_zipfile(file):
            raise Refusal("is damaged: it has been cut short, or changed as if it were text")
        with zipfile.ZipFile(file) as archive:
            yield _document(archive, size)
    except Refusal as refusal:
        raise ValueError(f"{name} {refusal}") from None
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a bad offset
            raise
        cause = f"{error.args[0]!s} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged: {cause}") from None
