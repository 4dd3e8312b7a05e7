"""The exact route for a short signal under any penalty: ridge on the identity matrix."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.structures.design.problem import DecomposedProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.graph.dense import DensePenalty, SignalDecomposition

MAX_SIZE = 400
_MAX_DIRECT = 4000  # a decomposition of this size takes a minute or two
_ROUNDING = 1e-13
_CHOLESKY_MARGIN = 1e-3  # a result called exact should be well inside the tolerance


def is_dense(size: int, method: str) -> bool:
    """Whether a signal of this size is factorised as a dense matrix, under a `method` argument."""
    return size <= {"auto": MAX_SIZE, "direct": _MAX_DIRECT, "iterative": 0}[method]


class SignalRegression(Regression):
    """The set-up for (W + lam P)^-1 W, which a model may keep while its weights stay the same."""

    def __init__(self, penalty: DensePenalty, weights: Array | None) -> None:
        size = len(penalty.matrix)
        super().__init__(np.eye(size), intercept=False, weights=weights)
        self.dense, self.penalty = penalty, penalty.matrix
        self.all_weights = np.ones(size) if weights is None else weights
        self.scale, self.design.column_scale = np.ones(size), None  # gaps are fitted too

    @cached_property
    def decomposition(self) -> SignalDecomposition:
        return SignalDecomposition(self.design, self.dense, self.all_weights)


class SmallPenaltyProblem(DecomposedProblem):
    """The coefficients are the fitted values, so none are reported."""

    regression: SignalRegression

    predict = Problem.predict  # type: ignore[assignment]
    prediction_variance = Problem.prediction_variance  # type: ignore[assignment]
    coef_variance = Problem.coef_variance

    def __init__(self, regression: SignalRegression, data: Data, settings: Settings) -> None:
        super().__init__(regression, RIDGE, data, settings)

    @cached_property
    def centred(self) -> tuple[Array, Array]:
        # Where constants pass unchanged, a large one need not cost digits.
        y, weights = self.data.filled, self.regression.all_weights
        level = y[np.argmax(weights)] * self.regression.dense.keeps_constants
        return np.sqrt(weights)[:, None] * (y - level), level

    @cached_property
    def coordinates(self) -> Array:
        """With rounding error set to 0, for a signal that lies in the null space."""
        found, penalised = super().coordinates, np.isfinite(self.mu)
        sizes = np.linalg.norm(
            np.sqrt(self.regression.all_weights)[:, None] * self.data.filled, axis=0
        )
        found[penalised] *= np.linalg.norm(found[penalised], axis=0) > _ROUNDING * sizes
        return found

    def solve(self, lam: float | Array) -> Solution:
        if np.ndim(lam) == 0:
            (whitened, level), weights = self.centred, self.regression.all_weights
            rhs, rtol = np.sqrt(weights)[:, None] * whitened, _CHOLESKY_MARGIN * self.settings.rtol
            if (fitted := self.regression.dense.solve(weights, float(lam), rhs, rtol)) is not None:
                return Solution(fitted + level)
        return _as_signal(super().solve(lam))

    def solve_path(self, lams: Array) -> list[Solution]:
        return [_as_signal(solution) for solution in super().solve_path(lams)]

    def _variance_at(self, lam: float) -> Array:
        return self.regression.decomposition.variance(self.smoother(lam).kept, lam)


def _as_signal(solution: Solution) -> Solution:
    assert solution.coef is not None
    return Solution(solution.coef + solution.intercept)
