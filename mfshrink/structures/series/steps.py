"""The penalty of a Whittaker smoother or a cubic spline, as steps from each point to the next."""

from dataclasses import dataclass, field, replace

import numpy as np

from mfshrink._arrays import least_positive
from mfshrink._types import Array
from mfshrink.structures.series.curves import NO_BREAKS
from mfshrink.structures.series.system import MANY_POINTS, Reach, repeated


@dataclass(frozen=True)
class Steps:
    """Points in increasing order, and the penalty between them.

    Attributes
    ----------
    stiffness
        The penalty weight of the step that ends at each point, and of `order` more at the end.
    cuts
        Whether any penalty weight is 0.
    unit
        The lam that is 1 at the scale of `stiffness` and `spacing`.
    x, spacing, length
        For a spline: the sorted points, and the length of each step in multiples of `length`.
    sorter
        For a spline on unsorted points: the indices that sort them.
    """

    size: int
    order: int
    stiffness: Array
    cuts: bool = False
    unit: float = 1.0
    x: Array | None = None
    spacing: Array = field(default_factory=lambda: np.empty(0))
    length: float = 1.0
    sorter: Array | None = None

    @classmethod
    def of_differences(cls, size: int, order: int, penalty: Array | None) -> "Steps":
        """`penalty` has a weight for each difference."""
        if penalty is None:
            return cls(size, order, repeated(1.0, (size + order,)))
        largest = float(penalty.max())
        stiffness = np.pad(penalty / largest, order, constant_values=1.0)
        return cls(size, order, stiffness, not penalty.all(), 1 / largest)

    @classmethod
    def of_spline(cls, x: Array, penalty: Array | None, length: float | None = None) -> "Steps":
        """`penalty` has a weight for each interval between the sorted points."""
        gaps, sorter = np.diff(x), None
        if gaps.min() < 0:
            sorter = np.argsort(x)
            gaps = np.diff(ordered := x[sorter])
            if not gaps.all():  # only ties need the slower sort that keeps their order
                sorter = np.argsort(x, kind="stable")
            x = ordered
        length = float(x[-1] - x[0]) / len(gaps) if length is None else length
        spacing = np.zeros(len(x) + 1)
        np.divide(gaps, length, out=spacing[1:-1])
        even = cls.of_differences(len(x), 1, penalty)
        unit = even.unit * length**3
        return cls(len(x), 2, even.stiffness, even.cuts, unit, x, spacing, length, sorter)

    def sorted(self, block: Array) -> Array:
        """Rows in the order given, put in increasing order of x."""
        return block if self.sorter is None else block[self.sorter]

    def restored(self, block: Array) -> Array:
        """The reverse of `sorted`."""
        if self.sorter is None:
            return block
        result = np.empty_like(block)
        result[self.sorter] = block
        return result

    def with_points(self, new: Array) -> "Steps":
        """The same penalty on a spline's sorted points followed by new ones."""
        assert self.x is not None
        x = np.concatenate([self.x, new])
        penalty = self.stiffness[np.searchsorted(self.x, np.sort(x)[:-1], side="right")]
        return Steps.of_spline(x, penalty * (self.length**3 / self.unit), self.length)

    def padded(self, before: int, after: int) -> "Steps":
        """The same penalty on differences, over a series that is longer at each end."""
        stiffness = np.pad(self.stiffness, (before, after), constant_values=1.0)
        return replace(self, size=before + self.size + after, stiffness=stiffness)

    def breaks(self) -> Array:
        """Corners and jumps that zeros leave in a penalty on differences: see `piece_around`."""
        if not self.cuts:
            return NO_BREAKS
        opens, closes = np.flatnonzero(np.diff(self.stiffness == 0)).reshape(-1, 2).T
        sides = np.column_stack([opens, closes + 1.0 - self.order])
        return sides[sides[:, 0] <= sides[:, 1]]

    def cubic_back(self) -> Array:
        """For each step of a spline, the map from (f, -f', a, b) to (f, -f') at the point before.

        Over the step, the integral of f''^2 is a^2 + b^2.
        """
        h, back = self.spacing[: self.size], np.zeros((self.size, 2, 4))
        back[:, 0, 0] = back[:, 1, 1] = 1
        back[:, 0, 1], back[:, 1, 2] = h, np.sqrt(h)
        back[:, 0, 2], back[:, 0, 3] = np.sqrt(h**3 / 4), np.sqrt(h**3 / 12)
        return back

    def _gap(self, is_least: bool, seen: Array | None) -> Array:
        """The least or median step of a spline: of all its points, or of each column's `seen`."""
        if seen is None:
            gaps = self.spacing[None, :: 1 if is_least else 1 + self.size // MANY_POINTS]
        else:
            assert self.x is not None
            seen = np.ascontiguousarray(self.sorted(seen).T)
            rows = np.where(seen, np.arange(self.size), seen.argmax(axis=1, keepdims=True))
            gaps = np.diff(self.x[np.maximum.accumulate(rows, axis=1)]) / self.length
        counts = np.count_nonzero(gaps, axis=1)
        found = np.sort(gaps)[np.arange(len(gaps)), -counts if is_least else -counts // 2]
        return np.where(counts, found, 1.0).squeeze()

    def reach(self, wide: bool, seen: Array | None = None) -> Reach:
        """As a system's. The penalty's eigenvalues run from (pi / n)^(2 order) to 4^order."""
        softest = 1.0
        if self.stiffness.strides[0]:
            softest = max(1e-30, min(least_positive(self.stiffness), 1.0))
        low, high = 4.0**-self.order, (self.size / np.pi) ** (2 * self.order) / softest
        if self.x is not None:
            low = np.maximum(1e-25, self._gap(wide, seen) ** 3) / 48
        margin = 1e12 if wide else 1e3
        return low / margin * self.unit, high * margin * self.unit, self.order / 2
