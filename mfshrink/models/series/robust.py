"""Fits that resist outliers, by iteratively reweighted least squares.

Huber's weights first cap each residual's pull. That problem is convex, so an outlier cannot take
its neighbours with it. A few steps of Hampel's three-part rule then drop the outliers, so that they
do not sway lam; many steps would eat into a curve that lam fits badly. Residuals within 2 standard
deviations keep their full weight, so on clean data the fit is close to the plain one.

A spike at an end, or on an isolated point, can draw the curve onto itself and leave no residual. A
running median finds such points, and the fit to the others then says whether they belong.
"""

from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.models.data import Data
from mfshrink.models.fit import Fit
from mfshrink.models.series.spikes import column_medians, spikes

_FULL_WEIGHT, _DESCENT, _NO_WEIGHT = 2.0, 3.0, 6.0
_MEDIAN_OF_NORMAL = 0.6744897501960817
_MAX_ROUNDS, _CAPPING_STEPS, _DROPPING_STEPS = 10, 500, 8
# Iteration ends when no residual moves by more than this many standard deviations.
_TOLERANCE = 0.02
_FREE_STEPS, _FAST_FALL = 20, 0.9
_SPIKE = 0.1  # a residual, as a share of the variation in y, that is no mere bias
_OFTEN = 0.1  # the share of ties between neighbours that marks counts or rounding
_TRUSTED = 0.6  # the share of its weight at which a point still counts as believed
_FIRMER = 1e3  # from the lightest lam to one that halves the fastest wave
_BEYOND_THE_REST = 10  # times the range of the other points: an outlier, however vague their fit
_CHOICE_OPTIONS = ("df", "cutoff", "per_target", "per_axis")


def _huber(sizes: Array) -> Array:
    """For residuals in standard deviations; a gap keeps its weight."""
    return _FULL_WEIGHT / np.fmax(sizes, _FULL_WEIGHT)


def _hampel(sizes: Array) -> Array:
    return _huber(sizes) * np.clip((_NO_WEIGHT - np.fmax(sizes, 0)) / (_NO_WEIGHT - _DESCENT), 0, 1)


def _resolution(values: Array) -> Array:
    """The unit of each column that often stands still and often moves by one unit; else 0."""
    steps = np.abs(np.diff(values, axis=0))
    if not (stills := np.count_nonzero(steps == 0, axis=0)).any():
        return np.zeros(values.shape[1])
    unit = np.where(steps > 0, steps, np.inf).min(axis=0)
    moves = np.count_nonzero(steps < 1.5 * unit, axis=0) - stills
    return np.where((stills > _OFTEN * len(steps)) & (moves > max(6, len(steps) / 50)), unit, 0)


def _own_weights(model: Any, data: Data) -> Array:
    size = len(data.values)
    return np.ones((size, 1)) if model.weights is None else model.weights.reshape(size, -1)


class _Reweighting:
    """The latest fit to the data, with `factors` on the model's own weights.

    Attributes
    ----------
    sizes
        The absolute residuals at weight 1, with NaN in gaps.
    spread
        A standard deviation for each target, from the median of those.
    """

    def __init__(self, model: Any, data: Data, fit: Fit) -> None:
        self._data, self._base = data, _own_weights(model, data)
        seen = (self._base > 0) & ~np.isnan(data.values)
        self._roots, self._counts = np.where(seen, np.sqrt(self._base), np.nan), seen.sum(axis=0)
        # With no noise at all, rounding error must not pass for outliers.
        sizes = np.abs(data.values) * self._roots
        # Nor must the steps of counts or rounded readings, most of whose residuals may be 0.
        step = _resolution(np.where(seen, data.values, np.nan)) * self._median(self._roots)
        self._least = np.maximum(1e-12 * self._median(sizes), step / _FULL_WEIGHT)
        if not self._least.all():
            smallest = np.where(sizes > 0, sizes, np.inf).min(axis=0)
            floor = np.where(smallest < np.inf, 1e-9 * smallest, 1e-300)
            self._least = np.where(self._least > 0, self._least, np.maximum(floor, 1e-300))
        self._keep(fit, np.ones((1, 1)))

    def _median(self, block: Array) -> Array:
        return column_medians(block, self._counts)

    def _keep(self, fit: Fit, factors: Array) -> None:
        self.fit, self.factors = fit, factors
        self.sizes = np.abs(self._data.values - fit._fitted) * self._roots
        self.spread = np.maximum(self._median(self.sizes) / _MEDIAN_OF_NORMAL, self._least)

    def refit(self, model: Any, factors: Array, lam: Any, options: dict[str, Any]) -> None:
        self._keep(model.reweighted(self._base * factors).fit(self._data, lam, **options), factors)

    def firm_up(self, options: dict[str, Any]) -> None:
        """Start again from a larger lam if the fit interpolates a spike, as it can at an end.

        Such a fit leaves no residuals to judge. One that interpolates a clean curve is kept.
        """
        first, least = self.fit, _lightest_lam(self.fit.model)
        if not np.any(is_light := np.less(first.lam, least)):
            return
        firm = np.where(is_light, _FIRMER * least, first.lam)
        self.refit(first.model, self.factors, firm, options)
        values = np.where(np.isnan(self._roots), np.nan, self._data.values)
        variation = self._median(np.abs(values - self._median(values)) * self._roots)
        if not (self.sizes > _SPIKE * variation).any():
            self._keep(first, self.factors)

    def scale(self) -> Array:
        """`spread`, counting the penalty z'W(y - z) too, as REML's noise variance does.

        Without it, the smoother's own bias would pass for outliers where the noise is smaller.
        """
        fitted = self.fit._fitted
        curve = (fitted - fitted.mean(axis=0)) * self._roots
        unit = np.maximum(np.fmax.reduce(np.abs(curve), axis=0), self.spread)
        pulls = (self._data.values - fitted) * (self.factors * self._roots / unit)
        penalty = np.nansum(pulls * (curve / unit), axis=0) / self._counts
        return np.hypot(self.spread, unit * np.sqrt(np.maximum(penalty, 0)))

    def is_close_to(self, sizes: Array, spread: Array) -> bool:
        """Whether these sizes are the present ones; an outlier is judged relative to itself."""
        allowed = _TOLERANCE * np.fmax(spread, self.sizes / _NO_WEIGHT)
        return not (np.abs(self.sizes - sizes) > allowed).any()


def _lightest_lam(model: Any) -> float:
    """The lam below which a fit all but interpolates."""
    weight = 1.0 if model.weights is None else model.weights.mean(where=model.weights > 0)
    is_grid = len(model.shape) > 1
    return float(
        weight * (1e-3 / 4**model.order if is_grid else model.system(None).reach(False)[0])
    )


def fit_robustly(model: Any, data: Data, lam: Any, options: dict[str, Any]) -> Fit:
    """The reweighted fit, made again without any spike that it has followed."""
    if len(model.shape) > 1:
        return _reweighted_fit(model, data, lam, options)
    base = _own_weights(model, data)
    values = np.where(base > 0, data.values, np.nan)
    heights = spikes(values, None if model.x is None else model.read_x(model.x))
    suspects = followed = heights > 0

    def without(points: Array) -> Fit:
        return _reweighted_fit(model.reweighted(base * ~points), data, lam, options)

    try:
        first = _reweighted_fit(model, data, lam, options)
        # A spike that leaves most of itself as residual, and loses weight for that, is dealt with.
        is_trusted = suspects & (_own_weights(first.model, data) > _TRUSTED * base)
        followed = is_trusted | (np.abs(values - first._fitted) < heights / 2)
        if not followed.any():
            return first
    except ConvergenceError:
        if not suspects.any():
            raise
        first = None
    second = without(suspects)
    rest = np.where(suspects, np.nan, values)
    extent = np.fmax.reduce(rest, axis=0) - np.fmin.reduce(rest, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        deviations = np.sqrt(second._stderr**2 + second._noise_var / base)
    allowed = np.fmin(_NO_WEIGHT * deviations, _BEYOND_THE_REST * extent)
    outliers = suspects & (np.abs(values - second._fitted) > allowed)
    if first is not None and not (outliers & followed).any():
        return first
    return second if (outliers == suspects).all() else without(outliers)


def _reweighted_fit(model: Any, data: Data, lam: Any, options: dict[str, Any]) -> Fit:
    """Alternate between reweighting at a given lam, and choosing lam for those weights."""
    work = _Reweighting(model, data, model.fit(data, lam, **options))
    at_lam = {name: value for name, value in options.items() if name not in _CHOICE_OPTIONS}
    if options.get("cutoff") is not None and not isinstance(model.ar1, str):
        lam, options = work.fit.lam, at_lam
    elif lam is None and options.get("df") is None:
        work.firm_up(at_lam)

    def reweight(steps: int, *, drop: bool) -> bool:
        spread = work.spread
        for step in range(steps):
            before = work.sizes
            # On few points the spread can cycle or creep for ever, so at last it only falls fast.
            is_free = (step < _FREE_STEPS) | (work.spread < _FAST_FALL * spread)
            spread = np.where(is_free, work.spread, spread)
            with np.errstate(over="ignore"):
                factors = _hampel(before / work.scale()) if drop else _huber(before / spread)
            work.refit(work.fit.model, factors, work.fit.lam, at_lam)
            if work.is_close_to(before, np.where(is_free, work.spread, spread)):
                return True
        return False

    if not reweight(_CAPPING_STEPS, drop=False):
        raise ConvergenceError(
            f"the robust weights still move after {_CAPPING_STEPS} steps: give another lam, or "
            "mark the wildest values as NaN",
            work.fit,
        )
    for _ in range(_MAX_ROUNDS):
        start = work.sizes
        reweight(_DROPPING_STEPS, drop=True)
        if lam is not None and not isinstance(model.ar1, str):
            break
        work.refit(model, work.factors, lam, options)
        if work.is_close_to(start, work.spread):
            break
    return work.fit
