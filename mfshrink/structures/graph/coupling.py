"""A sparse symmetric matrix seen as a graph: a Laplacian plus a diagonal."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mfshrink._arrays import EPS
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.operators.sparse_arrays import by_rows

MAX_ENTRIES = 2**31 - 2


@dataclass(frozen=True)
class Traversal:
    """The nodes in breadth-first `order`. Component c is ``order[bounds[c] : bounds[c + 1]]``."""

    order: Array
    bounds: Array
    depth: int
    bandwidth: int


class Coupling(DropsCaches):
    """M = L + diag(excess), where L is the Laplacian of edge weights that may be negative.

    `matrix` is a float64 CSR array: M itself, or with `is_adjacency` the edge weights, whose
    diagonal is then ignored. With `balanced`, the rows of M are known to sum to zero.

    Attributes
    ----------
    excess
        The row sums of M, with rounding error set to 0.
    sizes
        The sum of the magnitudes off the diagonal, in each row.
    attracts
        Whether no edge weight is negative.
    weakest, strongest
        The least and greatest magnitude of an edge.
    asymmetry
        A checksum over the entries, which is about 0 if and only if `matrix` is symmetric.
    """

    _caches = ("edges", "assembled")

    def __init__(self, matrix: Any, *, is_adjacency: bool = False, balanced: bool = False) -> None:
        from mfshrink.structures.graph.kernels import Edges

        if max(matrix.nnz, matrix.shape[0]) > MAX_ENTRIES:
            raise ValueError(f"a sparse penalty or graph may have at most {MAX_ENTRIES} entries")
        self.matrix, self.size, self.sign = matrix, matrix.shape[0], 1.0 if is_adjacency else -1.0
        sums, self.sizes, table = Edges(matrix).survey()
        self._span = least, most = table[:, 0].min(), table[:, 1].max()
        self.attracts = bool(least >= 0 if is_adjacency else most <= 0)
        self.weakest, self.strongest = table[:, 2].min(), max(most, -least, 0.0)
        self.asymmetry, self.bandwidth = table[:, 3].sum(), int(table[:, 4].max())
        self.excess, self.diagonal = np.zeros(self.size), sums if is_adjacency else -sums
        self.balanced = is_adjacency or balanced
        if not self.balanced:
            self.excess = matrix.diagonal() + sums
            self.excess[np.abs(self.excess) <= 16 * EPS * self.sizes] = 0
            self.diagonal = self.diagonal + self.excess
            self.balanced = not self.excess.any()

    @cached_property
    def edges(self) -> Any:
        from mfshrink.structures.graph.portable import PortableEdges

        return PortableEdges(self.matrix, self._span)

    @property
    def is_dominant(self) -> bool:
        """Whether M is a true graph Laplacian plus a diagonal that is not negative."""
        return self.attracts and (self.balanced or bool(self.excess.min() >= 0))

    @cached_property
    def assembled(self) -> Any:
        """M as a CSR array with no repeated entries."""
        if self.sign < 0:
            return self.matrix

        def of_rows(rows: Any, diagonal: Array, numbers: Array) -> Any:
            entries = diagonal + rows.diagonal(int(numbers[0]))
            starts = np.arange(len(numbers) + 1, dtype=numbers.dtype)
            return sp.csr_array((entries, numbers, starts), rows.shape) - rows

        arrays = self.matrix, self.diagonal, np.arange(self.size, dtype=np.int32)
        return by_rows(of_rows, *arrays, work=15 * self.matrix.nnz)

    @cached_property
    def traversal(self) -> Traversal:
        return Traversal(*self.edges.traverse())

    def apply(self, block: Array) -> Array:
        """M @ block."""
        shifts = () if self.balanced else (self.excess,)
        return self.edges.differences(block, self.sign, *shifts)

    def neighbour_sums(self, values: Array) -> Array:
        """At each node, the sum of its neighbours' values times the magnitudes of the edges."""
        if self.attracts:
            return self.edges.differences(values[:, None], -self.sign, self.sizes)[:, 0]
        return abs(self.matrix) @ values - np.abs(self.matrix.diagonal()) * values

    def incidence(self) -> Any:
        """A CSR array F with FF' = M, one column per edge; None unless the diagonal dominates."""
        spare = self.diagonal - self.sizes
        if (spare < -16 * EPS * self.sizes).any():
            return None
        upper, anchored = sp.triu(self.assembled, 1, "coo"), np.flatnonzero(spare > 0)
        roots, every = np.sqrt(np.abs(upper.data)), np.arange(upper.nnz + len(anchored))
        values = np.concatenate([np.sign(upper.data) * roots, roots, np.sqrt(spare[anchored])])
        rows = np.concatenate([upper.row, upper.col, anchored])
        columns = np.concatenate([every[: upper.nnz], every])
        return sp.csr_array((values, (rows, columns)), (self.size, len(every)))

    def stranded(self, weights: Array, share: float) -> int | None:
        """A node in a group with no weight, whose outward edges are under a share of its own."""
        if self.weakest > share * self.strongest:
            return None
        count, groups = connected_components(self.strong_edges(share)[0], directed=False)
        entries = self.matrix.tocoo()
        leaves = groups[entries.row] != groups[entries.col]
        outward = np.bincount(groups[entries.row], np.abs(entries.data) * leaves, count)
        held = outward + np.bincount(groups, np.abs(self.excess), count)
        is_loose = held < share * np.bincount(groups, self.sizes, count)
        is_stranded = (is_loose & (np.bincount(groups, weights, count) == 0))[groups]
        return int(np.argmax(is_stranded)) if is_stranded.any() else None

    def strong_edges(self, share: float) -> tuple[Any, Array]:
        """The pattern of edges that reach a share of the largest at both their ends, and each
        node's strongest neighbour.
        """
        largest, neighbours = self.edges.strongest()
        return self.edges.strong(share * largest), neighbours
