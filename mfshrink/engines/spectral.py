"""The spectral engine: any filter, exactly, where a basis makes both W and P diagonal.

With eigenvalues mu and the coordinates c of y in that basis, a fit keeps the share f(mu / lam) of
each coordinate. After one transform every lam, and every criterion, is nearly free.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mfshrink._arrays import (
    column_products,
    least_positive,
    quotient,
    spans,
)
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.eigenbasis import Coordinates, Eigenbasis
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import (
    Filter,
    kept_shares,
    scan_step,
    transition,
)
from mfshrink.estimate import Estimate
from mfshrink.linalg.binning import binned
from mfshrink.linalg.limits import MAX_UNBINNED, NEAR_LIMIT_EXACT
from mfshrink.linalg.measure import Measure, relative_to

_MOST_LOOKS = 120  # a penalty of high order spans hundreds of decades, and changes slowly over them
_LOO_ENTRIES = 2**23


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
        return self._terms(self._off_zero(lams), needs, searching=False)

    def _off_zero(self, lams: Array) -> Array:
        """Where the fit interpolates, criteria and left-out residuals are 0/0, with limits."""
        if self.basis.n_outside[0] or lams.all():
            return lams
        return np.where(lams == 0, self.near_zero(), lams)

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

    def _left_out(self, lams: Array, if_pinned: float) -> Array:
        residuals = self.basis.left_out(self.coordinates, self._dropped(lams))
        residuals[self.pinned] = if_pinned
        return residuals

    def _press(self, lams: Array, searching: bool) -> Array:
        if self.basis.has_equal_leverages:
            terms = self._terms(lams, ("rss", "df"), searching=searching)
            with np.errstate(divide="ignore", invalid="ignore"):
                return terms.rss * (self.n_observed / terms.residual_df) ** 2
        groups = spans(len(lams), _LOO_ENTRIES // self.response.size)
        parts = (self._left_out(lams[g], 0.0) for g in groups)
        press = np.concatenate([to_host(np.einsum("ijk,ijk->jk", part, part)) for part in parts])
        return press * (self._search_signal.weights.sum(axis=0) > 0)

    def loo_residuals(self, lam: float | Array) -> Array:
        basis, lams = self.basis, self._off_zero(np.reshape(lam, (1, -1)))
        whitened = to_host(self._left_out(lams, np.nan)[:, 0])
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
