"""Series with gaps, side by side: each point's neighbours, and order statistics."""

from functools import cached_property

import numpy as np
from scipy.special import ndtri

from mfshrink._types import Array

Places = tuple[Array, Array]  # rows and columns


def ranked(ordered: Array, ranks: Array) -> Array:
    """One entry of each sorted column."""
    return ordered[np.clip(ranks, 0, len(ordered) - 1).astype(int), np.arange(ordered.shape[1])]


def median(block: Array) -> Array:
    """Of each column, without its NaN; quicker than `numpy.nanmedian`, and silent."""
    return ranked(np.sort(block, axis=0), (np.count_nonzero(block == block, axis=0) - 1) // 2)


def deviation(size: Array, quantile: float = 0.5) -> Array:
    """The standard deviation of normal noise whose magnitudes have this quantile."""
    return size / ndtri((1 + quantile) / 2)


def chosen(places: Places, which: Array) -> Places:
    return places[0][which], places[1][which]


class Observed:
    """Series in columns, in which a point's neighbours are the nearest that are not NaN."""

    def __init__(self, values: Array) -> None:
        self.values, self._gaps = values, np.isnan(values)
        self.counts = len(values) - np.count_nonzero(self._gaps, axis=0)
        self._has_gaps = bool(self.counts.min() < len(values))

    @cached_property
    def _rows(self) -> Array:
        return np.argsort(self._gaps, axis=0, kind="stable")

    @cached_property
    def _ranks(self) -> Array:
        return np.cumsum(~self._gaps, axis=0) - 1

    def packed(self) -> Array:
        """The values, with the gaps moved to the end."""
        return np.take_along_axis(self.values, self._rows, 0) if self._has_gaps else self.values

    def at(self, ranks: Array, columns: Array) -> Places:
        """The places of entries of `packed`."""
        return self._rows[ranks, columns] if self._has_gaps else ranks, columns

    def rank(self, places: Places) -> Array:
        return self._ranks[places] if self._has_gaps else places[0]

    def around(self, block: Array, places: Places, reach: int, *, slide: bool = False) -> Array:
        """A window of `block` for each place. At an end it is cut short, or else slides inward."""
        counts, start = self.counts[places[1]], self.rank(places) - reach
        if slide:
            start = np.maximum(np.minimum(start, counts - 2 * reach - 1), 0)
        ranks = start + np.arange(2 * reach + 1)[:, None]
        inside = (ranks >= 0) & (ranks < counts)
        return np.where(inside, block[self.at(ranks * inside, places[1])], np.nan)
