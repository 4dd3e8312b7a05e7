"""Reading a user's penalty: a vector of factors, a matrix or an operator."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._checks import check_finite_sparse, finite_array, first_position
from mfshrink._types import Array
from mfshrink.labels import Axis, as_square
from mfshrink.operators.base import BlockOperator, held_operator
from mfshrink.operators.rounding import without_rounding
from mfshrink.operators.stored import as_stored, is_operator


def read_penalty(penalty: Any, size: int | None, name: str, labels: Axis | None = None) -> Any:
    """A checked private copy: a vector if it is diagonal, else an array, CSR array or operator.

    It is put in the order of the `labels`.
    """
    penalty = as_square(penalty, name, labels)
    precision = getattr(penalty, "dtype", None)
    if is_operator(penalty):
        penalty = held_operator(penalty, name)
    elif sp.issparse(penalty):
        penalty = as_stored(penalty, name).array.tocsr().copy()
        penalty.sum_duplicates()
        check_finite_sparse(penalty, name)
    else:
        penalty = finite_array(penalty, name).copy()
    size = size or (penalty.shape or (0,))[0]
    if penalty.shape not in ((size,), (size, size)) or size == 0:
        raise ValueError(f"{name} must have shape ({size},) or {size, size}, not {penalty.shape}")
    if isinstance(penalty, BlockOperator):
        vectors = np.random.default_rng(0).standard_normal((size, 2))
        images = penalty.apply(vectors)
        asymmetry = vectors[:, 0] @ images[:, 1] - vectors[:, 1] @ images[:, 0]
        _require_symmetric(float(np.abs(asymmetry)), 100 * float(np.linalg.norm(images)), name)
        return penalty
    diagonal = penalty if penalty.ndim == 1 else penalty.diagonal()
    if diagonal.min() < 0:
        where = first_position(diagonal < 0)
        raise ValueError(
            f"{name} must be positive semidefinite, but its diagonal entry {where} is negative"
        )
    if penalty.ndim == 1 or (penalty != 0).sum() == np.count_nonzero(diagonal):
        return diagonal.copy()
    if precision in (np.float16, np.float32):
        penalty = without_rounding(penalty, float(np.finfo(precision).eps))
    _require_symmetric(abs(penalty - penalty.T).max(), diagonal.max(), name)
    return penalty


def _require_symmetric(asymmetry: float, scale: float, name: str) -> None:
    if asymmetry > 1e-10 * scale:
        raise ValueError(f"{name} must be symmetric: for a difference matrix D, pass D.T @ D")


def dense_penalty(penalty: Any) -> Array:
    """What `read_penalty` returned, as a square array."""
    if isinstance(penalty, BlockOperator):
        return penalty.apply(np.eye(penalty.shape[0]))
    if sp.issparse(penalty):
        return penalty.toarray()
    return np.diag(penalty) if penalty.ndim == 1 else penalty
