"""What every regression model shares, and the exact problem of any filter."""

from collections.abc import Collection
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from mfshrink._arrays import column_products, least_positive, quotient, spans
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings, Span, for_each_lam
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.estimate import Estimate
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.report import SolveReport
from mfshrink.models.base import Model
from mfshrink.operators.implicit import OperatorMatrix
from mfshrink.operators.stored import times
from mfshrink.structures.design.decomposed import (
    DecomposedSmoother,
    intercept_leverage,
    kept_shares,
)
from mfshrink.structures.design.regression import Regression

_ROUNDING = 1e-26  # a sum of squares this far below y's is rounding error
_COLUMNS_PER_TARGET = 10
_SEARCH_PRODUCTS = 1000
_SPARE_ROWS = 5  # with so many rows that no fit can reach, GCV is seldom tiny by chance
_LOO_ENTRIES = 2**23


class RegressionModel(Model):
    """A model whose smoother filters the eigenvalues of a design."""

    _fills_gaps = False

    def __init__(self, regression: Regression) -> None:
        self.regression, self.shape = regression, regression.shape[:1]
        self._observations = regression.observations

    def _with_regression(self, regression: Regression) -> Self:
        """The same model under other weights. A subclass drops what it has kept for the old."""
        model = copy(self)
        model.regression = regression
        return model

    def _for_gaps(self, data: Data) -> Self:
        weights = data.weights(self.regression.weights) if data.has_gaps else None
        if weights is None or np.count_nonzero(weights) == self.regression.n_observed:
            return self
        return self._with_regression(self.regression.reweighted(weights))

    def _regression_for(self, data: Data, settings: Settings) -> Regression:
        """The regression on the route asked for, or on the exact one if many targets repay it."""
        regression = self.regression.routed(settings.method)
        has_many = data.n_targets * _COLUMNS_PER_TARGET >= min(regression.shape)
        return regression.exactly if has_many else regression

    def _for_search(self, data: Data) -> Model:
        # To GCV and REML, one repeated row of a wide X is proof that there is no noise.
        y = data.filled if data.observed is None else np.hstack([data.filled, data.observed])
        merged = self.regression.with_repeats_merged(y)
        return self if merged is None else self._with_regression(merged)

    def _search_method(self, criterion: str) -> str:
        regression = self.regression
        # An operator is read in fewer products than a search would take.
        is_read = (
            isinstance(regression.design.matrix, OperatorMatrix)
            and min(regression.shape) <= _SEARCH_PRODUCTS
        )
        return "direct" if is_read and regression.exactly.is_small else "auto"

    def _may_interpolate(self, n_observed: Any) -> bool:
        reach = np.count_nonzero(self.regression.squares) + self.regression.intercept
        return bool(reach > np.min(n_observed) - _SPARE_ROWS)

    def __repr__(self) -> str:
        n, p = self.regression.shape
        return f"{type(self).__name__}({n} x {p})"


class RegressionProblem(Problem):
    """Coefficients, predictions and their variances. A subclass sets `regression`."""

    regression: Regression

    @property
    def coef_labels(self) -> Any:  # type: ignore[override]
        return self.regression.labels

    def steps_to_decompose(self) -> float | None:
        return self.regression.steps_to_decompose

    @cached_property
    def centred(self) -> tuple[Array, Array]:
        """The centred, whitened response, and its level."""
        return self.regression.whiten(self.data.filled)

    def whitened(self, targets: Any = slice(None)) -> Array:
        """Some of the centred, whitened targets."""
        return np.ascontiguousarray(self.centred[0][:, targets])

    def fitted(self, solution: Solution) -> Array:
        if solution.fitted is not None:
            return solution.fitted
        assert solution.coef is not None
        return self.regression.fitted(solution.coef, self.centred[1])

    def predict(self, lam: float | Array, solution: Solution, new: Any, deriv: int = 0) -> Array:  # type: ignore[override]
        if deriv:
            raise ValueError("deriv is for splines: a regression has no derivative to predict")
        assert solution.coef is not None
        return times(new, solution.coef, "X") + solution.intercept

    def _variance_at(self, lam: float) -> Array:
        from mfshrink.structures.design.uncertainty import fitted_variance

        return fitted_variance(self.smoother(lam), self.settings.probing)

    def coef_variance(self, lam: float | Array) -> Array:
        from mfshrink.structures.design.uncertainty import coef_variance

        return for_each_lam(
            lam, lambda lam: coef_variance(self.smoother(lam), self.settings.probing)
        )

    def prediction_variance(self, lam: float | Array, new: Any) -> Array:  # type: ignore[override]
        from mfshrink.structures.design.uncertainty import prediction_variance

        return for_each_lam(
            lam, lambda lam: prediction_variance(self.smoother(lam), new, self.settings.probing)
        )


class DecomposedProblem(RegressionProblem):
    """Any filter of a small regression: after one decomposition, every lam is nearly free."""

    method = "direct: dense factorisation"

    def __init__(
        self, regression: Regression, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.regression, self.filter, self.n_observed = regression, shrink, regression.n_observed

    @property
    def mu(self) -> Array:
        return self.regression.decomposition.eigenvalues

    @cached_property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.regression.intercept + int(np.isinf(self.mu).sum())

    @property
    def _spare_rows(self) -> int:
        """The dimension of the data that no coefficients can fit."""
        return self.n_observed - self.regression.intercept - len(self.mu)

    @cached_property
    def coordinates(self) -> Array:
        return self.regression.decomposition.project(self.centred[0])

    @cached_property
    def _unfitted(self) -> Array:
        """The whitened least-squares residuals, with rounding error set to 0."""
        whitened, level = self.centred
        left = whitened - self.regression.decomposition.expand(self.coordinates)
        noise = _ROUNDING * column_products(whitened, whitened)
        noise += 1e-31 * self.regression.total_weight * level**2
        return left * ((column_products(left, left) > noise) & (self._spare_rows > 0))

    @cached_property
    def signal(self) -> Measure:
        unfitted = column_products(self._unfitted, self._unfitted)
        return Measure(self.mu[:, None], self.coordinates**2).with_mass(0, unfitted)

    @cached_property
    def modes(self) -> Measure:
        modes = Measure.of_eigenvalues(self.mu).with_mass(0, self._spare_rows)
        return modes.with_mass(np.inf, 1) if self.regression.intercept else modes

    def smoother(self, lam: float) -> DecomposedSmoother:
        return DecomposedSmoother(self.regression, self.filter, lam)

    def span(self) -> Span:
        finite = self.mu[np.isfinite(self.mu)]
        if not finite.size:
            return Span(0.1, 10)
        # The best lam is about the noise variance over the coefficients' mean square, or more.
        unfitted, totals = self.signal.weights[-1], self.signal.weights.sum(axis=0)
        noise = least_positive(quotient(unfitted, totals * self.n_observed))
        return Span(min(1e-8, 1e-2 * noise) * finite[-1], 1e8 * finite[0])

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "press" in needs:
            return Terms(press=self._press(lams))
        return spectral_terms(self.filter, self.signal, self.modes, lams, needs)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if self._spare_rows == 0:  # at lam = 0 the criteria are 0/0, and have limits
            lams = np.where(lams == 0, 1e-4 * self.span().low, lams)
        return self.terms(lams, needs)

    @cached_property
    def _spare_leverage(self) -> Array:
        """One minus the least-squares leverages."""
        spare = 1 - intercept_leverage(self.regression)
        for _, vectors in self.regression.decomposition.left_vectors():
            spare -= np.einsum("ij,ij->i", vectors, vectors)
        return np.where(spare > 1e-10, spare, 0)

    def _left_out(self, lams: Array) -> Array:
        """The whitened leave-one-out residuals, of shape (rows, lams, targets).

        Both the residual and 1 - leverage are sums of dropped shares, so nothing cancels.
        """
        dropped = self.filter.dropped(self.mu[:, None, None], lams)
        shape, spare = (len(self._unfitted), len(lams), -1), self._spare_leverage[:, None, None]
        residuals, room = self._unfitted[:, None, :] * (spare > 0), spare
        for group, vectors in self.regression.decomposition.left_vectors():
            shares = dropped[group] * self.coordinates[group, None, :]
            residuals = residuals + np.tensordot(vectors, shares, 1).reshape(shape)
            room = room + np.tensordot(vectors**2, dropped[group], 1).reshape(shape)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.divide(residuals, room, out=residuals)

    def _press(self, lams: Array) -> Array:
        groups = spans(len(lams), _LOO_ENTRIES // self.data.values.size)
        parts = (self._left_out(lams[some]) for some in groups)
        return np.concatenate([np.einsum("ijk,ijk->jk", part, part) for part in parts])

    def loo_residuals(self, lam: float | Array) -> Array:
        whitened = self._left_out(np.reshape(lam, (1, -1)))[:, 0]
        if (root := self.regression.root_weights) is None:
            return whitened
        plain = self.data.values - self.fitted(self.solve(lam))  # right for the rows of weight 0
        return np.divide(whitened, root[:, None], out=plain, where=root[:, None] > 0)

    def solve(self, lam: float | Array) -> Solution:
        kept = kept_shares(self.filter, self.mu, lam)
        standard = self.regression.decomposition.lift(kept * self.coordinates)
        return self.regression.solution(standard, self.centred[1], SolveReport())

    def solve_path(self, lams: Array) -> list[Solution]:
        shares = kept_shares(self.filter, self.mu, lams)[:, :, None] * self.coordinates[:, None, :]
        columns = len(lams) * self.data.n_targets
        standard = self.regression.decomposition.lift(shares.reshape(len(self.mu), columns))
        whole = self.regression.solution(
            standard, np.tile(self.centred[1], len(lams)), SolveReport()
        )
        return [whole.targets(group) for group in spans(columns, self.data.n_targets)]

    def df(self, lam: float | Array) -> Estimate:
        df = self.regression.intercept + self.filter.kept(self.mu[:, None], lam).sum(axis=0)
        return Estimate.exact(df if np.ndim(lam) else df[0])

    def df_path(self, lams: Array) -> Estimate:
        return self.df(lams)
