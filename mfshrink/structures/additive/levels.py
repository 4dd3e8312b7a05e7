"""The levels of a factor: the distinct values of a column, or combinations of several."""

import datetime
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from mfshrink._frames import is_a, is_frame, wrapped
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array

_FEW_ROWS = 64  # are looked up one by one sooner than they are grouped


def _is_pandas(column: Any) -> bool:
    return is_a(column, "pandas", "Series", "Index")


def plain_values(column: Any) -> Array:
    """A column as an array whose items are Python's own, with None where one is missing."""
    if is_frame(column) and not _is_pandas(column):
        column = np.array(wrapped(column).to_list(), object)
    elif _is_pandas(column) and not isinstance(column.dtype, np.dtype) and column.hasnans:
        column = np.fromiter(column.array, object)  # as floats, long whole numbers would merge
    array = np.asarray(column)
    if array.dtype.kind in "Mm":
        return array.astype(f"{array.dtype.kind}8[us]").astype(object)
    if array.dtype.kind in "biuU":
        return array
    if array.dtype.kind == "O" and (pandas := sys.modules.get("pandas")) is not None:
        is_missing = pandas.isna(array)
    else:
        is_missing = np.not_equal(array, array)
    return np.where(is_missing, None, array) if is_missing.any() else array  # type: ignore[call-overload]


def _order(value: Any) -> tuple[bool, bool, Any]:
    return value is None, isinstance(value, str), 0 if value is None else value


def _as_filed(value: Any) -> Any:
    """What a text file keeps of a level: not its type, spaces around it, or hidden digits."""
    if isinstance(value, tuple):
        return tuple(map(_as_filed, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return datetime.datetime.combine(value, datetime.time())
    if is_a(value, "pandas", "Period"):
        return value.start_time
    if is_a(value, "pandas", "Timestamp", "Timedelta"):  # as `plain_values` cuts NumPy's
        return value.as_unit("us")
    if isinstance(value, Decimal) and value != value.to_integral_value():
        value = float(value)
    # Beyond this size, a float32 that is written short would pass for another whole number.
    is_single = (
        isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value
    )
    return float(str(np.float32(value))) if is_single else value


def _in_utc(values: Array) -> Array:
    if _kind(next((value for value in values if value is not None), None)) != "zoned times":
        return values
    return np.fromiter((time and time.astimezone(datetime.UTC) for time in values), object)


def _ranks(column: Any) -> Array | None:
    """Numbers in the order of a polars or Arrow column, if NumPy's would lose that or a zone."""
    if is_a(getattr(column, "dtype", None), "polars", "Enum"):
        return column.to_physical().to_numpy()
    if getattr(getattr(column, "type", None), "ordered", False):
        return wrapped(wrapped(column).to_native().combine_chunks().indices).to_numpy()
    return own.rank("dense").to_numpy() if (own := wrapped(column)).dtype.is_temporal() else None


def _factorised(column: Any) -> tuple[Array, Array]:
    """Each row's code, and the distinct values in order. Categories keep their own order."""
    if is_frame(column) and not _is_pandas(column):
        kind = getattr(column, "type", None)
        if is_a(kind, "pyarrow", "DictionaryType") and not column.type.ordered:
            column = column.cast(column.type.value_type)  # `to_numpy` would fill in its nulls
        ranks, column = _ranks(column), wrapped(column)
        if ranks is not None:
            codes, distinct = _factorised(ranks)
            rows = np.empty(len(distinct), np.intp)
            rows[codes] = np.arange(len(codes))
            return codes, plain_values(column[rows].to_native())
        has_nulls = column.null_count() and column.dtype.is_integer()
        column = np.array(column.to_list(), object) if has_nulls else column.to_numpy()
    if (pandas := sys.modules.get("pandas")) is not None:
        codes, distinct = pandas.factorize(column, sort=True)
        distinct = plain_values(distinct)
        if codes.min(initial=0) < 0:
            return np.where(codes < 0, len(distinct), codes), np.append(distinct, [None])  # type: ignore[arg-type]
        return codes, distinct
    if (values := plain_values(column)).dtype != object:
        return np.unique(values, return_inverse=True)[::-1]
    places = {value: place for place, value in enumerate(sorted(set(values), key=_order))}
    return np.fromiter(map(places.get, values), np.intp), np.fromiter(places, object)


@dataclass(frozen=True, eq=False)
class Levels(DropsCaches):
    """`values` has an array for each column, with an entry for each level."""

    values: tuple[Array, ...]
    _caches = ("_places", "_places_as_filed")

    @classmethod
    def of(cls, columns: Sequence[Any]) -> "tuple[Levels, Array]":
        """The levels of these columns in order, and each row's."""
        codes, distinct = _factorised(columns[0])
        values = [distinct]
        for column in columns[1:]:
            own, distinct = _factorised(column)
            codes, pairs = _factorised(codes * len(distinct) + own)
            values = [*(v[pairs // len(distinct)] for v in values), distinct[pairs % len(distinct)]]
        return cls(tuple(values)), codes

    def __len__(self) -> int:
        return len(self.values[0])

    def __getitem__(self, which: Any) -> "Levels":
        return Levels(tuple(values[which] for values in self.values))

    def keys(self) -> list[Any]:
        """Each level as a value, or as a tuple if there are several columns."""
        lists = [values.tolist() for values in self.values]
        return lists[0] if len(lists) == 1 else list(zip(*lists, strict=True))

    def _compared(self) -> list[Any]:
        """The `keys`, with times in UTC: by their own clock, those of a repeated hour are equal."""
        return Levels(tuple(map(_in_utc, self.values))).keys()

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {key: place for place, key in enumerate(self._compared())}

    @cached_property
    def _places_as_filed(self) -> dict[Any, int]:
        """With -1 for a value that several levels would have."""
        places: dict[Any, int] = {}
        for place, key in enumerate(map(_as_filed, self._places)):
            places[key] = -1 if key in places else place
        return places

    def codes(self, columns: Sequence[Any], names: Sequence[Any]) -> Array:
        """The level of each row of these columns, or -1 for one that is not known."""
        if len(columns[0]) <= _FEW_ROWS:
            found, codes = Levels(tuple(map(plain_values, columns))), np.arange(len(columns[0]))
        else:
            found, codes = Levels.of(columns)
        keys = found._compared()
        places = np.array([self._places.get(key, -1) for key in keys], np.intp)
        if (places < 0).any():
            for name, known, given in zip(names, self.values, found.values, strict=True):
                _require_same_kind(name, known, given)
        for at in np.flatnonzero(places < 0).tolist():
            places[at] = self._places_as_filed.get(_as_filed(keys[at]), -1)
        return places[codes]


def _kind(value: Any) -> Any:
    value = value if isinstance(value, str) else _as_filed(value)
    if isinstance(value, datetime.datetime):
        return "times" if value.tzinfo is None else "zoned times"
    kinds: Any = str, Number | np.bool_, datetime.timedelta, object
    return next(kind for kind in kinds if isinstance(value, kind))


def _require_same_kind(name: Any, known: Array, given: Array) -> None:
    """Every level would otherwise count as a new one."""
    ends = ([*values[:2].tolist(), *values[-2:].tolist()] for values in (known, given))
    old, new = ([value for value in own if value is not None] for own in ends)
    spans = {value.freqstr for value in old + new if is_a(value, "pandas", "Period")}
    if old and new and (set(map(_kind, old)).isdisjoint(map(_kind, new)) or len(spans) > 1):
        raise TypeError(
            f"column {name!r} held values such as {old[0]!r} in the fit, but now such as "
            f"{new[0]!r}: convert it"
        )
