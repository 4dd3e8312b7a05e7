"""One lam of a design whose smaller Gram matrix is formed: a Cholesky factor, not eigenvectors."""

import numpy as np
from scipy.linalg import lapack

from mfshrink._arrays import EPS
from mfshrink._types import Array
from mfshrink.operators.design import Design
from mfshrink.parallel.threads import lapack_threads

# The error is taken as this, times the condition number.
_BACKWARD_ERROR = 4 * EPS
_FEWEST_STEPS = 12


def steps_before_forming(design: Design, columns: int) -> float:
    """The CG steps worth trying on so many columns before the Gram matrix is formed, or 0."""
    steps = design.matrix.forming_cost / np.sqrt(columns)
    return steps if steps >= _FEWEST_STEPS else 0


class Cholesky:
    """The inverse of D'D + diag(shifts), with an estimate of its relative `error`.

    That is infinite if the matrix is not numerically positive definite. `cancellation` is the
    ratio by which centring shrank the sums of squares.
    """

    def __init__(self, design: Design, shifts: Array | float, cancellation: float = 1.0) -> None:
        diagonal = np.maximum(design.formed_gram.diagonal() + shifts, 0)
        self._scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))[:, None]
        matrix = design.formed_gram * self._scale
        matrix *= self._scale.T
        np.fill_diagonal(matrix, 1)
        norm = lapack.dlange("1", matrix.T)
        with lapack_threads(len(matrix) ** 3 / 3):
            self._factor, failed = lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)
            reciprocal = 0 if failed else lapack.dpocon(self._factor, norm)[0]
        self.error = _BACKWARD_ERROR * cancellation / reciprocal if reciprocal > 0 else np.inf

    def __call__(self, block: Array) -> Array:
        with lapack_threads(2 * len(block) * block.size):
            solution = lapack.dpotrs(self._factor, block * self._scale, overwrite_b=True)[0]
        return np.multiply(solution, self._scale, order="C")
