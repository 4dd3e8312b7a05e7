"""The control variate of a grid with free edges."""

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.control import CompleteGridControl
from mfshrink.structures.grid.modes import GridModes, ModeStore
from mfshrink.structures.grid.penalty import GridPenalty

# Modes that the smoother damps this many times add next to no variance.
_DAMPING = 30.0
# With more modes than this along an axis, df is so large that plain probes do well.
_MOST_MODES = 512
_MOST_MODE_ENTRIES = 2**22
# Along one axis, the height of the smoother's kernel times its reach.
_PEAK = 0.35


class Control(CompleteGridControl):
    """The complete grid's smoother is cut to its low modes."""

    def __init__(self, penalty: GridPenalty, store: ModeStore, weights: Array, lam: float) -> None:
        lengths, usual = np.array(penalty.grid), float(np.median(weights[weights > 0]))
        stiffness = lam * np.array(penalty.factors) / usual
        reach = np.minimum(stiffness ** (0.5 / penalty.order), lengths)  # in cells
        self._grid, self._widths = penalty.grid, 2 * np.floor(1.5 * reach + 0.25).astype(int) + 1
        leverage = np.prod(_PEAK / np.maximum(reach, _PEAK))
        level = self._rescale(weights, usual, leverage, 0.5 * len(lengths) / penalty.order)

        needed = lengths * _DAMPING ** (0.5 / penalty.order) / np.pi / np.maximum(reach, 1e-3)
        most = np.minimum(_MOST_MODES, _MOST_MODE_ENTRIES // lengths)
        counts = np.maximum(np.minimum(2 ** np.ceil(np.log2(needed + 8)), most), 2 * penalty.order)
        self._modes = GridModes(penalty, counts.astype(int).tolist(), store)
        self.nodes = self._modes.nodes(level)
        self._means = self._modes.analyse(self._scale**2, 2)

    def _averaged(self, weights: Array) -> Array:
        from scipy.ndimage import uniform_filter

        local = uniform_filter(weights.reshape(self._grid), self._widths).ravel()
        return np.maximum(local, weights / np.prod(self._widths, dtype=float))

    def _squares(self, block: Array) -> Array:
        return self._modes.analyse(block) ** 2
