"""A user's design of any kind, with its weights, as a model will hold it."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._checks import finite_array
from mfshrink._devices.block import downloaded
from mfshrink._frames import column_names
from mfshrink._types import Array
from mfshrink.labels import axis_of
from mfshrink.observations import Observations, read_weights
from mfshrink.operators.base import as_operator, held_operator
from mfshrink.operators.implicit import implicit_matrix
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.stored import is_operator
from mfshrink.parallel.partitioned import read_stored


def _read_matrix(X: Any, column_norms: Any, standardize: bool) -> Matrix:
    if isinstance(X, Matrix):
        return X
    if not is_operator(X):
        if column_norms is not None:
            raise ValueError("column_norms is for an operator X; a matrix's are computed")
        return read_stored(X).private()
    operator = held_operator(X, "X", square=False)
    if column_norms is not None:
        column_norms = finite_array(downloaded(column_norms, "column_norms"), "column_norms").copy()
        if column_norms.shape != operator.shape[1:] or column_norms.min() < 0:
            raise ValueError(f"column_norms must be {operator.shape[1]} non-negative numbers")
    return implicit_matrix(operator, column_norms, standardize)


def read_design(
    X: Any, weights: Any, column_norms: Any, standardize: bool
) -> tuple[Matrix, Array | None, Observations]:
    """X, which later changes cannot affect unnoticed, and flat weights.

    A row of weight 0 may hold NaN.
    """
    matrix = _read_matrix(X, column_norms, standardize)
    weights, known = read_weights(downloaded(weights, "weights"), matrix.shape[:1], axis_of(X, 0))
    if weights is not None and not weights.all():
        matrix, rows = matrix.without_missing(np.flatnonzero(weights == 0))
        known = replace(known, dropped=weights == 0, without_predictors=rows if rows.size else None)
    matrix.names = column_names(X)
    return matrix, weights, known


def times(X: Any, block: Array, name: str) -> Array:
    """X @ block for a user's matrix or operator of any kind, with its width checked."""
    if is_operator(X):
        operator = as_operator(X, name, square=False)
        shape, product = operator.shape, operator.apply
    else:
        matrix = read_stored(X, name, keep=False)
        shape, product = matrix.shape, matrix.product
    if shape[1] != len(block):
        raise ValueError(f"{name} must have {len(block)} columns, not {shape[1]}")
    with np.errstate(invalid="ignore"):
        result = product(np.ascontiguousarray(block))
    if not np.isfinite(result).all():
        matrix.moments(None)  # names the entry at fault
    return result
