"""The reduced basis of a grid with gaps, whose probes have a control variate."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, spectral_terms
from mfshrink.engines.profile import Span
from mfshrink.engines.reduced_basis import ReducedBasis
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.linalg.binning import binned
from mfshrink.linalg.limits import MAX_UNBINNED
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import ControlVariate
from mfshrink.probing.probes import Probes

# The control variate divides the variance of a probe by about this much, or more.
_CONTROL_GAIN = 10
# This close to the least lam the fit damps nothing by 1%, and the surrogate's errors make minima.
_FLAT_END = 100.0
_AT_A_SOLVE = 1.2  # the ratio of lam to a solve's at which the score is taken as exact
_AT_A_LIMIT = 0.1  # in degrees of freedom


def _binned(measure: Measure) -> Measure:
    """A measure with few nodes, whose smooth integrals are the same to about 1e-5."""
    nodes = measure.nodes[:, 0]
    if len(nodes) <= MAX_UNBINNED:
        return measure
    costs, weights = binned(1 / nodes, measure.weights)
    with np.errstate(divide="ignore"):
        return Measure(1 / costs[:, None], weights)


@dataclass(frozen=True)
class ControlledBasis(ReducedBasis):
    """A control variate lets one probe steer the search."""

    control: ControlVariate | None = None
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
        if control is None and self.shape_at(lam)[0] < self.n_observed / 8:
            control = pencil.control(lam)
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


class RivalBasis(ControlledBasis):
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
