"""A model bound to its data: all that the search, a Fit and a Path ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from mfshrink._arrays import contiguous
from mfshrink._checks import check_choice, check_integer, check_number
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.profile import Profile
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.errors import RouteLimit
from mfshrink.estimate import Estimate
from mfshrink.labels import Axis
from mfshrink.probing.diagonal import VARIANCE_BIAS, measure_diagonal
from mfshrink.probing.probes import DEFAULT_MAX_PROBES, ProbeOptions, Probes
from mfshrink.probing.trace import trace


@dataclass(frozen=True)
class Settings:
    """How accurately to solve, and how to probe."""

    rtol: float = 1e-6
    max_iter: int | None = None
    probing: ProbeOptions = field(default_factory=ProbeOptions)
    method: str = "auto"
    # For one of several penalties whose best scores are compared: a guess at its lam, or NaN.
    rival_lam: float | None = None
    is_criterion_named: bool = False  # the user asked for its minimum, wherever that lies

    @classmethod
    def read(cls, rtol: float, max_iter: int | None, method: str, *probing: Any) -> "Settings":
        """Check the options that `smoother`, `fit` and `path` share."""
        limit = None if max_iter is None else check_integer(max_iter, "max_iter", 0)
        rtol = check_number(rtol, "rtol", 0, 1, strict=True)
        check_choice(method, "method", ("auto", "direct", "iterative"))
        return cls(rtol, limit, ProbeOptions.read(*probing), method)

    @property
    def is_limited(self) -> bool:
        """Whether the user has put a limit on the work."""
        return self.max_iter is not None or self.probing.max_probes < DEFAULT_MAX_PROBES

    @property
    def may_fall_back(self) -> bool:
        """Whether the direct route may take over from a failed iteration."""
        return self.method == "auto" and not self.is_limited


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
        Whether the route is direct, so that its results have no error to speak of.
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

    @property
    def response(self) -> Array:
        """The targets with 0 in their gaps, on the side where this problem works on them."""
        return self.data.filled

    @abstractmethod
    def smoother(self, lam: float) -> Smoother:
        """The smoother, with the data's gaps as zero weights."""

    @abstractmethod
    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        """The named terms, fit to report, for `lams` of shape (lams, 1 or targets)."""

    @abstractmethod
    def profile(self, needs: Collection[str]) -> Profile:
        """Where a search that reads these terms begins."""

    def after(self, profile: Any) -> "Problem":
        """The same problem, whose solves start from what a search has found."""
        return self

    def changed(self, **attributes: Any) -> Self:
        """A copy with other attributes, which shares what has been computed."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def near_zero(self) -> float:
        """A positive lam at which every result has reached its limit at 0, to about 7 digits."""
        profile = self.profile(NEEDS["gcv"])
        if whole := profile.span().whole:
            return whole[0]
        return 1e-4 * (profile.refined(np.zeros(1), NEEDS["gcv"]) or profile).span().low

    def steps_to_decompose(self) -> float | None:
        """About the steps of an iteration that the direct route is worth, if there is one."""
        return None

    def lam_with_df(self, df: float) -> Any:
        """The lam at which tr A is `df`, for a family in which it cannot be searched for."""
        return None

    def filtered(self, shrink: Filter) -> "Problem | None":
        """The same problem under another filter than ridge's, if that costs nothing more."""
        return None

    def mapped(self, change: "Callable[[Problem], Problem]") -> "Problem":
        """``change(self)``, unless this problem only wraps another, which is then changed."""
        return change(self)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        """Fit the data. An iteration may `start` from a like problem's solution."""
        y = self.response
        if np.ndim(lam) == 0:
            return self.smoother(float(lam)).solve(y)
        values, groups = group_equal(np.asarray(lam))
        parts = [
            self.smoother(value).solve(contiguous(y[:, group]))
            for value, group in zip(values, groups, strict=True)
        ]
        return Solution.merge(parts, groups)

    def solve_path(self, lams: Array) -> list[Solution]:
        """Fit the data at each lam."""
        return [self.solve(lam) for lam in lams]

    def fitted(self, solution: Solution) -> Array:
        """The fitted values. Override this if a solution may leave them out.

        They are on the side of the `response`.
        """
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
        return measure_diagonal(self.smoother(lam), VARIANCE_BIAS, self.settings.probing).value

    @cached_property
    def pinned(self) -> Array:
        """The rows that an unpenalised direction fits alone, so that no others can predict them."""
        if not self.n_unit:
            return np.empty(0, np.intp)
        noise = Probes(0, 0, 2).normals(len(self.data.values))
        try:
            missed = noise - to_host(self.smoother(np.inf).apply(noise))
        except RouteLimit:  # those directions are not known
            return np.empty(0, np.intp)
        return np.flatnonzero(np.abs(missed).max(axis=1) < 1e-8)

    def loo_residuals(self, lam: float | Array) -> Array:
        """Each observation minus its prediction from the others."""
        residuals = self.data.values - to_host(self.fitted(self.solve(lam)))
        with np.errstate(divide="ignore", invalid="ignore"):
            return residuals / (1 - for_each_lam(lam, self._leverages))

    def one_sided(self, lam: float | Array) -> Array:
        """The last value of the fit to each point and those before it."""
        raise AttributeError("only Whittaker in one dimension and Spline have a one-sided filter")

    def variance(self, lam: float | Array) -> Array:
        """Posterior variances of the fitted values per unit of noise: (size, 1 or targets)."""
        return for_each_lam(lam, lambda at: self.smoother(at).variance(self.settings.probing))

    def coef_variance(self, lam: float | Array) -> Array:
        """Sampling variances of the coefficients per unit of noise: (p, 1 or targets)."""
        raise AttributeError("this model has no standard errors of coefficients")

    def curve(self, lam: float | Array) -> Any:
        """For a model along one axis, its fit as a function that needs no data."""
        raise TypeError("this model has no values at new points: mark them as gaps in y and refit")

    def predict(self, lam: float | Array, solution: Solution, new: Any, **options: Any) -> Array:
        """Values at new points: (points, targets)."""
        return self.curve(lam).predict(new, **options)

    def prediction_variance(self, lam: float | Array, new: Any, **options: Any) -> Array:
        """As `variance`, at new points."""
        raise TypeError("this model has no standard errors at new points")


class Wrapped:
    """A problem that answers as its `inner` one does, except where a subclass says otherwise."""

    def __init__(self, inner: Problem) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":  # unpickling asks before there is any state
            raise AttributeError(name)
        return getattr(self.inner, name)

    def mapped(self, change: Callable[[Problem], Problem]) -> Problem:
        return replaced(self, inner=self.inner.mapped(change)).as_problem()

    def after(self, profile: Profile) -> Problem:
        return self.mapped(lambda inner: inner.after(profile))

    def as_problem(self) -> Problem:
        return cast(Problem, self)


def group_equal(values: Array) -> tuple[list[Any], list[Array]]:
    """The distinct values, and the indices that hold each."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return distinct.tolist(), np.split(np.argsort(inverse, kind="stable"), np.cumsum(counts)[:-1])


def group_columns(mask: Array) -> list[Array]:
    """The indices of each set of equal columns."""
    patterns: dict[bytes, int] = {}
    keys = [patterns.setdefault(column.tobytes(), len(patterns)) for column in mask.T]
    return group_equal(np.array(keys))[1]


def for_each_lam(lam: float | Array, column: Callable[[float], Array]) -> Array:
    """A block with ``column(lam)`` for one lam, or for each target's, computed once per value."""
    values, index = np.unique(lam, return_inverse=True)
    return np.column_stack([column(float(value)) for value in values])[:, index.ravel()]
