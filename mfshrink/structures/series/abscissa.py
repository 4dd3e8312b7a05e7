"""The x of a spline: numbers, dates or durations, as floats that lose none of their spacing."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_number, finite_array, first_position, real_array
from mfshrink._devices.device import is_foreign
from mfshrink._frames import column_points, in_memory, is_a, is_frame, is_table, wrapped
from mfshrink._types import Array

_DAY = np.timedelta64(1, "D")
_KINDS = {"M": "dates", "m": "durations", "f": "numbers", "i": "numbers"}
ZONE = r":\d\d(?:\.\d+)? ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"  # at the end of a time as text
_CLOCKS = {"zoned": "in a time zone other than UTC", "naive": "without a time zone"}


def as_points(x: Any) -> Array:
    """Times in any common form become NumPy's, in UTC if they have a zone."""
    x = real_array(x, "x") if is_foreign(x) else column_points(x, "x")
    if getattr(getattr(x, "dtype", None), "tz", None) is not None and hasattr(x.dtype, "unit"):
        x = np.asarray(x, f"datetime64[{x.dtype.unit}]")
    array = np.asanyarray(x)
    if np.ma.isMaskedArray(array) and array.dtype.kind in "Mm":
        array = np.where(array.mask, np.array("NaT", array.dtype), array.data)
    if array.dtype == object and array.size:
        first = next((time for time in array.flat if time is not None), None)
        if hasattr(first, "start_time"):  # pandas periods
            return as_points([period.start_time for period in array.flat]).reshape(array.shape)
        if isinstance(first, datetime.timedelta):
            return array.astype("timedelta64[us]")
        if isinstance(first, datetime.date):
            return np.array([_naive(time) for time in array.flat], "M8[us]").reshape(array.shape)
    if array.dtype.kind == "M" and np.datetime_data(array.dtype)[0] in ("Y", "M"):
        return array.astype("datetime64[D]")
    return array


def _naive(time: Any) -> Any:
    if getattr(time, "tzinfo", None) is None:
        return time if time == time else None  # NumPy cannot read pandas' NaT
    return time.astimezone(datetime.UTC).replace(tzinfo=None)


def clock_of(times: Any) -> str | None:
    """A key of `_CLOCKS`; or None for times that are in UTC, as NumPy's are taken to be."""
    if is_a(times, "xarray", "DataArray"):
        times = times.data
    if is_frame(times) and not is_table(times):
        column = wrapped(in_memory(times))
        times = (column.drop_nulls() if column[:1].null_count() else column)[:1].to_list()
    every = times if isinstance(times, list | tuple) else np.ravel(times)
    time = next((time for time in every if time is not None and time == time), None)
    if time is None or isinstance(time, np.datetime64):
        return None
    if isinstance(time, str):
        return None if re.search(ZONE, time) else "naive"
    if (zone := getattr(time, "tzinfo", None)) is None:
        return "naive"
    offsets = (zone.utcoffset(datetime.datetime(2025, month, 1)) for month in (1, 7))
    return "zoned" if any(offsets) else None


@dataclass(frozen=True)
class Abscissa:
    """How x is turned into floats. Times are counted in days from `origin`.

    Dates have a `clock`, since local times with and without their zone would lie hours apart.
    """

    kind: str
    origin: Any
    clock: str | None = None

    @classmethod
    def of(cls, array: Array, given: Any = ()) -> "tuple[Abscissa, Array]":
        """The scale of a model's x, which was `given` in some form, and x on that scale."""
        if array.ndim != 1 or array.size == 0:
            raise ValueError(f"x must be a non-empty vector, not of shape {array.shape}")
        if (kind := array.dtype.kind) in "Mm":
            scale = cls(kind, array[0], clock_of(given) if kind == "M" else None)
        elif kind == "i" and not np.ma.isMaskedArray(array) and array.min() > 2**53:
            scale = cls("i", array[0])  # such as nanoseconds since 1970, which floats would round
        else:
            scale = cls("f", 0.0)
        return scale, scale.read(array, "x")

    def read(self, x: Any, name: str, given: Any = None) -> Array:
        """A point or a vector of points, as a vector. It may have been `given` in another form."""
        array = np.atleast_1d(as_points(x))
        if array.ndim != 1:
            raise ValueError(f"{name} must be a point or a vector, not of shape {array.shape}")
        if self.kind == "M" and array.dtype.kind == "U":
            array = as_points(array.astype("datetime64"))
        if _KINDS.get(array.dtype.kind, "numbers") != _KINDS[self.kind]:
            raise TypeError(f"{name} must be {_KINDS[self.kind]}, as x is, not {array.dtype}")
        if self.clock and (own := clock_of(x if given is None else given)) and own != self.clock:
            raise TypeError(
                f"{name} has times {_CLOCKS[own]}, but those of the fit were "
                f"{_CLOCKS[self.clock]}: give both with their zone, or both without"
            )
        if self.kind in "Mm":
            if (missing := np.isnat(array)).any():
                raise ValueError(f"{name} has a missing time at index {first_position(missing)}")
            return (array - self.origin) / _DAY
        if self.kind == "i" and array.dtype.kind == "i":
            return (array - self.origin).astype(np.float64)
        points = finite_array(array, name)
        return points - self.origin if self.origin else points

    def length(self, value: Any, name: str) -> float:
        """A positive distance along x: for times, a duration or a number of days."""
        if self.kind in "Mm" and isinstance(value, datetime.timedelta | np.timedelta64):
            duration = np.timedelta64(getattr(value, "asm8", value))  # pandas' keep nanoseconds
            if np.datetime_data(duration.dtype)[0] in ("Y", "M"):
                raise ValueError(f"{name} must have a fixed length: give it in days, not {value}")
            value = float(duration / _DAY)
        return check_number(value, name, 0, strict=True)


def check_extent(start: float, stop: float, name: str) -> None:
    """Refuse a range that is empty, or at whose scale lam could not be held in a float."""
    if not start < stop:
        raise ValueError(f"{name} must hold at least 2 distinct points")
    if not 1e-50 < stop - start < 1e50:
        raise ValueError(f"{name} spans {stop - start:g}: rescale it to between 1e-50 and 1e50")
