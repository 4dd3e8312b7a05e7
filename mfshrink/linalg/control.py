"""Traces of a smoother with gaps, with the smoother of a complete grid as control variate."""

from abc import ABC, abstractmethod

import numpy as np

from mfshrink._devices.block import beside
from mfshrink._types import Array
from mfshrink.linalg.measure import Measure


class CompleteGridControl(ABC):
    """``U Q U``: Q is the smoother of a complete grid with one weight, and U is diagonal.

    U holds the root of each weight relative to its neighbours', so the operator is close to the
    symmetric form of the smoother near one lam. Its trace is known exactly, at every lam.

    A subclass calls `_rescale`, and sets `nodes` and `_means`: for each mode of Q, its eigenvalue
    in the pencil, and the mean of `_squares` over all probes.
    """

    nodes: Array
    _means: Array

    @abstractmethod
    def _averaged(self, weights: Array) -> Array:
        """The mean weight within the smoother's reach of each cell, its own share at the least."""

    @abstractmethod
    def _squares(self, block: Array) -> Array:
        """The squared amount of each mode in each column."""

    def _rescale(self, weights: Array, usual: float, leverage: float, growth: float) -> float:
        """Set U, and return the weight for Q.

        On a complete grid of the `usual` weight, each cell has this `leverage`, which rises as the
        weight to the power of `growth`.
        """
        observed = weights > 0
        # A weight that pins its cell cuts it off from its neighbours (Sherman and Morrison).
        pinning = 1 + leverage * np.maximum(weights / usual - 1, 0)
        weights = weights / pinning
        local = self._averaged(weights)[observed]
        level = float(np.median(local))
        # Where the weights are far lighter than that, the smoother is far flatter than Q.
        flatness = np.minimum(1, 2 * local / level) ** growth
        self._scale = np.zeros((len(weights), 1))
        self._scale[observed, 0] = np.sqrt((weights / pinning)[observed] * flatness / local)
        return level

    def correction(self, probes: Array) -> Measure:
        """For each probe, the mean measure less the probe's own: zero on average."""
        weights = beside(self._means, probes) - self._squares(beside(self._scale, probes) * probes)
        weights[np.isinf(self.nodes[:, 0])] = 0  # the probes of a pencil leave out the null space
        return Measure(self.nodes, weights)
