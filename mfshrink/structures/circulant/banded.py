"""Direct solves with ``W + lam D'D``, where D lays one stencil at every point of a circle."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.direct import Factor, FactoredSystem
from mfshrink.engines.profile import Span
from mfshrink.engines.smoothers.pencil import limit_eigenvalues
from mfshrink.parallel.threads import map_ranges
from mfshrink.probing.routes import Eigenvalues
from mfshrink.structures.circulant.free_waves import FreeWaves
from mfshrink.structures.circulant.penalty import wrapped
from mfshrink.structures.circulant.pencil import CirculantPencil

_BEYOND_RANGE = 100.0  # the search goes this much further than an iterative one
_MOST_LOOKS = 60


class BandedSystem(FactoredSystem):
    """The points are interleaved from both ends, which folds the circulant into a band.

    Time is O(n m^2) per lam and memory O(n m), for n points and a stencil of m <= n taps.
    """

    method = "direct: banded factorisation"

    def __init__(self, pencil: CirculantPencil) -> None:
        super().__init__(pencil.weights, pencil.nullity)
        penalty, size = pencil.operator, pencil.size
        self.pencil, self.stencil = pencil, wrapped(penalty.stencil, penalty.grid)
        taps = self.stencil.size
        points = np.arange(size)
        self.places = np.minimum(2 * points, 2 * (size - points) - 1)
        self.points = np.empty(size, np.intp)
        self.points[self.places] = points
        firsts = np.minimum(self.places, np.roll(self.places, 1 - taps))
        firsts[size - taps + 1 :] = 0
        self.starts = np.argsort(firsts, kind="stable")
        self.firsts = firsts[self.starts]
        self.folded_weights = pencil.weights[self.points]

    def __reduce__(self) -> tuple[type, tuple[CirculantPencil]]:
        return BandedSystem, (self.pencil,)

    @cached_property
    def log_scale(self) -> float:
        """The limit of ``log det(W + lam P) - rank(P) log lam`` for large lam."""
        penalty = self.pencil.operator
        logs = np.log(np.where(penalty.symbol > 0, penalty.symbol, 1))
        return penalty.total(logs) + self.pencil.free.log_determinant

    def span(self) -> Span:
        least, most = self.pencil.lam_range
        low, high = least / _BEYOND_RANGE, min(most * _BEYOND_RANGE, 1e300)
        # One step changes the width of the smoother's kernel less than twofold.
        step = np.clip((self.stencil.size - 1) / 2, 0.5, 1)
        return Span(low, high, step=max(step, (np.log10(high) - np.log10(low)) / _MOST_LOOKS))

    def scored(self, y: Array) -> Array:
        """With 0 for any target that lies in the null space, to rounding."""
        y = self._filled(y)
        return y * self.pencil.penalised_part(self.pencil.matmat(y)).any(axis=0)

    def eigenvalues(self, lam: float) -> Eigenvalues | None:
        return limit_eigenvalues(self.pencil, lam)

    def factor(self, lam: float) -> Factor:
        if self.pencil.is_limit(lam):
            return FreeFactor(self.pencil.free)
        return BandedFactor(self, self.pencil.solvable(lam))


class BandedFactor(Factor):
    """The factorisation at one positive, finite lam."""

    def __init__(self, system: BandedSystem, lam: float) -> None:
        from mfshrink.structures.circulant.kernels import factorise

        self._system, self._lam, self.weights = system, lam, system.pencil.weights
        size = system.folded_weights.size
        self._factor = np.zeros((size, min(size, 2 * system.stencil.size - 1)), np.complex128)
        self._factor[:, 0] = system.folded_weights
        row = np.empty_like(self._factor[0])
        factorise(self._factor, system.starts, system.firsts, system.stencil, float(lam), row)

    def log_determinant(self) -> float:
        """Minus the sum of log(1 - q) over the smoother's eigenvalues q, but for the free waves."""
        system = self._system
        logs = np.log(self._factor[:, 0].real / self._lam).sum()
        return float(logs + system.pencil.nullity * np.log(self._lam) - system.log_scale)

    def solve(self, rhs: Array) -> Array:
        return self._substitute(rhs, np.ones(len(rhs)))[0]

    def fit(self, y: Array) -> tuple[Array, Array, Array]:
        return self._substitute(y, self._system.folded_weights)

    def _substitute(self, block: Array, weights: Array) -> tuple[Array, Array, Array]:
        from mfshrink.structures.circulant.kernels import substitute

        system = self._system
        fitted, residuals = np.empty(block.shape), np.empty(block.shape)
        penalised_rss = np.empty(block.shape[1])

        def part(start: int, stop: int) -> None:
            (z, e), space = np.empty((2, len(block))), np.empty(len(block), np.complex128)
            for column in range(start, stop):
                penalised_rss[column] = substitute(
                    self._factor, weights, block[:, column][system.points], z, e, space
                )
                fitted[:, column], residuals[:, column] = z[system.places], e[system.places]

        map_ranges(part, block.shape[1], 30 * self._factor.size * block.shape[1])
        return fitted, residuals, penalised_rss

    def inverse_diagonal(self) -> Array:
        return self.diagonals()[0]

    def diagonals(self) -> tuple[Array, Array]:
        """Both are found to relative accuracy."""
        from mfshrink.structures.circulant.kernels import invert_diagonal

        variances, complements = np.empty((2, len(self._factor)))
        window = np.zeros((self._factor.shape[1],) * 2, np.complex128)
        invert_diagonal(
            self._factor,
            self._system.folded_weights,
            variances,
            complements,
            window,
            window[0].copy(),
        )
        return variances[self._system.places], complements[self._system.places]


class FreeFactor(Factor):
    """The same answers for infinite lam."""

    def __init__(self, free: FreeWaves) -> None:
        self._free, self.weights = free, free.weights

    def log_determinant(self) -> float:
        return 0.0

    def solve(self, rhs: Array) -> Array:
        return self._free.solve(rhs)

    def fit(self, y: Array) -> tuple[Array, Array, Array]:
        residuals = self._free.residuals(y)
        return y - residuals, residuals, self.weights @ residuals**2

    def inverse_diagonal(self) -> Array:
        return self._free.variance()
