"""The spectral engine: any filter, exactly, where a basis makes both W and P diagonal.

With eigenvalues mu and the coordinates c of y in that basis, a fit keeps the share f(mu / lam) of
each coordinate. After one transform every lam, and every criterion, is nearly free.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mfshrink._arrays import (
    CACHED_ENTRIES,
    column_products,
    column_totals,
    least_positive,
    quotient,
    spans,
)
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import (
    Filter,
    Polynomial,
    kept_shares,
    scan_step,
    transition,
)
from mfshrink.estimate import Estimate
from mfshrink.linalg.binning import binned
from mfshrink.linalg.limits import MAX_UNBINNED, NEAR_LIMIT_EXACT, ROUNDING_SQUARED
from mfshrink.linalg.measure import Measure, relative_to
from mfshrink.parallel.passes import elementwise
from mfshrink.parallel.threads import map_ranges
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Eigenvalues

_MOST_LOOKS = 120  # a penalty of high order spans hundreds of decades, and changes slowly over them
_LOO_ENTRIES = 2**23


@dataclass(frozen=True)
class Coordinates:
    """Targets in an eigenbasis: the amount of each vector, less a `level` that passes unchanged.

    `unfitted` is the whitened part outside the basis, if the basis does not span the data.
    """

    amounts: Array
    level: Array
    unfitted: Array | None = None


class Eigenbasis(ABC):
    """Vectors of which each has the eigenvalue ``weight / cost``, as often as `counts` says.

    Attributes
    ----------
    costs
        0 for an unpenalised vector.
    weights
        The flat weights of the observations, if they differ.
    n_outside
        The observed directions that are always dropped, and that are always kept.
    is_portable
        Whether it takes blocks that are on a device.
    """

    method: str
    size: int
    costs: Array
    weight = 1.0
    counts: Array | None = None
    weights: Array | None = None
    n_outside = (0, 0)
    has_equal_leverages = is_portable = False

    @property
    def n_observed(self) -> int:
        return self.size if self.weights is None else int(np.count_nonzero(self.weights))

    @cached_property
    def n_unit(self) -> int:
        is_free = self.costs == 0
        count = np.count_nonzero(is_free) if self.counts is None else self.counts[is_free].sum()
        return int(count) + self.n_outside[1]

    def nodes(self, some: slice = slice(None)) -> Array:
        """The eigenvalues."""
        return relative_to(self.weight, self.costs[some])

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and greatest finite eigenvalue; ones if there is none."""
        greatest = float(self.costs.max(initial=0))
        if not greatest:
            return 1.0, 1.0
        return self.weight / greatest, min(self.weight / least_positive(self.costs), 1e290)

    @abstractmethod
    def analyse(self, y: Array) -> Coordinates:
        """The coordinates of each column."""

    @abstractmethod
    def power(self, coordinates: Coordinates) -> Array:
        """Each vector's part of each target's weighted sum of squares, with rounding set to 0."""

    @abstractmethod
    def synthesise(self, coordinates: Coordinates, kept: Array) -> Solution:
        """The fit that keeps these shares, of shape (vectors, 1 or targets)."""

    @abstractmethod
    def left_out(self, coordinates: Coordinates, dropped: Array) -> Array:
        """Whitened leave-one-out residuals as (rows, lams, targets), from shares laid out alike.

        Both the residual and 1 - leverage are sums of dropped shares, so nothing cancels.
        """

    @abstractmethod
    def smoother(self, shrink: Filter, lam: float) -> Smoother:
        """The smoother of a filter."""

    def solve_once(
        self, y: Array, shrink: Filter, lam: float, settings: Settings
    ) -> Solution | None:
        """The fit at one given lam, if there is a quicker way than through its coordinates."""
        return None


class SignalEigenbasis(Eigenbasis):
    """An eigenbasis of a signal, which spans its observed points."""

    _rounding = ROUNDING_SQUARED

    @abstractmethod
    def _amounts(self, y: Array) -> Array:
        """The transform."""

    @abstractmethod
    def _signal(self, amounts: Array) -> Array:
        """Its inverse, which may overwrite the amounts."""

    @abstractmethod
    def leverages(self, shares: Array) -> Array:
        """The diagonal of the smoother that keeps each column of shares."""

    def _level(self, y: Array) -> Array:
        """Where constants pass unchanged, a large one need not cost digits."""
        return y[0]

    def analyse(self, y: Array) -> Coordinates:
        level = self._level(y)
        return Coordinates(self._amounts(y - level if level.any() else y), level)

    def _squares(self, amounts: Array) -> Array:
        return self.weight * amounts**2

    def power(self, coordinates: Coordinates) -> Array:
        power, is_free = (
            to_host(self._squares(coordinates.amounts)),
            np.flatnonzero(self.costs == 0),
        )
        total_weight = self.size * self.weight if self.weights is None else self.weights.sum()
        noise = self._rounding * power[is_free].sum(axis=0)
        noise += 1e-31 * total_weight * coordinates.level**2
        power[is_free] = 0
        power[:, ~(column_totals(None, power) > noise)] = 0
        return power

    def synthesise(self, coordinates: Coordinates, kept: Array) -> Solution:
        fitted = self._signal(elementwise(np.multiply, coordinates.amounts, kept))
        return Solution(fitted + coordinates.level if coordinates.level.any() else fitted)

    def left_out(self, coordinates: Coordinates, dropped: Array) -> Array:
        roots = np.sqrt(self.weight if self.weights is None else self.weights[:, None])
        parts = []
        for shares in dropped.swapaxes(0, 1):
            residuals, room = (
                roots * to_host(self._signal(coordinates.amounts * shares)),
                self.leverages(shares),
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                parts.append(np.where(roots > 0, residuals / room, 0))
        return np.stack(parts, axis=1)

    def apply(self, block: Array, kept: Array) -> Array:
        """The smoother that keeps these shares, times a block."""
        fitted = self.synthesise(self.analyse(block), kept[:, None]).fitted
        assert fitted is not None
        return fitted

    def apply_adjoint(self, block: Array, kept: Array) -> Array:
        return self.apply(block, kept)

    def solve_once(
        self, y: Array, shrink: Filter, lam: float, settings: Settings
    ) -> Solution | None:
        return Solution(self.smoother(shrink, lam).apply(y))

    def variance(self, kept: Array, lam: float) -> Array:
        """The diagonal of (W + lam P)^-1, given the shares that lam keeps."""
        return self.leverages(kept[:, None])[:, 0] / self.weight

    def smoother(self, shrink: Filter, lam: float) -> "SpectralSmoother":
        return SpectralSmoother(self, shrink, lam)


class SpectralSmoother(Smoother):
    """Any filter of a signal's eigenbasis. It is exact in every respect."""

    lam: float
    _caches = ("kept",)

    def __init__(self, basis: SignalEigenbasis, shrink: Filter, lam: float) -> None:
        super().__init__(basis.size, basis.weights)
        self.basis, self.filter, self.lam, self.n_unit = basis, shrink, lam, basis.n_unit
        self.portable = basis.is_portable

    def _at_each_vector(self, share: Callable[[Array, float], Array]) -> Array:
        """In pieces that stay in the cache."""
        shares = np.empty(len(self.basis.costs))

        def fill(start: int, stop: int) -> None:
            for piece in spans(stop, CACHED_ENTRIES // 2, start):
                shares[piece] = share(self.basis.nodes(piece), self.lam)

        map_ranges(fill, shares.size, 4 * shares.size)
        return shares

    @cached_property
    def kept(self) -> Array:
        """The eigenvalue at each vector."""
        return self._at_each_vector(self.filter.kept)

    def apply(self, block: Array) -> Array:
        is_identity = self.lam == 0 and self.weights is None
        return block.copy() if is_identity else self.basis.apply(block, self.kept)

    def apply_adjoint(self, block: Array) -> Array:
        return self.apply(block) if self.symmetric else self.basis.apply_adjoint(block, self.kept)

    def eigenvalues(self) -> Eigenvalues:
        return Eigenvalues(self.kept, self.basis.counts, self._at_each_vector(self.filter.dropped))

    def exact_trace(self, power: int) -> float:
        shares, counts = self.kept if power == 1 else self.kept**power, self.basis.counts
        return float(shares.sum() if counts is None else np.einsum("i,i", shares, counts))

    def exact_diagonal(self) -> Array:
        return self.basis.leverages(self.kept[:, None])[:, 0]

    def variance(self, options: ProbeOptions) -> Array:
        # In a gap the prior's part is that of ridge at the lam with the same slope at mu = 0.
        return self.basis.variance(self.kept, self.lam / float(self.filter.gain(np.zeros(()), 1.0)))

    def composed(self, polynomial: Polynomial) -> Smoother:
        return SpectralSmoother(self.basis, polynomial.of(self.filter), self.lam)


class SpectralProblem(Problem):
    """A filter of an eigenbasis. If that is large, the search for lam reads binned measures."""

    _is_searched = False
    _latest: Smoother | None = None

    def __init__(self, basis: Eigenbasis, shrink: Filter, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.basis, self.filter = basis, shrink
        self.method, self.n_observed = basis.method, basis.n_observed

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.basis.n_unit

    @property
    def response(self) -> Array:
        return self.data.placed if self.basis.is_portable else self.data.filled

    def filtered(self, shrink: Filter) -> Problem:
        return self.changed(filter=shrink, _latest=None)

    def after(self, profile: Profile) -> Problem:
        return self.changed(_is_searched=True)

    def smoother(self, lam: float) -> Smoother:
        # The fit, its df and its spectrum all want the same eigenvalues.
        if (smoother := self._latest) is None or smoother.lam != lam:
            smoother = self._latest = self.basis.smoother(self.filter, lam)
        return smoother

    @cached_property
    def coordinates(self) -> Coordinates:
        return self.basis.analyse(self.response)

    @property
    def _is_large(self) -> bool:
        return len(self.basis.costs) > MAX_UNBINNED

    def _measure(self, weights: Array, is_binned: bool) -> Measure:
        if not is_binned:
            return Measure(self.basis.nodes()[:, None], weights)
        costs, weights = binned(self.basis.costs, weights)
        return Measure(relative_to(self.basis.weight, costs)[:, None], weights)

    def _modes(self, is_binned: bool) -> Measure:
        basis = self.basis
        counts = np.ones(len(basis.costs)) if basis.counts is None else basis.counts
        modes = self._measure(counts[:, None], is_binned)
        if not any(basis.n_outside):
            return modes
        return modes.with_mass(0, basis.n_outside[0]).with_mass(np.inf, basis.n_outside[1])

    def _signal(self, is_binned: bool) -> Measure:
        signal = self._measure(self.basis.power(self.coordinates), is_binned)
        unfitted = self.coordinates.unfitted
        return (
            signal if unfitted is None else signal.with_mass(0, column_products(unfitted, unfitted))
        )

    @cached_property
    def _search_modes(self) -> Measure:
        return self._modes(self._is_large)

    @cached_property
    def _search_signal(self) -> Measure:
        return self._signal(self._is_large)

    def _terms(self, lams: Array, needs: Collection[str], *, searching: bool = True) -> Terms:
        if "press" in needs:
            return Terms(press=self._press(lams, searching))
        is_kept = searching or not self._is_large
        signal = modes = self._search_modes if is_kept else self._modes(False)
        if "rss" in needs or "penalised_rss" in needs:
            signal = self._search_signal if is_kept else self._signal(False)
        return spectral_terms(self.filter, signal, modes, lams, needs)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if not self.basis.n_outside[0] and (lams == 0).any():  # the criteria are 0/0, with limits
            lams = np.where(lams == 0, self.near_zero(), lams)
        return self._terms(lams, needs, searching=False)

    def near_zero(self) -> float:
        # Any lower, and a steep filter's residuals and n - df would both underflow.
        return max(
            1e-4 * self._span().low, self.basis.extremes[0] / transition(self.filter, 1e-90)[1]
        )

    def _span(self, noise: float = 1.0) -> Span:
        least, greatest = self.basis.extremes
        dropped = min(NEAR_LIMIT_EXACT, 1e-2 * noise)
        low = least / transition(self.filter, dropped)[1]
        high = min(greatest / transition(self.filter, NEAR_LIMIT_EXACT)[0], 1e300)
        decades = np.log10(high) - np.log10(low)
        is_vast = decades > _MOST_LOOKS / 2
        return Span(
            low, high, step=scan_step(self.filter) * (2 * decades / _MOST_LOOKS if is_vast else 1)
        )

    def profile(self, needs: Collection[str]) -> Profile:
        if is_for_df(needs):
            return ExactProfile(
                self._span(), self._terms, self._unbinned if self._is_large else None
            )
        # The best lam is about the noise variance over the coefficients' mean square, or more.
        weights, noise = self._search_signal.weights, 1.0
        if self.coordinates.unfitted is not None:
            noise = least_positive(quotient(weights[-1], weights.sum(axis=0) * self.n_observed))
        return ExactProfile(self._span(noise), self._terms)

    def _unbinned(self, near: Array, needs: Collection[str]) -> Profile:
        """For a given df, one exact trace takes out the error of binning."""
        exact = self.smoother(float(near[0])).exact_trace(1)
        ratio = exact / self._terms(near[:, None], needs).df.item()
        return ExactProfile(self._span(), partial(_with_scaled_df, self._terms, ratio))

    def _dropped(self, lams: Array) -> Array:
        return self.filter.dropped(self.basis.nodes()[:, None, None], lams)

    def _press(self, lams: Array, searching: bool) -> Array:
        if self.basis.has_equal_leverages:
            terms = self._terms(lams, ("rss", "df"), searching=searching)
            with np.errstate(divide="ignore", invalid="ignore"):
                return terms.rss * (self.n_observed / terms.residual_df) ** 2
        groups = spans(len(lams), _LOO_ENTRIES // self.response.size)
        parts = (self.basis.left_out(self.coordinates, self._dropped(lams[g])) for g in groups)
        press = np.concatenate([to_host(np.einsum("ijk,ijk->jk", part, part)) for part in parts])
        return press * (self._search_signal.weights.sum(axis=0) > 0)

    def loo_residuals(self, lam: float | Array) -> Array:
        basis, lams = self.basis, np.reshape(lam, (1, -1))
        whitened = to_host(basis.left_out(self.coordinates, self._dropped(lams))[:, 0])
        if basis.weights is None:
            return whitened / np.sqrt(basis.weight)
        roots = np.sqrt(basis.weights)[:, None]
        plain = self.data.values - to_host(
            self.fitted(self.solve(lam))
        )  # right for the rows of weight 0
        return np.divide(whitened, roots, out=plain, where=roots > 0)

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        basis, is_lone = self.basis, np.ndim(lam) == 0 and (lam == 0 or not self._is_searched)
        found = is_lone and basis.solve_once(self.response, self.filter, float(lam), self.settings)
        return found or basis.synthesise(self.coordinates, self._kept(lam))

    def _kept(self, lam: float | Array) -> Array:
        if self._is_large and np.ndim(lam) == 0:
            return self.smoother(float(lam)).kept[:, None]  # type: ignore[attr-defined]
        return kept_shares(self.filter, self.basis.nodes(), lam)

    def solve_path(self, lams: Array) -> list[Solution]:
        return [self.basis.synthesise(self.coordinates, self._kept(lam)) for lam in lams]

    def df(self, lam: float | Array) -> Estimate:
        if np.ndim(lam) == 0 and self._is_large:
            return Estimate.exact(self.smoother(float(lam)).exact_trace(1))
        df = self._terms(np.reshape(lam, (-1, 1)), ("df",), searching=False).df[:, 0]
        return Estimate.exact(df if np.ndim(lam) else df[0])

    def df_path(self, lams: Array) -> Estimate:
        return self.df(lams)


def _with_scaled_df(
    terms: Callable[..., Terms], ratio: float, lams: Array, needs: Collection[str]
) -> Terms:
    found = terms(lams, needs)
    return replace(found, df=found.df * ratio)
