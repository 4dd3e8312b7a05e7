"""A seasonal fit as a function of time, which needs neither the data nor a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, spans
from mfshrink._types import Array
from mfshrink.structures.seasonal.states import RUN, transitions
from mfshrink.structures.series.curves import NODES, Curve, margins, stencils


@dataclass(frozen=True, eq=False)
class SeasonalCurve(Curve):
    """The fitted `values`, at steps of size `step` from `first`, and their forecast.

    The forecast is the `line`, plus the last `states` as their `motions` carry them on, times the
    growth. Between two steps it is the cubic through the nearest four.
    """

    first: float
    step: float
    jitter: float
    motions: Array
    values: Array
    line: Array
    states: Array
    growth: Array
    by_target = ("values", "line", "states", "growth")

    def joined(self, curves: list[Self], join: Callable[[list[Array]], Array]) -> Self:
        """Each may have kept other harmonics, so the states are spread over all of those."""
        every = np.hstack([curve.motions for curve in curves])
        (motions, places), spread = np.unique(every, axis=1, return_inverse=True), []
        ends = np.cumsum([len(curve.states) for curve in curves])[:-1]
        for curve, own in zip(curves, np.split(places.ravel(), ends), strict=True):
            states = np.zeros((motions.shape[1], *curve.states.shape[1:]))
            np.add.at(states, own, curve.states)
            spread.append(replace(curve, motions=motions, states=states))
        return Curve.joined(spread[0], spread, join)

    def _beyond(self, places: Array) -> Array:
        length, found = len(self.values), np.empty((len(places), self.values.shape[1]))
        for piece in spans(len(places), CACHED_ENTRIES // self.motions.shape[1]):
            rows = transitions(self.motions, places[piece] - (length - 1.0) // RUN * RUN)[0]
            found[piece] = rows[0] @ self.states[:, 0] + rows[1] @ self.states[:, 1]
        time = places[:, None] - length / 2
        return self.line[0] + self.line[1] * time / length + np.exp(self.growth * time) * found

    def forecast(self, steps: int) -> Array:
        """At the next steps: (steps, targets)."""
        return self._beyond(len(self.values) + np.arange(steps))

    def places(self, x: Array) -> Array:
        """In steps from the first. A time that is as near to a step as the data were is on it."""
        places = (x - self.first) / self.step
        is_on = np.abs(places - np.rint(places)) <= 2 * self.jitter + 1e-9
        if (places := np.where(is_on, np.rint(places), places)).min(initial=0) < 0:
            raise ValueError("a seasonal fit has no values before its start: begin y with gaps")
        margins(places, len(self.values))
        return places

    def at(self, x: Array, deriv: int) -> Array:
        starts, rows = stencils(self.places(x), deriv)
        nodes = starts[:, None] + NODES
        around, is_beyond = self.values.take(nodes, axis=0, mode="clip"), nodes >= len(self.values)
        around[is_beyond] = self._beyond(nodes[is_beyond])
        around[nodes < 0] = np.array([3, -3, 1]) @ self.values[:3]
        return np.einsum("pn,pnc->pc", rows, around) / self.step**deriv
