"""The products of a graph's edges, wherever the block is."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import scale_by
from mfshrink._devices.block import device_of
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array
from mfshrink.structures.graph.kernels import NOTHING, Edges

_SHORT_ROW = 32  # with more edges to a node, a block of their differences is too large


class PortableEdges(Edges):
    """A device takes sparse products in place of the kernels."""

    def __init__(self, matrix: Any, *span: Any) -> None:
        super().__init__(matrix, *span)
        self._whole = matrix

    @cached_property
    def _laplacian(self) -> list[Any]:
        """Its factors, from the right. Differences come first, which keeps their digits."""
        upper = sp.triu(self._whole, 1, "coo")
        every, signs = np.tile(np.arange(upper.nnz), 2), np.repeat([1.0, -1.0], upper.nnz)
        differences = sp.csr_array((signs, (every, np.r_[upper.coords])), (upper.nnz, self.size))
        sums = sp.csr_array(differences.T * upper.data)
        return (
            [differences, sums] if 0 < upper.nnz <= _SHORT_ROW * self.size else [sums @ differences]
        )

    def differences(
        self, block: Array, scale: float, shifts: Array = NOTHING, other: Array | None = None
    ) -> Array:
        if device_of(block) is None:
            return super().differences(block, scale, shifts, other)
        image, other = block, block if other is None else other
        for factor in self._laplacian:
            image = sparse_beside(factor, image) @ image
        return scale * image + scale_by(other, shifts) if shifts.size else scale * image

    def residual(
        self, rhs: Array, block: Array, scale: float, shifts: Array, gains: Array = NOTHING
    ) -> Array:
        if device_of(block) is None:
            return super().residual(rhs, block, scale, shifts, gains)
        left = rhs - self.differences(block, scale, shifts)
        return block + scale_by(left, gains) if gains.size else left

    def product(self, block: Array, onto: Array | None = None) -> Array:
        if device_of(block) is None:
            return super().product(block, onto)
        image = sparse_beside(self._whole, block) @ block
        return image if onto is None else onto + image
