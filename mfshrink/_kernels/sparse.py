"""Row-by-row products of a CSR matrix with a block whose rows are SIMD vectors.

Each row of the matrix is read once, for both a product and its transpose. Indices are unsigned,
which spares numba its test for negative ones, and empty `values` stand for all ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty, aligned_zeros
from mfshrink._kernels.arguments import NOTHING, by_width, frozen, row_pieces
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.row_loops import add_row, row_times
from mfshrink._kernels.scatter import Scatter
from mfshrink._kernels.simd import load, prefetch, splat, store
from mfshrink._types import Array
from mfshrink.parallel.passes import added, copied, reduce_rows
from mfshrink.parallel.threads import side_by_side, threads_for

_PREFETCH_ABOVE = 450_000  # a larger block is read from memory, so its rows are asked for early
_ROWS_AHEAD = np.uint64(4)
_ONE, _AHEAD = np.uint64(1), np.uint64(512)


@kernel(allocates=False)
def _sweep(
    starts: Array,
    indices: Array,
    values: Array,
    weights: Array,
    left: Array,
    data: Array,
    offsets: Array,
    block: Array,
    targets: Array,
    out: Array,
    kept: Array,
    totals: Array,
    lanes: Any,
) -> None:
    """See `Rows.sweep`. Each entry adds to the row of `out` that `targets` names."""
    offset, total = load(offsets, 0, lanes), splat(0.0, lanes)
    width, count = np.uint64(len(lanes)), np.uint64(starts.size - 1)
    is_uncached = max(block.size, out.size) > _PREFETCH_ABOVE
    if not (is_uncached or left.size or data.size or kept.size):
        for row in range(count):  # on short rows, the tests below would take a fifth of the time
            start, stop = starts[row], starts[row + _ONE]
            product = row_times(start, stop, indices, values, block, lanes) - offset
            if weights.size:
                product = product * weights[row]
            total += product
            add_row(start, stop, targets, values, out, product)
        count = np.uint64(0)
    for row in range(count):
        start, stop = starts[row], starts[row + _ONE]
        if is_uncached and row + _ROWS_AHEAD < count:
            for at in range(starts[row + _ROWS_AHEAD], starts[row + _ROWS_AHEAD + _ONE]):
                prefetch(block, indices[at] * width)
                prefetch(out, targets[at] * width)
        share = left[row] if left.size else 1.0
        product = load(data, row * width, lanes) if data.size else splat(0.0, lanes)
        if block.size:
            product += row_times(start, stop, indices, values, block, lanes) - share * offset
        if weights.size:
            product = product * weights[row]
        total += share * product
        if kept.size:
            store(kept, row * width, product)
        if out.size:
            add_row(start, stop, targets, values, out, product)
    store(totals, 0, total)


@kernel(allocates=False)
def _moments(
    starts: Array, indices: Array, values: Array, weights: Array, out: Array, last_row: Array
) -> bool:
    repeated = False
    for row in range(starts.size - 1):
        weight = weights[row] if weights.size else 1.0
        for at in range(starts[row], starts[row + 1]):
            if values.size:
                prefetch(values, at + _AHEAD)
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
        self.columns, self.entries = matrix.shape[1], matrix.nnz
        self._cuts: dict[int, list[slice]] = {}
        self._plans: dict[int, Scatter] = {}
        self.starts = copied(matrix.indptr, np.uint64)
        indices, values = matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
        narrowest = np.min_scalar_type(max(self.columns, 256))
        is_as_wide = narrowest.itemsize == indices.itemsize
        self.indices = frozen(indices.view(narrowest) if is_as_wide else copied(indices, narrowest))
        all_ones = _all_ones(values[:64]) and reduce_rows(np.logical_and, _all_ones, values)
        self.values = NOTHING if all_ones else frozen(values)

    def pieces(self, count: int) -> list[slice]:
        if count not in self._cuts:
            self._cuts[count] = row_pieces(self.starts, count)
        return self._cuts[count]

    def arrays(self, rows: slice) -> tuple[Array, ...]:
        return self.starts[rows.start : rows.stop + 1], self.indices, self.values

    def _work(self, width: int) -> float:
        return (self.entries + 2 * len(self.starts)) * (2 + width / 2)

    def _most_outputs(self, width: int) -> float:
        """How many threads can each fill a whole output, for about a seventh more work."""
        return self.entries / (self.columns * (2 + 2 * width))

    def _summed(self, task: Callable[[slice], Any], width: int, adds: bool = True) -> Any:
        """The sums of ``task(rows)`` over groups of rows with equal numbers of entries."""
        most = self._most_outputs(width) if adds else np.inf
        pieces = self.pieces(threads_for(self._work(width), most))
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
            self._plans[count] = Scatter(*arrays, self.columns, self.pieces(count))
        return self._plans[count]

    def sweep(
        self,
        block: Array | None,
        weights: Array | None = None,
        left: Array | None = None,
        offsets: Array | None = None,
        *,
        data: Array | None = None,
        onto: Array | None = None,
        keeps: bool = False,
        adds: bool = True,
    ) -> tuple[Array, ...]:
        """X'T, left'T and T, for ``T = weights * (data + X @ block - outer(left, offsets))``.

        X'T is made if it `adds`, and is added to any block `onto`, which may be overwritten. T is
        made if it `keeps`. What is not given, or not made, has no rows.
        """
        count = len(self.starts) - 1
        none = np.empty((0, (data if block is None else block).shape[1]))  # type: ignore[union-attr]
        offsets = np.zeros(none.shape[1]) if offsets is None else offsets

        def group(lanes: tuple[int, ...], *given: Array) -> Any:
            (block, offsets, data, onto), width = given, len(lanes)
            shape, kept = (self.columns * adds, width), aligned_empty((count * keeps, width))

            def run(rows: slice, targets: Array, out: Array, kept: Array) -> tuple[Array, Array]:
                by_row = _rows_of(weights, rows), _rows_of(left, rows), frozen(data[rows])
                outputs = targets, out, kept, (totals := np.empty(width))
                _sweep(*self.arrays(rows), *by_row, offsets, block, *outputs, lanes)
                return out, totals

            def whole(rows: slice) -> tuple[Array, Array]:
                out = onto if len(onto) and rows.start == 0 else aligned_zeros(shape)
                return run(rows, self.indices, out, kept[rows])

            if keeps or (plan := self._plan(width)) is None:
                return *self._summed(whole, width, adds), kept
            buffer = aligned_empty((plan.size, width))

            def planned(rows: slice, slots: slice, kept: slice) -> Array:
                buffer[slots] = 0
                return run(rows, plan.targets, buffer[slots], buffer[kept])[1]

            parts = zip(plan.pieces, plan.slots, plan.kept, strict=True)
            totals = side_by_side([partial(planned, *part) for part in parts])
            plan.collect(buffer, out := onto if len(onto) else aligned_zeros(shape), lanes)
            return out, np.sum(totals, axis=0), kept

        given = block, offsets[None, :], data, onto
        return by_width(group, *(none if array is None else array for array in given))

    def moments(self, weights: Array | None) -> tuple[Array, Array, bool]:
        """Weighted column sums and sums of squares, and whether any row repeats a column."""

        def task(rows: slice) -> Any:
            out, last_row = np.zeros((self.columns, 2)), np.full(self.columns, -1)
            repeated = _moments(*self.arrays(rows), _rows_of(weights, rows), out, last_row)
            return out, np.array([repeated])

        out, repeated = self._summed(task, 2)
        return copied(out[:, 0]), copied(out[:, 1]), bool(repeated[0])


def _all_ones(values: Array) -> bool:
    return bool((values == 1).all())
