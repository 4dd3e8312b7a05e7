"""The one route of a model along one axis: a direct solve in linear time."""

from functools import partial

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.problem import Problem, Settings
from mfshrink.structures.series.basis import Basis
from mfshrink.structures.series.correlated import Correlated
from mfshrink.structures.series.filtering import Filtering
from mfshrink.structures.series.problem import SeriesProblem
from mfshrink.structures.series.system import SeriesSystem


def choose(description: LeastSquares, data: Data, settings: Settings) -> Problem:
    """The filters take NaN for a gap, so `description` need not have the data's gaps as weights."""
    points, weights = description.design, description.weights
    if weights is not None:
        weights = weights.reshape(len(weights), -1)
        if weights.shape[1] not in (1, data.n_targets):
            raise ValueError(
                f"this model has weights for {weights.shape[1]} targets, not {data.n_targets}"
            )
    if weights is not None or data.has_gaps:
        points.check_observed(data, weights)
    return SeriesProblem(points, partial(_system, description), weights, data, settings)


def _system(description: LeastSquares, weights: Array | None) -> SeriesSystem:
    (penalty,), where = description.penalties, description.design.where
    if where is not None:
        return Basis(penalty, where, weights)
    if description.correlation:
        return Correlated(penalty, weights, description.correlation)
    return Filtering(penalty, weights)


def with_ties_merged(description: LeastSquares, y: Array) -> Array | None:
    """Weights that merge a spline's ties, if it has any and they never differ in y.

    They are then repeated records, and not proof that there is no noise.
    """
    (steps,), given = description.penalties, description.weights
    if steps.spacing[1:-1].all() or (given is not None and given.ndim > 1):
        return None
    assert steps.x is not None
    weights = np.ones(steps.size) if given is None else given
    order = np.arange(steps.size) if steps.sorter is None else steps.sorter
    is_seen = (weights[order] > 0) & ~np.isnan(y[order]).all(axis=1)
    rows, is_first = order[is_seen], np.diff(steps.x[is_seen], prepend=-np.inf) > 0
    copies = np.flatnonzero(~is_first)
    pairs = y[rows[copies]], y[rows[copies - 1]]
    if not (copies.size and np.array_equal(*pairs, equal_nan=True)):
        return None
    merged = np.zeros(steps.size)
    merged[rows[is_first]] = np.add.reduceat(weights[rows], np.flatnonzero(is_first))
    return merged[:, None]
