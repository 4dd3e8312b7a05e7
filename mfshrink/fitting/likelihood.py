"""A response with its family, weights and offset: the deviance as a function of the predictor."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._checks import check_number, first_position, real_array
from mfshrink._devices.block import beside, downloaded, to_device
from mfshrink._devices.device import Device
from mfshrink._frames import in_memory
from mfshrink._types import Array
from mfshrink.engines.data import Data, Layout
from mfshrink.engines.smoothers.base import Solution
from mfshrink.fitting.families import Family
from mfshrink.fitting.totals import least_positives
from mfshrink.labels import axis_of, by_dims, by_name, check_along
from mfshrink.parallel.passes import elementwise, map_rows

# The most by which a working response may lie from the predictor, on the scale of a link: at the
# first guess, where a rare event would throw the fit far out, and later. Raising a weight to keep
# it there moves no solution.
_FIRST_REACH, _REACH = 5.0, 1e6
_SQUARABLE = 1e100
_COST = 30  # operations for each entry of a pass that takes an exponential
_FEW_EVENTS = 3.0  # so many count for half


def read_offset(offset: Any, data: Data) -> Array | None:
    """An offset as a block of one column, or of one for each target."""
    if offset is None:
        return None
    layout, offset = data.layout, in_memory(downloaded(offset, "offset"))
    whole, labels = layout._arranged(data.values).shape, layout.axis_labels
    is_like_y = np.shape(offset) == whole
    if labels and np.ndim(offset) == len(whole):
        offset = by_dims(offset, labels)
        is_like_y = np.shape(offset) == whole
        targets = [None if axis in layout.axes else own for axis, own in enumerate(labels)]
        offset = by_name(offset, targets, "offset", "target of y")
        check_along(offset, labels, range(len(whole)), "offset")
    elif labels and axis_of(offset, 0):
        offset = by_dims(offset, [labels[axis] for axis in layout.axes])
        check_along(offset, labels, layout.axes, "offset")
        layout.require_by_row(offset, layout.rows)
    array = real_array(offset, "offset")
    if is_like_y:
        array = np.moveaxis(array, layout.axes, range(len(layout.axes)))
    elif array.shape not in ((), layout.shape):
        shapes = " or ".join(map(str, dict.fromkeys([layout.shape, whole])))
        raise ValueError(f"offset must be a number or have shape {shapes}, not {array.shape}")
    size = len(data.values)
    return array.reshape(size, -1).copy("K") if array.ndim else np.full((size, 1), array)


def with_offset(data: Data, offset: Any) -> Data:
    """The targets, and then their offsets as more: all in which a repeated row must agree."""
    if (block := read_offset(offset, data)) is None:
        return data
    shifts = np.where(np.isfinite(block), block, 0) + 0 * data.values
    return replace(data, values=np.hstack([data.values, (data.largest or 1) * shifts]))


def _kept(block: Array, is_kept: Array) -> Array:
    return np.where(is_kept, block, 0)


def _stepped(predictor: Array, score: Array, weights: Array) -> Array:
    return predictor + score / weights


def some_targets(block: Any, targets: Any) -> Any:
    """Those columns of a block, unless it is None or has one column for all."""
    return block if block is None or block.shape[1] == 1 else block[:, targets].copy("K")


@dataclass(frozen=True)
class Point:
    """An iterate. Its blocks are 0 wherever the weight is.

    Attributes
    ----------
    predictor
        Without the offset.
    score, curvature
        As `Family.derivatives` gives them, times the weights.
    solution
        None for a first guess, which has no coefficients.
    dual
        The vector a with ``X'a = S b``, for the penalty S of the last solve, if it is known. It
        stands for the penalty, so no loop needs to know the model.
    """

    predictor: Array
    score: Array
    curvature: Array
    solution: Solution | None = None
    dual: Array | None = None

    def targets(self, some: slice) -> "Point":
        blocks = (some_targets(b, some) for b in (self.predictor, self.score, self.curvature))
        predictor, score, curvature = blocks
        return Point(predictor, score, curvature, self.solution and self.solution.targets(some))


@dataclass(frozen=True)
class Likelihood:
    """Where the weight is 0, y and the offset hold harmless values.

    `weights` and `offset` are None, or have one column, or one for each target. They are on the
    host. Methods work where their predictor is, and the first guess is on the `device`.
    """

    family: Family
    y: Array
    weights: Array | None
    offset: Array | None
    dispersion: float | None
    layout: Layout
    device: Device | None = None

    @classmethod
    def read(
        cls,
        family: Family,
        data: Data,
        weights: Array | None,
        offset: Array | None,
        dispersion: Any,
    ) -> "Likelihood":
        """Check y against its family and its offset."""
        y, layout = data.values, data.layout
        if dispersion is not None:
            dispersion = check_number(dispersion, "dispersion", 0, strict=True)
        if weights is not None and weights.shape[1] not in (1, data.n_targets):
            raise ValueError(
                f"this model has weights for {weights.shape[1]} targets, not {data.n_targets}"
            )
        if data.largest and not 1 / _SQUARABLE < data.largest < _SQUARABLE:
            raise ValueError(
                f"y reaches {data.largest:.3g}, too far from 1 for a family: rescale it"
            )
        if data.observed is not None:
            weights = data.observed * (1.0 if weights is None else weights)

        def refuse(is_wrong: Array, values: Array, rule: str) -> None:
            if (is_wrong := is_wrong if weights is None else is_wrong & (weights > 0)).any():
                mask, held = (
                    layout._arranged(np.broadcast_to(block, y.shape))
                    for block in (is_wrong, values)
                )
                where = first_position(mask)
                raise ValueError(f"{rule}, but holds {held[where]:g} at index {where}")

        if family.link != "identity":
            refuse(family.is_outside(y), y, f"y must be {family.domain} for {family.name!r}")
        if offset is not None and not (is_finite := np.isfinite(offset)).all():
            is_unexposed = np.isneginf(offset) & (family.name == "poisson")
            refuse(~is_finite & ~is_unexposed, offset, "offset must be finite where y is observed")
            refuse(is_unexposed & (y > 0), y, "y must be 0 where the exposure is 0 (offset -inf)")
            weights = is_finite * (1.0 if weights is None else weights)
            offset = np.where(is_finite, offset, 0)
        if weights is not None and not weights.all():
            if not (is_seen := weights.any(axis=0)).all():
                name = layout.target_name(int(np.argmin(is_seen))) if is_seen.size > 1 else "y"
                raise ValueError(
                    f"{name} has no observed value with a positive weight and exposure"
                )
            y = np.where(weights > 0, y, float(family.is_outside(np.zeros(()))))
        return cls(family, y, weights, offset, dispersion, layout)

    def targets(self, some: slice) -> "Likelihood":
        y, weights, offset = (some_targets(b, some) for b in (self.y, self.weights, self.offset))
        return replace(self, y=y, weights=weights, offset=offset)

    def pooled(self, weights: Array, rows: Any = slice(None)) -> "Likelihood":
        """Some rows, under a column of weights in which one row may stand for its repeats."""
        weights = weights if self.seen is None else weights * self.seen
        y, offset = self.y[rows], None if self.offset is None else self.offset[rows]
        return replace(self, y=y, weights=weights[rows], offset=offset)

    @cached_property
    def seen(self) -> Array | None:
        """Where the weights are positive; None if they all are."""
        return None if self.weights is None or self.weights.all() else self.weights > 0

    @cached_property
    def unit(self) -> Any:
        """A change of the predictor that changes the fit about as much as its own size."""
        if self.family.link != "identity":
            return 1.0
        y = self.y if self.offset is None else self.y - self.offset
        where = True if self.seen is None else self.seen
        high = y.max(axis=0, where=where, initial=-np.inf)
        spread = y.std(axis=0, where=where)
        return np.maximum(spread, 1e-6 * np.abs(high) + 1e-300)

    @cached_property
    def _event(self) -> Array:
        """For each target, what one event or non-event weighs: at most 1, or a known dispersion."""
        sides = [self.y] if self.family.name == "poisson" else [self.y, 1 - self.y]
        least = np.min([least_positives(self.masked(side)) for side in sides], axis=0)
        if (weights := self.weights) is not None:  # one light row is not the measure of the rest
            counts = np.min([least_positives(side * weights) for side in sides], axis=0)
            least = np.maximum(counts, least * weights.sum(axis=0) / (weights > 0).sum(axis=0))
        return np.minimum(least, np.maximum(self.dispersion_range(np.zeros(self.y.shape))[0], 1))

    def caution(self, total_weight: Any) -> Any:
        """For each target, the factor by which the choice of lam discounts a fit.

        The total of its working weights counts the events that it leaves in doubt. Where those are
        few it isolates rare events or separates the classes, which the marginal likelihood rewards.
        """
        if not self.has_changing_weights:
            return 1.0
        return 1 + (_FEW_EVENTS / np.maximum(total_weight / self._event, 1)) ** 4

    def masked(self, block: Array) -> Array:
        return block if self.seen is None else elementwise(_kept, block, beside(self.seen, block))

    def divisor(self, weights: Array) -> Array:
        """Working weights, with 1 in the gaps."""
        return (
            weights
            if self.seen is None
            else elementwise(lambda w, s: w + ~s, weights, beside(self.seen, weights))
        )

    def eta(self, predictor: Array) -> Array:
        return (
            predictor
            if self.offset is None
            else elementwise(np.add, predictor, beside(self.offset, predictor))
        )

    def at(self, predictor: Array, reach: float = _REACH) -> Point:
        """The derivatives at a masked predictor. They may overflow."""

        def derive(eta: Array, y: Array, weights: Any, offset: Any, *out: Array) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                score, curvature = self.family.derivatives(
                    y, eta if offset is None else eta + offset
                )
                if self.family.link != "identity":
                    np.maximum(curvature, np.abs(score) * (1 / reach), out=curvature)
                for part, whole in zip((score, curvature), out, strict=True):
                    np.multiply(part, 1.0 if weights is None else weights, out=whole)

        out = np.empty_like(predictor), np.empty_like(predictor)
        constants = (beside(own, predictor) for own in (self.y, self.weights, self.offset))
        map_rows(derive, predictor, *constants, *out, cost=_COST)
        return Point(predictor, *out)

    def bend(self, predictor: Array) -> Array:
        """`Family.bend` as a block, which has one entry if it is constant."""
        if self.family.link != "logit":
            return np.full((1, 1), self.family.bend(predictor))
        return elementwise(self.family.bend, self.eta(predictor), cost=_COST)

    def response(self, point: Point, weights: Array) -> Array:
        """The working response: the predictor, plus the score over these working weights."""
        return elementwise(_stepped, point.predictor, point.score, self.divisor(weights), cost=6)

    def first_guess(self) -> Point:
        eta = self.family.start(self.y, self.weights, self.offset)
        predictor = self.masked(eta if self.offset is None else eta - self.offset)
        return self.at(to_device(predictor, self.device), _FIRST_REACH)

    def information(self, point: Point) -> Array:
        """The expected curvature: the weights of the working smoother."""
        if (expected := self.family.expected_curvature) is None:
            return point.curvature
        ones = np.ones_like(point.curvature)
        return expected * (ones if self.weights is None else ones * beside(self.weights, ones))

    @property
    def has_changing_weights(self) -> bool:
        """Whether `information` has a derivative, which is itself times `Family.bend`."""
        return self.family.link != "identity" and self.family.expected_curvature is None

    def deviance(self, predictor: Array) -> Array:
        parts = self.family.deviance(self.y, self.eta(predictor))
        return (parts if self.weights is None else parts * self.weights).sum(axis=0)

    @cached_property
    def knows_dispersion(self) -> bool:
        """Whether it is given, or is fixed as for yes or no."""
        return bool(np.all(np.equal(*self.dispersion_range(np.zeros(self.y.shape)))))

    def _arguments(self, predictor: Array) -> tuple[Array, Array, Array | None]:
        return beside(self.y, predictor), self.eta(predictor), beside(self.weights, predictor)

    def dispersion_at(self, predictor: Array, rss: Array, df: Array) -> Array:
        """For each target, the one given or else an estimate, from the working RSS."""
        if self.dispersion is not None:
            return np.full(self.y.shape[1], self.dispersion)
        return self.family.dispersion(*self._arguments(predictor), rss, df)

    def dispersion_range(self, predictor: Array) -> tuple[Any, Any]:
        """The least and most that a first search should take it for."""
        if self.dispersion is not None:
            return self.dispersion, self.dispersion
        return self.family.dispersion_range(*self._arguments(predictor))
