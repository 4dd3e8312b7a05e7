"""The coarse grids of the geometric multigrid. Nothing here depends on lam.

A coarse grid holds the coefficients of B-splines of degree `order`, which reproduce the
polynomials that the penalty leaves alone, right up to a free edge. Differences of a spline are a
spline of the differenced coefficients, so the Galerkin operator with its mass matrices lumped is
again weights plus weighted squared differences. One stencil kernel therefore serves every level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges
from mfshrink.structures.grid.fields import Axis, Stencil, binomials

# An axis with so few differences has no slow wave left but the polynomials.
_SHORT = 2

Table = tuple[Array, Array, int]  # a sparse matrix: each row's columns and values, and their number


def _table(sources: Array, shares: Array) -> Table:
    """Flat, and with the even number of terms that the kernels take."""
    if sources.shape[1] % 2:
        sources, shares = (
            np.hstack([sources, sources[:, :1]]),
            np.hstack([shares, 0 * shares[:, :1]]),
        )
    return sources.ravel(), shares.ravel(), sources.shape[1]


@dataclass(frozen=True)
class _Filter:
    """A matrix of this `shape` in polyphase form, with one row of `offsets` and `taps` a phase.

    Row ``i * phases + p`` holds ``taps[p]`` in the columns ``i * step + offsets[p]`` that exist.
    """

    shape: tuple[int, int]
    offsets: Array
    taps: Array
    step: int = 1

    @classmethod
    def dense(cls, matrix: Array) -> "_Filter":
        return cls(matrix.shape, np.indices(matrix.shape)[1], matrix)

    @classmethod
    def identity(cls, length: int) -> "_Filter":
        return cls((length, length), np.zeros((1, 1), np.int64), np.ones((1, 1)))

    @cached_property
    def rows(self) -> tuple[Array, Array]:
        """The columns and values of every row."""
        turns, phases = np.divmod(np.arange(self.shape[0]), len(self.taps))
        sources = self.step * turns[:, None] + self.offsets[phases]
        inside = np.minimum(np.maximum(sources, 0), self.shape[1] - 1)
        return inside, self.taps[phases] * (inside == sources)

    def __matmul__(self, values: Array) -> Array:
        return np.einsum("ij,ij...->i...", self.rows[1], values[self.rows[0]])


def _kron(outer: _Filter, inner: _Filter) -> Table:
    (first, left), (second, right) = outer.rows, inner.rows
    sources = first[:, None, :, None] * inner.shape[1] + second[:, None]
    shape = len(first) * len(second), -1
    return _table(sources.reshape(shape), (left[:, None, :, None] * right[:, None]).reshape(shape))


class Transfer:
    """The Kronecker product of a filter for each axis, between fields with these pitches."""

    def __init__(self, filters: Sequence[_Filter], source_pitch: int, pitch: int) -> None:
        slabs, rows, columns = filters
        self._tables = _kron(slabs, rows), _table(columns.offsets, columns.taps)
        count, source_count = np.multiply(slabs.shape, rows.shape).tolist()
        along = columns.shape[0], pitch, len(columns.taps), columns.step
        self._sizes = count, source_count * source_pitch, source_pitch, *along
        self.size = count * pitch

    def __call__(self, out: Array, x: Array) -> Array:
        from mfshrink.structures.grid.kernels import MARGIN, transfer

        room = 2 * self._sizes[2] + 4 * MARGIN

        def piece(start: int, stop: int) -> None:
            transfer(out, x, *self._tables, self._sizes, np.zeros(room, x.dtype), start, stop)

        map_ranges(piece, out.size // self._sizes[4], x.size + out.size)
        return out


@dataclass(frozen=True)
class Coarsening:
    """The step from one grid to the next.

    The prolongation is `widen`, along the columns, and then `deepen`, which the smoother applies.
    `pool` carries weights down. `spread` is the ratio of the penalty's largest eigenvalue to the
    least that the coarse grid cannot represent, which is the range left to the smoother.
    """

    coarse: "Grid"
    restrict: Transfer
    widen: Transfer
    deepen: Table
    pool: Transfer
    spread: float


@dataclass(frozen=True)
class _Line:
    """An axis on its way down, with the prolongations that lead back to the finest grid."""

    axis: Axis
    strength: float
    prolongations: tuple[_Filter, ...] = ()


# A coarser line, and the matrices that prolong from it, restrict to it and pool weights on it.
_Move = tuple[_Line, _Filter, _Filter, _Filter]


def _halve(line: _Line, order: int) -> _Move:
    """Keep the B-splines at twice the spacing."""
    # Coarse cell c has the share taps[t] in fine cell 2 c + 1 - t.
    taps, length = np.append(binomials(order + 1) / 2**order, 0), len(line.axis.mass)
    shape, ahead = (length, (length + 1 + order) // 2), np.arange((order + 3) // 2)
    prolongation = _Filter(shape, np.array([ahead, ahead]), taps.take([2 * ahead + 1, 2 * ahead]))
    restriction = _Filter(shape[::-1], 1 - np.arange(order + 2)[None], taps[None, :-1], 2)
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
    return collapsed, _Filter.dense(basis), _Filter.dense(basis.T), _Filter.dense(pooling)


def _move(line: _Line, order: int, chosen: bool) -> _Move:
    if not chosen:
        identity = _Filter.identity(len(line.axis.mass))
        return line, identity, identity, identity
    return (_collapse if len(line.axis.stiffness) <= _SHORT else _halve)(line, order)


class Grid:
    """One of a series of ever coarser grids, each made when it is first wanted."""

    def __init__(self, stencil: Stencil, lines: Sequence[_Line] = ()) -> None:
        self.stencil = stencil
        self._lines = lines or [_Line(a, a.stiffness.max(initial=0.0)) for a in stencil.axes]

    @cached_property
    def coarsening(self) -> Coarsening | None:
        """None if no two cells are coupled.

        Only the stiffest axes are coarsened, so unequal lam is evened out on the way down.
        """
        fine, order = self.stencil, self.stencil.order
        strengths = [line.strength for line in self._lines]
        if not any(strengths):
            return None
        chosen = [strength >= max(strengths) / 2**order for strength in strengths]
        spread = 2**order * sum(strengths) / min(compress(strengths, chosen))
        moves = (_move(line, order, flag) for line, flag in zip(self._lines, chosen, strict=True))
        lines, prolong, restrict, pool = zip(*moves, strict=True)
        coarse = Stencil([line.axis for line in lines], order)
        wide, narrow = fine.shape[2], coarse.shape[2]
        pooling = down = Transfer(restrict, wide, narrow)
        if any(first is not second for first, second in zip(pool, restrict, strict=True)):
            pooling = Transfer(pool, wide, narrow)
        widen = Transfer([*map(_Filter.identity, coarse.lengths[:2]), prolong[2]], narrow, wide)
        return Coarsening(Grid(coarse, lines), down, widen, _kron(*prolong[:2]), pooling, spread)
