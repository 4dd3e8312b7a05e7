"""The proposals of lam for a model with one penalty, from its working problems."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import column_totals
from mfshrink._checks import check_number
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms
from mfshrink.engines.profile import ExactProfile
from mfshrink.errors import ConvergenceError
from mfshrink.fitting import laplace
from mfshrink.fitting.irls import Linearised
from mfshrink.fitting.laplace import Found
from mfshrink.fitting.likelihood import Point
from mfshrink.fitting.minimise import minimise
from mfshrink.fitting.one_penalty import OnePenalty
from mfshrink.fitting.rescue import patience
from mfshrink.fitting.scoring import scoring_step
from mfshrink.fitting.search import Choice, by_criterion, by_df
from mfshrink.linalg.effort import at_most

_DEEPER = 1e-8
_LEAST_DIP, _SPENT = 0.1, 1e-3  # in the criterion: a minimum, and what counts as its limit
_UNDERSTATED = 0.5  # the share of the log det that a close fit may save, as its weights fade


def _proposal(choice: Choice, local: Linearised, tolerance: float | None = None) -> Any:
    assert choice.profile is not None
    span, problem = choice.profile.span(), local.problem
    lams = np.clip(choice.lam, span.low, span.high)
    side = choice.at_boundary * np.where(choice.lam > span.low, 1, -1)
    if tolerance is None or not problem.exact:
        tolerance = laplace.EXACT_TOLERANCE if problem.exact else laplace.PROBED_TOLERANCE
    local = replace(local, problem=problem.after(choice.profile))
    return laplace.Proposal(lams[None], side[None], span.above, tolerance, local)


def _start(lams: Array, local: Linearised) -> laplace.Proposal:
    return laplace.Proposal(lams, np.zeros(lams.shape), np.inf, laplace.PROBED_TOLERANCE, local)


def scanned(
    local: Linearised,
    scores: Callable[[Terms], Array],
    per_target: bool,
    least: float = 0.0,
    window: tuple[Any, Any] = (-np.inf, np.inf),
) -> laplace.Proposal:
    """The lowest score of an exact problem, for lams from the `least` with logs in a `window`."""
    profile = local.problem.profile(NEEDS["reml"])
    span = profile.span()
    if least:
        profile = ExactProfile(span := replace(span, low=least), profile.terms)

    def objective(points: Array) -> Array:
        values = scores(profile.terms(np.exp(points), NEEDS["reml"]))
        values = values if per_target else values.sum(axis=1, keepdims=True)
        return np.where((points < window[0]) | (points > window[1]), np.inf, values)

    found = minimise(objective, np.log(span.low), np.log(span.high), span.step * np.log(10))
    return _proposal(Choice.of(found, profile), local)


def _first_proposal(
    working: OnePenalty, per_target: bool, is_thorough: bool, local: Linearised, point: Point
) -> laplace.Proposal:
    """The best of all lams for a first point; unless `is_thorough`, only if that is cheap."""
    problem = local.problem
    left = np.maximum(problem.n_observed - problem.n_unit, 1)
    least, most = working.likelihood.dispersion_range(point.predictor)

    def scores(terms: Terms) -> Array:
        noise = np.clip(terms.penalised_rss / left, np.maximum(least, 1e-300), most)
        return terms.penalised_rss / noise + left * np.log(noise) + terms.log_det

    floor = 0.0
    if problem.exact:
        found = scanned(local, scores, per_target)
        if not working.is_design:
            return found
    else:
        typical = float(np.median([pencil.typical_lam for pencil in working.pencils(problem)]))
        # For a design, the solves that rule out the small lams would double the time of the fit.
        floor = typical if working.is_design and not is_thorough else 0.0
        try:
            with at_most(patience(problem)):
                found = _proposal(by_criterion(problem, "reml", per_target, scores, floor), local)
        except ConvergenceError:
            if working.is_design:  # its spectrum can have gaps, and so its criterion many minima
                raise
            return _start(np.full((1, problem.data.n_targets if per_target else 1), typical), local)
    span = (profile := found.local.problem.profile(NEEDS["reml"])).span()
    grid = 10 ** np.arange(np.log10(span.high), np.log10(span.low), -span.step)[::-1, None]
    terms = profile.terms(grid, NEEDS["reml"])
    working.curve = grid, scores(terms), terms.log_det
    if problem.exact:
        return found
    # Rounding can defeat an iteration at the generous top of its range.
    top = grid[np.argmax((terms.log_det - terms.log_det[-1]).max(axis=1) < _SPENT)]
    is_floored = (found.side < 0) & (floor > 0)
    lams = np.where(is_floored, floor, np.where(found.side > 0, top, found.lams))
    return replace(found, lams=lams, side=found.side * ~is_floored)


def _by_laplace(
    working: OnePenalty,
    per_target: bool,
    is_thorough: bool,
    local: Linearised,
    point: Point,
    lams: Array | None,
) -> laplace.Proposal:
    """A scan where every lam is cheap, and otherwise one step of Fisher scoring."""
    if lams is None:
        return _first_proposal(working, per_target, is_thorough, local, point)
    problem, slopes = local.problem, working.slopes(local, point, lams)
    working.latest = problem, point, lams
    working.df = df = slopes.df + slopes.n_unit
    noise = working.likelihood.dispersion_at(point.predictor, slopes.rss, df)
    noise = noise * working.likelihood.caution(column_totals(None, local.weights))
    working.noise = noise = np.where(noise > 0, noise, np.inf)  # an exact fit is so at every lam
    on_fit, on_size = laplace.drift_factors(slopes.drift, slopes.penalty / noise, slopes.df)
    # An unlikely event has a vast working residual, but no fit can gain more than the deviance.
    floor = (
        slopes.rss - working.likelihood.deviance(to_host(point.predictor)) if problem.exact else 0
    )

    def scores(terms: Terms) -> Array:
        return on_fit / noise * np.maximum(terms.penalised_rss, floor) + on_size * terms.log_det

    def proposed() -> laplace.Proposal:
        if problem.exact:
            return working.region(partial(scanned, local, scores, per_target, working.least), lams)
        lows, highs = np.array([pencil.lam_range for pencil in working.pencils(problem)]).T
        ends = working.least or lows.max(), highs.min()
        found, side = scoring_step(lams[0], slopes, on_fit / noise, on_size, ends)
        return laplace.Proposal(found[None], side[None], np.inf, laplace.PROBED_TOLERANCE, local)

    proposal = proposed()
    is_at_end = (proposal.side < 0).any() and not working.least
    if not (is_at_end and np.all(working.likelihood.dispersion_range(point.predictor)[0])):
        return proposal
    # For least squares the end stands for 0. With sure noise there is a minimum beyond it.
    working.least = _DEEPER * proposal.lams.min()
    return proposed()


def _by_rule(working: OnePenalty, name: str, options: dict[str, Any]) -> laplace.Proposer:
    """Any rule but Laplace's is applied to each working problem as it stands."""
    if (cutoff := options.get("cutoff")) is not None:

        def by_cutoff(local: Linearised, *_: Any) -> laplace.Proposal:
            own = np.hstack([model._lam_from(None, cutoff, {}) for model in working.models])
            lams = own * np.ones((1, local.weights.shape[1]))
            return laplace.Proposal(lams, np.zeros(lams.shape), np.inf, laplace.DF_TOLERANCE, local)

        return by_cutoff
    if options["df"] is not None:
        df = check_number(options["df"], "df", 0)
        return lambda local, *_: _proposal(by_df(local.problem, df), local, laplace.DF_TOLERANCE)
    search = partial(by_criterion, criterion=name, per_target=options["per_target"])
    return lambda local, *_: _proposal(search(local.problem), local)


def _past_ridge(values: Array, is_open: Array) -> Array:
    """Whether each value lies under one at a higher lam, among those that are open."""
    ridges = np.maximum.accumulate(np.where(is_open, values, -np.inf)[::-1])[::-1]
    return values < ridges - _LEAST_DIP


def _in_next_valley(values: Array, is_open: Array) -> Array:
    """The same, but only once the values have risen on the way down."""
    return _past_ridge(values, np.maximum.accumulate(_past_ridge(-values, is_open)[::-1])[::-1])


def _or_other_dip(working: OnePenalty, propose: laplace.Proposer, found: Found) -> Found:
    """The better of a minimum and another dip of the first scan.

    That is one at a lower lam, whose gain a working problem understates; or the lowest, if a later
    working problem has led the search far down from it.
    """
    assert working.curve is not None
    (grid, scores, log_dets), first, noise = working.curve, working.latest, working.noise

    def pooled(values: Array) -> Array:
        return values if found[0].size > 1 else values.sum(axis=1, keepdims=True)

    values, hopes = pooled(scores), pooled(scores - _UNDERSTATED * log_dets)
    is_below = grid < found[0]
    is_left = _in_next_valley(values[::-1], ~is_below[::-1])[::-1] & (values == values.min(axis=0))
    values = np.where(_past_ridge(values, is_below) | is_left, values, np.inf)
    # A mere shoulder may hide a dip too, which shows once size has a lower price.
    is_hidden = _in_next_valley(hopes, is_below) & np.isinf(values).all(axis=0)
    values = np.where(is_hidden, hopes, values)
    if not (has_dip := values.min(axis=0) < np.inf).any():
        return found
    dips = np.where(has_dip, grid[values.argmin(axis=0), 0], first[2])

    def from_dips(local: Linearised, point: Point, lams: Array | None) -> laplace.Proposal:
        return _start(dips, local) if lams is None else propose(local, point, lams)

    working.region = laplace.TrustRegion(laplace.NEAREST)
    with suppress(ConvergenceError):
        lams, ends, _ = laplace.choose(working, from_dips, found[2])
        criterion = partial(working.criterion, np.maximum(noise, working.noise))
        wins = pooled(criterion(*working.latest) - criterion(*first)) < 0
        return np.where(wins, lams, found[0]), np.where(wins, ends, found[1]), found[2]
    return found


def chosen(working: OnePenalty, name: str, options: dict[str, Any]) -> Found:
    """As `laplace.choose`, by the criterion of this name or the rule that the options give."""
    if name != "reml" or options["df"] is not None or options.get("cutoff") is not None:
        return laplace.choose(working, _by_rule(working, name, options))
    propose = partial(_by_laplace, working, options["per_target"])
    found = laplace.choose(working, partial(propose, False))
    if not working.is_design:
        return found
    if working.may_hide_signal():
        found = laplace.choose(working, partial(propose, True))
    return _or_other_dip(working, partial(propose, False), found)
