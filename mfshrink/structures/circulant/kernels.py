"""Banded least squares in double-double arithmetic, for a stencil wrapped round a circle.

Taking the points in the order 0, n - 1, 1, n - 2, ... makes the wrapped problem banded. It is
factored as U' D U by rotations free of square roots (Gentleman 1973), never through the normal
equations, so the error is about 1e-32 times the square root of their condition number.

A double-double number is stored as a complex one: the real part leads, the imaginary part trails.
A factor has one row per point: the entry of D, then the row of U to the right of its unit diagonal.
The arguments `row`, `z` and `window` are work space; `window` starts as zeros.
"""

from typing import Any

from numba.extending import intrinsic

from mfshrink._kernels.jit import kernel
from mfshrink._types import Array

# The coupling between the two halves of the circle decays; it is cut off short of underflow.
_NEGLIGIBLE = 1e-100


def _operation(emit: Any) -> Any:
    """An operation on two numbers, written as LLVM instructions because those compile at once."""

    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            parts = [builder.extract_value(number, part) for number in args for part in (0, 1)]
            high, low = emit(builder, *parts)
            total = builder.fadd(high, low)
            rest = builder.fsub(low, builder.fsub(total, high))
            return builder.insert_value(builder.insert_value(args[0], total, 0), rest, 1)

        return left(left, left), generate

    return operation


@_operation
def _add(code: Any, a: Any, a_low: Any, b: Any, b_low: Any) -> tuple[Any, Any]:
    high = code.fadd(a, b)
    share = code.fsub(high, a)
    lost = code.fadd(code.fsub(a, code.fsub(high, share)), code.fsub(b, share))
    return high, code.fadd(lost, code.fadd(a_low, b_low))


@_operation
def _multiply(code: Any, a: Any, a_low: Any, b: Any, b_low: Any) -> tuple[Any, Any]:
    high = code.fmul(a, b)
    return high, code.fma(a, b_low, code.fma(a_low, b, code.fma(a, b, code.fneg(high))))


@_operation
def _divide(code: Any, a: Any, a_low: Any, b: Any, b_low: Any) -> tuple[Any, Any]:
    high = code.fdiv(a, b)
    negated = code.fneg(high)
    left_over = code.fadd(code.fma(negated, b, a), code.fma(negated, b_low, a_low))
    return high, code.fdiv(left_over, b)


@kernel(inline="always")
def _absorb(factor: Array, first: int, row: Array, length: int, weight: complex) -> None:
    """Rotate a weighted row, whose entries start at column `first`, into the factor."""
    for i in range(length):
        lead = row[i]
        if abs(lead.real) < _NEGLIGIBLE:
            continue
        pull, old = _multiply(weight, lead), factor[first + i, 0]
        pivot = _add(old, _multiply(pull, lead))
        if pivot.real == 0:
            return
        keep, take = _divide(old, pivot), _divide(pull, pivot)
        factor[first + i, 0], weight = pivot, _multiply(weight, keep)
        for k in range(i + 1, length):
            entry, value = factor[first + i, k - i], row[k]
            row[k] = _add(value, -_multiply(lead, entry))
            factor[first + i, k - i] = _add(_multiply(keep, entry), _multiply(take, value))


@kernel(allocates=False)
def factorise(
    factor: Array, starts: Array, firsts: Array, stencil: Array, lam: float, row: Array
) -> None:
    """Add the penalty to a factor that holds the weights.

    The stencil is laid at each of `starts`; `firsts` ascends and gives its first folded column.
    """
    size, width = factor.shape
    for index in range(size):
        first = firsts[index]
        for k in range(width):
            row[k] = 0.0
        for tap in range(stencil.size):
            point = starts[index] + tap
            point -= size * (point >= size)
            row[min(2 * point, 2 * (size - point) - 1) - first] = stencil[tap]
        _absorb(factor, first, row, min(width, size - first), lam + 0j)


@kernel(allocates=False)
def substitute(
    factor: Array, weights: Array, y: Array, fitted: Array, residuals: Array, z: Array
) -> float:
    """Solve with the right-hand side ``weights * y``; returns ``(weights * y) @ residuals``."""
    size, width = factor.shape
    for i in range(size):
        value = _multiply(weights[i] + 0j, y[i] + 0j)
        for k in range(min(width - 1, i), 0, -1):
            value = _add(value, -_multiply(factor[i - k, k], z[i - k]))
        z[i] = value
    total = 0j
    for i in range(size - 1, -1, -1):
        value = _divide(z[i], factor[i, 0])
        for k in range(min(width, size - i) - 1, 0, -1):
            value = _add(value, -_multiply(factor[i, k], z[i + k]))
        z[i], residual = value, _add(y[i] + 0j, -value)
        fitted[i], residuals[i] = value.real, residual.real
        total = _add(total, _multiply(_multiply(weights[i] + 0j, y[i] + 0j), residual))
    return total.real


@kernel(allocates=False)
def invert_diagonal(
    factor: Array, weights: Array, variances: Array, slack: Array, window: Array, row: Array
) -> None:
    """The diagonal of the inverse, and one minus its product with the weights.

    The covariance of the latest points is carried as a factor too: as a plain matrix it would
    lose twice the digits on leaving a long gap.
    """
    size, width = factor.shape
    last = width - 1
    for point in range(size - 1, -1, -1):
        variance = window[last, 0] = _divide(1 + 0j, factor[point, 0])
        for i in range(last):
            value = -factor[point, last - i]
            for k in range(1, last - i):
                value = _add(value, -_multiply(window[i, k], factor[point, last - i - k]))
            window[i, last - i] = value
            variance = _add(variance, _multiply(_multiply(value, value), window[i, 0]))
        variances[point] = variance.real
        slack[point] = _add(1 + 0j, -_multiply(variance, weights[point] + 0j)).real
        oldest = window[0, 0]
        for i in range(last):
            row[i] = window[0, i + 1]
        for i in range(last):
            for k in range(last - i):
                window[i, k] = window[i + 1, k]
        _absorb(window, 0, row, last, oldest)
