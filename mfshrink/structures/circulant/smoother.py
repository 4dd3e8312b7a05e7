"""The smoothers of periodic series and grids."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.engines.smoothers.pencil import PencilSmoother, limit_eigenvalues
from mfshrink.probing.routes import Eigenvalues
from mfshrink.structures.circulant.banded import BandedFactor, FreeFactor, Ring
from mfshrink.structures.circulant.pencil import CirculantPencil

# The step of a central difference of fourth order in log(lam), good to about 1e-11.
_STEP = 2.0**-8


class BandedSmoother(Smoother):
    """``(W + lam P)^-1 W`` for a periodic series, by a direct solve, with exact traces."""

    lam: float
    _caches = ("factor",)

    def __init__(self, ring: Ring, lam: float) -> None:
        super().__init__(ring.pencil.size, ring.pencil.weights)
        self.ring, self.lam, self.n_unit = ring, lam, ring.pencil.nullity

    @cached_property
    def factor(self) -> BandedFactor | FreeFactor:
        return self.ring.factor(self.lam)

    def apply(self, block: Array) -> Array:
        return self.factor.solve(block)[0]

    def apply_adjoint(self, block: Array) -> Array:
        return self.ring.pencil.gram(self.factor.solve(block, weighted=False)[0])

    def eigenvalues(self) -> Eigenvalues | None:
        return limit_eigenvalues(self.ring.pencil, self.lam)

    def exact_diagonal(self) -> Array:
        return np.clip(self.ring.pencil.weights * self.factor.inverse_diagonal()[0], 0, 1)

    @cached_property
    def _df(self) -> float:
        return float(self.exact_diagonal().sum())

    @cached_property
    def _variance_of_size(self) -> float:
        """Minus the slope of df in log(lam), taken from the smaller of df and n - df."""
        weights = self.ring.pencil.weights
        nearly_all = self._df > np.count_nonzero(weights) / 2

        def curve(steps: int) -> float:
            variances, slack = self.ring.factor(self.lam * np.exp(steps * _STEP)).inverse_diagonal()
            return -slack.sum(where=weights > 0) if nearly_all else (weights * variances).sum()

        return max(0.0, (8 * (curve(-1) - curve(1)) - curve(-2) + curve(2)) / (12 * _STEP))

    def exact_trace(self, power: int) -> float | None:
        if power > 2 or self.eigenvalues():
            return super().exact_trace(power)
        return self._df if power == 1 else self._df - self._variance_of_size


class CirculantSmoother(PencilSmoother):
    """``(W + lam P)^-1 W`` for a periodic grid or a wide stencil, by conjugate gradients."""

    pencil: CirculantPencil

    def _stiffness(self) -> float:
        return super()._stiffness() * self.pencil.penalty_diagonal[0]
