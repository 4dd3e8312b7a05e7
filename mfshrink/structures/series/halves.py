"""One long series as two, which threads filter from its ends to its middle.

The penalty reads the same in either direction, so the second half is an ordinary series in
reverse. Where the two filters meet, each tells the other all that its half has to say.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import side_by_side, thread_count
from mfshrink.structures.series.kernels import whittaker
from mfshrink.structures.series.kernels.factor import absorb, at, minimise, multiply
from mfshrink.structures.series.kernels.filters import advance, likelihood
from mfshrink.structures.series.kernels.launch import LANES

_LONG = 2**18  # points: on fewer, joining the halves in Python costs a tenth of a pass


def are_worthwhile(y: Array, lams: Array, threads_a_group: float) -> bool:
    """Whether the series is long, and each group of lanes could have so many threads."""
    if len(y) < _LONG or lams.dtype.kind != "f":
        return False
    return thread_count() >= max(2, threads_a_group * -(-len(lams) // LANES))


class Halves:
    """The filters of both halves, for a kernel's first three `inputs` and its `shared` arguments.

    Attributes
    ----------
    factors
        Where each half's filter ends, with a row for each entry.
    """

    def __init__(self, inputs: Sequence[Array], shared: Sequence[Any], operations: float) -> None:
        stiffness, spacing, self._order, self._spline = shared
        self._inputs, self._size, count = inputs, len(inputs[0]), inputs[2].shape[1]
        self._shared = shared, (stiffness[::-1], spacing[::-1], *shared[2:])
        self._lengths = self._size // 2, self._size - self._size // 2
        self._totals = np.empty((2, 3 + at(len(self._order) + 1, 0), count))
        self.factors, nothing = self._totals[:, 3:], np.empty((0, count))

        def run(side: int, inputs: list[Array], shared: Sequence[Any]) -> None:
            columns = [*inputs, self._totals[side], nothing, nothing]
            likelihood(columns, shared, cells=0, operations=operations / 2)

        self.each(run)

    def each(self, run: Callable[..., None], *outputs: Array) -> None:
        """Call ``run(side, columns, shared)`` on both halves of the inputs and these outputs."""

        def half(side: int, array: Array) -> Array:
            is_by_point = len(array) == self._size
            return array[:: 1 - 2 * side][: self._lengths[side]] if is_by_point else array

        columns = [[half(side, array) for array in (*self._inputs, *outputs)] for side in (0, 1)]
        side_by_side([partial(run, side, columns[side], self._shared[side]) for side in (0, 1)])

    def _joined(self, side: int) -> tuple[list[Array], list[Array]]:
        """The whole series' factor at the end of one half, and the ratios of the steps across."""
        factor, mirror, order = list(self.factors[side]), list(self.factors[1 - side]), self._order
        end, lam = self._lengths[side] - 1, self._inputs[2][0]
        across = range(end + (1 if self._spline else len(order)), end, -1)
        ratios = [advance(mirror, lam, t, *self._shared[side]) for t in across]
        if self._spline:  # the mirror's slope has the other sign
            absorb(factor, order, [mirror[at(1, 0)], 1.0, 0.0], mirror[at(1, 1)])
            absorb(factor, order, [mirror[at(2, 0)], mirror[at(2, 1)], -1.0], mirror[at(2, 2)])
        else:
            whittaker.merge(factor, mirror, order)
        factor[0] = factor[0] + mirror[0]
        return factor, ratios

    @np.errstate(all="ignore")
    def totals(self) -> Array:
        """Those of `likelihood`, for the whole series."""
        (factor, ratios), (first, second) = self._joined(0), self._totals
        product = first[1] * second[1], first[2] + second[2]
        for place in (at(i, i) for i in range(1, len(self._order) + 1)):
            ratios += [*self.factors[:, place], 1 / factor[place]]
        for ratio in ratios:
            product = multiply(product, ratio)
        return np.array([factor[0], *product])

    @np.errstate(all="ignore")
    def last_state(self, side: int) -> Array:
        """The fit's state at the end of one half."""
        state: list[Any] = [None] * (1 + len(self._order))
        minimise(self._joined(side)[0], self._order, state)
        return np.array(state[1:])
