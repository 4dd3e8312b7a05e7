"""Sharp principal component regression, whose choices are whole numbers of components."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, score, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.quadrature_runs import Runs
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import RIDGE, SHARP
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.cg import DEFAULT_MAX_ITER
from mfshrink.linalg.decomposition import from_eigenpairs
from mfshrink.linalg.lanczos import gauss_rules
from mfshrink.linalg.leading import TIE, Cut, Leading, leading_pairs, most_pairs
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.parallel.threads import serial_blas
from mfshrink.probing.probes import Probes
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.krylov import KrylovProblem
from mfshrink.structures.design.problem import DecomposedProblem, RegressionProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge_problem import RidgeProblem

MAX_COMPONENTS = 1000
_COUNTING_DEGREE = 40
_FORMING_SHARE = 64

_FIRST_SEARCH = 32
# For the bounds on the rest: probes, Lanczos steps, decades between looks, and rounding in y'y.
_PROBES, _MOST_DEGREE, _STEP, _CANCELLED = 16, 1000, 0.1, 1e-11


def component_limit(regression: Regression) -> int:
    """The most components that are found without a full decomposition."""
    return min(MAX_COMPONENTS, most_pairs(regression.pencil.size))


def count_above(regression: Regression, lam: float) -> tuple[float, float]:
    """A rough lower bound on the number of eigenvalues above lam, and a rough estimate.

    The weights of a Gauss rule bracket the count (Chebyshev, Markov and Stieltjes).
    """
    pencil = regression.pencil
    rules = gauss_rules(
        pencil.gram, Probes(0, 0, 8, pencil.device).signs(pencil.size), _COUNTING_DEGREE
    )
    above = [weights[nodes > lam] for nodes, weights in rules]
    return np.mean([w[1:].sum() for w in above]), np.mean([w.sum() for w in above])


@dataclass(frozen=True)
class Components:
    """Principal components, as a `regression` whose decomposition holds them: here, all."""

    regression: Regression

    def eigenvalues(self) -> tuple[Array, float]:
        """Theirs, and the one that follows."""
        return self.regression.decomposition.eigenvalues, 0.0

    def report(self, lam: float) -> SolveReport:
        """The error of the fit at lam, relative to the fit to white noise of the same length."""
        return SolveReport()

    def may_omit(self, count: int) -> bool:
        """Whether X may have more components than the `count` that were asked for."""
        return False


@dataclass(frozen=True)
class LeadingComponents(Components):
    """Those of the largest eigenvalues, by block Lanczos."""

    pairs: Leading
    rtol: float
    max_steps: int

    @classmethod
    def find(
        cls, regression: Regression, cut: Cut, expected: int, rtol: float, max_iter: int | None
    ) -> "LeadingComponents":
        pencil, limit = regression.pencil, DEFAULT_MAX_ITER if max_iter is None else max_iter
        tolerance = rtol * _noise_share(regression, max(1, expected // 2))
        # A dense design's pencil forms its Gram matrix, which a few components do not repay.
        apply = pencil.accurate_gram if _FORMING_SHARE * expected < pencil.size else pencil.gram
        diagonal = (regression.dual if pencil.is_dual else regression).squared_norms
        with serial_blas if pencil.concurrent else nullcontext():
            pairs = leading_pairs(apply, diagonal, cut, expected, tolerance, limit, pencil.device)
        found = from_eigenpairs(
            regression.design, pairs.values, pairs.vectors.T, of_rows=pencil.is_dual
        )
        return cls(regression.truncated(found), pairs, rtol, limit)

    def eigenvalues(self) -> tuple[Array, float]:
        return self.pairs.values, self.pairs.next_value

    def may_omit(self, count: int) -> bool:
        return len(self.pairs.values) >= count

    def report(self, lam: float) -> SolveReport:
        pairs, count = self.pairs, int(np.count_nonzero(self.pairs.values > lam))
        error = pairs.angle(count) / _noise_share(self.regression, max(1, count))
        if error <= self.rtol and (count < len(pairs.values) or pairs.next_bound <= lam):
            return SolveReport(pairs.steps, error, StopReason.ESTIMATED)
        reason = StopReason.MAX_ITER if pairs.steps >= self.max_steps else StopReason.STALLED
        return SolveReport(pairs.steps, min(error, 1.0) if error > self.rtol else 1.0, reason)


def _noise_share(regression: Regression, count: int) -> float:
    """The share of the length of white noise that this many components hold."""
    return float(np.sqrt(count / regression.n_observed))


class ComponentsSmoother(DecomposedSmoother):
    """The projection on the components above lam. Its rank is exact, and its span is not."""

    def __init__(self, components: Components, lam: float) -> None:
        super().__init__(components.regression, SHARP, lam)
        self.report = components.report(lam)

    def coefficients(self, whitened: Array) -> tuple[Array, SolveReport]:
        return super().coefficients(whitened)[0], self.report


def _cuts(mu: Array, following: float) -> Array:
    """The lam that keeps 0, 1, 2, ... of these eigenvalues; NaN inside a tie."""
    below = np.append(mu, following)[1:]
    return np.append(np.inf, np.where(below < (1 - TIE) * mu, np.sqrt(below) * np.sqrt(mu), np.nan))


def _lam_keeping(count: int, cuts: Array) -> float:
    """A lam between the last eigenvalue kept and the first one dropped."""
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


def _count_with_df(df: float, regression: Regression) -> int:
    least = int(regression.intercept)
    if not df.is_integer() or df < least:
        raise ValueError(
            f"df must be a whole number, at least {least}, for a sharp cut, not {df:g}; "
            "with degree= it can be any number"
        )
    return int(df) - least


def _span_of(cuts: Array, needs: Collection[str]) -> Span:
    if "log_det" in needs:
        raise ValueError("criterion='reml' is infinite for a sharp cut: use another, or degree=")
    return Span(0.0, np.inf, members=cuts[~np.isnan(cuts)])


class AllComponentsProblem(DecomposedProblem):
    """From a full decomposition."""

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(regression, SHARP, data, settings)

    def lam_with_df(self, df: float) -> float:
        return _lam_keeping(_count_with_df(df, self.regression), _cuts(self.basis.nodes(), 0.0))

    def near_zero(self) -> float:
        return self.basis.extremes[0] / 2

    def profile(self, needs: Collection[str]) -> Profile:
        return ExactProfile(_span_of(_cuts(self.basis.nodes(), 0.0), needs), self._terms)


class LeadingComponentsProblem(RegressionProblem):
    """From as few components as each question needs.

    Those of the search, if there was one, are `_searched`. Each lam keeps the components that first
    served it, so that its fit, df and smoother agree.
    """

    method = "iterative: block Lanczos"

    def __init__(
        self,
        regression: Regression,
        data: Data,
        settings: Settings,
        searched: Components | None = None,
    ) -> None:
        super().__init__(data, settings)
        self.regression, self.limit = regression, component_limit(regression)
        self.n_observed, self.n_unit = regression.n_observed, int(regression.intercept)
        self._searched, self._by_lam = searched, dict[float, Components | None]()

    def _all(self, wanted: str) -> Components:
        if (direct := self.regression.direct) is None:
            raise ValueError(
                f"{wanted}, and a sharp cut of a design this large keeps at most {self.limit}: "
                "keep fewer, or give degree= for a soft cut that keeps any number"
            )
        return Components(direct)

    def _find(self, cut: Cut, expected: int) -> LeadingComponents:
        # Only the very same question reuses an answer, so that no result depends on earlier calls.
        question = cut, expected, self.settings.rtol, self.settings.max_iter
        asked, found = self.regression.memo.get("components", (None, None))
        if asked != question:
            found = LeadingComponents.find(self.regression, *question)
            self.regression.memo["components"] = question, found
        return found

    def _first(self, count: int) -> Components:
        if count > self.limit:
            return self._all(f"{count} components are wanted")
        return self._find(Cut(count), count)

    def _above(self, lam: float, known: Components | None) -> Components | None:
        """The `known` components if they suffice, or else others; None for a limit of lam."""
        if known and known.report(lam).converged:
            return known
        if lam in (0, np.inf):
            return None
        if known and known.report(lam).reason == StopReason.MAX_ITER:
            return known
        least, likely = count_above(self.regression, lam)
        if least < 1.5 * self.limit:
            found = self._find(Cut(self.limit, lam), int(min(likely, 2 * least, self.limit)))
            if not found.may_omit(self.limit) or found.pairs.next_bound <= lam:
                return found
        return self._all(f"lam={lam:g} keeps over {max(least, self.limit):.0f} components")

    def _serving(self, lams: float | Array) -> Components | None:
        """The components for the largest of these lams. Those of the least serve the others."""
        found = self._searched
        for lam in np.unique(lams).tolist():
            if lam not in self._by_lam:
                self._by_lam[lam] = self._above(lam, found)
            found = self._by_lam[lam]
        return found

    def _exact(self, found: Components | None) -> Problem:
        if found is None:  # at its limits, every filter is ridge
            return RidgeProblem(self.regression, self.data, self.settings)
        return AllComponentsProblem(found.regression, self.data, self.settings)

    def lam_with_df(self, df: float) -> float:
        if not (count := _count_with_df(df, self.regression)):
            return np.inf
        found = self._first(count)
        lam = _lam_keeping(count, _cuts(*found.eigenvalues()))
        self._by_lam.setdefault(lam, self._above(lam, found))
        return lam

    def smoother(self, lam: float) -> Smoother:
        found = self._serving(lam)
        return self._exact(None).smoother(lam) if found is None else ComponentsSmoother(found, lam)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        self._serving(lam)
        return super().solve(lam)

    def solve_path(self, lams: Array) -> list[Solution]:
        self._serving(lams)
        return super().solve_path(lams)

    def profile(self, needs: Collection[str]) -> "_ComponentsProfile":
        _span_of(np.zeros(0), needs)  # refuses a criterion before any work
        return self.looking_at(min(_FIRST_SEARCH, self.limit) or 1, needs)

    def looking_at(self, count: int, needs: Collection[str]) -> "_ComponentsProfile":
        """The profile of the fits with up to so many components."""
        found = self._first(count)
        values, following = found.eigenvalues()
        span = _span_of(_cuts(values, following), needs)
        if found.may_omit(count):
            span = replace(span, step=_STEP, whole=(self.near_zero(), float(values[0])))
        given = self.data, self.settings
        problem = LeadingComponentsProblem(self.regression, *given, found)
        return _ComponentsProfile(
            problem, AllComponentsProblem(found.regression, *given), span, count
        )

    def after(self, profile: "_ComponentsProfile") -> Problem:
        return profile.problem

    def near_zero(self) -> float:
        return self.regression.pencil.floor_lam

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if lams.shape[1] > 1:
            return self.terms(lams.reshape(-1, 1), needs).per_target(lams.shape)
        self._serving(lams)
        parts = {
            lam: self._exact(self._serving(lam)).terms(np.array([[lam]]), needs)
            for lam in np.unique(lams)
        }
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
