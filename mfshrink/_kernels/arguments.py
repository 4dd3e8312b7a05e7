"""Putting arrays in the few forms that kernels are compiled for."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty, contiguous, spans
from mfshrink._types import Array
from mfshrink.parallel.passes import copy_into

_WIDTHS = (1, 4, 8)
_ENTRIES_PER_ROW = 12  # what a row's mispredicted branches cost


def frozen(array: Array) -> Array:
    """A read-only view, so that writable and read-only inputs share one compiled kernel."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


NOTHING = frozen(np.empty(0))


def row_pieces(starts: Array, count: int) -> list[slice]:
    """Up to `count` groups of the rows of a CSR matrix, with about equal work."""

    def work_before(row: int) -> int:
        return int(starts[row]) + _ENTRIES_PER_ROW * row

    size = len(starts) - 1
    shares = (work_before(size) * piece / count for piece in range(1, count))
    cuts = sorted({bisect_left(range(size), work, key=work_before) for work in shares} - {0, size})
    return list(map(slice, [0, *cuts], [*cuts, size]))


def _padded(block: Array, width: int) -> Array:
    fits = block.shape[1] == width and block.flags.carray
    if fits and (width == 1 or len(block) < 1000 or block.ctypes.data % (8 * width) == 0):
        return block
    padded = aligned_empty((len(block), width))
    copy_into(padded[:, block.shape[1] :], 0)
    copy_into(padded[:, : block.shape[1]], block)
    return padded


def by_width(task: Callable[..., Any], *blocks: Array) -> tuple[Array, ...]:
    """Run `task` on groups of columns, padded to a width that has a kernel."""
    if blocks[0].shape[1] == 1 and all(block.flags.carray for block in blocks):
        return tuple(task((0,), *blocks))
    results = []
    for group in spans(blocks[0].shape[1], _WIDTHS[-1]):
        count = group.stop - group.start
        width = next(width for width in _WIDTHS if width >= count)
        outputs = task((0,) * width, *(_padded(block[:, group], width) for block in blocks))
        results.append([contiguous(output[..., :count]) for output in outputs])
    if len(results) == 1:
        return tuple(results[0])
    return tuple(np.concatenate(parts, axis=-1) for parts in zip(*results, strict=True))
