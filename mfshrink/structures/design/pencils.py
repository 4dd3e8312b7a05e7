"""Ridge at scale: D'D + lam I over the coefficients, or DD' + lam I over the rows."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._arrays import column_products, least_positive, quotient, scale_by
from mfshrink._types import Array, BlockMap
from mfshrink.engines.smoothers.filters import Filter, transition
from mfshrink.errors import RouteLimit
from mfshrink.linalg.cg import (
    Goal,
    Iterate,
    Jacobi,
    NotPositiveDefinite,
    System,
    ratio_or_zero,
    relative_error,
    solve,
    solve_within,
)
from mfshrink.linalg.matrix_function import Functions, function_times
from mfshrink.linalg.pencil import SHORTEST_DIRECTION, Pencil
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.operators.design import FAR_FROM_ZERO, Design
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.design.formed import Cholesky, steps_before_forming
from mfshrink.structures.design.gauss_seidel import BlockGaussSeidel
from mfshrink.structures.design.scales import BADLY_SCALED, EVEN, ColumnScales

_SINGULAR_SHIFT = 1e-5  # of the diagonal, added to a preconditioner near lam = 0
_DEFINITE_SHIFT = 1e-10  # the least such share that keeps a collinear Gram matrix definite
_WHOLE_MARGIN = 1e-2  # for combinations of several such columns, which can be shorter
_TRUSTED = 1e-3  # the most error of a Cholesky factor that shows the Gram matrix to be regular


def _with_squares(sources: Array) -> tuple[Array, Array]:
    return sources, column_products(sources, sources)


class GramPencil(Pencil):
    """D'D + lam I, probed through the identity. `centre` is the projection that centres data."""

    probes_penalty = True
    nullity = 0

    _last: tuple[float, System] | None = None
    _caches = ("_last", "_heavy_block")

    def __init__(self, design: Design, squares: Array, centre: BlockMap, forms: bool) -> None:
        self.design, self.squared_norms, self.centre = design, squares, centre
        self.is_formed = forms and design.shape[1] <= design.shape[0]
        self.size, self.block = design.shape[1], min(design.matrix.block, 16)
        self.concurrent, self.device = design.matrix.concurrent, design.device
        self.scales = ColumnScales(squares)
        middle = self.scales.median
        self.typical_lam = 10 * middle
        self._lightest = max(self.scales.least, 1e-12 * middle)
        least = min(1e-8 * middle, 1e-4 * self._lightest)
        self.lam_range = (least, 1e6 * max(middle, squares.sum()))
        if self.scales.spread() > BADLY_SCALED:
            self.metric = squares + self._lightest

    @property
    def floor_lam(self) -> float:
        return SHORTEST_DIRECTION * self._lightest

    def matmat(self, coef: Array) -> Array:
        return self.design.apply(coef)

    def rmatmat(self, whitened: Array) -> Array:
        return self.design.apply_adjoint(whitened)

    def gram(self, coef: Array) -> Array:
        return self.design.formed_gram @ coef if self.is_formed else self.design.gram(coef)

    def accurate_gram(self, coef: Array) -> Array:
        return self.design.gram(coef)

    @property
    def _shortest(self) -> float:
        """The least eigenvalue to allow for once the columns are scaled, or 0 if none is known."""
        return SHORTEST_DIRECTION

    def hidden_error(self, state: Iterate, lam: float) -> Array:
        proven, least = super().hidden_error(state, lam), self._shortest
        return np.minimum(proven, state.energy_above(least)) if least else proven

    def rough_system(self, lam: float) -> System:
        if self.in_range(lam):
            return self.system(lam)
        system = self._unformed_system(lam, _DEFINITE_SHIFT)
        shifts = np.maximum(self._shifts(lam), _DEFINITE_SHIFT * self.squared_norms)
        return self._factored(system, shifts, np.inf)

    def _factored(self, system: System, shifts: Array, error: float) -> System:
        """The system with a Cholesky factor as its preconditioner, if one has less `error`."""
        if not self.is_formed:
            return system
        inverse = Cholesky(self.design, shifts, FAR_FROM_ZERO)
        return replace(system, precondition=inverse) if inverse.error < error else system

    @abstractmethod
    def _shifts(self, lam: float) -> Array:
        """What lam adds to the diagonal."""

    @abstractmethod
    def _unformed_system(self, lam: float, least_shift: float = _SINGULAR_SHIFT) -> System:
        """The system, with a preconditioner that needs no Gram matrix."""

    def system(self, lam: float) -> System:
        if (last := self._last) is None or last[0] != lam:
            system = self._unformed_system(lam)
            if 0 <= lam < np.inf:
                error = np.inf if self.in_range(lam) else _TRUSTED
                system = self._factored(system, self._shifts(lam), error)
            self._last = last = lam, system
        return last[1]

    def iterate(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """As `solve`, by CG alone, for a lam in `lam_range`."""
        system, error = self._unformed_system(lam), self._error(lam)
        return solve(system, rhs, rtol=rtol, max_iter=max_iter, start=start, error=error)

    def solve_if_easy(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None
    ) -> tuple[Array, SolveReport] | None:
        """The solution, if CG will reach it sooner than the Gram matrix could be formed."""
        budget = steps_before_forming(self.design, rhs.shape[1])
        if not (budget and self.in_range(lam)):
            return None
        system, error = self._unformed_system(lam), self._error(lam)
        return solve_within(system, rhs, min(budget, max_iter or np.inf), rtol, error)

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        if (
            self.is_formed
            and start is None
            and (easy := self.solve_if_easy(rhs, lam, rtol, max_iter))
        ):
            return easy
        system, error = self.system(lam), self._error(lam)
        if isinstance(inverse := system.precondition, Cholesky) and inverse.error <= rtol:
            return inverse(rhs), SolveReport(0, inverse.error)
        return solve(system, rhs, rtol=rtol, max_iter=max_iter, start=start, error=error)

    def penalty(self, coef: Array) -> Array:
        return coef

    def penalised_part(self, whitened: Array) -> Array:
        return self.centre(whitened)

    def _threads(self) -> AbstractContextManager[Any]:
        return serial_blas if self.concurrent else nullcontext()

    def _system(self, product: BlockMap, precondition: BlockMap, floor: float) -> System:
        design = self.design
        where = self._threads(), design.device, design.rounding
        return System(product, precondition, floor, design.matrix.block, *where)

    def _error(self, lam: float) -> Goal:
        """The relative error of the coefficients."""
        return relative_error

    def hold(self, lam: float) -> float:
        return max(lam, self.floor_lam)

    def is_even(self, lam: float) -> bool:
        """Whether a preconditioner would do little at this lam."""
        return bool(self.squared_norms.any()) and self.scales.spread(lam) <= EVEN

    def filtered(
        self, shrink: Filter, lams: Array, rhs: Array, rtol: float, max_iter: int | None
    ) -> tuple[Array, SolveReport]:
        """``kept / mu`` of the Gram matrix times rhs, at each lam: (lams, size, columns).

        One Lanczos run serves them all. It allows no preconditioner.
        """
        # In units of the trace, which is above every eigenvalue, nothing overflows.
        unit, column = float(self.squared_norms.sum()), lams[:, None]
        low, high = transition(shrink, 1e-3)
        least = min(low * column.min() / unit, 0.1)
        wide = np.geomspace(least, 1, int(-8 * np.log10(least)))
        close = np.unique(column)[[0, -1], None] * np.geomspace(low, high, 24) / unit
        functions = Functions(
            lambda mu: shrink.gain(mu, column / unit),
            np.concatenate([[0], wide, close[close < 1]]),
            (0.5, 1.0) if self.is_dual else (0.0, 0.5),  # of coefficients and fitted values
        )
        with self._threads():
            solutions, report = function_times(
                lambda block: self.gram(block) / unit, rhs, functions, rtol, max_iter, self.device
            )
        return solutions / unit, report

    def require_definite(self, lam: float, max_iter: int | None) -> None:
        """Refuse a negative lam past the smallest eigenvalue, which a random solve runs into."""
        try:
            noise = np.random.default_rng(0).standard_normal((self.size, 1))
            solve(self.system(lam), noise, rtol=1e-6, max_iter=max_iter)[1].require(None)
        except NotPositiveDefinite:
            raise RouteLimit(
                f"lam={lam:g} is too negative for a design of this size: it must lie above minus "
                "the smallest eigenvalue of the smaller Gram matrix, which is 0 if X is collinear"
            ) from None


class PrimalPencil(GramPencil):
    """Over the coefficients. `penalised` marks, by 1 and 0, those that lam applies to."""

    def __init__(
        self,
        design: Design,
        squares: Array,
        uncentred_norms: Array,
        centre: BlockMap,
        penalised: Array | None = None,
        preconditioner: Callable[[float], BlockMap] | None = None,
        forms: bool = False,
    ) -> None:
        super().__init__(design, squares, centre, forms)
        self.rows, self.uncentred_norms = design.shape[0], uncentred_norms
        self.penalised, self.preconditioner = penalised, preconditioner
        self.is_formed &= preconditioner is None
        self.solves_at_zero = penalised is None
        self.nullity = 0 if penalised is None else int(np.count_nonzero(penalised == 0))

    @cached_property
    def _heavy_block(self) -> BlockGaussSeidel | None:
        return BlockGaussSeidel.if_worthwhile(self.design, self.uncentred_norms)

    def follow(self, earlier: "PrimalPencil") -> None:
        """Keep the preconditioner of the same design under other weights, while they are alike."""
        if "_heavy_block" in vars(earlier):
            block = earlier._heavy_block
            scales: Any = earlier.design.column_scale, self.design.column_scale
            if block is None or (np.array_equal(*scales) and block.suits(self.design.weights)):
                self._heavy_block = block

    def penalty(self, coef: Array) -> Array:
        return scale_by(coef, self.penalised)

    def is_even(self, lam: float) -> bool:
        is_plain = self.penalised is None and self.preconditioner is None
        return is_plain and super().is_even(lam) and self._heavy_block is None

    def probe_rhs(self, probes: Array) -> tuple[Array, Array]:
        if not self.probes_penalty:
            return super().probe_rhs(probes)
        return _with_squares(self.penalty(probes))

    def _shifts(self, lam: float) -> Array:
        shifts = np.where(self.squared_norms > 0, lam, abs(lam))  # an empty column is no obstacle
        return shifts if self.penalised is None else shifts * self.penalised

    @cached_property
    def _shortest(self) -> float:  # type: ignore[override]
        if self.preconditioner is not None:
            return 0.0
        # Columns of whole numbers, such as one-hot codes, differ by at least 1 in some row.
        design = self.design
        if not design.matrix.holds_whole_numbers:
            return SHORTEST_DIRECTION
        scale = 1.0 if design.column_scale is None else design.column_scale
        largest = np.max(quotient(self.uncentred_norms, np.square(scale) * np.ones(self.size)))
        weight = 1.0 if design.weights is None else least_positive(design.weights)
        return max(SHORTEST_DIRECTION, _WHOLE_MARGIN * weight / max(largest, weight))

    def _unformed_system(self, lam: float, least_shift: float = _SINGULAR_SHIFT) -> System:
        shifts = self._shifts(lam)
        with self._threads():
            if self.preconditioner is not None:
                precondition = self.preconditioner(lam)
            elif 0 <= lam < self.squared_norms.max() and self._heavy_block is not None:
                # Near lam = 0, a collinear block would magnify the rounding in its null space.
                least = 0 if self.in_range(lam) else least_shift * self.squared_norms
                precondition = self._heavy_block.at(np.maximum(shifts, least))
            else:
                precondition = Jacobi(self.squared_norms + shifts)
        floor = lam if self.in_range(lam) and self.penalised is None else 0.0
        product = partial(self.design.gram, shifts=shifts)
        return self._system(product, precondition, floor)

    def _error(self, lam: float) -> Goal:
        if self.penalised is None or not self.in_range(lam):
            return relative_error

        def error(state: Iterate) -> Array:
            # Ritz values are slow to find the directions that only lam holds.
            hidden = np.sqrt(ratio_or_zero(state.residual_square / lam**2, state.solution_square))
            return np.maximum(relative_error(state), hidden)

        return error

    @cached_property
    def has_full_rank(self) -> bool:
        """Whether a random coefficient vector can be recovered from its fitted values."""
        live = self.squared_norms > 0
        if np.count_nonzero(live) > self.rows:
            return False
        noise = np.random.default_rng(0).standard_normal((self.size, 1))
        lengths = np.sqrt(self.squared_norms)
        coef = scale_by(noise, ratio_or_zero(live, lengths))
        try:
            found, _ = solve(self.system(0.0), self.gram(coef), rtol=1e-7)
        except NotPositiveDefinite:  # the iteration ran into the null space
            return False
        return bool(np.linalg.norm(scale_by(found - coef, lengths)) < 1e-5 * np.sqrt(live.sum()))

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        if not (is_ridgeless := 0 <= lam < self.lam_range[0]) or self.has_full_rank:
            # A start errs along short directions, which the few steps that it needs cannot see.
            coef, report = super().solve(rhs, lam, rtol, max_iter, None if is_ridgeless else start)
            if report.converged and is_ridgeless and self.metric is not None:
                # So small a lam proves nothing, and such columns hide short directions.
                coef = coef + self._overlooked(coef, rhs, lam, rtol, report)[0]
            # With badly scaled columns, an iteration without a preconditioner would do worse.
            if report.reason != StopReason.STALLED or lam < 0 or self.metric is not None:
                return coef, report
        # So small a lam cannot hold the null space of X at zero. Without a preconditioner the
        # iteration never leaves the row space, and finds the solution of least norm.
        if self.penalised is not None:
            raise RouteLimit(
                f"lam={lam:g} is too small for a large collinear design with unpenalised columns"
            )
        # Its first Ritz values see the heaviest columns alone, so it is told of the lightest.
        nothing = Jacobi(np.ones(self.size), self._lightest)
        plain = replace(self._unformed_system(lam), precondition=nothing, floor=0.0)
        coef, report = solve(plain, rhs, rtol=rtol, max_iter=max_iter)
        if report.converged and (error := self._overlooked(coef, rhs, lam, rtol, report)[1]) > rtol:
            return coef, SolveReport(report.iterations, error, StopReason.STALLED)
        return coef, report

    def _overlooked(
        self, coef: Array, rhs: Array, lam: float, rtol: float, report: SolveReport
    ) -> tuple[Array, float]:
        """What a second, preconditioned run finds in the residual, and its relative energy norm."""
        system, lam = self.rough_system(lam), max(lam, self.floor_lam)
        allowed = rtol**2 * column_products(coef, rhs)

        def goal(state: Iterate) -> Array:
            return ratio_or_zero(self.hidden_error(state, lam), allowed)

        with system.context:
            state = Iterate(system, rhs - system.apply(coef), None)
            with suppress(NotPositiveDefinite):  # it ran into the null space
                state.run(goal, max(report.iterations, 100))
        return state.solution, rtol * float(np.sqrt(ratio_or_zero(state.form, allowed).max()))


class DualPencil(GramPencil):
    """Over the rows: `design` is D', and the solution is the residual divided by lam.

    `total` is the design's sum of squares.
    """

    is_dual = True

    def __init__(self, design: Design, total: float, centre: BlockMap, forms: bool) -> None:
        assert design.left is not None
        means = design.left if design.weights is None else design.left * design.weights
        squares = design.matrix.moments(design.weights)[1] + np.einsum("i,i", means, design.left)
        squares -= 2 * design.matrix.adjoint_product(means[:, None])[:, 0]
        scale = 1 if design.column_scale is None else design.column_scale**2
        squares = scale * np.maximum(squares, 0)
        if not design.matrix.is_stored:  # centring can take more than a sketch has found
            squares[(squares == 0) & (scale > 0)] = total / len(squares)
        super().__init__(design, squares, centre, forms)
        self.rows = self.size

    def probe_rhs(self, probes: Array) -> tuple[Array, Array]:
        return _with_squares(self.centre(probes))

    def _shifts(self, lam: float) -> Array:
        return np.full(self.size, lam)

    def _unformed_system(self, lam: float, least_shift: float = _SINGULAR_SHIFT) -> System:
        shifts = self._shifts(lam)
        level = 0.0 if self.in_range(lam) else self.typical_lam / 10 - min(lam, 0)

        def product(block: Array) -> Array:
            image = self.design.gram(block, shifts)
            # Centring and zero weights leave null vectors that no solution needs. Lift them.
            return image + level * (block - self.centre(block)) if level else image

        diagonal = np.where(self.squared_norms > 0, self.squared_norms, level) + lam
        return self._system(product, Jacobi(diagonal), max(lam, 0.0))

    def _error(self, lam: float) -> Goal:
        def error(state: Iterate) -> Array:
            # The coefficients are D'x, and their error is at most |r| / (2 sqrt(lam)).
            square = state.residual_square / (4 * lam) if lam > 0 else 10 * state.energy_error
            return np.sqrt(ratio_or_zero(square, state.form - lam * state.solution_square))

        return error

    def coefficients(self, solution: Array) -> Array:
        """The coefficients that a solution stands for."""
        return self.design.apply(solution)
