"""An additive model bound to its data. A number `lam` multiplies all of its `lams`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from mfshrink._arrays import column_peaks, column_products, spans
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.left_out import NO_ROOM
from mfshrink.engines.problem import Problem, Settings, group_columns
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Solution
from mfshrink.estimate import Estimate
from mfshrink.fitting.reml import Optimum
from mfshrink.fitting.rescue import rescued
from mfshrink.linalg.effort import at_most
from mfshrink.linalg.limits import NEAR_LIMIT, NEAR_LIMIT_EXACT
from mfshrink.probing.loop import MIN_PROBES, estimate_mean, gather
from mfshrink.structures.additive.choice import choose_lams
from mfshrink.structures.additive.design import AdditiveDesign, PlacedTerm, Readout
from mfshrink.structures.additive.dual import is_cut_short
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.formula import new_table, predicted
from mfshrink.structures.additive.routes import patience
from mfshrink.structures.additive.samplers import df_sampler
from mfshrink.structures.additive.score import Scorer, factorised, solver_error
from mfshrink.structures.additive.smoother import AdditiveSmoother, posterior_variance, solution_of
from mfshrink.structures.additive.system import Response, System
from mfshrink.structures.additive.table import Table

_DF_RTOL, _DF_ATOL = 1e-2, 0.25
# Times the root of a term's df, which about 200 probes always meet. Its lam is far less certain.
# One direction's samples are skewed, and a looser error would stop on a run of small ones.
_TERM_DF_ERROR = 0.2
_DF_ALLOWED = _DF_RTOL * _DF_ATOL  # a solver error that takes a quarter of that at most


@dataclass(frozen=True, eq=False)
class Share:
    """Some targets that share their gaps and lams; any `optimum` behind those, and a `start`."""

    targets: Array
    response: Response
    lams: Array
    optimum: Optimum | None = None
    start: Array | None = None
    _latest: dict[float, Factor] = field(default_factory=dict, init=False)

    @property
    def is_cut_short(self) -> bool:
        """Whether the fit, or its search, needed lower lams than the dual route resolves."""
        is_searched = self.optimum is not None and self.optimum.is_cut_short
        return is_searched or is_cut_short(self.response.system, self.lams)

    def factor(self, lam: float, max_iter: int | None) -> Factor:
        if (found := self._latest.get(lam)) is None:
            self._latest.clear()
            self._latest[lam] = found = factorised(self.response.system, lam * self.lams, max_iter)
        return found


class AdditiveProblem(Problem):
    def __init__(self, description: LeastSquares, data: Data, settings: Settings) -> None:
        super().__init__(data, settings)
        self.design: AdditiveDesign = description.design
        self.shares, ones = [], np.ones(self.design.spectra.shape[0])
        mask = cast(Array, data.observed)
        for targets in group_columns(mask) if data.gaps_differ else [np.arange(data.n_targets)]:
            own = data.with_values(data.values[:, targets]) if data.gaps_differ else data
            weighted = description.reweighted(own.weights(description.weights))
            system = System.of(weighted, settings.method)
            y = own.placed if self.design.columns.device else own.filled
            self.shares.append(Share(targets, Response(system, y), ones))
        self.exact, self.method = system.route.is_exact, system.route.method
        self.n_observed = self._shared(self.by_target(lambda s: s.response.system.n_observed))
        self.n_unit = self._shared(self.by_target(lambda s: s.response.system.nullity))

    @property
    def response(self) -> Array:
        return self.data.placed if self.design.columns.device else self.data.filled

    @property
    def coef_labels(self) -> Any:  # type: ignore[override]
        return self.design.labels

    @property
    def aliased(self) -> Array:
        """Whether each coefficient is held at 0 since earlier columns span its own: (p, 1 or k)."""
        design, is_plain = self.design, np.ones(self.design.size, bool)
        for span, _ in design.rotations.parts:
            is_plain[span] = False
        mask = self.by_target(lambda s: (s.response.system.unused & ~design.unused)[:, None])
        return (mask & is_plain[:, None])[design.coefficient_columns]

    def _shared(self, values: Array) -> Any:
        return values if self.data.gaps_differ else values[0].item()

    def by_target(self, value: Callable[[Share], Any]) -> Array:
        """Each share's number or array, whose last axis runs over its targets or has length 1."""
        parts = [np.atleast_1d(value(share)) for share in self.shares]
        if len(parts) == 1:
            return parts[0]
        whole = np.empty((*parts[0].shape[:-1], self.data.n_targets), parts[0].dtype)
        for share, part in zip(self.shares, parts, strict=True):
            whole[..., share.targets] = part
        return whole

    def with_lams(self, given: Array, per_target: bool, may_raise: bool = False) -> Self:
        """At these lams, of shape (lams, 1 or targets), with REML's choice in place of each NaN."""
        chosen = partial(self._chosen, may_raise=may_raise)
        if per_target or given.shape[1] > 1:
            given = np.broadcast_to(given, (len(given), self.data.n_targets))
            singles = [
                replace(share, targets=target[None], response=share.response.target(place))
                for share in self.shares
                for place, target in enumerate(share.targets)
            ]
            shares = [chosen([share], given[:, share.targets[0]])[0] for share in singles]
        else:
            shares = chosen(self.shares, given[:, 0])
        return self.changed(shares=shares)

    def _chosen(self, shares: list[Share], given: Array, may_raise: bool) -> list[Share]:
        if not np.isnan(given).any():
            return [replace(share, lams=given) for share in shares]
        responses, scales = zip(*(_moderated(share.response) for share in shares), strict=True)
        scorers = [Scorer(response, self.settings) for response in responses]
        may_give_way = self.settings.may_fall_back and not self.exact
        with at_most(len(shares) * patience(self.design) if may_give_way else None):
            optimum = choose_lams(scorers, given, may_raise=may_raise)
        return [
            replace(share, lams=optimum.lams, optimum=optimum, start=scorer.coordinates * scale)
            for share, scorer, scale in zip(shares, scorers, scales, strict=True)
        ]

    def _factor(self, share: Share, lam: Any) -> Factor:
        return share.factor(float(np.ravel(lam)[0]), self.settings.max_iter)

    def _measured(self, share: Share, lam: Any, measure: Callable[[Factor], Any]) -> Any:
        """A result that takes many solves, by the direct route if they fail."""

        def job(settings: Settings) -> Any:
            if settings is self.settings:
                return measure(self._factor(share, lam))
            system = System(self.design, share.response.system.weights, settings.method)
            return measure(factorised(system, self._factor(share, lam).lams, None))

        return rescued(job, self.settings)

    def smoother(self, lam: float) -> AdditiveSmoother:
        if any((share.lams != self.shares[0].lams).any() for share in self.shares):
            raise ValueError("the targets differ in their gaps or lam, so they share no smoother")
        return AdditiveSmoother(self._factor(self.shares[0], lam), self.settings.rtol)

    def _fit(self, share: Share, lam: Any) -> tuple[Array, Any]:
        factor = self._factor(share, lam)
        if "fit" not in factor.memo:
            factor.memo["fit"] = factor.fit(share.response, self.settings.rtol, share.start)
        return factor.memo["fit"]

    def solve(self, lam: float | Array, start: Solution | None = None) -> Solution:
        parts = [solution_of(s.response, self.response, *self._fit(s, lam)) for s in self.shares]
        return Solution.merge(parts, [s.targets for s in self.shares]) if parts[1:] else parts[0]

    def term_df(self, lam: Any) -> Estimate:
        """The df of each term, and then of the whole: (terms + 1, 1 or targets)."""
        found = {}
        for share in self.shares:
            if "df" not in (memo := self._factor(share, lam).memo):
                memo["df"] = self._measured(share, lam, self._term_df)
            found[share] = memo["df"]
        parts = {share: np.array([e.value, e.stderr, *e.interval]) for share, e in found.items()}
        value, stderr, low, high = self.by_target(lambda share: parts[share][..., None])
        return replace(found[self.shares[0]], value=value, stderr=stderr, interval=(low, high))

    def _term_lams(self, factor: Factor) -> Array:
        """Adds up the df of the lams: for each term, and then for them all."""
        design, every = self.design, range(self.design.spectra.shape[0])
        owned = [*(term.lams for term in design.terms), every]
        read = np.array([[j in own for j in every] for own in owned], float)
        if design.lines:  # each term has its own lines' part
            lines, influence = design.lines.columns, np.zeros(design.size)
            inverse = np.sum([sign * core.diagonal for sign, core in factor.signed_cores], axis=0)
            own = factor.shifts[lines] * inverse[np.searchsorted(factor.system.route.core, lines)]
            influence[lines] = (1 - own).clip(0) * factor.live[lines]
            parts = np.array([influence[design.coordinates_of(t)].sum() for t in design.terms])
            read[:-1, -1] = parts / (parts.sum() or 1)
        return read

    def _term_df(self, factor: Factor) -> Estimate:
        system, design, read = factor.system, self.design, self._term_lams(factor)
        free = [system.is_free[design.coordinates_of(term)].sum() for term in design.terms]
        offsets = np.array([*free, system.nullity], float)
        if factor.is_exact or not factor.shifts.any():
            found = Estimate.exact(offsets + read @ factor.known_df())
        else:
            sampler = df_sampler(factor, _DF_ALLOWED, read, offsets)
            found = estimate_mean(sampler, self.settings.probing, _df_excess)
        return found.clipped(offsets, np.inf)

    def df(self, lam: float | Array) -> Estimate:
        whole = self.term_df(lam)[-1]
        is_shared = not self.data.gaps_differ and np.ptp(whole.value) == 0
        return whole[0] if is_shared else whole

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return Terms.join([self._terms_at(lam, needs) for lam in lams[:, 0]], 0)

    def _terms_at(self, lam: float, needs: Collection[str]) -> Terms:
        def sums(share: Share) -> Array:
            coef = self._fit(share, lam)[0]
            rss = share.response.rss(coef)
            return np.array(
                [rss, rss + column_products(coef, self._factor(share, lam).penalised(coef))]
            )

        terms = {}
        if {"rss", "penalised_rss"} & set(needs):
            terms["rss"], terms["penalised_rss"] = self.by_target(sums)
        if "df" in needs:
            terms["df"] = self.term_df(lam).value[-1]
        if "log_det" in needs:
            terms["log_det"] = self.by_target(lambda share: self._log_det(share, lam))
        if "press" in needs:
            weights = self.by_target(lambda share: _weight_column(share.response.system))
            terms["press"] = np.nansum(weights * self.loo_residuals(lam) ** 2, axis=0)
        return Terms(**{name: value[None] for name, value in terms.items()})

    def _log_det(self, share: Share, lam: float) -> float:
        """Minus the sum of log(1 - q), which is the integral of the penalised df over log lam."""
        system, factor = share.response.system, self._factor(share, lam)
        if factor.is_exact:
            return factor.log_det - factorised(system, np.inf + share.lams, None).log_det

        def probed_df(at: float) -> float:
            other = factorised(system, at * share.lams, factor.max_iter)
            sampler = df_sampler(other, solver_error(other))
            return gather(sampler, self.settings.probing, None, n_probes=MIN_PROBES).mean.sum()

        total, (nodes, weights), df = 0.0, np.polynomial.legendre.leggauss(4), np.inf
        while df > 1e-3 * max(total, 1):
            dfs = [probed_df(t) for t in lam * np.exp(2 + 2 * nodes)]
            total, df, lam = total + 2 * float(weights @ dfs), dfs[-1], lam * np.exp(4)
        return total + df

    def profile(self, needs: Collection[str]) -> Profile:
        system, near = (
            self.shares[0].response.system,
            NEAR_LIMIT_EXACT if self.exact else NEAR_LIMIT,
        )
        least = self.design.spectra.data.min(initial=1) / self.design.spectra.data.max(initial=1)
        low, high = (
            system.typical.min(initial=1) * near,
            system.typical.max(initial=1) / near / least,
        )
        return ExactProfile(Span(low, high, step=1.0), self.terms)

    def variance_of(self, lam: Any, readout: Readout) -> Array:
        """Posterior variances per unit of noise: (rows, 1 or targets)."""
        measure = partial(posterior_variance, readout=readout, options=self.settings.probing)
        return self.by_target(lambda share: self._measured(share, lam, measure)[:, None])

    def variance(self, lam: float | Array) -> Array:
        return self.variance_in(lam, None)

    def loo_residuals(self, lam: float | Array) -> Array:
        weights = self.by_target(lambda share: _weight_column(share.response.system))
        with np.errstate(divide="ignore", invalid="ignore"):
            spare = 1 - np.where(weights > 0, weights * self.variance(lam), 0)
            spare = np.where(spare > NO_ROOM, spare, np.nan)
            return (self.data.values - to_host(self.fitted(self.solve(lam)))) / spare

    def coef_variance(self, lam: float | Array) -> Array:
        raise AttributeError("each of fit.terms has a coef_stderr, of the posterior")

    def new_table(self, new: Any) -> Table:
        return Table({"X": new}) if self.design.is_one_matrix else new_table(self.design.bases, new)

    def effects(self, solution: Solution, table: Table, term: PlacedTerm | None = None) -> Array:
        """The fit in new rows, or one term's effect there."""
        assert solution.coef is not None
        if term is None:
            return predicted(self.design.bases, solution.coef, table) + solution.intercept
        basis = self.design.bases[term.basis]
        coef = np.zeros((basis.size, self.data.n_targets))
        coef[term.coefficients] = solution.coef[self.design.coefficients_of(term)]
        return predicted((basis,), coef, table)

    def variance_in(self, lam: Any, table: Table | None, term: PlacedTerm | None = None) -> Array:
        """Of the fit or of one term, in new rows or its own.

        A new level adds its factor's. What neither the data nor a penalty holds is infinite.
        """
        design = self.design
        if table is not None:
            readout = design.of_new(table, term)
        else:
            readout = design.of_fitted() if term is None else design.of_effect(term)
        is_loose = self.by_target(lambda s: _undetermined(s.response.system, readout, term))
        variance = np.where(is_loose, np.inf, self.variance_of(lam, readout))
        for each in design.terms if term is None else [term]:
            unseen = each.unseen if table is None else design.bases[each.basis].unseen(table)
            if np.any(unseen) and design.bases[each.basis].kind != "factor":
                variance = np.where(np.reshape(unseen, (-1, 1)), np.inf, variance)
            elif np.any(unseen):
                lams = self.by_target(lambda share: self._factor(share, lam).lams[:, None])
                variance = variance + np.outer(unseen, 1 / lams[each.lams[0]])
        return variance


def _undetermined(system: System, readout: Readout, term: PlacedTerm | None) -> Array:
    """A column of the values, of the fit or a term, that can move while no observed row does."""
    design, found = system.design, np.zeros((1, 1), bool)
    directions, sizes = system.null_directions(design.coordinates_of(term) if term else slice(None))
    if not len(sizes):
        return found
    in_rows = design.of_effect(term) if term else design.of_fitted()
    is_seen = slice(None) if system.weights is None else to_host(system.weights) > 0
    for some in spans(len(sizes), 8):
        block = np.ascontiguousarray(directions[:, some])
        seen = to_host(in_rows(block))[is_seen]
        # A shift of the whole term is the intercept's business.
        level, blur = seen[0], np.ptp(seen, axis=0)
        moves = np.abs(to_host(readout(block)) - level) > 100 * blur + 1e-6 * sizes[some]
        found = found | moves.any(axis=1, keepdims=True)
    return found


def _df_excess(df: Estimate) -> float:
    floors = _TERM_DF_ERROR * np.sqrt(np.maximum(df.value, _DF_ATOL))
    floors[-1] = _DF_ATOL
    return float(np.max(df.half_width / np.maximum(floors, _DF_RTOL * np.abs(df.value))))


def _moderated(response: Response) -> tuple[Response, Any]:
    """Each target at a scale where its squares neither overflow nor vanish; and what that took."""
    powers = np.frexp(column_peaks(response.values))[1]
    if np.abs(powers).max() < 100:
        return response, 1.0
    scaled = np.ldexp(to_host(response.values), -powers)
    return Response(response.system, scaled), np.ldexp(1.0, powers)


def _weight_column(system: System) -> Array:
    return (
        np.ones((system.design.columns.shape[0], 1))
        if system.weights is None
        else to_host(system.weights)[:, None]
    )
