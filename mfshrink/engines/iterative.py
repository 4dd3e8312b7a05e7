"""The iterative engine: a pencil that is too large to factorise, with its data."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from mfshrink._arrays import contiguous, scale_by
from mfshrink._devices.block import beside, to_device
from mfshrink._pickling import DropsCaches
from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.leave_one_out import PressProfile, loo_residuals
from mfshrink.engines.problem import Problem, Settings, group_equal
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE, Filter
from mfshrink.engines.smoothers.pencil import PencilSmoother
from mfshrink.engines.surrogate import Surrogate
from mfshrink.estimate import Estimate
from mfshrink.linalg.galerkin import Galerkin, bisecting_order
from mfshrink.linalg.limits import MAX_BASIS_BYTES, MAX_DENSE_SIGNAL
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.weighted import WeightedPencil
from mfshrink.probing.loop import Sampler, within
from mfshrink.probing.routes import TraceRequest
from mfshrink.probing.trace import cheapest_mean

_LONG_PROBE = 2**14


class IterativeProblem(DropsCaches, Problem):
    """Its criteria come from a `Surrogate`.

    `weights` are flat, include the gaps, and are those that the pencil was built with. What is
    `_known` is fixed by the search, so no later result depends on which others were read first.
    """

    exact = False
    n_removed = 0  # the unpenalised directions that centring has taken out of the pencil
    filter: Filter = RIDGE
    _caches: ClassVar[tuple[str, ...]] = ("_known", "_reported")
    _known: Surrogate | None = None
    _reported: tuple[Any, Terms] | None = None

    def __init__(
        self, pencil: Pencil, weights: Array | None, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.pencil, self.weights = pencil, weights
        self.n_observed = pencil.rows if weights is None else int(np.count_nonzero(weights))

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.n_removed + self.pencil.nullity

    @property
    def response(self) -> Array:
        return self.data.placed if self.pencil.device else self.data.filled

    def whitened(self, targets: Any = slice(None)) -> Array:
        """Some of the targets, times the root weights."""
        y = self.response[:, targets]
        roots = None if self.weights is None else np.sqrt(beside(self.weights, y))
        return contiguous(scale_by(y, roots))

    def steps_to_decompose(self) -> float | None:
        size = self.pencil.size
        return 4 * size**3 / (1e3 * size + 1e6) if size <= MAX_DENSE_SIGNAL else None

    @abstractmethod
    def _blank(self, lam: float) -> Surrogate:
        """A profile with nothing solved, that suits this lam and all larger ones."""

    def _for(self, surrogate: Surrogate, needs: Collection[str]) -> Surrogate:
        return PressProfile(surrogate, self) if "press" in needs else surrogate

    def profile(self, needs: Collection[str]) -> Surrogate:
        return self._for(self._known or self._blank(0.0).started(), needs)

    def after(self, profile: Surrogate) -> "IterativeProblem":
        return self.changed(_known=profile.plain(), _reported=None, pencil=self.pencil.completed)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        question, reported = (lams.shape, lams.tobytes(), tuple(needs)), self._reported
        if reported is None or reported[0] != question:  # a score and a noise variance share them
            profile = self._for(self._searched(needs) or self._unsearched(lams, needs), needs)
            self._reported = reported = question, profile.reported(lams, needs)
        return reported[1]

    def _searched(self, needs: Collection[str]) -> Surrogate | None:
        return self._known

    def _unsearched(self, lams: Array, needs: Collection[str]) -> Surrogate:
        return self._blank(float(lams.min()))

    def loo_residuals(self, lam: float | Array) -> Array:
        return loo_residuals(self, lam)

    def _df_together(self, lams: Array, shared: Array) -> Estimate:
        """tr A at each lam, from the same probes at those that are marked as `shared`."""
        # A df of a few needs thousands of plain probes for 1%, and no one reads it so finely.
        request = TraceRequest((1,), 1e-2, 0.25)
        sampler = self._path_sampler(lams[shared], request)
        found = cheapest_mean(sampler, self.settings.probing, within(request.rtol, request.atol))
        rows = (found[index] for index in range(shared.sum()))
        pairs = zip(lams, shared, strict=True)
        return Estimate.stack([next(rows) if known else self.df(lam) for lam, known in pairs])

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        raise NotImplementedError


class PencilProblem(IterativeProblem):
    """The ridge filter, whose every solve is one of the pencil, and adds to a reduced basis."""

    method = "iterative: conjugate gradients"
    _basis_kind = ReducedBasis

    def _first_probes(self) -> int:
        """How many probes ride along with the targets: enough to fill their last block."""
        # Long probes are precise, and a full block of them would not fit in the cache.
        block = min(self.pencil.block, 4) if self.pencil.size > _LONG_PROBE else self.pencil.block
        spare = -self.data.n_targets % block
        return spare if 2 * spare >= block else spare + block

    def _basis(self, pencil: Pencil) -> ReducedBasis:
        n_unit = self.n_removed + pencil.nullity
        whitened, count = self.whitened(), self._first_probes()
        return self._basis_kind.of(pencil, whitened, count, self.n_observed, n_unit, self.settings)

    def _searched(self, needs: Collection[str]) -> Surrogate | None:
        """A log determinant adds solves up to the top of the range. A basis that also holds the
        search's could span more decades than it can resolve.
        """
        return None if "log_det" in needs else self._known

    def _start(self, lam: float, targets: Array, given: Solution | None) -> Array | None:
        """Where the solve of some targets starts: from a given solution, or from the search's."""
        if given is not None and given.fitted is not None:
            return contiguous(given.fitted[:, targets])
        return None if self._known is None else self._known.start(lam, targets)

    @abstractmethod
    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        """The solution for some targets, and the vectors from which a like solve could start."""

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        values, groups = group_equal(np.broadcast_to(lam, self.data.n_targets))
        parts = [
            self._solve_targets(lam, targets, self._start(lam, targets, start))[0]
            for lam, targets in zip(values, groups, strict=True)
        ]
        return parts[0] if len(parts) == 1 else Solution.merge(parts, groups)

    def solve_path(self, lams: Array) -> list[Solution]:
        targets, solutions = np.arange(self.data.n_targets), {}
        projection = Galerkin(
            self.pencil, self.pencil.response_rhs(to_device(self.whitened(), self.pencil.device))
        )
        room = MAX_BASIS_BYTES // projection.sources.nbytes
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

    def df_path(self, lams: Array) -> Estimate:
        regular = self.pencil.in_range(lams)
        return super().df_path(lams) if regular.sum() < 3 else self._df_together(lams, regular)


class SignalProblem(PencilProblem):
    """A signal. Its structure supplies the pencil, and may supply a smoother and a basis that know
    a control variate. The whole null space of P is sought only by a search, or for REML.
    """

    pencil: WeightedPencil

    def __init__(
        self,
        pencil: WeightedPencil,
        weights: Array | None,
        data: Data,
        settings: Settings,
        smoother: type[PencilSmoother] = PencilSmoother,
        basis: type[ReducedBasis] = ReducedBasis,
    ) -> None:
        super().__init__(pencil, weights, data, settings)
        self._smoother_kind, self._basis_kind, self.method = smoother, basis, smoother.method

    def smoother(self, lam: float) -> PencilSmoother:
        settings = self.settings
        return self._smoother_kind(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def _blank(self, lam: float) -> ReducedBasis:
        return self._basis(self.pencil if lam else self.pencil.completed)

    def _unsearched(self, lams: Array, needs: Collection[str]) -> Surrogate:
        if "log_det" in needs or self.pencil.is_limit(lams.max()):
            return self._blank(0.0).started()  # in the middle, far below the range's generous end
        return super()._unsearched(lams, needs)

    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        y = self.response if len(targets) == self.data.n_targets else self.response[:, targets]
        solution = self.smoother(lam).solve(contiguous(y), start)
        return solution, self.fitted(solution)

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return self.smoother(float(lams[0])).path_sampler(lams, request)
