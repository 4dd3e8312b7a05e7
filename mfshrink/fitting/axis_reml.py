"""The lams of a grid's axes by REML, in the modes that make every axis's penalty diagonal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import column_products, column_totals, quotient, scale_by
from mfshrink._devices.block import device_of, to_device
from mfshrink._devices.device import Device
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array, BlockMap
from mfshrink.engines.problem import Problem
from mfshrink.fitting import reml
from mfshrink.fitting.axis_search import Factors
from mfshrink.fitting.reml_score import score_of_fit
from mfshrink.linalg.limits import DENSE_SIGNAL
from mfshrink.probing.loop import MIN_PROBES, Moments, Sampler, gather
from mfshrink.probing.probes import Probes, UnitProbes

_MOST_RATIO = 1e12  # between axes: past it the stiffer counts as infinite, and multigrid slows
_PROBED_CELLS = 2**18  # over all the probes, which number 2 to 64: a large grid has many df


@dataclass(frozen=True)
class AxisModes:
    """Orthonormal modes: the maps to their amounts and back, and each axis's eigenvalue at each."""

    analyse: BlockMap
    combine: BlockMap
    spectra: Array

    def filtered(self, smooth: BlockMap, amounts: Array) -> Array:
        return self.analyse(smooth(self.combine(amounts)))


@dataclass(frozen=True)
class _Influence(Sampler):
    """Each axis's df, from the diagonal of the smoother in the modes. Without gaps that is all."""

    filtered: BlockMap
    shares: sp.csr_array
    sizes: Array
    device: Device | None

    def __call__(self, probes: Probes) -> Moments:
        signs = probes.signs(len(self.sizes))
        images = self.filtered(scale_by(signs, self.sizes))
        return Moments.of(
            sparse_beside(self.shares, signs) @ scale_by(signs * images, 1 / self.sizes)
        )


def reml_axis_factors(problem_with: Callable[[Factors], Problem], modes: AxisModes) -> Factors:
    """The factors of the axes' lams, of which the largest is 1."""
    equal, is_free = (1.0,) * len(modes.spectra), modes.spectra.sum(axis=1) > 0
    first = problem_with(equal)
    device, given = (plain := first.smoother(1.0)).device, plain.weights
    y, size = to_device(first.response, device), modes.spectra.shape[1]
    weights = np.ones(1) if given is None else given
    level, left_over = weights.mean(), first.n_observed - first.n_unit
    is_even = np.ptp(weights) == 0
    is_whole = not is_even and size <= DENSE_SIGNAL
    n_probes = 1 if is_even else size if is_whole else int(np.clip(_PROBED_CELLS / size, 2, 64))
    amounts = modes.analyse(y) if is_even else y

    def held(lams: Array) -> Array:
        return np.minimum(lams, _MOST_RATIO * lams[is_free].min())

    def factors_of(lams: Array) -> Factors:
        return tuple(np.where(is_free, lams / lams[is_free].max(), 1).tolist())

    def score_at(lams: Array) -> reml.Score:
        is_held, lams = lams > held(lams), held(lams)
        shifts = lams @ modes.spectra
        shares = sp.csr_array(lams[:, None] * modes.spectra * quotient(1, shifts))
        if is_even:
            filtered: BlockMap = partial(scale_by, factors=level / (level + shifts))
            coef = filtered(amounts)
            residuals = scale_by(coef, shifts / level**0.5)
        else:
            smoother = problem_with(factors_of(lams)).smoother(float(lams[is_free].max()))
            filtered = partial(modes.filtered, smoother.apply)
            coef = modes.analyse(fitted := smoother.apply(y))
            residuals = scale_by(y - fitted, np.sqrt(weights))
        whole = column_products(residuals, residuals) + column_totals(shifts, coef**2)
        noise = whole / left_over + 1e-300
        score = score_of_fit(
            shares, coef, lambda b: scale_by(b, shifts), filtered, noise, left_over, MIN_PROBES
        )
        sampler = _Influence(filtered, shares, (level + shifts) ** -0.5, device_of(y))
        options = replace(first.settings.probing, progress=False)
        found = gather(
            sampler, options, None, n_probes=n_probes, kind=UnitProbes if is_whole else Probes
        )
        df = y.shape[1] * found.mean.clip(0)
        return replace(score, df=df * ~is_held, penalty=score.penalty * ~is_held)

    if is_free.sum() < 2 or left_over < 1:
        return equal
    typical = np.array([level / np.median(s[s > 0]) if s.any() else 1 for s in modes.spectra])
    tolerance = reml.EXACT_TOLERANCE if first.exact else reml.PROBED_TOLERANCE
    found = reml.minimise(
        score_at, typical, start=100 * typical, is_free=is_free, tolerance=tolerance
    )
    if found.at_boundary[is_free].all() and np.ptp(np.isinf(found.lams[is_free]) * 1) == 0:
        return equal  # 0 or infinity on every axis could not tell the ratios
    return factors_of(held(np.where(np.isinf(found.lams), found.tried, found.lams)))
