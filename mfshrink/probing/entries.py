"""What the entries of a stored symmetric matrix tell of its spectrum, and a preconditioner."""

from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import CHUNK_ENTRIES, EPS, column_products, quotient, scale_by, spans
from mfshrink._devices.block import moved_like, to_device, to_host
from mfshrink._types import Array
from mfshrink.operators.base import StoredOperator

# A block of longer vectors leaves the cache, which costs more than sharing such short rows saves.
_LONG, _SHORT_ROWS = 2**17, 16
# So many pivots cost about ten products with a block to set up, and add a sixth to each.
_ROWS_PER_PIVOT, _MOST_PIVOTS = 12, 1024
_LEAST_LEFT = 1e-9  # of a diagonal entry: the subtraction would leave too few digits of less


def stored_entries(operator: StoredOperator) -> int | None:
    """The number of entries of a sparse matrix; None for a dense one."""
    return getattr(operator.matrix, "nnz", None)


def best_block(operator: StoredOperator) -> int:
    """The number of columns worth multiplying together."""
    size, entries = operator.shape[0], stored_entries(operator)
    is_stencil = entries is not None and size >= _LONG and entries <= _SHORT_ROWS * size
    return 1 if is_stencil and operator.device is None else 8


def _times(operator: StoredOperator, matrix: Any, vector: Array) -> Array:
    return to_host(matrix @ to_device(vector, operator.device))


def traces(operator: StoredOperator, scaling: Array) -> tuple[float, float]:
    """Of ``diag(scaling) A``, and of its square."""
    matrix, size = operator.matrix, operator.shape[0]
    if stored_entries(operator) is None:
        slabs = (matrix[rows] for rows in spans(size, CHUNK_ENTRIES // size))
        sums = np.concatenate([_times(operator, slab * slab, scaling) for slab in slabs])
    else:
        sums = _times(operator, operator.entrywise(np.square), scaling)
    return np.einsum("i,i", operator.diagonal, scaling), np.einsum("i,i", sums, scaling)


def gershgorin(operator: StoredOperator, scaling: Array) -> tuple[float, float] | None:
    """Bounds on the eigenvalues of ``diag(scaling) A``. A dense matrix seldom has close ones."""
    if stored_entries(operator) is None:
        return None
    diagonal = operator.diagonal
    radii = _times(operator, operator.entrywise(np.abs), np.ones(len(diagonal))) - np.abs(diagonal)
    return ((diagonal - radii) * scaling).min(), ((diagonal + radii) * scaling).max()


class PartialCholesky:
    """``P = L L' + D``: some rows of a dense A are eliminated, and the rest keep their diagonal.

    That takes out the large eigenvalues of a kernel matrix, and leaves no matrix worse conditioned.

    Attributes
    ----------
    log_determinant
        That of P.
    accuracy
        The relative error of `preconditioned`.
    """

    def __init__(self, operator: StoredOperator) -> None:
        """Raises LinAlgError unless A is safely positive definite, as far as that shows."""
        size = operator.shape[0]
        count = max(1, min(size // _ROWS_PER_PIVOT, _MOST_PIVOTS))
        self._operator, self._pivots = operator, np.arange(count) * size // count
        rows = operator.matrix[self._pivots]
        root = scipy.linalg.cholesky(to_host(rows[:, self._pivots]), lower=True)
        self._inverse = moved_like(scipy.linalg.lapack.dtrtri(root, lower=True)[0], rows)
        self._factor = self._inverse @ rows  # L'
        left = operator.diagonal - column_products(self._factor, self._factor)
        left[self._pivots] = root.diagonal() ** 2
        if not (left > _LEAST_LEFT * np.abs(operator.diagonal)).all():
            raise np.linalg.LinAlgError
        self.log_determinant = float(np.log(left).sum())
        self.accuracy = 100 * EPS * float((operator.diagonal / left).max())
        self._slots = np.full(size, count)
        self._slots[self._pivots] = np.arange(count)
        self._is_pivot = (self._slots < count).astype(np.float64)
        self._scale = quotient(1 - self._is_pivot, np.sqrt(left))

    def preconditioned(self, block: Array) -> Array:
        """The product with ``inv(R) A inv(R)'``, where R R' = P. Its diagonal is 1."""
        scaled = scale_by(block, self._scale)
        image = self._operator.apply(scaled) - self._factor.T @ (self._factor @ scaled)
        return scale_by(image, self._scale) + scale_by(block, self._is_pivot)

    def solve(self, block: Array) -> Array:
        """``inv(P) @ block``."""
        first = self._inverse @ block[self._pivots]
        rest = scale_by(scale_by(block - self._factor.T @ first, self._scale), self._scale)
        first = self._inverse.T @ (first - self._factor @ rest)
        return rest + np.concatenate([first, 0 * first[:1]])[self._slots]
