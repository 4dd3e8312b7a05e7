"""A preconditioner for sparse designs whose heaviest columns are collinear, as one-hot codes are.

The heavy columns and the intercept form one dense block that is solved exactly. The other columns
keep their diagonal, and a symmetric block Gauss-Seidel sweep couples the two.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mfshrink._arrays import quotient, scale_by
from mfshrink._devices.block import beside
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.weighted import relative_change
from mfshrink.operators.design import Design
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_arrays import scaled_rows

_HEAVY_COLUMNS = 512
_SAMPLE_ENTRIES = 60_000
_MAX_SETUP_PASSES = 25  # multiplications to set up, per entry of the design
_COLLINEAR = 0.05
_FEWEST_ENTRIES = 4
_STALE = 0.7


def _coupling_beside(matrix: Any, coupling: sp.csr_array) -> Any:
    if matrix.device is not None:
        return _DeviceCoupling(matrix.alike(coupling))
    from mfshrink._kernels.sparse import Rows

    return Rows(coupling)


class _DeviceCoupling:
    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def relax(self, rhs: Array, block: Array, inverse_diagonal: Array) -> tuple[Array, Array]:
        """As `Rows.relax`."""
        solution = scale_by(rhs - self.matrix.product(block), inverse_diagonal)
        return solution, self.matrix.adjoint_product(solution)


class BlockGaussSeidel:
    """The parts of the preconditioner that do not depend on lam."""

    def __init__(self, design: Design, heavy: Array, squares: Array) -> None:
        n, p = design.shape
        self.heavy, self.squared_norms, self.weights = heavy, squares, design.weights
        scale = np.ones(p) if design.column_scale is None else design.column_scale
        block, coupling = design.matrix.cross_products(heavy, design.weights)
        self.block = block * np.outer(scale[heavy], scale[heavy])
        if design.column_scale is not None:
            coupling = scaled_rows(coupling, scale)
            coupling.data *= scale[heavy][coupling.indices]
        total = n if design.weights is None else design.weights.sum()
        sums = total * design.right * scale
        if sums.any():
            coupling = sp.hstack([coupling, sp.csr_array(sums[:, None])], "csr")
            self.block = np.block([[self.block, sums[heavy, None]], [sums[heavy], total]])
        self._coupling = _coupling_beside(design.matrix, coupling)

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
            solution, coupled = self._coupling.relax(residual, first, light)
            solution[heavy] = first[:count] - own[:count] @ coupled
            return solution

        return apply
