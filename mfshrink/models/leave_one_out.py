"""Leave-one-out residuals and their sum of squares (PRESS), where leverages must be estimated.

Leverages come from probes, with a correction for the bias of dividing by an estimate. A few rows
of high leverage often decide the sum, so those that add most error get an exact solve each.

A search or path measures PRESS at two values of lam per decade. Between them it follows GCV, which
is known everywhere, times a spline through the ratio of the two.
"""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.models.criteria import NEEDS, score
from mfshrink.probing.diagonal import diagonal_sampler, entries_at
from mfshrink.probing.loop import Moments, ProbeStream
from mfshrink.smoothers.base import Solution
from mfshrink.solvers.report import StopReason

if TYPE_CHECKING:
    from mfshrink.models.iterative import PencilProblem

_KNOTS_PER_DECADE = 2
_FIRST_PROBES = 16
# The relative standard error of PRESS: the first if it is cheap, the second at most.
_BEST_ERROR, _WORST_ERROR = 3e-4, 1.5e-3
_CHEAP_SOLVES = 64
_SHARE_OF_EXCESS = 0.1  # far above its minimum, PRESS need only be right beside that gap
_RESIDUAL_ERROR = 0.02  # the relative error of the residuals themselves, as a vector
_RESOLVED, _UNSEEN = 0.1, 1e3
_LEVERAGE_BIAS = 2e-3
_NO_ROOM = 1e-11  # a leverage this close to 1 is 1: the row cannot be predicted from the others


class _LeftOut:
    """The leave-one-out residuals at one lam, which more probes or exact rows improve."""

    def __init__(self, problem: "PencilProblem", lam: float) -> None:
        self.problem, self.lam, self.options = problem, lam, problem.settings.probing
        smoother, size = problem.smoother(lam), len(problem.data.filled)
        self.weights = np.ones(size) if problem.weights is None else problem.weights
        self.is_exact, self.exact = self.weights == 0, np.zeros(size)
        self.moments = Moments(2, np.zeros(size), np.zeros(size))
        self.probes = self.drawn = self.solves = 0
        # Rows are chosen for exact solves by their estimates, which leaves the others too low.
        self.selection_bias = 0.0
        self.block_means: deque[Array] = deque(maxlen=16)
        if (known := smoother.exact_diagonal()) is not None:
            self.is_exact[:], self.exact = True, known
        else:
            self.sampler = diagonal_sampler(smoother, _LEVERAGE_BIAS)
            self._probe(min(_FIRST_PROBES, self.options.max_probes))
        self._update()
        self.residuals = self._solved(problem)
        # Dividing by 1 - leverage magnifies the error of the solve.
        magnified = np.sqrt(np.mean(1 / np.maximum(self.room, _NO_ROOM) ** 2))
        share = np.sqrt(self._squares().sum() / max((problem.whitened() ** 2).sum(), 1e-300))
        if (rtol := max(1e-4 * min(1, share) / magnified, 1e-12)) < problem.settings.rtol:
            self.residuals = self._solved(self._with_rtol(rtol))

    def _with_rtol(self, rtol: float) -> "PencilProblem":
        problem = copy(self.problem)
        problem.settings = replace(problem.settings, rtol=rtol)
        return problem

    def _fitted(self, solution: Solution) -> Array:
        if solution.report.reason != StopReason.STALLED:  # which is as good as rounding allows
            solution.report.require(None)
        return self.problem.fitted(solution)

    def _solved(self, problem: "PencilProblem") -> Array:
        return problem.data.filled - self._fitted(problem.solve(self.lam))

    def _probe(self, count: int, afresh: bool = False) -> None:
        if afresh:
            self.block_means.clear()
            self.probes, self.selection_bias = 0, 0.0
        with ProbeStream(self.sampler, self.options, self.drawn + count, self.drawn) as stream:
            for block in stream:
                self.moments = self.moments + block if self.block_means else block
                self.block_means.append(block.mean)
        self.probes += count
        self.drawn += count
        self.solves += count

    def _solve_rows(self, rows: Array) -> None:
        room = self.room[rows] / self._doubt[rows]
        smoother = self._with_rtol(max(1e-3 * room.min(), 1e-12)).smoother(self.lam)

        def product(units: Array) -> Array:
            return self._fitted(smoother.solve(units))

        self.exact[rows] = entries_at(product, len(self.exact), rows, smoother.probe_block)
        self.is_exact[rows] = True
        self.selection_bias += 2 * self._shares()[rows] @ self.spread[rows]
        self.solves += len(rows)

    def _update(self) -> None:
        """One minus the leverages, enlarged so that 1 / room^2 is nearly unbiased."""
        count = self.moments.count
        variance = np.where(self.is_exact, 0, self.moments.squares / (count * (count - 1)))
        left = 1 - np.where(self.is_exact, self.exact, self.moments.mean)
        self.room = np.sqrt(left**2 + 3 * variance)
        self.spread = variance / np.maximum(self.room, _NO_ROOM) ** 2

    def _squares(self) -> Array:
        return scale_by(self.residuals**2, self.weights / np.maximum(self.room, _NO_ROOM) ** 2)

    def press(self) -> Array:
        return (
            self._squares().sum(axis=0)
            if self.room.min() > _NO_ROOM
            else self.residuals[0] * np.nan
        )

    def values(self) -> Array:
        return scale_by(self.residuals, 1 / np.where(self.room > _NO_ROOM, self.room, np.nan))

    def _shares(self) -> Array:
        squares = self._squares()
        return (squares / np.maximum(squares.sum(axis=0), 1e-300)).mean(axis=1)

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
            slopes = 2 * shares * ~self.is_exact / np.maximum(self.room, _NO_ROOM)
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


def _solvable(problem: "PencilProblem", lams: Array) -> Array:
    """A limit of lam, where the residuals may be 0/0, gives way to the end of the range."""
    least = problem.pencil.lam_range[0]
    return np.where((lams >= 0) & (lams < least) & problem.pencil.fits_any_data, least, lams)


def loo_residuals(problem: "PencilProblem", lam: float | Array) -> Array:
    """Each observation minus its prediction from the others, to about 2% as a vector."""
    residuals = np.empty(problem.data.filled.shape)
    lams = _solvable(problem, np.broadcast_to(lam, problem.data.n_targets))
    for value in np.unique(lams):
        left_out = _LeftOut(problem, float(value))
        left_out.improve(left_out.residual_error, lambda: _RESIDUAL_ERROR)
        residuals[:, lams == value] = left_out.values()[:, lams == value]
    return np.where(np.isnan(problem.data.values), np.nan, residuals)


def _measure(problem: "PencilProblem", lam: float) -> None:
    if lam in problem.known_press:
        return
    left_out = _LeftOut(problem, lam)
    best = np.fmin.reduce([np.full(problem.data.n_targets, np.inf), *problem.known_press.values()])

    def allowed() -> float:
        excess = np.min(left_out.press() / np.maximum(best, 1e-300)) - 1
        by_effort = np.clip(
            _BEST_ERROR * left_out.solves / _CHEAP_SOLVES, _BEST_ERROR, _WORST_ERROR
        )
        return float(np.fmax(by_effort, min(_SHARE_OF_EXCESS * excess, 10 * _WORST_ERROR)))

    left_out.improve(left_out.press_error, allowed)
    problem.known_press = {**problem.known_press, lam: left_out.press()}


def _knots(problem: "PencilProblem", low: float, high: float, margin: int) -> Array:
    """The lattice that covers this range with a margin, from the top down."""
    least, most = problem.pencil.lam_range
    first, last = _KNOTS_PER_DECADE * np.log10(np.clip([low, high], least, most))
    steps = np.arange(np.floor(first + 1e-9) - margin, np.ceil(last - 1e-9) + margin + 1)
    lattice = 10 ** (steps[::-1] / _KNOTS_PER_DECADE)
    return lattice[(lattice >= least) & (lattice <= most)]


def _add_knots(problem: "PencilProblem", knots: Array) -> None:
    problem.final_terms(knots[:, None], NEEDS["gcv"])
    for knot in knots:
        _measure(problem, float(knot))


def refine_press(problem: "PencilProblem", lams: Array) -> bool:
    """Measure PRESS at a knot beside each of these lams. False if none was missing."""
    missing = set()
    for lam in np.unique(lams):
        knots = [k for k in _knots(problem, lam, lam, 1) if k not in problem.known_press]
        # The second knot on either side matters only to a lam well on its way there.
        near = [k for k in knots if abs(np.log10(k / lam)) * _KNOTS_PER_DECADE < 1.6]
        missing |= {min(near, key=lambda k: abs(np.log(k / lam)))} if near else set()
    if missing:
        _add_knots(problem, np.array(sorted(missing, reverse=True)))
    return bool(missing)


def estimated_press(problem: "PencilProblem", lams: Array) -> Array:
    """PRESS at lams of shape (lams, 1 or targets): GCV, corrected by the knots measured so far."""

    def by_gcv(lams: Array) -> Array:
        terms = problem.terms(lams, NEEDS["gcv"])
        return problem.n_observed * score("gcv", terms, problem.n_observed, problem.n_unit)

    known = problem.known_press
    lattice = _knots(problem, *problem.pencil.lam_range, 0)[::-1]
    knots = np.array([knot for knot in lattice if knot in known])
    if not knots.size:
        return by_gcv(lams)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(np.array([known[knot] for knot in knots]) / by_gcv(knots[:, None]))
    ratios = np.where(np.isfinite(ratios), ratios, 0)
    if len(knots) == 1:
        return by_gcv(lams) * np.exp(ratios)
    from scipy.interpolate import CubicSpline  # slow to import, and few fits need it

    points = np.log(np.clip(np.broadcast_to(lams, (len(lams), ratios.shape[1])), *knots[[0, -1]]))
    curves = (CubicSpline(np.log(knots), column) for column in ratios.T)
    return by_gcv(lams) * np.exp([c(at) for c, at in zip(curves, points.T, strict=True)]).T


def final_press(problem: "PencilProblem", lams: Array) -> Array:
    """As `estimated_press`, fit to report: measured at each lam, unless knots are fewer."""
    lams = _solvable(problem, np.broadcast_to(lams, (len(lams), problem.data.n_targets)))
    lattice, press = _knots(problem, *problem.pencil.lam_range, 0), np.empty(lams.shape)
    between = (lams >= lattice.min(initial=np.inf)) & (lams <= lattice.max(initial=0))
    knots = (
        _knots(problem, lams[between].min(), lams[between].max(), 0) if between.any() else lattice
    )
    if len(np.unique(lams[between])) > max(len(knots), 4):
        if len(knots) < 4:
            knots = _knots(problem, knots[-1], knots[0], 1)
        _add_knots(problem, knots)
        press = estimated_press(problem, np.where(between, lams, knots[0]))
    else:
        between[:] = False
    for lam in np.unique(lams[~between])[::-1]:
        _measure(problem, float(lam))
        press = np.where(lams == lam, problem.known_press[lam], press)
    return press
