"""Symmetric stand-ins for a smoother that is not symmetric, so that it has a model size N."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._borrowed import users_call
from mfshrink._checks import check_choice, check_number
from mfshrink._devices.block import moved_like, to_device
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.linalg.arnoldi import arnoldi_times
from mfshrink.linalg.lanczos import extreme_eigenvalues
from mfshrink.linalg.matrix_function import Functions, function_times
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import Symmetric
from mfshrink.probing.loop import Sampler
from mfshrink.probing.quadrature import QuadratureSampler
from mfshrink.probing.routes import (
    Eigenvalues,
    Measurable,
    SpectralForm,
    TraceRequest,
    held_measurable,
)

_DENSE_SIZE = 1000
_SLACK = 1e-6
_RANGE_RTOL = 3e-4


@users_call()
def symmetrize(A: Any, method: str, *, check: bool = True, rtol: float = 1e-3) -> Smoother:
    """A symmetric smoother that stands for A, as Knight proposes for defining its model size.

    Up to 1,000 rows the result is exact. Beyond that, A is only multiplied, by itself and by its
    transpose.

    Parameters
    ----------
    A
        A smoother, a square matrix, or a LinearOperator with ``rmatvec``.
    method
        ``"average"`` is ``(A + A') / 2``, which keeps the trace. ``"singular"`` is
        ``(A A')^(1/2)``, whose eigenvalues are A's singular values. ``"cohen"`` is
        ``I - ((I - A)'(I - A))^(1/2)``, with the same size of bias as A and no more variance
        (Cohen, 1966).
    check
        Raise a ValueError unless the eigenvalues lie in [0, 1], which no method guarantees.
    rtol
        For a large A, the error allowed in a product with a square root, relative to the data.

    Examples
    --------
    >>> symmetrize([[0.5, 0.5], [0.1, 0.5]], "average") @ np.eye(2)
    array([[0.5, 0.3],
           [0.3, 0.5]])
    """
    base = held_measurable(A)
    check_choice(method, "method", ("average", "singular", "cohen"))
    rtol = check_number(rtol, "rtol", 0, 1, strict=True)
    result: _Dense | _Average | _Root
    if base.shape[0] <= _DENSE_SIZE:
        result = _Dense(base.apply(np.eye(base.shape[0])), method)
    else:
        result = _Average(base) if method == "average" else _Root(base, method == "cohen", rtol)
    if check:
        least, greatest = result.extremes()
        if max(-least, greatest - 1) > max(_SLACK, 10 * base.accuracy):
            raise ValueError(
                f"with method={method!r} the eigenvalues reach from {least:.6g} to {greatest:.6g}, "
                "outside [0, 1], so N has no proper distribution: try another method, or pass "
                "check=False"
            )
    result.row_labels, result.users_device = base.row_labels, base.result_device
    return result


class _Dense(Smoother):
    def __init__(self, matrix: Array, method: str) -> None:
        super().__init__(len(matrix))
        if method == "average":
            self._values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        elif method == "singular":
            vectors, self._values, _ = np.linalg.svd(matrix)
        else:
            vectors, singular, _ = np.linalg.svd(np.eye(len(matrix)) - matrix.T)
            self._values = 1 - singular
        self._matrix = (vectors * self._values) @ vectors.T

    def apply(self, block: Array) -> Array:
        return self._matrix @ block

    def extremes(self) -> tuple[float, float]:
        return self._values.min(), self._values.max()

    def eigenvalues(self) -> Eigenvalues:
        inside = np.clip(self._values, 0, 1)
        return Eigenvalues(np.where(np.abs(inside - self._values) <= _SLACK, inside, self._values))

    def exact_diagonal(self) -> Array:
        return self._matrix.diagonal().copy()


class _Average(Smoother):
    def __init__(self, base: Measurable) -> None:
        super().__init__(base.shape[0])
        self.base, self.accuracy, self.concurrent = base, base.accuracy, base.concurrent
        self.device = base.device

    def apply(self, block: Array) -> Array:
        total = self.base.apply(block)
        total += self.base.apply_adjoint(block)
        total /= 2
        return total

    def extremes(self) -> tuple[float, float]:
        return extreme_eigenvalues(
            self.apply, self.shape[0], _RANGE_RTOL, self.accuracy, self.device
        )

    def exact_trace(self, power: int) -> float | None:
        return self.base.exact_trace(1) if power == 1 else None

    def exact_diagonal(self) -> Array | None:
        return self.base.exact_diagonal()


def _square_times(base: Measurable, complement: bool, block: Array) -> Array:
    """A A', or for the `complement` (I - A)'(I - A), times the block."""
    if not complement:
        return base.apply(base.apply_adjoint(block))
    residual = block - base.apply(block)
    return residual - base.apply_adjoint(residual)


def _root(squares: Array) -> Array:
    return np.sqrt(np.maximum(squares, 0))


def _from_square(complement: bool, squares: Array) -> Array:
    return 1 - _root(squares) if complement else _root(squares)


class _Root(Smoother):
    def __init__(self, base: Measurable, complement: bool, rtol: float) -> None:
        super().__init__(base.shape[0])
        self.device = base.device
        self._square = Symmetric(
            self.shape[0], partial(_square_times, base, complement), self.device
        )
        self._complement, self._noise = complement, base.accuracy
        self._share = partial(_from_square, complement)
        self.accuracy, self.concurrent = max(rtol, base.accuracy), base.concurrent

    @cached_property
    def _square_range(self) -> tuple[float, float]:
        return extreme_eigenvalues(
            self._square.apply, self.shape[0], _RANGE_RTOL, self._noise, self.device
        )

    def extremes(self) -> tuple[float, float]:
        ends = self._share(np.array(self._square_range))
        return ends.min(), ends.max()

    def _lifted(self, squares: Array) -> Array:
        """The root, plus 1 for the complement, so that its error is measured against the data."""
        return _root(squares) + self._complement

    def _first_column(self, matrix: Array) -> Array:
        squares, vectors = np.linalg.eigh(matrix)
        return vectors @ (self._lifted(squares) * vectors[0])

    def solve(self, block: Array) -> Solution:
        apply, report = self._square.apply, SolveReport()
        rtol = self.accuracy / (1 + self._complement)
        image = arnoldi_times(
            apply, placed := to_device(block, self.device), self._first_column, rtol, len(block)
        )
        if image is None:
            points = np.append(0, np.geomspace(1e-12, 1, 60)) * self._square_range[1]
            functions = Functions(lambda squares: self._lifted(squares)[None], points, (0.0,))
            (image,), report = function_times(apply, placed, functions, rtol, None)
        image = moved_like(image, block)
        return Solution(2 * block - image if self._complement else image, report=report)

    def spectral_form(self) -> SpectralForm:
        return SpectralForm(self._square, self._share)

    def trace_sampler(self, request: TraceRequest) -> Sampler:
        top = 1.001 * self._square_range[1]
        return QuadratureSampler(self, self.spectral_form(), [self._share], top, request)
