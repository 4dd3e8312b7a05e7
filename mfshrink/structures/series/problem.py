"""The Problem of every model that is solved directly along one axis."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import EPS, column_products
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df
from mfshrink.engines.data import Data
from mfshrink.engines.direct import SUMS_OF_SQUARES, DirectProblem, DirectSmoother, widened
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import Profile, Span
from mfshrink.parallel.passes import elementwise, reduce_rows
from mfshrink.structures.series.curves import Curve, read_new
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.system import MANY_POINTS, SeriesSystem

_TIE_MARGIN = 1e9  # the wide range goes this much further below the least gap than a score needs


def _less_level(values: Array, weights: Array, level: Array) -> Array:
    return np.where(weights > 0, values - level, np.nan)


class SeriesProblem(DirectProblem):
    """Adds targets whose gaps differ, penalties with cuts, and values between the points.

    `system_for` gives the system for any block of weights.
    """

    system: SeriesSystem

    def __init__(
        self,
        points: Points,
        system_for: Callable[[Array | None], SeriesSystem],
        weights: Array | None,
        data: Data,
        settings: Settings,
    ) -> None:
        super().__init__(system_for(weights), data, settings)
        self._points, self._system_for = points, system_for
        self._curves: dict[bytes, Curve] = {}
        if points.has_cuts:
            self._check_pieces()

    def _check_pieces(self) -> None:
        """Penalty weights of 0 free more directions, and the data must fix each of them."""
        system = self.system
        if place := self._for_targets(system.loose_place, system.unit, shared=True):
            raise ValueError(
                f"penalty weights of 0 cut off {place} from too few observed values to fix it"
            )
        self.n_unit = np.rint(self._evaluate(np.array([[np.inf]]), ["df"])["df"][0]).astype(int)

    def smoother(self, lam: float) -> DirectSmoother:
        if self._uneven:
            raise ValueError(
                "the targets differ in their gaps or weights, so they share no smoother"
            )
        system = self._system_for(self._weights) if self.data.has_gaps else self.system
        return DirectSmoother(system, lam, int(np.ravel(self.n_unit)[0]))

    def profile(self, needs: Collection[str]) -> Profile:
        return _SeriesProfile(self)

    @cached_property
    def _centred(self) -> tuple[Array, Array]:
        """The prepared data less a typical value, and the sum of squares that is only rounding."""
        values, weights = self.data.values, self._weights
        if weights is None:
            level, total = values[0], float(len(values))
            centred = elementwise(np.subtract, values, level)
            squares = column_products(centred, centred)
        else:
            weights, unit = widened(weights, values.shape[1]), self.system.weight_unit
            level = values[weights.argmax(axis=0), range(values.shape[1])]
            centred = elementwise(_less_level, values, weights, level, cost=10)

            def sums(centred: Array, weights: Array) -> Array:
                weights = weights / unit
                return np.array([weights.sum(axis=0), np.nansum(weights * centred**2, axis=0)])

            total, squares = reduce_rows(np.add, sums, centred, weights, cost=15)
        rounding = EPS**2 * (4 * total * level**2 + 16 * len(values) * squares)
        return self.system.prepare(centred), rounding

    @cached_property
    def _unpenalised(self) -> Array:
        """Which targets are fitted exactly at every lam."""
        return (
            self._evaluate(np.array([[np.inf]]), ["penalised_rss"])["penalised_rss"][0]
            <= self._centred[1]
        )

    @cached_property
    def _scored(self) -> Array:
        return self._centred[0]

    def _search_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = self._evaluate(lams, needs)
        for name in terms.keys() & SUMS_OF_SQUARES:
            if (terms[name] <= 4 * self._centred[1]).any():
                terms[name] = np.where(self._unpenalised, 0.0, terms[name])
            terms[name] = terms[name] * self.system.weight_unit
        return Terms(**terms)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = self._search_terms(lams, needs)
        if "log_det" in needs:
            # One constant for every ar1, so that their scores can be compared.
            plain = self.system.independent
            limit = self._evaluate(np.array([[np.inf]]), ["log_det"], plain)["log_det"]
            terms = replace(terms, log_det=terms.log_det - limit)
        if "df" in needs:
            left_over = terms.left_over(self.n_observed)
            interpolates = ((lams == 0) & (left_over < 1e-6)) | (self.n_observed == self.n_unit)
            terms = replace(terms, residual_df=np.where(interpolates, 0.0, left_over))
        return terms

    def one_sided(self, lam: float | Array) -> Array:
        return self._for_targets(self.system.one_sided, lam)

    def curve(self, lam: float | Array) -> Curve:
        if (key := np.asarray(lam).tobytes()) not in self._curves:
            curve = self._for_targets(self.system.curve, lam)
            self._curves[key] = replace(curve, abscissa=self._points.abscissa)
        return self._curves[key]

    def prediction_variance(self, lam: float | Array, new: Any, deriv: int = 0, **_: Any) -> Array:
        x = read_new(self._points.abscissa, new)
        return self._for_targets(self.system.prediction_variance, lam, x, deriv, shared=True)


@dataclass(frozen=True)
class _SeriesProfile(Profile):
    """It looks much further, once, for the searches that end on an end of the usual range.

    Beyond that range only an exact df can lie, or the best lam for nearly tied points.
    """

    problem: SeriesProblem
    widened: Array | None = None  # which searches

    def _least(self, low: Callable[[bool], Any]) -> Any:
        problem = self.problem
        if not problem.settings.is_criterion_named or problem._points.abscissa is None:
            return low(False)
        # Nearly tied points can hold a minimum of their own, which the default leaves alone.
        return np.minimum(low(False), _TIE_MARGIN * low(True))

    @cached_property
    def _span(self) -> Span:
        span = cache(self.problem.system.span)
        if self.widened is not None:
            return span(True)
        return replace(span(False), low=self._least(lambda wide: span(wide).low))

    def span(self) -> Span:
        return self._span

    @cached_property
    def _starts(self) -> Array:
        problem, system = self.problem, self.problem.system
        is_even = problem._points.abscissa is None and system.weights is None
        weights = problem._weights

        def low(wide: bool) -> Any:
            if weights is None or is_even or np.min(problem.n_observed) > MANY_POINTS:
                return system.span(wide).low
            return system.least_lams(wide, weights)

        usual = self._least(low)
        return usual if self.widened is None else np.where(self.widened, low(True), usual)

    def starts(self) -> Array:
        return self._starts

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self.problem._search_terms(lams, needs)

    def refined(self, near: Array, needs: Collection[str]) -> Profile | None:
        problem, span, for_df = self.problem, self._span, is_for_df(needs)
        if self.widened is not None or not (for_df or problem._points.abscissa is not None):
            return None
        is_apart = not for_df and near.size == problem.data.n_targets
        is_beyond = near < (self._starts if is_apart else span.low) * 1.001
        is_beyond |= for_df & (near > span.high / 1.001)
        return replace(self, widened=is_beyond) if is_beyond.any() else None
