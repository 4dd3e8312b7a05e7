"""X'(Xv) for a dense X and one vector, which is bound by memory: each row is read once."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._threads import map_ranges
from mfshrink._types import Array


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def _gram(rows: Array, weights: Array, left: Array, offset: float, v: Array, out: Array) -> float:
    total = 0.0
    for row in range(rows.shape[0]):
        product = -left[row] * offset
        for column in range(v.size):
            product += rows[row, column] * v[column]
        product *= weights[row]
        total += left[row] * product
        for column in range(v.size):
            out[column] += product * rows[row, column]
    return total


def dense_gram_product(
    array: Array, vector: Array, weights: Array | None, left: Array | None, offset: float
) -> tuple[Array, float]:
    """X't and left't, for ``t = weights * (X @ vector - offset * left)`` and a C-ordered X."""
    w, shares = (np.ones(len(array)) if given is None else given for given in (weights, left))

    def part(first: int, last: int) -> tuple[Array, float]:
        out, rows = np.zeros(len(vector)), slice(first, last)
        return out, _gram(array[rows], w[rows], shares[rows], offset, vector, out)

    outs, totals = zip(*map_ranges(part, len(array), array.size / 4), strict=True)
    return np.sum(outs, axis=0), sum(totals)
