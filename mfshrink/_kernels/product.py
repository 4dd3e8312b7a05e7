"""A CSR matrix times a block whose rows are SIMD vectors."""

from typing import Any

from mfshrink._arrays import aligned_empty
from mfshrink._kernels.arguments import by_width
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import store
from mfshrink._kernels.sparse import Rows, _row_times
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges


@kernel(allocates=False)
def _product(
    starts: Array, indices: Array, values: Array, block: Array, out: Array, lanes: Any
) -> None:
    for row in range(starts.size - 1):
        product = _row_times(starts[row], starts[row + 1], indices, values, block, lanes)
        store(out, row * len(lanes), product)


def product(rows: Rows, block: Array) -> Array:
    """X @ block."""
    starts = rows.starts

    def group(lanes: tuple[int, ...], block: Array) -> tuple[Array]:
        out = aligned_empty((len(starts) - 1, len(lanes)))

        def part(first: int, last: int) -> None:
            own = starts[first : last + 1]
            _product(own, rows.indices, rows.values, block, out[first:last], lanes)

        map_ranges(part, len(out), int(starts[-1]) * (1 + len(lanes) / 2))
        return (out,)

    return by_width(group, block)[0]
