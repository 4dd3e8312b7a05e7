"""The smoothers of periodic series and grids."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import spans
from mfshrink._threads import map_ranges
from mfshrink._types import Array
from mfshrink.operators.periodic import PeriodicPenalty
from mfshrink.probing.routes import Eigenvalues
from mfshrink.smoothers.base import Smoother
from mfshrink.smoothers.filters import RIDGE, Filter

_CHUNK = 2**15


def relative_to(weight: float, symbol: Array) -> Array:
    """The eigenvalues of one weight relative to the penalty: infinite for a free wave."""
    with np.errstate(divide="ignore", over="ignore"):
        return weight / symbol


class FourierSmoother(Smoother):
    """A filter of a periodic grid with one weight and no gaps, which the FFT diagonalises."""

    lam: float

    def __init__(
        self, penalty: PeriodicPenalty, weight: float, lam: float, shrink: Filter = RIDGE
    ) -> None:
        super().__init__(penalty.shape[0])
        self.penalty, self.weight, self.lam, self.filter = penalty, weight, lam, shrink
        self.n_unit = penalty.nullity

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "kept"}

    def _at_each_wave(self, share: Any) -> Array:
        """In pieces that stay in the cache."""
        symbol = self.penalty.symbol
        shares = np.empty(symbol.size)

        def fill(start: int, stop: int) -> None:
            for piece in spans(stop - start, _CHUNK):
                nodes = relative_to(self.weight, symbol[start:stop][piece])
                shares[start:stop][piece] = share(nodes, self.lam)

        map_ranges(fill, symbol.size, 4 * symbol.size)
        return shares

    @cached_property
    def kept(self) -> Array:
        """The eigenvalue at each wave."""
        return self._at_each_wave(self.filter.kept)

    def apply(self, block: Array) -> Array:
        return block.copy() if self.lam == 0 else self.penalty.convolve(block, self.kept)

    def eigenvalues(self) -> Eigenvalues:
        return Eigenvalues(self.kept, self.penalty.counts, self._at_each_wave(self.filter.dropped))

    def exact_trace(self, power: int) -> float:
        return self.penalty.total(self.kept if power == 1 else self.kept**power)

    def exact_diagonal(self) -> Array:
        return np.full(self.shape[0], self.exact_trace(1) / self.shape[0])
