"""Cholesky factorisation of a sparse matrix whose entries lie in a narrow band."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from mfshrink._arrays import zeros_like
from mfshrink._devices.block import device_of
from mfshrink._types import Array
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.structures.graph.coupling import Coupling
from mfshrink.structures.graph.doubling import BandSolves

# Shares of the diagonal to add, until one outweighs the rounding of a nearly singular matrix.
LIFTS = (2e-16, 1e-14, 1e-11, 1e-8)


def bandwidth(coupling: Coupling, power: int = 1) -> int:
    """The half-width of the band of M to a power, in the better of two orders."""
    return min(power * min(coupling.bandwidth, coupling.traversal.bandwidth), coupling.size - 1)


class Band:
    """A power of M in LAPACK's storage, ready to be shifted and factorised."""

    def __init__(self, coupling: Coupling, power: int = 1) -> None:
        matrix, walk = coupling.assembled, coupling.traversal
        for _ in range(power - 1):
            matrix = matrix @ coupling.assembled
        self.order: Any = slice(None)
        if walk.bandwidth < coupling.bandwidth:
            self.order, matrix = walk.order, matrix[walk.order][:, walk.order]
        entries = matrix.tocoo()
        lower = (entries.row >= entries.col) & (entries.data != 0)
        offsets, columns = (entries.row - entries.col)[lower], entries.col[lower]
        self._lower = np.zeros((offsets.max(initial=0) + 1, coupling.size), order="F")
        self._lower[offsets, columns] = entries.data[lower]

    def factor(self, shifts: Array, scale: float) -> "BandFactor":
        """The factor of ``diag(shifts) + scale * M``."""
        for lift in LIFTS:
            lower = scale * self._lower
            lower[0] = (1 + lift) * lower[0] + shifts[self.order]
            lower[0, lower[0] == 0] = 1e-200  # an empty row is no obstacle
            factor, failed = lapack.dpbtrf(lower, lower=True, overwrite_ab=True)
            if not failed:
                return BandFactor(factor, self.order, lift)
        raise NotPositiveDefinite("the penalty must be positive semidefinite, and is not")


class BandFactor:
    """Called on a block, it applies the inverse. `lift` is the share added to the diagonal."""

    _placed: BandSolves | None = None

    def __init__(self, factor: Array, order: Any, lift: float) -> None:
        self._factor, self._order, self.lift = factor, order, lift

    def __call__(self, rhs: Array) -> Array:
        solution, ordered = zeros_like(rhs), rhs[self._order]
        if device := device_of(rhs):
            self._placed = self._placed or BandSolves(self._factor, device)
            solution[self._order] = self._placed(ordered)
        else:
            solution[self._order] = lapack.dpbtrs(self._factor, ordered, lower=True)[0]
        return solution

    def root(self) -> Any:
        """A CSR array F for which FF' is the matrix."""
        width, size = self._factor.shape
        lower = sp.dia_array((self._factor, -np.arange(width)), (size, size)).tocsr()
        return lower[np.argsort(np.arange(size)[self._order])]

    def inverse_diagonal(self) -> Array:
        from mfshrink.structures.graph.kernels import band_inverse_diagonal

        diagonal = np.empty(self._factor.shape[1])
        diagonal[self._order] = band_inverse_diagonal(np.ascontiguousarray(self._factor.T))
        return diagonal
