"""REML's derivatives for an additive model, and the lams that it chooses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, column_products, quotient
from mfshrink._types import Array
from mfshrink.engines.problem import Settings
from mfshrink.fitting import reml
from mfshrink.fitting.reml_score import score_of_fit
from mfshrink.linalg.cg import Iterate
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.probing.loop import MIN_PROBES, gather
from mfshrink.structures.additive.dual import DualFactor
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.primal import PrimalFactor
from mfshrink.structures.additive.samplers import InfluenceSampler, rough_df
from mfshrink.structures.additive.system import Response, System

_INFORMATION_RTOL = 0.1
_SUBTRACTED = 1e-4  # a smaller share of y'Wy is not found by subtracting from it
# Probes may move a log lam by this share of its standard error, or by this much if that is more.
_PROBE_SHARE, _PROBE_ERROR, _MAX_PROBES = 0.15, 0.01, 128


def factorised(system: System, lams: Array, max_iter: int | None) -> Factor:
    return (DualFactor if system.route.is_dual else PrimalFactor)(system, lams, max_iter)


def solver_error(factor: Factor) -> float:
    """The squared error in the norm of H, over the noise variance, that REML hardly notices."""
    return max(1e-4, 1e-5 * min(float(rough_df(factor).sum()), factor.system.n_observed))


@dataclass
class Scorer:
    """The `Score` of some targets that share their weights. Each solve starts from the last.

    Without a `noise_var`, each target has its own, which is estimated.
    """

    response: Response
    settings: Settings
    noise_var: float | None = None
    n_probes: int = MIN_PROBES
    coordinates: Array | None = None

    def __call__(self, lams: Array) -> reml.Score:
        response, system = self.response, self.response.system
        factor = factorised(system, lams, self.settings.max_iter)
        self.coordinates = coef = self._fit(factor)
        whole, count = response.total - column_products(coef, response.rhs), coef.shape[1]
        if not factor.is_exact or (whole < _SUBTRACTED * response.total).any():
            whole = response.rss(coef) + column_products(coef, factor.penalised(coef))
        whole = np.maximum(whole, 1e6 * ROUNDING_SQUARED * response.total + 1e-300)
        left_over = max(system.n_observed - system.nullity, 1)
        score = score_of_fit(
            factor.shares,
            coef,
            factor.penalised,
            partial(factor.filtered, rtol=_INFORMATION_RTOL),
            noise := whole / left_over
            if self.noise_var is None
            else np.full(count, self.noise_var),
            left_over if self.noise_var is None else None,
            CHUNK_ENTRIES // len(coef) if factor.is_exact else MIN_PROBES,
        )
        if factor.is_exact:
            fitting = whole / noise if self.noise_var else left_over * np.log(whole)
            return replace(
                score, df=count * factor.known_df(), value=(fitting + factor.log_det).sum()
            )
        sampler = InfluenceSampler(factor, solver_error(factor))
        df = gather(sampler, self.settings.probing, None, n_probes=self.n_probes).estimate("")
        return replace(score, df=count * df.value.clip(0), df_variance=(count * df.stderr) ** 2)

    def _fit(self, factor: Factor) -> Array:
        response, share = self.response, solver_error(factor)
        if factor.is_exact:
            return factor.fit(response, 0.0)[0]

        def allowed(state: Iterate) -> Array:
            left = np.maximum(response.total - state.form, 1e-14 * response.total)
            return share * (self.noise_var or left / response.system.n_observed) + 0 * left

        return factor.roughly(response.rhs, allowed, self.coordinates)


def choose_lams(
    scorers: Sequence[Scorer], given: Array, start: Array | None = None
) -> reml.Optimum:
    """The lams, shared by all these responses, that minimise REML. NaN marks those to choose.

    Probes are added until they move no lam by more than a small part of its standard error.
    """
    system, is_free = scorers[0].response.system, np.isnan(given)
    tolerance = reml.EXACT_TOLERANCE if system.route.is_exact else reml.PROBED_TOLERANCE
    most = min(_MAX_PROBES, scorers[0].settings.probing.max_probes)
    lams = np.where(is_free, system.typical if start is None else start, given)
    while True:
        found = reml.minimise(
            lambda at: reduce(add, (scorer(at) for scorer in scorers)),
            system.typical,
            start=lams,
            is_free=is_free,
            tolerance=tolerance,
        )
        lams, used = found.tried, scorers[0].n_probes
        information = found.score.information.diagonal()
        allowed = np.maximum(2 * _PROBE_SHARE**2 * information, (_PROBE_ERROR * information) ** 2)
        errors = quotient(found.score.df_variance, allowed)
        excess = np.max(errors, where=is_free & ~found.at_boundary, initial=0)
        if excess <= 1.5 or used >= most:
            return found
        for scorer in scorers:
            scorer.n_probes = min(most, MIN_PROBES * int(np.ceil(used * excess / MIN_PROBES)))
