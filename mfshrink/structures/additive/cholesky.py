"""Dense factors of the core."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from mfshrink._arrays import scale_by
from mfshrink._devices.block import beside
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.parallel.threads import lapack_threads

LEAST_SHIFT, LEAST_ROOTED = 1e-12, 1e-17  # of G's diagonal: less is lost in G, and in its root


def _lapack(name: str, side: int, *args: Any, **options: Any) -> Any:
    with lapack_threads(side**3 / 3):
        return getattr(lapack, name)(*args, **options)


def lower_inverse(lower: Array) -> Array:
    return _lapack("dtrtri", len(lower), lower, lower=True)[0] if lower.size else lower


def lower_factor(matrix: Array) -> Array:
    """Cholesky's."""
    if not matrix.size:
        return matrix
    lower, failed = _lapack("dpotrf", len(matrix), matrix.T, lower=True, clean=True)
    if failed:
        raise ConvergenceError("the terms are collinear to rounding at these lams: raise them")
    return lower


class Cholesky:
    """The inverse of a symmetric matrix over its `live` rows and columns, and 0 elsewhere."""

    def __init__(self, lower: Array, live: Array) -> None:
        self.lower, self.live = lower, live
        self.log_det = 2 * np.log(np.abs(lower.diagonal())).sum()

    @classmethod
    def of(cls, matrix: Array, live: Array) -> "Cholesky":
        if not live.all():
            matrix = np.where(np.outer(live, live), matrix, np.diag(~live))
        return cls(lower_factor(matrix), live)

    @classmethod
    def of_root(cls, rows: Array, shifts: Array, live: Array, n_upper: int = 0) -> "Cholesky":
        """Of ``rows' rows + diag(shifts)``, by QR, which squares nothing.

        It is quicker for knowing that the last `n_upper` rows are upper triangular.
        """
        if not (roots := np.diag(np.sqrt(np.where(live, shifts, 1)))).size:
            return cls(roots, live)
        upper = _lapack("dtpqrt", len(live), n_upper, min(len(live), 32), roots, rows * live)[0]
        return cls(np.triu(upper).T, live)

    def __call__(self, block: Array) -> Array:
        root = beside(self.root, block)
        return root @ (root.T @ block)

    @cached_property
    def root(self) -> Array:
        """R, with R R' the inverse."""
        root = lower_inverse(self.lower).T
        return root if self.live.all() else scale_by(root, self.live)

    @cached_property
    def inverse(self) -> Array:
        side = len(self.live)
        lower = _lapack("dlauum", side, self.root.T, lower=True)[0] if side else self.root
        inverse = np.add(lower, lower.T, order="C")
        np.fill_diagonal(inverse, lower.diagonal())
        return inverse

    @cached_property
    def diagonal(self) -> Array:
        return np.einsum("ij,ij->i", self.root, self.root)
