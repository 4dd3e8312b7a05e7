"""A sparse matrix on a device. The array API has none, so each library's own is used."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from mfshrink._devices.block import DeviceBlock, device_of, to_device
from mfshrink._devices.device import Device, is_tensor


class DeviceSparse:
    """A CSR matrix of doubles, of a library that copies SciPy's interface, as CuPy does.

    It has the few of SciPy's methods that the solvers use.
    """

    def __init__(self, matrix: Any, device: Device) -> None:
        self.matrix, self.device, self.shape = matrix, device, tuple(matrix.shape)

    @classmethod
    def _read(cls, given: Any, device: Device) -> Self:
        matrix = given.astype(np.float64).tocsr()
        matrix.sum_duplicates()
        return cls(matrix, device)

    def _parts(self) -> tuple[Any, Any, Any]:
        return self.matrix.data, self.matrix.indices, self.matrix.indptr

    @staticmethod
    def _built(parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        return import_module("cupyx.scipy.sparse").csr_matrix(parts, shape=shape)

    def _flipped(self) -> Any:
        return self.matrix.T.tocsr()

    @classmethod
    def _of_parts(cls, parts: tuple[Any, ...], shape: tuple[int, ...], device: Device) -> Self:
        return cls(cls._built(parts, shape), device)

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch cannot deep-copy a CSR tensor, and unpickles one onto its default device."""
        return self._of_parts, (self._parts(), self.shape, self.device)

    @cached_property
    def T(self) -> Self:
        """Stored too, since a device multiplies by rows far more quickly than by columns."""
        other = type(self)(self._flipped(), self.device)
        vars(other)["T"] = type(self)(self.matrix, self.device)  # no cycle holds the memory
        return other

    @property
    def data(self) -> Any:
        return DeviceBlock(self._parts()[0], self.device)

    @property
    def nnz(self) -> int:
        return len(self.data)

    def copy(self) -> Self:
        """Its arrays are private already, and never change."""
        return self

    def with_data(self, data: Any) -> Self:
        """The same pattern with other values."""
        return self._of_parts((data.array, *self._parts()[1:]), self.shape, self.device)

    def scaled_columns(self, factors: Any) -> Self:
        spread = self.device.xp.take(factors.array, self._parts()[1])
        return self.with_data(self.data * DeviceBlock(spread, self.device))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.matrix + other.matrix, self.device)

    def __matmul__(self, right: Any) -> Any:
        if isinstance(right, DeviceSparse):
            return type(self)(self.matrix @ right.matrix, self.device)
        if 0 in (*self.shape, *right.shape):  # which the libraries need not take
            return np.zeros_like(right, shape=(self.shape[0], *right.shape[1:]))
        if right.shape[1:] == (1,):  # the libraries have a quicker routine for a vector
            return (self @ right[:, 0])[:, None]
        return DeviceBlock(self.matrix @ right.array, self.device)

    def diagonal(self) -> Any:
        return DeviceBlock(self.matrix.diagonal(), self.device)

    def downloaded(self) -> sp.csr_array:
        """As SciPy's."""
        return sp.csr_array(tuple(map(self.device.download, self._parts())), self.shape)


def _index_type(entries: int, shape: tuple[int, ...]) -> str:
    """Sparse libraries want 32 bits, and would be handed a copy in every product."""
    return "int32" if max(entries, *shape) < 2**31 else "int64"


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
            is_mask = given.dtype == torch.bool and given.is_sparse  # True twice is not 2
            rows = (given.coalesce() if is_mask else given.detach()).to(torch.float64)
            if rows.layout != torch.sparse_csr:
                rows = rows.to_sparse_coo().coalesce().to_sparse_csr()
        values, *places = (own := cls(rows, device))._parts()
        kind = getattr(torch, _index_type(len(values), rows.shape))
        parts = values.clone(), *(part.to(kind, copy=True) for part in places)
        return cls._of_parts(parts, own.shape, device)

    def _parts(self) -> tuple[Any, Any, Any]:
        return self.matrix.values(), self.matrix.col_indices(), self.matrix.crow_indices()

    @staticmethod
    def _built(parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        options = {"size": shape, "device": parts[0].device, "check_invariants": False}
        with _quietly():
            return sys.modules["torch"].sparse_csr_tensor(*parts[::-1], **options)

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
    if is_tensor(given) and given.dense_dim():
        raise ValueError(f"{name} must be sparse along both axes, or else pass {name}.to_dense()")
    device = Device(given)
    if device.xp.isdtype(given.dtype, "complex floating"):
        raise TypeError(f"{name} must be real, not complex")
    return (_SparseTensor if is_tensor(given) else DeviceSparse)._read(given, device)


def uploaded(matrix: Any, device: Device) -> Any:
    """One of SciPy's matrices on a device. It is made dense for a library that has no others."""
    rows = sp.csr_array(matrix, dtype=np.float64, copy=True)
    if device.is_standard_only:
        return to_device(rows.toarray(), device)
    rows.sum_duplicates()
    index = _index_type(rows.nnz, rows.shape)
    parts = tuple(
        map(device.upload, (rows.data, rows.indices.astype(index), rows.indptr.astype(index)))
    )
    kind = _SparseTensor if is_tensor(parts[0]) else DeviceSparse
    return kind._of_parts(parts, rows.shape, device)


def sparse_beside(constant: Any, block: Any) -> Any:
    """As `beside`, for one of SciPy's matrices. The result has ``@`` and ``T``."""
    device = device_of(block)
    return constant if device is None else device.held(constant, uploaded)
