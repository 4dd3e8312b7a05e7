"""Whether the diagonal is preconditioner enough for a graph, judged by its random walks."""

from typing import Any

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.linalg.cg import Iterate, Jacobi, NotPositiveDefinite, System, ratio_or_zero
from mfshrink.parallel.passes import elementwise
from mfshrink.structures.graph.coupling import Coupling

# Jacobi needs about ten times the root of the stiffness, lam * P_ii / w_i, or three times the
# depth of the graph. Multigrid, with its set-up, costs as much as about 150 of those iterations.
_SOFT, _SHALLOW = 200, 50
_PILOT_STEPS, _MOST_PILOT_STEPS, _WALK_STEPS = 25, 150, 8
_WEAK_EDGE = 1e-3
_FAINTEST = 1e-3  # of a usual share of the pilot's noise: few modes get less


def _share(own: Array, weights: Array, stiffness: Array) -> Array:
    whole = weights + stiffness
    return np.divide(own, whole, out=np.ones(whole.shape), where=whole > 0)


def is_soft(
    coupling: Coupling, weights: Array, stiffness: Array, lam: float, is_laplacian: bool
) -> bool:
    """Whether a walk from any node is soon absorbed by the weights. `stiffness` is lam * P_ii."""
    own = weights if coupling.balanced else weights + lam * coupling.excess.clip(0)
    caught = shares = elementwise(_share, own, weights, stiffness, cost=8)
    # Only the stiff nodes walk on. The others keep the share that they catch at once.
    is_walking = shares < 1 / _SOFT
    if not is_walking.any() or shares.mean() < 1 / _SOFT:
        return not is_walking.any()
    onward = quotient((1 - shares) * is_walking, coupling.sizes)
    for count in range(1, 1 + (_WALK_STEPS if is_laplacian else _WALK_STEPS // 2)):
        caught = shares + onward * coupling.neighbour_sums(caught)
        if np.where(is_walking, caught, 1).min() * _SOFT >= count:
            return True
    return False


def spectral_gap(coupling: Coupling, free: Any, is_laplacian: bool) -> float | None:
    """The least positive eigenvalue of M over its diagonal, if Jacobi will do at any lam.

    `free` marks the components, as sparse columns.
    """
    walk, limit = coupling.traversal, _SHALLOW if is_laplacian else _SHALLOW / 3
    if walk.depth > limit:
        return None
    if coupling.weakest < _WEAK_EDGE * coupling.strongest:
        strong = Coupling(coupling.strong_edges(_WEAK_EDGE)[0], is_adjacency=True).traversal
        before, after = (np.count_nonzero(np.diff(t.bounds) > 1) for t in (walk, strong))
        if strong.depth > limit or after > before:
            return None
    return _pilot(coupling, free)


def _pilot(coupling: Coupling, free: Any) -> float | None:
    """A tree is shallow too, and only a few steps on M tell it from a network.

    The steps then go on until even one loosely tied cluster must have shown itself, which a rough
    solve would miss.
    """
    size = coupling.size
    noise = np.random.default_rng(0).standard_normal((size, 1))
    noise *= np.sqrt(coupling.diagonal)[:, None]
    noise -= free @ (free.T @ noise / (free.T @ np.ones((size, 1))))
    state = Iterate(System(coupling.apply, Jacobi(coupling.diagonal)), noise, None)
    try:
        is_quick = state.run(lambda s: ratio_or_zero(s.energy_error, 1e-3 * s.form), _PILOT_STEPS)
        if is_quick and state.run(lambda s: s.rho / _FAINTEST, _MOST_PILOT_STEPS):
            return min(float(state.ritz[0]), 1.0)
    except NotPositiveDefinite:
        pass
    return None
