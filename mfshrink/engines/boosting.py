"""The problems of a boosted series, grid or graph, which ask only for fits of the base model."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mfshrink._arrays import EPS, column_products, scale_by
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms
from mfshrink.engines.data import Data
from mfshrink.engines.filtered import FilterProblem
from mfshrink.engines.problem import Problem, Settings, group_equal
from mfshrink.engines.profile import ExactProfile, Profile
from mfshrink.engines.quadrature_runs import SpectralTransform
from mfshrink.engines.smoothers.filters import RIDGE, Twicing
from mfshrink.engines.smoothers.function import FunctionSmoother, through_ridge
from mfshrink.engines.smoothers.mixture import mixture
from mfshrink.estimate import Estimate
from mfshrink.linalg.limits import NEAR_LIMIT
from mfshrink.operators.base import whitening

Bind = Callable[[Data, Settings], Problem]

# The search stops where n - df, as a share of n, is this many times the mixture's error, or at
# most this share.
_SEARCH_MARGIN, _LEAST_LEFT = 1e4, 1e-3
_ROUNDING = 1e-28
_ROOM_MARGIN = 10.0
_PROBE_RTOL = 1e-3  # of a probe's solves, whose errors mostly cancel in its quadratic form


def boosted(base: Problem, rounds: int, bind: Bind) -> Problem:
    """The problem of a signal's model fitted `rounds` times. `bind` gives that of other values."""
    if (same := base.filtered(Twicing(rounds).of(RIDGE))) is not None:
        return same
    return (ExactBoosting if base.exact else IterativeBoosting)(bind, base, rounds)


class _Boosting(Problem):
    """The smoother, and predictions."""

    def _boost(self, bind: Bind, base: Problem, rounds: int) -> None:
        self._bind, self._base, self._twicing = bind, base, Twicing(rounds)
        self.filter, self.coef_labels = self._twicing.of(RIDGE), base.coef_labels
        self.method = base.method

    def _smoother(self, lam: float, kind: type[FunctionSmoother]) -> FunctionSmoother:
        shape, ratio = through_ridge(self.filter)
        base = self._base.smoother(ratio * lam)
        if not base.self_adjoint:
            shape, base = self._twicing, self._base.smoother(lam)
        smoother = kind(base, shape, base.self_adjoint, self.settings.max_iter)
        smoother.lam, smoother.rtol = lam, min(smoother.rtol, self.settings.rtol)
        return smoother

    def _rebound(self, values: Array) -> Problem:
        """The base problem of other values, with the same gaps."""
        values = np.where(np.isnan(self.data.values), np.nan, values)
        return self._bind(self.data.with_values(values), self.settings)

    def curve(self, lam: float | Array) -> Any:
        y = self.data.filled
        responses, base_lams = np.empty(y.shape), np.empty(y.shape[1])
        for value, group in zip(*group_equal(np.broadcast_to(lam, y.shape[1])), strict=True):
            smoother = self._smoother(value, FunctionSmoother)
            response, report = smoother.response(np.ascontiguousarray(y[:, group]))
            responses[:, group], base_lams[group] = report.require(response), smoother.base_lam
        return self._rebound(responses).curve(base_lams)


class _MixedSmoother(FunctionSmoother):
    """Its traces and diagonal are those of its base problem at several lams, mixed."""

    problem: "ExactBoosting"
    lam: float

    def exact_trace(self, power: int) -> float | None:
        if (known := super().exact_trace(power)) is not None or power > 2:
            return known
        return float(self.problem.traces(np.array([self.lam]), power).df[0, 0])

    def exact_diagonal(self) -> Array | None:
        if self.base.exact_diagonal() is None:
            return None
        return self.problem.mixed(self.lam, lambda base, lam: base.smoother(lam).exact_diagonal())


class ExactBoosting(_Boosting):
    """For a base whose df is exact at every lam."""

    def __init__(self, bind: Bind, base: Problem, rounds: int) -> None:
        super().__init__(base.data, base.settings)
        self._boost(bind, base, rounds)
        self.n_observed, self.n_unit = base.n_observed, base.n_unit

    def smoother(self, lam: float) -> FunctionSmoother:
        smoother = self._smoother(lam, _MixedSmoother)
        smoother.problem = self  # type: ignore[attr-defined]
        return smoother

    def mixed(self, lam: Any, linear: Callable[[Problem, Any], Any]) -> Array:
        """A quantity that is linear in the smoother, from the base problem's at several lams."""
        mix = mixture(self.filter)
        middle = linear(self._base, mix.ratios[-1] * lam)
        pairs = zip(mix.weights[:-1], mix.ratios[:-1], strict=True)
        with np.errstate(invalid="ignore"):
            change = sum(w * (linear(self._base, ratio * lam) - middle) for w, ratio in pairs)
        return middle + np.where(np.isfinite(middle), change, 0)

    def traces(self, lams: Array, power: int = 1) -> Terms:
        """tr A^power as `df`, and n less that, each of shape (lams, 1)."""
        mix = mixture(self.filter, power)
        terms = self._base.terms(np.outer(lams, mix.ratios).reshape(-1, 1), ["df"])
        df, left = (
            (rows := np.reshape(a[:, 0], (len(lams), -1)))[:, -1]
            + (rows - rows[:, -1:]) @ mix.weights
            for a in (terms.df, terms.left_over(self.n_observed))
        )
        # The smaller of the two has the smaller rounding error.
        df, left = np.where(df < left, [df, self.n_observed - df], [self.n_observed - left, left])
        return Terms(df=df[:, None], residual_df=np.maximum(left, 0)[:, None])

    def profile(self, needs: Collection[str]) -> Profile:
        return self._over(self._base.profile(NEEDS["gcv"]))

    def _over(self, base: Profile) -> Profile:
        span, rounds = base.span(), self._twicing.degree
        low, high = rounds * span.low, rounds * span.high
        share = min(_SEARCH_MARGIN * mixture(self.filter).error, _LEAST_LEFT)
        least = share * (self.n_observed - self.n_unit)
        while 100 * low < high and self.traces(np.array([low])).residual_df.item() < least:
            low *= 10**0.5
        # A range that was cut short has not reached lam = 0.
        below = rounds * span.below if low == rounds * span.low else low
        span = replace(span, low=low, high=high, below=below, above=rounds * span.above)

        def refine(near: Array, needs: Collection[str]) -> Profile | None:
            wider = base.refined(near / rounds, NEEDS["gcv"])
            return None if wider is None else self._over(wider)

        return ExactProfile(span, self.terms, refine)

    def _squares(self, lam: float, needs: Collection[str]) -> Terms:
        """The terms that need a fit, as one row."""
        smoother, y = self.smoother(lam), self.data.filled
        if not smoother.self_adjoint:
            return self._correlated_squares(lam, needs)
        residuals = y - smoother.apply(y)
        weighted = scale_by(residuals, smoother.weights)
        rss = column_products(weighted, residuals)
        is_real = rss > _ROUNDING * column_products(scale_by(y, smoother.weights), y)
        terms = {"rss": rss}
        if "penalised_rss" in needs:  # the residuals are orthogonal to the unpenalised part of y
            terms["penalised_rss"] = column_products(
                weighted, y - self._base.fitted(self._base.solve(np.inf))
            )
        if "press" in needs:
            with np.errstate(divide="ignore", invalid="ignore"):
                room = 1 - self._leverages(lam)
                terms["press"] = column_products(scale_by(weighted, 1 / room**2), residuals)
            if not self._resolves(room, lam):
                terms["press"][:] = np.inf
        return Terms(**{name: np.where(is_real, row, 0)[None] for name, row in terms.items()})

    def _resolves(self, room: Array, lam: float) -> bool:
        """Whether each 1 - leverage is well above rounding, and the mixture's error, which is a
        share of the base's.
        """
        mix = mixture(self.filter)
        if room.min() > (doubt := _ROOM_MARGIN * mix.error):
            return True
        base_room = 1 - self._base._leverages(mix.ratios[-1] * lam)
        return bool((room > doubt * base_room + 1e3 * EPS).all())

    def _correlated_squares(self, lam: float, needs: Collection[str]) -> Terms:
        """Only the base knows the noise's metric, so it measures the last round itself."""
        if "penalised_rss" in needs or "press" in needs:
            raise ValueError("criterion must be 'gcv' or 'aicc' for a boosted model with ar1")
        base, y = self._base.smoother(lam), self.data.filled
        earlier = FunctionSmoother(base, Twicing(self._twicing.degree - 1), False)
        return Terms(rss=self._rebound(y - earlier.apply(y)).terms(np.array([[lam]]), ["rss"]).rss)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        values, index = np.unique(lams, return_inverse=True)
        terms: dict[str, Any] = {}
        if "df" in needs:
            terms |= vars(self.traces(values))
        if {"rss", "penalised_rss", "press"} & set(needs):
            squares = Terms.join([self._squares(lam, needs) for lam in values], 0)
            terms |= {name: rows for name, rows in vars(squares).items() if rows is not None}
        if "log_det" in needs:
            log_det = self._base.terms(values[:, None], ["log_det"]).log_det
            terms["log_det"] = self._twicing.degree * log_det
        each = Terms(**{name: a[index.ravel()] for name, a in terms.items() if a is not None})
        return each if lams.shape[1] == 1 else each.per_target(lams.shape)

    def df(self, lam: float | Array) -> Estimate:
        df = self.traces(np.atleast_1d(lam)).df[:, 0]
        reach = mixture(self.filter).error * np.abs(df - self.n_unit)
        found = Estimate(df, np.zeros_like(df), (df - reach, df + reach), 0, "exact")
        return found if np.ndim(lam) else found[0]

    def df_path(self, lams: Array) -> Estimate:
        return self.df(lams)

    def variance(self, lam: float | Array) -> Array:
        return self.mixed(lam, lambda base, lam: base.variance(lam))

    def prediction_variance(
        self, lam: float | Array, new: Any, *args: Any, **options: Any
    ) -> Array:
        return self.mixed(
            lam, lambda base, lam: base.prediction_variance(lam, new, *args, **options)
        )


class IterativeBoosting(_Boosting, FilterProblem):
    """For a base that iterates."""

    def __init__(self, bind: Bind, base: Any, rounds: int) -> None:
        self._boost(bind, base, rounds)
        super().__init__(base.pencil.completed, base.weights, self.filter, base.data, base.settings)
        self._first_probes = self.pencil.block  # a signal too large for blocks has precise probes

    def smoother(self, lam: float) -> FunctionSmoother:
        return self._smoother(lam, FunctionSmoother)

    def changed(self, **attributes: Any) -> Self:
        if "settings" in attributes:  # the base does the solving
            attributes["_base"] = self._base.changed(settings=attributes["settings"])
        return super().changed(**attributes)

    def view(self, ridge_lam: float | None) -> SpectralTransform:
        assert ridge_lam is not None
        smoother, part = self._base.smoother(ridge_lam), self.pencil.penalised_part
        roots = None if self.weights is None else np.sqrt(self.weights)
        # Near interpolation, n - df is a small difference of what the solves give.
        closeness = min(1.0, NEAR_LIMIT * ridge_lam / self.pencil.lam_range[0])
        rough = smoother.with_accuracy(max(smoother.accuracy, _PROBE_RTOL * closeness))
        apply, for_probes = (whitening(each.apply, roots) for each in (smoother, rough))
        sources = part(self.ridge_residuals(ridge_lam))
        return SpectralTransform(apply, ridge_lam, sources, part, None, self.n_unit, for_probes)
