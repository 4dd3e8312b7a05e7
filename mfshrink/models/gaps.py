"""Which missing points `smooth` leaves unfilled."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.models.empty import weight_block
from mfshrink.solvers.series.filtering import Filtering
from mfshrink.solvers.series.steps import Steps

_REACH = 1.959963984540054  # of a 95% band, in standard errors
_ROUNDING = 1e-9


def _neighbours(missing: Array) -> tuple[Array, Array]:
    """Along the first axis, the last observed index up to each point and the next from it on.

    They are -1 and the length where there is none.
    """
    index = np.arange(len(missing)).reshape(-1, *(1,) * (missing.ndim - 1))
    before = np.maximum.accumulate(np.where(missing, -1, index), axis=0)
    after = np.minimum.accumulate(np.where(missing, len(missing), index)[::-1], axis=0)[::-1]
    return before, after


@dataclass(frozen=True)
class LongGaps:
    """Runs of more than `limit` missing points or, if `is_time`, that span more days."""

    limit: float
    is_time: bool

    @classmethod
    def read(cls, max_gap: Any, model: Any) -> "LongGaps":
        if not isinstance(max_gap, datetime.timedelta | np.timedelta64):
            return cls(check_number(max_gap, "max_gap", 0), False)
        if model.x is None or model.x.dtype.kind not in "Mm":
            raise TypeError("max_gap may be a duration only if x holds dates or durations")
        return cls(model._abscissa.length(max_gap, "max_gap"), True)

    def _is_long(self, missing: Array, x: Array | None = None) -> Array:
        before, after = _neighbours(missing)
        if x is None or not self.is_time:
            lengths = after - before - 1
        else:
            lengths = (x.take(after, mode="clip") - x.take(before, mode="clip")) * (1 - _ROUNDING)
        return (lengths > self.limit) | (after - before > len(missing))

    def __call__(self, fit: Any, missing: Array) -> Array:
        model = fit._model
        if len(model.shape) == 1:
            steps = model._steps
            return missing & steps.restored(self._is_long(steps.sorted(missing), steps.x))
        # A cell is in a short gap if it is along any one axis.
        grids = unfilled = missing.reshape(*model.shape, -1)
        for axis in range(len(model.shape)):
            unfilled = unfilled & self._is_long(grids.swapaxes(0, axis)).swapaxes(0, axis)
        return unfilled.reshape(missing.shape)


def _line_bound(fit: Any, precisions: Array) -> Array:
    """A bound on a grid's posterior variances: the least that one line through a cell leaves.

    Dropping the other lines' data and penalties can only add to a variance. The grid's own
    variances take dozens of solves, and this spares them unless a hole is large.
    """
    shape, order = fit._model.shape, fit._model.order
    grids = np.broadcast_to(precisions, fit._fitted.shape).reshape(*shape, -1)
    bound = np.full(grids.shape, np.inf)
    for axis, factor in enumerate(fit._axis_factors or (1.0,) * len(shape)):
        if factor and shape[axis] > order:
            lines = grids.swapaxes(0, axis)
            weights = lines.reshape(shape[axis], -1)
            system = Filtering(Steps.of_differences(shape[axis], order, None), weights)
            lams = np.broadcast_to(fit._posterior[0] * factor, lines.shape[1:]).ravel()
            variances = system.variance(np.zeros(weights.shape), lams).reshape(lines.shape)
            np.fmin(bound, variances.swapaxes(0, axis), out=bound)
    return bound.reshape(fit._fitted.shape)


def vague_fills(fit: Any, missing: Array) -> Array:
    """The missing points whose 95% band reaches further than the range of the observed values."""
    data, weights = fit._problem.data, weight_block(fit._model)
    if (moderate := data.moderated()) is not data:
        lam = fit._lam if fit._axis_factors is None else fit.lam
        lam = lam.reshape(data.layout.targets) if isinstance(lam, np.ndarray) else lam
        return vague_fills(fit._model.fit(moderate, lam), missing)
    values = data.values if weights is None else np.where(weights > 0, data.values, np.nan)
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    slack = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
    noise_var = fit._posterior[1]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        most = np.where(noise_var > 0, ((high - low + slack) / _REACH) ** 2 / noise_var, np.inf)
    vague = missing & (most < np.inf)
    if len(fit._model.shape) > 1:
        precisions = np.where(np.isnan(values), 0.0, 1.0 if weights is None else weights)
        vague &= _line_bound(fit, precisions) > most
    if vague.any():
        vague &= fit._variance > most
    if (has_no_band := np.isnan(noise_var)).any():
        # No observation is left over to measure the noise, so only interpolation is trusted.
        vague |= (
            missing & has_no_band & ((fit._fitted < low - slack) | (fit._fitted > high + slack))
        )
    return vague
