"""The smoothest modes of W + lam M^k, read from a coarse level of M's multigrid hierarchy.

They make a control variate for traces: their part of each probe's sample is taken out, and its
exact mean is put back. That is unbiased however rough the modes are, and it serves every lam.
"""

import numpy as np
import scipy.linalg

from mfshrink._arrays import column_products
from mfshrink._types import Array
from mfshrink.linalg.measure import Measure
from mfshrink.structures.graph.aggregation import Level

_FEWEST_NODES, _MOST_NODES = 300, 1500
_OVERSTATEMENT = 1.3  # of a smooth mode's energy on a coarse level, on meshes and neighbour graphs
_NULL = 1e-11


class CoarseModes:
    """Orthonormal whitened vectors, and the lam at which each is halved (`nodes`)."""

    def __init__(self, finest: Level, weights: Array, power: int) -> None:
        self._roots = np.sqrt(weights)
        most = int(np.clip(len(weights) / 50, _FEWEST_NODES, _MOST_NODES))
        self._restrict, stiffness, gram = finest.coarsened(weights, most)
        is_even = weights.min() == weights.max()
        mass = gram / weights[0] if is_even else finest.coarsened(np.ones(len(weights)), most)[2]
        lift = np.diag(1e-10 * mass.diagonal())
        costs, modes = scipy.linalg.eigh(
            stiffness / _OVERSTATEMENT, mass + lift, check_finite=False
        )
        is_free = costs <= _NULL * costs.max(initial=0)
        free, modes, costs = modes[:, is_free], modes[:, ~is_free], costs[~is_free] ** power
        if is_even:
            nodes, modes = weights[0] / costs, modes / self._roots[0]
        else:
            modes -= free @ (np.linalg.pinv(free.T @ gram @ free) @ (free.T @ gram @ modes))
            modes /= np.sqrt(costs)
            nodes, rotation = np.linalg.eigh(modes.T @ gram @ modes)
            seen = nodes > 1e-9 * nodes.max(initial=0)
            nodes, modes = nodes[seen], modes @ rotation[:, seen] / np.sqrt(nodes[seen])
        self.nodes, self._modes = nodes[:, None], modes
        self._means = column_products(modes, gram @ modes)[:, None]

    def correction(self, probes: Array) -> Measure:
        """For each probe, the mean measure less the probe's own: zero on average."""
        amounts = self._modes.T @ self._restrict(self._roots[:, None] * probes)
        return Measure(self.nodes, self._means - amounts**2)
