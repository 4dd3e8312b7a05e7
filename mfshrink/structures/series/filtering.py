"""Whittaker smoothers and cubic splines with independent noise, by information filters."""

import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.engines.direct import widened
from mfshrink.parallel.passes import elementwise
from mfshrink.structures.series import between, halves
from mfshrink.structures.series.curves import Curve, EvenValues, NaturalSpline, margins
from mfshrink.structures.series.kernels.filters import (
    SLACK,
    UNKNOWN,
    leave_one_out,
    likelihood,
    solve,
)
from mfshrink.structures.series.steps import Steps
from mfshrink.structures.series.system import Reach, SeriesSystem, log_determinant, repeated

_BLOCK = 2048
# The threads to a group of lanes from which halves gain: in one pass, and where they add a pass.
_FOR_ONE_PASS, _FOR_TWO_PASSES = 0.25, 2
# A weight too small to change a fit, which lets a gap carry a right-hand side.
_FAINT = 1e-125


class Filtering(SeriesSystem):
    """NaN in y is a gap, and targets may differ in their gaps and weights."""

    def __init__(self, steps: Steps, weights: Array | None) -> None:
        super().__init__(steps.size, weights, steps.unit)
        self.steps, self.n_unit = steps, min(steps.order, steps.size)

    def for_target(self, target: int) -> "Filtering":
        if self.weights is None or self.weights.shape[1] == 1:
            return self
        alone = Filtering(self.steps, self.weights[:, target : target + 1])
        alone.weight_unit, alone.unit = self.weight_unit, self.unit
        return alone

    def reach(self, wide: bool, seen: Array | None = None) -> Reach:
        return self.steps.reach(wide, seen)

    def prepare(self, y: Array) -> Array:
        return self.steps.sorted(y)

    @cached_property
    def _sorted_weights(self) -> Array:
        if self.weights is None:
            return repeated(1.0, (self.size, 1))
        return self.steps.sorted(self.inner_weights)

    def _inputs(self, y: Array, lams: Array, weights: Array | None = None) -> list[Array]:
        if weights is None and self.weights is None:
            return [y, repeated(1.0, y.shape), self.inner_lams(lams)]
        weights = self._sorted_weights if weights is None else weights
        return [y, widened(weights, len(lams)), self.inner_lams(lams)]

    def _shared(self) -> tuple[object, ...]:
        steps = self.steps
        return steps.stiffness, steps.spacing, (0,) * steps.order, (0,) * (steps.x is not None)

    @property
    def _pass_operations(self) -> float:
        return self.size * 30 * (1 + self.steps.order)

    def _halves(self, inputs: list[Array]) -> halves.Halves:
        return halves.Halves(inputs, self._shared(), self._pass_operations)

    def _one_pass(self, y: Array, lams: Array, rows: int = 0) -> list[Array]:
        """The totals; and with `rows`, the one-sided values and their precisions."""
        inputs = self._inputs(y, lams)
        if not rows and halves.are_worthwhile(y, lams, _FOR_ONE_PASS):
            return [self._halves(inputs).totals()]
        outputs = [np.empty((count, len(lams)), lams.dtype) for count in (3, rows, rows)]
        likelihood(inputs + outputs, self._shared(), cells=0, operations=self._pass_operations)
        return outputs

    def _two_passes(
        self, y: Array, lams: Array, wanted: Collection[str] = (), weights: Array | None = None
    ) -> dict[str, Array]:
        """The totals, and the `wanted` outputs of the kernel in sorted order."""
        outputs = {"totals": np.empty((4, len(lams)))}
        for name in ("predictions", "precisions", "fitted", "slopes", "moments"):
            outputs[name] = np.empty_like(y) if name in wanted else np.empty((0, len(lams)))
        order, block = self.steps.order, min(self.size, _BLOCK)
        inputs, (totals, *others) = self._inputs(y, lams, weights), outputs.values()

        def run(columns: list[Array], shared: Any, totals: Array, beyond: Array) -> None:
            size = len(columns[0])
            leave_one_out(
                [*columns[:3], totals, *columns[3:], beyond],
                (block, *shared),
                cells=(block + size // block + 1) * math.comb(order + 2, 2),
                operations=size * (200 if self.steps.x is not None else 50 * (1 + order) ** 2),
            )

        # Slopes and moments are not the same in reverse.
        if "slopes" in wanted or not halves.are_worthwhile(y, lams, _FOR_TWO_PASSES):
            run(inputs + others, self._shared(), totals, totals[:0])
            return outputs
        both, sums = self._halves(inputs), np.empty((2, *totals.shape))
        both.each(lambda i, own, shared: run(own, shared, sums[i], both.factors[1 - i]), *others)
        return outputs | {"totals": sums.sum(axis=0)}

    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        terms = {}
        if "penalised_rss" in needs or "log_det" in needs:
            totals = self._one_pass(y, lams)[0]
            terms = {"penalised_rss": totals[0], "log_det": log_determinant(totals)}
        if not terms.keys() >= set(needs):
            totals = self._two_passes(y, lams)["totals"]
            terms.update(zip(("df", "residual_df", "rss", "press"), totals, strict=True))
        return terms

    def solve(self, y: Array, lams: Array) -> tuple[Array, None]:
        if self.steps.x is not None:
            return self.steps.restored(self._two_passes(y, lams, ["fitted"])["fitted"]), None
        fitted, order, inputs = np.empty_like(y), self.steps.order, self._inputs(y, lams)

        def run(columns: list[Array], shared: Any, last_state: Array) -> None:
            size, own = len(columns[0]), (shared[0], shared[2])
            solve(
                [*columns, last_state], own, cells=size * order, operations=size * 30 * (1 + order)
            )

        if halves.are_worthwhile(y, lams, _FOR_TWO_PASSES):
            both = self._halves(inputs)
            both.each(lambda side, own, shared: run(own, shared, both.last_state(side)), fitted)
        else:
            run([*inputs, fitted], self._shared(), fitted[:0])
        return fitted, None

    def adjoint(self, block: Array, lam: float) -> Array:
        weights = np.maximum(self._sorted_weights, _FAINT)
        scale = np.maximum(np.abs(block).max(axis=0), 1e-300)
        y = self.prepare(block) / scale / weights
        # Substitution would lose the small values at observed points among large ones in gaps.
        solved = self._two_passes(y, np.full(y.shape[1], lam), ["fitted"], weights)["fitted"]
        return self.inner_weights * self.steps.restored(solved) * scale

    def loose_place(self, y: Array, lams: Array) -> str | None:
        loose = np.argwhere(self.variance(y, lams) * self.weight_unit * UNKNOWN > 1)
        return f"point {loose[0, 0]}" if len(loose) else None

    def _held_out(self, y: Array, lams: Array) -> tuple[Array, Array]:
        outputs = self._two_passes(y, lams, ["predictions", "precisions"])
        return outputs["predictions"], outputs["precisions"]

    def variance(self, y: Array, lams: Array) -> Array:
        def inverse(held_out: Array, y: Array, weights: Array) -> Array:
            return 1 / ((held_out + np.where(np.isnan(y), 0, weights)) * self.weight_unit)

        arrays = self._held_out(y, lams)[1], y, self._sorted_weights
        return self.steps.restored(elementwise(inverse, *arrays, cost=15))

    def loo_residuals(self, y: Array, lams: Array) -> Array:
        predictions, precisions = self._held_out(y, lams)
        return self.steps.restored(np.where(precisions > UNKNOWN, y - predictions, np.nan))

    def one_sided(self, y: Array, lams: Array) -> Array:
        _, values, precisions = self._one_pass(y, lams, self.size)
        return self.steps.restored(np.where(precisions > UNKNOWN, values, np.nan))

    def curve(self, y: Array, lams: Array) -> Curve:
        if self.steps.x is None:
            order = self.steps.order
            added = int(EvenValues.reach(self.size, order)[-1]) * (order - 1)
            longer, y = self._padded(y, (added, added))
            return EvenValues.of(longer.solve(y, lams)[0], self.size, order, self.steps.breaks())
        outputs = self._two_passes(y, lams, ["fitted", "slopes", "moments"])
        local = self.inner_lams(lams) * self.steps.stiffness[1:-1, None] + SLACK
        ends = outputs["moments"][:-1] / local, outputs["moments"][1:] / local
        values, slopes = outputs["fitted"], outputs["slopes"]
        return NaturalSpline(self.steps.x, self.steps.length, values, slopes, *ends)

    def _padded(self, y: Array, ends: tuple[int, int]) -> "tuple[Filtering, Array]":
        """A Whittaker system and its data, with so many gaps added at each end."""
        weights = np.pad(self._sorted_weights * self.weight_unit, (ends, (0, 0)))
        return Filtering(self.steps.padded(*ends), weights), np.pad(y, (ends, (0, 0)))

    def _by_weights(self, variance: Callable[..., Array], y: Array, lams: Array) -> Array:
        """Call a function of `between`, which takes one vector of weights at a time."""
        weights, inner = self._sorted_weights, self.inner_lams(lams)
        groups = spans(len(lams), 1 if weights.shape[1] > 1 else len(lams))
        parts = [variance(self.steps, y[:, g], weights[:, g.start], inner[:, g]) for g in groups]
        return np.hstack(parts) / self.weight_unit

    def prediction_variance(self, y: Array, lams: Array, x: Array, deriv: int) -> Array:
        if self.steps.x is None:
            before, after = margins(x, self.size)
            aside = 2 * self.steps.cuts  # how far a break may push a cubic
            longer, y = self._padded(y, ends := (before + aside, after + aside))
            return longer._by_weights(
                partial(between.whittaker_variance, x=x + ends[0], deriv=deriv), y, lams
            )
        if deriv > 1:
            raise ValueError(
                "a Spline's second derivative has no finite standard error: PSpline's has one"
            )
        added = ((0, len(x)), (0, 0))
        weights = np.pad(self._sorted_weights * self.weight_unit, added)
        larger = Filtering(self.steps.with_points(x), weights)
        y = larger.prepare(np.pad(y, added))
        if deriv == 0:
            return larger.variance(y, lams)[self.size :]
        slopes = larger._by_weights(between.slope_variance, y, lams)
        return larger.steps.restored(slopes)[self.size :]
