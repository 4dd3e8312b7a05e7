"""Lanczos runs from the response and from probes, and the spectral measures that they give."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._arrays import contiguous, spans
from mfshrink._types import Array, BlockMap
from mfshrink.engines.criteria import Terms, spectral_terms
from mfshrink.engines.smoothers.filters import RIDGE, Filter
from mfshrink.errors import ConvergenceError, RouteLimit
from mfshrink.linalg.effort import counting, spend
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.linalg.measure import Measure
from mfshrink.parallel.runner import map_blocks

_DF_RTOL, _RSS_RTOL = 2e-3, 2e-5  # errors of quadrature
_NULL = 1e-13  # a node this far below the largest is 0
_SWAMPED = 1e-8  # an RSS this far below y'y has no digits left as a difference from it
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
    rough
        A cheaper product, if there is one that is accurate enough for the probes.
    """

    apply: BlockMap
    ridge_lam: float | None
    sources: Array
    probes: BlockMap
    totals: Array | None
    n_removed: int
    rough: BlockMap | None = None


@dataclass(frozen=True)
class Sharing:
    """How probes are spread: in blocks of at most this width, over a client or over threads."""

    block: int = 2**31
    client: Any = None
    concurrent: bool = False


_TOGETHER = Sharing()


def _advanced(apply: BlockMap, job: tuple[Lanczos, int]) -> tuple[Lanczos, float]:
    run = job[0].on(apply)
    steps = counting(partial(run.advance, job[1]))
    return run.on(None), steps


class Runs:
    """Lanczos runs on one view, to at most one degree, and the measures that they give.

    Each block of `probes` has a run of its own, which a thread or a worker takes further.
    """

    def __init__(
        self, view: SpectralTransform, signs: Array, n_observed: int, sharing: Sharing = _TOGETHER
    ) -> None:
        self.view, self.n_observed, self.degree = view, n_observed, 0
        self.targets, self.probes = Lanczos(view.apply, view.sources), self._from(signs, sharing)

    def _from(self, signs: Array, sharing: Sharing) -> list[Lanczos]:
        blocks = (contiguous(signs[:, some]) for some in spans(signs.shape[1], sharing.block))
        return [Lanczos(self.view.apply, self.view.probes(block)).on(None) for block in blocks]

    def _taken_to(self, degree: int, runs: list[Lanczos], sharing: Sharing) -> list[Lanczos]:
        task, jobs = partial(_advanced, self.view.rough or self.view.apply), len(runs)
        where = sharing.client if jobs > 1 else None, sharing.concurrent, runs[0].upcoming.shape
        done = list(map_blocks(task, ((run, degree) for run in runs), jobs, *where))
        spend(sum(steps for _, steps in done))
        return [run for run, _ in done]

    def _with(self, targets: Lanczos, probes: list[Lanczos], degree: int) -> "Runs":
        other = object.__new__(Runs)
        other.view, other.n_observed, other.degree = self.view, self.n_observed, degree
        other.targets, other.probes = targets, probes
        return other

    def _next_degree(self, runs: list[Lanczos]) -> int:
        # A run that is exhausted stays behind, but counts towards the limit.
        reached = max((run.degree for run in runs if not run.exhausted.all()), default=self.degree)
        first = 12 if self.view.ridge_lam is None else 4
        return min(MAX_DEGREE, max(first, int(1.25 * reached) + 1))

    def deeper(
        self, targets: bool = True, probes: bool = True, sharing: Sharing = _TOGETHER
    ) -> "Runs":
        """The same runs, with those of the targets and of the probes a quarter longer."""
        if self.degree >= MAX_DEGREE:
            raise ConvergenceError(
                f"Lanczos did not resolve the criterion in {MAX_DEGREE} steps: give lam or df"
            )
        own, others, degrees = copy(self.targets), self.probes, [self.degree]
        if targets:
            degrees.append(self._next_degree([own]))
            own.advance(degrees[-1])
        if probes:
            degrees.append(self._next_degree(others))
            others = self._taken_to(degrees[-1], others, sharing)
        return self._with(own, others, max(degrees))

    def with_probes(self, signs: Array, sharing: Sharing, *, only: bool = False) -> "Runs":
        """With further probes, or `only` these, as deep as the others."""
        degree = max(run.degree for run in self.probes)
        runs = self._taken_to(degree, self._from(signs, sharing), sharing)
        return self._with(self.targets, runs if only else self.probes + runs, self.degree)

    @cached_property
    def each_probe(self) -> list[tuple[Lanczos, int]]:
        """Each probe's run, and its column there."""
        return [(run, column) for run in self.probes for column in range(len(run.norms))]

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
        return self.modes_of([run.gauss_rule(column) for run, column in self.each_probe])

    def each_mode(self) -> tuple[Measure, float]:
        """As `modes`, with each probe's measure apart."""
        each = self._measure([run.gauss_rule(column) for run, column in self.each_probe])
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
            run.gauss_rule(column, int(0.75 * run.degree)),
            run.radau_rule(column, floor),
        ]

    @cached_property
    def rival_signals(self) -> list[Measure]:
        rules = (self._rivals(self.targets, c) for c in range(len(self.targets.norms)))
        return [self.signal_of(list(kind)) for kind in zip(*rules, strict=True)]

    @cached_property
    def rival_modes(self) -> list[Measure]:
        """One probe shows how far the rules are from converged, since all meet one spectrum."""
        sizes = np.concatenate([run.norms * (1 + ~run.exhausted) for run in self.probes])
        probe = self.each_probe[np.argmax(sizes)]
        return [self.whole(self.modes_of([rule])) for rule in self._rivals(*probe)]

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

    def unresolved(self, shrink: Filter, lams: Array) -> tuple[bool, bool]:
        """Whether the rules disagree at these lams, for the targets and for the probes.

        Neither counts where there is too little to measure.
        """
        terms = self.terms(shrink, lams[:, None], ["rss", "df"])
        (of_df, of_rss), left = self.errors(shrink, lams), np.abs(terms.residual_df[:, 0])
        totals = self.view.totals
        noise = (
            ROUNDING_SQUARED * self.signal.weights.sum(axis=0)
            if totals is None
            else 100 * _NULL * totals
        )
        is_lost = self.is_lost(shrink, lams, left + of_df)
        has_rss = (of_rss <= _RSS_RTOL * terms.rss + noise).all(axis=1)
        has_df = of_df <= _DF_RTOL * np.minimum(terms.df[:, 0] + 1, left)
        return not (has_rss | is_lost).all(), not (has_df | is_lost).all()

    def is_swamped(self, shrink: Filter, lam: float) -> bool:
        """Whether the RSS at this lam is lost in the rounding of a difference from y'y."""
        totals = self.view.totals
        return totals is not None and bool(
            (self.terms(shrink, np.array([[lam]]), ["rss"]).rss < _SWAMPED * totals).any()
        )
