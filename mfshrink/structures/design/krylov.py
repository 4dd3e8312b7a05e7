"""Any smooth filter of a design that is too large to decompose.

There are two routes. Lanczos on the Gram matrix has the cheapest steps, and one run serves every
lam. Lanczos on a ridge smoother takes a few dozen steps, each a preconditioned solve, so it does
not mind uneven columns or a general penalty.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mfshrink._arrays import column_products, contiguous
from mfshrink._devices.block import to_device, to_host
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.filtered import FilterProblem
from mfshrink.engines.problem import Settings
from mfshrink.engines.quadrature_runs import SpectralTransform
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import Filter, Polynomial, transition
from mfshrink.engines.smoothers.function import respond, share_of, sharpened, through_ridge
from mfshrink.estimate import Estimate
from mfshrink.linalg.cg import Iterate, approximate, ratio_or_zero
from mfshrink.linalg.lanczos import gauss_rules
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import BlockOperator
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import Probes
from mfshrink.probing.quadrature import QuadratureSampler
from mfshrink.probing.routes import SpectralForm, TraceRequest
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.pencils import GramPencil
from mfshrink.structures.design.problem import RegressionProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge import IteratedSmoother, RidgeSmoother
from mfshrink.structures.design.scales import FEW_SOLVES_GAIN, MANY_SOLVES_GAIN

_FEW_SOLVES = 4  # so low a degree is cheaper by its own recurrence
_OUTLIER_SHARE = 1e-3  # of their squared norms, that a few heavy columns count for in a long run
_CANCELLED, _MOST_CANCELLED = 0.2, 1e-3  # a filter's coefficients, as a share of ridge's
_TOP_DEGREE = 30

_PRODUCT_RTOL, _HIDDEN = 1e-5, 1e-6  # the second is the share of a proven bound that is believed


class DesignGram(BlockOperator):
    """D'D or DD' for a regression's design D. Those of equal designs compare equal."""

    symmetric = True

    def __init__(self, regression: Regression) -> None:
        self.pencil = regression.pencil
        super().__init__((self.pencil.size,) * 2)
        self.device = self.pencil.device

    def apply(self, block: Array) -> Array:
        return self.pencil.gram(block)

    @property
    def _noise(self) -> Array:
        return Probes(0, 0, 1).generators()[0].standard_normal((self.shape[0], 1))

    @cached_property
    def top(self) -> float:
        """A little over the largest eigenvalue."""
        [(nodes, _)] = gauss_rules(self.apply, to_device(self._noise, self.device), _TOP_DEGREE)
        return 1.05 * float(nodes[-1])

    @cached_property
    def _image(self) -> Array:
        return self.apply(self._noise)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DesignGram) or other.shape != self.shape:
            return False
        return other is self or np.allclose(other._image, self._image, rtol=1e-9, atol=0)

    def __hash__(self) -> int:
        return hash(self.shape)


def _spread(regression: Regression, shrink: Filter, lam: float, outliers: float) -> float:
    """About how much a preconditioner would cut the Gram matrix's condition number at this lam.

    The few heaviest columns count for the share `outliers` of their sums of squares.
    """
    if regression.penalty is not None or regression.preconditioner is not None:
        return np.inf
    cut = lam * transition(shrink, 0.5)[0]
    if not (regression.pencil.in_range(cut) and regression.squared_norms.any()):
        return np.inf
    return regression.scales.spread(cut, outliers)


def gram_serves(regression: Regression, shrink: Filter, lam: float) -> bool:
    """Whether Lanczos on the Gram matrix converges well enough at this lam."""
    return _spread(regression, shrink, lam, _OUTLIER_SHARE) < MANY_SOLVES_GAIN


class KrylovSmoother(IteratedSmoother):
    """Each product is one Lanczos run."""

    def __init__(
        self, regression: Regression, shrink: Filter, lam: float, rtol: float, max_iter: int | None
    ) -> None:
        super().__init__(regression, shrink, lam)
        self.accuracy, self.max_iter = rtol, max_iter
        self._function, self._ratio = through_ridge(shrink)
        self.n_unit = regression.intercept + regression.pencil.nullity

    @cached_property
    def uses_gram(self) -> bool:
        if isinstance(self._function, Polynomial) and self._function.degree <= _FEW_SOLVES:
            return _spread(self.regression, self.filter, self.lam, 1.0) < FEW_SOLVES_GAIN
        return gram_serves(self.regression, self.filter, self.lam)

    @property
    def _is_limit(self) -> bool:
        """Whether the ridge smoother is a projection, which every filter leaves as it is."""
        return self.lam in (0, np.inf)

    @property
    def _ridge(self) -> RidgeSmoother:
        ridge = RidgeSmoother(self.regression, self._ratio * self.lam, self.accuracy, self.max_iter)
        return ridge if self._is_limit else sharpened(ridge, self._function, self.accuracy)

    def _by_gram(self, sources: Array) -> tuple[Array, SolveReport]:
        pencil, lams = self.regression.pencil, np.array([self.lam])
        assert isinstance(pencil, GramPencil)
        solutions, report = pencil.filtered(
            self.filter, lams, sources, self.accuracy, self.max_iter
        )
        return solutions[0], report

    def _response(self, ridge: RidgeSmoother, whitened: Array) -> tuple[Array, SolveReport, Array]:
        """The data to which ridge gives the filter's fit, and the 1-norms of ridge's own fit."""
        reports, lengths = [], []

        def apply(block: Array) -> Array:
            standard, report = ridge.coefficients(self.regression.centre(block))
            reports.append(report)
            lengths.append(to_host(np.abs(standard).sum(axis=0)))
            return self.regression.design.apply(standard)

        if self._is_limit:
            return whitened, SolveReport(), np.zeros(whitened.shape[1])
        response, report = respond(
            self._function, apply, whitened, None, self.accuracy, self.max_iter
        )
        return self.regression.centre(response), SolveReport.worst([report, *reports]), lengths[0]

    def coefficients(self, whitened: Array) -> tuple[Array, SolveReport]:
        pencil = self.regression.pencil
        if self.uses_gram:
            solution, report = self._by_gram(pencil.response_rhs(whitened))
            # Past the longest run worth decomposing, restarted solves can still get there.
            if report.converged or self.max_iter is not None:
                return pencil.coefficients(solution), report
        standard, report, share = self._by_ridge(whitened)
        if report.converged and share < _CANCELLED:
            # The errors are relative to ridge's coefficients, most of which the filter cancelled.
            finer = self.with_accuracy(self.accuracy * max(share, _MOST_CANCELLED))
            if (again := finer._by_ridge(whitened))[1].converged:
                return again[:2]
        return standard, report

    def _by_ridge(self, whitened: Array) -> tuple[Array, SolveReport, float]:
        """The coefficients, and the least ratio of their length to that of ridge's own."""
        ridge = self._ridge
        response, first, length = self._response(ridge, whitened)
        standard, last = ridge.coefficients(response)
        shares = to_host(np.abs(standard).sum(axis=0))[length > 0] / length[length > 0]
        return standard, SolveReport.worst([first, last]), shares.min(initial=1)

    def coefficients_adjoint(self, block: Array) -> Array:
        design = self.regression.design
        if not self.uses_gram:
            ridge = self._ridge
            whitened, report, _ = self._response(ridge, ridge.coefficients_adjoint(block))
        elif self.regression.pencil.is_dual:
            whitened, report = self._by_gram(design.apply(block))
        else:
            solution, report = self._by_gram(block)
            whitened = design.apply(solution)
        return report.require(whitened)

    def exact_trace(self, power: int) -> float | None:
        return self._ridge.exact_trace(power) if self._is_limit else None

    def exact_diagonal(self) -> Array | None:
        if (exact := self.regression.for_hard_jobs) is not self.regression:
            return DecomposedSmoother(exact, self.filter, self.lam).exact_diagonal()
        return self._ridge.exact_diagonal() if self._is_limit else None

    def spectral_form(self) -> SpectralForm | None:
        if gram_serves(self.regression, self.filter, self.lam):
            shares = partial(kept_share, self.filter, self.lam)
            return SpectralForm(DesignGram(self.regression), shares, self.n_unit)
        form = self._ridge.spectral_form()
        assert form is not None
        if self._is_limit:
            return form
        return replace(form, filter=partial(share_of, self._function, None))

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        if self._is_limit:
            return self._ridge.trace_sampler(request)
        form = self.spectral_form()
        assert form is not None and form.filter is not None
        top = form.operator.top if isinstance(form.operator, DesignGram) else 1.0
        return QuadratureSampler(self, form, [form.filter], top, request)


def kept_share(shrink: Filter, lam: float, mu: Array) -> Array:
    """The filter at computed eigenvalues, which rounding can make negative."""
    return shrink.kept(np.maximum(mu, 0), lam)


class KrylovProblem(RegressionProblem, FilterProblem):
    """A filter of a large design."""

    def __init__(
        self, regression: Regression, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        super().__init__(regression.pencil, regression.weights, shrink, data, settings)
        self.regression, self.n_removed = regression, int(regression.intercept)

    def smoother(self, lam: float) -> KrylovSmoother:
        settings = self.settings
        return KrylovSmoother(self.regression, self.filter, lam, settings.rtol, settings.max_iter)

    def gram_serves(self, lam: float) -> bool:
        return gram_serves(self.regression, self.filter, lam)

    def view(self, ridge_lam: float | None) -> SpectralTransform:
        regression, pencil = self.regression, self.pencil
        whitened = to_device(self.whitened(), pencil.device)
        removed = self.n_removed
        if ridge_lam is not None:
            apply = partial(self._ridge_product, ridge_lam)
            residuals = self.ridge_residuals(ridge_lam)
            return SpectralTransform(apply, ridge_lam, residuals, regression.centre, None, removed)
        if pencil.is_dual:
            return SpectralTransform(pencil.gram, None, whitened, regression.centre, None, removed)
        totals = column_products(whitened, whitened)
        return SpectralTransform(
            pencil.gram, None, pencil.rmatmat(whitened), contiguous, totals, removed
        )

    def _ridge_product(self, lam: float, block: Array) -> Array:
        """Only fitted values are wanted, so the error is measured in those."""
        pencil, centred = self.pencil, self.regression.centre(block)

        def goal(state: Iterate) -> Array:
            error = np.maximum(state.energy_error, _HIDDEN * state.residual_square / lam)
            dropped = lam * state.form if pencil.is_dual else squares - state.form
            allowed = _PRODUCT_RTOL**2 * np.maximum(dropped, _PRODUCT_RTOL**2 * squares)
            return ratio_or_zero(lam * error if pencil.is_dual else error, allowed)

        squares, limit = column_products(centred, centred), self.settings.max_iter
        sources = pencil.response_rhs(centred)
        solution = approximate(pencil.rough_system(lam), sources, goal, max_iter=limit).solution
        return centred - lam * solution if pencil.is_dual else pencil.matmat(solution)

    def _by_gram(self, lams: Array) -> Array:
        return np.array([gram_serves(self.regression, self.filter, lam) for lam in lams])

    def solve_path(self, lams: Array) -> list[Solution]:
        shared, pencil, settings = self._by_gram(lams), self.pencil, self.settings
        if not (shared.any() and isinstance(pencil, GramPencil)):
            return super().solve_path(lams)
        sources = pencil.response_rhs(self.whitened())
        solutions, report = pencil.filtered(
            self.filter, lams[shared], sources, settings.rtol, settings.max_iter
        )
        if not report.converged and settings.max_iter is None:
            return super().solve_path(lams)
        rows = (
            self.regression.solution(pencil.coefficients(solution), self.centred[1], report)
            for solution in solutions
        )
        return [next(rows) if s else self.solve(lam) for lam, s in zip(lams, shared, strict=True)]

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        gram = DesignGram(self.regression)
        filters = [partial(kept_share, self.filter, lam) for lam in lams]
        form = SpectralForm(gram, None, self.n_unit)
        return QuadratureSampler(self.smoother(lams[0]), form, filters, gram.top, request)

    def df_path(self, lams: Array) -> Estimate:
        shared = self._by_gram(lams)
        return super().df_path(lams) if shared.sum() < 2 else self._df_together(lams, shared)
