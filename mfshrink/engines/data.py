"""The response, checked and laid out as one column per target."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, contiguous
from mfshrink._checks import check_weights, describe_position, first_position, real_array
from mfshrink._devices.block import as_users, device_of, downloaded
from mfshrink._devices.device import Device, is_foreign
from mfshrink._frames import column_name, column_names, in_memory
from mfshrink._types import Array
from mfshrink.labels import (
    Axis,
    Labels,
    all_axes,
    axis_of,
    by_name,
    check_same_order,
    label_rows,
    lam_by_name,
)
from mfshrink.observations import Observations
from mfshrink.parallel.passes import copy_into, elementwise, map_rows, reduce_rows

_NOTHING_KNOWN = Observations()
_SQUARABLE = 1e152  # sums of squares of larger values overflow


@dataclass(frozen=True)
class Layout:
    """How to give results back in the shape, and with the labels, that y came in.

    Each result is a copy, so a user who edits it changes no other.
    """

    shape: tuple[int, ...]  # the model's
    targets: tuple[int, ...]  # y's other axes; empty for a single target
    axes: tuple[int, ...]  # where the model's axes lie in y
    labels: Labels
    axis_labels: tuple[Axis | None, ...] = ()  # of each axis of y; empty if it has none
    without_predictors: Array | None = None  # rows that have no results
    device: Device | None = None  # that of results, unless they have labels

    @property
    def rows(self) -> Axis | None:
        """y's labels along a model that has one axis."""
        return self.axis_labels[self.axes[0]] if self.axis_labels and len(self.axes) == 1 else None

    @property
    def _target_axes(self) -> list[Axis | None]:
        return [own for axis, own in enumerate(self.axis_labels) if axis not in self.axes]

    @property
    def target_labels(self) -> Axis | None:
        """The labels of the targets, if they lie along one axis."""
        return others[0] if len(others := self._target_axes) == 1 else None

    @property
    def empty(self) -> Array:
        """Which targets have no results."""
        return np.zeros(1, bool)

    def target_name(self, column: int) -> str:
        """For messages."""
        if (labels := self.target_labels) is not None:
            return f"{column_name(labels.index, column)} of y"
        return f"target {', '.join(map(str, np.unravel_index(column, self.targets)))} of y"

    def _arranged(self, block: Array) -> Array:
        array = block.reshape(self.shape + self.targets)
        if self.axes != (leading := tuple(range(len(self.axes)))):
            array = np.moveaxis(array, leading, self.axes)
        return array

    def like_y(self, block: Array) -> Any:
        """A (size, 1 or targets) block, arranged as y was."""
        columns = math.prod(self.targets)
        if device_of(block):
            full = block * np.ones(columns)
        elif block.shape[1] == columns:
            full = copy_into(np.empty_like(block), block)
        else:
            full = np.repeat(block, columns, axis=1)
        if self.without_predictors is not None:
            full[self.without_predictors] = np.nan
        return as_users(self.labels.attach(self._arranged(full)), self.device)

    def like_new(self, block: Array, new: Any) -> Any:
        """A (points, 1 or targets) block of values at the `new` rows or points."""
        array = self.by_target(block)
        if is_foreign(new) and len(new.shape) == 2:  # rows of X
            return as_users(array, Device(new))
        if self.labels.package == "xarray" and self.targets and np.ndim(new) <= 1:
            [axis] = self.axes
            return self.labels.at_points(axis, new).attach(np.moveaxis(array, 0, axis))
        return label_rows(array, axis_of(new, 0) if array.ndim < 3 else None, self.target_labels)

    def require_by_row(self, offset: Any, rows: Axis | None) -> None:
        """Refuse an offset whose first axis has the labels of the targets, and not of the rows."""
        if (own := axis_of(offset, 0)) is None:
            return
        is_by_row = any(own.equals(known) for known in (rows, self.rows) if known)
        for axis in filter(None, self._target_axes):
            has_names = not own.is_numbering and len(own.index) == len(axis.index)
            has_names = has_names and axis.places(own.index).min() >= 0
            if own.dim == axis.dim if own.dim else has_names and not is_by_row:
                along = repr(own.dim) if own.dim else "the targets"
                raise ValueError(f"offset must run along the points, not along {along}")

    def offset_of_new(self, offset: Any, rows: Axis | None) -> Any:
        """A user's offset for new points with these labels: by point, and then by target."""
        offset, targets = in_memory(downloaded(offset, "offset")), self._target_axes
        if self.targets and np.ndim(offset) == 1 + len(self.targets):
            offset = by_name(offset, [None, *targets], "offset", "target of y")
        self.require_by_row(offset, rows)
        check_same_order(rows, axis_of(offset, 0), "offset")
        return np.reshape(np.asarray(offset), (len(offset), -1)) if np.ndim(offset) > 2 else offset

    def paired(self, lam: Any) -> Any:
        """A labelled lam in the order of the targets, or of the axes."""
        return lam_by_name(lam, self.axis_labels, self.axes) if self.axis_labels else lam

    def by_target(self, values: Any) -> Any:
        """An array whose last axis runs over targets, with that axis as y had it."""
        values = np.array(values)
        leading = values.shape[:-1]
        if values.shape[-1] != (columns := math.prod(self.targets)):
            values = np.repeat(values, columns, axis=-1)
        shaped = values.reshape(leading + self.targets)
        return shaped.item() if shaped.ndim == 0 else shaped


def _model_axes(y: Any, found: tuple[int, ...], shape: tuple[int, ...], known: Observations) -> Any:
    """Where a model's axes lie in a y of this shape: first, unless their names say otherwise."""
    dims, named = getattr(y, "dims", ()), [own and own.dim for own in known.labels]
    is_named = isinstance(dims, tuple) and named and all(dim in dims for dim in named)
    axes = tuple(map(dims.index, named) if is_named else range(len(shape)))
    if not 0 <= len(found) - len(shape) <= 1 or tuple(found[axis] for axis in axes) != shape:
        raise ValueError(
            f"y must have shape {shape}, or that plus a last axis of targets, not {found}"
        )
    return axes


def _copy_and_largest(array: Array) -> tuple[Array, float]:
    """A copy, and its largest magnitude or NaN, from one pass over memory."""
    if array.size <= CACHED_ENTRIES or not array.flags.forc:
        copy = array.copy(order="K")
        # These find a NaN too, and on a short series take half as long as `max` and `min`.
        flat = copy.ravel("K")
        return copy, max(flat[flat.argmax()], -flat[flat.argmin()])
    copy = np.empty_like(array)

    def of_piece(source: Array, target: Array) -> float:
        target[...] = source
        return max(source.max(), -source.min())

    return copy, np.max(map_rows(of_piece, array.ravel("K"), copy.ravel("K")))


def _largest_observed(values: Array) -> float:
    return np.fmax(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None))


def _refuse_gaps(y: Array, dropped: Array | None) -> None:
    is_missing = np.isnan(y) if dropped is None else np.isnan(y) & ~dropped.reshape(y.shape)
    if is_missing.any():
        raise ValueError(
            f"y has a missing value at index {first_position(is_missing)}: drop that row, or give "
            "it weight 0"
        )


@dataclass(frozen=True)
class Data:
    """A private copy of y, of shape (size, targets), in any memory order, with NaN in its gaps."""

    values: Array
    has_gaps: bool
    largest: float  # the largest magnitude in y
    layout: Layout
    dropped: Array | None = None  # a mask of rows whose weight is 0 for every target

    @classmethod
    def read(
        cls,
        y: Any,
        shape: tuple[int, ...],
        *,
        gaps: bool,
        axes: tuple[int, ...] | None = None,
        known: Observations = _NOTHING_KNOWN,
    ) -> "Data":
        """Check y. The model acts along `axes`: by default the first, with one more for targets.

        Without `gaps`, a single target may be missing only in rows of weight 0.
        """
        y = in_memory(y)
        array, labels = real_array(y, "y", durations=True), Labels.of(y)
        if axes is None:
            axes = _model_axes(y, array.shape, shape, known)
        axis_labels = all_axes(y) if labels.package else ()
        for rows, axis in zip(known.labels, axes if axis_labels else (), strict=False):
            check_same_order(rows, axis_labels[axis], "y")
        if array.size == 0:
            raise ValueError(f"y is empty: its shape is {array.shape}")
        array, largest = _copy_and_largest(array)  # results are made lazily, and y may change
        has_gaps = math.isnan(largest)
        if has_gaps:
            if not gaps and array.size == math.prod(shape):
                _refuse_gaps(array, known.dropped)
            largest = reduce_rows(np.fmax, _largest_observed, array.ravel("K"))
            if np.isnan(largest):
                raise ValueError("y has no observed values: all are missing")
        if math.isinf(largest):
            where = describe_position(first_position(np.isinf(array)), column_names(y))
            hint = ": mark a missing value with NaN" if gaps else ""
            raise ValueError(f"y is infinite at {where}{hint}")
        if array.ndim > 1:
            array = array.transpose(
                *axes, *(axis for axis in range(array.ndim) if axis not in axes)
            )
        targets = array.shape[len(axes) :]
        layout = Layout(shape, targets, axes, labels, axis_labels, known.without_predictors)
        values = array.reshape(math.prod(shape), -1)
        data = cls(values, has_gaps, float(largest), layout, known.dropped)
        data.require_missing(known.without_weight)
        return data

    def require_missing(self, places: Array | None) -> None:
        """Refuse y where a weight is NaN. `places` are some rows, or a mask like `values`."""
        if places is None or np.isnan(self.values[places]).all():
            return
        is_wrong = np.zeros(self.values.shape, bool)
        is_wrong[places] = ~np.isnan(self.values[places])
        where = first_position(self.layout._arranged(is_wrong))
        raise ValueError(
            f"weights must be finite where y is observed, but hold NaN for y at index {where}: "
            "to drop a value, give it weight 0"
        )

    def read_weights(self, weights: Any) -> Array:
        """Weights of y's own shape, checked and laid out like `values`."""
        layout, array = self.layout, real_array(weights, "weights")
        shape = layout._arranged(self.values).shape
        checked = check_weights(
            np.where(np.isnan(array), 0, array), shape, names=column_names(weights)
        )
        assert checked is not None

        def laid_out(like_y: Array) -> Array:
            moved = np.moveaxis(like_y.reshape(shape), layout.axes, range(len(layout.axes)))
            return moved.reshape(self.values.shape)

        self.require_missing(laid_out(np.isnan(array)))
        return laid_out(checked)

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "Data":
        """Zeros that take no memory, for questions that need no y."""
        layout = Layout(shape, (), tuple(range(len(shape))), Labels())
        return cls(np.broadcast_to(0.0, (math.prod(shape), 1)), False, 0.0, layout)

    @property
    def n_targets(self) -> int:
        return self.values.shape[1]

    @cached_property
    def observed(self) -> Array | None:
        """Where y is present: one column if the targets agree, and None if it has no gaps."""
        if not self.has_gaps:
            return None
        mask = elementwise(np.equal, self.values, self.values)
        if self.dropped is not None:  # so that the targets still share a smoother
            mask[self.dropped] = mask[self.dropped].all(axis=1, keepdims=True)
        return mask[:, :1] if (mask == mask[:, :1]).all() else mask

    @property
    def gaps_differ(self) -> bool:
        return self.observed is not None and self.observed.shape[1] > 1

    @cached_property
    def filled(self) -> Array:
        """The values in C order, with 0 in the gaps."""
        if self.observed is None:
            return contiguous(self.values)
        return contiguous(
            elementwise(lambda y, seen: np.where(seen, y, 0), self.values, self.observed, cost=8)
        )

    @property
    def placed(self) -> Array:
        """`filled`, for a route that takes it wherever it lives."""
        return self.filled

    def beside(self, block: Array) -> Array:
        """The values, where the block is if they are at hand there."""
        return self.placed if device_of(block) and not self.has_gaps else self.values

    def targets(self, some: Array) -> "Data":
        return self.with_values(self.values[:, some])

    def weights(self, base: Array | None) -> Array | None:
        """A model's flat weights with zeros in the gaps, for targets that share their gaps."""
        if self.observed is None:
            return base
        present = self.observed[:, 0]
        weights = elementwise(np.multiply, present, 1.0 if base is None else base)
        if not weights.any():
            raise ValueError("y has no observed value with a positive weight")
        return weights

    def with_values(self, values: Array) -> "Data":
        """The same layout for other values, such as some of the targets."""
        return replace(self, values=values, has_gaps=bool(np.isnan(values).any()))

    def require_squarable(self) -> None:
        if self.largest and not 1 / _SQUARABLE < self.largest < _SQUARABLE:
            raise ValueError(
                f"y reaches {self.largest:.3g}, whose square is out of range: rescale y to get a "
                "score, a noise variance or standard errors"
            )

    def moderated(self) -> "Data":
        """The values at a scale where sums of squares neither overflow nor vanish."""
        if self.largest == 0 or 1e-50 < self.largest < 1e50:
            return self
        return replace(self, values=self.values / self.largest, largest=1.0)
