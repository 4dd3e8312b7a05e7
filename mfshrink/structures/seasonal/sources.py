"""The independent sources of variation in a seasonal series, each of which has a variance.

The trend has `bend` (its second differences), `walk` (its steps), and stationary waves that fade
over 1, 4, 16... steps (Matern processes of order 3/2). Each harmonic of each season has a `shape`
(its amplitudes at the start), a `drift` (their steps) and a `swing` (which fades in a period).
This is Harvey's (1989) structural model with trigonometric seasons, and those two additions.
"""

from collections.abc import Sequence

import numpy as np

from mfshrink._types import Array

BEND, WALK = 0, 1
MAX_HARMONICS = 512  # of one period
# Of harmonics faster than two steps: the last; and how many cycles in the series must part each
# from all the others, so that some of the spectrum is left to show the noise.
_MOST_ALIASED, _CLEARANCE = 128, 3.0001
_FREE = 1e4  # the variance of a shape that is all but unpenalised
_TURNS = 8  # in the series: a wave with fewer cannot be told from the trend
_SPACING = 4.0  # between the memories of the trend's waves


class Sources:
    """Positions in a vector of variances, and what each entry stands for.

    Attributes
    ----------
    frequencies, numbers, seasons
        For each harmonic: cycles per step, cycles per period, and the place of its period. One
        that two periods share belongs to the shorter.
    is_slow
        Which harmonics take two steps or more. The others are aliased, and need clear evidence.
    memories
        Those of the trend's waves, in steps, from long to short.
    waves, shapes, drifts, swings
        Slices of the vector.
    parts
        For each source, 0 if it is the trend's, or else 1 + the place of its period.
    """

    def __init__(self, length: int, periods: Sequence[float]) -> None:
        self.length, self.periods = length, np.array(periods, float)
        self.frequencies, self.numbers = np.empty(0), np.empty(0, int)
        self.seasons = np.empty(0, int)
        for season in np.argsort(self.periods):
            self._add_harmonics(season)
        for season in np.argsort(self.periods):
            self._add_aliases(season)
        self.is_slow = 2 * self.numbers <= self.periods[self.seasons] + 1e-8
        count = int(np.log(max(length / 8, 1)) / np.log(_SPACING)) + 1
        self.memories = _SPACING ** np.arange(count)[::-1]
        edges = np.cumsum([2, count, *[len(self.numbers)] * 3]).tolist()
        self.waves, self.shapes, self.drifts, self.swings = map(slice, edges, edges[1:])
        self.size = edges[-1]
        self.parts = np.concatenate([np.zeros(2 + count, int), *[self.seasons + 1] * 3])
        self.wave_decays = np.exp(-1 / self.memories)
        self.swing_decays = np.exp(-1 / self.periods[self.seasons])

    @property
    def motions(self) -> Array:
        """For each source, the decay of its states in a step, and their frequency: two rows."""
        steady = np.ones(2 * len(self.numbers))
        decays = np.concatenate([[1, 1], self.wave_decays, steady, self.swing_decays])
        return np.array([decays, np.append(np.zeros(self.waves.stop), [self.frequencies] * 3)])

    @property
    def plain(self) -> Array:
        """The variances at a lam of 1 for everything: a bend, free shapes, and smooth drifts."""
        variances = np.zeros(self.size)
        variances[BEND], variances[self.shapes] = 1, _FREE * self.is_slow
        variances[self.drifts] = self.is_slow / self.numbers**2
        return variances

    def _add_harmonics(self, season: int) -> None:
        period = self.periods[season]
        numbers = np.arange(1, min(int(period / 2 + 1e-9), MAX_HARMONICS) + 1)
        apart = np.abs(numbers[:, None] / period - self.frequencies).min(axis=1, initial=np.inf)
        is_own = apart * self.length > 0.5
        if not is_own[0]:
            raise ValueError(
                f"{self.length} points cannot tell the period {period:g} from the next shorter: "
                "give only one of them"
            )
        self._append(season, numbers[is_own])

    def _add_aliases(self, season: int) -> None:
        """Steps fall at ever new phases of a fractional period, and so show finer detail."""
        period = self.periods[season]
        last = min(int(2 * period), _MOST_ALIASED) if period % 1 else 0
        for number in range(int(period / 2) + 1, last + 1):
            folded = abs((number / period + 0.5) % 1 - 0.5)
            if np.abs(folded - self.frequencies).min(initial=folded) * self.length > _CLEARANCE:
                self._append(season, np.array([number]))

    def _append(self, season: int, numbers: Array) -> None:
        cycles = numbers / self.periods[season]
        self.numbers = np.append(self.numbers, numbers)
        self.frequencies = np.append(self.frequencies, np.abs(cycles - np.rint(cycles)))
        self.seasons = np.append(self.seasons, np.full(len(numbers), season))

    @property
    def shocks(self) -> Array:
        """For each source but the walk and the shapes, the variances of its two states' shocks.

        What fades gets a variance of 1. A slow drift or swing is shocked only in its hidden state,
        so that it is smooth: otherwise the fastest changes of a smooth series would rule it out.
        """
        shocks, square = np.ones((2, self.size)), self.wave_decays**2
        shocks[0, : self.waves.stop] = 0
        shocks[1, self.waves] = (1 - square) ** 3 / (square * (1 + square))
        square, rough = self.swing_decays**2, np.sin(np.pi * self.frequencies) ** 4
        turning = (rough - 1) / (1 - square * np.exp(4j * np.pi * self.frequencies))
        shocks[0, self.swings] = rough
        shocks[:, self.drifts] = np.array([rough, np.ones(len(rough))]) * 2 / (1 + rough)
        shocks[:, self.swings] *= 2 / ((rough + 1) / (1 - square) + turning.real)
        return shocks

    @property
    def is_noise(self) -> Array:
        """The waves that are correlated noise: the fastest, and all that turn within a period."""
        mask, turn = np.zeros(self.size, bool), min(self.periods.max(), self.length / _TURNS)
        mask[self.waves] = self.memories <= max(turn / (2 * np.pi), 1)
        return mask

    def densities(self, frequencies: Array, length: int) -> Array:
        """The spectral density of each source, as a (frequencies, sources) block.

        A shape has none. A drift's peak is cut off at what this length can resolve.
        """

        def squared_gain(offsets: Array, decay: Array | float) -> Array:
            return (1 - decay) ** 2 + 4 * decay * np.sin(np.pi * offsets) ** 2

        block, column = np.zeros((len(frequencies), self.size)), frequencies[:, None]
        block[:, WALK] = 1 / squared_gain(frequencies, 1.0)
        block[:, BEND] = block[:, WALK] ** 2
        decays, shocks = self.wave_decays, self.shocks
        block[:, self.waves] = shocks[1, self.waves] * (decays / squared_gain(column, decays)) ** 2
        decays, angles = self.swing_decays, 2 * np.pi * self.frequencies
        for kind, decay in (self.drifts, 1.0), (self.swings, decays):
            seen, hidden = shocks[:, kind]
            block[:, kind] = seen * squared_gain(column, decay * np.cos(angles))
            block[:, kind] += hidden * (decay * np.sin(angles)) ** 2
        finest = squared_gain(np.array(1 / length), 1.0)
        for side in -1, 1:
            gains = squared_gain(column + side * self.frequencies, 1.0)
            block[:, self.drifts] /= np.maximum(gains, finest)
            block[:, self.swings] /= (1 - decays) ** 2 + decays * gains
        return block
