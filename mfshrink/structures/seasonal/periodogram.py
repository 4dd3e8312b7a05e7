"""The periodogram of complete series, split into the harmonics' lines and what lies between.

The series are tapered, and the harmonics are regressed out, so that neither a
trend nor a strong season leaks. The rest is averaged in bins that narrow towards each harmonic.
"""

import numpy as np
from scipy import fft

from mfshrink._types import Array
from mfshrink.structures.seasonal.sources import Sources

FLOOR = 1e-9  # of the noise variance, over that of a source: a sharper fit would lose its digits
_SLOPE = 0.01  # the cycles in the series of a sine that stands for its slope
_NEAREST, _WIDENING = 1.5, 1.6  # the edges of bins beside a harmonic, in cycles in the series
_RAMP_PERIODS, _LEAST_RAMP = 8, 0.1  # the taper's rise, in longest periods and in the series
_REACH = 16  # ordinates to each side, from which a harmonic's regression takes a share


def _dirichlet(frequencies: Array, length: int) -> Array:
    """The means of cosines about the centre of so many steps."""
    whole = np.rint(frequencies)
    rest = frequencies - whole
    return np.sinc(rest * length) / np.sinc(rest) * (1 - 2 * (whole * (length - 1) % 2))


class _Taper:
    """Its square is flat with ramps at the ends: a box, convolved with half a sine wave.

    Attributes
    ----------
    cost
        The ordinates that are worth an independent one.
    """

    def __init__(self, length: int, ramp: float) -> None:
        self._pulse = int(min(ramp, length / 2)) + 1
        self._box = length + 1 - self._pulse
        rise = np.cumsum(np.sin(np.pi * (np.arange(self._pulse) + 0.5) / self._pulse))
        rise, self.squares = rise[:-1] / rise[-1], np.ones(length)
        self.squares[: len(rise)], self.squares[length - len(rise) :] = rise, rise[::-1]
        self.total = float(self._box)
        self.cost = length * (self.squares @ self.squares) / self.total**2

    def sums(self, frequencies: Array) -> Array:
        """Of its square times cosines about its centre."""
        shift = 0.5 / self._pulse
        pulse = sum(_dirichlet(frequencies + side, self._pulse) for side in (-shift, shift))
        pulse /= 2 * _dirichlet(np.array(shift), self._pulse)
        return self._box * _dirichlet(frequencies, self._box) * pulse

    def losses(self, offsets: Array) -> Array:
        """The share of white noise that regressing on a wave takes, so many ordinates from it."""
        length, times = len(self.squares), (np.arange(128) + 0.5) / 128
        coarse = np.sqrt(self.squares[(times * length).astype(int)])
        grid, mean = np.linspace(0, _REACH + 1, 8 * _REACH), np.mean(coarse**2)
        cosines = np.cos(2 * np.pi * np.outer(grid, times - 0.5)) / (len(times) * mean)
        plain, cubed = cosines @ coarse, cosines @ coarse**3
        return np.interp(np.abs(offsets), grid, plain * (2 * cubed - plain * self.cost * mean))


class _Waves:
    """A constant, a slope and the harmonics, at any step as the product of two small tables."""

    def __init__(self, harmonics: Array, length: int) -> None:
        self.length, self.frequencies = length, np.append([0, _SLOPE / length], harmonics)
        width = int(length**0.5) + 1
        starts = np.arange(0, length, width) - (length - 1) / 2
        self._fine = np.exp(2j * np.pi * np.outer(np.arange(width), self.frequencies)).view(float)
        self._coarse = np.exp(2j * np.pi * np.outer(starts, self.frequencies))

    def summed(self, amplitudes: Array) -> Array:
        """The series that have these complex amplitudes."""
        found = (amplitudes[:, None] * self._coarse.conj()).view(float) @ self._fine.T
        return found.reshape(len(found), -1)[:, : self.length]

    def regressed(self, block: Array, taper: _Taper) -> tuple[Array, Array]:
        """The amplitudes that fit each tapered row, and the periodogram at each harmonic."""
        every, length = self.frequencies, self.length
        padded = np.zeros((len(block), len(self._coarse), len(self._fine)))
        np.multiply(block, taper.squares, out=padded.reshape(len(block), -1)[:, :length])
        sums = np.einsum("ijk,jk->ik", (padded @ self._fine).view(complex), self._coarse)
        near, far = (taper.sums(every[:, None] + side * every) for side in (-1, 1))
        amplitudes, power = np.zeros(sums.shape, complex), np.zeros(sums.shape)
        for sign, phase, unused in (1, 1, 1), (-1, 1j, 0):  # about the centre, cosines ignore sines
            used = np.arange(len(every)) != unused
            gram = ((near + sign * far) / 2)[np.ix_(used, used)]
            gram[np.diag_indices_from(gram)] += 1e-10 * length
            found = np.linalg.solve(gram, (sums / phase).real.T[used]).T
            amplitudes[:, used] += phase * found
            power[:, used] += found**2 * gram.diagonal() * length / (2 * taper.cost * taper.total)
        return amplitudes, power[:, 2:]


def _edges(frequencies: Array, length: int) -> Array:
    """Of the bins, as frequencies."""
    centres = np.unique(np.append(frequencies, [0, 0.5]))
    offsets = _NEAREST * _WIDENING ** np.arange(np.log(length) / np.log(_WIDENING)) / length
    room = offsets < np.diff(centres)[:, None] / 2
    above, below = (centres[:-1, None] + offsets)[room], (centres[1:, None] - offsets)[room]
    even = np.geomspace(_NEAREST / length, 0.5, int(4 * np.log(length)))
    return np.concatenate([above, below, even])


class Periodogram:
    """That of some series together, each scaled to unpredictable changes of about 1.

    Attributes
    ----------
    power, counts
        The mean in each bin, and its degrees of freedom. The last rows are the harmonics' lines.
    design
        The expected power of each source at a variance of 1, in the same rows.
    peaks
        The most power at each harmonic in any one series.
    scales
        What each series was divided by.
    """

    def __init__(self, sources: Sources, block: Array) -> None:
        """This overwrites `block`, which has a series in each row."""
        self.n_series, length = block.shape
        harmonics, size = sources.frequencies, fft.next_fast_len(length, real=True)
        taper = _Taper(length, max(_RAMP_PERIODS * sources.periods.max(), _LEAST_RAMP * length))
        self._waves = _Waves(harmonics, length)
        self._amplitudes, lines = self._waves.regressed(block, taper)
        block -= self._waves.summed(self._amplitudes)
        block *= np.sqrt(taper.squares)
        ordinates = np.abs(fft.rfft(block, size)) ** 2 / taper.total
        # The share of each ordinate that the regression has left.
        reach = min(_REACH, (size - 1) // 2)
        near = np.rint(harmonics * size).astype(int)[:, None] + np.arange(-reach, reach + 1)
        taken = taper.losses((near / size - harmonics[:, None]) * length)
        near = np.minimum(np.abs(near), np.abs(size - near)).clip(0, size // 2)
        left = np.maximum(1 - np.bincount(near.ravel(), taken.ravel(), size // 2 + 1), 0.05)
        starts = np.unique(np.ceil(_edges(harmonics, length) * size).clip(1, size // 2).astype(int))
        counts = np.add.reduceat(left, starts)
        centres = np.add.reduceat(left * np.arange(len(left)), starts) / (counts * size)
        power = np.hstack([np.add.reduceat(ordinates, starts, axis=1) / counts, lines])
        self.gain = length / (2 * taper.cost)  # a line's power over its harmonic's variance
        power += FLOOR * lines.sum(axis=1, keepdims=True) / self.gain + 1e-100
        self.scales = np.exp(np.log(power[:, : len(counts)]) @ counts / (2 * counts.sum()))
        power /= self.scales[:, None] ** 2
        self.lines = slice(len(counts), None)
        self.power, self.peaks = power.mean(axis=0), power[:, self.lines].max(axis=0)
        counts = np.append(counts * length / (size * taper.cost), np.ones(len(harmonics)))
        self.counts = 2 * self.n_series * counts
        self.design = sources.densities(np.append(centres, harmonics), length)
        # A line is its harmonic's mean amplitude, which is left to the shape.
        self.design[self.lines, sources.drifts] = 0
        self.design[self.lines, sources.shapes] = self.gain * np.eye(len(harmonics))

    def seasons(self, chosen: Array) -> Array:
        """The sum of some harmonics in each series, at their mean amplitudes."""
        return self._waves.summed(self._amplitudes * np.append([0, 0], chosen))
