"""A sparse factor of a power of a Laplacian whose graph is nearly a forest, so has little fill."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.structures.graph.band import LIFTS
from mfshrink.structures.graph.coupling import Coupling

_MOST_CYCLES, _MOST_WORK = 300, 2e9


def is_nearly_forest(coupling: Coupling, power: int) -> bool:
    """Whether the graph has few cycles, and no hubs that would make the power dense."""
    matrix = coupling.matrix
    edges = (matrix.nnz - np.count_nonzero(matrix.diagonal())) / 2
    if edges - coupling.size + len(coupling.traversal.bounds) - 1 > _MOST_CYCLES:
        return False
    pattern = sp.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
    walks = np.ones(coupling.size)
    for _ in range(power):
        walks += pattern @ walks
    return bool(np.minimum(walks, coupling.size) @ walks <= _MOST_WORK)


def sparse_inverse(coupling: Coupling, power: int, weights: Array, lam: float) -> BlockMap:
    """The inverse of ``W + lam M^power``."""
    penalty = lam * sp.linalg.matrix_power(coupling.assembled, power)
    for lift in LIFTS[1:]:
        system = sp.csc_array(penalty + sp.diags_array(weights + lift * penalty.diagonal()))
        factor = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        if factor.U.diagonal().min() > 0:
            return lambda block, factor=factor: np.ascontiguousarray(factor.solve(block))  # type: ignore[misc]
    raise NotPositiveDefinite("the penalty must be positive semidefinite, and is not")
