"""Least-squares gradient flow, stopped early."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._checks import finite_array
from mfshrink._devices.block import downloaded
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import FLOW
from mfshrink.labels import by_name
from mfshrink.models.regression import RegressionModel
from mfshrink.structures.design.regression import read_regression
from mfshrink.structures.design.start import Started


class GradientFlow(RegressionModel):
    """Follows ``db/dt = X'W(y - X b)`` until time ``1 / lam``.

    A component of X with eigenvalue mu keeps the share ``1 - exp(-mu / lam)``. This is the limit
    of gradient descent with small steps, and of boosted ridge with many rounds.

    Parameters
    ----------
    X, intercept, standardize, weights, column_norms
        As in `Ridge`. The intercept is fitted in full at every time.
    start
        The coefficients at time 0, in the units of X; zeros by default. With a start, the fitted
        values are ``X @ start + smoother @ (y - X @ start)``.

    Examples
    --------
    >>> GradientFlow([[1, 0, 1], [0, 1, 1]], intercept=False).fit([1, 2], lam=1).coef.round(3)
    array([0.159, 0.791, 0.95 ])
    """

    def __init__(
        self,
        X: Any,
        *,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        start: Any = None,
        column_norms: Any = None,
    ) -> None:
        options = {"weights": weights, "column_norms": column_norms}
        regression = read_regression(X, intercept=intercept, standardize=standardize, **options)
        super().__init__(regression, FLOW)
        self._start = None if start is None else self._read_start(start)
        if self._start is not None:  # its centred fitted values, and their level
            self._offset = regression.fitted(self._start, np.zeros(1))
            self._level = float(regression.means @ self._start[:, 0])

    def _read_start(self, start: Any) -> Array:
        start = by_name(downloaded(start, "start"), [self.regression.labels], "start")
        coef, width = finite_array(start, "start"), self.regression.shape[1]
        if coef.shape != (width,):
            raise ValueError(f"start must have shape ({width},), not {coef.shape}")
        return coef[:, None].copy()

    def _read(self, y: Any) -> Data:
        data = super()._read(y)
        if self._start is None or data is y:  # a `Data` has been through here already
            return data
        values = data.values - self._offset
        return replace(data, values=values, largest=float(np.nanmax(np.abs(values))))

    def _bind(self, data: Data, settings: Settings) -> Problem:
        problem = super()._bind(data, settings)
        if self._start is None:
            return problem
        return Started(problem, self._start, self._offset, self._level).as_problem()
