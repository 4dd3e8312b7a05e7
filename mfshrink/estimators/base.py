"""What all the regressors share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.labels import axis_of, check_aligned
from mfshrink.models.fit import Fit


def check_rows(X: Any, y: Any, sample_weight: Any) -> None:
    """Refuse row labels that disagree, before scikit-learn's validation drops them."""
    rows = axis_of(X, 0) or axis_of(y, 0)
    check_aligned(rows, y, "y")
    check_aligned(rows, sample_weight, "sample_weight")


def read_weights(sample_weight: Any, size: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight)
    return np.full(size, weights) if weights.ndim == 0 else weights


class FitRegressor(RegressorMixin, BaseEstimator):
    """A regressor that keeps its `Fit`."""

    fit_: Fit
    lam_: Any

    @property
    def df_(self) -> Estimate:
        """The degrees of freedom, computed on first use."""
        return self.fit_.df
