"""The directions that a penalty leaves free, and the least-squares fit within them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import spans
from mfshrink._devices.block import device_of
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.cg import Iterate, NotPositiveDefinite, System, approximate, ratio_or_zero
from mfshrink.linalg.limits import ROUNDING
from mfshrink.linalg.rank import BESIDES_INTERCEPT, inverse_root, require_determined
from mfshrink.operators.sparse_arrays import sparse_product
from mfshrink.structures.graph.coupling import Coupling

_MAX_DIFFERENCE_ORDER = 8
_SEARCH_STEPS, _SEARCH_BLOCKS = 500, (8, 32)
MAX_COUPLED = 2000


@dataclass(frozen=True)
class NullSpace:
    """Null vectors as the columns of a sparse `basis`, and whether they are known to be all.

    If `disjoint`, each column is 1 on a connected component and 0 elsewhere.
    """

    basis: Any
    complete: bool
    disjoint: bool = False


def annihilates(penalty: BlockMap, vectors: Array, scale: float) -> bool:
    """Whether each vector's product is only rounding error, where P has entries up to `scale`."""
    columns = (np.ascontiguousarray(column[:, None]) for column in vectors.T)
    return all(np.abs(penalty(v)).max() <= ROUNDING * scale * np.abs(v).max() for v in columns)


def evident_null_space(coupling: Coupling) -> NullSpace:
    """What the structure shows: the polynomials under a difference, or constants by component."""
    size, order, walk = coupling.size, coupling.bandwidth, coupling.traversal
    if 1 < order <= _MAX_DIFFERENCE_ORDER and not coupling.attracts and coupling.balanced:
        # A full outer diagonal makes P v = 0 a recurrence, with at most `order` solutions.
        powers = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), order - 1)
        is_recurrence = coupling.matrix.diagonal(order).all()
        if is_recurrence and annihilates(coupling.apply, powers, coupling.sizes.max() / 100):
            return NullSpace(sp.csc_array(powers), True)
    counts, labels = np.diff(walk.bounds), np.zeros(size, np.int32)
    # The first component is usually most of the graph, and its labels are right already.
    labels[walk.order[counts[0] :]] = np.repeat(np.arange(1, len(counts)), counts[1:])
    starts = np.arange(size + 1, dtype=np.int32)
    basis = sp.csr_array((np.ones(size), labels, starts), (size, len(counts)))
    if not coupling.balanced:
        basis = basis[:, basis.T @ np.abs(coupling.excess) == 0]
    return NullSpace(basis, coupling.is_dominant, True)


def require_observed(components: Any, totals: Array) -> None:
    """Refuse a component (a column of a sparse array) whose total weight is 0."""
    if not totals.all():
        members = components[:, [np.argmin(totals)]].nonzero()[0]
        count = np.count_nonzero(totals == 0)
        raise ValueError(
            f"the connected component of node {members.min()} ({len(members)} of "
            f"{components.shape[0]} nodes) has no observed value with a positive weight, so "
            "nothing determines its fit"
            + (f"; {count} components are in that state" if count > 1 else "")
        )


@dataclass(frozen=True)
class FreeFit:
    """N (N'GN)^-1 N' for a basis N of null vectors: the inverse of G + lam P at infinite lam.

    `inverse` is the inner matrix. Both are sparse.
    """

    basis: Any
    inverse: Any

    @classmethod
    def of(cls, basis: Any, gram: BlockMap, diagonal: Array) -> "FreeFit":
        """For any G, whose `diagonal` sets the scale of its rounding error."""
        count = basis.shape[1]
        if count > MAX_COUPLED:
            raise ValueError(
                f"the penalty leaves {count} directions free, and at most {MAX_COUPLED} are allowed"
            )
        inner = np.empty((count, count))
        for group in spans(count, 8):
            inner[:, group] = basis.T @ gram(basis[:, group].toarray(order="C"))
        root, rank = inverse_root(inner, np.sqrt(basis.power(2).T @ diagonal), 1e-12)
        require_determined(count, rank, BESIDES_INTERCEPT)
        return cls(basis, sp.csr_array(root @ root.T))

    def joined(self, other: "FreeFit") -> "FreeFit":
        """The fit within both spaces, which must be orthogonal under G."""
        basis = sp.hstack([self.basis, other.basis], "csc")
        return FreeFit(basis, sp.block_diag([self.inverse, other.inverse], "csr"))

    @property
    def dimension(self) -> int:
        return self.basis.shape[1]

    def solve(self, rhs: Array) -> Array:
        if not self.dimension:
            return np.zeros_like(rhs)
        if device_of(rhs) is None:
            return sparse_product(self.basis, self.inverse @ sparse_product(self.basis.T, rhs))
        basis, inverse = sparse_beside(self.basis, rhs), sparse_beside(self.inverse, rhs)
        return basis @ (inverse @ (basis.T @ rhs))

    def variance(self) -> Array:
        return (self.basis @ self.inverse).multiply(self.basis).sum(axis=1)


def _settled(state: Iterate) -> Array:
    return ratio_or_zero(state.energy_error, 1e-14 * state.form)


def survivors(system: System, product: BlockMap, vectors: Array) -> Array | None:
    """What is left of vectors after taking off, three times, the solution for their `product`.

    Directions that the product annihilates survive. None if the solves take too long.
    """
    for round_ in range(3):
        try:
            state = approximate(system, product(vectors), _settled, max_iter=_SEARCH_STEPS)
        except ConvergenceError:
            return None
        except NotPositiveDefinite:
            if not round_:
                raise
            break  # the product is now rounding error, which a singular system cannot absorb
        vectors = vectors - state.solution
    return vectors


def search_null_space(
    remains: Callable[[Array], Array | None], penalty: BlockMap, size: int, scale: float
) -> Array | None:
    """A basis of what `remains` of random vectors, if that is clearly a whole null space."""
    for width in _SEARCH_BLOCKS:
        left = remains(np.random.default_rng(0).standard_normal((size, width)))
        if left is None:
            return None
        vectors, lengths, _ = np.linalg.svd(left, full_matrices=False)
        basis = np.ascontiguousarray(vectors[:, lengths > 1e-3])
        if basis.shape[1] <= width - 3:
            return basis if annihilates(penalty, basis, scale) else None
    return None
