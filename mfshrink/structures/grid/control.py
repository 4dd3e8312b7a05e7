"""Traces of a grid smoother with gaps, with the smoother of a complete grid as control variate."""

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.measure import Measure
from mfshrink.structures.grid.modes import GridModes, ModeStore
from mfshrink.structures.grid.penalty import GridPenalty

# Modes that the smoother damps this many times add next to no variance.
_DAMPING = 30.0
# With more modes than this along an axis, df is so large that plain probes do well.
_MOST_MODES = 512
_MOST_MODE_ENTRIES = 2**22
# Along one axis, the height of the smoother's kernel times its reach.
_PEAK = 0.35


class Control:
    """``U Q U``: Q is the smoother of a complete grid, cut to its low modes, and U is diagonal.

    U holds the root of each weight relative to its neighbours', so the operator is close to the
    symmetric form of the smoother near `lam`. Its trace is known exactly, at every lam.
    """

    def __init__(self, penalty: GridPenalty, store: ModeStore, weights: Array, lam: float) -> None:
        from scipy.ndimage import uniform_filter

        observed = weights > 0
        lengths = np.array(penalty.grid)
        usual = np.median(weights[observed])
        stiffness = lam * np.array(penalty.factors) / usual
        reach = np.minimum(stiffness ** (0.5 / penalty.order), lengths)  # in cells
        # A weight that pins its cell cuts it off from its neighbours (Sherman and Morrison).
        leverage = np.prod(_PEAK / np.maximum(reach, _PEAK))
        pinning = 1 + leverage * np.maximum(weights / usual - 1, 0)
        weights = weights / pinning
        widths = 2 * np.floor(1.5 * reach + 0.25).astype(int) + 1
        local = uniform_filter(weights.reshape(penalty.grid), widths).ravel()
        local = np.maximum(local[observed], weights[observed] / np.prod(widths, dtype=float))
        level = float(np.median(local))
        # Where the weights are far lighter than that, the smoother is far flatter than Q.
        flatness = np.minimum(1, 2 * local / level) ** (0.5 * len(lengths) / penalty.order)
        self._scale = np.zeros((len(weights), 1))
        self._scale[observed, 0] = np.sqrt((weights / pinning)[observed] * flatness / local)

        needed = lengths * _DAMPING ** (0.5 / penalty.order) / np.pi / np.maximum(reach, 1e-3)
        most = np.minimum(_MOST_MODES, _MOST_MODE_ENTRIES // lengths)
        counts = np.maximum(np.minimum(2 ** np.ceil(np.log2(needed + 8)), most), 2 * penalty.order)
        self._modes = GridModes(penalty, counts.astype(int).tolist(), store)
        self.nodes = self._modes.nodes(level)
        self._means = self._modes.analyse(self._scale**2, 2)

    def correction(self, probes: Array) -> Measure:
        """For each probe, the mean measure less the probe's own: zero on average."""
        weights = self._means - self._modes.analyse(self._scale * probes) ** 2
        weights[np.isinf(self.nodes[:, 0])] = 0  # the probes of a pencil leave out the trend
        return Measure(self.nodes, weights)
