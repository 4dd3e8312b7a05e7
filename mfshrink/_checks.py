"""Argument checks that name the argument and the cause."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from mfshrink._devices.block import downloaded
from mfshrink._devices.device import Device, is_foreign, is_sparse_foreign
from mfshrink._frames import array_values, column_name, column_names, frame_values, is_a, is_frame
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges


def real_array(values: Any, name: str, *, durations: bool = False) -> Array:
    """The values as float64, with NaN for missing ones. It may share memory with the input.

    With `durations`, those are allowed, and count in seconds.
    """
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if is_frame(values):
        return frame_values(values, name, durations)
    if is_foreign(values):
        if not (device := Device(values)).is_cpu or is_sparse_foreign(values):
            raise TypeError(
                f"{name} is on {device}, but here it must be a dense array on the CPU: only Ridge, "
                "its filters, Circulant and the functions of operators run on a device"
            )
        return array_values(downloaded(values, name), name, durations)
    if np.ma.isMaskedArray(values):
        return np.where(values.mask, np.nan, array_values(values.data, name, durations))
    if is_a(values, "networkx", "Graph"):
        raise TypeError(
            f"{name} must be a matrix, not a networkx graph: for the adjacency matrix, use "
            "networkx.to_scipy_sparse_array(G, nodelist=nodes), with the nodes in the order of y"
        )
    if is_a(values, "xarray", "DataArray") and is_frame(values.data):  # such as a Categorical
        return frame_values(values.data, name, durations)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers only: {error}") from None
    if array.ndim > 1 and _holds_masks(values, array.ndim):
        return np.array([real_array(part, name, durations=durations) for part in values])
    return array_values(array, name, durations)


def _holds_masks(values: Any, ndim: int) -> bool:
    """Whether it is a list of masked arrays, at any depth. NumPy would stack their data alone."""
    if ndim > 1 and isinstance(values, list | tuple):
        return any(_holds_masks(part, ndim - 1) for part in values)
    return np.ma.isMaskedArray(values)


def first_position(mask: Array) -> int | tuple[int, ...]:
    """The index of the first true entry, for messages."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    return index[0] if len(index) == 1 else index


def describe_position(where: Any, names: Any = None) -> str:
    """An index, with its column if it is in a table that has these `names`."""
    return f"index {where}" + ("" if names is None else f", in {column_name(names, where[1])}")


def _not_finite(name: str, value: float, where: Any, names: Any) -> ValueError:
    # scikit-learn's checks look for "NaN", so spelled.
    place = describe_position(where, names)
    return ValueError(f"{name} must be finite, with no NaN, but holds {value} at {place}")


def all_finite(array: Array) -> bool:
    """Whether there is no NaN or infinity."""
    if array.ndim == 0:
        return bool(np.isfinite(array))
    return all(map_ranges(lambda a, b: np.isfinite(array[a:b]).all(), len(array), array.size / 4))


def finite_array(values: Any, name: str, names: Any = None) -> Array:
    """As `real_array`, refusing NaN and infinity. `names` are those of a plain array's columns."""
    array = real_array(values, name)
    if not all_finite(array):
        where = first_position(~np.isfinite(array))
        raise _not_finite(
            name, array[where], where, column_names(values) if names is None else names
        )
    return array


def check_finite_sparse(array: Any, name: str, names: Any = None) -> None:
    """Refuse complex numbers, NaN and infinity among the stored entries."""
    if not all_finite(real_array(array.data, name)):
        entries = array.tocoo()
        at = np.argmin(np.isfinite(entries.data))
        where = (int(entries.row[at]), int(entries.col[at]))
        raise _not_finite(name, entries.data[at], where, names)


def check_weights(
    weights: Any, shape: tuple[int, ...], name: str = "weights", names: Any = None
) -> Array | None:
    """A flat private copy of non-negative weights of that shape; None stays None."""
    if weights is None:
        return None
    array = finite_array(weights, name, names)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if array.min() < 0:
        where = first_position(array < 0)
        place = describe_position(where, names)
        raise ValueError(f"{name} must not be negative, but hold {array[where]} at {place}")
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
    if is_foreign(value) and value.shape == ():
        value = value.item()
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
