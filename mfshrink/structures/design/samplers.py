"""Samplers of a ridge fit's leverages, levels of expression and variances, at one solve a probe."""

from typing import Protocol

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._devices.block import device_of
from mfshrink._types import Array, BlockMap
from mfshrink.engines.smoothers.diagonals import SolvingSampler
from mfshrink.linalg.cg import Iterate, ratio_or_zero
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.weighted import NullSpacePencil
from mfshrink.probing.diagonal import VARIANCE_BIAS, SquareMoments
from mfshrink.probing.loop import Moments
from mfshrink.probing.probes import Probes
from mfshrink.structures.design.decomposed import intercept_leverage
from mfshrink.structures.design.regression import Regression


class Solving(Protocol):
    """What the samplers read of a ridge smoother."""

    regression: Regression
    pencil: Pencil
    solved_lam: float
    max_iter: int | None


def has_root(pencil: Pencil, lam: float) -> bool:
    """Whether the samplers below can serve this pencil. A diagonal penalty always has a root."""
    return not isinstance(pencil, NullSpacePencil) or pencil.has_root_at(lam)


def _blend(part: Array, rest: Array, total: Array) -> tuple[Array, Array]:
    if device_of(part) is None:
        from mfshrink._kernels.blend import blend

        return blend(part, rest, total)
    direct, indirect = part * part, rest * rest
    own, other = (np.abs(s.sum(axis=1, keepdims=True) - s) ** 1.5 for s in (direct, indirect))
    moments = Moments.of(
        direct + own / (own + other + 1e-300) * (total[:, None] - indirect - direct)
    )
    return moments.mean, moments.squares


class _RidgeSampler(SolvingSampler):
    """Solves over the coefficients or over the rows, as the smoother's own pencil does."""

    def __init__(self, smoother: Solving, atol: float) -> None:
        super().__init__(smoother.pencil, smoother.solved_lam, atol, smoother.max_iter)
        self.regression = regression = smoother.regression
        self.by_rows = smoother.pencil.is_dual
        self.allowed_energy_error *= min(1, regression.squared_norms.sum() / self.lam / 10) ** 3
        # An operator's column norms are only a sketch, or the user's word.
        self.knows_diagonal = regression.design.matrix.is_stored

    def _energy_error(self, state: Iterate) -> Array:
        # A draw has an energy of about 1 in each null direction of X, which Ritz values are slow
        # to find. The residual shows those for certain.
        return np.maximum(state.energy_error, state.residual_square / self.pencil.hold(self.lam))

    def _blended(self, known: Array, part: Array, rest: Array, total: Array) -> Moments:
        """Samples of known + E(part^2), where E(part^2) + E(rest^2) = total."""
        mean, squares = _blend(part, rest, total)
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
            squares = regression.dual.squared_norms
            share = ratio_or_zero(total, squares + self.lam * total)
            left -= scale_by(sources, self.root_lam * share)
            total = share * squares
        return self._blended(base, fitted, left, total)


class RidgeExpression(_RidgeSampler):
    """The diagonal of I - lam P S, for a diagonal P."""

    def __call__(self, probes: Probes) -> Moments:
        regression, (data, prior) = self.regression, self._noise(probes)
        mask, squares = regression.penalty, regression.squared_norms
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

    def __init__(self, smoother: Solving, rows: BlockMap) -> None:
        super().__init__(smoother, VARIANCE_BIAS)
        self.rows = rows

    def __call__(self, probes: Probes) -> Moments:
        return Moments.of(self.rows(self._draws(*self._noise(probes))) ** 2)
