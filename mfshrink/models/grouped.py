"""Ridge regression with a lam for each group of columns."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._borrowed import computes_later
from mfshrink._devices.block import as_users, downloaded
from mfshrink._devices.device import Device, is_foreign
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.models.additive_fit import AdditiveFit
from mfshrink.models.several import SeveralPenalties
from mfshrink.structures.additive.assembly import describe_groups
from mfshrink.structures.additive.design import PlacedTerm
from mfshrink.structures.additive.problem import Share
from mfshrink.structures.additive.table import Table
from mfshrink.structures.design import routes
from mfshrink.structures.design.regression import Regression, read_regression


@computes_later
class GroupedFit(AdditiveFit):
    def _in_new(self, table: Table, term: PlacedTerm | None, offset: Any, with_stderr: bool) -> Any:
        found = super()._in_new(table, term, downloaded(offset, "offset"), with_stderr)
        device = Device(new) if is_foreign(new := table.entry("X")) else None
        return tuple(as_users(a, device) for a in found) if with_stderr else as_users(found, device)

    @cached_property
    def coef_stderr(self) -> Any:
        """Sampling standard errors of the coefficients, which do not allow for bias."""
        problem, matrix = self._problem, self.model.regression.description.design.matrix
        settings = Settings(probing=problem.settings.probing)

        def variance(share: Share) -> Any:
            """That of a plain ridge, whose penalty factors are the shifts."""
            factor, own = share.factor(1.0, None), problem.design.coefficient_columns
            system, shifts = factor.system, factor.shifts[own]
            shifts = np.where(factor.live[own], shifts, 1e30 * np.maximum(system.squares[own], 1))
            options: Any = {"intercept": problem.design.intercept, "weights": system.weights}
            ridge = read_regression(matrix, penalty=shifts, **options)
            data = problem.data.with_values(share.response.values)
            return routes.choose(ridge, RIDGE, data, settings).coef_variance(1.0)

        variances = np.where(problem.aliased, np.nan, problem.by_target(variance))
        return self._by_predictor(np.sqrt(variances * self._noise_var))


class GroupedRidge(SeveralPenalties):
    """What `Ridge` is with ``groups=``."""

    _fit_type, _takes_devices = GroupedFit, True

    def __init__(self, regression: Regression, groups: Any) -> None:
        super().__init__(describe_groups(regression, groups))
        self.regression, self._observations = regression, regression.observations
        self._device = regression.design.device

    def __repr__(self) -> str:
        (n, p), count = self.regression.shape, len(self._description.design.terms)
        return f"Ridge({n} x {p}, {count} groups)"
