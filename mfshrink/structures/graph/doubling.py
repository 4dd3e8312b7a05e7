"""Triangular solves for a device, which is idle in a substitution that takes one row at a time.

For a strictly triangular N, ``inv(I - N) = (I + N)(I + N^2)(I + N^4)...`` (Kogge and Stone, 1973).
The powers of a tree's N, or of a band's in blocks, are no fuller than N.
"""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import EPS
from mfshrink._devices.block import to_device
from mfshrink._devices.device import Device
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array

_LEAST_SIDE = 4


class ForestSolves:
    """Solves with I - N and its transpose, for a sparse N with at most one entry to a column."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix

    @cached_property
    def _powers(self) -> list[Any]:
        powers = [self._matrix]
        while powers[-1].max() > EPS:
            powers.append(powers[-1] @ powers[-1])
        return powers[:-1]

    def __call__(self, block: Array, transposed: bool = False) -> Array:
        for power in self._powers:
            own = sparse_beside(power, block)
            block = block + (own.T if transposed else own) @ block
        return block


class BandSolves:
    """The inverse of LL', for a factor L in LAPACK's lower band storage."""

    def __init__(self, factor: Array, device: Device) -> None:
        width, size = factor.shape
        side = max(width - 1, _LEAST_SIDE)
        count = -(-size // side)
        # Each row over its own block of columns and the one before. Spare rows are the identity's.
        rows, every = np.zeros((count * side, 2 * side)), np.arange(count * side)
        rows[every, side + every % side] = 1
        for offset, diagonal in enumerate(factor):
            at = every[offset:size]
            rows[at, side + at % side - offset] = diagonal[: size - offset]
        blocks = to_device(rows.reshape(count, side, -1), device)
        self._inverses = np.linalg.inv(blocks[:, :, side:])
        self._powers: list[tuple[int, Any]] = []
        power, reach = -(self._inverses @ blocks[:, :, :side])[1:], 1
        while reach < count and np.abs(power).max() > EPS:
            self._powers.append((reach, power))
            power, reach = power[reach:] @ power[:-reach], 2 * reach

    def __call__(self, rhs: Array) -> Array:
        (count, side, _), (size, columns) = self._inverses.shape, rhs.shape
        padded = np.zeros_like(rhs, shape=(count * side, columns))
        padded[:size] = rhs
        x = self._inverses @ padded.reshape(count, side, columns)
        for reach, power in self._powers:
            x[reach:] += power @ x[:-reach]
        for reach, power in self._powers[::-1]:
            x[:-reach] += power.mT @ x[reach:]
        return (self._inverses.mT @ x).reshape(-1, columns)[:size]
