"""Eliminating some rows of a stored positive definite matrix, to take out extreme eigenvalues.

With those rows first, ``E'AE = diag(D, S)``: D holds the pivots, and S is the Schur complement,
which is never formed. E has a determinant of 1, and S is no worse conditioned than A.
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mfshrink._arrays import EPS, aligned_copy, column_products, scale_by, zeros_like
from mfshrink._devices.block import device_of, moved_like, to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.linalg.limits import ROUNDING
from mfshrink.operators.base import StoredOperator
from mfshrink.parallel.passes import product
from mfshrink.parallel.threads import serial_blas
from mfshrink.probing.entries import Entries

_LEAST_LEFT = 1e-9  # of a diagonal entry: the subtraction would leave too few digits of less
# Times the root of the size: so many dense rows cost as much as ten products with a block.
_DENSE_PIVOTS, _ROUNDS = 14, 6
_LEAST_GAIN = 0.03  # in the mean logarithm of the diagonal of S, for a further round
_SPARSE_PIVOTS = 0.4  # times the root of the number of entries, which adds a fifth to a product
_HEAVY = 4  # times the mean length of a row
_SINGULAR = 10 * ROUNDING  # of a diagonal entry: what rounding leaves of a pivot of 0


class Elimination:
    """`of_pivots` multiplies by those rows of A, and `of_others` by at least all the other rows.

    `root` is the Cholesky factor of the pivots' block.

    Attributes
    ----------
    diagonal
        That of E'AE, or an upper bound on it.
    accuracy
        The relative error of `apply`, once it is scaled by that diagonal.
    """

    def __init__(
        self,
        operator: StoredOperator,
        pivots: Array,
        root: Array,
        diagonal: Array,
        of_pivots: BlockMap,
        of_others: BlockMap,
    ) -> None:
        size, count, self._own = len(diagonal), len(pivots), root.diagonal() ** 2
        self.diagonal = diagonal.copy()
        self.diagonal[pivots] = self._own
        _require_digits(self.diagonal, operator.diagonal)
        self.accuracy = (
            100 * EPS * float(np.delete(operator.diagonal / self.diagonal, pivots).max())
        )
        self._pivots, self._of_pivots, self._of_others = pivots, of_pivots, of_others
        inverse = _inverse(root / root.diagonal())
        self._inverse = moved_like(inverse, operator.matrix)  # of L, in L D L'
        self._reciprocals, self._slots = 1 / self._own, np.arange(count, count + size)
        self._slots[pivots] = np.arange(count)

    def _with_pivots(self, block: Array, rows: Array) -> Array:
        """The block, which may be overwritten, with these rows in the pivots' places."""
        if device_of(block):  # the array API cannot assign at positions
            return np.concatenate([rows, block])[self._slots]
        block[self._pivots] = rows
        return block

    def _completed(self, block: Array, first: Array) -> Array:
        """E times the block, with `first` in place of its pivots' rows."""
        block = self._with_pivots(aligned_copy(block), 0 * first)
        coupled = scale_by(product(self._inverse, self._of_pivots(block)), self._reciprocals)
        return self._with_pivots(block, product(self._inverse.T, first - coupled))

    def extended(self, block: Array) -> Array:
        """``E @ block``."""
        return self._completed(block, block[self._pivots])

    def reduced(self, block: Array) -> Array:
        """``E' @ block``."""
        first = product(self._inverse, block[self._pivots])
        solved = product(self._inverse.T, scale_by(first, self._reciprocals))
        image = self._of_others(self._with_pivots(zeros_like(block), solved))
        return self._with_pivots(block - image, first)

    def apply(self, block: Array) -> Array:
        """``E'AE @ block``."""
        first = block[self._pivots]
        image = self._of_others(self._completed(block, 0 * first))
        return self._with_pivots(image, scale_by(first, self._own))


def _require_digits(left: Array, diagonal: Array) -> None:
    if not (left > _LEAST_LEFT * np.abs(diagonal)).all():
        raise np.linalg.LinAlgError


def _inverse(root: Array) -> Array:
    with serial_blas:  # SciPy's has threads of its own, which would spin beside NumPy's
        return scipy.linalg.lapack.dtrtri(root, lower=True)[0]


def _of_dense(operator: StoredOperator, apply: BlockMap) -> Elimination:
    """Randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), in a few rounds.

    A row is drawn by the share of its diagonal entry that earlier rounds have left. That takes out
    the large eigenvalues of a kernel matrix.
    """
    matrix, diagonal, size = operator.matrix, operator.diagonal, operator.shape[0]
    count = max(1, int(min(size / 4, _DENSE_PIVOTS * size**0.5) / _ROUNDS))
    rng, left, is_free = np.random.default_rng(0), diagonal.copy(), np.ones(size, bool)
    pivots, gain = np.empty(0, np.intp), np.inf
    factors: list[Array] = []
    while len(factors) < _ROUNDS and gain > _LEAST_GAIN:
        _require_digits(left[is_free], diagonal[is_free])
        chances = np.where(is_free, left / diagonal, 0)
        new = rng.choice(size, count, replace=False, p=chances / chances.sum())
        rows = matrix[new]
        for factor in factors:
            rows -= factor[:, new].T @ factor
        inverse = _inverse(np.linalg.cholesky(to_host(rows[:, new])))
        factors.append(moved_like(inverse, rows) @ rows)
        pivots, is_free[new] = np.append(pivots, new), False
        before, left = left, left - column_products(factors[-1], factors[-1])
        gain = np.log(before[is_free] / np.maximum(left[is_free], 1e-300)).mean()
    root = np.tril(np.vstack([to_host(factor[:, pivots]) for factor in factors]).T)
    del factors
    return Elimination(operator, pivots, root, left, StoredOperator(matrix[pivots]).apply, apply)


def _of_sparse(operator: StoredOperator, must_be_definite: bool) -> Elimination | None:
    """The longest rows, if they stand out. The small eigenvalues of a Gram matrix lie in them."""
    matrix, size = operator.matrix, operator.shape[0]
    lengths = np.diff(matrix.indptr)
    count = max(1, int(min(size / 12, _SPARSE_PIVOTS * matrix.nnz**0.5)))
    pivots = np.sort(np.argpartition(lengths, -count)[-count:])
    if lengths[pivots].mean() < _HEAVY * lengths.mean():
        return None
    rows, is_other = matrix[pivots], np.bincount(pivots, minlength=size) == 0
    others = matrix[is_other]
    starts = np.append(0, np.cumsum(lengths * is_other)).astype(others.indptr.dtype)
    others = sp.csr_array((others.data, others.indices, starts), matrix.shape)
    products = StoredOperator(rows).apply, StoredOperator(others).apply
    with serial_blas:  # or its threads spin beside the kernels
        root, failure = scipy.linalg.lapack.dpotrf(rows[:, pivots].toarray(), lower=True)
    is_singular = failure or (root.diagonal() ** 2 < _SINGULAR * operator.diagonal[pivots]).any()
    if is_singular and must_be_definite:
        raise NotPositiveDefinite(
            "a log determinant needs a positive definite matrix, but this one has an eigenvalue of "
            "0 or less, to rounding: add a multiple of the identity"
        )
    if is_singular:
        return None
    return Elimination(operator, pivots, root, operator.diagonal, *products)


def eliminated(entries: Entries, must_be_definite: bool) -> Elimination | None:
    """None if no rows are worth it, or if they show A not to be safely positive definite."""
    operator = entries.operator
    if entries.size <= _ROUNDS:
        return None
    try:
        if entries.count is None:
            return _of_dense(operator, entries.product)
        return _of_sparse(operator, must_be_definite) if operator.device is None else None
    except np.linalg.LinAlgError:
        return None
