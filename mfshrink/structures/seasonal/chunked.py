"""Seasonal fits to a dask array of many series."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from mfshrink._checks import check_integer, real_array
from mfshrink._types import Array
from mfshrink.labels import Axis, axis_of
from mfshrink.parallel.arrays import aligned, computed
from mfshrink.parallel.calls import dask_array_in
from mfshrink.structures.seasonal.choice import sampled
from mfshrink.structures.seasonal.future import labels_ahead
from mfshrink.structures.seasonal.lams import places_of
from mfshrink.structures.series.chunked import Bind, ChunkedFit, Fitter, smooth_chunks


def _entry(attribute: str, name: Any, fit: Any) -> Any:
    return getattr(fit, attribute)[name]


def _forecast(steps: int, is_stderr: bool, fit: Any) -> Array:
    return fit.forecast(steps, True)[1] if is_stderr else fit.forecast(steps)


def _lams(name: Any, size: int, axis: int, fit: Any) -> Array:
    targets = fit._layout.targets
    return np.moveaxis(np.reshape(fit.lam[name], (size, *targets)), 0, axis)


class ChunkedSeasons(ChunkedFit):
    """A `ChunkedFit` that also has the lazy components and forecasts of a seasonal fit."""

    _model: Any
    _rows: Axis | None
    _summarised: ClassVar = {"df": "df", "noise_var": "noise variance"}

    def _by_component(self, lazy: Callable[..., Any], attribute: str) -> dict[Any, Any]:
        return {name: lazy(partial(_entry, attribute, name)) for name in self._model._names}

    components = cached_property(lambda self: self._by_component(self._like_y, "components"))

    @cached_property
    def component_stderr(self) -> dict[Any, Any]:
        return self._by_component(self._like_y, "component_stderr")

    @cached_property
    def component_df(self) -> dict[Any, Any]:
        """As plain values."""
        return self._by_component(
            lambda read: self._by_series(lambda fit: read(fit).value), "component_df"
        )

    @cached_property
    def _own_lams(self) -> dict[Any, Any]:
        axis, found = self._axes[0], {}
        for part, name in enumerate(self._model._names):
            places = places_of(self._model._sources, part)
            lazy = np.moveaxis(
                self._along(partial(_lams, name, places.size, axis), places.size), axis, 0
            )
            found[name] = lazy.reshape(*places.shape, *lazy.shape[1:])
        return found | {"growth": self._by_series(lambda fit: fit.lam.get("growth", 0.0))}

    def band(
        self, level: float = 0.95, *, prediction: bool = False, component: Any = None
    ) -> tuple[Any, Any]:
        """As `SeasonalFit.band`."""
        if component is None:
            return super().band(level, prediction=prediction)

        def edge(side: int) -> Any:
            options = {"prediction": prediction, "component": component}
            return self._like_y(lambda fit: fit.band(level, **options)[side])

        return edge(0), edge(1)

    def forecast(self, steps: int, return_stderr: bool = False) -> Any:
        """As `SeasonalFit.forecast`."""
        steps = check_integer(steps, "steps")
        is_timed = self._model.x is not None
        labels = labels_ahead(self._labels, self._axes[0], self._rows, steps, is_timed)

        def lazy(is_stderr: bool) -> Any:
            return labels.attach(self._along(partial(_forecast, steps, is_stderr), steps))

        return (lazy(False), lazy(True)) if return_stderr else lazy(False)


def _shared_lams(
    model: Any, fit: Callable[[Any, Any], Any], y: Any, axis: int, weights: Any, client: Any
) -> dict[Any, Any]:
    """Those of a fit to the series that would choose them in memory."""
    is_own = weights is not None and len(np.shape(weights)) == y.ndim
    blocks = [y, aligned(weights, y, y.chunks, "weights")] if is_own else [y]
    blocks = [np.moveaxis(block, axis, -1).rechunk({y.ndim - 1: -1}) for block in blocks]

    def are_enough(values: Array, own: Any = 1.0 if weights is None else weights) -> Array:
        seen = ~np.isnan(real_array(values, "y")) & (real_array(own, "weights") > 0)
        return model._enough(seen.reshape(-1, seen.shape[-1]).T).reshape(seen.shape[:-1])

    flags = blocks[0].map_blocks(
        are_enough, *blocks[1:], drop_axis=y.ndim - 1, meta=np.empty((0,) * (y.ndim - 1), bool)
    )
    if not len(places := np.argwhere(computed(flags, client=client)[0])):
        raise ValueError("no series of y has enough observed values to choose lam")
    index = (*places[sampled(len(places), model._lattice.length)].T, slice(None))
    parts = computed(*(block.vindex[index] for block in blocks), client=client)
    y_part, *own = (np.moveaxis(part[(None,) * (y.ndim - 2)], -1, axis) for part in parts)
    return fit(y_part, own[0] if is_own else weights).lam


def seasonal_chunks(
    bind: Bind,
    fitter: Fitter,
    y: Any,
    axes: tuple[int, ...],
    weights: Any,
    lam: Any,
    options: dict[str, Any],
) -> ChunkedSeasons:
    """As `smooth_chunks`. Only shared lams are computed here."""
    blank = np.zeros([size if axis in axes else 1 for axis, size in enumerate(y.shape)])
    model = bind(blank, None)[0]
    chooses = (lam is None or isinstance(lam, Mapping)) and options["df"] is None
    if chooses and not options["per_target"]:

        def fit(values: Any, own: Any) -> Any:
            return fitter(*bind(values, own), lam, options)

        lam = _shared_lams(model, fit, dask_array_in(y), axes[0], weights, options["client"])
        options = options | {"cutoff": None}
    found = ChunkedSeasons.__new__(ChunkedSeasons)
    vars(found).update(vars(smooth_chunks(bind, fitter, y, axes, weights, lam, options)))
    found._model, found._rows = model, axis_of(y, axes[0])
    if chooses and options["per_target"]:
        vars(found)["lam"] = found._own_lams
    return found
