"""The problem of any pencil that is too large to decompose.

The response and a few probes are solved roughly, as one block, at a handful of lams. Projection
on those solutions then gives every criterion at every lam nearby, at no further cost. The search
minimises that surrogate, and asks for more solves where its minimum lands.
"""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mfshrink._arrays import scale_by, spans
from mfshrink._pickling import DropsCaches
from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.models.criteria import Terms, is_for_df, spectral_terms
from mfshrink.models.data import Data
from mfshrink.models.leave_one_out import estimated_press, final_press, loo_residuals, refine_press
from mfshrink.models.problem import Problem, Settings, Span, group_equal
from mfshrink.models.surrogate import ROUNDING, Columns, MeasureSampler, Surrogate
from mfshrink.probing.loop import ProbeStream, Sampler, within
from mfshrink.probing.probes import Probes
from mfshrink.probing.routes import TraceRequest
from mfshrink.probing.trace import cheapest_mean
from mfshrink.smoothers.base import Solution
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.pencil import PencilSampler, PencilSmoother
from mfshrink.solvers.measure import Measure
from mfshrink.solvers.pencil import Pencil
from mfshrink.solvers.projection import Projection, bisecting_order
from mfshrink.solvers.weighted import WeightedPencil

_NEAR, _STRIDE = 2.0, 10.0  # ratios of lam: close to a solve, and the longest step beyond one
LONGEST_STEP = 100
_SCORE_RTOL = 1e-2  # the standard error of n - df in a reported score
_MAX_SEARCH_PROBES, _MAX_SCORE_PROBES = 64, 256
_LONG_PROBE = 2**17
_MAX_BASIS_BYTES = 2**31


class PencilProblem(DropsCaches, Problem):
    """A pencil with its data. As it stands it smooths a signal; regression adds coefficients.

    `weights` are flat, include the gaps, and are those that the pencil was built with.
    """

    exact = False
    method = "iterative: conjugate gradients"
    _caches: ClassVar[tuple[str, ...]] = ("_known",)
    _known: Surrogate | None = None

    def __init__(
        self, pencil: Pencil, weights: Array | None, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.pencil, self.weights = pencil, weights
        self.n_observed = pencil.rows if weights is None else int(np.count_nonzero(weights))
        self.known_press: dict[float, Array] = {}

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.pencil.n_unit

    @abstractmethod
    def smoother(self, lam: float) -> PencilSmoother: ...

    def whitened(self, targets: Any = slice(None)) -> Array:
        """Some of the targets, times the root weights."""
        roots = None if self.weights is None else np.sqrt(self.weights)
        return np.ascontiguousarray(scale_by(self.data.filled[:, targets], roots))

    def searched(self) -> Array:
        """The whitened targets, less any part whose spectral measure is `set_aside`."""
        return self.whitened()

    @property
    def set_aside(self) -> Measure | None:
        return None

    # The surrogate.

    def _first_probes(self) -> int:
        """How many probes ride along with the targets: enough to fill their last block."""
        # Long probes are precise, and a full block of them would not fit in the cache.
        block = min(self.pencil.block, 4) if self.pencil.size > _LONG_PROBE else self.pencil.block
        spare = -self.data.n_targets % block
        return spare if 2 * spare >= block else spare + block

    def _probes_wanted(self, spread: float) -> float:
        """The probes that fix the slope of df to about 5%, where Var(N) is `spread`."""
        return 200 / max(spread, 1e-3)

    def _solved_at(self, lam: float) -> Surrogate:
        if self._known is None:
            n_targets, seed = self.data.n_targets, self.settings.probing.seed
            blocks, targets = [], self.searched()
            for span in spans(n_targets + self._first_probes(), self.pencil.block):
                first = max(span.start, n_targets)
                probes = Probes(seed, first - n_targets, max(0, span.stop - first))
                whitened = (
                    np.ascontiguousarray(targets[:, span]) if span.start < n_targets else None
                )
                blocks.append(Columns.start(self.pencil, whitened, probes))
        else:
            blocks = list(self._known.blocks)
        system = self.pencil.system(lam)
        blocks = [block.solved_at(lam, system, self.settings.max_iter) for block in blocks]
        signals, probes_ = zip(*(block.measures() for block in blocks), strict=True)
        signal = Measure(
            *(np.hstack([getattr(s, a) for s in signals]) for a in ("nodes", "weights"))
        )
        self._known = known = Surrogate(tuple(blocks), signal, probes_)
        return known

    def _surrogate(self) -> Surrogate:
        return self._known or self._solved_at(self.pencil.typical_lam)

    def _modes(self, known: Surrogate) -> Measure:
        """The estimated eigenvalues of the penalised directions."""
        return Measure.mean([*known.probes, *known.extra])

    def _spread(self, known: Surrogate, lam: float) -> tuple[float, float]:
        """Var(N) and the penalised part of df."""
        modes = self._modes(known)
        kept = RIDGE.kept(modes.nodes, lam)
        return modes.integrate(kept * RIDGE.dropped(modes.nodes, lam))[0], modes.integrate(kept)[0]

    def span(self) -> Span:
        least, most = self.pencil.lam_range
        return Span(max(least, min(self._surrogate().lams) / _STRIDE), most, least, most)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs:
            self.pencil.require_null_space("REML")
        known = self._surrogate()
        modes = self._modes(known)
        count, found = self.n_observed - self.n_unit, modes.weights.sum()
        if not self.pencil.fits_any_data:
            modes = modes.with_mass(0, count - found)  # the directions that X cannot reach
        elif found > 0:  # the count is known, and n - df may be smaller than its sampling error
            modes = Measure(modes.nodes, modes.weights * count / found)
        modes = modes.with_mass(np.inf, self.n_unit)
        terms = spectral_terms(RIDGE, known.signal.plus(self.set_aside), modes, lams, needs)
        noise = ROUNDING * known.signal.weights.sum(axis=0) * (not self.pencil.data_is_source)
        if terms.rss is not None:
            terms = replace(terms, rss=np.where(terms.rss < noise, 0.0, terms.rss))
        if "press" in needs:
            terms = replace(terms, press=estimated_press(self, lams))
        return terms

    def loo_residuals(self, lam: float | Array) -> Array:
        return loo_residuals(self, lam)

    def _next_lam(self, known: Surrogate, lam: float) -> float | None:
        """Where to solve so that the surrogate can be trusted at `lam`; None if it can be."""
        solved, (least, most) = np.array(known.lams), self.pencil.lam_range
        # A flat stretch may be only a gap in the spectrum, so it must also be at an end.
        if (
            isinstance(self.pencil, WeightedPencil)
            and lam < (end := solved.min()) <= self.pencil.light_lam
        ):
            spread, df = self._spread(known, end)
            if spread < 1e-4 * df:
                return None
        if lam > (end := solved.max()):
            spread, df = self._spread(known, end)
            if spread < 1e-4 and (df < 1e-2 or not self.pencil.knows_null_space):
                return None
        # Slopes need a solve near lam, and one on each side of it.
        gaps = np.log(solved / lam)
        if np.abs(gaps).min() > np.log(_NEAR):
            return float(np.clip(lam, solved.min() / _STRIDE, solved.max() * LONGEST_STEP))
        for side in (1, -1):
            flank = float(np.clip(lam * (1.5 * _NEAR) ** side, least, most))
            covered = (side * gaps > np.log(1.2)) & (side * gaps < np.log(1.5 * _STRIDE))
            if not covered.any() and np.abs(np.log(solved / flank)).min() > 0.1:
                return flank
        return None

    def _lower_lam(self, known: Surrogate, lams: Array) -> float | None:
        """Where to solve in search of a better minimum, such as fine texture gives a signal."""
        seen, lightest = min(known.lams), self.pencil.light_lam
        return max(seen / LONGEST_STEP, lightest) if seen > _STRIDE * lightest else None

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        known = self._surrogate()
        for lam in np.unique(lams)[::-1]:
            if (wanted := self._next_lam(known, lam)) is not None:
                self._solved_at(wanted)
                return True
        if not is_for_df(needs) and (wanted := self._lower_lam(known, lams)) is not None:
            self._solved_at(wanted)
            return True
        if "press" in needs:
            return refine_press(self, lams)
        spread = min(self._spread(known, lam)[0] for lam in (lams.min(), lams.max()))
        count = min(self._probes_wanted(spread), _MAX_SEARCH_PROBES)
        return spread >= 1e-2 and self._add_probes(known, count)

    def _add_probes(self, known: Surrogate, wanted: float) -> bool:
        options = self.settings.probing
        count = int(min(wanted, options.max_probes))
        if count <= 1.5 * known.n_probes:
            return False
        sampler = MeasureSampler(self.pencil, known.lams, self.settings.max_iter)
        with ProbeStream(sampler, options, count, known.n_probes) as stream:
            self._known = replace(known, extra=(*known.extra, *stream))
        return True

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "press" in needs:
            return Terms(press=final_press(self, lams))
        pencil = self.pencil
        if pencil.data_is_source or not pencil.fits_any_data:
            return self._resolved_terms(lams, needs)
        if not isinstance(pencil, WeightedPencil):  # any nearer to 0, and rounding swamps the RSS
            return self._resolved_terms(np.maximum(lams, 1e-2 * pencil.light_lam), needs)
        # Below the range that is searched, each residual of a signal shrinks in proportion to lam.
        least = pencil.lam_range[0]
        share = np.clip(lams, pencil.solvable(0.0), least) / least
        terms = self._resolved_terms(np.maximum(lams, least), needs)
        return terms.nearer_zero(share, self.n_observed - self.n_unit)

    def _resolved_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        """`terms`, after the solves and probes that make them fit to report."""
        least, most = self.pencil.lam_range
        highest = np.where(lams < self.pencil.saturated_lam, np.inf, most)
        wanted = np.unique(np.clip(lams, least, highest))[::-1]
        if "log_det" in needs:  # it sums df over all larger lam
            wanted = np.concatenate([np.geomspace(most, wanted[0], 12), wanted])
        for lam in wanted:
            while (gap := self._gap_near(lam)) is not None:
                self._solved_at(gap)
        # A probe's variance is at most twice the sum of squares of q, or of 1 - q.
        known = self._surrogate()
        modes, left = self._modes(known), self.terms(wanted[-1:, None], ("df",)).residual_df.item()
        shares = (share(modes.nodes, wanted[-1]) for share in (RIDGE.kept, RIDGE.dropped))
        variance = 2 * min(modes.integrate(share**2)[0] for share in shares)
        count = variance / max(_SCORE_RTOL * left, 1e-100) ** 2
        self._add_probes(known, min(count, _MAX_SCORE_PROBES))
        # At lam = 0 the criteria may be 0/0, and the null space of X must not count as df.
        if self.pencil.fits_any_data:
            lams = np.where(lams == 0, least, lams)
        elif "log_det" not in needs:
            lams = np.maximum(lams, least)
        return self.terms(lams, needs)

    def _gap_near(self, lam: float) -> float | None:
        if self._known is None:
            return lam
        is_near = np.abs(np.log(np.array(self._known.lams) / lam)).min() <= np.log(1.2)
        return None if is_near else self._next_lam(self._known, lam)

    # Solves, which start from what the search found.

    def _start(self, lam: float, targets: Array) -> Array | None:
        """The surrogate's solutions for the penalised part of some targets."""
        if self._known is None or not 0 < lam < np.inf:
            return None
        blocks = [block for block in self._known.blocks if block.n_targets]
        guesses = [block.projection.guess(lam)[:, : block.n_targets] for block in blocks]  # type: ignore[index]
        return np.ascontiguousarray(np.hstack(guesses)[:, targets])

    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        """The solution for some targets, and the vectors from which a like solve could start."""
        y = np.ascontiguousarray(self.data.filled[:, targets])
        solution = self.smoother(lam).solve(y, start)
        return solution, self.fitted(solution)

    def solve(self, lam: float | Array) -> Solution:
        targets = np.arange(self.data.n_targets)
        return self._solve_by_lam(np.broadcast_to(lam, len(targets)), targets)

    def _solve_by_lam(self, lams: Array, targets: Array) -> Solution:
        """The solution for some targets, with one solve for each distinct lam among theirs."""
        values, groups = group_equal(lams)
        parts = [
            self._solve_targets(value, targets[group], self._start(value, targets[group]))[0]
            for value, group in zip(values, groups, strict=True)
        ]
        return parts[0] if len(parts) == 1 else Solution.merge(parts, groups)

    def solve_path(self, lams: Array) -> list[Solution]:
        targets = np.arange(self.data.n_targets)
        projection, solutions = (
            Projection(self.pencil, self.pencil.response_source(self.whitened())),
            {},
        )
        room = _MAX_BASIS_BYTES // projection.sources.nbytes
        with Progress(self.settings.probing.progress, "path", "lam") as progress:
            for index in bisecting_order(lams):
                lam = float(lams[index])
                regular = self.pencil.in_range(lam)
                guess = projection.guess(lam) if regular else None
                solutions[index], vectors = self._solve_targets(lam, targets, guess)
                if regular and solutions[index].report.iterations and len(projection.basis) < room:
                    projection = projection.extended(lam, vectors)
                progress.advance(total=len(lams))
        return [solutions[index] for index in range(len(lams))]

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return PencilSampler(self.pencil, lams, request, self.settings.max_iter, self.n_unit)

    def df_path(self, lams: Array) -> Estimate:
        regular = self.pencil.in_range(lams)
        return super().df_path(lams) if regular.sum() < 3 else self._df_together(lams, regular)

    def _df_together(self, lams: Array, shared: Array) -> Estimate:
        """tr A at each lam, from the same probes at those that are marked as `shared`."""
        # A df of a few needs thousands of plain probes for 1%, and no one reads it so finely.
        request = TraceRequest((1,), 1e-2, 0.25)
        sampler = self._path_sampler(lams[shared], request)
        found = cheapest_mean(sampler, self.settings.probing, within(request.rtol, request.atol))
        rows = (found[index] for index in range(shared.sum()))
        pairs = zip(lams, shared, strict=True)
        return Estimate.stack([next(rows) if known else self.df(lam) for lam, known in pairs])
