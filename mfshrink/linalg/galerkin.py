"""Solutions of a pencil at every lam, from its solutions at a few.

Each right-hand side keeps the span of its own solutions, a rational Krylov space. Galerkin
projection on that span is a tiny pencil, which gives starting points for new solves and a
quadrature rule whose error is the square of theirs.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mfshrink._arrays import EPS, aligned_copy, quotient, scale_by, zeros_like
from mfshrink._blocks import column_dots, combine
from mfshrink._devices.block import moved_like, to_host
from mfshrink._types import Array
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import Pencil

_LEAST_NEW = 1e-12  # a solution with less of its length outside the basis adds nothing
_RESOLVED_ABOVE, _NULL = 1e-6, 1e-5


@dataclass(frozen=True)
class Galerkin:
    """An orthonormal basis per column of `sources`, and the pencil restricted to it."""

    pencil: Pencil
    sources: Array
    lams: tuple[float, ...] = ()
    basis: tuple[Array, ...] = ()
    # Rows of the lower triangles of the restricted G and P; then the restricted sources.
    restricted: tuple[tuple[Array, Array, Array], ...] = field(default=(), repr=False)

    def extended(self, lam: float, solution: Array) -> "Galerkin":
        """The projection that also holds this solution, found at this lam."""
        vector, metric = aligned_copy(moved_like(solution, self.sources)), self.pencil.metric
        before = column_dots(vector, scale_by(vector, metric))
        for _ in range(2):
            for old in self.basis:
                combine(vector, 1, old, -column_dots(old, scale_by(vector, metric)))
        square = column_dots(vector, scale_by(vector, metric))
        is_new = square > _LEAST_NEW**2 * before
        combine(vector, is_new / np.sqrt(np.where(is_new, square, 1)), self.sources, 0)
        basis = (*self.basis, vector)
        gram, penalty = (
            to_host(np.stack([column_dots(old, image) for old in basis]))
            for image in (
                product(vector) for product in (self.pencil.accurate_gram, self.pencil.penalty)
            )
        )
        sources = to_host(column_dots(vector, self.sources))
        restricted = (*self.restricted, (gram, penalty, sources))
        return Galerkin(self.pencil, self.sources, (*self.lams, lam), basis, restricted)

    @cached_property
    def _diagonalised(self) -> tuple[Array, Array, Array, Array]:
        """Vectors that make both matrices diagonal, both diagonals, and the sources on them."""
        size, columns = len(self.basis), self.sources.shape[1]
        gram, penalty = np.zeros((2, columns, size, size))
        for row, (gram_row, penalty_row, _) in enumerate(self.restricted):
            gram[:, row, : row + 1] = gram[:, : row + 1, row] = gram_row.T
            penalty[:, row, : row + 1] = penalty[:, : row + 1, row] = penalty_row.T
        # A generalised SVD of their roots resolves twice the decades that eigenvectors would.
        middle = max(np.sqrt(min(self.lams) * max(self.lams)), max(self.lams) * _RESOLVED_ABOVE)
        stacked = np.concatenate([_root(gram), np.sqrt(middle) * _root(penalty)], axis=1)
        scale = quotient(1, np.linalg.norm(stacked, axis=1, keepdims=True))
        left, singular, right = np.linalg.svd(stacked * scale, full_matrices=False)
        kept = singular[:, None, :] ** 2 > 1e-14 * size
        vectors = scale.mT * right.mT * kept * quotient(1, singular[:, None, :])
        left = left * kept
        # The last rows keep the directions just dropped apart from those where G is zero.
        cosines = np.concatenate([left[:, :size], 2 * np.eye(size) * ~kept], axis=1)
        rotation = np.linalg.svd(cosines, full_matrices=False)[2].mT
        vectors, squares = vectors @ rotation, (left @ rotation) ** 2
        gains, costs = squares[:, :size].sum(axis=1).T, squares[:, size:].sum(axis=1).T / middle
        is_real = gains + middle * costs > 0.5
        gains, costs = gains * is_real, costs * is_real
        sources = np.array([row[2] for row in self.restricted])
        return vectors, gains, costs, np.einsum("cij,ic->jc", vectors, sources)

    def guess(self, lam: float) -> Array:
        """The best approximation in the basis to the solutions at `lam`."""
        solution = zeros_like(self.sources)
        if not self.basis:
            return solution
        vectors, gains, costs, sources = self._diagonalised
        weights = np.einsum("cij,jc->ic", vectors, quotient(sources, gains + lam * costs))
        for weight, vector in zip(weights, self.basis, strict=True):
            combine(solution, 1, vector, weight)
        return solution

    def measure(self, through_penalty: Array) -> Measure:
        """What the basis has caught of the spectral measure of each vector behind a source.

        A source is made by B', or `through_penalty` by the penalty's factor.
        """
        _, gains, costs, sources = self._diagonalised
        weights = quotient(sources**2, np.where(through_penalty, costs, gains))
        top = self.pencil.saturated_lam
        nodes = np.minimum(np.divide(gains, costs, np.full_like(gains, top), where=costs > 0), top)
        # Where B all but annihilates a direction the quotient is rounding, and is left uncaught.
        is_null = ~through_penalty & (nodes < _NULL * min(self.lams))
        return Measure(nodes, np.where(is_null, 0.0, weights))


def _root(matrices: Array) -> Array:
    """R with R'R equal to each semidefinite matrix, as accurately as its columns' sizes allow.

    No eigenvalue is left below its rounding error, since weights are divided by them.
    """
    lengths = np.sqrt(np.einsum("cii->ci", matrices).clip(0))[:, None, :]
    values, vectors = np.linalg.eigh(matrices * quotient(1, lengths) * quotient(1, lengths.mT))
    return np.sqrt(values.clip(EPS * values.shape[1]))[:, :, None] * vectors.mT * lengths


def bisecting_order(lams: Array) -> list[int]:
    """Indices that visit the two ends and then ever finer midpoints, so that each solve helps."""
    order = np.argsort(lams)[::-1]
    positions, gaps = [0, len(order) - 1], [(0, len(order) - 1)]
    for low, high in gaps:
        if high - low > 1:
            middle = (low + high) // 2
            positions.append(middle)
            gaps += [(low, middle), (middle, high)]
    return [int(order[position]) for position in dict.fromkeys(positions)]
