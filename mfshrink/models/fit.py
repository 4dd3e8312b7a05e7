"""The result of fitting a model."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.labels import axis_of, in_order, label_rows
from mfshrink.models.criteria import NEEDS, Terms, score
from mfshrink.models.problem import Problem
from mfshrink.smoothers.base import Smoother, Solution

_EAGER_TARGETS = 16
_SQUARABLE = 1e152


class Fit:
    """A model fitted to y. Whatever costs extra is computed on first use.

    Arrays have the shape and labels of y. With several targets, numbers that differ between them
    become arrays, and coefficients gain a last axis. Copy `fitted` or `coef` before changing it:
    later results are computed from them.

    Attributes
    ----------
    model
        The model that was fitted.
    lam
        The amount of shrinkage: a float, an array with one per target, or a tuple per axis.
    criterion
        The name of the criterion behind `score`.
    at_boundary
        Whether the search ended at a limit of lam, such as 0 or infinity.
    solve
        The solver's `iterations`, the relative `error` reached, and the `reason` it stopped.
    """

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
        self._problem, self._lam, self._solution = problem, lam, solution
        self._layout = layout = problem.data.layout
        self.lam: Any = layout.by_target(lam) if np.ndim(lam) else lam
        if axis_factors is not None:
            self.lam = tuple(lam * factor for factor in axis_factors)
        self.at_boundary = layout.by_target(at_boundary) if np.ndim(lam) else bool(at_boundary[0])
        if problem.data.n_targets <= _EAGER_TARGETS:  # cheap now, and X may change later
            self._fitted = problem.fitted(solution)

    @cached_property
    def _fitted(self) -> Array:
        return self._problem.fitted(self._solution)

    @cached_property
    def fitted(self) -> Any:
        """The fitted values, with gaps filled in."""
        return self._layout.like_y(self._fitted)

    def _by_predictor(self, block: Array) -> Any:
        array = self._layout.by_target(block)
        return label_rows(array, self._problem.coef_labels, self._layout.target_labels)

    @cached_property
    def coef(self) -> Any:
        """The coefficients, in the units of X; None for a model that has none."""
        return None if self._solution.coef is None else self._by_predictor(self._solution.coef)

    @property
    def intercept(self) -> Any:
        """The intercept; None for a model that has no coefficients."""
        intercept = self._solution.intercept
        return None if intercept is None else self._layout.by_target(intercept)

    @cached_property
    def residuals(self) -> Any:
        """y minus the fitted values; NaN in gaps."""
        return self._layout.like_y(self._problem.data.values - self._fitted)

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
        return self._problem.smoother(float(np.ravel(self._lam)[0]))

    @cached_property
    def df(self) -> Estimate:
        """The degrees of freedom, tr A, counting the intercept."""
        df = self._problem.df(self._lam)
        return df.rearranged(self._layout.by_target) if np.ndim(df.value) else df

    def _terms(self, needs: tuple[str, ...]) -> Terms:
        if (largest := self._problem.data.largest) and not 1 / _SQUARABLE < largest < _SQUARABLE:
            raise ValueError(
                f"y reaches {largest:.3g}, whose square is out of range: rescale y to get a score, "
                "a noise variance or standard errors"
            )
        return self._problem.final_terms(np.reshape(self._lam, (1, -1)), needs)

    @cached_property
    def score(self) -> Any:
        """The criterion's value for each target: lower is better, and undefined is infinite."""
        problem, terms = self._problem, self._terms(NEEDS[self.criterion])
        scores = score(self.criterion, terms, problem.n_observed, problem.n_unit)
        return self._layout.by_target(scores[0])

    @cached_property
    def _noise_var(self) -> Array:
        terms = self._terms(("rss", "df"))
        left_over = terms.left_over(self._problem.n_observed)
        return (terms.rss / np.where(left_over > 0, left_over, np.nan))[0]

    @property
    def noise_var(self) -> Any:
        """The noise variance at weight 1, RSS / (n - df); NaN if the fit interpolates."""
        return self._layout.by_target(self._noise_var)

    @cached_property
    def _stderr(self) -> Array:
        return np.sqrt(self._problem.variance(self._lam) * self._noise_var)

    @property
    def stderr(self) -> Any:
        """Posterior standard errors of the fitted values, which allow for bias."""
        return self._layout.like_y(self._stderr)

    @cached_property
    def coef_stderr(self) -> Any:
        """Sampling standard errors of the coefficients, which do not allow for bias."""
        return self._by_predictor(np.sqrt(self._problem.coef_variance(self._lam) * self._noise_var))

    def band(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper edges of a pointwise band for the true values."""
        reach = ndtri((1 + check_number(level, "level", 0, 1, strict=True)) / 2) * self._stderr
        return self._layout.like_y(self._fitted - reach), self._layout.like_y(self._fitted + reach)

    def predict(self, new: Any, *args: Any, return_stderr: bool = False, **options: Any) -> Any:
        """Values at new rows of X or, for a spline, at new x (with ``deriv=``).

        With `return_stderr`, a pair: the values and their posterior standard errors.
        """

        def arrange(block: Array) -> Any:
            return label_rows(self._layout.by_target(block), axis_of(new, 0), targets)

        targets, new = self._layout.target_labels, in_order(new, self._problem.coef_labels)
        values = arrange(self._problem.predict(self._lam, self._solution, new, *args, **options))
        if not return_stderr:
            return values
        variance = self._problem.prediction_variance(self._lam, new, *args, **options)
        return values, arrange(np.sqrt(variance * self._noise_var))

    def summary(self) -> str:
        """A few lines for a person to read. This computes `df` and `score`."""
        solve = self.solve
        steps = f", {solve.iterations} iterations, error {solve.error:.1e}" * (solve.iterations > 0)
        rows = {
            "observations": _brief(self._problem.n_observed),
            "lam": _brief(self.lam) + " (a limit of its range)" * bool(np.any(self.at_boundary)),
            "df": self.df.summary(),
            self.criterion: _brief(self.score),
            "noise variance": _brief(self.noise_var),
            "solve": f"{solve.reason}{steps}",
        }
        return "\n".join([repr(self.model), *(f"  {name:15}{text}" for name, text in rows.items())])

    def __repr__(self) -> str:
        return f"Fit({self.model!r}, lam={_brief(self.lam)})"


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    low, high = np.min(value), np.max(value)
    show = "d" if np.issubdtype(np.asarray(value).dtype, np.integer) else ".6g"
    return f"{low:{show}} to {high:{show}}" if low < high else f"{low:{show}}"
