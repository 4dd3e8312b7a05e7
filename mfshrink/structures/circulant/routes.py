"""A periodic series or grid with gaps or unequal weights, which the FFT does not diagonalise."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import PencilProblem
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.engines.smoothers.diagonals import signal_variance
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.circulant.banded import Ring
from mfshrink.structures.circulant.eigenbasis import periodic_span
from mfshrink.structures.circulant.penalty import CirculantPenalty
from mfshrink.structures.circulant.pencil import CirculantPencil
from mfshrink.structures.circulant.smoother import BandedSmoother, CirculantSmoother
from mfshrink.structures.graph.dense import DensePenalty
from mfshrink.structures.graph.routes import SignalRegression, SmallPenaltyProblem, is_dense

# The direct solve costs the square of this per point, and conjugate gradients then do better.
_MOST_TAPS = 51
# A dense factorisation loses the root of this ratio of the penalty's eigenvalues in accuracy.
_DENSE_RANGE = 1e13


def uneven_problem(
    penalty: CirculantPenalty, weights: Array, data: Data, settings: Settings
) -> Problem:
    """The problem by the route that suits the size and the stencil."""
    pencil = CirculantPencil(penalty, weights)
    is_ring = len(penalty.grid) == 1 and penalty.stencil.size <= _MOST_TAPS
    is_ring &= settings.method != "iterative"
    is_small = is_dense(pencil.size, "auto" if is_ring else settings.method)
    if is_small and penalty.extremes[1] < _DENSE_RANGE * penalty.extremes[0]:
        dense = DensePenalty(
            pencil.root_adjoint(np.eye(pencil.size)), pencil.n_unit, shape=penalty.grid
        )
        return SmallPenaltyProblem(SignalRegression(dense, weights), data, settings)
    if is_ring:
        return BandedProblem(Ring(pencil), data, settings)
    return PeriodicProblem(pencil, weights, data, settings)


class BandedProblem(Problem):
    """A series with a short stencil: one direct solve for each lam, and everything is exact."""

    method = "direct: banded factorisation"

    def __init__(self, ring: Ring, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.ring, self.pencil = ring, ring.pencil
        self.n_observed, self.n_unit = np.count_nonzero(ring.weights), ring.pencil.n_unit

    def smoother(self, lam: float) -> BandedSmoother:
        return BandedSmoother(self.ring, lam)

    def span(self) -> Span:
        pencil = self.pencil
        span = periodic_span(pencil.operator, pencil.least_weight, pencil.weights.max())
        # One step changes the width of the smoother's kernel less than twofold.
        return replace(span, step=max(span.step, min(1.0, (self.ring.stencil.size - 1) / 2)))

    @cached_property
    def _varying(self) -> Array:
        """The targets, with 0 for any that the free waves fit to rounding."""
        y = self.data.filled
        return y * self.pencil.penalised_part(self.pencil.expand(y)).any(axis=0)

    def _terms_at(self, lam: float, y: Array, needs: Collection[str]) -> Terms:
        factor, weights = self.ring.factor(lam), self.pencil.weights
        sums: dict[str, Array | float] = {}
        if "log_det" in needs:
            sums["log_det"] = factor.log_determinant()
        if "df" in needs or "press" in needs:
            variances, slack = factor.inverse_diagonal()
            sums["df"], sums["residual_df"] = weights @ variances, slack.sum(where=weights > 0)
        if not {"rss", "energy", "press"}.isdisjoint(needs):
            _, residuals, sums["energy"] = factor.solve(y)
            sums["rss"] = weights @ residuals**2
        if "press" in needs:
            with np.errstate(divide="ignore", invalid="ignore"):
                sums["press"] = weights @ (residuals / slack[:, None]) ** 2
        return Terms(**{name: np.reshape(value, (1, -1)) for name, value in sums.items()})

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        y = self._varying
        targets = [y] if lams.shape[1] == 1 else np.hsplit(y, y.shape[1])

        def rows(start: int, stop: int) -> Terms:
            table = [zip(row, targets, strict=True) for row in lams[start:stop]]
            parts = [[self._terms_at(lam, y, needs) for lam, y in row] for row in table]
            return Terms.join([Terms.join(row, 1) for row in parts], 0)

        return Terms.join(map_ranges(rows, len(lams), 100 * y.size * len(lams)), 0)

    def loo_residuals(self, lam: float | Array) -> Array:
        def at(value: float, y: Array) -> Array:
            factor = self.ring.factor(value)
            with np.errstate(divide="ignore", invalid="ignore"):
                return factor.solve(y)[1] / factor.inverse_diagonal()[1][:, None]

        y = self.data.filled
        parts = [y] if np.ndim(lam) == 0 else np.hsplit(y, y.shape[1])
        residuals = np.hstack([at(*pair) for pair in zip(np.ravel(lam), parts, strict=True)])
        return np.where(np.isnan(self.data.values), np.nan, residuals)

    def _variance_at(self, lam: float) -> Array:
        return self.ring.factor(lam).inverse_diagonal()[0]


class PeriodicProblem(PencilProblem):
    """A grid, or a series with a wide stencil."""

    pencil: CirculantPencil

    def smoother(self, lam: float) -> CirculantSmoother:
        settings = self.settings
        return CirculantSmoother(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def _first_probes(self) -> int:
        return min(2, self.pencil.block)

    def _variance_at(self, lam: float) -> Array:
        if self.pencil.is_limit(lam):
            return self.pencil.free.variance()
        return signal_variance(self.smoother(lam), self.settings.probing)
