"""The results of a fit with a family or an offset, on the scale of y."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri

from mfshrink._borrowed import computes_later
from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.fitting.families import GAUSSIAN, are_counts
from mfshrink.fitting.likelihood import Likelihood
from mfshrink.fitting.summary import brief
from mfshrink.models.fit import Fit


@computes_later
class FamilyFit(Fit):
    """A `Fit` of the working problem, whose private results are on the scale of the link and lack
    the offset.
    """

    _likelihood: Likelihood
    _data: Data
    _offset: Array | None  # as given, with -inf where there is no exposure

    @classmethod
    def of(cls, fit: Fit, likelihood: Likelihood, data: Data, offset: Array | None) -> Self:
        """The fit of a working problem, as that of the response behind it."""
        result = object.__new__(cls)
        vars(result).update(vars(replaced(fit)), _likelihood=likelihood, _data=data)
        result.family, result._offset = likelihood.family.as_given, offset
        if "_fitted" in vars(fit):
            result._fitted = fit._fitted
        return result

    def _eta(self, predictor: Array) -> Array:
        return predictor if self._offset is None else predictor + self._offset

    def _mean(self, predictor: Array) -> Array:
        return self._likelihood.family.mean(self._eta(predictor))

    @property
    def _is_plain(self) -> bool:
        """Whether only an offset sets it apart from least squares."""
        return self._likelihood.family is GAUSSIAN and self._likelihood.dispersion is None

    @cached_property
    def fitted(self) -> Any:
        """The fitted means."""
        return self._like_fitted(self._mean(self._fitted))

    @cached_property
    def linear_predictor(self) -> Any:
        """The fitted values on the scale of the link, with any offset."""
        return self._like_fitted(self._eta(self._fitted))

    @cached_property
    def residuals(self) -> Any:
        """y minus the fitted means; NaN in gaps."""
        return self._layout.like_y(self._data.values - self._mean(self._fitted))

    @cached_property
    def loo_residuals(self) -> Any:
        """y minus its prediction from the other observations, by one Newton step."""
        left_out = self._problem.data.values - self._problem.loo_residuals(self._lam)
        if (seen := self._likelihood.seen) is not None:
            left_out = np.where(seen, left_out, self._fitted)
        return self._layout.like_y(self._data.values - self._mean(left_out))

    @cached_property
    def one_sided(self) -> Any:
        """Only squared error has this."""
        if self._likelihood.family is not GAUSSIAN:
            raise AttributeError("a family's weights depend on later points: it has no one_sided")
        return self._layout.like_y(self._mean(self._problem.one_sided(self._lam)))

    @cached_property
    def _deviance(self) -> Array:
        return self._likelihood.deviance(self._likelihood.masked(self._fitted))

    @cached_property
    def deviance(self) -> Any:
        """The loss at the fit, without the penalty or the dispersion."""
        return super().deviance if self._is_plain else self._layout.by_target(self._deviance)

    def _noise_at(self, lam: Any) -> tuple[Array, Array]:
        if self._is_plain:
            return super()._noise_at(lam)
        likelihood, count = self._likelihood, self._problem.n_observed
        predictor = likelihood.masked(self._fitted)
        least, most = likelihood.dispersion_range(predictor)
        if np.all(least == most):
            return np.full(predictor.shape[1], least), np.full(predictor.shape[1], np.inf)
        terms = self._terms(lam, NEEDS["gcv"])
        left_over = terms.left_over(count)[0]
        noise = likelihood.dispersion_at(predictor, terms.rss[0], terms.df[0])
        return np.where(left_over > 0, noise, np.nan), left_over

    @cached_property
    def score(self) -> Any:
        """Laplace's criterion; or any other that was named, of the working problem."""
        if self._is_plain or self.criterion != "reml":
            return super().score
        problem, noise = self._problem, self._noise_var
        terms = self._terms(self._lam, ("rss", *NEEDS["reml"]))
        loss = self._deviance + (terms.penalised_rss - terms.rss)[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = loss / noise + (problem.n_observed - problem.n_unit) * np.log(noise)
        return self._layout.by_target(np.nan_to_num(scores + terms.log_det[0], nan=np.inf))

    @cached_property
    def _mean_stderr(self) -> Array:
        return self._stderr * self._likelihood.family.slope(self._eta(self._fitted))

    @property
    def stderr(self) -> Any:
        """Posterior standard errors of the fitted means, by the delta method."""
        return self._layout.like_y(self._mean_stderr)

    def band(self, level: float = 0.95, *, prediction: bool = False) -> tuple[Any, Any]:
        """The edges of a pointwise band for the true means, which is even on the link's scale.

        With `prediction`, the band is for a new observation.
        """
        tail = (1 - check_number(level, "level", 0, 1, strict=True)) / 2
        if prediction and self._likelihood.family is not GAUSSIAN:
            low, high = self._predictive(tail)
        else:
            reach = -ndtri(tail) * (self._prediction_sd if prediction else self._stderr)
            low, high = self._mean(self._fitted - reach), self._mean(self._fitted + reach)
            if self._likelihood.family.name == "poisson":
                high = np.fmin(high, self._most_count(tail))
        return self._like_fitted(low), self._like_fitted(high)

    def _most_count(self, tail: float) -> Array:
        """A mean that a count rules out by itself. In a run of zeros the link sets no limit."""
        weights = 1.0 if self._likelihood.weights is None else self._likelihood.weights
        with np.errstate(divide="ignore", invalid="ignore"):
            event = self._noise_var / weights
            return event * (np.sqrt(self._mean(self._fitted) / event + 1) - ndtri(tail)) ** 2

    def _predictive(self, tail: float) -> tuple[Array, Array]:
        """Quantiles of the beta or gamma law with a new observation's mean and variance."""
        likelihood, mean = self._likelihood, self._mean(self._fitted)
        family, weights = likelihood.family, likelihood.weights
        if family.link == "identity":
            raise ValueError("an expectile has no band for new observations: fit two expectiles")
        if weights is None:
            weights = np.ones((1, 1))
        elif likelihood.seen is not None:
            weights = np.where(likelihood.seen, weights, weights.mean(0, where=likelihood.seen))
        is_whole = are_counts(likelihood.y, None)
        trials = np.where(is_whole, 1, weights)
        if family.name == "binomial":  # a y of 0 or 1 is one trial, however much its row counts
            weights = np.where(is_whole, self._noise_var, weights)
        unit = {"binomial": mean * (1 - mean), "poisson": mean, "gamma": mean**2}[family.name]
        variance = self._noise_var * unit / weights + self._mean_stderr**2
        with np.errstate(divide="ignore", invalid="ignore"):
            if family.link == "logit":
                size = np.maximum(unit / variance - 1, 1e-3)
                edges = [betaincinv(size * mean, size * (1 - mean), p) for p in (tail, 1 - tail)]
            else:
                scale = variance / mean
                edges = [scale * gammaincinv(mean / scale, p) for p in (tail, 1 - tail)]
        low, high = (np.where(unit > 0, edge, mean) for edge in edges)
        is_open = np.isinf(self._stderr)
        low, high = np.where(is_open, 0, low), np.where(is_open, family.bounds[1], high)
        if family.name == "gamma":
            return low, high
        # Rates that are rounded or rescaled show by their zeros that they still come in events.
        y, is_counted = self._data.values, is_whole | are_counts(likelihood.y, likelihood.weights)
        slack = 0.75 * self._noise_var / weights * (has_zeros := (y == 0).any(axis=0))
        event = np.gcd.reduce(np.rint(np.nan_to_num(y * trials).clip(0, 2**53)).astype(np.int64))
        trials = trials / np.where(has_zeros, np.maximum(event, 1), 1)
        low = np.where(is_counted, np.floor(low * trials + 0.25) / trials, low - slack)
        high = np.where(is_counted, np.ceil(high * trials - 0.25) / trials, high + slack)
        # A sum of random events is 0 at least so often, however fine the unit of y.
        low *= ~has_zeros | (mean**2 > -np.log(tail) * variance)
        return low.clip(*family.bounds), high.clip(*family.bounds)

    def _noise_rows(self) -> dict[str, str]:
        if self._is_plain:
            return super()._noise_rows()
        rows = {"deviance": brief(self.deviance), "dispersion": brief(self.noise_var)}
        return {"family": str(self.family), **rows}

    @cached_property
    def remarks(self) -> list[str]:
        """What a reader of the results should know."""
        return super().remarks if self._is_plain else list(self._notes)
