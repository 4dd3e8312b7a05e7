"""The search for lam of any smooth filter of a pencil that is too large to decompose.

Lanczos runs from the response and from a few probes give spectral measures, and those give every
criterion at every lam that they resolve. The search starts in the middle of the spectrum, and
widens its range for as long as the minimum lies at an end.
"""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.models.criteria import Terms, spectral_terms
from mfshrink.models.data import Data
from mfshrink.models.iterative import PencilProblem
from mfshrink.models.leave_one_out import estimated_press, final_press, refine_press
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.probing.probes import Probes
from mfshrink.smoothers.filters import Filter, transition
from mfshrink.solvers.lanczos import Lanczos
from mfshrink.solvers.matrix_function import MAX_DEGREE
from mfshrink.solvers.measure import Measure
from mfshrink.solvers.pencil import Pencil

_STRIDE = 10**0.5
_FIRST_PROBES, _MOST_PROBES = 8, 64
_SIGNAL_RTOL, _DF_RTOL = 1e-5, 2e-3  # errors of quadrature
_LEFT_RTOL = 1e-2  # the standard error of n - df
_ROUNDING = 1e-13
_LEAST_LEFT = 0.01  # closer to interpolation than this share of n, probes cannot give n - df


def scan_step(shrink: Filter) -> float:
    """The decades of lam between two looks at a criterion: steeper filters need more looks."""
    low, high = transition(shrink, 0.1)
    return float(np.clip(np.log10(high / low) / 4, 0.005, 0.5))


@dataclass(frozen=True)
class View:
    """A symmetric operator whose eigenvalues give those of the pencil.

    Attributes
    ----------
    ridge_lam
        The operator is the whitened ridge smoother at this lam; if None, it is a Gram matrix.
    sources, probes
        The vectors that stand for the targets, and a map from signs to those that count modes.
    totals
        If the sources are D'y, which lie in the space of coefficients: each target's y'y.
    n_removed
        How many unpenalised directions the probes leave out.
    set_aside
        The measure of any part of the targets that the sources leave out.
    """

    apply: BlockMap
    ridge_lam: float | None
    sources: Array
    probes: BlockMap
    totals: Array | None
    n_removed: int
    set_aside: Measure | None = None


class _Runs:
    """Lanczos runs on one view, which go as far as the lams asked about need."""

    def __init__(self, view: View, shrink: Filter, signs: Array, n_observed: int) -> None:
        self.view, self.filter, self.n_observed = view, shrink, n_observed
        self._targets = Lanczos(view.apply, view.sources)
        self._probes = Lanczos(view.apply, view.probes(signs))
        self._advance(12 if view.ridge_lam is None else 4)

    def _measure(self, rules: list[tuple[Array, Array]]) -> Measure:
        nodes, weights = np.zeros((2, max(len(rule[0]) for rule in rules), len(rules)))
        for column, (own_nodes, own_weights) in enumerate(rules):
            nodes[: len(own_nodes), column] = np.maximum(own_nodes, 0)
            weights[: len(own_nodes), column] = own_weights
        if self.view.ridge_lam is not None:
            nodes = self.view.ridge_lam * nodes / np.maximum(1 - nodes, 1e-16)
        return Measure(nodes, weights)

    def _signal(self, degree: int) -> Measure:
        run, totals = self._targets, self.view.totals
        signal = self._measure([run.gauss_rule(c, degree) for c in range(len(run.norms))])
        if totals is None:
            return signal
        is_null = signal.nodes <= _ROUNDING * signal.nodes.max()
        weights = signal.weights / np.where(is_null, np.inf, signal.nodes)
        rest = totals - weights.sum(axis=0)
        return Measure(signal.nodes, weights).with_mass(0, rest * (rest > _ROUNDING * totals))

    def _modes(self, rules: list[tuple[Array, Array]]) -> Measure:
        modes = Measure.mean([self._measure(rules)])
        count, found = self.n_observed - self.view.n_removed, modes.weights.sum()
        if self.view.totals is not None:
            modes = modes.with_mass(0, count - found)
        elif found > 0:
            modes = Measure(modes.nodes, modes.weights * count / found)
        return modes.with_mass(np.inf, self.view.n_removed)

    def _advance(self, degree: int) -> None:
        run = self._probes
        run.advance(degree)
        self._targets.advance(degree)
        self._degree, columns, earlier = degree, range(len(run.norms)), int(0.75 * degree)
        self.signal = self._signal(degree)
        self.modes = self._modes([run.gauss_rule(c) for c in columns])
        # One probe shows how far the rules are from converged, since all meet the same spectrum.
        rules = [run.gauss_rule(0)]
        if not run.exhausted[0]:
            floor = min(0.0, rules[0][0][0] - _ROUNDING * rules[0][0][-1])
            rules += [run.gauss_rule(0, earlier), run.radau_rule(0, floor)]
        self._rival_modes = [self._modes([rule]) for rule in rules]
        self._rival_signal = self._signal(degree if self._targets.exhausted.all() else earlier)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs and self.view.ridge_lam is not None:
            raise ValueError("criterion='reml' is not available for this model at this size")
        return spectral_terms(
            self.filter, self.signal.plus(self.view.set_aside), self.modes, lams, needs
        )

    def _resolves(self, lams: Array) -> bool:
        def terms(signal: Measure, modes: Measure, name: str) -> Terms:
            return spectral_terms(self.filter, signal, modes, lams[:, None], [name])

        own, *rivals = (terms(self.signal, modes, "df") for modes in self._rival_modes)
        left = np.maximum(own.residual_df, _LEAST_LEFT * self.n_observed)
        allowed = _DF_RTOL * (np.minimum(own.df, left) + 1)
        if any((np.abs(rival.df - own.df) > allowed).any() for rival in rivals):
            return False
        now, before = (terms(s, self.modes, "rss").rss for s in (self.signal, self._rival_signal))
        allowed = _SIGNAL_RTOL * now + 100 * _ROUNDING * self.signal.weights.sum(axis=0)
        return bool((np.abs(now - before) <= allowed).all())

    def resolve(self, lams: Array) -> None:
        while not self._resolves(lams):
            if self._degree >= MAX_DEGREE:
                raise ConvergenceError(
                    f"Lanczos did not resolve lam={lams.min():.3g} in {MAX_DEGREE} steps: give a "
                    "larger lam or a smaller df"
                )
            self._advance(min(MAX_DEGREE, int(1.25 * self._degree) + 1))


class MeasuredProblem(PencilProblem):
    """A subclass says which view serves each lam."""

    method = "iterative: Lanczos"
    solve, solve_path, df_path = Problem.solve, Problem.solve_path, Problem.df_path

    def __init__(
        self, pencil: Pencil, weights: Array | None, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        PencilProblem.__init__(self, pencil, weights, data, settings)
        self.filter, self._runs = shrink, dict[float | None, _Runs]()
        self._n_probes = min(_FIRST_PROBES, settings.probing.max_probes)
        cut = transition(shrink, 0.5)[0]
        self._least, self._most = (lam / cut for lam in pencil.lam_range)
        middle = pencil.typical_lam / cut / _STRIDE
        self._low, self._high = middle / _STRIDE, middle * _STRIDE

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runs": {}}

    @abstractmethod
    def _view(self, ridge_lam: float | None) -> View:
        """The view through the ridge smoother at this lam, or (None) through the Gram matrix."""

    def _ridge_lam(self, lam: float) -> float | None:
        """The view that serves this lam."""
        return float(10 ** np.round(np.log10(self.filter.pole * lam)))

    def _limits(self) -> tuple[float, float]:
        """What a minimum at either end of the whole range is reported as."""
        return 0.0, np.inf

    def _runs_at(self, ridge_lam: float | None) -> _Runs:
        if ridge_lam not in self._runs:
            view = replace(self._view(ridge_lam), set_aside=self.set_aside)
            signs = Probes(self.settings.probing.seed, 0, self._n_probes).signs(len(view.sources))
            self._runs[ridge_lam] = _Runs(view, self.filter, signs, self.n_observed)
        return self._runs[ridge_lam]

    def _resolve(self, lams: Array) -> None:
        views = [self._ridge_lam(lam) for lam in lams]
        for view in dict.fromkeys(views):
            self._runs_at(view).resolve(lams[[own == view for own in views]])

    def _measured(self, lams: Array, needs: Collection[str]) -> Terms:
        lams = np.clip(lams, self._least, self._most)
        views = [self._ridge_lam(lam) for lam in lams.ravel()]
        if len(set(views)) == 1:
            return self._runs_at(views[0]).terms(lams, needs)
        pairs = zip(views, lams.reshape(-1, 1, 1), strict=True)
        each = Terms.join([self._runs_at(view).terms(lam, needs) for view, lam in pairs], 0)
        return each if lams.shape[1] == 1 else each.per_target(lams.shape)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "press" in needs:
            return Terms(press=estimated_press(self, lams))
        return self._measured(lams, needs)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "press" in needs:
            return Terms(press=final_press(self, lams))
        wanted = np.unique(np.clip(lams, self._least, self._most))
        # Rules can agree on a steep filter by chance, but not also at these neighbours.
        self._resolve(nearby := np.outer(wanted, [1, 1.1, 1.25]).ravel())
        if self._takes_more_probes(float(wanted[0]), for_slope=False):
            self._resolve(nearby)
        return self._measured(lams, needs)

    def _lattice(self) -> Array:
        return np.geomspace(self._low, self._high, int(8 * np.log10(self._high / self._low)) + 2)

    def span(self) -> Span:
        if self._ridge_lam(self._high) is None:  # one Gram run resolves all larger lams
            self._high = self._most
        self._resolve(lams := self._lattice())
        left = self._measured(lams[:, None], ["df"]).residual_df[:, 0]
        low = lams[min(int(np.argmax(left >= _LEAST_LEFT * self.n_observed)), len(lams) - 2)]
        return Span(float(low), self._high, *self._limits(), step=scan_step(self.filter))

    def _df(self, lam: float, seen_from: float) -> float:
        runs = self._runs_at(self._ridge_lam(seen_from))
        return float(runs.terms(np.array([[lam]]), ["df"]).df.item())

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        low, high = self._low, self._high
        most_df = self._df(self._least, low)
        is_saturated = self._df(low, low) > min(
            0.9999 * most_df, (1 - _LEAST_LEFT) * self.n_observed
        )
        is_empty = self._df(high, high) < self.n_unit + 1e-3
        # Where nothing seems worth fitting, the signal may lie in smaller eigenvalues.
        is_blind = is_empty and lams.max() > 0.99 * high and self._df(low, low) < most_df / 2
        if (lams.min() < 1.5 * low or is_blind) and low > self._least and not is_saturated:
            self._low = max(low / _STRIDE, self._least)
            return True
        if lams.max() > high / 1.5 and high < self._most and not is_empty:
            self._high = min(high * _STRIDE**2, self._most)
            return True
        if "press" in needs:
            return refine_press(self, lams)
        return self._takes_more_probes(float(lams.max()), for_slope=True)

    def _takes_more_probes(self, lam: float, *, for_slope: bool) -> bool:
        """Start again with more probes, if so few leave n - df or its slope in doubt."""
        df = self._df(lam, lam)
        left = max(self.n_observed - df, 1.0)
        wanted = 2 * min(df, left) / (_LEFT_RTOL * left) ** 2  # a probe's variance is at most that
        slope = (self._df(lam / 1.2, lam) - self._df(lam * 1.2, lam)) / np.log(1.44)
        if for_slope and slope > 1e-2:
            wanted = max(wanted, self._probes_wanted(slope))
        wanted = min(wanted, _MOST_PROBES, self.settings.probing.max_probes)
        if wanted < 2 * self._n_probes:
            return False
        self._n_probes, self._runs = int(wanted), {}
        return True
