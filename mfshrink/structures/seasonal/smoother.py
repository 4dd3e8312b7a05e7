"""The smoother of a seasonal model."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.seasonal.lattice import Lattice
from mfshrink.structures.seasonal.system import System

_FAINT = 1e-30  # a weight that changes nothing, and yet can carry a force


class SeasonalSmoother(Smoother):
    """Its products, its trace and its diagonal are exact."""

    n_unit, accuracy = 2, 1e-9

    def __init__(self, system: System, lattice: Lattice, lam: float) -> None:
        weights = lattice.gathered(system.weights / system.scale**2)
        super().__init__(len(weights), None if (weights == 1).all() else weights)
        self._system, self._lattice, self.lam = system, lattice, lam

    def apply(self, block: Array) -> Array:
        fitted = self._system.smooth(self._lattice.spread(block.T)).fitted
        return np.ascontiguousarray(self._lattice.gathered(fitted).T)

    @cached_property
    def _without_gaps(self) -> System:
        own = self._system
        weights = np.maximum(own.weights, _FAINT * own.weights.max())
        return System(own.states, own.variances, weights, own.dynamics.growth)

    def apply_adjoint(self, block: Array) -> Array:
        """A' is W A W^-1, which is the identity less R W^-1."""
        if self.weights is None:
            return self.apply(block)
        system = self._without_gaps
        y = self._lattice.spread(block.T) * system.scale**2 / system.weights
        rest = self._lattice.gathered(system.smooth(y, centred=True).dual / system.scale).T
        return np.ascontiguousarray((block - rest) * (self.weights > 0)[:, None])

    def exact_diagonal(self) -> Array:
        return self._lattice.gathered(self._system.leverages)

    def exact_trace(self, power: int) -> float | None:
        return float(self._system.leverages.sum()) if power == 1 else None

    def variance(self, options: ProbeOptions) -> Array:
        return self._lattice.gathered(self._system.variance())
