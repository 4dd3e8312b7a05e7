"""Any filter of a regression that is small enough to decompose."""

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import Filter, Polynomial, kept_shares
from mfshrink.linalg.report import SolveReport
from mfshrink.probing.routes import Eigenvalues
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.smoother import RegressionSmoother


class DecomposedSmoother(RegressionSmoother):
    """Exact in every respect."""

    def __init__(self, regression: Regression, shrink: Filter, lam: float) -> None:
        super().__init__(regression, shrink, lam)
        self.decomposition = regression.decomposition
        mu = self.decomposition.eigenvalues
        self.kept = kept_shares(shrink, mu, lam)[:, 0]
        self.n_unit = regression.intercept + int(np.isinf(mu).sum())

    def coefficients(self, whitened: Array) -> tuple[Array, SolveReport]:
        coordinates = scale_by(self.decomposition.project(whitened), self.kept)
        return self.decomposition.lift(coordinates), SolveReport()

    def coefficients_adjoint(self, block: Array) -> Array:
        return self.decomposition.expand(
            scale_by(self.decomposition.lift_adjoint(block), self.kept)
        )

    def eigenvalues(self) -> Eigenvalues:
        mu = np.concatenate([[np.inf] * self.regression.intercept, self.decomposition.eigenvalues])
        return Eigenvalues(self.filter.kept(mu, self.lam), None, self.filter.dropped(mu, self.lam))

    def composed(self, polynomial: Polynomial) -> "DecomposedSmoother":
        shrink = polynomial.of(self.filter)
        return (
            self if shrink == self.filter else DecomposedSmoother(self.regression, shrink, self.lam)
        )

    def exact_diagonal(self) -> Array:
        diagonal = intercept_leverage(self.regression)
        for group, vectors in self.decomposition.left_vectors():
            diagonal += to_host(np.einsum("ij,ij,j->i", vectors, vectors, self.kept[group]))
        return diagonal


def intercept_leverage(regression: Regression) -> Array:
    """The part of each leverage that is due to the intercept."""
    weights = np.ones(regression.shape[0]) if regression.weights is None else regression.weights
    return regression.intercept * to_host(weights) / regression.total_weight
