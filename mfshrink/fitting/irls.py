"""Penalised iteratively reweighted least squares: an inexact Newton method with step halving.

Each round fits the working response ``z = predictor + score / W`` by the model's own solver. The
loop sees only predictors. Where a solve ends, ``a = W (z - predictor)`` has ``X'a = S b``, so the
gradient there is ``-2 X'(score - a)``: the score less what its linearisation foretold.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mfshrink._arrays import column_products, quotient, spans
from mfshrink._checks import first_position
from mfshrink._devices.block import beside, held_on, to_host
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.device_data import working_data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.errors import ConvergenceError, RouteLimit, Separated
from mfshrink.fitting.families import Expectile
from mfshrink.fitting.likelihood import Likelihood, Point
from mfshrink.fitting.totals import total_weight
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.linalg.weighted import relative_change
from mfshrink.parallel.passes import elementwise, map_rows
from mfshrink.parallel.threads import map_ranges

_MAX_ROUNDS, _MAX_HALVINGS = 200, 60
_LOOSEST_SOLVE, _SOLVERS_SHARE = 0.3, 0.8  # the latter of rtol
_USUAL_SHARE = 0.1  # of a solver's bound on its error, that the error is
_NEAR = 0.03  # the error of a start from a like lam
_LINEAR_ENOUGH = 0.5  # a step whose remainder is this share of it lowers the objective
_SHORT = 0.1  # the share of its first slope that a step may leave
# Newton's method crawls towards an infinite coefficient. After so many rounds, look for one.
_SUSPECT_ROUND, _CRAWL = 6, 0.2
_STILL = 1e-7  # the share of a step by which a separating direction may move the other rows
_LIMIT_RTOL = 1e-6  # at a looser one, the other rows' steps can hide a few that crawl
_COEF_PER_PREDICTOR = 1e4  # a larger ratio of relative steps means that the coefficients are 0
_STALE = 0.01  # the change of the weights for which a dear set-up is not repeated
_MANY_ROWS = 10_000


@dataclass(frozen=True)
class Linearised:
    """A working problem, and its weights."""

    problem: Problem
    weights: Array


class Working(ABC):
    """A model's least-squares problems under changing weights. It keeps the latest set-up.

    Lams are of shape (penalties, 1 or targets).
    """

    _weights: Array | None = None
    has_dear_set_up = False  # whether it costs many solves, where there are many rows
    is_bounded = False  # whether the data are known to hold every unpenalised direction finite

    def __init__(self, likelihood: Likelihood, settings: Settings) -> None:
        self.likelihood, self.settings = likelihood, settings

    @abstractmethod
    def _reweight(self, weights: Array) -> None:
        """Set up for a column of weights for each target."""

    @abstractmethod
    def bind(self, data: Data, settings: Settings) -> Problem:
        """The problem under the latest weights."""

    @abstractmethod
    def solve(self, problem: Problem, lams: Array, start: Solution | None) -> Solution:
        """Fit a problem's data."""

    def groups(self) -> list[slice]:
        """The targets that are worth iterating together."""
        return spans(self.likelihood.y.shape[1], 1)

    def targets(self, some: slice) -> Self:
        return replaced(self, likelihood=self.likelihood.targets(some), _weights=None)

    def problem_of(self, values: Array, rtol: float) -> Problem:
        data = working_data(values, self.likelihood.layout)
        return self.bind(data, replace(self.settings, rtol=rtol))

    def reweighted(self, weights: Array, may_be_stale: bool = False) -> Array:
        """Set up for these weights, or for the last ones if they will do; and return which."""
        if (
            may_be_stale
            and self._weights is not None
            and relative_change(self._weights, weights) < _STALE
        ):
            return self._weights
        self._reweight(weights)
        self._weights = weights
        return weights

    def linearised(
        self, point: Point, weights: Array, rtol: float, is_slow: bool = False
    ) -> Linearised:
        """Stale weights are never kept once convergence `is_slow`, as it is if a few have moved."""
        may_be_stale = self.has_dear_set_up and len(weights) > _MANY_ROWS and not is_slow
        weights = self.reweighted(weights, may_be_stale)
        return Linearised(self.problem_of(self.likelihood.response(point, weights), rtol), weights)


def _between(start: Solution | None, end: Solution, lengths: Array) -> Solution:
    def mixed(name: str) -> Array | None:
        first, last = getattr(start, name, None), getattr(end, name)
        first = 0 if first is None else first
        return None if last is None else first + lengths * (last - first)

    return Solution(mixed("fitted"), mixed("coef"), mixed("intercept"), end.report)


def _step_sums(
    move: Array, dual: Array, weights: Array, old: Array, new: Array, curvature: Array, given: Any
) -> Array:
    """Fill in the `dual`: the `old` score, less the change that the working weights foretell.

    Returns the move's energy; the slope at its end; the energy of the gradient there; and its sum
    of squares under the `given` weights.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        change = weights * move
        excess = new - np.subtract(old, change, out=dual)
        pairs = [(change, move), (-excess, move), (excess, excess / curvature)]
        pairs.append((move, move if given is None else move * given))
        return np.array([column_products(*pair) for pair in pairs])


class _Step:
    """From a point to the solution of its working problem.

    Attributes
    ----------
    contraction
        For each target, a bound on the next step over this one, in the norm of the Hessian.
    remainder
        The relative error that is left, were the solve exact.
    """

    def __init__(
        self, likelihood: Likelihood, start: Point, local: Linearised, solution: Solution
    ) -> None:
        self.likelihood, self.start = likelihood, start
        end = likelihood.at(likelihood.masked(local.problem.fitted(solution)))
        self.move = elementwise(np.subtract, end.predictor, start.predictor)
        self.dual, self._weights = np.empty_like(self.move), beside(likelihood.weights, self.move)
        self.end = replace(end, solution=solution, dual=self.dual)
        blocks = self.dual, local.weights, start.score, end.score, likelihood.divisor(end.curvature)
        sums: Any = sum(map_rows(_step_sums, self.move, *blocks, self._weights, cost=20))
        self._energy, self._last_slope, left, squares = sums
        with np.errstate(over="ignore", invalid="ignore"):
            self.contraction = np.nan_to_num(np.sqrt(left / (self._energy + 1e-300)), nan=np.inf)
            size = self._size(solution, squares)
            self.remainder = np.nan_to_num(self.contraction * size, nan=np.inf)

    def _size(self, solution: Solution, squares: Array) -> Array:
        """The step's length relative to the answer: to the means, and to any coefficients."""
        size = np.sqrt(squares / total_weight(self._weights, self.move))
        size /= self.likelihood.unit
        if solution.coef is None or self.start.solution is None:
            return size
        change = np.linalg.norm(solution.coef - self.start.solution.coef, axis=0)
        share = quotient(change, np.linalg.norm(solution.coef, axis=0))
        return np.clip(share, size, _COEF_PER_PREDICTOR * size)

    @cached_property
    def _stiffness(self) -> Any:
        """The penalty of the step itself; 0 if that is unknown, which errs towards short steps."""
        if self.start.dual is None:
            return 0.0
        return np.maximum(column_products(self.move, self.dual - self.start.dual), 0)

    def _slope(self, lengths: Array) -> Array:
        """Half the objective's slope, at so many times the step."""
        score = self.likelihood.at(self.start.predictor + lengths * self.move).score
        return column_products(self.move, self.dual - score) + (lengths - 1) * self._stiffness

    def _lengths(self, is_far: Array) -> Array:
        """Halve until the slopes at the end and in the middle sum to a fall: convexity then
        proves one. Differences of deviances would lose their digits on large counts.

        A step that falls well short, as when the weights fade, is stretched by a secant.
        """
        slope, lengths = self._last_slope, np.ones(len(is_far))
        whole = self._energy + self._stiffness
        if self.start.dual is not None and (is_short := is_far & (slope < -_SHORT * whole)).any():
            longer = np.where(is_short, whole / np.maximum(whole + slope, whole / 2), 1)
            lengths = np.where(self._slope(longer) < -slope / 2, longer, 1)
        is_open = is_far & (self.contraction > _LINEAR_ENOUGH) & ~(slope <= 0)
        for _ in range(_MAX_HALVINGS if is_open.any() else 0):
            middle = self._slope(lengths / 2)
            if not (is_open := is_open & ~(middle + slope < 0)).any():
                break
            lengths, slope = np.where(is_open, lengths / 2, lengths), middle
        return lengths * ~is_open  # a step that rounding has ruined is not taken

    def taken(self, rtol: float) -> Point:
        """The end of the step, or a better point on its line."""
        start, end = self.start, self.end
        if not (is_far := (self.contraction > _SHORT) & (self.remainder > rtol)).any():
            return end
        with np.errstate(over="ignore", invalid="ignore"):
            if start.solution is None:  # a guess has no coefficients to step from, but 0 will do
                zeros, self.move = np.zeros((1, 1)), end.predictor
                self.start = start = Point(zeros, zeros, zeros, None, zeros)
                self._energy = column_products(end.curvature * self.move, self.move)
            lengths = self._lengths(is_far)
        if (lengths == 1).all():
            return end
        assert end.solution is not None
        point = self.likelihood.at(start.predictor + lengths * self.move)
        dual = None if start.dual is None else start.dual + lengths * (self.dual - start.dual)
        return replace(point, solution=_between(start.solution, end.solution, lengths), dual=dual)


def _refuse_separation(likelihood: Likelihood, move: Array, is_free: Array) -> None:
    """A free direction that takes some rows towards their bounds, and moves no other, is proof."""
    family, y = likelihood.family, likelihood.y
    outward = np.where(np.where(move < 0, y == family.bounds[0], y == family.bounds[1]), move, 0)
    sizes = np.abs(outward).max(axis=0)
    found = is_free & (sizes > _CRAWL) & (np.abs(move - outward).max(axis=0) < _STILL * sizes)
    if not found.any():
        return
    column = int(np.argmax(found))
    seen = y[likelihood.masked(np.ones(y.shape))[:, column] > 0, column]
    if seen.min() == seen.max():
        kind = "has only one class" if family.name == "binomial" else "has no events"
        cause, remedy = f"{kind}: every observed value is {seen[0]:g}", ""
    else:
        where = first_position(
            np.abs(outward[:, column]).reshape(likelihood.layout.shape) == sizes[column]
        )
        cause = (
            "is separated: a direction that no penalty holds, such as a linear term, a trend or a "
            f"component of a graph, fits some rows perfectly (one is at index {where})"
        )
        remedy = ". Penalise that direction, or drop those rows"
    raise Separated(f"y {cause}, so no finite {family.name} fit is the best{remedy}", found)


def check_limit(working: Working, lams: Array) -> None:
    """Refuse separated data. A fit is finite if it is so with all that is penalised held at 0."""
    working.is_bounded, limit = True, np.where(lams > 0, np.inf, 0.0)
    alone = working.targets(slice(None))
    with suppress(ConvergenceError, RouteLimit):
        converge(alone, limit, alone.likelihood.first_guess(), _LIMIT_RTOL)


def _by_sides(
    working: Working, family: Expectile, lams: Array, start: Point | None
) -> Solution | Point | None:
    """Newton's steps for an expectile, with a third of the passes over the data.

    Its working response is y itself, and an exact solve that takes no point across is the answer.
    Unless ever fewer points cross, this returns a start for `converge`, which can halve its steps.
    """
    likelihood, crossed = working.likelihood, np.inf
    y = likelihood.y if likelihood.offset is None else likelihood.y - likelihood.offset
    y, given = (held_on(own, likelihood.device) for own in (y, likelihood.weights))
    above = y > (np.inf if start is None else start.predictor)
    for round_ in range(1, _MAX_ROUNDS):
        weights = family.curvature(above)
        working.reweighted(weights if given is None else weights * given)
        if not (problem := working.problem_of(y, working.settings.rtol / 2)).exact:
            return start
        solution = working.solve(problem, lams, None)
        predictor = likelihood.masked(problem.fitted(solution))
        before, above = above, y > predictor
        if not (count := np.count_nonzero(before != above)):
            return replace(solution, report=replace(solution.report, iterations=round_))
        if count >= crossed:
            break
        crossed = float(count) if round_ > 2 else np.inf
    return replace(likelihood.at(predictor), solution=solution)


def converge(
    working: Working, lams: Array, point: Point, rtol: float, local: Linearised | None = None
) -> tuple[Point, SolveReport]:
    """Iterate to a relative error of `rtol`, from a point and perhaps its working problem."""
    likelihood, steps, is_slow = working.likelihood, 0, False
    aim = error = 1.0 if point.solution is None else _NEAR
    may_separate = likelihood.has_changing_weights
    is_limit = ((lams == 0) | np.isinf(lams)).all(axis=0)
    for round_ in range(_MAX_ROUNDS):
        # A solve need be no better than the next linearisation (Eisenstat and Walker 1996).
        wanted = min(aim * min(aim, _LOOSEST_SOLVE), 0.5**round_)
        wanted = wanted if wanted > 3 * rtol else _SOLVERS_SHARE * rtol
        local = local or working.linearised(point, point.curvature, wanted, is_slow)
        solution = working.solve(local.problem, lams, point.solution)
        if may_separate and is_limit.any():  # a stretched step would keep the other rows astir
            point = replace(point, dual=None)
        step, report, local = _Step(likelihood, point, local, solution), solution.report, None
        is_slow = bool(step.contraction.max() > _SHORT)
        if may_separate and round_ >= 2 and step.contraction.max() > _CRAWL:
            if is_limit.any():
                _refuse_separation(likelihood, to_host(step.move), is_limit)
            if round_ >= _SUSPECT_ROUND and not (is_limit.all() or working.is_bounded):
                check_limit(working, lams)
        point, steps = step.taken(rtol / 2), steps + max(report.iterations, 1)
        error = min(float(step.remainder.max()) + report.error, 1.0)
        aim = min(float(step.remainder.max()) + _USUAL_SHARE * report.error, 1.0)
        if error <= rtol and point is step.end:
            return point, SolveReport(steps, error, StopReason.ESTIMATED)
        if report.reason == StopReason.MAX_ITER or (
            not report.converged and step.remainder.max() < report.error
        ):
            return point, SolveReport(steps, error, report.reason)
    return point, SolveReport(steps, error, StopReason.STALLED)


def converge_by_groups(
    working: Working, lams: Array, start: Point | None, threads: bool = False
) -> Solution:
    """The solution to the settings' `rtol`, with its fitted values. Each group ends when it can."""
    groups, count = working.groups(), working.likelihood.y.shape[1]

    def solved(group: slice) -> Solution | Separated:
        own = working if len(groups) == 1 else working.targets(group)
        own_lams = lams[:, group] if lams.shape[1] > 1 else lams
        point = None if start is None else start.targets(group)
        if isinstance(family := own.likelihood.family, Expectile):
            if isinstance(found := _by_sides(own, family, own_lams, point), Solution):
                return found
            point = found
        try:
            point = point or own.likelihood.first_guess()
            point, report = converge(own, own_lams, point, own.settings.rtol)
        except Separated as error:
            return error
        assert point.solution is not None
        return replace(point.solution, report=report)

    work = 100 * working.likelihood.y.size * threads
    runs = map_ranges(lambda a, b: list(map(solved, groups[a:b])), len(groups), work)
    parts, lost = [part for run in runs for part in run], np.zeros(count, bool)
    for part, group in zip(parts, groups, strict=True):
        lost[group] = getattr(part, "targets", False) if isinstance(part, Separated) else False
    if errors := [part for part in parts if isinstance(part, Separated)]:
        raise Separated(str(errors[0]), lost)
    solutions = [part for part in parts if isinstance(part, Solution)]
    solutions = [replace(part, fitted=to_host(part.fitted)) for part in solutions]
    if len(solutions) == 1:
        return solutions[0]
    return Solution.merge(solutions, [np.arange(count)[group] for group in groups])
