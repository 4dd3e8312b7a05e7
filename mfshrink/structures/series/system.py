"""A penalised fit along one axis that can be solved directly, in linear time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache

import numpy as np

from mfshrink._types import Array

Curve = Callable[[Array, int], Array]


class System(ABC):
    """The part of the problem that depends on neither lam nor y.

    Methods work on columns side by side: `y` is what `prepare` returns, and `lams` has one entry
    for each of its columns. A lam of 0 or infinity gives the limit.

    Attributes
    ----------
    weights
        None for ones, or one column; or one column per target, where the system allows that.
    n_unit
        The number of unpenalised directions.
    unit
        The lam that is 1 inside: sums are formed at a scale where they cannot overflow.
    """

    n_unit: int
    # Inside, no lam outside these bounds can be told from the nearer one.
    limits = (1e-60, 1e120)

    def __init__(self, size: int, weights: Array | None, unit: float = 1.0) -> None:
        self.size, self.weights = size, weights
        largest = 1.0 if weights is None else float(weights.max())
        self.weight_unit = 1.0 if 1e-6 < largest < 1e6 else largest
        self.unit = unit * self.weight_unit

    def inner_lams(self, lams: Array) -> Array:
        """The row of lams that kernels take. Complex ones are only rescaled."""
        inner = lams[None, :] / self.unit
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
    def independent(self) -> "System":
        """The same with independent noise, whose log determinant has the same constant."""
        return self

    def for_target(self, target: int) -> "System":
        """The system of one target alone."""
        return self

    @abstractmethod
    def reach(self, wide: bool) -> tuple[float, float, float]:
        """The lams worth searching at weight 1, or all that differ if `wide`; decades per step."""

    @abstractmethod
    def prepare(self, y: Array) -> Array:
        """The data as other methods take it, still with one column per target."""

    @abstractmethod
    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        """The sums behind the criteria, at the inner weights. `log_det` lacks a constant."""

    @abstractmethod
    def solve(self, y: Array, lams: Array) -> tuple[Array, Array | None]:
        """The fitted values, and the coefficients if there are any."""

    @abstractmethod
    def adjoint(self, block: Array, lam: float) -> Array:
        """The transposed smoother times a block that has not been prepared."""

    @abstractmethod
    def loose_place(self, y: Array, lams: Array) -> str | None:
        """In words, the first place that neither the data nor the penalty fixes."""

    @abstractmethod
    def variance(self, y: Array, lams: Array) -> Array:
        """The posterior variance of each fitted value per unit of noise."""

    def leverage(self, y: Array, lams: Array) -> Array:
        """The smoother's diagonal, for data whose gaps have weight 0."""
        return self.variance(y, lams) * (1.0 if self.weights is None else self.weights)

    @abstractmethod
    def loo_residuals(self, y: Array, lams: Array) -> Array:
        """Each value minus the fit without it."""

    def one_sided(self, y: Array, lams: Array) -> Array:
        """The last value of the fit to each point and those before it."""
        raise AttributeError("only Whittaker and Spline, without ar1, have a one-sided filter")

    @abstractmethod
    def curve(self, y: Array, lams: Array) -> Curve:
        """The fit, as a function of new points and the order of a derivative."""

    @abstractmethod
    def prediction_variance(self, y: Array, lams: Array, x: Array, deriv: int) -> Array:
        """As `variance`, at new points."""


@lru_cache(maxsize=16)
def repeated(value: float, shape: tuple[int, ...]) -> Array:
    """One number in the guise of a read-only array; quicker to make than with `broadcast_to`."""
    return np.ndarray(shape, np.float64, np.float64(value).data, strides=(0,) * len(shape))


def widened(block: Array, count: int) -> Array:
    """A block of one column, or of `count`, as one of `count`."""
    return block if block.shape[1] == count else np.broadcast_to(block, (len(block), count))


def log_determinant(totals: Array) -> Array:
    """From the mantissa and exponent of 1 / determinant, in a kernel's rows 1 and 2."""
    return -np.log(totals[1]) - np.log(2) * totals[2]
