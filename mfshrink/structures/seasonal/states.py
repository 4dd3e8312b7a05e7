"""The state-space form of some of the sources, as the tables that the kernels read."""

from collections.abc import Callable

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.seasonal.sources import BEND, WALK, Sources

RUN = 32  # steps between changes of frame


def _tiles(blocks: Array) -> Array:
    """2 x 2 blocks, on the first two axes with pairs last, as (..., states, 4) tiles."""
    blocks = np.moveaxis(blocks, (0, 1), (-2, -1))
    tiles = np.zeros((*blocks.shape[:-3], blocks.shape[-3] // 2, 4, 4))
    tiles[..., :2, :2], tiles[..., 2:, 2:] = blocks[..., 0::2, :, :], blocks[..., 1::2, :, :]
    return tiles.reshape(*blocks.shape[:-3], -1, 4)


def transitions(motions: Array, steps: Array) -> Array:
    """The powers of each pair's transition, as a (2, 2, steps, pairs) array.

    A pair decays, and either turns (a harmonic's two phases) or shears (a level and its slope).
    """
    (decay, frequency), k = motions, steps[:, None]
    cos, sin = np.cos(2 * np.pi * k * frequency), np.sin(2 * np.pi * k * frequency)
    return decay**k * np.array([[cos, np.where(frequency == 0, k, sin)], [-sin, cos]])


class States:
    """A pair of states for the trend, and for each wave, harmonic and swing that is `active`.

    Attributes
    ----------
    pairs
        The source that drives each pair. The walk shares the bend's, and a shape its drift's.
    size
        The number of states, which is padded to a multiple of 4.
    rows
        The vector that reads the series from the states, at each step of a run.
    turns
        The transition over a run, as it multiplies a row on the right; and its transpose.
    """

    def __init__(self, sources: Sources, active: Array) -> None:
        self.sources, drives = sources, active.copy()
        drives[sources.drifts] |= drives[sources.shapes]
        drives[sources.shapes], drives[BEND], drives[WALK] = False, True, False
        self.pairs = np.flatnonzero(drives)
        first = np.append(self.pairs, self.pairs[-1:]) if len(self.pairs) % 2 else self.pairs
        is_steady = (first >= sources.drifts.start) & (first < sources.drifts.stop)
        second = np.where(is_steady, first - len(sources.numbers), WALK)
        motions, k = sources.motions[:, first], np.arange(RUN + 1.0)
        is_real = np.arange(len(first)) < len(self.pairs)
        powers = transitions(motions, k) * is_real
        self.rows = np.moveaxis(powers[0, :, :RUN], 0, -1).reshape(RUN, -1)
        self.turns = np.stack([_tiles(powers[:, :, RUN].swapaxes(0, 1)), _tiles(powers[:, :, RUN])])
        self.size = self.rows.shape[1]

        # The covariance of each step's shocks, and in a last row that of the first state.
        shocks, back = sources.shocks[:, first], transitions(motions, -k)
        main = np.einsum("iakp,ap,jakp->ijkp", back, shocks, back)
        step = powers[:, :, 1] * (motions[0] < 1)  # what fades starts in its steady state
        kept = np.einsum("iap,jbp->pijab", step, step).reshape(-1, 4, 4)
        steady = np.linalg.solve(np.eye(4) - kept, main[:, :, 0].reshape(4, -1).T[:, :, None])
        main[:, :, RUN] = steady.T.reshape(2, 2, -1)
        other = np.zeros_like(main)
        other[0, 0, :, 0], other[:, :, RUN, is_steady] = 1, np.eye(2)[:, :, None]
        self._units = np.stack([_tiles(main * is_real), _tiles(other * is_real)])
        self._feeds = np.repeat([first, second], 2, axis=1)

    def noise(self, variances: Array) -> Array:
        """The tiles of the shocks' covariance at each step of a run, and of the first state's."""
        first, second = variances[self._feeds]
        return self._units[0] * first[:, None] + self._units[1] * second[:, None]

    def by_source(self, tiles: Array) -> Array:
        """The adjoint of `noise`."""
        sums = np.einsum("skij,kij->si", self._units, tiles)
        return np.bincount(self._feeds.ravel(), sums.ravel(), self.sources.size)

    def readout(self, chosen: Array) -> Array:
        """As `rows`, for the sum of the chosen sources."""
        return self.rows * chosen[self._feeds[0]]

    def covariance(self, variances: Array) -> Callable[[Array], Array]:
        """The product with the covariance of the series that these variances make, row by row."""
        from mfshrink.structures.seasonal.kernels import covariance_times

        noise = self.noise(variances)
        used = np.repeat(noise.reshape(RUN + 1, -1, 16).any(axis=(0, 2)), 4)
        tables = [table.compress(used, axis=1) for table in (self.rows, self.turns, noise)]

        def times(block: Array) -> Array:
            out, size = np.zeros(block.shape), tables[0].shape[1]
            for u, image in zip(block, out, strict=True) if size else ():
                ends, sums = np.zeros((-(-len(u) // RUN), size)), np.zeros((RUN + 2, size))
                covariance_times(*tables, u, image, ends, sums)
            return out

        return times
