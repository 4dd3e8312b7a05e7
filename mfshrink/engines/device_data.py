"""A response that lives on a device."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._devices.block import as_block, device_of, to_host
from mfshrink._devices.device import Device, is_foreign
from mfshrink._types import Array
from mfshrink.engines.data import Data, Layout
from mfshrink.labels import Labels
from mfshrink.observations import Observations


class DeviceData(Data):
    """It has no gaps. Routes that can, read `placed`; any other downloads `values`, once."""

    @property  # type: ignore[override]
    def values(self) -> Array:
        return self._downloaded

    @values.setter
    def values(self, block: Array) -> None:
        vars(self)["_given"] = block

    @cached_property
    def _downloaded(self) -> Array:
        return to_host(vars(self)["_given"])

    @property
    def placed(self) -> Array:
        return given if device_of(given := vars(self)["_given"]) else self.filled

    @property
    def n_targets(self) -> int:
        return vars(self)["_given"].shape[1]

    def targets(self, some: Array) -> Data:
        return (
            replace(self, values=self.placed[:, some])
            if device_of(self.placed)
            else super().targets(some)
        )


def working_data(values: Array, layout: Layout) -> Data:
    """Values that have no gaps and need no checks, wherever they are."""
    return (DeviceData if device_of(values) else Data)(values, False, 1.0, layout)


def read_anywhere(
    y: Any,
    shape: tuple[int, ...],
    known: Observations,
    device: Device | None,
    read: Callable[[Any], Data],
) -> Data:
    """y, for a model whose own arrays are on `device`. `read` checks a y that is on the host.

    Results are of y's kind if that is on a device, and otherwise of the model's.
    """
    if not is_foreign(y):
        data = read(y)
        return data if device is None else replace(data, layout=replace(data.layout, device=device))
    block, own, axes = as_block(y, "y", device), Device(y), tuple(range(len(shape)))
    is_fit = block.shape[: len(shape)] == shape and block.ndim <= len(shape) + 1 and block.size > 0
    # The host deals with faults and gaps. NaN makes the largest value NaN.
    if is_fit and known.without_weight is None and math.isfinite(largest := np.abs(block).max()):
        layout = Layout(
            shape, block.shape[len(shape) :], axes, Labels(), (), known.without_predictors, own
        )
        return DeviceData(
            block.copy().reshape(math.prod(shape), -1), False, largest, layout, known.dropped
        )
    data = read(to_host(block))
    return replace(data, layout=replace(data.layout, device=own))
