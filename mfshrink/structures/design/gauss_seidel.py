"""A preconditioner for sparse designs whose heaviest columns are collinear, as one-hot codes are.

The heavy columns and the intercept form one dense block that is solved exactly. The other columns
keep their diagonal, and a symmetric block Gauss-Seidel sweep couples the two.
"""

from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import quotient
from mfshrink._devices.block import beside
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.weighted import relative_change
from mfshrink.operators.design import Design
from mfshrink.operators.sparse_arrays import scaled_rows
from mfshrink.operators.sparse_matrix import SparseMatrix

_HEAVY_COLUMNS = 512
_SAMPLE_ENTRIES = 60_000
_MAX_SETUP_PASSES = 25  # multiplications to set up, per entry of the design
_COLLINEAR = 0.05
_FEWEST_ENTRIES = 4
_STALE = 0.7


class BlockGaussSeidel:
    """The parts of the preconditioner that do not depend on lam."""

    def __init__(self, design: Design, heavy: Array, squares: Array) -> None:
        n, p = design.shape
        self.heavy, self.squared_norms, self.weights = heavy, squares, design.weights
        scale = np.ones(p) if design.column_scale is None else design.column_scale
        block, coupling = design.matrix.cross_products(heavy, design.weights)
        if design.column_scale is not None:
            block = block * np.outer(scale[heavy], scale[heavy])
            coupling = scaled_rows(coupling, scale)
            coupling.data *= scale[heavy][coupling.indices]
        total = n if design.weights is None else design.weights.sum()
        self._sums = sums = total * design.right * scale  # the coupling to the intercept
        self.block = np.block([[block, sums[heavy, None]], [sums[heavy], total]])
        matrix: Any = design.matrix
        self._coupling = matrix.alike(coupling) if matrix.device else SparseMatrix(coupling)

    @classmethod
    def if_worthwhile(cls, design: Design, uncentred_norms: Array) -> "BlockGaussSeidel | None":
        """The preconditioner, if a sample of rows shows that it is cheap and needed."""
        matrix, (n, p) = design.matrix, design.shape
        if matrix.nnz is None or matrix.nnz < _SAMPLE_ENTRIES / 2:
            return None
        count = min(_HEAVY_COLUMNS, p // 4, int(np.sqrt(matrix.nnz) / 2))
        heavy = np.sort(np.argpartition(uncentred_norms, p - count - 1)[p - count :])
        heavy = heavy[uncentred_norms[heavy] > 0]
        size = min(n, max(4 * count, n * _SAMPLE_ENTRIES // max(1, matrix.nnz)))
        sample = matrix.rows_at(np.sort(np.random.default_rng(0).choice(n, size, replace=False)))
        part = sample[:, heavy]
        # Columns that the sample barely meets would look collinear by chance.
        part = part[:, np.bincount(part.indices, minlength=len(heavy)) >= _FEWEST_ENTRIES]
        setup = np.diff(part.indptr) @ np.diff(sample.indptr).astype(np.float64)
        if not part.nnz or setup > _MAX_SETUP_PASSES * sample.nnz:
            return None
        gram = (part.T @ part).toarray()
        diagonal = gram.diagonal().copy()
        if design.right is not None and design.right.any():
            sums = part.sum(axis=0)
            gram -= np.outer(sums, sums / size)
        gram[np.diag_indices_from(gram)] += (diagonal == 0) - _COLLINEAR * diagonal
        is_definite = scipy.linalg.lapack.dpotrf(gram.T, overwrite_a=True)[1] == 0
        return None if is_definite else cls(design, heavy, uncentred_norms)

    def suits(self, weights: Array | None) -> bool:
        """Whether the steps that it would waste under these weights cost less than a new one."""
        if weights is None or self.weights is None:
            return False
        return relative_change(self.weights[:, None], weights[:, None]) < _STALE

    def at(self, shifts: Array) -> BlockMap:
        """An approximate inverse of D'D + diag(shifts)."""
        heavy, count = self.heavy, len(self.heavy)
        block = self.block.copy()
        # A touch more than rounding error keeps a collinear block definite at tiny lam.
        block[range(count), range(count)] += np.maximum(
            shifts[heavy], 1e-12 * self.squared_norms[heavy]
        )
        factor = scipy.linalg.cholesky(block.T, overwrite_a=True, check_finite=False)
        upper = scipy.linalg.lapack.dpotri(factor, overwrite_c=True)[0]
        inverse = np.add(upper, upper.T, order="C")
        np.fill_diagonal(inverse, upper.diagonal())
        diagonal = self.squared_norms + shifts
        light = quotient(1, diagonal)
        light[heavy] = 0

        def apply(residual: Array) -> Array:
            own = beside(inverse, residual)
            first = own[:, :count] @ residual[heavy]
            terms = -first[:count], light, self._sums, first[count]
            coupled, total, solution = self._coupling.sweep(residual, *terms)
            solution[heavy] = first[:count] - own[:count] @ np.vstack([coupled, total[None]])
            return solution

        return apply
