"""The choice of route for a signal under a graph's penalty, or any other."""

import numpy as np

from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.iterative import SignalProblem
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.spectral import SpectralProblem
from mfshrink.structures.graph.dense import DenseEigenbasis
from mfshrink.structures.graph.observed_part import ObservedPart
from mfshrink.structures.graph.pencils import SignalPencil
from mfshrink.structures.graph.smoother import PenalizedSmoother
from mfshrink.structures.series import routes as series
from mfshrink.structures.series.points import MAX_ORDER, Points
from mfshrink.structures.series.steps import Steps


def choose(description: LeastSquares, data: Data, settings: Settings) -> Problem:
    """A dense factorisation if short, the series' filter for a chain, or conjugate gradients."""
    (penalty,), weights, method = description.penalties, description.weights, settings.method
    has_gaps = weights is not None and not weights.all()
    components = penalty.components(method) if has_gaps else None
    if components is not None and not (totals := components.T @ weights).all():
        nodes = np.flatnonzero(components @ (totals > 0))
        part = LeastSquares(None, (penalty.on(nodes),), weights[nodes])  # type: ignore[index]
        seen = choose(part, Data.read(data.values[nodes], nodes.shape, gaps=True), settings)
        return ObservedPart(seen, nodes, components, totals, data).as_problem()
    is_long = method != "iterative" and not penalty.dense_under("auto")
    if is_long and (chain := description.set_up(_chain)) is not None:
        return series.choose(chain, data, settings)
    if penalty.dense_under(method):
        return SpectralProblem(description.set_up(_eigenbasis), RIDGE, data, settings)
    return SignalProblem(description.set_up(_pencil), weights, data, settings, PenalizedSmoother)


def _chain(description: LeastSquares) -> LeastSquares | None:
    """The same problem, if P is a difference penalty: its root keeps digits that P has lost."""
    (penalty,) = description.penalties
    if penalty.preconditioner or (stiffness := penalty.large.stiffness) is None:
        return None
    if (order := penalty.size - len(stiffness)) > MAX_ORDER:
        return None
    steps = Steps.of_differences(penalty.size, order, stiffness)
    return LeastSquares(Points(penalty.size, order), (steps,), description.weights)


def _eigenbasis(description: LeastSquares) -> DenseEigenbasis:
    return DenseEigenbasis(description.penalties[0].dense_under("direct"), description.weights)


def _pencil(description: LeastSquares) -> SignalPencil:
    (penalty,) = description.penalties
    return SignalPencil(
        penalty.large, description.weights, penalty.preconditioner, penalty.null_space
    )
