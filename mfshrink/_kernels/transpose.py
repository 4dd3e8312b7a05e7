"""The transpose of a CSR matrix, by a counting sort that threads share."""

from functools import partial
from typing import Any

import numpy as np

from mfshrink._kernels.arguments import frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.scatter import count_columns
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges, side_by_side


@kernel(allocates=False)
def _move(
    first: int, last: int, given: tuple[Array, ...], places: Array, rows: Array, moved: Array
) -> None:
    starts, indices, values = given
    for row in range(first, last):
        for at in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column = np.uint64(indices[at])
            place = np.uint64(places[column])
            rows[place], moved[place] = row, values[at]
            places[column] += 1


def transposed_arrays(matrix: Any, pieces: list[slice]) -> tuple[Array, Array, Array]:
    """The values, indices and starts of the transpose. Each thread takes a piece of the rows."""
    given = starts, indices, _ = tuple(map(frozen, (matrix.indptr, matrix.indices, matrix.data)))
    columns, kind = matrix.shape[1], starts.dtype
    places, ends = np.zeros((len(pieces), columns), kind), np.zeros(columns + 1, kind)
    entries = (indices[starts[rows.start] : starts[rows.stop]] for rows in pieces)
    side_by_side([partial(count_columns, *pair) for pair in zip(entries, places, strict=True)])

    def place(start: int, stop: int) -> None:
        following = ends[start:stop].copy()
        for counts in places[:, start:stop]:
            following += counts
            np.subtract(following, counts, out=counts)

    map_ranges(lambda a, b: places[:, a:b].sum(0, kind, ends[1:][a:b]), columns, places.size)
    np.cumsum(ends, out=ends)
    map_ranges(place, columns, places.size)
    rows, moved = np.empty(matrix.nnz, kind), np.empty(matrix.nnz)
    pairs = zip(pieces, places, strict=True)
    side_by_side([partial(_move, s.start, s.stop, given, own, rows, moved) for s, own in pairs])
    return moved, rows, ends
