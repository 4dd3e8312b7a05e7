"""The real FFT of one long vector as many short ones, which threads can share.

The four-step method (Bailey, 1990). With n = rows * columns and x laid out row by row, transform
down the columns, multiply entry (k, j) by w^(kj), and transform along the rows. Entry (k, j) is
then wave ``k + rows * j``. Only half the rows are needed, since the others mirror them.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.fft

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_SHORTEST = 2**20  # a shorter vector stays in the cache, and is transformed sooner as a whole
_TILE = 32  # rows or columns that are transformed together


def rows_for(length: int) -> int | None:
    """The factor of a length that is nearest below its root, if the length is worth splitting."""
    factors = range(math.isqrt(length), 2 * _TILE, -1) if length >= _SHORTEST else ()
    return next((rows for rows in factors if length % rows == 0), None)


def _by_tiles(task: Callable[[slice], None], count: int, length: int) -> None:
    tiles = spans(count, _TILE)
    map_ranges(lambda first, last: [*map(task, tiles[first:last])], len(tiles), 20 * length)


def _twiddler(length: int, columns: int, sign: int) -> Callable[[Array, slice], None]:
    """Multiplies a tile of rows by its powers of w, as two factors that need few exponentials."""
    angles = sign * 2j * np.pi / length * np.arange(columns)
    within = np.exp(np.arange(_TILE)[:, None] * angles)

    def twiddle(tile: Array, own: slice) -> None:
        tile *= within[: len(tile)]
        tile *= np.exp(own.start * angles)

    return twiddle


def _mirrors(own: slice, rows: int) -> tuple[slice, slice]:
    """The part of a tile whose rows k have a row ``rows - k`` apart, and those rows, ascending."""
    first = max(own.start, 1)
    last = max(first, min(own.stop, (rows + 1) // 2))
    return slice(first - own.start, last - own.start), slice(rows - last + 1, rows - first + 1)


def rfft(x: Array, rows: int) -> Array:
    """``scipy.fft.rfft(x)``, for a length that `rows` divides."""
    table = x.reshape(rows, -1)
    columns, twiddle = table.shape[1], _twiddler(len(x), table.shape[1], -1)
    half, count = np.empty((rows // 2 + 1, columns), complex), columns // 2 + 1
    waves = np.empty((count, rows), complex)

    def down(own: slice) -> None:
        half[:, own] = scipy.fft.rfft(table[:, own].copy(), axis=0)

    def along(own: slice) -> None:
        twiddle(half[own], own)
        tile, (some, mirrored) = scipy.fft.fft(half[own], overwrite_x=True), _mirrors(own, rows)
        waves[:, own] = tile[:, :count].T
        np.conjugate(tile[some][::-1, ::-1][:, :count].T, out=waves[:, mirrored])

    _by_tiles(down, columns, len(x))
    _by_tiles(along, len(half), len(x))
    return waves.ravel()[: len(x) // 2 + 1]


def irfft(waves: Array, length: int, rows: int) -> Array:
    """``scipy.fft.irfft(waves, length)``, for a length that `rows` divides."""
    columns = length // rows
    whole, twiddle = columns // 2, _twiddler(length, columns, 1)
    known, rest = waves[: whole * rows].reshape(whole, rows), waves[whole * rows :]
    half, table = np.empty((rows // 2 + 1, columns), complex), np.empty((rows, columns))

    def along(own: slice) -> None:
        tile, (some, mirrored) = half[own], _mirrors(own, rows)
        tile[:, :whole] = known[:, own].T
        if columns % 2:
            tile[:, whole] = rest[own]
        np.conjugate(known[:, mirrored].T, out=tile[some][::-1, ::-1][:, :whole])
        if own.start == 0:  # the first row mirrors itself, and so does a middle one
            tile[0, ::-1][:whole] = waves[rows::rows].conj()
        if 2 * (own.stop - 1) == rows:
            tile[-1, ::-1][:whole] = tile[-1, :whole].conj()
        tile[...] = scipy.fft.ifft(tile, overwrite_x=True)
        twiddle(tile, own)

    def down(own: slice) -> None:
        table[:, own] = scipy.fft.irfft(half[:, own].copy(), rows, axis=0)

    _by_tiles(along, len(half), length)
    _by_tiles(down, columns, length)
    return table.ravel()
