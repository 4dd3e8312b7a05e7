"""Regressors with coefficients."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted, validate_data

import mfshrink as mf
from mfshrink._types import Array
from mfshrink.estimators.base import FitRegressor, read_weights
from mfshrink.models.base import Model
from mfshrink.models.fit import Fit


class _LinearRegressor(MultiOutputMixin, FitRegressor, ABC):
    """A regressor on dense or sparse X, a LinearOperator or a dask array."""

    lam: Any
    df: float | None
    criterion: str
    fit_intercept: bool
    standardize: bool
    rtol: float
    random_state: Any
    _min_samples = 1

    @abstractmethod
    def _model(self, X: Any, **design: Any) -> Model: ...

    def _fit_model(self, model: Model, y: Array, **options: Any) -> Fit:
        return model.fit(y, self.lam, df=self.df, **options)

    def _validate(self, X: Any, *y: Any, **options: Any) -> Any:
        implicit = isinstance(X, LinearOperator) or hasattr(X, "__dask_graph__")
        formats = {"accept_sparse": ("csr", "csc", "coo"), "skip_check_array": implicit}
        # The model finds NaN and infinity in a pass over X that it makes anyway.
        return validate_data(self, X, *y, ensure_all_finite=False, **formats, **options)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y, which may have a column per target. Weights are precisions."""
        least = self._min_samples
        X, y = self._validate(X, y, multi_output=True, y_numeric=True, ensure_min_samples=least)
        y = np.asarray(y)
        weights = read_weights(sample_weight, X.shape[0])
        model = self._model(
            X, intercept=self.fit_intercept, standardize=self.standardize, weights=weights
        )
        rng = self.random_state
        if isinstance(rng, np.random.RandomState):
            rng = int(rng.randint(2**31 - 1))
        y = y[:, 0] if y.shape[1:] == (1,) else y
        self.fit_ = self._fit_model(model, y, criterion=self.criterion, rtol=self.rtol, rng=rng)
        self.coef_, self.intercept_ = self.fit_.coef.T, self.fit_.intercept
        return self

    def predict(self, X: Any) -> Array:
        """The values at the rows of X."""
        check_is_fitted(self, "fit_")
        return self.fit_.predict(self._validate(X, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class RidgeRegressor(_LinearRegressor):
    """Ridge regression, by `mfshrink.Ridge`.

    Parameters
    ----------
    lam
        The weight of the penalty: scikit-learn's ``alpha``. By default `criterion` chooses it.
    df
        The degrees of freedom wanted, in place of `lam`.
    criterion
        ``"gcv"``, ``"loo"``, ``"reml"`` or ``"aicc"``.
    fit_intercept
        Fit an unpenalised intercept.
    standardize
        Penalise as if the centred columns had norm 1. Sparse X stays sparse.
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
        The `Fit`, with its smoother and standard errors. It refers to the training data.
    """

    def __init__(
        self,
        lam: Any = None,
        *,
        df: float | None = None,
        criterion: str = "gcv",
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.df, self.criterion = lam, df, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, **design: Any) -> Model:
        return mf.Ridge(X, **design)


class RidgeCV(RidgeRegressor):
    """A replacement for scikit-learn's ``RidgeCV`` that also works on large sparse X.

    Parameters
    ----------
    alphas
        The values to choose from. By default every value from 0 to infinity is a candidate.
    alpha_per_target
        Choose one value for each column of y.
    criterion
        Leave-one-out error, as in scikit-learn. On large data ``"gcv"`` is faster.

    The other parameters and the attributes are those of `RidgeRegressor`.

    Attributes
    ----------
    alpha_
        The value chosen.
    best_score_
        Minus the criterion there.
    """

    def __init__(
        self,
        alphas: Any = None,
        *,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.alphas, self.alpha_per_target, self.criterion = alphas, alpha_per_target, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    def _fit_model(self, model: Model, y: Array, **options: Any) -> Fit:
        if self.alphas is None:
            return model.fit(y, per_target=self.alpha_per_target, **options)
        path = model.path(y, np.ravel(self.alphas), **options)
        scores = path.score
        if y.ndim > 1 and not self.alpha_per_target:
            scores = scores.mean(axis=1)
        return model.fit(y, path.lams[np.argmin(scores, axis=0)], **options)

    @property
    def alpha_(self) -> Any:
        """The value chosen."""
        return self.fit_.lam

    @property
    def best_score_(self) -> Any:
        """Minus the criterion at `alpha_`, computed on first use."""
        return -self.fit_.score if np.ndim(self.alpha_) else -float(np.mean(self.fit_.score))


class BoostedRidgeRegressor(RidgeRegressor):
    """Ridge regression fitted `rounds` times to its own residuals, by `mfshrink.Boosted`.

    The other parameters and the attributes are those of `RidgeRegressor`.
    """

    def __init__(
        self,
        lam: Any = None,
        *,
        rounds: int = 2,
        df: float | None = None,
        criterion: str = "gcv",
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.rounds, self.df, self.criterion = lam, rounds, df, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, **design: Any) -> Model:
        return mf.Boosted(mf.Ridge(X, **design), self.rounds)


class GradientFlowRegressor(RidgeRegressor):
    """Least-squares gradient flow stopped at time ``1 / lam``, by `mfshrink.GradientFlow`.

    The parameters and attributes are those of `RidgeRegressor`.
    """

    def _model(self, X: Any, **design: Any) -> Model:
        return mf.GradientFlow(X, **design)


class PCRegressor(RidgeRegressor):
    """Principal component regression, by `mfshrink.PCR`.

    Parameters
    ----------
    lam
        Components whose eigenvalue of X'X exceeds this are kept.
    n_components
        The number to keep, in place of `lam`.
    degree
        Soften the cut with the Bernstein polynomial of this even degree.

    The other parameters and the attributes are those of `RidgeRegressor`.
    """

    _min_samples = 2

    def __init__(
        self,
        lam: Any = None,
        *,
        n_components: int | None = None,
        degree: int | None = None,
        df: float | None = None,
        criterion: str = "gcv",
        fit_intercept: bool = True,
        standardize: bool = False,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.lam, self.n_components, self.degree = lam, n_components, degree
        self.df, self.criterion = df, criterion
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.rtol, self.random_state = rtol, random_state

    def _model(self, X: Any, **design: Any) -> Model:
        return mf.PCR(X, degree=self.degree, **design)

    def _fit_model(self, model: Model, y: Array, **options: Any) -> Fit:
        return super()._fit_model(model, y, n_components=self.n_components, **options)
