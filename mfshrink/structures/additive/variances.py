"""The variance of a factor's effects, with its interval."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.special import chdtri

from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.structures.additive.choice import repeats_noise
from mfshrink.structures.additive.problem import Share
from mfshrink.structures.additive.system import System


@dataclass(frozen=True, eq=False, repr=False)
class Variance(NDArrayOperatorsMixin, Estimate):
    """An `Estimate` whose interval is statistical. In arithmetic it stands for its value."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        plain = (part.value if isinstance(part, Estimate) else part for part in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value, digits)


def _levels(system: System, number: int) -> float:
    """About how many equally weighty contrasts a penalty governs."""
    row = system.design.spectra[[number]]
    sizes = system.residual_diagonal[row.indices] / row.data
    sizes /= sizes.max(initial=1e-300)
    return float(np.clip(sizes.sum() ** 2 / max(sizes @ sizes, 1) - 1, 1, system.n_observed))


def variance_parts(share: Share, number: int, noise_var: Array) -> Array:
    """Rows of ``noise_var / lam``, its standard error, and the ends of a 95% interval.

    The mean of a level has the variance ``s = variance / q``, for its filter factor q. Taking the
    estimate of s as a multiple of a chi-square (Satterthwaite 1946) gives the classical interval
    for a balanced factor, however few its levels, and an upper end when the estimate is 0.
    """
    system, lam, optimum = share.response.system, share.lams[number], share.optimum
    left_over: float = max(system.n_observed - system.nullity, 1)
    spread: Any = 2 / left_over
    q, finite = 1.0, lam
    if optimum is not None and optimum.is_free[number]:
        score, finite = optimum.score, optimum.tried[number]
        if optimum.is_least.any():
            spread = 2 / (left_over := max(score.df.sum() / len(noise_var), 1))
        if np.isinf(lam):  # the expected information, since an estimate near 0 has next to none
            q = max(score.df[number] / len(noise_var) / (count := _levels(system, number)), 1e-100)
            spread = 2 / (count * len(noise_var) * q**2)
        else:
            # How the log variance moves with the log lams, through the noise variance too.
            slope = score.penalty / (left_over * len(noise_var)) * ~optimum.at_boundary
            if not optimum.is_least[number]:
                slope[number] -= 1
                q, spread = score.filter_factors[number], spread + optimum.probe_variance[number]
            spread += slope @ optimum.covariance @ slope
    with np.errstate(all="ignore"):
        value, total = noise_var / lam, noise_var / finite / q
        dof = max(2 / (spread * q**2), 1.0)
        low, high = ((total * (dof / chdtri(dof, tail) - 1 + q)).clip(0) for tail in (0.025, 0.975))
        stderr = total * np.sqrt(2 / dof)
    if np.isinf(lam) and repeats_noise(system)[number]:  # it may be any part of the noise
        stderr, high = np.nan * value, noise_var * left_over / chdtri(left_over, 0.975)
        high *= system.n_observed / system.halving.total[number]
    return np.array([value, stderr, np.minimum(low, value), np.maximum(high, value)])
