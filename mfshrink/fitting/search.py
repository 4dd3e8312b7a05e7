"""The one search for lam: by a criterion, or for given degrees of freedom.

It works in log(lam), on batches of candidates, for all the targets at once.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms, score
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.errors import ConvergenceError

_LOG_TOLERANCE = 2e-3
_MAX_ROUNDS = 40
_MAX_REFINEMENTS = 200
# The minimum is promised to 1%. The rest of that is for rough solves, and dips between two looks.
_CLOSE_ENOUGH, _LOOKS_PER_STEP = 6e-3, 4
_LEVEL = 1e-7
_GUARDED_SHARE, _GUARDED_ROWS = 0.25, 5  # the n - df down to which GCV is believed outright

# Chebyshev points: three that the scan has visited, and eight more, which fill a vector register.
_NODES = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 11))
_INNER = np.array([1, 2, 3, 4, 6, 7, 8, 9])
_NODE_ORDER = np.argsort([0, 5, 10, *_INNER])
_FINE = np.linspace(-1, 1, 129)
# From values at the nodes to the interpolant on a fine grid, and to two of lower degree that
# show its error.
_CURVES = np.array(
    [chebvander(_FINE, d) @ np.linalg.inv(chebvander(_NODES, 10))[: d + 1] for d in (10, 9, 8)]
)

# Maps points of shape (candidates, 1 or searches) to values of shape (candidates, searches).
Objective = Callable[[Array], Array]
# Whether values are clearly lower than the best so far.
Comparison = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Minimum:
    """One entry per search. `side` is -1 or 1 at the lower or upper end, and otherwise 0."""

    point: Array
    value: Array
    side: Array


def minimise(
    objective: Objective,
    low: float,
    high: float,
    step: float,
    tolerance: float = _LOG_TOLERANCE,
    is_lower: Comparison | None = None,
) -> Minimum:
    """Scan the range, and close in on its lowest point.

    With `is_lower`, do so too in each other dip of the scan that could hide a lower one.
    """
    grid = np.linspace(low, high, max(3, int(np.ceil((high - low) / step - 1e-9)) + 1))
    values = objective(grid[:, None])
    lowest = np.argmin(values, axis=0)
    best, searches = _minimum_near(objective, grid, values, lowest, tolerance), range(len(lowest))
    if is_lower is None:
        return best
    with np.errstate(invalid="ignore"):
        rises = np.stack([values[:-2], values[2:]]) - values[1:-1]
        # A parabola through three points dips by at most an eighth of the greater rise.
        hopes = values[1:-1] - np.where(np.isfinite(rises), rises, 0).max(axis=0) / 4
    hopes = np.pad(
        np.where((rises >= 0).all(axis=0), hopes, np.inf), [(1, 1), (0, 0)], constant_values=np.inf
    )
    hopes[lowest, searches] = np.inf
    while (is_open := is_lower(hopes.min(axis=0), best.value)).any():
        dip = np.where(is_open, np.argmin(hopes, axis=0), lowest)
        hopes[dip, searches], rival = np.inf, _minimum_near(objective, grid, values, dip, tolerance)
        pairs = zip(vars(rival).values(), vars(best).values(), strict=True)
        best = Minimum(*(np.where(is_open & (rival.value < best.value), *pair) for pair in pairs))
    return best


def _minimum_near(
    objective: Objective, grid: Array, values: Array, index: Array, tolerance: float
) -> Minimum:
    """Interpolate around one point of each search's scan, or failing that close in on it."""
    ends, middle = (values[0], values[-1]), np.clip(index, 1, len(grid) - 2)
    points = grid[middle] + (grid[1] - grid[0]) * _NODES[:, None]
    around = values[middle + np.array([[-1], [0], [1]]), np.arange(len(middle))]
    values = np.vstack([around, objective(points[_INNER])])[_NODE_ORDER]
    offsets, lowest = _interpolated_minima(values)
    vertex, least = grid[middle] + (grid[1] - grid[0]) * offsets[0], values.min(axis=0)
    # The lower degrees err about ten times as much as the interpolant does.
    resolved = (grid[1] - grid[0]) * np.ptp(offsets, axis=0) < 4 * tolerance
    if not (resolved | (_side(ends, least) != 0)).all():
        vertex, least = _close_in(objective, points, values, tolerance)
        lowest = least
    side = _side(ends, least)
    point = np.where(side == 0, vertex, np.where(side < 0, grid[0], grid[-1]))
    return Minimum(point, np.where(side == 0, lowest, np.minimum(least, np.minimum(*ends))), side)


def _side(ends: tuple[Array, Array], least: Array) -> Array:
    """Which end of the range is as low as `least`: on a plateau, rounding is no minimum."""
    level = least + 1e-11 * np.where(np.isfinite(least), np.abs(least), 0)
    return np.where(ends[1] <= level, 1, np.where(ends[0] <= level, -1, 0))


def _interpolated_minima(values: Array) -> tuple[Array, Array]:
    """Where each of `_CURVES` is lowest (NaN at an end), and the value of the first there."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        curves = _CURVES @ (values - values[len(values) // 2])
        best = np.argmin(curves, axis=1)
        inner = np.clip(best, 1, len(_FINE) - 2)
        near = inner + np.array([-1, 0, 1])[:, None, None]
        left, centre, right = curves[
            np.arange(len(curves))[:, None], near, np.arange(best.shape[1])
        ]
        shift = np.where(inner == best, (left - right) / (2 * (left + right - 2 * centre)), np.nan)
        lowest = (centre - shift * (left - right) / 4)[0] + values[len(values) // 2]
    return _FINE[inner] + shift * (_FINE[1] - _FINE[0]), lowest


def _close_in(
    objective: Objective, points: Array, values: Array, tolerance: float
) -> tuple[Array, Array]:
    """The lowest point and value, by parabolas through three points. It needs no smoothness."""
    first, last = points[0], points[-1]
    vertex = np.full(values.shape[1], np.inf)
    for _ in range(_MAX_ROUNDS):
        best = np.argmin(values, axis=0)
        around = np.clip(best + np.array([[-1], [0], [1]]), 0, len(values) - 1)
        points, values = (np.take_along_axis(a, around, axis=0) for a in (points, values))
        previous, vertex = vertex, _vertex(points, values)
        # A minimum on an end of the range gets one look inside, and is then accepted.
        at_end = (points[1] == first) | (points[1] == last)
        width = points[2] - points[0]
        settled = (np.abs(vertex - previous) < tolerance) | (width < 2 * tolerance)
        if (settled | (at_end & np.isfinite(previous))).all():
            break
        reach = np.maximum(np.minimum(width / 8, np.abs(vertex - previous)), tolerance / 4)
        inner = points[0] + width / 64, points[2] - width / 64
        trial = np.clip(vertex + reach * np.array([[-1], [0], [1]]), *inner)
        points, values = np.vstack([points, trial]), np.vstack([values, objective(trial)])
        order = np.argsort(points, axis=0, kind="stable")
        points, values = (np.take_along_axis(a, order, axis=0) for a in (points, values))
        values = _without_repeats(points, values)
    return vertex, values.min(axis=0)


def _without_repeats(points: Array, values: Array) -> Array:
    """Sort copies of a point to the end, in place, so that neighbours are distinct."""
    repeat = np.zeros(points.shape, bool)
    repeat[1:] = np.diff(points, axis=0) < 1e-9
    if not repeat.any():
        return values
    order = np.argsort(repeat, axis=0, kind="stable")
    last = len(points) - 1 - repeat.sum(axis=0)
    order = np.take_along_axis(order, np.minimum(np.arange(len(points))[:, None], last), axis=0)
    points[...] = np.take_along_axis(points, order, axis=0)
    return np.take_along_axis(values, order, axis=0)


def _vertex(points: Array, values: Array) -> Array:
    """The lowest point of the parabola through three points, or the middle if there is none."""
    left, right = points[1] - points[0], points[2] - points[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        rise_left, rise_right = values[0] - values[1], values[2] - values[1]
        shift = (right**2 * rise_left - left**2 * rise_right) / (
            2 * (right * rise_left + left * rise_right)
        )
    return np.where(np.isfinite(shift), points[1] + shift, (points[0] + points[2]) / 2)


@dataclass(frozen=True)
class Choice:
    """The lam for all targets (one entry) or for each, its score, and whether it is a limit."""

    lam: Array
    score: Array
    at_boundary: Array


class Searched(Protocol):
    """What a search asks of a `Problem`, besides its objective."""

    settings: Settings

    def span(self) -> Span: ...
    def refine(self, lams: Array, needs: Collection[str]) -> bool: ...


def pooled(criterion: str, scores: Array) -> tuple[Array, int]:
    """One score for all the targets, and how many of them bear on lam.

    It is a mean of squared errors, or of log likelihoods.
    """
    # A target says nothing about lam if it has too few points for a score, or is fitted exactly.
    informative = ~np.isposinf(scores).all(axis=0)
    if criterion in ("reml", "aicc"):
        scores = np.where(np.isneginf(scores), -1e300 / scores.size, scores)
        informative &= ~(scores < -1e200).all(axis=0)
    count = int(informative.sum())
    return (scores[:, informative] if count else scores).mean(axis=1, keepdims=True), count


def _limits(minimum: Minimum, span: Span) -> Array:
    inside = np.exp(minimum.point)
    return np.where(minimum.side == 0, inside, np.where(minimum.side < 0, span.below, span.above))


def _until_accurate(
    problem: Searched,
    needs: tuple[str, ...],
    attempt: Callable[[Span], Minimum],
    doubts: Callable[[Span, Minimum], Array] = lambda span, minimum: np.empty(0),
) -> tuple[Minimum, Span]:
    """Repeat a search until the terms are accurate where it ends, and no `doubts` are left."""
    with Progress(problem.settings.probing.progress, "choosing lam", "solve") as progress:
        for _ in range(_MAX_REFINEMENTS):
            span = problem.span()
            minimum = attempt(span)
            near, doubtful = np.exp(minimum.point), np.empty(0)
            if not problem.refine(near, needs):
                if span.whole is None:
                    return minimum, span
                doubtful = doubts(span, minimum)
                if not problem.explore(doubtful, near, needs):  # type: ignore[attr-defined]
                    break
            progress.advance()
        else:
            raise ConvergenceError("the search for lam did not settle: give lam or df", near)
    if doubtful.size:
        raise ConvergenceError(
            f"the criterion is least at lam={near[0]:.3g} as far as the search can tell, but it "
            f"could be lower between {doubtful[0]:.3g} and {doubtful[-1]:.3g}: give lam or df",
            near,
        )
    return minimum, span


def _best_member(objective: Objective, lams: Array) -> Minimum:
    with np.errstate(divide="ignore"):
        points = np.log(lams)
    values = objective(points[:, None])
    point = points[np.argmin(values, axis=0)]
    return Minimum(point, values.min(axis=0), np.sign(point).astype(int) * np.isinf(point))


def _least_over(objective: Objective, span: Span, is_lower: Comparison | None) -> Minimum:
    if span.members is not None:
        return _best_member(objective, span.members)
    low, high = np.log([span.low, span.high])
    return minimise(objective, low, high, span.step * np.log(10), is_lower=is_lower)


class _Criterion:
    """A problem's criterion, among the fits that leave at least `least_left` of n - df."""

    def __init__(self, problem: Problem, name: str, per_target: bool) -> None:
        self.problem, self.name, self.per_target = problem, name, per_target
        self.needs, self.least_left = NEEDS[name], np.zeros(1)

    def _pooled(self, values: Array) -> Array:
        return values if self.per_target else values.mean(axis=1, keepdims=True)

    def left(self, terms: Terms) -> Array:
        return self._pooled(terms.left_over(self.problem.n_observed))

    def of(self, terms: Terms) -> Array:
        scores = score(self.name, terms, self.problem.n_observed, self.problem.n_unit)
        if not self.per_target and scores.shape[1] > 1:
            # A target with so few observations has no score at any lam, and so no say.
            has_say = self.problem.n_observed - self.problem.n_unit > 2 * (self.name == "aicc")
            scores = scores[:, has_say] if np.ndim(has_say) and has_say.any() else scores
            scores = pooled(self.name, scores)[0]
        if not self.least_left.any():
            return scores
        return np.where(self.left(terms) < self.least_left, np.inf, scores)

    def __call__(self, points: Array) -> Array:
        return self.of(self.problem.terms(np.exp(points), self.needs))

    def is_lower(self, values: Array, best: Array, share: float = _CLOSE_ENOUGH) -> Array:
        """By more than this share, on the scale of a variance."""
        if self.name in ("gcv", "loo"):
            return values < (1 - share) * best
        count = np.mean(self.problem.n_observed - self.problem.n_unit) if self.name == "reml" else 1
        return values < best - share * count

    def doubts(self, span: Span, minimum: Minimum) -> Array:
        """The lams at which bounds do not rule out a lower value."""
        assert span.whole is not None
        decades = np.log10(span.whole[1] / span.whole[0])
        lams = np.geomspace(*span.whole, int(_LOOKS_PER_STEP * decades / span.step) + 2)
        least = self.of(self.problem.bounds(lams, np.exp(minimum.point), self.needs))
        return lams[self.is_lower(least, minimum.value).any(axis=1)]

    def search(self) -> tuple[Minimum, Span]:
        attempt = partial(_least_over, self, is_lower=self.is_lower)
        minimum, span = _until_accurate(self.problem, self.needs, attempt, self.doubts)
        if span.whole is None or not 0 < span.low <= span.whole[0]:
            return minimum, span
        # On the way to a limit, the errors of rough solves make minima of their own.
        end = np.log([[span.low]])
        is_level = ~self.is_lower(minimum.value, self(end)[0], _LEVEL)
        point, side = (
            np.where(is_level, end[0], minimum.point),
            np.where(is_level, -1, minimum.side),
        )
        return Minimum(point, minimum.value, side), span


def by_criterion(
    problem: Problem, criterion: str, per_target: bool, *, guarded: bool = False
) -> Choice:
    """The lam that minimises the criterion.

    Near interpolation GCV rests on a few directions, and is often tiny by chance. A `guarded`
    search goes there only as far as GCV leads it: by steps that halve n - df.
    """
    judge = _Criterion(problem, criterion, per_target)
    if guarded:
        counts = np.reshape(problem.n_observed, (1, -1))
        most = (counts - problem.n_unit) / 2
        share = np.minimum(np.maximum(_GUARDED_SHARE * counts, _GUARDED_ROWS), most)
        judge.least_left = judge._pooled(share)[0]
    minimum, span = judge.search()
    while judge.least_left.any():
        lams = np.clip(np.exp(minimum.point), span.low, span.high)
        left = judge.left(problem.terms(lams[None], ("df",)))[0]
        if not (is_near := left < 1.9 * judge.least_left).any() or (minimum.side < 0).all():
            break
        judge.least_left = np.where(is_near, left / 2 * (left > 1), judge.least_left)
        minimum, span = judge.search()
    return Choice(_limits(minimum, span), minimum.value, minimum.side != 0)


def by_score(problem: Searched, needs: tuple[str, ...], objective: Objective) -> Choice:
    """The lam that minimises an objective of log(lam), which reads the terms in `needs`."""
    minimum, span = _until_accurate(problem, needs, partial(_least_over, objective, is_lower=None))
    return Choice(_limits(minimum, span), minimum.value, minimum.side != 0)


def _crossing(excess: Objective, span: Span) -> Minimum:
    """Where a falling function crosses zero, by the Illinois form of false position."""
    ends = np.log([[span.low], [span.high]])
    values = excess(ends)
    side = np.where(values[0] <= 0, -1, np.where(values[1] >= 0, 1, 0))
    (a, b), (fa, fb) = np.broadcast_to(ends, values.shape), values
    for round_ in range(4 * _MAX_ROUNDS):
        if ((side != 0) | (np.abs(fb) < 1e-12) | (np.abs(b - a) < 1e-12)).all():
            break
        with np.errstate(invalid="ignore", divide="ignore"):
            c = b - fb * (b - a) / (fb - fa)
        # Bisect at first, since df is flat near both ends of the range.
        c = np.where((side == 0) & np.isfinite(c) & (round_ >= 3), c, (a + b) / 2)
        fc = excess(c[None, :])[0]
        crossed = fc * fb < 0
        a, fa = np.where(crossed, b, a), np.where(crossed, fb, fa / 2)
        b, fb = c, fc
    point = np.where(side == 0, b, np.where(side < 0, ends[0], ends[1]))
    return Minimum(point, np.where(side == 0, fb, np.where(side < 0, *values)), side)


def by_df(problem: Problem, df: float) -> Array:
    """The lam at which tr A is `df`: one entry, or one per target if their gaps differ."""
    if (known := problem.lam_with_df(df)) is not None:
        return np.atleast_1d(known)
    aim = np.array([df])

    def excess(points: Array) -> Array:
        return np.log((problem.terms(np.exp(points), ("df",)).df + 1) / (aim + 1))

    for _ in range(4):
        found, span = _until_accurate(problem, ("df",), lambda span: _crossing(excess, span))
        lam = _limits(found, span)
        if problem.exact and not found.side.any():
            return lam
        reached = problem.df(float(lam[0]) if lam.size == 1 else lam)
        miss = np.atleast_1d(reached.value - df)
        if (beyond := found.side * miss > 1e-9 * df + reached.half_width).any():
            bound, which = (miss + df)[beyond][0], "most" if found.side[beyond][0] < 0 else "least"
            raise ValueError(
                f"df must be at {which} {bound:.6g} for this model and data, not {df:g}"
            )
        if problem.exact or (np.abs(miss) <= np.maximum(reached.half_width / 2, 1e-3 * df)).all():
            return lam
        aim = np.maximum(aim - miss, 0)  # the careful estimate corrects the rough curve
    if (np.abs(miss) > np.maximum(2 * reached.half_width, 1e-2 * df)).any():
        raise ConvergenceError(
            f"the nearest df to {df:g} found is {reached.summary()}: give lam", lam
        )
    return lam
