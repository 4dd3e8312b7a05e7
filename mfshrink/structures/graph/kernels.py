"""Passes over the edges of a graph held in CSR form, with unsigned indices.

The matrix is ``diag(shifts) + scale * L``, where (Lx)_i is the sum of ``a_ij (x_i - x_j)``. Taking
differences first ignores diagonal entries, and loses no digits when x is smooth.
"""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.arguments import NOTHING, by_width, frozen, row_pieces
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, prefetch, splat, store
from mfshrink._types import Array
from mfshrink.operators.sparse_arrays import stacked
from mfshrink.parallel.threads import side_by_side, threads_for

_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1342543DE82EF95)
_HALF, _ONE = np.uint64(32), np.uint64(1)


@kernel(allocates=False)
def _differences(
    first: int,
    last: int,
    starts: Array,
    indices: Array,
    values: Array,
    scale: float,
    shifts: Array,
    gains: Array,
    subtract: bool,
    is_plain: bool,
    block: Array,
    other: Array,
    out: Array,
    lanes: Any,
) -> None:
    """If `is_plain`, a row's own value counts as 0, so that the matrix need not be square."""
    width = np.uint64(len(lanes))
    for row in range(np.uint64(first), np.uint64(last)):
        total = splat(0.0, lanes)
        own = total if is_plain else load(block, row * width, lanes)
        at, stop = np.uint64(starts[row]), np.uint64(starts[row + _ONE])
        while at < stop:
            step = own - load(block, indices[at] * width, lanes)
            total += values[at] * step if values.size else step
            at += _ONE
        total = scale * total
        if subtract:
            total = load(other, row * width, lanes) - total
            if shifts.size:
                total -= shifts[row] * own
            if gains.size:
                total = own + gains[row] * total
        elif shifts.size:
            total += shifts[row] * load(other, row * width, lanes)
        store(out, row * width, total)


@kernel(forceinline=True)
def _hashed(row: Any, column: Any) -> Any:
    """An arbitrary number below 2^32 that depends on the order of its arguments."""
    return np.int64(((np.uint64(row) * _ODD) ^ (np.uint64(column) * _OTHER_ODD)) >> _HALF)


@kernel(allocates=False)
def _survey(
    first: int, last: int, starts: Array, indices: Array, values: Array, sums: Array, sizes: Array
) -> tuple[float, float, float, float, float]:
    least, most, weakest, lopsided, band = np.inf, -np.inf, np.inf, 0.0, np.int64(0)
    for row in range(first, last):
        total = size = 0.0
        for at in range(starts[row], starts[row + 1]):
            column, value = np.int64(indices[at]), values[at]
            lopsided += value * (_hashed(row, column) - _hashed(column, row))
            if column != row:
                total += value
                size += abs(value)
                least, most = min(least, value), max(most, value)
                if value != 0:
                    weakest, band = min(weakest, abs(value)), max(band, column - row)
        sums[row], sizes[row] = total, size
    return least, most, weakest, lopsided / 2.0**32, float(band)


@kernel(allocates=False)
def _traverse(
    starts: Array, indices: Array, values: Array, order: Array, bounds: Array, seen: Array
) -> tuple[int, int, int]:
    tail = count = depth = band = 0
    for root in range(seen.size):
        if seen[root]:
            continue
        bounds[count], order[tail], seen[root] = tail, root, True
        head, level, level_end = tail, 0, tail + 1
        count, tail = count + 1, tail + 1
        while head < tail:
            if head == level_end:
                level, level_end = level + 1, tail
            row = order[head]
            prefetch(starts, order[min(head + 16, tail - 1)])
            ahead = order[min(head + 8, tail - 1)]
            prefetch(indices, starts[ahead])
            prefetch(indices, starts[ahead + _ONE])
            for at in range(starts[row], starts[row + _ONE]):
                column = indices[at]
                is_edge = values[at] != 0 if values.size else True
                order[tail] = column
                tail += is_edge & (not seen[column])
                seen[column] |= is_edge
            band = max(band, tail - 1 - head)
            head += 1
        depth = max(depth, level)
    bounds[count] = tail
    return count, depth, band


@kernel(allocates=False)
def _strongest(
    first: int, last: int, starts: Array, indices: Array, values: Array, sizes: Array, nodes: Array
) -> None:
    for row in range(first, last):
        size, node = 0.0, np.int64(row)
        for at in range(starts[row], starts[row + 1]):
            if abs(values[at]) > size and indices[at] != row:
                size, node = abs(values[at]), np.int64(indices[at])
        sizes[row], nodes[row] = size, node


@kernel(allocates=False)
def _strong(
    starts: Array, indices: Array, values: Array, least: Array, first: int, kept: Array, ends: Array
) -> None:
    count, last = 0, first + ends.size - 1
    for row in range(first, last):
        for at in range(starts[row], starts[row + 1]):
            column = indices[at]
            kept[count] = column
            count += (abs(values[at]) > max(least[row], least[column])) & (column != row)
        ends[row - first + 1] = count


@kernel(fastmath={"reassoc", "contract"})
def band_inverse_diagonal(factor: Array) -> Array:
    """The diagonal of (LL')^-1, where ``factor[i, k]`` is L[i + k, i] (Takahashi's recurrence)."""
    size, width = factor.shape
    window, column, diagonal = np.zeros((width, width)), np.zeros(width), np.empty(size)
    for row in range(size - 1, -1, -1):
        # Entry (i, j) of the inverse lives at (i % width, j % width) while it is needed.
        here = row % width
        for k in range(width):
            column[(here + k) % width] = (
                factor[row, k] / factor[row, 0] if 0 < k < size - row else 0
            )
        own = 1 / factor[row, 0] ** 2
        for i in range(width):
            if i != here:
                total = 0.0
                for j in range(width):
                    total -= window[i, j] * column[j]
                window[i, here] = window[here, i] = total
                own -= total * column[i]
        window[here, here] = diagonal[row] = own
    return diagonal


def _unsigned(indices: Array) -> Array:
    return frozen(indices.astype(np.int32, copy=False).view(np.uint32))


class Edges:
    """A float64 CSR matrix with fewer than 2^31 entries, in the form that the kernels read.

    Passes are quicker if told the `span` of the values off the diagonal: equal ones are not read.
    """

    def __init__(self, matrix: Any, span: tuple[float, float] = (-np.inf, np.inf)) -> None:
        self.size, self.entries = matrix.shape[0], matrix.nnz
        self._arrays = _unsigned(matrix.indptr), _unsigned(matrix.indices), frozen(matrix.data)
        self._bare = (*self._arrays[:2], NOTHING)
        self._span = span
        self._pieces: dict[int, list[slice]] = {}

    def _on_threads(self, function: Any, width: int, *arguments: Any) -> list[Any]:
        """Run a kernel on groups of rows that hold equal work."""
        if (count := threads_for((self.entries + 2 * self.size) * (1.5 + width / 2))) == 1:
            return [function(0, self.size, *arguments)]
        if count not in self._pieces:
            self._pieces[count] = row_pieces(self._arrays[0], count)
        pieces = self._pieces[count]
        return side_by_side([partial(function, s.start, s.stop, *arguments) for s in pieces])

    def _run(
        self, scale: float, shifts: Array, gains: Array, subtract: bool, block: Array, other: Array
    ) -> Array:
        least, most = self._span
        arrays, scale = (self._bare, scale * most) if least == most else (self._arrays, scale)
        terms = float(scale), frozen(shifts), frozen(gains), subtract, False

        def group(lanes: tuple[int, ...], block: Array, other: Array) -> tuple[Array]:
            out = aligned_empty(block.shape)
            self._on_threads(_differences, len(lanes), *arrays, *terms, block, other, out, lanes)
            return (out,)

        return by_width(group, block, other)[0]

    def differences(
        self, block: Array, scale: float, shifts: Array = NOTHING, other: Array | None = None
    ) -> Array:
        """``scale * L @ block + shifts * other``, where `other` is by default the block."""
        return self._run(scale, shifts, NOTHING, False, block, block if other is None else other)

    def residual(
        self, rhs: Array, block: Array, scale: float, shifts: Array, gains: Array = NOTHING
    ) -> Array:
        """The residual r of a block; or, given `gains`, the Jacobi step ``block + gains * r``."""
        return self._run(scale, shifts, gains, True, block, rhs)

    def product(self, block: Array, onto: Array | None = None) -> Array:
        """The plain product with a block, added to `onto`, which may be overwritten."""

        def group(lanes: tuple[int, ...], block: Array, *given: Array) -> tuple[Array]:
            out = given[0] if given else aligned_empty((self.size, len(lanes)))
            terms = *self._arrays, 1.0 if given else -1.0, NOTHING, NOTHING, bool(given), True
            self._on_threads(_differences, len(lanes), *terms, block, out, out, lanes)
            return (out,)

        return by_width(group, block, *([] if onto is None else [onto]))[0]

    def survey(self) -> tuple[Array, Array, Array]:
        """Off the diagonal: the row sums, those of the magnitudes, and a table with one row per
        thread of least, most, least nonzero magnitude, a checksum of asymmetry, and bandwidth.
        """
        sums, sizes = np.empty((2, self.size))
        return sums, sizes, np.array(self._on_threads(_survey, 2, *self._arrays, sums, sizes))

    def traverse(self) -> tuple[Array, Array, int, int]:
        """Breadth-first order, where each component starts in it, its depth and its bandwidth."""
        order, bounds = np.empty(self.size + 1, np.uint32), np.empty(self.size + 1, np.int32)
        may_hold_zeros = self._span[0] <= 0 <= self._span[1]
        arrays = self._arrays if may_hold_zeros else self._bare
        count, depth, band = _traverse(*arrays, order, bounds, np.zeros(self.size, bool))
        return order[:-1].view(np.int32), bounds[: count + 1].copy(), depth, band

    def strongest(self) -> tuple[Array, Array]:
        """The largest magnitude off the diagonal in each row, and its column (or the row)."""
        sizes, nodes = np.empty(self.size), np.empty(self.size, np.int64)
        self._on_threads(_strongest, 4, *self._arrays, sizes, nodes)
        return sizes, nodes

    def strong(self, least: Array) -> Any:
        """Ones at the edges whose magnitude exceeds `least` at both ends, as a CSR array."""

        def of_rows(first: int, last: int, starts: Array, *arrays: Array) -> Any:
            kept = np.empty(int(starts[last] - starts[first]) + 1, np.int32)
            ends = np.zeros(last - first + 1, np.int32)
            _strong(starts, *arrays, first, kept, ends)
            parts = np.ones(ends[-1]), kept[: ends[-1]], ends
            return sp.csr_array(parts, (last - first, self.size))

        return stacked(self._on_threads(of_rows, 6, *self._arrays, least))
