"""A design in row chunks of a dask array, which is multiplied where the chunks are."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from mfshrink._devices.device import is_foreign
from mfshrink._frames import as_dask_array, column_names, is_a
from mfshrink._types import Array
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.device_matrix import on_device
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.operators.stored import as_stored
from mfshrink.parallel.calls import call_on, client_for, dask_array_in
from mfshrink.parallel.columns import ColumnBlock

if TYPE_CHECKING:
    from mfshrink.parallel.chunks import Loaded, Part
    from mfshrink.parallel.rounds import Rounds


def read_stored(X: Any, name: str = "X", *, keep: bool = True) -> Matrix:
    """A dense, sparse or dask matrix. `keep` lets chunks stay in memory between products."""
    if is_foreign(X):
        return on_device(X, name)
    array = as_dask_array(X, name) if is_a(X, "dask.dataframe", "DataFrame") else dask_array_in(X)
    if array is None:
        return as_stored(X, name)
    # Imported here because dask is slow to load.
    from mfshrink.parallel.chunks import read_chunks
    from mfshrink.parallel.rounds import Rounds, compute
    from mfshrink.parallel.shuffles import settled

    with call_on(None) as call:
        client = call.client or client_for(array)
    array, run = settled(array, name, client), partial(compute, client)
    matrix = PartitionedMatrix(Rounds(array, read_chunks(array, name, run), keep))
    matrix.names = column_names(X)
    return matrix


class PartitionedMatrix(Matrix):
    """Each method is one round of tasks. Only vectors and sums leave the workers."""

    concurrent = False  # a round uses every thread already

    def __init__(self, rounds: "Rounds") -> None:
        self.rounds, self.shape, self.nnz = rounds, rounds.chunks.shape, rounds.chunks.nnz
        kind = DenseMatrix if self.nnz is None else SparseMatrix
        self.exact_limit, self.block = kind.exact_limit, kind.block

    def product(self, block: Array) -> Array:
        return np.concatenate(self.rounds.each(_product, ColumnBlock.of(block)))

    def adjoint_product(self, block: Array) -> Array:
        return self.rounds.total(_adjoint_product, by_row=[block])[0]

    def transposed(self) -> Matrix:
        return _Transposed(self)

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        sums, squares = self.rounds.total(_moments, self.names, kept=[weights])
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return self._of_parts([part.shifted(shifts) for part in self.rounds.chunks.parts])

    def _of_parts(self, parts: "list[Part]") -> Matrix:
        rounds = self.rounds
        return PartitionedMatrix(type(rounds)(rounds.array, replace(rounds.chunks, parts=parts)))

    def without_missing(self, rows: Array) -> tuple[Matrix, Array]:
        pairs = list(zip(self.rounds.chunks.parts, self.rounds.each(_missing, rows), strict=True))
        found = np.concatenate([part.rows.start + own for part, own in pairs])
        parts = [replace(part, blanked=own) for part, own in pairs]
        return self._of_parts(parts) if found.size else self, found

    def gram(
        self, block: Array, weights: Array | None, left: Array | None, offsets: Array
    ) -> tuple[Array, ...]:
        common = ColumnBlock.of(block), offsets
        return self.rounds.total(_gram, *common, kept=[weights, left], running=True)

    @cached_property
    def holds_whole_numbers(self) -> bool:  # type: ignore[override]
        return self.nnz is not None and all(self.rounds.each(_is_whole))

    def dense_gram(self, weights: Array | None) -> Array:
        return self.rounds.total(_dense_gram, kept=[weights])[0]

    def rows_at(self, indices: Array) -> Any:
        return sp.vstack(self.rounds.each(_rows_at, indices), "csr")

    def sparse_gram(self, columns: Array | slice, weights: Array | None) -> Any:
        return self.rounds.total(_sparse_gram, columns, kept=[weights])[0]

    def cross_products(self, columns: Array, weights: Array | None) -> tuple[Array, Any]:
        block, coupling = self.rounds.total(_cross_products, columns, kept=[weights])
        return block, coupling


class _Transposed(Matrix):
    """X', for a wide X. Its Gram product takes two rounds."""

    concurrent = False

    def __init__(self, matrix: PartitionedMatrix) -> None:
        self.matrix, self.shape, self.block = matrix, matrix.shape[::-1], matrix.block

    def product(self, block: Array) -> Array:
        return self.matrix.adjoint_product(block)

    def adjoint_product(self, block: Array) -> Array:
        return self.matrix.product(block)

    def transposed(self) -> Matrix:
        return self.matrix

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        sums, squares = np.hstack(self.matrix.rounds.each(_row_moments, weights))
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        raise NotImplementedError("a design is shifted before it is transposed")

    def dense_gram(self, weights: Array | None) -> Array:
        rounds = self.matrix.rounds
        parts, gram = rounds.chunks.parts, np.empty((self.shape[1],) * 2)
        for index, part in enumerate(parts):  # one part at a time visits the later ones
            [visitor] = rounds.each(_weighted_columns, weights, only=[index])
            later = slice(part.rows.start, None)
            strip = np.vstack(rounds.each(_against, visitor, only=range(index, len(parts))))
            gram[later, part.rows], gram[part.rows, later] = strip, strip.T
        return gram


# What a task does with its part.


def _product(part: "Loaded", block: Array) -> Array:
    with np.errstate(invalid="ignore"):  # the caller reports what is not finite
        return part.matrix.product(block)


def _adjoint_product(part: "Loaded", block: Array) -> tuple[ColumnBlock]:
    return (ColumnBlock.of(part.matrix.adjoint_product(block)),)


def _moments(part: "Loaded", names: Any, weights: Array | None) -> tuple[Array, Array]:
    part.matrix.names = names
    try:
        return part.matrix.moments(weights)
    except ValueError as error:
        raise ValueError(f"{error} of the chunk that starts at row {part.first_row}") from None


def _gram(
    part: "Loaded", block: Array, offsets: Array, weights: Any, left: Any, so_far: Any
) -> tuple[ColumnBlock, Array]:
    if so_far is None:
        out, totals = part.matrix.gram(block, weights, left, offsets)
        return ColumnBlock.of(out), totals
    out, totals = part.matrix.add_gram(so_far[0].values, block, weights, left, offsets)
    return ColumnBlock.of(out), totals + so_far[1]


def _is_whole(part: "Loaded") -> bool:
    return part.matrix.holds_whole_numbers


def _dense_gram(part: "Loaded", weights: Array | None) -> tuple[Array]:
    return (part.matrix.dense_gram(weights),)


def _own_rows(part: "Loaded", indices: Array) -> Array:
    own = indices - part.first_row
    return own[(own >= 0) & (own < part.matrix.shape[0])]


def _rows_at(part: "Loaded", indices: Array) -> Any:
    return part.matrix.rows_at(_own_rows(part, indices))


def _missing(part: "Loaded", indices: Array) -> Array:
    return part.matrix.without_missing(_own_rows(part, indices))[1]


def _sparse_gram(part: "Loaded", columns: Array | slice, weights: Array | None) -> tuple[Any]:
    return (part.matrix.sparse_gram(columns, weights),)


def _cross_products(part: "Loaded", columns: Array, weights: Array | None) -> tuple[Any, ...]:
    return part.matrix.cross_products(columns, weights)


def _row_moments(part: "Loaded", weights: Array | None) -> Array:
    return np.array(part.matrix.transposed().moments(weights))


def _weighted_columns(part: "Loaded", weights: Array | None) -> Any:
    array = part.matrix.array
    return (array if weights is None else array * weights).T


def _against(part: "Loaded", visitor: Any) -> Array:
    products = part.matrix.array @ visitor
    return products.toarray() if sp.issparse(products) else products
