"""Weighted least squares on the waves that span the null space of a circulant penalty."""

import math

import numpy as np

from mfshrink._devices.block import beside
from mfshrink._types import Array
from mfshrink.linalg.limits import MAX_DENSE_ENTRIES, ROUNDING
from mfshrink.linalg.rank import require_determined
from mfshrink.structures.circulant.penalty import CirculantPenalty

_MAX_BASIS_COLUMNS = 2000


def hartley(grid: tuple[int, ...], frequencies: Array) -> Array:
    """Real orthonormal waves, one for each column of `frequencies`, which has a row per axis."""
    size = math.prod(grid)
    cells = np.indices(grid).reshape(len(grid), -1)
    turns = (cells.T * (size // np.array(grid))) @ frequencies % size
    angles = 2 * np.pi / size * np.arange(size)
    return ((np.cos(angles) + np.sin(angles)) / math.sqrt(size))[turns]


class FreeWaves:
    """The null space N of the penalty, under flat weights W.

    Its members repeat a small tile. Usually every pattern on the tile is free: a constant, a
    season, or a constant for each line of a grid. N'WN is then diagonal.

    Attributes
    ----------
    log_determinant
        That of N'WN, for orthonormal N.

    Raises
    ------
    ValueError
        If the cells with positive weight do not determine the free waves.
    """

    def __init__(self, penalty: CirculantPenalty, weights: Array) -> None:
        self.weights, self.dimension = weights, penalty.nullity
        lengths = np.array(penalty.grid)
        stored = np.array(np.unravel_index(penalty.free_waves, penalty.wave_grid))
        repeats = np.gcd(lengths, np.gcd.reduce(stored, axis=1))
        self._shape = tuple(np.column_stack([repeats, lengths // repeats]).ravel().tolist())
        tile = self._shape[1::2]
        pooled = self._folded(weights[:, None])[:, 0]
        self._root: Array | None = None
        if self.dimension == len(pooled):
            strengths, lost = pooled, np.count_nonzero(pooled == 0)
        else:
            self._check_size(len(pooled))
            both = np.hstack([stored, -stored]) % lengths[:, None] // repeats[:, None]
            basis = hartley(tile, np.unique(both, axis=1))
            strengths, rotation = np.linalg.eigh(basis.T @ (pooled[:, None] * basis))
            lost = np.count_nonzero(strengths <= ROUNDING * strengths.max(initial=0))
            self._root = None if lost else basis @ (rotation / np.sqrt(strengths))
        require_determined(self.dimension, self.dimension - int(lost))
        self._pooled = pooled[:, None]
        self.log_determinant = float(np.log(strengths / repeats.prod()).sum())

    def _check_size(self, cells: int) -> None:
        most = min(_MAX_BASIS_COLUMNS, max(8, MAX_DENSE_ENTRIES // cells))
        if self.dimension > most:
            raise ValueError(
                f"the stencil leaves {self.dimension} waves free, and with gaps or weights at "
                f"this size the limit is {most}"
            )

    def _folded(self, block: Array) -> Array:
        """The sum of all the tiles."""
        tiles = block.reshape(*self._shape, -1).sum(axis=tuple(range(0, len(self._shape), 2)))
        return tiles.reshape(-1, block.shape[1])

    def _tiled(self, tile: Array) -> Array:
        shape = [length if axis % 2 else 1 for axis, length in enumerate(self._shape)]
        block = np.empty_like(tile, shape=(*self._shape, tile.shape[1]))
        block[...] = tile.reshape(*shape, -1)
        return block.reshape(-1, tile.shape[1])

    def solve(self, rhs: Array) -> Array:
        """``N (N'WN)^-1 N' rhs``."""
        folded, root, pooled = self._folded(rhs), beside(self._root, rhs), beside(self._pooled, rhs)
        return self._tiled(folded / pooled if root is None else root @ (root.T @ folded))

    def variance(self) -> Array:
        """The diagonal of that matrix."""
        root = self._root
        tile = 1 / self._pooled if root is None else np.sum(root**2, axis=1, keepdims=True)
        return self._tiled(tile)[:, 0]

    def residuals(self, block: Array) -> Array:
        """Each column less its weighted fit."""
        for _ in range(2):  # the second pass removes the rounding of a large level
            block = block - self.solve(self.weights[:, None] * block)
        return block
