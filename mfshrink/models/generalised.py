"""Fitting a model with one penalty to a response of another family, or with an offset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.errors import ConvergenceError
from mfshrink.fitting import laplace
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.families import GAUSSIAN, Expectile, read_family
from mfshrink.fitting.irls import Working, converge_by_groups
from mfshrink.fitting.left_out import LEFT_OUT_NOTE, left_out_lams
from mfshrink.fitting.likelihood import Likelihood, Point, read_offset, with_offset
from mfshrink.fitting.one_penalty import OnePenalty, as_given
from mfshrink.fitting.proposals import chosen
from mfshrink.fitting.rescue import rescued
from mfshrink.models.family_fit import FamilyFit
from mfshrink.models.fit import Fit
from mfshrink.structures.series.baseline import BASELINE_NOTE, for_baseline
from mfshrink.structures.series.flattening import unflattened

_SETTINGS = "rtol", "max_iter", "method", "rng", "max_probes", "client", "progress"


def read_settings(options: dict[str, Any]) -> Settings:
    return Settings.read(*map(options.get, _SETTINGS))  # type: ignore[arg-type]


def at_convergence(working: Working, data: Data, solution: Solution) -> tuple[Data, Array]:
    """The last working response, with y's gaps; and its weights, which are set up."""
    likelihood = working.likelihood
    assert solution.fitted is not None
    point = likelihood.at(likelihood.masked(solution.fitted))
    weights = working.reweighted(likelihood.information(point))
    values = likelihood.response(point, weights)
    if data.has_gaps:
        values[np.isnan(data.values)] = np.nan
    return replace(data, values=values, largest=1.0), weights


def fit_one_penalty(
    model: Any, likelihood: Likelihood, data: Data, lam: Any, name: str, options: dict[str, Any]
) -> Fit:
    """The fit of the working problem at convergence."""
    given, factors = model, None
    if lam is not None:
        model, lam, factors = model._read_lam(data.layout.paired(lam), data.layout.targets)
        if np.min(lam) < 0:
            raise ValueError(f"lam must not be negative for {likelihood.family.name!r}")
    elif options["per_axis"] and len(model.shape) > 1:
        if data.n_targets > 1 or options["df"] is not None:
            raise ValueError("with a family, per_axis takes one target and no df")
        pilot = fit_one_penalty(model, likelihood, data, None, name, options | {"per_axis": False})
        shared = {key: options[key] for key in _SETTINGS}
        factors = pilot._model.fit(pilot._problem.data, per_axis=True, **shared)._axis_factors
        model = model._with_axis_factors(factors)

    is_series = "cutoff" in options and len(model.shape) == 1
    is_by_criterion = lam is None and options["df"] is None and options.get("cutoff") is None
    is_default = is_by_criterion and options["criterion"] is None
    is_default_series = is_series and is_default

    def at_lam_of(other: Fit) -> Fit:
        lam = np.reshape(other._lam, data.layout.targets) if np.ndim(other._lam) else other._lam
        fit = fit_one_penalty(model, likelihood, data, lam, name, options)
        return fit._with(_notes=other._notes, _at_boundary=other._at_boundary)

    # To an estimate of the dispersion, a repeated row is proof that there is no noise.
    if is_by_criterion and not likelihood.knows_dispersion:
        judge = model._for_search(with_offset(data, options["offset"]))
        if judge is not model and (weights := weight_block(judge)) is not None:
            merged = likelihood.pooled(weights)
            return at_lam_of(fit_one_penalty(judge, merged, data, None, name, options))

    def searched(settings: Settings) -> tuple[OnePenalty, Array, Array, Point | None, Any]:
        working = OnePenalty(model, likelihood, settings)
        if lam is not None:
            return working, np.reshape(lam, (1, -1)), np.zeros((1, 1), bool), None, ()
        own = for_baseline(working, options["per_target"]) if is_default_series else None
        lams, ends, point = laplace.choose(working, own) if own else chosen(working, name, options)
        if is_default and (higher := left_out_lams(working, lams, point)) is not None:
            ends = np.where(higher > lams, np.isinf(higher), ends)
            return working, higher, ends, None, (LEFT_OUT_NOTE,)
        return working, lams, ends, point, (BASELINE_NOTE,) * bool(own)

    def solved(settings: Settings) -> Fit:
        working, lams, ends, point, notes = rescued(searched, settings, always=True)
        if settings.method == "iterative" and working.settings is not settings:
            working, point = OnePenalty(model, likelihood, settings), None
        solution = converge_by_groups(working, lams, point, model._binds_uneven_gaps)
        last, weights = at_convergence(working, data, solution)
        problem = working.bind(last, working.settings)
        if len(working.models) == 1:
            problem = working.models[0]._held(problem, last)
        fit = Fit(given, problem, as_given(lams), solution, name, ends[0], factors)
        fit._notes = notes
        if model._fills_gaps:  # which gaps are left unfilled depends on the working weights
            fit._model = fit._given_model = model._under(weights, None)
        return solution.report.require(fit)

    settings = read_settings(options)
    if is_by_criterion and settings.may_fall_back:
        settings = replace(settings, method=model._search_method(name))
    fit = rescued(solved, settings)
    is_expectile = isinstance(likelihood.family, Expectile)
    if not is_default_series or likelihood.knows_dispersion or is_expectile:
        return fit
    # An estimated dispersion can swallow a plain signal, as REML's noise variance can.
    rival = unflattened(fit._with(model=fit._model))
    if rival._notes in ((), fit._notes):
        return fit
    if not likelihood.has_changing_weights:
        return at_lam_of(rival)
    lams = rival._lam
    if not np.all(lams):  # counts have noise, and no finite fit interpolates a count of 0
        known = replace(likelihood, dispersion=1.0)
        lams = np.where(lams, lams, fit_one_penalty(model, known, data, None, name, options)._lam)
    # Uneven weights can fool GCV, so leave-one-out error must agree.
    errors = fit._problem.terms(np.reshape([lams, fit._lam], (2, -1)), NEEDS["loo"]).press
    wins = np.less(*(errors if np.ndim(lams) else errors.sum(axis=1)))
    ends = fit._at_boundary & ~wins
    return (
        at_lam_of(rival._with(_lam=np.where(wins, lams, fit._lam), _at_boundary=ends))
        if wins.any()
        else fit
    )


def fit_generalised(
    model: Any,
    data: Data,
    lam: Any,
    options: dict[str, Any],
    fit_working: Callable[..., Fit] = fit_one_penalty,
    kind: type[FamilyFit] = FamilyFit,
) -> Fit:
    """What `fit` returns, given the options of a call that has a family, offset or dispersion."""
    family, offset = read_family(options["family"]), read_offset(options["offset"], data)
    likelihood = Likelihood.read(family, data, weight_block(model), offset, options["dispersion"])
    if hasattr(model, "regression"):
        likelihood = replace(likelihood, device=model.regression.device)
    presented = partial(kind.of, likelihood=likelihood, data=data, offset=offset)
    if family is GAUSSIAN and likelihood.dispersion is None:
        values = data.values - likelihood.offset
        rest = replace(data, values=values, largest=float(np.nanmax(np.abs(values))))
        job = partial(model.fit, rest, lam, **options | {"offset": None})
    elif getattr(model, "ar1", 0):
        raise ValueError("ar1 cannot be combined with family or dispersion")
    elif sum(value is not None for value in (lam, options["df"], options.get("cutoff"))) > 1:
        raise ValueError(f"give only one of lam{', cutoff' * ('cutoff' in options)} and df")
    else:
        name = model._read_criterion(options["criterion"] or "reml")
        job = partial(fit_working, model, likelihood, data, lam, name, options)
    try:
        fit = job()
        return presented(fit.solve.require(fit))
    except ConvergenceError as error:
        error.result = presented(error.result) if isinstance(error.result, Fit) else None
        raise
