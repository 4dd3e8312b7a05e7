"""Columns of the core that others all but span, such as several times of one event.

Forming G squares away what sets them apart. A root of their own Gram matrix keeps it, and their
products with other columns lose only half as many digits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from mfshrink._arrays import scale_by, spans
from mfshrink._types import Array, BlockMap
from mfshrink.structures.additive.cholesky import Cholesky, lower_factor, lower_inverse
from mfshrink.structures.additive.coupling import Coupling

# Of a column's squared length. Each later one is a share of the last, and outweighs the rounding of
# one pass over the data.
_FIRST_RIDGE, _LATER_RIDGES = 1e-11, (1e-8, 1e-6)
LEAST_APART, _EXACT_COPY = 1e-23, 1e-22  # the shift that a root resolves; and what it cannot
_LEAST_TOGETHER = 1e-18
_NEAR = 1e-6  # with less left of a column, `LEAST_SHIFT` would show in the fit
_TAKES_PART = 0.1 * _FIRST_RIDGE**2 / _NEAR**3


def are_near_copies(
    gram: Array, lengths: Array, is_long: Array, of_noise: Callable[[], Array]
) -> Array:
    """A mask of them and of what they copy. `of_noise` gives the columns' products with some noise.

    Two steps of inverse iteration leave the short directions. Those of exact copies are not among
    them, since the noise has no part there. They count only if a column `is_long` beside others
    under its lam, which `LEAST_SHIFT` would then outweigh.
    """
    scale = lengths**-0.5
    ridged = gram * np.outer(scale, scale) + _FIRST_RIDGE * np.eye(len(gram))
    inverse = Cholesky.of(ridged, np.ones(len(gram), bool))
    if inverse.lower.diagonal().min(initial=1) ** 2 > _NEAR:
        return np.zeros(len(gram), bool)
    seen = inverse(scale_by(of_noise(), scale))
    unseen = scale_by(np.random.default_rng(0).standard_normal(seen.shape), is_long)
    near, exact = ((_FIRST_RIDGE * inverse(own)) ** 2 for own in (seen, unseen))
    return (near + scale_by(exact, is_long)).mean(axis=1) > _TAKES_PART


def gram_root(gram: Array, lengths: Array, product: BlockMap, width: int, passes: int) -> Array:
    """An upper triangular R with R'R = G, to digits that the formed `gram` has lost.

    Each further pass over the data, by a `product` of that `width`, finds the Gram matrix of the
    columns that the last has made roughly orthonormal, as in shifted Cholesky QR.
    """
    lower = lower_factor(gram + _FIRST_RIDGE * np.diag(np.where(lengths > 1e-290, lengths, 1)))
    for share in _LATER_RIDGES[:passes]:
        whitening = lower_inverse(lower)
        left = whitening @ np.hstack([product(whitening[g].T) for g in spans(len(lower), width)])
        left = (left + left.T) / 2  # I - left is the ridge
        lower = lower @ lower_factor(left + share * (np.eye(len(left)) - left))
    return lower.T


@dataclass(frozen=True)
class NearCopies:
    """Their `places` in the core, ascending, and the upper triangular `root` of their G."""

    places: Array
    root: Array

    def __len__(self) -> int:
        return len(self.places)

    def among(self, mask: Array) -> "NearCopies":
        own = mask[self.places]
        return NearCopies(self.places[own], cast(Array, np.linalg.qr(self.root[:, own], "r")))

    @cached_property
    def _lengths(self) -> Array:
        return (self.root**2).sum(axis=0)

    @cached_property
    def _residuals(self) -> Array:
        """The squared length of what the others leave of each."""
        shifts, live = LEAST_APART * self._lengths, np.ones(len(self), bool)
        return 1 / Cholesky.of_root(self.root, shifts, live, len(self)).diagonal

    def least_shifts(self) -> Array:
        """An exact copy needs more, or its whitened products would be all rounding."""
        is_exact = self._residuals < _EXACT_COPY * self._lengths
        return np.where(is_exact, _LEAST_TOGETHER, LEAST_APART) * self._lengths

    def distances(self) -> Array:
        """What the others leave of each; or else the earlier ones; or else infinity."""
        both = np.array([self._residuals, self.root.diagonal() ** 2])
        return np.where(both < _EXACT_COPY * self._lengths, np.inf, both).min(axis=0)


class Whitening:
    """Coordinates for the core, in which the near copies' part of G + S is the identity."""

    def __init__(self, copies: NearCopies, shifts: Array, live: Array) -> None:
        self.places = places = copies.places
        if len(places):
            self.own = Cholesky.of_root(copies.root, shifts[places], live[places], len(places))

    def turned(self, matrix: Array, among: Array | None = None) -> Array:
        """A symmetric matrix in these coordinates, given its part `among` the copies, or else I."""
        if len(places := self.places):
            matrix, crossed = matrix.copy(), matrix[:, places] @ self.own.root
            crossed[places] = np.eye(len(places)) if among is None else among
            matrix[:, places], matrix[places] = crossed, crossed.T
        return matrix

    def gram(self, coupling: Coupling, weights: Array) -> Array:
        """`Coupling.gram` in these coordinates."""
        matrix = coupling.gram(weights)
        if not len(self.places):
            return matrix
        directions = np.zeros((len(matrix), len(self.places)))
        directions[self.places] = self.own.root
        images = coupling.answer(None, directions, np.sqrt(weights))
        return self.turned(matrix, images.T @ images)

    def restored(self, turned: Cholesky) -> Cholesky:
        """A factor in these coordinates, as one in the core's own."""
        if not len(self.places):
            return turned
        lower = turned.lower.copy()
        lower[self.places] = self.own.lower @ lower[self.places]
        return Cholesky(lower, turned.live)
