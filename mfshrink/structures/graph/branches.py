"""The trees that hang from a graph, solved exactly: multigrid is at its slowest on them."""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import scale_by
from mfshrink._devices.block import device_of
from mfshrink._types import Array, BlockMap
from mfshrink.structures.graph.coupling import Coupling
from mfshrink.structures.graph.doubling import ForestSolves


class Branches:
    """The nodes of a dominant M that lie on no cycle, and between none.

    Attributes
    ----------
    core
        The other nodes.
    """

    def __init__(self, coupling: Coupling) -> None:
        from mfshrink.structures.graph.branch_kernels import peel

        self._coupling, matrix = coupling, coupling.matrix
        self._nodes, self._parents, self._ties = peel(matrix.indptr, matrix.indices, matrix.data)
        is_core = np.ones(coupling.size, bool)
        is_core[self._nodes] = False
        self.core = np.flatnonzero(is_core)

    def core_coupling(self) -> Coupling:
        """The Laplacian of the edges within the core."""
        edges = self._coupling.matrix[self.core][:, self.core]
        return Coupling(sp.csr_array(self._coupling.sign * edges), is_adjacency=True)

    def _factor(self, weights: Array, lam: float) -> tuple[Array, Array, Array]:
        """Each node's multiplier and inverse pivot, and the weights that the core is left with."""
        from mfshrink.structures.graph.branch_kernels import eliminate

        ties, shifts = lam * self._ties, weights + lam * self._coupling.excess
        inverses = np.empty(len(ties))
        eliminate(self._nodes, self._parents, ties, shifts, inverses)
        return ties * inverses, inverses, shifts[self.core]

    def inverse_diagonal(self, weights: Array, lam: float) -> Array:
        """The diagonal of ``(W + lam M)^-1``, for a graph with no core."""
        from mfshrink.structures.graph.branch_kernels import outwards

        (shares, inverses, _), diagonal = self._factor(weights, lam), np.ones((len(weights), 1))
        outwards(self._nodes, self._parents, shares**2, inverses, diagonal)
        return diagonal[:, 0]

    def inverse(
        self, weights: Array, lam: float, of_core: Callable[[Array, float], BlockMap] | None
    ) -> BlockMap:
        """An inverse of ``W + lam M``, as exact as the one that `of_core` gives for the core."""
        from mfshrink.structures.graph.branch_kernels import inwards, outwards

        tree, (shares, inverses, left) = (self._nodes, self._parents), self._factor(weights, lam)
        inner = of_core and of_core(left, lam)

        @cache
        def for_devices() -> tuple[ForestSolves, Array]:
            scales = np.ones(size := len(weights))
            scales[self._nodes] = inverses
            return ForestSolves(sp.csr_array((shares, tree[::-1]), (size, size))), scales

        def apply(residual: Array) -> Array:
            block = residual.copy()
            if device_of(block):
                forest, scales = for_devices()
                block = forest(block)
            else:
                inwards(*tree, shares, block)
            if inner:
                block[self.core] = inner(block[self.core])
            if device_of(block):
                return forest(scale_by(block, scales), transposed=True)
            outwards(*tree, shares, inverses, block)
            return block

        return apply
