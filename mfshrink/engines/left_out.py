"""Leave-one-out residuals at one lam, from estimated leverages.

Leverages come from probes, with a correction for the bias of dividing by an estimate. A few rows
of high leverage often decide the sum, so those that add most error get an exact solve each.
"""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Solution
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.effort import at_most, spend
from mfshrink.linalg.report import StopReason
from mfshrink.probing.diagonal import diagonal_sampler, entries_at
from mfshrink.probing.loop import Moments, ProbeStream

if TYPE_CHECKING:
    from mfshrink.engines.iterative import IterativeProblem

_FIRST_PROBES = 16
_RESOLVED, _UNSEEN = 0.1, 1e3
_LEVERAGE_BIAS = 2e-3
NO_ROOM = 1e-11  # a leverage this close to 1 is 1: the row cannot be predicted from the others


@dataclass(frozen=True)
class Reference:
    """Leverages at one lam, their variances, and what each of the first blocks of probes gave."""

    leverages: Array
    variance: Array
    first: tuple[Array, ...]
    method: str  # of the sampler
    error: float  # of PRESS
    solves: int


class LeftOut:
    """The leave-one-out residuals at one lam, which more probes or exact rows improve."""

    def __init__(self, problem: "IterativeProblem", lam: float) -> None:
        self.problem, self.lam, self.options = problem, lam, problem.settings.probing
        smoother, size = problem.smoother(lam), len(problem.data.filled)
        self.weights = np.ones(size) * (1 if problem.weights is None else to_host(problem.weights))
        self.weights[problem.pinned] = 0
        self.is_exact, self.exact = self.weights == 0, np.zeros(size)
        self.moments = Moments(2, np.zeros(size), np.zeros(size))
        self.probes = self.drawn = self.solves = self.steps = 0
        # Rows are chosen for exact solves by their estimates, which leaves the others too low.
        self.selection_bias = 0.0
        self.block_means: deque[Array] = deque(maxlen=16)
        if (known := smoother.exact_diagonal()) is not None:
            self.is_exact[:], self.exact = True, np.where(self.weights > 0, known, 0)
        else:
            self.sampler = diagonal_sampler(smoother, _LEVERAGE_BIAS)
            self._probe(min(_FIRST_PROBES, self.options.max_probes))
        self._first = tuple(self.block_means)
        self._update()
        self.residuals = self._solved(problem)
        # Dividing by 1 - leverage magnifies the error of the solve.
        magnified = np.sqrt(np.mean(1 / np.maximum(self.room, NO_ROOM) ** 2))
        share = np.sqrt(self._squares().sum() / max((problem.whitened() ** 2).sum(), 1e-300))
        if (rtol := max(1e-4 * min(1, share) / magnified, 1e-12)) < problem.settings.rtol:
            self.residuals = self._solved(self._with_rtol(rtol))

    def _with_rtol(self, rtol: float) -> "IterativeProblem":
        return self.problem.changed(settings=replace(self.problem.settings, rtol=rtol))

    def _fitted(self, solution: Solution) -> Array:
        if solution.report.reason != StopReason.STALLED:  # which is as good as rounding allows
            solution.report.require(None)
        self.steps = max(self.steps, solution.report.iterations)
        return self.problem.fitted(solution)

    def _solved(self, problem: "IterativeProblem") -> Array:
        return problem.data.filled - to_host(self._fitted(problem.solve(self.lam)))

    def _probe(self, count: int, afresh: bool = False) -> None:
        if afresh:
            self.block_means.clear()
            self.probes, self.selection_bias = 0, 0.0
        spend(self.steps * count / self.sampler.block)
        stream = ProbeStream(self.sampler, self.options, self.drawn + count, self.drawn)
        with at_most(None), stream:
            for block in stream:
                self.moments = self.moments + block if self.block_means else block
                self.block_means.append(block.mean)
        self.probes += count
        self.drawn += count
        self.solves += count

    def _solve_rows(self, rows: Array) -> None:
        room = self.room[rows] / self._doubt[rows]
        # With no lam to bound its error, a loose solve stops before it meets a faint direction.
        loosest = 1.0 if self.lam > 0 else self.problem.settings.rtol
        smoother = self._with_rtol(max(min(1e-3 * room.min(), loosest), 1e-12)).smoother(self.lam)

        def product(units: Array) -> Array:
            return self._fitted(smoother.smoothed(units))

        self.exact[rows] = entries_at(
            product, len(self.exact), rows, smoother.probe_block, smoother.device
        )
        self.is_exact[rows] = True
        self.selection_bias += 2 * self._shares()[rows] @ self.spread[rows]
        self.solves += len(rows)

    def _leverages(self) -> tuple[Array, Array]:
        """The estimates and their variances."""
        count = self.moments.count
        variance = np.where(self.is_exact, 0, self.moments.squares / (count * (count - 1)))
        return np.where(self.is_exact, self.exact, self.moments.mean), variance

    def _update(self) -> None:
        self._set_room(*self._leverages())

    def _set_room(self, leverages: Array, variance: Array, borrowed: Array | float = 0.0) -> None:
        """One minus the leverages, enlarged so that 1 / room^2 is nearly unbiased."""
        self.room = np.sqrt((1 - leverages) ** 2 + 3 * (variance + borrowed))
        self.spread = variance / np.maximum(self.room, NO_ROOM) ** 2

    def as_reference(self) -> Reference:
        error = self.press_error()[0]
        return Reference(*self._leverages(), self._first, self.sampler.method, error, self.solves)

    def beside(self, reference: Reference) -> "LeftOut":
        """With the leverages of another lam, plus their change under the same first probes.

        Its errors are those that the change adds, all of which is counted as noise.
        """
        other, pairs = copy(self), zip(self._first, reference.first, strict=True)
        other.block_means = deque(own - theirs for own, theirs in pairs)
        change, other.solves = np.mean(other.block_means, axis=0), reference.solves
        other._set_room(reference.leverages + change, change**2, reference.variance)
        return other

    def _squares(self) -> Array:
        return scale_by(self.residuals**2, self.weights / np.maximum(self.room, NO_ROOM) ** 2)

    def press(self) -> Array:
        return (
            self._squares().sum(axis=0) if self.room.min() > NO_ROOM else self.residuals[0] * np.nan
        )

    def values(self) -> Array:
        room = np.where(self.room > NO_ROOM, self.room, np.nan)
        room[self.problem.pinned] = np.nan
        return scale_by(self.residuals, 1 / room)

    def _shares(self) -> Array:
        """Each row's part of PRESS. A residual over a room that is lost in the noise says little,
        and may be all but 0: so such a row is doubted at least as much as an average one counts.
        """
        squares = self._squares()
        shares = (squares / np.maximum(squares.sum(axis=0), 1e-300)).mean(axis=1)
        return np.maximum(shares, (self.spread >= _RESOLVED) / (len(shares) * _UNSEEN**0.5))

    @property
    def _doubt(self) -> Array:
        """How far each share may be understated: a room lost in the noise may be far smaller."""
        return np.where(self.spread < _RESOLVED, 1, _UNSEEN)

    def press_error(self) -> tuple[float, Array]:
        """The relative error of PRESS, and each row's part in its square."""
        shares = self._shares()
        own, bias = 4 * shares**2 * self.spread, 10 * shares * self.spread**2 * np.sqrt(self._doubt)
        variance = own.sum()
        if len(self.block_means) > 1:  # rows share their probes, so their errors are correlated
            slopes = 2 * shares * ~self.is_exact / np.maximum(self.room, NO_ROOM)
            sums = [np.einsum("i,i", slopes, mean) for mean in self.block_means]
            variance = max(variance, np.var(sums, ddof=1) * self.sampler.block / self.probes)
        return float(np.sqrt(variance + bias.sum() ** 2)), own + bias * bias.sum()

    def residual_error(self) -> tuple[float, Array]:
        """The same for the vector of residuals."""
        parts = self._shares() * self.spread * self._doubt
        return float(np.sqrt(parts.sum())), parts

    def improve(
        self, measure: Callable[[], tuple[float, Array]], allowed: Callable[[], float]
    ) -> None:
        """Double the probes or solve as many rows, whichever helps more, until the error is met."""
        while True:
            error, parts = measure()
            open_rows, is_met = np.flatnonzero(~self.is_exact), not error > allowed()
            is_biased = bool(open_rows.size) and self.selection_bias > allowed() / 2
            if is_met and not is_biased:
                return
            spare = self.options.max_probes - self.solves
            step = min(self.probes, spare)
            if step <= 0:
                raise ConvergenceError(
                    f"after {self.solves} solves the leave-one-out error at lam={self.lam:.6g} is "
                    f"uncertain by {error:.2%}: raise max_probes, or use criterion='gcv'",
                    self.press() / self.problem.n_observed,
                )
            worst = open_rows[np.argsort(-parts[open_rows])[:step]]
            needed = self.probes * (error / allowed()) ** 2
            dominate = not is_met and parts[worst].sum() > 0.6 * parts.sum()
            if dominate or len(open_rows) < min(needed, 4 * step):
                self._solve_rows(worst)
            elif is_biased:
                self._probe(max(2, step if is_met else min(2 * step, spare)), afresh=True)
            else:
                self._probe(step)
            self._update()
