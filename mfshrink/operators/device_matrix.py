"""A design that is stored on a device, dense or sparse.

Each product returns to where its block came from, so code that knows nothing of devices is still
right. Results with an entry for each row or column come to the host, as from any `Matrix`.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import CHUNK_ENTRIES, resident_totals, scale_by, spans
from mfshrink._blocks import unit_block
from mfshrink._borrowed import Watch
from mfshrink._devices.block import beside, device_of, moved_like, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._devices.reading import device_matrix, require_finite
from mfshrink._devices.sparse import DeviceSparse, sparse_beside, uploaded
from mfshrink._types import Array
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.matrix import COPIED_BYTES, Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix

_SLAB_ENTRIES = 16 * CHUNK_ENTRIES  # a device is idle on less


def on_device(given: Any, name: str) -> "DeviceMatrix":
    """A user's matrix, where it is."""
    array = device_matrix(given, name)
    return DeviceSparseMatrix(array) if isinstance(array, DeviceSparse) else DeviceMatrix(array)


class DeviceMatrix(Matrix):
    """A dense one."""

    exact_limit, block = DenseMatrix.exact_limit, 16
    concurrent = False  # the device takes one job at a time
    device: Device

    def __init__(self, array: Any, watch: Watch | None = None) -> None:
        self._array, self.shape, self.device = array, array.shape, array.device
        self._watch = watch or Watch()

    @property
    def array(self) -> Any:
        self._watch.check()
        return self._array

    def private(self) -> Matrix:
        array = self.array
        if array.nbytes <= COPIED_BYTES:
            return DeviceMatrix(array.copy())
        probe = to_device(np.random.default_rng(0).standard_normal((self.shape[1], 1)), self.device)
        known = array @ probe
        allowed = 1e-13 * np.abs(known).max()  # sums may be taken in another order each time

        def is_same() -> bool:
            return not np.abs(array @ probe - known).max() > allowed

        return DeviceMatrix(array, Watch("X", is_same))

    def alike(self, array: Array) -> "DeviceMatrix":
        return DeviceMatrix(to_device(array, self.device))

    def _downloaded(self) -> Any:
        return DenseMatrix(to_host(self.array))

    def without_missing(self, rows: Array) -> tuple[Matrix, Array]:
        if not np.isnan(self.array if self.nnz is None else self.array.data).any():
            return self, rows[:0]
        mended, found = self._downloaded().without_missing(rows)
        return self.alike(mended.array), found

    def product(self, block: Array) -> Array:
        return moved_like(self.array @ to_device(block, self.device), block)

    def adjoint_product(self, block: Array) -> Array:
        return moved_like(self.array.T @ to_device(block, self.device), block)

    def transposed(self) -> Matrix:
        return type(self)(self._array.T, self._watch)

    def columns(self, index: Array) -> Matrix:
        return DeviceMatrix(self.array[:, index])

    def _slabs(self, weights: Array | None) -> Any:
        for rows in spans(self.shape[0], _SLAB_ENTRIES // self.shape[1]):
            yield self.array[rows], None if weights is None else weights[rows]

    def _moments(self, weights: Array | None) -> Any:
        return sum(
            np.stack([resident_totals(w, slab), resident_totals(w, slab * slab)])
            for slab, w in self._slabs(weights)
        )

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        sums, squares = to_host(self._moments(weights))
        if not np.isfinite(squares).all():
            require_finite(self.array, "X")
        return sums, squares

    def shifted(self, shifts: Array) -> Matrix:
        return DeviceMatrix(self.array - shifts)

    def dense_gram(self, weights: Array | None) -> Array:
        return to_host(sum(slab.T @ scale_by(slab, w) for slab, w in self._slabs(weights)))


class DeviceSparseMatrix(DeviceMatrix):
    """Its array is a private copy already."""

    exact_limit, block = SparseMatrix.exact_limit, SparseMatrix.block

    def __init__(self, array: DeviceSparse, watch: Watch | None = None) -> None:
        super().__init__(array)
        self.nnz = array.nnz

    def private(self) -> Matrix:
        return self

    def alike(self, array: Any) -> DeviceMatrix:
        return DeviceSparseMatrix(uploaded(array, self.device))

    def _downloaded(self) -> Any:
        return SparseMatrix(self.array.downloaded())

    @staticmethod
    def _rows(array: DeviceSparse, index: Array) -> DeviceSparse:
        ones, shape = np.ones(len(index)), (len(index), array.shape[0])
        chooser = sp.csr_array((ones, index, np.arange(len(index) + 1)), shape)
        return uploaded(chooser, array.device) @ array

    def columns(self, index: Array) -> Matrix:
        return DeviceSparseMatrix(self._rows(self.array.T, index).T)

    def _moments(self, weights: Array | None) -> Any:
        columns, values = self.array.T, self.array.T.data
        w = (
            np.ones_like(values, shape=self.shape[:1])
            if weights is None
            else beside(weights, values)
        )
        return np.stack([columns @ w, columns.with_data(values * values) @ w])

    def shifted(self, shifts: Array) -> Matrix:
        outer = sp.kron(sp.coo_array(np.ones((self.shape[0], 1))), -shifts[None, :], "csr")
        return DeviceSparseMatrix(self.array + uploaded(outer, self.device))

    @property
    def holds_whole_numbers(self) -> bool:
        return (np.rint(self.array.data) == self.array.data).all()

    def dense_gram(self, weights: Array | None) -> Array:
        n, p = self.shape
        blocks = (unit_block(p, some, self.device) for some in spans(p, _SLAB_ENTRIES // 4 // n))
        images = (self.adjoint_product(scale_by(self.product(b), weights)) for b in blocks)
        return np.hstack(list(map(to_host, images)))

    def entries_by_row(self, is_chosen: Array) -> Array:
        """How many of the chosen columns each row meets."""
        pattern = self.array.with_data(np.ones_like(self.array.data))
        return pattern @ to_device(is_chosen.astype(np.float64), self.device)

    def rows_at(self, indices: Array) -> Any:
        return self._rows(self.array, indices).downloaded()

    def _against_all(self, columns: Array, weights: Array | None) -> sp.csr_array:
        """C'WX."""
        chosen = self._rows(self.array.T, columns)
        if weights is not None:
            chosen = chosen.scaled_columns(beside(weights, chosen.data))
        return (chosen @ self.array).downloaded()

    def sparse_gram(self, columns: Array | slice, weights: Array | None) -> Any:
        return self._against_all(index := np.arange(self.shape[1])[columns], weights)[:, index]

    def cross_products(self, columns: Array, weights: Array | None) -> tuple[Array, Any]:
        both, is_other = sp.csr_array(self._against_all(columns, weights).T), np.ones(self.shape[1])
        is_other[columns] = 0
        return both[columns].toarray(), sp.csr_array(sp.diags_array(is_other) @ both)


class PortableMatrix(SparseMatrix):
    """A sparse matrix of the host, whose products are taken wherever the block is."""

    def product(self, block: Array) -> Array:
        if device_of(block):
            return sparse_beside(self.array, block) @ block
        return super().product(block)

    def adjoint_product(self, block: Array) -> Array:
        if device_of(block):
            return sparse_beside(self.array, block).T @ block
        return super().adjoint_product(block)
