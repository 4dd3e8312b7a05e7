"""The smoother of a seasonal model."""

from functools import cached_property

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.operators.base import Symmetric
from mfshrink.probing.routes import SpectralForm
from mfshrink.structures.seasonal.lattice import Lattice
from mfshrink.structures.seasonal.states import States
from mfshrink.structures.seasonal.system import System

_FAINT = 1e-30  # a weight that changes nothing, and yet can carry a force


class SeasonalSmoother(Smoother):
    """Its products, its trace and its diagonal are exact."""

    n_unit, accuracy = 2, 1e-9

    def __init__(self, system: System, lattice: Lattice, lam: float) -> None:
        weights = lattice.gathered(system.weights / system.scale**2)
        super().__init__(len(weights), None if (weights == 1).all() else weights)
        self._system, self._lattice, self.lam = system, lattice, lam
        self.self_adjoint = not system.is_noise.any()

    def apply(self, block: Array) -> Array:
        fitted = self._system.fitted(self._system.smooth(self._lattice.spread(block.T)))
        return np.ascontiguousarray(self._lattice.gathered(fitted).T)

    @cached_property
    def _without_gaps(self) -> System:
        own = self._system
        weights = np.maximum(own.weights, _FAINT * own.weights.max())
        return System(own.states, own.variances, weights, own.dynamics.growth)

    def apply_adjoint(self, block: Array) -> Array:
        """All the sources' fit is I - W^-1 R, and the correlated noise's is K R."""
        if self.symmetric:
            return self.apply(block)
        system, seen = self._without_gaps, self._system.weights > 0
        rows = self._lattice.spread(block.T)
        forces = rows * system.scale
        y = forces * system.scale / system.weights + system.part(forces * seen, system.is_noise)
        rest = system.smooth(y, centred=True).dual / system.scale
        return np.ascontiguousarray(self._lattice.gathered((rows - rest) * seen).T)

    def exact_diagonal(self) -> Array:
        """With correlated noise, from the covariance of the fit's error and the white noise."""
        system = self._system
        if self.self_adjoint:
            return self._lattice.gathered(system.leverages)
        excess = system.variance(~system.is_noise) - system.variance(system.is_noise)
        return (
            self._lattice.gathered(system.leverages + system.weights * excess / system.scale**2) / 2
        )

    def exact_trace(self, power: int) -> float | None:
        return float(self._system.df) if power == 1 else None

    @cached_property
    def _noise(self) -> System:
        own = self._system
        return System(States(own.sources, own.is_noise), own.variances * own.is_noise, own.weights)

    def _whitened(self, block: Array) -> Array:
        """I - L'RL, where LL' is the covariance of all the noise."""
        system, noise, rows = self._system, self._noise, self._lattice.spread(block.T)

        def covariance_times(u: Array) -> Array:
            return noise.part(u, noise.is_noise) + u * quotient(1, noise.weights)

        y = covariance_times(noise.whitened(rows, adjoint=True)) * system.scale
        rest = noise.whitened(covariance_times(system.smooth(y, centred=True).dual))
        return np.ascontiguousarray(self._lattice.gathered(rows * (system.weights > 0) - rest).T)

    def spectral_form(self) -> SpectralForm | None:
        if self.self_adjoint:
            return super().spectral_form()
        return SpectralForm(Symmetric(self.shape[0], self._whitened))
