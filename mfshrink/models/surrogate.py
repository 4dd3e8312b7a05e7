"""Rough solves at a few lams, from which projection gives spectral measures for the rest."""

from dataclasses import dataclass, replace

import numpy as np

from mfshrink._types import Array
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import Probes
from mfshrink.solvers.cg import Iterate, System, approximate, ratio_or_zero
from mfshrink.solvers.measure import Measure
from mfshrink.solvers.pencil import Pencil
from mfshrink.solvers.projection import Projection

_SIGNAL_RTOL, _PROBE_RTOL = 1e-5, 1e-3  # errors of y'We and of df in the rough solves
_HIDDEN_SHARE = 3e-3  # of a proven bound on the error, which is mostly far above it
ROUNDING = 1e-13


@dataclass(frozen=True)
class Columns:
    """Targets and probes that are solved together, and what is known of their solutions."""

    projection: Projection
    totals: Array
    n_targets: int  # the first columns; the others are probes

    @classmethod
    def start(cls, pencil: Pencil, whitened: Array | None, probes: Probes) -> "Columns":
        parts = [] if whitened is None else [pencil.data_source(whitened)]
        if probes.count:
            parts.append(pencil.probe_source(probes.signs(pencil.probe_size)))
        sources, totals = (np.concatenate(group, axis=-1) for group in zip(*parts, strict=True))
        return cls(Projection(pencil, sources), totals, len(totals) - probes.count)

    @property
    def _through_penalty(self) -> Array:
        pencil, is_target = self.projection.pencil, np.arange(len(self.totals)) < self.n_targets
        return np.where(is_target, pencil.data_is_source, pencil.probes_penalty)

    def solved_at(self, lam: float, system: System, max_iter: int | None) -> "Columns":
        through_penalty, targets = self._through_penalty, slice(self.n_targets)
        scale, pencil = np.where(through_penalty, lam, 1.0), self.projection.pencil
        # Near interpolation the RSS is far smaller than y'We, whose error it inherits.
        is_tight = pencil.fits_any_data and not pencil.data_is_source
        rtol = _SIGNAL_RTOL * (min(1, lam / pencil.light_lam) if is_tight else 1)

        def goal(state: Iterate) -> Array:
            known = scale * state.form
            dropped = np.where(through_penalty, known, self.totals - known)
            allowed = _PROBE_RTOL * np.minimum(known, self.totals - known)
            allowed[targets] = rtol * dropped[targets]
            allowed = np.maximum(allowed, ROUNDING**1.2 * self.totals)
            errors = state.energy_error
            if pencil.has_plain_penalty:
                # Ritz values are slow to find what aliased or nearly equal columns leave.
                errors = np.maximum(errors, _HIDDEN_SHARE * state.residual_square / lam)
            return ratio_or_zero(scale * errors, allowed)

        projection = self.projection
        guess = projection.guess(lam)
        state = approximate(system, projection.sources, goal, max_iter=max_iter, start=guess)
        return replace(self, projection=projection.extended(lam, state.solution))

    def measures(self) -> tuple[Measure, Measure]:
        """The spectral measures of the targets and of the probes."""
        measure = self.projection.measure(self.totals, self._through_penalty)
        return measure.columns(slice(self.n_targets)), measure.columns(slice(self.n_targets, None))


class MeasureSampler(Sampler):
    """The spectral measures of further probes, from solves at the given lams."""

    def __init__(self, pencil: Pencil, lams: tuple[float, ...], max_iter: int | None) -> None:
        self.pencil, self.lams, self.max_iter, self.block = pencil, lams, max_iter, pencil.block
        self.concurrent = pencil.concurrent

    def __call__(self, probes: Probes) -> Measure:
        columns = Columns.start(self.pencil, None, probes)
        for lam in self.lams:
            columns = columns.solved_at(lam, self.pencil.system(lam), self.max_iter)
        return columns.measures()[1]


@dataclass(frozen=True)
class Surrogate:
    """Everything solved so far. It is replaced whole, so threads never see half an update."""

    blocks: tuple[Columns, ...]
    signal: Measure
    probes: tuple[Measure, ...]  # those of the blocks
    extra: tuple[Measure, ...] = ()  # those of further probes

    @property
    def lams(self) -> tuple[float, ...]:
        return self.blocks[0].projection.lams

    @property
    def n_probes(self) -> int:
        return sum(measure.weights.shape[1] for measure in self.probes + self.extra)
