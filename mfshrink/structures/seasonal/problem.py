"""A seasonal model bound to its data."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.problem import Problem, Settings, group_columns
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Solution
from mfshrink.estimate import Estimate
from mfshrink.structures.seasonal.choice import choose, sampled
from mfshrink.structures.seasonal.curve import SeasonalCurve
from mfshrink.structures.seasonal.filtering import each_series
from mfshrink.structures.seasonal.group import Group
from mfshrink.structures.seasonal.lattice import Lattice
from mfshrink.structures.seasonal.smoother import SeasonalSmoother
from mfshrink.structures.seasonal.sources import Sources
from mfshrink.structures.seasonal.states import States
from mfshrink.structures.seasonal.system import System
from mfshrink.structures.series.curves import read_new

_LEAST_LAM = 1e-12


class SeasonalProblem(Problem):
    """Its `lam` divides all the variances but the shapes'. Blocks have a column for each target.

    Attributes
    ----------
    variances, growth
        With a last axis of length 1, or else over the targets.
    """

    method, n_unit = "direct: Kalman filter", 2

    def __init__(
        self,
        sources: Sources,
        lattice: Lattice,
        weights: Array | None,
        data: Data,
        settings: Settings,
    ) -> None:
        super().__init__(data, settings)
        self.sources, self.lattice = sources, lattice
        self.variances, self.growth = sources.plain[:, None], np.zeros(1)
        weights = np.ones((len(data.values), 1)) if weights is None else weights
        if data.observed is not None:
            weights = weights * data.observed
        self._weights = lattice.spread(weights.T)
        counts = np.count_nonzero(weights, axis=0)
        self.n_observed = int(counts[0]) if len(counts) == 1 else counts

    def _rows(self, targets: Array) -> tuple[Array, Array]:
        """The values of some targets, and their weights, on all the steps."""
        y = self.data.values.T
        y = self.lattice.spread(y if len(targets) == len(y) else y[targets])
        weights = self._weights if len(self._weights) == 1 else self._weights[targets]
        return y, np.broadcast_to(weights, y.shape)

    def chosen(self, given: Array, growth: Array, per_target: bool) -> "SeasonalProblem":
        """With the `given` variances and growth, and those that suit the data in place of NaN."""
        count = self.data.n_targets
        if np.isnan(given).any():
            is_apart = per_target or given.shape[1] > 1 or len(growth) > 1
            groups = (
                np.arange(count)[:, None] if is_apart else [sampled(count, self.lattice.length)]
            )

            def chosen_for(i: int) -> tuple[Array, float]:
                own = given[:, i % given.shape[1]], growth[i % len(growth)]
                return choose(self.sources, *self._rows(groups[i]), *own)

            found = each_series(chosen_for, range(len(groups)), self.lattice.length)
            given, growth = (np.stack(column, axis=-1) for column in zip(*found, strict=True))
        return replaced(self, variances=given, growth=np.nan_to_num(growth))

    def at(self, lam: float | Array) -> "SeasonalProblem":
        """The problem whose lam of 1 is this one's `lam`."""
        if np.all(lam == 1):
            return self
        variances = self.variances / np.maximum(np.ravel(lam), _LEAST_LAM)
        variances[self.sources.shapes] = self.variances[self.sources.shapes]
        return replaced(self, variances=variances)

    def _systems(self) -> list[tuple[Array, System]]:
        count, states, found = self.data.n_targets, {}, []
        blocks = self._weights.T, self.variances, self.growth[None]
        own = [block for block in blocks if block.shape[1] > 1]
        groups = group_columns(np.vstack(own)) if own else [np.arange(count)]
        for targets in groups:
            weights, variances, [growth] = (b[:, targets[0] % b.shape[1]] for b in blocks)
            if (key := (variances > 0).tobytes()) not in states:
                states[key] = States(self.sources, variances > 0)
            found.append(
                (
                    targets,
                    System(
                        states[key], variances, np.ascontiguousarray(weights), growth, len(groups)
                    ),
                )
            )
        return found

    @cached_property
    def groups(self) -> list[Group]:
        def fitted(pair: tuple[Array, System]) -> Group:
            return Group(*pair, pair[1].smooth(self._rows(pair[0])[0]))

        return each_series(fitted, self._systems(), self.lattice.length)

    def by_target(self, answer: Callable[[Group], Any]) -> Array:
        """The groups' answers, with their first axis, over its targets or of length 1, put last."""
        answers = each_series(lambda own: np.asarray(answer(own)), self.groups, self.lattice.length)
        if len(answers) == 1:
            return np.moveaxis(answers[0], 0, -1)
        joined = np.empty((self.data.n_targets, *answers[0].shape[1:]))
        for group, own in zip(self.groups, answers, strict=True):
            joined[group.targets] = own
        return np.moveaxis(joined, 0, -1)

    def by_row(self, answer: Callable[[Group], Array]) -> Array:
        """The same for answers at every step, as a block with a row for each of y's."""
        return self.by_target(lambda group: np.atleast_2d(self.lattice.gathered(answer(group))))

    def smoother(self, lam: float) -> SeasonalSmoother:
        problem = self.at(lam)
        known = vars(problem).get("groups")
        systems = [group.system for group in known] if known else [s for _, s in problem._systems()]
        if len(systems) > 1:
            raise ValueError("the targets differ in their gaps or lams, so they share no smoother")
        return SeasonalSmoother(systems[0], self.lattice, lam)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        return Solution(self.at(lam).by_row(lambda group: group.fitted))

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        formulas: dict[str, Callable[[Group], Any]] = {
            "rss": Group.rss,
            "df": lambda group: [group.system.df],
            "penalised_rss": lambda group: group.smoothed.squares.sum(axis=1),
            "log_det": lambda group: [group.system.log_det],
            "press": lambda group: group.held_out() ** 2 @ group.system.weights,
        }
        rows = [[own.by_target(formulas[name]) for name in needs] for own in map(self.at, lams)]
        return Terms(**dict(zip(needs, map(np.array, zip(*rows, strict=True)), strict=True)))

    def profile(self, needs: Collection[str]) -> Profile:
        unit = self._weights.max()
        return ExactProfile(Span(1e-6 * unit, 1e6 * unit * self.lattice.length**4), self.terms)

    def df(self, lam: float | Array) -> Estimate:
        values = self.terms(np.reshape(lam, (1, -1)), ["df"]).df[0]
        return Estimate.exact(values if len(values) > 1 else values[0])

    def variance(self, lam: float | Array) -> Array:
        return self.at(lam).by_row(Group.variance)

    def loo_residuals(self, lam: float | Array) -> Array:
        found = self.at(lam).by_row(lambda group: group.held_out() * group.system.scale)
        plain = self.data.values - self.fitted(self.solve(lam))
        return np.where(self.lattice.gathered(self._weights).T > 0, found, plain)

    def curve(self, lam: float | Array) -> SeasonalCurve:
        problem, lattice = self.at(lam), self.lattice
        pairs = States(self.sources, problem.variances.sum(axis=1) > 0).pairs

        def states(group: Group) -> Array:
            own, found = group.system.states.pairs, np.zeros((len(group.targets), len(pairs), 2))
            found[:, pairs.searchsorted(own)] = group.smoothed.states[:, : 2 * len(own)].reshape(
                -1, len(own), 2
            )
            return found

        return SeasonalCurve(
            lattice.first,
            lattice.step,
            lattice.jitter,
            self.sources.motions[:, pairs],
            problem.by_target(lambda group: group.fitted),
            problem.by_target(lambda group: group.smoothed.line),
            problem.by_target(states),
            self.growth * np.ones(self.data.n_targets),
            abscissa=lattice.abscissa,
        )

    def prediction_variance(self, lam: float | Array, new: Any, deriv: int = 0, **_: Any) -> Array:
        if deriv:
            raise ValueError("a seasonal fit has no standard errors of derivatives")
        places = self.curve(lam).places(read_new(self.lattice.abscissa, new))
        ahead = max(int(places.max(initial=0)) + 2 - self.lattice.length, 0)

        def between(group: Group) -> Array:
            every = np.hstack([group.variance(), group.variance_ahead(ahead, False)])
            return np.array([np.interp(places, np.arange(len(row)), row) for row in every])

        return self.at(lam).by_target(between)
