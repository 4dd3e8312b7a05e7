"""The eigenvectors of a circulant penalty, which serve under one weight and no gaps."""

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.eigenbasis import SignalEigenbasis
from mfshrink.parallel.passes import elementwise
from mfshrink.structures.circulant.penalty import CirculantPenalty


class Waves(SignalEigenbasis):
    """The transform is a real FFT."""

    method = "direct: Fourier transform"
    has_equal_leverages = is_portable = True
    _rounding = 1e-30  # no level is taken out first, and an FFT loses next to nothing

    def __init__(self, penalty: CirculantPenalty, weight: float) -> None:
        self.penalty, self.weight, self.size = penalty, weight, penalty.shape[0]

    costs = property(lambda self: self.penalty.symbol)  # type: ignore[assignment]
    counts = property(lambda self: self.penalty.counts)  # type: ignore[assignment]

    def _level(self, y: Array) -> Array:
        return np.zeros(y.shape[1])

    def _amounts(self, y: Array) -> Array:
        return self.penalty.analyse(y)

    def _signal(self, amounts: Array) -> Array:
        return self.penalty.combine(amounts)

    def _squares(self, amounts: Array) -> Array:
        power = self.penalty.power(amounts)
        return elementwise(np.multiply, power, self.weight, out=power)

    def leverages(self, shares: Array) -> Array:
        means = [self.penalty.total(column) / self.size for column in shares.T]
        return np.tile(means, (self.size, 1))

    def apply(self, block: Array, kept: Array) -> Array:
        return self.penalty.convolve(block, kept)
