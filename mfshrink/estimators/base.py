"""What the estimators share."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from scipy.sparse.linalg import LinearOperator
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from mfshrink._checks import real_array
from mfshrink._frames import in_memory, is_a, is_frame, is_table
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.labels import axis_of, check_aligned, in_order
from mfshrink.models.fit import Fit
from mfshrink.operators.stored import as_stored
from mfshrink.parallel.calls import dask_array_in


def seed_of(random_state: Any) -> Any:
    """scikit-learn's `random_state`, as an `rng`."""
    is_legacy = isinstance(random_state, np.random.RandomState)
    return int(random_state.randint(2**31 - 1)) if is_legacy else random_state


def is_implicit(X: Any) -> bool:
    is_lazy = dask_array_in(X) is not None or is_a(X, "dask.dataframe", "DataFrame")
    return is_lazy or isinstance(X, LinearOperator)


def _is_plain(estimator: Any, X: Any) -> bool:
    """Whether X is unlabelled floats of the right width, for an estimator that knows no names."""
    takes_sparse = type(X) in (csr_array, csr_matrix) and hasattr(estimator, "coef_")
    if not (type(X) is np.ndarray or takes_sparse) or hasattr(estimator, "feature_names_in_"):
        return False
    width = getattr(estimator, "n_features_in_", None)
    return X.dtype.kind == "f" and X.shape[1:] == (width,) and X.shape[0] > 0


def unmasked(values: Any, name: str) -> Any:
    """With NaN for masked entries, where scikit-learn would read what lies under the mask."""
    return real_array(values, name) if np.ma.isMaskedArray(values) else values


def validated(
    estimator: Any, X: Any, *y: Any, reset: bool = True, implicit: bool = False, **checks: Any
) -> Any:
    """scikit-learn's `validate_data`, with frames and their labels read as the models read them.

    An `implicit` X, an operator or a dask collection, is left as it is.
    """
    if not reset and checks.get("ensure_all_finite") is False and _is_plain(estimator, X):
        return X  # scikit-learn's checks take ten times as long as one row's product
    X = X if implicit else unmasked(in_memory(X), "X")
    if reset:
        estimator._columns = axis_of(X, 1)
    elif not hasattr(estimator, "feature_names_in_"):  # scikit-learn checks text labels only
        X = in_order(X, getattr(estimator, "_columns", None))
    if implicit:
        return validate_data(estimator, X, *y, reset=reset, skip_check_array=True)
    if not is_table(X):
        return validate_data(estimator, X, *y, reset=reset, **checks)
    validate_data(estimator, X, *y, reset=reset, skip_check_array=True)
    matrix = as_stored(X)
    if not estimator.__sklearn_tags__().input_tags.allow_nan:
        matrix.moments(None)  # names the column of any NaN
    return (check_X_y if y else check_array)(matrix.array, *y, estimator=estimator, **checks)


def read_weights(sample_weight: Any, y: Any) -> Any:
    """One for each row. Labels stay, for the model to check."""
    if sample_weight is None:
        return None
    if not (weights := real_array(sample_weight, "sample_weight")).ndim:
        return np.full(len(y), weights)
    return sample_weight if hasattr(sample_weight, "index") else weights


def training_data(
    estimator: Any, X: Any, y: Any, sample_weight: Any, **checks: Any
) -> tuple[Any, Array, Array | None]:
    """X, y and the weights without their labels, which must agree."""
    rows = axis_of(X, 0) or axis_of(y, 0)
    check_aligned(rows, y, "y")
    check_aligned(rows, sample_weight, "sample_weight")
    y = real_array(y, "y") if is_frame(y) else unmasked(y, "y")
    X, y = validated(estimator, X, y, y_numeric=True, **checks)
    weights = read_weights(sample_weight, y := np.asarray(y))
    return X, y, None if weights is None else real_array(weights, "sample_weight")


def _without_data(value: Any) -> Any:
    return value.predictor() if isinstance(value, Fit) else value


class KeepsFits(BaseEstimator):
    """In a pickle, each `Fit` gives way to its `Predictor`, which holds no training data."""

    fit_: Fit

    @property
    def df_(self) -> Estimate:
        """The degrees of freedom, computed on first use."""
        return self.fit_.df

    def __getstate__(self) -> dict[str, Any]:
        return {name: _without_data(value) for name, value in super().__getstate__().items()}

    # Copies would otherwise go through `__getstate__` too.
    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = other = object.__new__(type(self))
        other.__dict__.update(deepcopy(vars(self), memo))
        return other


class FitRegressor(RegressorMixin, KeepsFits):
    """A regressor that keeps its `Fit`."""

    lam_: Any
    family: Any = "gaussian"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family in ("poisson", "gamma")
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions. As in `fit`, y must have no gaps."""
        return super().score(X, unmasked(y, "y"), unmasked(sample_weight, "sample_weight"))

    def _predictor(self) -> Any:
        return _without_data(self.fit_)

    def save(self, path: Any) -> None:
        """Write a file for `mfshrink.load`, which needs no scikit-learn to predict."""
        check_is_fitted(self, "fit_")
        self._predictor().save(path)
