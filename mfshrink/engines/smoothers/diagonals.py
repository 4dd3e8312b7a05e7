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

from mfshrink._arrays import scale_by
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import Iterate, System, approximate, ratio_or_zero
from mfshrink.linalg.pencil import Pencil
from mfshrink.operators.implicit import OperatorMatrix
from mfshrink.probing.diagonal import (
    VARIANCE_BIAS,
    SquareMoments,
    measure_diagonal,
    variances_resolved,
)
from mfshrink.probing.loop import Moments, Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Measurable
from mfshrink.structures.design.decomposed import intercept_leverage
from mfshrink.structures.design.regression import Regression

if TYPE_CHECKING:
    from mfshrink.engines.smoothers.pencil import PencilSmoother
    from mfshrink.structures.design.ridge import RidgeSmoother


class _SolvingSampler(Sampler):
    method = "projection"
    _caches = ("_system",)

    def __init__(self, pencil: Pencil, lam: float, atol: float, max_iter: int | None) -> None:
        self.pencil, self.lam, self.max_iter, self.root_lam = pencil, lam, max_iter, np.sqrt(lam)
        self.block, self.concurrent = min(pencil.block, 16), pencil.concurrent
        # The energy error is the squared error of the whole projection. It may all sit in a few
        # entries, so it must be small in itself, and smaller where entries are near 0 or 1.
        self.energy = 2 * atol * min(1, 10 * lam / pencil.typical_lam)

    @cached_property
    def _system(self) -> System:
        return self.pencil.system(self.lam)

    def _energy_error(self, state: Iterate) -> Array:
        return state.energy_error

    def _solve(self, sources: Array) -> Array:
        def goal(state: Iterate) -> Array:
            return self._energy_error(state) / np.maximum(self.energy, 1e-22 * state.form + 1e-300)

        sources = np.ascontiguousarray(sources)
        return approximate(self._system, sources, goal, max_iter=self.max_iter).solution

    def _bias(self, entries: int) -> float:
        return self.energy / entries + 1e-14


class SignalVariance(_SolvingSampler):
    """`scale` times the diagonal of (W + lam P)^-1, for a pencil that has a root of P."""

    def __init__(self, smoother: "PencilSmoother", atol: float, scale: Array | None = None) -> None:
        pencil = smoother.pencil
        lam = float(np.clip(smoother.lam, pencil.lam_range[0], pencil.saturated_lam))
        super().__init__(pencil, lam, atol, smoother.max_iter)
        weights = 1.0 if smoother.weights is None else smoother.weights
        self.own, self.scale = 1 / (weights + lam * pencil.penalty_diagonal), scale

    def __call__(self, probes: Probes) -> Moments:
        pencil = self.pencil
        sources = pencil.gather(probes.signs(pencil.rows))
        sources = sources + self.root_lam * pencil.root_adjoint(probes.signs(pencil.root_rows, 1))
        surprises = self._solve(sources) - scale_by(sources, self.own)
        samples = scale_by(self.own[:, None] + surprises**2, self.scale)
        least = self.own if self.scale is None else self.own * self.scale
        moments = Moments.of(samples, self._bias(len(samples)))
        return SquareMoments(**vars(moments), bounds=(least, np.inf))


class _Inverse(Measurable):
    symmetric = True

    def __init__(self, smoother: "PencilSmoother") -> None:
        super().__init__(smoother.shape)
        self.smoother, self.accuracy = smoother, smoother.accuracy
        self.probe_block, self.concurrent = smoother.probe_block, smoother.concurrent

    def apply(self, block: Array) -> Array:
        return self.smoother.inverse(block)


def signal_variance(smoother: "PencilSmoother", options: ProbeOptions) -> Array:
    """The diagonal of (W + lam P)^-1, gaps included."""
    if smoother.pencil.has_root_at(smoother.lam):
        sampler = SignalVariance(smoother, VARIANCE_BIAS)
        return estimate_mean(sampler, options, variances_resolved).value
    found = measure_diagonal(_Inverse(smoother), VARIANCE_BIAS, options, variances_resolved)
    return np.maximum(found.value, 0)


def has_root(regression: Regression, lam: float) -> bool:
    """Whether the samplers below can serve this regression."""
    return (
        regression.penalty is None
        or regression.penalty.ndim == 1
        or regression.primal.has_root_at(lam)
    )


class _RidgeSampler(_SolvingSampler):
    """Solves over the coefficients or over the rows, as the smoother's own pencil does."""

    def __init__(self, smoother: "RidgeSmoother", atol: float) -> None:
        super().__init__(smoother.pencil, smoother.solved_lam, atol, smoother.max_iter)
        self.regression = regression = smoother.regression
        self.by_rows = smoother.pencil.data_is_source
        self.energy *= min(1, regression.squares.sum() / self.lam / 10) ** 3
        # An operator's column norms are only a sketch, or the user's word.
        self.knows_diagonal = not isinstance(regression.design.matrix, OperatorMatrix)

    def _energy_error(self, state: Iterate) -> Array:
        # A draw has an energy of about 1 in each null direction of X, which Ritz values are slow
        # to find. The residual shows those for certain.
        return np.maximum(state.energy_error, state.residual_square / self.pencil.hold(self.lam))

    def _blended(self, known: Array, part: Array, rest: Array, total: Array) -> Moments:
        """Samples of known + E(part^2), where E(part^2) + E(rest^2) = total."""
        from mfshrink._kernels.blend import blend

        mean, squares = blend(part, rest, total)
        bias, bounds = self._bias(len(mean)), (known, known + total)
        return SquareMoments(part.shape[1], known + mean, squares, bias, bounds)

    def _noise(self, probes: Probes) -> tuple[Array, Array]:
        """Centred data, and coefficients whose covariance is P."""
        (n, p), pencil = self.regression.shape, self.pencil
        data = self.regression.centre(probes.signs(n))
        if pencil.root_rows:
            return data, pencil.root_adjoint(probes.signs(pencil.root_rows, 1))
        return data, scale_by(probes.signs(p, 1), self.regression.penalty)

    def _sources(self, data: Array, prior: Array) -> Array:
        return self.regression.design.apply_adjoint(data) + self.root_lam * prior

    def _dual_sources(self, data: Array, prior: Array) -> Array:
        return self.root_lam * data - self.regression.design.apply(prior)

    def _draws(self, data: Array, prior: Array) -> Array:
        if not self.by_rows:
            return self._solve(self._sources(data, prior))
        dual = self._solve(self._dual_sources(data, prior))
        return (prior + self.regression.design.apply_adjoint(dual)) / self.root_lam


class RidgeLeverage(_RidgeSampler):
    """The diagonal of the smoother."""

    def __call__(self, probes: Probes) -> Moments:
        regression, (data, prior) = self.regression, self._noise(probes)
        base = intercept_leverage(regression)
        total = (1 if regression.weights is None else regression.weights > 0) - base
        if not self.by_rows:
            fitted = regression.design.apply(self._draws(data, prior))
            data -= fitted
            return self._blended(base, fitted, data, total)
        sources = self._dual_sources(data, prior)
        left = self.root_lam * regression.centre(self._solve(sources))
        fitted = data - left
        if self.knows_diagonal:
            squares = regression.dual.squares
            share = ratio_or_zero(total, squares + self.lam * total)
            left -= scale_by(sources, self.root_lam * share)
            total = share * squares
        return self._blended(base, fitted, left, total)


class RidgeExpression(_RidgeSampler):
    """The diagonal of I - lam P S, for a diagonal P."""

    def __call__(self, probes: Probes) -> Moments:
        regression, (data, prior) = self.regression, self._noise(probes)
        mask, squares = regression.penalty, regression.squares
        penalised = np.ones(len(squares)) if mask is None else mask
        sources = self._sources(data, prior)
        if self.by_rows:
            expressed = -regression.design.apply_adjoint(
                self._solve(self._dual_sources(data, prior))
            )
            shrunk = prior - expressed
        else:
            shrunk = scale_by(self._solve(sources), self.root_lam * penalised)
            expressed = prior - shrunk
        total = penalised
        if self.knows_diagonal:
            share = penalised / (squares + self.lam)
            shrunk -= scale_by(sources, self.root_lam * share)
            total = share * squares
        expressed[squares == 0] = 0
        return self._blended(1 - penalised, expressed, shrunk, total * (squares > 0))


class RidgeVariance(_RidgeSampler):
    """The diagonal of T S T', where `rows` is the product with T."""

    def __init__(self, smoother: "RidgeSmoother", rows: BlockMap) -> None:
        super().__init__(smoother, VARIANCE_BIAS)
        self.rows = rows

    def __call__(self, probes: Probes) -> Moments:
        return Moments.of(self.rows(self._draws(*self._noise(probes))) ** 2)
