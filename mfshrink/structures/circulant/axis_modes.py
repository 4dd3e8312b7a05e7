"""A periodic grid's modes, with the eigenvalue of each axis's penalty apart."""

from functools import partial

import numpy as np
import scipy.fft

from mfshrink._devices.block import device_of
from mfshrink._types import Array
from mfshrink.fitting.axis_reml import AxisModes
from mfshrink.structures.circulant.penalty import CirculantPenalty


def _hartley(grid: tuple[int, ...], block: Array) -> Array:
    """The real form of the Fourier transform, which is its own inverse."""
    fftn = np.fft.fftn if device_of(block) else scipy.fft.fftn
    waves = fftn(block.reshape(*grid, -1), axes=tuple(range(len(grid))), norm="ortho")
    return (waves.real - waves.imag).reshape(block.shape)


def axis_modes(penalty: CirculantPenalty) -> AxisModes:
    grid, transform = penalty.grid, partial(_hartley, penalty.grid)
    mirrored = np.minimum(np.arange(grid[-1]), np.arange(grid[-1], 0, -1))
    symbols = (penalty.with_factors(tuple(unit)).symbol for unit in np.eye(len(grid)).tolist())
    spectra = [symbol.reshape(penalty.wave_grid)[..., mirrored].ravel() for symbol in symbols]
    return AxisModes(transform, transform, np.array(spectra))
