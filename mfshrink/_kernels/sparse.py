"""Row-by-row products of a CSR matrix with a block whose rows are SIMD vectors.

Each row of the matrix is read once, for both a product and its transpose. Indices are unsigned,
which spares numba its test for negative ones, and empty `values` stand for all ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty, aligned_zeros, scale_by
from mfshrink._kernels.arguments import NOTHING, by_width, frozen, row_pieces
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.patience import kernels_repay
from mfshrink._kernels.scatter import Scatter
from mfshrink._kernels.simd import load, prefetch, read_ahead, splat, store
from mfshrink._types import Array
from mfshrink.parallel.passes import added, copied, reduce_rows
from mfshrink.parallel.threads import side_by_side, threads_for

_PREFETCH_ABOVE = 2**20  # a larger block is read from memory, so its rows are asked for early
_ROWS_AHEAD = 4
_ONE, _TWO, _THREE = np.uint64(1), np.uint64(2), np.uint64(3)


@kernel(forceinline=True)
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


@kernel(forceinline=True)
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
    targets: Array,
    out: Array,
    kept: Array,
    totals: Array,
    lanes: Any,
) -> None:
    """Each entry adds to the row of `out` that `targets` names. T goes to `kept`, if given."""
    offset, total = load(offsets, 0, lanes), splat(0.0, lanes)
    width, is_uncached = np.uint64(len(lanes)), block.size > _PREFETCH_ABOVE
    for row in range(starts.size - 1):
        start, stop = starts[row], starts[row + 1]
        if is_uncached and row + _ROWS_AHEAD + 1 < starts.size:
            for at in range(starts[row + _ROWS_AHEAD], starts[row + _ROWS_AHEAD + 1]):
                prefetch(block, indices[at] * width)
                prefetch(out, targets[at] * width)
        share = left[row] if left.size else 1.0
        product = _row_times(start, stop, indices, values, block, lanes) - share * offset
        if weights.size:
            product = product * weights[row]
        total += share * product
        if kept.size:
            store(kept, row * len(lanes), product)
        _add_row(start, stop, targets, values, product, out, lanes)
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


class Rows:
    """A float64 CSR matrix X in the form that the kernels read."""

    def __init__(self, matrix: Any) -> None:
        self.columns, self.entries, self._matrix = matrix.shape[1], matrix.nnz, matrix
        self._cuts: dict[int, list[slice]] = {}
        self._plans: dict[int, Scatter] = {}
        self.starts = copied(matrix.indptr, np.uint64)
        indices, values = matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
        narrowest = np.min_scalar_type(max(self.columns, 256))
        is_as_wide = narrowest.itemsize == indices.itemsize
        self.indices = frozen(indices.view(narrowest) if is_as_wide else copied(indices, narrowest))
        all_ones = _all_ones(values[:64]) and reduce_rows(np.logical_and, _all_ones, values)
        self.values = NOTHING if all_ones else frozen(values)

    def _pieces(self, count: int) -> list[slice]:
        if count not in self._cuts:
            self._cuts[count] = row_pieces(self.starts, count)
        return self._cuts[count]

    def _arrays(self, rows: slice) -> tuple[Array, ...]:
        return self.starts[rows.start : rows.stop + 1], self.indices, self.values

    def _work(self, width: int) -> float:
        return (self.entries + 2 * len(self.starts)) * (2 + width / 2)

    def _most_outputs(self, width: int) -> float:
        """How many threads can each fill a whole output, for about a seventh more work."""
        return self.entries / (self.columns * (2 + 2 * width))

    def _summed(self, task: Callable[[slice], tuple[Array, ...]], width: int) -> Any:
        """The sums of ``task(rows)`` over groups of rows with equal numbers of entries."""
        pieces = self._pieces(threads_for(self._work(width), self._most_outputs(width)))
        if len(pieces) == 1:
            return task(pieces[0])
        parts = side_by_side([partial(task, rows) for rows in pieces])
        return [added(first, others) for first, *others in zip(*parts, strict=True)]

    def _plan(self, width: int) -> Scatter | None:
        """The plan for more threads than can each fill an output, if there are so many."""
        # Making a plan takes a count of each column for each thread.
        count = threads_for(self._work(4), 2 * self.entries / self.columns)
        if count <= max(1, self._most_outputs(width)):
            return None
        if count not in self._plans:
            arrays = self.starts, self.indices, self.values
            self._plans[count] = Scatter(*arrays, self.columns, self._pieces(count))
        return self._plans[count]

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array, *onto: Array
    ) -> tuple[Array, ...]:
        """X'T and left'T, for ``T = weights * (X @ block - outer(left, offsets))``.

        The first is added to any block given as `onto`, which may be overwritten.
        """

        def group(lanes: tuple[int, ...], block: Array, offsets: Array, *onto: Array) -> Any:
            shape = self.columns, len(lanes)

            def run(rows: slice, targets: Array, out: Array, kept: Array) -> tuple[Array, Array]:
                by_row, totals = (_rows_of(weights, rows), _rows_of(left, rows)), np.empty(shape[1])
                outputs = targets, out, kept, totals
                _gram(*self._arrays(rows), *by_row, offsets, block, *outputs, lanes)
                return out, totals

            def whole(rows: slice) -> tuple[Array, Array]:
                out = onto[0] if onto and rows.start == 0 else aligned_zeros(shape)
                return run(rows, self.indices, out, out[:0])

            if (plan := self._plan(len(lanes))) is None:
                return self._summed(whole, len(lanes))
            buffer = aligned_empty((plan.size, len(lanes)))

            def planned(rows: slice, slots: slice, kept: slice) -> Array:
                buffer[slots] = 0
                return run(rows, plan.targets, buffer[slots], buffer[kept])[1]

            parts = zip(plan.pieces, plan.slots, plan.kept, strict=True)
            totals = side_by_side([partial(planned, *part) for part in parts])
            plan.collect(buffer, out := onto[0] if onto else aligned_zeros(shape), lanes)
            return out, np.sum(totals, axis=0)

        return by_width(group, block, offsets[None, :], *onto)

    def relax(self, rhs: Array, block: Array, inverse_diagonal: Array) -> tuple[Array, ...]:
        """Z and X'Z, for ``Z = inverse_diagonal * (rhs - X @ block)``."""
        if not kernels_repay(self._work(rhs.shape[1])):
            relaxed = scale_by(rhs - self._matrix @ block, inverse_diagonal)
            return relaxed, self._matrix.T @ relaxed

        def group(lanes: tuple[int, ...], rhs: Array, block: Array) -> Any:
            solution = aligned_empty(rhs.shape)

            def task(rows: slice) -> Any:
                out, arrays = aligned_zeros((self.columns, len(lanes))), self._arrays(rows)
                _relax(
                    *arrays, inverse_diagonal[rows], rhs[rows], block, solution[rows], out, lanes
                )
                return (out,)

            return solution, *self._summed(task, len(lanes))

        return by_width(group, rhs, block)

    def moments(self, weights: Array | None) -> tuple[Array, Array, bool]:
        """Weighted column sums and sums of squares, and whether any row repeats a column."""

        def task(rows: slice) -> Any:
            out, last_row = np.zeros((self.columns, 2)), np.full(self.columns, -1)
            repeated = _moments(*self._arrays(rows), _rows_of(weights, rows), out, last_row)
            return out, np.array([repeated])

        out, repeated = self._summed(task, 2)
        return copied(out[:, 0]), copied(out[:, 1]), bool(repeated[0])


def _all_ones(values: Array) -> bool:
    return bool((values == 1).all())
