"""Choosing several lams at once, by restricted maximum likelihood.

With S the sum of ``S_j = lam_j P_j``, H = X'WX + S and D the penalised RSS, the criterion is
``V = (n - nullity) log D + log det H - log det+ S``. Its derivative in ``log lam_j`` is
``b'S_j b / noise - (tr(S^- S_j) - tr(H^-1 S_j))``, and the average information (Gilmour, Thompson
and Cullis 1995) stands in for its Hessian. A model supplies those as a `Score`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mfshrink._types import Array
from mfshrink.errors import ConvergenceError

EXACT_TOLERANCE, PROBED_TOLERANCE = 1e-3, 2e-2  # on a last step in log lam, which is still taken
_MAX_ROUNDS = 200
_FIRST_RADIUS, _MOST_RADIUS = np.log(30.0), np.log(1e6)
LEAST_LAM = 1e-8  # over the typical lam: the fit interpolates to as many digits
_NO_DF, _LEAST_DF = 1e-4, 1e-6  # a penalty's df counts as none; and is never driven lower
_SPENT_DF = 0.2  # below it V is all but linear in the variance, so any step towards 0 is trusted
_SURE_DF = 10  # from which a variance is known well enough to measure the others against
_NO_NOISE = 1e-4  # of the degrees of freedom
_NOISE_KEPT = 0.1  # the least share of the noise variance that one step leaves
_FREE_TURNS = 3  # of a lam's direction; each further one halves its longest step
_SECANT_REACH, _SECANT_PAIRS = 0.7, 3


@dataclass(frozen=True)
class Score:
    """The derivatives of V at some lams. Those of independent responses add.

    Attributes
    ----------
    df
        ``tr(S^- S_j) - tr(H^-1 S_j)``: the degrees of freedom that each penalty governs.
    penalty
        ``b'S_j b`` over the noise variance. It equals `df` at an optimum.
    information
        ``w_j' R w_k`` over the noise variance, where ``w_j = X S^- S_j b`` and R is the residual
        operator ``W (I - A)``; less ``penalty_j penalty_k / (n - nullity)`` if the noise variance
        is estimated. Any positive semidefinite approximation to the Hessian will do.
    value
        V itself, up to a constant, if it is known exactly. Steps that raise it are then halved.
    df_variance
        The sampling variance of `df`, if probes measured it.
    left_over
        ``n - nullity``, summed over responses, if steps should allow for the noise variance.
    is_precise
        Whether the information is exact, so that the noise's own can be had by subtraction.
    """

    df: Array
    penalty: Array
    information: Array
    value: float | None = None
    df_variance: Array | float = 0.0
    left_over: float = np.inf
    is_precise: bool = False

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.df + other.df,
            self.penalty + other.penalty,
            self.information + other.information,
            None if self.value is None or other.value is None else self.value + other.value,
            (np.sqrt(self.df_variance) + np.sqrt(other.df_variance)) ** 2,  # shared probes
            self.left_over + other.left_over,
            self.is_precise and other.is_precise,
        )

    @property
    def gradient(self) -> Array:
        return self.penalty - self.df

    @property
    def interpolates(self) -> bool:
        """Whether the noise has so small a share that lower lams would change nothing."""
        return bool(self.df.sum() > (1 - _NO_NOISE) * self.left_over)

    @property
    def noise_found(self) -> float:
        """The RSS over what the noise variance calls for: 1 at an optimum within the limits."""
        if self.interpolates or self.left_over == np.inf:
            return 1.0
        return (self.left_over - self.penalty.sum()) / (self.left_over - self.df.sum())

    @property
    def damping(self) -> float:
        """Keeps still the difference between identical terms, against probes or rounding."""
        return 1e-2 if np.any(self.df_variance) else 1e-7

    @property
    def filter_factors(self) -> Array:
        """For each penalty, the typical filter factor of the directions that hold its signal."""
        ratio = self.information.diagonal() / np.maximum(self.penalty, 1e-300)
        return np.where(self.penalty > 0, ratio.clip(1e-14, 1), 0.5)


@dataclass(frozen=True)
class Optimum:
    """The best lams.

    Attributes
    ----------
    lams
        Infinite for a penalty that governs no signal.
    tried
        The last lams tried, with a large number for infinity: a `start` for a like problem.
    is_free, at_boundary
        Whether each was chosen, and whether it ended at a limit.
    score
        The derivatives there.
    rounds
        The number of scores that it took.
    is_raised
        Whether REML chose only their ratios, and another criterion their scale.
    is_restrained
        Whether the likelihood counted a row less for each curve's lam.
    is_cut_short
        Whether a descent from another start might have gone lower, but for the least lams.
    """

    lams: Array
    tried: Array
    is_free: Array
    at_boundary: Array
    score: Score
    rounds: int
    is_raised: bool = False
    is_restrained: bool = False
    is_cut_short: bool = False

    @property
    def is_least(self) -> Array:
        """Whether each ended at its lower limit."""
        return self.at_boundary & np.isfinite(self.lams)

    @property
    def has_free_scale(self) -> bool:
        """Whether every lam that counts was chosen by REML."""
        is_overruled = self.is_raised or self.is_restrained
        return bool((self.is_free | np.isinf(self.lams)).all()) and not is_overruled

    @property
    def covariance(self) -> Array:
        """Of the log lams, from the information. Those at a limit leave the others' alone."""
        inner = self.is_free & ~self.at_boundary
        information = self.score.information * (
            np.outer(inner, inner) | np.eye(len(inner), dtype=bool)
        )
        scaled, scale = _equilibrated(information, self.score.damping)
        return (
            2
            * np.linalg.inv(scaled)
            / np.outer(scale, scale)
            * np.outer(self.is_free, self.is_free)
        )

    @property
    def probe_variance(self) -> Array:
        """Of the log lams, from the sampling error of the probes."""
        return (self.covariance / 2) ** 2 @ (self.score.df_variance * np.ones(len(self.lams)))


def minimise(
    score_at: Callable[[Array], Score],
    typical: Array,
    *,
    start: Array | None = None,
    is_free: Array | None = None,
    tolerance: float = EXACT_TOLERANCE,
    least: Array | float = LEAST_LAM,
) -> Optimum:
    """Minimise V by Newton's method in a trust region, from `start` or else from `typical`.

    At its `typical` lam a penalty should about halve the directions that it governs. Lams that are
    not free keep their `start`, which may be 0 or infinite. The others stay above `least` times
    the typical.
    """
    lams = np.array(typical if start is None else start, float)
    free = np.ones(len(lams), bool) if is_free is None else is_free
    radius, last_step = np.full(len(lams), _FIRST_RADIUS), np.zeros(len(lams))
    pairs: list[tuple[Array, Array]] = []
    score, rounds, turns = score_at(lams), 1, np.zeros(len(lams))
    while rounds < _MAX_ROUNDS:
        with np.errstate(divide="ignore"):
            height = np.log(np.where(free, lams, typical) / typical)
        # A penalty's df falls no faster than 1 / lam, nor than lam where another takes over.
        room = np.log(np.where(score.df > _NO_DF, score.df, _LEAST_DF) / _LEAST_DF)
        top = np.maximum(-height, 0) + room
        bottom = np.minimum(np.maximum(height, 0) + room, height - np.log(least)).clip(0)
        if score.interpolates:  # only the ratios are left to find
            bottom[np.argmax(score.df * free)] = 0
        reach = np.where(
            (score.df < _SPENT_DF) & (turns < _FREE_TURNS), top, np.minimum(radius, top)
        )
        lower, upper = -np.minimum(radius, bottom) * free, reach * free
        step = _step_beside_noise(score, pairs, lower, upper).clip(-bottom * free, top * free)
        if not score.gradient @ step < 0:
            step = _newton_step(score, pairs, lower, upper)
        is_long = np.abs(step) > 0.999 * radius
        errors = np.sqrt(2 / np.maximum(score.information.diagonal(), 1e-300)).clip(1, 10)
        is_flat = score.gradient @ np.expm1(-step) < (5 * tolerance) ** 2
        if (np.abs(step) <= tolerance * errors).all() or (is_flat and np.abs(step).max() < 1):
            break
        trial, rounds = score_at(lams * np.exp(step)), rounds + 1
        while _is_worse(trial, score, step) and np.abs(step).max() > tolerance:
            radius, is_long = np.minimum(radius, np.abs(step).max() / 2), free & False
            # A step that sets off downhill in the variances may do so uphill in their logs.
            step = step / 3 if score.gradient @ step < 0 else -np.log1p(np.expm1(-step) / 3)
            trial, rounds = score_at(lams * np.exp(step)), rounds + 1
        if _is_worse(trial, score, step):
            break
        is_near = np.abs(step).max() < _SECANT_REACH
        pair = step, trial.gradient - score.gradient
        pairs = [*pairs[1 - _SECANT_PAIRS :], pair] if is_near else []
        is_back = step * last_step < -0.5 * last_step**2
        radius = np.where(is_long & ~is_back, np.minimum(2 * radius, _MOST_RADIUS), radius)
        radius = np.where(is_back, np.maximum(np.abs(step) / 2, radius / 4), radius)
        # Where V is flat, noise in its gradient could swing a lam to and fro for ever.
        turns += (step * last_step < 0) & (is_long | (np.abs(step) > 1))
        radius = np.minimum(radius, _MOST_RADIUS / 2 ** (turns - _FREE_TURNS))
        lams, score, last_step = lams * np.exp(step), trial, step
    else:
        raise ConvergenceError(f"REML did not settle in {rounds} rounds: fix some of the lams")
    is_infinite = free & (top == 0) & (step >= 0)
    at_boundary = is_infinite | (free & (bottom < tolerance) & (step <= 0))
    best = np.where(is_infinite, np.inf, lams * np.exp(step))
    return Optimum(best, lams, free, at_boundary, score, rounds)


def rise(score_at: Callable[[Array, Array], Score], first: Optimum, second: Optimum) -> Array:
    """V at the second less V at the first, and the standard error of that.

    If V is not known, it is the integral of its gradient, along which the same probes err alike.
    `score_at` is given the way in log lam too, and its `df_variance` is that of ``df @ way``.
    """
    if first.score.value is not None and second.score.value is not None:
        return np.array([second.score.value - first.score.value, 0])
    way = np.log(
        np.divide(second.tried, first.tried, out=np.ones(len(first.lams)), where=first.is_free)
    )
    nodes, weights = np.polynomial.legendre.leggauss(2 + int(np.abs(way).max() / 2))
    scores = (score_at(first.tried * np.exp(way * (1 + t) / 2), way) for t in nodes)
    slopes = [(own.gradient @ way, np.sqrt(own.df_variance)) for own in scores]
    return weights @ slopes / 2


def _is_worse(trial: Score, score: Score, step: Array) -> bool:
    if trial.value is None or score.value is None:  # then only a far overshoot can be told
        return bool(trial.gradient @ step > 1 + 3 * abs(score.gradient @ step))
    return not trial.value <= score.value + 1e-7 + 1e-12 * abs(score.value)


def _with_secants(information: Array, pairs: list[tuple[Array, Array]]) -> Array:
    """BFGS updates: where a term has few df, the information is only roughly the Hessian."""
    for step, change in pairs:
        image = information @ step
        if (curvature := step @ image) > 0 and 0.1 < step @ change / curvature < 10:
            gained = np.outer(change, change) / (step @ change)
            information = information - np.outer(image, image) / curvature + gained
    return information


def _equilibrated(information: Array, damping: float) -> tuple[Array, Array]:
    """The matrix with a unit diagonal, made definite; and the scale that was taken out."""
    scale = np.sqrt(np.maximum(information.diagonal(), 1e-100))
    scaled = (information / np.outer(scale, scale)).clip(-1, 1)
    np.fill_diagonal(scaled, 1)
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    return vectors * (np.abs(values) + damping) @ vectors.T, scale


def _step_beside_noise(
    score: Score, pairs: list[tuple[Array, Array]], lower: Array, upper: Array
) -> Array:
    """Newton's step with the noise as one more variance, if a term has more df; or else 0.

    The lams measure each variance against the noise. Near interpolation its fall or rise is then a
    valley along them all, too flat to follow. So that term and the noise change places.
    """
    j, df, left = np.argmax(score.df), score.df, score.left_over - score.df.sum()
    is_known = score.is_precise and not score.interpolates  # or rounding hides the noise's part
    if not is_known or df[j] < max(left, _SURE_DF) or ((lower == upper) & (df > _NO_DF)).any():
        return np.zeros(len(df))
    swap, own = np.eye(len(df)), np.arange(len(df)) == j
    swap[:, j] = -1  # this is its own inverse
    swapped = replace(
        score,
        df=df @ swap + score.left_over * own,
        penalty=(score.penalty @ swap + score.left_over * own).clip(0),
        information=swap.T @ score.information @ swap,
    )
    pairs = [(swap @ step, change @ swap) for step, change in pairs]
    ends = np.where(own, -upper, lower), np.where(own, -lower, upper)
    return swap @ _newton_step(swapped, pairs, *ends)


def _newton_step(
    score: Score, pairs: list[tuple[Array, Array]], lower: Array, upper: Array
) -> Array:
    """The step in log lam, within bounds.

    It is Fisher scoring in the variances, 1 / lam. That is exact for a balanced factor, reaches a
    zero variance at once, and follows the straight ridge that overlapping terms make. The expected
    information is the average one with each term's `penalty` replaced by its expectation, `df`.
    """
    sizes = np.sqrt(score.filter_factors * np.maximum(score.df, 1e-6 * _LEAST_DF))
    expected = _equilibrated(score.information, 0.0)[0] * np.outer(sizes, sizes)
    scaled, scale = _equilibrated(_with_secants(expected, pairs), score.damping)
    low, high = scale * np.expm1(-upper), scale * np.expm1(-lower)
    slope, shares = -score.gradient / scale, score.penalty / score.left_over / scale
    growth = _box_minimum(scaled, slope, low, high)
    if shares @ growth > 1 and score.df.sum() > score.left_over / 2:
        # The terms would take more than all the noise. That common growth dilutes the changes in
        # their ratios, so hold the noise at a part of itself, and divide by that part.
        stiff = 1e4 * shares / (shares @ shares)
        matrix, pull = scaled + np.outer(stiff, shares), slope - (1 - _NOISE_KEPT) * stiff
        sizes = np.sqrt(matrix.diagonal())
        ends = _NOISE_KEPT * low * sizes, _NOISE_KEPT * high * sizes
        held = _box_minimum(matrix / np.outer(sizes, sizes), pull / sizes, *ends) / sizes
        growth = held / _NOISE_KEPT if slope @ held < _NOISE_KEPT**2 * (slope @ growth) else growth
    growth /= scale
    return -np.log1p(growth).clip(-upper, -lower)


def _box_minimum(matrix: Array, gradient: Array, low: Array, high: Array) -> Array:
    """Minimise ``g'x + x'Ax / 2`` in a box, by primal-dual active sets. A has a unit diagonal."""
    best = x = (-gradient).clip(low, high)
    best = best / max(1.0, best @ matrix @ best / max(-gradient @ best, 1e-300))
    held = low == high
    for _ in range(20):
        x = x * held
        x[~held] = np.linalg.solve(matrix[np.ix_(~held, ~held)], -(gradient + matrix @ x)[~held])
        aim = x - (gradient + matrix @ x) * held
        x, before, held = aim.clip(low, high), held, (aim <= low) | (aim >= high)
        best = min(best, x, key=lambda v: (gradient + matrix @ v / 2) @ v)
        if (held == before).all():
            break
    return best
