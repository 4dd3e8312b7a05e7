"""X'(Xv) for a dense X and one vector, which is bound by memory: each row is read once."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, prefetch, store
from mfshrink._threads import map_ranges
from mfshrink._types import Array


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def _gram(rows: Array, weights: Array, left: Array, offset: float, v: Array, out: Array) -> float:
    """Four rows at a time. While they are added from the cache, the next four are asked for."""
    total, p, last = 0.0, v.size, len(rows) - 1
    for i in range(0, len(rows), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = -left[i] * offset, -left[j] * offset, -left[k] * offset, -left[m] * offset
        for at in range(p):
            a, b = a + rows[i, at] * v[at], b + rows[j, at] * v[at]
            c, d = c + rows[k, at] * v[at], d + rows[m, at] * v[at]
        a, b = a * weights[i], b * weights[j] * (j > i)
        c, d = c * weights[k] * (k > j), d * weights[m] * (m > k)
        total += left[i] * a + left[j] * b + left[k] * c + left[m] * d
        for at in range(0, p - 7, 8):
            for line in range(4):
                prefetch(rows, (i + 4) * p + 4 * at + 8 * line)
            sums = load(out, at, 8) + a * load(rows, i * p + at, 8) + b * load(rows, j * p + at, 8)
            store(out, at, sums + c * load(rows, k * p + at, 8) + d * load(rows, m * p + at, 8))
        for at in range(p - p % 8, p):
            out[at] += a * rows[i, at] + b * rows[j, at] + c * rows[k, at] + d * rows[m, at]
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
