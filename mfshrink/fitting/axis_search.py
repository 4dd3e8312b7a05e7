"""The search for the ratios between the lams of a grid's axes.

Each ratio tried costs a search for lam, so a quadratic model of the score picks the few to try.
"""

from collections.abc import Callable

import numpy as np

from mfshrink._types import Array
from mfshrink.fitting.search import Choice

Factors = tuple[float, ...]

_MOST_RATIO = 1e8
_FIRST_STEP, _LAST_STEP = 100.0, 1.25  # as ratios


def _factors(log_ratios: Array) -> Factors:
    logs = np.concatenate([[0.0], log_ratios])
    return tuple(np.exp(logs - logs.max()).tolist())


def best_axis_factors(choose: Callable[[Factors, float | None], Choice], axes: int) -> Factors:
    """The factors, of which the largest is 1, whose best lam has the lowest score.

    `choose` finds that lam, given the factors and perhaps a guess at it.
    """
    from scipy.optimize import minimize  # slow to import, and few fits need it

    equal = (1.0,) * axes
    tried = {equal: choose(equal, None)}
    baseline = float(tried[equal].score[0])
    if baseline == 0 or not np.isfinite(baseline):
        return equal

    def guess(factors: Factors) -> float | None:
        """The geometric mean of the axes' best lams changes little with their ratios."""
        known, choice = min(tried.items(), key=lambda item: item[1].score[0])
        scale = np.exp(np.log(np.divide(known, factors)).mean())
        return None if choice.at_boundary[0] else float(choice.lam[0] * scale)

    def change(log_ratios: Array) -> float:
        if (factors := _factors(log_ratios)) not in tried:
            tried[factors] = choose(factors, guess(factors))
        return float(tried[factors].score[0] - baseline) / abs(baseline)

    found = minimize(
        change,
        np.zeros(axes - 1),
        method="COBYQA",
        bounds=[(-np.log(_MOST_RATIO), np.log(_MOST_RATIO))] * (axes - 1),
        options={"initial_tr_radius": np.log(_FIRST_STEP), "final_tr_radius": np.log(_LAST_STEP)},
    )
    best = _factors(found.x)
    # A lam of 0 or infinity on every axis could not tell the ratios.
    return equal if tried[best].at_boundary[0] else best
