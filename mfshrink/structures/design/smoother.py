"""The base of a regression's smoothers."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from mfshrink._arrays import resident_totals, scale_by
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.linalg.report import SolveReport
from mfshrink.structures.design.regression import Regression


class RegressionSmoother(Smoother):
    """A smoother that goes through coefficients: a `filter` of a `regression`'s eigenvalues."""

    lam: float

    def __init__(self, regression: Regression, shrink: Filter, lam: float) -> None:
        super().__init__(regression.shape[0], regression.weights)
        self.regression, self.filter, self.lam = regression, shrink, lam
        matrix = regression.design.matrix
        self.probe_block, self.concurrent = min(matrix.block, 16), matrix.concurrent
        self.device = regression.device

    @abstractmethod
    def coefficients(self, whitened: Array) -> tuple[Array, SolveReport]:
        """The standard coefficients for centred, whitened data."""

    @abstractmethod
    def coefficients_adjoint(self, block: Array) -> Array:
        """The transpose of that map."""

    def solve(self, block: Array) -> Solution:
        whitened, level = self.regression.whiten(block)
        standard, report = self.coefficients(whitened)
        solution = self.regression.solution(standard, level, report)
        return replace(solution, fitted=self._fitted(standard, level))

    def _fitted(self, standard: Array, level: Array) -> Array:
        return self.regression.fitted(scale_by(standard, self.regression.scale), level)

    def smoothed(self, block: Array) -> Solution:
        whitened, level = self.regression.whiten(block)
        standard, report = self.coefficients(whitened)
        return Solution(self._fitted(standard, level), report=report)

    def apply_adjoint(self, block: Array) -> Array:
        regression, weights = self.regression, self.weights
        if weights is None:
            return self.apply(block)
        if weights.all():
            return scale_by(self.apply(scale_by(block, 1 / weights)), weights)
        whitened = self.coefficients_adjoint(regression.design.unweighted().apply_adjoint(block))
        share = regression.intercept * resident_totals(None, block) / regression.total_weight
        return scale_by(whitened, regression.root_weights) + np.outer(weights, share)
