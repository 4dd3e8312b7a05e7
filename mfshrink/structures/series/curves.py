"""A fit along one axis as a function of new points. It needs neither the data nor a kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from mfshrink._checks import check_integer
from mfshrink._types import Array
from mfshrink.structures.series.abscissa import Abscissa, as_points

# The four points of a cubic, counted from the start of its interval; and the coefficients of the
# polynomials through the first 2, 3 and 4 of them.
NODES = np.arange(-1, 3)
_THROUGH = {
    count: np.pad(np.linalg.inv(np.vander(NODES[:count], increasing=True)), (0, 4 - count))
    for count in (2, 3, 4)
}
NO_BREAKS = np.empty((0, 2))
_FURTHEST = 10**6


def read_new(abscissa: Abscissa | None, new: Any) -> Array:
    """New points, as numbers on a fit's scale. Without one, they are positions."""
    if abscissa is None and as_points(new).dtype.kind in "MmU":
        raise TypeError(
            "a fit without x takes positions, from 0 for the first point: for dates, give "
            "x=y.index to smooth"
        )
    return (abscissa or Abscissa("f", 0.0)).read(new, "the new x")


def margins(x: Array, size: int) -> tuple[int, int]:
    """How many points to add before and after a series, for the cubics at these positions."""
    before, after = -x.min(initial=0), x.max(initial=size - 1) - (size - 1)
    if max(before, after) > (limit := max(size, _FURTHEST)):
        raise ValueError(
            f"the new x are positions, from 0 for the first point to {size - 1} for the last, and "
            f"may lie at most {limit} beyond those: for other units, give x to smooth"
        )
    return math.ceil(before) + 1, int(after) + 2


def piece_around(x: Array, breaks: Array) -> tuple[Array, Array]:
    """The first and last point of each position's piece. Within a break, its two neighbours.

    A row of `breaks` holds the last point of one piece and the first of the next.
    """
    piece, below = np.searchsorted(breaks[:, 1], x, side="right"), np.floor(x)
    first, last = np.append(-np.inf, breaks[:, 1])[piece], np.append(breaks[:, 0], np.inf)[piece]
    return np.where(x > last, below, first), np.where(x > last, below + 1, last)


def stencils(x: Array, deriv: int, breaks: Array = NO_BREAKS) -> tuple[Array, Array]:
    """The point from which each position's `NODES` count, and their weights as a row."""

    def weights(offsets: Array, count: int) -> Array:
        return polyval(offsets, polyder(_THROUGH[count], deriv) if deriv else _THROUGH[count]).T

    starts = np.floor(x)
    if not len(breaks):
        return starts.astype(np.int64), weights(x - starts, len(NODES))
    first, last = piece_around(x, breaks)
    starts = np.maximum(np.minimum(starts, last - NODES[-1]), first - NODES[0])
    rows = np.empty((len(x), len(NODES)))
    for count in _THROUGH:
        has_enough = last - first + 1 >= count
        rows[has_enough] = weights((x - starts)[has_enough], count)
    return starts.astype(np.int64), rows


@dataclass(frozen=True, eq=False)
class Curve(ABC):
    """The arrays that are named in `by_target` have a last axis of targets."""

    abscissa: Abscissa | None = field(default=None, kw_only=True)
    by_target: ClassVar[tuple[str, ...]]

    @property
    def max_deriv(self) -> int:
        return 2

    @abstractmethod
    def at(self, x: Array, deriv: int) -> Array:
        """At numbers on its own scale: (points, targets)."""

    def predict(self, new: Any, deriv: int = 0) -> Array:
        """At the user's points."""
        x = read_new(self.abscissa, new)
        return self.at(x, check_integer(deriv, "deriv", 0, self.max_deriv))

    def joined(self, curves: list[Self], join: Callable[[list[Array]], Array]) -> Self:
        """The same kind of curve, for the targets of all of these."""
        arrays: Any = {name: join([getattr(c, name) for c in curves]) for name in self.by_target}
        return replace(self, **arrays)


@dataclass(frozen=True, eq=False)
class NaturalSpline(Curve):
    """f and f' at the sorted knots `x`, and f'' at the start and the end of each interval.

    Derivatives are per `length` of x. A value is expanded about the nearest knot.
    """

    x: Array
    length: float
    values: Array
    slopes: Array
    starts: Array
    ends: Array
    by_target = ("values", "slopes", "starts", "ends")

    def at(self, x: Array, deriv: int) -> Array:
        interval = np.searchsorted(self.x[1:-1], x, side="right")
        left, right = self.x[interval], self.x[interval + 1]
        before, after, width = x - left, x - right, (right - left) / self.length
        from_end = before > -after
        nearest, starts, ends = interval + from_end, self.starts[interval], self.ends[interval]
        distance = (np.where(from_end, after, before) / self.length)[:, None]
        inside = ((before >= 0) & (after <= 0) & (width > 0))[:, None]
        second = np.where(from_end[:, None], ends, starts) * inside
        total = (ends - starts) * inside / np.where(width > 0, width, 1)[:, None]
        terms = [self.values[nearest], self.slopes[nearest], second][deriv:]
        for k, term in reversed(list(enumerate(terms))):
            total = term + total * distance / (k + 1)
        return total / self.length**deriv


@dataclass(frozen=True, eq=False)
class EvenValues(Curve):
    """Values at 0, 1, 2, ..., and between two of them the cubic through the nearest four.

    `before` and `after` continue them, as polynomials in the distance beyond each end. No cubic
    reaches across one of the `breaks`: see `piece_around`.
    """

    values: Array
    before: Array
    after: Array
    breaks: Array
    by_target = ("values", "before", "after")

    @staticmethod
    def reach(size: int, order: int) -> Array:
        """The spacings at which a continuation is read. A line needs only the least."""
        return 8 ** np.arange(1 if order <= 2 else max(1, int(math.log(size, 8))))

    @classmethod
    def of(cls, longer: Array, size: int, order: int, breaks: Array) -> Self:
        """From a fit with as many gaps at each end as the widest of `reach` needs."""
        added, powers = (len(longer) - size) // 2, np.arange(order)
        spacings = cls.reach(size, order)[:, None]
        inverse = np.linalg.inv(np.vander(powers, increasing=True))
        scales = (spacings.astype(float) ** -powers)[:, :, None]

        def beyond(outwards: Array) -> Array:
            # Close points lose a small coefficient to rounding, and far ones lose it to the others.
            nodes = outwards[spacings * powers]
            errors = np.abs(nodes).max(axis=1, keepdims=True) * scales
            found = (inverse @ (nodes - outwards[0])) * scales
            polynomial = np.take_along_axis(found, errors.argmin(axis=0)[None], 0)[0]
            polynomial[0] = outwards[0]
            return polynomial

        ends = beyond(longer[added::-1]), beyond(longer[added + size - 1 :])
        return cls(longer[added : added + size], *ends, breaks)

    def at(self, x: Array, deriv: int) -> Array:
        last, (starts, rows) = len(self.values) - 1, stencils(x, deriv, self.breaks)
        places = starts[:, None] + NODES
        around = self.values.take(places, axis=0, mode="clip")
        if places.min(initial=0) < 0 or places.max(initial=0) > last:
            margins(x, len(self.values))
            for distances, polynomial in (-places, self.before), (places - last, self.after):
                around[distances > 0] = polyval(distances[distances > 0], polynomial).T
        level = around[:, 1]  # taken off first, so that a large one costs a derivative no digits
        return np.einsum("pn,pnc->pc", rows, around - level[:, None]) + (0 if deriv else level)
