"""Traces of a grid smoother with gaps, with the smoother of a complete grid as control variate."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.smoothers.pencil import PencilSampler
from mfshrink.linalg.measure import Measure
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.grid.pencil import GridPencil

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

    def __init__(self, pencil: GridPencil, lam: float) -> None:
        from scipy.ndimage import uniform_filter

        penalty, weights = pencil.setup.penalty, pencil.weights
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
        self._modes = pencil.setup.modes(tuple(counts.astype(int).tolist()))
        self.nodes = self._modes.nodes(level)
        self._means = self._modes.analyse(self._scale**2, 2)

    def correction(self, probes: Array) -> Measure:
        """For each probe, the mean measure less the probe's own: zero on average."""
        weights = self._means - self._modes.analyse(self._scale * probes) ** 2
        weights[np.isinf(self.nodes[:, 0])] = 0  # the probes of a pencil leave out the trend
        return Measure(self.nodes, weights)


class GridTraceSampler(PencilSampler):
    """Samples of tr(A) and tr(A^2), less the sampling error of the control's traces."""

    pencil: GridPencil
    _caches = (*PencilSampler._caches, "_controls")

    def __init__(
        self,
        pencil: GridPencil,
        lams: Sequence[float] | Array,
        request: TraceRequest,
        max_iter: int | None,
    ) -> None:
        super().__init__(pencil, lams, request, max_iter, pencil.nullity)
        self.method = "control variate"

    @cached_property
    def _controls(self) -> list[Control]:
        return [Control(self.pencil, lam) for lam in self.lams]

    def forms(self, vectors: Array) -> Array:
        forms, rows = super().forms(vectors), []
        for lam, control in zip(self.lams, self._controls, strict=True):
            correction, kept = control.correction(vectors), RIDGE.kept(control.nodes, lam)
            rows += [correction.integrate(kept**power) for power in self.request.powers]
        forms[0] += rows
        return forms
