"""Regressors with coefficients."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted

import mfshrink as mf
from mfshrink._pickling import refuse_pickle
from mfshrink._types import Array
from mfshrink.estimators.base import FitRegressor, is_implicit, seed_of, training_data, validated
from mfshrink.fitting.families import read_family
from mfshrink.labels import Axis, axis_of, by_name, lam_by_name
from mfshrink.models.base import Model
from mfshrink.models.fit import Fit
from mfshrink.saved.linear import Linear
from mfshrink.structures.design.reading import times

# The model finds NaN and infinity in a pass over X that it makes anyway.
FORMATS: dict[str, Any] = {"accept_sparse": ("csr", "csc", "coo"), "ensure_all_finite": False}


class LinearRegressor(MultiOutputMixin, FitRegressor, ABC):
    """A regressor on dense or sparse X, a LinearOperator or a dask array."""

    coef_: Array
    intercept_: Any
    _columns: Axis | None = None
    _min_samples = 1

    def __init__(
        self,
        lam: Any = None,
        *,
        df: float | None = None,
        criterion: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.df, self.criterion = lam, df, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    @abstractmethod
    def _model(self, X: Any, weights: Array | None) -> Model: ...

    def _design(self, weights: Array | None) -> dict[str, Any]:
        return {
            "intercept": self.fit_intercept,
            "standardize": self.standardize,
            "weights": weights,
        }

    def _options(self) -> dict[str, Any]:
        rng = seed_of(self.random_state)
        return {"criterion": self.criterion, "rtol": self.rtol, "rng": rng}

    def _fit_model(self, model: Model, y: Array, lam: Any) -> Fit:
        return model.fit(y, lam, df=self.df, family=self.family, **self._options())

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Array, Array | None]:
        """X is copied, since `df_` and much of `fit_` are computed from it later."""
        checks = FORMATS | {"copy": True, "dtype": np.float64, "implicit": is_implicit(X)}
        checks |= {"multi_output": True, "ensure_min_samples": self._min_samples}
        return training_data(self, X, y, sample_weight, **checks)

    def _keep(self, fit: Fit) -> None:
        self.fit_, self.lam_ = fit, copy(fit.lam)
        self.coef_, self.intercept_ = np.array(fit.coef.T), copy(fit.intercept)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y, which may have a column per target. Weights are precisions."""
        lam = lam_by_name(self.lam, [axis_of(y, 0), axis_of(y, 1)], [0])
        X, y, weights = self._read(X, y, sample_weight)
        self._keep(self._fit_model(self._model(X, weights), flat_if_single(y), lam))
        return self

    def predict(self, X: Any) -> Array:
        """``X @ coef_.T + intercept_``, through any family's inverse link."""
        check_is_fitted(self, "coef_")
        X = validated(self, X, reset=False, implicit=is_implicit(X), **FORMATS)
        coef = np.asarray(self.coef_)
        values = times(X, np.atleast_2d(coef).T.astype(np.float64), "X") + self.intercept_
        values = read_family(self.family).mean(values)
        if coef.dtype == getattr(X, "dtype", None) == np.float32:
            values = values.astype(np.float32)
        return values[:, 0] if coef.ndim == 1 else values

    def _predictor(self) -> Any:
        """With the names of the columns, and any changes that the user has made to `coef_`."""
        coef = np.array(self.coef_, np.float64, ndmin=2).T
        intercept = np.zeros(coef.shape[1]) + self.intercept_
        predictor = super()._predictor()
        labels = self._columns or predictor._rule.labels
        return replace(predictor, _rule=Linear(coef, intercept, labels))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "fit_" in state and np.asarray(self.coef_).dtype == np.float64:
            state["fit_"], state["coef_"] = self._predictor(), np.shape(self.coef_)  # held once
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(shape := state.get("coef_"), tuple):
            self.coef_ = state["fit_"]._rule.coef.T.reshape(shape).copy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def flat_if_single(y: Array) -> Array:
    """scikit-learn's ridge takes a y of one column for a vector."""
    return y[:, 0] if y.shape[1:] == (1,) else y


class RidgeRegressor(LinearRegressor):
    """Ridge regression, by `mfshrink.Ridge`.

    Parameters
    ----------
    lam
        The weight of the penalty: scikit-learn's ``alpha``. By default `criterion` chooses it.
    df
        The degrees of freedom wanted, in place of `lam`.
    criterion
        ``"gcv"``, ``"loo"``, ``"reml"`` or ``"aicc"``. By default, the model's own.
    fit_intercept
        Fit an unpenalised intercept.
    standardize
        Penalise as if the centred columns had norm 1. Sparse X stays sparse.
    penalty
        A factor for each column (zeros allowed), or a positive semidefinite matrix or operator.
        The default is the identity.
    family
        As in `Model.fit`. For counts with an exposure, fit the rate with the exposure as weight.
    rtol
        The relative error allowed in the answer.
    random_state
        Seeds the probes of a large problem. The default seed is fixed.

    Attributes
    ----------
    coef_, intercept_
        As in scikit-learn's linear models.
    lam_, df_
        The amount of shrinkage used, and the degrees of freedom as an `Estimate`.
    fit_
        The `Fit`, with its smoother and standard errors. It holds a copy of the training data,
        so a pickle has its `Predictor` instead.
    """

    def __init__(
        self,
        lam: Any = None,
        *,
        df: float | None = None,
        criterion: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty: Any = None,
        family: Any = "gaussian",
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.df, self.criterion, self.family = lam, df, criterion, family
        self.fit_intercept, self.standardize, self.penalty = fit_intercept, standardize, penalty
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, weights: Array | None) -> Model:
        penalty = by_name(self.penalty, (self._columns, self._columns), "penalty")
        return mf.Ridge(X, penalty=penalty, **self._design(weights))


class BoostedRidgeRegressor(RidgeRegressor):
    """Ridge regression fitted `rounds` times to its own residuals, by `mfshrink.Boosted`.

    The other parameters and the attributes are those of `RidgeRegressor`, less `family`.
    """

    def __init__(
        self,
        lam: Any = None,
        *,
        rounds: int = 2,
        df: float | None = None,
        criterion: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty: Any = None,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.rounds, self.df, self.criterion = lam, rounds, df, criterion
        self.fit_intercept, self.standardize, self.penalty = fit_intercept, standardize, penalty
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, weights: Array | None) -> Model:
        return mf.Boosted(super()._model(X, weights), self.rounds)


class GradientFlowRegressor(LinearRegressor):
    """Least-squares gradient flow stopped at time ``1 / lam``, by `mfshrink.GradientFlow`.

    The parameters and attributes are those of `RidgeRegressor`, less `penalty` and `family`.
    """

    def _model(self, X: Any, weights: Array | None) -> Model:
        return mf.GradientFlow(X, **self._design(weights))


class PCRegressor(LinearRegressor):
    """Principal component regression, by `mfshrink.PCR`.

    Parameters
    ----------
    lam
        Components whose eigenvalue of X'X exceeds this are kept.
    n_components
        The number to keep, in place of `lam`.
    degree
        Soften the cut with the Bernstein polynomial of this even degree.

    The rest, and the attributes, are those of `RidgeRegressor`, less `penalty` and `family`.
    """

    _min_samples = 2

    def __init__(
        self,
        lam: Any = None,
        *,
        n_components: int | None = None,
        degree: int | None = None,
        df: float | None = None,
        criterion: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.n_components, self.degree = lam, n_components, degree
        self.df, self.criterion = df, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, weights: Array | None) -> Model:
        return mf.PCR(X, degree=self.degree, **self._design(weights))

    def _fit_model(self, model: Any, y: Array, lam: Any) -> Fit:
        return model.fit(y, lam, df=self.df, n_components=self.n_components, **self._options())


def __getattr__(name: str) -> Any:
    if name == "RidgeCV":  # only a pickle from that release looks for it here
        refuse_pickle("0.1.0")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
