"""Ridge regression."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.models.data import Data
from mfshrink.models.iterative import PencilProblem
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.models.regression import DecomposedProblem, RegressionModel, RegressionProblem
from mfshrink.smoothers.base import Solution
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.regression import Regression
from mfshrink.smoothers.ridge import RidgeSmoother


class Ridge(RegressionModel):
    """Ridge regression: minimises ``sum(w * (y - intercept - X @ b)**2) + lam * b'Pb``.

    lam is scikit-learn's ``alpha``. It may be 0, which gives the least-squares fit of least
    penalty, or negative. A design with a small side is decomposed, and every result is exact.
    A large one is only ever multiplied by blocks of vectors.

    Parameters
    ----------
    X
        A dense or sparse matrix, DataFrame, LinearOperator or dask array. It is never modified,
        and not copied where that can be avoided, so leave it unchanged while the model is in use.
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

    def __init__(
        self,
        X: Any,
        *,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        penalty: Any = None,
        preconditioner: Any = None,
        column_norms: Any = None,
    ) -> None:
        super().__init__(
            Regression(
                X,
                intercept=intercept,
                standardize=standardize,
                weights=weights,
                penalty=penalty,
                preconditioner=preconditioner,
                column_norms=column_norms,
            )
        )

    def _bind(self, data: Data, settings: Settings) -> Problem:
        if self.regression.is_small:
            return DecomposedProblem(self.regression, RIDGE, data, settings)
        return RidgeProblem(self.regression, data, settings)


class RidgeProblem(RegressionProblem, PencilProblem):
    """Ridge on a large design."""

    def __init__(self, regression: Regression, data: Data, settings: Settings) -> None:
        super().__init__(regression.pencil, regression.weights, data, settings)
        self.regression = regression

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.regression.intercept + self.pencil.n_unit

    def smoother(self, lam: float) -> RidgeSmoother:  # type: ignore[override]
        return RidgeSmoother(self.regression, lam, self.settings.rtol, self.settings.max_iter)

    def whitened(self, targets: Any = slice(None)) -> Array:
        return np.ascontiguousarray(self.centred[0][:, targets])

    def span(self) -> Span:
        span = super().span()
        return replace(span, below=0.0, above=np.inf) if self.regression.penalty is None else span

    def _path_sources(self) -> Array:
        return self.smoother(self.pencil.typical_lam).sources(self.whitened())

    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        smoother = self.smoother(lam)
        start = start if smoother.pencil is self.pencil else None
        vectors, report = smoother.solve_sources(smoother.sources(self.whitened(targets)), start)
        standard = smoother.pencil.coefficients(vectors)
        return self.regression.solution(standard, self.centred[1][targets], report), vectors
