"""Where else REML may have a minimum.

A user's matrix can hold directions of very different lengths, from its units or from columns that
nearly repeat. The criterion then has a minimum for each scale that holds signal. Fisher scoring
climbs from tiny lams to the lowest of them, and falls from huge ones to the highest. Scans along
single lams find those between.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.fitting import reml
from mfshrink.structures.additive.routes import HEAVY
from mfshrink.structures.additive.system import System

_NEAR_COPY = 1e-8  # the share of a column's squared length that a near copy of it adds
_UNEVEN = 1e3  # a ratio of squared lengths within which minima seldom part
_SCANNED, _STRIDE = 8, 3.0  # the most lams that are scanned, and the step in log lam
_TOLERANCE = 0.1  # of a descent from another start, and the least gain that counts


def _scales(system: System, is_free: Array) -> Iterator[tuple[int, Array, bool]]:
    """For each matrix: its lam, those that halve its columns, and whether all are factorised."""
    design, j = system.design, 0
    given = {i for t in design.terms if design.bases[t.basis].kind == "block" for i in t.lams}
    for block in design.blocks:
        if len(block.spectra) and j in given and is_free[j] and not block.is_orthogonal:
            lengths, spectrum = system.residual_diagonal[block.columns], block.spectra[0]
            is_seen = (lengths > 0) & (spectrum > 0)
            is_exact = np.isin(block.columns[is_seen], system.route.core) | system.route.is_exact
            lams = lengths[is_seen] / spectrum[is_seen]
            if len(lams) and (is_exact.all() or lams.max() > HEAVY * np.median(lams)):
                yield j, lams, is_exact.all()
        j += len(block.spectra)


class Scouts:
    """Rough descents from other starts, which keep the `best` minimum and its `typical` lams."""

    def __init__(
        self,
        system: System,
        found: reml.Optimum,
        score_at: Callable[[Array], reml.Score],
        value_at: Callable[[Array], float],
    ) -> None:
        self.system, self.best, self.typical = system, found, system.typical
        self.score_at, self.value_at, self.has_others = score_at, value_at, False

    def _descend(self, start: Array) -> None:
        typical = np.minimum(np.where(self.best.is_free, start, np.inf), self.typical)
        with suppress(ConvergenceError):  # rounding may rule out so extreme a start
            other = reml.minimise(
                self.score_at, typical, start=start, is_free=self.best.is_free, tolerance=_TOLERANCE
            )
            rise = reml.rise(self.score_at, self.best, other)
            self.has_others |= abs(rise) > 1
            if rise < -_TOLERANCE:
                self.best, self.typical = other, typical

    def _scan(self, j: int, lams: Array) -> None:
        """Descend from the lowest dip along one lam, other than the one that holds the best."""
        logs = np.arange(np.log(_NEAR_COPY * lams.min()), np.log(lams.sum()) + 2 * _STRIDE, _STRIDE)
        points, values = np.tile(self.best.tried, (len(logs), 1)), np.full(len(logs) + 2, np.inf)
        points[:, j] = np.exp(logs)
        for place, point in enumerate(points, 1):
            with suppress(ConvergenceError):
                values[place] = self.value_at(point)
        is_dip = (values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:])
        is_dip &= np.abs(logs - np.log(self.best.tried[j]).clip(logs[0], logs[-1])) > _STRIDE
        if is_dip.any():
            self._descend(points[is_dip][np.argmin(values[1:-1][is_dip])])

    def search(self) -> None:
        """Conjugate gradients are slow at a tiny lam, so they try one only within the core."""
        scales, first = list(_scales(self.system, self.best.is_free)), self.best.tried
        low, high = first.copy(), first.copy()
        for j, lams, is_exact in scales:
            low[j], high[j] = _NEAR_COPY * lams.min() if is_exact else first[j], lams.sum()
        for start in low, high:
            if (start != first).any():
                self._descend(start)
        if self.system.route.is_exact:
            for j, lams, _ in sorted(scales, key=lambda s: s[1].min() / s[1].max())[:_SCANNED]:
                if self.has_others or lams.max() > _UNEVEN * lams.min():
                    self._scan(j, lams)
