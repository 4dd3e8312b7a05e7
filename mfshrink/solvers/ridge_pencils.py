"""Ridge at scale: D'D + lam I over the coefficients, or DD' + lam I over the rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._threads import serial_blas
from mfshrink._types import Array, BlockMap
from mfshrink.operators.design import Design, scale_by
from mfshrink.solvers.cg import (
    Iterate,
    NotPositiveDefinite,
    System,
    ratio_or_zero,
    solve,
)
from mfshrink.solvers.heavy_block import HeavyBlock
from mfshrink.solvers.pencil import Pencil
from mfshrink.solvers.preconditioners import jacobi
from mfshrink.solvers.report import SolveReport, StopReason


def _with_squares(sources: Array) -> tuple[Array, Array]:
    return sources, np.einsum("ij,ij->j", sources, sources)


class _GramPencil(Pencil):
    """D'D + lam I, probed through the identity. `centre` is the projection that centres data."""

    probes_penalty = True
    n_unit = 0

    def __init__(self, design: Design, squares: Array, centre: BlockMap) -> None:
        self.design, self.squares, self.centre = design, squares, centre
        self.size, self.block = design.shape[1], min(design.matrix.block, 16)
        self.concurrent = design.matrix.concurrent
        middle = float(np.median(squares[squares > 0])) if squares.any() else 1.0
        self.typical_lam = 10 * middle
        self.lam_range = (1e-8 * middle, 1e6 * max(middle, squares.sum()))

    def expand(self, coef: Array) -> Array:
        return self.design.apply(coef)

    def gather(self, whitened: Array) -> Array:
        return self.design.apply_adjoint(whitened)

    def gram(self, coef: Array) -> Array:
        return self.design.gram(coef)

    def penalty(self, coef: Array) -> Array:
        return coef

    def penalised_part(self, whitened: Array) -> Array:
        return self.centre(whitened)

    def _threads(self) -> AbstractContextManager[Any]:
        return serial_blas if self.concurrent else nullcontext()

    def require_definite(self, lam: float, max_iter: int | None) -> None:
        """Refuse a negative lam past the smallest eigenvalue, which a random solve runs into."""
        try:
            noise = np.random.default_rng(0).standard_normal((self.size, 1))
            solve(self.system(lam), noise, rtol=1e-6, max_iter=max_iter)[1].require(None)
        except NotPositiveDefinite:
            raise ValueError(
                f"lam={lam:g} is too negative for a design of this size: it must lie above minus "
                "the smallest eigenvalue of the smaller Gram matrix, which is 0 if X is collinear"
            ) from None


class PrimalPencil(_GramPencil):
    """Over the coefficients. `penalised` marks, by 1 and 0, those that lam applies to."""

    def __init__(
        self,
        design: Design,
        squares: Array,
        raw_squares: Array,
        centre: BlockMap,
        penalised: Array | None = None,
        preconditioner: Callable[[float], BlockMap] | None = None,
    ) -> None:
        super().__init__(design, squares, centre)
        self.rows, self.raw_squares = design.shape[0], raw_squares
        self.penalised, self.preconditioner = penalised, preconditioner
        self.n_unit = 0 if penalised is None else int(np.count_nonzero(penalised == 0))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_heavy_block"}

    @cached_property
    def _heavy_block(self) -> HeavyBlock | None:
        return HeavyBlock.if_worthwhile(self.design, self.raw_squares)

    def penalty(self, coef: Array) -> Array:
        return scale_by(coef, self.penalised)

    def probe_source(self, probes: Array) -> tuple[Array, Array]:
        if not self.probes_penalty:
            return self.data_source(probes)
        return _with_squares(self.penalty(probes))

    def system(self, lam: float) -> System:
        shifts = np.where(self.squares > 0, lam, abs(lam))  # an empty column is no obstacle
        shifts = shifts if self.penalised is None else shifts * self.penalised
        with self._threads():
            if self.preconditioner is not None:
                precondition = self.preconditioner(lam)
            elif lam >= 0 and self._heavy_block is not None:
                precondition = self._heavy_block.at(shifts)
            else:
                precondition = jacobi(self.squares + shifts)
        floor = lam if lam >= self.lam_range[0] and self.penalised is None else 0.0
        product = partial(self.design.gram, shifts=shifts)
        return System(product, precondition, floor, self.design.matrix.block, self._threads())

    @cached_property
    def has_full_rank(self) -> bool:
        """Whether a random coefficient vector can be recovered from its fitted values."""
        live = self.squares > 0
        if np.count_nonzero(live) > self.rows:
            return False
        noise = np.random.default_rng(0).standard_normal((self.size, 1))
        lengths = np.sqrt(self.squares)
        coef = scale_by(noise, ratio_or_zero(live, lengths))
        found, _ = solve(self.system(0.0), self.gram(coef), rtol=1e-7)
        return bool(np.linalg.norm(scale_by(found - coef, lengths)) < 1e-5 * np.sqrt(live.sum()))

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        system = self.system(lam)
        if not 0 <= lam < self.lam_range[0] or self.has_full_rank:
            coef, report = solve(system, rhs, rtol=rtol, max_iter=max_iter, start=start)
            if report.reason != StopReason.STALLED or lam < 0:
                return coef, report
        # So small a lam cannot hold the null space of X at zero. Without a preconditioner the
        # iteration never leaves the row space, and finds the solution of least norm.
        if self.penalised is not None:
            raise ValueError(
                f"lam={lam:g} is too small for a large collinear design with unpenalised columns"
            )
        plain = replace(system, precondition=None, floor=0.0)
        return solve(plain, rhs, rtol=rtol, max_iter=max_iter)


class DualPencil(_GramPencil):
    """Over the rows: `design` is D', and the solution is the residual divided by lam."""

    data_is_source = True

    def __init__(self, design: Design, centre: BlockMap) -> None:
        assert design.left is not None
        means = design.left if design.weights is None else design.left * design.weights
        squares = design.matrix.moments(design.weights)[1] + means @ design.left
        squares -= 2 * design.matrix.adjoint_product(means[:, None])[:, 0]
        scale = 1 if design.column_scale is None else design.column_scale**2
        super().__init__(design, scale * np.maximum(squares, 0), centre)
        self.rows = self.size

    def data_source(self, whitened: Array) -> tuple[Array, Array]:
        return _with_squares(self.centre(whitened))

    def system(self, lam: float) -> System:
        shifts = np.full(self.size, lam)
        level = 0.0 if lam > 0 else self.typical_lam / 10 - lam

        def product(block: Array) -> Array:
            image = self.design.gram(block, shifts)
            # Centring and zero weights leave null vectors that no solution needs. Lift them.
            return image + level * (block - self.centre(block)) if level else image

        diagonal = np.where(self.squares > 0, self.squares, level) + lam
        block = self.design.matrix.block
        return System(product, jacobi(diagonal), max(lam, 0.0), block, self._threads())

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        def coefficient_error(state: Iterate) -> Array:
            # The coefficients are D'x, and their error is at most |r| / (2 sqrt(lam)).
            size = state.form - lam * state.solution_square
            error = state.energy_bound / 4 if lam > 0 else 10 * state.energy_error
            return np.sqrt(ratio_or_zero(error, size))

        system = self.system(lam)
        return solve(
            system, rhs, rtol=rtol, max_iter=max_iter, start=start, error=coefficient_error
        )

    def coefficients(self, solution: Array) -> Array:
        """The coefficients that a solution stands for."""
        return self.design.apply(solution)
