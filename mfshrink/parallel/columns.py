"""Blocks with a row for each column of X, which travel without those that a worker never meets."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import aligned_copy, aligned_zeros
from mfshrink._types import Array
from mfshrink.parallel.passes import added

_WORTH_PICKING = 0.75  # of the rows: any more are sent sooner with the rest than picked out


def mask_of(used: Iterable[Array], size: int) -> Array | None:
    """The union of some masks of packed bits; None if it holds most of the `size` columns."""
    union = np.bitwise_or.reduce(list(used))
    return union if np.bitwise_count(union).sum() <= _WORTH_PICKING * size else None


def _as_items(block: Array) -> Array:
    """Each row as one item, which NumPy indexes far more quickly."""
    return block.view(f"V{block.itemsize * block.shape[1]}")[:, 0]


@dataclass(frozen=True)
class ColumnBlock:
    """The rows of a block of `size` rows that a `mask` marks, or all. The others count as 0."""

    values: Array
    size: int
    mask: Array | None = None

    @classmethod
    def of(cls, block: Array) -> "ColumnBlock":
        return cls(block, len(block))

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def _marked(self, mask: Array) -> Array:
        return np.unpackbits(mask, count=self.size).view(bool)

    def narrowed(self, mask: Array | None) -> "ColumnBlock":
        """Only the rows in a mask, which lies within its own."""
        if mask is None:
            return self
        wanted = self._marked(mask)
        wanted = wanted if self.mask is None else wanted[self._marked(self.mask)]
        return ColumnBlock(self.values.take(np.flatnonzero(wanted), axis=0), self.size, mask)

    def whole(self) -> Array:
        """The block as the kernels want it: writable, and on a cache line. It may be `values`."""
        if self.mask is None:
            is_fit = self.values.flags.carray and self.values.ctypes.data % 64 == 0
            return self.values if is_fit else aligned_copy(self.values)
        block = aligned_zeros((self.size, self.values.shape[1]))
        _as_items(block)[self._marked(self.mask)] = _as_items(np.ascontiguousarray(self.values))
        return block

    def plus(self, others: "Iterable[ColumnBlock]", *, in_place: bool = False) -> "ColumnBlock":
        """The sum, with every row."""
        total = self.values
        if self.mask is not None:
            total = self.whole()
        elif not (in_place and total.flags.carray):
            total = aligned_copy(total)
        for other in others:
            if other.mask is None:
                added(total, [other.values])
            else:
                rows = np.flatnonzero(self._marked(other.mask))
                _as_items(total)[rows] = _as_items(total.take(rows, axis=0) + other.values)
        return ColumnBlock.of(total)
