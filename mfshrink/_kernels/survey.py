"""One pass over a square CSR matrix, for all that its entries tell of its spectrum."""

from typing import Any

import numpy as np

from mfshrink._kernels.arguments import NOTHING, frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.sparse import Rows
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_ONE, _ODD = np.uint64(1), np.uint64(0x9E3779B97F4A7C15)  # the second is for Fibonacci hashing


@kernel(allocates=False)
def _survey(
    matrix: Any, scaling: Array, diagonals: Array, first: int, last: int, out: Array
) -> None:
    starts, indices, values = matrix
    trace, squares, skew, disorder = 0.0, 0.0, 0.0, 0
    lower = least = np.inf
    upper = greatest = -np.inf
    for row in range(np.uint64(first), np.uint64(last)):
        own, key, previous = scaling[row] if scaling.size else 1.0, row * row * _ODD, np.int64(-1)
        diagonal = length = square = twist = 0.0
        for at in range(starts[row], starts[row + _ONE]):
            column, value = np.uint64(indices[at]), values[at] if values.size else 1.0
            other = scaling[column] if scaling.size else 1.0
            diagonal += value if column == row else 0.0
            length += abs(value)
            square += (value * own) * (value * other)
            # A random weight that changes sign with the order of the row and the column.
            weight = np.int64(column * column * _ODD - key)
            twist += value * (min(own, other) if scaling.size else 1.0) * weight
            disorder += int(np.int64(column) <= previous)
            previous = np.int64(column)
        centre, radius = own * diagonal, own * (length - abs(diagonal))
        trace, squares, skew = trace + centre, squares + square, skew + twist
        lower, upper = min(lower, centre - radius), max(upper, centre + radius)
        diagonals[row] = diagonal
        least, greatest = min(least, diagonal), max(greatest, diagonal)
    out[0], out[1], out[2], out[3] = trace, squares, skew / 2.0**62, disorder
    out[4], out[5], out[6], out[7] = lower, least, upper, greatest


def survey(rows: Rows, scaling: Array | None, diagonal: Array) -> tuple[float, ...]:
    """Of ``diag(scaling) A``: the sums, then the least values, then the greatest.

    The sums are its trace, that of its square, a random combination of the entries of A - A', and
    the count of entries that are not in ascending order. The extremes are those of Gershgorin's
    discs, and of the diagonal of A itself, which is written to `diagonal`.
    """
    matrix = rows.starts, rows.indices, rows.values
    factors = NOTHING if scaling is None else frozen(scaling)

    def part(first: int, last: int) -> Array:
        _survey(matrix, factors, diagonal, first, last, out := np.empty(8))
        return out

    parts = np.array(map_ranges(part, len(rows.starts) - 1, 4 * rows.entries))
    return (*parts[:, :4].sum(axis=0), *parts[:, 4:6].min(axis=0), *parts[:, 6:].max(axis=0))
