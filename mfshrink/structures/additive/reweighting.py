"""An additive model under a family's working weights, and Laplace's criterion for its lams."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mfshrink._arrays import column_products, scale_by, spans, unit_columns
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.engines.device_data import working_data
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.fitting import laplace, reml
from mfshrink.fitting.irls import Linearised, Working, check_limit
from mfshrink.fitting.likelihood import Likelihood, Point
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.probing.loop import MIN_PROBES
from mfshrink.probing.probes import Probes
from mfshrink.structures.additive.choice import choose_lams
from mfshrink.structures.additive.columns import Columns
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.problem import AdditiveProblem
from mfshrink.structures.additive.quadrature import Quadrature
from mfshrink.structures.additive.score import Scorer, factorised

_EXACT_LEVERAGES = 4_000_000  # the most rows times columns of the core; more are probed
_ENERGY_RTOL = 1e-3
_FEW = 1.1  # the caution of events that are too few to show a first guess their dispersion


def _solved(factor: Factor, rhs: Array) -> Array:
    if factor.is_exact:
        return factor.precondition(rhs)
    return factor.roughly(rhs, lambda state: _ENERGY_RTOL * state.form)


def _leverages(factor: Factor, seed: int) -> Array:
    """Less their limits at infinite lams.

    Probed ones are very rough. But the drift sums them all, times the small changes of the weights.
    """
    system, design = factor.system, factor.design
    limit, weights = factorised(system, np.inf + factor.lams, None), system.weights
    assert weights is not None
    if factor.is_exact and len(weights) * len(system.route.core) <= _EXACT_LEVERAGES:
        variances = (each.exact_variance(design.of_fitted()) for each in (factor, limit))
        return weights * np.subtract(*variances)
    signs = scale_by(
        Probes(seed, 0, MIN_PROBES, factor.device).signs(len(weights), 1), np.sqrt(weights)
    )
    rhs = design.adjoint(signs)
    images = design.values(_solved(factor, rhs) - limit.precondition(rhs))
    return np.einsum("ij,ij->i", signs, images) / MIN_PROBES


def _profiled_df(factor: Factor) -> Array:
    """What a factor's df gains if the unpenalised coefficients are maximised over, not integrated.

    That is the convention for binary and count mixed models, as in lme4's `glmer`.
    """
    design, free = factor.design, np.flatnonzero(factor.system.is_free)
    gains = np.zeros(len(factor.lams))
    own = [
        j for term in design.terms if design.bases[term.basis].kind == "factor" for j in term.lams
    ]
    if own and len(free):
        units = (unit_columns(design.size, free[some]) for some in spans(len(free), MIN_PROBES))
        columns = np.hstack([_solved(factor, block) for block in units])
        scaled = np.linalg.solve(columns[free].T, columns.T).T
        gains[own] = (factor.shares @ np.einsum("ij,ij->i", scaled, factor.penalised(columns)))[own]
    return gains.clip(0, len(free))


@dataclass
class LaplaceScorer(Scorer):
    """One target's score, with the dispersion and the drift of the first lams that it meets."""

    likelihood: Likelihood = field(kw_only=True)
    predictor: Array = field(kw_only=True)
    _factors: tuple[Array, Array] | None = None
    _factor: Factor | None = None

    def _fit(self, factor: Factor) -> Array:
        self._factor = factor
        return super()._fit(factor)

    def __call__(self, lams: Array) -> reml.Score:
        score = super().__call__(lams)
        on_fit, on_size = self._factors = self._factors or self._calibrated(score)
        information = score.information * np.sqrt(np.outer(on_fit, on_fit))
        return reml.Score(
            on_size * score.df, on_fit * score.penalty, information, None, score.df_variance
        )

    def _calibrated(self, score: reml.Score) -> tuple[Array, Array]:
        likelihood, factor, coef = self.likelihood, self._factor, self.coordinates
        assert factor is not None and coef is not None and self.noise_var is not None
        df, drift = np.atleast_1d(score.df.sum() + factor.system.nullity), np.zeros(len(score.df))
        noise = likelihood.dispersion_at(self.predictor, self.response.rss(coef), df)
        noise = (noise * likelihood.caution(factor.system.total_weight))[0]
        scale = self.noise_var / noise if noise > 0 else 0.0  # an exact fit is so at every lam
        shares: Any = 1.0
        if likelihood.has_changing_weights and noise > 0:
            eta, solve = likelihood.eta(self.predictor)[:, 0], partial(_solved, factor)
            quadrature = Quadrature(factor, likelihood, eta, noise)
            leverages = _leverages(factor, self.settings.probing.seed)
            if quadrature.factors:
                leverages -= quadrature.leverages()
            pull = solve(
                factor.design.adjoint(leverages[:, None] * likelihood.bend(self.predictor))
            )
            drift = -(factor.shares @ (to_host(pull) * factor.penalised(coef)))[
                :, 0
            ] - _profiled_df(factor)
            if quadrature.factors:
                gains, shares = quadrature.corrected(coef, solve)
                drift += gains
        on_fit, on_size = laplace.drift_factors(drift, scale * score.penalty, score.df)
        return shares * scale * on_fit, shares * on_size


def _with_estimated_noise(optimum: reml.Optimum, left_over: float) -> reml.Optimum:
    """The search held the dispersion fixed, but the intervals must allow for its error."""
    score = optimum.score
    information = score.information - np.outer(score.penalty, score.penalty) / left_over
    np.fill_diagonal(information, np.abs(information.diagonal()))
    return replace(optimum, score=replace(score, information=information))


class TargetsApart(AdditiveProblem):
    """Each target has its own description, whose weights are 0 in its gaps."""

    def __init__(self, descriptions: list[LeastSquares], data: Data, settings: Settings) -> None:
        columns = (
            working_data(data.placed[:, own], data.layout) for own in spans(data.n_targets, 1)
        )
        parts = [AdditiveProblem(*own, settings) for own in zip(descriptions, columns, strict=True)]
        shares = [replace(part.shares[0], targets=np.array([j])) for j, part in enumerate(parts)]
        vars(self).update(vars(parts[0]), data=data, shares=shares)
        if parts[1:]:
            self.n_observed, self.n_unit = np.array([(p.n_observed, p.n_unit) for p in parts]).T

    def smoother(self, lam: float) -> Any:
        if self.shares[1:]:
            raise ValueError("the targets differ in their weights, so they share no smoother")
        return super().smoother(lam)


class AdditiveWorking(Working):
    """It keeps each target's latest coordinates, probes and optimum."""

    has_dear_set_up = True

    def __init__(
        self, description: LeastSquares, likelihood: Likelihood, settings: Settings
    ) -> None:
        super().__init__(likelihood, settings)
        count = likelihood.y.shape[1]
        self.description, self._reweighted = description, list[LeastSquares]()
        self._latest: list[dict[str, Any]] = [{} for _ in range(count)]

    def targets(self, some: slice) -> Self:
        return replaced(super().targets(some), _latest=self._latest[some])

    def in_fixed_order(self) -> Self:
        """For a wide table, the observed rows in an order that depends on their values alone.

        So few rows leave the criterion flat along most lams, and rounding decides where a search
        stops. In this order it is the same for shuffled rows, and for weights or repeats.
        """
        design, given = self.description.design, self.description.weights
        weights = np.ones(design.columns.shape[0]) if given is None else given
        (matrix, *others), rows = design.columns.parts, np.flatnonzero(weights)
        if design.size < len(rows) or others or type(matrix) is not SparseMatrix:
            return self
        if self.likelihood.has_changing_weights:  # while the rows have their own numbers
            check_limit(self, np.ones((design.spectra.shape[0], 1)))
        keys = matrix.product(np.random.default_rng(0).random((design.size, 1)))
        rows = rows[np.lexsort([*self.likelihood.y[rows].T, keys[rows, 0]])]
        design = replace(design, columns=Columns([SparseMatrix(matrix.csr[rows])]))
        description = replace(self.description, design=design, weights=weights[rows])
        likelihood = self.likelihood.pooled(weights[:, None], rows)
        return replaced(self, description=description, likelihood=likelihood)

    def _reweight(self, weights: Array) -> None:
        self._reweighted = [self.description.reweighted(column.copy()) for column in weights.T]

    def bind(self, data: Data, settings: Settings) -> AdditiveProblem:
        return TargetsApart(self._reweighted, data, settings)

    def at(self, problem: AdditiveProblem, lams: Array) -> AdditiveProblem:
        """The problem at these lams, with what is known of its solution."""
        each = np.broadcast_to(lams, (len(lams), len(self._latest))).T
        shares = [
            replace(share, lams=own, optimum=latest.get("optimum"), start=latest.get("coordinates"))
            for share, own, latest in zip(problem.shares, each, self._latest, strict=True)
        ]
        return problem.changed(shares=shares)

    def solve(self, problem: Any, lams: Array, start: Solution | None) -> Solution:
        problem = self.at(problem, lams)
        for share, latest in zip(problem.shares, self._latest, strict=True):
            latest["coordinates"] = problem._fit(share, 1.0)[0]
        return problem.solve(1.0)

    def _scorer(self, local: Linearised, point: Point, is_first: bool, j: int) -> Scorer:
        some, latest = slice(j, j + 1), self._latest[j]
        likelihood, predictor = self.likelihood.targets(some), point.predictor[:, some]
        response = local.problem.shares[j].response  # type: ignore[attr-defined]
        known = {name: latest[name] for name in ("n_probes", "coordinates") if name in latest}
        least, most = (float(np.max(end)) for end in likelihood.dispersion_range(predictor))
        if is_first:
            caution = float(np.max(likelihood.caution(response.system.total_weight)))
            is_held = least == most or (least > 0 and caution > _FEW)
            return Scorer(response, self.settings, least * caution if is_held else None, **known)
        score = point.score[:, some]
        pearson = column_products(score, score / likelihood.divisor(local.weights[:, some]))[0]
        guess = float(np.clip(pearson / response.system.n_observed, max(least, 1e-200), most))
        return LaplaceScorer(
            response, self.settings, guess, likelihood=likelihood, predictor=predictor, **known
        )

    def proposal(
        self, given: Array, local: Linearised, point: Point, lams: Array | None
    ) -> laplace.Proposal:
        """REML's choice in place of each NaN in `given`, which may have a column per target."""
        targets, found = range(len(self._latest)), []
        groups = [[j] for j in targets] if given.shape[1] > 1 else [list(targets)]
        for column, group in enumerate(groups):
            scorers = list(map(partial(self._scorer, local, point, lams is None), group))
            start = None if lams is None else lams[:, column]
            found.append(optimum := choose_lams(scorers, given[:, column], start))
            if not (self.likelihood.knows_dispersion or self.likelihood.has_changing_weights):
                optimum = _with_estimated_noise(optimum, sum(own.left_over for own in scorers))
            for j, scorer in zip(group, scorers, strict=True):
                self._latest[j].update(
                    optimum=optimum, n_probes=scorer.n_probes, coordinates=scorer.coordinates
                )
        best, tried, ends, information = (
            np.column_stack(parts)
            for parts in zip(
                *((o.lams, o.tried, o.at_boundary, o.score.information.diagonal()) for o in found),
                strict=True,
            )
        )
        tolerance = laplace.EXACT_TOLERANCE if local.problem.exact else laplace.PROBED_TOLERANCE
        errors = np.sqrt(2 / np.maximum(information, 1e-300)).clip(1, 10)
        side = ends * np.where(np.isinf(best), 1, -1)
        finite = np.where(side > 0, tried, best)
        return laplace.Proposal(finite, side, np.inf, tolerance * errors, local)
