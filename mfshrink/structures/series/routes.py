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
    """Weights that merge a spline's ties, for each target whose ties never differ in y.

    They are then repeated records, and not proof that there is no noise.
    """
    (steps,), given = description.penalties, description.weights
    if steps.spacing[1:-1].all():
        return None
    weights = steps.sorted(np.ones((len(y), 1)) if given is None else given.reshape(len(y), -1))
    y = np.where(weights > 0, steps.sorted(y), np.nan)
    is_new = np.diff(steps.x, prepend=-np.inf) > 0
    starts, seen = np.flatnonzero(is_new), ~np.isnan(y)
    differ = (np.fmin.reduceat(y, starts) < np.fmax.reduceat(y, starts)).any(axis=0)
    if differ.all():
        return None
    points, ranks = np.cumsum(is_new) - 1, np.cumsum(seen, axis=0)
    is_copy = seen & (ranks - (ranks - seen)[starts][points] > 1) & ~differ
    if not is_copy.any():
        return None
    totals = np.where(differ, weights, np.add.reduceat(weights * seen, starts)[points])
    merged = np.where(seen & ~is_copy, totals, 0.0)
    shared = merged.max(axis=1, keepdims=True)
    return steps.restored(shared if (merged == shared)[seen].all() else merged)
