"""The problem of any smooth filter of a pencil that is too large to decompose."""

from abc import abstractmethod

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import IterativeProblem
from mfshrink.engines.problem import Settings
from mfshrink.engines.quadrature_profile import QuadratureProfile
from mfshrink.engines.quadrature_runs import SpectralTransform
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.rough_solves import FINE, ROUGH
from mfshrink.engines.smoothers.filters import Filter, transition
from mfshrink.linalg.pencil import Pencil

_FIRST_PROBES = 8


class FilterProblem(IterativeProblem):
    """A subclass gives the views that a `QuadratureProfile` looks through."""

    method = "iterative: Lanczos"

    def __init__(
        self, pencil: Pencil, weights: Array | None, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        IterativeProblem.__init__(self, pencil, weights, data, settings)
        self.filter = shrink

    @abstractmethod
    def view(self, ridge_lam: float | None) -> SpectralTransform:
        """The view through the ridge smoother at this lam, or (None) through the Gram matrix."""

    def gram_serves(self, lam: float) -> bool:
        return False

    def _blank(self, lam: float) -> QuadratureProfile:
        return QuadratureProfile(self, min(_FIRST_PROBES, self.settings.probing.max_probes))

    def _targets_alone(self) -> ReducedBasis:
        return ReducedBasis.of(self.pencil, self.whitened(), 0, self.n_observed, 0, self.settings)

    def ridge_residuals(self, lam: float) -> Array:
        """The whitened residuals of ridge at this lam, to a small share of their own length."""
        blocks = self._targets_alone().solved_at(lam, FINE**2).blocks
        return np.hstack([block.residuals(lam) for block in blocks])

    def least_rss(self, lam: float) -> Array | None:
        if self.pencil.is_dual or self.pencil.size > 0.9 * self.n_observed:
            return None
        basis = self._targets_alone().solved_at(lam * transition(self.filter, 0.5)[0], ROUGH)
        return basis.least_rss()
