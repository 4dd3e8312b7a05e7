"""The one search for lam: by a criterion, or for given degrees of freedom.

It works in log(lam), on batches of candidates, for all the targets at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms, score
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import Profile, Span
from mfshrink.errors import ConvergenceError
from mfshrink.fitting.minimise import Minimum, Objective, crossing, minimise

_MAX_REFINEMENTS = 200
# The minimum is promised to 1%. The rest of that is for rough solves, and dips between two looks.
_CLOSE_ENOUGH, _LOOKS_PER_STEP = 6e-3, 4
_LEVEL = 1e-7
_LOGARITHMIC = "reml", "aicc"
# The n - df down to which GCV is believed outright: a share of n, a smaller one for the jagged
# curve over whole numbers of components, and a number of rows.
_BELIEVED_SHARE, _BELIEVED_SHARE_OF_COUNTS, _BELIEVED_ROWS = 0.25, 0.1, 5


@dataclass(frozen=True)
class Choice:
    """The lam for all targets (one entry) or for each, its score, and whether it is a limit."""

    lam: Array
    score: Array
    at_boundary: Array
    profile: Profile | None  # as the search left it

    @classmethod
    def of(cls, minimum: Minimum, profile: Profile) -> "Choice":
        span, side = profile.span(), minimum.side
        lam = np.where(side == 0, np.exp(minimum.point), np.where(side < 0, span.below, span.above))
        return cls(lam, minimum.value, side != 0, profile)

    def as_given(self) -> float | Array:
        """The lam as a problem takes it."""
        return self.lam if self.lam.size > 1 else float(self.lam[0])


def pooled(criterion: str, scores: Array) -> tuple[Array, int]:
    """One score for all the targets, and how many of them bear on lam.

    It is a mean of squared errors, or of log likelihoods.
    """
    # A target says nothing about lam if it has too few points for a score, or is fitted exactly.
    informative = ~np.isposinf(scores).all(axis=0)
    if criterion in _LOGARITHMIC:
        scores = np.where(np.isneginf(scores), -1e300 / scores.size, scores)
        informative &= ~(scores < -1e200).all(axis=0)
    count = int(informative.sum())
    return (scores[:, informative] if count else scores).mean(axis=1, keepdims=True), count


def _until_accurate(
    profile: Profile,
    settings: Settings,
    needs: tuple[str, ...],
    attempt: Callable[[Profile], Minimum],
    doubts: Callable[[Profile, Minimum], Array] = lambda profile, minimum: np.empty(0),
) -> tuple[Minimum, Profile]:
    """Repeat a search until the terms are accurate where it ends, and no `doubts` are left."""
    with Progress(settings.probing.progress, "choosing lam", "solve") as progress:
        for _ in range(_MAX_REFINEMENTS):
            minimum = attempt(profile)
            near, doubtful = np.exp(minimum.point), np.empty(0)
            better = profile.refined(near, needs)
            if better is None and profile.span().whole is not None:
                better = profile.explored(doubtful := doubts(profile, minimum), near, needs)
            if better is None:
                break
            profile = better
            progress.advance()
        else:
            raise ConvergenceError("the search for lam did not settle: give lam or df", near)
    if doubtful.size:
        raise ConvergenceError(
            f"the criterion is least at lam={near[0]:.3g} as far as the search can tell, but it "
            f"could be lower between {doubtful[0]:.3g} and {doubtful[-1]:.3g}: give lam or df",
            near,
        )
    return minimum, profile


def _best_member(objective: Objective, lams: Array) -> Minimum:
    with np.errstate(divide="ignore"):
        points = np.log(lams)
    values = objective(points[:, None])
    point = points[np.argmin(values, axis=0)]
    return Minimum(point, values.min(axis=0), np.sign(point).astype(int) * np.isinf(point))


def _least_over(
    objective: Objective, span: Span, starts: Array | None = None, **options: Any
) -> Minimum:
    """With `starts`, each search scans from its own in whole steps, whatever the others are."""
    if span.members is not None:
        return _best_member(objective, span.members)
    (low, high), step = np.log([span.low, span.high]), span.step * np.log(10)
    if starts is None:
        return minimise(objective, low, high, step, **options)
    lows = np.log(starts)
    reach = step * np.ceil((high - lows.min()) / step)
    found = minimise(lambda points: objective(points + lows), 0.0, reach, step, **options)
    return replace(found, point=found.point + lows)


class _Criterion:
    """A problem's criterion, among the fits that leave at least `least_left` of n - df."""

    def __init__(self, problem: Problem, name: str, per_target: bool) -> None:
        self.problem, self.name, self.per_target = problem, name, per_target
        self.needs, self.least_left, self.least_lam = NEEDS[name], np.zeros(1), 0.0
        self.scores: Callable[[Terms], Array] = partial(
            score, name, n=problem.n_observed, n_unit=problem.n_unit
        )

    def pooled(self, values: Array) -> Array:
        return values if self.per_target else values.mean(axis=1, keepdims=True)

    def left(self, terms: Terms) -> Array:
        return self.pooled(terms.left_over(self.problem.n_observed))

    def of(self, terms: Terms) -> Array:
        scores = self.scores(terms)
        if not self.per_target and scores.shape[1] > 1:
            # A target with so few observations has no score at any lam, and so no say.
            has_say = self.problem.n_observed - self.problem.n_unit > 2 * (self.name == "aicc")
            scores = scores[:, has_say] if np.ndim(has_say) and has_say.any() else scores
            scores = pooled(self.name, scores)[0]
        if not self.least_left.any():
            return scores
        return np.where(self.left(terms) < self.least_left, np.inf, scores)

    def at(self, profile: Profile, points: Array) -> Array:
        return self.of(profile.terms(np.exp(points), self.needs))

    def is_lower(self, values: Array, best: Array, share: float = _CLOSE_ENOUGH) -> Array:
        """By more than this share, on the scale of a variance."""
        if self.name not in _LOGARITHMIC:
            return values < (1 - share) * best
        count = self.problem.n_observed - self.problem.n_unit if self.name == "reml" else 1
        is_own = self.per_target or isinstance(count, int)
        return values < best - share * (count if is_own else np.mean(count))

    def doubts(self, profile: Profile, minimum: Minimum) -> Array:
        """The lams at which bounds do not rule out a lower value."""
        span = profile.span()
        assert span.whole is not None
        decades = np.log10(span.whole[1] / span.whole[0])
        lams = np.geomspace(*span.whole, int(_LOOKS_PER_STEP * decades / span.step) + 2)
        least = self.of(profile.bounds(lams, np.exp(minimum.point), self.needs))
        return lams[self.is_lower(least, minimum.value).any(axis=1) & (lams >= self.least_lam)]

    def _attempt(self, profile: Profile) -> Minimum:
        starts = profile.starts() if self.per_target or self.problem.data.n_targets == 1 else None
        objective, unit = partial(self.at, profile), float(self.name in _LOGARITHMIC)
        span = replace(span := profile.span(), low=max(span.low, self.least_lam))
        return _least_over(objective, span, starts, is_lower=self.is_lower, unit=unit)

    def search(self, profile: Profile) -> tuple[Minimum, Profile]:
        settings = self.problem.settings
        minimum, profile = _until_accurate(
            profile, settings, self.needs, self._attempt, self.doubts
        )
        if (span := profile.span()).whole is None or not 0 < span.low <= span.whole[0]:
            return minimum, profile
        # On the way to a limit, the errors of rough solves make minima of their own.
        end = np.log([[span.low]])
        is_level = ~self.is_lower(minimum.value, self.at(profile, end)[0], _LEVEL)
        point, side = (
            np.where(is_level, end[0], minimum.point),
            np.where(is_level, -1, minimum.side),
        )
        return Minimum(point, minimum.value, side), profile


def by_criterion(
    problem: Problem,
    criterion: str,
    per_target: bool,
    scores: Callable[[Terms], Array] | None = None,
    least: float = 0.0,
) -> Choice:
    """The lam that minimises the criterion; or other `scores`, which rise with the same terms.

    An iterative search tries no lam under `least`, and reports a minimum there as at the lower end.
    """
    judge = _Criterion(problem, criterion, per_target)
    judge.scores, judge.least_lam = scores or judge.scores, least
    return Choice.of(*judge.search(problem.profile(judge.needs)))


def by_guarded_gcv(problem: Problem, per_target: bool, misled: float | None) -> Choice:
    """GCV's lam, for a model that could interpolate.

    Near interpolation GCV rests on a few directions, and is often tiny by chance. So the search
    goes there only as far as GCV leads it, by steps that halve n - df. Rows that nearly repeat
    others lead it there falsely, which shows in a leave-one-out error `misled` times as large.
    That then chooses.
    """
    judge, profile = _Criterion(problem, "gcv", per_target), problem.profile(NEEDS["gcv"])
    counts = np.reshape(problem.n_observed, (1, -1))
    share = _BELIEVED_SHARE if profile.span().members is None else _BELIEVED_SHARE_OF_COUNTS
    least = np.minimum(np.maximum(share * counts, _BELIEVED_ROWS), (counts - problem.n_unit) / 2)
    judge.least_left = believed = judge.pooled(least)[0]
    minimum, profile = judge.search(profile)
    while True:
        lams = np.clip(np.exp(minimum.point), profile.span().low, profile.span().high)
        left = judge.left(profile.terms(lams[None], ("df",)))[0]
        if not (is_near := left < 1.9 * judge.least_left).any() or (minimum.side < 0).all():
            break
        judge.least_left = np.where(is_near, left / 2 * (left > 1), judge.least_left)
        try:
            minimum, profile = judge.search(profile)
        except ConvergenceError:
            if (left[is_near] > _BELIEVED_ROWS).any():
                raise
            break  # probes can measure no nearer, and the fit would hardly change
    choice, is_suspect = Choice.of(minimum, profile), left < believed
    if misled is None or not is_suspect.any():
        return choice
    left_out, problem = _Criterion(problem, "loo", per_target), problem.after(profile)
    is_suspect &= left_out.of(problem.terms(lams[None], left_out.needs))[0] > misled * choice.score
    if not is_suspect.any():
        return choice
    rival = Choice.of(*left_out.search(problem.profile(left_out.needs)))
    is_suspect &= np.isfinite(rival.score)
    lam = np.where(is_suspect, rival.lam, choice.lam)
    return replace(
        choice, lam=lam, at_boundary=np.where(is_suspect, rival.at_boundary, choice.at_boundary)
    )


def by_score(
    profile: Profile,
    settings: Settings,
    needs: tuple[str, ...],
    scores: Callable[[Any, Array], Array],
) -> Choice:
    """The lam that minimises ``scores(profile, log(lam))``, which reads the terms in `needs`."""

    def attempt(profile: Profile) -> Minimum:
        return _least_over(partial(scores, profile), profile.span())

    return Choice.of(*_until_accurate(profile, settings, needs, attempt))


def by_df(problem: Problem, df: float) -> Choice:
    """The lam at which tr A is `df`: one entry, or one per target if their gaps differ."""
    inside = np.array([False])
    if (known := problem.lam_with_df(df)) is not None:
        return Choice(np.atleast_1d(known), np.array([np.nan]), inside, None)
    aim, profile = np.array([df]), problem.profile(("df",))

    def attempt(profile: Profile) -> Minimum:
        def excess(points: Array) -> Array:
            return np.log((profile.terms(np.exp(points), ("df",)).df + 1) / (aim + 1))

        return crossing(excess, np.log(profile.span().low), np.log(profile.span().high))

    for _ in range(4):
        found, profile = _until_accurate(profile, problem.settings, ("df",), attempt)
        choice = replace(Choice.of(found, profile), at_boundary=inside)
        if problem.exact and not found.side.any():
            return choice
        reached = problem.df(choice.as_given())
        miss = np.atleast_1d(reached.value - df)
        if (beyond := found.side * miss > 1e-9 * df + reached.half_width).any():
            bound, which = (miss + df)[beyond][0], "most" if found.side[beyond][0] < 0 else "least"
            raise ValueError(
                f"df must be at {which} {bound:.6g} for this model and data, not {df:g}"
            )
        if problem.exact or (np.abs(miss) <= np.maximum(reached.half_width / 2, 1e-3 * df)).all():
            return choice
        aim = np.maximum(aim - miss, 0)  # the careful estimate corrects the rough curve
    if (np.abs(miss) > np.maximum(2 * reached.half_width, 1e-2 * df)).any():
        raise ConvergenceError(
            f"the nearest df to {df:g} found is {reached.summary()}: give lam", choice.lam
        )
    return choice
