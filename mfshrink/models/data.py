"""The response, checked and laid out as one column per target."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, spans
from mfshrink._checks import first_position, real_array
from mfshrink._threads import map_ranges
from mfshrink._types import Array
from mfshrink.labels import Axis, Labels, axis_of


@dataclass(frozen=True)
class Layout:
    """How to give results back in the shape, and with the labels, that y came in."""

    shape: tuple[int, ...]  # the model's
    targets: tuple[int, ...]  # y's other axes; empty for a single target
    axes: tuple[int, ...]  # where the model's axes lie in y
    labels: Labels
    target_labels: Axis | None = None

    def like_y(self, block: Array) -> Any:
        """A (size, 1 or targets) block, arranged as y was."""
        columns = math.prod(self.targets)
        full = block if block.shape[1] == columns else np.repeat(block, columns, axis=1)
        array = full.reshape(self.shape + self.targets)
        if self.axes != (leading := tuple(range(len(self.axes)))):
            array = np.moveaxis(array, leading, self.axes)
        return self.labels.attach(array)

    def by_target(self, values: Any) -> Any:
        """An array whose last axis runs over targets, with that axis as y had it."""
        values = np.asarray(values)
        leading = values.shape[:-1]
        if values.shape[-1] != (columns := math.prod(self.targets)):
            values = np.repeat(values, columns, axis=-1)
        shaped = values.reshape(leading + self.targets)
        return shaped.item() if shaped.ndim == 0 else shaped


def _copy_and_largest(array: Array) -> tuple[Array, float]:
    """A copy, and its largest magnitude or NaN, from one pass over memory."""
    if array.size <= CACHED_ENTRIES or not array.flags.forc:
        copy = array.copy(order="K")
        return copy, max(copy.max(), -copy.min())
    copy = np.empty_like(array)
    source, target = array.ravel("K"), copy.ravel("K")

    def of_piece(piece: slice) -> float:
        target[piece] = values = source[piece]
        return max(values.max(), -values.min())

    def part(start: int, stop: int) -> float:
        return np.max(list(map(of_piece, spans(stop, CACHED_ENTRIES, start))))

    return copy, np.max(map_ranges(part, array.size, array.size / 2))


@dataclass(frozen=True)
class Data:
    """A private copy of y, of shape (size, targets), in any memory order, with NaN in its gaps."""

    values: Array
    has_gaps: bool
    largest: float  # the largest magnitude in y
    layout: Layout

    @classmethod
    def read(
        cls, y: Any, shape: tuple[int, ...], *, gaps: bool, axes: tuple[int, ...] | None = None
    ) -> "Data":
        """Check y. The model acts along `axes`: by default the first, with one more for targets."""
        array = real_array(y, "y")
        if axes is None:
            axes = tuple(range(len(shape)))
            if array.shape[: len(shape)] != shape or array.ndim > len(shape) + 1:
                raise ValueError(
                    f"y must have shape {shape}, or that plus a last axis of targets, "
                    f"not {array.shape}"
                )
        if array.size == 0:
            raise ValueError(f"y is empty: its shape is {array.shape}")
        array, largest = _copy_and_largest(array)  # results are made lazily, and y may change
        has_gaps = bool(np.isnan(largest))
        if has_gaps:
            if not gaps:
                where = first_position(np.isnan(array))
                raise ValueError(f"y has a missing value at index {where}: drop that row")
            largest = max(np.fmax.reduce(array, axis=None), -np.fmin.reduce(array, axis=None))
            if np.isnan(largest):
                raise ValueError("y has no observed values: all are missing")
        if np.isinf(largest):
            where = first_position(np.isinf(array))
            hint = ": mark a missing value with NaN" if gaps else ""
            raise ValueError(f"y is infinite at index {where}{hint}")
        others = [axis for axis in range(array.ndim) if axis not in axes]
        array = array.transpose(*axes, *others)
        targets = array.shape[len(axes) :]
        target_labels = axis_of(y, others[0]) if len(others) == 1 else None
        layout = Layout(shape, targets, axes, Labels.of(y), target_labels)
        return cls(array.reshape(math.prod(shape), -1), has_gaps, float(largest), layout)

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
        mask = ~np.isnan(self.values)
        return mask[:, :1] if (mask == mask[:, :1]).all() else mask

    @property
    def gaps_differ(self) -> bool:
        return self.observed is not None and self.observed.shape[1] > 1

    @cached_property
    def filled(self) -> Array:
        """The values in C order, with 0 in the gaps."""
        values = self.values if self.observed is None else np.where(self.observed, self.values, 0)
        return np.ascontiguousarray(values)

    def weights(self, base: Array | None) -> Array | None:
        """A model's flat weights with zeros in the gaps, for targets that share their gaps."""
        if self.observed is None:
            return base
        present = self.observed[:, 0]
        weights = present.astype(np.float64) if base is None else base * present
        if not weights.any():
            raise ValueError("y has no observed value with a positive weight")
        return weights

    def with_values(self, values: Array) -> "Data":
        """The same layout for other values, such as some of the targets."""
        return replace(self, values=values, has_gaps=bool(np.isnan(values).any()))

    def moderated(self) -> "Data":
        """The values at a scale where sums of squares neither overflow nor vanish."""
        if self.largest == 0 or 1e-50 < self.largest < 1e50:
            return self
        return replace(self, values=self.values / self.largest, largest=1.0)
