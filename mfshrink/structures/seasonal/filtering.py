"""The forward pass of the Kalman filter, a piece at a time."""

from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import aligned_copy, aligned_empty
from mfshrink._types import Array

NOTHING = np.empty((0, 0))
PIECE_GAINS = 2**18


@dataclass(frozen=True)
class Gains:
    """For each step, Pz and z'Pz, and P times any other readout; and the last P, packed."""

    vectors: Array
    spreads: Array
    read: Array
    covariance: Array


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

    def line(self, start: int, stop: int) -> Array:
        """A constant and a slope at these steps, as two rows."""
        return np.array([np.ones(stop - start), np.arange(start, stop) / self.length - 0.5])

    def gains(self, before: Array, start: int, weights: Array, readout: Array = NOTHING) -> Gains:
        """From the covariance `before` step `start`, through observations of these weights."""
        from mfshrink.structures.seasonal.kernels import filter_covariance

        steps, size = len(weights), self.rows.shape[1]
        read = aligned_empty((steps, size)) if len(readout) else NOTHING
        found = Gains(aligned_empty((steps + 1, size)), np.empty(steps), read, aligned_copy(before))
        model = self.rows, self.turns[0], self.noise, weights
        results = found.vectors, found.spreads, readout, read
        filter_covariance(found.covariance, start, *model, *results, np.zeros((2, size)))
        return found

    def errors(
        self, states: Array, start: int, gains: Gains, weights: Array, y: Array, back: bool = False
    ) -> Array:
        """The errors of predicting each row of y; or going `back`, what later points leave of such.

        This moves `states` along.
        """
        from mfshrink.structures.seasonal.kernels import filter_means, smooth_means

        errors, precisions = np.array(y, order="C"), weights / (1 + weights * gains.spreads)
        model = self.rows, self.turns[int(back)], gains.vectors, precisions
        (smooth_means if back else filter_means)(states, start, *model, errors)
        return errors
