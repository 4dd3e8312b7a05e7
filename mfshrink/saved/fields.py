"""The parts that several rules have, to and from their form in a document."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.labels import Axis
from mfshrink.structures.series.abscissa import Abscissa

Document = dict[str, Any]

_SCALES = {"f": "number", "i": "integer", "M": "date", "m": "duration"}


def numbers(document: Document, name: str, *shape: int | None) -> Array:
    """A field that is an array of this shape, in which None stands for any length."""
    array = np.ascontiguousarray(document[name], np.float64)
    if array.ndim != len(shape) or any(
        wanted not in (None, found) for wanted, found in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {array.shape}, which does not fit the rest")
    return array


def positive(value: Any, name: str) -> Any:
    if not 0 < value < np.inf:
        raise ValueError(f"{name} is {value}, but must be positive")
    return value


def write_axis(axis: Axis | None) -> Document | None:
    if axis is None:
        return None
    names = list(getattr(axis.index, "names", [None]))
    return {"values": axis.index.tolist(), "names": names, "dim": axis.dim}


def read_axis(document: Document | None, length: int) -> Axis | None:
    if document is None:
        return None
    if len(values := document["values"]) != length:
        raise ValueError(f"there are {len(values)} labels for {length} values")
    axis, dim = Axis.named(values), document["dim"]
    if axis.package is None:
        return axis
    if len(document["names"]) == axis.index.nlevels:
        axis.index.names = document["names"]
    return axis if dim is None or find_spec("xarray") is None else Axis("xarray", axis.index, dim)


def write_scale(abscissa: Abscissa | None) -> Document | None:
    return abscissa and vars(abscissa) | {"kind": _SCALES[abscissa.kind]}  # type: ignore[return-value]


def read_scale(document: Document | None) -> Any:
    if document is None:
        return None
    kind, origin = {v: k for k, v in _SCALES.items()}[document["kind"]], document["origin"]
    if np.ndim(origin) or np.asarray(origin).dtype.kind not in {"f": "fi"}.get(kind, kind):
        raise ValueError(f"the origin of a scale of {document['kind']}s is {origin!r}")
    if (clock := document.get("clock")) not in (None, "zoned", "naive"):
        raise ValueError(f"the clock of a scale is {clock!r}")
    return Abscissa(kind, origin, clock)
