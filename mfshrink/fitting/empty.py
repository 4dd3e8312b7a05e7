"""A batch in which some targets have too few observations, or events, to fix a fit.

The others are fitted as if those were not there, and the results are laid out with NaN for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data, Layout
from mfshrink.engines.problem import Settings, group_columns
from mfshrink.errors import Separated
from mfshrink.fitting.likelihood import read_offset

Method = TypeVar("Method", bound=Callable[..., Any])


def _scattered(values: Any, kept: Array, blank: Any) -> Array:
    values = np.asarray(values)
    if values.shape[-1] == len(kept):
        return values
    full = np.full((*values.shape[:-1], len(kept)), blank)
    full[..., kept] = values
    return full


@dataclass(frozen=True)
class PartialLayout(Layout):
    """The layout of all the targets, for blocks that hold only the `kept` ones."""

    kept: Array = field(kw_only=True)

    @property
    def empty(self) -> Array:
        return ~self.kept

    def like_y(self, block: Array) -> Any:
        return super().like_y(_scattered(block, self.kept, np.nan))

    def by_target(self, values: Any) -> Any:
        blank = False if np.asarray(values).dtype == bool else np.nan
        return super().by_target(_scattered(values, self.kept, blank))


def weight_block(model: Any) -> Array | None:
    """A model's weights as one column, or one for each target."""
    weights = model.weights
    return None if weights is None else weights.reshape(len(weights), -1)


def _has_own_weights(model: Any, data: Data) -> bool:
    weights = weight_block(model)
    return weights is not None and weights.shape[1] == data.n_targets > 1


def restricted(model: Any, data: Data, kept: Array) -> tuple[Any, Data]:
    """The model and data of some of the targets."""
    if _has_own_weights(model, data):
        model = model.reweighted(model.weights[:, kept])
    shape = data.layout.shape
    return model, Data.read(data.values[:, kept].reshape(*shape, -1), shape, gaps=True)


def _accepts(model: Any, data: Data, target: Array) -> bool:
    try:
        model, alone = restricted(model, data, target)
        problem = model._bind(alone, Settings())
        if problem.exact:  # a direct route may find a free direction only when it factorises
            problem.profile(("df",)).span()
    except ValueError:
        return False
    return True


def determined(model: Any, data: Data, df: Any = None) -> Array:
    """Which targets have enough observations for the model, and for `df` if that is given."""
    seen = ~np.isnan(data.values)
    if (weights := weight_block(model)) is not None and weights.shape[1] in (1, data.n_targets):
        seen &= weights > 0
    is_possible = isinstance(df, int | float | np.number) and 1 < df <= len(seen)
    kept = seen.sum(axis=0) >= (math.ceil(df) if is_possible else 1)
    if (enough := model._enough(seen)) is not None:
        return kept & enough
    for group in group_columns(seen):
        kept[group] &= kept[group[0]] and _accepts(model, data, group[:1])
    return kept


def fit_determined(
    fit: Callable[..., Any], model: Any, data: Data, lam: Any, **options: Any
) -> Any:
    """``fit(model, data, lam)``; or if some targets make that fail, the fit to the others."""
    lam = data.layout.paired(lam)
    try:
        return fit(model, data, lam, **options)
    except ValueError as error:
        if data.n_targets == 1 or not model._fills_gaps:
            raise
        kept = determined(model, data, options.get("df"))
        kept &= ~error.targets if isinstance(error, Separated) else True
        if kept.all() or not kept.any():
            raise
    is_per_axis = isinstance(lam, tuple) and len(lam) == len(model.shape) > 1
    has_own_lams = np.shape(lam) == data.layout.targets and not is_per_axis
    offset, result = read_offset(options.get("offset"), data), None
    while result is None:
        if offset is not None:
            own = np.broadcast_to(offset, data.values.shape)[:, kept]
            options["offset"] = own.reshape(*model.shape, -1)
        try:
            own_lam = np.ravel(lam)[kept] if has_own_lams else lam
            result = fit(*restricted(model, data, kept), own_lam, **options)
        except Separated as error:  # some take longer to show it
            kept[kept] = ~error.targets
            if not kept.any():
                raise
    is_chosen_apart = lam is None and options.get("per_target", False)
    per_target = has_own_lams or is_chosen_apart or result._per_target
    weights, whole = weight_block(result.model), result.model
    if weights is not None and (_has_own_weights(model, data) or options.get("robust")):
        whole = whole._with(weights=_scattered(weights, kept, 0.0))
    layout = PartialLayout(**vars(data.layout), kept=kept)
    return result._with(model=whole, _narrow=result, _layout=layout, _per_target=per_target)


def skips_empty_targets(fit: Method) -> Method:
    """Apply `fit_determined` to a model's `fit`. A `Data` is passed on as it is."""

    @wraps(fit)
    def wrapper(self: Any, y: Any, lam: Any = None, **options: Any) -> Any:
        if isinstance(y, Data):
            return fit(self, y, lam, **options)
        return fit_determined(fit, self, self._read(y), lam, **options)

    return wrapper  # type: ignore[return-value]
