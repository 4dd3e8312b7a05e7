"""The design of a model along one axis: where its observations lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.structures.series.abscissa import Abscissa
from mfshrink.structures.series.basis import Knots

MAX_ORDER = 6
_HEAD = 64
_SAMPLE = 8192  # about the points of a P-spline whose residuals are put in order


@dataclass(frozen=True, eq=False)
class Points:
    """`size` points, under a penalty of this `order`.

    Attributes
    ----------
    abscissa
        The scale of x; None for evenly spaced points, which go by their position.
    x
        The points on that scale, or None.
    where
        For a basis of B-splines, each point's interval and its place in that.
    has_cuts
        Whether any penalty weight is 0.
    """

    size: int
    order: int
    abscissa: Abscissa | None = None
    x: Array | None = None
    where: tuple[Array, Array] | None = None
    has_cuts: bool = False
    max_deriv: int = 2
    is_periodic: bool = False

    @classmethod
    def under(cls, knots: Knots, abscissa: Abscissa, x: Array) -> "Points":
        """The points of a P-spline. There must be enough to fix the null space."""
        where, order = knots.locate(x), knots.order
        shape = not knots.penalty.all(), knots.degree, knots.periodic
        points = cls(len(x), order, abscissa, x, where, *shape)
        needed, positions = points.needed, points.positions
        assert positions is not None
        if not any(
            count_distinct(np.ones((len(part), 1), bool), part, needed)[0] >= needed
            for part in (positions[:_HEAD], positions)
        ):
            raise ValueError(f"a penalty of order {order} needs {needed} distinct points in x")
        return points

    def neighbouring_rows(self, penalty: Any) -> Array | None:
        """Rows of y of which consecutive ones are neighbours; None if they all are already.

        For a P-spline they are a sample of the intervals: sorting all takes longer than the fit.
        """
        if self.where is None:
            return penalty.sorter
        piece, offset = self.where
        bits = min(
            (self.size // _SAMPLE).bit_length(), ((penalty.intervals + 1) // 64).bit_length()
        )
        rows = np.flatnonzero(piece & (2**bits - 1) == 0)
        return rows[np.argsort(piece[rows] + offset[rows], kind="stable")]

    @property
    def positions(self) -> Array | None:
        """Points that share one count once towards fixing the fit; None if all differ."""
        # A P-spline's null space holds polynomials only if its degree allows them.
        return self.x if self.where is None or self.order <= self.max_deriv + 1 else self.where[0]

    @property
    def needed(self) -> int:
        """How many observed positions fix what the penalty leaves free."""
        if self.where is None:
            return min(self.order, self.size)
        return 1 if self.is_periodic else self.order

    def are_enough(self, seen: Array) -> Array | None:
        """Which columns of the mask fix a fit; None where counting cannot tell."""
        if self.has_cuts:
            return None
        return count_distinct(seen, self.positions, self.needed) >= self.needed

    def check_observed(self, data: Data, weights: Array | None) -> None:
        """Refuse a target with too few observations of positive weight."""
        needed, targets = self.needed, np.arange(data.n_targets)
        # The first few points nearly always suffice, which saves a pass over the data.
        for rows, every in ((slice(_HEAD), True), (slice(None), False)):
            columns: Any = slice(None) if every else targets
            values = data.values[rows, columns]
            seen = values == values
            if weights is not None:
                seen &= weights[rows, columns if weights.shape[1] > 1 else slice(None)] > 0
            positions = None if self.positions is None else self.positions[rows]
            counts = count_distinct(seen, positions, needed)
            if counts.min() >= needed:
                return
            targets, counts = targets[counts < needed], counts[counts < needed]
        which = "y"
        if data.n_targets > 1 and data.n_targets == np.prod(data.layout.targets):
            index = np.unravel_index(targets[0], data.layout.targets)
            which = f"series {', '.join(map(str, index))} of y"
        raise ValueError(
            f"{which} is observed, with positive weight, at {counts[0]} distinct points, but a "
            f"penalty of order {self.order} needs at least {needed}"
        )


def count_distinct(seen: Array, positions: Array | None, enough: int) -> Array:
    """How many different positions each column of the mask holds, counting up to `enough`."""
    if positions is None:
        return np.add.reduce(seen, axis=0, dtype=np.int64)
    left, counts = np.where(seen, positions[:, None], np.inf), np.zeros(seen.shape[1], np.int64)
    for _ in range(enough):
        least = left.min(axis=0)
        counts += least < np.inf
        left[left == least] = np.inf
    return counts
