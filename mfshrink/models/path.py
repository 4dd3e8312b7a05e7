"""Fits of one model at many values of lam."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._borrowed import computes_later
from mfshrink._devices.block import as_users, users_stack
from mfshrink._devices.device import Device, is_foreign
from mfshrink._pickling import Result
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, score
from mfshrink.engines.problem import Problem
from mfshrink.engines.smoothers.base import Solution
from mfshrink.estimate import Estimate
from mfshrink.fitting.search import Choice
from mfshrink.labels import label_path
from mfshrink.linalg.report import SolveReport
from mfshrink.models.saving import rule_of

_COUNT = 40
_ITERATED = 10.0**-1.5, 10.0**2.5  # times the best lam; smaller ones take many more steps


def default_lams(problem: Problem, choice: Choice) -> Array:
    """Rising lams that show how the fit changes, among which is the best unless that is a limit."""
    assert choice.profile is not None
    span = choice.profile.span()
    best = float(np.clip(choice.lam[0], span.low, span.high))
    if span.members is not None:
        members = np.sort(span.members)
        return np.union1d(members[:: -(-len(members) // _COUNT)], choice.lam)
    # From a fit with 99% of the df that it can have, to one with almost none to lose.
    grid = np.geomspace(span.low, span.high, _COUNT)
    df = choice.profile.terms(grid[:, None], ("df",)).df.mean(axis=1)
    low = grid[max(int(np.sum(df - df[-1] > 0.99 * (df[0] - df[-1]))) - 1, 0)]
    high = grid[min(int(np.sum(df - df[-1] > 0.05)), _COUNT - 1)]
    if not choice.at_boundary[0] or not low < high:
        low, high = min(low, best / 10), max(high, best * 10)
    if not problem.exact and not choice.at_boundary[0]:
        low, high = max(low, best * _ITERATED[0]), min(high, best * _ITERATED[1])
    lams = np.geomspace(low, high, _COUNT)
    if not choice.at_boundary[0]:
        lams[np.argmin(np.abs(np.log(lams / best)))] = best
    return lams


@computes_later
class Path(Result):
    """One row per lam, in the order given. Whatever costs extra is computed on first use.

    Attributes
    ----------
    lams
        The values of lam.
    criterion
        The name of the criterion behind `score`.
    method
        The name of the route that ran.
    solve
        The worst iteration count, error and stop reason over the path.
    """

    def __init__(
        self, problem: Problem, lams: Array, solutions: list[Solution], criterion: str
    ) -> None:
        self.criterion, self.method = criterion, problem.method
        self.solve = SolveReport.worst(solution.report for solution in solutions)
        self._problem, self._solutions, self._layout = problem, solutions, problem.data.layout
        self._lams, self.lams = lams, lams.copy()

    def _like_y(self, blocks: Iterable[Array]) -> Array:
        return users_stack(list(map(self._layout.like_y, blocks)), self._layout.device)

    def _rows(self, name: str) -> Any:
        rows = [getattr(solution, name) for solution in self._solutions]
        return None if rows[0] is None else self._layout.by_target(np.array(rows))

    @cached_property
    def coef(self) -> Any:
        """The coefficients; None for a model that has none."""
        coef = self._rows("coef")
        return (
            None
            if coef is None
            else as_users(
                label_path(coef, self._lams, self._problem.coef_labels), self._layout.device
            )
        )

    @cached_property
    def intercept(self) -> Any:
        """The intercepts; None for a model that has no coefficients."""
        return as_users(self._rows("intercept"), self._layout.device)

    @cached_property
    def fitted(self) -> Array:
        """The fitted values."""
        return self._like_y(map(self._problem.fitted, self._solutions))

    @cached_property
    def loo_residuals(self) -> Array:
        """y minus its prediction from the other observations."""
        return self._like_y(map(self._problem.loo_residuals, self._lams))

    @cached_property
    def df(self) -> Estimate:
        """The degrees of freedom."""
        df = self._problem.df_path(self._lams)
        return df.rearranged(self._layout.by_target if np.ndim(df.value) > 1 else np.array)

    @cached_property
    def score(self) -> Array:
        """The criterion: lower is better, and undefined is infinite."""
        problem = self._problem
        problem.data.require_squarable()
        terms = problem.terms(self._lams[:, None], NEEDS[self.criterion])
        return self._layout.by_target(
            score(self.criterion, terms, problem.n_observed, problem.n_unit)
        )

    def predict(self, new: Any, deriv: int = 0) -> Array:
        """What `Fit.predict` gives, as a plain array with a row per lam."""
        problem, layout, parts = self._problem, self._layout, self._solutions
        if parts[0].intercept is None:
            pairs = zip(self._lams, parts, strict=True)
            blocks = [problem.predict(lam, part, new, deriv=deriv) for lam, part in pairs]
            return layout.by_target(np.array(blocks))
        # One pass over the new rows serves every lam.
        coef, intercept = (np.hstack([getattr(p, n) for p in parts]) for n in ("coef", "intercept"))
        block = rule_of(problem, None, Solution(None, coef, intercept), layout).predict(new, deriv)
        values = layout.by_target(block.reshape(len(block), len(parts), -1).swapaxes(0, 1))
        return as_users(values, Device(new) if is_foreign(new) else None)

    def summary(self) -> str:
        """A table of lam, df and the criterion, averaged over targets."""
        columns = (np.reshape(c, (len(self.lams), -1)).mean(1) for c in (self.df.value, self.score))
        rows = zip(self.lams, *columns, strict=True)
        lines = ["".join(f"{cell:14.6g}" for cell in row) for row in rows]
        return "\n".join([f"{'lam':>14}{'df':>14}{self.criterion:>14}", *lines])

    def __repr__(self) -> str:
        return f"Path({len(self.lams)} values of lam, {self.lams.min():g} to {self.lams.max():g})"
