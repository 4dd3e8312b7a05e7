"""A regression whose coefficients start from given values in place of zeros."""

from functools import cached_property

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Wrapped
from mfshrink.engines.smoothers.base import Smoother, Solution


class Started(Wrapped):
    """The problem of what the start leaves unfitted, with the start put back in its answers."""

    def __init__(self, rest: Problem, start: Array, offset: Array, level: float) -> None:
        super().__init__(rest)
        self._start, self._offset, self._level = start, offset, level

    @cached_property
    def data(self) -> Data:
        return self.inner.data.with_values(self.inner.data.values + self._offset)

    def smoother(self, lam: float) -> Smoother:
        smoother = self.inner.smoother(lam)
        smoother.start = self._start[:, 0]  # type: ignore[attr-defined]
        return smoother

    def _moved(self, solution: Solution, sign: int) -> Solution:
        assert solution.coef is not None and solution.intercept is not None
        coef = solution.coef + sign * self._start
        return Solution(None, coef, solution.intercept - sign * self._level, solution.report)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        return self._moved(self.inner.solve(lam, start and self._moved(start, -1)), 1)

    def solve_path(self, lams: Array) -> list[Solution]:
        return [self._moved(solution, 1) for solution in self.inner.solve_path(lams)]

    def fitted(self, solution: Solution) -> Array:
        return self.inner.fitted(self._moved(solution, -1)) + self._offset
