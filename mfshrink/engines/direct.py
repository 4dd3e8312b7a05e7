"""The direct engine: every lam costs one exact solve of ``W + lam P``, in about linear time.

A structure supplies a `System`. One that factorises for each lam supplies only the `Factor`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings, group_equal
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.estimate import Estimate
from mfshrink.parallel.passes import elementwise, reduce_rows
from mfshrink.parallel.threads import map_ranges
from mfshrink.probing.routes import Eigenvalues

SUMS_OF_SQUARES = frozenset({"penalised_rss", "rss", "press"})

# Central differences of sixth order in log(lam): truncation and rounding are both near 1e-13.
_LOG_STEP = 2.0**-6
_NODES = np.array([-3, -2, -1, 1, 2, 3])
_SLOPE = np.array([-1, 9, -45, 45, -9, 1]) / (60 * _LOG_STEP)


def widened(block: Array, count: int) -> Array:
    """A block of one column, or of `count`, as one of `count`."""
    if block.shape[1] == count:
        return block
    if block.flags.forc:  # `broadcast_to` takes as long as a short series' filter
        return np.ndarray(
            (len(block), count), block.dtype, block.data.toreadonly(), 0, (block.itemsize, 0)
        )
    return np.broadcast_to(block, (len(block), count))


class System(ABC):
    """The part of a directly solved problem that depends on neither lam nor y.

    Methods work on columns side by side: `y` is what `prepare` returns, and `lams` has one entry
    for each of its columns. A lam of 0 or infinity gives the limit.

    Attributes
    ----------
    method
        The name of the route.
    weights
        None for ones, or one column; or one column per target, where the system allows that.
    n_unit
        The dimension of the penalty's null space.
    """

    method: ClassVar[str]
    self_adjoint = True  # in the inner product of the weights
    size: int
    weights: Array | None
    n_unit: int

    @abstractmethod
    def span(self) -> Span:
        """The lams worth searching."""

    def prepare(self, y: Array) -> Array:
        """The data, with NaN in gaps, as other methods take it: still one column per target."""
        return y

    def scored(self, y: Array) -> Array:
        """The data that sums of squares are taken of. It may lack any of the null space."""
        return y

    def for_target(self, target: int) -> "System":
        """The system of one target alone."""
        return self

    @abstractmethod
    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        """At least these fields of `Terms`, each with an entry for every column."""

    @abstractmethod
    def solve(self, y: Array, lams: Array) -> tuple[Array, Array | None]:
        """The fitted values, and the coefficients if there are any."""

    def apply(self, block: Array, lam: float) -> tuple[Array, Array | None]:
        """As `solve`, for a block that has not been prepared, and a lam that will come again."""
        return self.solve(self.prepare(block), np.full(block.shape[1], lam))

    @abstractmethod
    def adjoint(self, block: Array, lam: float) -> Array:
        """The transposed smoother times such a block."""

    @abstractmethod
    def variance(self, y: Array, lams: Array) -> Array:
        """The posterior variance of each fitted value per unit of noise."""

    def leverage(self, y: Array, lams: Array) -> Array:
        """The smoother's diagonal, for data whose gaps have weight 0."""
        return self.variance(y, lams) * (1.0 if self.weights is None else self.weights)

    @abstractmethod
    def loo_residuals(self, y: Array, lams: Array) -> Array:
        """Each value minus the fit without it."""

    def blank(self, count: int) -> Array:
        """Prepared zeros, for questions that need no y."""
        return widened(self.prepare(np.broadcast_to(0.0, (self.size, 1))), count)

    def eigenvalues(self, lam: float) -> Eigenvalues | None:
        """Those of the smoother, if they are cheap."""
        return None

    def determinant_ratio(self, lam: float, points: Array) -> Array | None:
        """``det(t W + lam P) / det(W + lam P) / t^n_unit`` at complex t, if that is cheap."""
        return None


class Factor(ABC):
    """A factorisation of ``W + lam P``, for flat `weights`."""

    weights: Array

    @abstractmethod
    def solve(self, rhs: Array) -> Array:
        """The inverse times a block."""

    @abstractmethod
    def inverse_diagonal(self) -> Array:
        """The diagonal of the inverse."""

    @abstractmethod
    def log_determinant(self) -> float:
        """``log det(W + lam P) - rank(P) log(lam)``, less its limit for large lam if known."""

    def fit(self, y: Array) -> tuple[Array, Array, Array]:
        """For each column y: the fit z, ``y - z``, and the penalised RSS ``y' W (y - z)``."""
        fitted = self.solve(self.weights[:, None] * y)
        return fitted, y - fitted, self.weights @ (y * (y - fitted))

    def diagonals(self) -> tuple[Array, Array]:
        """The diagonal of the inverse, and one minus the leverages."""
        variances = self.inverse_diagonal()
        return variances, 1 - self.weights * variances


class FactoredSystem(DropsCaches, System):
    """A signal whose system is factorised anew for each lam. Gaps must have weight 0."""

    weights: Array
    _caches = ("_latest",)
    _latest: tuple[float, Factor] | None = None

    def __init__(self, weights: Array, n_unit: int) -> None:
        self.size, self.weights, self.n_unit = len(weights), weights[:, None], n_unit

    @abstractmethod
    def factor(self, lam: float) -> Factor:
        """The factorisation at this lam."""

    def _reused(self, lam: float) -> Factor:
        if (latest := self._latest) is None or latest[0] != lam:
            self._latest = latest = lam, self.factor(lam)
        return latest[1]

    def _by_lam(self, y: Array, lams: Array, compute: Callable[[Factor, Array], Array]) -> Array:
        """``compute(factor, its columns of y)`` for each distinct lam, side by side again."""
        values, groups = group_equal(lams)

        def parts(start: int, stop: int) -> Iterator[Array]:
            for lam, group in zip(values[start:stop], groups[start:stop], strict=True):
                part = compute(self.factor(lam), y if len(groups) == 1 else y[:, group])
                yield widened(part, len(group))

        runs = map_ranges(lambda *ends: list(parts(*ends)), len(groups), 100 * y.size)
        if len(groups) == 1:
            return runs[0][0]
        joined = np.hstack([part for run in runs for part in run])
        return joined[:, np.argsort(np.concatenate(groups))]

    def _filled(self, y: Array) -> Array:
        return np.where(y == y, y, 0.0)

    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        weights, names = self.weights[:, 0], [*needs, *["residual_df"] * ("df" in needs)]

        def rows(factor: Factor, y: Array) -> Array:
            sums: dict[str, Any] = {}
            if "log_det" in needs:
                sums["log_det"] = factor.log_determinant()
            if "df" in needs or "press" in needs:
                variances, complements = factor.diagonals()
                sums["df"] = weights @ variances
                sums["residual_df"] = complements.sum(where=weights > 0)
            if not SUMS_OF_SQUARES.isdisjoint(needs):
                _, residuals, sums["penalised_rss"] = factor.fit(self._filled(y))
                sums["rss"] = weights @ residuals**2
            if "press" in needs:
                with np.errstate(divide="ignore", invalid="ignore"):
                    sums["press"] = weights @ (residuals / complements[:, None]) ** 2
            return np.array([np.broadcast_to(sums[name], y.shape[1]) for name in names])

        return dict(zip(names, self._by_lam(y, lams, rows), strict=True))

    def solve(self, y: Array, lams: Array) -> tuple[Array, None]:
        return self._by_lam(y, lams, lambda factor, y: factor.fit(self._filled(y))[0]), None

    def apply(self, block: Array, lam: float) -> tuple[Array, None]:
        return self._reused(lam).fit(block)[0], None

    def adjoint(self, block: Array, lam: float) -> Array:
        return self.weights * self._reused(lam).solve(block)

    def variance(self, y: Array, lams: Array) -> Array:
        return self._by_lam(y, lams, lambda factor, _: factor.inverse_diagonal()[:, None])

    def loo_residuals(self, y: Array, lams: Array) -> Array:
        def residuals(factor: Factor, y: Array) -> Array:
            with np.errstate(divide="ignore", invalid="ignore"):
                return factor.fit(self._filled(y))[1] / factor.diagonals()[1][:, None]

        return np.where(y == y, self._by_lam(y, lams, residuals), np.nan)


class DirectSmoother(Smoother):
    """``(W + lam P)^-1 W`` for a `System` whose gaps have weight 0, with exact traces."""

    lam: float

    def __init__(self, system: System, lam: float, n_unit: int) -> None:
        self.self_adjoint = system.self_adjoint
        super().__init__(system.size, None if system.weights is None else system.weights[:, 0])
        self._system, self.lam, self.n_unit = system, lam, n_unit

    def solve(self, block: Array) -> Solution:
        return Solution(*self._system.apply(block, self.lam))

    def apply_adjoint(self, block: Array) -> Array:
        if self.symmetric:
            return self.apply(block)
        return np.ascontiguousarray(self._system.adjoint(block, self.lam))

    def eigenvalues(self) -> Eigenvalues | None:
        return self._system.eigenvalues(self.lam)

    def _df_terms(self, lams: Array) -> dict[str, Array]:
        return self._system.terms(self._system.blank(len(lams)), lams, ["df"])

    @cached_property
    def _df(self) -> float:
        return float(self._df_terms(np.array([self.lam]))["df"][0])

    @cached_property
    def _df_slope(self) -> float:
        """d(tr A) / d(log lam), which is tr A^2 - tr A, from the smaller of df and n - df."""
        terms = self._df_terms(self.lam * np.exp(_LOG_STEP * _NODES))
        curve = terms["df"]
        if "residual_df" in terms and terms["residual_df"][0] < curve[0]:
            curve = -terms["residual_df"]
        return min(0.0, float(_SLOPE @ (curve - curve[0])))

    def exact_trace(self, power: int) -> float | None:
        if power > 2 or self.eigenvalues():
            return super().exact_trace(power)
        return self._df if power == 1 else self._df + self._df_slope

    def exact_diagonal(self) -> Array:
        diagonal = self._system.leverage(self._system.blank(1), np.array([self.lam]))[:, 0]
        return np.clip(diagonal, 0, 1) if self.shrinks else diagonal

    def generating_function(self, points: Array) -> Array | None:
        """E(t^N) = det(t W + lam P) / det(W + lam P), at complex t off the negative real axis."""
        points = np.asarray(points, np.complex128)
        ratio = self._system.determinant_ratio(self.lam, points)
        return None if ratio is None else points**self.n_unit * ratio


class DirectProblem(Problem):
    """Evaluates many lams, or many targets, side by side."""

    def __init__(self, system: System, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.system, self.method, self.n_unit = system, system.method, system.n_unit
        self._y = system.prepare(data.values)

    @cached_property
    def _weights(self) -> Array | None:
        """With zeros in the gaps: one column, or one per target if they differ."""
        weights, observed = self.system.weights, self.data.observed
        if observed is None:
            return weights
        if weights is not None and weights.shape[1] > observed.shape[1]:
            return elementwise(np.multiply, weights, observed)
        return elementwise(np.multiply, observed, 1.0 if weights is None else weights)

    @cached_property
    def _uneven(self) -> bool:
        return self._weights is not None and self._weights.shape[1] > 1

    @cached_property
    def n_observed(self) -> Any:  # type: ignore[override]
        if self._weights is None:
            return self.system.size
        counts = reduce_rows(np.add, partial(np.count_nonzero, axis=0), self._weights, cost=4)
        return counts if self._uneven else int(counts[0])

    def smoother(self, lam: float) -> DirectSmoother:
        return DirectSmoother(self.system, lam, self.n_unit)

    def profile(self, needs: Collection[str]) -> Profile:
        return ExactProfile(self.system.span(), self.terms)

    @cached_property
    def _scored(self) -> Array:
        return self.system.scored(self._y)

    def _evaluate(
        self, lams: Array, needs: Collection[str], system: System | None = None
    ) -> dict[str, Array]:
        """The system's terms, of shape (lams, targets), with the longer axis side by side."""
        system = system or self.system
        if not SUMS_OF_SQUARES.isdisjoint(needs):
            y = self._scored
        else:
            y = self._y[:, :1] if lams.shape[1] == 1 and not self._uneven else self._y
        lams = widened(lams, y.shape[1])
        if by_rows := y.shape[1] >= min(len(lams), 8):
            parts = [system.terms(y, row, needs) for row in lams]
        else:
            parts = [
                system.for_target(j).terms(widened(y[:, j : j + 1], len(lams)), column, needs)
                for j, column in enumerate(lams.T)
            ]
        names = [name for name in parts[0] if name in needs or name == "residual_df"]
        tables = {name: np.array([part[name] for part in parts]) for name in names}
        return tables if by_rows else {name: table.T for name, table in tables.items()}

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return Terms(**self._evaluate(lams, needs))

    def df(self, lam: float | Array) -> Estimate:
        df = self._evaluate(np.reshape(lam, (1, -1)), ["df"])["df"][0]
        return Estimate.exact(df if np.ndim(lam) or self._uneven else df[0])

    def df_path(self, lams: Array) -> Estimate:
        df = self._evaluate(lams[:, None], ["df"])["df"]
        return Estimate.exact(df if self._uneven else df[:, 0])

    def _for_targets(
        self, method: Callable[..., Any], lam: float | Array, *args: Any, shared: bool = False
    ) -> Any:
        """Call a method of the system. If `shared`, its answer does not depend on y's values."""
        y = self._y[:, :1] if shared and np.ndim(lam) == 0 and not self._uneven else self._y
        lams = np.empty(y.shape[1])
        lams[:] = lam
        return method(y, lams, *args)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        return Solution(*self._for_targets(self.system.solve, lam))

    def solve_path(self, lams: Array) -> list[Solution]:
        if self.data.n_targets > 1:
            return [self.solve(lam) for lam in lams]
        fitted, coef = self.system.solve(widened(self._y, len(lams)), lams)
        columns = [slice(j, j + 1) for j in range(len(lams))]
        return [Solution(fitted[:, j], None if coef is None else coef[:, j]) for j in columns]

    def variance(self, lam: float | Array) -> Array:
        return self._for_targets(self.system.variance, lam, shared=True)

    def loo_residuals(self, lam: float | Array) -> Array:
        return self._for_targets(self.system.loo_residuals, lam)
