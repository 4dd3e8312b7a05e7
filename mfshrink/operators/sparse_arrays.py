"""Products of SciPy's sparse arrays that SciPy itself does on one thread, or slowly."""

from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_FEW_OPERATIONS = 100_000


def sparse_product(array: Any, right: Any) -> Any:
    """SciPy's product of a CSR or CSC array with a block, or of two CSR arrays, on threads."""
    is_block, is_csr = isinstance(right, np.ndarray), array.format == "csr"
    width, lines = right.shape[1], len(array.indptr) - 1
    if array.nnz * width < _FEW_OPERATIONS:
        return array @ right
    if is_block and width >= 32:
        parts = map_ranges(lambda a, b: array @ right[:, a:b], width, array.nnz * (width // 16))
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def part(first: int, last: int) -> Any:
        if last - first == lines:
            return array @ right
        starts = array.indptr[first : last + 1]
        entries = slice(starts[0], starts[-1])
        piece = type(array)(
            (last - first, array.shape[1]) if is_csr else (array.shape[0], last - first)
        )
        # Given to the constructor, a small view of a large array would be copied.
        piece.data, piece.indices = array.data[entries], array.indices[entries]
        piece.indptr = starts - starts[0]
        return piece @ (right if is_csr else right[first:last])

    # In CSC form each thread fills an output of its own, which must not outweigh its work.
    work = array.nnz * (1 + width) / 4 if is_block else 2 * array.nnz
    parts = map_ranges(part, lines, work if is_csr else min(work, 5e4 * array.nnz / array.shape[0]))
    if len(parts) == 1 or not is_csr:
        return reduce(np.add, parts)
    return np.vstack(parts) if is_block else sp.vstack(parts, "csr")


def scaled_rows(rows: sp.csr_array, factors: Array | None) -> sp.csr_array:
    """A CSR matrix with each row multiplied by its factor."""
    if factors is None:
        return rows
    values = rows.data * np.repeat(factors, np.diff(rows.indptr))
    return sp.csr_array((values, rows.indices, rows.indptr), rows.shape)
