"""H through the rows, for a design with more columns than rows.

With Z the whitened penalised columns and F the unpenalised ones, ``V = I + Z inv(S) Z'`` is the
covariance of the whitened data, and ``R = inv(V) - inv(V) F inv(F' inv(V) F) F' inv(V)`` takes them
to their residuals. These are the equations of universal kriging.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, column_products, quotient, scale_by, spans, unit_columns
from mfshrink._types import Array
from mfshrink.linalg.report import SolveReport
from mfshrink.structures.additive.factor import Cholesky, Factor
from mfshrink.structures.additive.system import Response, System


class DualFactor(Factor):
    def __init__(self, system: System, lams: Array, max_iter: int | None) -> None:
        super().__init__(system, lams, max_iter)
        core, n = system.route.core, system.design.columns.shape[0]
        self.root_weights = None if system.weights is None else np.sqrt(system.weights)
        self.prior, self.free = quotient(1, self.shifts), np.flatnonzero(system.is_free)
        whitened = scale_by(system.core_columns, self.root_weights)
        self.splines = whitened * np.sqrt(self.prior[core])
        covariance = self.splines @ self.splines.T + np.eye(n)
        for j, gram in system.row_grams.items():
            covariance += gram / self.lams[j]
        self.covariance = Cholesky(covariance, np.ones(n, bool))
        unpenalised = whitened[:, system.is_free[core]]
        self.solved = self.covariance(unpenalised)
        self.unpenalised = Cholesky(unpenalised.T @ self.solved, np.ones(len(self.free), bool))

    def _from_rows(self, whitened: Array) -> Array:
        """inv(S) Z' whitened."""
        return scale_by(self.design.adjoint(scale_by(whitened, self.root_weights)), self.prior)

    def _kriged(self, whitened: Array, on_free: Array | float) -> Array:
        """H^-1 (X'W^(1/2) whitened + on_free), for a vector `on_free` over the unpenalised."""
        free = self.unpenalised(self.solved.T @ whitened + on_free)
        solution = self._from_rows(self.covariance(whitened) - self.solved @ free)
        solution[self.free] = free
        return solution

    def precondition(self, residual: Array) -> Array:
        first = scale_by(residual, self.prior)
        whitened = scale_by(self.design.values(first), self.root_weights)
        return first + self._kriged(-whitened, residual[self.free])

    def fit(
        self, response: Response, rtol: float, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        return self._kriged(scale_by(response.values, self.root_weights), 0.0), SolveReport()

    @cached_property
    def residual_operator(self) -> Array:
        return self.covariance.inverse - self.solved @ self.unpenalised(self.solved.T)

    def known_df(self) -> Array:
        influence, operator = np.zeros(self.design.size), self.residual_operator
        influence[self.system.route.core] = column_products(self.splines, operator @ self.splines)
        df = self.shares @ influence
        for j, gram in self.system.row_grams.items():
            df[j] += np.vdot(operator, gram) / self.lams[j]
        return df

    @property
    def log_det(self) -> float:
        return self.covariance.log_det + self.unpenalised.log_det

    def inverse_parts(self) -> tuple[Array, Iterator[tuple[int, Array]]]:
        core, size, diagonal = self.system.route.core, self.design.size, self.prior.copy()
        diagonal[core], step = 0, max(8, CHUNK_ENTRIES // size)

        def roots() -> Iterator[tuple[int, Array]]:
            for group in spans(len(core), step):
                yield 1, unit_columns(size, core[group]) * np.sqrt(self.prior[core[group]])
            for group in spans(len(self.splines), step):
                yield -1, self._from_rows(self.covariance.root[:, group])
            for group in spans(len(self.free), step):
                root = -self._from_rows(self.solved @ self.unpenalised.root[:, group])
                root[self.free] = self.unpenalised.root[:, group]
                yield 1, root

        return diagonal, roots()
