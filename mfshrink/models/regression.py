"""What the regression models share."""

from copy import copy
from typing import Any, Self

import numpy as np

from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE, Filter, Twicing
from mfshrink.models.base import Model
from mfshrink.structures.design import routes
from mfshrink.structures.design.regression import Regression

_SPARE_ROWS = 5  # with so many rows that no fit can reach, GCV is seldom tiny by chance


class RegressionModel(Model):
    """A model whose smoother filters the eigenvalues of a design."""

    _fills_gaps = False
    # A steep filter's leave-one-out formula overstates the error near interpolation.
    _misled: float | None = 1e3

    def __init__(self, regression: Regression, shrink: Filter = RIDGE) -> None:
        self.regression, self.filter, self.shape = regression, shrink, regression.shape[:1]
        self._observations = regression.observations

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return routes.choose(self.regression, self.filter, data, settings)

    def _with_regression(self, regression: Regression) -> Self:
        """The same model under other weights. A subclass drops what it has kept for the old."""
        model = copy(self)
        model.regression = regression
        return model

    def _boosted(self, rounds: int) -> Model:
        model = copy(self)
        model.filter = Twicing(rounds).of(self.filter)
        return model

    def _for_gaps(self, data: Data) -> Self:
        weights = data.weights(self.regression.weights) if data.has_gaps else None
        if weights is None or np.count_nonzero(weights) == self.regression.n_observed:
            return self
        return self._with_regression(self.regression.reweighted(weights))

    def _for_search(self, data: Data) -> Model:
        # To GCV and REML, one repeated row of a wide X is proof that there is no noise.
        y = data.filled if data.observed is None else np.hstack([data.filled, data.observed])
        merged = self.regression.with_repeats_merged(y)
        return self if merged is None else self._with_regression(merged)

    def _search_method(self, criterion: str) -> str:
        is_direct = routes.repays_decomposing(self.regression, self.filter, criterion)
        return "direct" if is_direct else "auto"

    def _may_interpolate(self, n_observed: Any) -> bool:
        reach = np.count_nonzero(self.regression.squared_norms) + self.regression.intercept
        return bool(reach > np.min(n_observed) - _SPARE_ROWS)

    def __repr__(self) -> str:
        n, p = self.regression.shape
        return f"{type(self).__name__}({n} x {p})"
