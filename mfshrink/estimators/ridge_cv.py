"""Ridge regression with the interface of scikit-learn's ``RidgeCV``."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from mfshrink._checks import check_choice
from mfshrink._types import Array
from mfshrink.estimators.base import is_implicit
from mfshrink.estimators.linear import RidgeRegressor, flat_if_single
from mfshrink.models.base import Model
from mfshrink.parallel.calls import dask_array_in

_USUAL_ALPHAS = (0.1, 1.0, 10.0)

Metadata = dict[str, Any]


class RidgeCV(RidgeRegressor):
    """A replacement for scikit-learn's ``RidgeCV`` that also works on large sparse X.

    Parameters
    ----------
    alphas
        The values to choose from. By default every value from 0 to infinity is a candidate; with
        `scoring`, `cv` or `store_cv_results`, 0.1, 1 and 10 are.
    scoring
        The name of a scorer, or a function ``(estimator, X, y)`` to maximise. The default is minus
        the mean squared error, or R^2 with `cv`.
    cv
        A number of folds, a splitter, or pairs of training and test rows. By default each row is
        left out in turn, which needs no refits.
    gcv_mode
        ``"svd"`` and ``"eigen"`` both ask for the direct route, which is exact at any size that it
        takes. By default, or with ``"auto"``, large data gets the iterative one.
    store_cv_results
        Keep `cv_results_`.
    alpha_per_target
        Choose one value for each column of y.
    criterion
        Leave-one-out error, as in scikit-learn. On large data ``"gcv"`` is faster.

    The other parameters and attributes are those of `RidgeRegressor`.

    Attributes
    ----------
    alpha_
        The value chosen.
    best_score_
        Its score, or minus the criterion there.
    cv_results_
        Of shape ``(*y.shape, len(alphas))``: the weighted squared leave-one-out errors or, with
        `scoring`, the leave-one-out predictions.
    """

    def __init__(
        self,
        alphas: Any = None,
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
        criterion: str | None = "loo",
        standardize: bool = False,
        penalty: Any = None,
        rtol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.alphas, self.scoring, self.cv, self.gcv_mode = alphas, scoring, cv, gcv_mode
        self.store_cv_results, self.alpha_per_target = store_cv_results, alpha_per_target
        self.fit_intercept, self.standardize, self.penalty = fit_intercept, standardize, penalty
        self.criterion, self.rtol, self.random_state = criterion, rtol, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose alpha and fit y. With metadata routing, `params` go to the scorer and splitter."""
        self._check_options(X)
        alphas = self._read_alphas()
        dtype = np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64
        X, y, weights = self._read(X, y, sample_weight)
        for_scorer, for_splitter = self._route(weights, params)
        model, options = self._model(X, weights), self._options()
        response, results = flat_if_single(y), None
        per_target = self.alpha_per_target and response.ndim > 1
        # scikit-learn's mean error counts the rows of weight 0, and ours does not.
        share = 1 if weights is None or self.criterion != "loo" else np.mean(weights > 0)
        if alphas is None:
            fit = model.fit(response, per_target=per_target, **options)
            best = -share * (fit.score if per_target else np.mean(fit.score))
        else:
            if self.cv is not None:
                scores = self._fold_scores(X, y, weights, alphas, options, for_scorer, for_splitter)
            elif self.scoring is not None or self.store_cv_results:
                scores, results = self._loo_scores(model, y, weights, alphas, options, for_scorer)
            else:
                scores = -share * model.path(response, alphas, **options).score
            if not per_target:
                scores = scores.reshape(len(alphas), -1).mean(axis=1)
            chosen = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
            fit = model.fit(response, alphas[chosen], **options)
            best = np.fmax.reduce(scores, axis=0)
        self._keep(fit)
        self.alpha_, self.best_score_ = self.lam_, best
        self.coef_ = self.coef_.astype(dtype, copy=False)
        intercept = np.reshape(self.intercept_, y.shape[1:]).astype(dtype)[()]
        self.intercept_ = intercept if self.fit_intercept else 0.0
        if results is not None:
            self.cv_results_ = results.astype(dtype, copy=False)
        elif hasattr(self, "cv_results_"):  # from an earlier fit
            del self.cv_results_
        return self

    def _options(self) -> dict[str, Any]:
        method = "direct" if self.gcv_mode in ("svd", "eigen") and self.cv is None else "auto"
        return super()._options() | {"method": method}

    def _check_options(self, X: Any) -> None:
        if self.gcv_mode is not None:
            check_choice(self.gcv_mode, "gcv_mode", ("auto", "svd", "eigen"))
        if self.gcv_mode == "svd" and sp.issparse(X):
            message = "The 'svd' mode is not supported for sparse X: leave gcv_mode out"
            warnings.warn(message, FutureWarning, stacklevel=3)
        for name in ("store_cv_results", "alpha_per_target"):
            check_scalar(getattr(self, name), name, (bool, np.bool_))
            if self.cv is not None and getattr(self, name):
                raise ValueError(f"cv!=None and {name}=True are incompatible")
        if self.cv is not None and is_implicit(X) and dask_array_in(X) is None:
            raise ValueError("cv picks rows of X, so X cannot be a LinearOperator or a dask frame")
        if self._needs_alphas() and self.criterion not in ("loo", None):
            raise ValueError(
                f"criterion={self.criterion!r} cannot go with scoring, cv or store_cv_results"
            )

    def _needs_alphas(self) -> bool:
        return self.scoring is not None or self.cv is not None or self.store_cv_results

    def _read_alphas(self) -> Array | None:
        if self.alphas is None:
            return np.array(_USUAL_ALPHAS) if self._needs_alphas() else None
        alphas = np.asarray(self.alphas, object).ravel()
        if not alphas.size:
            raise ValueError("alphas is empty")
        ends = "neither" if self.cv is None else "left"
        for index, alpha in enumerate(alphas):
            check_scalar(alpha, f"alphas[{index}]", Real, min_val=0.0, include_boundaries=ends)
        return alphas.astype(np.float64)

    def _scorer(self) -> Any:
        if self.scoring is not None:
            return check_scoring(self, self.scoring)
        r2 = get_scorer("r2")
        return r2.set_score_request(sample_weight=True) if _is_routing() else r2

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` sends metadata, such as ``groups``: to the scorer and the splitter."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(scorer=self._scorer(), method_mapping=_from_fit("score"))
        return router.add(splitter=self.cv, method_mapping=_from_fit("split"))

    def _route(self, weights: Array | None, params: Metadata) -> tuple[Metadata, Metadata]:
        """The arguments of the scorer, and those of the splitter."""
        given = {} if weights is None else {"sample_weight": weights}
        if _is_routing():
            routed = process_routing(self, "fit", **given, **params)
            return routed.scorer.score, routed.splitter.split
        if params:
            raise TypeError(
                f"RidgeCV.fit() got an unexpected keyword argument {next(iter(params))!r}: "
                "metadata needs sklearn.set_config(enable_metadata_routing=True)"
            )
        return given, {}

    def _loo_scores(
        self,
        model: Model,
        y: Array,
        weights: Array | None,
        alphas: Array,
        options: dict[str, Any],
        metadata: Metadata,
    ) -> tuple[Array, Array | None]:
        """A row of scores for each alpha, and `cv_results_` if they are wanted."""
        scorer, scores = self._scorer(), []
        results = np.empty((*y.shape, len(alphas))) if self.store_cv_results else None
        for index, errors in enumerate(model.path(y, alphas, **options).loo_residuals):
            if self.scoring is None:
                values = errors**2 if weights is None else (weights * errors.T**2).T
                scores.append(-values.mean(axis=0))
            else:
                values = y - errors
                apart = self.alpha_per_target and y.ndim > 1
                pairs = zip(values.T, y.T, strict=True) if apart else [(values, y)]
                scores.append([_score(scorer, _Predictions(), v, t, metadata) for v, t in pairs])
            if results is not None:
                results[..., index] = values
        return np.array(scores), results

    def _fold_scores(
        self,
        X: Any,
        y: Array,
        weights: Array | None,
        alphas: Array,
        options: dict[str, Any],
        for_scorer: Metadata,
        for_splitter: Metadata,
    ) -> Array:
        """The mean score of each alpha. One path in each fold serves them all."""
        X, scorer, scores = X.tocsr() if sp.issparse(X) else X, self._scorer(), []
        for train, test in check_cv(self.cv).split(X, y, **for_splitter):
            model = self._model(X[train], None if weights is None else weights[train])
            path = model.path(flat_if_single(y[train]), alphas, **options)
            metadata = {
                name: np.asarray(value)[test] if np.shape(value)[:1] == y.shape[:1] else value
                for name, value in for_scorer.items()
            }
            held_out = X[test], y[test], metadata
            fits = map(_fitted_ridge, alphas, path.coef, path.intercept)
            scores.append([_score(scorer, ridge, *held_out) for ridge in fits])
        if not scores:
            raise ValueError("cv gave no folds: a generator of splits serves one fit only")
        return np.mean(scores, axis=0)


class _Predictions(RegressorMixin, BaseEstimator):
    """Lets a scorer, which wants an estimator and its X, judge predictions already made."""

    def predict(self, predictions: Array) -> Array:
        return predictions


def _fitted_ridge(alpha: float, coef: Array, intercept: Any) -> RidgeRegressor:
    ridge = RidgeRegressor(alpha)
    ridge.lam_, ridge.coef_, ridge.intercept_ = alpha, coef.T, intercept
    return ridge


def _score(scorer: Any, estimator: Any, X: Any, y: Array, metadata: Metadata) -> float:
    try:
        return scorer(estimator, X, y, **metadata)
    except TypeError as error:
        if _is_routing() or "unexpected keyword argument 'sample_weight'" not in str(error):
            raise
    warnings.warn("scoring takes no sample_weight, so the scores are unweighted", stacklevel=2)
    return scorer(estimator, X, y)


def _from_fit(method: str) -> MethodMapping:
    return MethodMapping().add(caller="fit", callee=method)


def _is_routing() -> bool:
    return get_config()["enable_metadata_routing"]
