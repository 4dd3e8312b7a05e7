"""Which points of a series are outliers: leave the suspects out, then take back all that fit.

A point's size is its studentised deletion residual under a pilot smoother, whose lam is chosen
for each series by REML. The pilot is not the model being fitted, so a real peak is no outlier
merely because the given lam is too stiff for it.

The first suspects are named with no model, so that none can hide another or draw the pilot onto
itself. Points that then stand out join them. When there are no more, a suspect returns unless it
is far beyond the noise of its region and of its nearest neighbours. Each that returns vouches for
the next, which restores a peak from its flanks. A point leaves once at most, so the loop ends.

The constants were chosen on real series, by scaling/real_noise.py.
"""

from collections.abc import Iterator

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, score
from mfshrink.engines.direct import widened
from mfshrink.errors import ConvergenceError
from mfshrink.structures.series.filtering import Filtering
from mfshrink.structures.series.neighbours import (
    Observed,
    Places,
    chosen,
    deviation,
    median,
    ranked,
)
from mfshrink.structures.series.steps import Steps
from mfshrink.structures.series.suspects import HAMPEL, LIMIT, first_suspects

FEWEST = 5  # points, below which a series is not judged
_MAX_ROUNDS = 200
_HEAVY_TAILS = 1.2  # the most by which they raise the limit
# A spike at an end bends the fit most and leaves the least residual, and there are only two.
_AT_AN_END = 1.4
# A region's noise is a rough estimate, so it undercuts the whole series' only by this margin.
_MARGIN = 1.2
_STEEPENING = 3.0  # the most by which a step of a smooth curve exceeds the one before
_NEAR, _REGION = 5, 20  # points to each side
_BLOCK = 64
_CALENDAR = 7, 12, 24
_TRUSTED, _OUT, _RETURNED, _SEASONAL = range(4)


def _regional_medians(block: Array) -> Array:
    """Of each `_BLOCK` rows."""
    padded = np.pad(block, ((0, -len(block) % _BLOCK), (0, 0)), mode="reflect")
    regions = padded.reshape(-1, _BLOCK, block.shape[1]).transpose(1, 0, 2)
    return median(regions.reshape(_BLOCK, -1)).reshape(-1, block.shape[1])


def _root_mean_square(block: Array) -> Array:
    return np.sqrt(quotient(np.nansum(block**2, axis=0), np.count_nonzero(block == block, axis=0)))


def _deletion_residuals(
    steps: Steps, values: Array, weights: Array | None, out: Array
) -> tuple[Array, Array]:
    """Each value less the pilot fit to the others that are not `out`; and that over its error."""
    system, y = Filtering(steps, weights), np.where(out, np.nan, values)
    # A longer memory than the last of these hardly improves a prediction.
    lams = steps.unit * 10.0 ** (np.arange(8) * steps.order / 2)
    needs, count = ("penalised_rss", "log_det"), y.shape[1]
    if count == 1:
        terms = [system.terms(widened(y, len(lams)), lams, needs)]
    else:
        terms = [system.terms(y, np.full(count, lam), needs) for lam in lams]
    kept = np.count_nonzero(y == y, axis=0)
    scores = np.reshape([score("reml", Terms(**t), kept, steps.order) for t in terms], (-1, count))
    predictions, precisions = system._held_out(y, lams[scores.argmin(axis=0)])
    residuals = values - predictions
    return residuals, np.abs(residuals) / np.sqrt(1 / precisions + 1 / system.inner_weights)


class _Round:
    """One look at the residuals, given each point's `state`."""

    def __init__(
        self, steps: Steps, series: Observed, weights: Array | None, state: Array, floor: Array
    ) -> None:
        self._series, self._state, self._floor, self._x = series, state, floor, steps.x
        out = state == _OUT
        rows, columns = np.nonzero(out)
        self._out = rows, columns
        self._residuals, self._sizes = _deletion_residuals(steps, series.values, weights, out)
        self._out_sizes = self._sizes[self._out]
        self._sizes[self._out] = np.nan
        self._kept = series.counts - np.bincount(columns, minlength=len(floor))
        ordered = np.sort(self._sizes, axis=0)
        self._core, self._tail = (
            deviation(ranked(ordered, self._kept * quantile), quantile) for quantile in (0.5, 0.9)
        )
        # The largest of n normal values is near sqrt(2 log n).
        self._limit = np.maximum(LIMIT, np.sqrt(2 * np.log(series.counts)) + 0.7)

    def _is_material(self, places: Places) -> Array:
        rounding = 1e-13 * np.abs(self._series.values[places])
        return np.abs(self._residuals[places]) > np.maximum(self._floor[places[1]], rounding)

    def _seasons_away(self, rows: Array) -> Iterator[Array]:
        """The rows a season before and after these: by count, and by x in case some are absent."""
        for lag in _CALENDAR:
            yield rows + (lags := np.array([[-lag], [lag]]))
            if (x := self._x) is not None and len(rows) >= FEWEST:
                step = np.median(np.diff(x[: 16 * _BLOCK]))
                found = np.searchsorted(x, (aims := x[rows] + step * lags) - step / 2)
                yield np.where(np.abs(x.take(found, mode="clip") - aims) < step / 2, found, -1)

    def seasonal(self) -> Places:
        """Suspects that recur alike, where most do: closed Sundays and busy Decembers are data."""
        (rows, columns), own = self._out, self._residuals[self._out]
        total = np.bincount(columns, minlength=len(self._floor))
        found = np.zeros(len(rows), bool)
        for others in self._seasons_away(rows):
            there = np.clip(others, 0, len(self._state) - 1), columns
            is_alike = np.abs(self._residuals[there] - own) < np.abs(own) / 2
            is_alike &= self._state[(rows + there[0]) // 2, columns] != _OUT  # not one long run
            recurs = (is_alike & (self._state[there] == _OUT) & (there[0] == others)).any(axis=0)
            count = np.bincount(columns[recurs], minlength=len(total))
            begins = recurs & (self._state[rows - 1, columns] != _OUT)
            is_regular = np.bincount(columns[begins], minlength=len(total)) > 2  # not just two runs
            found |= recurs & (is_regular & (count >= np.maximum(0.6 * total, FEWEST)))[columns]
        return chosen(self._out, found)

    def suspects(self) -> Places:
        """Trusted points that stand out from their region and from their neighbours."""
        series, sizes = self._series, self._sizes
        has_spare = self._kept > np.maximum(FEWEST, series.counts / 2)
        noise = np.fmin(self._core, _MARGIN * deviation(_regional_medians(sizes)))
        least = np.where(has_spare, (self._limit - 0.5) * noise, np.inf)
        rows, columns = np.nonzero(sizes > np.repeat(least, _BLOCK, axis=0)[: len(sizes)])
        places = rows, columns
        places = chosen(places, (self._state[places] == _TRUSTED) & self._is_material(places))
        usual = deviation(median(series.around(sizes, places, _NEAR, slide=True)))
        # A spike gives its neighbours large residuals too, but none as large as its own.
        largest = np.fmax.reduce(series.around(sizes, places, 2), axis=0)
        # The flank of a peak whose top is out must stay, to vouch for it.
        is_higher = series.around(self._residuals, places, 1) / self._residuals[places] > 1.5
        is_out = series.around(self._state, places, HAMPEL) == _OUT
        is_flank = (is_higher & is_out[HAMPEL - 1 : HAMPEL + 2]).any(axis=0)
        # With no noise the last point always stands out, by the pilot's bias, and so on inward.
        is_free = ~(is_flank | is_out[:HAMPEL].all(axis=0) | is_out[-HAMPEL:].all(axis=0))
        return chosen(places, is_free & (sizes[places] >= np.maximum(largest, 2 * usual)))

    def _is_led_up_to(self, places: Places) -> Array:
        """Whether a point tops a ramp, or is level with one side of a step. Pilots miss both."""
        series, residuals = self._series, self._residuals[places]
        window = series.around(series.values, places, 2) * np.sign(residuals)
        window[series.around(self._state, places, 2) == _OUT] = np.nan
        rises = series.values[places] * np.sign(residuals) - window[[1, 3]]
        excess = rises - _STEEPENING * (window[[1, 3]] - window[[0, 4]])
        is_level = _STEEPENING * np.abs(rises) < np.abs(residuals)
        return (np.fmax.reduce(excess, axis=0) < 0) | is_level.any(axis=0)

    def _is_code(self, places: Places) -> Array:
        """Whether a value repeats far outside all that are kept: in a long run no pilot is sure."""
        values, own = self._series.values, self._series.values[places]
        repeats = (self._series.around(values, places, 2) == own).sum(axis=0) > 2
        if not repeats.any():
            return repeats
        kept = np.where(self._state == _OUT, np.nan, values)
        low, high = (end.reduce(kept, axis=0)[places[1]] for end in (np.fmin, np.fmax))
        return repeats & (np.maximum(low - own, own - high) > high - low)

    def returning(self) -> Places:
        """The suspects that are within the noise, or that the curve leads up to."""
        series, places, columns = self._series, self._out, self._out[1]
        near = _root_mean_square(series.around(self._sizes, places, _NEAR))
        # Were those that have returned to count this far away, one missed spike could free all.
        region, states = (
            series.around(block, places, _REGION, slide=True)
            for block in (self._sizes, self._state)
        )
        region[states == _RETURNED] = np.nan
        regional = _root_mean_square(region)
        noise = np.maximum(near, np.clip(self._tail[columns], regional, _MARGIN * regional))
        limit = self._limit * np.clip(quotient(self._tail, self._core), 1, _HEAVY_TAILS)
        is_end = series.rank(places) % (series.counts[columns] - 1) == 0
        is_far = self._out_sizes * np.where(is_end, _AT_AN_END, 1) > limit[columns] * noise
        is_far |= self._is_code(places)
        return chosen(places, ~(is_far & self._is_material(places)) | self._is_led_up_to(places))

    def advance(self) -> Array:
        """Make the first kind of change that each series has, and say which need another look."""
        changed, back = np.zeros(len(self._floor), bool), self.returning()
        for places, state in (self.seasonal(), _SEASONAL), (self.suspects(), _OUT):
            places = chosen(places, ~changed[places[1]])
            self._state[places], changed[places[1]] = state, True
        back = chosen(back, ~changed[back[1]])
        self._state[back] = _RETURNED
        returned, before = (np.bincount(p[1], minlength=len(changed)) for p in (back, self._out))
        return changed | ((returned > 0) & (returned < before))


def spikes(steps: Steps, values: Array, weights: Array | None) -> Array:
    """The outliers in each column. Rows are in the order of `steps`, and NaN is a gap.

    Each column needs `FEWEST` values. `weights` has a column for each, at a scale near 1.
    """
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        values, is_suspect, floor = first_suspects(values)
        state = np.where(is_suspect, np.int8(_OUT), np.int8(_TRUSTED))
        found, columns = np.zeros(values.shape, bool), np.arange(values.shape[1])
        for _ in range(_MAX_ROUNDS):
            active = _Round(steps, Observed(values), weights, state, floor).advance()
            found[:, columns] = state == _OUT
            if not active.any():
                return found
            if not active.all():
                values, state, floor, columns = (
                    block[..., active] for block in (values, state, floor, columns)
                )
                weights = None if weights is None else weights[:, active]
    raise ConvergenceError(
        f"the robust weights still change after {_MAX_ROUNDS} rounds: mark the wildest values as "
        "NaN, or leave robust off"
    )
