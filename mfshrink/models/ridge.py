"""Ridge regression."""

from functools import wraps
from typing import Any

import numpy as np

from mfshrink.models.base import options_for
from mfshrink.models.regression import RegressionModel
from mfshrink.structures.design.regression import read_regression


class Ridge(RegressionModel):
    """Ridge regression: minimises ``sum(w * (y - intercept - X @ b)**2) + lam * b'Pb``.

    lam is scikit-learn's ``alpha``. It may be 0, which gives the least-squares fit of least
    penalty, or negative. A design with a small side is decomposed, and every result is exact.
    A large one is only ever multiplied by blocks of vectors.

    Parameters
    ----------
    X
        A dense or sparse matrix, DataFrame, LinearOperator or dask array. It is never modified.
        Over 16 MB it is not copied, and a later change to it raises ValueError.
    intercept
        Fit an unpenalised intercept, which counts as one degree of freedom.
    standardize
        Penalise as if each column (centred, if there is an intercept) had Euclidean norm 1.
        Coefficients stay in the units of X.
    weights
        One precision per row. A zero weight drops the row.
    penalty
        P: a vector of factors (zeros allowed), or a positive semidefinite matrix or operator.
        The default is the identity.
    groups
        A label for each column. Each distinct label gets a lam of its own, and the model is then
        fitted as an `Additive` one whose terms are the groups. `penalty` must be a vector.
    preconditioner
        An approximate inverse of ``X'WX + lam P``, or a function from lam to one. By default it
        is chosen from the structure of X.
    column_norms
        For an operator X, ``sqrt(sum(w * x**2))`` for each column x. It saves computing them.

    Examples
    --------
    >>> fit = Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).fit([1, 2], lam=1)
    >>> fit.coef.round(3), round(fit.df.value, 3)
    (array([0.125, 0.625, 0.75 ]), 1.25)
    """

    _least_lam = -np.inf
    _misled = 2.0  # ridge's leave-one-out error is exact

    def __init__(
        self,
        X: Any,
        *,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        penalty: Any = None,
        groups: Any = None,
        preconditioner: Any = None,
        column_norms: Any = None,
    ) -> None:
        super().__init__(read_regression(X, **options_for(read_regression, locals())))

    @wraps(__init__)  # type: ignore[misc]
    def __new__(cls, *X: Any, groups: Any = None, **options: Any) -> Any:
        if groups is None:
            return super().__new__(cls)
        from mfshrink.models.grouped import GroupedRidge

        return GroupedRidge(read_regression(*X, **options), groups)
