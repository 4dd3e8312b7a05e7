"""What all the regressors share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from mfshrink.estimate import Estimate
from mfshrink.models.fit import Fit


def read_weights(sample_weight: Any, size: int) -> Any:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight)
    return np.full(size, weights) if weights.ndim == 0 else weights


class FitRegressor(RegressorMixin, BaseEstimator):
    """A regressor that keeps its `Fit`."""

    fit_: Fit

    @property
    def lam_(self) -> Any:
        """The amount of shrinkage used."""
        return self.fit_.lam

    @property
    def df_(self) -> Estimate:
        """The degrees of freedom, computed on first use."""
        return self.fit_.df
