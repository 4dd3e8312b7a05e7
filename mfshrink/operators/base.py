"""The LinearOperator that everything here derives from, and the wrapper for users' operators."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from mfshrink._arrays import EPS, quotient, scale_by
from mfshrink._borrowed import Watch, users_call
from mfshrink._checks import all_finite, check_finite_sparse, finite_array, real_array
from mfshrink._devices.block import as_block, as_users, moved_like, to_device, to_host
from mfshrink._devices.device import Device, is_foreign
from mfshrink._devices.reading import device_matrix, require_finite
from mfshrink._frames import is_frame
from mfshrink._kernels.patience import kernels_repay
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array, BlockMap
from mfshrink.labels import Axis, as_square, check_aligned, square_axis
from mfshrink.operators.sparse_arrays import sparse_product

_WORTH_A_KERNEL = 1_000_000  # stored entries


class BlockOperator(DropsCaches, LinearOperator):
    """A real operator defined by its action on C-ordered float64 blocks of columns.

    Subclasses write `apply`, and `apply_adjoint` unless `symmetric`. Both skip all checks, leave
    their input alone and return a new array.

    One with a `device` is quickest on blocks that are there, and one that is `portable` runs
    wherever its block is. Both return a product to where the block came from. `rounding` is the
    error of products that are taken in less than double precision. `users_device` is that of the
    data behind an operator that runs on the host.
    """

    symmetric = portable = False
    device: Device | None = None
    users_device: Device | None = None
    rounding = 0.0
    row_labels: Axis | None = None  # of a square operator: an operand's must not contradict them

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(np.dtype(np.float64), shape)

    def apply(self, block: Array) -> Array:
        raise NotImplementedError

    def apply_adjoint(self, block: Array) -> Array:
        if self.symmetric:
            return self.apply(block)
        raise NotImplementedError(f"{type(self).__name__} has no adjoint")

    @property
    def result_device(self) -> Device | None:
        """Where the user expects the arrays that are measured of it."""
        return self.users_device or self.device

    def anywhere(self, block: Array) -> Array:
        """`apply`, for a block that may not be where the operator runs."""
        placed = block if self.device or self.portable else to_host(block)
        return moved_like(self.apply(placed), block)

    def _paired(self, x: Any) -> Any:
        """The operand, before SciPy drops its labels."""
        check_aligned(self.row_labels, x, "the operand")
        return real_array(x, "the operand") if is_frame(x) else x

    def _product_with(self, x: Any, scipys: Callable[[Any], Any], is_adjoint: bool = False) -> Any:
        """SciPy would convert an array of a device, so that takes a way of its own."""
        if not is_foreign(x):
            return scipys(self._paired(x))
        if self.result_device is None and not self.portable:
            return scipys(real_array(x, "the operand"))
        block, length = as_block(x, "the operand", self.device), self.shape[not is_adjoint]
        if block.ndim not in (1, 2) or len(block) != length:
            raise ValueError(f"the operand must have {length} rows, not shape {block.shape}")
        require_finite(block, "the operand")
        with users_call():
            image = (self.T if is_adjoint else self).anywhere(block.reshape(length, -1))
        return as_users(image if block.ndim == 2 else image[:, 0], Device(x))

    def dot(self, x: Any) -> Any:
        return self._product_with(x, super().dot)

    def matvec(self, x: Any) -> Any:
        return self._product_with(x, super().matvec)

    def rmatvec(self, x: Any) -> Any:
        return self._product_with(x, super().rmatvec, True)

    def matmat(self, X: Any) -> Any:
        return self._product_with(X, super().matmat)

    def rmatmat(self, X: Any) -> Any:
        return self._product_with(X, super().rmatmat, True)

    @users_call()
    def _matmat(self, block: Any) -> Array:
        return self.apply(_checked_block(block))

    @users_call()
    def _rmatmat(self, block: Any) -> Array:
        return self.apply_adjoint(_checked_block(block))

    def _matvec(self, vector: Any) -> Array:
        return self._matmat(_as_column(vector, self.shape[1]))[:, 0]

    def _rmatvec(self, vector: Any) -> Array:
        return self._rmatmat(_as_column(vector, self.shape[0]))[:, 0]

    def _adjoint(self) -> "BlockOperator":
        if self.symmetric:
            return self
        adjoint = FromProducts(self.shape[::-1], self.apply_adjoint, self.apply)
        adjoint.row_labels, adjoint.portable = self.row_labels, self.portable
        adjoint.device, adjoint.rounding = self.device, self.rounding
        adjoint.users_device = self.users_device
        return adjoint

    _transpose = _adjoint


class FromProducts(BlockOperator):
    """The operator with these products. It pickles if they do."""

    def __init__(self, shape: tuple[int, int], product: BlockMap, adjoint: BlockMap) -> None:
        super().__init__(shape)
        self._product, self._adjoint_product = product, adjoint

    def apply(self, block: Array) -> Array:
        return self._product(block)

    def apply_adjoint(self, block: Array) -> Array:
        return self._adjoint_product(block)


class Symmetric(FromProducts):
    """The symmetric operator with this product."""

    symmetric = True

    def __init__(self, size: int, product: BlockMap, device: Device | None = None) -> None:
        super().__init__((size, size), product, product)
        self.device = device


def rounding_of(eps: Any) -> float:
    """The relative error of a product in a precision with this epsilon; 0 for double."""
    return float(eps) if eps > EPS else 0.0


def between(factors: Array, apply: BlockMap) -> BlockMap:
    """``diag(factors) A diag(factors)``."""
    return partial(_between, factors, apply, factors)


def whitening(apply: BlockMap, root: Array | None) -> BlockMap:
    """``W^(1/2) A W^(-1/2)``: the symmetric form of a smoother A that has these root weights."""
    return apply if root is None else partial(_between, root, apply, quotient(1, root))


def _between(left: Array, apply: BlockMap, right: Array, block: Array) -> Array:
    return scale_by(apply(scale_by(block, right)), left)


def _as_column(vector: Any, size: int) -> Array:
    if np.size(vector) != size:
        raise ValueError(f"expected a vector of length {size}, not shape {np.shape(vector)}")
    return np.reshape(vector, (size, 1))


def _checked_block(block: Any) -> Array:
    array = finite_array(block.toarray() if sp.issparse(block) else block, "the operand")
    if array.ndim != 2:
        raise ValueError(f"the operand must have 1 or 2 axes, not {array.ndim}")
    return np.ascontiguousarray(array)


class StoredOperator(BlockOperator):
    """A dense or sparse matrix of finite float64 entries, on the host or on a device."""

    _caches = ("rows",)

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.shape)
        self.matrix = matrix
        self.device = None if isinstance(matrix, np.ndarray) else getattr(matrix, "device", None)

    @cached_property
    def diagonal(self) -> Array:
        return np.array(to_host(self.matrix.diagonal()))

    def entrywise(self, function: Callable[[Array], Array]) -> Any:
        """A sparse matrix with that function of each stored entry."""
        matrix = self.matrix
        if self.device is not None:
            return matrix.with_data(function(matrix.data))
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return type(matrix)((function(matrix.data), matrix.indices, matrix.indptr), self.shape)

    @cached_property
    def rows(self) -> Any:
        """A sparse matrix of the host, as the kernels read it."""
        from mfshrink._kernels.sparse import Rows

        return Rows(self.matrix.tocsr())

    def is_compiled(self, columns: int) -> bool:
        """Whether a kernel should take a pass over the entries, with so many columns."""
        entries = self.matrix.nnz if sp.issparse(self.matrix) else 0
        return entries > _WORTH_A_KERNEL and kernels_repay(entries * columns)

    def apply(self, block: Array) -> Array:
        if self.is_compiled(block.shape[1]):
            from mfshrink._kernels.product import product

            return product(self.rows, block)
        return self._times(self.matrix, block)

    def apply_adjoint(self, block: Array) -> Array:
        return self._times(self.matrix.T, block)

    def _times(self, matrix: Any, block: Array) -> Array:
        if self.device is not None:
            return moved_like(matrix @ to_device(block, self.device), block)
        if sp.issparse(matrix):
            return np.ascontiguousarray(sparse_product(matrix, block))
        # BLAS is quicker this way round, by a third for a matrix in Fortran order.
        return np.ascontiguousarray((block.T @ matrix.T).T)


class UserOperator(BlockOperator):
    """A user's operator, whose every output is checked."""

    def __init__(self, operator: LinearOperator, name: str) -> None:
        super().__init__(operator.shape)
        self.operator, self.name = operator, name
        self.takes_blocks = _takes_blocks(operator, "matmat")
        self._adjoint_takes_blocks = _takes_blocks(operator, "rmatmat")
        self._watch = Watch()
        if operator.dtype in (np.float16, np.float32):
            self.rounding = rounding_of(np.finfo(operator.dtype).eps)

    def watch(self) -> None:
        """From now on, refuse to multiply if the operator has changed. One product shows that."""
        probe = np.random.default_rng(0).standard_normal((self.shape[1], 1))
        product = partial(copy(self).apply, probe)
        known = product()
        # Its sums may be taken in another order each time, so allow for their rounding.
        allowed = max(1e-10, 100 * self.rounding) * np.abs(known).max()
        self._watch = Watch(self.name, lambda: bool(np.abs(product() - known).max() <= allowed))

    def apply(self, block: Array) -> Array:
        return self._product(block, "matvec", "matmat", self.takes_blocks, self.shape[0])

    def apply_adjoint(self, block: Array) -> Array:
        try:
            return self._product(
                block, "rmatvec", "rmatmat", self._adjoint_takes_blocks, self.shape[1]
            )
        except NotImplementedError:
            raise TypeError(f"{self.name} must define rmatvec, its transposed product") from None

    def _product(
        self, block: Array, on_vector: str, on_block: str, whole: bool, rows: int
    ) -> Array:
        self._watch.check()
        # Copies go in and out: the user's code may overwrite its input or reuse its output.
        result = np.empty((rows, block.shape[1]))
        if block.shape[1] > 1 and whole:
            self._keep(getattr(self.operator, on_block)(block.copy()), result)
        else:
            for column, place in zip(block.T, result.T, strict=True):
                self._keep(getattr(self.operator, on_vector)(column.copy()), place)
        return self._checked(result)

    def _checked(self, result: Array) -> Array:
        if not all_finite(result):
            raise ValueError(f"{self.name} returned NaN or infinity for a finite input")
        return result

    def _keep(self, output: Any, place: Array) -> None:
        values = real_array(output, f"the output of {self.name}")
        if values.shape != place.shape:
            raise ValueError(f"{self.name} returned shape {values.shape} in place of {place.shape}")
        place[...] = values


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


def held_operator(operator: Any, name: str, *, square: bool = True) -> BlockOperator:
    """`as_operator`, for a model that will still use it after the user may have changed it."""
    held = as_operator(operator, name, square=square)
    if isinstance(held, UserOperator):
        held = copy(held)  # the user's own stays free to change
        held.name = name
        held.watch()
    return held


def as_operator(operator: Any, name: str = "A", *, square: bool = True) -> BlockOperator:
    """Ours unchanged; a dense or sparse matrix or any other operator, wrapped."""
    if is_foreign(operator):
        operator = StoredOperator(device_matrix(operator, name))
        require_finite(operator.matrix, name)
    elif not isinstance(operator, BlockOperator):
        is_stored = not callable(getattr(operator, "matvec", None))
        labels = square_axis(operator) if square else None
        if sp.issparse(operator):
            operator = operator if operator.format in ("csr", "csc") else operator.tocsr()
            check_finite_sparse(operator, name)
            operator = operator.astype(np.float64, copy=False)
        elif is_stored:
            operator = finite_array(as_square(operator, name) if square else operator, name)
        if len(operator.shape) != 2:
            raise ValueError(f"{name} must have 2 axes, not shape {operator.shape}")
        if is_stored:
            operator = StoredOperator(operator)
            operator.row_labels = labels
        else:
            operator = UserOperator(aslinearoperator(operator), name)
    if square and operator.shape[0] != operator.shape[1]:
        raise ValueError(f"{name} must be square, not of shape {operator.shape}")
    if 0 in operator.shape:
        raise ValueError(f"{name} is empty: its shape is {operator.shape}")
    return operator
