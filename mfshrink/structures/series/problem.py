"""The Problem of every model that is solved directly along one axis."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import EPS, column_products, least_positive
from mfshrink._checks import check_integer
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Solution
from mfshrink.estimate import Estimate
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.smoother import SeriesSmoother
from mfshrink.structures.series.system import Curve, System, widened

_SQUARES = ("penalised_rss", "rss", "press")


class SeriesProblem(Problem):
    """Evaluates many lams, or many targets, side by side.

    `solver` gives the `System` for any block of weights.
    """

    method = "direct: information filter"

    def __init__(
        self,
        points: Points,
        solver: Callable[[Array | None], System],
        weights: Array | None,
        data: Data,
        settings: Settings,
    ) -> None:
        super().__init__(data, settings)
        self._points, self._solver, self._system = points, solver, solver(weights)
        self._y = self._system.prepare(data.values)
        self._curves: dict[bytes, Curve] = {}
        self.n_unit = self._system.n_unit
        if points.has_cuts:
            self._check_pieces()

    def _check_pieces(self) -> None:
        """Penalty weights of 0 free more directions, and the data must fix each of them."""
        system = self._system
        if place := self._for_targets(system.loose_place, system.unit, shared=True):
            raise ValueError(
                f"penalty weights of 0 cut off {place} from too few observed values to fix it"
            )
        self.n_unit = np.rint(self._evaluate(np.array([[np.inf]]), ["df"])["df"][0]).astype(int)

    @cached_property
    def _weights(self) -> Array | None:
        """With zeros in the gaps: one column, or one per target if they differ."""
        weights, observed = self._system.weights, self.data.observed
        if observed is None:
            return weights
        return observed.astype(np.float64) if weights is None else weights * observed

    @property
    def _uneven(self) -> bool:
        weights = self._system.weights
        return (weights is not None and weights.shape[1] > 1) or self.data.gaps_differ

    @cached_property
    def n_observed(self) -> Any:  # type: ignore[override]
        if self._weights is None:
            return self._system.size
        counts = np.count_nonzero(self._weights, axis=0)
        return counts if self._uneven else int(counts[0])

    def smoother(self, lam: float) -> SeriesSmoother:
        if self._uneven:
            raise ValueError(
                "the targets differ in their gaps or weights, so they share no smoother"
            )
        system = self._solver(self._weights) if self.data.has_gaps else self._system
        return SeriesSmoother(system, lam, int(np.ravel(self.n_unit)[0]))

    def _span(self, *, wide: bool) -> Span:
        low, high, step = self._system.reach(wide)
        if (weights := self._system.weights) is not None:
            largest = weights.max()
            low *= max(min(least_positive(weights), largest), 1e-16 * largest)
            high *= largest
        return Span(low, high, step=step)

    def profile(self, needs: Collection[str]) -> Profile:
        return ExactProfile(self._span(wide=False), self._search_terms, self._wider)

    def _wider(self, lams: Array, needs: Collection[str]) -> Profile | None:
        """Look much further, once, if a search ends on an end of the usual range.

        Beyond that range only an exact df can lie, or the best lam for nearly tied points.
        """
        for_df, span = is_for_df(needs), self._span(wide=False)
        is_low = (for_df or self._points.abscissa is not None) and lams.min() < span.low * 1.001
        if is_low or (for_df and lams.max() > span.high / 1.001):
            return ExactProfile(self._span(wide=True), self._search_terms)
        return None

    @cached_property
    def _centred(self) -> tuple[Array, Array]:
        """The prepared data less a typical value, and the sum of squares that is only rounding."""
        values, weights = self.data.values, self._weights
        if weights is None:
            level, total = values[0], float(len(values))
            centred = values - level
            squares = column_products(centred, centred)
        else:
            weights = widened(weights / self._system.weight_unit, values.shape[1])
            level, total = (
                values[weights.argmax(axis=0), range(values.shape[1])],
                weights.sum(axis=0),
            )
            centred = np.where(weights > 0, values - level, np.nan)
            squares = np.nansum(weights * centred**2, axis=0)
        rounding = EPS**2 * (4 * total * level**2 + 16 * len(values) * squares)
        return self._system.prepare(centred), rounding

    @cached_property
    def _unpenalised(self) -> Array:
        """Which targets are fitted exactly at every lam."""
        return (
            self._evaluate(np.array([[np.inf]]), ["penalised_rss"])["penalised_rss"][0]
            <= self._centred[1]
        )

    def _evaluate(
        self, lams: Array, needs: Collection[str], system: System | None = None
    ) -> dict[str, Array]:
        """The system's terms, of shape (lams, targets), with the longer axis side by side."""
        system = self._system if system is None else system
        y = self._centred[0] if any(name in needs for name in _SQUARES) else self._y
        if y is self._y and lams.shape[1] == 1 and not self._uneven:
            y = y[:, :1]
        lams = widened(lams, y.shape[1])
        if y.shape[1] >= min(len(lams), 8):
            parts, axis = [system.terms(y, row, needs) for row in lams], 0
        else:
            parts, axis = (
                [
                    system.for_target(j).terms(widened(y[:, j : j + 1], len(lams)), column, needs)
                    for j, column in enumerate(lams.T)
                ],
                1,
            )
        names = [name for name in parts[0] if name in needs or name == "residual_df"]
        return {name: np.stack([part[name] for part in parts], axis) for name in names}

    def _search_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = self._evaluate(lams, needs)
        for name in terms.keys() & _SQUARES:
            if (terms[name] <= 4 * self._centred[1]).any():
                terms[name] = np.where(self._unpenalised, 0.0, terms[name])
            terms[name] = terms[name] * self._system.weight_unit
        return Terms(**terms)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = self._search_terms(lams, needs)
        if "log_det" in needs:
            # One constant for every ar1, so that their scores can be compared.
            plain = self._system.independent
            limit = self._evaluate(np.array([[np.inf]]), ["log_det"], plain)["log_det"]
            terms = replace(terms, log_det=terms.log_det - limit)
        if "df" in needs:
            left_over = terms.left_over(self.n_observed)
            interpolates = ((lams == 0) & (left_over < 1e-6)) | (self.n_observed == self.n_unit)
            terms = replace(terms, residual_df=np.where(interpolates, 0.0, left_over))
        return terms

    def df(self, lam: float | Array) -> Estimate:
        df = self._evaluate(np.reshape(lam, (1, -1)), ["df"])["df"][0]
        return Estimate.exact(df if np.ndim(lam) or self._uneven else df[0])

    def df_path(self, lams: Array) -> Estimate:
        df = self._evaluate(lams[:, None], ["df"])["df"]
        return Estimate.exact(df if self._uneven else df[:, 0])

    def _for_targets(
        self, method: Callable[..., Any], lam: float | Array, *args: Any, shared: bool = False
    ) -> Any:
        """Call a method of the system. If `shared`, its answer does not depend on y's values."""
        y = self._y[:, :1] if shared and np.ndim(lam) == 0 and not self._uneven else self._y
        lams = np.empty(y.shape[1])
        lams[:] = lam
        return method(y, lams, *args)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        return Solution(*self._for_targets(self._system.solve, lam))

    def solve_path(self, lams: Array) -> list[Solution]:
        if self.data.n_targets > 1:
            return super().solve_path(lams)
        fitted, coef = self._system.solve(widened(self._y, len(lams)), lams)
        columns = [slice(j, j + 1) for j in range(len(lams))]
        return [Solution(fitted[:, j], None if coef is None else coef[:, j]) for j in columns]

    def variance(self, lam: float | Array) -> Array:
        return self._for_targets(self._system.variance, lam, shared=True)

    def loo_residuals(self, lam: float | Array) -> Array:
        return self._for_targets(self._system.loo_residuals, lam)

    def one_sided(self, lam: float | Array) -> Array:
        return self._for_targets(self._system.one_sided, lam)

    def predict(self, lam: float | Array, solution: Solution, new: Any, deriv: int = 0) -> Array:  # type: ignore[override]
        x, deriv = self._points.read(new), check_integer(deriv, "deriv", 0, self._points.max_deriv)
        if (key := np.asarray(lam).tobytes()) not in self._curves:
            self._curves[key] = self._for_targets(self._system.curve, lam)
        return self._curves[key](x, deriv)

    def prediction_variance(self, lam: float | Array, new: Any, deriv: int = 0) -> Array:  # type: ignore[override]
        x = self._points.read(new)
        return self._for_targets(self._system.prediction_variance, lam, x, deriv, shared=True)
