"""A grid's modes, with the eigenvalue of each axis's penalty apart."""

from typing import Any

import numpy as np

from mfshrink.fitting.axis_reml import AxisModes
from mfshrink.structures.grid.modes import GridModes
from mfshrink.structures.grid.penalty import along

_LONGEST_AXIS = 2048  # the modes of a longer one take longer to find than the ratios do to try


def axis_modes(setup: Any) -> AxisModes | None:
    penalty, grid = setup.penalty, setup.penalty.grid
    if max(grid) > _LONGEST_AXIS:
        return None
    modes, spectra = GridModes(penalty, grid, setup.store), np.zeros((len(grid), *grid))
    for axis in penalty.penalised_axes:
        values = setup.store.axis_modes(grid[axis], penalty.order, grid[axis])[0]
        spectra[axis] = along(values, axis, len(grid))
    return AxisModes(modes.analyse, modes.combine, spectra.reshape(len(grid), -1))
