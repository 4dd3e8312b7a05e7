"""The LinearOperator that everything here derives from, and the wrapper for users' operators."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from mfshrink._checks import finite_array, real_array
from mfshrink._types import Array


class BlockOperator(LinearOperator):
    """A real operator defined by its action on C-ordered float64 blocks of columns.

    Subclasses write `apply`, and `apply_adjoint` unless `symmetric`. Both skip all checks, leave
    their input alone and return a new array.
    """

    symmetric = False

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(np.dtype(np.float64), shape)

    def apply(self, block: Array) -> Array:
        raise NotImplementedError

    def apply_adjoint(self, block: Array) -> Array:
        if self.symmetric:
            return self.apply(block)
        raise NotImplementedError(f"{type(self).__name__} has no adjoint")

    def _matmat(self, block: Any) -> Array:
        return self.apply(_checked_block(block))

    def _rmatmat(self, block: Any) -> Array:
        return self.apply_adjoint(_checked_block(block))

    def _matvec(self, vector: Any) -> Array:
        return self._matmat(_as_column(vector, self.shape[1]))[:, 0]

    def _rmatvec(self, vector: Any) -> Array:
        return self._rmatmat(_as_column(vector, self.shape[0]))[:, 0]

    def _adjoint(self) -> "BlockOperator":
        return self if self.symmetric else _Adjoint(self)

    _transpose = _adjoint


class _Adjoint(BlockOperator):
    def __init__(self, operator: BlockOperator) -> None:
        super().__init__(operator.shape[::-1])
        self.operator = operator

    def apply(self, block: Array) -> Array:
        return self.operator.apply_adjoint(block)

    def apply_adjoint(self, block: Array) -> Array:
        return self.operator.apply(block)


def _as_column(vector: Any, size: int) -> Array:
    if np.size(vector) != size:
        raise ValueError(f"expected a vector of length {size}, not shape {np.shape(vector)}")
    return np.reshape(vector, (size, 1))


def _checked_block(block: Any) -> Array:
    array = finite_array(block.toarray() if sp.issparse(block) else block, "the operand")
    if array.ndim != 2:
        raise ValueError(f"the operand must have 1 or 2 axes, not {array.ndim}")
    return np.ascontiguousarray(array)


class UserOperator(BlockOperator):
    """A user's matrix or operator, whose every output is checked."""

    def __init__(self, operator: LinearOperator, name: str) -> None:
        super().__init__(operator.shape)
        self.operator, self.name = operator, name

    def apply(self, block: Array) -> Array:
        return self._product(block, "matvec", "matmat", self.shape[0])

    def apply_adjoint(self, block: Array) -> Array:
        try:
            return self._product(block, "rmatvec", "rmatmat", self.shape[1])
        except NotImplementedError:
            raise TypeError(f"{self.name} must define rmatvec, its transposed product") from None

    def _product(self, block: Array, on_vector: str, on_block: str, rows: int) -> Array:
        # Copies go in and out: the user's code may overwrite its input or reuse its output.
        if block.shape[1] > 1 and _takes_blocks(self.operator, on_block):
            result = np.array(getattr(self.operator, on_block)(block.copy()))
        else:
            product = getattr(self.operator, on_vector)
            result = np.column_stack([np.array(product(column.copy())) for column in block.T])
        result = real_array(result, f"the output of {self.name}")
        if result.shape != (rows, block.shape[1]):
            expected = (rows, block.shape[1])
            raise ValueError(f"{self.name} returned shape {result.shape} in place of {expected}")
        if not np.isfinite(result).all():
            raise ValueError(f"{self.name} returned NaN or infinity for a finite input")
        return np.ascontiguousarray(result)


def _takes_blocks(operator: Any, method: str) -> bool:
    """Whether no part of the operator would fall back to `matvec` on (n, 1) columns.

    Code such as ``lambda v: w * v`` silently broadcasts those.
    """
    if isinstance(operator, BlockOperator):
        return True
    if hasattr(operator, "_CustomLinearOperator__matmat_impl"):
        return getattr(operator, f"_CustomLinearOperator__{method}_impl") is not None
    parts = [part for part in getattr(operator, "args", ()) if isinstance(part, LinearOperator)]
    if parts:
        return all(_takes_blocks(part, "matmat") & _takes_blocks(part, "rmatmat") for part in parts)
    if type(operator).__module__.startswith("scipy."):
        return True
    return getattr(type(operator), f"_{method}") is not getattr(LinearOperator, f"_{method}")


def as_operator(operator: Any, name: str = "A", *, square: bool = True) -> BlockOperator:
    """Ours unchanged; a dense or sparse matrix or any other operator, wrapped."""
    if not isinstance(operator, BlockOperator):
        if not (sp.issparse(operator) or hasattr(operator, "matvec")):
            operator = finite_array(operator, name)
        if len(operator.shape) != 2:
            raise ValueError(f"{name} must have 2 axes, not shape {operator.shape}")
        operator = UserOperator(aslinearoperator(operator), name)
    if square and operator.shape[0] != operator.shape[1]:
        raise ValueError(f"{name} must be square, not of shape {operator.shape}")
    if 0 in operator.shape:
        raise ValueError(f"{name} is empty: its shape is {operator.shape}")
    return operator
