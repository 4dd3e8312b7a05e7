"""Matrices of any kinds side by side, as one design."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import CHUNK_ENTRIES, contiguous, scale_by, spans, unit_columns
from mfshrink._blocks import unit_block
from mfshrink._devices.block import moved_like, to_device, to_host
from mfshrink._types import Array
from mfshrink.operators.columns import matrix_columns
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix


class Columns:
    """X = [X_1, X_2, ...]. Neighbours that are sparse and in memory are joined."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.parts: list[Any] = []
        for is_sparse, group in groupby(matrices, lambda m: type(m) is SparseMatrix):
            run: list[Any] = list(group)
            is_joined = is_sparse and len(run) > 1
            self.parts += (
                [SparseMatrix(sp.hstack([m.csr for m in run], "csr"))] if is_joined else run
            )
        ends = [0, *accumulate(part.shape[1] for part in self.parts)]
        self.slices = list(map(slice, ends, ends[1:]))
        self.shape = matrices[0].shape[0], ends[-1]
        # Blocks stay on a device only if every part is there.
        self.device = self.parts[0].device if all(part.device for part in self.parts) else None
        self.rounding = max(part.rounding for part in self.parts)
        self.concurrent = all(part.concurrent for part in self.parts)

    def __iter__(self) -> Iterator[tuple[Matrix, slice]]:
        return zip(self.parts, self.slices, strict=True)

    def product(self, block: Array) -> Array:
        placed = to_device(block, self.device)
        first, *others = (part.product(contiguous(placed[own])) for part, own in self)
        return moved_like(sum(others, first), block)

    def adjoint_product(self, block: Array) -> Array:
        placed = contiguous(to_device(block, self.device))
        return moved_like(np.vstack([part.adjoint_product(placed) for part in self.parts]), block)

    def gram(self, block: Array, weights: Array | None) -> Array:
        """X'WX @ block."""
        if len(self.parts) > 1 or self.device:
            rows = self.product(to_device(block, self.device))
            return moved_like(self.adjoint_product(scale_by(rows, weights)), block)
        zeros = np.zeros(block.shape[1])
        return self.parts[0].gram(contiguous(block), weights, None, zeros)[0]

    def moments(self, weights: Array | None) -> Array:
        """The weighted sum, and sum of squares, of each column."""
        return np.hstack([np.array(part.moments(weights)) for part in self.parts])

    def row_squares(self, factors: Array) -> Array:
        """The diagonal of ``X diag(factors) X'``."""
        total = np.zeros(self.shape[0])
        for part, own in self:
            if factors[own].any():
                total += part.transposed().remeasured(True).moments(factors[own])[1]
        return total

    def row_gram(self, factors: Array) -> Array:
        """``X diag(factors) X'``, as an array."""
        total = np.zeros((self.shape[0],) * 2)
        for part, own in self:
            if (used := np.flatnonzero(factors[own])).size:
                total += matrix_columns(part, used).transposed().dense_gram(factors[own][used])
        return total

    def dense(self, columns: Array) -> Array:
        """Some columns, as an array."""
        groups = spans(len(columns), CHUNK_ENTRIES // max(self.shape))
        parts = (self.product(unit_columns(self.shape[1], columns[group])) for group in groups)
        return np.hstack([np.empty((self.shape[0], 0)), *parts])

    def sparse_gram(self, columns: slice, weights: Array | None) -> Any:
        """C'WC in CSR form, for some columns C of one sparse part."""
        part, own = next((part, own) for part, own in self if own.stop >= columns.stop)
        return part.sparse_gram(slice(columns.start - own.start, columns.stop - own.start), weights)

    def cross_products(self, columns: Array, weights: Array | None) -> tuple[Array, Any]:
        """For C = X[:, columns], ascending: C'WC, and X'WC in CSR form with C's own rows empty."""
        cuts = np.searchsorted(columns, [0, *(own.stop for own in self.slices)])
        places = list(map(slice, cuts, cuts[1:]))
        chosen = [
            columns[place] - own.start for place, own in zip(places, self.slices, strict=True)
        ]
        gram, coupling = np.empty((len(columns),) * 2), []
        for left, rows, own in zip(self.parts, places, chosen, strict=True):
            strip = []
            for right, place, theirs in zip(self.parts, places, chosen, strict=True):
                is_known = place.start < rows.start and len(own) == left.shape[1]
                rest = sp.csr_array((left.shape[1], len(theirs)))
                if is_known or not len(theirs):
                    gram[rows, place] = gram[place, rows].T
                elif left is right and left.nnz is not None:
                    gram[rows, place], rest = left.cross_products(own, weights)
                elif left is right and len(own) == left.shape[1]:
                    gram[rows, place] = left.dense_gram(weights)
                else:
                    both = _by_products(left, right, theirs, weights)
                    gram[rows, place], both[own] = both[own], 0
                    rest = sp.csr_array(both)
                strip.append(rest)
            coupling.append(strip)
        return gram, coupling[0][0] if len(self.parts) == 1 else sp.block_array(
            coupling, format="csr"
        )


def _by_products(left: Matrix, right: Matrix, columns: Array, weights: Array | None) -> Array:
    """``L'W R[:, columns]``, by products with the narrower side."""
    if left.shape[1] < len(columns):
        return _by_products(right, left, np.arange(left.shape[1]), weights)[columns].T
    groups = spans(len(columns), max(8, CHUNK_ENTRIES // max(right.shape)))
    device = left.device and right.device
    images = (right.product(unit_block(right.shape[1], columns[g], device)) for g in groups)
    return np.hstack([to_host(left.adjoint_product(scale_by(image, weights))) for image in images])
