"""The coarse grids of the geometric multigrid. Nothing here depends on lam.

A coarse grid holds the coefficients of B-splines of degree `order`, which reproduce the
polynomials that the penalty leaves alone, right up to a free edge. Differences of a spline are a
spline of the differenced coefficients, so the Galerkin operator with its mass matrices lumped is
again weights plus weighted squared differences. One stencil kernel therefore serves every level.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mfshrink._types import Array
from mfshrink.operators.fields import NO_CELLS, Axis, Stencil, binomials, over_rows

# An axis with so few differences has no slow wave left but the polynomials.
_SHORT = 2


@dataclass(frozen=True)
class _Mixing:
    """A sparse matrix as two equally wide tables: each row's column numbers and values."""

    sources: Array
    shares: Array

    @classmethod
    def of(cls, matrix: sp.csr_array) -> "_Mixing":
        counts = np.diff(matrix.indptr)[:, None]
        terms = np.arange(counts.max())
        entries = matrix.indptr[:-1, None] + np.minimum(terms, counts - 1)
        shares = np.where(terms < counts, matrix.data[entries], 0.0)
        return cls(matrix.indices[entries].astype(np.uint32), shares)

    def kron(self, inner: "_Mixing", inner_length: int) -> "_Mixing":
        sources = self.sources[:, None, :, None] * inner_length + inner.sources[:, None]
        shares = self.shares[:, None, :, None] * inner.shares[:, None]
        rows = len(self.sources) * len(inner.sources)
        return _Mixing(sources.reshape(rows, -1), shares.reshape(rows, -1))


class _TensorMap:
    """The Kronecker product of one sparse matrix for each axis, applied to fields."""

    def __init__(self, matrices: list[sp.csr_array]) -> None:
        planes, rows, self._columns = (_Mixing.of(sp.csr_array(matrix)) for matrix in matrices)
        self._rows = planes.kron(rows, matrices[1].shape[1])

    def shrink(self, out: Array, x: Array, between: Array) -> None:
        """Set the coarse field `out` to the map of the fine field `x`."""
        from mfshrink._kernels.stencil import mix_columns, mix_rows

        over_rows(mix_rows, between, x, self._rows.sources, self._rows.shares, NO_CELLS)
        over_rows(mix_columns, out, between, self._columns.sources, self._columns.shares)

    def expand(self, out: Array, x: Array, between: Array, scale: Array) -> None:
        """Add to the fine field `out` the map of the coarse field `x`, times `scale`."""
        from mfshrink._kernels.stencil import mix_columns, mix_rows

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
    prolongations: tuple[sp.csr_array, ...] = ()


def _subdivision(length: int, degree: int) -> sp.csr_array:
    """The matrix that takes B-spline coefficients to `length` of them at half the spacing."""
    fine, tap = np.divmod(np.arange(length * (degree + 2)), degree + 2)
    twice_coarse = fine + tap - 1
    used = twice_coarse % 2 == 0
    shares = binomials(degree + 1)[tap[used]] / 2**degree
    starts = np.searchsorted(fine[used], np.arange(length + 1))
    return sp.csr_array((shares, twice_coarse[used] // 2, starts))


def _halve(line: _Line, order: int) -> tuple[_Line, sp.csr_array, sp.csr_array]:
    prolongation = _subdivision(len(line.axis.mass), order)
    restriction = sp.csr_array(prolongation.T)
    stiffness = line.axis.stiffness
    stiffness = np.add.reduceat(stiffness, np.arange(0, len(stiffness), 2)) / 4**order
    axis = Axis(restriction @ line.axis.mass, stiffness)
    coarse = _Line(axis, line.strength / 4**order, (*line.prolongations, prolongation))
    return coarse, prolongation, restriction


def _collapse(line: _Line, order: int) -> tuple[_Line, sp.csr_array, sp.csr_array]:
    """Keep only the unpenalised polynomials, in the orthonormal basis that is most localised."""
    basis = values = np.vander(np.linspace(-1, 1, len(line.axis.mass)), order)
    for prolongation in reversed(line.prolongations):
        values = prolongation @ values
    orthonormal, triangle = np.linalg.qr(values)
    _, rotation = np.linalg.eigh(orthonormal.T * np.linspace(-1, 1, len(values)) @ orthonormal)
    basis = basis @ np.linalg.solve(triangle, rotation)
    pooling = (basis**2 / (line.axis.mass @ basis**2)).T
    return _Line(Axis(np.ones(order), np.empty(0)), 0.0), sp.csr_array(basis), sp.csr_array(pooling)


def _coarsen(line: _Line, order: int) -> tuple[_Line, sp.csr_array, sp.csr_array]:
    short = len(line.axis.stiffness) <= _SHORT
    return (_collapse if short else _halve)(line, order)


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
        prolongations = [sp.eye_array(len(line.axis.mass), format="csr") for line in lines]
        poolings = list(prolongations)
        for index in np.flatnonzero(chosen):
            lines[index], prolongations[index], poolings[index] = _coarsen(lines[index], order)
        steps.append(
            Coarsening(
                Stencil([line.axis for line in lines], order),
                _TensorMap([matrix.T for matrix in prolongations]),
                _TensorMap(prolongations),
                _TensorMap(poolings),
                spread,
            )
        )
    return steps
