"""Smoothing of periodic series and grids."""

import math
from copy import copy
from typing import Any, Self

import numpy as np

from mfshrink._checks import check_integer, check_shape, finite_array
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.models.base import Model
from mfshrink.observations import read_weights
from mfshrink.structures.circulant.eigenbasis import FourierProblem
from mfshrink.structures.circulant.penalty import CirculantPenalty
from mfshrink.structures.circulant.routes import uneven_problem

# Up to here the binomial coefficients are exact in double precision.
MAX_ORDER = 50


def _read_stencil(stencil: Any, order: int, axes: int) -> Array:
    if stencil is None:
        return np.array([(-1.0) ** (order - k) * math.comb(order, k) for k in range(order + 1)])
    if order != 2:
        raise ValueError("give order or stencil, not both")
    taps = finite_array(stencil, "stencil")
    if taps.ndim not in (1, axes):
        wanted = "1 axis" if axes == 1 else f"1 axis or {axes}"
        raise ValueError(f"stencil must have {wanted}, not shape {taps.shape}")
    if not 1e-100 <= np.abs(taps).max(initial=0) <= 1e100:
        raise ValueError("stencil must have a nonzero entry, the largest of size 1e-100 to 1e100")
    return np.array(np.trim_zeros(taps) if taps.ndim == 1 else taps)


class Circulant(Model):
    """Minimises ``sum w (y - z)^2 + lam * sum (periodic differences of z)^2``.

    With equal weights and no gaps, everything is exact and costs a few FFTs. Otherwise a series is
    solved directly in O(n), still with exact traces, and a grid by conjugate gradients.

    Parameters
    ----------
    shape
        The length of the series, or the 2 or 3 lengths of a grid. Any lengths will do.
    order
        Of the differences, from 1 to 50. On a grid they are summed over the axes.
    stencil
        Coefficients to use in place of the differences: ``[1, -2, 1]`` is order 2. An array with
        one axis is laid along each axis in turn, and one with the grid's axes is laid once.
    weights
        Precisions of the observations; 0 marks a gap.

    Examples
    --------
    >>> round(Circulant(200).fit(np.zeros(200), lam=1600).df.value, 4)
    11.2151
    """

    def __init__(
        self, shape: Any, *, order: int = 2, stencil: Any = None, weights: Any = None
    ) -> None:
        self.shape = check_shape(shape)
        order = check_integer(order, "order", 1, MAX_ORDER)
        self.order = order if stencil is None else None
        self.weights, self._observations = read_weights(weights, self.shape)
        taps = _read_stencil(stencil, order, len(self.shape))
        self.penalty = CirculantPenalty(self.shape, taps, (1.0,) * len(self.shape))

    def _with_axis_factors(self, factors: tuple[float, ...]) -> Self:
        if self.penalty.stencil.ndim > 1:
            raise ValueError("lam must be one number, since the stencil spans all the axes")
        model = copy(self)
        model.penalty = CirculantPenalty(self.shape, self.penalty.stencil, factors)
        return model

    def _bind(self, data: Data, settings: Settings) -> Problem:
        weights = data.weights(self.weights)
        if settings.method == "iterative":
            weights = np.ones(len(data.values)) if weights is None else weights
        elif weights is None or weights.min() == weights.max():
            weight = 1.0 if weights is None else float(weights[0])
            return FourierProblem(self.penalty, weight, data, settings)
        return uneven_problem(self.penalty, weights, data, settings)

    def __repr__(self) -> str:
        shape = self.shape[0] if len(self.shape) == 1 else self.shape
        taps = " x ".join(map(str, self.penalty.stencil.shape))
        return f"Circulant({shape}, {f'order={self.order}' if self.order else f'{taps} taps'})"
