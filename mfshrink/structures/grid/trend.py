"""Weighted least squares on the surfaces that a grid's penalty leaves alone."""

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.rank import inverse_root
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.grid.modes import as_block, as_grids, map_axes
from mfshrink.structures.grid.penalty import GridPenalty


def _polynomials(weights: Array, order: int) -> Array:
    """Polynomials below that degree, orthonormal under the weights if those allow it."""
    position = np.arange(len(weights), dtype=np.float64)
    share = weights / weights.sum()
    position -= share @ position
    basis = [np.ones(len(weights))]
    for _ in range(1, order):
        raised = position * basis[-1]
        for lower in basis * 2:
            raised -= (share @ (raised * lower)) * lower
        enough = np.count_nonzero(weights) > len(basis)
        basis.append(raised / np.sqrt(share @ raised**2) if enough else 0 * raised)
    return np.column_stack(basis)


class Trend:
    """The null space N of the penalty: products of polynomials along the penalised axes.

    Nothing couples the slices along any other axis, so each has a trend of its own.

    Raises
    ------
    ValueError
        If the cells with positive weight do not determine the trend.
    """

    def __init__(self, penalty: GridPenalty, weights: Array) -> None:
        self._grid, self._order = penalty.grid, penalty.order
        self._axes = penalty.penalised_axes
        grid_weights = weights.reshape(self._grid)
        self._bases: list[Array | None] = [None] * len(self._grid)
        self._terms = self._order ** len(self._axes)
        with serial_blas:
            for axis in self._axes:
                sums = [None if a == axis else np.ones((1, n)) for a, n in enumerate(self._grid)]
                margin = map_axes(grid_weights[None], sums).ravel()
                self._bases[axis] = _polynomials(margin, self._order)
            moments = map_axes(grid_weights[None], self._transposed(self._products()))
        self._moment_shape = self._slices_first(moments).shape
        self._inverse = self._invert(self._pairs_apart(self._slices_first(moments)))
        self.dimension = len(self._inverse) * self._terms

    def _products(self) -> list[Array | None]:
        return [
            None if basis is None else (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
            for basis in self._bases
        ]

    @staticmethod
    def _transposed(matrices: list[Array | None]) -> list[Array | None]:
        return [None if matrix is None else matrix.T for matrix in matrices]

    def _slices_first(self, grids: Array) -> Array:
        return np.moveaxis(grids, [axis + 1 for axis in self._axes], range(-len(self._axes), 0))

    def _slices_back(self, grids: Array) -> Array:
        return np.moveaxis(grids, range(-len(self._axes), 0), [axis + 1 for axis in self._axes])

    @property
    def _pair_order(self) -> list[int]:
        end = 2 * len(self._axes) + 1
        return [0, *range(1, end, 2), *range(2, end, 2)]

    def _pairs_apart(self, moments: Array) -> Array:
        """Moments of the products along each axis, as one Gram matrix per slice."""
        split = moments.reshape(-1, *(self._order,) * (2 * len(self._axes)))
        return split.transpose(self._pair_order).reshape(-1, self._terms, self._terms)

    def _invert(self, grams: Array) -> Array:
        roots, ranks = inverse_root(grams, np.sqrt(np.einsum("sii->si", grams).clip(0)))
        if (singular := ranks < grams.shape[1]).any():
            raise ValueError(self._complaint(int(np.argmax(singular))))
        return roots @ roots.mT

    def _complaint(self, number: int) -> str:
        free = [axis for axis in range(len(self._grid)) if axis not in self._axes]
        index = (
            dict(zip(free, np.unravel_index(number, [self._grid[a] for a in free]), strict=True))
            if free
            else {}
        )
        cells = ", ".join(str(index.get(axis, ":")) for axis in range(len(self._grid)))
        where = f"y[{cells}], which no penalty ties to the rest," if free else "y"
        block = " x ".join([str(self._order)] * len(self._axes)) or "1"
        return (
            f"{where} has too few observed cells with positive weight, or they lie on too few "
            f"lines: order {self._order} needs at least {self._terms}, such as a block of {block}"
        )

    def solve(self, rhs: Array) -> Array:
        """``N (N'WN)^-1 N' rhs``. For ``rhs = W y`` that is the trend of y."""
        with serial_blas:
            sums = map_axes(as_grids(rhs, self._grid), self._transposed(self._bases))
            sums = self._slices_first(sums)
            amounts = self._inverse @ sums.reshape(len(sums), -1, self._terms, 1)
            return as_block(map_axes(self._slices_back(amounts.reshape(sums.shape)), self._bases))

    def variance(self) -> Array:
        """The diagonal of ``N (N'WN)^-1 N'``."""
        split = self._inverse.reshape(-1, *(self._order,) * (2 * len(self._axes)))
        moments = split.transpose(np.argsort(self._pair_order)).reshape(self._moment_shape)
        return map_axes(self._slices_back(moments), self._products()).ravel()
