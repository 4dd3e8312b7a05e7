"""H over the coefficients: a dense core, factors that are eliminated, and the rest.

Eliminating the core B leaves the Schur complement ``D - C inv(B) C'``, and the preconditioner is
block Jacobi on that. For a factor k, D_k is diagonal, so its block has an exact inverse through the
small matrix ``B - C_k' inv(D_k) C_k``. With one factor and no other block, that is H's inverse.
With more, the traces of the same inverses serve as control variates.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import CHUNK_ENTRIES, contiguous, quotient, scale_by, spans, zeros_like
from mfshrink._blocks import scale_rows
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.report import SolveReport
from mfshrink.parallel.threads import serial_blas, side_by_side, thread_limit, threads_for
from mfshrink.structures.additive.band import BandFactor
from mfshrink.structures.additive.blocks import Block, kronecker_sum
from mfshrink.structures.additive.cholesky import Cholesky
from mfshrink.structures.additive.coupling import Coupling
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.near_copies import Whitening
from mfshrink.structures.additive.system import Response, System

# A band's Cholesky factor holds the data up to this stiffness, lam P_ii / G_ii, and survives the
# unpenalised directions that they leave open with this much ridge.
_STIFFEST, _RIDGE = 1e9, 1e-11
_FAINT = 10  # a squared length over its shift, from which the penalty is faint
_ROUNDED = 1e9  # a variance inflation from which G + S holds under 7 digits


@dataclass(frozen=True)
class _Eliminated:
    """A factor's columns, their `coupling` C to the core, 1 / D, and the Schur complement.

    That is over the `core`, and `turned` by the whitening.
    """

    columns: Array
    coupling: Coupling
    inverse: Array
    core: Cholesky
    turned: Cholesky


class PrimalFactor(Factor):
    _caches = ("_local_inverses",)

    def __init__(self, system: System, lams: Array, max_iter: int | None) -> None:
        super().__init__(system, lams, max_iter)
        self.core, self.is_rooted = system.route.core, self.is_exact and bool(system.near_copies)
        shifts, live = self.shifts[self.core], self.live[self.core]
        self.whitening = whitening = Whitening(system.near_copies, shifts, live)
        matrix = whitening.turned(system.core_gram + np.diag(shifts))

        def eliminated(columns: Array, coupling: Coupling) -> _Eliminated:
            inverse = quotient(self.live[columns], (system.diagonal + self.shifts)[columns])
            schur = Cholesky.of(matrix - whitening.gram(coupling, inverse), live)
            return _Eliminated(columns, coupling, inverse, whitening.restored(schur), schur)

        pairs = zip(system.route.factors, system.factor_couplings, strict=True)
        calls: list[Any] = [partial(eliminated, *p) for p in pairs if self.live[p[0]].any()]
        self.surplus = len(calls) - 1  # how often the sum over the factors counts the core
        has_base = bool(self.surplus or len(system.iterated))
        found = self._together(calls + [partial(self._whole_core, matrix, live)] * has_base, 30)
        self.base: Cholesky | None = found.pop() if has_base else None
        self.eliminated: list[_Eliminated] = found

    def _together(self, calls: list[Any], cost: float) -> list[Any]:
        """Calls for the factors, side by side, at about this cost for an entry of a coupling."""
        if self.is_exact or self.device or len(calls) < 2:
            return [call() for call in calls]
        work = cost * sum(coupling.entries for coupling in self.system.factor_couplings)
        with thread_limit(threads_for(work)), serial_blas:
            return side_by_side(calls)

    def _whole_core(self, matrix: Array, live: Array) -> Cholesky:
        """From a root of G, if there is one and G + S has lost too many digits."""
        if not self.system.has_root:
            return self.whitening.restored(Cholesky.of(matrix, live))
        with suppress(ConvergenceError):
            if ((plain := Cholesky.of(matrix, live)).diagonal * matrix.diagonal() < _ROUNDED).all():
                return self.whitening.restored(plain)
        self.is_rooted = True
        return Cholesky.of_root(self.system.gram_root, self.shifts, live, len(live))

    def fit(
        self, response: Response, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        coef, report = super().fit(response, rtol, start)
        if self.is_rooted:  # X'Wy has lost digits too
            left = scale_by(response.values - self.design.values(coef), self.system.weights)
            coef = coef + self.precondition(self.design.adjoint(left) - self.penalised(coef))
        return coef, report

    @property
    def signed_cores(self) -> list[tuple[int, Cholesky]]:
        own = [(1, factor.core) for factor in self.eliminated]
        return [*own, (-self.surplus, self.base)] if self.base and self.surplus else own

    def known_inverse(self, residual: Array, onto: Array | None = None) -> Array:
        """The preconditioner's part over the core and the factors, whose traces are known."""
        solution, of_core = zeros_like(residual) if onto is None else onto, residual[self.core]

        def through(factor: _Eliminated) -> Array:
            own, coupling = residual[factor.columns], factor.coupling
            in_core = factor.core(of_core - coupling.gathered(own, factor.inverse))
            solution[factor.columns] = coupling.answer(own, in_core, factor.inverse)
            return in_core

        calls: list[Any] = [partial(through, factor) for factor in self.eliminated]
        if (base := self.base) and self.surplus:
            calls.append(lambda: -self.surplus * base(of_core))
        first, *others = self._together(calls, 4 + residual.shape[1])
        solution[self.core] = sum(others, first)
        return solution

    def precondition(self, residual: Array) -> Array:
        system = self.system
        if self.base is None or not len(system.iterated):
            return self.known_inverse(residual)
        (coupling, rotations), own = system.iterated_coupling, system.core_rotations
        pushed = contiguous(-own.to_coefficients(self.base(residual[self.core])))
        left = contiguous(rotations.adjoint(coupling.product(pushed)))
        left += residual
        step = scale_rows(left, self._scaling)
        for span, inverse in self._local_inverses:
            step[span] = scale_by(inverse(scale_by(left[span], self.live[span])), self.live[span])
        back = own.adjoint(coupling.adjoint_product(rotations.to_coefficients(step)))
        solution = self.known_inverse(residual, step)
        solution[self.core] -= self.base(back)
        return solution

    @cached_property
    def _faint_ratio(self) -> float:
        """If the iterated columns with a faint penalty outnumber the rows, its median; or else 0.

        Only the penalty then holds many directions, and as it falls Jacobi spreads their
        eigenvalues towards 0. A multiple of S keeps them in one cluster.
        """
        ratios = quotient(self.system.residual_diagonal, self.shifts)[self.system.iterated]
        ratios = ratios[ratios > _FAINT]
        return float(np.median(ratios)) if len(ratios) > self.system.n_observed else 0.0

    @property
    def slowest_of_rows(self) -> float:
        keeps_to_rows = self._faint_ratio and not self.eliminated and not self._local_inverses
        return 1 / self._faint_ratio if keeps_to_rows else 0.0

    @cached_property
    def _scaling(self) -> Array:
        """The inverse of the preconditioner's diagonal over the iterated coordinates, or else 0."""
        rest, ratio, scaling = self.system.iterated, self._faint_ratio, np.zeros(self.design.size)
        diagonal = ratio * self.shifts if ratio else self.system.residual_diagonal + self.shifts
        scaling[rest] = quotient(self.live, diagonal)[rest]
        return scaling

    @cached_property
    def _local_inverses(self) -> list[tuple[slice, BlockMap]]:
        """The span and the inverse of each block that has its own."""
        system, inverses = self.system, []
        for i, gram in system.spline_grams.items():
            if self.live[(block := self.design.blocks[i]).span].any():
                inverses.append((block.span, self._spline_inverse(block, gram, self.block_lams[i])))
        for block, lam in self.coupled:
            squares = system.squares[block.span]
            inner = block.penalty.preconditioner(squares + _RIDGE * squares.mean() + 1e-300, lam)
            inverses.append((block.span, partial(_projected, inner, block.rotation)))
        return inverses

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
        shares = (level + held @ block.spectra) / (level + self.shifts[block.span])
        scale = np.sqrt(shares).clip(0, 1)
        back = block.rotation.mapped(np.linalg.inv)  # type: ignore[union-attr]
        return lambda rows: scale_by(back(band(back.T(scale_by(rows, scale)))), scale)

    def known_df(self) -> Array:
        core, shifts, influence = self.core, self.shifts, np.zeros(self.design.size)

        def of_factor(factor: _Eliminated) -> None:
            columns, inverse = factor.columns, factor.inverse
            influence[columns] = self.system.diagonal[columns] * inverse
            # The core takes this from the factor as a whole, which has one lam.
            taken = self.whitening.gram(factor.coupling, shifts[columns] * inverse**2)
            influence[columns[np.argmax(inverse)]] -= np.vdot(taken, factor.turned.inverse)

        self._together([partial(of_factor, factor) for factor in self.eliminated], 30)
        influence[core] = 1 - shifts[core] * sum(n * own.diagonal for n, own in self.signed_cores)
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
                root[factor.columns] = factor.coupling.answer(None, in_core, factor.inverse)
            return 1, root

        live = np.flatnonzero(core.live)
        groups = spans(len(live), max(8, CHUNK_ENTRIES // max(self.design.columns.shape)))
        return diagonal, (lifted(core.root[:, live[group]]) for group in groups)


def _projected(inner: BlockMap, project: Any, block: Array) -> Array:
    return project(inner(np.ascontiguousarray(project(block))))
