"""The storage behind a design: dense, sparse, or known only by its products."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mfshrink._arrays import (
    CHUNK_ENTRIES,
    contiguous,
    resident_totals,
    scale_by,
    spans,
    unit_columns,
)
from mfshrink._devices.block import beside, device_of, moved_like, to_device
from mfshrink._devices.device import Device
from mfshrink._types import Array

KERNEL_ENTRIES = 300_000  # below this, loading the compiled kernels costs more than it saves
COPIED_BYTES = 2**24  # a larger X gets a checksum in each call, which is far cheaper than a copy


class Matrix(ABC):
    """A real matrix X. Blocks are C-ordered float64, and None stands for a vector of ones.

    Attributes
    ----------
    exact_limit
        The largest min(n, p) at which decomposing it beats iterating.
    hard_job_limit
        The same, for jobs that would take hundreds of solves.
    formed_limit
        The largest min(n, p) at which its smaller Gram matrix may be formed.
    block
        The number of columns worth multiplying together.
    concurrent
        Whether several threads should multiply at once.
    nnz
        The number of stored entries of a sparse X, which has the last three methods.
    names
        Those of the columns, for messages, if X came from a table.
    device, rounding
        As for a `BlockOperator`.
    """

    shape: tuple[int, int]
    exact_limit = 1000
    formed_limit = 0
    block = 8
    concurrent = True
    nnz: int | None = None
    is_stored = True  # if not, its entries can be had only by products
    names: Any = None
    device: Device | None = None
    rounding = 0.0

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

    def private(self) -> "Matrix":
        """The matrix, safe from later changes to the user's data: it is copied, or else watched."""
        return self

    def without_missing(self, rows: Array) -> "tuple[Matrix, Array]":
        """X with 0 for each NaN in these ascending rows, and those of them that had any."""
        return self, rows[:0]

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        """X'T and left'T, for ``T = weights * (X @ block - outer(left, offsets))``."""
        parts = self._two_products(None, block, weights, left, offsets)[:2]
        return tuple(moved_like(part, block) for part in parts)

    def sweep(self, data: Array, block: Array, *terms: Any) -> tuple[Array, ...]:
        """As `gram`, and then T itself, with `data` added to X @ block."""
        return tuple(moved_like(part, block) for part in self._two_products(data, block, *terms))

    def _two_products(self, data: Array | None, block: Array, *terms: Any) -> tuple[Array, ...]:
        (weights, left, offsets), rows = terms, self.product(to_device(block, self.device))
        if data is not None:
            rows += moved_like(data, rows)
        if device_of(rows) or offsets.any():
            rows -= offsets if left is None else np.outer(beside(left, rows), offsets)
        rows = scale_by(rows, weights)
        return contiguous(self.adjoint_product(rows)), resident_totals(left, rows), rows

    def add_gram(self, onto: Array, block: Array, *terms: Any) -> tuple[Array, ...]:
        """As `gram`, with X'T added to `onto`, which may be overwritten."""
        out, totals = self.gram(block, *terms)
        return out + onto, totals

    def for_decomposing(self) -> "Matrix":
        """The same matrix in the form that the direct route should read."""
        return self

    def remeasured(self, exact_norms: bool) -> "Matrix":
        """The same matrix without the column norms that the user gave, for other weights."""
        return self

    @property
    def holds_whole_numbers(self) -> bool:
        """Whether every entry is known to be an integer."""
        return False

    @property
    def hard_job_limit(self) -> float:
        return self.exact_limit * (1 if self.nnz is None else 2.5)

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

    def sparse_gram(self, columns: Array | slice, weights: Array | None) -> Any:
        """For C = X[:, columns]: C'WC, in CSR form."""
        raise NotImplementedError

    def cross_products(self, columns: Array, weights: Array | None) -> tuple[Array, Any]:
        """For C = X[:, columns]: C'WC, and X'WC in CSR form with those columns' rows empty."""
        raise NotImplementedError
