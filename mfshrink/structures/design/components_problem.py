"""The problems of sharp principal component regression, whose choices are whole numbers."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, score, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.engines.quadrature_profile import Runs
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import RIDGE, SHARP
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.leading import TIE, Cut
from mfshrink.linalg.measure import Measure
from mfshrink.models.ridge import RidgeProblem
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

    def _span(self, count: int) -> Span:
        cuts = self.cuts(count)
        return Span(0.0, np.inf, members=cuts[~np.isnan(cuts)])

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        if "log_det" in needs:
            raise ValueError(
                "criterion='reml' is infinite for a sharp cut: use another, or degree="
            )
        return False


class AllComponentsProblem(_Counting, DecomposedProblem):
    """From a full decomposition."""

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(regression, SHARP, data, settings)

    def cuts(self, count: int) -> Array:
        return _cuts(self.mu, 0.0)

    def span(self) -> Span:
        return self._span(len(self.mu))


class LeadingComponentsProblem(_Counting):
    """From as few components as each question needs. `latest` is the model's memory of them."""

    method = "iterative: block Lanczos"

    def __init__(
        self, regression: Regression, data: Data, settings: Settings, latest: list[tuple]
    ) -> None:
        super().__init__(data, settings)
        self.regression, self._latest = regression, latest
        self.n_observed, self.n_unit = regression.n_observed, int(regression.intercept)
        self._limit = component_limit(regression)
        self._searched = min(_FIRST_SEARCH, self._limit) or 1
        self._found: Components | None = None
        self._all: AllComponentsProblem | None = None
        self._runs: Runs | None = None
        self._least_rss: Any = 0.0

    def _decomposed(self, wanted: str) -> AllComponentsProblem:
        if (direct := self.regression.direct) is None:
            raise ValueError(
                f"{wanted}, and a sharp cut of a design this large keeps at most {self._limit}: "
                "keep fewer, or give degree= for a soft cut that keeps any number"
            )
        self._all = self._all or AllComponentsProblem(direct, self.data, self.settings)
        return self._all

    def _find(self, cut: Cut, expected: int) -> Components:
        # Only the very same question reuses an answer, so that no result depends on earlier calls.
        question = cut, expected, self.settings.rtol, self.settings.max_iter
        known = [answer for asked, answer in self._latest if asked == question]
        self._found = found = known[0] if known else Components.find(self.regression, *question)
        self._latest[:] = [(question, found)]
        return found

    def cuts(self, count: int) -> Array:
        if self._all or count > self._limit:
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
        if least < 1.5 * self._limit:
            found = self._find(Cut(self._limit, lam), int(min(likely, 2 * least, self._limit)))
            if len(found.pairs.values) < self._limit or found.pairs.next_bound <= lam:
                return found
        return self._decomposed(f"lam={lam:g} keeps over {max(least, self._limit):.0f} components")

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

    def span(self) -> Span:
        span, pencil = self._span(self._searched), self.regression.pencil
        if self._sees_all or not self._found:
            return span
        return replace(span, step=_STEP, whole=(pencil.floor_lam, self._found.pairs.values[0]))

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if self._all or not self._found:
            return self.final_terms(lams, needs)
        exact = AllComponentsProblem(self._found.regression, self.data, self.settings)
        return exact.terms(lams, needs)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if lams.shape[1] > 1:
            each = self.final_terms(lams.reshape(-1, 1), needs)
            return each.per_target(lams.shape)
        parts = {
            lam: self._problem(lam).final_terms(np.array([[lam]]), needs) for lam in np.unique(lams)
        }
        return Terms.join([parts[lam] for lam in lams[:, 0]], 0)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        """Look at more components until the best count is in the first half of them."""
        super().refine(lams, needs)
        if self._sees_all or not self._found:
            return False
        kept = np.count_nonzero(self._found.pairs.values > lams.min())
        return bool(2 * kept > self._searched) and self._look_further(lams)

    @property
    def _sees_all(self) -> bool:
        return bool(self._all or (self._found and len(self._found.pairs.values) < self._searched))

    def _look_further(self, lams: Array) -> bool:
        if self._searched >= self._limit and self.regression.direct is None:
            raise ConvergenceError(
                f"the criterion could be lowest beyond the limit of {self._limit} components: give "
                "n_components, or degree= for a soft cut",
                lams,
            )
        is_last = self._searched >= self._limit
        self._searched = self._limit + 1 if is_last else min(4 * self._searched, self._limit)
        return True

    @cached_property
    def _smooth(self) -> KrylovProblem:
        return KrylovProblem(self.regression, RIDGE, self.data, self.settings)

    def _gauss_rules(self) -> Runs:
        if self._runs is None:
            signs = Probes(self.settings.probing.seed, 0, _PROBES).signs(
                self.regression.pencil.size
            )
            self._runs = Runs(self._smooth.view(None), signs, self.n_observed).deeper()
        return self._runs

    def _enclosure(self, lams: Array, side: int) -> Terms:
        """The most hopeful terms (side 1), or the least (-1), that the Gauss rules allow.

        The mass of a measure below a node lies between the sums of the weights that do and do not
        include that node (Chebyshev, Markov and Stieltjes).
        """
        runs, n = self._gauss_rules(), self.n_observed
        signal, (modes, unreached) = runs.signal.shifted(side), runs.each_mode()
        whole = runs.whole((Measure.mean([modes.shifted(-side)]), unreached))
        terms = spectral_terms(SHARP, signal, whole, lams[:, None], ["rss", "df"])
        error = 3 * np.sqrt(2 * np.minimum(terms.df, terms.residual_df).clip(0) / _PROBES)
        left = terms.residual_df + side * error
        rss = terms.rss - side * _CANCELLED * (
            runs.view.totals if runs.view.totals is not None else 0
        )
        return Terms(np.maximum(rss, self._least_rss), n - left, left)

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        assert self._found is not None
        terms, values = self._enclosure(lams, 1), self._found.pairs.values
        left = np.minimum(terms.residual_df, self.n_observed - self.n_unit - len(values))
        rss = np.where(lams[:, None] > self._found.pairs.next_value, np.inf, terms.rss)
        return Terms(rss, self.n_observed - left, left, press=rss * (self.n_observed / left) ** 2)

    def explore(self, doubtful: Array, near: Array, needs: Collection[str]) -> bool:
        if not doubtful.size:
            return False
        runs, n = self._gauss_rules(), self.n_observed
        if (
            not np.ndim(self._least_rss)
            and (least := self._smooth.least_rss(doubtful[-1])) is not None
        ):
            self._least_rss = least
            return True
        best = score("gcv", self.terms(near[None], ["rss", "df"]), n, 0)
        is_beaten = (score("gcv", self._enclosure(doubtful, -1), n, 0) < best).any()
        if is_beaten or runs.degree > min(runs.view.sources.shape[0] / 4, _MOST_DEGREE):
            return self._look_further(near)
        self._runs = runs.deeper().deeper().deeper()
        return True
