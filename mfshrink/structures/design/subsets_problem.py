"""The problem of an ensemble of regressions on subsets of the columns."""

from collections.abc import Collection

import numpy as np

from mfshrink._arrays import column_products, scale_by
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.estimate import Estimate
from mfshrink.structures.design.problem import LinearProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.subsets import Members, SubsetsSmoother


class SubsetsProblem(LinearProblem):
    """Every member is decomposed, so df is exact."""

    method = "direct: a decomposition of each member"

    def __init__(
        self, regression: Regression, members: Members, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.regression, self._members = regression, members
        self.n_observed, self.n_unit = regression.n_observed, int(regression.intercept)

    def smoother(self, lam: float) -> SubsetsSmoother:
        return SubsetsSmoother(self.regression, self._members, lam)

    def profile(self, needs: Collection[str]) -> Profile:
        mu = self._members.eigenvalues
        span = Span(1e-8 * mu.min(), 1e8 * mu.max()) if mu.size else Span(0.1, 10)
        return ExactProfile(span, self.terms)

    def df(self, lam: float | Array) -> Estimate:
        kept = RIDGE.kept(self._members.eigenvalues[:, None], lam)
        df = self.n_unit + kept.sum(axis=0) / self._members.count
        return Estimate.exact(df if np.ndim(lam) else df[0])

    def _squares(self, lam: Array, leave_out: bool) -> Array:
        own = float(lam[0]) if len(lam) == 1 else lam
        residuals = self.data.filled - self.fitted(self.solve(own))
        if leave_out:
            residuals = np.where(np.isnan(self.data.values), 0, self.loo_residuals(own))
        return column_products(scale_by(residuals, self.regression.weights), residuals)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs:
            raise ValueError("criterion='reml' is not defined for an ensemble: use another")
        terms = {"df": np.array([self.df(row).value for row in lams])}
        for name in {"rss", "press"}.intersection(needs):
            terms[name] = np.array([self._squares(row, name == "press") for row in lams])
        return Terms(**terms)
