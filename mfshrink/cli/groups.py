"""Many series in the rows of one table, laid side by side for the batched kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.series.gaps import LongGaps
from mfshrink.structures.series.kernels.launch import LANES

# A block may have this many cells to a row of the table, or be too small for that to matter.
_PADDING, _SMALL = 4, 2**15


@dataclass(frozen=True)
class Block:
    """Some groups on one axis, where each has gaps at the points that are the others' alone.

    Attributes
    ----------
    rows, places, members
        Rows of the table; and for each, its place on the axis and its group's among `groups`.
    x
        The position of each place, or None for even steps.
    """

    groups: Array
    rows: Array
    places: Array
    members: Array
    x: Array | None

    def laid_out(self, values: Array, blank: float) -> Array:
        """From the table's (rows, columns) to (places, groups, columns)."""
        block = np.full((self.places.max() + 1, len(self.groups), values.shape[1]), float(blank))
        block[self.places, self.members] = values[self.rows]
        return block


def _ranks(is_first: Array) -> Array:
    """Each item's place within its run."""
    index = np.arange(len(is_first))
    return index - np.maximum.accumulate(np.where(is_first, index, 0))


class Groups:
    """The rows of each group, in the order of x or else of the table. `codes` count from 0."""

    def __init__(self, codes: Array, x: Array | None) -> None:
        self.x, self.sizes = x, np.bincount(codes)
        self.order = np.argsort(codes, kind="stable") if x is None else np.lexsort((x, codes))
        self.starts = np.cumsum(self.sizes) - self.sizes
        is_first = np.diff(codes[self.order], prepend=-1) > 0
        if x is None:
            self._slots, self._distinct, self._copies = _ranks(is_first), None, 1
            self.is_new_point = np.ones(len(codes), bool)
            return
        # Groups share a place where they share an x; a tie within a group needs one more.
        self._distinct, points = np.unique(x[self.order], return_inverse=True)
        self.is_new_point = is_first | (np.diff(points, prepend=-1) != 0)
        ties = _ranks(self.is_new_point)
        self._copies = int(ties.max()) + 1
        self._slots = points * self._copies + ties

    def distinct_points(self, seen: Array) -> Array:
        """For each group and column of the mask, the number of positions that it holds."""
        points = np.flatnonzero(self.is_new_point)
        held = np.logical_or.reduceat(seen[self.order], points)
        return np.add.reduceat(held, np.searchsorted(points, self.starts), dtype=np.int64)

    def blocks(self, chosen: Array, pads: bool = True) -> Iterator[Block]:
        """The chosen groups. Unless it `pads`, a block's groups have all the same points."""
        last = self._slots[self.starts + self.sizes - 1]
        keys = self.sizes[chosen], last[chosen], self._slots[self.starts[chosen]]
        pending = [chosen[np.lexsort(keys)]] if len(chosen) else []
        while pending:
            sizes = self.sizes[groups := pending.pop()]
            members = np.repeat(np.arange(len(groups)), sizes)
            ranks = self.starts[groups][members] + _ranks(np.diff(members, prepend=-1) > 0)
            slots, places = np.unique(self._slots[ranks], return_inverse=True)
            allowed = max(_PADDING * len(ranks), _SMALL) if pads else len(ranks)
            if len(slots) * len(groups) > allowed:
                unit = LANES if len(groups) > LANES else 1  # fewer series take as long as these
                pending += np.split(groups, [-(-len(groups) // (2 * unit)) * unit])[::-1]
                continue
            x = None if self._distinct is None else self._distinct[slots // self._copies]
            yield Block(groups, self.order[ranks], places, members, x)

    def long_gaps(self, missing: Array, rule: LongGaps, x: Any) -> Array:
        """The rule, for all the groups at once: an observed copy of each end keeps them apart."""
        at = np.column_stack([self.starts, self.starts + self.sizes]).ravel()
        rows = np.insert(self.order, at, self.order[at - np.tile([0, 1], len(self.starts))])
        is_real = np.insert(np.ones(len(self.order), bool), at, False)
        is_long = rule.along(missing[rows] & is_real[:, None], None if x is None else x[rows])
        found = np.empty(missing.shape, bool)
        found[self.order] = is_long[is_real]
        return found & missing
