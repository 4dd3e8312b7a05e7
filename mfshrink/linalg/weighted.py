"""What the pencils of grids, periodic signals and general penalties share."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from mfshrink._arrays import column_products, scale_by
from mfshrink._devices.block import beside, moved_like, to_device
from mfshrink._types import Array
from mfshrink.linalg.cg import System, ratio_or_zero, solve
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.parallel.passes import elementwise

Iteration = Callable[..., tuple[Array, SolveReport]]  # `cg.solve`, bound to a system

# Columns share no work in a stencil or an FFT, so only small grids gain from solving several.
_CELLS_PER_BLOCK = 2**17
_SAMPLED = 50_000  # rows that are enough to tell how far weights have changed


def block_for(cells: int) -> int:
    """The number of grids of this size that are worth solving together."""
    return int(np.clip(_CELLS_PER_BLOCK // cells, 1, 8))


def relative_change(old: Array, new: Array) -> float:
    """Of blocks of weights: a root mean square that they weight themselves, at its worst."""
    old, new = (block[:: 1 + len(block) // _SAMPLED] for block in (old, new))
    change, middle = new - old, (new + old) / 2
    squares = column_products(change, change / (middle + 1e-300))
    return float(np.sqrt(squares / (middle.sum(axis=0) + 1e-300)).max())


class FreeSpace(Protocol):
    """Weighted least squares on a basis N of the null space of P."""

    @property
    def dimension(self) -> int: ...

    def solve(self, rhs: Array) -> Array:
        """``N (N'WN)^-1 N' rhs``."""

    def variance(self) -> Array:
        """The diagonal of that matrix."""


class NullSpacePencil(Pencil):
    """A pencil that solves for the null space of P apart from the iteration.

    With N a basis of it, ``x = N (N'GN)^-1 N' b + r``, and only r is iterated for. So neither an
    offset in y nor a huge lam costs digits.
    """

    free: FreeSpace
    penalty_diagonal: Array  # needed only where a root is known
    lam_limits: tuple[float, float]  # the lams that cannot be told from 0 and from infinity

    def has_root_at(self, lam: float) -> bool:
        """Whether a root is known, and is accurate enough to sample with at this lam."""
        return self.root_rows > 0

    def interpolates(self, lam: float) -> bool:
        """Whether lam is too small to tell from 0."""
        return lam <= self.lam_limits[0]

    def is_limit(self, lam: float) -> bool:
        """Whether lam is too large to tell from infinity."""
        return lam >= self.lam_limits[1]

    def solvable(self, lam: float) -> float:
        """A lam that the solver can handle, with the same smoother."""
        return min(max(lam, self.lam_limits[0]), self.lam_limits[1])

    @property
    def limit(self) -> FreeSpace:
        """The inverse at infinite lam."""
        return self.free

    def solve(
        self,
        rhs: Array,
        lam: float,
        rtol: float,
        max_iter: int | None,
        start: Array | None = None,
        system: System | None = None,
    ) -> tuple[Array, SolveReport]:
        """As for any pencil, given its `system` at lam if that is at hand."""
        free = self.limit if self.is_limit(lam) else self.free
        null_part = free.solve(placed := to_device(rhs, self.device))
        rest = elementwise(np.subtract, placed, self.gram(null_part))
        if self.is_limit(lam):
            return moved_like(null_part + free.solve(rest), rhs), SolveReport()
        if (start := to_device(start, self.device)) is not None:
            start = start - free.solve(self.gram(start))
        iterate = partial(solve, system or self.system(lam), max_iter=max_iter, start=start)
        solution, report = self._solve_rest(iterate, null_part, rest, lam, rtol)
        return moved_like(solution, rhs), report

    def _solve_rest(
        self, iterate: Iteration, null_part: Array, rest: Array, lam: float, rtol: float
    ) -> tuple[Array, SolveReport]:
        """The whole solution, from its null part and what that leaves of the right-hand side."""
        solution, report = iterate(rest, rtol=rtol)
        if not report.converged:
            # Near the null space the rest is too small to matter, and rounding may swamp it.
            sizes = (np.linalg.norm(part, axis=0) for part in (solution, solution + null_part))
            if (error := report.error * float(ratio_or_zero(*sizes).max())) <= rtol:
                report = SolveReport(report.iterations, error, StopReason.ESTIMATED)
        return elementwise(np.add, solution, null_part, out=solution), report


class WeightedPencil(NullSpacePencil):
    """W + lam P, for flat `weights` that may be zero. Its coefficients are the fitted values."""

    weights: Array
    _rounding = 0.0  # what `free` leaves of y at this share of its length is rounding error

    @cached_property
    def _roots(self) -> Array:
        return np.sqrt(self.weights)

    def matmat(self, coef: Array) -> Array:
        return scale_by(coef, self._roots)

    def rmatmat(self, whitened: Array) -> Array:
        return self.matmat(whitened)

    def gram(self, coef: Array) -> Array:
        return scale_by(coef, self.weights)

    def penalised_part(self, whitened: Array) -> Array:
        part = scale_by(whitened, beside(self.weights, whitened) > 0)
        for _ in range(2):  # the second pass removes the rounding of a large offset
            part -= self.matmat(self.free.solve(self.rmatmat(part)))
        if self._rounding:
            left, whole = np.linalg.norm(part, axis=0), np.linalg.norm(whitened, axis=0)
            part[:, left <= self._rounding * whole] = 0
        return part
