"""Reading a user's dense or sparse matrix."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._checks import real_array
from mfshrink._frames import column_names, in_memory, is_a
from mfshrink.operators.base import BlockOperator
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.sparse_matrix import SparseMatrix


def is_operator(X: Any) -> bool:
    """Whether X is known only by its products."""
    return isinstance(X, BlockOperator) or callable(getattr(X, "matvec", None))


def as_stored(X: Any, name: str = "X") -> Any:
    """A dense or sparse matrix as float64, without a copy where that is possible."""
    X = in_memory(X)
    matrix = _wrapped(X.sparse.to_coo() if _is_sparse_table(X) else X, name)
    matrix.names = column_names(X)
    return matrix


def _is_sparse_table(X: Any) -> bool:
    """Whether all its columns are sparse, and what they leave out is 0 and not NaN."""
    if not is_a(X, "pandas", "DataFrame") or X.empty:
        return False
    return all(is_a(kind, "pandas", "SparseDtype") and kind.fill_value == 0 for kind in X.dtypes)


def _wrapped(X: Any, name: str) -> DenseMatrix | SparseMatrix:
    array: Any = X if sp.issparse(X) else real_array(X, name)
    if array.ndim != 2:
        hint = f": pass {name}[:, None] for one predictor, or {name}[None] for one row"
        hint *= array.ndim == 1
        raise ValueError(f"{name} must have 2 axes, not shape {array.shape}{hint}")
    if 0 in array.shape:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    if not sp.issparse(array):
        return DenseMatrix(array if array.flags.forc else np.ascontiguousarray(array))
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not complex")
    if array.dtype == bool and not getattr(array, "has_canonical_format", True):
        array = array.copy()
        array.sum_duplicates()  # True twice is True, and not 2
    if array.format not in ("csr", "csc"):
        array = array.tocoo()  # widen the type first, or repeated small integers could overflow
        return SparseMatrix(
            sp.csr_array((array.data.astype(np.float64), array.coords), array.shape)
        )
    kind = sp.csr_array if array.format == "csr" else sp.csc_array
    values = np.asarray(array.data, np.float64)
    return SparseMatrix(kind((values, array.indices, array.indptr), array.shape))
