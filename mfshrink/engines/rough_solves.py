"""Rough solves at a few lams, from which projection gives spectral measures for the rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mfshrink._arrays import aligned_copy, column_products, contiguous, quotient, zeros_like
from mfshrink._devices.block import to_device
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.linalg.cg import Iterate, System, approximate, ratio_or_zero
from mfshrink.linalg.galerkin import Galerkin
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import Pencil
from mfshrink.parallel.passes import elementwise
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import Probes

# Relative errors of the RSS near a minimum, and of df and of the RSS elsewhere.
FINE, ROUGH = 1e-5, 1e-3
# What may hide from the Ritz values is bounded by the residual: to this share of the RSS or of df.
_HIDDEN_RSS, _HIDDEN_DF = 3e-3, 0.03
_CANCELLATION = 1e-12  # the share of its starting value down to which a run can track a sum
_MAX_PASSES = 4
_KEPT_UNKNOWNS = 2**20
_LOW_NODE = 10.0  # times the least lam solved


@dataclass(frozen=True)
class Columns:
    """Targets and probes that are solved together, and what is known of their solutions.

    The first columns stand for whitened `data`, and the others probe through the penalty. Sums of
    squares of data are taken from residuals: as differences from y'y they would keep no digit of
    the noise in a y that follows a column of Unix times.
    """

    projection: Galerkin
    data: Array
    totals: Array
    n_targets: int  # the first columns; the others are probes
    steps: int = 0  # those of the solves that included the probes

    @classmethod
    def start(cls, pencil: Pencil, whitened: Array, probes: Probes) -> "Columns":
        signs = replace(probes, device=pencil.device if probes.count else None).signs(
            pencil.probe_size
        )
        whitened = to_device(whitened, pencil.device)
        data = [to_device(np.empty((pencil.rows, 0)), pencil.device)]
        others: list[Array] = []
        if whitened.shape[1]:
            (others if pencil.is_dual else data).append(pencil.penalised_part(whitened))
        if probes.count and pencil.probes_penalty:
            others.append(pencil.probe_rhs(signs)[0])
        elif probes.count:
            data.append(pencil.penalised_part(signs))
        block = np.hstack(data)
        sources = np.hstack([pencil.rmatmat(block), *others] if block.shape[1] else others)
        totals = np.concatenate([column_products(part, part) for part in (block, *others)])
        return cls(Galerkin(pencil, sources), block, totals, whitened.shape[1])

    def _misfit(self, solution: Array) -> Array:
        own = contiguous(solution[:, : self.data.shape[1]])
        data = self.data[:, : own.shape[1]]
        return elementwise(np.subtract, data, self.projection.pencil.matmat(own))

    @cached_property
    def measure(self) -> Measure:
        """The spectral measure of each column.

        What the basis has not caught lies at 0 for data, and above every lam for the others.
        """
        projection, count = self.projection, self.data.shape[1]
        is_data = np.arange(len(self.totals)) < count
        caught = projection.measure(~is_data)
        rest = self.totals - caught.weights.sum(axis=0)
        if count:
            lam = min(projection.lams)
            misfit = self._misfit(projection.guess(lam))
            parts = caught.weights * RIDGE.dropped(caught.nodes, lam) ** 2
            dropped = parts.sum(axis=0)[:count]
            rest[:count] = column_products(misfit, misfit) - dropped
            # Mass beyond the true misfit is rounding, in directions that B all but annihilates.
            is_low = is_data & (caught.nodes < _LOW_NODE * lam)
            surplus = quotient(np.maximum(-rest, 0), (parts * is_low).sum(axis=0))
            caught = Measure(caught.nodes, caught.weights * (1 - is_low * np.minimum(surplus, 1)))
            rest[:count] *= rest[:count] > _CANCELLATION * dropped
        rest *= rest > ROUNDING_SQUARED * self.totals
        return caught.with_mass(np.where(is_data, 0.0, projection.pencil.saturated_lam), rest)

    def residuals(self, lam: float) -> Array:
        """The targets' whitened residuals."""
        solution = self.projection.guess(lam)
        rows = self._misfit(solution) if self.data.shape[1] else lam * solution
        return rows[:, : self.n_targets]

    def rss(self, lam: float) -> Array:
        """The targets' residual sums of squares."""
        signal = self.measure.columns(slice(self.n_targets))
        return signal.integrate(RIDGE.dropped(signal.nodes, lam) ** 2)

    def solved_at(
        self, lam: float, system: System, rtol: float, max_iter: int | None, *, probes: bool = True
    ) -> "Columns":
        """With the targets solved at lam to a relative error of the RSS, and the `probes` too."""
        columns, count = self, len(self.totals) if probes else self.n_targets
        for _ in range(_MAX_PASSES if count else 0):
            solution, assumed, steps = columns._corrected(lam, system, rtol, max_iter, count)
            projection = columns.projection.extended(lam, solution)
            columns = replace(columns, projection=projection, steps=columns.steps + probes * steps)
            if not self.n_targets or (assumed <= 10 * columns.rss(lam) + columns._noise).all():
                break
        return columns

    @property
    def _noise(self) -> Array:
        return ROUNDING_SQUARED * self.totals[: self.n_targets]

    def _corrected(
        self, lam: float, system: System, rtol: float, max_iter: int | None, count: int
    ) -> tuple[Array, Array, int]:
        """Better solutions for the first columns, the RSS that they assumed, and the steps."""
        projection, pencil, n_data = self.projection, self.projection.pencil, self.data.shape[1]
        start = contiguous(projection.guess(lam)[:, :count])
        sources, totals, n_data = (
            projection.sources[:, :count],
            self.totals[:count],
            min(n_data, count),
        )
        # z'(I - A)z for each column z, which the run lowers for data and raises for the others.
        residual, rss = aligned_copy(sources), lam**2 * column_products(start, start)
        dropped = np.zeros(count)
        if not projection.basis:  # the start is 0, which needs no product
            rss[:n_data] = dropped[:n_data] = totals[:n_data]
        if projection.basis and n_data < count:
            elementwise(np.subtract, residual, system.apply(start), out=residual)
            dropped = lam * (column_products(start, sources) + column_products(start, residual))
        if projection.basis and n_data:
            own = contiguous(start[:, :n_data])
            misfit, pull = self._misfit(own), pencil.penalty(own)
            gradient = pencil.rmatmat(misfit)
            elementwise(lambda a, b: a - lam * b, gradient, pull, out=residual[:, :n_data])
            rss[:n_data] = column_products(misfit, misfit)
            dropped[:n_data] = rss[:n_data] + lam * column_products(own, pull)
        is_data, is_target = (np.arange(count) < first for first in (n_data, self.n_targets))
        scale = np.where(is_data, 1.0, lam)
        rtols, hidden = np.where(is_target, [[rtol], [_HIDDEN_RSS]], [[ROUGH], [_HIDDEN_DF]])

        def sizes(state: Iterate) -> Array:
            now = dropped + np.where(is_data, -1, lam) * state.form
            squares = np.where(is_data, rss, np.maximum(rss, lam**2 * state.solution_square))
            # A df that is all but 0 is only wanted to a small absolute error.
            kept = np.maximum(totals - now, np.minimum(ROUGH * totals, ROUGH))
            found = np.minimum(now, np.where(is_target, squares, kept))
            return np.maximum(found, _CANCELLATION * dropped + ROUNDING_SQUARED * totals)

        def goal(state: Iterate) -> Array:
            # A probe through the penalty reaches aliased columns too, which only lam holds.
            proven = state.residual_square / pencil.hold(lam)
            unseen = np.where(is_data | is_target, pencil.hidden_error(state, lam), proven)
            excess = np.maximum(state.energy_error / rtols, unseen / hidden)
            return ratio_or_zero(scale * excess, sizes(state))

        state = approximate(system, residual, goal, max_iter=max_iter)
        solution = zeros_like(projection.sources)
        elementwise(np.add, start, state.solution, out=solution[:, :count])
        return solution, sizes(state)[: self.n_targets], state.steps


class MeasureSampler(Sampler):
    """The spectral measures of further probes, from solves at the given lams."""

    _caches = ("_systems",)

    def __init__(self, pencil: Pencil, lams: tuple[float, ...], max_iter: int | None) -> None:
        self.pencil, self.lams, self.max_iter, self.block = pencil, lams, max_iter, pencil.block
        self.concurrent = pencil.concurrent

    @cached_property
    def _systems(self) -> dict[float, System]:
        """Set up once for all blocks, unless they are large; solves then cost far more."""
        is_small = self.concurrent and self.pencil.size * len(self.lams) <= _KEPT_UNKNOWNS
        return {lam: self.pencil.rough_system(lam) for lam in self.lams if is_small}

    def prepare(self) -> object:
        return self._systems

    def __call__(self, probes: Probes) -> Measure:
        columns = Columns.start(self.pencil, np.empty((0, 0)), probes)
        for lam in self.lams:
            system = self._systems.get(lam) or self.pencil.rough_system(lam)
            columns = columns.solved_at(lam, system, ROUGH, self.max_iter)
        return columns.measure
