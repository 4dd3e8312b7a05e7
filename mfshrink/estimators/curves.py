"""Estimators that fit smooth curves."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import mfshrink as mf
from mfshrink._checks import check_integer
from mfshrink._types import Array
from mfshrink.estimators.base import FitRegressor, training_data, validated
from mfshrink.models.fit import Fit


class SplineRegressor(FitRegressor):
    """A cubic smoothing spline in one feature, by `mfshrink.Spline`.

    Parameters
    ----------
    lam, df, criterion, family
        As in `Model.fit`.
    feature
        The index of the column of X to use. By default, the one whose spline has the least
        generalised cross-validation error; the others then play no part.

    Attributes
    ----------
    feature_
        The index of the column used.
    lam_, df_, fit_
        As in `RidgeRegressor`.
    """

    def __init__(
        self,
        lam: float | None = None,
        *,
        df: float | None = None,
        criterion: str | None = None,
        feature: int | None = None,
        family: Any = "gaussian",
    ) -> None:
        self.lam, self.df, self.criterion, self.feature = lam, df, criterion, feature
        self.family = family

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y. Weights are precisions."""
        X, y, weights = training_data(self, X, y, sample_weight, ensure_min_samples=2)
        if self.feature is not None:
            features = [check_integer(self.feature, "feature", 0, X.shape[1] - 1)]
        else:
            features = np.flatnonzero((X[0] != X).any(axis=0)).tolist() if X.shape[1] > 1 else []

        def fit_to(feature: int) -> tuple[int, Fit]:
            model = mf.Spline(X[:, feature], weights=weights)
            options = {"df": self.df, "criterion": self.criterion, "family": self.family}
            return feature, model.fit(y, self.lam, **options)

        def error(candidate: tuple[int, Fit]) -> float:
            fit = candidate[1]
            if fit.family != "gaussian":
                return fit.deviance / max(fit._problem.n_observed - fit.df.value, 1e-9) ** 2
            return fit.model.fit(y, fit.lam, criterion="gcv").score

        def candidates() -> Iterator[tuple[int, Fit]]:
            for feature in features:
                with suppress(ValueError):  # such as a dummy, with too few values for the df
                    yield fit_to(feature)

        best = min(candidates(), key=error, default=None) if len(features) > 1 else None
        self.feature_, self.fit_ = best or fit_to(features[0] if features else 0)
        self.lam_ = self.fit_.lam
        return self

    def predict(self, X: Any) -> Array:
        """The spline at the rows of X; it is linear beyond the data."""
        check_is_fitted(self, "fit_")
        return self.fit_.predict(validated(self, X, reset=False)[:, self.feature_])


class RowSmoother(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Smooths each row, such as a spectrum or a time course, and fills its NaN gaps.

    Parameters
    ----------
    lam
        The weight of the penalty. By default `fit` chooses one value for all the training rows.
    order
        The order of the differences penalised. A row with fewer values than this gets the
        polynomial of least degree through them, and an empty row stays NaN.
    criterion
        As in `Model.fit`.

    Attributes
    ----------
    lam_
        The value that `transform` uses.
    """

    def __init__(
        self, lam: float | None = None, *, order: int = 2, criterion: str | None = None
    ) -> None:
        self.lam, self.order, self.criterion = lam, order, criterion

    def _smooth(self, X: Any, lam: float | None, *, reset: bool) -> tuple[Array, Any]:
        X = validated(self, X, reset=reset, ensure_all_finite=False)
        order = check_integer(self.order, "order", 1)
        if (counts := np.count_nonzero(~np.isnan(X), axis=1)).min() >= order:
            fit = mf.smooth(X, lam, axis=1, order=order, criterion=self.criterion, max_gap=np.inf)
            return fit.fitted, fit.lam
        smoothed, orders = X.astype(np.float64), np.minimum(counts, order)
        for each in np.unique(orders[orders > 0])[::-1]:
            rows = orders == each
            fit = mf.smooth(
                X[rows], lam, axis=1, order=each, criterion=self.criterion, max_gap=np.inf
            )
            smoothed[rows], lam = fit.fitted, fit.lam
        return smoothed, lam

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose `lam_`."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Choose `lam_`, and return the smoothed rows."""
        smoothed, self.lam_ = self._smooth(X, self.lam, reset=True)
        return smoothed

    def transform(self, X: Any) -> Array:
        """The smoothed rows."""
        check_is_fitted(self, "lam_")
        return self._smooth(X, self.lam_, reset=False)[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
