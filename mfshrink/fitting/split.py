"""Targets whose gaps differ, handled as one problem per pattern of gaps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings, group_columns
from mfshrink.engines.profile import Profile, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate

_LEAST_STEPS = 1000  # for each pattern's search, however small its problem


class SplitProblem(Problem):
    """Passes each question to the problem of every pattern, and interleaves the answers.

    `groups` of targets may stand in place of the patterns. `bind` is called on each in turn.
    """

    def __init__(
        self,
        bind: Callable[[Data, Settings], Problem],
        data: Data,
        settings: Settings,
        groups: list[Array] | None = None,
    ) -> None:
        super().__init__(data, settings)
        self._groups = groups or group_columns(np.asarray(data.observed))
        self._order = np.argsort(np.concatenate(self._groups))
        given = list(map(data.targets, self._groups))
        self._parts = []
        for group, own in zip(self._groups, given, strict=True):
            try:
                self._parts.append(bind(own, settings))
            except ValueError as error:
                raise ValueError(f"{error} (for {data.layout.target_name(group[0])})") from error
        if any(part.data is not own for part, own in zip(self._parts, given, strict=True)):
            # The model has put back what it took out of y, such as the fit of a start.
            self.data = data.with_values(self._join([part.data.values for part in self._parts]))
        self.method = max(part.method for part in self._parts)
        self.coef_labels = self._parts[0].coef_labels
        self.exact = all(part.exact for part in self._parts)
        self.n_observed = self._join([part.n_observed for part in self._parts])
        self.n_unit = self._join([part.n_unit for part in self._parts])

    def _join(self, answers: list[Any]) -> Array:
        """Widen each answer's last axis to its group's targets, and restore their order."""
        wide = [
            np.broadcast_to(answer, (*np.shape(answer)[:-1], len(group)))
            for answer, group in zip(answers, self._groups, strict=True)
        ]
        return np.concatenate(wide, axis=-1)[..., self._order]

    def _each(self, lam: Any, parts: list[Any] | None = None) -> list[tuple[Any, Any]]:
        """Each part, or its like in `parts`, with its own targets' lams."""
        shared = np.ndim(lam) == 0 or np.shape(lam)[-1] == 1
        pairs = zip(parts or self._parts, self._groups, strict=True)
        return [(part, lam if shared else lam[..., group]) for part, group in pairs]

    def smoother(self, lam: float) -> Smoother:
        raise ValueError("the targets have different gaps, so no one smoother serves them all")

    def lam_with_df(self, df: float) -> Any:
        lams = [part.lam_with_df(df) for part in self._parts]
        return None if any(lam is None for lam in lams) else self._join(lams)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return Terms.merged([part.terms(own, needs) for part, own in self._each(lams)], self._join)

    def profile(self, needs: Collection[str]) -> Profile:
        return _SplitProfile(self, [part.profile(needs) for part in self._parts])

    def after(self, profile: "_SplitProfile") -> Problem:
        pairs = zip(self._parts, profile.parts, strict=True)
        return self.changed(_parts=[part.after(own) for part, own in pairs])

    def near_zero(self) -> float:
        return min(part.near_zero() for part in self._parts)

    def steps_to_decompose(self) -> float | None:
        steps = [part.steps_to_decompose() for part in self._parts if not part.exact]
        return None if None in steps else sum(filter(None, steps)) + _LEAST_STEPS * len(steps)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        starts = (None if start is None else start.targets(group) for group in self._groups)
        return self._merged([part.solve(own, next(starts)) for part, own in self._each(lam)])

    def solve_path(self, lams: Array) -> list[Solution]:
        paths = [part.solve_path(lams) for part in self._parts]
        return [self._merged(list(row)) for row in zip(*paths, strict=True)]

    def _merged(self, solutions: list[Solution]) -> Solution:
        if any(solution.fitted is None for solution in solutions):
            solutions = [replace(solution, fitted=None) for solution in solutions]
        return Solution.merge(solutions, self._groups)

    def fitted(self, solution: Solution) -> Array:
        if solution.fitted is not None:
            return solution.fitted
        pairs = zip(self._parts, self._groups, strict=True)
        return self._join([part.fitted(solution.targets(group)) for part, group in pairs])

    def df(self, lam: float | Array) -> Estimate:
        return self._joined_df([part.df(own) for part, own in self._each(lam)])

    def df_path(self, lams: Array) -> Estimate:
        paths = (part.df_path(lams) for part in self._parts)
        return self._joined_df([p.rearranged(lambda v: v.reshape(len(lams), -1)) for p in paths])

    def _joined_df(self, parts: list[Estimate]) -> Estimate:
        value, stderr = self._join([p.value for p in parts]), self._join([p.stderr for p in parts])
        low, high = (self._join([p.interval[end] for p in parts]) for end in (0, 1))
        costliest = max(parts, key=lambda part: part.n_probes)
        return replace(costliest, value=value, stderr=stderr, interval=(low, high))

    def variance(self, lam: float | Array) -> Array:
        return self._join([part.variance(own) for part, own in self._each(lam)])

    def coef_variance(self, lam: float | Array) -> Array:
        return self._join([part.coef_variance(own) for part, own in self._each(lam)])

    def loo_residuals(self, lam: float | Array) -> Array:
        return self._join([part.loo_residuals(own) for part, own in self._each(lam)])

    def one_sided(self, lam: float | Array) -> Array:
        return self._join([part.one_sided(own) for part, own in self._each(lam)])

    def curve(self, lam: float | Array) -> Any:
        curves = [part.curve(own) for part, own in self._each(lam)]
        return curves[0].joined(curves, self._join)

    def predict(self, lam: float | Array, solution: Solution, *args: Any, **options: Any) -> Array:
        pairs = zip(self._each(lam), self._groups, strict=True)
        return self._join(
            [part.predict(own, solution.targets(g), *args, **options) for (part, own), g in pairs]
        )

    def prediction_variance(self, lam: float | Array, *args: Any, **options: Any) -> Array:
        each = self._each(lam)
        return self._join([part.prediction_variance(own, *args, **options) for part, own in each])


@dataclass(frozen=True)
class _SplitProfile(Profile):
    problem: SplitProblem
    parts: list[Profile]

    def span(self) -> Span:
        spans = [part.span() for part in self.parts]
        if members := [span.members for span in spans if span.members is not None]:
            return replace(spans[0], members=np.unique(np.concatenate(members))[::-1])
        # A part that can be solved at its limits can be asked about any lam.
        is_open = self.problem.exact and all((s.below, s.above) == (0, np.inf) for s in spans)
        ends = [span.whole for span in spans if span.whole]
        return replace(
            spans[0],
            whole=(max(end[0] for end in ends), min(end[1] for end in ends)) if ends else None,
            low=(min if is_open else max)(span.low for span in spans),
            high=(max if is_open else min)(span.high for span in spans),
            below=max(span.below for span in spans),
            above=min(span.above for span in spans),
        )

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        each = self.problem._each(lams, self.parts)
        return Terms.merged([part.terms(own, needs) for part, own in each], self.problem._join)

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        each = self.problem._each(near, self.parts)
        return Terms.merged([p.bounds(lams, own, needs) for p, own in each], self.problem._join)

    def _with(self, better: list[Profile | None]) -> Profile | None:
        parts = [new or old for new, old in zip(better, self.parts, strict=True)]
        return replace(self, parts=parts) if any(better) else None

    def refined(self, near: Array, needs: Collection[str]) -> Profile | None:
        each = self.problem._each(near, self.parts)
        return self._with([part.refined(own, needs) for part, own in each])

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Profile | None:
        each = self.problem._each(near, self.parts)
        return self._with([part.explored(doubtful, own, needs) for part, own in each])
