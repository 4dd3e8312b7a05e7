"""Regressions whose smoother is any smooth filter of the design's eigenvalues."""

from functools import partial

import numpy as np

from mfshrink._arrays import column_products
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.filtered import FilterProblem
from mfshrink.engines.problem import Settings
from mfshrink.engines.quadrature_runs import SpectralTransform
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.estimate import Estimate
from mfshrink.linalg.cg import Iterate, approximate, ratio_or_zero
from mfshrink.probing.loop import Sampler
from mfshrink.probing.quadrature import QuadratureSampler
from mfshrink.probing.routes import SpectralForm, TraceRequest
from mfshrink.structures.design.krylov import (
    DesignGram,
    KrylovSmoother,
    gram_serves,
    kept_share,
)
from mfshrink.structures.design.pencils import GramPencil
from mfshrink.structures.design.problem import RegressionProblem
from mfshrink.structures.design.regression import Regression

_PRODUCT_RTOL, _HIDDEN = 1e-5, 1e-6  # the second is the share of a proven bound that is believed


class KrylovProblem(RegressionProblem, FilterProblem):
    """A filter of a large design."""

    def __init__(
        self, regression: Regression, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        super().__init__(regression.pencil, regression.weights, shrink, data, settings)
        self.regression, self.n_removed = regression, int(regression.intercept)

    def smoother(self, lam: float) -> KrylovSmoother:
        settings = self.settings
        return KrylovSmoother(self.regression, self.filter, lam, settings.rtol, settings.max_iter)

    def gram_serves(self, lam: float) -> bool:
        return gram_serves(self.regression, self.filter, lam)

    def view(self, ridge_lam: float | None) -> SpectralTransform:
        regression, pencil, whitened = self.regression, self.pencil, self.whitened()
        removed = self.n_removed
        if ridge_lam is not None:
            apply = partial(self._ridge_product, ridge_lam)
            residuals = self.ridge_residuals(ridge_lam)
            return SpectralTransform(apply, ridge_lam, residuals, regression.centre, None, removed)
        if pencil.is_dual:
            return SpectralTransform(pencil.gram, None, whitened, regression.centre, None, removed)
        totals = column_products(whitened, whitened)
        return SpectralTransform(
            pencil.gram, None, pencil.rmatmat(whitened), np.asarray, totals, removed
        )

    def _ridge_product(self, lam: float, block: Array) -> Array:
        """Only fitted values are wanted, so the error is measured in those."""
        pencil, centred = self.pencil, self.regression.centre(block)

        def goal(state: Iterate) -> Array:
            error = np.maximum(state.energy_error, _HIDDEN * state.residual_square / lam)
            dropped = lam * state.form if pencil.is_dual else squares - state.form
            allowed = _PRODUCT_RTOL**2 * np.maximum(dropped, _PRODUCT_RTOL**2 * squares)
            return ratio_or_zero(lam * error if pencil.is_dual else error, allowed)

        squares, limit = column_products(centred, centred), self.settings.max_iter
        sources = pencil.response_rhs(centred)
        solution = approximate(pencil.rough_system(lam), sources, goal, max_iter=limit).solution
        return centred - lam * solution if pencil.is_dual else pencil.matmat(solution)

    def _by_gram(self, lams: Array) -> Array:
        return np.array([gram_serves(self.regression, self.filter, lam) for lam in lams])

    def solve_path(self, lams: Array) -> list[Solution]:
        shared, pencil, settings = self._by_gram(lams), self.pencil, self.settings
        if not (shared.any() and isinstance(pencil, GramPencil)):
            return super().solve_path(lams)
        sources = pencil.response_rhs(self.whitened())
        solutions, report = pencil.filtered(
            self.filter, lams[shared], sources, settings.rtol, settings.max_iter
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
