"""The products of some chosen columns of a CSR matrix with all the others, by Gustavson's method.

`slots` holds each chosen column's new number, and -1 for the others. The others' entries are sorted
by column, and each column then adds up the rows that it meets.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp

from mfshrink._kernels.arguments import frozen, row_pieces
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import prefetch
from mfshrink._types import Array
from mfshrink.parallel.threads import side_by_side, threads_for

_AHEAD = 12  # rows: each lies far from the last, so it is asked for early


@kernel(allocates=False)
def _list_others(
    starts: Array,
    indices: Array,
    values: Array,
    weights: Array,
    slots: Array,
    places: Array,
    pairs: Array,
    spans: Array,
    factors: Array,
) -> None:
    """List each entry at its column's next place; or with no room, count entries and `pairs`."""
    for row in range(starts.size - 1):
        start, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
        for at in range(start, stop):
            column = np.uint64(indices[at])
            if slots[column] < 0:
                place = places[column]
                places[column] = place + np.uint64(1)
                if factors.size:
                    spans[place, 0], spans[place, 1] = start, stop
                    factors[place] = weights[row] * values[at]
                else:
                    pairs[column] += stop - start


@kernel(allocates=False)
def _multiply(
    ends: Array,
    spans: Array,
    factors: Array,
    indices: Array,
    values: Array,
    slots: Array,
    sums: Array,
    last_met: Array,
    lengths: Array,
    found: Array,
    products: Array,
) -> None:
    """Fill a row of the result for each column. Slot 0 of the work space takes the others."""
    size = np.uint64(0)
    for column in range(ends.size - 1):
        first, last_met[0] = size, column
        for entry in range(ends[column], ends[column + 1]):
            ahead = spans[entry + np.uint64(_AHEAD), 0]
            prefetch(indices, ahead)
            prefetch(values, ahead)
            prefetch(values, ahead + 7)
            for at in range(np.uint64(spans[entry, 0]), np.uint64(spans[entry, 1])):
                slot = np.uint64(slots[np.uint64(indices[at])] + 1)
                sums[slot] += factors[entry] * values[at]
                found[size] = slot
                size += np.uint64(last_met[slot] != column)
                last_met[slot] = column
        for at in range(first, size):
            slot = np.uint64(found[at])
            products[at], sums[slot], found[at] = sums[slot], 0.0, found[at] - 1
        lengths[column] = size - first


def coupling(matrix: sp.csr_array, weights: Array, slots: Array, count: int) -> sp.csr_array:
    """X'WC for the `count` chosen columns C, with their own rows empty."""
    starts, indices, values = map(frozen, (matrix.indptr, matrix.indices, matrix.data))
    p, weights = len(slots), frozen(weights)
    pieces = row_pieces(starts, threads_for(4 * matrix.nnz, matrix.nnz / (4 * p)))
    places, pairs = np.zeros((2, len(pieces), p), np.uint64)

    def list_others(spans: Array, factors: Array) -> None:
        def part(rows: slice, *counts: Array) -> None:
            arrays = starts[rows.start : rows.stop + 1], indices, values, weights[rows]
            _list_others(*arrays, slots, *counts, spans, factors)

        side_by_side([partial(part, *each) for each in zip(pieces, places, pairs, strict=True)])

    list_others(np.empty((0, 2), starts.dtype), np.empty(0))
    ends = _ends(places.sum(axis=0))
    places[:] = ends[:-1] + np.cumsum(places, axis=0) - places
    spans, factors = np.zeros((int(ends[-1]) + _AHEAD, 2), starts.dtype), np.empty(ends[-1])
    list_others(spans, factors)
    work, lengths = pairs.sum(axis=0), np.empty(p, np.uint64)

    def rows_of_result(columns: slice) -> tuple[Array, Array]:
        room = int(np.minimum(work[columns], count).sum()) + 1
        found, products = np.empty(room, np.int32), np.empty(room)
        arrays = ends[columns.start : columns.stop + 1], spans, factors, indices, values, slots
        scratch = np.zeros(count + 1), np.full(count + 1, -1)
        _multiply(*arrays, *scratch, lengths[columns], found, products)
        size = lengths[columns].sum()
        return products[:size], found[:size]

    groups = row_pieces(_ends(work), threads_for(3 * float(work.sum())))
    parts = side_by_side([partial(rows_of_result, columns) for columns in groups])
    products, found = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    offsets = _ends(lengths).astype(np.int32 if len(found) < 2**31 else np.int64)
    return sp.csr_array((products, found, offsets), (p, count))


def _ends(lengths: Array) -> Array:
    return np.concatenate([np.zeros(1, lengths.dtype), np.cumsum(lengths)])
