"""The problems of sharp principal component regression, whose choices are whole numbers."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, score, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.quadrature_profile import Runs
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import RIDGE, SHARP
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.leading import TIE, Cut
from mfshrink.linalg.measure import Measure
from mfshrink.probing.probes import Probes
from mfshrink.structures.design.components import (
    Components,
    ComponentsSmoother,
    component_limit,
    count_above,
)
from mfshrink.structures.design.krylov_problem import KrylovProblem
from mfshrink.structures.design.problem import DecomposedProblem, RegressionProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge_problem import RidgeProblem

_FIRST_SEARCH = 32
# For the bounds on the rest: probes, Lanczos steps, decades between looks, and rounding in y'y.
_PROBES, _MOST_DEGREE, _STEP, _CANCELLED = 16, 1000, 0.1, 1e-11


def _cuts(mu: Array, following: float) -> Array:
    """The lam that keeps 0, 1, 2, ... of these eigenvalues; NaN inside a tie."""
    below = np.append(mu, following)[1:]
    return np.append(np.inf, np.where(below < (1 - TIE) * mu, np.sqrt(below) * np.sqrt(mu), np.nan))


class _Counting(RegressionProblem):
    """What does not depend on how the components are found."""

    def cuts(self, count: int) -> Array:
        """`_cuts`, up to at least that many components if X has them."""
        raise NotImplementedError

    def lam_keeping(self, count: int) -> float:
        """A lam between the last eigenvalue kept and the first one dropped."""
        cuts = self.cuts(count)
        if count >= len(cuts):
            raise ValueError(
                f"X has only {len(cuts) - 1} components, so n_components (or df less the "
                f"intercept) cannot be {count}"
            )
        if np.isnan(cuts[count]):
            raise ValueError(
                f"components {count} and {count + 1} of X have the same eigenvalue, so keeping "
                f"{count} is not defined: change n_components or df"
            )
        return float(cuts[count])

    def lam_with_df(self, df: float) -> float:
        least = int(self.regression.intercept)
        if not df.is_integer() or df < least:
            raise ValueError(
                f"df must be a whole number, at least {least}, for a sharp cut, not {df:g}; "
                "with degree= it can be any number"
            )
        return self.lam_keeping(int(df) - least)

    def _members(self, count: int, needs: Collection[str]) -> Span:
        if "log_det" in needs:
            raise ValueError(
                "criterion='reml' is infinite for a sharp cut: use another, or degree="
            )
        cuts = self.cuts(count)
        return Span(0.0, np.inf, members=cuts[~np.isnan(cuts)])


class AllComponentsProblem(_Counting, DecomposedProblem):
    """From a full decomposition."""

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(regression, SHARP, data, settings)

    def cuts(self, count: int) -> Array:
        return _cuts(self.basis.nodes(), 0.0)

    def near_zero(self) -> float:
        return self.basis.extremes[0] / 2

    def profile(self, needs: Collection[str]) -> Profile:
        return ExactProfile(self._members(len(self.basis.costs), needs), self._terms)


class LeadingComponentsProblem(_Counting):
    """From as few components as each question needs."""

    method = "iterative: block Lanczos"

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.regression, self.limit = regression, component_limit(regression)
        self.n_observed, self.n_unit = regression.n_observed, int(regression.intercept)
        self._found: Components | None = None
        self._all: AllComponentsProblem | None = None

    def _decomposed(self, wanted: str) -> AllComponentsProblem:
        if (direct := self.regression.direct) is None:
            raise ValueError(
                f"{wanted}, and a sharp cut of a design this large keeps at most {self.limit}: "
                "keep fewer, or give degree= for a soft cut that keeps any number"
            )
        self._all = self._all or AllComponentsProblem(direct, self.data, self.settings)
        return self._all

    def _find(self, cut: Cut, expected: int) -> Components:
        # Only the very same question reuses an answer, so that no result depends on earlier calls.
        question = cut, expected, self.settings.rtol, self.settings.max_iter
        asked, found = self.regression.memo.get("components", (None, None))
        self._found = found = (
            found if asked == question else Components.find(self.regression, *question)
        )
        self.regression.memo["components"] = question, found
        return found

    def cuts(self, count: int) -> Array:
        if self._all or count > self.limit:
            return self._decomposed(f"{count} components are wanted").cuts(count)
        if not count:
            return np.array([np.inf])
        pairs = self._find(Cut(count), count).pairs
        return _cuts(pairs.values, pairs.next_value)

    def _source(self, lam: float) -> Components | Problem:
        """Components that suffice at this lam, or a problem that needs none."""
        if self._all:
            return self._all
        if self._found and self._found.report(lam).converged:
            return self._found
        if lam in (0, np.inf):
            return RidgeProblem(self.regression, self.data, self.settings)
        if self._found and self._found.pairs.steps >= self._found.max_steps:
            return self._found
        least, likely = count_above(self.regression, lam)
        if least < 1.5 * self.limit:
            found = self._find(Cut(self.limit, lam), int(min(likely, 2 * least, self.limit)))
            if len(found.pairs.values) < self.limit or found.pairs.next_bound <= lam:
                return found
        return self._decomposed(f"lam={lam:g} keeps over {max(least, self.limit):.0f} components")

    def _problem(self, lam: float) -> Problem:
        source = self._source(lam)
        if isinstance(source, Problem):
            return source
        return AllComponentsProblem(source.regression, self.data, self.settings)

    def smoother(self, lam: float) -> Smoother:
        source = self._source(lam)
        if isinstance(source, Problem):
            return source.smoother(lam)
        return ComponentsSmoother(source, lam)

    def solve_path(self, lams: Array) -> list[Solution]:
        solutions = {lam: self.solve(lam) for lam in np.unique(lams)}  # the first finds them all
        return [solutions[lam] for lam in lams]

    def profile(self, needs: Collection[str]) -> "_ComponentsProfile":
        return self.looking_at(min(_FIRST_SEARCH, self.limit) or 1, needs)

    def looking_at(self, count: int, needs: Collection[str]) -> "_ComponentsProfile":
        """The profile of the fits with up to so many components."""
        problem = self.changed()
        span = problem._members(count, needs)
        if problem._all:
            return _ComponentsProfile(problem, problem._all, span, count)
        found = problem._found
        assert found is not None
        if len(found.pairs.values) >= count:
            ends = self.regression.pencil.floor_lam, float(found.pairs.values[0])
            span = replace(span, step=_STEP, whole=ends)
        exact = AllComponentsProblem(found.regression, self.data, self.settings)
        return _ComponentsProfile(problem, exact, span, count)

    def after(self, profile: "_ComponentsProfile") -> Problem:
        return profile.problem

    def near_zero(self) -> float:
        return self.regression.pencil.floor_lam

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if lams.shape[1] > 1:
            return self.terms(lams.reshape(-1, 1), needs).per_target(lams.shape)
        parts = {lam: self._problem(lam).terms(np.array([[lam]]), needs) for lam in np.unique(lams)}
        return Terms.join([parts[lam] for lam in lams[:, 0]], 0)


@dataclass(frozen=True)
class _ComponentsProfile(Profile):
    """Exact terms for the first `count` components, and bounds for the rest from Lanczos `runs`."""

    problem: LeadingComponentsProblem
    exact: AllComponentsProblem
    range: Span
    count: int
    runs: Runs | None = None
    least_rss: Array | None = None

    def span(self) -> Span:
        return self.range

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self.exact._terms(lams, needs)

    def refined(self, near: Array, needs: Collection[str]) -> Profile | None:
        """Look at more components until the best count is in the first half of them."""
        kept = np.count_nonzero(self.exact.basis.nodes() > near.min())
        return self._further(near, needs) if self.range.whole and 2 * kept > self.count else None

    def _further(self, near: Array, needs: Collection[str]) -> Profile:
        problem, limit = self.problem, self.problem.limit
        if self.count >= limit and problem.regression.direct is None:
            raise ConvergenceError(
                f"the criterion could be lowest beyond the limit of {limit} components: give "
                "n_components, or degree= for a soft cut",
                near,
            )
        count = limit + 1 if self.count >= limit else min(4 * self.count, limit)
        return replace(problem.looking_at(count, needs), runs=self.runs, least_rss=self.least_rss)

    @cached_property
    def _smooth(self) -> KrylovProblem:
        problem = self.problem
        return KrylovProblem(problem.regression, RIDGE, problem.data, problem.settings)

    @cached_property
    def _runs(self) -> Runs:
        if self.runs is not None:
            return self.runs
        view, probes = (
            self._smooth.view(None),
            Probes(self.problem.settings.probing.seed, 0, _PROBES),
        )
        return Runs(view, probes.signs(len(view.sources)), self.problem.n_observed).deeper()

    def _enclosure(self, lams: Array, side: int) -> Terms:
        """The most hopeful terms (side 1), or the least (-1), that the Gauss rules allow.

        The mass of a measure below a node lies between the sums of the weights that do and do not
        include that node (Chebyshev, Markov and Stieltjes).
        """
        runs, n = self._runs, self.problem.n_observed
        signal, (modes, unreached) = runs.signal.shifted(side), runs.each_mode()
        whole = runs.whole((Measure.mean([modes.shifted(-side)]), unreached))
        terms = spectral_terms(SHARP, signal, whole, lams[:, None], ["rss", "df"])
        error = 3 * np.sqrt(2 * np.minimum(terms.df, terms.residual_df).clip(0) / _PROBES)
        left, totals = terms.residual_df + side * error, runs.view.totals
        rss = terms.rss - (0 if totals is None else side * _CANCELLED * totals)
        return Terms(
            np.maximum(rss, 0 if self.least_rss is None else self.least_rss), n - left, left
        )

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        terms, n, values = (
            self._enclosure(lams, 1),
            self.problem.n_observed,
            self.exact.basis.nodes(),
        )
        left = np.minimum(terms.residual_df, n - self.problem.n_unit - len(values))
        rss = np.where(lams[:, None] >= values[-1], np.inf, terms.rss)
        return Terms(rss, n - left, left, press=rss * (n / left) ** 2)

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Profile | None:
        if not doubtful.size:
            return None
        runs, n = self._runs, self.problem.n_observed
        if self.least_rss is None and (least := self._smooth.least_rss(doubtful[-1])) is not None:
            return replace(self, runs=runs, least_rss=least)
        best = score("gcv", self.terms(near[None], ["rss", "df"]), n, 0)
        is_beaten = (score("gcv", self._enclosure(doubtful, -1), n, 0) < best).any()
        if is_beaten or runs.degree > min(len(runs.view.sources) / 4, _MOST_DEGREE):
            return replace(self, runs=runs)._further(near, needs)
        return replace(self, runs=runs.deeper().deeper().deeper())
