"""Smoothing a signal on the nodes of a graph."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mfshrink._checks import check_finite_sparse, check_integer
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.labels import as_square
from mfshrink.models.penalized import SignalModel
from mfshrink.operators.stored import as_stored, is_operator
from mfshrink.structures.graph.coupling import Coupling
from mfshrink.structures.graph.dense import DensePenalty
from mfshrink.structures.graph.null_space import require_observed
from mfshrink.structures.graph.observed_part import ObservedPart
from mfshrink.structures.graph.penalty import SparsePenalty
from mfshrink.structures.graph.pencils import SignalPencil
from mfshrink.structures.graph.routes import SignalRegression, is_dense

_MAX_ORDER = 4
_SYMMETRY = 1e-10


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
        super().__init__(matrix.shape[0], adjacency, weights)
        self.order = check_integer(order, "order", 1, _MAX_ORDER)
        is_short = is_dense(self.shape[0], "auto")
        self._matrix = matrix.copy() if is_short else sp.csr_array(matrix, copy=True)
        if not self._is_small("auto"):
            self._penalty  # noqa: B018  (it checks the edges)

    def _is_small(self, method: str) -> bool:
        return is_dense(self.shape[0], method) and self._dense is not None

    @cached_property
    def _penalty(self) -> SparsePenalty:
        coupling = Coupling(sp.csr_array(self._matrix), is_adjacency=True)
        # The checksum's rounding grows with the graph, so a doubt is settled entry by entry.
        if not (coupling.attracts and abs(coupling.asymmetry) <= _SYMMETRY * coupling.strongest):
            _check_edges(coupling.matrix)
        return SparsePenalty(coupling, self.order)

    @cached_property
    def _dense(self) -> DensePenalty | None:
        """None if some edges are so weak that the rounding of the degrees would drown them."""
        matrix = self._matrix
        self._edges = edges = matrix.toarray() if sp.issparse(matrix) else matrix.copy()
        if not (np.isfinite(edges).all() and edges.min() >= 0 and (edges == edges.T).all()):
            _check_edges(sp.csr_array(edges))
        np.fill_diagonal(edges, 0)
        laplacian = np.diag(edges.sum(axis=1)) - edges
        first = DensePenalty.of_matrix(laplacian, "the Laplacian")
        if not first.is_accurate or (
            first.nullity > 1 and first.nullity != self._components.shape[1]
        ):
            return None
        if self.order == 1:
            return first
        root = np.linalg.matrix_power(laplacian, self.order // 2)
        return DensePenalty(first.root @ root if self.order % 2 else root, first.nullity)

    @cached_property
    def _components(self) -> Any:
        labels = connected_components(sp.csr_array(self._edges), directed=False)[1]
        return sp.csc_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))

    def _bind(self, data: Data, settings: Settings) -> Problem:
        weights = data.weights(self.weights)
        if weights is None or weights.all():
            return super()._bind(data, settings)
        is_small = self._is_small(settings.method)
        components = self._components if is_small else self._penalty.null_space.basis
        if (totals := components.T @ weights).all():
            return super()._bind(data, settings)
        nodes = np.flatnonzero(components @ (totals > 0))
        own = None if self.weights is None else self.weights[nodes]
        part = Graph(self._matrix[nodes][:, nodes], order=self.order, weights=own)
        values = Data.read(data.values[nodes], part.shape, gaps=True)
        return ObservedPart(part._bind(values, settings), nodes, components, totals, data)

    def _regression(self, weights: Array | None) -> SignalRegression:
        assert self._dense is not None
        if weights is not None and self._dense.nullity > 1:
            require_observed(self._components, weights @ self._components)
        return SignalRegression(self._dense, weights)

    def _pencil(self, weights: Array | None) -> SignalPencil:
        return SignalPencil(self._penalty, weights)

    def __repr__(self) -> str:
        return f"Graph({self.shape[0]} nodes, order={self.order})"


def _check_edges(matrix: Any) -> None:
    """Name an entry that no adjacency matrix may have, if there is one."""
    check_finite_sparse(matrix, "adjacency")
    entries = matrix.tocoo()
    weights = np.where(entries.row == entries.col, 0, entries.data)
    if weights.min(initial=0) < 0:
        at = np.argmin(weights)
        raise ValueError(
            f"adjacency must not be negative, but holds {weights[at]} at index "
            f"({entries.row[at]}, {entries.col[at]}): give a Laplacian to Penalized"
        )
    difference = (matrix - matrix.T).tocoo()
    if difference.data.max(initial=0) > _SYMMETRY * weights.max(initial=0):
        at = np.argmax(difference.data)
        i, j = difference.row[at], difference.col[at]
        raise ValueError(
            f"adjacency must be symmetric, but holds {matrix[i, j]} at index ({i}, {j}) and "
            f"{matrix[j, i]} at ({j}, {i}): for a directed graph A, pass A + A.T"
        )
