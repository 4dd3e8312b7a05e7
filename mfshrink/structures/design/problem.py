"""What the problems of a regression share, and its eigenbasis for the spectral engine."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, column_products, contiguous, spans, unit_columns
from mfshrink._devices.block import moved_like, to_device, to_host
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.eigenbasis import Coordinates, Eigenbasis
from mfshrink.engines.problem import Problem, Settings, for_each_lam
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE, Filter
from mfshrink.engines.spectral import SpectralProblem
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.linalg.report import SolveReport
from mfshrink.structures.design import uncertainty
from mfshrink.structures.design.decomposed import DecomposedSmoother, intercept_leverage
from mfshrink.structures.design.direct_cost import LARGEST, PRODUCTS_PER_STEP, products_to_decompose
from mfshrink.structures.design.formed import Cholesky, steps_before_forming
from mfshrink.structures.design.reading import times
from mfshrink.structures.design.regression import Regression

# Of one minus a leverage: the least found by subtracting; the least at all, and over its rounding.
_SUBTRACTED, _LEAST_SPARE, _CLEAR = 1e-6, 1e-18, 1e3
_EXACT = 1e-8  # the estimate of a Cholesky factor's error is cautious, so this leaves ten digits


class LinearProblem(Problem):
    """Coefficients and predictions. A subclass sets `regression`."""

    regression: Regression

    @property
    def coef_labels(self) -> Any:  # type: ignore[override]
        return self.regression.labels

    @property
    def response(self) -> Array:
        return self.data.placed if self.regression.device else self.data.filled

    def steps_to_decompose(self) -> float | None:
        if LARGEST.exceeded_by(self.regression):
            return None
        return products_to_decompose(self.regression) / PRODUCTS_PER_STEP

    @cached_property
    def centred(self) -> tuple[Array, Array]:
        """The centred, whitened response, and its level."""
        return self.regression.whiten(self.response)

    def whitened(self, targets: Any = slice(None)) -> Array:
        """Some of the centred, whitened targets."""
        return contiguous(self.centred[0][:, targets])

    def fitted(self, solution: Solution) -> Array:
        if solution.fitted is not None:
            return solution.fitted
        assert solution.coef is not None
        return self.regression.fitted(moved_like(solution.coef, self.centred[0]), self.centred[1])

    def predict(self, lam: float | Array, solution: Solution, new: Any, deriv: int = 0) -> Array:  # type: ignore[override]
        if deriv:
            raise ValueError("deriv is for splines: a regression has no derivative to predict")
        assert solution.coef is not None
        return times(new, solution.coef, "X") + solution.intercept


class RegressionProblem(LinearProblem):
    """The same with standard errors, for a filter of the design's eigenvalues."""

    def variance(self, lam: float | Array) -> Array:
        options = self.settings.probing
        return for_each_lam(lam, lambda at: uncertainty.fitted_variance(self.smoother(at), options))

    def coef_variance(self, lam: float | Array) -> Array:
        options = self.settings.probing
        return for_each_lam(lam, lambda at: uncertainty.coef_variance(self.smoother(at), options))

    def prediction_variance(self, lam: float | Array, new: Any) -> Array:  # type: ignore[override]
        def variance(at: float) -> Array:
            return uncertainty.prediction_variance(self.smoother(at), new, self.settings.probing)

        return for_each_lam(lam, variance)


class PrincipalComponents(Eigenbasis):
    """The left singular vectors of a design. Ridge at one given lam does not need them."""

    method = "direct: dense factorisation"

    def __init__(self, regression: Regression) -> None:
        self.regression, self.weights, self.size = (
            regression,
            regression.weights,
            regression.shape[0],
        )

    is_portable = property(lambda self: self.regression.device is not None)  # type: ignore[assignment]

    def nodes(self, some: slice = slice(None)) -> Array:
        return self.regression.decomposition.eigenvalues[some]

    costs = cached_property(lambda self: 1 / self.nodes())  # type: ignore[assignment]

    @property
    def n_outside(self) -> tuple[int, int]:  # type: ignore[override]
        intercept = int(self.regression.intercept)
        return self.n_observed - intercept - len(self.costs), intercept

    def analyse(self, y: Array) -> Coordinates:
        whitened, level = self.regression.whiten(y)
        amounts = self.regression.decomposition.project(whitened)
        left = whitened - self.regression.decomposition.expand(amounts)
        amounts = to_host(amounts)
        # In these units no square is out of range, but for that of a part far beyond rounding.
        unit = np.maximum(np.abs(amounts).max(axis=0, initial=1e-300), np.abs(level))
        noise = ROUNDING_SQUARED * ((amounts / unit) ** 2).sum(axis=0)
        noise += 1e-31 * self.regression.total_weight * (level / unit) ** 2
        with np.errstate(over="ignore"):
            is_real = column_products(scaled := left / unit, scaled) > noise
        left *= is_real & (self.n_outside[0] > 0)
        return Coordinates(amounts, level, left)

    def power(self, coordinates: Coordinates) -> Array:
        return coordinates.amounts**2

    def synthesise(self, coordinates: Coordinates, kept: Array) -> Solution:
        standard = self.regression.decomposition.lift(kept * coordinates.amounts)
        return self.regression.solution(standard, coordinates.level, SolveReport())

    @cached_property
    def _spare_leverage(self) -> Array:
        """One minus the least-squares leverages.

        Subtracting cannot tell a small one from 0, so residuals of noise do. The length of a row's
        own residual then gives it.
        """
        if not self.n_outside[0]:
            return np.zeros(self.size) if self.weights is None else 1.0 * (self.weights == 0)
        spare = 1 - intercept_leverage(self.regression)
        for _, vectors in self.regression.decomposition.left_vectors():
            spare -= to_host(np.einsum("ij,ij->i", vectors, vectors))
        if not (is_small := spare < _SUBTRACTED).any():
            return spare
        noise = np.random.default_rng(0).standard_normal((self.size, 4))
        left = self._unfitted(noise)
        rounding = max(_CLEAR * (self._unfitted(noise - left) ** 2).max(), _LEAST_SPARE)
        rows, spare[is_small] = np.flatnonzero(is_small & (left**2 > rounding).any(axis=1)), 0
        for group in spans(len(rows), CHUNK_ENTRIES // max(self.regression.shape)):
            spare[rows[group]] = (self._unfitted(unit_columns(self.size, rows[group])) ** 2).sum(0)
        return spare

    def _unfitted(self, block: Array) -> Array:
        decomposition = self.regression.decomposition
        block = self.regression.centre(to_device(block, self.regression.device))
        for _ in range(2):
            block = block - decomposition.expand(decomposition.project(block))
        return to_host(block)

    def left_out(self, coordinates: Coordinates, dropped: Array) -> Array:
        assert coordinates.unfitted is not None
        shape, spare = (self.size, dropped.shape[1], -1), self._spare_leverage[:, None, None]
        residuals, room = coordinates.unfitted[:, None, :] * (spare > 0), spare
        for group, vectors in self.regression.decomposition.left_vectors():
            shares = dropped[group] * coordinates.amounts[group, None, :]
            residuals = residuals + np.tensordot(vectors, shares, 1).reshape(shape)
            room = room + np.tensordot(vectors**2, dropped[group], 1).reshape(shape)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.divide(residuals, room, out=residuals)

    def smoother(self, shrink: Filter, lam: float) -> DecomposedSmoother:
        return DecomposedSmoother(self.regression, shrink, lam)

    def solve_once(
        self, y: Array, shrink: Filter, lam: float, settings: Settings
    ) -> Solution | None:
        """By CG if its first steps promise to be quicker, or else by Cholesky."""
        regression, design, rtol = self.regression, self.regression.design, settings.rtol
        if shrink != RIDGE or not 0 < lam < np.inf or regression.penalty is not None:
            return None
        whitened, level = regression.whiten(y)
        if settings.method == "auto" and steps_before_forming(design, y.shape[1]):
            pencil: Any = regression.pencil
            sources = pencil.response_rhs(whitened)
            if easy := pencil.solve_if_easy(sources, lam, rtol, settings.max_iter):
                return regression.solution(pencil.coefficients(easy[0]), level, easy[1])
        live, is_wide = regression.squared_norms > 0, design.shape[0] < design.shape[1]
        cancellation = np.max(
            regression.uncentred_norms[live] / regression.squared_norms[live], initial=1
        )
        inverse = Cholesky(design.transposed() if is_wide else design, lam, cancellation)
        if inverse.error > min(rtol, _EXACT):
            return None
        if is_wide:
            return regression.solution(
                design.apply_adjoint(inverse(to_host(whitened))), level, SolveReport()
            )
        return regression.solution(
            inverse(to_host(design.apply_adjoint(whitened))), level, SolveReport()
        )


class DecomposedProblem(RegressionProblem, SpectralProblem):
    """Any filter of a regression with a small side."""

    def __init__(
        self, regression: Regression, shrink: Filter, data: Data, settings: Settings
    ) -> None:
        super().__init__(PrincipalComponents(regression), shrink, data, settings)
        self.regression = regression

    def solve_path(self, lams: Array) -> list[Solution]:
        """All the lams in one product."""
        own, count = self.coordinates, self.data.n_targets
        tiled = Coordinates(np.tile(own.amounts, len(lams)), np.tile(own.level, len(lams)))
        whole = self.basis.synthesise(tiled, np.repeat(self._kept(lams), count, axis=1))
        return [whole.targets(group) for group in spans(len(lams) * count, count)]
