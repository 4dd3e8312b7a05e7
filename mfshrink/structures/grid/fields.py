"""Grids as the stencil kernels see them.

Every grid has three axes: slabs, rows and columns. In two dimensions a slab is one row. A *block*
is float64, and is read through three strides: to the next slab, row and column. A *field* has
the precision of the multigrid cycle and the shape (grids, slabs, rows, pitch), with padded rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_GAP = 16  # between the axes in a table, which is more than a vector or a stencil reaches


def _pitch(length: int) -> int:
    """The padded length of a row. Rows a power of two apart would evict each other from cache."""
    pitch = -(-length // 8) * 8
    return pitch + 8 if pitch % 256 == 0 else pitch


@dataclass(frozen=True)
class Axis:
    """One axis of a grid: the mass of each cell, and the weight of each squared difference."""

    mass: Array
    stiffness: Array

    @classmethod
    def plain(cls, length: int, order: int, lam: float) -> "Axis":
        return cls(np.ones(length), np.full(max(0, length - order), lam))


def binomials(order: int) -> Array:
    return np.array([math.comb(order, k) for k in range(order + 1)], dtype=np.float64)


@cache
def _band_shares(order: int) -> Array:
    """What each difference that holds a cell adds to its row of D'D, for a stiffness of 1."""
    signed, shares = (
        binomials(order) * (-1) ** np.arange(order + 1),
        np.zeros((2 * order + 1, order + 1)),
    )
    for k in range(order + 1):
        shares[k : k + order + 1, k] = signed[order - k] * signed
    return shares


class Stencil:
    """A penalty P: the weighted squared differences along each axis, times the masses across it.

    `stiffness` and the rows of `table` run over the cells of the three axes in turn. The first has
    `order` zeros before each axis. The table holds the diagonals of each axis's penalty matrix, and
    then `masses`: the masses, the absolute row sums, and a 1 for each cell that is not padding.
    """

    def __init__(self, axes: Sequence[Axis], order: int) -> None:
        self.axes, self.order = tuple(axes), order
        slabs, rows, columns = self.lengths = tuple(len(axis.mass) for axis in axes)
        pitch, zeros = _pitch(columns), (0, slabs + _GAP, slabs + rows + 2 * _GAP)
        span = zeros[2] + pitch + _GAP
        self.shape, self.size = (slabs, rows, pitch), slabs * rows * pitch
        self.sizes = (*self.lengths, pitch, *zeros[1:], span)
        self.stiffness, self.table = np.zeros(span + order), np.zeros((2 * order + 4, span))
        band, self.masses = self.table[:-3], self.table[-3:]
        for zero, axis in zip(zeros, axes, strict=True):
            self.stiffness[zero + order :][: len(axis.stiffness)] = axis.stiffness
            self.masses[0, zero : zero + len(axis.mass)] = axis.mass
        windows = [self.stiffness[k : k + span] for k in range(order + 1)]
        np.einsum("dk,ki->di", _band_shares(order), windows, out=band)
        self.masses[2] = self.masses[0] > 0
        self.masses[1] = np.abs(band).sum(axis=0) + (1 - self.masses[2])  # padding divides by this

        # The whole vectors around the middle of a row, over which the stencil does not change.
        row, middle = self.table[:, zeros[2] :], columns // 2
        is_odd = (row != row[:, middle, None]).any(axis=0)
        left = np.flatnonzero(is_odd[:middle]).max(initial=-1) // 8 * 8 + 8
        self.even = int(left), int(max(left, (middle + is_odd[middle:].argmax()) // 8 * 8))

    def passes(
        self, kernel: Callable[..., None], table: Array, stages: int, rings: int
    ) -> Callable[..., None]:
        """A function of the number of grids and the kernel's own arguments, which runs it.

        The kernel applies the stencil `stages` times in a pass. Each thread repeats the early
        stages on the slabs beside its own, so that none waits for another.
        """
        from mfshrink.structures.grid.kernels import MARGIN

        (slabs, rows, pitch), order = self.shape, self.order
        depth = min(slabs, (stages + 1) * order + 1)
        # Where each slab and row lies in a ring, from `order` before the first. The ends repeat.
        slots = np.concatenate(
            [
                np.minimum(np.maximum(np.arange(n + _GAP) - order, 0), n - 1) % period * stride
                for n, period, stride in ((slabs, depth, rows * pitch), (rows, rows, pitch))
            ]
        )
        fixed = (*self.sizes, depth * rows * pitch), slots, (0,) * order
        room = (rings * depth * rows + 2) * pitch + 2 * MARGIN
        work, most = (2 + stages) * self.size, slabs // (3 * stages * order)

        def run(grids: int, *arguments: Any) -> None:
            def piece(start: int, stop: int) -> None:
                kernel(*arguments, table, grids, *fixed, np.zeros(room, table.dtype), start, stop)

            map_ranges(piece, slabs, grids * work, most)

        return run
