"""The smoother of an additive model, at one set of lams."""

from functools import cached_property, partial

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._devices.block import beside, moved_like, to_host
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import Symmetric, whitening
from mfshrink.probing.diagonal import VARIANCE_BIAS, rms_within, variances_resolved
from mfshrink.probing.loop import Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import SpectralForm, TraceRequest
from mfshrink.structures.additive.design import Readout
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.samplers import (
    ExpressionSampler,
    TraceSampler,
    VarianceSampler,
    rough_df,
)
from mfshrink.structures.additive.system import Response


def posterior_variance(factor: Factor, readout: Readout, options: ProbeOptions) -> Array:
    """The diagonal of ``R inv(H) R'``: exact, or else with standard errors good to about 6%."""
    if factor.is_exact:
        return factor.exact_variance(readout)
    sampler = VarianceSampler(factor, readout, VARIANCE_BIAS)
    return estimate_mean(sampler, options, variances_resolved).value


def solution_of(response: Response, y: Array, coordinates: Array, report: SolveReport) -> Solution:
    """The fitted values are where y is, and the coefficients on the host."""
    intercept, coef = response.system.design.coefficients(to_host(coordinates))
    fitted = moved_like(response.fitted(coordinates), y)
    return Solution(fitted, coef, intercept + response.level, report)


class AdditiveSmoother(Smoother):
    """``X inv(X'WX + S) X'W``. Its `lam` has an entry for each penalty."""

    def __init__(self, factor: Factor, rtol: float) -> None:
        system = factor.system
        super().__init__(system.design.columns.shape[0], system.weights)
        self.factor, self.lam, self.n_unit = (
            factor,
            tuple(factor.lams.tolist()) or 0.0,
            system.nullity,
        )
        self.accuracy, self.device = rtol * (not factor.is_exact), factor.device
        self.concurrent = factor.design.columns.concurrent

    def _solved(self, rhs: Array) -> Array:
        solution, report = self.factor.solve(rhs, self.accuracy)
        return report.require(solution)

    def solve(self, block: Array) -> Solution:
        response = Response(self.factor.system, block)
        return solution_of(response, block, *self.factor.fit(response, self.accuracy))

    def smoothed(self, block: Array) -> Solution:
        response = Response(self.factor.system, block)
        coordinates, report = self.factor.fit(response, self.accuracy)
        return Solution(moved_like(response.fitted(coordinates), block), report=report)

    def apply_adjoint(self, block: Array) -> Array:
        design = self.factor.design
        return scale_by(design.values(self._solved(design.adjoint(block))), self.weights)

    def variance(self, options: ProbeOptions) -> Array:
        return posterior_variance(self.factor, self.factor.design.of_fitted(), options)

    def exact_trace(self, power: int) -> float | None:
        if not self.factor.shifts.any():
            return float(self.n_unit)
        return self._df if power == 1 and self.factor.is_exact else None

    @cached_property
    def _df(self) -> float:
        return float(self.n_unit + self.factor.known_df().sum())

    def exact_diagonal(self) -> Array | None:
        if not self.factor.is_exact:
            return None
        variance = self.variance(ProbeOptions())
        return variance if self.weights is None else variance * self.weights

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        if not all(block.penalty.root_rows for block, _ in self.factor.coupled):
            return super().diagonal_sampler(atol)
        return VarianceSampler(self.factor, self.factor.design.of_fitted(), atol, self.weights)

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        if self.factor.is_exact or (self.factor.coupled and request.powers != (1,)):
            return None
        df = self.n_unit + min(float(rough_df(self.factor).sum()), self.shape[0])
        allowed = request.bias_allowed(np.full(len(request.powers), df)).min() ** 2 / max(df, 1)
        return TraceSampler(self.factor, max(allowed, 1e-12), request.powers)

    def spectral_form(self) -> SpectralForm | None:
        """``I - S^(1/2) inv(H) S^(1/2)`` over the penalised coordinates, if they are the fewer."""
        penalised = np.flatnonzero(self.factor.shifts)
        if self.factor.coupled or not 0 < len(penalised) < self.shape[0]:
            whitened = whitening(self.apply, self.factor.system.root_weights)
            return SpectralForm(Symmetric(self.shape[0], whitened, self.device))
        return SpectralForm(
            Symmetric(len(penalised), partial(self._on, penalised), self.device), None, self.n_unit
        )

    def _on(self, penalised: Array, block: Array) -> Array:
        roots = np.sqrt(beside(self.factor.shifts, block)[penalised])
        whole = np.zeros_like(block, shape=(len(self.factor.live), block.shape[1]))
        whole[penalised] = scale_by(block, 1 / roots)
        return scale_by(self.factor.filtered(whole, self.accuracy)[penalised], roots)

    def expression(self, atol: float, options: ProbeOptions, n_probes: int | None) -> Estimate:
        """The diagonal of H^-1 G for each coefficient, or for each mode of a spline."""
        factor, design = self.factor, self.factor.design
        places = design.predictor_coordinates
        if factor.is_exact:
            variances = factor.exact_variance(Readout(lambda block: block, np.asarray, self.device))
            return Estimate.exact(((1 - factor.shifts * variances) * factor.live)[places])
        sampler = ExpressionSampler(factor, (atol / 5) ** 2 * np.sqrt(len(places)))
        return estimate_mean(sampler, options, rms_within(atol), n_probes=n_probes)[places]
