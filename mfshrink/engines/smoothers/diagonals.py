"""Samplers of leverages, levels of expression and posterior variances, at one solve a probe.

Stack B on sqrt(lam) R, where R'R = P, and project random signs on the columns of that matrix. The
coefficients x of the projection have covariance S = (G + lam P)^-1. Each entry of the projection
has a leverage as its mean square, and each entry of what is left has one minus that leverage. Both
are used, so values near 0 and near 1 alike get a small relative error. Where the diagonal of the
system is known, the part of an entry that its own equation predicts is counted exactly (Siden,
Lindgren, Bolin and Villani, 2018).
"""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mfshrink._arrays import contiguous, scale_by
from mfshrink._devices.block import beside
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import Iterate, System, approximate
from mfshrink.linalg.pencil import Pencil
from mfshrink.probing.diagonal import (
    VARIANCE_BIAS,
    SquareMoments,
    measure_diagonal,
    variances_resolved,
)
from mfshrink.probing.loop import Moments, Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Measurable

if TYPE_CHECKING:
    from mfshrink.engines.smoothers.pencil import PencilSmoother


class SolvingSampler(Sampler):
    method = "projection"
    _caches = ("_system",)

    def __init__(self, pencil: Pencil, lam: float, atol: float, max_iter: int | None) -> None:
        self.pencil, self.lam, self.max_iter, self.root_lam = pencil, lam, max_iter, np.sqrt(lam)
        self.block, self.concurrent = min(pencil.block, 16), pencil.concurrent
        self.device = pencil.device
        # The energy error is the squared error of the whole projection. It may all sit in a few
        # entries, so it must be small in itself, and smaller where entries are near 0 or 1.
        self.allowed_energy_error = 2 * atol * min(1, 10 * lam / pencil.typical_lam)

    @cached_property
    def _system(self) -> System:
        return self.pencil.system(self.lam)

    def prepare(self) -> object:
        return self._system

    def _energy_error(self, state: Iterate) -> Array:
        return state.energy_error

    def _solve(self, sources: Array) -> Array:
        def goal(state: Iterate) -> Array:
            return self._energy_error(state) / np.maximum(
                self.allowed_energy_error, 1e-22 * state.form + 1e-300
            )

        sources = contiguous(sources)
        return approximate(self._system, sources, goal, max_iter=self.max_iter).solution

    def _bias(self, entries: int) -> float:
        return self.allowed_energy_error / entries + 1e-14


class SignalVariance(SolvingSampler):
    """`scale` times the diagonal of (W + lam P)^-1, for a pencil that has a root of P."""

    def __init__(self, smoother: "PencilSmoother", atol: float, scale: Array | None = None) -> None:
        pencil = smoother.pencil
        lam = float(np.clip(smoother.lam, pencil.lam_range[0], pencil.saturated_lam))
        super().__init__(pencil, lam, atol, smoother.max_iter)
        weights = 1.0 if smoother.weights is None else smoother.weights
        self.own, self.scale = 1 / (weights + lam * pencil.penalty_diagonal), scale

    def __call__(self, probes: Probes) -> Moments:
        pencil = self.pencil
        sources = pencil.rmatmat(probes.signs(pencil.rows))
        sources = sources + self.root_lam * pencil.root_adjoint(probes.signs(pencil.root_rows, 1))
        surprises = self._solve(sources) - scale_by(sources, self.own)
        samples = scale_by(beside(self.own, sources)[:, None] + surprises**2, self.scale)
        least = self.own if self.scale is None else self.own * self.scale
        moments = Moments.of(samples, self._bias(len(samples)))
        return SquareMoments(**vars(moments), bounds=(least, np.inf))


class Covariance(Measurable):
    """A symmetric matrix whose every product is a solve of the `smoother`."""

    symmetric = True

    def __init__(self, size: int, product: BlockMap, smoother: Measurable) -> None:
        super().__init__((size, size))
        self._product, self.accuracy = product, smoother.accuracy
        self.probe_block, self.concurrent = smoother.probe_block, smoother.concurrent
        self.device = smoother.device

    def apply(self, block: Array) -> Array:
        return self._product(block)

    def variances(self, options: ProbeOptions) -> Array:
        return np.maximum(
            measure_diagonal(self, VARIANCE_BIAS, options, variances_resolved).value, 0
        )


def signal_variance(smoother: "PencilSmoother", options: ProbeOptions) -> Array:
    """The diagonal of (W + lam P)^-1, gaps included."""
    if smoother.pencil.has_root_at(smoother.lam):
        sampler = SignalVariance(smoother, VARIANCE_BIAS)
        return estimate_mean(sampler, options, variances_resolved).value
    return Covariance(smoother.shape[0], smoother.inverse, smoother).variances(options)
