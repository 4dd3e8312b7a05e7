"""Fused passes over C-ordered (size, columns) blocks, with one coefficient per column.

A block is read as one flat array, in tiles that hold a whole number of rows. The inner loop over
a tile then vectorises whatever the number of columns.
"""

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.jit import kernel
from mfshrink._threads import map_ranges
from mfshrink._types import Array

_TILE = 256


@kernel
def _tiled(values: Array) -> Array:
    tile = np.empty(max(1, _TILE // values.size) * values.size)
    for i in range(tile.size):
        tile[i] = values[i % values.size]
    return tile


@kernel
def _add_by_column(tile: Array, sums: Array) -> None:
    for i in range(tile.size):
        sums[i % sums.size] += tile[i]


@kernel
def _dots(left: Array, right: Array, sums: Array) -> None:
    partial = _tiled(sums)
    for start in range(0, left.size, partial.size):
        a, b = left[start : start + partial.size], right[start:]
        for i in range(a.size):
            partial[i] += a[i] * b[i]
    _add_by_column(partial, sums)


@kernel
def _combine(target: Array, source: Array, keep: Array, add: Array, squares: Array) -> None:
    keep_tile, add_tile, partial = _tiled(keep), _tiled(add), _tiled(squares)
    for start in range(0, target.size, partial.size):
        a, b = target[start : start + partial.size], source[start:]
        for i in range(a.size):
            value = keep_tile[i] * a[i] + add_tile[i] * b[i]
            a[i] = value
            partial[i] += value * value
    _add_by_column(partial, squares)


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
    map_ranges(lambda a, b: _scale_rows(block[a:b], factors[a:b], out[a:b]), len(out), out.size / 2)
    return out


def finish_gram(
    out: Array, centres: Array, totals: Array, scales: Array, shifts: Array, block: Array
) -> Array:
    """Overwrite `out` with ``scales * (out - outer(centres, totals)) + shifts * block``."""

    def part(a: int, b: int) -> None:
        _finish_gram(out[a:b], centres[a:b], totals, scales[a:b], shifts[a:b], block[a:b])

    map_ranges(part, len(out), out.size / 2)
    return out


def column_dots(left: Array, right: Array) -> Array:
    """The inner product of each column of `left` with the same column of `right`."""

    def part(start: int, stop: int) -> Array:
        sums = np.zeros(left.shape[1])
        _dots(left[start:stop].ravel(), right[start:stop].ravel(), sums)
        return sums

    return np.sum(map_ranges(part, len(left), left.size / 2), axis=0)


def combine(target: Array, keep: Array | float, source: Array, add: Array | float) -> Array:
    """Set ``target = keep * target + add * source`` and return its squared column norms."""
    columns = target.shape[1]
    keeps, adds = np.full(columns, keep, np.float64), np.full(columns, add, np.float64)

    def part(start: int, stop: int) -> Array:
        squares = np.zeros(columns)
        flat = target[start:stop].reshape(-1, copy=False)
        _combine(flat, source[start:stop].ravel(), keeps, adds, squares)
        return squares

    return np.sum(map_ranges(part, len(target), target.size / 2), axis=0)
