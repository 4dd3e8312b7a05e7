"""Filters: the share of each eigen-direction of a base operator that a smoother keeps.

A filter is a function of the eigenvalue mu and of lam, which broadcast together. An infinite mu
is an unpenalised direction, kept whole at every lam; mu = 0 is never kept. lam may be 0 or
infinite, and the answer is then the limit.
"""

from abc import ABC, abstractmethod

import numpy as np

from mfshrink._types import Array

Lam = Array | float


class Filter(ABC):
    """Subclasses give the kept and dropped shares as functions of ``t = mu / lam``."""

    @abstractmethod
    def kept_at(self, t: Array) -> Array:
        """The smoother's eigenvalue."""

    @abstractmethod
    def dropped_at(self, t: Array) -> Array:
        """One minus the smoother's eigenvalue, without cancellation."""

    def kept(self, mu: Array, lam: Lam) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return self.kept_at(scaled(mu, lam))

    def dropped(self, mu: Array, lam: Lam) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return self.dropped_at(scaled(mu, lam))


def scaled(mu: Array, lam: Lam) -> Array:
    """mu / lam, in which mu decides the cases 0/0 and inf/inf."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        t = np.divide(mu, lam)
    return t if np.all((lam != 0) & np.isfinite(lam)) else np.where(np.isnan(t), mu, t)


class RidgeFilter(Filter):
    """mu / (mu + lam): every quadratic penalty."""

    def kept_at(self, t: Array) -> Array:
        return 1 / (1 + 1 / t)

    def dropped_at(self, t: Array) -> Array:
        return 1 / (1 + t)


RIDGE = RidgeFilter()
