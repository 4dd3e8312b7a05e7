"""A penalised fit along one axis that can be solved directly, in linear time."""

from abc import abstractmethod
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mfshrink._arrays import least_positive
from mfshrink._types import Array
from mfshrink.engines.direct import System
from mfshrink.engines.profile import Span
from mfshrink.structures.series.curves import Curve

MANY_POINTS = 1000  # from which a coarse scan, placed by a sample of the gaps, will find lam
Reach = tuple[Any, float, float]


class SeriesSystem(System):
    """Its `terms` are at the inner weights, and `log_det` lacks a constant.

    Attributes
    ----------
    unit
        The lam that is 1 inside: sums are formed at a scale where they cannot overflow.
    """

    method = "direct: information filter"
    # Inside, no lam outside these bounds can be told from the nearer one.
    limits = (1e-60, 1e120)

    def __init__(self, size: int, weights: Array | None, unit: float = 1.0) -> None:
        self.size, self.weights = size, weights
        largest = 1.0 if weights is None else float(weights.max())
        self.weight_unit = 1.0 if 1e-6 < largest < 1e6 else largest
        self.unit = unit * self.weight_unit

    def inner_lams(self, lams: Array) -> Array:
        """The row of lams that kernels take. Complex ones are only rescaled."""
        inner = lams[None, :] if self.unit == 1 else lams[None, :] / self.unit
        if lams.dtype.kind == "c":
            return inner
        return np.minimum(np.maximum(inner, self.limits[0]), self.limits[1])

    @cached_property
    def inner_weights(self) -> Array:
        """The weights that kernels take, in the order given."""
        if self.weights is None:
            return repeated(1.0, (self.size, 1))
        return self.weights if self.weight_unit == 1 else self.weights / self.weight_unit

    @property
    def independent(self) -> "SeriesSystem":
        """The same with independent noise, whose log determinant has the same constant."""
        return self

    @abstractmethod
    def reach(self, wide: bool, seen: Array | None = None) -> Reach:
        """The lams worth searching at weight 1, or all that differ if `wide`; decades per step.

        With a mask of the points `seen`, the least may be an array, with that of each column.
        """

    def least_lams(self, wide: bool, weights: Array) -> Array:
        """The low end of the `span` that each column of weights would have on its own points."""
        least = np.where(seen := weights > 0, weights, np.inf).min(axis=0)
        return self.reach(wide, seen)[0] * np.maximum(least, 1e-16 * weights.max(axis=0))

    def span(self, wide: bool = False) -> Span:
        low, high, step = self.reach(wide)
        if self.weights is not None:
            largest = self.weights.max()
            low *= max(min(least_positive(self.weights), largest), 1e-16 * largest)
            high *= largest
        # On a short series, single waves put narrow dips in a criterion.
        return Span(low, high, step=step * min(max(self.size / MANY_POINTS, 0.1), 1.0) ** 0.5)

    def determinant_ratio(self, lam: float, points: Array) -> Array:
        """The filters run on complex numbers as they do on real ones."""

        def log_det(lams: Array) -> Array:
            return self.terms(self.blank(len(lams)), lams, ["log_det"])["log_det"]

        lams = self.inner_lams(np.array([lam]))[0] * self.unit
        return np.exp(log_det(lams / points.ravel()).reshape(points.shape) - log_det(lams)[0])

    @abstractmethod
    def loose_place(self, y: Array, lams: Array) -> str | None:
        """In words, the first place that neither the data nor the penalty fixes."""

    def one_sided(self, y: Array, lams: Array) -> Array:
        """The last value of the fit to each point and those before it."""
        raise AttributeError("only Whittaker and Spline, without ar1, have a one-sided filter")

    @abstractmethod
    def curve(self, y: Array, lams: Array) -> Curve:
        """The fit, as a function of new points."""

    @abstractmethod
    def prediction_variance(self, y: Array, lams: Array, x: Array, deriv: int) -> Array:
        """As `variance`, at new points."""


@lru_cache(maxsize=16)
def repeated(value: float, shape: tuple[int, ...]) -> Array:
    """One number in the guise of a read-only array; quicker to make than with `broadcast_to`."""
    return np.ndarray(shape, np.float64, np.float64(value).data, strides=(0,) * len(shape))


def log_determinant(totals: Array) -> Array:
    """From the mantissa and exponent of 1 / determinant, in a kernel's rows 1 and 2."""
    return -np.log(totals[1]) - np.log(2) * totals[2]
