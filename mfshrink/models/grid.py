"""The Whittaker model on 2-D and 3-D grids, and its choice of route."""

import math

import numpy as np

from mfshrink._checks import check_integer
from mfshrink._types import Array
from mfshrink.models.base import Model
from mfshrink.models.data import Data
from mfshrink.models.grid_problems import CompleteGridProblem, GridProblem
from mfshrink.models.problem import Problem, Settings
from mfshrink.operators.differences import GridPenalty
from mfshrink.solvers.grid import GridPencil, GridSetup
from mfshrink.solvers.modes import ModeStore

# Finding all the modes of a longer axis costs more than a few multigrid solves.
_LONGEST_EXACT_AXIS = 1024


class GridModel(Model):
    """What `Whittaker` does on 2 or 3 axes. `weights` are flat and checked, or None."""

    def __init__(
        self,
        shape: tuple[int, ...],
        order: int,
        weights: Array | None,
        factors: tuple[float, ...] | None = None,
        store: ModeStore | None = None,
    ) -> None:
        self.shape, self.weights = shape, weights
        self.order = check_integer(order, "order on a grid", 1, 3)
        penalty = GridPenalty(shape, order, factors or (1.0,) * len(shape))
        self._setup = GridSetup(penalty, store)

    def _with_axis_factors(self, factors: tuple[float, ...]) -> "GridModel":
        return GridModel(self.shape, self.order, self.weights, factors, self._setup.store)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        weights, penalty = data.weights(self.weights), self._setup.penalty
        longest = max((self.shape[axis] for axis in penalty.penalised_axes), default=0)
        if longest <= _LONGEST_EXACT_AXIS and (weights is None or weights.min() == weights.max()):
            weight = 1.0 if weights is None else float(weights[0])
            return CompleteGridProblem(self._setup, weight, data, settings)
        every = np.ones(math.prod(self.shape)) if weights is None else weights
        return GridProblem(GridPencil(self._setup, every), weights, data, settings)
