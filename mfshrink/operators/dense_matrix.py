"""A design that is stored as an array."""

import numpy as np

from mfshrink._arrays import (
    CACHED_ENTRIES,
    CHUNK_ENTRIES,
    scale_by,
    spans,
)
from mfshrink._borrowed import Watch, watch_arrays
from mfshrink._checks import finite_array
from mfshrink._types import Array
from mfshrink.operators.matrix import COPIED_BYTES, KERNEL_ENTRIES, Matrix
from mfshrink.parallel.threads import map_ranges, serial_blas


class DenseMatrix(Matrix):
    exact_limit = 2500
    formed_limit = 8192  # the Gram matrix is never larger than the array itself
    block = 64
    concurrent = False  # BLAS has threads of its own

    def __init__(self, array: Array, watch: Watch | None = None) -> None:
        self._array, self.shape = array, (array.shape[0], array.shape[1])
        self._watch = watch or Watch()

    @property
    def array(self) -> Array:
        self._watch.check()
        return self._array

    def private(self) -> Matrix:
        if (array := self.array).nbytes <= COPIED_BYTES:
            return DenseMatrix(array.copy("K"))
        return DenseMatrix(array, watch_arrays("X", array))

    def without_missing(self, rows: Array) -> tuple[Matrix, Array]:
        groups = (rows[some] for some in spans(len(rows), CHUNK_ENTRIES // self.shape[1]))
        found = np.concatenate(
            [rows[:0], *(g[np.isnan(self.array[g]).any(axis=1)] for g in groups)]
        )
        if not found.size:
            return self, found
        array = self.array.copy("K")
        array[found] = np.where(np.isnan(array[found]), 0, array[found])
        return DenseMatrix(array), found

    def product(self, block: Array) -> Array:
        return self.array @ block

    def adjoint_product(self, block: Array) -> Array:
        if block.shape[1] > self.block:
            return self.array.T @ block
        return np.ascontiguousarray((block.T @ self.array).T)  # BLAS is quicker this way round

    def transposed(self) -> Matrix:
        return DenseMatrix(self._array.T, self._watch)

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        w = np.ones(self.shape[0]) if weights is None else weights
        is_by_rows = self.array.flags.c_contiguous
        lines = self.array if is_by_rows else self.array.T
        step = max(8 * is_by_rows, CACHED_ENTRIES // lines.shape[1])

        def part(start: int, stop: int) -> Array:
            """Both sums from one pass, in tiles that stay in the cache."""
            totals = np.zeros((2, self.shape[1]))
            for some in spans(stop, step, start):
                for total, tile in zip(totals, (lines[some], np.square(lines[some])), strict=True):
                    # Unlike @, dot lets other threads run however short its output.
                    if is_by_rows:
                        total += np.dot(w[some], tile)
                    else:
                        total[some] = np.dot(tile, w)
            return totals

        quietly = np.errstate(invalid="ignore", over="ignore")
        if lines.size <= CACHED_ENTRIES:
            sums, squares = quietly(part)(0, len(lines))
        else:
            with serial_blas:
                parts = map_ranges(quietly(part), len(lines), lines.size / 4)
            sums, squares = quietly(np.sum)(parts, axis=0)
        if not np.isfinite(squares).all():
            finite_array(self.array, "X", self.names)
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return DenseMatrix(self.array - shifts)

    @property
    def forming_cost(self) -> float:
        return min(self.shape) / 25 * (self._array.size > 30 * KERNEL_ENTRIES)

    def dense_gram(self, weights: Array | None) -> Array:
        if weights is None:
            return self.array.T @ self.array
        slabs = spans(self.shape[0], CHUNK_ENTRIES // self.shape[1])
        scaled = (scale_by(self.array[rows], np.sqrt(weights[rows])) for rows in slabs)
        return sum(rows.T @ rows for rows in scaled)  # type: ignore[return-value]
