"""What the regression models share."""

from typing import Any, Self

import numpy as np

from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE, Filter, Twicing
from mfshrink.models.base import Model
from mfshrink.structures.design import routes
from mfshrink.structures.design.pencils import PrimalPencil
from mfshrink.structures.design.regression import Regression

# Rough solves from a warm start take three times the steps over the rows, whose bound is looser.
_DUAL_MARGIN = 2.0
_SPARE_ROWS = 5  # with so many rows that no fit can reach, GCV is seldom tiny by chance


class RegressionModel(Model):
    """A model whose smoother filters the eigenvalues of a design."""

    _fills_gaps, _takes_devices = False, True
    # A steep filter's leave-one-out formula overstates the error near interpolation.
    _misled: float | None = 1e3

    def __init__(self, regression: Regression, shrink: Filter = RIDGE) -> None:
        self.regression, self.filter, self.shape = regression, shrink, regression.shape[:1]
        self._observations = regression.observations
        self._device = regression.design.device

    @property
    def weights(self) -> Array | None:
        return self.regression.weights

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return routes.choose(self.regression, self.filter, data, settings)

    def _boosted(self, rounds: int) -> Model:
        return replaced(
            self, filter=Twicing(rounds).of(self.filter), _misled=RegressionModel._misled
        )

    def _for_gaps(self, data: Data) -> Self:
        weights = data.weights(self.regression.weights) if data.has_gaps else None
        if weights is None or np.count_nonzero(weights) == self.regression.n_observed:
            return self
        return replaced(self, regression=self.regression.reweighted(weights))

    def _under(self, weights: Array, last: Any) -> Model:
        if self.filter != RIDGE or type(self)._bind is not RegressionModel._bind:
            return super()._under(weights, last)
        if self._device and np.count_nonzero(weights) <= self.regression.shape[1]:
            weights = to_host(weights)  # which sets up the system over the rows
        regression = self.regression.working(weights[:, 0])
        regression.dual_margin = _DUAL_MARGIN
        if isinstance(earlier := last and vars(last.regression).get("primal"), PrimalPencil):
            regression.primal.follow(earlier)  # type: ignore[attr-defined]
        return replaced(self, regression=regression)

    def _for_search(self, data: Data) -> Model:
        # To GCV and REML, one repeated row of a wide X is proof that there is no noise.
        if self.regression.shape[1] < self.regression.n_observed:
            return self
        y = data.filled if data.observed is None else np.hstack([data.filled, data.observed])
        merged = self.regression.with_repeats_merged(y)
        return self if merged is None else replaced(self, regression=merged)

    def _search_method(self, criterion: str) -> str:
        is_direct = routes.repays_decomposing(self.regression, self.filter, criterion)
        return "direct" if is_direct else "auto"

    def _may_interpolate(self, n_observed: Any) -> bool:
        reach = np.count_nonzero(self.regression.squared_norms) + self.regression.intercept
        return bool(reach > np.min(n_observed) - _SPARE_ROWS)

    def __repr__(self) -> str:
        n, p = self.regression.shape
        return f"{type(self).__name__}({n} x {p})"
