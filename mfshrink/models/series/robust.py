"""Fits that resist outliers, by iteratively reweighted least squares.

Weights follow Hampel's three-part rule. Residuals within 2 standard deviations keep their full
weight, so on clean data lam and the noise variance mean what they do in a plain fit.
"""

from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.models.data import Data
from mfshrink.models.fit import Fit

_FULL_WEIGHT, _DESCENT, _NO_WEIGHT = 2.0, 3.0, 6.0
_MEDIAN_OF_NORMAL = 0.6744897501960817
_MAX_ROUNDS, _MAX_STEPS = 10, 200
# Iteration ends when no residual moves by more than this many standard deviations.
_TOLERANCE = 1e-3
_ROUND_TOLERANCE = 2e-2
_CHOICE_OPTIONS = ("df", "cutoff", "per_target", "per_axis")


def _deviation(sizes: Array) -> Array:
    """A standard deviation for each target that outliers do not inflate."""
    return np.nanmedian(sizes, axis=0) / _MEDIAN_OF_NORMAL


def _weights(sizes: Array, *, redescend: bool) -> Array:
    """For residuals in standard deviations; a gap keeps its weight."""
    sizes = np.fmax(sizes, _FULL_WEIGHT)
    weights = _FULL_WEIGHT / sizes
    if redescend:
        weights *= np.clip((_NO_WEIGHT - sizes) / (_NO_WEIGHT - _DESCENT), 0, 1)
    return weights


def fit_robustly(model: Any, data: Data, lam: Any, options: dict[str, Any]) -> Fit:
    """Alternate between choosing lam for given weights, and reweighting at that lam.

    The first round only caps each residual's pull. That problem is convex, so an outlier cannot
    take its neighbours with it. Later rounds hold the scale fixed, so each step is a descent.
    """
    base = np.ones((len(data.values), 1)) if model.weights is None else model.weights
    base = base.reshape(len(data.values), -1)
    roots = np.where(base > 0, np.sqrt(base), np.nan)
    # With no noise at all, rounding error must not pass for outliers.
    least = np.maximum(1e-12 * _deviation(np.abs(data.values) * roots), 1e-300)
    at_lam = {name: value for name, value in options.items() if name not in _CHOICE_OPTIONS}

    def sizes_of(fit: Fit) -> Array:
        return np.abs(data.values - fit._fitted) * roots

    def moved(sizes: Array, before: Array, scale: Array) -> float:
        return float(np.nanmax(np.abs(sizes - before) / np.fmax(scale, sizes / _NO_WEIGHT)))

    fit = model.fit(data, lam, **options)
    if options.get("cutoff") is not None and not isinstance(model.ar1, str):
        lam, options = fit.lam, at_lam
    for round_ in range(_MAX_ROUNDS):
        sizes = start = sizes_of(fit)
        scale, settled = np.maximum(_deviation(sizes), least), False
        for _ in range(_MAX_STEPS if round_ else _MAX_STEPS // 4):
            with np.errstate(over="ignore"):
                weights = base * _weights(sizes / scale, redescend=round_ > 0)
            before, sizes = (
                sizes,
                sizes_of(fit.model.reweighted(weights).fit(data, fit.lam, **at_lam)),
            )
            if settled := moved(sizes, before, scale) < (
                _TOLERANCE if round_ else _ROUND_TOLERANCE
            ):
                break
            if round_ == 0:
                scale = np.maximum(_deviation(sizes), least)
        fit = model.reweighted(weights).fit(data, lam, **options)
        if round_ and settled and moved(sizes_of(fit), start, scale) < _ROUND_TOLERANCE:
            break
    if not settled:
        raise ConvergenceError("the robust weights did not settle: give a larger lam", fit)
    return fit
