"""The fit of targets that share a system: its components, and their variances.

Correlated noise is left in the residuals. But a fill is a prediction, so in a gap the fit includes
what the neighbours say of that noise. One component, the *carrier*, holds it there.

Blocks have a row for each target, or one for all. Variances are per unit of white noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.structures.seasonal import spread
from mfshrink.structures.seasonal.system import Smoothed, System

_LEAST_CARRIER = 0.01  # of the correlated noise's variance: a fainter season is as good as absent


@dataclass(frozen=True)
class Group:
    """A `part` is 0 for the trend, or else 1 + the place of a period."""

    targets: Array
    system: System
    smoothed: Smoothed

    @cached_property
    def fitted(self) -> Array:
        return self.system.fitted(self.smoothed)

    def _sources_of(self, part: int) -> Array:
        return (self.system.sources.parts == part) & ~self.system.is_noise

    @property
    def _carrier(self) -> int:
        """The largest season, so that the trend stays smooth; or the trend if there is none."""
        sources, variances = self.system.sources, self.system.variances
        sizes = np.bincount(sources.seasons + 1, variances[sources.shapes])
        sizes[0] = _LEAST_CARRIER * self.system.correlated_variance
        return int(sizes.argmax())

    def _carrying(self, measure: Callable[[Array], Array], chosen: Array, carries: bool) -> Array:
        """A measure of some sources, which the correlated noise may join in the gaps."""
        system, found = self.system, measure(chosen)
        if carries and system.is_noise.any() and system.n_observed < system.length:
            return np.where(system.weights > 0, found, measure(chosen | system.is_noise))
        return found

    def seasons(self) -> Array:
        """Their sum, without any noise."""
        return self.system.part(self.smoothed.dual, self.system.sources.parts > 0)

    def season(self, part: int) -> Array:
        fit = partial(self.system.part, self.smoothed.dual)
        return self._carrying(fit, self._sources_of(part), part == self._carrier)

    def component_df(self, part: int) -> float:
        if part:
            return self.system.part_df(self._sources_of(part))
        return self.system.df - self.system.part_df(self.system.sources.parts > 0)

    @cached_property
    def white_noise(self) -> Array:
        """Its variance at weight 1, in the units of y."""
        squares, system = self.smoothed.squares, self.system
        excess = spread.understatement(squares, spread.relevance(system.weights))
        return excess * squares.sum(axis=1) / (system.n_observed - 2)

    def _levels(self, ahead: int) -> Array:
        squares = self.smoothed.squares * quotient(1, self.white_noise)[:, None]
        counts = spread.relevance(self.system.weights)
        return spread.local_levels(squares, counts, self.system.sources.periods, ahead)

    @cached_property
    def levels(self) -> Array:
        """The factor by which each step's variances are scaled."""
        return self._levels(0)

    def unseen(self, part: int | None = None, ahead: int = 0) -> Array | float:
        """The variance that a component, or their sum, gains from what the data cannot show."""
        system, parts = self.system, self.system.sources.parts
        is_absent = (np.bincount(parts, system.variances) == 0) & (np.arange(parts.max() + 1) > 0)
        count = is_absent.sum() if part is None else is_absent[part]
        faint = count and count * spread.faint_season(system.weights, system.correlated_variance)
        scale = system.dynamics.scale(0, system.length + ahead)
        return (faint + self._unseen_phases(part, ahead)) * scale**2

    def _unseen_phases(self, part: int | None, ahead: int) -> Array | float:
        system, seen = self.system, self.system.weights > 0
        if seen.all():
            return 0.0
        strays = np.array([spread.unseen_phases(p, seen, ahead) for p in system.sources.periods])
        if not strays.any():
            return 0.0
        means = strays.mean(axis=1) ** 2  # a season's mean is the trend's
        if part is None:
            shares = (strays**2).sum(axis=0)
        else:
            shares = strays[part - 1] ** 2 + means[part - 1] if part else means.sum()
        sizes = quotient((self.seasons() / system.scale)[:, seen].var(axis=1), self.white_noise)
        sizes += system.correlated_variance + 1 / system.weights.max()
        return sizes[:, None] * shares

    def variance(self) -> Array:
        """That of `fitted`."""
        own = self._carrying(self.system.variance, ~self.system.is_noise, True)
        return own * self.levels + self.unseen()

    def variance_ahead(self, steps: int, with_noise: bool) -> Array:
        """That of the forecast; or of observations about it, as noisy as the last two periods'."""
        system, length, own = self.system, self.system.length, np.zeros(self.system.length + steps)
        latest = system.weights[system.weights > 0][-int(2 * system.sources.periods.max()) :]
        noise = np.mean(1 / latest) * system.dynamics.scale(length, length + steps) ** 2
        own[length:] = system.variance_ahead(steps) + with_noise * noise
        return (own * self._levels(steps) + self.unseen(None, steps))[:, length:]

    def component_variance(self, part: int) -> Array:
        own = self._carrying(self.system.variance, self._sources_of(part), part == self._carrier)
        return own + self.unseen(part)

    def held_out(self) -> Array:
        """The errors of predicting each observation from the others, before any growth."""
        system = self.system
        return quotient(1, system.weights * (1 - system.leverages)) * self.smoothed.dual

    def rss(self) -> Array:
        system, found = self.system, self.smoothed
        white = found.dual * quotient(1, system.weights)
        return (white + (found.fitted - self.fitted) / system.scale) ** 2 @ system.weights
