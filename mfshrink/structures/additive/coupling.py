"""C, the rows of G that tie a factor's levels to the core."""

from functools import cached_property
from typing import Any

import scipy.sparse as sp

from mfshrink._arrays import contiguous, scale_by
from mfshrink._kernels.patience import kernels_repay
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.device_matrix import PortableMatrix
from mfshrink.structures.additive.blocks import Rotations

_DENSE = 1 / 3  # the share of entries from which BLAS is the quicker, in at most twice the memory


class Coupling(DropsCaches):
    """It is stored over the core's columns, and acts on its coordinates. `inverse` is 1 / D."""

    _caches = ("_rows",)

    def __init__(self, rows: sp.csr_array, rotations: Rotations, is_iterated: bool, device: Any):
        is_dense = device is None and rows.nnz > _DENSE * rows.shape[0] * rows.shape[1]
        self.matrix: Any = DenseMatrix(rows.toarray()) if is_dense else PortableMatrix(rows)
        self.rotations, self.entries = rotations, rows.nnz
        self._may_compile = is_iterated and device is None and not is_dense and rows.nnz > 0

    @property
    def _is_compiled(self) -> bool:
        return self._may_compile and kernels_repay(5 * self.entries)

    @cached_property
    def _rows(self) -> Any:
        from mfshrink._kernels.sparse import Rows

        return Rows(self.matrix.csr)

    def gathered(self, own: Array, inverse: Array) -> Array:
        """C' inv(D) own."""
        if self._is_compiled:
            return self.rotations.adjoint(self._rows.sweep(None, inverse, data=contiguous(own))[0])
        return self.rotations.adjoint(self.matrix.adjoint_product(scale_by(own, inverse)))

    def answer(self, own: Array | None, in_core: Array, inverse: Array) -> Array:
        """inv(D) (own - C in_core): how the factor answers these values of the core."""
        coef = contiguous(-self.rotations.to_coefficients(in_core))
        if own is None:
            return scale_by(self.matrix.product(coef), inverse)
        if self._is_compiled:
            return self._rows.sweep(coef, inverse, data=contiguous(own), keeps=True, adds=False)[2]
        return scale_by(own + self.matrix.product(coef), inverse)

    def gram(self, weights: Array) -> Array:
        """C' diag(weights) C."""
        return self.rotations.congruence(self.matrix.dense_gram(weights))
