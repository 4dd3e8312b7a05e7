"""One pass over a CSR matrix that parts some chosen columns from the rest."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._types import Array

Parts = tuple[Array, Array, Array]


@kernel
def split_columns(
    starts: Array, indices: Array, values: Array, weights: Array, slots: Array, block: Array
) -> tuple[Parts, Parts]:
    """The CSR arrays of the chosen columns C, and of W times the others. C'WC is added to `block`.

    `slots` holds each chosen column's new number, and -1 for the others.
    """
    rows, room = starts.size - 1, starts[-1] - starts[0]
    own_starts, other_starts = np.zeros(rows + 1, starts.dtype), np.zeros(rows + 1, starts.dtype)
    own, others = np.empty(room, indices.dtype), np.empty(room, indices.dtype)
    own_values, other_values = np.empty(room), np.empty(room)
    kept = left = 0
    for row in range(rows):
        for at in range(starts[row], starts[row + 1]):
            slot = slots[indices[at]]
            own[kept], own_values[kept] = slot, values[at]
            others[left], other_values[left] = indices[at], weights[row] * values[at]
            kept, left = kept + (slot >= 0), left + (slot < 0)
        own_starts[row + 1], other_starts[row + 1] = kept, left
        for first in range(np.uint64(own_starts[row]), np.uint64(kept)):
            line, factor = block[np.uint64(own[first])], weights[row] * own_values[first]
            for second in range(np.uint64(own_starts[row]), np.uint64(kept)):
                line[np.uint64(own[second])] += factor * own_values[second]
    chosen = own_values[:kept], own[:kept], own_starts
    return chosen, (other_values[:left], others[:left], other_starts)
