"""A penalty as the user gave it, with each form that a route takes, made on first use."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mfshrink._checks import check_finite_sparse, finite_array
from mfshrink._types import Array
from mfshrink.linalg.preconditioners import users_preconditioner
from mfshrink.operators.penalties import dense_penalty
from mfshrink.operators.sparse_arrays import sparse_copy
from mfshrink.structures.graph.coupling import Coupling
from mfshrink.structures.graph.dense import DensePenalty, is_dense
from mfshrink.structures.graph.null_space import MAX_COUPLED, NullSpace, annihilates
from mfshrink.structures.graph.penalty import Penalty, SparsePenalty, as_penalty

_SYMMETRY = 1e-10


class GivenPenalty:
    """Any semidefinite P, as `read_penalty` returns it. Making one checks it."""

    def __init__(self, matrix: Any, preconditioner: Any = None, null_space: Any = None) -> None:
        self.matrix, self.size = matrix, matrix.shape[0]
        self.preconditioner, self.null_space = None, None
        if preconditioner is not None:
            self.preconditioner = partial(users_preconditioner, preconditioner, size=self.size)
        if (dense := self.dense_under("auto")) is not None:
            product, largest = dense.matrix.__matmul__, dense.matrix.max()
        else:
            product, largest = self.large.apply, self.large.largest  # type: ignore[assignment]
        if null_space is not None:
            basis = _read_basis(null_space, self.size)
            if not annihilates(product, basis, 1e3 * largest):
                raise ValueError(
                    "null_space must hold null vectors of P, but P @ null_space is not 0"
                )
            self.null_space = NullSpace(sp.csc_array(basis), True)

    @cached_property
    def _dense(self) -> DensePenalty | None:
        dense = DensePenalty.of_matrix(dense_penalty(self.matrix), "P")
        return dense if dense.is_accurate else None

    def dense_under(self, method: str) -> DensePenalty | None:
        """The dense form, if that route is taken.

        Iteration checks its answer against P itself, so it serves where a root of P is too rough.
        """
        return self._dense if is_dense(self.size, method) else None

    @cached_property
    def large(self) -> Penalty:
        """The form for iteration."""
        return as_penalty(self.matrix, keep_operator=self.preconditioner is not None)

    def components(self, method: str) -> Any:
        """For a graph, a column that marks each connected component."""
        return None


class LaplacianPower(GivenPenalty):
    """L^order, for the Laplacian L of the adjacency `matrix`."""

    def __init__(self, adjacency: Any, order: int) -> None:
        self.order, is_short = order, is_dense(adjacency.shape[0], "auto")
        super().__init__(adjacency.copy() if is_short else sparse_copy(sp.csr_array(adjacency)))

    @cached_property
    def large(self) -> Penalty:
        coupling = Coupling(sp.csr_array(self.matrix), is_adjacency=True)
        # The checksum's rounding grows with the graph, so a doubt is settled entry by entry.
        if not (coupling.attracts and abs(coupling.asymmetry) <= _SYMMETRY * coupling.strongest):
            _check_edges(coupling.matrix)
        return SparsePenalty(coupling, self.order)

    @cached_property
    def _dense(self) -> DensePenalty | None:
        """None if some edges are so weak that the rounding of the degrees would drown them."""
        edges = self.matrix.toarray() if sp.issparse(self.matrix) else self.matrix.copy()
        if not (np.isfinite(edges).all() and edges.min() >= 0 and (edges == edges.T).all()):
            _check_edges(sp.csr_array(edges))
        np.fill_diagonal(edges, 0)
        laplacian = np.diag(edges.sum(axis=1)) - edges
        first = DensePenalty.of_matrix(laplacian, "the Laplacian")
        if not first.is_accurate or (first.nullity > 1 and first.nullity != self._pieces.shape[1]):
            return None
        if self.order == 1:
            return first
        root = np.linalg.matrix_power(laplacian, self.order // 2)
        return DensePenalty(first.root @ root if self.order % 2 else root, first.nullity)

    @cached_property
    def _pieces(self) -> Any:
        labels = connected_components(sp.csr_array(self.matrix) != 0, directed=False)[1]
        return sp.csc_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))

    def components(self, method: str) -> Any:
        return self._pieces if self.dense_under(method) else self.large.null_space.basis

    def on(self, nodes: Array) -> "LaplacianPower":
        """The same of the graph among these nodes."""
        return LaplacianPower(self.matrix[nodes][:, nodes], self.order)


def _read_basis(columns: Any, size: int) -> Array:
    if np.ndim(columns) == 2 and (count := np.shape(columns)[1]) > MAX_COUPLED:
        raise ValueError(f"null_space may have at most {MAX_COUPLED} columns, not {count}")
    basis = finite_array(columns.toarray() if sp.issparse(columns) else columns, "null_space")
    if basis.ndim not in (1, 2) or len(basis) != size:
        raise ValueError(f"null_space must have {size} rows, not shape {basis.shape}")
    basis = basis[:, None] if basis.ndim == 1 else basis
    lengths = np.linalg.norm(basis, axis=0)
    basis, upper = np.linalg.qr(basis / np.where(lengths > 0, lengths, 1))
    if np.count_nonzero(np.abs(upper.diagonal()) > 1e-10) < len(lengths):
        raise ValueError("null_space must have independent columns")
    return np.ascontiguousarray(basis)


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
