"""D'D + lam P for a large design under a general penalty."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import contiguous, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import to_host
from mfshrink._types import Array, BlockMap
from mfshrink.errors import RouteLimit
from mfshrink.linalg.cg import Goal, Iterate, System, ratio_or_zero
from mfshrink.linalg.limits import MAX_DENSE_ENTRIES
from mfshrink.operators.design import Design
from mfshrink.structures.graph.null_space import FreeFit, survivors
from mfshrink.structures.graph.penalty import Penalty
from mfshrink.structures.graph.pencils import PenaltyPencil, Preconditioner, SignalPencil

_FEW_ROWS = 500
_SMOOTH = 1e-2  # of P's diagonal: the cost of an aliased direction that is level over a factor
_WOODBURY_SHIFT = 1e-10  # of the trace of D'D: a smaller one would cancel too many digits


class DesignPencil(PenaltyPencil):
    """D'D + lam P. The preconditioner keeps all of P and at least the diagonal of D'D."""

    solves_at_zero = False

    def __init__(
        self,
        design: Design,
        squares: Array,
        centre: BlockMap,
        matrix: Penalty,
        given: Preconditioner | None,
    ) -> None:
        super().__init__(matrix, squares, given)
        self.design, self.centre, self.rows = design, centre, design.shape[0]
        self.concurrent &= design.matrix.concurrent
        self.device = design.device
        alone = SignalPencil(matrix, None).completed
        self.knows_null_space = alone.knows_null_space
        self.free = FreeFit.of(alone.free.basis, self.gram, squares)

    @property
    def floor_lam(self) -> float:
        return self.solvable(0.0)

    @property
    def null_basis(self) -> Any:
        """Orthonormal columns that span the null space of P."""
        self.require_null_space("the level of expression")
        basis = self.free.basis
        return basis @ sp.csr_array(np.linalg.cholesky(np.linalg.inv((basis.T @ basis).toarray())))

    def matmat(self, coef: Array) -> Array:
        return self.design.apply(coef)

    def rmatmat(self, whitened: Array) -> Array:
        return self.design.apply_adjoint(whitened)

    def gram(self, coef: Array) -> Array:
        return self.design.gram(contiguous(coef))

    def penalised_part(self, whitened: Array) -> Array:
        part = self.centre(whitened)
        for _ in range(2 if self.nullity else 0):
            part = part - self.matmat(self.free.solve(self.rmatmat(part)))
        return part

    def hold(self, lam: float) -> float:
        return max(lam, self.floor_lam) * _SMOOTH * (float(self.matrix.diagonal.mean()) or 1.0)

    def is_limit(self, lam: float) -> bool:
        # A ridge smoother asks for the end of the range in place of infinity.
        return super().is_limit(lam) or (lam == self.lam_range[1] and self.knows_null_space)

    def _preconditioner(self, lam: float) -> BlockMap:
        """With few rows, D'D is far from its diagonal, and Woodbury's identity adds it whole."""
        rows = self.rows
        if rows > min(_FEW_ROWS, self.size / 2, MAX_DENSE_ENTRIES / self.size):
            return super()._preconditioner(lam)
        shift = _WOODBURY_SHIFT * (self.diagonal.sum() or 1.0)
        inner = self.matrix.preconditioner(np.full(self.size, shift), lam)
        units = (unit_block(rows, group, self.device) for group in spans(rows, 8))
        solved = np.hstack([inner(contiguous(self.rmatmat(block))) for block in units])
        values, vectors = np.linalg.eigh(to_host(self.matmat(solved)))
        solved = solved @ (vectors / np.sqrt(1 + values.clip(0)))
        return lambda block: inner(block) - solved @ (solved.T @ block)

    def _system(self, lam: float) -> System:
        return replace(super()._system(lam), device=self.device, rounding=self.design.rounding)

    @cached_property
    def _is_collinear(self) -> bool:
        live = self.diagonal > 0
        noise = np.random.default_rng(0).standard_normal((self.size, 1))
        coef = noise * ratio_or_zero(live, np.sqrt(self.diagonal))[:, None]
        if np.count_nonzero(live) > self.rows:
            return True
        system = self.system(0.0)
        left = survivors(system, system.apply, coef)
        return left is None or bool(self.diagonal @ left[:, 0] ** 2 > 1e-8)

    def _goal(self, lam: float, rtol: float, kept: Array, rest: Array) -> Goal:
        usual = super()._goal(lam, rtol, kept, rest)
        # Only lam P holds the null space of D. The iteration cannot see how weakly until its
        # residual is smaller than that.
        pull, live = lam * self.matrix.diagonal.mean(), self.diagonal[self.diagonal > 0]
        hold = pull / (self.diagonal.mean() or 1.0)
        if hold > 1e4 * rtol or not self._is_collinear:
            return usual
        if live.size and pull < 1e-10 * np.median(live):
            raise RouteLimit(
                f"lam={lam:g} is too small for a large collinear design with a general penalty"
            )

        def error(state: Iterate) -> Array:
            residual = np.sqrt(ratio_or_zero(state.residual_square, state.rhs_square))
            return np.maximum(usual(state), rtol * residual / (1e-4 * hold))

        return error
