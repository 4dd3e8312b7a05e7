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
from mfshrink.linalg.limits import ROUNDING, ROUNDING_SQUARED
from mfshrink.probing.loop import MIN_PROBES, gather
from mfshrink.structures.additive.dual import DualFactor
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.primal import PrimalFactor
from mfshrink.structures.additive.samplers import InfluenceSampler, rough_df
from mfshrink.structures.additive.starts import Scouts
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

    @property
    def left_over(self) -> int:
        return max(self.response.system.n_observed - self.response.system.nullity, 1)

    def fitted(self, factor: Factor) -> tuple[Array, Array]:
        """The coordinates, and each target's penalised RSS."""
        response = self.response
        self.coordinates = coef = self._fit(factor)
        whole = response.total - column_products(coef, response.rhs)
        if not factor.is_exact or (whole < _SUBTRACTED * response.total).any():
            whole = response.rss(coef) + column_products(coef, factor.penalised(coef))
        return coef, np.maximum(whole, 1e6 * ROUNDING_SQUARED * response.total + 1e-300)

    def value(self, factor: Factor, whole: Array) -> float:
        """The criterion on an exact route, from the penalised RSS."""
        fitting = whole / self.noise_var if self.noise_var else self.left_over * np.log(whole)
        return (fitting + factor.log_det).sum()

    def __call__(self, lams: Array) -> reml.Score:
        factor = factorised(self.response.system, lams, self.settings.max_iter)
        coef, whole = self.fitted(factor)
        count, is_known = len(whole), self.noise_var is not None
        score = score_of_fit(
            factor.shares,
            coef,
            factor.penalised,
            partial(factor.filtered, rtol=_INFORMATION_RTOL),
            np.full(count, self.noise_var) if is_known else whole / self.left_over,
            None if is_known else self.left_over,
            CHUNK_ENTRIES // len(coef) if factor.is_exact else MIN_PROBES,
        )
        if factor.is_exact:
            return replace(score, df=count * factor.known_df(), value=self.value(factor, whole))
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


def _score(scorers: Sequence[Scorer], lams: Array) -> reml.Score:
    return reduce(add, (scorer(lams) for scorer in scorers))


def _value(scorers: Sequence[Scorer], lams: Array) -> float:
    factors = (factorised(scorer.response.system, lams, None) for scorer in scorers)
    return sum(s.value(f, s.fitted(f)[1]) for s, f in zip(scorers, factors, strict=True))


def _repeats_noise(system: System) -> Array:
    """Whether each lam is that of a factor with one row a level, whose variance is the noise's."""
    answers = []
    for block in system.design.blocks:
        is_alike = False
        if block.is_orthogonal and block.size >= system.n_observed:
            sizes = quotient(system.diagonal[block.columns], block.spectra[0])
            sizes = sizes[sizes > 0]
            is_alike = len(sizes) == system.n_observed and np.ptp(sizes) <= ROUNDING * sizes[0]
        answers += [is_alike] * len(block.spectra)
    return np.array(answers, bool)


def choose_lams(
    scorers: Sequence[Scorer], given: Array, start: Array | None = None
) -> reml.Optimum:
    """The lams, shared by all these responses, that minimise REML. NaN marks those to choose.

    Without a `start`, several are tried. Probes are added until they move no lam by more than a
    small part of its standard error.
    """
    system, settings = scorers[0].response.system, scorers[0].settings
    if scorers[0].noise_var is None:
        given = np.where(np.isnan(given) & _repeats_noise(system), np.inf, given)
    is_free, typical = np.isnan(given), system.typical
    tolerance = reml.EXACT_TOLERANCE if system.route.is_exact else reml.PROBED_TOLERANCE
    descend = partial(reml.minimise, partial(_score, scorers), is_free=is_free, tolerance=tolerance)
    found = descend(typical, start=np.where(is_free, typical if start is None else start, given))
    if start is None:
        spare = [replace(scorer) for scorer in scorers]  # which leave the warm starts alone
        scouts = Scouts(system, found, partial(_score, spare), partial(_value, spare))
        scouts.search()
        if scouts.best is not found:
            found = descend(typical := scouts.typical, start=scouts.best.tried)
    while (used := scorers[0].n_probes) < (most := min(_MAX_PROBES, settings.probing.max_probes)):
        information = found.score.information.diagonal()
        allowed = np.maximum(2 * _PROBE_SHARE**2 * information, (_PROBE_ERROR * information) ** 2)
        errors = quotient(found.score.df_variance, allowed)
        if (excess := np.max(errors, where=is_free & ~found.at_boundary, initial=0)) <= 1.5:
            break
        for scorer in scorers:
            scorer.n_probes = min(most, MIN_PROBES * int(np.ceil(used * excess / MIN_PROBES)))
        found = descend(typical, start=found.tried)
    return found
