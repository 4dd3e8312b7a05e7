"""A smooth filter as a weighted sum of ridge filters.

Whatever is linear in the smoother and exact for a model at every lam, such as df, leverages and
variances, is then known for the filter too, with no probes.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import expit

from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.linalg.limits import ROUNDING

_TERMS = 16


@dataclass(frozen=True)
class Mixture:
    """The weights of the ridge filters at ``ratios * lam``. They sum to 1.

    At a ridge share q, the sum is within ``error * q * (1 - q)`` of the filter.
    """

    ratios: Array
    weights: Array
    error: float


@lru_cache(maxsize=64)
def mixture(shrink: Filter, power: int = 1) -> Mixture:
    """The best mixture for ``kept ** power``."""
    logs = np.concatenate([np.linspace(-12, 12, 97), np.linspace(-4, 3, 200)])
    q, rest, t = expit(logs), expit(-logs), shrink.pole * np.exp(logs)
    kept, dropped = shrink.kept(t, 1.0), shrink.dropped(t, 1.0)
    missing = dropped * sum(kept**j for j in range(power))
    target = np.where(q < 0.5, kept**power - q, rest - missing) / (q * rest)
    candidates = []
    for reach in (1.0, 1.5, 2.0, 3.0):
        others = np.exp(np.delete(np.linspace(-reach, reach, _TERMS + 1)[:-1], _TERMS // 2))
        # Each ridge filter less the middle one, over q (1 - q).
        basis = (1 - others) / (q[:, None] + others * rest[:, None])
        damped = np.vstack([basis, 10 * ROUNDING * np.eye(len(others))])
        weights = np.linalg.lstsq(damped, np.append(target, 0 * others), rcond=0)[0]
        # Large weights magnify the rounding in the ridge quantities.
        error = np.abs(basis @ weights - target).max() + ROUNDING * np.abs(weights).sum()
        ratios = shrink.pole * np.append(others, 1.0)
        candidates.append(Mixture(ratios, np.append(weights, 1 - weights.sum()), float(error)))
    return min(candidates, key=lambda candidate: candidate.error)
