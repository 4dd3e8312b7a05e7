"""Preconditioned conjugate gradients on a block of right-hand sides.

The columns share every product with the matrix but keep their own step lengths, so a column's
answer does not depend on its neighbours. Memory is six blocks.

Hestenes and Stiefel (1952). The error estimate is the Gauss-Radau bound of Meurant and Tichy
(2019), with the smallest Ritz value in place of the smallest eigenvalue.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from mfshrink._arrays import aligned_copy, aligned_zeros, quotient, spans
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.effort import spend
from mfshrink.linalg.report import SolveReport, StopReason

DEFAULT_MAX_ITER = 10_000
_EXHAUSTED = 1e-15  # a residual that has fallen this far carries no more information
_RITZ_SAFETY = 2.0  # Ritz values lie above the smallest eigenvalue
_MAX_RESTARTS = 6
_FORECAST_STEPS = 3
_LOOK_EVERY, _DISTANT = 6, 30


class NotPositiveDefinite(ValueError):
    """The iteration met a direction of zero or negative curvature."""


class Jacobi:
    """The preconditioner that divides by a diagonal. Where that is 0, so is the residual.

    `least` is an estimate of the smallest eigenvalue that it leaves, if one is known.
    """

    def __init__(self, diagonal: Array, least: float = np.inf) -> None:
        from mfshrink._kernels.blocks import scale_rows

        if diagonal.min() < 0:
            raise NotPositiveDefinite("the matrix is not positive definite")
        self.inverse, self.least, self._scale_rows = quotient(1, diagonal), least, scale_rows

    def __call__(self, block: Array) -> Array:
        return self._scale_rows(block, self.inverse)


@dataclass(frozen=True)
class System:
    """A symmetric positive definite matrix and its preconditioner, each returning a new block.

    `floor` is a proven lower bound on the eigenvalues, or 0. `block` is the number of columns
    worth solving together. The iteration runs inside `context`, which may limit BLAS's threads.
    """

    apply: BlockMap
    precondition: BlockMap | None = None
    floor: float | Array = 0.0
    block: int = 8
    context: AbstractContextManager[Any] = field(default_factory=nullcontext)


class Iterate:
    """The state of a run on A x = b. Every measure has one entry per column.

    `rho` is the squared length of the residual, as the preconditioner measures it.
    """

    def __init__(
        self, system: System, rhs: Array, start: Array | None, ritz: Array | None = None
    ) -> None:
        # Imported here because loading numba is slow, and small problems never iterate.
        from mfshrink._kernels.blocks import column_dots, combine

        self._dots, self._combine = column_dots, combine
        self.system, self.rhs, self.steps = system, rhs, 0
        self.is_bounded = bool(np.all(system.floor))
        self.residual = aligned_copy(rhs)
        if start is None:
            self.solution = aligned_zeros(rhs.shape)
            self.residual_square = column_dots(rhs, rhs)
            self.solution_square, self.form = np.zeros((2, rhs.shape[1]))
        else:
            self.solution = aligned_copy(start)
            self.residual_square = combine(self.residual, 1, system.apply(self.solution), -1)
            self.solution_square = column_dots(self.solution, self.solution)
            # b' A^-1 b, too low by exactly the squared energy norm of the error.
            self.form = column_dots(self.solution, rhs) + column_dots(self.solution, self.residual)
        self._direction: Array | None = None
        self._precondition()
        self._exhausted_below = _EXHAUSTED**2 * self.rho
        self._radau = np.ones_like(self.rho)
        # The smallest Ritz values known; they only ever fall.
        least = system.precondition.least if isinstance(system.precondition, Jacobi) else np.inf
        self.ritz = np.full_like(self.rho, least) if ritz is None else ritz.copy()
        self._lengths: list[Array] = []
        self._ratios: list[Array] = []

    def _precondition(self) -> None:
        if self.system.precondition is None:
            self._search, self.rho = self.residual, self.residual_square
        else:
            self._search = self.system.precondition(self.residual)
            self.rho = self._dots(self.residual, self._search)
        self._search_square: Array | None = None
        if not math.isfinite(self.rho.sum()):
            raise ValueError("the matrix or its preconditioner produced NaN or infinity")
        if self.rho.min() < 0:
            raise NotPositiveDefinite("the preconditioner is not positive definite")

    @cached_property
    def rhs_square(self) -> Array:
        return self._dots(self.rhs, self.rhs)

    def _over_ritz(self, values: Array) -> Array:
        """Values divided by the smallest eigenvalue; infinite while nothing is known of it."""
        if self.ritz.max() < np.inf:
            return values * (_RITZ_SAFETY / self.ritz)
        scaled = np.where(np.isinf(self.ritz), np.inf, _RITZ_SAFETY * values / self.ritz)
        return np.where(self.rho == 0, 0.0, scaled)

    @property
    def energy_error(self) -> Array:
        """An estimate of e'Ae for the error e, which is the shortfall of `form`."""
        estimate = self._over_ritz(self.rho * self._radau)
        return np.minimum(estimate, self.energy_bound) if self.is_bounded else estimate

    def energy_above(self, least: float) -> Array:
        """A bound on e'Ae, if no eigenvalue of the preconditioned matrix is below `least`."""
        return self.rho * self._radau / least

    @property
    def energy_bound(self) -> Array:
        """A proven bound on e'Ae, for a system with a positive floor."""
        return self.residual_square / self.system.floor

    @property
    def error_norm(self) -> Array:
        """The Euclidean norm of the error: a bound if there is a floor, or else an estimate."""
        if self.is_bounded:
            return np.sqrt(self.residual_square) / self.system.floor
        if self._search_square is None:
            self._search_square = self._dots(self._search, self._search)
        return self._over_ritz(np.sqrt(self._search_square))

    def _step(self, active: Array) -> None:
        if self._direction is None:
            self._direction = aligned_copy(self._search)
        else:
            self._combine(self._direction, self._ratios[-1], self._search, 1)
        image = self.system.apply(self._direction)
        rho, curvature = self.rho, self._dots(self._direction, image)
        if (curvature[active] <= 0).any():
            raise NotPositiveDefinite("the matrix is not positive definite")
        length = np.divide(rho, curvature, out=np.zeros(len(rho)), where=active)
        self.solution_square = self._combine(self.solution, 1, self._direction, length)
        self.residual_square = self._combine(self.residual, 1, image, -length)
        del image, self._search
        self._precondition()
        moved = length > 0
        ratio = np.divide(self.rho, rho, out=np.zeros(len(rho)), where=moved)
        self.form = self.form + length * rho
        np.divide(self._radau, self._radau + ratio, out=self._radau, where=moved)
        self.ritz[moved] = np.minimum(self.ritz[moved], 1 / length[moved])
        self._lengths.append(length)
        self._ratios.append(ratio)
        self.steps += 1
        spend(1)

    def _update_ritz(self, columns: Array) -> None:
        all_lengths, all_ratios = np.array(self._lengths), np.array(self._ratios)
        for column in np.flatnonzero(columns):
            steps = np.count_nonzero(all_lengths[:, column])
            lengths, ratios = all_lengths[:steps, column], all_ratios[: steps - 1, column]
            diagonal = 1 / lengths
            diagonal[1:] += ratios / lengths[:-1]
            off_diagonal = np.sqrt(ratios) / lengths[:-1]
            least = eigvalsh_tridiagonal(diagonal, off_diagonal, "i", (0, 0), check_finite=False)
            resolved = max(least[0], _EXHAUSTED * diagonal.max())
            self.ritz[column] = min(self.ritz[column], resolved)

    def run(self, goal: "Goal", max_iter: int) -> bool:
        """Iterate until ``goal(self) <= 1`` or rounding stops progress; False at `max_iter`."""
        active, look_below = np.ones(self.rhs.shape[1], bool), self.rho.copy()
        while True:
            is_last = self.steps >= max_iter
            due = active if is_last or self.steps % _LOOK_EVERY == 0 else self.rho < look_below
            if due.any():
                exhausted, excess = self.rho <= self._exhausted_below, goal(self)
                stopping = due & active & ((excess <= 1) | exhausted | is_last)
                if stopping.any():
                    if self.steps:  # stale Ritz values flatter the error, so look again
                        self._update_ritz(stopping)
                    active = active & ~(stopping & ((goal(self) <= 1) | exhausted))
                if not active.any() or is_last:
                    return not active.any()
                # No goal falls much faster than rho, so a distant one need not be watched.
                is_distant = (excess > _DISTANT) & (excess < np.inf)
                wait = np.where(is_distant, self.rho / np.sqrt(np.abs(excess) + 1), np.inf)
                look_below = np.where(due, np.maximum(wait, self._exhausted_below), look_below)
                look_below[~active] = 0
            self._step(active)


Goal = Callable[[Iterate], Array]


def ratio_or_zero(top: Array | float, bottom: Array) -> Array:
    """A quotient in which 0/0 is 0, and anything else over a number not above 0 is infinite."""
    if (bottom > 0).all():
        return top / bottom
    fill = np.where(np.equal(top, 0), 0.0, np.full(np.shape(bottom), np.inf))
    return np.divide(top, bottom, out=fill, where=bottom > 0)


def relative_error(state: Iterate) -> Array:
    """The error of the solution, in the Euclidean or the energy norm, whichever is worse."""
    euclidean = ratio_or_zero(state.error_norm, np.sqrt(state.solution_square))
    return np.maximum(euclidean, np.sqrt(ratio_or_zero(state.energy_error, state.form)))


def approximate(
    system: System, rhs: Array, goal: Goal, *, max_iter: int | None, start: Array | None = None
) -> Iterate:
    """Iterate until ``goal(state) <= 1`` in every column: for quadratic forms and rough solves."""
    with system.context:
        state = Iterate(system, rhs, start)
        converged = state.run(goal, DEFAULT_MAX_ITER if max_iter is None else max_iter)
    if not converged:
        raise ConvergenceError(
            f"conjugate gradients did not converge in {state.steps} iterations: raise max_iter "
            "or lam, or supply a preconditioner"
        )
    return state


def solve(
    system: System,
    rhs: Array,
    *,
    rtol: float,
    max_iter: int | None = None,
    start: Array | None = None,
    error: Goal = relative_error,
) -> tuple[Array, SolveReport]:
    """Solve to a relative `error` of `rtol`, checked against the recomputed residual.

    The report says whether that was reached: see `SolveReport.require`.
    """
    limit = DEFAULT_MAX_ITER if max_iter is None else max_iter
    parts, reports = [], []
    for columns in spans(rhs.shape[1], system.block):
        # Powers of two rescale exactly, and keep squares from overflowing.
        block = rhs[:, columns]
        scale = np.ldexp(1.0, np.frexp(_largest_by_column(block))[1])
        guess = None if start is None else start[:, columns] / scale
        block = np.divide(block, scale, order="C")
        with system.context:
            solution, report = _solve_block(system, block, guess, rtol, limit, error)
        solution *= scale
        parts.append(solution)
        reports.append(report)
    return parts[0] if len(parts) == 1 else np.hstack(parts), SolveReport.worst(reports)


class _TooSlow(Exception):
    """The steps allowed will not be enough."""


def solve_within(
    system: System, rhs: Array, steps: float, rtol: float, error: Goal
) -> tuple[Array, SolveReport] | None:
    """As `solve`, but None as soon as the recent progress shows that `steps` will not do."""
    residuals: dict[int, Array] = {}

    def watched(state: Iterate) -> Array:
        errors, now = error(state), state.steps
        residuals[now] = state.residual_square
        if earlier := [step for step in residuals if step <= now - _FORECAST_STEPS]:
            fall = ratio_or_zero(residuals[now], residuals[earlier[-1]])
            to_come = np.minimum(fall, 1) ** ((steps - now) / (2 * (now - earlier[-1])))
            if (np.minimum(errors, 1e100) * to_come > rtol).any():
                raise _TooSlow
        return errors

    try:
        solution, report = solve(system, rhs, rtol=rtol, max_iter=int(steps), error=watched)
    except _TooSlow:
        return None
    return (solution, report) if report.converged else None


def _largest_by_column(block: Array) -> Array:
    return np.array([max(column.max(), -column.min()) for column in block.T])


def _solve_block(
    system: System, rhs: Array, start: Array | None, rtol: float, limit: int, error: Goal
) -> tuple[Array, SolveReport]:
    success = StopReason.CERTIFIED if np.all(system.floor) else StopReason.ESTIMATED
    state, steps, last_change = Iterate(system, rhs, start), 0, np.inf
    for restart in range(_MAX_RESTARTS):
        # Aim a little under rtol, since the true residual drifts from the recurrence.
        finished = state.run(lambda state: error(state) / (0.9 * rtol), limit - steps)
        steps += state.steps
        if restart and finished and start is not None:
            # Rounding hides the residual, but the correction that it called for is the error.
            sizes = np.linalg.norm(state.solution - start, axis=0)
            change = float(ratio_or_zero(sizes, np.sqrt(state.solution_square)).max())
            if change <= rtol:
                return state.solution, SolveReport(steps, change, StopReason.ESTIMATED)
            if change > last_change / 2:
                return state.solution, SolveReport(steps, change, StopReason.STALLED)
            last_change = change
        if state.steps:
            start, ritz = state.solution, state.ritz
            del state
            state = Iterate(system, rhs, start, ritz)
        reached = float(error(state).max())
        if reached <= rtol:
            return state.solution, SolveReport(steps, reached, success)
        if steps >= limit:
            return state.solution, SolveReport(steps, reached, StopReason.MAX_ITER)
    return state.solution, SolveReport(steps, reached, StopReason.STALLED)
