"""Fused passes over C-ordered (size, columns) blocks, with one coefficient per column.

A block is read as one flat array, in tiles that hold a whole number of rows. The inner loop over
a tile then vectorises whatever the number of columns.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, aligned_empty
from mfshrink._kernels.jit import kernel
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_TILE = 256


@kernel
def tiled(values: Array) -> Array:
    """One value per column, repeated to fill a tile."""
    tile = np.empty(max(1, _TILE // values.size) * values.size)
    for start in range(0, tile.size, values.size):
        for column in range(values.size):
            tile[start + column] = values[column]
    return tile


@kernel
def by_column(tile: Array, columns: int) -> Array:
    """The sums of a tile's columns."""
    sums = np.zeros(columns)
    for start in range(0, tile.size, columns):
        for column in range(columns):
            sums[column] += tile[start + column]
    return sums


@kernel
def _dots(left: Array, right: Array, columns: int) -> Array:
    partial = tiled(np.zeros(columns))
    for start in range(0, left.size, partial.size):
        a, b = left[start : start + partial.size], right[start:]
        for i in range(a.size):
            partial[i] += a[i] * b[i]
    return by_column(partial, columns)


@kernel
def _combine(target: Array, source: Array, factors: Array) -> Array:
    keep, add = tiled(factors[0]), tiled(factors[1])
    partial = np.zeros(keep.size)
    for start in range(0, target.size, partial.size):
        a, b = target[start : start + partial.size], source[start:]
        for i in range(a.size):
            value = keep[i] * a[i] + add[i] * b[i]
            a[i] = value
            partial[i] += value * value
    return by_column(partial, factors.shape[1])


@kernel
def _scale_rows(block: Array, factors: Array, out: Array) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            out[row, column] = factors[row] * block[row, column]


@kernel
def _finish_gram(
    out: Array, centres: Array, totals: Array, scales: Array, shifts: Array, block: Array
) -> None:
    for row in range(out.shape[0]):
        centre, scale, shift = centres[row], scales[row], shifts[row]
        for column in range(out.shape[1]):
            centred = out[row, column] - centre * totals[column]
            out[row, column] = scale * centred + shift * block[row, column]


def scale_rows(block: Array, factors: Array) -> Array:
    """``factors[:, None] * block``, which NumPy does slowly for narrow blocks."""
    out = aligned_empty(block.shape)
    map_ranges(lambda a, b: _scale_rows(block[a:b], factors[a:b], out[a:b]), len(out), 2 * out.size)
    return out


def finish_gram(
    out: Array, centres: Array, totals: Array, scales: Array, shifts: Array, block: Array
) -> Array:
    """Overwrite `out` with ``scales * (out - outer(centres, totals)) + shifts * block``."""

    def part(a: int, b: int) -> None:
        _finish_gram(out[a:b], centres[a:b], totals, scales[a:b], shifts[a:b], block[a:b])

    map_ranges(part, len(out), 2 * out.size)
    return out


def _summed(part: Callable[[int, int], Array], block: Array) -> Array:
    """The sum of ``part(start, stop)`` over groups of the block's rows, side by side."""
    if block.size <= CACHED_ENTRIES:
        return part(0, len(block))
    return reduce(np.add, map_ranges(part, len(block), 2 * block.size))


def column_dots(left: Array, right: Array) -> Array:
    """The inner product of each column of `left` with the same column of `right`."""
    columns = left.shape[1]
    return _summed(lambda a, b: _dots(left[a:b].ravel(), right[a:b].ravel(), columns), left)


def combine(target: Array, keep: Array | float, source: Array, add: Array | float) -> Array:
    """Set ``target = keep * target + add * source`` and return its squared column norms."""
    factors = np.empty((2, target.shape[1]))
    factors[0], factors[1] = keep, add

    def part(start: int, stop: int) -> Array:
        flat = target[start:stop].reshape(-1, copy=False)
        return _combine(flat, source[start:stop].ravel(), factors)

    return _summed(part, target)
