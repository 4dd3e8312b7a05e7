"""What the pencils of grids, periodic signals and general penalties share."""

from abc import abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._types import Array
from mfshrink.linalg.pencil import Pencil

# Columns share no work in a stencil or an FFT, so only small grids gain from solving several.
_CELLS_PER_BLOCK = 2**17


def block_for(cells: int) -> int:
    """The number of grids of this size that are worth solving together."""
    return int(np.clip(_CELLS_PER_BLOCK // cells, 1, 8))


class FreeSpace(Protocol):
    """Weighted least squares on a basis N of the null space of P."""

    @property
    def dimension(self) -> int: ...

    def solve(self, rhs: Array) -> Array:
        """``N (N'WN)^-1 N' rhs``."""

    def variance(self) -> Array:
        """The diagonal of that matrix."""


class WeightedPencil(Pencil):
    """W + lam P, for flat `weights` that may be zero. Its coefficients are the fitted values."""

    weights: Array
    free: FreeSpace
    _rounding = 0.0  # what `free` leaves of y at this share of its length is rounding error

    @abstractmethod
    def interpolates(self, lam: float) -> bool:
        """Whether lam is too small to tell from 0."""

    @abstractmethod
    def is_limit(self, lam: float) -> bool:
        """Whether lam is too large to tell from infinity."""

    @abstractmethod
    def solvable(self, lam: float) -> float:
        """A lam that the solver can handle, with the same smoother."""

    @property
    def limit(self) -> FreeSpace:
        """The inverse at infinite lam."""
        return self.free

    @cached_property
    def _roots(self) -> Array:
        return np.sqrt(self.weights)

    def _scaled(self, block: Array, factors: Array) -> Array:
        return scale_by(block, factors)

    def matmat(self, coef: Array) -> Array:
        return self._scaled(coef, self._roots)

    def rmatmat(self, whitened: Array) -> Array:
        return self.matmat(whitened)

    def gram(self, coef: Array) -> Array:
        return self._scaled(coef, self.weights)

    def penalised_part(self, whitened: Array) -> Array:
        part = scale_by(whitened, self.weights > 0)
        for _ in range(2):  # the second pass removes the rounding of a large offset
            part -= self.matmat(self.free.solve(self.rmatmat(part)))
        if self._rounding:
            left, whole = np.linalg.norm(part, axis=0), np.linalg.norm(whitened, axis=0)
            part[:, left <= self._rounding * whole] = 0
        return part
