"""Logistic classifiers. Several classes go one against the rest."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

import mfshrink as mf
from mfshrink._frames import in_memory, lacks_labels
from mfshrink._types import Array
from mfshrink.errors import Separated
from mfshrink.estimators.additive import read_table
from mfshrink.estimators.base import KeepsFits, is_implicit, read_weights, seed_of, validated
from mfshrink.estimators.linear import FORMATS
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.families import read_family
from mfshrink.fitting.totals import design_effect
from mfshrink.labels import axis_of, by_name, check_aligned
from mfshrink.models.base import Model
from mfshrink.structures.design.reading import times


def _softened(y: Array, weights: Array | None, dispersion: float) -> Array:
    """Platt's (1999) targets: each label as if one more of each kind had been seen."""
    weights = np.ones((len(y), 1)) if weights is None else weights / dispersion
    ones, zeros = (weights * y).sum(axis=0), (weights * (1 - y)).sum(axis=0)
    return np.where(y > 0, (ones + 1) / (ones + 2), 1 / (zeros + 2))


class LogisticClassifier(ClassifierMixin, KeepsFits, ABC):
    """A binomial fit to the second of two classes, or else to each class with its own lam."""

    lam: Any
    rtol: float
    random_state: Any

    @abstractmethod
    def _model(self, X: Any, y: Any, weights: Any) -> Model: ...

    @abstractmethod
    def _chances(self, X: Any) -> Array:
        """The prediction of each binomial fit."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classes. Whole weights count copies of the rows, and others are relative."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        check_aligned(axis_of(X, 0), y, "y")
        check_aligned(axis_of(y, 0), sample_weight, "sample_weight")
        if lacks_labels(y := in_memory(y)):
            raise ValueError("y has a missing label (NaN or null): drop those rows")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        model = self._model(X, y, read_weights(sample_weight, y))
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = weight_block(model)
        if len(y) == model.shape[0] and not np.ptp(
            codes if weights is None else codes[weights[:, 0] > 0]
        ):
            raise ValueError(f"{type(self).__name__} needs 2 classes, but y has only one class")
        is_binary = len(self.classes_) == 2
        targets = 1.0 * (codes[:, None] == np.arange(len(self.classes_))[is_binary:])
        options = {
            "rtol": self.rtol,
            "rng": seed_of(self.random_state),
            "per_target": not is_binary,
        }
        is_soft = np.zeros(targets.shape[1], bool)
        dispersion = float(np.mean(design_effect(targets, weights)))
        while True:
            values = np.where(is_soft, _softened(targets, weights, dispersion), targets)
            try:
                self.fit_ = model.fit(
                    values[:, 0] if is_binary else values,
                    self.lam,
                    family="binomial",
                    dispersion=dispersion if is_soft.any() else None,
                    **options,
                )
            except Separated as error:  # only once for each class, as soft targets have no bounds
                is_soft |= error.targets
            else:
                self.lam_ = copy(self.fit_.lam)
                return self

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`. The fits of several classes are scaled to sum to 1."""
        check_is_fitted(self, "lam_")
        chances = self._chances(X)
        if chances.ndim == 1:
            return np.column_stack([1 - chances, chances])
        return chances / chances.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Array:
        """The most probable class."""
        places = self.predict_proba(X).argmax(axis=1)
        return self.classes_[places]


class RidgeLogisticClassifier(LogisticClassifier):
    """Logistic ridge regression, by `mfshrink.Ridge`.

    Parameters
    ----------
    lam
        The weight of the penalty: 1 / C of scikit-learn's ``LogisticRegression``. By default it is
        chosen by Laplace's approximation to the marginal likelihood.
    fit_intercept, standardize, penalty, rtol, random_state
        As in `RidgeRegressor`.

    Attributes
    ----------
    classes_, coef_, intercept_
        As in scikit-learn's ``LogisticRegression``.
    lam_, df_, fit_
        As in `RidgeRegressor`, with an entry for each class if there are more than two.
    """

    _columns = None

    def __init__(
        self,
        lam: Any = None,
        *,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty: Any = None,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.fit_intercept, self.standardize = lam, fit_intercept, standardize
        self.penalty, self.rtol, self.random_state = penalty, rtol, random_state

    def _model(self, X: Any, y: Any, weights: Any) -> Model:
        X = validated(self, X, implicit=is_implicit(X), copy=True, dtype=np.float64, **FORMATS)
        return mf.Ridge(
            X,
            intercept=self.fit_intercept,
            standardize=self.standardize,
            weights=weights,
            penalty=by_name(self.penalty, (self._columns, self._columns), "penalty"),
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classes. Whole weights count copies of the rows, and others are relative."""
        fit = super().fit(X, y, sample_weight).fit_
        self.coef_ = np.array(np.asarray(fit.coef).T, ndmin=2)
        self.intercept_ = np.array(fit.intercept, ndmin=1)
        return self

    def decision_function(self, X: Any) -> Array:
        """The log odds: ``X @ coef_.T + intercept_``, as a vector for two classes."""
        check_is_fitted(self, "coef_")
        X = validated(self, X, reset=False, implicit=is_implicit(X), **FORMATS)
        odds = times(X, np.asarray(self.coef_, np.float64).T, "X") + self.intercept_
        return odds[:, 0] if odds.shape[1] == 1 else odds

    def _chances(self, X: Any) -> Array:
        return read_family("binomial").mean(self.decision_function(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class AdditiveClassifier(LogisticClassifier):
    """A logistic additive or mixed model, by `mfshrink.Additive`. X may have text columns.

    The parameters and attributes are those of `AdditiveRegressor`, less `family`, with `classes_`.
    """

    def __init__(
        self, lam: Any = None, *, terms: Any = None, rtol: float = 1e-6, random_state: Any = None
    ) -> None:
        self.lam, self.terms, self.rtol, self.random_state = lam, terms, rtol, random_state

    def _model(self, X: Any, y: Any, weights: Any) -> Model:
        return mf.Additive(read_table(self, X, y, reset=True), self.terms, weights=weights)

    def _chances(self, X: Any) -> Array:
        return np.asarray(self.fit_.predict(read_table(self, X, reset=False)))
