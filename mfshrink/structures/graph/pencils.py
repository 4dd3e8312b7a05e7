"""G + lam P for a large general penalty: over a signal, or over the coefficients of a design."""

import threading
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import column_peaks, least_positive
from mfshrink._blocks import column_dots
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import Goal, Iterate, System, ratio_or_zero
from mfshrink.linalg.limits import NEAR_LIMIT
from mfshrink.linalg.report import SolveReport
from mfshrink.linalg.weighted import Iteration, NullSpacePencil, WeightedPencil
from mfshrink.operators.sparse_arrays import sparse_product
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
from mfshrink.structures.graph.penalty import Penalty

Preconditioner = Callable[[float], BlockMap]

_ZERO, _INFINITE = 1e-13, 1e28  # stiffnesses, lam * P_ii / G_ii, that stand for the limits
_DEFLATED = 1e7  # past this stiffness, rounding would leak into the null space
_NULL_SEARCH = 1e13
_ROOT_BLUR = 0.01  # the share that an inexact root may add to a variance
_setting_up = threading.RLock()  # threads that want the same system build it once


class PenaltyPencil(NullSpacePencil):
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
        self.lam_range = (NEAR_LIMIT * self.unit_lam, mean / matrix.least / NEAR_LIMIT)
        stiffest = _INFINITE * max(diagonal.max(), lightest) / matrix.largest
        self._saturated = mean / matrix.floor / NEAR_LIMIT
        self.lam_limits = _ZERO * self.unit_lam, float(max(stiffest, self._saturated / NEAR_LIMIT))
        typical = 10.0**matrix.power * mean / (matrix.diagonal.mean() or 1.0)
        self.typical_lam = float(np.clip(typical, *self.lam_range))

    @property
    def nullity(self) -> int:  # type: ignore[override]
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

        is_stiff = self.nullity and lam > _DEFLATED * self.unit_lam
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
        scale = np.maximum(column_peaks(rest).max(), 1e-300)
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

    def _solve_rest(
        self, iterate: Iteration, null_part: Array, rest: Array, lam: float, rtol: float
    ) -> tuple[Array, SolveReport]:
        solution, report = iterate(rest, rtol=rtol, error=self._goal(lam, rtol, null_part, rest))
        # The iteration's error is hardest to see in the null space, where it can be taken out.
        null_part += solution
        null_part += self.free.solve(rest - self.gram(solution))
        return null_part, report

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
        self.rows = matrix.size
        self.weights = weights = np.ones(matrix.size) if weights is None else weights
        super().__init__(matrix, weights, given)
        null_space = null_space or matrix.null_space
        self.knows_null_space, basis = null_space.complete, null_space.basis
        if null_space.disjoint:
            totals = sparse_product(basis.T, weights[:, None])[:, 0]
            require_observed(basis, totals)
            self.free = FreeFit(basis, sp.diags_array(1 / totals, format="csr"))
        else:
            self.free = FreeFit.of(basis, self.gram, weights)
        has_gaps = not weights.all()
        if has_gaps:
            matrix.require_anchored(weights)
        if has_gaps and not self.knows_null_space:
            lam = self.typical_lam if given else self.unit_lam
            if (unseen := self._unseen(lam, weights == 0)) is not None:
                raise undetermined(int(np.argmax(np.abs(unseen))), (self.size,))

    def _product(self, lam: float) -> BlockMap:
        return self.matrix.shifted(self.diagonal, lam)

    def control(self, lam: float) -> CoarseModes | None:
        if not self.matrix.has_few_modes(self.diagonal, lam):
            return None
        with _setting_up:
            self._control = self._control or self.matrix.coarse_modes(self.diagonal)
        return self._control

    @cached_property
    def completed(self) -> "SignalPencil":  # type: ignore[override]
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
