"""A periodic grid with one weight and no gaps: after one FFT, every lam is nearly free."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings, Span, for_each_lam
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE, Filter
from mfshrink.linalg.binning import binned
from mfshrink.linalg.measure import Measure, relative_to
from mfshrink.structures.circulant.penalty import CirculantPenalty
from mfshrink.structures.circulant.smoother import FourierSmoother

_MOST_UNBINNED = 8192
_ROUNDING = 1e-30  # a sum of squares this far below y's is rounding error
_NEAR_LIMIT = 1e-6
_MOST_SCANNED = 60


def periodic_span(penalty: CirculantPenalty, lightest: float, heaviest: float) -> Span:
    """From where the smoother as good as interpolates to where only the free waves are left."""
    least, greatest = penalty.extremes
    low, high = _NEAR_LIMIT * lightest / greatest, min(heaviest / least / _NEAR_LIMIT, 1e300)
    return Span(low, high, step=max(0.5, (math.log10(high) - math.log10(low)) / _MOST_SCANNED))


class FourierProblem(Problem):
    """Any filter, exactly. On a large grid the search for lam reads a binned periodogram."""

    method = "direct: Fourier transform"
    _latest: FourierSmoother | None = None
    _df_correction: float | None = None

    def __init__(
        self,
        penalty: CirculantPenalty,
        weight: float,
        data: Data,
        settings: Settings,
        shrink: Filter = RIDGE,
    ) -> None:
        super().__init__(data, settings)
        self.penalty, self.weight, self.filter = penalty, weight, shrink
        self.n_observed, self.n_unit = penalty.shape[0], penalty.nullity
        self._is_binned = penalty.symbol.size > _MOST_UNBINNED

    def smoother(self, lam: float) -> FourierSmoother:
        # The fit, its df and its spectrum all want the same eigenvalues.
        smoother = self._latest
        if smoother is None or smoother.lam != lam:
            smoother = self._latest = FourierSmoother(self.penalty, self.weight, lam, self.filter)
        return smoother

    def span(self) -> Span:
        return periodic_span(self.penalty, self.weight, self.weight)

    @cached_property
    def _amounts(self) -> Array:
        return self.penalty.analyse(self.data.filled)

    def _periodogram(self) -> Array:
        """Each wave's share of each target's weighted sum of squares."""
        parts = self._amounts.view(np.float64).reshape(*self._amounts.shape, 2)
        power = np.square(parts[..., 0])
        power += np.square(parts[..., 1])
        power *= self.penalty.counts[:, None]
        free = power[self.penalty.free_waves].sum(axis=0)
        power[self.penalty.free_waves] = 0
        power *= (power.sum(axis=0) > _ROUNDING * free) * (self.weight / self.n_observed)
        return power

    def _measure(self, weights: Array, condense: bool) -> Measure:
        symbol = self.penalty.symbol
        if condense:
            symbol, weights = binned(symbol, weights)
        return Measure(relative_to(self.weight, symbol)[:, None], weights)

    @cached_property
    def _search_signal(self) -> Measure:
        return self._measure(self._periodogram(), self._is_binned)

    @cached_property
    def _search_modes(self) -> Measure:
        return self._measure(self.penalty.counts[:, None], self._is_binned)

    def _terms(self, lams: Array, needs: Collection[str], searching: bool) -> Terms:
        if "press" in needs:  # all leverages are equal
            terms = self._terms(lams, ("rss", "df"), searching)
            with np.errstate(divide="ignore", invalid="ignore"):
                return Terms(press=terms.rss * (self.n_observed / terms.residual_df) ** 2)
        counts = self.penalty.counts[:, None]
        signal = modes = self._search_modes if searching else self._measure(counts, False)
        if "rss" in needs or "energy" in needs:
            signal = self._search_signal if searching else Measure(modes.nodes, self._periodogram())
        return spectral_terms(self.filter, signal, modes, lams, needs)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = self._terms(lams, needs, True)
        if self._df_correction is None or terms.df is None:
            return terms
        return replace(terms, df=terms.df * self._df_correction)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        """For a given df, one exact trace takes out the error of binning."""
        if not is_for_df(needs) or not self._is_binned or self._df_correction is not None:
            return False
        exact = self.smoother(float(lams[0])).exact_trace(1)
        self._df_correction = exact / self.terms(lams[:, None], needs).df.item()
        return True

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        # At lam = 0 the criteria are 0/0, and have limits.
        lams = np.where(lams == 0, _NEAR_LIMIT * self.span().low, lams)
        return self._terms(lams, needs, not self._is_binned)

    def solve(self, lam: float | Array) -> Solution:
        if not np.any(lam):
            return Solution(self.data.filled.copy())
        if np.ndim(lam):
            return self._filtered(for_each_lam(lam, lambda value: self.smoother(value).kept))
        if "_amounts" in vars(self):
            return self._filtered(self.smoother(float(lam)).kept[:, None])
        return super().solve(lam)  # a lone fit filters its transform in place

    def solve_path(self, lams: Array) -> list[Solution]:
        return [self._filtered(self.smoother(float(lam)).kept[:, None]) for lam in lams]

    def _filtered(self, gains: Array) -> Solution:
        return Solution(self.penalty.combine(self._amounts * gains))

    def _variance_at(self, lam: float) -> Array:
        return self.smoother(lam).exact_diagonal() / self.weight
