"""A matrix that is centred, weighted and scaled without being rewritten."""

from functools import cached_property

import numpy as np

from mfshrink._arrays import resident_totals, scale_by
from mfshrink._blocks import finish_gram, scale_rows
from mfshrink._devices.block import beside, device_of, to_host
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.operators.matrix import Matrix
from mfshrink.parallel.passes import map_rows

FAR_FROM_ZERO = 100  # mean^2 / variance, past which implicit centring would lose digits


class Design(BlockOperator):
    """``diag(row_scale) (X - outer(left, right)) diag(column_scale)``. None stands for ones.

    Centring is ``right`` = the column means. Zeros there mean no centring. `is_centred` promises
    that they are the means under these row weights, or that this is the transpose of such a design.
    """

    def __init__(
        self,
        matrix: Matrix,
        row_scale: Array | None,
        column_scale: Array | None,
        left: Array | None,
        right: Array | None,
        is_centred: bool = False,
    ) -> None:
        super().__init__(matrix.shape)
        self.matrix, self.row_scale, self.column_scale = matrix, row_scale, column_scale
        self.left, self.right, self.is_centred = left, right, is_centred
        self.device, self.rounding = matrix.device, matrix.rounding
        self.weights = None if row_scale is None else row_scale**2

    @cached_property
    def _right(self) -> Array:
        return np.ones(self.shape[1]) if self.right is None else self.right

    @cached_property
    def _scales(self) -> Array:
        return np.ones(self.shape[1]) if self.column_scale is None else self.column_scale

    @cached_property
    def _no_shifts(self) -> Array:
        return np.zeros(self.shape[1])

    def transposed(self) -> "Design":
        return self._transposed

    @cached_property
    def _transposed(self) -> "Design":
        matrix = self.matrix.transposed()
        return Design(
            matrix, self.column_scale, self.row_scale, self.right, self.left, self.is_centred
        )

    def unweighted(self) -> "Design":
        """The same design with every row at full weight."""
        return Design(self.matrix, None, self.column_scale, self.left, self.right)

    def apply(self, block: Array) -> Array:
        block = scale_by(block, self.column_scale)
        rows = less_outer(self.matrix.product(block), self.left, resident_totals(self.right, block))
        return scale_by(rows, self.row_scale)

    def apply_adjoint(self, block: Array) -> Array:
        block = scale_by(block, self.row_scale)
        offsets = resident_totals(self.left, block)
        columns = less_outer(self.matrix.adjoint_product(block), self.right, offsets)
        return scale_by(columns, self.column_scale)

    def gram(self, block: Array, shifts: Array | None = None) -> Array:
        """``(D'D + diag(shifts)) @ block`` for this design D, in one pass over the matrix."""
        scaled = block if self.column_scale is None else scale_rows(block, self.column_scale)
        # Centring the rows before the second product keeps the cancellation from being squared.
        out, totals = self.matrix.gram(
            scaled, self.weights, self.left, resident_totals(self._right, scaled)
        )
        shifts = self._no_shifts if shifts is None else shifts
        return finish_gram(out, self._right, totals, self._scales, shifts, block)

    @cached_property
    def formed_gram(self) -> Array:
        """D'D, as an array."""
        gram = self.matrix.dense_gram(self.weights)
        left = 1.0 if self.left is None else self.left
        if np.any(left) and self._right.any():
            weighted = left * (np.ones(self.shape[0]) if self.weights is None else self.weights)
            total = (weighted * left).sum()
            if not self.is_centred:
                cross = to_host(self.matrix.adjoint_product(weighted[:, None]))[:, 0]
            elif self.left is None:
                cross = total * self._right
            else:
                cross = gram @ self._scales**2 / (self._scales @ self._scales)
            update = np.outer(cross - total / 2 * self._right, self._right)
            gram -= update + update.T
        return gram if self.column_scale is None else gram * np.outer(self._scales, self._scales)


def less_outer(image: Array, left: Array | None, offsets: Array) -> Array:
    """``image - outer(left, offsets)``, overwriting the image."""
    if device_of(image):
        image -= offsets if left is None else np.outer(beside(left, image), offsets)
    elif offsets.any():

        def subtract(rows: Array, left: Array | None) -> None:
            rows -= offsets if left is None else np.outer(left, offsets)

        map_rows(subtract, image, to_host(left))
    return image
