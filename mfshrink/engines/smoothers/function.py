"""A function p(A) of any smoother A, from products with A alone.

Since p(0) = 0, ``p(A) y = A z`` for a *response* z. One last fit of A to z then gives coefficients,
values in gaps, and whatever else A gives.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeGuard, TypeVar

import numpy as np
from scipy.special import expit

from mfshrink._arrays import contiguous, quotient, scale_by
from mfshrink._devices.block import beside, moved_like, to_device
from mfshrink._types import Array, BlockMap
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import RIDGE, Composed, Filter, Polynomial
from mfshrink.linalg.arnoldi import arnoldi_times
from mfshrink.linalg.limits import DENSE_OPERATOR
from mfshrink.linalg.matrix_function import Functions, function_times
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import whitening
from mfshrink.probing.loop import Sampler
from mfshrink.probing.quadrature import QuadratureSampler
from mfshrink.probing.routes import Eigenvalues, Measurable, SpectralForm, TraceRequest

Base = TypeVar("Base", bound=Measurable)

DIRECT_DEGREE = 12  # up to here, a polynomial's own recurrence takes no more products than Lanczos
_SHORT_DEGREE = 48  # the same, for full accuracy
# Arnoldi takes one column at a time, and saves products only at a high degree.
_ARNOLDI_DEGREE, _ARNOLDI_COLUMNS = 200, 16
_SHARES = np.sort(np.concatenate([expit(np.linspace(-25, 8, 67)), np.linspace(0, 1, 64)[1:-1]]))


@dataclass(frozen=True)
class FromRidge:
    """A filter at lam, as a function of the ridge smoother at ``ratio * lam``."""

    filter: Filter
    ratio: float

    def kept(self, q: Array, rest: Array) -> Array:
        return self.filter.kept(self.ratio * np.maximum(q, 0), np.maximum(rest, 0))

    def dropped(self, q: Array, rest: Array) -> Array:
        return self.filter.dropped(self.ratio * np.maximum(q, 0), np.maximum(rest, 0))


Shape = Polynomial | FromRidge


def through_ridge(shrink: Filter) -> tuple[Shape, float]:
    """The cheapest way to get a filter from a ridge smoother, and the ratio of their lams."""
    if isinstance(shrink, Composed) and shrink.base == RIDGE and is_direct(shrink.polynomial):
        return shrink.polynomial, 1.0
    return FromRidge(shrink, shrink.pole), shrink.pole


def is_direct(shape: Shape, most: float = DIRECT_DEGREE) -> TypeGuard[Polynomial]:
    """Whether the shape is a polynomial of at most that degree, to apply by its recurrence."""
    return isinstance(shape, Polynomial) and shape.degree <= most


def share_of(shape: Shape, inner: Callable[[Array], Array] | None, nodes: Array) -> Array:
    """The shape at the eigenvalues of its base, which are `inner` of the nodes if that is given."""
    q = nodes if inner is None else inner(nodes)
    return shape.kept(q, 1 - q)


def correction(shape: Shape, q: Array) -> Array:
    """The function c for which the response is ``y + c(A) (y - A y)``."""
    q = np.where(q == 1, 1 - 1e-16, np.where(q == 0, 1e-100, q))
    if isinstance(shape, FromRidge):
        q = np.clip(q, 1e-100, 1 - 1e-16)
    rest = 1 - q
    excess = np.where(q < 0.5, shape.kept(q, rest) - q, rest - shape.dropped(q, rest))
    return excess / (q * rest)


def _steepness(shape: Shape) -> float:
    return max(1.0, float((np.diff(share_of(shape, None, _SHARES)) / np.diff(_SHARES)).max()))


def sharpened(base: Base, shape: Shape, rtol: float) -> Base:
    """An iterative base whose error stays under rtol when the shape has magnified it."""
    if not base.accuracy:
        return base
    return base.with_accuracy(max(rtol / (4 * _steepness(shape)), min(rtol, 1e-11)))


def _inverse(factors: Array | None) -> Array | None:
    return None if factors is None else quotient(1, factors)


def respond(
    shape: Shape, apply: BlockMap, block: Array, root: Array | None, rtol: float, limit: int | None
) -> tuple[Array, SolveReport]:
    """The response of a smoother that is symmetric once its rows are scaled by `root`."""
    if is_direct(shape):
        return shape.response(apply, block), SolveReport()
    whitened, inverse = whitening(apply, root := beside(root, block)), _inverse(root)
    # Working on the residual keeps a large level or trend in y out of the error.
    residual = scale_by(block - apply(block), root)
    if len(block) <= DENSE_OPERATOR:
        q, vectors = np.linalg.eigh(whitened(np.eye(len(block))))
        change = vectors @ scale_by(vectors.T @ residual, correction(shape, q))
        return block + scale_by(change, inverse), SolveReport()
    # Where the shape is still linear, closer points would only magnify the base's rounding.
    points = _SHARES[_SHARES * _steepness(shape) > 1e-2]
    functions = Functions(lambda q: correction(shape, q)[None], points, (0.5, 1.0))
    changes, report = function_times(whitened, residual, functions, rtol / 2, limit)
    return block + scale_by(changes[0], inverse), report


def _respond_to_any(shape: Polynomial, apply: BlockMap, block: Array, rtol: float) -> Array:
    """The response of an operator that need not be symmetric."""

    def on_small(matrix: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # early Ritz values may be far out
            return shape.response(matrix.__matmul__, np.eye(len(matrix))[0])

    if shape.degree >= _ARNOLDI_DEGREE and block.shape[1] <= _ARNOLDI_COLUMNS:
        response = arnoldi_times(apply, block, on_small, rtol, shape.degree // 2)
        if response is not None:
            return response
    return shape.response(apply, block)


class FunctionSmoother(Smoother):
    """A `shape` of the `base`. Lanczos needs a base that is `self_adjoint` under its weights.

    If the base has only rounding error, `accuracy` is 0, and products are within `rtol`.
    """

    rtol = 1e-9

    def __init__(
        self, base: Measurable, shape: Shape, self_adjoint: bool | None, max_iter: int | None = None
    ) -> None:
        if self_adjoint is not None:
            self.self_adjoint = self_adjoint
        super().__init__(base.shape[0], base.weights)
        self.base, self.function, self.max_iter = base, shape, max_iter
        self.lam = self.base_lam = base.lam
        self.accuracy, self.probe_block = base.accuracy, base.probe_block
        self.concurrent, self.users_device = base.concurrent, base.result_device
        self.device = base.device

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.base.n_unit

    @cached_property
    def _root(self) -> Array | None:
        return None if self.weights is None else np.sqrt(self.weights)

    @cached_property
    def self_adjoint(self) -> bool:  # type: ignore[override]
        """A test of the base costs products, so it waits until something depends on the answer."""
        return self.base.self_adjoint or self.base.proves_symmetric()

    def _fitter(self, with_coef: bool = False) -> Callable[[Array], Solution]:
        base = sharpened(self.base, self.function, self.accuracy)
        if not isinstance(base, Smoother):
            return lambda block: Solution(base.apply(block))
        return base.solve if with_coef else base.smoothed

    def response(self, block: Array) -> tuple[Array, SolveReport]:
        """The data whose fit by the base is this smoother's fit to the block."""
        fit, reports, rtol = self._fitter(), [], self.accuracy or self.rtol

        def apply(vectors: Array) -> Array:
            solution = fit(vectors)
            reports.append(solution.report)
            assert solution.fitted is not None
            return contiguous(solution.fitted)

        placed, report = to_device(block, self.device), SolveReport()
        is_short = not self.accuracy and is_direct(self.function, _SHORT_DEGREE)
        if is_direct(self.function, np.inf) and (is_short or not self.self_adjoint):
            response = _respond_to_any(self.function, apply, placed, rtol)
        else:
            response, report = respond(
                self.function, apply, placed, self._root, rtol, self.max_iter
            )
        return moved_like(response, block), SolveReport.worst([report, *reports])

    def smoothed(self, block: Array, with_coef: bool = False) -> Solution:
        response, report = self.response(block)
        solution = self._fitter(with_coef)(response)
        return replace(solution, report=SolveReport.worst([report, solution.report]))

    def solve(self, block: Array) -> Solution:
        return self.smoothed(block, with_coef=True)

    def apply_adjoint(self, block: Array) -> Array:
        if self.symmetric:
            return self.apply(block)
        adjoint = sharpened(self.base, self.function, self.accuracy).apply_adjoint
        if not self.self_adjoint and is_direct(self.function, np.inf):
            rtol = self.accuracy or self.rtol
            response = _respond_to_any(self.function, adjoint, to_device(block, self.device), rtol)
            return moved_like(adjoint(response), block)
        response, report = self.response(
            scale_by(adjoint(block), _inverse(beside(self.weights, block)))
        )
        return report.require(scale_by(response, self.weights))

    def eigenvalues(self) -> Eigenvalues | None:
        if (known := self.base.eigenvalues()) is None:
            return None
        shares = known.values, 1 - known.values if known.complements is None else known.complements
        return Eigenvalues(
            self.function.kept(*shares), known.counts, self.function.dropped(*shares)
        )

    def spectral_form(self) -> SpectralForm | None:
        form = self.base.spectral_form()
        if form is None:
            if not self.symmetric:
                return None
            form = SpectralForm(self.base)
        return replace(form, filter=partial(share_of, self.function, form.filter))

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        # Quadrature needs bounds on the eigenvalues, which only a base of ours has.
        inner = self.base.spectral_form() if self.base.shrinks else None
        if inner is None or inner.filter is not None:
            return None
        shares = partial(share_of, self.function, None)
        control = self.base.control(_steepness(self.function))
        if control is None and is_direct(self.function):
            return None
        return QuadratureSampler(self, inner, [shares], 1.0, request, control)
