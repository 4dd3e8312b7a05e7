"""The choice of route for a grid of 2 or 3 axes."""

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.controlled_basis import ControlledBasis, RivalBasis
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.iterative import SignalProblem
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.spectral import SpectralProblem
from mfshrink.structures.graph.dense import DenseEigenbasis, is_dense
from mfshrink.structures.grid.eigenbasis import SeparableModes
from mfshrink.structures.grid.penalty import GridPenalty
from mfshrink.structures.grid.pencil import GridPencil, GridSetup
from mfshrink.structures.grid.smoother import GridSmoother

# Finding all the modes of a longer axis costs more than a few multigrid solves.
_LONGEST_EXACT_AXIS = 1024


def describe(shape: tuple[int, ...], order: int, weights: Array | None) -> LeastSquares:
    """A grid under differences of this order, alike along every axis."""
    return LeastSquares(None, (GridSetup(GridPenalty(shape, order, (1.0,) * len(shape))),), weights)


def choose(description: LeastSquares, data: Data, settings: Settings) -> Problem:
    """Separable modes for one weight; otherwise a dense factorisation, or multigrid."""
    (setup,), weights, method = description.penalties, description.weights, settings.method
    penalty, size = setup.penalty, setup.penalty.shape[0]
    longest = max((penalty.grid[axis] for axis in penalty.penalised_axes), default=0)
    is_separable = (
        longest <= _LONGEST_EXACT_AXIS * {"auto": 1, "direct": 8, "iterative": -1}[method]
    )
    if is_separable and (weight := description.one_weight) is not None:
        return SpectralProblem(SeparableModes(setup, weight), RIDGE, data, settings)
    if is_dense(size, method):
        return SpectralProblem(DenseEigenbasis(setup.dense, weights), RIDGE, data, settings)
    guess = settings.rival_lam
    typical = None if guess is None or np.isnan(guess) else guess
    pencil = GridPencil(setup, np.ones(size) if weights is None else weights, typical)
    basis = ControlledBasis if guess is None else RivalBasis
    return SignalProblem(pencil, weights, data, settings, GridSmoother, basis)
