"""Smoothing of periodic series and grids."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._checks import check_integer, check_shape, finite_array
from mfshrink._devices.block import downloaded
from mfshrink._devices.device import Device, is_foreign
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.problem import Problem, Settings
from mfshrink.fitting.axis_reml import AxisModes
from mfshrink.models.signal import SignalModel
from mfshrink.observations import read_weights
from mfshrink.structures.circulant import routes
from mfshrink.structures.circulant.axis_modes import axis_modes
from mfshrink.structures.circulant.penalty import CirculantPenalty, difference_stencil

# Up to here the binomial coefficients are exact in double precision.
MAX_ORDER = 50


def _read_stencil(stencil: Any, order: int, axes: int) -> Array:
    if stencil is None:
        return difference_stencil(order)
    if order != 2:
        raise ValueError("give order or stencil, not both")
    taps = finite_array(downloaded(stencil, "stencil"), "stencil")
    if taps.ndim not in (1, axes):
        wanted = "1 axis" if axes == 1 else f"1 axis or {axes}"
        raise ValueError(f"stencil must have {wanted}, not shape {taps.shape}")
    if not 1e-100 <= np.abs(taps).max(initial=0) <= 1e100:
        raise ValueError("stencil must have a nonzero entry, the largest of size 1e-100 to 1e100")
    return np.array(np.trim_zeros(taps) if taps.ndim == 1 else taps)


class Circulant(SignalModel):
    """Minimises ``sum w (y - z)^2 + lam * sum (periodic differences of z)^2``.

    With equal weights and no gaps, everything is exact and costs a few FFTs. Otherwise a series is
    solved directly in O(n), still with exact traces, and a grid by conjugate gradients.

    Parameters
    ----------
    shape
        The length of the series, or the 2 or 3 lengths of a grid. Any lengths will do.
    order
        Of the differences, from 1 to 50. On a grid they are summed over the axes.
    stencil
        Coefficients to use in place of the differences: ``[1, -2, 1]`` is order 2. An array with
        one axis is laid along each axis in turn, and one with the grid's axes is laid once.
    weights
        Precisions of the observations; 0 marks a gap.

    Examples
    --------
    >>> round(Circulant(200).fit(np.zeros(200), lam=1600).df.value, 4)
    11.2151
    """

    _takes_devices = True

    def __init__(
        self, shape: Any, *, order: int = 2, stencil: Any = None, weights: Any = None
    ) -> None:
        self.shape = check_shape(shape)
        order = check_integer(order, "order", 1, MAX_ORDER)
        self.order = order if stencil is None else None
        self._device = Device(weights) if is_foreign(weights) else None
        weights, self._observations = read_weights(downloaded(weights, "weights"), self.shape)
        taps = _read_stencil(stencil, order, len(self.shape))
        self.penalty = CirculantPenalty(self.shape, taps, (1.0,) * len(self.shape))
        super().__init__(self.shape, LeastSquares(None, (self.penalty,), weights), routes.choose)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        if self._device and not data.layout.device:  # a smoother has no y to say where it runs
            data = replace(data, layout=replace(data.layout, device=self._device))
        return super()._bind(data, settings)

    def _axis_modes(self) -> AxisModes:
        return axis_modes(self.penalty)

    def __repr__(self) -> str:
        shape = self.shape[0] if len(self.shape) == 1 else self.shape
        taps = " x ".join(map(str, self.penalty.stencil.shape))
        return f"Circulant({shape}, {f'order={self.order}' if self.order else f'{taps} taps'})"
