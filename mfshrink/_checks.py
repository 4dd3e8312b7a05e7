"""Argument checks that name the argument and the cause."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from mfshrink._threads import map_ranges
from mfshrink._types import Array


def real_array(values: Any, name: str) -> Array:
    """The values as float64, with NaN under any mask. It may share memory with the input."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if np.iscomplexobj(values):
        raise TypeError(f"{name} must be real, not complex")
    try:
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers only: {error}") from None


def first_position(mask: Array) -> int | tuple[int, ...]:
    """The index of the first true entry, for messages."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    return index[0] if len(index) == 1 else index


def _not_finite(name: str, value: float, where: Any) -> ValueError:
    # scikit-learn's checks look for "NaN", so spelled.
    return ValueError(f"{name} must be finite, with no NaN, but holds {value} at index {where}")


def all_finite(array: Array) -> bool:
    """Whether there is no NaN or infinity."""
    if array.ndim == 0:
        return bool(np.isfinite(array))
    return all(map_ranges(lambda a, b: np.isfinite(array[a:b]).all(), len(array), array.size / 4))


def finite_array(values: Any, name: str) -> Array:
    """As `real_array`, refusing NaN and infinity."""
    array = real_array(values, name)
    if not all_finite(array):
        where = first_position(~np.isfinite(array))
        raise _not_finite(name, array[where], where)
    return array


def check_finite_sparse(array: Any, name: str) -> None:
    """Refuse complex numbers, NaN and infinity among the stored entries."""
    if not all_finite(real_array(array.data, name)):
        entries = array.tocoo()
        at = np.argmin(np.isfinite(entries.data))
        where = (int(entries.row[at]), int(entries.col[at]))
        raise _not_finite(name, entries.data[at], where)


def check_weights(weights: Any, shape: tuple[int, ...], name: str = "weights") -> Array | None:
    """A flat private copy of non-negative weights of that shape; None stays None."""
    if weights is None:
        return None
    array = finite_array(weights, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if array.min() < 0:
        where = first_position(array < 0)
        raise ValueError(f"{name} must not be negative, but hold {array[where]} at index {where}")
    if not array.any():
        raise ValueError(f"{name} are all zero: at least one must be positive")
    return array.flatten()


def check_integer(value: Any, name: str, low: int = 1, high: int | None = None) -> int:
    """An integer from `low` to `high` inclusive."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return int(value)


def check_number(
    value: Any, name: str, low: float = -np.inf, high: float = np.inf, *, strict: bool = False
) -> float:
    """A real number between `low` and `high`, which are themselves refused if `strict`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (low < number < high if strict else low <= number <= high):
        bounds = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise ValueError(f"{name} must lie in {bounds}, not {value}")
    return number


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """One of the given strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_shape(shape: Any) -> tuple[int, ...]:
    """A length, or up to 3 lengths, as a tuple."""
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    if not 1 <= len(lengths) <= 3:
        raise ValueError(f"shape must have 1 to 3 axes, not {len(lengths)}")
    return tuple(check_integer(length, "each length in shape") for length in lengths)
