"""Blocks of coefficients, each in coordinates that make its penalties diagonal if it can be.

Coordinates are numbered as the columns of the design are. A block's `rotation` takes them to the
coefficients of its columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._types import Array


@dataclass(frozen=True, eq=False)
class Kronecker:
    """The Kronecker product of matrices. A number stands for the identity of that size."""

    factors: tuple[Array | int, ...]

    def mapped(self, change: Callable[[Array], Array]) -> "Kronecker":
        return Kronecker(tuple(f if isinstance(f, int) else change(f) for f in self.factors))

    def __call__(self, block: Array) -> Array:
        before, width = 1, block.shape[1]
        for factor in self.factors:
            if isinstance(factor, int):
                before *= factor
                continue
            block = block.reshape(before, factor.shape[1], -1)
            block = block[:, :, 0] @ factor.T if block.shape[2] == 1 else factor @ block
            before *= len(factor)
        return block.reshape(before, width)

    @cached_property
    def T(self) -> "Kronecker":
        return self.mapped(np.transpose)

    def variances(self, squares: Array) -> Array:
        """The diagonal of ``K' diag(squares) K``."""
        return self.T.mapped(np.square)(squares[:, None])[:, 0]


@dataclass(frozen=True, eq=False)
class Projection:
    """The orthogonal projection off the null space of a penalty, which `fit` projects on."""

    fit: Callable[[Array], Array]

    def __call__(self, block: Array) -> Array:
        return block - self.fit(np.ascontiguousarray(block))

    @property
    def T(self) -> "Projection":
        return self

    def variances(self, squares: Array) -> Array:
        return squares


@dataclass(frozen=True, eq=False)
class Block:
    """Some coordinates, and the penalties on them.

    Attributes
    ----------
    columns
        Their numbers, ascending. They are consecutive if there is a rotation.
    spectra
        The diagonal of each penalty: (lams, size). A coordinate that none reaches is unpenalised.
    unused
        A mask of the coordinates that are held at 0.
    is_orthogonal
        Whether no row meets two of the columns, so that their Gram matrix is diagonal.
    marginal_penalties
        For a spline too large to be sure of a dense factor: its penalty along each axis, in terms
        of the coefficients, or the size of an axis that has none.
    penalty
        A large `Penalty` that is not diagonal. `spectra` then gives only its scale.
    """

    columns: Array
    spectra: Array
    unused: Array | bool = False
    rotation: Kronecker | Projection | None = None
    is_orthogonal: bool = False
    marginal_penalties: tuple[Any, ...] | None = None
    penalty: Any = None

    @property
    def size(self) -> int:
        return len(self.columns)

    @property
    def span(self) -> slice:
        return slice(int(self.columns[0]), int(self.columns[-1]) + 1)


class Rotations:
    """The rotations of all the blocks that lie among some ascending columns, acting on those."""

    def __init__(self, blocks: Sequence[Block], columns: Array) -> None:
        self.parts: list[tuple[slice, Any]] = []
        for block in blocks:
            first, last = np.searchsorted(columns, [block.span.start, block.span.stop])
            if block.rotation is not None and last > first:
                self.parts.append((slice(first, last), block.rotation))

    def _each(self, block: Array, apply: Callable[[Any, Array], Array]) -> Array:
        block = block.copy() if self.parts else block
        for own, rotation in self.parts:
            block[own] = apply(rotation, block[own])
        return block

    def to_coefficients(self, block: Array) -> Array:
        return self._each(block, lambda rotation, rows: rotation(rows))

    def adjoint(self, block: Array) -> Array:
        return self._each(block, lambda rotation, rows: rotation.T(rows))

    def congruence(self, matrix: Array) -> Array:
        """T'MT, for a symmetric M."""
        return self.adjoint(self.adjoint(matrix).T) if self.parts else matrix

    def variances(self, squares: Array) -> Array:
        """The diagonal of ``T' diag(squares) T``."""
        return self._each(squares, lambda rotation, own: rotation.variances(own))


def spline_modes(differences: Array, centre: Array) -> tuple[Array, Array]:
    """A basis that makes a difference penalty diagonal, smoothest first; and that diagonal.

    The first vector is constant. The others are orthonormal, and orthogonal to `centre`.
    """
    size = len(centre)
    others = np.linalg.qr(centre[:, None], "complete")[0][:, 1:]
    # Singular values of D keep the digits that the small eigenvalues of D'D would lose.
    _, singular, turn = np.linalg.svd(differences @ others)
    values = np.concatenate([np.zeros(size - len(singular)), singular[::-1] ** 2])
    return np.column_stack([np.full(size, size**-0.5), others @ turn[::-1].T]), values


def along_axes(values: Sequence[Array | int]) -> Array:
    """For each array among the axes of a product, its entry at every coordinate: (arrays, size)."""
    shape = [v if isinstance(v, int) else len(v) for v in values]
    grids = np.meshgrid(*(np.zeros(v) if isinstance(v, int) else v for v in values), indexing="ij")
    rows = [grid.ravel() for grid, v in zip(grids, values, strict=True) if not isinstance(v, int)]
    return np.reshape(rows, (len(rows), math.prod(shape)))


def kronecker_sum(penalties: Sequence[Any], lams: Array) -> Any:
    """The sum over the penalised axes of lam times that axis's penalty, as a sparse matrix."""
    units = [sp.eye_array(p if isinstance(p, int) else p.shape[0]) for p in penalties]
    axes = [axis for axis, penalty in enumerate(penalties) if not isinstance(penalty, int)]
    return sum(
        lam * reduce(sp.kron, [*units[:axis], penalties[axis], *units[axis + 1 :]]).tocsr()
        for lam, axis in zip(lams, axes, strict=True)
    )
