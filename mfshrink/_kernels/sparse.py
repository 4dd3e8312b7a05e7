"""Row-by-row products of a CSR matrix with a block whose rows are SIMD vectors.

Each row of the matrix is read once, for both a product and its transpose. Indices are unsigned,
which spares numba its test for negative ones, and empty `values` stand for all ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty, aligned_zeros
from mfshrink._kernels.arguments import NOTHING, by_width, frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, prefetch, read_ahead, splat, store
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_PREFETCH_ABOVE = 2**20  # a larger block is read from memory, so its rows are asked for early
_ROWS_AHEAD = 4
_ONE, _TWO, _THREE = np.uint64(1), np.uint64(2), np.uint64(3)


@kernel(inline="always")
def _row_times(
    start: Any, stop: Any, indices: Array, values: Array, block: Array, lanes: Any
) -> Any:
    """Two running sums hide the latency of an addition."""
    width = np.uint64(len(lanes))
    even, odd, at = splat(0.0, lanes), splat(0.0, lanes), start
    if values.size:
        while at + _THREE < stop:
            read_ahead(values, at)
            read_ahead(indices, at)
            first = values[at] * load(block, indices[at] * width, lanes)
            second = values[at + _ONE] * load(block, indices[at + _ONE] * width, lanes)
            first += values[at + _TWO] * load(block, indices[at + _TWO] * width, lanes)
            second += values[at + _THREE] * load(block, indices[at + _THREE] * width, lanes)
            even, odd, at = even + first, odd + second, at + _TWO + _TWO
        while at < stop:
            even += values[at] * load(block, indices[at] * width, lanes)
            at += _ONE
    else:
        while at + _ONE < stop:
            even += load(block, indices[at] * width, lanes)
            odd += load(block, indices[at + _ONE] * width, lanes)
            at += _TWO
        if at < stop:
            even += load(block, indices[at] * width, lanes)
    return even + odd


@kernel(inline="always")
def _add_row(
    start: Any, stop: Any, indices: Array, values: Array, factor: Any, out: Array, lanes: Any
) -> None:
    width = np.uint64(len(lanes))
    if values.size:
        for at in range(start, stop):
            place = indices[at] * width
            store(out, place, load(out, place, lanes) + values[at] * factor)
    else:
        for at in range(start, stop):
            place = indices[at] * width
            store(out, place, load(out, place, lanes) + factor)


@kernel(allocates=False)
def _gram(
    starts: Array,
    indices: Array,
    values: Array,
    weights: Array,
    left: Array,
    offsets: Array,
    block: Array,
    out: Array,
    totals: Array,
    lanes: Any,
) -> None:
    offset, total = load(offsets, 0, lanes), splat(0.0, lanes)
    width, is_uncached = np.uint64(len(lanes)), block.size > _PREFETCH_ABOVE
    for row in range(starts.size - 1):
        start, stop = starts[row], starts[row + 1]
        if is_uncached and row + _ROWS_AHEAD + 1 < starts.size:
            for at in range(starts[row + _ROWS_AHEAD], starts[row + _ROWS_AHEAD + 1]):
                prefetch(block, indices[at] * width)
                prefetch(out, indices[at] * width)
        share = left[row] if left.size else 1.0
        product = _row_times(start, stop, indices, values, block, lanes) - share * offset
        if weights.size:
            product = product * weights[row]
        total += share * product
        _add_row(start, stop, indices, values, product, out, lanes)
    store(totals, 0, total)


@kernel(allocates=False)
def _relax(
    starts: Array,
    indices: Array,
    values: Array,
    inverse_diagonal: Array,
    rhs: Array,
    block: Array,
    solution: Array,
    out: Array,
    lanes: Any,
) -> None:
    for row in range(starts.size - 1):
        start, stop = starts[row], starts[row + 1]
        coupled = _row_times(start, stop, indices, values, block, lanes)
        relaxed = (load(rhs, row * len(lanes), lanes) - coupled) * inverse_diagonal[row]
        store(solution, row * len(lanes), relaxed)
        _add_row(start, stop, indices, values, relaxed, out, lanes)


@kernel(allocates=False)
def _moments(
    starts: Array, indices: Array, values: Array, weights: Array, out: Array, last_row: Array
) -> bool:
    repeated = False
    for row in range(starts.size - 1):
        weight = weights[row] if weights.size else 1.0
        for at in range(starts[row], starts[row + 1]):
            if values.size:
                read_ahead(values, at)
            column, value = indices[at], values[at] if values.size else 1.0
            out[column, 0] += weight * value
            out[column, 1] += weight * value * value
            repeated |= last_row[column] == row
            last_row[column] = row
    return repeated


def _rows_of(vector: Array | None, rows: slice) -> Array:
    return NOTHING if vector is None else frozen(vector[rows])


def _added(parts: list[Any]) -> Any:
    for part in parts[1:]:
        for total, array in zip(parts[0], part, strict=True):
            total += array
    return parts[0]


class Rows:
    """A float64 CSR matrix X in the form that the kernels read."""

    def __init__(self, matrix: Any) -> None:
        self.columns = matrix.shape[1]
        self._cuts: dict[tuple[int, int], list[int]] = {}
        self.starts = matrix.indptr.astype(np.uint64)
        indices, values = matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
        narrowest = np.min_scalar_type(max(self.columns, 256))
        is_as_wide = narrowest.itemsize == indices.itemsize
        self.indices = frozen(indices.view(narrowest) if is_as_wide else indices.astype(narrowest))
        all_ones = (values[:64] == 1).all() and (values == 1).all()
        self.values = NOTHING if all_ones else frozen(values)

    def _on_threads(self, task: Callable[..., Any], width: int) -> Any:
        """Sum ``task(rows, arrays)`` over groups of rows with equal numbers of entries."""
        entries = int(self.starts[-1]) + 1

        def part(first: int, last: int) -> Any:
            if (first, last) not in self._cuts:
                ends = np.array([first, last], np.uint64)
                self._cuts[first, last] = np.searchsorted(self.starts[:-1], ends).tolist()
            low, high = self._cuts[first, last]
            return task(slice(low, high), (self.starts[low : high + 1], self.indices, self.values))

        # Each thread fills an output of its own, which must not outweigh its share of the work.
        pieces = entries / (2 * self.columns)
        return _added(map_ranges(part, entries, min(entries * (1 + width / 2), 2e5 * pieces)))

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        """X'T and left'T, for ``T = weights * (X @ block - outer(left, offsets))``."""

        def group(lanes: tuple[int, ...], block: Array, offsets: Array) -> Any:
            def task(rows: slice, arrays: tuple[Array, ...]) -> Any:
                out, totals = aligned_zeros((self.columns, len(lanes))), np.empty(len(lanes))
                by_row = _rows_of(weights, rows), _rows_of(left, rows)
                _gram(*arrays, *by_row, offsets, block, out, totals, lanes)
                return out, totals

            return self._on_threads(task, len(lanes))

        return by_width(group, block, offsets[None, :])

    def relax(self, rhs: Array, block: Array, inverse_diagonal: Array) -> tuple[Array, ...]:
        """Z and X'Z, for ``Z = inverse_diagonal * (rhs - X @ block)``."""

        def group(lanes: tuple[int, ...], rhs: Array, block: Array) -> Any:
            solution = aligned_empty(rhs.shape)

            def task(rows: slice, arrays: tuple[Array, ...]) -> Any:
                out = aligned_zeros((self.columns, len(lanes)))
                _relax(
                    *arrays, inverse_diagonal[rows], rhs[rows], block, solution[rows], out, lanes
                )
                return (out,)

            return solution, *self._on_threads(task, len(lanes))

        return by_width(group, rhs, block)

    def moments(self, weights: Array | None) -> tuple[Array, Array, bool]:
        """Weighted column sums and sums of squares, and whether any row repeats a column."""

        def task(rows: slice, arrays: tuple[Array, ...]) -> Any:
            out, last_row = np.zeros((self.columns, 2)), np.full(self.columns, -1)
            return out, np.array([_moments(*arrays, _rows_of(weights, rows), out, last_row)])

        out, repeated = self._on_threads(task, 2)
        return out[:, 0].copy(), out[:, 1].copy(), bool(repeated[0])
