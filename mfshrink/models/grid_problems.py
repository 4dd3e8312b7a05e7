"""A grid bound to its data: exactly by its modes if it is complete, and otherwise by multigrid."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.models.criteria import Terms, spectral_terms
from mfshrink.models.data import Data
from mfshrink.models.iterative import PencilProblem, Surrogate
from mfshrink.models.problem import Problem, Settings, Span
from mfshrink.probing.loop import estimate_mean
from mfshrink.probing.probes import Probes
from mfshrink.smoothers.filters import RIDGE
from mfshrink.smoothers.grid import CompleteGridSmoother, GridSmoother
from mfshrink.smoothers.grid_trace import Control
from mfshrink.smoothers.grid_variance import VarianceSampler
from mfshrink.solvers.grid import GridPencil, GridSetup
from mfshrink.solvers.measure import Measure
from mfshrink.solvers.modes import GridModes

_BINS_PER_E_FOLD = 64
_MOST_UNBINNED = 8192
_ROUNDING = 1e-14
# The control variate divides the variance of a probe by about this much, or more.
_CONTROL_GAIN = 10
# All but 1% of the sampled variances have at most this relative standard error.
_VARIANCE_RTOL = 0.125


def _binned(measure: Measure) -> Measure:
    """A measure with few nodes, whose smooth integrals are the same to about 1e-5."""
    nodes = measure.nodes[:, 0]
    if len(nodes) <= _MOST_UNBINNED:
        return measure
    finite = np.isfinite(nodes)
    position = np.log(nodes[finite]) * _BINS_PER_E_FOLD
    first = np.floor(position.min(initial=0))
    lower = (position - first).astype(np.intp)
    share, count = position - first - lower, lower.max(initial=0) + 2
    weights = [
        np.bincount(lower, column * (1 - share), count)
        + np.bincount(lower + 1, column * share, count)
        for column in measure.weights[finite].T
    ]
    centres = np.exp((first + np.arange(count)[:, None]) / _BINS_PER_E_FOLD)
    return Measure(centres, np.column_stack(weights)).with_mass(
        np.inf, measure.weights[~finite].sum(axis=0)
    )


class CompleteGridProblem(Problem):
    """A grid with one weight and no gaps. Everything is exact, and nothing is compiled."""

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
        return amounts * (left > _ROUNDING * np.linalg.norm(y, axis=0))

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
    """A grid with gaps or weights. One probe steers the search, with a control where df is low."""

    pencil: GridPencil
    _control: Control | None = None
    _corrections: tuple[Measure, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_control": None, "_corrections": ()}

    def smoother(self, lam: float) -> GridSmoother:
        settings = self.settings
        return GridSmoother(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def span(self) -> Span:
        return replace(super().span(), below=0.0, above=np.inf)

    def _first_probes(self) -> int:
        return 1

    def _probes_wanted(self, spread: float) -> float:
        return super()._probes_wanted(spread) / _CONTROL_GAIN

    def _modes(self, known: Surrogate) -> Measure:
        modes, corrections = super()._modes(known), self._corrections[: known.n_probes]
        if not corrections:
            return modes
        mean = sum(correction.weights for correction in corrections) / known.n_probes
        nodes = np.vstack([modes.nodes, corrections[0].nodes])
        return Measure(nodes, np.vstack([modes.weights, mean]))

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        terms = super().terms(lams, needs)
        if terms.df is None:
            return terms
        # Far from any solve, the control corrects a sample that the projection has not caught.
        shortfall = np.maximum(self.n_unit - terms.df, 0)
        return replace(terms, df=terms.df + shortfall, residual_df=terms.residual_df - shortfall)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        known, lam = self._surrogate(), float(lams.max())
        if self._control is None and self._next_lam(known, lam) is None:
            spread, df = self._spread(known, lam)
            noisy = super()._probes_wanted(spread) > known.n_probes / 2
            if noisy and df < self.n_observed / 8:
                self._control = Control(self.pencil, lam)
                self._correct()
                return True
        changed = super().refine(lams, needs)
        self._correct()
        return changed

    def _correct(self) -> None:
        """Bring the control up to date with the probes."""
        if self._control is not None:
            for index in range(len(self._corrections), self._surrogate().n_probes):
                probe = Probes(self.settings.probing.seed, index, 1).signs(self.pencil.size)
                self._corrections += (_binned(self._control.correction(probe)),)

    def _variance_at(self, lam: float) -> Array:
        if self.pencil.is_trend(lam):
            return self.pencil.trend.variance()

        def excess(estimate: Estimate) -> float:
            return float(np.quantile(estimate.stderr / estimate.value, 0.99)) / _VARIANCE_RTOL

        sampler = VarianceSampler(self.pencil, lam, _VARIANCE_RTOL, self.settings.max_iter)
        return np.asarray(estimate_mean(sampler, self.settings.probing, excess))
