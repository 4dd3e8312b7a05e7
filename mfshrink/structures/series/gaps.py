"""Which missing points `smooth` leaves unfilled."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.families import read_family
from mfshrink.parallel.passes import reduce_rows
from mfshrink.structures.series.filtering import Filtering
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.steps import Steps

_REACH = 1.959963984540054  # of a 95% band, in standard errors
_MARGIN = 1e-9  # a length or a value within this share of its limit is within the limit
# A hole whose deepest cell has this share of the variance allowed needs no closer look.
_CLEAR = 0.5
_UNBOUNDED = 1e30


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
    def read(cls, max_gap: Any, points: Points | None) -> "LongGaps":
        if not isinstance(max_gap, datetime.timedelta | np.timedelta64):
            return cls(check_number(max_gap, "max_gap", 0), False)
        if points is None or points.abscissa is None or points.abscissa.kind not in "Mm":
            raise TypeError("max_gap may be a duration only if x holds dates or durations")
        return cls(points.abscissa.length(max_gap, "max_gap"), True)

    def along(self, missing: Array, x: Array | None = None) -> Array:
        """Which points lie in a long gap along the first axis, whose positions are x."""
        before, after = _neighbours(missing)
        if x is None or not self.is_time:
            lengths = after - before - 1
        else:
            lengths = (x.take(after, mode="clip") - x.take(before, mode="clip")) * (1 - _MARGIN)
        return (lengths > self.limit) | (after - before > len(missing))

    def __call__(self, fit: Any, missing: Array) -> Array:
        model = fit._model
        if len(model.shape) == 1:
            (steps,) = model._description.penalties
            return missing & steps.restored(self.along(steps.sorted(missing), steps.x))
        # A cell is in a short gap if it is along any one axis.
        grids = unfilled = missing.reshape(*model.shape, -1)
        for axis in range(len(model.shape)):
            unfilled = unfilled & self.along(grids.swapaxes(0, axis)).swapaxes(0, axis)
        return unfilled.reshape(missing.shape)


def _line_bound(
    precisions: Array, order: int, lams: list[float], cells: Array, most: float
) -> Array:
    """Where the variance of one of these cells may exceed `most`, a bound on it; elsewhere 0.

    It is the least that one line through the cell leaves: more data and penalties only lower it.
    """
    bound = np.where(cells, np.inf, 0.0)
    for axis, lam in enumerate(lams):
        size, lines = cells.shape[axis], bound.swapaxes(0, axis)
        wanted = lines.any(axis=0) & precisions.swapaxes(0, axis).any(axis=0)
        if lam and size > order and wanted.any():
            weights = precisions.swapaxes(0, axis)[:, wanted]
            system = Filtering(Steps.of_differences(size, order, None), weights)
            variances = system.variance(np.zeros(weights.shape), np.full(weights.shape[1], lam))
            lines[:, wanted] = np.where(variances <= most, 0, np.fmin(lines[:, wanted], variances))
    return bound


def _may_be_vague(model: Any, precisions: Array, lams: list[float], most: float) -> bool:
    """Whether a gap of a grid may have a variance over `most`. To know takes up to 100 solves."""
    from scipy import ndimage

    bound = _line_bound(precisions, model.order, lams, precisions == 0, most)
    if not bound.any() or bound.max() > _UNBOUNDED * most:
        return bool(bound.any())
    regions, count = ndimage.label(bound)
    peaks = None
    # The bound peaks near the worst cell of each hole, and the pull on that one peaks nearer.
    for _ in range(2):
        last, peaks = peaks, ndimage.maximum_position(bound, regions, range(1, count + 1))
        if peaks == last:
            break
        # Among zeros, a 1 of weight w where the variance is v draws the fit to v w / (1 + v w).
        weights, y, cells = precisions.copy(), np.zeros(bound.shape), tuple(np.transpose(peaks))
        weights[cells], y[cells] = 1 / most, 1
        pulled = model.reweighted(weights.reshape(-1, 1)).fit(y, tuple(lams), rtol=1e-2)
        if (bound := np.abs(pulled.fitted)).max() > _CLEAR / (1 + _CLEAR):
            return True
    return False


def vague_fills(fit: Any, missing: Array) -> Array:
    """The missing points whose 95% band reaches further than the range of the observed values."""
    data, weights = fit._problem.data, weight_block(fit._model)
    if (moderate := data.moderated()) is not data:
        lam = fit._lam if fit._axis_factors is None else fit.lam
        lam = lam.reshape(data.layout.targets) if isinstance(lam, np.ndarray) else lam
        return vague_fills(fit._model.fit(moderate, lam), missing)
    values = data.values if weights is None else np.where(weights > 0, data.values, np.nan)
    if read_family(fit.family).link != "identity":  # a rare event's working value is far out
        values = np.clip(values, fit._fitted - 1, fit._fitted + 1)
    low, high = (reduce_rows(end, end.reduce, values) for end in (np.fmin, np.fmax))
    slack = _MARGIN * np.maximum(np.abs(low), np.abs(high))
    noise_var = fit._posterior[1]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        most = np.where(noise_var > 0, ((high - low + slack) / _REACH) ** 2 / noise_var, np.inf)
    vague = missing & (most < np.inf)
    if len(fit._model.shape) > 1:
        precisions = np.where(np.isnan(values), 0.0, 1.0 if weights is None else weights)
        shape = fit._model.shape
        lams, factors = np.broadcast_to(fit._posterior[0], most.shape), fit._axis_factors
        for j in np.flatnonzero(vague.any(axis=0)):
            by_axis = [float(lams[j] * factor) for factor in factors or (1.0,) * len(shape)]
            vague[:, j] &= _may_be_vague(
                fit._model, precisions[:, j].reshape(shape), by_axis, most[j]
            )
    if vague.any():
        vague &= fit._variance > most
    if (has_no_band := np.isnan(noise_var)).any():
        # No observation is left over to measure the noise, so only interpolation is trusted.
        vague |= (
            missing & has_no_band & ((fit._fitted < low - slack) | (fit._fitted > high + slack))
        )
    return vague
