"""Smoothing a signal on the nodes of a graph."""

from typing import Any

from mfshrink._checks import check_integer
from mfshrink.engines.description import LeastSquares
from mfshrink.labels import as_square, square_axis
from mfshrink.models.signal import SignalModel
from mfshrink.observations import read_weights
from mfshrink.operators.stored import as_stored, is_operator
from mfshrink.structures.graph import routes
from mfshrink.structures.graph.given import LaplacianPower

_MAX_ORDER = 4


class Graph(SignalModel):
    """`Penalized` with P = L^order, where L is the graph's Laplacian.

    At order 1 the penalty is the sum over edges of ``a_ij * (z_i - z_j)**2``. Each connected
    component keeps its mean at every lam, and one with no observed value is NaN.

    Parameters
    ----------
    adjacency
        A symmetric dense or sparse matrix of edge weights, none negative. Its diagonal is ignored.
    order
        The power of the Laplacian, from 1 to 4. Higher orders give smoother fits.
    weights
        One precision per node. A zero weight, like NaN in y, marks a node to fill in.

    Examples
    --------
    >>> path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    >>> Graph(path).fit([0, np.nan, 4], lam=1).fitted.round(3)
    array([1., 2., 3.])
    """

    def __init__(self, adjacency: Any, *, order: int = 1, weights: Any = None) -> None:
        if is_operator(adjacency):
            raise TypeError("adjacency must be a matrix: give an operator to Penalized")
        matrix = as_stored(as_square(adjacency, "adjacency"), "adjacency").array
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"adjacency must be square, not of shape {matrix.shape}")
        shape = matrix.shape[:1]
        weights, self._observations = read_weights(weights, shape, square_axis(adjacency))
        self.order = check_integer(order, "order", 1, _MAX_ORDER)
        penalty = LaplacianPower(matrix, self.order)
        super().__init__(shape, LeastSquares(None, (penalty,), weights), routes.choose)

    def __repr__(self) -> str:
        return f"Graph({self.shape[0]} nodes, order={self.order})"
