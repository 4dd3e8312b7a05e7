"""Blocks of columns: allocating, slicing and scaling them, with NumPy alone."""

import math
from typing import Any

import numpy as np

from mfshrink._types import Array

EPS = float(np.finfo(float).eps)
CHUNK_ENTRIES = 2**22  # the size of a temporary, where a large product is taken in pieces
CACHED_ENTRIES = 2**16  # the size of a piece that stays in the cache between passes
_CACHE_LINE = 64
_WORTH_ALIGNING = 2**16  # bytes: a smaller array is passed over sooner than it is aligned


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """An array that starts on a cache line, so that a row of 8 doubles never straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...]) -> Array:
    """Zeros that start on a cache line."""
    zeros = aligned_empty(shape)
    zeros.fill(0)
    return zeros


def aligned_copy(array: Array) -> Array:
    """A C-ordered float64 copy that starts on a cache line."""
    copy = aligned_empty(array.shape)
    copy[...] = array
    return copy


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Consecutive slices of at most `step` that cover ``range(start, stop)``."""
    step = max(1, step)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def unit_columns(size: int, positions: Array | slice) -> Array:
    """Some columns of the identity: at these positions, or over one of `spans`."""
    if isinstance(positions, slice):
        return np.eye(size, positions.stop - positions.start, -positions.start)
    units = np.zeros((size, len(positions)))
    units[positions, np.arange(len(positions))] = 1
    return units


def scale_by(block: Array, factors: Array | None) -> Array:
    """The block with each row multiplied by its factor; the same block if there are none."""
    return block if factors is None else block * factors[:, None]


def column_products(left: Array, right: Array) -> Array:
    """The inner product of matching columns, without loading the compiled kernels."""
    return np.einsum("ij,ij->j", left, right)


def column_totals(vector: Array | None, block: Array) -> Array:
    """``vector @ block``, where None stands for ones. BLAS would wake threads that then spin."""
    if vector is None:
        return np.einsum("ij->j", block)
    return np.einsum("i,ij->j", vector, block)


def least_positive(values: Array) -> float:
    """The smallest entry above 0; infinite if there is none."""
    return float(np.where(values > 0, values, np.inf).min(initial=np.inf))


def quotient(top: Array | float, bottom: Array) -> Array:
    """``top / bottom`` in the shape of `bottom`, and 0 wherever that is not positive."""
    return np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0)
