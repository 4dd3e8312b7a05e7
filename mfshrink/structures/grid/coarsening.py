"""The coarse grids of the geometric multigrid. Nothing here depends on lam.

A coarse grid holds the coefficients of B-splines of degree `order`, which reproduce the
polynomials that the penalty leaves alone, right up to a free edge. Differences of a spline are a
spline of the differenced coefficients, so the Galerkin operator with its mass matrices lumped is
again weights plus weighted squared differences. One stencil kernel therefore serves every level.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.grid.fields import NO_CELLS, Axis, Stencil, binomials, over_rows

# An axis with so few differences has no slow wave left but the polynomials.
_SHORT = 2


@dataclass(frozen=True)
class _Mixing:
    """A sparse matrix as two equally wide tables: each row's column numbers and values."""

    sources: Array
    shares: Array

    @classmethod
    def of(cls, rows: Array, columns: Array, values: Array) -> "_Mixing":
        """The matrix with these entries, which leave no row empty."""
        counts = np.bincount(rows)[:, None]
        terms = np.arange(counts.max())
        starts = np.cumsum(counts, axis=0) - counts
        entries = np.argsort(rows, kind="stable")[starts + np.minimum(terms, counts - 1)]
        return cls(columns[entries].astype(np.uint32), values[entries] * (terms < counts))

    @classmethod
    def dense(cls, matrix: Array) -> "_Mixing":
        columns = np.arange(matrix.shape[1], dtype=np.uint32)
        return cls(np.tile(columns, (len(matrix), 1)), np.ascontiguousarray(matrix))

    @classmethod
    def identity(cls, length: int) -> "_Mixing":
        return cls(np.arange(length, dtype=np.uint32)[:, None], np.ones((length, 1)))

    def __matmul__(self, values: Array) -> Array:
        return np.einsum("ij,ij...->i...", self.shares, values[self.sources])

    def kron(self, inner: "_Mixing", inner_length: int) -> "_Mixing":
        sources = self.sources[:, None, :, None] * inner_length + inner.sources[:, None]
        shares = self.shares[:, None, :, None] * inner.shares[:, None]
        rows = len(self.sources) * len(inner.sources)
        return _Mixing(sources.reshape(rows, -1), shares.reshape(rows, -1))


class _TensorMap:
    """The Kronecker product of one sparse matrix for each axis, applied to fields."""

    def __init__(self, matrices: Sequence[_Mixing], source: Stencil) -> None:
        planes, rows, self._columns = matrices
        self._rows = planes.kron(rows, source.lengths[1])

    def shrink(self, out: Array, x: Array, between: Array) -> None:
        """Set the coarse field `out` to the map of the fine field `x`."""
        from mfshrink.structures.grid.kernels import mix_columns, mix_rows

        over_rows(mix_rows, between, x, self._rows.sources, self._rows.shares, NO_CELLS)
        over_rows(mix_columns, out, between, self._columns.sources, self._columns.shares)

    def expand(self, out: Array, x: Array, between: Array, scale: Array) -> None:
        """Add to the fine field `out` the map of the coarse field `x`, times `scale`."""
        from mfshrink.structures.grid.kernels import mix_columns, mix_rows

        over_rows(mix_columns, between, x, self._columns.sources, self._columns.shares)
        over_rows(mix_rows, out, between, self._rows.sources, self._rows.shares, scale)


@dataclass(frozen=True)
class Coarsening:
    """The step from one grid to the next.

    `pool` carries weights down. `spread` is the ratio of the penalty's largest eigenvalue to the
    least that the coarse grid cannot represent, which is the range left to the smoother.
    """

    coarse: Stencil
    restrict: _TensorMap
    prolong: _TensorMap
    pool: _TensorMap
    spread: float


@dataclass(frozen=True)
class _Line:
    """An axis on its way down, with the prolongations that lead back to the finest grid."""

    axis: Axis
    strength: float
    prolongations: tuple[_Mixing, ...] = ()


# A coarser line, and the matrices that prolong from it, restrict to it and pool weights on it.
_Move = tuple[_Line, _Mixing, _Mixing, _Mixing]


def _halve(line: _Line, order: int) -> _Move:
    """Keep the B-splines at twice the spacing."""
    fine, tap = np.divmod(np.arange(len(line.axis.mass) * (order + 2)), order + 2)
    coarse, skipped = np.divmod(fine + tap - 1, 2)
    fine, coarse, tap = (values[skipped == 0] for values in (fine, coarse, tap))
    shares = binomials(order + 1)[tap] / 2**order
    prolongation, restriction = _Mixing.of(fine, coarse, shares), _Mixing.of(coarse, fine, shares)
    stiffness = line.axis.stiffness
    stiffness = np.add.reduceat(stiffness, np.arange(0, len(stiffness), 2)) / 4**order
    axis = Axis(restriction @ line.axis.mass, stiffness)
    halved = _Line(axis, line.strength / 4**order, (*line.prolongations, prolongation))
    return halved, prolongation, restriction, restriction


def _collapse(line: _Line, order: int) -> _Move:
    """Keep only the unpenalised polynomials, in the orthonormal basis that is most localised."""
    basis = values = np.vander(np.linspace(-1, 1, len(line.axis.mass)), order)
    for prolongation in reversed(line.prolongations):
        values = prolongation @ values
    orthonormal, triangle = np.linalg.qr(values)
    _, rotation = np.linalg.eigh(orthonormal.T * np.linspace(-1, 1, len(values)) @ orthonormal)
    basis = basis @ np.linalg.solve(triangle, rotation)
    pooling = (basis**2 / (line.axis.mass @ basis**2)).T
    collapsed = _Line(Axis(np.ones(order), np.empty(0)), 0.0)
    return collapsed, _Mixing.dense(basis), _Mixing.dense(basis.T), _Mixing.dense(pooling)


def _move(line: _Line, order: int, chosen: bool) -> _Move:
    if not chosen:
        identity = _Mixing.identity(len(line.axis.mass))
        return line, identity, identity, identity
    return (_collapse if len(line.axis.stiffness) <= _SHORT else _halve)(line, order)


def coarsenings(fine: Stencil) -> list[Coarsening]:
    """Every step from the given grid down to one on which no two cells are coupled.

    Each step coarsens only the stiffest axes, so unequal lam is evened out on the way down.
    """
    order = fine.order
    lines = [_Line(axis, axis.stiffness.max(initial=0.0)) for axis in fine.axes]
    steps = []
    while (strongest := max(line.strength for line in lines)) > 0:
        strengths = [line.strength for line in lines]
        chosen = [strength >= strongest / 2**order for strength in strengths]
        spread = 2**order * sum(strengths) / min(np.compress(chosen, strengths))
        moves = (_move(line, order, flag) for line, flag in zip(lines, chosen, strict=True))
        lines, prolong, restrict, pool = map(list, zip(*moves, strict=True))
        coarse = Stencil([line.axis for line in lines], order)
        maps = _TensorMap(restrict, fine), _TensorMap(prolong, coarse), _TensorMap(pool, fine)
        steps.append(Coarsening(coarse, *maps, spread))
        fine = coarse
    return steps
