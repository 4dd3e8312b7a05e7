"""Preconditioners that any pencil can use: a diagonal, or the user's own."""

from typing import Any

from mfshrink._arrays import quotient
from mfshrink._types import Array, BlockMap
from mfshrink.operators.base import as_operator
from mfshrink.operators.matrices import is_operator
from mfshrink.solvers.cg import NotPositiveDefinite


def jacobi(diagonal: Array) -> BlockMap:
    """Division by a diagonal. Where that is 0, the residual is 0 too and is left alone."""
    from mfshrink._kernels.blocks import scale_rows

    if diagonal.min() < 0:
        raise NotPositiveDefinite("the matrix is not positive definite")
    inverse = quotient(1, diagonal)
    return lambda block: scale_rows(block, inverse)


def users_preconditioner(given: Any, lam: float, size: int) -> BlockMap:
    """An approximate inverse of the system: a matrix or operator, or a function from lam to one."""
    if callable(given) and not is_operator(given):
        given = given(lam)
    operator = as_operator(given, "preconditioner")
    if operator.shape[0] != size:
        raise ValueError(f"preconditioner must have shape {size, size}, not {operator.shape}")
    return operator.apply
