"""The Whittaker model on 2-D and 3-D grids, and its choice of route."""

import math
from functools import cached_property

import numpy as np

from mfshrink._checks import check_integer
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.models.base import Model
from mfshrink.structures.graph.dense import DensePenalty
from mfshrink.structures.graph.routes import SignalRegression, SmallPenaltyProblem, is_dense
from mfshrink.structures.grid.modes import ModeStore
from mfshrink.structures.grid.penalty import GridPenalty
from mfshrink.structures.grid.pencil import GridPencil, GridSetup
from mfshrink.structures.grid.profile import CompleteGridProblem, GridProblem, RivalGridProblem

# Finding all the modes of a longer axis costs more than a few multigrid solves.
_LONGEST_EXACT_AXIS = 1024
# Between axes whose lams differ more, rounding in the stiffer one hides the other.
_MOST_RATIO = 1e16


class GridModel(Model):
    """What `Whittaker` does on 2 or 3 axes. `weights` are flat and checked, or None."""

    _is_rival = False
    _expected_lam: float | None = None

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
        if any(0 < factor * _MOST_RATIO < 1 - 1e-9 for factor in penalty.factors):
            raise ValueError(
                f"lam must differ at most {_MOST_RATIO:g}-fold between axes: give 0 for an axis "
                "that should not be smoothed"
            )
        self._setup = GridSetup(penalty, store)

    @cached_property
    def _dense(self) -> DensePenalty:
        penalty = self._setup.penalty
        return DensePenalty(
            penalty.root(np.eye(penalty.shape[0])), penalty.nullity, shape=self.shape
        )

    def _with_axis_factors(self, factors: tuple[float, ...]) -> "GridModel":
        return GridModel(self.shape, self.order, self.weights, factors, self._setup.store)

    def _rival(self, factors: tuple[float, ...], expected_lam: float | None) -> "GridModel":
        model = self._with_axis_factors(factors)
        model._is_rival, model._expected_lam = True, expected_lam
        return model

    def _bind(self, data: Data, settings: Settings) -> Problem:
        weights, penalty = data.weights(self.weights), self._setup.penalty
        longest = max((self.shape[axis] for axis in penalty.penalised_axes), default=0)
        is_even = weights is None or weights.min() == weights.max()
        if is_even and longest <= _LONGEST_EXACT_AXIS and settings.method != "iterative":
            weight = 1.0 if weights is None else float(weights[0])
            return CompleteGridProblem(self._setup, weight, data, settings)
        if is_dense(penalty.shape[0], settings.method):
            return SmallPenaltyProblem(SignalRegression(self._dense, weights), data, settings)
        every = np.ones(math.prod(self.shape)) if weights is None else weights
        pencil = GridPencil(self._setup, every, self._expected_lam)
        kind = RivalGridProblem if self._is_rival else GridProblem
        return kind(pencil, weights, data, settings)
