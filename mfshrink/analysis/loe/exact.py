"""The level of expression of any filter, from the decomposition.

A filter implies a penalty. Its inverse is a prior covariance C, of which the data explain a part
E, and LoE(J) = det(E_JJ) / det(C_JJ). Both are sums of positive terms, so nothing cancels.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import CHUNK_ENTRIES, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.linalg.decomposition import Decomposition
from mfshrink.structures.design.components import ComponentsSmoother
from mfshrink.structures.design.decomposed import kept_shares
from mfshrink.structures.design.directions import (
    has_null_space,
    implied_prior,
    lifted,
    n_free,
    prior_root,
    squared_loadings,
)
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.smoother import RegressionSmoother

# A sharp filter magnifies loadings that are only rounding error, so these count as zero.
_ZERO_LOADING = 1e-10
_MAGNIFIES = 1e6
TOUCHES_NULL_SPACE = 1e-7


class ExactExpression:
    """The penalised directions of one smoother, and the weight that its filter gives each."""

    def __init__(self, smoother: RegressionSmoother, regression: Regression) -> None:
        decomposition = regression.decomposition
        self.decomposition, self.free = decomposition, n_free(decomposition)
        self.device = regression.device
        self.mu = decomposition.eigenvalues[self.free :]
        self.kept = kept_shares(smoother.filter, self.mu, smoother.lam)[:, 0]
        self.prior, self.null_prior = implied_prior(smoother.filter, self.mu, smoother.lam)
        self.has_null_space = has_null_space(regression, decomposition)
        error = smoother.report.error if isinstance(smoother, ComponentsSmoother) else 0.0
        self.zero = max(_ZERO_LOADING, error)
        self.root: Array | None = None
        if regression.has_general_penalty:
            self.null_basis, self.balance, self.root = prior_root(regression, decomposition)
            self.is_free = np.linalg.norm(self.null_basis, axis=1) > TOUCHES_NULL_SPACE
            self.scale = np.linalg.norm(self.root, axis=1)
        else:
            mask = regression.penalty
            self.is_free = np.zeros(regression.shape[1], bool) if mask is None else mask == 0
            self.scale = np.ones(regression.shape[1])

    def singles(self, positions: Array | None = None) -> Array:
        """LoE(j) for every j, or for these."""
        zeros, chosen = np.zeros(self.free), slice(None) if positions is None else positions
        mu, kept, prior = (np.append(zeros, a) for a in (self.mu, self.kept, self.prior))
        weights = np.column_stack([prior * kept, prior, np.ones(len(mu))]) * mu[:, None]
        scales = self.scale[chosen, None] ** 2
        if positions is not None and len(positions) < len(mu):
            groups: Iterable[tuple[slice, Array]] = [(slice(None), self._rows(positions).T)]
        else:
            groups = (
                (group, columns[chosen])
                for group, columns in lifted(self.decomposition, self.device)
            )
        sums = np.zeros((len(scales), 3))
        for group, columns in groups:
            squares = np.square(columns, out=columns)
            magnified = np.abs(prior[group]) > _MAGNIFIES * self.null_prior
            if magnified.any():
                squares *= ~((squares * mu[group] < self.zero**2 * scales) & magnified)
            sums += to_host(squares @ weights[group])
        explained, total, reached = (sums / scales).T
        if self.has_null_space:
            total = total + self.null_prior * np.maximum(1 - reached, 0)
        levels = np.divide(explained, total, out=np.zeros(len(total)), where=total != 0)
        return np.where(self.is_free[chosen], 1.0, levels)

    def joint(self, positions: Array) -> float:
        """LoE(J)."""
        if self.root is None:
            contrasts = np.eye(len(positions))[:, ~self.is_free[positions]]
        else:
            contrasts = penalised_contrasts(self.null_basis[positions]) / self.balance[positions]
            factor: Any = np.linalg.qr(self.root[positions].T @ contrasts, "r")
            contrasts = np.linalg.solve(factor.T, contrasts.T).T
        whole = np.eye(contrasts.shape[1])
        if not whole.size:
            return 1.0
        if len(whole) > len(self.mu):
            return 0.0
        loadings = np.sqrt(self.mu)[:, None] * self._rows(positions)[self.free :] @ contrasts
        values, axes = np.linalg.eigh(whole - loadings.T @ loadings)
        unreached = (axes * np.sqrt(values * ((values > 1e-14) & self.has_null_space))).T
        rows = np.vstack([loadings, unreached])
        prior = np.append(self.prior, np.full(len(whole), self.null_prior))
        kept = np.append(self.kept, np.zeros(len(whole)))
        if prior.min() > 0 and prior.max() > _MAGNIFIES * prior.min():
            order = np.argsort(-prior, kind="stable")
            rows, kept = _graded_basis(rows[order], np.sqrt(prior[order]), self.zero), kept[order]
            prior = np.ones(len(prior))
        top, bottom = (np.linalg.slogdet(rows.T * w @ rows) for w in (prior * kept, prior))
        return float(bottom.sign and top.sign * bottom.sign * np.exp(top[1] - bottom[1]))

    def _rows(self, positions: Array) -> Array:
        """Some rows of L, as columns."""
        p = len(self.scale)
        groups = spans(len(positions), CHUNK_ENTRIES // max(self.decomposition.design.shape))
        units = (unit_block(p, positions[group], self.device) for group in groups)
        rows = (to_host(self.decomposition.lift_adjoint(block)) for block in units)
        return np.hstack([np.empty((self.decomposition.rank, 0)), *rows])


def penalised_contrasts(null_rows: Array) -> Array:
    """An orthonormal basis of the combinations of some coefficients that the penalty restrains."""
    left, singular, _ = np.linalg.svd(null_rows)
    return left[:, np.count_nonzero(singular > TOUCHES_NULL_SPACE) :]


def _graded_basis(rows: Array, scales: Array, zero: float) -> Array:
    """An orthonormal basis of the columns of ``scales[:, None] * rows``, for falling scales.

    The columns are first rotated into steps, so that a heavy row's rounding error cannot pass for
    a direction that only lighter rows have.
    """
    rows, leading = rows.copy(), []
    for column in range(rows.shape[1]):
        rest = rows[:, column:]
        lengths = np.linalg.norm(rest, axis=1)
        if lengths.max() <= zero:
            return np.zeros(rows.shape)
        leading.append(first := int(np.argmax(lengths > zero)))
        mirror = rest[first] / lengths[first]
        mirror[0] += np.copysign(1, mirror[0])
        rest -= np.outer(rest @ mirror, mirror / abs(mirror[0]))
        rest[:first], rest[first, 1:] = 0, 0
    return scipy.linalg.qr(rows * (scales[:, None] / scales[leading]), mode="economic")[0]


def ridgeless_pair(decomposition: Decomposition) -> tuple[Array, Array]:
    """The diagonals of the projection on the row space, and of the pseudo-inverse of G."""
    mu = decomposition.eigenvalues
    levels, variances = squared_loadings(decomposition, None, np.column_stack([mu, mu**0])).T
    return np.minimum(levels, 1), variances
