"""Direct solves with ``W + lam D'D``, where D lays one stencil at every point of a ring."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.circulant.free_waves import FreeWaves
from mfshrink.structures.circulant.penalty import wrapped
from mfshrink.structures.circulant.pencil import CirculantPencil


class Ring:
    """The part of the problem that does not depend on lam.

    Time is O(n m^2) per lam and memory O(n m), for n points and a stencil of m <= n taps.
    """

    def __init__(self, pencil: CirculantPencil) -> None:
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
        self.weights = pencil.weights[self.points]

    def __reduce__(self) -> tuple[type, tuple[CirculantPencil]]:
        return Ring, (self.pencil,)

    @cached_property
    def log_scale(self) -> float:
        """The limit of ``log det(W + lam P) - rank(P) log lam`` for large lam."""
        penalty = self.pencil.operator
        logs = np.log(np.where(penalty.symbol > 0, penalty.symbol, 1))
        return penalty.total(logs) + self.pencil.free.log_determinant

    def factor(self, lam: float) -> "BandedFactor | FreeFactor":
        if self.pencil.is_limit(lam):
            return FreeFactor(self.pencil.free)
        return BandedFactor(self, self.pencil.solvable(lam))


class BandedFactor:
    """The factorisation at one positive, finite lam."""

    def __init__(self, ring: Ring, lam: float) -> None:
        from mfshrink.structures.circulant.kernels import factorise

        self._ring, self._lam = ring, lam
        size = ring.weights.size
        self._factor = np.zeros((size, min(size, 2 * ring.stencil.size - 1)), np.complex128)
        self._factor[:, 0] = ring.weights
        row = np.empty_like(self._factor[0])
        factorise(self._factor, ring.starts, ring.firsts, ring.stencil, float(lam), row)

    def log_determinant(self) -> float:
        """Minus the sum of log(1 - q) over the smoother's eigenvalues q, but for the free waves."""
        ring = self._ring
        logs = np.log(self._factor[:, 0].real / self._lam).sum()
        return float(logs + ring.pencil.nullity * np.log(self._lam) - ring.log_scale)

    def solve(self, block: Array, *, weighted: bool = True) -> tuple[Array, Array, Array]:
        """For each column y: the solution z for ``W y``, ``y - z``, and ``y' W (y - z)``.

        Unless `weighted`, the right-hand side is y itself.
        """
        from mfshrink.structures.circulant.kernels import substitute

        ring = self._ring
        weights = ring.weights if weighted else np.ones(ring.weights.size)
        fitted, residuals = np.empty(block.shape), np.empty(block.shape)
        energies = np.empty(block.shape[1])

        def part(start: int, stop: int) -> None:
            (z, e), space = np.empty((2, len(block))), np.empty(len(block), np.complex128)
            for column in range(start, stop):
                energies[column] = substitute(
                    self._factor, weights, block[:, column][ring.points], z, e, space
                )
                fitted[:, column], residuals[:, column] = z[ring.places], e[ring.places]

        map_ranges(part, block.shape[1], 30 * self._factor.size * block.shape[1])
        return fitted, residuals, energies

    def inverse_diagonal(self) -> tuple[Array, Array]:
        """The diagonal of the inverse, and one minus the leverages, both to relative accuracy."""
        from mfshrink.structures.circulant.kernels import invert_diagonal

        variances, slack = np.empty((2, len(self._factor)))
        window = np.zeros((self._factor.shape[1],) * 2, np.complex128)
        invert_diagonal(
            self._factor, self._ring.weights, variances, slack, window, window[0].copy()
        )
        return variances[self._ring.places], slack[self._ring.places]


class FreeFactor:
    """The same answers for infinite lam."""

    def __init__(self, free: FreeWaves) -> None:
        self._free = free

    def log_determinant(self) -> float:
        return 0.0

    def solve(self, block: Array, *, weighted: bool = True) -> tuple[Array, Array, Array]:
        free = self._free
        residuals = free.residuals(block) if weighted else block - free.solve(block)
        return block - residuals, residuals, free.weights @ residuals**2

    def inverse_diagonal(self) -> tuple[Array, Array]:
        variances = self._free.variance()
        return variances, 1 - self._free.weights * variances
