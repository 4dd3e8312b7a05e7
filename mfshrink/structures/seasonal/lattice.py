"""The even steps on which a seasonal series lies, some of which may have no row of y."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.structures.series.abscissa import Abscissa

_JITTER = 0.25  # in steps: months differ in length, and clocks change
_MOST_SKIPPED = 100  # steps for each row


def is_duration(period: Any) -> bool:
    return isinstance(period, datetime.timedelta | np.timedelta64)


@dataclass(frozen=True, eq=False)
class Lattice:
    """`length` steps, of size `step` from `first` on the scale of `abscissa`.

    `slots` holds each row's step, or is None if they are the same. `jitter` is the furthest that
    a row lies from its step, in steps.
    """

    length: int
    slots: Array | None = None
    abscissa: Abscissa | None = None
    first: float = 0.0
    step: float = 1.0
    jitter: float = 0.0

    @classmethod
    def of(cls, abscissa: Abscissa, points: Array) -> "Lattice":
        order = np.argsort(points, kind="stable")
        moves = np.diff(points[order])
        if not moves.size or not moves.all():
            raise ValueError("a seasonal series needs distinct times: average those that repeat")
        counts = np.cumsum(np.append(0, np.rint(moves / moves[moves < 1.5 * moves.min()].mean())))
        first, step = points[order[0]], moves.sum() / counts[-1]
        jitter = np.abs((points[order] - first) / step - counts).max()
        if jitter > _JITTER or counts[-1] > _MOST_SKIPPED * len(points):
            raise ValueError(
                "a seasonal series needs evenly spaced times, though some may be absent: resample "
                "it, or use Additive with a periodic smooth term"
            )
        slots = np.empty(len(points), int)
        slots[order] = counts
        is_plain = np.array_equal(slots, np.arange(len(slots)))
        return cls(int(counts[-1]) + 1, None if is_plain else slots, abscissa, first, step, jitter)

    @property
    def absent(self) -> float:
        """The share of the steps that have no row."""
        return 0.0 if self.slots is None else 1 - len(self.slots) / self.length

    def skips_weekly(self) -> bool:
        """Whether most absent dates are at fixed times of the week, as with business days."""
        if self.slots is None or not 2 <= (week := round(7 / self.step)) <= self.length / 3:
            return False
        return 1 - len(np.unique(self.slots % week)) / week > self.absent / 2

    def steps_in(self, period: Any) -> float:
        """A duration, or a length in the units of a numeric x, or else a number of steps."""
        is_dated = self.abscissa is not None and self.abscissa.kind in "Mm"
        if not is_duration(period):
            steps = check_number(period, "a period", 0, strict=True) / (
                1 if is_dated else self.step
            )
            if is_dated and self.skips_weekly() and not np.isclose(steps * self.step, [1, 7]).any():
                raise ValueError(
                    f"the dates skip the same times of each week, so {period} could count rows or "
                    "steps: give it as a duration, such as timedelta(days=7)"
                )
        elif self.abscissa is None or not is_dated:
            raise TypeError("a period may be a duration only if y's index, or x, holds dates")
        else:
            steps = self.abscissa.length(period, "a period") / self.step
        # No number of days is exactly a year of months.
        slack = max(min(2 * self.jitter, 5e-3 * steps, 0.1), 1e-9 * steps)
        if abs(steps - round(steps)) < slack:
            steps = round(steps)
        if steps < 2:
            raise ValueError(f"a period must span at least 2 steps, but {period} spans {steps:.3g}")
        return steps

    def spread(self, block: Array) -> Array:
        """A block whose last axis runs over rows, on all the steps, with 0 at those skipped."""
        if self.slots is None:
            return block
        full = np.zeros((*block.shape[:-1], self.length))
        full[..., self.slots] = block
        return full

    def gathered(self, block: Array) -> Array:
        """The reverse of `spread`."""
        return block if self.slots is None else block[..., self.slots]
