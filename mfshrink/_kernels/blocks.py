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


@kernel(allocates=False)
def _dots(left: Array, right: Array, partial: Array, sums: Array) -> None:
    for start in range(0, left.size, partial.size):
        first = np.uint64(start)
        for i in range(np.uint64(min(partial.size, left.size - start))):
            partial[i] += left[first + i] * right[first + i]
    for start in range(0, partial.size, sums.size):
        for column in range(sums.size):
            sums[column] += partial[start + column]


@kernel(allocates=False)
def _combine(target: Array, source: Array, tiles: Array, sums: Array) -> None:
    """The rows of `tiles` are for the two factors, which they start with, and for partial sums."""
    size, columns = tiles.shape[1], sums.size
    for start in range(columns, size, columns):
        for column in range(columns):
            tiles[0, start + column], tiles[1, start + column] = tiles[0, column], tiles[1, column]
    for start in range(0, target.size, size):
        first = np.uint64(start)
        for i in range(np.uint64(min(size, target.size - start))):
            value = tiles[0, i] * target[first + i] + tiles[1, i] * source[first + i]
            target[first + i] = value
            tiles[2, i] += value * value
    for start in range(0, size, columns):
        for column in range(columns):
            sums[column] += tiles[2, start + column]


@kernel(allocates=False)
def _scale_rows(block: Array, factors: Array, out: Array) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            out[row, column] = factors[row] * block[row, column]


@kernel(allocates=False)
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


def _tile_size(columns: int) -> int:
    return max(1, _TILE // columns) * columns


def column_dots(left: Array, right: Array) -> Array:
    """The inner product of each column of `left` with the same column of `right`."""

    def part(start: int, stop: int) -> Array:
        partial, sums = np.zeros(_tile_size(left.shape[1])), np.zeros(left.shape[1])
        _dots(left[start:stop].ravel(), right[start:stop].ravel(), partial, sums)
        return sums

    return _summed(part, left)


def combine(target: Array, keep: Array | float, source: Array, add: Array | float) -> Array:
    """Set ``target = keep * target + add * source`` and return its squared column norms."""
    columns = target.shape[1]

    def part(start: int, stop: int) -> Array:
        tiles, sums = np.zeros((3, _tile_size(columns))), np.zeros(columns)
        tiles[0, :columns], tiles[1, :columns] = keep, add
        _combine(
            target[start:stop].reshape(-1, copy=False), source[start:stop].ravel(), tiles, sums
        )
        return sums

    return _summed(part, target)
