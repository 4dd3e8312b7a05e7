"""Restoring the symmetry and the null space of a penalty that was stored in low precision."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._types import Array

_STEPS = 200  # a vector that is still rough then fails the test of `_excess`


def without_rounding(penalty: Any, eps: float) -> Any:
    """A dense or sparse penalty, moved by no more than rounding to `eps` could have moved it."""
    if abs(penalty - penalty.T).max() > 4 * eps * penalty.diagonal().max():
        return penalty
    penalty = (penalty + penalty.T) / 2
    matrix = sp.csr_array(penalty)
    excess = _excess(matrix, np.ones(matrix.shape[0]), eps)
    # A normalised Laplacian frees another vector than the constants, and is never dominant.
    if (matrix.sum(axis=1) < excess).any() and sp.triu(matrix, 1).max() <= 0:
        excess = _excess(matrix, _softest(matrix), eps)
    blur = sp.diags_array(excess)
    return sp.csr_array(penalty - blur) if sp.issparse(penalty) else penalty - blur.toarray()


def _excess(matrix: sp.csr_array, vector: Array, eps: float) -> Array:
    """What to take off the diagonal so that it annihilates a vector, in the rows that nearly do."""
    images, counts = matrix @ vector, np.diff(matrix.indptr)
    is_blur = np.abs(images) < eps * np.sqrt(counts) * (abs(matrix) @ vector)
    return np.divide(images, vector, out=np.zeros(len(vector)), where=is_blur & (vector > 0))


def _softest(matrix: sp.csr_array) -> Array:
    """The lowest eigenvector of each component, if its eigenvalue is all but 0."""
    from pyamg import smoothed_aggregation_solver
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import cg

    labels = connected_components(matrix, directed=False)[1]
    pinned = np.zeros(len(labels))
    pinned[np.unique(labels, return_index=True)[1]] = 1
    free = sp.diags_array(1 - pinned)
    system = sp.csr_array(free @ matrix @ free + sp.diags_array(pinned))
    system.indices, system.indptr = sp.safely_cast_index_arrays(system)
    # Its default estimate of a spectral radius would draw on NumPy's global generator.
    solver = smoothed_aggregation_solver(system, smooth=("jacobi", {"weighting": "local"}))
    vector, diagonal, pull = pinned, matrix.diagonal(), 0 * pinned
    for _ in range(2):  # the second spreads what the first leaves at the pinned nodes
        rhs = free @ (pull - matrix @ vector)
        vector = (
            vector + cg(system, rhs, rtol=1e-10, maxiter=_STEPS, M=solver.aspreconditioner())[0]
        )
        costs, sizes = (
            np.bincount(labels, vector * v) for v in (matrix @ vector, diagonal * vector)
        )
        pull = (costs / np.where(sizes > 0, sizes, 1))[labels] * diagonal * vector
    return vector
