"""The exact route for a short signal under any penalty: ridge on the identity matrix."""

from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.models.data import Data
from mfshrink.models.problem import Problem, Settings
from mfshrink.models.regression import DecomposedProblem
from mfshrink.smoothers.base import Solution
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.regression import Regression

MAX_SIZE = 400


def signal_regression(penalty: Any, weights: Array | None) -> Regression:
    """The set-up for (W + lam P)^-1 W, which a model may keep while its weights stay the same."""
    return Regression(np.eye(penalty.shape[0]), intercept=False, weights=weights, penalty=penalty)


class SmallPenaltyProblem(DecomposedProblem):
    """The coefficients are the fitted values, so none are reported."""

    predict = Problem.predict  # type: ignore[assignment]
    prediction_variance = Problem.prediction_variance  # type: ignore[assignment]
    coef_variance = Problem.coef_variance

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(regression, RIDGE, data, settings)

    def solve(self, lam: float | Array) -> Solution:
        return Solution(super().solve(lam).coef)

    def solve_path(self, lams: Array) -> list[Solution]:
        return [Solution(solution.coef) for solution in super().solve_path(lams)]
