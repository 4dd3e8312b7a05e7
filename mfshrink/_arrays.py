"""Blocks of columns: allocating, slicing and scaling them, with nothing compiled."""

import math
from functools import partial
from typing import Any

import numpy as np

from mfshrink._devices.block import DeviceBlock, beside, to_host
from mfshrink._types import Array
from mfshrink.parallel.passes import copied, copy_into, elementwise, reduce_rows

EPS = float(np.finfo(float).eps)
CHUNK_ENTRIES = 2**22  # the size of a temporary, where a large product is taken in pieces
CACHED_ENTRIES = 2**16  # the size of a piece that stays in the cache between passes
_CACHE_LINE = 64
_WORTH_ALIGNING = 2**16  # bytes: a smaller array is passed over sooner than it is aligned
_NARROW = 32  # columns
_products, _totals = partial(np.einsum, "ij,ij->j"), partial(np.einsum, "ij->j")
_weighted_totals = partial(np.einsum, "ij,i->j")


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
    return copy_into(aligned_empty(shape), 0.0)


def contiguous(block: Array) -> Array:
    """The block in C order, which only the host needs."""
    if type(block) is np.ndarray and not block.flags.c_contiguous:
        return copied(block)
    return block if type(block) is DeviceBlock else np.ascontiguousarray(block)


def zeros_like(block: Array) -> Array:
    """A block of zeros of the same shape, in the same place."""
    return np.zeros_like(block) if type(block) is DeviceBlock else aligned_zeros(block.shape)


def aligned_copy(array: Array) -> Array:
    """A C-ordered float64 copy that starts on a cache line."""
    if type(array) is DeviceBlock:
        return array.copy()
    return copy_into(aligned_empty(array.shape), array)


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
    if factors is None:
        return block
    factors = beside(factors, block)[:, None]
    if type(block) is np.ndarray and len(block) == len(factors):
        return elementwise(np.multiply, block, factors, cost=3)
    return block * factors


def resident_products(left: Array, right: Array) -> Array:
    """The inner product of matching columns, left where the blocks are."""
    if type(left) is not DeviceBlock and type(right) is not DeviceBlock:
        if left.shape != right.shape:
            return _products(left, right)
        return reduce_rows(np.add, _products, left, right, cost=3)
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
    if vector is None:
        return reduce_rows(np.add, _totals, block, cost=3)
    return reduce_rows(np.add, _weighted_totals, block, to_host(vector), cost=3)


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
    return reduce_rows(np.maximum, _peaks, block)


def _peaks(block: Array) -> Array:
    return np.array([max(column.max(), -column.min()) for column in block.T], np.float64)


def least_positive(values: Array) -> float:
    """The smallest entry above 0; infinite if there is none."""
    flat = values.ravel("K") if type(values) is np.ndarray and values.flags.fnc else values
    return float(reduce_rows(np.minimum, _least_positive, flat, cost=5))


def _least_positive(values: Array) -> float:
    return np.where(values > 0, values, np.inf).min() if values.size else np.inf


def quotient(top: Array | float, bottom: Array) -> Array:
    """``top / bottom`` in the shape of `bottom`, and 0 wherever that is not positive."""
    if type(bottom) is DeviceBlock:
        return top / np.where(bottom > 0, bottom, np.inf)
    return elementwise(_divided, bottom, top, cost=5)


def _divided(bottom: Array, top: Array | float) -> Array:
    return np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0)
