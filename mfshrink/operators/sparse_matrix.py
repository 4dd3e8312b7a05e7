"""A design that is stored in CSR or CSC form."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import CHUNK_ENTRIES, spans
from mfshrink._borrowed import Watch, watch_arrays
from mfshrink._checks import check_finite_sparse
from mfshrink._kernels.arguments import frozen
from mfshrink._kernels.patience import kernels_repay
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.matrix import COPIED_BYTES, KERNEL_ENTRIES, Matrix
from mfshrink.operators.sparse_arrays import (
    assembled,
    lines_of,
    scaled_rows,
    sparse_copy,
    sparse_product,
    stacked,
    to_csr,
)
from mfshrink.parallel.passes import added, reduce_rows
from mfshrink.parallel.threads import map_ranges, serial_blas, threads_for

_FEW_PAIRS = 1_000_000  # of entries: SciPy multiplies so many sooner than the kernels are loaded
_BLAS_SPEED = 40  # how many products BLAS takes in the time of one pair


class SparseMatrix(DropsCaches, Matrix):
    _caches = ("_csr", "_rows", "_transposed")

    def __init__(self, array: Any, watch: Watch | None = None) -> None:
        self._array, self.shape, self.nnz = array, array.shape, array.nnz
        self._watch = watch or Watch()

    @property
    def array(self) -> Any:
        self._watch.check()
        return self._array

    @property
    def csr(self) -> Any:
        self._watch.check()
        return self._csr

    @cached_property
    def _csr(self) -> Any:
        return to_csr(self._array)

    def private(self) -> Matrix:
        array = self.array
        parts = array.data, array.indices, array.indptr
        if sum(part.nbytes for part in parts) <= COPIED_BYTES:
            return SparseMatrix(sparse_copy(array))
        return SparseMatrix(array, watch_arrays("X", *parts))

    def without_missing(self, rows: Array) -> tuple[Matrix, Array]:
        if not np.isnan(self.array.data).any():
            return self, rows[:0]
        entries = self.array.tocoo(copy=True)
        is_dropped = np.isnan(entries.data) & np.isin(entries.row, rows)
        entries.data[is_dropped] = 0
        return SparseMatrix(entries.tocsr()), np.unique(entries.row[is_dropped])

    @cached_property
    def _rows(self) -> Any:
        from mfshrink._kernels.sparse import Rows

        return Rows(self.csr)

    def _is_compiled(self, columns: int) -> bool:
        return kernels_repay((self._array.nnz + 2 * self.shape[0]) * (1 + columns / 2))

    def _iterates(self, columns: int) -> bool:
        """Whether it is too large to decompose, so that the kernels will be needed anyway."""
        is_large = self._array.nnz >= KERNEL_ENTRIES and min(self.shape) > self.exact_limit
        return is_large and self._is_compiled(columns)

    def _sweep(self, *terms: Any, **options: Any) -> tuple[Array, ...]:
        self._watch.check()
        return self._rows.sweep(*terms, **options)

    def product(self, block: Array) -> Array:
        if block.shape[1] <= self.block and self._iterates(block.shape[1]):
            return self._sweep(block, keeps=True, adds=False)[2]
        return sparse_product(self.array, block)

    def adjoint_product(self, block: Array) -> Array:
        if block.shape[1] <= self.block and self._iterates(block.shape[1]):
            return self._sweep(None, data=block)[0]
        return sparse_product(self.array.T, block)

    def transposed(self) -> Matrix:
        return self._transposed

    @cached_property
    def _transposed(self) -> Matrix:
        """Kept, so that it is put in CSR form once for all weights."""
        return SparseMatrix(self.array.T, self._watch)

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        w = np.ones(self.shape[0]) if weights is None else weights
        repeated = True  # entries that share a place are added before squaring
        if self._iterates(self.block):
            self._watch.check()
            sums, squares, repeated = self._rows.moments(weights)
        if repeated:
            merged = self.array
            if not merged.has_canonical_format:
                merged = merged.copy()
                merged.sum_duplicates()
            with np.errstate(over="ignore"):
                squared = type(merged)((merged.data**2, merged.indices, merged.indptr), self.shape)
            sums, squares = merged.T @ w, squared.T @ w
        if not np.isfinite(squares).all():
            check_finite_sparse(self.array, "X", self.names)
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return SparseMatrix(
            self.csr - sp.kron(sp.coo_array(np.ones((self.shape[0], 1))), shifts[None, :], "csr")
        )

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        if not self._is_compiled(block.shape[1]):
            return super().gram(block, weights, left, offsets)
        return self._sweep(block, weights, left, offsets)[:2]

    def add_gram(self, onto: Array, block: Array, *terms: Any) -> tuple[Array, ...]:
        if not self._is_compiled(block.shape[1]):
            return super().add_gram(onto, block, *terms)
        return self._sweep(block, *terms, onto=onto)[:2]

    def sweep(self, data: Array, block: Array, *terms: Any) -> tuple[Array, ...]:
        if not self._is_compiled(block.shape[1]):
            return super().sweep(data, block, *terms)
        return self._sweep(block, *terms, data=data, keeps=True)

    @property
    def holds_whole_numbers(self) -> bool:
        values = self._rows.values if self._iterates(self.block) else self.array.data[: self.nnz]
        return bool(reduce_rows(np.logical_and, lambda v: (np.rint(v) == v).all(), values))

    @property
    def forming_cost(self) -> float:
        entries = self._array.nnz
        return 40 + 5 * entries / max(self.shape) if entries > KERNEL_ENTRIES else 0

    def dense_gram(self, weights: Array | None) -> Array:
        n, p = self.shape
        if _BLAS_SPEED * self._pairs < n * p**2 or n * p**2 < _FEW_PAIRS:
            return self._chosen_gram(np.arange(p), weights)
        csr, work = self.csr, n * p * (4 + p / 40)
        count = threads_for(work, n / (4 * p))  # each thread fills a matrix of its own

        def part(first: int, last: int) -> Any:
            return sum(
                DenseMatrix(lines_of(csr, rows.start, rows.stop).toarray()).dense_gram(
                    None if weights is None else weights[rows]
                )
                for rows in spans(last, max(p, CHUNK_ENTRIES // (p * count)), first)
            )

        with serial_blas if count > 1 else nullcontext():
            gram, *others = map_ranges(part, n, work, count)
        return added(gram, others)

    def rows_at(self, indices: Array) -> Any:
        return self.csr[indices]

    @cached_property
    def _pairs(self) -> float:
        """The products of two entries that its Gram matrix takes."""
        lengths = np.diff(self.csr.indptr).astype(np.float64)
        return float(np.einsum("i,i", lengths, lengths))

    @property
    def _pairs_are_compiled(self) -> bool:
        return self._pairs >= _FEW_PAIRS and kernels_repay(self._pairs)

    def _are_few_in_long_rows(self, columns: Array) -> bool:
        """Whether SciPy is quicker to couple these than a kernel that visits every pair."""
        entries = self.csr.nnz
        return self._pairs > 64 * entries and 8 * self.csr[:, columns].nnz < entries

    def _slotted(self, columns: Array, weights: Array | None) -> tuple[Array, Array]:
        """The weights, and each chosen column's new number, with -1 for the others."""
        slots = np.full(self.shape[1], -1, np.int32)
        slots[columns] = np.arange(len(columns))
        return np.ones(self.shape[0]) if weights is None else weights, slots

    def _chosen_gram(self, columns: Array, weights: Array | None) -> Array:
        if not self._pairs_are_compiled:
            return self.sparse_gram(columns, weights).toarray()
        from mfshrink._kernels.split import chosen_gram

        csr, (w, slots) = self.csr, self._slotted(columns, weights)

        def part(first: int, last: int) -> Array:
            arrays = csr.indptr[first : last + 1], csr.indices, csr.data, w[first:last]
            starts, indices, values, own = map(frozen, arrays)
            return chosen_gram(starts, indices, values, own, slots, len(columns))

        # Each thread fills a matrix of its own, which must not outweigh its share of the work.
        most = self._pairs / 8 / max(1, len(columns)) ** 2
        half, *others = map_ranges(part, len(w), 2 * self._pairs, most)
        added(half, others)
        return half + half.T

    def sparse_gram(self, columns: Array | slice, weights: Array | None) -> Any:
        chosen = self.csr[:, columns]
        return sparse_product(to_csr(chosen.T), scaled_rows(chosen, weights))

    def cross_products(self, columns: Array, weights: Array | None) -> tuple[Array, Any]:
        (_, p), count, csr = self.shape, len(columns), self.csr
        gram = self.dense_gram(weights) if count == p else self._chosen_gram(columns, weights)
        if count == p:
            return gram, sp.csr_array((p, count))
        if self._are_few_in_long_rows(columns) or not self._pairs_are_compiled:
            others = scaled_rows(csr.T.tocsr(), np.bincount(columns, minlength=p) == 0)
            others.eliminate_zeros()
            return gram, others @ scaled_rows(csr[:, columns], weights)
        from mfshrink._kernels.coupling import coupling

        pieces = coupling(self._rows, *self._slotted(columns, weights), count)
        shapes = ((len(starts) - 1, count) for *_, starts in pieces)
        return gram, stacked([assembled(sp.csr_array, next(shapes), *piece) for piece in pieces])
