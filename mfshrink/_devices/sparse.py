"""A sparse matrix on a device. The array API has none, so each library's own is used."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from mfshrink._devices.block import DeviceBlock
from mfshrink._devices.device import Device, is_tensor


class DeviceSparse:
    """A CSR matrix of doubles, of a library that copies SciPy's interface, as CuPy does.

    It has the few of SciPy's methods that the solvers use.
    """

    def __init__(self, matrix: Any, device: Device) -> None:
        self.matrix, self.device, self.shape = matrix, device, tuple(matrix.shape)

    @classmethod
    def _read(cls, given: Any, device: Device) -> Self:
        matrix = given.astype(np.float64).tocsr(copy=True)
        matrix.sum_duplicates()
        return cls(matrix, device)

    def _parts(self) -> tuple[Any, Any, Any]:
        return self.matrix.data, self.matrix.indices, self.matrix.indptr

    def _built(self, parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        return type(self.matrix)(parts, shape=shape)

    def _flipped(self) -> Any:
        return self.matrix.T.tocsr()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "T"}

    @cached_property
    def T(self) -> Self:
        """Stored too, since a device multiplies by rows far more quickly than by columns."""
        other = type(self)(self._flipped(), self.device)
        vars(other)["T"] = copy(self)  # which lacks its own, so that no cycle holds the memory
        return other

    @property
    def data(self) -> Any:
        return DeviceBlock(self._parts()[0], self.device)

    @property
    def nnz(self) -> int:
        return len(self.data)

    def with_data(self, data: Any) -> Self:
        """The same pattern with other values."""
        return type(self)(self._built((data.array, *self._parts()[1:]), self.shape), self.device)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.matrix + other.matrix, self.device)

    def __matmul__(self, right: Any) -> Any:
        if isinstance(right, DeviceSparse):
            return type(self)(self.matrix @ right.matrix, self.device)
        if right.shape[1:] == (1,):  # the libraries have a quicker routine for a vector
            return (self @ right[:, 0])[:, None]
        return DeviceBlock(self.matrix @ right.array, self.device)

    def diagonal(self) -> Any:
        return DeviceBlock(self.matrix.diagonal(), self.device)

    def uploaded(self, matrix: Any) -> Self:
        """One of SciPy's matrices, on the same device."""
        rows = sp.csr_array(matrix).sorted_indices()
        kind = self.device.download(self._parts()[1][:0]).dtype
        parts = rows.data.astype(np.float64), rows.indices.astype(kind), rows.indptr.astype(kind)
        return type(self)(
            self._built(tuple(map(self.device.upload, parts)), rows.shape), self.device
        )

    def downloaded(self) -> sp.csr_array:
        """As SciPy's."""
        return sp.csr_array(tuple(map(self.device.download, self._parts())), self.shape)


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns of the first CSR tensor in a process, which the user may not have asked for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
        yield


class _SparseTensor(DeviceSparse):
    @classmethod
    def _read(cls, given: Any, device: Device) -> Self:
        torch = sys.modules["torch"]
        with _quietly():
            rows = given.detach().to(torch.float64)
            if rows.layout != torch.sparse_csr:
                rows = rows.to_sparse_coo().coalesce().to_sparse_csr()
        values, *places = (own := cls(rows, device))._parts()
        # Sparse libraries want 32 bits, and would be handed a copy in every product.
        kind = torch.int32 if max(len(values), *rows.shape) < 2**31 else torch.int64
        parts = values.clone(), *(part.to(kind, copy=True) for part in places)
        return cls(own._built(parts, own.shape), device)

    def _parts(self) -> tuple[Any, Any, Any]:
        return self.matrix.values(), self.matrix.col_indices(), self.matrix.crow_indices()

    def _built(self, parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        torch = sys.modules["torch"]
        return torch.sparse_csr_tensor(*parts[::-1], size=shape, check_invariants=False)

    def _flipped(self) -> Any:
        return self.matrix.t().to_sparse_csr()

    def diagonal(self) -> Any:
        torch, (values, columns, starts) = sys.modules["torch"], self._parts()
        is_own = torch.repeat_interleave(starts.diff()) == columns
        diagonal = values.new_zeros(min(self.shape)).index_add_(0, columns[is_own], values[is_own])
        return DeviceBlock(diagonal, self.device)


def as_sparse(given: Any, name: str) -> DeviceSparse:
    """A private copy of a user's sparse matrix, in any layout."""
    if len(given.shape) != 2:
        raise ValueError(f"{name} must have 2 axes, not shape {tuple(given.shape)}")
    device = Device(given)
    if device.xp.isdtype(given.dtype, "complex floating"):
        raise TypeError(f"{name} must be real, not complex")
    return (_SparseTensor if is_tensor(given) else DeviceSparse)._read(given, device)
