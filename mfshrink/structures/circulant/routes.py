"""The choice of route under a circulant penalty."""

import numpy as np

from mfshrink.engines.controlled_basis import ControlledBasis
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.direct import DirectProblem
from mfshrink.engines.iterative import SignalProblem
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.spectral import SpectralProblem
from mfshrink.structures.circulant.banded import BandedSystem
from mfshrink.structures.circulant.eigenbasis import Waves
from mfshrink.structures.circulant.pencil import CirculantPencil
from mfshrink.structures.graph.dense import DenseEigenbasis, DensePenalty, is_dense

# The banded solve costs the square of this per point, and conjugate gradients then do better.
_MOST_TAPS = 51
# A dense factorisation loses the root of this ratio of the penalty's eigenvalues in accuracy.
_DENSE_RANGE = 1e13


def choose(description: LeastSquares, data: Data, settings: Settings) -> Problem:
    """The FFT for one weight; otherwise a dense or banded factorisation, or conjugate gradients."""
    (penalty,), weights, method = description.penalties, description.weights, settings.method
    if method != "iterative" and (weight := description.one_weight) is not None:
        return SpectralProblem(Waves(penalty, weight), RIDGE, data, settings)
    pencil = CirculantPencil(
        penalty, np.ones(penalty.shape[0]) if weights is None else weights, data.layout.device
    )
    is_banded = len(penalty.grid) == 1 and penalty.stencil.size <= _MOST_TAPS
    if is_banded and method == "direct":
        return DirectProblem(BandedSystem(pencil), data, settings)
    if is_dense(pencil.size, method) and penalty.extremes[1] < _DENSE_RANGE * penalty.extremes[0]:
        root = pencil.root_adjoint(np.eye(pencil.size))
        dense = DensePenalty(root, pencil.nullity, shape=penalty.grid)
        return SpectralProblem(DenseEigenbasis(dense, weights), RIDGE, data, settings)
    if is_banded and method == "auto":
        return DirectProblem(BandedSystem(pencil), data, settings)
    return SignalProblem(pencil, pencil.weights, data, settings, basis=ControlledBasis)
