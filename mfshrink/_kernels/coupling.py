"""The products of some chosen columns of a CSR matrix with all the others, by Gustavson's method.

The others' entries are sorted by column, and each column then adds up the rows that it meets. In
the kernels, `slots` numbers the chosen columns from 1, and holds 0 for the others.
"""

from functools import partial

import numpy as np

from mfshrink._kernels.arguments import frozen, row_pieces
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import prefetch
from mfshrink._kernels.sparse import Rows
from mfshrink._types import Array
from mfshrink.parallel.threads import side_by_side, threads_for

_AHEAD = np.uint64(12)  # rows: each lies far from the last, so it is asked for early
_ONE = np.uint64(1)


@kernel(allocates=False)
def _list_others(
    starts: Array,
    indices: Array,
    values: Array,
    weights: Array,
    slots: Array,
    counts: Array,
    entries: Array,
) -> None:
    """List each entry at its column's next place; or with no room, count entries and pairs."""
    for row in range(starts.size - 1):
        start, stop = starts[row], starts[row + 1]
        for at in range(start, stop):
            column = indices[at]
            if slots[column]:
                continue
            place = counts[column, 0]
            counts[column, 0] = place + _ONE
            counts[column, 1] += stop - start
            if entries.size:
                entry = entries[place]
                entry.start, entry.stop = start, stop
                entry.factor = weights[row] * values[at] if values.size else weights[row]


@kernel(allocates=False)
def _multiply(
    ends: Array,
    entries: Array,
    indices: Array,
    values: Array,
    slots: Array,
    sums: Array,
    last_met: Array,
    starts: Array,
    found: Array,
    products: Array,
) -> None:
    """Fill a row of the result for each column. Slot 0 of the work space takes the others."""
    size = np.uint64(0)
    for column in range(ends.size - 1):
        first, last_met[0] = size, column
        for place in range(ends[column], ends[column + 1]):
            entry, ahead = entries[place], entries[place + _AHEAD].start
            factor = entry.factor
            prefetch(indices, ahead)
            if values.size:
                prefetch(values, ahead)
                prefetch(values, ahead + 7)
            for at in range(np.uint64(entry.start), np.uint64(entry.stop)):
                found[size] = slot = slots[indices[at]]
                sums[slot] += factor * values[at] if values.size else factor
                size += np.uint64(last_met[slot] != column)
                last_met[slot] = column
        for at in range(first, size):
            own = np.uint64(found[at])
            products[at], sums[own], found[at] = sums[own], 0.0, found[at] - 1
        starts[column + 1] = size


def coupling(rows: Rows, weights: Array, slots: Array, count: int) -> list[tuple[Array, ...]]:
    """X'WC for the `count` chosen columns C, with their own rows empty: CSR arrays, in pieces."""
    slots, weights, p = (slots + 1).astype(np.uint16), frozen(weights), len(slots)
    pieces = row_pieces(rows.starts, threads_for(4 * rows.entries, rows.entries / (4 * p)))
    position = np.min_scalar_type(max(rows.entries, 2**16))
    kind = np.dtype([("start", position), ("stop", position), ("factor", np.float64)])
    counts = np.zeros((len(pieces), p, 2), np.uint64)

    def list_others(entries: Array) -> None:
        def part(some: slice, own: Array) -> None:
            _list_others(*rows.arrays(some), weights[some], slots, own, entries)

        side_by_side([partial(part, *each) for each in zip(pieces, counts, strict=True)])

    list_others(np.empty(0, kind))
    places, work = counts[..., 0], counts[..., 1].sum(axis=0)
    ends = _ends(places.sum(axis=0))
    places[:] = ends[:-1] + np.cumsum(places, axis=0) - places
    list_others(entries := np.zeros(ends[-1] + _AHEAD, kind))

    def rows_of_result(columns: slice) -> tuple[Array, ...]:
        room = int(np.minimum(work[columns], count).sum()) + 1
        found, products = np.empty(room, np.int32 if room < 2**31 else np.int64), np.empty(room)
        own = ends[columns.start : columns.stop + 1]
        starts = np.zeros(len(own), found.dtype)
        scratch = np.zeros(count + 1), np.full(count + 1, -1)
        _multiply(own, entries, rows.indices, rows.values, slots, *scratch, starts, found, products)
        return products[: starts[-1]], found[: starts[-1]], starts

    groups = row_pieces(_ends(work), threads_for(3 * float(work.sum())))
    return side_by_side([partial(rows_of_result, columns) for columns in groups])


def _ends(lengths: Array) -> Array:
    return np.concatenate([np.zeros(1, lengths.dtype), np.cumsum(lengths)])
