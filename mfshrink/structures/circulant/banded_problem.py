"""A periodic series with gaps or unequal weights, and a short stencil."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.circulant.banded import Ring
from mfshrink.structures.circulant.smoother import BandedSmoother

_NEAR_LIMIT = 1e-2  # beyond the pencil's range, which is for iterations
_MOST_LOOKS = 60


class BandedProblem(Problem):
    """A series with a short stencil: one direct solve for each lam, and everything is exact."""

    method = "direct: banded factorisation"

    def __init__(self, ring: Ring, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.ring, self.pencil = ring, ring.pencil
        self.n_observed, self.n_unit = np.count_nonzero(ring.weights), ring.pencil.nullity

    def smoother(self, lam: float) -> BandedSmoother:
        return BandedSmoother(self.ring, lam)

    def profile(self, needs: Collection[str]) -> Profile:
        least, most = self.pencil.lam_range
        low, high = _NEAR_LIMIT * least, min(most / _NEAR_LIMIT, 1e300)
        # One step changes the width of the smoother's kernel less than twofold.
        step = np.clip((self.ring.stencil.size - 1) / 2, 0.5, 1)
        step = max(step, (np.log10(high) - np.log10(low)) / _MOST_LOOKS)
        return ExactProfile(Span(low, high, step=step), self.terms)

    @cached_property
    def _varying(self) -> Array:
        """The targets, with 0 for any that the free waves fit to rounding."""
        y = self.data.filled
        return y * self.pencil.penalised_part(self.pencil.matmat(y)).any(axis=0)

    def _terms_at(self, lam: float, y: Array, needs: Collection[str]) -> Terms:
        factor, weights = self.ring.factor(lam), self.pencil.weights
        sums: dict[str, Array | float] = {}
        if "log_det" in needs:
            sums["log_det"] = factor.log_determinant()
        if "df" in needs or "press" in needs:
            variances, slack = factor.inverse_diagonal()
            sums["df"], sums["residual_df"] = weights @ variances, slack.sum(where=weights > 0)
        if not {"rss", "penalised_rss", "press"}.isdisjoint(needs):
            _, residuals, sums["penalised_rss"] = factor.solve(y)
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
