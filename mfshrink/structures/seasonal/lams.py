"""The variances of a seasonal model as its users see them: a mapping of lams by component."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mfshrink._checks import real_array
from mfshrink._types import Array
from mfshrink.structures.seasonal.sources import Sources

_LEAST_LAM = 1e-100


def places_of(sources: Sources, part: int) -> Array:
    """Where a component's lams lie: a vector for the trend, and three rows for a season."""
    places = np.flatnonzero(sources.parts == part)
    return places.reshape(3, -1) if part else places


def as_lams(
    sources: Sources,
    names: Sequence[Any],
    variances: Array,
    growth: Array,
    arrange: Callable[[Array], Any],
) -> dict[Any, Any]:
    """`arrange` lays out a last axis of targets."""
    with np.errstate(divide="ignore"):
        lams = {name: arrange(1 / variances[places_of(sources, i)]) for i, name in enumerate(names)}
    return lams | ({"growth": arrange(growth)} if growth.any() else {})


def _by_target(values: Array, shape: tuple[int, ...], count: int, name: Any) -> Array:
    """With the axes after `shape` as one. Targets that had too few points to be fitted hold NaN."""
    block = values.reshape(int(np.prod(shape)), -1)
    block = block if block.shape[1] in (1, count) else block[:, ~np.isnan(block).all(axis=0)]
    if values.shape[: len(shape)] != shape or block.shape[1] not in (1, count):
        raise ValueError(
            f"the lam of {name!r} must be a number, or have shape {shape} as in fit.lam, "
            f"not {values.shape}"
        )
    return block


def from_lams(
    sources: Sources, names: Sequence[Any], lams: Mapping, count: int
) -> tuple[Array, Array]:
    """The variances and the growth for `count` targets, with NaN for what is to be chosen."""
    if unknown := [name for name in lams if name not in (*names, "growth")]:
        raise ValueError(f"lam names {unknown[0]!r}, but the components are {list(names)}")
    blocks = {}
    for part, name in enumerate(names):
        if lams.get(name) is None:
            continue
        places, values = places_of(sources, part), real_array(lams[name], f"the lam of {name!r}")
        if (values <= 0).any() or np.isnan(values).all():
            raise ValueError(f"the lam of {name!r} must be positive, not {lams[name]}")
        variances = 1 / np.maximum(values, _LEAST_LAM)
        if values.ndim == 0:
            variances = sources.plain[places] * variances
            variances[: bool(part)] = np.nan  # a season's shape is still chosen
        blocks[part] = (
            _by_target(variances, places.shape, count, name)
            if values.ndim
            else variances.reshape(-1, 1)
        )
    given = np.full((sources.size, max([1, *(b.shape[1] for b in blocks.values())])), np.nan)
    for part, block in blocks.items():
        given[sources.parts == part] = block
    if lams.get("growth") is None:
        return given, np.full(1, np.nan)
    growth = _by_target(real_array(lams["growth"], "growth"), (), count, "growth")[0]
    if (np.abs(growth) * sources.length > 50).any():
        raise ValueError(f"growth is a rate for each step, and {lams['growth']} is too steep")
    return given, growth
