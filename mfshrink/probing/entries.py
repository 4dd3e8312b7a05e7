"""What the entries of a stored symmetric matrix tell of its spectrum."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, scale_by, spans
from mfshrink._devices.block import to_device, to_host
from mfshrink._types import Array
from mfshrink.operators.base import StoredOperator

# A block of longer vectors leaves the cache, which costs more than sharing such short rows saves.
_LONG, _SHORT_ROWS = 2**17, 16


class Entries:
    """Of ``diag(scale) A diag(scale)``, where None stands for ones.

    Attributes
    ----------
    nnz
        The number of stored entries; None if the matrix is dense.
    block, concurrent
        The number of columns worth multiplying together, and whether several threads should.
    """

    def __init__(self, operator: StoredOperator, scale: Array | None = None) -> None:
        self.operator, self.scale, size = operator, scale, operator.shape[0]
        self.nnz: int | None = getattr(operator.matrix, "nnz", None)
        self.concurrent = self.nnz is not None and operator.device is None
        is_stencil = self.concurrent and size >= _LONG and operator.matrix.nnz <= _SHORT_ROWS * size
        self.block = 1 if is_stencil else 16 if self.nnz is None else 8

    def _times(self, matrix: Any, vector: Array) -> Array:
        return to_host(matrix @ to_device(vector, self.operator.device))

    @cached_property
    def _squared_scale(self) -> Array:
        return np.ones(self.operator.shape[0]) if self.scale is None else self.scale**2

    @cached_property
    def traces(self) -> tuple[float, float]:
        """Of the matrix and of its square."""
        matrix, squares, size = self.operator.matrix, self._squared_scale, self.operator.shape[0]
        if self.nnz is None:
            slabs = (matrix[rows] for rows in spans(size, CHUNK_ENTRIES // size))
            sums = np.concatenate([self._times(slab * slab, squares) for slab in slabs])
        else:
            sums = self._times(self.operator.entrywise(np.square), squares)
        return float((self.operator.diagonal * squares).sum()), float((sums * squares).sum())

    def least(self) -> float:
        """Gershgorin's bound on the eigenvalues, or 0. A dense matrix seldom has one."""
        if self.nnz is None:
            return 0.0
        sums = self._times(self.operator.entrywise(np.abs), np.ones(self.operator.shape[0]))
        return max(0.0, float(((2 * self.operator.diagonal - sums) * self._squared_scale).min()))

    def dense(self) -> Array:
        """The matrix, if it is stored so. It must not be changed."""
        matrix = scale_by(self.operator.matrix, self.scale)
        if self.scale is not None:
            matrix *= self.scale
        return matrix
