"""A Lanczos step on ``inv(D) A`` in two passes, for a CSR matrix A and one vector.

Inner products are weighted by the diagonal D. An empty one stands for the identity.
"""

from typing import Any

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.row_loops import row_times
from mfshrink._kernels.simd import load, splat, store
from mfshrink._kernels.sparse import Rows
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_RUN = 1024  # terms that are added in turn: a longer sum loses digits
_ONE = np.uint64(1)


@kernel(allocates=False)
def _recur(
    matrix: Any, diagonal: Array, basis: Array, image: Array, factors: Array, rows: Any, out: Array
) -> None:
    (starts, indices, values), lanes, scale, keep = matrix, (0,), factors[0], factors[1]
    for start in range(rows[0], rows[1], _RUN):
        total = splat(0.0, lanes)
        for row in range(np.uint64(start), np.uint64(min(start + _RUN, rows[1]))):
            product = row_times(starts[row], starts[row + _ONE], indices, values, basis, lanes)
            weight, share = (
                (diagonal[row], scale / diagonal[row]) if diagonal.size else (1.0, scale)
            )
            entry = share * product + keep * load(image, row, lanes)
            store(image, row, entry)
            total += weight * entry * load(basis, row, lanes)
        store(out, 0, load(out, 0, lanes) + total)


@kernel(allocates=False, fastmath={"reassoc"})
def _subtract(diagonal: Array, basis: Array, image: Array, factor: float, rows: Any) -> float:
    total = 0.0
    for start in range(rows[0], rows[1], _RUN):
        square = 0.0
        for row in range(np.uint64(start), np.uint64(min(start + _RUN, rows[1]))):
            image[row] = entry = image[row] - factor * basis[row]
            square += (diagonal[row] * entry if diagonal.size else entry) * entry
        total += square
    return total


def recur(rows: Rows, diagonal: Array, basis: Array, image: Array, factors: Array) -> Array:
    """Set ``image = factors @ [inv(D) A basis, image]``, and return its product with `basis`."""
    matrix = rows.starts, rows.indices, rows.values

    def part(*own: int) -> Array:
        _recur(matrix, diagonal, basis, image, factors, own, out := np.zeros(1))
        return out

    return np.sum(map_ranges(part, len(basis), 2 * rows.entries), axis=0)


def subtract(diagonal: Array, basis: Array, image: Array, factor: float) -> Array:
    """Take ``factor * basis`` from `image`, and return its squared length."""
    arrays = diagonal, basis.ravel(), image.reshape(-1, copy=False), factor
    parts = map_ranges(lambda *own: _subtract(*arrays, own), len(basis), 2 * len(basis))
    return np.sum(parts, keepdims=True)
