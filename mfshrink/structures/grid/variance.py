"""The diagonal of K^-1, for K = W + lam P on a grid: posterior variances, and so leverages.

Take b with covariance K, so that x = K^-1 b has covariance K^-1. For any vector m,

    (K^-1)_ii = m_i^2 / m'Km + E (x_i - m'b m_i / m'Km)^2.

The first term is exact, and it is nearly all of the sum when m is close to column i of K^-1. Here
m is the kernel of the smoother on an endless grid, moved to cell i, so that m'b and m'Km are
convolutions. Only the small second term is sampled. With m = e_i this is the Rao-Blackwellised
estimator of Siden, Lindgren, Bolin and Villani (2018), which serves wherever it does better.
"""

from functools import cached_property

import numpy as np
import scipy.fft

from mfshrink._types import Array
from mfshrink.linalg.cg import System
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import Probes
from mfshrink.structures.grid.penalty import along
from mfshrink.structures.grid.pencil import GridPencil

# Sums by FFT that fall this far below the largest are too much rounding error to use.
_RESOLVED = 1e-9
_LOOSEST_SOLVE = 1e-2


class _Predictor:
    """The exact part of each variance, and the part of each x_i that b predicts."""

    def __init__(self, pencil: GridPencil, lam: float) -> None:
        penalty = pencil.setup.penalty
        self._grid, ndim = penalty.grid, len(penalty.grid)
        mean_weight = pencil.weights.mean()
        reach = (lam * np.array(penalty.factors) / mean_weight) ** (0.5 / penalty.order)
        margins = np.ceil(np.minimum(2 * penalty.order * (reach + 1), self._grid)).astype(int)
        self._padded = [
            scipy.fft.next_fast_len(int(length + margin), real=True) if factor else length
            for length, margin, factor in zip(self._grid, margins, penalty.factors, strict=True)
        ]
        symbol = np.ones([1] * ndim)
        for axis, length in enumerate(self._padded):
            angles = np.pi * np.arange(length // 2 + 1 if axis == ndim - 1 else length) / length
            waves = (2 * np.sin(angles)) ** (2 * penalty.order) * penalty.factors[axis]
            symbol = symbol + along(lam / mean_weight * waves, axis, ndim)
        self._transfer = 1 / symbol
        kernel = scipy.fft.irfftn(self._transfer, self._padded)
        peak = kernel.flat[0]

        spectrum = self._correlation(kernel**2, pencil.weights.reshape(self._grid))
        for axis in penalty.penalised_axes:
            differences = kernel
            for _ in range(penalty.order):
                differences = np.roll(differences, -1, axis) - differences
            present = np.ones([n - penalty.order * (a == axis) for a, n in enumerate(self._grid)])
            spectrum += lam * penalty.factors[axis] * self._correlation(differences**2, present)
        energy = self._on_grid(spectrum)

        own = 1 / (pencil.weights + lam * penalty.diagonal())
        better = (energy > _RESOLVED * energy.max()) & (peak**2 > own * energy)
        self._kernel_gain = np.divide(peak, energy, out=np.zeros_like(energy), where=better)
        self._own_gain = np.where(better, 0.0, own)
        self.explained = peak * self._kernel_gain + self._own_gain

    def _correlation(self, kernel: Array, values: Array) -> Array:
        return scipy.fft.rfftn(kernel).conj() * scipy.fft.rfftn(values, self._padded)

    def _on_grid(self, spectrum: Array) -> Array:
        padded = scipy.fft.irfftn(spectrum, self._padded, overwrite_x=True)
        return padded[tuple(map(slice, self._grid))].ravel()

    def __call__(self, source: Array) -> Array:
        spectrum = scipy.fft.rfftn(source.reshape(self._grid), self._padded)
        spectrum *= self._transfer
        return self._kernel_gain * self._on_grid(spectrum) + self._own_gain * source


class VarianceSampler(Sampler):
    """Samples of the diagonal of K^-1, times `scale`, with a relative bias under `bias`."""

    method = "control variate"
    _caches = ("_parts",)

    def __init__(
        self,
        pencil: GridPencil,
        lam: float,
        bias: float,
        max_iter: int | None,
        scale: Array | float = 1.0,
    ) -> None:
        self.pencil, self.lam, self.scale = pencil, pencil.solvable(lam), scale
        self.rtol, self.max_iter = min(bias, _LOOSEST_SOLVE) / 4, max_iter
        self.block, self.concurrent = pencil.block, pencil.concurrent

    @cached_property
    def _parts(self) -> tuple[System, _Predictor]:
        return self.pencil.system(self.lam), _Predictor(self.pencil, self.lam)

    def __call__(self, probes: Probes) -> Moments:
        pencil, (system, predictor) = self.pencil, self._parts
        sources = pencil.rmatmat(probes.signs(pencil.size))
        sources += np.sqrt(self.lam) * pencil.root_adjoint(probes.signs(pencil.root_rows, 1))
        draws, report = pencil.solve(sources, self.lam, self.rtol, self.max_iter, system=system)
        pairs = zip(report.require(draws).T, sources.T, strict=True)
        surprises = np.array([draw - predictor(source) for draw, source in pairs])
        return Moments.of((self.scale * (predictor.explained + surprises**2)).T)
