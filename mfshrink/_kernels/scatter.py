"""How many threads add up X'T, without a copy of the whole result for each.

Each thread takes a piece of the rows. It adds the columns that it often meets into slots of its
own, and keeps its rows of T. A second pass gives every column to one thread, which adds up that
column's slots, and its other entries times their rows of T. Time and memory so grow with the
entries, and not with the threads times the columns.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mfshrink._kernels.arguments import NOTHING, frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, prefetch, store
from mfshrink._types import Array
from mfshrink.parallel.threads import side_by_side

_OFTEN = 8  # entries of a column that make a slot cheaper than a second look at each
_SPARE = 8  # slots that take the other entries: with one, each addition would wait for the last
_MOST_SLOTS = 2**16 - _SPARE
_RUN = 6  # a thread owns runs of 2 to this power of columns, so that no two share a cache line
_AHEAD = 16


@kernel(allocates=False)
def count_columns(indices: Array, counts: Array) -> None:
    for column in indices:
        counts[column] += 1


@kernel(allocates=False)
def _count_terms(counts: Array, least: int, lengths: Array) -> None:
    for run in range((counts.size >> _RUN) + 1):
        terms = 0
        for count in counts[run << _RUN : (run + 1) << _RUN]:
            terms += 1 if count >= least else count
        lengths[run % lengths.size] += terms


@kernel(allocates=False)
def _list_terms(
    starts: Array,
    indices: Array,
    values: Array,
    slots: Array,
    least: int,
    source: int,
    places: Array,
    targets: Array,
    terms: tuple[Array, Array, Array],
) -> None:
    """Turn the counts in `slots` into slots, and list each thread's terms from its place on."""
    (columns, sources, factors), slot, owners = terms, _SPARE, np.uint32(places.size)
    for column in range(slots.size):
        if slots[column] < least:
            slots[column] = column % _SPARE
            continue
        owner = np.uint32(column >> _RUN) % owners
        place = places[owner]
        columns[place], sources[place], places[owner] = column, source + slot, place + 1
        if factors.size:
            factors[place] = 1.0
        slots[column], slot = slot, slot + 1
    for row in range(starts.size - 1):
        for at in range(starts[row], starts[row + 1]):
            target = targets[at] = slots[indices[at]]
            if target < _SPARE:
                owner = np.uint32(indices[at] >> _RUN) % owners
                place = places[owner]
                columns[place], sources[place] = indices[at], source + slot + row
                places[owner] = place + 1
                if factors.size:
                    factors[place] = values[at]


@kernel(allocates=False)
def _collect(
    columns: Array, sources: Array, factors: Array, buffer: Array, out: Array, lanes: Any
) -> None:
    width = np.uint64(len(lanes))
    for at in range(columns.size):
        prefetch(buffer, sources[min(at + _AHEAD, columns.size - 1)] * width)
        term, place = load(buffer, sources[at] * width, lanes), columns[at] * width
        if factors.size:
            term = factors[at] * term
        store(out, place, load(out, place, lanes) + term)


class Scatter:
    """The plan for these pieces of the rows of a CSR matrix with so many `columns`.

    Attributes
    ----------
    targets
        Each entry's slot within its piece.
    slots, kept
        For each piece, where its slots and its rows of T lie in a buffer of `size` rows.
    """

    def __init__(
        self, starts: Array, indices: Array, values: Array, columns: int, pieces: Sequence[slice]
    ) -> None:
        def survey(rows: slice) -> tuple[Any, ...]:
            counts, lengths = np.zeros(columns, np.uint32), np.zeros(len(pieces), np.int64)
            count_columns(indices[starts[rows.start] : starts[rows.stop]], counts)
            least, kept = _OFTEN, rows.stop - rows.start
            if np.count_nonzero(counts) <= min(_MOST_SLOTS, kept + np.sum(counts >= least)):
                least, kept = 1, 0  # slots for all take less room than T would
            while (slots := np.count_nonzero(counts >= least)) > _MOST_SLOTS:
                least += least // 2
            _count_terms(counts, least, lengths)
            return counts, least, lengths, (_SPARE + slots, kept)

        surveys = side_by_side([partial(survey, rows) for rows in pieces])
        counts, leasts, lengths, sizes = zip(*surveys, strict=True)
        ends = np.cumsum([0, *np.ravel(sizes)]).tolist()
        parts = list(map(slice, ends, ends[1:]))
        self.pieces, self.size, self.slots, self.kept = pieces, ends[-1], parts[::2], parts[1::2]
        places = np.cumsum([0, *np.transpose(lengths).ravel()])  # by owner, and then by piece
        total, targets = places[-1], np.empty(len(indices), np.uint16)
        terms = (*np.empty((2, total), np.uint32), np.empty(total if values.size else 0))

        def fill(piece: int) -> None:
            rows, own = pieces[piece], places[piece : -1 : len(pieces)].copy()
            arrays = starts[rows.start : rows.stop + 1], indices, values
            _list_terms(*arrays, counts[piece], leasts[piece], ends[2 * piece], own, targets, terms)

        side_by_side([partial(fill, piece) for piece in range(len(pieces))])
        self.targets, firsts = frozen(targets), places[:: len(pieces)]
        self._terms = [
            [frozen(array[own]) if array.size else NOTHING for array in terms]
            for own in map(slice, firsts, firsts[1:])
            if own.stop > own.start
        ]

    def collect(self, buffer: Array, out: Array, lanes: tuple[int, ...]) -> None:
        """Add what the pieces left in the buffer to `out`."""
        side_by_side([partial(_collect, *terms, buffer, out, lanes) for terms in self._terms])
