"""Smoothers that are applied by solving G + lam P, and their trace samplers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from mfshrink._arrays import column_products, scale_by
from mfshrink._devices.block import beside
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.diagonals import SignalVariance, signal_variance
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.linalg.cg import Iterate, System, approximate, ratio_or_zero
from mfshrink.linalg.galerkin import Galerkin, bisecting_order
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import ControlVariate, Pencil
from mfshrink.linalg.weighted import WeightedPencil
from mfshrink.operators.base import Symmetric
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Eigenvalues, SpectralForm, TraceRequest


def limit_eigenvalues(pencil: WeightedPencil, lam: float) -> Eigenvalues | None:
    """At either limit of lam the smoother is a projection."""
    if pencil.is_limit(lam):
        return Eigenvalues.of_projection(pencil.limit.dimension)
    if pencil.interpolates(lam):
        return Eigenvalues.of_projection(int(np.count_nonzero(pencil.weights)))
    return None


def _in_shares(control: ControlVariate, lam: float, probes: Array) -> Measure:
    """A pencil's control variate, with the smoother's eigenvalues at lam as its nodes."""
    correction = control.correction(probes)
    return Measure(RIDGE.kept(correction.nodes, lam), correction.weights)


class PencilSmoother(Smoother):
    """(W + lam P)^-1 W by conjugate gradients. At the limits of lam, it is measured exactly."""

    lam: float
    method = "iterative: conjugate gradients"

    def __init__(
        self,
        pencil: WeightedPencil,
        lam: float,
        weights: Array | None,
        rtol: float,
        max_iter: int | None,
    ) -> None:
        super().__init__(pencil.rows, weights)
        self.pencil, self.lam, self.accuracy, self.max_iter = pencil, lam, rtol, max_iter
        self.probe_block, self.device = pencil.block, pencil.device
        self.concurrent = pencil.device is None

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.pencil.nullity

    def solve(self, block: Array, start: Array | None = None) -> Solution:
        pencil, interpolates = self.pencil, self.pencil.interpolates(self.lam)
        if interpolates and pencil.weights.all():
            return Solution(block.copy())
        rhs = scale_by(block, self.weights)
        fitted, report = pencil.solve(rhs, self.lam, self.accuracy, self.max_iter, start)
        if interpolates:
            fitted = np.where(beside(pencil.weights, block)[:, None] > 0, block, fitted)
        return Solution(fitted, report=report)

    def inverse(self, rhs: Array) -> Array:
        """(G + lam P)^-1 rhs."""
        solution, report = self.pencil.solve(rhs, self.lam, self.accuracy, self.max_iter)
        return report.require(solution)

    def apply_adjoint(self, block: Array) -> Array:
        # The solution is of size 1 / lam in the gaps, which the weights then drop.
        pencil = self.pencil
        stiffness = pencil.solvable(self.lam) * min(1.0, pencil.penalty_diagonal.max())
        tighter = np.sqrt(min(1.0, stiffness / pencil.weights.max()))
        rtol = max(self.accuracy * tighter, min(self.accuracy, 1e-12))
        solution, report = pencil.solve(block, self.lam, rtol, self.max_iter)
        return report.require(pencil.gram(solution))

    def eigenvalues(self) -> Eigenvalues | None:
        return limit_eigenvalues(self.pencil, self.lam)

    def exact_diagonal(self) -> Array | None:
        pencil = self.pencil
        if pencil.is_limit(self.lam):
            return pencil.weights * pencil.limit.variance()
        return (pencil.weights > 0).astype(np.float64) if pencil.interpolates(self.lam) else None

    def _whitened(self, block: Array) -> Array:
        """B (G + lam P)^-1 B' without its unit eigenvalues."""
        pencil = self.pencil
        return pencil.matmat(self.inverse(pencil.rmatmat(pencil.penalised_part(block))))

    def spectral_form(self) -> SpectralForm | None:
        return SpectralForm(
            Symmetric(self.shape[0], self._whitened, self.device), None, self.n_unit
        )

    def path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        """A sampler of the traces at several lams."""
        return PencilSampler(self.pencil, lams, request, self.max_iter, self.n_unit)

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        return self.path_sampler(np.array([self.lam]), request)

    def control(self, widening: float) -> Callable[[Array], Measure] | None:
        control = self.pencil.control(self.lam / widening)
        return None if control is None else partial(_in_shares, control, self.lam)

    def nearby_variance(self, options: ProbeOptions) -> tuple[float, Array]:
        """The nearest lam at which the variances can be found, and the variances there."""
        lam = max(self.lam, self.pencil.lam_range[0])
        nearby = PencilSmoother(self.pencil, lam, self.weights, self.accuracy, self.max_iter)
        return lam, signal_variance(nearby, options)

    def variance(self, options: ProbeOptions) -> Array:
        if self.pencil.is_limit(self.lam):
            return self.pencil.limit.variance()
        used, variance = self.nearby_variance(options)
        if used <= self.lam:
            return variance
        # As lam vanishes, only the variances in the gaps still change.
        in_gaps = variance * used / self.lam if self.lam else np.inf
        return np.where(self.pencil.weights > 0, variance, in_gaps)

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        if self.pencil.has_root_at(self.lam):
            return SignalVariance(self, atol, self.weights)
        return super().diagonal_sampler(atol)


class PencilSampler(Sampler):
    """Samples of tr(A) and tr(A^2) at one or more lam > 0: means run over lam, then power.

    A quadratic form converges twice as fast as a solution, so the solves stop early, on a
    tolerance relative to the trace. Solutions at one lam start the solves at the others.
    """

    size: int
    _caches: ClassVar[tuple[str, ...]] = ("_only_system", "_controls")

    def __init__(
        self,
        pencil: Pencil,
        lams: Sequence[float] | Array,
        request: TraceRequest,
        max_iter: int | None,
        n_unit: int,
    ) -> None:
        self.pencil, self.lams, self.request = pencil, np.asarray(lams), request
        self.max_iter, self.n_unit = max_iter, n_unit
        self.size, self.block = pencil.probe_size, pencil.block
        self.concurrent, self.device = pencil.concurrent, pencil.device

    @cached_property
    def method(self) -> str:  # type: ignore[override]
        plain = "smaller space" if self.pencil.probes_penalty else "hutchinson"
        return "control variate" if any(self._controls) else plain

    @cached_property
    def _controls(self) -> list[ControlVariate | None]:
        return [self.pencil.control(lam) for lam in self.lams]

    @cached_property
    def _only_system(self) -> System:
        return self.pencil.system(self.lams[0])

    def prepare(self) -> object:
        return self._controls, len(self.lams) == 1 and self._only_system

    def __call__(self, probes: Probes) -> Moments:
        signs, powers = probes.signs(self.size), self.request.powers
        values, errors = self._forms(signs)
        for index, (lam, control) in enumerate(zip(self.lams, self._controls, strict=True)):
            if control is not None:
                correction = _in_shares(control, lam, signs)
                for row, power in enumerate(powers, start=index * len(powers)):
                    values[row] += correction.integrate(correction.nodes**power)
        return Moments.of(values, errors.mean(axis=1))

    def _forms(self, vectors: Array) -> Array:
        """Samples and their error bounds: shape (2, lams * powers, vectors)."""
        sources, totals = self.pencil.probe_rhs(vectors)
        if len(self.lams) == 1:
            return self._solve(self._only_system, self.lams[0], sources, totals, None)[1]
        projection, results = Galerkin(self.pencil, sources), dict[int, Array]()
        for index in bisecting_order(self.lams):
            lam = self.lams[index]
            system, guess = self.pencil.system(lam), projection.guess(lam) if results else None
            state, results[index] = self._solve(system, lam, sources, totals, guess)
            if state.steps:
                projection = projection.extended(lam, state.solution)
        return np.concatenate([results[index] for index in sorted(results)], axis=1)

    def _solve(
        self, system: System, lam: float, sources: Array, totals: Array, guess: Array | None
    ) -> tuple[Iterate, Array]:
        def goal(state: Iterate) -> Array:
            values, errors = self._read(state, lam, totals, final=False)
            # Until the error is small, the value itself is not to be trusted.
            least = np.maximum(values - errors, 0).mean(axis=1, keepdims=True)
            allowed = np.broadcast_to(self.request.bias_allowed(least), errors.shape)
            return ratio_or_zero(errors, allowed).max(axis=0)

        state = approximate(system, sources, goal, max_iter=self.max_iter, start=guess)
        return state, self._read(state, lam, totals, final=True)

    def _read(self, state: Iterate, lam: float, totals: Array, final: bool) -> Array:
        """Each power's sample and error. The second power is only rough until `final`."""
        shortfall = state.energy_bound if state.is_bounded else state.energy_error
        if lam >= 0 and not state.is_bounded:
            shortfall = np.maximum(shortfall, state.residual_square / self.pencil.hold(lam))
        if self.pencil.probes_penalty:
            first, shortfall = totals - lam * state.form, abs(lam) * shortfall
        else:
            first = state.form
        rows = {1: (first, shortfall)}
        if 2 in self.request.powers:
            x = state.solution
            if self.pencil.probes_penalty:
                # |z - lam x|^2. For the other kind of source, |Bx|^2.
                cross = column_products(state.rhs, x) if final else state.form
                own = column_products(x, self.pencil.penalty(x)) if final else state.solution_square
                second = totals - 2 * lam * cross + lam**2 * own
            else:
                second = column_products(x, self.pencil.gram(x)) if final else first / 2
            second = np.maximum(second, 0) if final else np.clip(second, 0, np.maximum(first, 0))
            rows[2] = (second, 2 * np.sqrt(np.maximum(second, 1e-300) * shortfall) + shortfall)
        values, errors = zip(*(rows[power] for power in self.request.powers), strict=True)
        return np.array([np.array(values) + self.n_unit, errors])
