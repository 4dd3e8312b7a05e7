"""The pmf of N from its generating function E(t^N) at a few points of the unit circle.

N lies within a dozen standard deviations or so, and the function is negligible beyond an angle
of a few over the standard deviation. So about ten to forty points serve at any size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.analysis.spectrum.distribution import Spectrum, confined


@dataclass(frozen=True)
class Window:
    """`width` consecutive values of N, and the angles in (0, pi) that fix their probabilities.

    The angles are odd multiples of pi / width: at pi itself a factor with q = 1/2 vanishes.
    """

    width: int
    angles: Array

    @classmethod
    def around(cls, least_variance: float, most_variance: float, accuracy: float) -> "Window":
        """The window that leaves out a probability of about `accuracy`."""
        depth = -math.log(accuracy)
        reach = depth / 3 + math.sqrt(depth**2 / 9 + 2 * depth * most_variance)  # Bernstein's bound
        half = math.ceil(reach)
        angles = (2 * np.arange(half) + 1) * np.pi / (2 * half)
        return cls(2 * half, angles[least_variance * (1 - np.cos(angles)) <= depth])

    def invert(self, values: Array, mean: float) -> tuple[int, Array]:
        """The window's first value and the probabilities, from E(t^N) along the last axis."""
        start = round(mean) - self.width // 2
        # Whole turns are removed in integers, which keeps the phases exact at any mean.
        turns = np.outer(2 * np.arange(self.angles.size) + 1, start + np.arange(self.width))
        waves = np.exp(-1j * np.pi / self.width * (turns % (2 * self.width)))
        return start, 2 / self.width * (values @ waves).real


def cleaned(start: int, table: Array, floor: float, support: tuple[int, int]) -> tuple[int, Array]:
    """A proper distribution: entries under `floor` are noise, and the others sum to 1."""
    start, table = confined(start, np.where(table > floor, table, 0.0), *support)
    first, last = np.flatnonzero(table)[[0, -1]]
    return start + int(first), table[first : last + 1] / table.sum()


def by_inversion(
    generating_function: Callable[[Array], Array | None],
    moments: tuple[float, float],
    support: tuple[int, int],
    accuracy: float,
    method: str,
) -> Spectrum | None:
    """The distribution to an absolute `accuracy`, or that of the function if it is coarser."""
    mean, variance = moments
    window = Window.around(variance, variance, accuracy)
    if (values := generating_function(np.exp(1j * window.angles))) is None:
        return None
    start, table = window.invert(values, mean)
    noise = max(accuracy / window.width, -2 * table.min(), 1e-15)
    error = accuracy + abs(table.sum() - 1) + noise * window.width
    start, table = cleaned(start, table, noise, support)
    return Spectrum(start, table, moments, support, method=method, error=float(error))
