"""A graph of which some connected components have no observed value."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Wrapped
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.structures.graph.null_space import require_observed


class ObservedPart(Wrapped):
    """The problem of the other components, on `nodes`, with NaN at the rest.

    `components` has a column for each component of the whole graph, and `totals` its weight.
    """

    def __init__(
        self, part: Problem, nodes: Array, components: Any, totals: Array, data: Data
    ) -> None:
        super().__init__(part)
        self.data, self._nodes, self._components, self._totals = data, nodes, components, totals
        self.n_empty = np.count_nonzero(totals == 0) * data.n_targets

    def _on_all_nodes(self, block: Array) -> Array:
        full = np.full((len(self.data.values), block.shape[1]), np.nan)
        full[self._nodes] = block
        return full

    def _whole(self, solution: Solution) -> Solution:
        return replace(solution, fitted=self._on_all_nodes(self.inner.fitted(solution)))

    def smoother(self, lam: float) -> Smoother:
        require_observed(self._components, self._totals)
        raise AssertionError("every component is observed")

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        if start is not None and start.fitted is not None:
            start = Solution(start.fitted[self._nodes])
        return self._whole(self.inner.solve(lam, start))

    def solve_path(self, lams: Array) -> list[Solution]:
        return [self._whole(solution) for solution in self.inner.solve_path(lams)]

    def variance(self, lam: float | Array) -> Array:
        return self._on_all_nodes(self.inner.variance(lam))

    def loo_residuals(self, lam: float | Array) -> Array:
        return self._on_all_nodes(self.inner.loo_residuals(lam))
