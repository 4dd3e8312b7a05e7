"""Fits that resist outliers: find them, give them weight 0, and fit as usual.

Every other point keeps its weight, so data with no outliers get exactly the plain fit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.families import are_counts, read_family
from mfshrink.fitting.likelihood import Likelihood, read_offset
from mfshrink.structures.series.spikes import FEWEST, spikes
from mfshrink.structures.series.steps import Steps

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit

_FEW_EVENTS = 4


def _pilot(description: LeastSquares) -> Steps:
    """The points of a model along one axis, with a penalty of order 2 unless it has cuts."""
    points, (penalty,) = description.design, description.penalties
    if points.has_cuts and points.where is None:
        return penalty
    # A periodic spline's points are neighbours by their place in the period.
    x = np.add(*points.where) if points.is_periodic else points.x
    if x is not None and x.min() < x.max():
        return Steps.of_spline(x, None)
    return Steps.of_differences(points.size, 2, None)


def _in_columns(steps: Steps, values: Array, weights: Array | None) -> tuple[Array, Array]:
    """The outliers of each column, and which columns have enough points to tell."""
    judged = np.count_nonzero(values == values, axis=0) >= FEWEST
    found = np.zeros(values.shape, bool)
    if judged.any():
        columns = slice(None) if judged.all() else judged
        if weights is not None:
            weights = steps.sorted(weights[:, columns])
            weights = weights / weights.mean(axis=0, where=weights > 0)
        ordered = steps.sorted(values[:, columns])
        found[:, columns] = steps.restored(spikes(replace(steps, sorter=None), ordered, weights))
    return found, judged


def _on_grid(shape: tuple[int, ...], values: Array, weights: Array | None) -> Array:
    """The cells that are outliers along every axis that can tell. Lines and edges are not."""
    agreed, found = np.ones(shape, bool), np.zeros(shape, bool)
    for axis, size in enumerate(shape):
        lines, own = (
            None if block is None else np.moveaxis(block.reshape(shape), axis, 0).reshape(size, -1)
            for block in (values, weights)
        )
        assert lines is not None
        out, judged = _in_columns(Steps.of_differences(size, 2, None), lines, own)
        some, every = np.moveaxis(found, axis, 0), np.moveaxis(agreed, axis, 0)
        some |= out.reshape(some.shape)
        every &= (out | ~judged).reshape(every.shape)
    return (found & agreed).reshape(-1, 1)


def outliers(model: Any, values: Array, weights: Array | None) -> Array:
    """A mask of the values that are spikes on a smooth curve."""
    if weights is not None:
        weights = np.broadcast_to(weights, values.shape)
        values = np.where(weights > 0, values, np.nan)
    if len(model.shape) > 1:
        return _on_grid(model.shape, values, weights)
    found = _in_columns(_pilot(model._description), values, weights)[0]
    if found.any() and (enough := model._enough((values == values) & ~found)) is not None:
        found &= enough
    return found


def family_outliers(
    data: Data, options: dict[str, Any], model: Any, values: Array, weights: Array | None
) -> Array:
    """The same, on a scale where the noise is about normal. A few events among zeros are none."""
    family, offset = read_family(options["family"]), read_offset(options["offset"], data)
    likelihood = Likelihood.read(family, data, weights, offset, None)
    y, offset = likelihood.y, likelihood.eta(np.zeros((1, 1)))
    found = outliers(model, family.evened(y, offset), likelihood.weights)
    if family.name != "poisson":
        return found
    counts = y if weights is None else y * weights
    is_few = np.maximum(counts, np.median(counts, axis=0)) <= _FEW_EVENTS
    return found & ~(is_few & are_counts(y, weights))


def fit_robustly(
    model: Any, data: Data, lam: Any, options: dict[str, Any], find: Callable[..., Array] = outliers
) -> "Fit":
    """The fit with weight 0 on the outliers. Its model holds those weights."""
    given = weight_block(model)
    if given is not None and given.shape[1] not in (1, data.n_targets):
        return model.fit(data, lam, **options)  # which says what is wrong
    if data.n_targets > 1:
        model.reweighted(data.values)  # a model that takes one set of weights says so at once
    out = find(model, data.values, given)
    weights = np.where(out, 0.0, 1.0 if given is None else given)
    if out.any():
        # A fill value such as -1.8e308 must not set the scale at which squares are summed.
        largest = float(np.fmax.reduce(np.abs(data.values[~out])))
        fit = model.reweighted(weights).fit(replace(data, largest=largest), lam, **options)
    else:
        fit = model.fit(data, lam, **options)  # which is quicker with no weights
    # These weights are a result, which the user may edit.
    fit._given_model, fit.model = model, fit.model.reweighted(weights.copy())
    return fit
