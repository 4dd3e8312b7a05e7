"""Probed levels of expression, improved by borrowing from columns of like length.

Were the columns orthogonal, LoE would be ``G_jj / (G_jj + lam)``. Probes measure only the shortfall
from that, which is often nearly the same for columns of the same length. So each estimate moves
towards its neighbours', as far as sampling error explains their scatter but never out of its own
interval: the limited translation rule of Efron and Morris (1972). An unusual predictor adds real
scatter, so it is hardly moved. Intervals stay those of the unbiased estimates.
"""

from dataclasses import replace

import numpy as np

from mfshrink._types import Array
from mfshrink.estimate import Estimate

_NEIGHBOURS = 200
_LEAST_GROUPS = 5
_FURTHEST = 3  # standard errors


class Pooling:
    """Groups of predictors, from each one's LoE under orthogonality."""

    def __init__(self, orthogonal: Array) -> None:
        inside = np.flatnonzero((orthogonal > 0) & (orthogonal < 1))
        self.order = inside[np.argsort(orthogonal[inside], kind="stable")]
        self.orthogonal = orthogonal[self.order]
        self.unit = self.orthogonal * (1 - self.orthogonal)
        self.n_groups = len(inside) // _NEIGHBOURS
        self.groups = np.arange(len(inside)) * self.n_groups // max(1, len(inside))

    def _group_means(self, values: Array) -> Array:
        return (np.bincount(self.groups, values) / np.bincount(self.groups))[self.groups]

    def __call__(self, unbiased: Estimate) -> Estimate:
        if self.n_groups < _LEAST_GROUPS or unbiased.n_probes < 2:
            return unbiased
        own, noise = unbiased.value[self.order], unbiased.stderr[self.order]
        gaps = (self.orthogonal - own) / self.unit
        gaps -= self._group_means(gaps)
        explained, scatter = (self._group_means(x**2) for x in (noise / self.unit, gaps))
        share = explained / np.maximum(np.maximum(scatter, explained), 1e-300)
        wanted = own + share * gaps * self.unit
        moved = np.clip(wanted, own - _FURTHEST * noise, own + _FURTHEST * noise)
        moved = np.clip(moved, *(end[self.order] for end in unbiased.interval))
        value, stderr = unbiased.value.copy(), unbiased.stderr.copy()
        value[self.order] = moved
        # The floor is the error of a group's own mean and scatter.
        left = np.maximum(1 - share, np.sqrt(2 / _NEIGHBOURS)) * noise**2
        stderr[self.order] = np.minimum(np.sqrt(left + (wanted - moved) ** 2), noise)
        return replace(unbiased, value=value, stderr=stderr)
