"""A regression in standard form: centred, weighted and scaled, whatever solves it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mfshrink._arrays import EPS, column_totals, resident_totals, scale_by
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.engines.smoothers.base import Solution
from mfshrink.labels import Axis
from mfshrink.linalg.repeats import merged_weights
from mfshrink.linalg.report import SolveReport
from mfshrink.observations import Observations
from mfshrink.operators.design import FAR_FROM_ZERO, Design, less_outer
from mfshrink.operators.matrix import Matrix
from mfshrink.parallel.passes import elementwise

_SQUARES = (1e-290, 1e290)  # sums of squares that leave room for the range of lam


@dataclass(frozen=True, eq=False)
class Predictors:
    """The design of a regression, as the user gave it."""

    matrix: Matrix
    intercept: bool
    standardize: bool
    preconditioner: Any
    labels: Axis | None
    observations: Observations
    # The squared column norms to standardise by, if not those under the present weights.
    standard_squares: Array | None = None


class StandardForm:
    """X in standard form: the `design` D, centred and with rows scaled by the root weights.

    Standardising and positive penalty factors scale D's columns. *Standard* coefficients are those
    of D; times `scale`, they are in the units of X.

    Attributes
    ----------
    penalty
        The penalty on standard coefficients: None for the identity, a vector of 0 and 1, or a
        matrix or operator.
    squared_norms, uncentred_norms
        The sums of squares of D's columns, and the same without centring.
    constant_scale
        The `scale` that each constant column would have had, and 0 for the others.
    free_constants
        The constant columns that have no penalty.
    device
        Where the solvers keep their blocks: that of X.
    """

    def __init__(self, description: LeastSquares) -> None:
        self.description, predictors, w = description, description.design, description.weights
        (self.penalty,), matrix = description.penalties, predictors.matrix
        standardize = predictors.standardize
        (n, p), self.weights = matrix.shape, w
        self.shape, self.intercept, self.labels = (n, p), predictors.intercept, predictors.labels
        self.observations, self.preconditioner = predictors.observations, predictors.preconditioner
        self.row_labels = self.observations.rows
        self.root_weights = None if w is None else np.sqrt(w)
        self.n_observed = n if w is None else int(np.count_nonzero(w))
        self.total_weight = float(n if w is None else w.sum())

        matrix, means, squares, uncentred_norms = self._centred(matrix, standardize)
        scale = (squares > 0).astype(np.float64)  # a constant column gets coefficient 0
        self.constant_scale = np.zeros(p) if standardize else 1 - scale
        self._standard_squares = given = predictors.standard_squares
        if standardize:
            self._standard_squares = given = squares if given is None else given
            scale /= np.sqrt(np.where(given > 0, given, 1))
        self.free_constants = np.empty(0, np.intp)
        if self.penalty is not None and self.penalty.ndim == 1:
            self.free_constants = np.flatnonzero((self.penalty == 0) & (squares == 0))
            is_penalised = (self.penalty > 0) | (squares == 0)
            roots = np.sqrt(np.where(self.penalty > 0, self.penalty, 1))
            scale, self.constant_scale = scale / roots, self.constant_scale / roots
            self.penalty = None if is_penalised.all() else is_penalised.astype(np.float64)
        # A general penalty ties a constant column's coefficient to its neighbours'.
        self.has_general_penalty = is_general = self.penalty is not None and self.penalty.ndim == 2
        self.scale = np.where(scale > 0, scale, 1) if is_general and not standardize else scale
        self.constant_scale *= not is_general
        is_unscaled = ((scale == 1) | ((uncentred_norms == 0) & (w is None))).all()
        column_scale = None if is_unscaled else scale
        self.design = Design(matrix, self.root_weights, column_scale, None, means, self.intercept)
        self.device = matrix.device
        self.squared_norms, self.uncentred_norms = (
            sums if is_unscaled else sums * scale**2 for sums in (squares, uncentred_norms)
        )

    def reweighted(self, weights: Array) -> Self:
        """The same X and options under other checked weights."""
        predictors = self.description.design
        matrix = predictors.matrix.remeasured(predictors.standardize)
        return self._of(matrix, weights)

    def working(self, weights: Array) -> Self:
        """As `reweighted`, but the penalty stays as it is: standardising does not start afresh."""
        given = self.description.design
        matrix, squares = given.matrix.remeasured(False), self._standard_squares
        predictors = replace(given, matrix=matrix, standard_squares=squares)
        return type(self)(replace(self.description, design=predictors, weights=weights))

    def _of(self, matrix: Matrix, weights: Array | None) -> Self:
        predictors = replace(self.description.design, matrix=matrix)
        return type(self)(replace(self.description, design=predictors, weights=weights))

    def _centred(self, matrix: Matrix, standardize: bool) -> tuple[Matrix, Array, Array, Array]:
        """The matrix to use, its column means, and its sums of squares about them and about 0."""
        sums, raw = matrix.moments(self.weights)
        if not (raw < _SQUARES[1]).all():
            raise ValueError("X holds values too large to square: rescale it")
        # Unless it is standardised, a faint column among others rightly counts for nothing.
        is_faint = raw < _SQUARES[0]
        if sums[is_faint].any() and (standardize or is_faint.all()):
            raise ValueError("X has a column of values too small to square: rescale it")
        if not self.intercept:
            self.means = np.zeros(len(sums))
            return matrix, self.means, raw, raw
        self.means = means = sums / self.total_weight
        squares = raw - sums * means
        is_far = squares < raw / (1 + FAR_FROM_ZERO)
        if not is_far.any():
            return matrix, means, squares, raw
        rounding, shifts = (8 * EPS) ** 2 * raw, np.where(is_far, means, 0)
        matrix = matrix.shifted(shifts)  # such columns are nearly dense already
        sums, raw = matrix.moments(self.weights)
        means = sums / self.total_weight
        self.means, squares = shifts + means, raw - sums * means
        return matrix, means, np.where(squares > rounding + 1e-9 * raw, squares, 0), raw

    def level(self, y: Array) -> Array:
        """The weighted mean of each column if there is an intercept, and otherwise zeros."""
        if not self.intercept:
            return np.zeros(y.shape[1])
        return column_totals(self.weights, y) / self.total_weight

    def whiten(self, y: Array) -> tuple[Array, Array]:
        """y centred and scaled by the root weights, and the level taken out of it."""
        level = self.level(y)
        centred = y - level
        if (
            self.weights is not None
            or (np.abs(level) > 10 * np.abs(to_host(centred[:16])).max(0)).any()
        ):
            correction = self.level(centred)  # what rounding left of a large level
            centred -= correction
            level = level + correction
        return scale_by(centred, self.root_weights), level

    @cached_property
    def _is_observed(self) -> Array | None:
        return None if self.weights is None else self.weights > 0

    def centre(self, whitened: Array) -> Array:
        """Project whitened data off the intercept and the rows of weight 0."""
        root = self.root_weights
        if root is None:
            level = self.intercept * resident_totals(None, whitened) / self.total_weight
            return elementwise(np.subtract, whitened, level)
        whitened = scale_by(whitened, self._is_observed)
        if self.intercept:
            less_outer(whitened, root, resident_totals(root, whitened) / self.total_weight)
        return whitened

    def solution(self, standard: Array, level: Array, report: SolveReport) -> Solution:
        """Standard coefficients in the units of X, with their intercept, on the host."""
        coef = scale_by(to_host(standard), self.scale)
        return Solution(None, coef, level - column_totals(self.means, coef), report)

    def fitted(self, coef: Array, level: Array) -> Array:
        """The fitted values in every row, from coefficients in the units of X."""
        design = self.design
        centred = Design(design.matrix, None, None, None, design.right)
        return centred.apply(coef) + level

    def with_repeats_merged(self, y: Array) -> Self | None:
        """The same fits from fewer rows, if some rows repeat others, y and all."""
        rng = np.random.default_rng(0)
        mix = rng.standard_normal(self.shape[1]) / np.sqrt(
            np.where(self.squared_norms, self.squared_norms, 1)
        )
        design = self.design
        keys = np.hstack([design.unweighted().apply(mix[:, None]), y @ rng.random((y.shape[1], 1))])
        if (merged := merged_weights(keys, self.weights)) is None:
            return None
        root, count = np.sqrt(merged), np.count_nonzero(merged)
        design = Design(design.matrix, root, design.column_scale, None, design.right)
        return replaced(self, weights=merged, root_weights=root, n_observed=count, design=design)
