"""Fitting a model with several penalties to a response of another family."""

from functools import partial
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.fitting import laplace
from mfshrink.fitting.irls import Linearised, converge_by_groups
from mfshrink.fitting.likelihood import Likelihood
from mfshrink.fitting.rescue import rescued
from mfshrink.models.additive_fit import AdditiveFit
from mfshrink.models.family_fit import FamilyFit
from mfshrink.models.generalised import at_convergence, fit_generalised, read_settings
from mfshrink.models.grouped import GroupedFit
from mfshrink.structures.additive.reweighting import AdditiveWorking


class AdditiveFamilyFit(FamilyFit, AdditiveFit):
    """Its terms are on the scale of the link."""


class GroupedFamilyFit(FamilyFit, GroupedFit):
    """Its terms are on the scale of the link."""


def _with_df(model: Any, df: float, local: Linearised, *_: Any) -> laplace.Proposal:
    lams = model._asked(local.problem, None, df)
    tolerance = laplace.DF_TOLERANCE if local.problem.exact else laplace.PROBED_TOLERANCE
    return laplace.Proposal(lams, np.zeros(lams.shape), np.inf, tolerance, local)


def _fit_working(
    model: Any, likelihood: Likelihood, data: Data, lam: Any, name: str, options: dict[str, Any]
) -> AdditiveFit:
    job = partial(_fit_by, model, likelihood, data, lam, name, options)
    return rescued(job, read_settings(options))


def _fit_by(
    model: Any,
    likelihood: Likelihood,
    data: Data,
    lam: Any,
    name: str,
    options: dict[str, Any],
    settings: Settings,
) -> AdditiveFit:
    working, point = AdditiveWorking(model._description, likelihood, settings), None
    lams: Array = model._given_lams(lam, data.layout)
    if per_target := options["per_target"] or lams.shape[1] > 1:
        lams = np.broadcast_to(lams, (len(lams), data.n_targets))
    if options["df"] is not None:
        lams, _, point = laplace.choose(working, partial(_with_df, model, options["df"]))
    elif np.isnan(lams).any():
        model._require_reml(name)
        search = working.in_fixed_order()
        found, _, point = laplace.choose(search, partial(search.proposal, lams))
        lams, point = np.where(np.isnan(lams), found, lams), point if search is working else None
    solution = converge_by_groups(working, lams, point)
    problem = working.bind(at_convergence(working, data, solution)[0], settings)
    fit = model._fit_type(model, working.at(problem, lams), name, per_target)
    fit.solve = solution.report
    return fit.solve.require(fit)


def fit_several(model: Any, data: Data, lam: Any, options: dict[str, Any]) -> Any:
    """As `fit_generalised`, for a model with several penalties."""
    kind = GroupedFamilyFit if model._fit_type is GroupedFit else AdditiveFamilyFit
    return fit_generalised(model, data, lam, options, _fit_working, kind)
