"""Blocks of columns: allocating, slicing and scaling them, with nothing compiled."""

import math
from typing import Any

import numpy as np

from mfshrink._devices.block import DeviceBlock, beside, to_host
from mfshrink._types import Array

EPS = float(np.finfo(float).eps)
CHUNK_ENTRIES = 2**22  # the size of a temporary, where a large product is taken in pieces
CACHED_ENTRIES = 2**16  # the size of a piece that stays in the cache between passes
_CACHE_LINE = 64
_WORTH_ALIGNING = 2**16  # bytes: a smaller array is passed over sooner than it is aligned
_NARROW = 32  # columns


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


def contiguous(block: Array) -> Array:
    """The block in C order, which only the host needs."""
    return block if type(block) is DeviceBlock else np.ascontiguousarray(block)


def zeros_like(block: Array) -> Array:
    """A block of zeros of the same shape, in the same place."""
    return np.zeros_like(block) if type(block) is DeviceBlock else aligned_zeros(block.shape)


def aligned_copy(array: Array) -> Array:
    """A C-ordered float64 copy that starts on a cache line."""
    if type(array) is DeviceBlock:
        return array.copy()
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
    """The block with each row multiplied by its factor; the same block if there are none.

    The factors must never change, since a device keeps its copy of them.
    """
    return block if factors is None else block * beside(factors, block)[:, None]


def resident_products(left: Array, right: Array) -> Array:
    """The inner product of matching columns, left where the blocks are."""
    if type(left) is not DeviceBlock and type(right) is not DeviceBlock:
        return np.einsum("ij,ij->j", left, right)
    # CuPy sums down a long, narrow block a hundred times more slowly than it multiplies two.
    if left.shape[1] <= _NARROW:
        return (left.T @ right).diagonal()
    return resident_totals(None, left * right)


def resident_totals(vector: Array | None, block: Array) -> Array:
    """``vector @ block``, where None stands for ones, left where the block is."""
    if type(block) is DeviceBlock:
        ones = np.ones_like(block, shape=block.shape[:1]) if vector is None else vector
        return beside(ones, block) @ block
    # BLAS would wake threads that then spin.
    return np.einsum("ij->j", block) if vector is None else np.einsum("i,ij->j", vector, block)


def column_products(left: Array, right: Array) -> Array:
    """`resident_products`, on the host."""
    return to_host(resident_products(left, right))


def column_totals(vector: Array | None, block: Array) -> Array:
    """`resident_totals`, on the host."""
    return to_host(resident_totals(vector, block))


def column_peaks(block: Array) -> Array:
    """The largest magnitude in each column, on the host."""
    if type(block) is DeviceBlock:
        return to_host(np.abs(block).max(axis=0))
    return np.array([max(column.max(), -column.min()) for column in block.T], np.float64)


def least_positive(values: Array) -> float:
    """The smallest entry above 0; infinite if there is none."""
    return float(np.where(values > 0, values, np.inf).min(initial=np.inf))


def quotient(top: Array | float, bottom: Array) -> Array:
    """``top / bottom`` in the shape of `bottom`, and 0 wherever that is not positive."""
    if type(bottom) is DeviceBlock:
        return top / np.where(bottom > 0, bottom, np.inf)
    return np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0)
