"""What a structure supplies to the spectral engine, and the smoother that follows from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mfshrink._arrays import (
    CACHED_ENTRIES,
    column_totals,
    least_positive,
    spans,
)
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import (
    Filter,
    Polynomial,
)
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.linalg.measure import relative_to
from mfshrink.parallel.passes import elementwise
from mfshrink.parallel.threads import map_ranges
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Eigenvalues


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
