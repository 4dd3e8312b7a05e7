"""The linear smoother that reproduces a lasso fit."""

from typing import Any

import numpy as np

from mfshrink._checks import check_number, finite_array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.labels import axis_of, by_name
from mfshrink.models.ridge import Ridge
from mfshrink.operators.columns import matrix_columns
from mfshrink.structures.design.reading import read_design


def lasso_smoother(
    X: Any,
    coef: Any,
    lam: float,
    *,
    intercept: bool = True,
    weights: Any = None,
    rtol: float = 1e-6,
) -> Smoother:
    """The smoother A for which ``A @ y`` is the lasso fit to y, given that fit's coefficients.

    It is ridge on the columns in use, with the penalty ``lam / (2 |coef_j|)`` on column j. Its
    `spectrum` is the lasso's distribution of model size, conditional on the coefficients. Its
    trace is below the number of nonzero coefficients, which is the usual df of the lasso.

    Parameters
    ----------
    X, intercept, weights
        As given to the lasso solver, after any standardising.
    coef
        The minimiser of ``sum(w * (y - intercept - X @ b)**2) + lam * sum(|b|)``, from any solver.
    lam
        For scikit-learn's ``Lasso``, ``2 * n * alpha``, where n is the sum of the weights.
    rtol
        The relative error allowed in a product, if so many columns are in use that it iterates.

    Examples
    --------
    >>> lasso_smoother(np.eye(2), [2.5, 0.0], lam=1, intercept=False) @ [3.0, 0.2]
    array([2.5, 0. ])
    """
    lam = check_number(lam, "lam", 0, np.inf, strict=True)
    coef = by_name(coef, [axis_of(X, 1)], "coef")
    matrix, weights, known = read_design(X, weights, None, False)
    matrix.moments(None)  # refuses NaN, in the columns that are not in use too
    sizes = np.abs(finite_array(coef, "coef"))
    if sizes.shape != matrix.shape[1:]:
        raise ValueError(f"coef must have shape ({matrix.shape[1]},), not {sizes.shape}")
    active = np.flatnonzero(sizes > 1e-100 * sizes.max())
    if not active.size:
        active, sizes, lam = np.zeros(1, np.intp), np.ones(1), np.inf
    columns, factors = matrix_columns(matrix, active), sizes.max() / sizes[active]
    model = Ridge(columns, intercept=intercept, weights=weights, penalty=factors)
    smoother = model.smoother(lam / (2 * sizes.max()), rtol=rtol)
    smoother.row_labels = known.rows
    return smoother
