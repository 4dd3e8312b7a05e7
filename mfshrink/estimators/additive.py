"""Additive models as estimators."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

import mfshrink as mf
from mfshrink._frames import is_table, without_index
from mfshrink._types import Array
from mfshrink.estimators.base import FitRegressor, read_weights, seed_of, unmasked


def read_table(estimator: Any, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:
    """A frame as it is, so that it keeps its text, and anything else as an array of numbers."""
    if not is_table(X):
        X = check_array(unmasked(X, "X"), estimator=estimator, input_name="X")
    validate_data(estimator, without_index(X), y, reset=reset, skip_check_array=True)
    names = None if is_table(X) else getattr(estimator, "feature_names_in_", None)
    return X if names is None else dict(zip(names, X.T, strict=True))


class AdditiveRegressor(MultiOutputMixin, FitRegressor):
    """An additive or mixed model, by `mfshrink.Additive`. X may be a frame with text columns.

    Parameters
    ----------
    lam
        A mapping from the names of terms to their lams, or one number. REML chooses the others.
    terms
        From `mfshrink.terms`; the columns of an array are named 0, 1, 2, ... By default numbers get
        a smooth, and text and categories a factor.
    family, rtol, random_state
        As in `RidgeRegressor`.

    Attributes
    ----------
    lam_
        A mapping by name.
    df_, fit_
        As in `RidgeRegressor`.
    """

    def __init__(
        self,
        lam: Any = None,
        *,
        terms: Any = None,
        family: Any = "gaussian",
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.family = family
        self.lam, self.terms, self.rtol, self.random_state = lam, terms, rtol, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y, which may have a column per target. Weights are precisions."""
        X = read_table(self, X, y, reset=True)
        if not hasattr(y, "index") or isinstance(y, list | tuple):
            y = check_array(unmasked(y, "y"), ensure_2d=False, estimator=self, input_name="y")
        model = mf.Additive(X, self.terms, weights=read_weights(sample_weight, y))
        self.fit_ = model.fit(
            y, self.lam, family=self.family, rtol=self.rtol, rng=seed_of(self.random_state)
        )
        self.lam_ = dict(self.fit_.lam)
        return self

    def predict(self, X: Any) -> Array:
        """The fit in the rows of X. A level that it has not seen has no effect."""
        check_is_fitted(self, "lam_")
        return np.asarray(self.fit_.predict(read_table(self, X, reset=False)))
