"""Allocation of the blocks that kernels work on."""

import math
from typing import Any

import numpy as np

from mfshrink._types import Array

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


def aligned_copy(array: Array) -> Array:
    """A C-ordered float64 copy that starts on a cache line."""
    copy = aligned_empty(array.shape)
    copy[...] = array
    return copy


def spans(size: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover ``range(size)``."""
    step = max(1, step)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
