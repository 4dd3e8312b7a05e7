"""A CSR matrix times a block, without the prefetching that `Rows.sweep` would waste on a band."""

from functools import partial
from typing import Any

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.arguments import by_width
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.row_loops import row_times
from mfshrink._kernels.simd import store
from mfshrink._kernels.sparse import Rows
from mfshrink._types import Array
from mfshrink.parallel.threads import side_by_side, threads_for


@kernel(allocates=False)
def _product(
    starts: Array, indices: Array, values: Array, block: Array, out: Array, lanes: Any
) -> None:
    for row in range(starts.size - 1):
        product = row_times(starts[row], starts[row + 1], indices, values, block, lanes)
        store(out, row * len(lanes), product)


def product(rows: Rows, block: Array) -> Array:
    """X @ block."""

    def group(lanes: tuple[int, ...], block: Array) -> tuple[Array]:
        out = aligned_empty((len(rows.starts) - 1, len(lanes)))
        pieces = rows.pieces(threads_for(rows.entries * (1 + len(lanes) / 2)))
        side_by_side([partial(_product, *rows.arrays(s), block, out[s], lanes) for s in pieces])
        return (out,)

    return by_width(group, block)[0]
