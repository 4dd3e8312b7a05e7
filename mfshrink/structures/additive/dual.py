"""H through the rows, for a design with more columns than rows.

With C the whitened core and Z the other whitened columns, ``V = I + Z inv(S) Z'`` is the covariance
of the data given the core, whose coefficients solve a system in ``K = C' inv(V) C + S``. Then
``R = inv(V) - inv(V) C inv(K) C' inv(V)`` takes the data to their residuals, as in kriging.
Heavy columns belong in the core, since in V they would drown the others.
"""

from collections.abc import Iterator

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, column_products, quotient, scale_by, spans
from mfshrink._devices.block import beside, to_device
from mfshrink._types import Array
from mfshrink.linalg.report import SolveReport
from mfshrink.structures.additive.cholesky import LEAST_SHIFT, Cholesky
from mfshrink.structures.additive.design import Readout
from mfshrink.structures.additive.factor import Factor
from mfshrink.structures.additive.near_copies import LEAST_APART
from mfshrink.structures.additive.system import Response, System

_LEAST_LEVERAGE = 1e-6  # that is found by subtracting from 1
_SETTLED_DF = 0.01  # as lams double


def least_lams(system: System) -> Array:
    """Below these, the identity in V is lost in the rounding of a term's part."""
    least = np.zeros(len(system.typical))
    for j, gram in system.row_grams.items():
        least[j] = LEAST_SHIFT * gram.diagonal().max()
    return least


def is_cut_short(system: System, lams: Array) -> bool:
    """Whether some lams are at their `least_lams`, where the fit has yet to reach its limit."""
    if not system.route.is_dual or not (is_least := lams < 2 * (least := least_lams(system))).any():
        return False
    here, above = (DualFactor(system, np.where(is_least, t * least, lams), None) for t in (1, 2))
    return bool(here.known_df().sum() - above.known_df().sum() > _SETTLED_DF)


class DualFactor(Factor):
    def __init__(self, system: System, lams: Array, max_iter: int | None) -> None:
        super().__init__(system, lams, max_iter)
        self.core, spectra = system.route.core, self.design.spectra
        self.root_weights = system.root_weights
        covariance, is_outer = np.eye(len(system.core_columns)), self.live.copy()
        is_outer[self.core] = False
        self.row_lams = np.maximum(self.lams, least_lams(system))
        for j, gram in system.row_grams.items():
            covariance += gram / self.row_lams[j]
        self.shifts[is_outer] = (spectra.T @ self.row_lams)[is_outer]
        self.prior = quotient(is_outer, self.shifts)
        self.covariance = Cholesky.of(covariance, np.ones(len(covariance), bool))
        whitened = scale_by(system.core_columns, self.root_weights)
        self.solved = self.covariance(whitened)
        rows, shifts = self.covariance.root.T @ whitened, self.shifts[self.core]
        least = LEAST_APART * column_products(rows, rows) * (shifts > 0)
        self.shifts[self.core] = shifts = np.maximum(shifts, least)
        self.in_core = Cholesky.of_root(rows, shifts, self.live[self.core])

    def _from_rows(self, whitened: Array) -> Array:
        """inv(S) Z' whitened."""
        return scale_by(self.design.adjoint(scale_by(whitened, self.root_weights)), self.prior)

    def _kriged(self, whitened: Array, on_core: Array | float) -> tuple[Array, Array]:
        """H^-1 (X'W^(1/2) whitened + on_core), for `on_core` over the core; and the residuals."""
        solved = beside(self.solved, whitened)
        in_core = self.in_core(solved.T @ whitened + on_core)
        solution = self._from_rows(residuals := self.covariance(whitened) - solved @ in_core)
        solution[self.core] = in_core
        return solution, residuals

    def precondition(self, residual: Array) -> Array:
        first = scale_by(residual, self.prior)
        whitened = scale_by(self.design.values(first), self.root_weights)
        return first + self._kriged(-whitened, residual[self.core])[0]

    def fit(
        self, response: Response, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """One refinement restores the digits that a small lam or near copies have cost."""
        values, roots, core = response.values, self.root_weights, self.core
        coef, residuals = self._kriged(scale_by(values, roots), 0.0)
        missed = scale_by(values - self.design.values(coef), roots) - residuals
        pull = beside(self.system.core_columns, coef).T @ scale_by(residuals, roots)
        return coef + self._kriged(missed, pull - self.penalised(coef)[core])[0], SolveReport()

    def known_df(self) -> Array:
        influence, turned = np.zeros(self.design.size), self.solved @ self.in_core.root
        influence[self.core] = 1 - self.shifts[self.core] * self.in_core.diagonal
        df, residual_operator = self.shares @ influence, self.covariance.inverse - turned @ turned.T
        for j, gram in self.system.row_grams.items():
            df[j] += np.vdot(residual_operator, gram) / self.row_lams[j]
        return df

    @property
    def signed_cores(self) -> list[tuple[int, Cholesky]]:
        return [(1, self.in_core)]

    @property
    def log_det(self) -> float:
        return self.covariance.log_det + self._core_log_det(self.in_core)

    def exact_variance(self, readout: Readout) -> Array:
        """The leverages are those of I - R, which loses fewer digits than the prior less a part."""
        if readout != self.design.of_fitted():
            return super().exact_variance(readout)
        turned, weights = self.solved @ self.in_core.root, self.system.weights
        leverages = 1 - self.covariance.diagonal + np.einsum("ij,ij->i", turned, turned)
        found = leverages if weights is None else quotient(leverages, weights)
        is_clear = leverages > _LEAST_LEVERAGE
        return (
            found if is_clear.all() else np.where(is_clear, found, super().exact_variance(readout))
        )

    def inverse_parts(self) -> tuple[Array, Iterator[tuple[int, Array]]]:
        step = max(8, CHUNK_ENTRIES // self.design.size)

        def roots() -> Iterator[tuple[int, Array]]:
            for group in spans(len(self.solved), step):
                yield -1, self._from_rows(to_device(self.covariance.root[:, group], self.device))
            for group in spans(len(self.core), step):
                own = self.in_core.root[:, group]
                root = -self._from_rows(to_device(self.solved @ own, self.device))
                root[self.core] = own
                yield 1, root

        return self.prior, roots()
