"""What SciPy does to its sparse arrays on one thread, or slowly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.arguments import row_pieces
from mfshrink._types import Array
from mfshrink.parallel.passes import added, copied
from mfshrink.parallel.threads import map_ranges, side_by_side, threads_for

_FEW_OPERATIONS = 100_000
_WORTH_A_KERNEL = 1_000_000  # entries


def assembled(kind: type, shape: tuple[int, int], *arrays: Array) -> Any:
    """Given to the constructor, a small view of a large array would be copied."""
    array = kind(shape)
    array.data, array.indices, array.indptr = arrays
    return array


def lines_of(array: Any, first: int, last: int) -> Any:
    """A view of some rows of a CSR array, or of some columns of a CSC one."""
    if last - first == len(array.indptr) - 1:
        return array
    starts, (n, p) = array.indptr[first : last + 1], array.shape
    shape = (last - first, p) if array.format == "csr" else (n, last - first)
    entries = slice(starts[0], starts[-1])
    parts = array.data[entries], array.indices[entries], starts - starts[0]
    return assembled(type(array), shape, *parts)


def sparse_copy(array: Any) -> Any:
    """A copy of a CSR or CSC array."""
    parts = array.data[: array.nnz], array.indices[: array.nnz], array.indptr
    return type(array)(tuple(map(copied, parts)), array.shape)


def stacked(parts: Sequence[Any]) -> Any:
    """CSR arrays, one above another."""
    if len(parts) == 1:
        return parts[0]
    rows, entries = np.cumsum([(0, 0), *((part.shape[0], part.nnz) for part in parts)], axis=0).T
    shape = rows[-1], parts[0].shape[1]
    kind = np.int32 if max(entries[-1], *shape) < 2**31 else np.int64
    values, indices = np.empty(entries[-1]), np.empty(entries[-1], kind)
    starts = np.zeros(shape[0] + 1, kind)

    def place(first: int, last: int) -> None:
        for at, part in enumerate(parts[first:last], first):
            own = slice(entries[at], entries[at + 1])
            values[own], indices[own] = part.data[: part.nnz], part.indices[: part.nnz]
            starts[rows[at] + 1 : rows[at + 1] + 1] = part.indptr[1:] + kind(entries[at])

    map_ranges(place, len(parts), 4 * entries[-1])
    return sp.csr_array((values, indices, starts), shape)


def by_rows(function: Callable[..., Any], *arrays: Any, work: float) -> Any:
    """The CSR array that a function gives row for row, from CSR arrays and vectors."""

    def part(first: int, last: int) -> Any:
        return function(
            *(lines_of(a, first, last) if sp.issparse(a) else a[first:last] for a in arrays)
        )

    return stacked(map_ranges(part, arrays[0].shape[0], work))


def to_csr(array: Any) -> Any:
    """``array.tocsr()``."""
    if array.format != "csc" or array.nnz < _WORTH_A_KERNEL or array.dtype != np.float64:
        return array.tocsr()
    if (count := threads_for(10 * array.nnz, 2 * array.nnz / array.shape[0])) == 1:
        return array.tocsr()
    from mfshrink._kernels.transpose import transposed_arrays

    arrays = transposed_arrays(array.T, row_pieces(array.indptr, count))
    return (sp.csr_matrix if sp.isspmatrix(array) else sp.csr_array)(arrays, array.shape)


def sparse_product(array: Any, right: Any) -> Any:
    """SciPy's product of a CSR or CSC array with a block, or of two CSR arrays, on threads."""
    width, n = right.shape[1], array.shape[0]
    if array.nnz * width < _FEW_OPERATIONS:
        return array @ right
    if not isinstance(right, np.ndarray):
        return by_rows(lambda rows: rows @ right, array, work=20 * array.nnz)
    work, is_csr = array.nnz * (2 + width), array.format == "csr"
    if threads_for(work) == 1:
        return array @ right
    if not is_csr and width < 32:
        # Each thread fills an output of its own, which must not outweigh its share of the work.
        pieces = row_pieces(array.indptr, threads_for(work, array.nnz / (4 * n)))
        calls = [lambda s=s: lines_of(array, s.start, s.stop) @ right[s] for s in pieces]
        first, *others = side_by_side(calls)
        return added(first, others)
    out = aligned_empty((n, width), np.result_type(array.dtype, right.dtype))

    def of_rows(rows: slice) -> None:
        out[rows] = lines_of(array, rows.start, rows.stop) @ right

    def of_columns(first: int, last: int) -> None:
        out[:, first:last] = array @ right[:, first:last]

    if is_csr:
        right = np.ascontiguousarray(right)
        side_by_side([partial(of_rows, s) for s in row_pieces(array.indptr, threads_for(work))])
    else:
        map_ranges(of_columns, width, work, width / 8)
    return out


def scaled_rows(rows: sp.csr_array, factors: Array | None) -> sp.csr_array:
    """A CSR matrix with each row multiplied by its factor."""
    if factors is None:
        return rows
    values = rows.data * np.repeat(factors, np.diff(rows.indptr))
    return sp.csr_array((values, rows.indices, rows.indptr), rows.shape)
