"""The passes of the Kalman filter, a piece at a time, and how threads share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_copy, aligned_empty
from mfshrink._types import Array
from mfshrink.parallel.threads import (
    map_ranges,
    serial_blas,
    side_by_side,
    thread_count,
    threads_for,
)

NOTHING = np.empty((0, 0))
PIECE_GAINS = 2**18
_THREADED_FROM = 4096


@dataclass(frozen=True)
class Gains:
    """By step: Pz, z'Pz, the error's precision, and P times any readout. The last P, packed."""

    vectors: Array
    spreads: Array
    precisions: Array
    read: Array
    covariance: Array


def in_pieces(task: Callable[[Any], Any], pieces: Sequence[Any], work: float) -> list[Any]:
    """The task's result for each piece, on threads if so many operations in all repay that."""
    if threads_for(work, len(pieces)) == 1:
        return [task(piece) for piece in pieces]
    with serial_blas:
        runs = map_ranges(lambda a, b: [task(piece) for piece in pieces[a:b]], len(pieces), work)
    return [result for run in runs for result in run]


def each_series(task: Callable[[Any], Any], items: Sequence[Any], length: int) -> list[Any]:
    """The same for series of this length. On a short one the work is Python's, so is not shared."""
    return in_pieces(task, items, 100 * length * len(items) * (length >= _THREADED_FROM))


def pipeline(
    make: Callable[[slice], Gains],
    use: Callable[[slice, Gains], None],
    pieces: list[slice],
    ahead: int,
) -> None:
    """Use each piece's gains in turn, while other threads make those of up to so many `ahead`."""
    ahead, ready = min(ahead, thread_count()), [(pieces[0], make(pieces[0]))]

    def use_ready() -> None:
        while ready:
            use(*ready.pop(0))

    for first in range(1, len(pieces), ahead):
        batch = pieces[first : first + ahead]
        calls: list[Callable[[], Any]] = [*(partial(make, piece) for piece in batch)]
        made: list[Any] = side_by_side([use_ready, *calls])[1:]
        ready.extend(zip(batch, made, strict=True))
    use_ready()


@dataclass(frozen=True)
class Dynamics:
    """The tables of `States` at some variances; and the series' length and rate of growth."""

    rows: Array
    turns: Array
    noise: Array
    length: int
    growth: float

    def scale(self, start: int, stop: int) -> Array | float:
        """s(t) at these steps. It is 1 in the middle of the series."""
        if not self.growth:
            return 1.0
        return np.exp(self.growth * (np.arange(start, stop) - self.length / 2))

    def line(self, steps: slice) -> Array:
        """A constant and a slope at these steps, as two rows."""
        times = np.arange(steps.start, steps.stop) / self.length - 0.5
        return np.array([np.ones(len(times)), times])

    def gains(self, before: Array, start: int, weights: Array, readout: Array = NOTHING) -> Gains:
        """From the covariance `before` step `start`, through observations of these weights."""
        from mfshrink.structures.seasonal.kernels import filter_covariance

        steps, size = len(weights), self.rows.shape[1]
        read = aligned_empty((steps, size)) if len(readout) else NOTHING
        vectors, spreads, after = (
            aligned_empty((steps + 1, size)),
            np.empty(steps),
            aligned_copy(before),
        )
        model = self.rows, self.turns[0], self.noise, weights
        filter_covariance(
            after, start, *model, vectors, spreads, readout, read, np.zeros((2, size))
        )
        return Gains(vectors, spreads, weights / (1 + weights * spreads), read, after)

    def errors(
        self, states: Array, start: int, gains: Gains, y: Array, back: bool = False
    ) -> Array:
        """The errors of predicting each row of y; or going `back`, what later points leave of such.

        This moves `states` along.
        """
        from mfshrink.structures.seasonal.kernels import filter_means, smooth_means

        errors = np.array(y, order="C")
        model = self.rows, self.turns[int(back)], gains.vectors, gains.precisions
        (smooth_means if back else filter_means)(states, start, *model, errors)
        return errors
