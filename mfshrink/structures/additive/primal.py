"""H over the coefficients: a dense core, factors that are eliminated, and the rest.

Eliminating the core B leaves the Schur complement ``D - C inv(B) C'``, and the preconditioner is
block Jacobi on that. For a factor k, D_k is diagonal, so its block has an exact inverse through the
small matrix ``B - C_k' inv(D_k) C_k``. With one factor and no other block, that is H's inverse.
With more, the traces of the same inverses serve as control variates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import CHUNK_ENTRIES, contiguous, quotient, scale_by, spans
from mfshrink._devices.block import beside
from mfshrink._types import Array, BlockMap
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.structures.additive.band import BandFactor
from mfshrink.structures.additive.blocks import Block, Rotations, kronecker_sum
from mfshrink.structures.additive.factor import Cholesky, Factor
from mfshrink.structures.additive.system import System

# A band's Cholesky factor holds the data up to this stiffness, lam P_ii / G_ii, and survives the
# unpenalised directions that they leave open with this much ridge.
_STIFFEST, _RIDGE = 1e9, 1e-11
_FAINT = 10  # a squared length over its shift, from which the penalty is faint


@dataclass(frozen=True)
class _Eliminated:
    """A factor's columns, their `coupling` C to the core, 1 / D, and the Schur complement."""

    columns: Array
    coupling: SparseMatrix
    rotations: Rotations
    inverse: Array
    core: Cholesky

    def lifted(self, in_core: Array) -> Array:
        """-inv(D) C @ in_core: how the factor answers these values of the core."""
        coef = contiguous(-self.rotations.to_coefficients(in_core))
        return scale_by(self.coupling.product(coef), self.inverse)

    def solve(self, of_core: Array, own: Array) -> tuple[Array, Array]:
        own = scale_by(own, self.inverse)
        in_core = self.core(of_core - self.rotations.adjoint(self.coupling.adjoint_product(own)))
        return in_core, own + self.lifted(in_core)


def _coupled_gram(coupling: SparseMatrix, rotations: Rotations, weights: Array) -> Array:
    return rotations.congruence(coupling.dense_gram(weights))


class PrimalFactor(Factor):
    _caches = ("_local_inverses",)

    def __init__(self, system: System, lams: Array, max_iter: int | None) -> None:
        super().__init__(system, lams, max_iter)
        self.core, rotations = system.route.core, system.core_rotations
        matrix, live = system.core_gram + np.diag(self.shifts[self.core]), self.live[self.core]
        self.eliminated = []
        for columns, coupling in zip(system.route.factors, system.factor_couplings, strict=True):
            if self.live[columns].any():
                inverse = quotient(self.live[columns], (system.diagonal + self.shifts)[columns])
                schur = Cholesky(matrix - _coupled_gram(coupling, rotations, inverse), live)
                self.eliminated.append(_Eliminated(columns, coupling, rotations, inverse, schur))
        self.surplus = (
            len(self.eliminated) - 1
        )  # how often the sum over the factors counts the core
        self.base = Cholesky(matrix, live) if self.surplus or len(system.iterated) else None

    @property
    def signed_cores(self) -> list[tuple[int, Cholesky]]:
        own = [(1, factor.core) for factor in self.eliminated]
        return [*own, (-self.surplus, self.base)] if self.base and self.surplus else own

    def known_inverse(self, residual: Array) -> Array:
        """The preconditioner's part over the core and the factors, whose traces are known."""
        solution, of_core = np.zeros_like(residual), residual[self.core]
        in_core = -self.surplus * self.base(of_core) if self.base else np.zeros_like(of_core)
        for factor in self.eliminated:
            part, solution[factor.columns] = factor.solve(of_core, residual[factor.columns])
            in_core += part
        solution[self.core] = in_core
        return solution

    def precondition(self, residual: Array) -> Array:
        solution, system = self.known_inverse(residual), self.system
        if self.base is None or not len(rest := system.iterated):
            return solution
        (coupling, rotations), own = system.iterated_coupling, system.core_rotations
        pushed = contiguous(own.to_coefficients(self.base(residual[self.core])))
        live = beside(self.live, residual)[rest]
        left = scale_by(residual[rest] - rotations.adjoint(coupling.product(pushed)), live)
        step = scale_by(left, self._scaling)
        for places, inverse in self._local_inverses:
            step[places] = inverse(left[places])
        solution[rest] = step = scale_by(step, live)
        back = coupling.adjoint_product(rotations.to_coefficients(step))
        solution[self.core] -= self.base(own.adjoint(back))
        return solution

    @cached_property
    def _scaling(self) -> Array:
        """The inverse diagonal over the iterated coordinates.

        If they outnumber the rows, only the penalty holds many directions, and as it falls Jacobi
        spreads their eigenvalues towards 0. A multiple of S keeps them in one cluster.
        """
        rest = self.system.iterated
        lengths, shifts = self.system.residual_diagonal[rest], self.shifts[rest]
        ratios = quotient(lengths, shifts)
        if np.count_nonzero(ratios > _FAINT) > self.system.n_observed:
            return quotient(1, shifts * np.median(ratios[ratios > _FAINT]))
        return quotient(1, lengths + shifts)

    @cached_property
    def _local_inverses(self) -> list[tuple[slice, BlockMap]]:
        """The place among the iterated, and the inverse, of each block that has its own."""
        system, inverses = self.system, []
        for i, gram in system.spline_grams.items():
            if self.live[(block := self.design.blocks[i]).span].any():
                inverses.append((block, self._spline_inverse(block, gram, self.block_lams[i])))
        for block, lam in self.coupled:
            squares = system.squares[block.span]
            inner = block.penalty.preconditioner(squares + _RIDGE * squares.mean() + 1e-300, lam)
            inverses.append((block, partial(_projected, inner, block.rotation)))
        starts = (int(np.searchsorted(system.iterated, block.span.start)) for block, _ in inverses)
        return [(slice(s, s + b.size), f) for s, (b, f) in zip(starts, inverses, strict=True)]

    def _spline_inverse(self, block: Block, gram: sp.csr_array, lams: Array) -> BlockMap:
        level = float(self.system.squares[block.span].mean())
        held = np.minimum(lams, _STIFFEST * level)
        ridge = max(_RIDGE * max(level, 1e-3 * held.max()), (held @ block.spectra).min())
        band = BandFactor(
            gram
            + ridge * sp.eye_array(block.size)
            + kronecker_sum(block.marginal_penalties or (), held)
        )
        # Past the stiffness that the band holds, a coordinate's inverse falls as its shift grows.
        scale = np.sqrt((level + held @ block.spectra) / (level + self.shifts[block.span])).clip(
            0, 1
        )
        back = block.rotation.mapped(np.linalg.inv)  # type: ignore[union-attr]
        return lambda rows: scale_by(back(band(back.T(scale_by(rows, scale)))), scale)

    def known_df(self) -> Array:
        core, shifts, influence = self.core, self.shifts, np.zeros(self.design.size)
        influence[core] = 1 - shifts[core] * sum(n * own.diagonal for n, own in self.signed_cores)
        for factor in self.eliminated:
            columns, inverse = factor.columns, factor.inverse
            influence[columns] = self.system.diagonal[columns] * inverse
            # The core takes this from the factor as a whole, which has one lam.
            taken = _coupled_gram(factor.coupling, factor.rotations, shifts[columns] * inverse**2)
            influence[columns[np.argmax(inverse)]] -= np.vdot(taken, factor.core.inverse)
        return self.shares @ influence

    @property
    def log_det(self) -> float:
        kept = (self.shifts[factor.columns] * factor.inverse for factor in self.eliminated)
        of_factors = sum(np.log(own[own > 0]).sum() for own in kept)
        return self._core_log_det(self.signed_cores[0][1]) - of_factors

    def inverse_parts(self) -> tuple[Array, Iterator[tuple[int, Array]]]:
        diagonal, core = np.zeros(self.design.size), self.signed_cores[0][1]
        for factor in self.eliminated:
            diagonal[factor.columns] = factor.inverse

        def lifted(in_core: Array) -> tuple[int, Array]:
            root = np.zeros((self.design.size, in_core.shape[1]))
            root[self.core] = in_core
            for factor in self.eliminated:
                root[factor.columns] = factor.lifted(in_core)
            return 1, root

        live = np.flatnonzero(core.live)
        groups = spans(len(live), max(8, CHUNK_ENTRIES // max(self.design.columns.shape)))
        return diagonal, (lifted(core.root[:, live[group]]) for group in groups)


def _projected(inner: BlockMap, project: Any, block: Array) -> Array:
    return project(inner(np.ascontiguousarray(project(block))))
