"""A model bound to its data: all that the search, a Fit and a Path ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate
from mfshrink.labels import Axis
from mfshrink.probing.diagonal import VARIANCE_BIAS, leverage, measure_diagonal, variances_resolved
from mfshrink.probing.probes import DEFAULT_MAX_PROBES, ProbeOptions
from mfshrink.probing.trace import trace


@dataclass(frozen=True)
class Settings:
    """How accurately to solve, and how to probe."""

    rtol: float = 1e-6
    max_iter: int | None = None
    probing: ProbeOptions = field(default_factory=ProbeOptions)
    method: str = "auto"

    @property
    def is_limited(self) -> bool:
        """Whether the user has put a limit on the work."""
        return self.max_iter is not None or self.probing.max_probes < DEFAULT_MAX_PROBES

    @property
    def may_fall_back(self) -> bool:
        """Whether the direct route may take over from a failed iteration."""
        return self.method == "auto" and not self.is_limited


@dataclass(frozen=True)
class Span:
    """The range of lam to search, scanned every `step` decades.

    At its ends the fit should be as good as at its limits. A minimum at an end is reported as
    `below` or `above`: give the end itself if the model cannot be solved at the limit.
    """

    low: float
    high: float
    below: float = 0.0
    above: float = np.inf
    step: float = 0.5
    # For a family with few members: the lam of each, in falling order. Only these are tried.
    members: Array | None = None
    # If only a part of the range is known so far: the ends of all of it, which `bounds` covers.
    whole: tuple[float, float] | None = None


class Problem(ABC):
    """A model, a response and settings. Blocks have one column per target.

    Where a method takes `lam`, it is a float for all targets or an array with one for each.

    Attributes
    ----------
    n_observed
        The number of positive weights; an array if targets differ.
    n_unit
        The number of unpenalised directions.
    exact
        Whether `terms` are exact, as opposed to approximations that `refine` improves.
    method
        The name of the route, which starts with "direct" or "iterative".
    """

    n_observed: Any
    n_unit: Any
    exact = True
    method = "direct"
    coef_labels: Axis | None = None

    def __init__(self, data: Data, settings: Settings) -> None:
        self.data, self.settings = data, settings

    @abstractmethod
    def smoother(self, lam: float) -> Smoother:
        """The smoother, with the data's gaps as zero weights."""

    @abstractmethod
    def span(self) -> Span:
        """The range that `terms` can be asked about. `refine` may widen it."""

    @abstractmethod
    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        """The named terms, for `lams` of shape (lams, 1), or (lams, targets) if targets differ."""

    def steps_to_decompose(self) -> float | None:
        """About the steps of an iteration that the direct route is worth, if there is one."""
        return None

    def lam_with_df(self, df: float) -> float | None:
        """The lam at which tr A is `df`, for a family in which it cannot be searched for."""
        return None

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        """Make `terms` more accurate near these lams. False if they were accurate already."""
        return False

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        """The most hopeful terms that the truth could have, at ascending lams over `Span.whole`.

        Sampling errors are counted relative to those at the best lams so far, `near`.
        """
        raise NotImplementedError

    def explore(self, doubtful: Array, near: Array, needs: Collection[str]) -> bool:
        """Tighten `bounds` at these lams or, if there are none, add any probes that are wanted.

        False if nothing was done.
        """
        return False

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        """`terms` that are fit to report, at any lam that can be solved."""
        return self.terms(lams, needs)

    def solve(self, lam: float | Array) -> Solution:
        """Fit the data."""
        y = self.data.filled
        if np.ndim(lam) == 0:
            return self.smoother(float(lam)).solve(y)
        values, groups = group_equal(np.asarray(lam))
        parts = [
            self.smoother(value).solve(np.ascontiguousarray(y[:, group]))
            for value, group in zip(values, groups, strict=True)
        ]
        return Solution.merge(parts, groups)

    def solve_path(self, lams: Array) -> list[Solution]:
        """Fit the data at each lam."""
        return [self.solve(lam) for lam in lams]

    def fitted(self, solution: Solution) -> Array:
        """The fitted values. Override this if a solution may leave them out."""
        assert solution.fitted is not None
        return solution.fitted

    def df(self, lam: float | Array) -> Estimate:
        """tr A: one number, or one per target if they differ."""
        if np.ndim(lam) == 0:
            return trace(self.smoother(float(lam)), **self.settings.probing.keywords())
        values, index = np.unique(lam, return_inverse=True)
        return self.df_path(values)[index]

    def df_path(self, lams: Array) -> Estimate:
        """tr A at each lam."""
        return Estimate.stack([self.df(lam) for lam in lams])

    def _leverages(self, lam: float) -> Array:
        return np.asarray(leverage(self.smoother(lam), **self.settings.probing.keywords())).ravel()

    def loo_residuals(self, lam: float | Array) -> Array:
        """Each observation minus its prediction from the others."""
        residuals = self.data.values - self.fitted(self.solve(lam))
        with np.errstate(divide="ignore", invalid="ignore"):
            return residuals / (1 - for_each_lam(lam, self._leverages))

    def one_sided(self, lam: float | Array) -> Array:
        """The last value of the fit to each point and those before it."""
        raise AttributeError("only Whittaker in one dimension and Spline have a one-sided filter")

    def variance(self, lam: float | Array) -> Array:
        """Posterior variances of the fitted values per unit of noise: (size, 1 or targets)."""
        return for_each_lam(lam, self._variance_at)

    def _variance_at(self, lam: float) -> Array:
        """The flat diagonal of X (X'WX + lam P)^-1 X'. This default serves positive weights."""
        smoother, options = self.smoother(lam), self.settings.probing
        leverages = measure_diagonal(smoother, VARIANCE_BIAS, options, variances_resolved).value
        if smoother.weights is None:
            return leverages
        if not smoother.weights.all():
            raise NotImplementedError("this model gives no standard errors inside gaps")
        return leverages / smoother.weights

    def coef_variance(self, lam: float | Array) -> Array:
        """Sampling variances of the coefficients per unit of noise: (p, 1 or targets)."""
        raise AttributeError("this model has no standard errors of coefficients")

    def predict(self, lam: float | Array, solution: Solution, new: Any, **options: Any) -> Array:
        """Values at new points: (points, targets)."""
        raise TypeError("this model has no values at new points: mark them as gaps in y and refit")

    def prediction_variance(self, lam: float | Array, new: Any, **options: Any) -> Array:
        """As `variance`, at new points."""
        raise TypeError("this model has no standard errors at new points")


def group_equal(values: Array) -> tuple[list[Any], list[Array]]:
    """The distinct values, and the indices that hold each."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return distinct.tolist(), np.split(np.argsort(inverse, kind="stable"), np.cumsum(counts)[:-1])


def for_each_lam(lam: float | Array, column: Callable[[float], Array]) -> Array:
    """A block with ``column(lam)`` for one lam, or for each target's, computed once per value."""
    values, index = np.unique(lam, return_inverse=True)
    return np.column_stack([column(float(value)) for value in values])[:, index.ravel()]
