"""What the entries of a stored symmetric matrix tell of its spectrum."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, spans
from mfshrink._devices.block import to_device, to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.limits import ROUNDING
from mfshrink.operators.base import StoredOperator

# A block of longer vectors leaves the cache, which costs more than sharing such short rows saves.
_LONG, _SHORT_ROWS = 2**17, 16
_SYMMETRIC = 1e-11  # what rounding leaves of a sum over many entries, beside their norm


class Entries:
    """Facts about ``diag(scaling) A``.

    Attributes
    ----------
    count
        The number of entries of a sparse matrix; None for a dense one.
    scaling
        The reciprocal of the diagonal, if that is positive and spreads by over `most_spread`.
    bounds
        Gershgorin's, for a sparse matrix. A dense one seldom has close bounds.
    is_symmetric
        Whether that has been shown on the way.
    """

    def __init__(self, operator: StoredOperator, most_spread: float) -> None:
        self.operator, self.size = operator, operator.shape[0]
        self.count: int | None = getattr(operator.matrix, "nnz", None)
        self.scaling: Array | None = None
        self.bounds: tuple[float, float] | None = None
        self.is_symmetric = False
        if is_compiled := operator.is_compiled(1):
            least, greatest = self._survey()
        else:
            least, greatest = operator.diagonal.min(), operator.diagonal.max()
        if least > 0 and greatest > most_spread * least:
            self.scaling = 1 / operator.diagonal
            if is_compiled:
                self._survey()
        if self.count is not None and not is_compiled:
            centres = operator.diagonal * self._scale
            radii = self._times(operator.entrywise(np.abs), np.ones(self.size)) * self._scale
            radii -= np.abs(centres)
            self._bound((centres - radii).min(), (centres + radii).max())

    def _bound(self, lower: float, upper: float) -> None:
        margin = ROUNDING * max(-lower, upper)
        self.bounds = lower - margin, upper + margin

    def _survey(self) -> tuple[float, float]:
        """All the facts from one pass. Returns the extremes of the diagonal."""
        from mfshrink._kernels.survey import survey

        found = survey(self.operator.rows, self.scaling, diagonal := np.empty(self.size))
        trace, squares, skew, disorder, lower, least, upper, greatest = found
        self.operator.diagonal = diagonal
        self._bound(lower, upper)
        self.is_symmetric = abs(skew) < _SYMMETRIC * np.sqrt(squares) < np.inf
        # Entries that share a place must be added before they are squared.
        if not (disorder and self._has_repeats):
            self.traces = trace, squares
        return least, greatest

    @cached_property
    def _has_repeats(self) -> bool:
        return self.operator.rows.moments(None)[2]

    @property
    def _scale(self) -> Array:
        return np.ones(self.size) if self.scaling is None else self.scaling

    def _times(self, matrix: Any, vector: Array) -> Array:
        return to_host(matrix @ to_device(vector, self.operator.device))

    @cached_property
    def traces(self) -> tuple[float, float]:
        """Of the scaled matrix, and of its square."""
        operator, scale = self.operator, self._scale
        with np.errstate(over="ignore"):
            if self.count is None:
                groups = spans(self.size, CHUNK_ENTRIES // self.size)
                slabs = (operator.matrix[rows] for rows in groups)
                sums = np.concatenate([self._times(slab * slab, scale) for slab in slabs])
            else:
                sums = self._times(operator.entrywise(np.square), scale)
        return np.einsum("i,i", operator.diagonal, scale), np.einsum("i,i", sums, scale)

    @property
    def product(self) -> BlockMap:
        """With A or with its transpose, whichever BLAS takes sooner."""
        matrix = self.operator.matrix
        is_by_rows = isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous
        return self.operator.apply_adjoint if is_by_rows else self.operator.apply

    @property
    def is_definite(self) -> bool:
        """Whether A is proven to be positive definite."""
        return self.bounds is not None and self.bounds[0] > 0

    @property
    def best_block(self) -> int:
        """The number of columns worth multiplying together."""
        is_stencil = self.size >= _LONG and (self.count or np.inf) <= _SHORT_ROWS * self.size
        return 1 if is_stencil and self.operator.device is None else 8
