"""H = G + S at one set of lams: what every route does with its inverse."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import column_products, contiguous, quotient, scale_by
from mfshrink._blocks import scale_rows
from mfshrink._devices.block import to_device, to_host
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.linalg import cg
from mfshrink.linalg.report import SolveReport
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.additive.cholesky import Cholesky
from mfshrink.structures.additive.design import Readout
from mfshrink.structures.additive.system import Response, System

# Over the typical lam, and over the least that halves a coordinate: the smaller stands for 0, where
# columns may be collinear.
_ZERO_LAM = 1e-9, 1e-6
# Modes above the first eigenvalue soon show in the Ritz values, and rounding hides those below the
# second. Between them, a mode that does not show may hold so many times the error allowed.
_SEEN_RITZ, _LEAST_RITZ, _UNSEEN_ERROR = 0.1, 1e-7, 10
_LONG_SHIFT = 1e-10  # of the typical shift: rounding asks for less in a column of usual length


class Factor(DropsCaches, ABC):
    """An infinite lam holds its coordinates at 0.

    Attributes
    ----------
    live
        A mask of the coordinates that are not held at 0.
    shifts
        The diagonal of S over those; for a general penalty, only its scale.
    shares
        Each penalty's share of each coordinate's shift, which is ``S^- S_j``: (lams, size).
    """

    def __init__(self, system: System, lams: Array, max_iter: int | None) -> None:
        self.system, self.design, self.max_iter = system, system.design, max_iter
        self.device = system.design.columns.device
        self.memo: dict[str, Any] = {}
        self.is_exact, spectra = system.route.is_exact, system.design.spectra
        zeros = np.minimum(_ZERO_LAM[0] * system.typical, _ZERO_LAM[1] * system.halving.least)
        self.lams = lams = np.where(lams > 0, lams, zeros)
        with np.errstate(over="ignore"):
            shifts = spectra.T @ lams
            self.live = (
                shifts < 1e30 * (spectra.T @ system.typical) + system.is_free
            ) & ~system.unused
        shifts = np.where(self.live, shifts, 0)
        own = np.repeat(np.where(lams < np.inf, lams, 0), np.diff(spectra.indptr)) * spectra.data
        shares = quotient(own, shifts[spectra.indices])
        self.shares = sp.csr_array((shares, spectra.indices, spectra.indptr), spectra.shape)
        self.shifts = np.maximum(shifts, system.least_shifts * (shifts > 0))
        self._asked = shifts[system.route.core]
        self.block_lams = [lams[own] for own in self.design.block_lams]
        self.coupled = [
            (block, float(own[0]))
            for block, own in zip(self.design.blocks, self.block_lams, strict=True)
            if block.penalty is not None and self.live[block.span.start]
        ]

    @abstractmethod
    def precondition(self, residual: Array) -> Array:
        """An approximate inverse of H, which is the inverse itself on an exact route."""

    @abstractmethod
    def known_df(self) -> Array:
        """The df that each penalty governs; if not exact, the part that needs no probes."""

    @property
    @abstractmethod
    def signed_cores(self) -> list[tuple[int, Cholesky]]:
        """Inverses whose weighted sum is that of H over the core, or nearly so if not exact."""

    @property
    @abstractmethod
    def log_det(self) -> float:
        """``log det H - log det+ S``, up to a constant, on an exact route."""

    @abstractmethod
    def inverse_parts(self) -> tuple[Array, Iterator[tuple[int, Array]]]:
        """On an exact route, d and signed blocks R: ``inv(H) = diag(d) + sum of +- R R'``."""

    def _core_log_det(self, core: Cholesky) -> float:
        """The core's part of `log_det`. A shift that was raised counts as the one asked for."""
        shifts = self.shifts[self.system.route.core]
        total = core.log_det - np.log(shifts[shifts > 0]).sum()
        if self.is_raised:
            is_raised = shifts > self._asked
            influence = (1 - shifts * core.diagonal)[is_raised]
            total += influence @ np.log(shifts[is_raised] / self._asked[is_raised])
        return total

    def modes(self, own: Array, shifts: Array) -> tuple[Array, Array]:
        """The share that a part T of S drops of each mode, and those modes.

        They are the eigenpairs of ``T^(1/2) inv(H) T^(1/2)``, over `own` coordinates of the core.
        """
        places, roots = np.searchsorted(self.system.route.core, own), np.sqrt(shifts)[:, None]
        halves = [(sign, roots * core.root[places]) for sign, core in self.signed_cores]
        dropped, vectors = np.linalg.eigh(sum(sign * half @ half.T for sign, half in halves))
        return dropped.clip(0, 1), vectors

    @property
    def doubt(self) -> float:
        """On an exact route, the most that `log_det` falls short for the long columns' shifts.

        Raised far over the others, those let short columns do their work at no price.
        """
        system, core = self.system, self.system.route.core
        shifts, typical = self.shifts[core], (self.design.spectra.T @ system.typical)[core]
        own = shifts > np.maximum(self._asked, _LONG_SHIFT * typical)
        dropped = shifts * self.signed_cores[0][1].diagonal
        return float(dropped[own] @ np.log(shifts[own] / self._asked[own]))

    def masked(self, block: Array) -> Array:
        if self.live.all():
            return block
        return (scale_by if self.is_exact else scale_rows)(contiguous(block), self._ones)

    @cached_property
    def _ones(self) -> Array:
        return self.live.astype(float)

    def penalised(self, block: Array) -> Array:
        """S @ block."""
        product = (scale_by if self.is_exact else scale_rows)(contiguous(block), self.shifts)
        for own, lam in self.coupled:
            product[own.span] = lam * own.penalty.apply(np.ascontiguousarray(block[own.span]))
        return product

    @cached_property
    def is_raised(self) -> bool:
        """Whether a shift in the core had to be raised, to keep H definite."""
        return bool((self.shifts[self.system.route.core] > self._asked).any())

    def charged(self, block: Array) -> Array:
        """S @ block as the criterion counts it: as in `log_det`, with the shifts asked for."""
        product, core = self.penalised(block), self.system.route.core
        if self.is_raised:
            product[core] = scale_by(block[core], self._asked)
        return product

    def apply(self, block: Array) -> Array:
        product = self.penalised(block)
        product += self.masked(self.system.gram(block))
        return product

    @cached_property
    def _slowest(self) -> float:
        """A Ritz value to assume from the start, if the iteration could miss far smaller ones.

        Where two blocks overlap, as nested factors do, only the penalties hold their difference.
        So do they within a block that has no inverse of its own, which is why it counts twice.
        """
        diagonal, ratios = self.system.diagonal * (self.shifts > 0), [np.inf, np.inf]
        diagonal[self.system.route.core] = 0
        for block in self.design.blocks:
            if (own := block.columns[diagonal[block.columns] > 0]).size:
                ratio = np.median(self.shifts[own] / diagonal[own])
                ratios += [ratio] * (1 if block.is_orthogonal or block.rotation else 2)
        least = _UNSEEN_ERROR * sorted(ratios)[1]
        return max(least, _LEAST_RITZ) if least < _SEEN_RITZ else np.inf

    @property
    def iteration(self) -> cg.System:
        where: Any = {"device": self.device, "rounding": self.design.columns.rounding}
        return cg.System(
            self.apply, self.precondition, context=serial_blas, least=self._slowest, **where
        )

    @property
    def slowest_of_rows(self) -> float:
        """If an iteration from 0 that fits rows keeps to the range of ``inv(S) X'``, a lower bound
        on its eigenvalues, which only rows that nearly repeat come close to; or else 0.
        """
        return 0.0

    def _prepared(self, rhs: Array, start: Array | None, of_rows: bool) -> tuple[Any, Any, Any]:
        """The system, right-hand side and start. One that is `of_rows` is X'W times something."""
        if of_rows and self.slowest_of_rows:
            least = max(_UNSEEN_ERROR * self.slowest_of_rows, _LEAST_RITZ)
            return replace(self.iteration, least=least), self.masked(rhs), None
        return self.iteration, self.masked(rhs), None if start is None else self.masked(start)

    def solve(
        self, rhs: Array, rtol: float, start: Array | None = None, of_rows: bool = False
    ) -> tuple[Array, SolveReport]:
        """H^-1 rhs."""
        if self.is_exact:
            return self.precondition(rhs), SolveReport()
        system, rhs, start = self._prepared(rhs, start, of_rows)
        return cg.solve(system, rhs, rtol=rtol, max_iter=self.max_iter, start=start)

    def roughly(
        self, rhs: Array, allowed: cg.Goal, start: Array | None = None, of_rows: bool = False
    ) -> Array:
        """H^-1 rhs, to the squared error in the norm of H that is `allowed` of the iterate."""

        def goal(state: cg.Iterate) -> Array:
            return cg.ratio_or_zero(state.energy_error, allowed(state))

        system, rhs, start = self._prepared(rhs, start, of_rows)
        return cg.approximate(system, rhs, goal, max_iter=self.max_iter, start=start).solution

    def fit(
        self, response: Response, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """The coordinates that fit a response."""
        return self.solve(response.rhs, rtol, start, of_rows=True)

    def filtered(self, block: Array, rtol: float) -> Array:
        """H^-1 G block. Its error is `rtol` of its own size, or of the block's in the norm of S."""
        if self.is_exact:
            return self.masked(block) - self.precondition(self.penalised(block))
        size, rhs = column_products(block, self.penalised(block)), self.system.gram(block)
        return self.roughly(rhs, lambda state: rtol**2 * np.minimum(state.form, size), of_rows=True)

    def exact_variance(self, readout: Readout) -> Array:
        """The diagonal of ``R inv(H) R'``."""
        diagonal, roots = self.inverse_parts()
        total = to_device(readout.squares(diagonal).copy(), readout.device)
        for sign, root in roots:
            images = readout(root)
            total += sign * np.einsum("ij,ij->i", images, images)
        return to_host(total).clip(0)
