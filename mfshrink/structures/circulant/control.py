"""The control variate of a periodic grid."""

import numpy as np

from mfshrink._devices.block import held_on, moved_like, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.linalg.control import CompleteGridControl
from mfshrink.linalg.measure import relative_to
from mfshrink.structures.circulant.penalty import CirculantPenalty


class Control(CompleteGridControl):
    """The complete grid's smoother is a convolution, which has every wave."""

    def __init__(
        self, penalty: CirculantPenalty, weights: Array, lam: float, device: Device | None
    ) -> None:
        self._penalty, usual = penalty, float(np.median(weights[weights > 0]))
        kept = usual / (usual + lam * held_on(penalty.symbol, device))
        df, self._window = penalty.total(kept), penalty.window(kept)
        growth = 1 - penalty.total(kept**2) / df
        level = self._rescale(weights, usual, df / len(weights), growth)
        self.nodes = relative_to(level, penalty.symbol[:, None])
        self._means = np.mean(self._scale**2) * penalty.counts[:, None]

    def _averaged(self, weights: Array) -> Array:
        penalty = self._penalty
        local = to_host(penalty.convolve(moved_like(weights[:, None], self._window), self._window))[
            :, 0
        ]
        return np.maximum(local, weights * penalty.total(self._window) / len(weights))

    def _squares(self, block: Array) -> Array:
        return self._penalty.power(self._penalty.analyse(block))
