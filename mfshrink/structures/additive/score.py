"""REML's derivatives for an additive model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, cast

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, column_products, quotient
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.problem import Settings
from mfshrink.fitting import reml
from mfshrink.fitting.reml_score import MIXTURES, score_of_fit
from mfshrink.linalg.cg import Iterate
from mfshrink.linalg.effort import at_most
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.probing.loop import MIN_PROBES, gather
from mfshrink.structures.additive.dual import DualFactor
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.primal import PrimalFactor
from mfshrink.structures.additive.samplers import df_sampler, rough_df
from mfshrink.structures.additive.system import Response, System

_INFORMATION_RTOL = 0.1
_SUBTRACTED = 1e-4  # a smaller share of y'Wy is not found by subtracting from it


def factorised(system: System, lams: Array, max_iter: int | None) -> Factor:
    return (DualFactor if system.route.is_dual else PrimalFactor)(system, lams, max_iter)


def solver_error(factor: Factor) -> float:
    """The squared error in the norm of H, over the noise variance, that REML hardly notices."""
    return max(1e-4, 1e-5 * min(float(rough_df(factor).sum()), factor.system.n_observed))


@dataclass
class Scorer:
    """The `Score` of some targets that share their weights. Each solve starts from the last.

    Without a `noise_var`, each target has its own, which is estimated. Data with no noise may
    be given the `rank` of the space that they lie in, beyond the unpenalised columns. It
    stands for the number of rows.
    """

    response: Response
    settings: Settings
    noise_var: float | None = None
    n_probes: int = MIN_PROBES
    coordinates: Array | None = None
    rank: float | None = None
    way: Array | None = None  # if there is one, `df_variance` is that of ``df @ way``

    @property
    def left_over(self) -> float:
        system = self.response.system
        return self.rank or max(system.n_observed - system.nullity, 1)

    @property
    def rss(self) -> Array:
        """Each target's RSS at the last lams."""
        return self.response.rss(cast(Array, self.coordinates))

    @property
    def unexplained(self) -> Array:
        """Each target's penalised RSS at the last lams, as a share of its total."""
        response, coef = self.response, cast(Array, self.coordinates)
        return 1 - quotient(column_products(coef, to_host(response.rhs)), response.total)

    def fitted(self, factor: Factor) -> tuple[Array, Array]:
        """The coordinates, and each target's penalised RSS."""
        response = self.response
        self.coordinates = to_host(coef := self._fit(factor))
        whole = response.total - column_products(coef, response.rhs)
        is_rounded = factor.is_raised or bool(factor.system.near_copies)
        if not factor.is_exact or is_rounded or (whole < _SUBTRACTED * response.total).any():
            whole = response.rss(coef) + column_products(coef, factor.charged(coef))
        return coef, np.maximum(whole, 1e6 * ROUNDING_SQUARED * response.total + 1e-300)

    def value(self, whole: Array, log_det: Any) -> Any:
        """The criterion, from each target's penalised RSS along the last axis."""
        fitting = whole / self.noise_var if self.noise_var else self.left_over * np.log(whole)
        return (fitting + log_det).sum(axis=-1)

    def factor(self, lams: Array) -> Factor:
        return factorised(self.response.system, lams, self.settings.max_iter)

    def __call__(self, lams: Array) -> reml.Score:
        factor = self.factor(lams)
        coef, whole = self.fitted(factor)
        count, is_known = len(whole), self.noise_var is not None
        score = score_of_fit(
            factor.shares,
            coef,
            factor.charged,
            partial(factor.filtered, rtol=_INFORMATION_RTOL),
            np.full(count, self.noise_var) if is_known else whole / self.left_over,
            None if is_known else self.left_over,
            CHUNK_ENTRIES // len(coef) if factor.is_exact else MIN_PROBES,
        )
        score = score if is_known else replace(score, left_over=count * self.left_over)
        if factor.is_exact:
            df, value = count * factor.known_df(), self.value(whole, factor.log_det)
            is_precise = count <= MIXTURES and self.rank is None
            return replace(score, df=df, value=value, is_precise=is_precise)
        read = None if self.way is None else np.vstack([np.eye(len(lams)), self.way])
        sampler = df_sampler(factor, solver_error(factor), read)
        with at_most(None):
            moments = gather(sampler, self.settings.probing, None, n_probes=self.n_probes)
        found = moments.estimate("")
        df, stderr = found.value[: len(lams)], found.stderr if read is None else found.stderr[-1]
        return replace(score, df=count * df.clip(0), df_variance=(count * stderr) ** 2)

    def _fit(self, factor: Factor) -> Array:
        response, share = self.response, solver_error(factor)
        if factor.is_exact:
            return factor.fit(response, 0.0)[0]

        def allowed(state: Iterate) -> Array:
            left = np.maximum(response.total - state.form, 1e-14 * response.total)
            return share * (self.noise_var or left / response.system.n_observed) + 0 * left

        return factor.roughly(response.rhs, allowed, self.coordinates, of_rows=True)


def joint_score(scorers: Sequence[Scorer], lams: Array) -> reml.Score:
    return reduce(add, (scorer(lams) for scorer in scorers))
