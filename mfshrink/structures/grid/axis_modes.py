"""A grid's modes, with the eigenvalue of each axis's penalty apart."""

import math
from typing import Any

import numpy as np

from mfshrink.fitting.axis_reml import AxisModes
from mfshrink.structures.grid.modes import GridModes
from mfshrink.structures.grid.penalty import along

# An axis's modes cost the cube of its length, and trying ratios in their place about so much for
# each cell, or at least for so many. The longest axis has modes of 512 MiB.
_RATIO_COST, _FEWEST_CELLS, _LONGEST_AXIS = 1e5, 270_000, 8192


def _are_cheap(grid: tuple[int, ...]) -> bool:
    budget = _RATIO_COST * max(math.prod(grid), _FEWEST_CELLS)
    return max(grid) <= _LONGEST_AXIS and max(grid) ** 3 <= budget


def axis_modes(setup: Any) -> AxisModes | None:
    penalty, grid = setup.penalty, setup.penalty.grid
    if not _are_cheap(grid):
        return None
    modes, spectra = GridModes(penalty, grid, setup.store), np.zeros((len(grid), *grid))
    for axis in penalty.penalised_axes:
        values = setup.store.axis_modes(grid[axis], penalty.order, grid[axis])[0]
        spectra[axis] = along(values, axis, len(grid))
    return AxisModes(modes.analyse, modes.combine, spectra.reshape(len(grid), -1))
