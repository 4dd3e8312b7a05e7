"""How unevenly a matrix's columns are scaled, and the choices of method that follow from it."""

from functools import cached_property

import numpy as np

from mfshrink._types import Array

# Each of these is a `ColumnScales.spread`, which bounds what Jacobi scaling can gain.
EVEN = 16.0  # below, it gains so little that a path does better to share one Krylov space
FEW_SOLVES_GAIN = 300.0  # above, a few preconditioned solves beat Lanczos on the Gram matrix
MANY_SOLVES_GAIN = 1e5  # above, so do dozens
BADLY_SCALED = 1e7  # above, the heavy columns drown the light in a Euclidean norm

_SAMPLED = 50_000  # columns that are enough to tell a typical length
_OUTLIERS = 8  # so few heavy columns cost Lanczos only a few steps each
_DUAL_OUTLIERS, _DUAL_SPREAD = 100, 1e6


class ColumnScales:
    """The order statistics of the positive squared column norms."""

    def __init__(self, squared_norms: Array) -> None:
        self._all = squared_norms
        live = self._live()
        self.count = len(live)
        self.median = float(np.median(live[:: 1 + len(live) // _SAMPLED]))
        self.least, self.largest = float(live.min()), float(live.max())

    def _live(self) -> Array:
        return self._all[self._all > 0] if self._all.any() else np.ones(1)

    @cached_property
    def _bulk(self) -> tuple[float, float]:
        """The least and the largest, without the lightest tenth and the heaviest few."""
        live = self._live()
        rank = self.count - 1 - min(_OUTLIERS, self.count // 100)
        return float(np.quantile(live, 0.1)), float(np.partition(live, rank)[rank])

    def spread(self, lam: float = 0.0, outlier_share: float | None = None) -> float:
        """``(largest + lam) / (least + lam)``, the ratio of the diagonal entries of D'D + lam I.

        With `outlier_share` it is that of the bulk, and the heaviest few count for this share.
        """
        light, heavy = (self.least, self.largest) if outlier_share is None else self._bulk
        return (max(heavy, (outlier_share or 0) * self.largest) + lam) / (light + lam)

    def allow_dual(self, n: int) -> bool:
        """Whether the bulk keeps its digits in DD' of size n, where columns cannot be rescaled."""
        count, needed = max(1, self.count - _DUAL_OUTLIERS), self.largest * n / _DUAL_SPREAD
        return bool(np.partition(self._live(), count - 1)[:count].sum() > needed)

    def effective_count(self, lam: float) -> float:
        """``sum(q)^2 / sum(q^2)`` for ``q = s / (s + lam)``: how many columns carry the df."""
        shares = self._all + lam
        np.divide(self._all, shares, out=shares)
        shares /= shares.max()
        return float(shares.sum() ** 2 / np.einsum("i,i", shares, shares))
