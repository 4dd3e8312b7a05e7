"""W + lam P for a circulant P, solved by conjugate gradients with FFTs."""

from functools import partial

import numpy as np

from mfshrink._arrays import least_positive
from mfshrink._devices.block import beside, held_on
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.linalg.cg import System
from mfshrink.linalg.limits import NEAR_LIMIT
from mfshrink.linalg.weighted import WeightedPencil, block_for
from mfshrink.structures.circulant.control import Control
from mfshrink.structures.circulant.free_waves import FreeWaves
from mfshrink.structures.circulant.penalty import CirculantPenalty

_AT_LIMIT = 1e-13  # solves take the limits of lam as reached this close to them
# Each level of the preconditioner serves weights this many times lower than the one before.
_LEVEL_RATIO = 64.0
_PINNING = 10.0


class _Levels:
    """An approximate inverse of W + lam P: a sum of convolutions, each behind its own mask.

    The first inverts the operator for the greatest local weight. Each further one adds the slower
    waves that a lower weight lets through, where the weights are that low on the scale of those
    waves. That keeps the iteration count moderate over holes, at small lam and with uneven weights.
    """

    def __init__(self, penalty: CirculantPenalty, weights: Array, lam: float) -> None:
        self._penalty, self.stiffness = penalty, lam * beside(penalty.symbol, weights)
        least, greatest = lam * np.array(penalty.extremes)
        felt, freedom, self._diagonal = weights[:, None], None, None
        if _PINNING * weights.max() > greatest:
            # A weight that outdoes the penalty just pins its cell, which a diagonal handles.
            freedom = greatest / (greatest + felt)
            felt, self._diagonal = felt * freedom, (1 - freedom) * freedom / greatest
        self._felt = penalty.analyse(felt)
        local = self._local(felt.mean())
        level, lightest = local.max(), local.min()
        inverse = 1 / (level + self.stiffness)
        self._terms = [(freedom, inverse)]
        while lightest < (edge := level / np.sqrt(_LEVEL_RATIO)) and level > least:
            level /= _LEVEL_RATIO
            if (lightest := (local := self._local(level)).min()) < edge:
                previous, inverse = inverse, 1 / (level + self.stiffness)
                mask = edge / (edge + local) * (1 if freedom is None else freedom)
                self._terms.append((mask, inverse - previous))

    def _local(self, level: float) -> Array:
        """The weights, averaged over the square of the kernel of the smoother for that weight."""
        window = self._penalty.window(level / (level + self.stiffness))
        return np.maximum(self._penalty.combine(window[:, None] * self._felt), 0)

    def __call__(self, block: Array) -> Array:
        total = None if self._diagonal is None else self._diagonal * block
        for mask, gains in self._terms:
            part = self._penalty.convolve(block if mask is None else mask * block, gains)
            if mask is not None:
                part *= mask
            total = part if total is None else np.add(total, part, out=total)
        assert total is not None
        return total


class CirculantPencil(WeightedPencil):
    """The pencil of a circulant penalty with flat `weights`, which may be zero.

    Its blocks are kept on the `device`, if one is given.
    """

    _rounding = 1e-15
    free: FreeWaves

    def __init__(
        self, penalty: CirculantPenalty, weights: Array, device: Device | None = None
    ) -> None:
        self.operator, self.weights, self.device = penalty, weights, device
        self.size = self.rows = len(weights)
        self.concurrent = device is None
        self.free = FreeWaves(penalty, weights)
        self.nullity, self.root_rows = self.free.dimension, self.size
        self.penalty_diagonal = np.broadcast_to(
            penalty.total(penalty.symbol) / self.size, self.size
        )
        self.block = block_for(self.size)
        least, greatest = penalty.extremes
        self.least_weight = least_positive(weights)
        low, high = self.least_weight / greatest, float(weights.max()) / least
        self.lam_range = NEAR_LIMIT * low, min(high / NEAR_LIMIT, 1e300)
        self.lam_limits = _AT_LIMIT * low, high / _AT_LIMIT
        middle = weights.mean() / (least**0.3 * greatest**0.7)
        self.typical_lam = float(np.clip(middle, *self.lam_range))

    def penalty(self, coef: Array) -> Array:
        return self.operator.apply(coef)

    def root_adjoint(self, block: Array) -> Array:
        return self.operator.convolve(block, np.sqrt(beside(self.operator.symbol, block)))

    def is_limit(self, lam: float) -> bool:
        return super().is_limit(lam) or self.nullity == self.size

    def control(self, lam: float) -> Control:
        return Control(self.operator, self.weights, self.solvable(lam), self.device)

    def _multiply(self, stiffness: Array, block: Array) -> Array:
        # By FFT, since a stencil would lose the slow waves to cancellation at large lam.
        product = self.operator.convolve(block, stiffness)
        product += self.gram(block)
        return product

    def system(self, lam: float) -> System:
        lam = self.solvable(lam)
        levels = _Levels(self.operator, held_on(self.weights, self.device), lam)
        multiply = partial(self._multiply, levels.stiffness)
        return System(multiply, levels, block=self.block, device=self.device)
