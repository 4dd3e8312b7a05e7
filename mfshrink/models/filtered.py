"""Regressions whose smoother is any smooth filter of the design's eigenvalues."""

from collections.abc import Collection
from copy import copy
from functools import partial

import numpy as np

from mfshrink._arrays import column_products
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.models.base import Model
from mfshrink.models.criteria import is_for_df
from mfshrink.models.data import Data
from mfshrink.models.measured import MeasuredProblem, View, scan_step
from mfshrink.models.overlooked import overlooked_scale
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.models.regression import DecomposedProblem, RegressionModel, RegressionProblem
from mfshrink.probing.loop import Sampler
from mfshrink.probing.quadrature import QuadratureSampler
from mfshrink.probing.routes import SpectralForm, TraceRequest
from mfshrink.smoothers.base import Solution
from mfshrink.smoothers.filters import RIDGE, Filter, transition
from mfshrink.smoothers.krylov import (
    DesignGram,
    KrylovSmoother,
    gram_serves,
    gram_solutions,
    kept_share,
)
from mfshrink.smoothers.regression import Regression
from mfshrink.smoothers.ridge import RidgeSmoother


class FilteredModel(RegressionModel):
    """A regression and a filter."""

    def __init__(self, regression: Regression, shrink: Filter) -> None:
        super().__init__(regression)
        self.filter = shrink

    def _bind(self, data: Data, settings: Settings) -> Problem:
        regression = self._regression_for(data, settings)
        if not regression.is_small and not gram_serves(
            regression, RIDGE, regression.pencil.typical_lam
        ):
            regression = regression.exactly  # each product would take dozens of solves
        kind = ExactProblem if regression.is_small else KrylovProblem
        return kind(regression, self.filter, data, settings)

    def _for_leave_one_out(self) -> Model:
        model = copy(self)
        model.regression = self.regression.exactly
        return self if model.regression is self.regression else model


class ExactProblem(DecomposedProblem):
    """Searches just the range of lam over which this filter changes the fit."""

    def span(self) -> Span:
        finite = self.mu[np.isfinite(self.mu)]
        if not finite.size:
            return super().span()
        low, high = transition(self.filter, 1e-12)
        return Span(finite[-1] / high, finite[0] / low, step=scan_step(self.filter))


class KrylovProblem(RegressionProblem, MeasuredProblem):
    """A filter of a large design."""

    _latest: tuple[Array, Solution] | None = None  # a search ends with the fit it chose

    def __init__(
        self, regression: Regression, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        super().__init__(regression.pencil, regression.weights, shrink, data, settings)
        self.regression = regression

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.regression.intercept + self.pencil.n_unit

    def smoother(self, lam: float) -> KrylovSmoother:  # type: ignore[override]
        settings = self.settings
        return KrylovSmoother(self.regression, self.filter, lam, settings.rtol, settings.max_iter)

    def _ridge_lam(self, lam: float) -> float | None:
        return None if gram_serves(self.regression, self.filter, lam) else super()._ridge_lam(lam)

    def _view(self, ridge_lam: float | None) -> View:
        regression, pencil, whitened = self.regression, self.pencil, self.searched()
        removed = int(regression.intercept)
        if ridge_lam is not None:
            ridge = RidgeSmoother(regression, ridge_lam, 1e-6, self.settings.max_iter)

            def apply(block: Array) -> Array:
                standard, report = ridge.coefficients(regression.centre(block))
                return report.require(regression.design.apply(standard))

            return View(apply, ridge_lam, whitened, regression.centre, None, removed)
        if pencil.data_is_source:
            return View(pencil.gram, None, whitened, regression.centre, None, removed)
        totals = column_products(whitened, whitened)
        return View(pencil.gram, None, pencil.gather(whitened), np.asarray, totals, removed)

    def solve(self, lam: float | Array) -> Solution:  # type: ignore[override]
        question, latest = np.append(lam, self.settings.rtol), self._latest
        if latest is None or not np.array_equal(latest[0], question):
            self._latest = latest = question, super().solve(lam)
        return latest[1]

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        if super().refine(lams, needs):
            return True
        if is_for_df(needs) or self._low <= self._least:
            return False

        def residuals() -> Array:
            fitted = self.fitted(self.solve(lams if lams.size > 1 else float(lams[0])))
            return self.regression.whiten(self.data.filled - fitted)[0]

        cut = transition(self.filter, 0.5)[0]
        if (scale := overlooked_scale(self.regression, cut * self._low, residuals)) is not None:
            self._low = max(scale / cut, self._least)
        return scale is not None

    def _by_gram(self, lams: Array) -> Array:
        return np.array([gram_serves(self.regression, self.filter, lam) for lam in lams])

    def solve_path(self, lams: Array) -> list[Solution]:
        shared, pencil, settings = self._by_gram(lams), self.pencil, self.settings
        if not shared.any():
            return super().solve_path(lams)
        sources = pencil.response_source(self.whitened())
        solutions, report = gram_solutions(
            self.regression, self.filter, lams[shared], sources, settings.rtol, settings.max_iter
        )
        if not report.converged and settings.max_iter is None:
            return super().solve_path(lams)
        rows = (
            self.regression.solution(pencil.coefficients(solution), self.centred[1], report)
            for solution in solutions
        )
        return [next(rows) if s else self.solve(lam) for lam, s in zip(lams, shared, strict=True)]

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        gram = DesignGram(self.regression)
        filters = [partial(kept_share, self.filter, lam) for lam in lams]
        form = SpectralForm(gram, None, self.n_unit)
        return QuadratureSampler(self.smoother(lams[0]), form, filters, gram.top, request)

    def df_path(self, lams: Array) -> Estimate:
        shared = self._by_gram(lams)
        return super().df_path(lams) if shared.sum() < 2 else self._df_together(lams, shared)
