"""The storage behind a design: dense, sparse, or known only by its products."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import (
    CACHED_ENTRIES,
    CHUNK_ENTRIES,
    column_totals,
    scale_by,
    spans,
    unit_columns,
)
from mfshrink._checks import check_finite_sparse, finite_array, real_array
from mfshrink._pickling import DropsCaches
from mfshrink._threads import map_ranges, serial_blas
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator, as_operator
from mfshrink.operators.sparse_arrays import scaled_rows, sparse_product

_FEW_COLUMNS = 32  # with more, BLAS repays its packing of a dense X
_SHORT_LINE = 10  # fewer entries in each row, and the row-by-row kernels mostly wait
_KERNEL_ENTRIES = 300_000  # below this, loading the compiled kernels costs more than it saves


class Matrix(ABC):
    """A real matrix X. Blocks are C-ordered float64, and None stands for a vector of ones.

    Attributes
    ----------
    exact_limit
        The largest min(n, p) at which decomposing it beats iterating.
    formed_limit
        The largest min(n, p) at which its smaller Gram matrix may be formed.
    block
        The number of columns worth multiplying together.
    concurrent
        Whether several threads should multiply at once.
    nnz
        The number of stored entries of a sparse X, which has `rows_at` and `cross_products`.
    """

    shape: tuple[int, int]
    exact_limit = 1000
    formed_limit = 0
    block = 8
    concurrent = True
    nnz: int | None = None

    @abstractmethod
    def product(self, block: Array) -> Array:
        """X @ block."""

    @abstractmethod
    def adjoint_product(self, block: Array) -> Array:
        """X' @ block."""

    @abstractmethod
    def transposed(self) -> "Matrix":
        """X'."""

    @abstractmethod
    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        """The weighted sum, and sum of squares, of each column. NaN in X must raise here."""

    @abstractmethod
    def shifted(self, shifts: Array) -> "Matrix":
        """X with a constant subtracted from each column; most of them are 0."""

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        """X'T and left'T, for ``T = weights * (X @ block - outer(left, offsets))``."""
        rows = self.product(block)
        if offsets.any():
            rows -= offsets if left is None else np.outer(left, offsets)
        rows = scale_by(rows, weights)
        totals = column_totals(left, rows)
        return np.ascontiguousarray(self.adjoint_product(rows)), totals

    @property
    def forming_cost(self) -> float:
        """The CG steps that take as long as forming the Gram matrix; 0 if both are quick."""
        return 0

    def dense_gram(self, weights: Array | None) -> Array:
        """X'WX, as an array."""
        p = self.shape[1]
        groups = spans(p, CHUNK_ENTRIES // self.shape[0])
        units = (unit_columns(p, group) for group in groups)
        return np.hstack([self.gram(u, weights, None, np.zeros(u.shape[1]))[0] for u in units])

    def rows_at(self, indices: Array) -> Any:
        """The rows with these ascending indices, in CSR form."""
        raise NotImplementedError

    def cross_products(self, columns: Array, weights: Array | None) -> Any:
        """X[:, columns]'WX, in CSR form."""
        raise NotImplementedError


class DenseMatrix(Matrix):
    exact_limit = 2500
    formed_limit = 8192  # the Gram matrix is never larger than the array itself
    block = 64
    concurrent = False  # BLAS has threads of its own

    def __init__(self, array: Array) -> None:
        self.array, self.shape = array, (array.shape[0], array.shape[1])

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
        tall = self.array if self.shape[0] >= self.shape[1] else self.array.T
        return block.shape[1] == 1 and tall.flags.c_contiguous and self.forming_cost > 10

    def transposed(self) -> Matrix:
        return DenseMatrix(self.array.T)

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
            finite_array(self.array, "X")
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return DenseMatrix(self.array - shifts)

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        if block.shape[1] > _FEW_COLUMNS or not self.array.flags.c_contiguous:
            return super().gram(block, weights, left, offsets)
        from mfshrink._kernels.dense import dense_gram_product

        return dense_gram_product(self.array, block, weights, left, offsets)

    @property
    def forming_cost(self) -> float:
        return min(self.shape) / 25 * (self.array.size > 30 * _KERNEL_ENTRIES)

    def dense_gram(self, weights: Array | None) -> Array:
        if weights is None:
            return self.array.T @ self.array
        slabs = spans(self.shape[0], CHUNK_ENTRIES // self.shape[1])
        scaled = (scale_by(self.array[rows], np.sqrt(weights[rows])) for rows in slabs)
        return sum(rows.T @ rows for rows in scaled)  # type: ignore[return-value]


class SparseMatrix(DropsCaches, Matrix):
    _caches = ("csr", "_rows", "_lines")

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.nnz = array, array.shape, array.nnz

    @cached_property
    def csr(self) -> Any:
        return self.array.tocsr()

    @cached_property
    def _rows(self) -> Any:
        from mfshrink._kernels.sparse import Rows

        return Rows(self.csr)

    @property
    def _is_large(self) -> bool:
        return self.array.nnz >= _KERNEL_ENTRIES and min(self.shape) > self.exact_limit

    @cached_property
    def _lines(self) -> Any:
        """The form for single vectors, if the other sparse format would have very short lines."""
        length = self.shape[self.array.format == "csr"]
        is_long = length == max(self.shape) and self.array.nnz < _SHORT_LINE * length
        if not (self._is_large and is_long and self.array.has_canonical_format):
            return None
        from mfshrink._kernels.lines import Lines

        return Lines(self.array)

    def _times(self, array: Any, block: Array) -> Array:
        """The product with X or X'."""
        if block.shape[1] > 1 or self._lines is None:
            return sparse_product(array, block)
        return self._by_lines(array)(block[:, 0])[:, None]

    def _by_lines(self, array: Any) -> Callable[..., Array]:
        return self._lines.collect if array.format == "csr" else self._lines.spread

    def product(self, block: Array) -> Array:
        return self._times(self.array, block)

    def adjoint_product(self, block: Array) -> Array:
        return self._times(self.array.T, block)

    def transposed(self) -> Matrix:
        other = SparseMatrix(self.array.T)
        other._lines = self._lines
        return other

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        w = np.ones(self.shape[0]) if weights is None else weights
        repeated = self._lines is None  # entries that share a place are added before squaring
        if not repeated:
            by_columns = self._by_lines(self.array.T)
            sums, squares = by_columns(w), by_columns(w, squared=True)
        elif self._is_large:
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
            check_finite_sparse(self.array, "X")
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return SparseMatrix(
            self.csr - sp.kron(sp.coo_array(np.ones((self.shape[0], 1))), shifts[None, :], "csr")
        )

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        if block.shape[1] > 1 or self.array.format == "csr" or self._lines is None:
            return self._rows.gram(block, weights, left, offsets)
        image, total = self._lines.gram(block[:, 0], weights, left, offsets[0])
        return image[:, None], np.array([total])

    @property
    def forming_cost(self) -> float:
        entries = self.array.nnz
        return 40 + 5 * entries / max(self.shape) if entries > _KERNEL_ENTRIES else 0

    def dense_gram(self, weights: Array | None) -> Array:
        n, p = self.shape
        lengths = np.diff(self.csr.indptr).astype(np.float64)
        if 150 * (lengths @ lengths) < n * p**2:  # BLAS is about that much faster per operation
            scaled = self.csr if weights is None else sp.diags_array(weights) @ self.csr
            return (self.array.T.tocsr() @ scaled).toarray()
        slabs = ((self.csr[rows].toarray(), rows) for rows in spans(n, CHUNK_ENTRIES // p))
        grams = (
            DenseMatrix(a).dense_gram(None if weights is None else weights[r]) for a, r in slabs
        )
        return sum(grams)  # type: ignore[return-value]

    def rows_at(self, indices: Array) -> Any:
        return self.csr[indices]

    def cross_products(self, columns: Array, weights: Array | None) -> Any:
        chosen = scaled_rows(self.csr[:, columns], weights).T.tocsr()

        def part(first: int, last: int) -> Any:  # rows with equal numbers of entries
            low, high = np.searchsorted(chosen.indptr[:-1], [first, last])
            return chosen[low:high] @ self.csr

        return sp.vstack(map_ranges(part, chosen.nnz + 1, chosen.nnz), "csr")


def is_operator(X: Any) -> bool:
    """Whether X is known only by its products."""
    return isinstance(X, BlockOperator) or hasattr(X, "matvec")


def as_stored(X: Any, name: str = "X") -> Any:
    """A dense or sparse matrix as float64, without a copy where that is possible."""
    if hasattr(X, "sparse") and hasattr(X, "columns"):  # a DataFrame of sparse columns
        X = X.sparse.to_coo()
    array: Any = X if sp.issparse(X) else real_array(X, name)
    if array.ndim != 2:
        hint = f": pass {name}[:, None] for one predictor, or {name}[None] for one row"
        hint *= array.ndim == 1
        raise ValueError(f"{name} must have 2 axes, not shape {array.shape}{hint}")
    if 0 in array.shape:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    if not sp.issparse(array):
        return DenseMatrix(array if array.flags.forc else np.ascontiguousarray(array))
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not complex")
    if array.format not in ("csr", "csc"):
        array = array.tocoo()  # widen the type first, or repeated small integers could overflow
        return SparseMatrix(
            sp.csr_array((array.data.astype(np.float64), array.coords), array.shape)
        )
    kind = sp.csr_array if array.format == "csr" else sp.csc_array
    values = np.asarray(array.data, np.float64)
    return SparseMatrix(kind((values, array.indices, array.indptr), array.shape))


def times(X: Any, block: Array, name: str) -> Array:
    """X @ block for a user's matrix or operator of any kind, with its width checked."""
    if is_operator(X):
        operator = as_operator(X, name, square=False)
        shape, product = operator.shape, operator.apply
    else:
        from mfshrink.operators.partitioned import read_stored

        matrix = read_stored(X, name, keep=False)
        shape, product = matrix.shape, matrix.product
    if shape[1] != len(block):
        raise ValueError(f"{name} must have {len(block)} columns, not {shape[1]}")
    with np.errstate(invalid="ignore"):
        result = product(np.ascontiguousarray(block))
    if not np.isfinite(result).all():
        matrix.moments(None)  # names the entry at fault
    return result
