"""Whittaker smoothers and cubic splines whose noise is a first-order autoregression.

The noise e joins the state, and each observation becomes the constraint ``y = z + e / sqrt(w)``.
A step's variables are the curve's state, e, the penalised terms, and the e of the step before.
The likelihood, which a search asks for hundreds of times, has a quicker filter of its own.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.direct import widened
from mfshrink.structures.series.chain import (
    COVARIANCES,
    MEANS,
    Chain,
    Posterior,
    Rows,
    difference_steps,
    penalty_rows,
)
from mfshrink.structures.series.filtering import Filtering
from mfshrink.structures.series.kernels.chain import CONSTRAINT, DATA
from mfshrink.structures.series.kernels.correlated import likelihood
from mfshrink.structures.series.steps import Steps
from mfshrink.structures.series.system import Curve, Reach, SeriesSystem, log_determinant

_CONSTRAINT_WEIGHT = 1e40
_CURVE, _NOISE, _EARLIER_NOISE = 0, 1, 2
_NO_LOO = 'leaving one point out says little when noise is correlated: with ar1, use "reml"'


class Correlated(SeriesSystem):
    """Points k places apart have noise with correlation rho^k. NaN in y is a gap."""

    self_adjoint = False

    def __init__(self, steps: Steps, weights: Array | None, rho: float) -> None:
        super().__init__(steps.size, weights, steps.unit)
        self.steps, self.rho, self.n_unit = steps, rho, min(steps.order, steps.size)
        self._all_roots = np.sqrt(steps.sorted(self.inner_weights))
        self._roots = self._all_roots[:, 0]
        self._observed = np.flatnonzero(self._roots)
        # Tied points leave residuals at any lam, and their rounding would outweigh a smaller one.
        has_ties = not steps.spacing[1:-1].all()
        self.limits = 1e-11 * self._all_roots.max() ** 2 if has_ties else 1e-20, 1e120

    @property
    def independent(self) -> Filtering:
        return Filtering(self.steps, self.weights)

    @cached_property
    def _targets(self) -> "list[Correlated]":
        """A system for each column of weights, if there are several: a chain takes only one."""
        if self.weights is None or self.weights.shape[1] == 1:
            return []
        systems = [Correlated(self.steps, own[:, None], self.rho) for own in self.weights.T]
        for own, roots in zip(systems, self._all_roots.T, strict=True):
            own.weight_unit, own.unit, own.limits = self.weight_unit, self.unit, self.limits
            own._all_roots, own._roots = roots[:, None], roots
        return systems

    def for_target(self, target: int) -> "Correlated":
        return self._targets[target] if self._targets else self

    def reach(self, wide: bool, seen: Array | None = None) -> Reach:
        low, high, step = self.steps.reach(wide, seen)
        ratio = (1 + abs(self.rho)) / (1 - abs(self.rho))
        # n - df is found by subtraction, so it is unreliable closer to interpolation.
        return np.maximum(low, 1e-4 * self.steps.reach(False, seen)[0]) / ratio, high * ratio, step

    def prepare(self, y: Array) -> Array:
        return self.steps.sorted(y)

    def _back(self) -> Array:
        n, order = self.size, self.steps.order
        if self.steps.x is None:
            back = np.zeros((order + 1, order + 3))
            back[:order, [*range(order), order + 1]], back[-1, -1] = difference_steps(order), 1
            return np.broadcast_to(back, (n, *back.shape))
        back = np.zeros((n, 3, 6))
        back[:, :2, [0, 1, 3, 4]], back[:, 2, 5] = self.steps.cubic_back(), 1
        return back

    @cached_property
    def _chain(self) -> Chain:
        back, noise, seen = self._back(), self.steps.order, self._observed
        basis, every = np.eye(back.shape[2]), np.arange(self.size)
        groups = []
        for term in basis[noise + 1 : -1]:
            groups += penalty_rows(every, term, self.steps.stiffness[: self.size])
        scale = 1 / np.sqrt(1 - self.rho**2)
        constraints = basis[noise] + self._roots[seen, None] * basis[0]
        groups += [
            Rows(every[:1], basis[-1], 1.0, DATA),
            Rows(every, (basis[noise] - self.rho * basis[-1]) * scale, 1.0, DATA),
            Rows(
                seen,
                constraints / self._roots[seen, None],
                _CONSTRAINT_WEIGHT * self._roots[seen] ** 2,
                CONSTRAINT,
                seen,
            ),
        ]
        return Chain(back, groups, basis[[0, noise, -1]])

    def _read(self, y: Array, lams: Array, depth: int, *, read: bool = True) -> Posterior:
        if not self._targets:
            return self._chain.run(y, self.inner_lams(lams), depth, read=read)
        parts = [
            vars(own._read(y[:, j : j + 1], lams[j : j + 1], depth, read=read)).values()
            for j, own in enumerate(self._targets)
        ]
        return Posterior(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))

    def _seen(self, y: Array) -> Array:
        return (self._all_roots > 0) & ~np.isnan(y)

    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        if "press" in needs:
            raise ValueError(_NO_LOO)
        terms, steps = {}, self.steps
        if "penalised_rss" in needs or "log_det" in needs:
            totals = np.empty((3, len(lams)), lams.dtype)
            kinds = (0,) * steps.order, (0,) * (steps.x is not None)
            likelihood(
                [y, widened(self._all_roots, len(lams)), self.inner_lams(lams), totals],
                (float(self.rho), steps.stiffness, steps.spacing, *kinds),
                cells=0,
                operations=self.size * (400 if steps.x is not None else 60 * (1 + steps.order)),
            )
            terms = {"penalised_rss": totals[0], "log_det": log_determinant(totals)}
        if "df" in needs or "rss" in needs:
            result = self._read(y, lams, COVARIANCES, read=False)
            unobserved = self.size + 1 - np.count_nonzero(self._seen(y), axis=0)
            terms.update(df=result.trace - unobserved, rss=result.rss)
        return terms

    def solve(self, y: Array, lams: Array) -> tuple[Array, None]:
        return self.steps.restored(self._read(y, lams, MEANS).means[:, _CURVE].copy()), None

    def _precision(self, block: Array) -> Array:
        """The inverse covariance of the observed noise, times a sorted block."""
        seen, result = self._observed, np.zeros(block.shape)
        links, scaled = (self.rho ** np.diff(seen))[:, None], (self._roots[:, None] * block)[seen]
        scaled[1:] = (scaled[1:] - links * scaled[:-1]) / (1 - links**2)
        scaled[:-1] -= links * scaled[1:]
        result[seen] = scaled * self._roots[seen, None]
        return result

    def adjoint(self, block: Array, lam: float) -> Array:
        if not self._roots.all():
            # A force in a gap has a response of size 1 / lam, whose rounding would swamp the rest.
            # The fit there interpolates the other points, so the force can be moved on to them.
            block = self.independent.adjoint(block, 0.0)
        forces = np.zeros((self.size, 3, block.shape[1]))
        forces[:, _CURVE] = self.prepare(block)
        means = self._chain.respond(forces, self.size, self.inner_lams(np.array([lam])))
        return self.steps.restored(self._precision(means[:, _CURVE]))

    def loose_place(self, y: Array, lams: Array) -> str | None:
        steps = self.steps
        if steps.x is None:
            return self.independent.loose_place(y, lams)
        # Each piece needs two observed positions: rounding error would set a free slope.
        piece = np.cumsum((steps.stiffness == 0) & (steps.spacing > 0))[: self.size]
        for observed in map(np.flatnonzero, self._seen(y).T):
            distinct = observed[np.unique(steps.x[observed], return_index=True)[1]]
            counts = np.bincount(piece[distinct], minlength=piece[-1] + 1)
            if (loose := np.flatnonzero(steps.restored(counts[piece] < 2))).size:
                return f"point {loose[0]}"
        return None

    def variance(self, y: Array, lams: Array) -> Array:
        variance = self._read(y, lams, COVARIANCES).covariance(_CURVE, _CURVE)
        return self.steps.restored(variance / self.weight_unit)

    def leverage(self, y: Array, lams: Array) -> Array:
        """Row t of the noise's posterior covariance, times column t of its prior precision."""
        result, rho = self._read(y, lams, COVARIANCES), self.rho
        own, earlier = result.covariance(_NOISE, _NOISE), result.covariance(_NOISE, _EARLIER_NOISE)
        total = own - rho * earlier
        total[:-1] += rho * (rho * own[:-1] - earlier[1:])
        return self.steps.restored(total * (self._roots > 0)[:, None] / (1 - rho**2))

    def loo_residuals(self, y: Array, lams: Array) -> Array:
        raise ValueError(_NO_LOO)

    def curve(self, y: Array, lams: Array) -> Curve:
        # The fit is the natural spline through its own values.
        fitted = self._read(y, lams, MEANS).means[:, _CURVE]
        close = np.minimum(lams, self.unit) * 1e-12
        return self.independent.curve(fitted, close)

    def prediction_variance(self, y: Array, lams: Array, x: Array, deriv: int) -> Array:
        raise ValueError("with ar1, standard errors exist at the given x only: add gaps to y there")
