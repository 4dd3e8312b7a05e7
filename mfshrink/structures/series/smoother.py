"""The smoother of a Whittaker, spline or P-spline model, with exact traces in linear time."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.structures.series.correlated import Correlated
from mfshrink.structures.series.system import System, repeated, widened

# Central differences of sixth order in log(lam): truncation and rounding are both near 1e-13.
_STEP = 2.0**-6
_NODES = np.array([-3, -2, -1, 1, 2, 3])
_SLOPE = np.array([-1, 9, -45, 45, -9, 1]) / (60 * _STEP)


class SeriesSmoother(Smoother):
    """``(W + lam P)^-1 W`` for a `System` whose gaps have weight 0."""

    lam: float

    def __init__(self, system: System, lam: float, n_unit: int) -> None:
        self.self_adjoint = not isinstance(system, Correlated)
        super().__init__(system.size, None if system.weights is None else system.weights[:, 0])
        self._system, self.lam, self.n_unit = system, lam, n_unit

    def solve(self, block: Array) -> Solution:
        system = self._system
        return Solution(*system.solve(system.prepare(block), np.full(block.shape[1], self.lam)))

    def apply_adjoint(self, block: Array) -> Array:
        if self.symmetric:
            return self.apply(block)
        return np.ascontiguousarray(self._system.adjoint(block, self.lam))

    def _blank(self, count: int) -> Array:
        return widened(self._system.prepare(repeated(0.0, (self.shape[0], 1))), count)

    def _terms(self, lams: Array, name: str) -> dict[str, Array]:
        return self._system.terms(self._blank(len(lams)), lams, [name])

    @cached_property
    def _traces(self) -> tuple[float, float]:
        """tr A, and tr A^2 = tr A + d(tr A) / d(log lam)."""
        terms = self._terms(self.lam * np.exp(_STEP * np.append(0, _NODES)), "df")
        df = curve = terms["df"]
        if "residual_df" in terms and terms["residual_df"][0] < df[0]:
            curve = -terms["residual_df"]
        return float(df[0]), float(df[0] + min(0.0, _SLOPE @ (curve[1:] - curve[0])))

    def exact_trace(self, power: int) -> float | None:
        return self._traces[power - 1] if power <= 2 else None

    def exact_diagonal(self) -> Array:
        diagonal = self._system.leverage(self._blank(1), np.array([self.lam]))[:, 0]
        return np.clip(diagonal, 0, 1) if self.shrinks else diagonal

    def generating_function(self, points: Array) -> Array:
        """E(t^N) = det(t W + lam P) / det(W + lam P), at complex t off the negative real axis."""
        points = np.asarray(points, np.complex128)
        lam = self._system.inner_lams(np.array([self.lam]))[0] * self._system.unit
        above = self._terms(lam / points.ravel(), "log_det")["log_det"].reshape(points.shape)
        return points**self.n_unit * np.exp(above - self._terms(lam, "log_det")["log_det"][0])
