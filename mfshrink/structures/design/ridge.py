"""The ridge smoother of a design that is too large to decompose."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import scale_by, zeros_like
from mfshrink._types import Array
from mfshrink.engines.description import replaced
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.smoothers.pencil import PencilSampler
from mfshrink.errors import RouteLimit
from mfshrink.linalg.cg import DEFAULT_MAX_ITER
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import Symmetric
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import Probes
from mfshrink.probing.routes import Eigenvalues, SpectralForm, TraceRequest
from mfshrink.structures.design.decomposed import DecomposedSmoother, intercept_leverage
from mfshrink.structures.design.direct_cost import products_to_decompose
from mfshrink.structures.design.pencils import GramPencil, PrimalPencil
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.samplers import RidgeLeverage, has_root
from mfshrink.structures.design.smoother import RegressionSmoother

_FEWEST_STEPS = 10

_PARTLY_KEPT = 0.01  # the norm of q (1 - q), over the eigenvalues q, that counts for nothing


class IteratedSmoother(RegressionSmoother):
    """A smoother of a large regression, which can hand over to its decomposition.

    Each product is an iteration of at most `max_iter` steps, if the user has set a limit.
    """

    max_iter: int | None

    @property
    def _may_hand_over(self) -> bool:
        return self.max_iter is None and self.regression.method == "auto"

    def _matmat(self, block: Any) -> Array:
        return by_quicker_route(lambda A: RegressionSmoother._matmat(A, block), self)

    def _rmatmat(self, block: Any) -> Array:
        return by_quicker_route(lambda A: RegressionSmoother._rmatmat(A, block), self)

    def directly(self) -> DecomposedSmoother | None:
        rescue = self.regression.rescue if self._may_hand_over else None
        return None if rescue is None else DecomposedSmoother(rescue, self.filter, self.lam)

    def hurried(self, n_products: int) -> "IteratedSmoother | None":
        steps = int(products_to_decompose(self.regression) / (2 * n_products))
        if not self._may_hand_over or steps >= DEFAULT_MAX_ITER:
            return self
        return None if steps < _FEWEST_STEPS else replaced(self, max_iter=steps)


class RidgeSmoother(IteratedSmoother):
    """Each product is one preconditioned solve of `pencil` at `solved_lam`."""

    def __init__(
        self, regression: Regression, lam: float, rtol: float, max_iter: int | None
    ) -> None:
        super().__init__(regression, RIDGE, lam)
        self.accuracy, self.max_iter = rtol, max_iter
        self.pencil = pencil = regression.pencil_at(lam)
        self.is_ridgeless = 0 <= lam < pencil.lam_range[0]
        if self.is_ridgeless:  # only the primal system is sure to be consistent
            self.pencil = regression.primal
        self.n_unit = regression.intercept + self.pencil.nullity
        self.solved_lam = lam if lam < np.inf else pencil.lam_range[1]
        if lam < 0:
            if not isinstance(pencil, GramPencil):
                raise RouteLimit("lam must not be negative with a general penalty at this size")
            pencil.require_definite(lam, max_iter)

    @property
    def _keeps_nothing(self) -> bool:
        return self.lam == np.inf and self.regression.penalty is None

    @property
    def _has_full_rank(self) -> bool:
        return isinstance(self.pencil, PrimalPencil) and self.pencil.has_full_rank

    @cached_property
    def decomposed(self) -> DecomposedSmoother | None:
        """The same smoother on the exact route, where CG could have no preconditioner."""
        regression, pencil = self.regression, self.pencil
        if not self.is_ridgeless or (exact := regression.for_hard_jobs) is regression:
            return None
        if isinstance(pencil, PrimalPencil) and (pencil.is_even(self.lam) or pencil.has_full_rank):
            return None
        return DecomposedSmoother(exact, RIDGE, self.lam)

    @cached_property
    def is_projection(self) -> bool:
        """Whether lam is as good as 0. Nearly equal columns can put eigenvalues under the range."""
        if not (self.is_ridgeless and self.lam):
            return self.is_ridgeless

        def smoothed(whitened: Array) -> Array:
            standard, report = self.coefficients(whitened)
            return self.regression.design.apply(report.require(standard))

        once = smoothed(self.regression.centre(Probes(0, 0, 2).signs(self.shape[0])))
        return bool(np.linalg.norm(once - smoothed(once)) < _PARTLY_KEPT)

    def eigenvalues(self) -> Eigenvalues | None:
        return None if self.decomposed is None else self.decomposed.eigenvalues()

    def solve_rhs(self, sources: Array, start: Array | None = None) -> tuple[Array, SolveReport]:
        """The pencil's own solutions, from which `Pencil.coefficients` makes coefficients."""
        if self._keeps_nothing:
            return zeros_like(sources), SolveReport()
        return self.pencil.solve(sources, self.solved_lam, self.accuracy, self.max_iter, start)

    def inverse(self, sources: Array) -> Array:
        """As `solve_rhs`, but a missed tolerance raises."""
        solution, report = self.solve_rhs(sources)
        return report.require(solution)

    def coefficients(
        self, whitened: Array, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        if self.decomposed is not None:
            return self.decomposed.coefficients(whitened)
        solution, report = self.solve_rhs(self.pencil.response_rhs(whitened), start)
        return self.pencil.coefficients(solution), report

    def coefficients_adjoint(self, block: Array) -> Array:
        design = self.regression.design
        if self.decomposed is not None:
            return self.decomposed.coefficients_adjoint(block)
        if self.pencil.is_dual:
            return self.inverse(design.apply(block))
        if self.regression.penalty is None and self.is_projection and not self._has_full_rank:
            # The block may lie outside the row space, where the primal system has no solution.
            return design.apply(self.inverse(self.inverse(design.gram(block))))
        if self.regression.has_general_penalty or not 0 < self.lam < np.inf:
            return design.apply(self.inverse(block))
        # A column that lam swamps moves the fit too little for the solve's tolerance to notice.
        # So its own part, block / lam, is taken out first.
        is_swamped = self.regression.squared_norms < self.lam
        is_swamped &= True if self.regression.penalty is None else self.regression.penalty > 0
        own = scale_by(block, is_swamped / self.lam)
        return design.apply(own + self.inverse(scale_by(block, ~is_swamped) - design.gram(own)))

    def exact_trace(self, power: int) -> float | None:
        if self._keeps_nothing:
            return self.n_unit
        if self.lam == 0 and self._has_full_rank:
            return self.regression.intercept + int(np.count_nonzero(self.regression.squared_norms))
        return super().exact_trace(power)

    @cached_property
    def _spectral_pencil(self) -> Pencil:
        """Near lam = 0, probes over the coefficients can be too faint along short directions for a
        solve to notice. The coefficients that fit noise lie mostly there, and so show it.
        """
        pencil = self.pencil
        if not self.is_ridgeless or pencil.nullity or not pencil.probes_penalty:
            return pencil
        noise = self.regression.centre(Probes(0, 0, 1).signs(self.shape[0]))
        coef = self.inverse(pencil.rmatmat(noise))
        lost = np.linalg.norm(coef - self.inverse(pencil.gram(coef)))
        return probed_by_rows(pencil) if lost > _PARTLY_KEPT * np.linalg.norm(coef) else pencil

    def _similar(self, block: Array) -> Array:
        """A symmetric matrix over the pencil's probes, with the smoother's other eigenvalues."""
        pencil = self._spectral_pencil
        if not pencil.probes_penalty:
            return pencil.matmat(self.inverse(pencil.probe_rhs(block)[0]))
        # The first form keeps the digits of small eigenvalues, unless heavy columns drown them.
        if not pencil.nullity and (pencil.metric is None or self.is_ridgeless):
            return self.inverse(pencil.gram(block))
        sources = pencil.probe_rhs(block)[0]
        return sources - self.solved_lam * pencil.penalty(self.inverse(sources))

    def spectral_form(self) -> SpectralForm | None:
        size = self._spectral_pencil.probe_size
        return SpectralForm(Symmetric(size, self._similar, self.device), None, self.n_unit)

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        pencil = probed_by_rows(self.pencil) if self.is_ridgeless else self.pencil
        if pencil is not self.pencil and pencil.nullity:
            return None
        return PencilSampler(pencil, [self.solved_lam], request, self.max_iter, self.n_unit)

    @property
    def has_draws(self) -> bool:
        """Whether one solve gives a draw whose covariance is (G + lam P)^-1."""
        return self.lam > 0 and not self.is_ridgeless and has_root(self.pencil, self.solved_lam)

    def exact_diagonal(self) -> Array | None:
        if self.decomposed is not None:
            return self.decomposed.exact_diagonal()
        return intercept_leverage(self.regression) if self._keeps_nothing else None

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        if self.has_draws:
            return RidgeLeverage(self, atol)
        return super().diagonal_sampler(atol)


def probed_by_rows(pencil: Pencil) -> Pencil:
    """The same pencil with probes that stay in the row space, where lam = 0 is solvable."""
    return replaced(pencil, probes_penalty=False)
