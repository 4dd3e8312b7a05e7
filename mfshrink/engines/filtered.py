"""The filtered engine: any smooth filter of a large pencil, by stochastic Lanczos quadrature.

Runs from the response and from a few probes give spectral measures, and those give every criterion
at every lam that they resolve. Elsewhere the Gauss and Gauss-Radau rules enclose it.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, is_for_df, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import IterativeProblem
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import Span
from mfshrink.engines.quadrature_runs import Runs, Sharing, SpectralTransform
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.rough_solves import FINE, ROUGH
from mfshrink.engines.smoothers.filters import Filter, scan_step, transition
from mfshrink.engines.surrogate import (
    MOST_PROBES,
    Surrogate,
    left_reach,
    log_det_reach,
    probes_for_score,
    probes_for_slope,
)
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.pencil import Pencil
from mfshrink.probing.probes import Probes, UnitProbes

_STRIDE = 10**0.5
_MOST_SCORE_PROBES = 64


@dataclass(frozen=True)
class QuadratureProfile(Surrogate):
    """Runs that resolve every lam from `low` to `high`, and `others`, each by its own view."""

    problem: "FilterProblem"
    n_probes: int
    low: float = np.inf
    high: float = 0.0
    others: frozenset[float] = frozenset()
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

    @property
    def _sharing(self) -> Sharing:
        pencil, client = self.pencil, self.problem.settings.probing.client
        is_shared = pencil.concurrent or client is not None
        return Sharing(pencil.block, client, pencil.concurrent) if is_shared else Sharing()

    def _signs(self, size: int, known: int, count: int) -> Array:
        """The probes from number `known` on; or all the coordinate vectors, if they are as few."""
        seed = self.problem.settings.probing.seed
        probes = UnitProbes(seed, 0, size) if count >= size else Probes(seed, known, count - known)
        return replace(probes, device=self.pencil.device).signs(size)

    def _started(self, key: float | None) -> Runs:
        """With the first probes alone, which find the degree that the others need."""
        problem, view = self.problem, self.problem.view(key)
        signs = self._signs(len(view.sources), 0, min(self.n_probes, problem._first_probes))
        return Runs(view, signs, problem.n_observed, self._sharing).deeper(sharing=self._sharing)

    def _resolving(self, run: Runs, lams: Array) -> Runs:
        """Deep enough for these lams and with all its probes, unless it is swamped."""
        shrink, size, sharing = self.problem.filter, len(run.view.sources), self._sharing
        while not run.is_swamped(shrink, lams.min()):
            if any(unresolved := run.unresolved(shrink, lams)):
                run = run.deeper(*unresolved, sharing)
            elif (known := len(run.each_probe)) < min(self.n_probes, size):
                signs = self._signs(size, known, self.n_probes)
                run = run.with_probes(signs, sharing, only=self.n_probes >= size)
            else:
                break
        return run

    def _by_view(self, lams: Array) -> dict[float | None, Array]:
        """The positions of the lams that each view serves."""
        keys = [self._key(lam) for lam in lams.tolist()]
        return {key: np.flatnonzero([own == key for own in keys]) for key in dict.fromkeys(keys)}

    def covering(self, lams: Array) -> Self:
        return replace(self, others=self.others.union(lams.flat))._deep_at(lams)

    def _deep_at(self, lams: Array) -> Self:
        # Rules can agree on a steep filter by chance, but not also at these neighbours.
        nearby = np.clip(np.outer(np.unique(lams), [1, 1.1, 1.25]).ravel(), *self._whole)
        runs, shrink = dict(self.runs), self.problem.filter
        for key, rows in self._by_view(nearby).items():
            run = self._resolving(runs.get(key) or self._started(key), nearby[rows])
            if run.is_swamped(shrink, nearby[rows].min()):
                afresh = replace(self, uses_gram=False, low=np.inf)._over(self.low, self.high)
                return afresh._deep_at(np.append(lams, [*self.others]))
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
        # A look may show that the Gram matrix will not serve, and so change the range.
        covered = replace(self, low=np.inf)._deep_at(lattice[:1])
        if covered.uses_gram == self.uses_gram:
            covered = covered._deep_at(np.append(lattice[~is_known], high))
        if covered.uses_gram != self.uses_gram:
            return covered._over(low, min(high, max(self.high, _STRIDE**2 * low)))
        return replace(covered, low=low, high=high)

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
        groups = self._by_view(lams.ravel())
        if not groups.keys() <= self.runs.keys():  # between two lams that it covers
            return self._deep_at(lams.ravel()).terms(lams, needs)
        if len(groups) == 1:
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
        """With about so many probes, if that is far more than there are."""
        count = int(min(wanted, self.problem.settings.probing.max_probes))
        if count < 2 * self.n_probes or self._effective_probes() == np.inf:
            return None
        runs = self.runs if self.low <= self.high else {}  # a few lams may need less depth
        return replace(self, n_probes=count, low=np.inf, runs=runs)._over(self.low, self.high)

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Self | None:
        if not doubtful.size:
            lam, shrink = float(near.max()), self.problem.filter
            pair = self.runs[self._key(lam)].terms(
                shrink, lam * np.array([[1 / 1.2], [1.2]]), ["df"]
            )
            return self._with_probes(probes_for_slope(-np.diff(pair.df[:, 0])[0] / np.log(1.44)))
        if (below := doubtful[doubtful < self.low]).size:
            key, shrink = self._key(self.low), self.problem.filter
            is_open = self._key(below[-1]) == key and any(
                self.runs[key].unresolved(shrink, below[-1:])
            )
            if floored := self.with_least_squares():
                return floored
            if is_open and key is None:
                run = self.runs[key].deeper(sharing=self._sharing).deeper(sharing=self._sharing)
                return replace(self, runs=self.runs | {key: run})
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


class FilterProblem(IterativeProblem):
    """A subclass gives the views that a `QuadratureProfile` looks through."""

    method = "iterative: Lanczos"
    _first_probes = 8

    def __init__(
        self, pencil: Pencil, weights: Array | None, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        IterativeProblem.__init__(self, pencil, weights, data, settings)
        self.filter = shrink

    @abstractmethod
    def view(self, ridge_lam: float | None) -> SpectralTransform:
        """The view through the ridge smoother at this lam, or (None) through the Gram matrix."""

    def gram_serves(self, lam: float) -> bool:
        """Whether Lanczos on the Gram matrix converges well enough at this lam."""
        return False

    def _blank(self, lam: float) -> QuadratureProfile:
        return QuadratureProfile(self, min(self._first_probes, self.settings.probing.max_probes))

    def _targets_alone(self) -> ReducedBasis:
        return ReducedBasis.of(self.pencil, self.whitened(), 0, self.n_observed, 0, self.settings)

    def ridge_residuals(self, lam: float) -> Array:
        """The whitened residuals of ridge at this lam, to a small share of their own length."""
        blocks = self._targets_alone().solved_at(lam, FINE**2).blocks
        return np.hstack([block.residuals(lam) for block in blocks])

    def least_rss(self, lam: float) -> Array | None:
        """Each target's least RSS, if n - df has a floor that makes that a bound below `lam`."""
        if self.pencil.is_dual or self.pencil.size > 0.9 * self.n_observed:
            return None
        basis = self._targets_alone().solved_at(lam * transition(self.filter, 0.5)[0], ROUGH)
        return basis.least_rss()
