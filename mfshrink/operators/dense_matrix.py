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

_FEW_COLUMNS = 32  # with more, BLAS repays its packing of a dense X


class DenseMatrix(Matrix):
    exact_limit = 2500
    formed_limit = 8192  # the Gram matrix is never larger than the array itself
    block = 64
    concurrent = False  # BLAS has threads of its own

    def __init__(self, array: Array, watch: Watch | None = None) -> None:
        self._array, self.shape = array, (array.shape[0], array.shape[1])
        self._watch = watch or Watch()
        self._state = {"is_formed": False}  # shared with the transpose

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
        return (
            self.transposed().adjoint_product(block) if self._is_long(block) else self.array @ block
        )

    def adjoint_product(self, block: Array) -> Array:
        if self._is_long(block):
            return self._column_sums(block[:, 0], with_squares=False).T
        if block.shape[1] > self.block:
            return self.array.T @ block
        return np.ascontiguousarray((block.T @ self.array).T)  # BLAS is quicker this way round

    def _is_long(self, block: Array) -> bool:
        """Whether CG's kernel may come next, which BLAS's threads would hold up by spinning."""
        is_large = self._array.flags.forc and self.forming_cost > 10
        return block.shape[1] == 1 and is_large and not self._state["is_formed"]

    def transposed(self) -> Matrix:
        other = DenseMatrix(self._array.T, self._watch)
        other._state = self._state
        return other

    def _column_sums(self, weights: Array, *, with_squares: bool) -> Array:
        """Weighted sums in one row, and sums of squares in another, from one pass."""
        is_by_rows = self.array.flags.c_contiguous
        lines, count = self.array if is_by_rows else self.array.T, 1 + with_squares
        step = max(8 * is_by_rows, CACHED_ENTRIES // lines.shape[1]) if with_squares else len(lines)

        def part(start: int, stop: int) -> Array:
            totals = np.zeros((count, self.shape[1]))
            for some in spans(stop, step, start):
                tiles = [lines[some], np.square(lines[some])] if with_squares else [lines[some]]
                for total, tile in zip(totals, tiles, strict=True):
                    # Unlike @, dot lets other threads run however short its output.
                    if is_by_rows:
                        total += np.dot(weights[some], tile)
                    else:
                        total[some] = np.dot(tile, weights)
            return totals

        quietly = np.errstate(invalid="ignore", over="ignore")
        if lines.size <= CACHED_ENTRIES:
            return quietly(part)(0, len(lines))
        with serial_blas:
            return quietly(np.sum)(map_ranges(quietly(part), len(lines), lines.size / 4), axis=0)

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        w = np.ones(self.shape[0]) if weights is None else weights
        sums, squares = self._column_sums(w, with_squares=True)
        if not np.isfinite(squares).all():
            finite_array(self.array, "X", self.names)
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return DenseMatrix(self.array - shifts)

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        flags = self.array.flags
        if block.shape[1] > (_FEW_COLUMNS if flags.c_contiguous else flags.f_contiguous):
            return super().gram(block, weights, left, offsets)
        from mfshrink._kernels.dense import dense_gram_product

        return dense_gram_product(self.array, block, weights, left, offsets)

    @property
    def forming_cost(self) -> float:
        return min(self.shape) / 25 * (self._array.size > 30 * KERNEL_ENTRIES)

    def dense_gram(self, weights: Array | None) -> Array:
        self._state["is_formed"] = True
        if weights is None:
            return self.array.T @ self.array
        slabs = spans(self.shape[0], CHUNK_ENTRIES // self.shape[1])
        scaled = (scale_by(self.array[rows], np.sqrt(weights[rows])) for rows in slabs)
        return sum(rows.T @ rows for rows in scaled)  # type: ignore[return-value]
