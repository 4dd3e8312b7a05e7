"""Algebraic multigrid for ``diag(shifts) + scale * M``, by smoothed aggregation.

Vanek, Mandel and Brezina (1996), with pyamg's aggregates. The hierarchy is that of M alone, so one
serves every lam and every pattern of gaps: the shifts are lumped onto each level's diagonal.
Nothing is random, and Jacobi smoothing makes the cycle the same on any number of threads.
"""

from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import quotient
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import Jacobi
from mfshrink.linalg.chebyshev import chebyshev_steps
from mfshrink.operators.sparse_arrays import by_rows, scaled_rows, sparse_product, to_csr
from mfshrink.parallel.passes import elementwise
from mfshrink.structures.graph.band import Band
from mfshrink.structures.graph.coupling import Coupling

_COARSEST = 300
_STRONG = 0.2
# Jacobi steps divide by a row's sum of magnitudes over these numbers. Any below 2 converges.
_RELAXATION, _SMOOTHING = 1.85, 1.7
# Smoothing is given up where it would fill the coarse matrix, as it does around hubs.
_MOST_FILL = 12
# Unsmoothed aggregates overstate the energy of smooth vectors by about this factor.
_STEP_ENERGY = 1.5
_CYCLE_SPECTRUM = (0.2, 1.15)  # the usual range of the eigenvalues of a cycle times its matrix
_LIFT = 1e-14  # keeps the coarse levels definite at any lam


def _aggregates(coupling: Coupling) -> Any:
    """A matrix of zeros and ones that puts each node with an edge in one group."""
    from pyamg.aggregation import standard_aggregation

    strong, neighbours = coupling.strong_edges(_STRONG)
    groups = sp.csr_array(standard_aggregation(strong)[0])
    if groups.nnz == coupling.size:  # no node is left over
        return sp.csr_array((np.ones(groups.nnz), groups.indices, groups.indptr), groups.shape)
    labels = np.full(coupling.size, -1, np.int32)
    labels[np.diff(groups.indptr) > 0] = groups.indices[: groups.nnz]
    # The others follow their strongest edges, which lead to a strong one.
    left = np.flatnonzero((labels < 0) & (coupling.sizes > 0))
    for _ in range(coupling.size.bit_length()):
        labels[left] = labels[neighbours[left]]
        neighbours[left] = neighbours[neighbours[left]]
        left = left[labels[left] < 0]
    starts = np.concatenate([[0], np.cumsum(labels >= 0)]).astype(np.int32)
    return sp.csr_array((np.ones(starts[-1]), labels[labels >= 0], starts), groups.shape)


class Relaxation:
    """Damped Jacobi steps on ``diag(shifts) + scale * M``. Called, it takes two from zero."""

    def __init__(self, coupling: Coupling, shifts: Array, scale: float) -> None:
        def divisor(shift: Array, diagonal: Array, size: Array) -> Array:
            return shift + scale / _RELAXATION * (np.abs(diagonal) + size)

        self.first = Jacobi(elementwise(divisor, shifts, coupling.diagonal, coupling.sizes, cost=5))
        own = shifts if coupling.balanced else shifts + scale * coupling.excess
        self.residual = partial(coupling.edges.residual, scale=coupling.sign * scale, shifts=own)
        self.step = partial(self.residual, gains=self.first.inverse)

    def __call__(self, rhs: Array) -> Array:
        return self.step(rhs, self.first(rhs))


class Level:
    """One matrix of the hierarchy. The next is built when a cycle first needs it."""

    def __init__(self, coupling: Coupling, smooths: bool) -> None:
        self.coupling, self.smooths = coupling, smooths

    @cached_property
    def band(self) -> Band:
        return Band(self.coupling)

    @cached_property
    def transfer(self) -> "Transfer":
        return Transfer(self.coupling, self.smooths)

    def cycle(self, shifts: Array, scale: float, steps: int = 1) -> BlockMap:
        """An approximate inverse of ``diag(shifts) + scale * M``, itself positive definite.

        Each further step divides its error by about 2.5.
        """
        shifts = shifts + _LIFT * scale * self.coupling.diagonal
        cycle = self._cycle(shifts, scale)
        if steps <= 1:
            return cycle
        residual, (low, high) = Relaxation(self.coupling, shifts, scale).residual, _CYCLE_SPECTRUM
        # Only an odd number of steps is sure to be positive definite.
        first, *others = np.array(chebyshev_steps(high / low, steps | 1)) / high

        def accelerated(rhs: Array) -> Array:
            solution = first * cycle(rhs)
            for length in others:
                solution += length * cycle(residual(rhs, solution))
            return solution

        return accelerated

    def coarsened(self, weights: Array, most: int) -> tuple[BlockMap, Array, Array]:
        """The first level of at `most` so many nodes: the restriction to it, M and W on it."""
        level, gram, steps, scale = self, sp.diags_array(weights, format="csr"), [], 1.0
        while level.coupling.size > most:
            transfer = level.transfer
            level, gram, scale = (
                transfer.coarser,
                transfer.galerkin(gram),
                scale / transfer.overstatement,
            )
            steps.append(transfer.down.product)
        restrict = partial(reduce, lambda block, step: step(block), steps)
        return restrict, scale * level.coupling.assembled.toarray(), gram.toarray()

    def _cycle(self, shifts: Array, scale: float) -> BlockMap:
        coupling = self.coupling
        if coupling.size <= _COARSEST:
            return self.band.factor(shifts, scale)
        pull, relaxation = scale * coupling.sizes, Relaxation(coupling, shifts, scale)
        if (pull <= 2 * shifts).all():
            return relaxation
        transfer = self.transfer
        # A node's neighbours feel its shift only through the edges between them.
        felt = elementwise(lambda a, b: quotient(a * b, a + b), shifts, pull, cost=8)
        coarse = transfer.coarser._cycle(transfer.lumped(felt), scale / transfer.overstatement)

        def apply(rhs: Array) -> Array:
            solution = relaxation.first(rhs)
            correction = coarse(transfer.down.product(relaxation.residual(rhs, solution)))
            return relaxation.step(rhs, transfer.up.product(correction, solution))

        return apply


class RenumberedLevel(Level):
    """A finest level that keeps neighbours close in memory, which also gives neater aggregates."""

    def __init__(self, coupling: Coupling, smooths: bool) -> None:
        self._order = order = coupling.traversal.order
        self._place = np.empty_like(order)
        self._place[order] = np.arange(coupling.size)
        rows = coupling.matrix[order]
        matrix = sp.csr_array((rows.data, self._place[rows.indices], rows.indptr), rows.shape)
        super().__init__(Coupling(matrix, is_adjacency=coupling.sign > 0), smooths)

    def cycle(self, shifts: Array, scale: float, steps: int = 1) -> BlockMap:
        inner = super().cycle(shifts[self._order], scale, steps)
        return lambda rhs: inner(rhs.take(self._order, axis=0)).take(self._place, axis=0)

    def coarsened(self, weights: Array, most: int) -> tuple[BlockMap, Array, Array]:
        restrict, stiffness, gram = super().coarsened(weights[self._order], most)
        return lambda block: restrict(block.take(self._order, axis=0)), stiffness, gram


def _smoothed(groups: Any, image: Any, diagonal: Array, sizes: Array) -> Any:
    """Rows of the prolongation after a damped Jacobi step, given the matrix times it."""
    steps = quotient(_SMOOTHING * (sizes > 0), np.abs(diagonal) + sizes)
    return groups - scaled_rows(image, steps)


class Transfer:
    """The prolongation T from the `coarser` level, whose matrix is T'MT."""

    def __init__(self, coupling: Coupling, smooths: bool) -> None:
        from mfshrink.structures.graph.portable import PortableEdges

        matrix, up = coupling.assembled, _aggregates(coupling)
        image, down = sparse_product(matrix, up), to_csr(up.T)
        coarse, self.overstatement = sparse_product(down, image), _STEP_ENERGY
        lengths = np.diff(coarse.indptr).astype(np.float64)
        if smooths and lengths @ lengths <= _MOST_FILL * matrix.nnz:
            arrays = up, image, coupling.diagonal, coupling.sizes
            up = by_rows(_smoothed, *arrays, work=30 * image.nnz)
            down = to_csr(up.T)
            coarse, self.overstatement = sparse_product(down, sparse_product(matrix, up)), 1.0
        self.up, self.down, self._up, self._down = PortableEdges(up), PortableEdges(down), up, down
        self.coarser = Level(Coupling(coarse, balanced=coupling.balanced), smooths)

    def galerkin(self, matrix: Any) -> Any:
        """T' matrix T."""
        return sparse_product(self._down, sparse_product(matrix, self._up))

    def lumped(self, shifts: Array) -> Array:
        """A diagonal that stands for T' diag(shifts) T."""
        return np.maximum(self.down.product(shifts[:, None])[:, 0], 0)
