"""X'(XV) for a dense X and a few vectors, which is bound by memory: X is read once."""

from typing import Any

import numpy as np

from mfshrink._arrays import aligned_zeros, spans
from mfshrink._kernels.arguments import by_width, frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, prefetch, splat, store
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_SLAB = 1024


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


@kernel(allocates=False)
def _gram_of_block(
    rows: Array,
    weights: Array,
    left: Array,
    offsets: Array,
    block: Array,
    out: Array,
    totals: Array,
    lanes: Any,
) -> None:
    """The same, with the block's columns side by side in place of the matrix's."""
    offset, total, width = load(offsets, 0, lanes), splat(0.0, lanes), len(lanes)
    p, last = len(block), len(rows) - 1
    for i in range(0, len(rows), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = -left[i] * offset, -left[j] * offset, -left[k] * offset, -left[m] * offset
        for at in range(p):
            v = load(block, at * width, lanes)
            a, b = a + rows[i, at] * v, b + rows[j, at] * v
            c, d = c + rows[k, at] * v, d + rows[m, at] * v
        a, b = a * weights[i], b * (weights[j] * (j > i))
        c, d = c * (weights[k] * (k > j)), d * (weights[m] * (m > k))
        total += left[i] * a + left[j] * b + left[k] * c + left[m] * d
        for at in range(p):
            prefetch(rows, (i + 4) * p + 4 * at)
            sums = load(out, at * width, lanes) + rows[i, at] * a + rows[j, at] * b
            store(out, at * width, sums + rows[k, at] * c + rows[m, at] * d)
    store(totals, 0, total)


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def _gram_by_columns(
    columns: Array,
    first: int,
    weights: Array,
    left: Array,
    offset: float,
    t: Array,
    v: Array,
    out: Array,
) -> float:
    """As `_gram`, for ``len(t)`` rows from `first` on, of a matrix that is stored by columns."""
    last, stop, total = len(v) - 1, first + len(t), 0.0
    for at in range(len(t)):
        t[at] = -left[at] * offset
    for i in range(0, len(v), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = v[i], v[j] * (j > i), v[k] * (k > j), v[m] * (m > k)
        p, q = columns[i, first:stop], columns[j, first:stop]
        r, s = columns[k, first:stop], columns[m, first:stop]
        for at in range(len(t)):
            t[at] += a * p[at] + b * q[at] + c * r[at] + d * s[at]
    for at in range(len(t)):
        t[at] *= weights[at]
        total += left[at] * t[at]
    for i in range(last, -1, -1):  # the latest read are still in the cache
        column, product = columns[i, first:stop], 0.0
        for at in range(len(t)):
            product += column[at] * t[at]
        out[i] += product
    return total


def dense_gram_product(
    array: Array, block: Array, weights: Array | None, left: Array | None, offsets: Array
) -> tuple[Array, ...]:
    """X'T and left'T, for ``T = weights * (X @ block - outer(left, offsets))`` and contiguous X.

    In Fortran order, X takes one column at a time.
    """
    is_by_rows = array.flags.c_contiguous
    lines = frozen(array if is_by_rows else array.T)
    by_row = [frozen(np.ones(len(array)) if a is None else a) for a in (weights, left)]

    def group(lanes: tuple[int, ...], block: Array, offsets: Array) -> tuple[Array, Array]:
        def part(first: int, last: int) -> tuple[Array, Array]:
            out, totals = aligned_zeros(block.shape), np.empty(len(lanes))
            own, flat = [values[first:last] for values in by_row], (block.ravel(), out.ravel())
            if len(lanes) > 1:
                _gram_of_block(lines[first:last], *own, offsets, block, out, totals, lanes)
            elif is_by_rows:
                totals[0] = _gram(lines[first:last], *own, offsets[0, 0], *flat)
            else:
                totals[0] = 0
                for rows in spans(last, _SLAB, first):
                    own, room = (
                        [values[rows] for values in by_row],
                        np.empty(rows.stop - rows.start),
                    )
                    totals += _gram_by_columns(lines, rows.start, *own, offsets[0, 0], room, *flat)
            return out, totals

        outs, totals = zip(*map_ranges(part, len(array), array.size / 4), strict=True)
        return np.sum(outs, axis=0), np.sum(totals, axis=0)

    return by_width(group, block, offsets[None, :])
