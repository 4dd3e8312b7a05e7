"""The profile of any smooth filter, by stochastic Lanczos quadrature.

Runs from the response and from a few probes give spectral measures, and those give every criterion
at every lam that they resolve. Elsewhere the Gauss and Gauss-Radau rules enclose it.
"""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from mfshrink._types import Array, BlockMap
from mfshrink.engines.criteria import Terms, is_for_df, spectral_terms
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import Span
from mfshrink.engines.smoothers.filters import RIDGE, Filter, scan_step, transition
from mfshrink.engines.surrogate import (
    MOST_PROBES,
    Surrogate,
    left_reach,
    log_det_reach,
    probes_for_score,
    probes_for_slope,
)
from mfshrink.errors import ConvergenceError, RouteLimit
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import Pencil
from mfshrink.probing.probes import Probes, UnitProbes

_STRIDE = 10**0.5
_DF_RTOL, _RSS_RTOL = 2e-3, 2e-5  # errors of quadrature
_NULL = 1e-13  # a node this far below the largest is 0
_SWAMPED = 1e-8  # an RSS this far below y'y has no digits left as a difference from it
_MOST_SCORE_PROBES = 64  # more probes mean starting again
# Probes cannot measure an n - df under 1 that so few directions make up, nor any this small.
_FEWEST_MODES, _LEAST_LEFT = 3.0, 1e-8

Rule = tuple[Array, Array]


@dataclass(frozen=True)
class SpectralTransform:
    """A symmetric operator whose eigenvalues give those of the pencil.

    Attributes
    ----------
    ridge_lam
        The operator is the whitened ridge smoother at this lam; if None, it is a Gram matrix.
    sources, probes
        The vectors that stand for the targets, and a map from signs to those that count modes.
        Under a ridge smoother the sources are its residuals, which no large signal swamps.
    totals
        If the sources are D'y, which lie in the space of coefficients: each target's y'y.
    n_removed
        How many unpenalised directions the probes leave out.
    """

    apply: BlockMap
    ridge_lam: float | None
    sources: Array
    probes: BlockMap
    totals: Array | None
    n_removed: int


class Runs:
    """Lanczos runs on one view, to one degree, and the measures that they give."""

    def __init__(self, view: SpectralTransform, signs: Array, n_observed: int) -> None:
        self.view, self.n_observed, self.degree = view, n_observed, 0
        self.targets = Lanczos(view.apply, view.sources)
        self.probes = Lanczos(view.apply, view.probes(signs))

    def deeper(self) -> "Runs":
        """The same runs, a quarter longer."""
        if self.degree >= MAX_DEGREE:
            raise ConvergenceError(
                f"Lanczos did not resolve the criterion in {MAX_DEGREE} steps: give lam or df"
            )
        other = object.__new__(Runs)
        other.view, other.n_observed = self.view, self.n_observed
        first = 12 if self.view.ridge_lam is None else 4
        other.degree = min(MAX_DEGREE, max(first, int(1.25 * self.degree) + 1))
        other.targets, other.probes = copy(self.targets), copy(self.probes)
        other.targets.advance(other.degree)
        other.probes.advance(other.degree)
        return other

    def _measure(self, rules: list[Rule]) -> Measure:
        measure, lam = Measure.of_rules(rules), self.view.ridge_lam
        nodes = np.maximum(measure.nodes, 0)
        return Measure(
            nodes if lam is None else lam * nodes / np.maximum(1 - nodes, 1e-16), measure.weights
        )

    def signal_of(self, rules: list[Rule]) -> Measure:
        """The targets' measure, from a rule for each of their runs."""
        signal, view = self._measure(rules), self.view
        if view.ridge_lam is not None:
            shares = RIDGE.dropped(signal.nodes, view.ridge_lam)
            return Measure(signal.nodes, signal.weights / shares**2)
        if view.totals is None:
            return signal
        is_null = signal.nodes <= _NULL * signal.nodes.max()
        weights = signal.weights / np.where(is_null, np.inf, signal.nodes)
        return Measure(signal.nodes, weights).with_mass(0, view.totals - weights.sum(axis=0))

    def modes_of(self, rules: list[Rule]) -> tuple[Measure, float]:
        """The modes that the probes reach, from their rules, and the number of the others."""
        modes = Measure.mean([self._measure(rules)])
        count, found = self.n_observed - self.view.n_removed, modes.weights.sum()
        if self.view.totals is not None or not found:
            return modes, count - found
        return Measure(modes.nodes, modes.weights * count / found), 0.0

    def whole(self, modes: tuple[Measure, float]) -> Measure:
        """Those modes with the others, as `spectral_terms` takes them."""
        return modes[0].with_mass(0, modes[1]).with_mass(np.inf, self.view.n_removed)

    @cached_property
    def signal(self) -> Measure:
        return self.signal_of([self.targets.gauss_rule(c) for c in range(len(self.targets.norms))])

    @cached_property
    def modes(self) -> tuple[Measure, float]:
        return self.modes_of([self.probes.gauss_rule(c) for c in range(len(self.probes.norms))])

    def each_mode(self) -> tuple[Measure, float]:
        """As `modes`, with each probe's measure apart."""
        each = self._measure([self.probes.gauss_rule(c) for c in range(len(self.probes.norms))])
        scale = self.modes[0].weights.sum() / each.weights.sum(axis=0).mean()
        return Measure(each.nodes, scale * each.weights), self.modes[1]

    def _rivals(self, run: Lanczos, column: int) -> list[Rule]:
        """The Gauss rule, an earlier one, and the Gauss-Radau rule with a node at about 0."""
        rule = run.gauss_rule(column)
        if run.exhausted[column]:
            return [rule] * 3
        first, reach = rule[0][0], _NULL * rule[0][-1]
        floor = 10 * reach if first > 20 * reach else min(0.0, first - reach)
        return [
            rule,
            run.gauss_rule(column, int(0.75 * self.degree)),
            run.radau_rule(column, floor),
        ]

    @cached_property
    def rival_signals(self) -> list[Measure]:
        rules = (self._rivals(self.targets, c) for c in range(len(self.targets.norms)))
        return [self.signal_of(list(kind)) for kind in zip(*rules, strict=True)]

    @cached_property
    def rival_modes(self) -> list[Measure]:
        """One probe shows how far the rules are from converged, since all meet one spectrum."""
        column = int(np.argmax(self.probes.norms * (1 + ~self.probes.exhausted)))
        return [self.whole(self.modes_of([rule])) for rule in self._rivals(self.probes, column)]

    def terms(self, shrink: Filter, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs and self.view.ridge_lam is not None:
            raise RouteLimit("criterion='reml' is not available for this model at this size")
        terms = spectral_terms(shrink, self.signal, self.whole(self.modes), lams, needs)
        if terms.rss is None:
            return terms
        return replace(
            terms, rss=terms.rss * (terms.rss > ROUNDING_SQUARED * self.signal.weights.sum(axis=0))
        )

    def errors(self, shrink: Filter, lams: Array, name: str = "rss") -> tuple[Array, Array]:
        """How far the rules disagree at each lam: on df, and on each target's sum of squares."""
        at, modes = lams[:, None], self.rival_modes
        dfs = [spectral_terms(shrink, self.signal, each, at, ["df"]) for each in modes]
        sums = [
            getattr(spectral_terms(shrink, s, modes[0], at, [name]), name)
            for s in self.rival_signals
        ]
        apart = np.minimum(
            *(np.ptp([vars(t)[key] for t in dfs], axis=0) for key in ("df", "residual_df"))
        )
        return apart[:, 0], np.ptp(sums, axis=0)

    def is_lost(self, shrink: Filter, lams: Array, left: Array | float) -> Array:
        """Whether probes can say nothing of n - df, which is about `left`, at each lam."""
        modes = self.whole(self.modes)
        dropped = shrink.dropped(modes.nodes[:, 0], lams[:, None])
        total, squares = (dropped @ modes.weights)[:, 0], (dropped**2 @ modes.weights)[:, 0]
        is_few = total**2 < _FEWEST_MODES * squares
        return (is_few & (left < 1)) | (left < _LEAST_LEFT)

    def resolves(self, shrink: Filter, lams: Array) -> bool:
        """Whether the rules agree at these lams, if only that there is too little to measure."""
        terms = self.terms(shrink, lams[:, None], ["rss", "df"])
        (of_df, of_rss), left = self.errors(shrink, lams), np.abs(terms.residual_df[:, 0])
        totals = self.view.totals
        noise = (
            ROUNDING_SQUARED * self.signal.weights.sum(axis=0)
            if totals is None
            else 100 * _NULL * totals
        )
        is_right = (of_rss <= _RSS_RTOL * terms.rss + noise).all(axis=1)
        is_right &= of_df <= _DF_RTOL * np.minimum(terms.df[:, 0] + 1, left)
        return bool((is_right | self.is_lost(shrink, lams, left + of_df)).all())

    def is_swamped(self, shrink: Filter, lam: float) -> bool:
        """Whether the RSS at this lam is lost in the rounding of a difference from y'y."""
        totals = self.view.totals
        return totals is not None and bool(
            (self.terms(shrink, np.array([[lam]]), ["rss"]).rss < _SWAMPED * totals).any()
        )


class Viewed(Protocol):
    """What a `QuadratureProfile` asks of its problem."""

    pencil: Pencil
    filter: Filter
    settings: Settings
    n_observed: int

    def gram_serves(self, lam: float) -> bool:
        """Whether Lanczos on the Gram matrix converges well enough at this lam."""

    def view(self, ridge_lam: float | None) -> SpectralTransform:
        """The view through the ridge smoother at this lam, or (None) through the Gram matrix."""

    def least_rss(self, lam: float) -> Array | None:
        """Each target's least RSS, if n - df has a floor that makes that a bound below `lam`."""


@dataclass(frozen=True)
class QuadratureProfile(Surrogate):
    """Runs that resolve every lam from `low` to `high`, each by the view that serves it."""

    problem: Viewed
    n_probes: int
    low: float = np.inf
    high: float = 0.0
    runs: dict[float | None, Runs] = field(default_factory=dict)
    uses_gram: bool = True
    least_rss: Array | None = None

    @property
    def pencil(self) -> Pencil:  # type: ignore[override]
        return self.problem.pencil

    @cached_property
    def _whole(self) -> tuple[float, float]:
        pencil, cut = self.problem.pencil, transition(self.problem.filter, 0.5)[0]
        return pencil.floor_lam / cut, pencil.lam_range[1] / cut

    def _key(self, lam: float) -> float | None:
        if self.uses_gram and self.problem.gram_serves(lam):
            return None
        return float(10 ** np.round(np.log10(self.problem.filter.pole * lam)))

    def _started(self, key: float | None) -> Runs:
        view, seed = self.problem.view(key), self.problem.settings.probing.seed
        size = len(view.sources)
        probes = (
            UnitProbes(seed, 0, size) if self.n_probes >= size else Probes(seed, 0, self.n_probes)
        )
        return Runs(view, probes.signs(size), self.problem.n_observed).deeper()

    def _by_view(self, lams: Array) -> dict[float | None, Array]:
        """The positions of the lams that each view serves."""
        keys = [self._key(lam) for lam in lams.tolist()]
        return {key: np.flatnonzero([own == key for own in keys]) for key in dict.fromkeys(keys)}

    def covering(self, lams: Array) -> Self:
        # Rules can agree on a steep filter by chance, but not also at these neighbours.
        nearby = np.clip(np.outer(np.unique(lams), [1, 1.1, 1.25]).ravel(), *self._whole)
        runs, shrink = dict(self.runs), self.problem.filter
        for key, rows in self._by_view(nearby).items():
            run = runs.get(key) or self._started(key)
            while not (
                run.resolves(shrink, nearby[rows]) or run.is_swamped(shrink, nearby[rows].min())
            ):
                run = run.deeper()
            if run.is_swamped(shrink, nearby[rows].min()):
                return replace(self, uses_gram=False)._over(self.low, self.high).covering(lams)
            runs[key] = run
        return replace(self, runs=runs)

    def _over(self, low: float, high: float) -> Self:
        """With every lam in this range resolved."""
        if low > high:
            return self
        low, high = max(low, self._whole[0]), min(high, self._whole[1])
        if self._key(high) is None:  # one Gram run resolves all larger lams
            high = self._whole[1]
        lattice = np.geomspace(low, high, int(8 * np.log10(high / low)) + 2)
        is_known = (lattice >= self.low) & (lattice <= self.high) & bool(self.runs)
        # The first look may show that the Gram matrix will not serve, and so change the range.
        covered = replace(self, low=np.inf).covering(lattice[:1])
        if covered.uses_gram != self.uses_gram:
            return covered._over(low, min(high, max(self.high, _STRIDE**2 * low)))
        return replace(covered.covering(np.append(lattice[~is_known], high)), low=low, high=high)

    def started(self) -> Self:
        middle = self.problem.pencil.typical_lam / transition(self.problem.filter, 0.5)[0]
        return self._over(middle / _STRIDE**2, middle)

    def _each(self, lams: Array, read: Callable[[Runs, Array], Terms]) -> Terms:
        """Terms with a row for each of these lams, each from its own view."""
        groups = self._by_view(lams)
        joined = Terms.join([read(self.runs[key], lams[rows]) for key, rows in groups.items()], 0)
        order = np.argsort(np.concatenate(list(groups.values())))
        return Terms.merged([joined], lambda parts: parts[0][order])

    def _measurable(self, run: Runs, lams: Array, needs: Collection[str]) -> Terms:
        """A run's terms, with no score where probes can say nothing of n - df."""
        shrink = self.problem.filter
        terms = run.terms(shrink, lams, needs)
        if terms.rss is None or terms.df is None or (terms.residual_df >= 1).all():
            return terms
        left = np.broadcast_to(terms.residual_df, lams.shape)
        is_lost = run.is_lost(shrink, lams.ravel(), left.ravel()).reshape(lams.shape)
        return replace(terms, rss=np.where(is_lost, np.nan, terms.rss))

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        lams = np.clip(lams, *self._whole)
        if len(groups := self._by_view(lams.ravel())) == 1:
            return self._measurable(self.runs[next(iter(groups))], lams, needs)
        each = self._each(lams.ravel(), lambda run, own: self._measurable(run, own[:, None], needs))
        return each if lams.shape[1] == 1 else each.per_target(lams.shape)

    def span(self) -> Span:
        above = np.inf if self.pencil.knows_null_space else self._whole[1]
        step = scan_step(self.problem.filter)
        return Span(self.low, self.high, 0.0, above, step, whole=self._whole)

    def _shape_at(self, lam: float) -> tuple[float, float]:
        """df and n - df."""
        terms = self.runs[self._key(lam)].terms(self.problem.filter, np.array([[lam]]), ["df"])
        return terms.df.item(), terms.residual_df.item()

    @property
    def _is_at_end(self) -> bool:
        """Whether `low` is so near interpolation that probes can measure nothing below it."""
        run, low = self.runs[self._key(self.low)], np.array([self.low])
        return bool(run.is_lost(self.problem.filter, low, self._shape_at(self.low)[1])[0])

    def _lower(self) -> Self:
        df, left = self._shape_at(self.low)
        if self._is_at_end:
            raise ConvergenceError(
                "the criterion could be lowest where the fit all but interpolates, and probes "
                "cannot measure it there: give lam or df, or leave criterion unset"
            )
        before = self._shape_at(min(_STRIDE * self.low, self.high))[0]
        is_flat = df - before < 1e-2 * min(df, left)
        return self._over(self.low / (_STRIDE**2 if is_flat else _STRIDE), self.high)

    def refined(self, near: Array, needs: Collection[str]) -> Self | None:
        if near.min() < 1.5 * self.low and self.low > self._whole[0]:
            return None if is_for_df(needs) and self._is_at_end else self._lower()
        if near.max() > self.high / 1.5 and self.high < self._whole[1]:
            run = self.runs[self._key(self.high)]
            if (
                self._shape_at(self.high)[0]
                > self.problem.pencil.nullity + run.view.n_removed + 1e-3
            ):
                return self._over(self.low, self.high * _STRIDE**2)
        return None

    def _effective_probes(self) -> float:
        size = max(len(run.view.sources) for run in self.runs.values())
        return np.inf if self.n_probes >= size else self.n_probes

    def _reach(self, run: Runs, lams: Array, near: Array, needs: Collection[str]) -> Array:
        shrink, count = self.problem.filter, self._effective_probes()
        if "log_det" in needs:
            return log_det_reach(shrink, run.modes[0], lams, near, count)
        return left_reach(shrink, *run.modes, lams, near, count)

    def _enclosed(self, run: Runs, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        """The most hopeful terms that one view's rules allow."""
        shrink, name = self.problem.filter, "penalised_rss" if "log_det" in needs else "rss"
        terms, reach = run.terms(shrink, lams[:, None], needs), self._reach(run, lams, near, needs)
        of_df, of_sum = run.errors(shrink, lams, name)
        least = np.maximum(vars(terms)[name] - of_sum, 0)
        if "log_det" in needs:
            logs = [
                spectral_terms(shrink, run.signal, m, lams[:, None], needs) for m in run.rival_modes
            ]
            apart = np.ptp([each.log_det for each in logs], axis=0)
            return Terms(penalised_rss=least, log_det=terms.log_det - apart - reach)
        left = np.maximum(terms.residual_df, 0) + of_df[:, None]
        return Terms(least, None, left * (1 + np.minimum(reach, 1e30)))

    def _seen(self, lams: Array) -> Array:
        """Which of these ascending lams a view serves that has been started."""
        is_inside = (lams >= self.low) & (lams <= self.high)
        keys = {self._key(self.low), self._key(self.high)}
        return is_inside | (
            [self._key(lam) in keys for lam in lams.tolist()] & (lams > self.low / 100)
        )

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        points = np.union1d(lams, [self.low, self.high])
        is_seen, rows = self._seen(points), np.searchsorted(points, lams)
        # Inside the range only sampling errors are in doubt, and those vary slowly.
        is_skipped = (points > self.low) & (points < self.high) & (np.arange(len(points)) % 4 > 0)
        is_seen &= ~is_skipped
        seen = self._each(points[is_seen], lambda run, own: self._enclosed(run, own, near, needs))

        def rising(values: Array, elsewhere: float, *, is_upper: bool = False) -> Array:
            """A bound at every lam on a term that rises with lam."""
            full = np.full((len(points), values.shape[1]), float(elsewhere))
            full[is_seen] = values
            if not is_upper:
                return np.maximum.accumulate(full)[rows]
            return np.where(is_seen[:, None], full, np.minimum.accumulate(full[::-1])[::-1])[rows]

        floor = 0.0 if self.least_rss is None else self.least_rss
        if "log_det" in needs:
            log_det = -rising(-seen.log_det, 0.0, is_upper=True)
            energy = np.maximum(rising(seen.penalised_rss, 0.0), floor)
            return Terms(
                penalised_rss=np.where(is_skipped[rows, None], np.inf, energy), log_det=log_det
            )
        n = self.problem.n_observed
        most = n - self.problem.pencil.nullity
        left = rising(seen.residual_df, most, is_upper=True)
        rss = np.maximum(rising(seen.rss, 0.0), floor)
        return Terms(np.where(is_skipped[rows, None], np.inf, rss), n - left, left)

    def with_least_squares(self) -> Self | None:
        least = self.problem.least_rss(self.low) if self.least_rss is None else None
        return None if least is None else replace(self, least_rss=least)

    def _with_probes(self, wanted: float) -> Self | None:
        """Started again with about so many probes, if that is far more than there are."""
        count = int(min(wanted, self.problem.settings.probing.max_probes))
        if count < 2 * self.n_probes or self._effective_probes() == np.inf:
            return None
        return replace(self, n_probes=count, runs={})._over(self.low, self.high)

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Self | None:
        if not doubtful.size:
            lam, shrink = float(near.max()), self.problem.filter
            pair = self.runs[self._key(lam)].terms(
                shrink, lam * np.array([[1 / 1.2], [1.2]]), ["df"]
            )
            return self._with_probes(probes_for_slope(-np.diff(pair.df[:, 0])[0] / np.log(1.44)))
        if (below := doubtful[doubtful < self.low]).size:
            key, shrink = self._key(self.low), self.problem.filter
            is_open = self._key(below[-1]) == key and not self.runs[key].resolves(
                shrink, below[-1:]
            )
            if floored := self.with_least_squares():
                return floored
            if is_open and key is None:
                return replace(self, runs=self.runs | {key: self.runs[key].deeper().deeper()})
            return self._lower()
        if doubtful[-1] > self.high:
            return self._over(self.low, self.high * _STRIDE**2)
        return self._with_probes(min(4 * self.n_probes, MOST_PROBES))

    def reported(self, lams: Array, needs: Collection[str]) -> Terms:
        profile, lam = self.covering(lams), float(np.clip(lams.min(), *self._whole))
        run = profile.runs[profile._key(lam)]
        count = probes_for_score(self.problem.filter, run.modes[0], lam, profile._shape_at(lam)[1])
        more = replace(profile, low=np.inf)._with_probes(min(count, _MOST_SCORE_PROBES))
        terms = (profile if more is None else more.covering(lams)).terms(lams, needs)
        if (
            terms.rss is not None
            and np.isnan(terms.rss[np.broadcast_to(lams > 0, terms.rss.shape)]).any()
        ):
            raise ConvergenceError(
                f"at lam={lam:.3g} the fit all but interpolates, and probes cannot measure n - df"
            )
        return terms
