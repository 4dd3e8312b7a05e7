"""Probes of H, where its inverse is not known: for degrees of freedom, and for variances."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import column_products, quotient, scale_by
from mfshrink._devices.block import beside, to_host
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array
from mfshrink.errors import RouteLimit
from mfshrink.probing.diagonal import SquareMoments
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import Probes
from mfshrink.structures.additive.design import Readout
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.primal import PrimalFactor


def rough_df(factor: Factor) -> Array:
    """Each coordinate's filter factor, were the columns orthogonal."""
    own = factor.system.residual_diagonal * factor.live
    return quotient(own, own + factor.shifts) * (factor.shifts > 0)


class _FactorSampler(Sampler):
    def __init__(self, factor: Factor) -> None:
        self.factor, self.device = factor, factor.device
        blocks = factor.design.blocks
        is_shared = all(block.penalty is None or block.penalty.concurrent for block in blocks)
        self.concurrent = factor.design.columns.concurrent and is_shared


class InfluenceSampler(_FactorSampler):
    """The df that each penalty governs, from the diagonal of F = H^-1 G.

    A probe u gives ``(F u) / u``. The control variate is the same with the known part of the
    preconditioner in place of H^-1, and only the difference is solved for, to a squared error of
    `allowed`. A sum of df is then out by at most the root of `allowed` times that sum.
    """

    method = "control variate"
    factor: PrimalFactor

    def __init__(
        self, factor: Factor, allowed: float, read: Any = None, offsets: Any = 0.0
    ) -> None:
        super().__init__(factor)
        self.allowed, self.read, self.offsets = allowed, read, offsets
        self.known = factor.known_df()

    @cached_property
    def _sizes(self) -> Array:
        """Of a probe's entries: 1 / root(S) makes F symmetric.

        Coordinates that are nearly shrunk away are probed harder, in proportion. The noise that the
        others add to their df then falls with that df, and a zero variance can be told.
        """
        factor, spectra = self.factor, self.factor.design.spectra
        q, patterns = rough_df(factor), spectra.sign().T @ np.arange(1.0, spectra.shape[0] + 1) ** 2
        patterns = patterns.astype(np.intp)
        typical = quotient(np.bincount(patterns, q**2), np.bincount(patterns, q))[patterns]
        return np.sqrt(quotient(1, factor.shifts * np.where(typical > 0, typical, 1)))

    def images(self, probes: Array) -> tuple[Array, Array]:
        """The control variate's image of each probe, and what F's exceeds it by."""
        factor, rest = self.factor, self.factor.system.iterated
        left = factor.known_inverse(factor.penalised(probes))
        left[rest] = probes[rest]
        control = probes - left
        residual = factor.system.gram(left) - factor.penalised(control)
        return control, factor.roughly(
            residual, lambda state: np.full(len(state.rho), self.allowed)
        )

    def draw(self, probes: Probes) -> tuple[Array, Array]:
        """Probes, and the factors that read a diagonal off their images."""
        signs = probes.signs(self.factor.design.size)
        vectors = scale_by(signs, self._sizes)
        for block, _ in self.factor.coupled:
            vectors[block.span] = block.rotation(vectors[block.span])  # type: ignore[misc]
        return vectors, scale_by(signs, quotient(1, beside(self._sizes, signs)))

    def _by_lam(self, block: Array) -> Array:
        return to_host(sparse_beside(self.factor.shares, block) @ block)

    def samples(self, probes: Probes) -> Array:
        vectors, reading = self.draw(probes)
        return self.known[:, None] + self._by_lam(reading * self.images(vectors)[1])

    def __call__(self, probes: Probes) -> Moments:
        samples = self.samples(probes)
        samples = samples if self.read is None else self.read @ samples
        # Solver error is largely independent of the probe, so its bound is far from reached.
        bias = 0.25 * np.sqrt(self.allowed * np.abs(samples.mean(axis=1)))
        return Moments.of(samples + np.reshape(self.offsets, (-1, 1)), bias)


class DrawSampler(InfluenceSampler):
    """The same from fits to data drawn from the model, for a design with more columns than rows.

    A penalty's mean size is then its df (Garcia-Cortes and others 1992). Dividing by the draw's
    own variance leaves that unbiased, and makes the noise in n - df fall with it, as REML needs.
    """

    method = "hutchinson"

    def samples(self, probes: Probes) -> Array:
        factor, system, design = self.factor, self.factor.system, self.factor.design
        effects = scale_by(probes.normals(design.size, 1), np.sqrt(quotient(1, factor.shifts)))
        data = scale_by(design.values(effects), system.root_weights)
        noise = probes.normals(design.columns.shape[0])
        data += noise if system.weights is None else scale_by(noise, np.sign(system.weights))
        # An error that only S holds moves df between the terms, the more so as S is fainter.
        q, allowed = rough_df(factor), self.allowed
        if q.any() and not factor.slowest_of_rows:
            allowed *= max(1 - np.median(q[q > 0]), 1e-6)
        rhs = design.adjoint(scale_by(data, system.root_weights))
        coef = factor.roughly(rhs, lambda state: np.full(len(state.rho), allowed), of_rows=True)
        data -= scale_by(design.values(coef), system.root_weights)
        penalties = self._by_lam(coef * factor.penalised(coef))
        whole = penalties.sum(axis=0) + column_products(data, data)
        return penalties * (system.n_observed - system.nullity) / whole


def df_sampler(factor: Factor, allowed: float, *reading: Any) -> InfluenceSampler:
    """Probes of the coefficients, unless those of factors and matrices outnumber the rows."""
    system, plain = factor.system, (b.columns for b in factor.design.blocks if b.rotation is None)
    count = sum(np.count_nonzero(system.residual_diagonal[columns]) for columns in plain)
    can_draw = count > system.n_observed and not factor.coupled
    return (DrawSampler if can_draw else InfluenceSampler)(factor, allowed, *reading)


class TraceSampler(InfluenceSampler):
    """tr A, and tr A^2 as that less ``tr(F - F^2)``, for diagonal penalties."""

    def __init__(self, factor: Factor, allowed: float, powers: tuple[int, ...]) -> None:
        super().__init__(factor, allowed)
        self.powers, self._sizes = powers, np.sqrt(quotient(1, factor.shifts))

    def __call__(self, probes: Probes) -> Moments:
        vectors, reading = self.draw(probes)
        control, excess = self.images(vectors)
        first = self.factor.system.nullity + self.known.sum() + column_products(reading, excess)
        image = control + excess
        second = first - column_products(image, self.factor.penalised(vectors - image))
        samples = np.array([(first, second)[power - 1] for power in self.powers])
        return Moments.of(samples, 0.25 * np.sqrt(self.allowed * abs(first.mean())))


class ExpressionSampler(InfluenceSampler):
    """The diagonal of F itself."""

    method = "hutchinson"

    def __call__(self, probes: Probes) -> Moments:
        vectors, reading = self.draw(probes)
        samples = reading * np.add(*self.images(vectors))
        return Moments.of(samples + beside(self.factor.system.is_free, samples)[:, None])


class VarianceSampler(_FactorSampler):
    """Squares of a readout of draws whose covariance is H^-1 (Papandreou and Yuille 2010)."""

    method = "posterior draws"

    def __init__(
        self, factor: Factor, readout: Readout, rtol: float, weights: Array | None = None
    ) -> None:
        super().__init__(factor)
        self.readout, self.rtol, self.weights = readout, rtol, weights
        if not all(block.penalty.root_rows for block, _ in factor.coupled):
            raise RouteLimit(
                "standard errors need a large block's penalty as a sparse matrix: a Laplacian, or "
                "one with a narrow band"
            )

    def __call__(self, probes: Probes) -> Moments:
        factor, design = self.factor, self.factor.design
        noise = probes.signs(design.columns.shape[0])
        rhs = scale_by(probes.signs(design.size, 1), np.sqrt(beside(factor.shifts, noise)))
        for stream, (block, lam) in enumerate(factor.coupled, 2):
            signs = probes.signs(block.penalty.root_rows, stream)
            rhs[block.span] = np.sqrt(lam) * block.penalty.root_adjoint(signs)
        rhs += design.adjoint(scale_by(noise, factor.system.root_weights))
        # The error allowed is that of one coordinate, which a readout could single out.
        allowed = self.rtol**2 * np.sqrt(np.count_nonzero(factor.live))
        draws = factor.roughly(rhs, lambda state: np.full(len(state.rho), allowed))
        squares = scale_by(self.readout(draws) ** 2, self.weights)
        return SquareMoments(**vars(Moments.of(squares)))
