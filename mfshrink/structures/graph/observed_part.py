"""A graph of which some connected components have no observed value."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate
from mfshrink.structures.graph.null_space import require_observed


class ObservedPart(Problem):
    """The problem of the other components, on `nodes`, with NaN at the rest.

    `components` has a column for each component of the whole graph, and `totals` its weight.
    """

    def __init__(
        self, part: Problem, nodes: Array, components: Any, totals: Array, data: Data
    ) -> None:
        super().__init__(data, part.settings)
        self._part, self._nodes, self._components, self._totals = part, nodes, components, totals
        self.n_observed, self.exact, self.method = part.n_observed, part.exact, part.method
        self.n_empty = np.count_nonzero(totals == 0) * data.n_targets

    @property
    def n_unit(self) -> Any:  # type: ignore[override]
        return self._part.n_unit

    def _on_all_nodes(self, block: Array) -> Array:
        full = np.full((len(self.data.values), block.shape[1]), np.nan)
        full[self._nodes] = block
        return full

    def _whole(self, solution: Solution) -> Solution:
        return replace(solution, fitted=self._on_all_nodes(self._part.fitted(solution)))

    def smoother(self, lam: float) -> Smoother:
        require_observed(self._components, self._totals)
        raise AssertionError("every component is observed")

    def span(self) -> Span:
        return self._part.span()

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self._part.terms(lams, needs)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self._part.final_terms(lams, needs)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        return self._part.refine(lams, needs)

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        return self._part.bounds(lams, near, needs)

    def explore(self, doubtful: Array, near: Array, needs: Collection[str]) -> bool:
        return self._part.explore(doubtful, near, needs)

    def solve(self, lam: float | Array) -> Solution:
        return self._whole(self._part.solve(lam))

    def solve_path(self, lams: Array) -> list[Solution]:
        return [self._whole(solution) for solution in self._part.solve_path(lams)]

    def df(self, lam: float | Array) -> Estimate:
        return self._part.df(lam)

    def df_path(self, lams: Array) -> Estimate:
        return self._part.df_path(lams)

    def variance(self, lam: float | Array) -> Array:
        return self._on_all_nodes(self._part.variance(lam))

    def loo_residuals(self, lam: float | Array) -> Array:
        return self._on_all_nodes(self._part.loo_residuals(lam))
