"""A grid bound to its data: exactly by its modes if it is complete, and otherwise by multigrid."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.models.criteria import Terms, spectral_terms
from mfshrink.models.data import Data
from mfshrink.models.iterative import PencilProblem
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.probing.diagonal import VARIANCE_BIAS, variances_resolved
from mfshrink.probing.loop import Sampler, estimate_mean
from mfshrink.probing.probes import Probes
from mfshrink.probing.routes import TraceRequest
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.grid import CompleteGridSmoother, GridSmoother
from mfshrink.smoothers.grid_trace import Control, GridTraceSampler
from mfshrink.smoothers.grid_variance import VarianceSampler
from mfshrink.solvers.binning import binned
from mfshrink.solvers.grid.modes import GridModes
from mfshrink.solvers.grid.pencil import ROUNDING, GridPencil, GridSetup
from mfshrink.solvers.measure import Measure

_MOST_UNBINNED = 8192
_NEAR_ZERO = 1e-12
# The control variate divides the variance of a probe by about this much, or more.
_CONTROL_GAIN = 10
# This close to the least lam the fit damps nothing by 1%, and the surrogate's errors make minima.
_FLAT_END = 100.0
# Ratios of lam: to a solve at which the score is taken as exact, and between the solves above it.
_AT_A_SOLVE, _RUNG = 1.2, 10.0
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


class GridProblem(PencilProblem):
    """A grid with gaps or weights. A control variate lets one probe steer the search."""

    method = "iterative: multigrid conjugate gradients"
    pencil: GridPencil
    _control: Control | None = None
    _corrections: tuple[Measure, ...] = ()  # one for each probe
    _caches = (*PencilProblem._caches, "_control", "_corrections")

    def smoother(self, lam: float) -> GridSmoother:
        settings = self.settings
        return GridSmoother(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def span(self) -> Span:
        span = super().span()
        low = max(span.low, _FLAT_END * self.pencil.lam_range[0])
        return replace(span, low=low, below=0.0, above=np.inf)

    def _probes_wanted(self, spread: float) -> float:
        return super()._probes_wanted(spread) / _CONTROL_GAIN

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return GridTraceSampler(self.pencil, lams, request, self.settings.max_iter)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = super().terms(lams, needs)
        corrections = self._corrections[: self._surrogate().n_probes]
        if not corrections:
            return terms
        mean = np.mean([correction.weights for correction in corrections], axis=0)
        control = Measure(corrections[0].nodes, mean)
        shift = spectral_terms(RIDGE, control, control, lams, {"df", "log_det"} & set(needs))
        if terms.log_det is not None:
            terms = replace(terms, log_det=terms.log_det + shift.log_det)
        if terms.df is None:
            return terms
        # Near interpolation the probes need no help, and the control would only add noise.
        change = np.maximum(shift.df * terms.residual_df / self.n_observed, self.n_unit - terms.df)
        return replace(terms, df=terms.df + change, residual_df=terms.residual_df - change)

    def _correct(self, lam: float) -> bool:
        """Set up the control, if it helps at this lam, for all the probes. True if any is new."""
        known, before = self._surrogate(), self._corrections
        if self._control is None and self._spread(known, lam)[1] < self.n_observed / 8:
            self._control = Control(self.pencil, self.pencil.solvable(lam))
        if self._control is None or len(before) >= known.n_probes:
            return False
        seed, size = self.settings.probing.seed, self.pencil.size
        probes = (Probes(seed, i, 1).signs(size) for i in range(len(before), known.n_probes))
        self._corrections = (*before, *(_binned(self._control.correction(z)) for z in probes))
        return True

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        lam = float(lams.min())
        is_near = self._control is not None or self._next_lam(self._surrogate(), lam) is None
        return (is_near and self._correct(lam)) or super().refine(lams, needs)

    def _resolved_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = super()._resolved_terms(lams, needs)
        return self.terms(lams, needs) if self._correct(float(lams.min())) else terms

    def _variance_at(self, lam: float) -> Array:
        if self.pencil.is_limit(lam):
            return self.pencil.free.variance()
        sampler = VarianceSampler(self.pencil, lam, VARIANCE_BIAS, self.settings.max_iter)
        return estimate_mean(sampler, self.settings.probing, variances_resolved).value


class RivalGridProblem(GridProblem):
    """One of several penalties whose best scores are compared, so slopes alone will not do."""

    def _probes_wanted(self, spread: float) -> float:
        return 0  # the rivals must share their probes, so that sampling errors cancel

    def _solved_near(self, lam: float, reach: float) -> None:
        if np.abs(np.log(np.array(self._surrogate().lams) / lam)).min() > np.log(reach):
            self._solved_at(lam)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        if super().refine(lams, needs):
            return True
        before, lam = self._surrogate(), float(lams[0])
        if self._spread(before, lam)[0] > _AT_A_LIMIT:
            self._solved_near(lam, _AT_A_SOLVE)
            # The log determinant sums df over all larger lam.
            while "log_det" in needs and self._spread(self._surrogate(), lam)[1] > _AT_A_LIMIT:
                lam *= _RUNG
                self._solved_near(lam, np.sqrt(_RUNG))
        return self._surrogate() is not before
