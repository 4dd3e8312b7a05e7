"""Exact REML for the amounts of a seasonal model's patterns, on some stretches of its series."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.fitting.reml import Score, minimise
from mfshrink.structures.seasonal.sources import BEND, WALK, Sources
from mfshrink.structures.seasonal.states import States
from mfshrink.structures.seasonal.system import System
from mfshrink.structures.seasonal.whittle import Mixture

# A step of the score costs about as much as the square of the number of states, plus the first.
_STEP_COST, _SCORE_COST = 3000, 7e7
_FEWEST_STEPS, _MOST_PARTS = 2048, 8
MOST_SERIES = 16
_TOLERANCE = 0.05  # in a log variance: no fit tells such values apart
# Priors, in df. The first holds what is optional at 0 until the data ask for it. The second keeps
# the trend and each kind of noise from 0: bands must allow for what a short series cannot
# rule out.
_DOUBT, _CAUTION = 2.5, 0.4
_SHAPE_DOUBT = 1.0


@dataclass(frozen=True)
class Stretch:
    """Part of one series, which starts at step `start`."""

    start: int
    y: Array
    weights: Array


def steps_afforded(sources: Sources, mixture: Mixture) -> int:
    """The observations that one score may read."""
    n_states = States(sources, mixture.patterns.sum(axis=0) > 0).size
    return max(int(_SCORE_COST / (n_states**2 + _STEP_COST)), _FEWEST_STEPS)


def stretches_of(y: Array, weights: Array, steps: int) -> list[Stretch]:
    """About so many observations, spread over the rows and the times: whole series, if they fit."""
    size = np.count_nonzero(weights, axis=1).max()
    if size <= steps:
        count = min(steps // size, len(y), MOST_SERIES)
    else:
        count, size = _MOST_PARTS, steps // _MOST_PARTS
    found = []
    for place in (np.arange(count) + 0.5) / count:
        seen = np.flatnonzero(weights[row := int(place * len(y))])
        part = seen[int(place * max(len(seen) - size, 0)) :][:size]
        own = slice(part[0], part[-1] + 1)
        found.append(Stretch(own.start, y[row, own], weights[row, own]))
    return found


def some_rows(y: Array) -> range:
    """Those that stand for all the series."""
    return range(0, len(y), -(-len(y) // MOST_SERIES))


def deviances(
    sources: Sources, y: Array, weights: Array, variances: Array, growth: float, way: int = 1
) -> Array:
    """REML's criterion for a typical series; and for its first three quarters, and last half.

    Those count from its end if `way` is -1.
    """
    states, values = States(sources, variances > 0), []
    for row in some_rows(y):
        system, seen = System(states, variances, weights[row], growth), weights[row] > 0
        errors = system.innovations(y[row : row + 1] / system.scale)[0][0]
        squares = (errors**2 * system.precisions)[seen][::way] + 1e-300
        logs, count = np.log((system.precisions / system.scale**2)[seen][::way]), len(squares)
        parts = slice(count - count // 4), slice(count // 2, None)
        whole = system.log_det + (count - 2) * np.log(squares.sum())
        values.append([whole, *(np.sum(np.log(squares[p].mean()) - logs[p]) for p in parts)])
    return np.mean(values, axis=0)


class _Likelihood:
    """That of independent stretches. A lam is one over an amount, and the noise's is among them.

    Given a `usual` weight, the last pattern's noise is that of this weight at every point.
    """

    def __init__(self, sources: Sources, mixture: Mixture, growth: float, usual: float = 0) -> None:
        self._patterns, self._growth, self._usual = mixture.patterns, growth, usual
        self._white, self._is_even = mixture.white(), np.zeros(len(mixture.amounts), bool)
        if usual:
            self._white[-1], self._is_even[-1] = 1, True
        self._states = States(sources, mixture.patterns.sum(axis=0) > 0)
        self._covariances = [self._states.covariance(pattern) for pattern in mixture.patterns]

    def score(self, stretch: Stretch, amounts: Array) -> Score:
        patterns, seen, noise = self._patterns, stretch.weights > 0, amounts @ self._white
        spreads, shares = np.outer(self._white, quotient(1, stretch.weights)), amounts / noise
        spreads[self._is_even] = seen / (self._usual or 1)
        weights = quotient(1, shares @ spreads)
        system = System(self._states, shares @ patterns, weights, self._growth)
        middle = stretch.start + (len(stretch.y) - self._states.sources.length) / 2
        found = system.smooth(stretch.y[None] * np.exp(-self._growth * middle))
        duals = np.vstack([found.dual, system.line_duals])
        images = np.array([times(duals) for times in self._covariances])
        df = patterns @ system.source_traces() - np.einsum("jkt,kt->j", images[:, 1:], duals[1:])
        df += spreads @ (weights * (1 - system.leverages))
        working = shares[:, None] * (images[:, 0] + spreads * duals[0])
        penalty, errors = working @ duals[0], system.innovations(working)[0]
        information = errors * system.precisions @ errors.T
        value = system.log_det + np.log(stretch.weights[seen] / weights[seen]).sum()
        value += (system.n_observed - 2) * np.log(noise) + found.squares.sum() / noise
        return Score(shares * df, penalty / noise, information / noise, value)


def by_reml(
    sources: Sources,
    mixture: Mixture,
    errors: Array,
    is_free: Array,
    stretches: list[Stretch],
    growth: float,
    usual: float,
) -> Mixture:
    """With the best of the amounts that are free. Their standard errors are roughly `errors`.

    Weights that are more uneven than the noise would drive the noise to 0, and leave the sources
    to stand in for it. So a second noise, which is even, takes what they misplace.
    """
    weights, count = (
        np.concatenate([own.weights[own.weights > 0] for own in stretches]),
        len(errors),
    )
    usual = usual if np.ptp(weights) else 0
    if usual:
        mixture = mixture.extended(mixture.patterns[:1])
        mixture.amounts[-1] = 0
        errors, is_free = np.append(errors, errors[0] * usual), np.append(is_free, True)
    likelihood = _Likelihood(sources, mixture, growth, usual)
    basic = [BEND, WALK, *np.flatnonzero(sources.is_noise)]
    is_basic = np.append(True, mixture.patterns[1:, basic].any(axis=1))
    doubt = np.where(mixture.patterns[:, sources.shapes].any(axis=1), _SHAPE_DOUBT, 0.0)
    doubt[mixture.patterns[:, sources.drifts.start :].any(axis=1)] = _DOUBT
    doubt[mixture.patterns[:, sources.waves].any(axis=1)] = _DOUBT
    doubt[count:], is_basic[count:] = _DOUBT, False
    doubt, caution = doubt * (is_free & ~is_basic), _CAUTION * (is_free & is_basic)

    def score_at(lams: Array) -> Score:
        amounts = 1 / lams
        share = amounts / (amounts + errors)
        value = doubt @ np.log1p(amounts / errors) - caution @ np.log(np.where(caution, share, 1))
        pull = caution * (1 - share)
        prior = Score(doubt * share, pull, np.diag(pull * share), value)
        return reduce(add, (likelihood.score(stretch, amounts) for stretch in stretches), prior)

    typical = 1 / np.maximum(mixture.amounts, errors)
    with np.errstate(divide="ignore"):
        start = 1 / np.maximum(mixture.amounts, 0.3 * errors * is_free)
    best = minimise(score_at, typical, start=start, is_free=is_free, tolerance=_TOLERANCE)
    amounts = 1 / np.where(is_basic, best.tried, best.lams)
    amounts[0] += amounts[count:].sum()
    return Mixture(mixture.patterns[:count], amounts[:count])
