"""Which harmonics a series holds, and first values of all the variances, by Whittle's likelihood.

There are too many sources to choose a variance for each, so they are sums of a few *patterns*.
Each wave of the trend is one. Over a season's harmonics, a pattern is a power of their number, or
follows their own strength. The first pattern is the noise, with whatever is fixed relative to it.
"""

from dataclasses import dataclass, replace

import numpy as np

from mfshrink._types import Array
from mfshrink.fitting.reml import Score, minimise
from mfshrink.structures.seasonal.periodogram import FLOOR, Periodogram
from mfshrink.structures.seasonal.sources import Sources

_TOLERANCE = 0.01
_SCAN = 10.0 ** np.arange(11)  # times the least amount of a new pattern that would show
_SWING_CYCLES = 12  # in fewer, swings of many weak harmonics would pass for any correlated noise
_FALSE_LINES = 0.01  # the chance that noise passes for a strong harmonic
_CLEAR_GAIN = 5.0  # in twice the log likelihood


@dataclass(frozen=True)
class Mixture:
    """Patterns, as rows of variances of the sources, and the amount of each."""

    patterns: Array
    amounts: Array

    def white(self) -> Array:
        """The noise in each pattern."""
        return np.append(1, FLOOR * self.patterns[1:].sum(axis=1))

    def variances(self) -> Array:
        """Those of the sources, over that of the noise."""
        return self.amounts @ self.patterns / self.noise

    @property
    def noise(self) -> float:
        return float(self.amounts @ self.white())

    def extended(self, *patterns: Array) -> "Mixture":
        """With more patterns, whose amounts are not yet known."""
        every = np.vstack([self.patterns, *patterns])
        return Mixture(
            every, np.append(self.amounts, np.full(len(every) - len(self.amounts), np.nan))
        )

    def only(self, active: Array) -> "Mixture":
        """Without the other sources, and the patterns that this empties."""
        patterns = np.vstack([self.patterns[:1], self.patterns[1:] * active])
        kept = np.append(True, patterns[1:].any(axis=1))
        return Mixture(patterns[kept], self.amounts[kept])


def _over_harmonics(sources: Sources, kind: slice, laws: list[Array], cycles: float = 0) -> Array:
    """A pattern for each law, in each season of which the series holds so many cycles."""
    seasons = np.flatnonzero(cycles * sources.periods <= sources.length)
    patterns = np.zeros((len(seasons), len(laws), sources.size))
    patterns[..., kind] = np.array(laws) * (sources.seasons == seasons[:, None, None])
    return patterns.reshape(-1, sources.size)


class Whittle:
    """The fit to a periodogram. `given` holds variances over the noise's, or NaN to choose them.

    Noise may have `inflation` times its usual power in a line.

    Attributes
    ----------
    mixture
        The best amounts of all the patterns.
    strong
        Which harmonics stand clear of the noise, and so have their own strength as their shape.
    """

    def __init__(self, sources: Sources, gram: Periodogram, given: Array, inflation: Array) -> None:
        self.sources, self.gram, is_free = sources, gram, np.isnan(given)
        mixture = Mixture(np.nan_to_num(given)[None], np.full(1, np.nan))
        mixture = mixture.extended(np.eye(sources.waves.stop, sources.size)).only(is_free)
        mixture = self.fitted(mixture, slice(gram.lines.start))
        noise = self._design(replace(mixture, patterns=mixture.patterns * (sources.parts == 0)))
        # The number of series counts twice, since the error in each one's scale fattens the tail.
        limit = np.log(len(sources.numbers) * gram.n_series**2 / _FALSE_LINES) * inflation
        self.strong = gram.peaks > limit * (noise[gram.lines] @ mixture.amounts)
        self.strengths = own = gram.power[gram.lines] / gram.gain * self.strong
        flat, falling, steep = (
            sources.is_slow / sources.numbers**power for power in (0.0, 2.0, 4.0)
        )
        mixture = mixture.extended(
            _over_harmonics(sources, sources.shapes, [own, flat, falling, steep]),
            _over_harmonics(sources, sources.drifts, [own, flat, falling]),
        )
        # Swings come last, or they might cover a drift's peak and leave it no way in.
        laws = [own, falling, sources.numbers == 1]
        swings = _over_harmonics(sources, sources.swings, laws, _SWING_CYCLES)
        self.mixture = self.fitted(
            self.fitted(mixture.only(is_free)).extended(swings).only(is_free)
        )

    def _design(self, mixture: Mixture) -> Array:
        return self.gram.design @ mixture.patterns.T + mixture.white()

    def fitted(self, mixture: Mixture, rows: slice = slice(None)) -> Mixture:
        """With the best amounts, from those that are positive, or else a scan of each in turn."""
        design, power = self._design(mixture)[rows], self.gram.power[rows]
        counts = self.gram.counts[rows]

        def score_at(lams: Array) -> Score:
            total = design @ (1 / lams)
            shares, ratios = design / (lams * total[:, None]), counts * power / total
            value = counts @ np.log(total) + ratios.sum()
            df, penalty = counts @ shares, ratios @ shares
            # Fisher's information, scaled as an average one. That itself would be ruled by any
            # sharp peak, and make all the patterns look alike.
            scaled = shares * np.sqrt(penalty / df)
            return Score(df, penalty, scaled.T * counts @ scaled, value)

        typical = (design / power[:, None]).max(axis=0)
        amounts = np.where(mixture.amounts > 0, mixture.amounts, 1 / typical)
        if not np.isnan(mixture.amounts[0]):
            # A drift whose power lies away from its harmonic is also at a minimum when it is 0.
            for new in np.flatnonzero(np.isnan(mixture.amounts)):
                trials = amounts[new] * _SCAN
                totals = design @ amounts + np.outer(trials - amounts[new], design[:, new])
                amounts[new] = trials[((np.log(totals) + power / totals) @ counts).argmin()]
        # The search goes only so far beyond what it is told is typical.
        best = minimise(score_at, typical / _SCAN[-1], start=1 / amounts, tolerance=_TOLERANCE)
        return replace(mixture, amounts=1 / np.append(best.tried[0], best.lams[1:]))

    def measures(self, mixture: Mixture) -> tuple[Array, Array]:
        """The df of each pattern, and the standard error of its amount were the others known."""
        design = self._design(mixture)
        ratios = design / (design @ mixture.amounts)[:, None]
        counts = self.gram.counts
        return counts @ ratios * mixture.amounts, np.sqrt(2 / (counts @ ratios**2))

    def active(self, n_pairs: float) -> tuple[Array, Array]:
        """The sources with clear evidence; and with them the next best, up to so many pairs."""
        sources, gram, mixture = self.sources, self.gram, self.mixture
        total = self._design(mixture) @ mixture.amounts
        variances = mixture.amounts @ mixture.patterns
        used = np.flatnonzero(variances)
        shares = np.minimum(gram.design[:, used] * variances[used] / total[:, None], 1 - 1e-12)
        gains, df = np.zeros((2, sources.size))
        losses = (gram.power / total)[:, None] * shares / (1 - shares) + np.log1p(-shares)
        gains[used], df[used] = gram.counts @ losses, gram.counts @ shares
        drifting, swinging = (
            gains[kind] > _CLEAR_GAIN for kind in (sources.drifts, sources.swings)
        )
        shaped = self.strong | drifting | (gains[sources.shapes] > _CLEAR_GAIN)
        # The slowest harmonics come first among those that seem to hold nothing.
        promise = df[sources.shapes] + df[sources.drifts] + 0.5 * sources.is_slow / sources.numbers
        spare, wider = int(max(n_pairs - shaped.sum() - swinging.sum(), 0)), shaped.copy()
        wider[np.argsort(np.where(shaped, np.inf, -promise), kind="stable")[:spare]] = True
        trend = np.ones(sources.waves.stop, bool)
        return np.r_[trend, shaped, drifting, swinging], np.r_[trend, wider, wider, swinging]
