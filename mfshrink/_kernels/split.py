"""The Gram matrix of some chosen columns of a CSR matrix.

`slots` holds each chosen column's new number, and -1 for the others.
"""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, store
from mfshrink._types import Array

RUN = 4  # neighbouring columns, such as a B-spline's, that one vector instruction takes


@kernel(allocates=False)
def _add_half_gram(
    starts: Array,
    indices: Array,
    values: Array,
    weights: Array,
    slots: Array,
    block: Array,
    firsts: Array,
    runs: Array,
) -> None:
    stride, run = np.uint64(block.shape[1]), np.uint64(RUN)
    for row in range(starts.size - 1):
        count, first = 0, -RUN - 1
        for at in range(starts[row], starts[row + 1]):
            slot = slots[indices[at]]
            if slot < 0:
                continue
            if not 0 <= slot - first < RUN:
                firsts[count] = first = slot
                for lane in range(RUN):
                    runs[count, lane] = 0.0
                count += 1
            runs[count - 1, slot - first] += values[at]
        for left in range(np.uint64(count)):
            for lane in range(run):
                factor = weights[row] * runs[left, lane]
                if factor == 0:
                    continue
                line = (firsts[left] + lane) * stride
                for right in range(left):
                    place = line + firsts[right]
                    store(
                        block,
                        place,
                        load(block, place, RUN) + factor * load(runs, right * run, RUN),
                    )
                place = line + firsts[left]
                store(
                    block,
                    place,
                    load(block, place, RUN) + 0.5 * factor * load(runs, left * run, RUN),
                )


def chosen_gram(
    starts: Array, indices: Array, values: Array, weights: Array, slots: Array, count: int
) -> Array:
    """A matrix that gives C'WC once its transpose is added, for the `count` chosen columns C."""
    block, longest = np.zeros((count, count + RUN)), int(np.diff(starts).max(initial=0))
    scratch = np.empty(longest, np.uint64), np.empty((longest, RUN))
    _add_half_gram(starts, indices, values, weights, slots, block, *scratch)
    return block[:, :count]
