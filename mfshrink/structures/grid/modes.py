"""The eigenvectors of a grid's penalty, which are products of one mode from each axis."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mfshrink._arrays import contiguous
from mfshrink._types import Array
from mfshrink.linalg.measure import relative_to
from mfshrink.parallel.passes import product
from mfshrink.structures.grid.penalty import GridPenalty, along


def map_axes(grids: Array, matrices: Sequence[Array | None]) -> Array:
    """Multiply a stack of grids by one matrix along each axis; None leaves an axis alone."""
    pairs = [(axis, m) for axis, m in enumerate(matrices, start=1) if m is not None]
    for axis, matrix in sorted(pairs, key=lambda pair: pair[1].shape[0] / pair[1].shape[1]):
        before, length, after = grids.shape[:axis], grids.shape[axis], grids.shape[axis + 1 :]
        if not after:
            mapped = product(grids.reshape(-1, length), matrix.T)
        elif np.prod(before) == 1:
            mapped = product(matrix, grids.reshape(length, -1))
        else:
            mapped = matrix @ grids.reshape(np.prod(before), length, -1)
        grids = mapped.reshape(*before, len(matrix), *after)
    return grids


def as_grids(block: Array, grid: tuple[int, ...]) -> Array:
    """The columns of a block as a stack of grids."""
    return contiguous(block.T).reshape(-1, *grid)


def as_block(grids: Array) -> Array:
    """A stack of grids as the columns of a block."""
    return contiguous(grids.reshape(len(grids), -1).T)


def _mirrored(half: Array, length: int, sign: int) -> Array:
    """Even or odd vectors from their first halves, keeping inner products."""
    pairs = half[: length // 2] / np.sqrt(2)
    middle = half[length // 2 :] if sign > 0 else np.zeros((length % 2, half.shape[1]))
    return np.vstack([pairs, middle, sign * pairs[::-1]])


def _modes_of_parity(length: int, order: int, count: int, odd: int) -> tuple[Array, Array]:
    size, unpenalised = (length + 1 - odd) // 2, len(range(odd, order, 2))
    position = (np.arange(size)[:, None] + 0.5) / length
    if count < length:
        # Cosines are flat at the ends, and a few polynomials free them.
        powers = (2 * position - 1) ** np.arange(odd, 2 * order + 2, 2)
        waves = np.cos(np.pi * position * np.arange(2 + odd, count, 2))
        span = np.hstack([powers, waves])[:, : count // 2]
    else:
        span = (2 * position - 1) ** np.arange(odd, order, 2)
    span[length // 2 :] /= np.sqrt(2)
    half = np.linalg.qr(span, "reduced" if count < length else "complete")[0]
    modes = _mirrored(half, length, -1 if odd else 1)
    values = np.zeros(modes.shape[1])
    if len(values) > unpenalised:
        # Singular values of D keep the digits that the small eigenvalues of D'D would lose.
        penalised = modes[:, unpenalised:]
        triangle = np.linalg.qr(np.diff(penalised, order, axis=0), "r")
        _, singular, rotation = np.linalg.svd(triangle)
        modes[:, unpenalised:], values[unpenalised:] = penalised @ rotation.T, singular**2
    return values, modes


def axis_modes(length: int, order: int, count: int) -> tuple[Array, Array]:
    """Eigenvalues and orthonormal eigenvectors of D'D along an axis, with exact zeros.

    With `count` below `length` they are Ritz approximations to that many of the lowest.
    """
    even, odd = (_modes_of_parity(length, order, count, parity) for parity in (0, 1))
    return np.concatenate([even[0], odd[0]]), np.hstack([even[1], odd[1]])


class ModeStore:
    """The modes of each axis, computed once for all the lams and penalties that share them."""

    def __init__(self) -> None:
        self.axis_modes = lru_cache(maxsize=6)(axis_modes)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModeStore, ()


class GridModes:
    """The lowest `counts` modes along each axis, and the eigenvalue of each of their products."""

    def __init__(self, penalty: GridPenalty, counts: Sequence[int], store: ModeStore) -> None:
        self._grid = grid = penalty.grid
        self._vectors: list[Array | None] = [None] * len(grid)
        self.values = np.zeros([1 if f else n for n, f in zip(grid, penalty.factors, strict=True)])
        for axis in penalty.penalised_axes:
            count = min(counts[axis], grid[axis])
            values, self._vectors[axis] = store.axis_modes(grid[axis], penalty.order, count)
            self.values = self.values + along(penalty.factors[axis] * values, axis, len(grid))

    def nodes(self, weight: float) -> Array:
        """The eigenvalues of a constant weight relative to the penalty, as a column."""
        return relative_to(weight, self.values.reshape(-1, 1))

    def _matrices(self, power: int, transposed: bool) -> list[Array | None]:
        raised = (v if v is None or power == 1 else v**power for v in self._vectors)
        return [v.T if transposed and v is not None else v for v in raised]

    def analyse(self, block: Array, power: int = 1) -> Array:
        """The inner products of each column with that power of the modes: (modes, columns)."""
        return as_block(map_axes(as_grids(block, self._grid), self._matrices(power, True)))

    def combine(self, amounts: Array, power: int = 1) -> Array:
        """Sums of that power of the modes, with the amounts in each column."""
        grids = as_grids(amounts, self.values.shape)
        return as_block(map_axes(grids, self._matrices(power, False)))
