"""What Laplace's approximation misses for a factor with few events to a level.

Given the other coefficients, a level's effect u has a posterior in one dimension, which adaptive
Gauss-Hermite quadrature integrates (Liu and Pierce 1994). The derivative of the marginal likelihood
is then ``lam E[u**2] - 1``. The other coefficients must maximise that same likelihood, or they stay
too near 0 and take the variance with them: a few steps with the Hessian at the mode find them.

The link is canonical, so the likelihood away from the mode needs no y.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import quotient, scale_by
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.fitting.likelihood import Likelihood
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.additive.blocks import Block
from mfshrink.structures.additive.factor import Factor

# Each rule below fades the correction out between its value and twice that, so that nothing jumps.
_LARGE_LEVEL = 5.0  # in working weight: Laplace's variance is then good to about 1%
_WIDEST = 50.0  # a variance on the link's scale: if no level has both classes, the best is infinite
# The share of the trials that are not their level's first. A level with one says nothing of the
# variance but through the shape of the link.
_REPEATED = 0.25
_MOST_NODES, _MOST_STEPS = 31, 8
_SETTLED = 1e-3  # a step's squared length in standard errors, over the factors' information
_CONSTANT = 0.1  # a predictor that varies less has no scale to speak of
_PRIOR_LEVELS = 20  # fewer levels say little of how their scores vary


def _fading(value: Array, limit: float) -> Array:
    return np.clip(2 - value / limit, 0, 1)


@dataclass(frozen=True)
class _Levels:
    """Some levels of a factor, and their rows.

    Attributes
    ----------
    columns, trust
        For each level: its coordinate, and the share of its correction that counts.
    lams, variance
        Its penalty, and Laplace's variance for a dispersion of 1.
    rows, codes, slopes
        For each row: its number, its level's place among these, and its entry in the design.
    filter_factors
        Of all the factor's levels.
    """

    columns: Array
    trust: Array
    lams: Array
    variance: Array
    rows: Array
    codes: Array
    slopes: Array
    filter_factors: Array

    def total(self, values: Array) -> Array:
        return np.bincount(self.codes, values, len(self.columns))

    @classmethod
    def of(cls, factor: Factor, block: Block, trials: Array, noise: float) -> "_Levels":
        marks, lams = np.zeros((factor.design.size, 2)), factor.shifts[block.columns]
        marks[block.columns, 0], marks[block.columns, 1] = 1, np.arange(block.size)
        slopes, scaled = factor.design.columns.product(marks).T
        weights = to_host(factor.system.weights)
        assert weights is not None
        rows = np.flatnonzero(slopes * weights)
        codes = np.rint(scaled[rows] / slopes[rows]).astype(np.intp)
        sizes, counts = (np.bincount(codes, each[rows], block.size) for each in (weights, trials))
        squares = factor.system.diagonal[block.columns]
        trust = _fading(sizes / noise, _LARGE_LEVEL) * (lams * sizes > 0)
        trust *= _fading(quotient(noise * squares, lams * sizes), _WIDEST)
        trust *= min(np.maximum(counts - 1, 0).sum() / (_REPEATED * counts.sum() + 1e-300), 1)
        is_kept = trust > 0
        rows, codes = rows[is_kept[codes]], (np.cumsum(is_kept) - 1)[codes[is_kept[codes]]]
        variance = quotient(1, lams + squares)
        of_levels = block.columns[is_kept], trust[is_kept], lams[is_kept], variance[is_kept]
        return cls(*of_levels, rows, codes, slopes[rows], squares * variance)

    def information_share(self, scores: Array, residuals: Array, rest: Array) -> float:
        """The variance of the levels' scores for log lam, over that which Normal data would give.

        A variance trades against the level and the scale of the `rest` of the predictor, so what
        the scores for those explain of it does not count.
        """
        rivals = np.column_stack([self.total(residuals * v) for v in (1, rest - rest.mean())])
        rivals = np.c_[rivals, np.full(len(scores), rivals[:, 0].std() or 1)]
        left = scores - rivals @ np.linalg.lstsq(rivals, scores, _CONSTANT)[0]
        normal = self.filter_factors @ self.filter_factors
        lost = self.trust @ ((1 - self.lams * self.variance) ** 2 - left**2 / 2)
        kept = 1 - lost / (normal * (1 + _PRIOR_LEVELS / len(scores)) + 1e-300)
        return float(np.clip(kept, 1e-3, 1))


class Quadrature:
    """The correction for all the factors of one target, at its mode `eta`, a flat array."""

    def __init__(self, factor: Factor, likelihood: Likelihood, eta: Array, noise: float) -> None:
        self.factor, self.family, self.noise = factor, likelihood.family, noise
        self.y, given = likelihood.y[:, 0], likelihood.weights
        self.weights = np.ones(len(eta)) if given is None else given[:, 0]
        trials = self.family.trials(self.y, self.weights)
        blocks = (block for block in factor.design.blocks if block.is_orthogonal)
        found = (_Levels.of(factor, block, trials, noise) for block in blocks)
        self.factors = [levels for levels in found if len(levels.columns)]
        self.eta = to_host(eta) if self.factors else eta

    def leverages(self) -> Array:
        """The part of each row's leverage for whose effect `corrected` accounts."""
        found = np.zeros(len(self.eta))
        for own in self.factors:
            found[own.rows] += own.slopes**2 * (own.trust * own.variance)[own.codes]
        return scale_by(found[:, None], self.factor.system.weights)[:, 0]

    def _moments(self, own: _Levels, eta: Array, shifts: Array) -> tuple[Array, Array, Array]:
        """Each level's mean and variance, and each row's mean response.

        A level's mean is measured from its value in `eta`, which lies `shifts` from its mode.
        """
        family, weights, eta = self.family, self.weights[own.rows], eta[own.rows]
        spread = np.sqrt(self.noise * own.variance)
        reach = own.slopes * spread[own.codes]
        count = min(5 + 2 * int(4 * np.abs(reach).max()), _MOST_NODES)
        nodes, masses = np.polynomial.hermite_e.hermegauss(count)
        pull = own.total(weights * own.slopes * family.mean(self.eta[own.rows])) - own.lams * shifts
        centre = own.total(weights * family.cumulant(eta)[0])

        def summed(start: int, stop: int) -> tuple[Array, Array]:
            powers, means = np.zeros((3, len(spread))), np.zeros(len(eta))
            for node, mass in zip(nodes[start:stop], masses[start:stop], strict=True):
                (cumulant, mean), step = family.cumulant(eta + node * reach), node * spread
                loss = own.total(weights * cumulant) - centre + step * (own.lams * step / 2 - pull)
                density = mass * np.exp(node**2 / 2 - loss / self.noise)
                powers += density * node ** np.arange(3)[:, None]
                means += density[own.codes] * mean
            return powers, means

        parts = map_ranges(summed, count, 30 * count * len(eta), most=4)
        (total, first, second), means = (np.sum(each, axis=0) for each in zip(*parts, strict=True))
        variance = (second / total - (first / total) ** 2) * spread**2
        return first / total * spread, variance, means / total[own.codes]

    def corrected(self, coef: Array, solve: Callable[[Array], Array]) -> tuple[Array, Array]:
        """For each lam: the gain in the criterion's derivative, and a factor on its information.

        `coef` is the mode, and `solve` the inverse of the Hessian there.
        """
        factor, mean, weights = self.factor, self.family.mean, to_host(self.factor.system.weights)
        assert weights is not None
        shift, at_mode, last = np.zeros(coef.shape), mean(self.eta), np.inf
        information = sum(own.trust @ (1 - own.lams * own.variance) ** 2 for own in self.factors)
        for _ in range(_MOST_STEPS):
            eta = self.eta + factor.design.values(shift)[:, 0]
            here = mean(eta)
            force = self.weights * (at_mode - here)
            moments = [self._moments(own, eta, shift[own.columns, 0]) for own in self.factors]
            for own, (means, _, responses) in zip(self.factors, moments, strict=True):
                # The second part leaves it to the solve to move each level to its mean.
                gain = self.weights[own.rows] * (here[own.rows] - responses)
                gain += weights[own.rows] * own.slopes * means[own.codes]
                force[own.rows] += own.trust[own.codes] * gain
            residual = factor.design.adjoint(force[:, None]) - factor.penalised(shift)
            step = solve(residual)
            if (size := np.vdot(step, residual) / self.noise) > last:
                break
            shift += step
            if last < np.inf and size < _SETTLED * information:
                break
            last = size
        gains = ((2 * coef + shift) * factor.penalised(shift))[:, 0] / self.noise
        ratios = np.ones(len(factor.lams))
        for own, (_, variance, responses) in zip(self.factors, moments, strict=True):
            gains[own.columns] += own.trust * own.lams * (variance / self.noise - own.variance)
            means = (coef + shift)[own.columns, 0]
            scores = own.lams * (means**2 + variance) / self.noise - 1
            residuals = self.weights[own.rows] * (self.y[own.rows] - responses)
            rest = eta[own.rows] - own.slopes * means[own.codes]
            number = factor.shares[:, own.columns[:1]].nonzero()[0]
            ratios[number] = own.information_share(scores, residuals, rest)
        return factor.shares @ gains, ratios
