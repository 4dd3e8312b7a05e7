"""A large penalty, with the set-up that depends on neither the weights nor lam.

It also chooses the preconditioner for W + lam P: the diagonal, a banded factor, elimination of
trees, or multigrid.
"""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import least_positive, spans, unit_columns
from mfshrink._devices.sparse import sparse_beside
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import Jacobi
from mfshrink.operators.base import BlockOperator
from mfshrink.structures.graph.aggregation import Level, RenumberedLevel
from mfshrink.structures.graph.band import Band, bandwidth
from mfshrink.structures.graph.branches import Branches
from mfshrink.structures.graph.coarse_modes import CoarseModes
from mfshrink.structures.graph.coupling import Coupling
from mfshrink.structures.graph.mixing import is_soft, spectral_gap
from mfshrink.structures.graph.null_space import NullSpace, annihilates, evident_null_space
from mfshrink.structures.graph.sparse_factor import is_nearly_forest, sparse_inverse

_READ_IN_FULL = 2000  # an operator up to this size is cheaper to read than to iterate on
_SHARPENING = 0.6
_BRANCHY = 0.2  # the share of the nodes from which hanging trees are eliminated first
_THREAD = 1e-16
# The most operations for a banded factor: of a Laplacian, of anything else, and to invert it.
_BAND_WORK, _HARD_BAND_WORK, _EXACT_WORK = 3e7, 2e10, 3e8
_THIN_BAND, _BAND_ENTRIES = 16, 3e7
_FEW_MODES = 3000
_CONDITIONED = 1e8


class Penalty(ABC):
    """A symmetric positive semidefinite P.

    Attributes
    ----------
    diagonal
        The diagonal of P; only its scale is right unless `knows_diagonal`.
    root_rows
        The number of rows of a root R with R'R = P; 0 if none is known.
    root_error
        The share of the diagonal by which R'R may exceed P.
    stiffness
        The weight of each difference, if P sums their squares along a chain, at order 2 or more.
    """

    size: int
    diagonal: Array
    knows_diagonal = False
    root_rows = 0
    root_error = 0.0
    stiffness: Array | None = None
    power = 1
    concurrent = True

    @abstractmethod
    def apply(self, block: Array) -> Array:
        """P @ block."""

    @abstractmethod
    def shifted(self, weights: Array, lam: float) -> BlockMap:
        """The product with W + lam P."""

    @property
    @abstractmethod
    def null_space(self) -> NullSpace:
        """The null vectors that are known without solving anything."""

    @cached_property
    def largest(self) -> float:
        """The largest diagonal entry, or 1 if there is none."""
        return float(self.diagonal.max()) or 1.0

    @cached_property
    def least(self) -> float:
        """The smallest positive eigenvalue that a search for lam must allow for."""
        return 1e-10 * self.largest

    @property
    def floor(self) -> float:
        """A lower bound on the positive eigenvalues, or one far below the rounding of P."""
        return 1e-20 * self.largest

    def preconditioner(self, weights: Array, lam: float) -> BlockMap:
        """An approximate inverse of W + lam P."""
        return Jacobi(weights + lam * self.diagonal)

    def inverse_diagonal(self, weights: Array, lam: float) -> Array | None:
        """The diagonal of (W + lam P)^-1, if it is cheap."""
        return None

    def require_anchored(self, weights: Array) -> None:
        """Refuse gaps whose ties to the observed points are lost in rounding."""
        return

    def has_few_modes(self, weights: Array, lam: float) -> bool:
        """Whether `coarse_modes` would hold most of the variance of a probe."""
        return False

    def coarse_modes(self, weights: Array) -> CoarseModes:
        raise NotImplementedError

    def root_adjoint(self, block: Array) -> Array:
        """R' @ block."""
        raise NotImplementedError


class OperatorPenalty(Penalty):
    """A penalty known only by its products."""

    concurrent = False

    def __init__(self, operator: BlockOperator) -> None:
        self.operator, self.size = operator, operator.shape[0]
        noise = np.random.default_rng(0).standard_normal((self.size, 1))
        mean = np.vdot(noise, operator.apply(noise)) / self.size
        if mean < 0:
            raise ValueError("the penalty must be positive semidefinite, but its trace is negative")
        self.diagonal = np.full(self.size, mean)

    def apply(self, block: Array) -> Array:
        return self.operator.anywhere(block)

    def shifted(self, weights: Array, lam: float) -> BlockMap:
        return lambda block: weights[:, None] * block + lam * self.apply(block)

    @cached_property
    def null_space(self) -> NullSpace:
        ones = np.ones((self.size, 1))
        count = int(annihilates(self.apply, ones, self.largest / 10))
        return NullSpace(sp.csc_array(ones[:, :count]), False)


class SparsePenalty(DropsCaches, Penalty):
    """A power of a sparse matrix. Only a Laplacian is ever raised above the first."""

    _caches = ("_band", "_finest", "_peeled", "_root")

    def __init__(self, coupling: Coupling, power: int = 1) -> None:
        self.coupling, self.power, self.size = coupling, power, coupling.size
        self.diagonal, self.knows_diagonal = coupling.diagonal, power <= 2
        if power > 1:
            self.diagonal = coupling.assembled.power(2).sum(axis=1) ** (power / 2)

    def _repeated(self, block: Array, times: int) -> Array:
        for _ in range(times):
            block = self.coupling.apply(block)
        return block

    def apply(self, block: Array) -> Array:
        return self._repeated(block, self.power)

    def shifted(self, weights: Array, lam: float) -> BlockMap:
        coupling = self.coupling
        shifts = weights if coupling.balanced else weights + lam * coupling.excess
        last = partial(coupling.edges.differences, scale=coupling.sign * lam, shifts=shifts)
        return lambda block: last(self._repeated(block, self.power - 1), other=block)

    @cached_property
    def null_space(self) -> NullSpace:
        return evident_null_space(self.coupling)

    @cached_property
    def least(self) -> float:
        coupling = self.coupling
        if not (coupling.is_dominant and coupling.strongest):
            return super().least
        anchor = np.inf if coupling.balanced else least_positive(coupling.excess)
        weakest = max(min(coupling.weakest, anchor), 1e-10 * coupling.strongest)
        return max((weakest / (self.size * coupling.traversal.depth)) ** self.power, 1e-100)

    @cached_property
    def stiffness(self) -> Array | None:  # type: ignore[override]
        if self.null_space.disjoint:
            return None
        order = self.coupling.bandwidth
        stiffness = (-1) ** order * self.coupling.matrix.diagonal(order)
        return stiffness if stiffness.min() > 0 else None

    @property
    def floor(self) -> float:
        if self.coupling.is_dominant:
            return self.least
        if self.stiffness is None:
            return super().floor
        softest = self.stiffness.min() * (2 / self.size) ** (2 * self.coupling.bandwidth)
        return min(self.least, softest)

    @cached_property
    def _root(self) -> tuple[Any, float]:
        """A sparse F with FF' = M, or None; and its `root_error`."""
        if (incidence := self.coupling.incidence()) is not None:
            return incidence, 0.0
        if self.stiffness is not None:
            root = sp.eye_array(self.size, format="csr")
            for _ in range(self.coupling.bandwidth):
                root = root[1:] - root[:-1]
            return sp.csr_array(root.T @ sp.diags_array(np.sqrt(self.stiffness))), 0.0
        if not self._band_costs_under(_HARD_BAND_WORK):
            return None, 0.0
        factor = self._band.factor(np.zeros(self.size), 1.0)
        return factor.root(), factor.lift

    @property
    def root_error(self) -> float:  # type: ignore[override]
        return self._root[1]

    @property
    def root_rows(self) -> int:  # type: ignore[override]
        if self.power % 2 == 0:
            return self.size
        return 0 if self._root[0] is None else self._root[0].shape[1]

    def root_adjoint(self, block: Array) -> Array:
        block = sparse_beside(self._root[0], block) @ block if self.power % 2 else block
        return self._repeated(block, self.power // 2)

    def require_anchored(self, weights: Array) -> None:
        if (node := self.coupling.stranded(weights, _THREAD ** (1 / self.power))) is not None:
            raise ValueError(
                f"node {node} is in a group of unobserved nodes whose edges to the others are too "
                "weak, beside its own, to determine its fit: strengthen them or drop the group"
            )

    # The choice of preconditioner.

    @cached_property
    def _band(self) -> Band:
        return Band(self.coupling, self.power)

    @cached_property
    def _finest(self) -> Level:
        coupling = self.coupling
        is_scattered = coupling.bandwidth > 8 * coupling.traversal.bandwidth
        # In a shallow graph, smoothed aggregates fill the coarse levels and save few iterations.
        smooths = self.power > 1 or coupling.traversal.depth**3 > self.size
        return (RenumberedLevel if is_scattered else Level)(coupling, smooths)

    @cached_property
    def _peeled(self) -> "tuple[Branches, SparsePenalty | None] | None":
        """The hanging trees and the penalty of what is left, if they are much of the graph."""
        coupling = self.coupling
        lengths = np.diff(coupling.matrix.indptr)
        if self.power > 1 or not coupling.is_dominant or np.mean(lengths <= 3) < _BRANCHY:
            return None
        branches = Branches(coupling)
        if len(branches.core) > (1 - _BRANCHY) * self.size:
            return None
        return branches, SparsePenalty(branches.core_coupling()) if branches.core.size else None

    @property
    def _is_laplacian(self) -> bool:
        return self.power == 1 and self.coupling.attracts

    def _band_costs_under(self, work: float) -> bool:
        width = bandwidth(self.coupling, self.power)
        is_cheap = self.size * width**2 <= work and self.size * width <= _BAND_ENTRIES
        return is_cheap or width <= _THIN_BAND

    @cached_property
    def _gap(self) -> float | None:
        return spectral_gap(self.coupling, self.null_space.basis, self._is_laplacian)

    @property
    def _mixes_fast(self) -> bool:
        return self._gap is not None

    def _is_soft(self, weights: Array, lam: float) -> bool:
        return is_soft(self.coupling, weights, lam * self.diagonal, lam, self._is_laplacian)

    def preconditioner(self, weights: Array, lam: float) -> BlockMap:
        is_narrow = self._band_costs_under(_BAND_WORK)
        if not is_narrow:
            is_easy = self._is_soft(weights, lam)
            if not is_easy and self._peeled is not None:
                branches, core = self._peeled
                return branches.inverse(weights, lam, core.preconditioner if core else None)
            if is_easy:
                return super().preconditioner(weights, lam)
            if self._mixes_fast:
                return Jacobi(weights + lam * self.diagonal, (self._gap or 1.0) ** self.power)
            if self.power > 1 and is_nearly_forest(self.coupling, self.power):
                return sparse_inverse(self.coupling, self.power, weights, lam)
        if is_narrow or (not self._is_laplacian and self._band_costs_under(_HARD_BAND_WORK)):
            return self._band.factor(weights, lam)
        if self.power == 1:
            return self._finest.cycle(weights, lam)
        # W + lam L^k is close to (W^(1/k) + lam^(1/k) L)^k. Each further factor magnifies the
        # error of a cycle by the root of its condition number, so the cycles must be sharpened.
        scale, coupling = lam ** (1 / self.power), self.coupling
        shifts = self._local_mean(weights, scale) ** (1 / self.power)
        condition = min(
            scale * coupling.diagonal.mean() / shifts.mean(), coupling.traversal.depth**2
        )
        steps = _SHARPENING * (self.power - 1) * np.log(max(condition, 1))
        cycle = self._finest.cycle(shifts, scale, int(steps))

        def repeated(block: Array) -> Array:
            for _ in range(self.power):
                block = cycle(block)
            return block

        return repeated

    def _local_mean(self, weights: Array, scale: float) -> Array:
        """The weights averaged over about the reach of the smoother."""
        if weights.min() == weights.max():
            return weights
        level = np.full(self.size, 4 * weights.mean() ** (1 / self.power))
        sums = self._finest.cycle(level, scale)(np.column_stack([weights, np.ones(self.size)]))
        return np.maximum(sums[:, 0] / sums[:, 1], 0)

    def has_few_modes(self, weights: Array, lam: float) -> bool:
        if not (self.coupling.is_dominant and self.coupling.strongest):
            return False
        kept = (weights.mean() / (lam * self.diagonal.mean())) ** (1 / self.power)
        return bool(kept < 0.1 and kept * self.size < _FEW_MODES) and not self._mixes_fast

    def coarse_modes(self, weights: Array) -> CoarseModes:
        return CoarseModes(self._finest, weights, self.power)

    def inverse_diagonal(self, weights: Array, lam: float) -> Array | None:
        if self._peeled is not None and self._peeled[1] is None:
            return self._peeled[0].inverse_diagonal(weights, lam)
        if not self._band_costs_under(_EXACT_WORK):
            return None
        diagonal = self._band.factor(weights, lam).inverse_diagonal()
        return diagonal if (diagonal * lam * self.diagonal).max() < _CONDITIONED else None


def as_penalty(penalty: Any, *, keep_operator: bool) -> Penalty:
    """What `read_penalty` returned. A small operator is read in full unless `keep_operator`."""
    size = penalty.shape[0]
    if isinstance(penalty, BlockOperator):
        if keep_operator or size > _READ_IN_FULL:
            return OperatorPenalty(penalty)
        units = (unit_columns(size, group) for group in spans(size, 64))
        penalty = sp.hstack([sp.csc_array(penalty.apply(block)) for block in units])
        penalty = (penalty + penalty.T) / 2
    matrix = sp.diags_array(penalty) if penalty.ndim == 1 else penalty
    return SparsePenalty(Coupling(sp.csr_array(matrix)))
