"""A grid bound to its data: exactly by its modes if it is complete, and otherwise by multigrid."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, spectral_terms
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import PencilProblem
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.linalg.binning import binned
from mfshrink.linalg.measure import Measure
from mfshrink.probing.diagonal import VARIANCE_BIAS, variances_resolved
from mfshrink.probing.loop import Sampler, estimate_mean
from mfshrink.probing.probes import Probes
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.grid.control import Control, GridTraceSampler
from mfshrink.structures.grid.modes import GridModes
from mfshrink.structures.grid.pencil import ROUNDING, GridPencil, GridSetup
from mfshrink.structures.grid.smoother import CompleteGridSmoother, GridSmoother
from mfshrink.structures.grid.variance import VarianceSampler

_MOST_UNBINNED = 8192
_NEAR_ZERO = 1e-12
# The control variate divides the variance of a probe by about this much, or more.
_CONTROL_GAIN = 10
# This close to the least lam the fit damps nothing by 1%, and the surrogate's errors make minima.
_FLAT_END = 100.0
_AT_A_SOLVE = 1.2  # the ratio of lam to a solve's at which the score is taken as exact
_AT_A_LIMIT = 0.1  # in degrees of freedom


def _binned(measure: Measure) -> Measure:
    """A measure with few nodes, whose smooth integrals are the same to about 1e-5."""
    nodes = measure.nodes[:, 0]
    if len(nodes) <= _MOST_UNBINNED:
        return measure
    costs, weights = binned(1 / nodes, measure.weights)
    with np.errstate(divide="ignore"):
        return Measure(1 / costs[:, None], weights)


class CompleteGridProblem(Problem):
    """A grid with one weight and no gaps. Everything is exact, and nothing is compiled."""

    method = "direct: separable eigenvectors"

    def __init__(self, setup: GridSetup, weight: float, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.setup, self.weight = setup, weight
        self.n_observed, self.n_unit = setup.penalty.shape[0], setup.penalty.nullity

    def smoother(self, lam: float) -> CompleteGridSmoother:
        return CompleteGridSmoother(self.setup, self.weight, lam)

    def span(self) -> Span:
        return Span(*self.setup.lam_range(self.weight, self.weight))

    @cached_property
    def _modes(self) -> GridModes:
        return self.setup.modes()

    @cached_property
    def _amounts(self) -> Array:
        y = self.data.filled
        amounts = self._modes.analyse(y - y[:1])
        penalised = self._modes.values.ravel() > 0
        left = np.linalg.norm(amounts[penalised], axis=0)
        return amounts * (left > ROUNDING * np.linalg.norm(y, axis=0))

    @cached_property
    def _measures(self) -> tuple[Measure, Measure]:
        nodes = self._modes.nodes(self.weight)
        return Measure(nodes, self.weight * self._amounts**2), Measure.of_eigenvalues(nodes)

    @cached_property
    def _binned_measures(self) -> tuple[Measure, Measure]:
        signal, modes = self._measures
        return _binned(signal), _binned(modes)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "rss" in needs or "energy" in needs:
            return spectral_terms(RIDGE, *self._binned_measures, lams, needs)
        return self.final_terms(lams, needs)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        lams = np.where(lams == 0, _NEAR_ZERO * self.span().low, lams)  # the criteria have limits
        terms = spectral_terms(RIDGE, *self._measures, lams, needs)
        if "press" in needs:
            terms = replace(terms, press=np.array([self._press(row) for row in lams]))
        return terms

    def _press(self, lams: Array) -> Array:
        dropped = RIDGE.dropped(self._measures[0].nodes, lams)
        residuals = self._modes.combine(dropped * self._amounts)
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.weight * ((residuals / self._modes.combine(dropped, 2)) ** 2).sum(axis=0)

    def _variance_at(self, lam: float) -> Array:
        return self.smoother(lam).exact_diagonal() / self.weight


@dataclass(frozen=True)
class _ControlledBasis(ReducedBasis):
    """A control variate lets one probe steer the search."""

    control: Control | None = None
    corrections: tuple[Measure, ...] = ()  # one for each probe

    def span(self) -> Span:
        span = super().span()
        assert span.whole is not None
        floor = max(_FLAT_END * self.pencil.floor_lam, span.whole[0])
        return replace(span, low=max(span.low, floor), whole=(floor, span.whole[1]))

    def _probes_for_slope(self, spread: float) -> float:
        return super()._probes_for_slope(spread * _CONTROL_GAIN) if spread > 1e-2 else 0

    def _corrected(self, terms: Terms, lams: Array) -> Terms:
        corrections = () if self.is_complete else self.corrections[: self.n_probes]
        if not corrections:
            return terms
        mean = np.mean([correction.weights for correction in corrections], axis=0)
        control = Measure(corrections[0].nodes, mean)
        needs = [name for name in ("df", "log_det") if getattr(terms, name) is not None]
        shift = spectral_terms(RIDGE, control, control, lams, needs)
        if terms.log_det is not None:
            terms = replace(terms, log_det=terms.log_det + shift.log_det)
        if terms.df is None:
            return terms
        # Near interpolation the probes need no help, and the control would only add noise.
        change = np.maximum(shift.df * terms.residual_df / self.n_observed, self.n_unit - terms.df)
        return replace(terms, df=terms.df + change, residual_df=terms.residual_df - change)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self._corrected(super().terms(lams, needs), lams)

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        return self._corrected(super().bounds(lams, near, needs), lams[:, None])

    def _log_det_at(self, lams: Array) -> Array:
        return super().terms(lams[:, None], ["log_det"]).log_det

    def _controlled(self, lam: float) -> Self | None:
        """With the control set up, if it helps at this lam, for all the probes."""
        control, before, pencil = self.control, self.corrections, self.pencil
        assert isinstance(pencil, GridPencil)
        if control is None and self.shape_at(lam)[0] < self.n_observed / 8:
            control = Control(pencil, pencil.solvable(lam))
        if control is None or len(before) >= self.n_probes or self.is_complete:
            return None
        seed = self.settings.probing.seed
        probes = (Probes(seed, i, 1).signs(pencil.size) for i in range(len(before), self.n_probes))
        new = (_binned(control.correction(z)) for z in probes)
        return replace(self, control=control, corrections=(*before, *new))

    def refined(self, near: Array, needs: Collection[str]) -> Self | None:
        lam = float(near.min())
        is_near = self.control is not None or self.next_lam(lam) is None
        return (self._controlled(lam) if is_near else None) or super().refined(near, needs)

    def resolved(self, lams: Array, needs: Collection[str]) -> Self:
        profile = super().resolved(lams, needs)
        return profile._controlled(float(lams.min())) or profile


class _RivalBasis(_ControlledBasis):
    """One of several penalties whose best scores are compared, so slopes alone will not do."""

    def with_probes(self, wanted: float) -> None:
        return None  # the rivals must share their probes, so that sampling errors cancel

    def _effective_probes(self) -> float:
        return np.inf

    def refined(self, near: Array, needs: Collection[str]) -> Self | None:
        if better := super().refined(near, needs):
            return better
        profile, lam = self, float(near[0])
        if self.shape_at(lam)[2] > _AT_A_LIMIT:
            if np.abs(np.log(np.array(self.fine) / lam)).min() > np.log(_AT_A_SOLVE):
                return self.solved_at(lam)
            profile = self.resolved_above(lam) if "log_det" in needs else self
        return None if profile is self else profile


class GridProblem(PencilProblem):
    """A grid with gaps or weights."""

    method = "iterative: multigrid conjugate gradients"
    pencil: GridPencil
    _kind = _ControlledBasis

    def smoother(self, lam: float) -> GridSmoother:
        settings = self.settings
        return GridSmoother(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def _blank(self, lam: float) -> ReducedBasis:
        return self._basis(self.pencil, self._kind)

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return GridTraceSampler(self.pencil, lams, request, self.settings.max_iter)

    def _variance_at(self, lam: float) -> Array:
        if self.pencil.is_limit(lam):
            return self.pencil.free.variance()
        sampler = VarianceSampler(self.pencil, lam, VARIANCE_BIAS, self.settings.max_iter)
        return estimate_mean(sampler, self.settings.probing, variances_resolved).value


class RivalGridProblem(GridProblem):
    """The same, for a search that compares ratios between the axes."""

    _kind = _RivalBasis
