"""H = G + S at one set of lams: what every route does with its inverse."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from mfshrink._arrays import column_products, quotient, scale_by
from mfshrink._devices.block import beside, to_device, to_host
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.linalg import cg
from mfshrink.linalg.report import SolveReport
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.additive.design import Readout
from mfshrink.structures.additive.system import Response, System

_ZERO_LAM = 1e-9  # over the typical lam: stands for 0, where columns may be collinear
LEAST_SHIFT = 1e-12  # of G's diagonal: less would be lost in its rounding
# Modes above the first eigenvalue soon show in the Ritz values, and rounding hides those below the
# second. Between them, a mode that does not show may hold so many times the error allowed.
_SEEN_RITZ, _LEAST_RITZ, _UNSEEN_ERROR = 0.1, 1e-7, 10


class Cholesky:
    """The inverse of a symmetric matrix over its `live` rows and columns, and 0 elsewhere."""

    lower: Array

    def __init__(self, matrix: Array, live: Array) -> None:
        if not live.all():
            matrix = np.where(np.outer(live, live), matrix, np.diag(~live))
        self.live = live
        self.lower, failed = (
            lapack.dpotrf(matrix.T, lower=True, clean=True) if len(live) else (matrix, 0)
        )
        if failed:
            raise ConvergenceError("the terms are collinear to rounding at these lams: raise them")
        self.log_det = 2 * np.log(self.lower.diagonal()).sum()

    def __call__(self, block: Array) -> Array:
        root = beside(self.root, block)
        return root @ (root.T @ block)

    @cached_property
    def root(self) -> Array:
        """R, with R R' the inverse."""
        return (
            scale_by(lapack.dtrtri(self.lower, lower=True)[0].T, self.live)
            if self.live.size
            else self.lower
        )

    @cached_property
    def inverse(self) -> Array:
        upper = lapack.dlauum(self.root)[0] if self.live.size else self.root
        return upper + np.triu(upper, 1).T

    @property
    def diagonal(self) -> Array:
        return np.einsum("ij,ij->i", self.root, self.root)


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
        self.lams = lams = np.where(lams > 0, lams, _ZERO_LAM * system.typical)
        with np.errstate(over="ignore"):
            shifts = spectra.T @ lams
            self.live = (
                shifts < 1e30 * (spectra.T @ system.typical) + system.is_free
            ) & ~system.unused
        shifts = np.where(self.live, shifts, 0)
        own = np.repeat(np.where(lams < np.inf, lams, 0), np.diff(spectra.indptr)) * spectra.data
        shares = quotient(own, shifts[spectra.indices])
        self.shares = sp.csr_array((shares, spectra.indices, spectra.indptr), spectra.shape)
        self.shifts = np.maximum(shifts, LEAST_SHIFT * system.diagonal * (shifts > 0))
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
        if (is_raised := shifts > self._asked).any():
            influence = (1 - shifts * core.diagonal)[is_raised]
            total += influence @ np.log(shifts[is_raised] / self._asked[is_raised])
        return total

    def masked(self, block: Array) -> Array:
        return block if self.live.all() else scale_by(block, self.live)

    def penalised(self, block: Array) -> Array:
        """S @ block."""
        product = scale_by(block, self.shifts)
        for own, lam in self.coupled:
            product[own.span] = lam * own.penalty.apply(np.ascontiguousarray(block[own.span]))
        return product

    def apply(self, block: Array) -> Array:
        return self.masked(self.system.gram(block)) + self.penalised(block)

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

    def solve(
        self, rhs: Array, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """H^-1 rhs."""
        if self.is_exact:
            return self.precondition(rhs), SolveReport()
        rhs, start = self.masked(rhs), None if start is None else self.masked(start)
        return cg.solve(self.iteration, rhs, rtol=rtol, max_iter=self.max_iter, start=start)

    def roughly(self, rhs: Array, allowed: cg.Goal, start: Array | None = None) -> Array:
        """H^-1 rhs, to the squared error in the norm of H that is `allowed` of the iterate."""

        def goal(state: cg.Iterate) -> Array:
            return cg.ratio_or_zero(state.energy_error, allowed(state))

        rhs, start = self.masked(rhs), None if start is None else self.masked(start)
        return cg.approximate(
            self.iteration, rhs, goal, max_iter=self.max_iter, start=start
        ).solution

    def fit(
        self, response: Response, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """The coordinates that fit a response."""
        return self.solve(response.rhs, rtol, start)

    def filtered(self, block: Array, rtol: float) -> Array:
        """H^-1 G block. Its error is `rtol` of its own size, or of the block's in the norm of S."""
        if self.is_exact:
            return self.masked(block) - self.precondition(self.penalised(block))
        size = column_products(block, self.penalised(block))
        return self.roughly(
            self.system.gram(block), lambda state: rtol**2 * np.minimum(state.form, size)
        )

    def exact_variance(self, readout: Readout) -> Array:
        """The diagonal of ``R inv(H) R'``."""
        diagonal, roots = self.inverse_parts()
        total = to_device(readout.squares(diagonal).copy(), readout.device)
        for sign, root in roots:
            images = readout(root)
            total += sign * np.einsum("ij,ij->i", images, images)
        return to_host(total).clip(0)
