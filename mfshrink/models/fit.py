"""The result of fitting a model."""

from collections.abc import Callable
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
from scipy.special import ndtri

from mfshrink._arrays import EPS, column_peaks
from mfshrink._borrowed import computes_later
from mfshrink._checks import check_number
from mfshrink._devices.block import as_users, to_host
from mfshrink._pickling import Result
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms, score
from mfshrink.engines.description import replaced
from mfshrink.engines.problem import Problem
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.families import on_scale_of_y
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.labels import axis_of, in_order, label_rows
from mfshrink.models.saving import Saves

_EAGER_TARGETS = 16


@computes_later
class Fit(Saves, Result):
    """A model fitted to y. Whatever costs extra is computed on first use.

    Arrays have the shape and labels of y. With several targets, numbers that differ between them
    become arrays, and coefficients gain a last axis. Editing one changes no other result.

    Attributes
    ----------
    model
        The model that was fitted.
    lam
        The amount of shrinkage: a float, an array with one per target, or a tuple per axis.
    family
        The kind of response, as ``family=`` takes it.
    criterion
        The name of the criterion behind `score`.
    at_boundary
        Whether the search ended at a limit of lam, such as 0 or infinity.
    method
        The name of the route that ran, which starts with "direct" or "iterative".
    solve
        The solver's `iterations`, the relative `error` reached, and the `reason` it stopped.
    """

    family: Any = "gaussian"
    # From a fit and the mask of its missing points, to the mask of those that stay NaN.
    _gap_rule: "Callable[[Fit, Array], Array] | None" = None
    _notes: tuple[str, ...] = ()
    _narrow: "Fit | None" = None  # the fit to the other targets alone, if some are empty

    def __init__(
        self,
        model: Any,
        problem: Problem,
        lam: float | Array,
        solution: Solution,
        criterion: str,
        at_boundary: Array,
        axis_factors: tuple[float, ...] | None = None,
    ) -> None:
        self.model, self.criterion, self.solve = model, criterion, solution.report
        self.method = problem.method
        self._problem, self._lam, self._solution = problem, lam, solution
        self._at_boundary, self._axis_factors = at_boundary, axis_factors
        # The model of the targets that were fitted, and the same before any robust reweighting.
        self._model = self._given_model = model
        self._layout, self._per_target = problem.data.layout, getattr(lam, "ndim", 0) > 0
        self._lay_out()
        if problem.data.n_targets <= _EAGER_TARGETS:  # cheap now, and X may change later
            self._fitted = problem.fitted(solution)

    def _lay_out(self) -> None:
        lam, ends, layout, per_target = self._lam, self._at_boundary, self._layout, self._per_target
        self.lam: Any = layout.by_target(np.atleast_1d(lam)) if per_target else lam
        if self._axis_factors is not None:
            self.lam = tuple(lam * factor for factor in self._axis_factors)
        self.at_boundary = layout.by_target(ends) if per_target else bool(ends[0])

    def _refitted(self, lam: float | Array, at_boundary: Array, note: str) -> "Fit":
        """The same problem at another lam, with a remark that says why."""
        solution = self._problem.solve(lam)
        fit = Fit(self.model, self._problem, lam, solution, self.criterion, at_boundary)
        return fit._with(_notes=(note,))

    def _with(self, **attributes: Any) -> "Fit":
        """The same solution, presented with other attributes."""
        fit = replaced(self, **attributes)
        if "_fitted" in vars(self):
            fit._fitted = self._fitted
        fit._lay_out()
        return fit

    @cached_property
    def _fitted(self) -> Array:
        return self._problem.fitted(self._solution)

    @cached_property
    def fitted(self) -> Any:
        """The fitted values, with gaps filled in, other than those in `counts`."""
        return self._like_fitted(self._fitted)

    @cached_property
    def linear_predictor(self) -> Any:
        """The fitted values on the scale of the link, with any offset."""
        return self._like_fitted(self._fitted)

    @cached_property
    def deviance(self) -> Any:
        """The loss at the fit, without the penalty: for squared error, the weighted RSS."""
        if getattr(self._model, "ar1", 0):
            return self._layout.by_target(self._terms(self._lam, NEEDS["gcv"]).rss[0])
        weights, residuals = (
            weight_block(self._model),
            self._problem.data.values - to_host(self._fitted),
        )
        whitened = residuals if weights is None else residuals * np.sqrt(weights)
        return self._layout.by_target(np.nansum(whitened**2, axis=0))

    @cached_property
    def _unfilled(self) -> Array | None:
        if self._gap_rule is None:
            return None
        data, weights = self._problem.data, weight_block(self._given_model)
        if not data.has_gaps and (weights is None or weights.all()):
            return None
        missing = np.isnan(data.values)
        mask = self._gap_rule(self, missing if weights is None else missing | (weights == 0))
        return mask if mask.any() else None

    def _like_fitted(self, block: Array) -> Any:
        mask = self._unfilled
        return self._layout.like_y(block if mask is None else np.where(mask, np.nan, block))

    def _by_predictor(self, block: Array) -> Any:
        array = self._layout.by_target(block)
        labelled = label_rows(array, self._problem.coef_labels, self._layout.target_labels)
        return as_users(labelled, self._layout.device)

    @cached_property
    def coef(self) -> Any:
        """The coefficients, in the units of X; None for a model that has none."""
        return None if self._solution.coef is None else self._by_predictor(self._solution.coef)

    @property
    def intercept(self) -> Any:
        """The intercept; None for a model that has no coefficients."""
        intercept = self._solution.intercept
        return (
            None
            if intercept is None
            else as_users(self._layout.by_target(intercept), self._layout.device)
        )

    @cached_property
    def residuals(self) -> Any:
        """y minus the fitted values; NaN in gaps."""
        return self._layout.like_y(self._problem.data.beside(self._fitted) - self._fitted)

    @cached_property
    def loo_residuals(self) -> Any:
        """y minus its prediction from the other observations; NaN in gaps."""
        return self._layout.like_y(self._problem.loo_residuals(self._lam))

    @cached_property
    def one_sided(self) -> Any:
        """For a series, the last value of the fit to each point and those before it."""
        return self._layout.like_y(self._problem.one_sided(self._lam))

    @cached_property
    def smoother(self) -> Smoother:
        """The LinearOperator that maps y to `fitted`, with y's gaps as zero weights."""
        if self._problem.data.gaps_differ or np.any(self._lam != np.ravel(self._lam)[0]):
            raise ValueError("the targets differ in their gaps or lam, so they share no smoother")
        smoother = self._problem.smoother(float(np.ravel(self._lam)[0]))
        smoother.row_labels = self.model._observations.rows or self._layout.rows
        smoother.users_device = self._layout.device
        return smoother

    @cached_property
    def df(self) -> Estimate:
        """The degrees of freedom, tr A, counting the intercept."""
        df = self._problem.df(self._lam)
        return df.rearranged(self._layout.by_target) if np.ndim(df.value) else df

    def _terms(self, lam: Any, needs: tuple[str, ...]) -> Terms:
        self._problem.data.require_squarable()
        return self._problem.terms(np.reshape(lam, (1, -1)), needs)

    @cached_property
    def score(self) -> Any:
        """The criterion's value for each target: lower is better, and undefined is infinite."""
        problem, name = self._problem, self.criterion

        def at(lam: Any) -> Array:
            return score(name, self._terms(lam, NEEDS[name]), problem.n_observed, problem.n_unit)[0]

        scores = at(self._lam)
        is_undefined, is_zero = np.isposinf(scores), (self._lam == 0) & (name in ("gcv", "loo"))
        if name == "gcv" and np.any(is_zero) and not problem.exact:  # rounding hides a 0/0
            is_undefined |= self._noise[1] < 1e-6
        if np.any(is_limit := is_zero & is_undefined):
            scores = np.where(is_limit, at(problem.near_zero()), scores)  # 0/0, which has a limit
        return self._layout.by_target(scores)

    def _noise_at(self, lam: Any) -> tuple[Array, Array]:
        """The noise variance, and its degrees of freedom."""
        terms = self._terms(lam, ("rss", "df"))
        left_over = terms.left_over(self._problem.n_observed)
        # At lam = 0 it is a whole number, which an iterative route gives only to rounding.
        left_over = np.where((lam == 0) & (left_over < 1e-6), 0.0, left_over)
        noise_var = (terms.rss / np.where(left_over > 0, left_over, np.nan))[0]
        if np.any(lam == 0):  # rows that repeat exactly leave only rounding
            weights, peaks = (
                weight_block(self._given_model),
                column_peaks(self._problem.data.filled),
            )
            rounding = (16 * EPS * peaks) ** 2 * (1 if weights is None else weights.max(axis=0))
            noise_var = np.where((lam == 0) & (noise_var < rounding), 0.0, noise_var)
        return noise_var, left_over[0]

    @cached_property
    def _noise(self) -> tuple[Array, Array]:
        return self._noise_at(self._lam)

    @property
    def _noise_var(self) -> Array:
        return self._noise[0]

    @property
    def noise_var(self) -> Any:
        """The noise variance at weight 1, RSS / (n - df); NaN if the fit interpolates."""
        return self._layout.by_target(self._noise_var)

    @cached_property
    def _posterior(self) -> tuple[Any, Array]:
        """The lam and the noise variance behind posterior standard errors.

        As a fit comes to interpolate, the noise variance falls in proportion to lam, and the
        variance between the observations rises as 1 / lam. Their product has a limit.
        """
        problem, lam, (noise_var, left_over) = self._problem, self._lam, self._noise
        if not np.any(is_limit := (lam == 0) & ~((noise_var > 0) & (left_over > 0.5))):
            return lam, noise_var
        near = problem.near_zero()
        lam = np.where(is_limit, near, lam) if np.ndim(lam) else near
        noise_var = self._noise_at(lam)[0]
        if problem.exact and np.any(has_spare := is_limit & (left_over > 0.5)):
            # Spare rows that are fitted exactly say nothing of the prior. The penalty does.
            terms = self._terms(lam, ("penalised_rss", "df"))
            prior = terms.penalised_rss[0] / np.maximum(terms.df[0] - problem.n_unit, 1)
            noise_var = np.where(has_spare, prior, noise_var)
        return lam, noise_var

    @cached_property
    def _variance(self) -> Array:
        return self._problem.variance(self._posterior[0])

    @cached_property
    def _stderr(self) -> Array:
        stderr = np.sqrt(self._variance * self._posterior[1])
        if not np.any(is_exact := (self._lam == 0) & ~(self._noise_var > 0)):
            return stderr
        # The limit at the observations themselves is 0, which no small lam reaches.
        masks = self._problem.data.observed, weight_block(self._given_model)
        is_seen = reduce(np.logical_and, (mask > 0 for mask in masks if mask is not None), is_exact)
        return np.where(is_seen, 0.0, stderr)

    @property
    def stderr(self) -> Any:
        """Posterior standard errors of the fitted values, which allow for bias."""
        return self._layout.like_y(self._stderr)

    @cached_property
    def coef_stderr(self) -> Any:
        """Sampling standard errors of the coefficients, which do not allow for bias."""
        return self._by_predictor(np.sqrt(self._problem.coef_variance(self._lam) * self._noise_var))

    @cached_property
    def _prediction_sd(self) -> Array:
        """Of a new observation about the fit. Where the weight is 0 its noise is the average."""
        problem, (lam, noise_var), spreads = self._problem, self._posterior, np.ones(1)
        if (weights := weight_block(self._given_model)) is not None:
            spreads = np.divide(1, weights, out=np.full(weights.shape, np.nan), where=weights > 0)
            spreads = np.where(weights > 0, spreads, np.nanmean(spreads, axis=0))
        if problem.exact and np.any(at_zero := lam != self._lam):
            # The residuals of a near interpolant see only the fastest wiggles, which understate
            # how a smooth curve bends across a gap. REML's scale counts the whole penalty.
            left_over = np.maximum(problem.n_observed - problem.n_unit, 1)
            whole = self._terms(lam, NEEDS["reml"]).penalised_rss[0] / left_over
            noise_var = np.where(at_zero, np.maximum(noise_var, whole), noise_var)
        return np.sqrt((self._variance + spreads) * noise_var)

    def band(self, level: float = 0.95, *, prediction: bool = False) -> tuple[Any, Any]:
        """The lower and upper edges of a pointwise band for the true values.

        With `prediction`, the band is for a new observation, and so includes the noise.
        """
        quantile = ndtri((1 + check_number(level, "level", 0, 1, strict=True)) / 2)
        reach = quantile * (self._prediction_sd if prediction else self._stderr)
        return self._like_fitted(self._fitted - reach), self._like_fitted(self._fitted + reach)

    def predict(
        self, new: Any, deriv: int = 0, *, offset: Any = None, return_stderr: bool = False
    ) -> Any:
        """Values on the scale of y, at new rows of X or, for a series, at new x (with ``deriv=``).

        `offset` is that of the new points, and 0 by default. With `return_stderr`, a pair: the
        values and their posterior standard errors.
        """
        new, stderr = in_order(new, self._problem.coef_labels), None
        if offset is not None:
            offset = self._layout.offset_of_new(offset, axis_of(new, 0))

        def options(deriv: int) -> dict[str, int]:
            return {} if deriv == 0 else {"deriv": deriv}

        @lru_cache(typed=True)
        def predictor(deriv: int) -> Array:
            return self._problem.predict(self._lam, self._solution, new, **options(deriv))

        if return_stderr:
            predictor(deriv)  # which checks the arguments
            lam, noise_var = self._posterior
            variance = self._problem.prediction_variance(lam, new, **options(deriv))
            stderr = np.sqrt(variance * noise_var)
        blocks = on_scale_of_y(self.family, predictor, deriv, offset, stderr)
        arranged = tuple(self._layout.like_new(block, new) for block in blocks)
        return arranged if return_stderr else arranged[0]

    @property
    def empty(self) -> Any:
        """Whether each target has too few observations to be fitted, and so is NaN."""
        return self._layout.by_target(self._layout.empty)

    @cached_property
    def counts(self) -> dict[str, int]:
        """How many targets (or components of a graph) are ``"empty"``, how many missing points are
        left ``"unfilled"``, and how many points a robust fit has ``"dropped"``.
        """
        problem, dropped, final = self._problem, 0, weight_block(self._model)
        if final is not None and self._model is not self._given_model:
            given = weight_block(self._given_model)
            seen = ~np.isnan(problem.data.values) & (True if given is None else given > 0)
            dropped = int(np.count_nonzero(seen & (final == 0)))
        return {
            "empty": int(np.count_nonzero(self.empty) + getattr(problem, "n_empty", 0)),
            "unfilled": 0 if self._unfilled is None else int(np.count_nonzero(self._unfilled)),
            "dropped": dropped,
        }

    @cached_property
    def remarks(self) -> list[str]:
        """What a reader of the results should know, such as that residuals are correlated."""
        return [*self._notes, *self._model._remarks(self._narrow or self)]

    def _noise_rows(self) -> dict[str, str]:
        return {"noise variance": brief(self.noise_var)}

    def summary(self) -> str:
        """A few lines for a person to read. This computes `df` and `score`."""
        solve = self.solve
        steps = f", {solve.iterations} iterations, error {solve.error:.1e}" * (solve.iterations > 0)
        rows = {
            "observations": brief(self._problem.n_observed),
            "lam": brief(self.lam) + " (a limit of its range)" * bool(np.any(self.at_boundary)),
            "df": (self._narrow or self).df.summary(),
            self.criterion: brief(self.score),
            **self._noise_rows(),
            "solve": f"{self.method}; {solve.reason}{steps}",
        }
        return summary_text(repr(self.model), rows, self.counts, self.remarks)

    def __repr__(self) -> str:
        return f"Fit({self.model!r}, lam={brief(self.lam)})"
