"""Bias and variance as functions of lam, and the search for their least sum."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from mfshrink._arrays import CHUNK_ENTRIES, quotient, scale_by, spans
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import SHARP, transition
from mfshrink.operators.design import Design
from mfshrink.probing.diagonal import ALWAYS_EXACT_SIZE
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.design.decomposed import DecomposedSmoother, kept_shares
from mfshrink.structures.design.directions import lifted
from mfshrink.structures.design.ridge import RidgeSmoother
from mfshrink.structures.design.smoother import RegressionSmoother
from mfshrink.structures.design.uncertainty import level_variance, sampling_variance

_SEARCH_PROBES = 32
_SCANS_PER_DECADE = 8
_TIE = 1e-12


class Curve(ABC):
    """The errors of a family of smoothers, for the coefficients or for `rows`."""

    tolerance: float  # in log(lam)

    def __init__(
        self, member: RegressionSmoother, coef: Array, noise_var: float, rows: Design | None
    ) -> None:
        self.regression = regression = member.regression
        self.noise_var, self.rows = noise_var, rows
        is_live = regression.scale > 0
        self.standard = quotient(coef, regression.scale)[:, None]
        # The coefficient of a constant column is never estimated.
        self.lost = np.where(is_live, 0, -coef)[:, None]
        if rows is not None:
            self.lost = Design(rows.matrix, None, None, None, rows.right).apply(self.lost)
        self.level = 0.0 if rows is None else level_variance(regression)

    def reported(self, standard: Array) -> Array:
        """From standard coefficients to what is asked about."""
        if self.rows is None:
            return scale_by(standard, self.regression.scale)
        return self.rows.apply(np.ascontiguousarray(standard))

    @abstractmethod
    def at(self, lams: Array) -> tuple[Array, Array]:
        """The bias and variance of each entry, with a row per lam."""

    @abstractmethod
    def total(self, lam: float) -> float:
        """Their summed MSE, as a smooth function of lam."""

    @abstractmethod
    def scan(self) -> tuple[Array, Array]:
        """Rising lams, among which the total's minimum is bracketed, and the total at each."""

    def best(self) -> float:
        lams, totals = self.scan()
        least = totals.min() * (1 + _TIE)
        index = len(lams) - 1 if totals[-1] <= least else int(np.argmax(totals <= least))
        if index in (0, len(lams) - 1) or not self.tolerance:
            return float(lams[index])
        bounds = np.log(np.clip(lams[[index - 1, index + 1]], lams[index] / 100, lams[index] * 100))
        found = minimize_scalar(
            lambda x: self.total(np.exp(x)), bounds=bounds, options={"xatol": self.tolerance}
        )
        return float(np.exp(found.x) if found.fun < totals[index] else lams[index])

    def crossing(self, inside: float, outside: float, level: float) -> float:
        """Where the total rises through `level`, between two lams."""
        ends = np.log(np.clip([inside, outside], 1e-300, 1e300))

        def excess(point: float) -> float:
            return self.total(np.exp(point)) - level

        if excess(ends[0]) * excess(ends[1]) >= 0:
            return outside
        return float(np.exp(brentq(excess, *ends, xtol=self.tolerance or 1e-12)))

    def beyond(self, best: float, level: float) -> tuple[Array, Array]:
        """A scan that reaches past where the total crosses `level`."""
        return self.scan()

    def better_range(self, best: float) -> tuple[float, float]:
        level = self.total(0.0)
        if self.total(best) >= level * (1 - _TIE):
            return 0.0, 0.0
        lams, totals = self.beyond(best, level)
        worse = totals > level * (1 + _TIE)
        below, above = lams[worse & (lams < best)], lams[worse & (lams > best)]
        low = (
            self.crossing(min(best, *lams[lams > below[-1]]), below[-1], level)
            if below.size
            else 0.0
        )
        high = (
            self.crossing(max(best, *lams[lams < above[0]]), above[0], level)
            if above.size
            else np.inf
        )
        return low, high


class ExactCurve(Curve):
    """After one decomposition, each lam costs one product."""

    def __init__(self, member: DecomposedSmoother, *details: Any) -> None:
        super().__init__(member, *details)
        self.filter, self.decomposition = member.filter, member.decomposition
        self.mu, self.tolerance = self.decomposition.eigenvalues, 1e-8 * (member.filter != SHARP)
        self.amounts = self.decomposition.project(self.regression.design.apply(self.standard))
        if self.decomposition.rank < np.count_nonzero(self.regression.scale):
            self.lost = self.lost + self.reported(
                self.decomposition.lift(self.amounts) - self.standard
            )

    def _bias(self, lams: Array) -> Array:
        dropped = self.filter.dropped(self.mu[:, None], lams)
        return self.lost - self.reported(self.decomposition.lift(dropped * self.amounts))

    def _squares(self) -> Any:
        """The squared response of each entry to each direction, a few directions at a time."""
        for group, columns in lifted(self.decomposition):
            for part in spans(columns.shape[1], CHUNK_ENTRIES // len(self.lost)):
                yield np.arange(group.start, group.stop)[part], self.reported(columns[:, part]) ** 2

    def at(self, lams: Array) -> tuple[Array, Array]:
        kept = kept_shares(self.filter, self.mu, lams) ** 2
        variance = np.full((len(self.lost), len(lams)), self.level)
        for directions, squares in self._squares():
            variance += squares @ kept[directions]
        return self._bias(lams).T, self.noise_var * variance.T

    @cached_property
    def _lengths(self) -> Array:
        return np.concatenate([[], *(squares.sum(axis=0) for _, squares in self._squares())])

    def _totals(self, lams: Array) -> Array:
        variance = self._lengths @ self.filter.kept(self.mu[:, None], lams) ** 2
        groups = spans(len(lams), CHUNK_ENTRIES // max(len(self.lost), *self.regression.shape))
        bias = np.concatenate([(self._bias(lams[group]) ** 2).sum(axis=0) for group in groups])
        return bias + self.noise_var * (variance + self.level * len(self.lost))

    def total(self, lam: float) -> float:
        return float(self._totals(np.array([lam]))[0])

    def scan(self) -> tuple[Array, Array]:
        mu = self.mu[np.isfinite(self.mu)][::-1]
        if not mu.size:
            inner = mu
        elif self.filter == SHARP:
            inner = np.sqrt(mu[1:] * mu[:-1])[mu[1:] > mu[:-1] * (1 + 1e-9)]
        else:
            (low, high), (start, end) = (transition(self.filter, share) for share in (1e-12, 0.1))
            decades = np.log10(mu[-1] / mu[0]) + np.log10(high / low)
            density = _SCANS_PER_DECADE * max(1, 2 / np.log10(end / start))
            inner = np.geomspace(mu[0] / high, mu[-1] / low, 3 + int(min(decades * density, 4000)))
        lams = np.concatenate([[0], inner, [np.inf]])
        return lams, self._totals(lams)


class SolvedCurve(Curve):
    """Each lam costs a solve for the bias, and probes for the variance."""

    tolerance = 0.02

    def __init__(
        self, member: RegressionSmoother, family: Any, options: ProbeOptions, *details: Any
    ) -> None:
        super().__init__(member, *details)
        self.member, self.family, self.options = member, family, options
        self.known: dict[float, float] = {}

    def _smoother(self, lam: float) -> RegressionSmoother:
        member = self.member
        if lam == member.lam:
            return member
        if self.family is not None:
            return self.family.smoother(lam)
        if isinstance(member, RidgeSmoother):
            return RidgeSmoother(self.regression, lam, member.accuracy, member.max_iter)
        raise ValueError("at this size, other values of lam need the model in place of A")

    def _errors(self, lam: float, n_probes: int | None) -> tuple[Array, Array]:
        def measure(smoother: RegressionSmoother) -> tuple[Array, Array]:
            expected, report = smoother.coefficients(self.regression.design.apply(self.standard))
            bias = self.lost + self.reported(report.require(expected) - self.standard)
            variance = sampling_variance(smoother, self.rows, self.options, n_probes)
            return bias[:, 0], self.noise_var * (variance + self.level)

        return by_quicker_route(measure, self._smoother(lam), ALWAYS_EXACT_SIZE, self.options)

    def at(self, lams: Array) -> tuple[Array, Array]:
        bias, variance = zip(*(self._errors(float(lam), None) for lam in lams), strict=True)
        return np.array(bias), np.array(variance)

    def total(self, lam: float) -> float:
        if lam not in self.known:
            bias, variance = self._errors(float(lam), _SEARCH_PROBES)
            self.known[lam] = float(bias @ bias + variance.sum())
        return self.known[lam]

    def _walk(
        self, lam: float, factor: float, goes_on: Callable[[float, float], bool]
    ) -> list[float]:
        (least, most), visited = self.regression.pencil.lam_range, [lam]
        while 0 < lam < np.inf:
            last, lam = self.total(lam), lam * factor
            visited.append(lam := 0.0 if lam < 1e3 * least else np.inf if lam > most else lam)
            if not goes_on(last, self.total(lam)):
                break
        return visited

    def _totals(self, visited: list[float]) -> tuple[Array, Array]:
        """Of these lams alone: whatever else is known depends on what was asked before."""
        lams = np.unique(visited)
        return lams, np.array([self.total(lam) for lam in lams.tolist()])

    def scan(self) -> tuple[Array, Array]:
        start = self.regression.pencil.typical_lam
        up, down = (self._walk(start, step, lambda last, new: new <= last) for step in (10, 0.1))
        return self._totals(up + down)

    def beyond(self, best: float, level: float) -> tuple[Array, Array]:
        visited = [0.0, best, np.inf, *self.scan()[0]]
        if self.total(np.inf) > level:
            visited += self._walk(best, 10, lambda _, new: new <= level)
        return self._totals(visited)
