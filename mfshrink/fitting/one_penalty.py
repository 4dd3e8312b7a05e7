"""The working problems of a model with one penalty, and the slopes of their criterion."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from mfshrink._arrays import (
    CACHED_ENTRIES,
    column_products,
    column_totals,
    contiguous,
    quotient,
    spans,
)
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.fitting import laplace
from mfshrink.fitting.irls import Linearised, Working
from mfshrink.fitting.likelihood import Likelihood, Point
from mfshrink.fitting.scoring import RowProbes, Slopes
from mfshrink.fitting.split import SplitProblem
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.report import StopReason
from mfshrink.parallel.passes import elementwise, reduce_rows

_LANES = 8  # series that the filters take together
_PENALTY_RTOL = 1e-2
_EXACT_FACTOR = 0.5  # stands for the filter factor of an exact part among probed ones


class OnePenalty(Working):
    """`models` holds the model under each target's weights, or one that takes them all."""

    def __init__(self, model: Any, likelihood: Likelihood, settings: Settings) -> None:
        super().__init__(likelihood, settings)
        self.model, self.models = model, list[Any]()
        self._probes: dict[int, RowProbes] = {}
        self.noise = self.df = np.ones(1)  # for each target, as the search left them
        self.curve: tuple[Array, ...] | None = None  # lams; the first scores and log dets there
        self.latest: tuple[Problem, Point, Array]  # the last round, with its lams
        self.region, self.least = laplace.TrustRegion(), 0.0  # where a scan may look
        self.is_design = hasattr(model, "regression")
        self.has_dear_set_up = self.is_design and model.regression.is_small

    def targets(self, some: slice) -> Self:
        models = [] if self.model._binds_uneven_gaps else self.models[some]
        return replaced(super().targets(some), models=models)

    def groups(self) -> list[slice]:
        if not self.model._binds_uneven_gaps:
            return super().groups()
        size, count = self.likelihood.y.shape
        return spans(count, _LANES * max(1, CACHED_ENTRIES // (_LANES * size)))

    def _reweight(self, weights: Array) -> None:
        count = 1 if self.model._binds_uneven_gaps else weights.shape[1]
        blocks = (
            [weights] if count == 1 else [contiguous(weights[:, j : j + 1]) for j in range(count)]
        )
        self.models = list(map(self.model._under, blocks, self.models or [None] * count))

    def bind(self, data: Data, settings: Settings) -> Problem:
        if len(self.models) == 1:
            return self.models[0]._routed(data, settings)
        models, singles = iter(self.models), list(np.arange(data.n_targets)[:, None])
        return SplitProblem(lambda *own: next(models)._routed(*own), data, settings, singles)

    def solve(self, problem: Problem, lams: Array, start: Solution | None) -> Solution:
        solution = problem.solve(as_given(lams), start)
        is_odd = self.is_design and not problem.exact and solution.report.reason == StopReason.EXACT
        if is_odd and self.settings.may_fall_back and vars(self.models[0].regression).get("direct"):
            # An iteration has handed over, and those of the later rounds would fail too.
            self.settings = replace(self.settings, method="direct")
        return replace(solution, fitted=problem.fitted(solution))

    def parts(self, problem: Problem) -> list[Any]:
        """The problem of each of the models."""
        return problem._parts if isinstance(problem, SplitProblem) else [problem]

    def pencils(self, problem: Problem) -> list[Pencil]:
        return [part.pencil for part in self.parts(problem) if not part.exact]

    def criterion(self, noise: Array, problem: Problem, point: Point, lams: Array) -> Array:
        """Laplace's, for each target, from the working problem of the fit at these lams."""
        terms = problem.terms(lams, ("rss", *NEEDS["reml"]))
        loss = self.likelihood.deviance(to_host(point.predictor)) + terms.penalised_rss - terms.rss
        return loss / noise + terms.log_det

    def may_hide_signal(self) -> bool:
        """Whether a search by probes may have ended far above the best lam."""
        return any(own.may_hide_signal(self.noise[j]) for j, own in self._probes.items())

    def slopes(self, local: Linearised, point: Point, lams: Array) -> Slopes:
        """Those of a working problem, at the lams that led to its point."""
        likelihood, parts, found = self.likelihood, self.parts(local.problem), []
        bend = np.zeros((1, 1))
        if likelihood.has_changing_weights:
            bend = likelihood.bend(point.predictor)
        for j, (model, problem) in enumerate(zip(self.models, parts, strict=True)):
            some = slice(j, j + 1) if parts[1:] else slice(None)
            own_lams, weights, own_bend = (
                block if block.shape[1] == 1 else block[:, some]
                for block in (lams, local.weights, bend)
            )
            if problem.exact:
                found.append(_exact_slopes(model, problem, own_lams, weights, own_bend))
                continue
            probes, start = self._probes.setdefault(j, RowProbes(self.settings)), point.solution
            assert start is not None
            lam = float(own_lams[0, 0])
            found.append(
                _probed_slopes(problem, lam, weights, own_bend, probes, start.targets(some))
            )
        return Slopes.join(found)


def _seen(weights: Array, block: Array) -> Array:
    return block if weights.all() else np.where(weights > 0, block, 0)


def _exact_slopes(model: Any, problem: Problem, lams: Array, weights: Array, bend: Array) -> Slopes:
    needs, lam, data = ("rss", "df", *NEEDS["reml"]), as_given(lams), problem.data
    terms = problem.profile(needs).terms(lams, needs)
    penalty, drift = (terms.penalised_rss - terms.rss)[0], np.zeros(1)
    if bend.any():
        residuals = _seen(weights, data.beside(weights) - problem.fitted(problem.solve(lam)))
        again = model._routed(replace(data, values=residuals), problem.settings)
        fall = again.fitted(again.solve(lam))  # of the predictor, as log lam rises
        excess = problem.variance(lam) - problem.variance(np.inf)
        drift = -column_products(weights, _seen(weights, excess * bend * fall))
    information = penalty * _EXACT_FACTOR
    df = terms.df[0] - problem.n_unit
    return Slopes(terms.rss[0], penalty, df, problem.n_unit, drift, information)


def _pencil(problem: Any, lam: float) -> Pencil:
    pencil = getattr(problem, "inner", problem).smoother(lam).pencil.completed
    pencil.require_null_space("REML")
    return pencil


def _parts(fitted: Array, y: Array, weights: Array, level: float) -> Array:
    """The penalty, and the sum of squares that is explained."""
    centred = fitted - level
    weighted = weights * centred
    return np.concatenate([column_products(weighted, v) for v in (y - fitted, centred)])


def _polished(problem: Any, lam: float, weights: Array, solution: Solution) -> Array:
    """Fitted values from which the penalty can be read, as their product with the residuals.

    That errs by rtol times the part of y that is explained.
    """
    y, reached = problem.data.beside(weights), np.inf
    while True:
        fitted = _seen(weights, problem.fitted(solution))
        level = column_products(weights, fitted) / column_totals(None, weights)
        penalty, explained = np.abs(
            reduce_rows(np.add, _parts, fitted, y, weights, level[0], cost=9)
        )
        wanted = float(np.clip(_PENALTY_RTOL * penalty / (explained + 1e-300), 1e-13, 1e-2))
        if wanted > reached / 3:
            return fitted
        reached, settings = wanted, replace(problem.settings, rtol=wanted)
        finer = problem.mapped(partial(Problem.changed, settings=settings))
        solution = finer.solve(lam, solution)


def _probed_slopes(
    problem: Any, lam: float, weights: Array, bend: Array, probes: RowProbes, start: Solution
) -> Slopes:
    y, fitted = problem.data.beside(weights), _polished(problem, lam, weights, start)
    rows, pencil = getattr(problem, "_nodes", slice(None)), _pencil(problem, lam)
    roots, bend = (
        elementwise(np.sqrt, weights[rows], cost=5),
        bend if len(bend) == 1 else bend[rows],
    )
    residuals = elementwise(
        lambda y, own, root: (y - own) * root, y[rows], fitted[rows], roots, cost=5
    )
    fitted = elementwise(np.multiply, fitted[rows], roots)
    df, leverages, fall = probes(pencil, lam, residuals)
    drift = -column_products(elementwise(np.multiply, leverages, bend), quotient(fall, roots))
    rss, penalty, information = (
        column_products(*pair)
        for pair in ((residuals, residuals), (residuals, fitted), (fall, fitted))
    )
    return Slopes(
        rss, penalty, np.array([df]), problem.n_removed + pencil.nullity, drift, information
    )


def as_given(lams: Array) -> Any:
    """A row of lams, as a problem takes it."""
    return float(lams[0, 0]) if lams.size == 1 else lams[0]
