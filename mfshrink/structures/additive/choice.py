"""The lams of an additive model that minimise REML."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.fitting import reml
from mfshrink.fitting.reml import Optimum
from mfshrink.linalg.limits import ROUNDING
from mfshrink.probing.loop import MIN_PROBES
from mfshrink.structures.additive.score import Scorer, joint_score
from mfshrink.structures.additive.starts import MOST_PROBES, Scouts, least_share
from mfshrink.structures.additive.system import System

# Probes may move a log lam by this share of its standard error, or by this much if that is more.
_PROBE_SHARE, _PROBE_ERROR = 0.15, 0.01
_NOISELESS = 0.01  # of the RSS that the noise variance calls for
_CLEAR = 100  # times the lams at their limit, so that the ratios can move
_CROWDED = 0.1  # curves' lams to a row, from which they can fit the noise
_BY_CHANCE = 3.0  # in the criterion: the most that each is then taken to gain by that
_LEAST_LEFT = 0.02  # the noise's share of the degrees of freedom, for rough solves to tell GCV
_LEAST_GAIN, _STRIDE, _MOST_STRIDES = 0.02, 2.0, 30  # in log GCV, and of the lams that look for it


def repeats_noise(system: System) -> Array:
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


def _descend(scorers: Sequence[Scorer], is_free: Array, typical: Array, start: Array) -> Optimum:
    is_exact, least = scorers[0].response.system.route.is_exact, least_share(scorers[0], typical)
    tolerance = reml.EXACT_TOLERANCE if is_exact else reml.PROBED_TOLERANCE
    score_at = partial(joint_score, scorers)
    return reml.minimise(
        score_at, typical, start=start, is_free=is_free, tolerance=tolerance, least=least
    )


def _without_noise(
    scorers: Sequence[Scorer], is_free: Array, typical: Array, start: Array
) -> Optimum:
    """A descent in the ratios of the lams, for data that the terms fit exactly with rows to spare.

    Those drive every lam to its limit. The likelihood within the columns' span leaves them out.
    """
    dfs = [scorer(start).df for scorer in scorers]
    for scorer, df in zip(scorers, dfs, strict=True):
        scorer.rank = max(df.sum() / len(scorer.response.total), 1)
    is_held = np.arange(len(start)) == np.argmax(sum(dfs))
    found = _descend(scorers, is_free & ~is_held, typical, start)
    return replace(found, is_free=is_free, at_boundary=found.at_boundary | is_held)


def _raised(scorers: Sequence[Scorer], found: Optimum) -> Optimum | None:
    """All the lams raised together to GCV's first minimum, if that is clearly lower.

    REML gives all of a matrix's directions one variance. Where the long ones hold more signal than
    that, as with topics or pathways, it rises to suit them, and the short ones then fit the noise.
    """
    design, score = scorers[0].response.system.design, found.score
    margin = max(_LEAST_GAIN, 0.5 / np.sqrt(scorers[0].left_over))
    pairs = zip(design.blocks, design.block_lams, strict=True)
    df = sum(score.df[own].sum() for b, own in pairs if b.rotation is None and not b.is_orthogonal)
    if not found.has_free_scale or 2 * df < margin * score.left_over:  # it could gain no more
        return None
    scorers, times = [replace(scorer) for scorer in scorers], 1.0
    falling: list[tuple[float, float, reml.Score]] = []
    for _ in range(_MOST_STRIDES):
        if (left := 1 - score.df.sum() / score.left_over) > _LEAST_LEFT:
            rss = np.hstack([scorer.rss for scorer in scorers])
            value = np.log(rss / left**2 + 1e-300).mean()
            if falling and value >= falling[-1][0]:
                break
            falling.append((value, times, score))
        times *= _STRIDE * max(1, _LEAST_LEFT / max(left, 1e-4))
        score = joint_score(scorers, times * found.tried)
    if not falling or falling[0][0] - falling[-1][0] < margin:
        return None
    _, times, score = falling[-1]
    changes: Any = {"lams": times * found.lams, "tried": times * found.tried, "score": score}
    return replace(found, at_boundary=np.isinf(found.lams), is_raised=True, **changes)


def _restrained(scorers: Sequence[Scorer], found: Optimum) -> Optimum | None:
    """The lams with a row set aside for each curve's, if those have left the noise too few.

    REML counts a lam as free. With ten of them on thirty rows, some choice fits any y closely. A
    close fit stands if it gains more than so many free parameters would by chance.
    """
    system, score, left = scorers[0].response.system, found.score, scorers[0].left_over
    count = sum(found.is_free[term.lams].sum() for term in system.design.curves)
    is_crowded = count > max(2, _CROWDED * left) and score.df.sum() > score.left_over / 2
    if not (is_crowded and found.has_free_scale and system.route.is_exact):
        return None
    charged = [replace(own, rank=max(own.left_over - count, own.left_over / 2)) for own in scorers]
    start = np.where(found.is_free, system.typical, found.lams)
    other = _descend(charged, found.is_free, system.typical, start)
    plain = joint_score(list(map(replace, scorers)), other.tried)
    loss = cast(float, plain.value) - cast(float, score.value)
    return replace(other, is_restrained=True) if loss < _BY_CHANCE * count else None


def choose_lams(
    scorers: Sequence[Scorer], given: Array, start: Array | None = None, may_raise: bool = False
) -> Optimum:
    """The lams, shared by all these responses, that minimise REML. NaN marks those to choose.

    Without a `start`, several are tried. Probes are added until they move no lam by more than a
    small part of its standard error. With `may_raise`, a fit to the noise is overruled.
    """
    system, settings = scorers[0].response.system, scorers[0].settings
    if scorers[0].noise_var is None:
        given = np.where(np.isnan(given) & repeats_noise(system), np.inf, given)
    is_free, typical, is_cut_short = np.isnan(given), system.typical, False
    if start is not None:  # another start may have led it far under the typical lam
        is_far = start < _CLEAR * least_share(scorers[0], typical) * typical
        typical = np.where(is_far, np.minimum(typical, system.halving.least), typical)
    descend = partial(_descend, scorers, is_free)
    found = descend(typical, start=np.where(is_free, typical if start is None else start, given))
    noise_found = found.score.noise_found  # at the scouts' far smaller lams, rounding is noise
    if start is None:
        scouts = Scouts(scorers, found)
        scouts.search()
        if scouts.best is not found:
            found = descend(typical := scouts.typical, start=scouts.best.tried)
        is_cut_short = scouts.is_cut_short
    if may_raise and (raised := _raised(scorers, found)):
        return raised
    if min(noise_found, found.score.noise_found) < _NOISELESS and found.has_free_scale:
        descend, typical = partial(_without_noise, scorers, is_free), system.typical
        depth = np.clip(np.max(least_share(scorers[0], typical) * typical / found.tried), 1, 1e3)
        found = descend(typical, start=found.tried * np.where(is_free, _CLEAR * depth, 1))
    elif may_raise and (restrained := _restrained(scorers, found)):
        return restrained
    while (used := scorers[0].n_probes) < (most := min(MOST_PROBES, settings.probing.max_probes)):
        information = found.score.information.diagonal()
        allowed = np.maximum(2 * _PROBE_SHARE**2 * information, (_PROBE_ERROR * information) ** 2)
        errors = quotient(found.score.df_variance, allowed)
        if (excess := np.max(errors, where=is_free & ~found.at_boundary, initial=0)) <= 1.5:
            break
        for scorer in scorers:
            scorer.n_probes = min(most, MIN_PROBES * int(np.ceil(used * excess / MIN_PROBES)))
        found = descend(typical, start=found.tried)
    return replace(found, is_cut_short=is_cut_short)
