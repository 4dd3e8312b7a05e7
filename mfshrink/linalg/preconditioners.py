"""The user's own preconditioner."""

from typing import Any

from mfshrink._types import BlockMap
from mfshrink.operators.base import as_operator
from mfshrink.operators.stored import is_operator


def users_preconditioner(given: Any, lam: float, size: int) -> BlockMap:
    """An approximate inverse of the system: a matrix or operator, or a function from lam to one."""
    if callable(given) and not is_operator(given):
        given = given(lam)
    operator = as_operator(given, "preconditioner")
    if operator.shape[0] != size:
        raise ValueError(f"preconditioner must have shape {size, size}, not {operator.shape}")
    return operator.anywhere
