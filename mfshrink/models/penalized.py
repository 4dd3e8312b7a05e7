"""Smoothing under the user's own quadratic penalty."""

from typing import Any

from mfshrink.engines.description import LeastSquares
from mfshrink.labels import by_name, square_axis
from mfshrink.models.signal import SignalModel
from mfshrink.observations import read_weights
from mfshrink.operators.penalties import read_penalty
from mfshrink.structures.graph import routes
from mfshrink.structures.graph.given import GivenPenalty


class Penalized(SignalModel):
    """Minimises ``sum(w * (y - z)**2) + lam * z'Pz``, so that A = (W + lam P)^-1 W.

    Up to 400 points, or if P is a difference penalty along a chain, every result is exact. Other
    signals are solved by conjugate gradients.

    Parameters
    ----------
    P
        A symmetric positive semidefinite matrix (dense or sparse) or LinearOperator, or a vector
        for a diagonal one. For a difference matrix D, pass ``D.T @ D``.
    weights
        One precision per point. A zero weight, like NaN in y, marks a gap to fill.
    preconditioner
        An approximate inverse of ``W + lam P``, or a function from lam to one. By default it is
        the diagonal, a banded factor or algebraic multigrid, as suits P and lam.
    null_space
        Columns that span the null space of P. Only REML and an infinite lam need it, and only
        where they say that they could not find it.

    Examples
    --------
    >>> D = np.diff(np.eye(4), 2, axis=0)
    >>> Penalized(D.T @ D).fit([0, 1, np.nan, 3], lam=10).fitted.round(3) + 0
    array([0., 1., 2., 3.])
    """

    def __init__(
        self, P: Any, *, weights: Any = None, preconditioner: Any = None, null_space: Any = None
    ) -> None:
        matrix, rows = read_penalty(P, None, "P"), square_axis(P)
        shape = matrix.shape[:1]
        weights, self._observations = read_weights(weights, shape, rows)
        null_space = by_name(null_space, [rows], "null_space", "row of P")
        penalty = GivenPenalty(matrix, preconditioner, null_space)
        super().__init__(shape, LeastSquares(None, (penalty,), weights), routes.choose)
