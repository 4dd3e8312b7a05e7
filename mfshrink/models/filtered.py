"""Regressions whose smoother is any smooth filter of the design's eigenvalues."""

import numpy as np

from mfshrink.models.data import Data
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.models.regression import DecomposedProblem, RegressionModel
from mfshrink.smoothers.filters import Filter, transition
from mfshrink.smoothers.regression import Regression


class FilteredModel(RegressionModel):
    """A regression and a filter."""

    def __init__(self, regression: Regression, shrink: Filter) -> None:
        super().__init__(regression)
        self.filter = shrink

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return ExactProblem(self.regression, self.filter, data, settings)


def scan_step(shrink: Filter) -> float:
    """The decades of lam between two looks at a criterion: steeper filters need more looks."""
    low, high = transition(shrink, 0.1)
    return float(np.clip(np.log10(high / low) / 4, 0.005, 0.5))


class ExactProblem(DecomposedProblem):
    """Searches just the range of lam over which this filter changes the fit."""

    def span(self) -> Span:
        finite = self.mu[np.isfinite(self.mu)]
        if not finite.size:
            return super().span()
        low, high = transition(self.filter, 1e-12)
        return Span(finite[-1] / high, finite[0] / low, step=scan_step(self.filter))
