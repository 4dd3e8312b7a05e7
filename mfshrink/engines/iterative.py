"""The problem of any pencil that is too large to decompose."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._pickling import DropsCaches
from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.leave_one_out import PressProfile, loo_residuals
from mfshrink.engines.problem import Problem, Settings, Span, group_equal
from mfshrink.engines.profile import Profile
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.pencil import PencilSampler, PencilSmoother
from mfshrink.estimate import Estimate
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.projection import Projection, bisecting_order
from mfshrink.probing.loop import Sampler, within
from mfshrink.probing.routes import TraceRequest
from mfshrink.probing.trace import cheapest_mean
from mfshrink.structures.graph.routes import is_dense

_LONG_PROBE = 2**17
_MAX_BASIS_BYTES = 2**31


class PencilProblem(DropsCaches, Problem):
    """A pencil with its data. As it stands it smooths a signal; regression adds coefficients.

    `weights` are flat, include the gaps, and are those that the pencil was built with. Only a
    search changes what is `_known`, so no later result depends on which others were read first.
    """

    exact = False
    method = "iterative: conjugate gradients"
    _caches: ClassVar[tuple[str, ...]] = ("_known", "_first", "_reported")
    _known: Profile | None = None
    _first: Profile | None = None
    _reported: tuple[Any, Terms] | None = None

    def __init__(
        self, pencil: Pencil, weights: Array | None, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.pencil, self.weights = pencil, weights
        self.n_observed = pencil.rows if weights is None else int(np.count_nonzero(weights))

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.pencil.n_unit

    @abstractmethod
    def smoother(self, lam: float) -> PencilSmoother: ...

    def whitened(self, targets: Any = slice(None)) -> Array:
        """Some of the targets, times the root weights."""
        roots = None if self.weights is None else np.sqrt(self.weights)
        return np.ascontiguousarray(scale_by(self.data.filled[:, targets], roots))

    def steps_to_decompose(self) -> float | None:
        size = self.pencil.size
        return 4 * size**3 / (1e3 * size + 1e6) if is_dense(size, "direct") else None

    # The search.

    def _first_probes(self) -> int:
        """How many probes ride along with the targets: enough to fill their last block."""
        # Long probes are precise, and a full block of them would not fit in the cache.
        block = min(self.pencil.block, 4) if self.pencil.size > _LONG_PROBE else self.pencil.block
        spare = -self.data.n_targets % block
        return spare if 2 * spare >= block else spare + block

    def _basis(self, pencil: Pencil, kind: type[ReducedBasis] = ReducedBasis) -> ReducedBasis:
        n_unit = self.n_unit - self.pencil.n_unit + pencil.n_unit
        whitened, count = self.whitened(), self._first_probes()
        return kind.of(pencil, whitened, count, self.n_observed, n_unit, self.settings)

    def _blank(self, lam: float) -> Profile:
        """A profile with nothing solved, that suits this lam and all larger ones."""
        return self._basis(self.pencil)

    def _profile(self, needs: Collection[str] = ()) -> Profile:
        if (profile := self._known or self._first) is None:
            self._first = profile = self._blank(0.0).started()
        return PressProfile.over(profile, self) if "press" in needs else profile

    def _keep(self, profile: Profile, better: Profile | None) -> bool:
        self._known, self._first = better or profile, None
        return better is not None

    def span(self) -> Span:
        return self._profile().span()

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self._profile(needs).terms(lams, needs)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        return self._keep(profile := self._profile(needs), profile.refined(lams, needs))

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        return self._profile(needs).bounds(lams, near, needs)

    def explore(self, doubtful: Array, near: Array, needs: Collection[str]) -> bool:
        return self._keep(profile := self._profile(needs), profile.explored(doubtful, near, needs))

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        question, reported = (lams.shape, lams.tobytes(), tuple(needs)), self._reported
        if reported is None or reported[0] != question:  # a score and a noise variance share them
            profile = self._known or self._blank(float(lams.min()))
            profile = PressProfile.over(profile, self) if "press" in needs else profile
            self._reported = reported = question, profile.final_terms(lams, needs)
        return reported[1]

    def loo_residuals(self, lam: float | Array) -> Array:
        return loo_residuals(self, lam)

    # Solves, which start from what the search found.

    def _start(self, lam: float, targets: Array) -> Array | None:
        """The search's solutions for the penalised part of some targets."""
        return None if self._known is None else self._known.start(lam, targets)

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
                guess = projection.guess(lam) if regular and projection.basis else None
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
