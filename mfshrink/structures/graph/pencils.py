"""G + lam P for a large general penalty: over a signal, or over the coefficients of a design.

The part of a solution in the null space of P is found apart, so that neither an offset in y nor a
huge lam costs digits.
"""

import threading
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import column_products, least_positive, spans
from mfshrink._types import Array, BlockMap
from mfshrink.errors import RouteLimit
from mfshrink.linalg.cg import Goal, Iterate, System, ratio_or_zero, solve
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.report import SolveReport
from mfshrink.linalg.weighted import WeightedPencil
from mfshrink.operators.design import Design
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.graph.coarse_modes import CoarseModes
from mfshrink.structures.graph.dense import undetermined
from mfshrink.structures.graph.null_space import (
    FreeFit,
    NullSpace,
    require_observed,
    search_null_space,
    survivors,
)
from mfshrink.structures.graph.penalty import Penalty, as_penalty

Preconditioner = Callable[[float], BlockMap]

_NEAR_LIMIT = 1e-4  # the search stops this close to the limits of lam
_ZERO, _INFINITE = 1e-13, 1e28  # stiffnesses, lam * P_ii / G_ii, that stand for the limits
_DEFLATED = 1e7  # past this stiffness, rounding would leak into the null space
_NULL_SEARCH = 1e13
_FEW_ROWS, _MOST_ROW_ENTRIES = 500, 2**25
_WOODBURY_SHIFT = 1e-10  # of the trace of D'D: a smaller one would cancel too many digits
_ROOT_BLUR = 0.01  # the share that an inexact root may add to a variance
_setting_up = threading.RLock()  # threads that want the same system build it once


class PenaltyPencil(Pencil):
    """What both kinds share. `diagonal` is that of G, and `free` fits the known null vectors."""

    free: FreeFit
    _caches = ("_latest", "_control")
    _latest: tuple[float, System] | None = None

    def __init__(self, matrix: Penalty, diagonal: Array, given: Preconditioner | None) -> None:
        self.matrix, self.diagonal, self.given, self.size = matrix, diagonal, given, matrix.size
        self.concurrent = matrix.concurrent and given is None
        mean = float(diagonal.mean()) or 1.0
        lightest = least_positive(diagonal) if diagonal.any() else 1.0
        self.unit_lam = float(lightest / matrix.largest)  # no row is stiff below this
        self.lam_range = (_NEAR_LIMIT * self.unit_lam, mean / matrix.least / _NEAR_LIMIT)
        stiffest = _INFINITE * max(diagonal.max(), lightest) / matrix.largest
        self._saturated = mean / matrix.floor / _NEAR_LIMIT
        self._infinite = float(max(stiffest, self._saturated / _NEAR_LIMIT))
        typical = 10.0**matrix.power * mean / (matrix.diagonal.mean() or 1.0)
        self.typical_lam = float(np.clip(typical, *self.lam_range))

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.free.dimension

    def penalty(self, coef: Array) -> Array:
        return self.matrix.apply(coef)

    @property
    def root_rows(self) -> int:  # type: ignore[override]
        return self.matrix.root_rows

    @property
    def saturated_lam(self) -> float:
        return self._saturated

    def has_root_at(self, lam: float) -> bool:
        blur = min(lam, self._saturated) * self.matrix.root_error * self.matrix.diagonal.mean()
        return super().has_root_at(lam) and blur <= _ROOT_BLUR * self.diagonal.mean()

    def root_adjoint(self, block: Array) -> Array:
        return self.matrix.root_adjoint(block)

    @property
    def penalty_diagonal(self) -> Array:  # type: ignore[override]
        # An infinite diagonal predicts nothing of a solution, and so does no harm.
        return self.matrix.diagonal if self.matrix.knows_diagonal else np.full(self.size, np.inf)

    def _product(self, lam: float) -> BlockMap:
        return lambda block: self.gram(block) + lam * self.penalty(block)

    def solvable(self, lam: float) -> float:
        """A positive lam with the same smoother."""
        return max(lam, _ZERO * self.unit_lam)

    def is_limit(self, lam: float) -> bool:
        """Whether only the null space is kept."""
        return lam >= self._infinite

    def system(self, lam: float) -> System:
        with _setting_up:
            if self._latest is None or self._latest[0] != lam:
                self._latest = lam, self._system(self.solvable(lam))
            return self._latest[1]

    def _preconditioner(self, lam: float) -> BlockMap:
        return self.matrix.preconditioner(self.diagonal, lam)

    def _system(self, lam: float) -> System:
        with serial_blas:
            inner = self.given(lam) if self.given else self._preconditioner(lam)

        def deflated(residual: Array) -> Array:
            kept = self.free.solve(residual)
            step = inner(residual - self.gram(kept))
            return step - self.free.solve(self.gram(step)) + kept

        is_stiff = self.n_unit and lam > _DEFLATED * self.unit_lam
        system = System(self._product(lam), deflated if is_stiff else inner)
        return replace(system, context=serial_blas) if self.concurrent else system

    @property
    def limit(self) -> FreeFit:
        """The inverse at infinite lam."""
        self.require_null_space("an infinite lam")
        return self.free

    def _goal(self, lam: float, rtol: float, kept: Array, rest: Array) -> Goal:
        """The error as a share of the whole solution, of which `kept` is known already.

        That part counts for no more than a hundredth of the size of the `rest` of the data, so an
        offset in y cannot loosen the tolerance.
        """
        from mfshrink._kernels.blocks import column_dots

        scale = np.maximum(np.abs(rest).max(), 1e-300)
        kept, rest, heaviest = kept / scale, rest / scale, self.diagonal.max()
        sizes = np.maximum(column_dots(rest, rest), 1e-300)
        with np.errstate(over="ignore"):
            length = min((column_dots(kept, kept) / sizes).min(), 1e-4 / heaviest**2)
            energy = min((column_dots(kept, self.gram(kept)) / sizes).min(), 1e-4 / heaviest)

        def error(state: Iterate) -> Array:
            sizes = state.rhs_square
            whole = np.sqrt(state.solution_square + length * sizes)
            share = ratio_or_zero(state.energy_error, state.form + energy * sizes)
            return np.maximum(ratio_or_zero(state.error_norm, whole), np.sqrt(share))

        return error

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        if self.is_limit(lam):
            kept = self.limit.solve(rhs)
            return kept + self.limit.solve(rhs - self.gram(kept)), SolveReport()
        kept = self.free.solve(rhs)
        rhs = rhs - self.gram(kept)
        goal = self._goal(lam, rtol, kept, rhs)
        if start is not None:
            start = start - self.free.solve(self.gram(start))
        system = self.system(lam)
        rest, report = solve(system, rhs, rtol=rtol, max_iter=max_iter, start=start, error=goal)
        # The iteration's error is hardest to see in the null space, where it can be taken out.
        kept += rest
        kept += self.free.solve(rhs - self.gram(rest))
        return kept, report

    def _unseen(self, lam: float, where: Array) -> Array | None:
        """A vector within `where` that G + lam P all but annihilates, if one is found."""
        system, scale = self.system(lam), self.diagonal + self.solvable(lam) * self.matrix.diagonal
        lengths = np.sqrt(np.where(scale > 0, scale, 1))[:, None]
        noise = np.random.default_rng(0).standard_normal((self.size, 1)) * where[:, None]
        left = survivors(system, system.apply, noise / lengths)
        if left is None or (size := np.linalg.norm(left * lengths)) < 1e-5:
            return None
        return left[:, 0] if np.vdot(left, system.apply(left)) < 1e-16 * size**2 else None


class SignalPencil(PenaltyPencil, WeightedPencil):
    """W + lam P, whose `diagonal` is its weights."""

    _control: CoarseModes | None = None
    free: FreeFit

    def __init__(
        self,
        matrix: Penalty,
        weights: Array | None,
        given: Preconditioner | None = None,
        null_space: NullSpace | None = None,
    ) -> None:
        self.rows, self._is_uniform = matrix.size, weights is None
        self.weights = weights = np.ones(matrix.size) if weights is None else weights
        super().__init__(matrix, weights, given)
        null_space = null_space or matrix.null_space
        self.knows_null_space, basis = null_space.complete, null_space.basis
        if null_space.disjoint:
            totals = basis.T @ weights
            require_observed(basis, totals)
            self.free = FreeFit(basis, 1 / totals)
        else:
            self.free = FreeFit.of(basis, self.gram, weights)
        has_gaps = not weights.all()
        if has_gaps:
            matrix.require_anchored(weights)
        if has_gaps and not self.knows_null_space:
            lam = self.typical_lam if given else self.unit_lam
            if (unseen := self._unseen(lam, weights == 0)) is not None:
                raise undetermined(int(np.argmax(np.abs(unseen))), (self.size,))

    def _scaled(self, block: Array, factors: Array) -> Array:
        from mfshrink._kernels.blocks import scale_rows

        return block if self._is_uniform else scale_rows(np.ascontiguousarray(block), factors)

    def _product(self, lam: float) -> BlockMap:
        return self.matrix.shifted(self.diagonal, lam)

    def interpolates(self, lam: float) -> bool:
        return lam < self.solvable(0.0)

    def probe_source(self, probes: Array) -> tuple[Array, Array]:
        # Probes hold no large offset, so one pass will do.
        sources = self._scaled(probes, self._roots)
        kept = self.free.solve(sources)
        totals = np.einsum("i,ij,ij->j", self.diagonal > 0, probes, probes)
        return sources - self.gram(kept), totals - column_products(sources, kept)

    def control(self, lam: float) -> CoarseModes | None:
        """A control variate for traces, if one is worth its set-up at this lam."""
        if not self.matrix.has_few_modes(self.diagonal, lam):
            return None
        with _setting_up:
            self._control = self._control or self.matrix.coarse_modes(self.diagonal)
        return self._control

    @cached_property
    def completed(self) -> "SignalPencil":
        """The same pencil with the whole null space of P, if a short search finds it."""
        if self.knows_null_space:
            return self
        lam = _NULL_SEARCH * self.diagonal.mean() / self.matrix.largest

        def remains(vectors: Array) -> Array | None:
            left = survivors(self.system(lam), lambda block: lam * self.penalty(block), vectors)
            return None if left is None else left - self.free.solve(self.gram(left))

        found = search_null_space(remains, self.penalty, self.size, self.matrix.largest)
        if found is None:
            return self
        whole = copy(self)
        whole.free = self.free.joined(FreeFit.of(sp.csc_array(found), self.gram, self.diagonal))
        whole.knows_null_space = True
        return whole

    @property
    def limit(self) -> FreeFit:
        return super().limit if self.completed is self else self.completed.limit


class DesignPencil(PenaltyPencil):
    """D'D + lam P. The preconditioner keeps all of P and at least the diagonal of D'D."""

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

    def expand(self, coef: Array) -> Array:
        return self.design.apply(coef)

    def gather(self, whitened: Array) -> Array:
        return self.design.apply_adjoint(whitened)

    def gram(self, coef: Array) -> Array:
        return self.design.gram(np.ascontiguousarray(coef))

    def penalised_part(self, whitened: Array) -> Array:
        part = self.centre(whitened)
        for _ in range(2 if self.n_unit else 0):
            part = part - self.expand(self.free.solve(self.gather(part)))
        return part

    def hold(self, lam: float) -> float:
        return max(lam, self.floor_lam) * (float(self.matrix.diagonal.mean()) or 1.0)

    def is_limit(self, lam: float) -> bool:
        # A ridge smoother asks for the end of the range in place of infinity.
        return super().is_limit(lam) or (lam == self.lam_range[1] and self.knows_null_space)

    def _preconditioner(self, lam: float) -> BlockMap:
        """With few rows, D'D is far from its diagonal, and Woodbury's identity adds it whole."""
        rows = self.rows
        if rows > min(_FEW_ROWS, self.size / 2, _MOST_ROW_ENTRIES / self.size):
            return super()._preconditioner(lam)
        shift = _WOODBURY_SHIFT * (self.diagonal.sum() or 1.0)
        inner = self.matrix.preconditioner(np.full(self.size, shift), lam)
        units = (np.eye(rows, group.stop - group.start, -group.start) for group in spans(rows, 8))
        solved = np.hstack([inner(np.ascontiguousarray(self.gather(block))) for block in units])
        values, vectors = np.linalg.eigh(self.expand(solved))
        solved = solved @ (vectors / np.sqrt(1 + values.clip(0)))
        return lambda block: inner(block) - solved @ (solved.T @ block)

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


def design_pencil(
    design: Design, squares: Array, centre: BlockMap, penalty: Any, given: Preconditioner | None
) -> DesignPencil:
    """The pencil of a large regression, for a penalty as `read_penalty` returns it."""
    return DesignPencil(design, squares, centre, as_penalty(penalty, keep_operator=False), given)
