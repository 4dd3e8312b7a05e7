"""A penalty that lays a stencil at every cell of a periodic grid, and its Fourier symbol."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.fft

from mfshrink._arrays import least_positive
from mfshrink._devices.block import beside, device_of
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.passes import elementwise
from mfshrink.parallel.threads import thread_count
from mfshrink.structures.circulant import fourier

# A sum of taps that is this small, relative to their sizes, is zero but for rounding.
_CANCELLED = 2e-15
# The symbol of a penalised wave never underflows to 0, which marks the free ones.
_LEAST_SYMBOL = 1e-280
_THREADED_FROM = 2**16


def difference_stencil(order: int) -> Array:
    """The coefficients of a difference of this order."""
    return np.array([(-1.0) ** (order - k) * math.comb(order, k) for k in range(order + 1)])


def wrapped(stencil: Array, grid: Sequence[int]) -> Array:
    """The stencil with the taps that overlap on a short axis added together."""
    shape = tuple(map(min, stencil.shape, grid))
    result = np.zeros(shape)
    places = np.ix_(*(np.arange(taps) % n for taps, n in zip(stencil.shape, grid, strict=True)))
    np.add.at(result, places, stencil)
    return result


def _squared_gain(stencil: Array, grid: tuple[int, ...]) -> Array:
    gain = np.abs(scipy.fft.rfftn(wrapped(stencil, grid), grid))
    return np.where(gain > _CANCELLED * np.abs(stencil).sum(), gain**2, 0.0)


def _line_symbol(stencil: Array, length: int) -> Array:
    """The symbol along one axis. Differences are factored out, so slow waves keep their digits."""
    order = 0
    while stencil.size > 1 and abs(math.fsum(stencil)) <= _CANCELLED * np.abs(stencil).sum():
        stencil, order = np.cumsum(stencil)[:-1], order + 1
    least, gain = _LEAST_SYMBOL if order else 0, stencil[0] ** 2

    def of_waves(waves: Array) -> Array:
        differences = np.maximum((4 * np.sin(np.pi / length * waves) ** 2) ** order, least)
        return differences * gain if stencil.size == 1 else differences

    symbol = elementwise(of_waves, np.arange(length // 2 + 1), cost=30)
    symbol[0] *= not order
    if stencil.size > 1:
        symbol *= _squared_gain(stencil, (length,))
    return symbol


class CirculantPenalty(BlockOperator):
    """``P = D'D`` on C-order flattened grids, where D lays the stencil at every cell.

    A stencil with one axis is laid along each axis in turn, and the sums of squares are added with
    the given `factors`. *Waves* are the entries of a real FFT, flattened.
    """

    symmetric = portable = True

    def __init__(self, grid: tuple[int, ...], stencil: Array, factors: tuple[float, ...]) -> None:
        super().__init__((math.prod(grid),) * 2)
        self.grid, self.stencil, self.factors = grid, stencil, factors
        self.wave_grid = (*grid[:-1], grid[-1] // 2 + 1)

    def with_factors(self, factors: tuple[float, ...]) -> "CirculantPenalty":
        """The same with the sum along each axis multiplied by its factor."""
        if self.stencil.ndim > 1:
            raise ValueError("lam must be one number, since the stencil spans all the axes")
        return CirculantPenalty(self.grid, self.stencil, factors)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return CirculantPenalty, (self.grid, self.stencil, self.factors)

    @cached_property
    def symbol(self) -> Array:
        """The eigenvalue of P at each wave; exactly 0 for those that it leaves free."""
        if self.stencil.ndim > 1:
            return _squared_gain(self.stencil, self.grid).ravel()
        lines = [_line_symbol(self.stencil, length) for length in self.grid]
        for axis, length in enumerate(self.grid[:-1]):
            lines[axis] = lines[axis][np.minimum(np.arange(length), np.arange(length, 0, -1))]
        scaled = (line if f == 1 else f * line for line, f in zip(lines, self.factors, strict=True))
        return reduce(np.add.outer, scaled).ravel()

    @cached_property
    def counts(self) -> Array:
        """How many eigenvalues each wave stands for: 2 if its mirror image is not stored."""
        counts = np.ones(self.wave_grid, np.int8)
        counts[..., 1 : (self.grid[-1] + 1) // 2] = 2
        return counts.ravel()

    @cached_property
    def free_waves(self) -> Array:
        return np.flatnonzero(self.symbol == 0)

    @property
    def nullity(self) -> int:
        return int(self.counts[self.free_waves].sum())

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and greatest positive eigenvalue; ones if there is none."""
        greatest = float(self.symbol.max()) or 1.0
        return min(least_positive(self.symbol), greatest), greatest

    def total(self, values: Array) -> float:
        """The sum over all eigenvalues of what is given for each wave."""
        table = values.reshape(self.wave_grid)
        return float(table.sum() + table[..., 1 : (self.grid[-1] + 1) // 2].sum())

    @property
    def _axes(self) -> dict[str, Any]:
        return {"s": self.grid, "axes": tuple(range(len(self.grid)))}

    def _options(self, block: Array) -> dict[str, Any]:
        workers = thread_count() if block.size >= _THREADED_FROM else 1
        return {**self._axes, "workers": workers}

    @cached_property
    def _rows(self) -> int | None:
        """SciPy gives each vector to one thread, so one long vector is transformed as a table."""
        return fourier.rows_for(self.grid[0]) if len(self.grid) == 1 else None

    def analyse(self, block: Array) -> Array:
        """The complex amount of each wave in each column."""
        if device_of(block):
            amounts = np.fft.rfftn(block.reshape(*self.grid, -1), **self._axes)
            return amounts.reshape(-1, block.shape[1])
        if self._rows and block.shape[1] == 1:
            return fourier.rfft(block[:, 0], self._rows)[:, None]
        amounts = scipy.fft.rfftn(block.reshape(*self.grid, -1), **self._options(block))
        return amounts.reshape(-1, block.shape[1])

    def combine(self, amounts: Array) -> Array:
        """The inverse of `analyse`. It may overwrite `amounts`."""
        if device_of(amounts):
            block = np.fft.irfftn(amounts.reshape(*self.wave_grid, -1), **self._axes)
            return block.reshape(self.shape[0], -1)
        if self._rows and amounts.shape[1] == 1:
            return fourier.irfft(amounts[:, 0], self.shape[0], self._rows)[:, None]
        grids = amounts.reshape(*self.wave_grid, -1)
        block = scipy.fft.irfftn(grids, overwrite_x=True, **self._options(amounts))
        return block.reshape(self.shape[0], -1)

    def convolve(self, block: Array, gains: Array) -> Array:
        """Multiply each wave of each column by its gain."""
        amounts = self.analyse(block)
        return self.combine(
            elementwise(np.multiply, amounts, beside(gains, amounts)[:, None], out=amounts)
        )

    def power(self, amounts: Array) -> Array:
        """Each wave's part in the sum of squares of each column, its mirror image included."""

        def squares(amounts: Array, counts: Array) -> Array:
            return (amounts.real**2 + amounts.imag**2) * counts / self.shape[0]

        return elementwise(squares, amounts, self.counts[:, None], cost=6)

    def window(self, gains: Array) -> Array:
        """The gains of an average over the square of the kernel that has these gains."""
        squares = self.combine(gains[:, None]) ** 2
        return self.analyse(squares / squares.sum())[:, 0].real

    def apply(self, block: Array) -> Array:
        return self.convolve(block, self.symbol)
