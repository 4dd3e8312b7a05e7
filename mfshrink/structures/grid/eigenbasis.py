"""The modes of a grid with one weight and no gaps. Nothing here is compiled."""

from functools import cached_property

from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.engines.eigenbasis import SignalEigenbasis
from mfshrink.structures.grid.modes import GridModes
from mfshrink.structures.grid.pencil import TREND_RESIDUE, GridSetup


class SeparableModes(DropsCaches, SignalEigenbasis):
    """Products of the eigenvectors along each axis."""

    method = "direct: separable eigenvectors"
    _caches = ("_modes",)
    _rounding = TREND_RESIDUE**2

    def __init__(self, setup: GridSetup, weight: float) -> None:
        self.setup, self.weight, self.size = setup, weight, setup.penalty.shape[0]

    @cached_property
    def _modes(self) -> GridModes:
        return GridModes(self.setup.penalty, self.setup.penalty.grid, self.setup.store)

    costs = property(lambda self: self._modes.values.ravel())  # type: ignore[assignment]

    def _amounts(self, y: Array) -> Array:
        return self._modes.analyse(y)

    def _signal(self, amounts: Array) -> Array:
        return self._modes.combine(amounts)

    def leverages(self, shares: Array) -> Array:
        return self._modes.combine(shares, 2)
