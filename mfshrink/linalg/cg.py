"""Preconditioned conjugate gradients on a block of right-hand sides.

The columns share every product with the matrix but keep their own step lengths, so a column's
answer does not depend on its neighbours. Memory is six blocks.

Hestenes and Stiefel (1952). The error estimate is the Gauss-Radau bound of Meurant and Tichy
(2019), with the smallest Ritz value in place of the smallest eigenvalue.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from mfshrink._arrays import aligned_copy, column_peaks, contiguous, quotient, spans, zeros_like
from mfshrink._blocks import column_dots, combine, scale_rows
from mfshrink._devices.block import device_of, moved_like, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.effort import spend
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.parallel.passes import elementwise

DEFAULT_MAX_ITER = 10_000
_EXHAUSTED = 1e-15  # a residual that has fallen this far carries no more information
_RITZ_SAFETY = 2.0  # Ritz values lie above the smallest eigenvalue
_MAX_RESTARTS = 6
_FORECAST_STEPS = 3
_LOOK_EVERY, _DISTANT = 6, 30
_STEPS_PER_WAIT = 3  # on a device, where reading a number waits for all the work that is queued
# Times the rounding of the products: the least rtol worth aiming at, and the most to settle for.
_AIM, _SETTLE = 1e2, 1e4


class NotPositiveDefinite(ValueError):
    """The iteration met a direction of zero or negative curvature."""


class Jacobi:
    """The preconditioner that divides by a diagonal. Where that is 0, so is the residual.

    `least` is an estimate of the smallest eigenvalue that it leaves, if one is known.
    """

    def __init__(self, diagonal: Array, least: float = np.inf) -> None:
        if diagonal.min() < 0:
            raise NotPositiveDefinite("the matrix is not positive definite")
        self.inverse, self.least = quotient(1, diagonal), least

    def __call__(self, block: Array) -> Array:
        return scale_rows(block, self.inverse)


@dataclass(frozen=True)
class System:
    """A symmetric positive definite matrix and its preconditioner, each returning a new block.

    `floor` is a proven lower bound on the eigenvalues, or 0. `block` is the number of columns
    worth solving together. The iteration runs inside `context`, which may limit BLAS's threads.
    It runs on the `device`, if there is one, and the solution returns to where the right-hand side
    is. `rounding` is that of products in less than double precision. `least` is as in `Jacobi`.
    """

    apply: BlockMap
    precondition: BlockMap | None = None
    floor: float | Array = 0.0
    block: int = 8
    context: AbstractContextManager[Any] = field(default_factory=nullcontext)
    device: Device | None = None
    rounding: float = 0.0
    least: float = np.inf


class Iterate:
    """The state of a run on A x = b. Every measure has one entry per column.

    `rho` is the squared length of the residual, as the preconditioner measures it.
    """

    def __init__(
        self, system: System, rhs: Array, start: Array | None, ritz: Array | None = None
    ) -> None:
        self.system, self.rhs, self.steps = system, rhs, 0
        self.is_bounded = bool(np.all(system.floor))
        self.residual = aligned_copy(rhs)
        if start is None:
            self.solution = zeros_like(rhs)
            residual_square = column_dots(rhs, rhs)
            self.solution_square, self.form = np.zeros((2, rhs.shape[1]))
        else:
            self.solution = solution = aligned_copy(moved_like(start, rhs))
            residual_square = combine(self.residual, 1, system.apply(solution), -1)
            self.solution_square = to_host(column_dots(solution, solution))
            # b' A^-1 b, too low by exactly the squared energy norm of the error.
            self.form = to_host(column_dots(solution, rhs) + column_dots(solution, self.residual))
        self._direction: Array | None = None
        self._precondition(residual_square)
        self._accept(to_host(residual_square), to_host(self._rho))
        self._exhausted_below = _EXHAUSTED**2 * self.rho
        self._radau = np.ones_like(self.rho)
        # The smallest Ritz values known; they only ever fall.
        least = (system.precondition if isinstance(system.precondition, Jacobi) else system).least
        self.ritz = np.full_like(self.rho, least) if ritz is None else ritz.copy()
        self._lengths: list[Array] = []
        self._ratios: list[Array] = []

    def _precondition(self, residual_square: Array) -> None:
        if self.system.precondition is None:
            self._search, self._rho = self.residual, residual_square
        else:
            self._search = self.system.precondition(self.residual)
            self._rho = column_dots(self.residual, self._search)
        self._search_square: Array | None = None

    def _accept(self, residual_square: Array, rho: Array) -> None:
        self.residual_square, self.rho = residual_square, rho
        if not math.isfinite(self.rho.sum()):
            raise ValueError("the matrix or its preconditioner produced NaN or infinity")
        if self.rho.min() < 0:
            raise NotPositiveDefinite("the preconditioner is not positive definite")

    @cached_property
    def rhs_square(self) -> Array:
        return to_host(column_dots(self.rhs, self.rhs))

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
            self._search_square = to_host(column_dots(self._search, self._search))
        return self._over_ritz(np.sqrt(self._search_square))

    def _step(self, active: Array) -> tuple[Array, ...]:
        """The recurrence alone. It reads no number, and returns those that `_record` takes."""
        if self._direction is None:
            self._direction = aligned_copy(self._search)
        else:
            combine(self._direction, self._ratio, self._search, 1)
        image = self.system.apply(self._direction)
        rho, curvature = self._rho, column_dots(self._direction, image)
        length = quotient(rho, curvature * active)
        solution_square = combine(self.solution, 1, self._direction, length)
        residual_square = combine(self.residual, 1, image, -length)
        del image, self._search
        self._precondition(residual_square)
        self._ratio: Array = quotient(self._rho, rho * (length > 0))
        return active, length, self._ratio, solution_square, residual_square, self._rho

    def _record(self, numbers: Any) -> None:
        active, length, ratio, self.solution_square, residual_square, rho = numbers
        moved = length > 0
        self.form = self.form + length * self.rho
        self._accept(residual_square, rho)
        if (moved < active).any():
            raise NotPositiveDefinite("the matrix is not positive definite")
        np.divide(self._radau, self._radau + ratio, out=self._radau, where=moved)
        self.ritz[moved] = np.minimum(self.ritz[moved], 1 / length[moved])
        self._lengths.append(length)
        self._ratios.append(ratio)
        self.steps += 1
        spend(1)

    def _advance(self, active: Array, steps: int) -> None:
        if device_of(self.rhs) is None:
            return self._record(self._step(active))
        # An infinite floor holds a column still.
        floor = moved_like(np.where(active, self._exhausted_below, np.inf), self.rhs)
        taken = [np.stack(self._step(self._rho > floor)) for _ in range(steps)]
        for numbers in to_host(np.stack(taken)):
            self._record(numbers)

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
        stride = _STEPS_PER_WAIT if device_of(self.rhs) else 1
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
            self._advance(active, min(stride, max_iter - self.steps))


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
        state = Iterate(system, to_device(rhs, system.device), start)
        converged = state.run(goal, DEFAULT_MAX_ITER if max_iter is None else max_iter)
    if not converged:
        raise ConvergenceError(
            f"conjugate gradients did not converge in {state.steps} iterations: raise max_iter "
            "or lam, or supply a preconditioner"
        )
    state.rhs, state.solution = rhs, moved_like(state.solution, rhs)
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
    parts, reports, rtol = [], [], max(rtol, _AIM * system.rounding)
    for columns in spans(rhs.shape[1], system.block):
        # Powers of two rescale exactly, and keep squares from overflowing.
        block = to_device(rhs[:, columns], system.device)
        scale = np.ldexp(1.0, np.frexp(column_peaks(block))[1])
        guess = None if start is None else start[:, columns] / scale
        block = (
            block / scale if device_of(block) else contiguous(elementwise(np.divide, block, scale))
        )
        with system.context:
            solution, report = _solve_block(system, block, guess, rtol, limit, error)
        if report.reason == StopReason.STALLED and report.error <= _SETTLE * system.rounding:
            report = replace(report, reason=StopReason.ESTIMATED)
        solution *= scale
        parts.append(moved_like(solution, rhs))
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
