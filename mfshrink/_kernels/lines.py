"""Products of a sparse matrix with one vector, where its stored lines are few and very long.

A *line* is a row in CSR form or a column in CSC form, and its entries lie at sorted *places*.
Transposing such a matrix costs more than a whole solve. Here each thread takes a range of places,
so none needs a long output of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfshrink._kernels.arguments import frozen
from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import prefetch
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

_LINES_AHEAD, _PER_CACHE_LINE = 4, np.uint64(8)


@kernel(allocates=False)
def _first_entries(starts: Array, places: Array, place: int, out: Array) -> None:
    for line in range(out.size):
        low, high = starts[line], starts[line + 1]
        while low < high:
            middle = low + (high - low) // 2
            low, high = (middle + 1, high) if places[middle] < place else (low, middle)
        out[line] = low


@kernel(inline="always")
def _ask_ahead(line: int, starts: Array, stops: Array, places: Array, values: Array) -> None:
    ahead = min(line + _LINES_AHEAD, starts.size - 1)
    for at in range(starts[ahead], stops[ahead], _PER_CACHE_LINE):
        prefetch(values, at)
        prefetch(places, at)


@kernel(allocates=False)
def _spread(
    starts: Array, stops: Array, places: Array, values: Array, squared: bool, v: Array, out: Array
) -> None:
    for line in range(starts.size):
        _ask_ahead(line, starts, stops, places, values)
        factor = v[line]
        for at in range(starts[line], stops[line]):
            value = values[at]
            out[places[at]] += factor * (value * value if squared else value)


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def _collect(
    starts: Array, stops: Array, places: Array, values: Array, squared: bool, v: Array, out: Array
) -> None:
    for line in range(starts.size):
        _ask_ahead(line, starts, stops, places, values)
        total = 0.0
        for at in range(starts[line], stops[line]):
            value = values[at]
            total += v[places[at]] * (value * value if squared else value)
        out[line] = total


class Lines:
    """A float64 CSR or CSC matrix in canonical form. M has its lines as rows."""

    def __init__(self, matrix: Any) -> None:
        self.count, self.length = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
        self._starts, self._work = frozen(matrix.indptr.astype(np.int64)), matrix.nnz
        self._entries = (
            frozen(matrix.indices.view(f"u{matrix.indices.itemsize}")),
            frozen(matrix.data),
        )
        self._cuts: dict[int, Array] = {}

    def _cut(self, place: int) -> Array:
        """The first entry of each line that lies at or after a place."""
        if place not in self._cuts:
            cut = np.empty(self.count, np.uint64)
            if 0 < place < self.length:
                _first_entries(self._starts, self._entries[0], place, cut)
            else:
                cut[:] = self._starts[1:] if place else self._starts[:-1]
            self._cuts[place] = cut
        return self._cuts[place]

    def _on_threads(self, task: Callable[..., Any]) -> list[Any]:
        def part(first: int, last: int) -> Any:
            return task(slice(first, last), (self._cut(first), self._cut(last), *self._entries))

        return map_ranges(part, self.length, self._work)

    def _collected(self, arrays: tuple[Array, ...], vector: Array, squared: bool) -> Array:
        out = np.empty(self.count)
        _collect(*arrays, squared, frozen(vector), out)
        return out

    def collect(self, vector: Array, squared: bool = False) -> Array:
        """M @ vector, or the same with M's entries `squared`."""
        parts = self._on_threads(lambda _, arrays: self._collected(arrays, vector, squared))
        return np.sum(parts, axis=0)

    def spread(self, vector: Array, squared: bool = False) -> Array:
        """M' @ vector, or the same with M's entries `squared`."""
        out = np.zeros(self.length)
        self._on_threads(lambda _, arrays: _spread(*arrays, squared, frozen(vector), out))
        return out

    def gram(
        self, vector: Array, weights: Array | None, left: Array | None, offset: float
    ) -> tuple[Array, float]:
        """Mt and left't, for ``t = weights * (M' @ vector - offset * left)``."""
        between, shares = np.empty(self.length), np.ones(self.length) if left is None else left

        def task(own: slice, arrays: tuple[Array, ...]) -> tuple[Array, float]:
            np.multiply(shares[own], -offset, out=between[own])
            _spread(*arrays, False, frozen(vector), between)
            if weights is not None:
                between[own] *= weights[own]
            total = np.einsum("i,i", shares[own], between[own])
            return self._collected(arrays, between, False), total

        outs, totals = zip(*self._on_threads(task), strict=True)
        return np.sum(outs, axis=0), sum(totals)
