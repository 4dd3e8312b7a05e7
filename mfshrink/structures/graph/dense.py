"""W + lam P for a short signal, by dense factorisations of a root D of P = D'D.

The singular values of D keep twice the digits of the eigenvalues of P, which matters at high order.
"""

from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from mfshrink._arrays import EPS
from mfshrink._checks import first_position
from mfshrink._types import Array
from mfshrink.engines.eigenbasis import SignalEigenbasis
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE, Filter
from mfshrink.linalg.limits import DENSE_SIGNAL, MAX_DENSE_SIGNAL
from mfshrink.parallel.threads import lapack_threads

_LEAST_RCOND = 1e-5
# Past this ratio of column scales, divide and conquer loses singular values that QR steps keep.
_GRADED = 1e6
_CHOLESKY_MARGIN = 1e-3  # a result called exact should be well inside the tolerance


def undetermined(flat: int, shape: tuple[int, ...]) -> ValueError:
    """The error for a gap that the penalty leaves free."""
    index = first_position(np.arange(np.prod(shape)).reshape(shape) == flat)
    return ValueError(
        f"the observed values do not determine the fit at index {index}: the penalty leaves a "
        "direction free that vanishes wherever y is observed with a positive weight"
    )


class DensePenalty:
    """P = D'D, given a `root` D with any number of rows and the dimension of its null space.

    `noise` is the relative size of D's own errors. `is_accurate` says whether they leave the
    smallest eigenvalues of P right to about six digits. `shape` is that of the signal.
    """

    is_accurate = True

    def __init__(
        self, root: Array, nullity: int, noise: float = 1e-13, shape: tuple[int, ...] = ()
    ) -> None:
        self.shape = shape or root.shape[1:]
        self.root, self.nullity, self.noise = root, nullity, noise
        self.matrix = root.T @ root
        leak = np.abs(self.matrix.sum(axis=1))
        self.keeps_constants = bool((leak <= 1e-13 * np.abs(self.matrix).sum(axis=1)).all())

    @classmethod
    def of_matrix(cls, matrix: Array, name: str) -> "DensePenalty":
        """From P itself: by a Cholesky factorisation with pivoting, unless it is a difference."""
        size, diagonal = len(matrix), matrix.diagonal()
        if 0 < (order := int(np.count_nonzero(matrix[0])) - 1) < min(size, 10):
            root = np.sqrt(diagonal[0]) * np.diff(np.eye(size), order, axis=0)
            penalty = cls(root, order)
            if np.abs(penalty.matrix - matrix).max() <= 8 * EPS * diagonal.max():
                return penalty
        lengths = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        balanced = matrix / np.outer(lengths, lengths)
        with lapack_threads(size**3 / 3):
            factor, pivots, rank, _ = lapack.dpstrf(balanced, tol=16 * size * EPS)
        root = np.triu(factor[:rank])[:, np.argsort(pivots)]
        left = pivots[rank:] - 1
        remainder = balanced[np.ix_(left, left)] - root[:, left].T @ root[:, left]
        if np.abs(remainder).max(initial=0) > 1e-8:
            raise ValueError(f"{name} must be positive semidefinite: it has a negative eigenvalue")
        penalty = cls(root * lengths, size - rank, 1e-9)
        penalty.is_accurate = not rank or lapack.dtrcon(factor[:rank, :rank])[0] > _LEAST_RCOND
        return penalty

    def solve(self, weights: Array, lam: float, rhs: Array, rtol: float) -> Array | None:
        """(W + lam P)^-1 rhs by Cholesky; None unless that is sure to be within `rtol`."""
        if not 1e-100 < lam < 1e100:
            return None
        diagonal = weights + lam * self.matrix.diagonal()
        if not diagonal.all():
            return None
        scale = 1 / np.sqrt(diagonal)[:, None]
        system = lam * scale * self.matrix * scale.T
        np.fill_diagonal(system, 1)
        factor, failed = lapack.dpotrf(system)
        if failed or rtol * lapack.dpocon(factor, np.abs(system).sum(axis=0).max())[0] < EPS:
            return None
        return scale * lapack.dpotrs(factor, scale * rhs)[0]


def is_dense(size: int, method: str) -> bool:
    """Whether a signal of this size is factorised as a dense matrix, under a `method` argument."""
    return size <= {"auto": DENSE_SIGNAL, "direct": MAX_DENSE_SIGNAL, "iterative": 0}[method]


class DenseEigenbasis(SignalEigenbasis):
    """The eigenbasis of any weights and a `DensePenalty`. One given lam does not need it."""

    method = "direct: dense factorisation"

    def __init__(self, penalty: DensePenalty, weights: Array | None) -> None:
        self.penalty, self.weights, self.size = penalty, weights, len(penalty.matrix)
        self._all_weights = np.ones(self.size) if weights is None else weights
        self._roots = np.sqrt(self._all_weights)[:, None]

    @cached_property
    def _vectors(self) -> "_Vectors":
        with lapack_threads(self.size**3 / 3):
            return _Vectors(self.penalty, self._all_weights)

    costs = property(lambda self: self._vectors.costs)  # type: ignore[assignment]

    def _level(self, y: Array) -> Array:
        return y[np.argmax(self._all_weights)] * self.penalty.keeps_constants

    def _amounts(self, y: Array) -> Array:
        return self._vectors.left.T @ (self._roots * y)

    def _signal(self, amounts: Array) -> Array:
        return self._vectors.lift @ amounts

    def leverages(self, shares: Array) -> Array:
        return self._vectors.left**2 @ shares

    def apply_adjoint(self, block: Array, kept: Array) -> Array:
        return self._roots * (self._vectors.left @ (kept[:, None] * (self._vectors.lift.T @ block)))

    def variance(self, kept: Array, lam: float) -> Array:
        with lapack_threads(self.size**3 / 3):
            return self._vectors.variance(kept, lam)

    def solve_once(
        self, y: Array, shrink: Filter, lam: float, settings: Settings
    ) -> Solution | None:
        if shrink != RIDGE:
            return None
        level, weights = self._level(y), self._all_weights
        rhs, rtol = weights[:, None] * (y - level), _CHOLESKY_MARGIN * settings.rtol
        with lapack_threads(self.size**3 / 3):
            fitted = self.penalty.solve(weights, lam, rhs, rtol)
        return None if fitted is None else Solution(fitted + level)


class _Vectors:
    """Orthonormal `left` vectors of the whitened data, and the signal that each `lift`s to."""

    def __init__(self, penalty: DensePenalty, weights: Array) -> None:
        self._gaps, seen = np.flatnonzero(weights == 0), np.flatnonzero(weights)
        reduced, filling = self._without_gaps(penalty, seen)
        roots = np.sqrt(weights[seen])
        reduced = reduced / roots
        # With the longest columns first, small singular values survive uneven weights.
        order = np.argsort(-np.linalg.norm(reduced, axis=0), kind="stable")
        square = np.zeros((len(seen), len(seen)))
        square[: len(reduced)] = np.linalg.qr(reduced[:, order], mode="r")
        driver = "gesvd" if roots.max() > _GRADED * roots.min() else "gesdd"
        _, singular, right = scipy.linalg.svd(square, lapack_driver=driver)
        vectors = right[::-1].T[np.argsort(order)]
        self.costs = singular[::-1] ** 2
        self.costs[: penalty.nullity] = 0
        self.left, self.lift = np.zeros((2, len(weights), len(seen)))
        self.left[seen], self.lift[seen] = vectors, vectors / roots[:, None]
        self.lift[self._gaps] = filling @ self.lift[seen]

    def _without_gaps(self, penalty: DensePenalty, seen: Array) -> tuple[Array, Array]:
        """A root of the penalty once the gaps are at their best, and the map that fills them."""
        root, count = penalty.root, len(self._gaps)
        self._gap_root = np.empty((0, 0))
        if not count:
            return root, np.empty((0, len(seen)))
        root = np.vstack([root, np.zeros((max(0, count - len(root)), root.shape[1]))])
        lengths = np.linalg.norm(root[:, self._gaps], axis=0)
        lengths[lengths == 0] = 1
        (reflectors, factors), upper, pivots = scipy.linalg.qr(
            root[:, self._gaps] / lengths, mode="raw", pivoting=True
        )
        self._gaps = self._gaps[pivots]
        if len(seen) < penalty.nullity or abs(upper[-1, -1]) < penalty.noise:
            raise undetermined(self._gaps[-1], penalty.shape)
        rotated = lapack.dormqr("L", "T", reflectors, factors, root[:, seen], 64 * len(seen))[0]
        self._gap_root = upper * lengths[pivots]
        return rotated[count:], -scipy.linalg.solve_triangular(self._gap_root, rotated[:count])

    @cached_property
    def _gap_variance(self) -> Array:
        """The prior variances in the gaps at lam = 1, given the observed points."""
        inverse = scipy.linalg.solve_triangular(self._gap_root, np.eye(len(self._gaps)))
        return np.einsum("ij,ij->i", inverse, inverse)

    def variance(self, kept: Array, lam: float) -> Array:
        """The diagonal of (W + lam P)^-1, given the share of each coordinate that lam keeps."""
        variance = self.lift**2 @ kept
        if self._gaps.size:
            variance[self._gaps] += self._gap_variance / lam if lam else np.inf
        return variance
