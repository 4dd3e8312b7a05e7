"""A regression's set-up, which no lam or response affects, and the base of its smoothers."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import EPS, column_totals, scale_by
from mfshrink._types import Array, BlockMap
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.smoothers.base import Solution
from mfshrink.errors import NoSuchRoute
from mfshrink.labels import Axis, axis_of, by_name
from mfshrink.linalg.decomposition import Decomposition, decompose, with_penalty
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.preconditioners import users_preconditioner
from mfshrink.linalg.report import SolveReport
from mfshrink.observations import Observations
from mfshrink.operators.columns import design_columns
from mfshrink.operators.design import FAR_FROM_ZERO, Design
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.penalties import dense_penalty, read_penalty
from mfshrink.structures.design.pencils import DualPencil, PrimalPencil
from mfshrink.structures.design.reading import read_design

_UNEVEN_COLUMNS = 1e6  # past this ratio of squared norms, only the primal form can rescale them
_SQUARES = (1e-290, 1e290)  # sums of squares that leave room for the range of lam
_SAME_ROW = 1e-13  # equal rows may round differently in one product
# For the direct route, as the default and at most: p under a general penalty, and min(n, p) * p
# with unpenalised columns. At the larger sizes a decomposition takes a minute or two.
_DENSE_PENALTY, _DENSE_ENTRIES = (1000, 4000), (2**23, 2**26)
MAX_DECOMPOSED = 8000


@dataclass(frozen=True, eq=False)
class Predictors:
    """The design of a regression, as the user gave it."""

    matrix: Matrix
    intercept: bool
    standardize: bool
    preconditioner: Any
    labels: Axis | None
    observations: Observations


def read_regression(
    X: Any,
    *,
    intercept: bool = True,
    standardize: bool = False,
    weights: Any = None,
    penalty: Any = None,
    preconditioner: Any = None,
    column_norms: Any = None,
) -> "Regression":
    """Check the arguments of a regression model, and set it up."""
    matrix, weights, observations = read_design(X, weights, column_norms, standardize)
    labels = axis_of(X, 1)
    preconditioner = by_name(preconditioner, [labels] * 2, "preconditioner")
    if penalty is not None:
        penalty = read_penalty(penalty, matrix.shape[1], "penalty", labels)
    options = bool(intercept), standardize, preconditioner
    predictors = Predictors(matrix, *options, labels, observations)
    return Regression(LeastSquares(predictors, (penalty,), weights))


class Regression:
    """X in standard form: the `design` D, centred and with rows scaled by the root weights.

    Standardising and positive penalty factors scale D's columns. *Standard* coefficients are those
    of D; times `scale`, they are in the units of X.

    Attributes
    ----------
    penalty
        The penalty on standard coefficients: None for the identity, a vector of 0 and 1, or a
        matrix or operator.
    squares, uncentred_norms
        The sums of squares of D's columns, and the same without centring.
    constant_scale
        The `scale` that each constant column would have had, and 0 for the others.
    is_small
        Whether to use the exact `decomposition`, as opposed to an iterative `pencil`.
    method
        The route that the user asked for: see `routed`.
    """

    method = "auto"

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
        if standardize:
            scale /= np.sqrt(np.where(squares > 0, squares, 1))
        if self.penalty is not None and self.penalty.ndim == 1:
            is_penalised = (self.penalty > 0) | (squares == 0)
            roots = np.sqrt(np.where(self.penalty > 0, self.penalty, 1))
            scale, self.constant_scale = scale / roots, self.constant_scale / roots
            self.penalty = None if is_penalised.all() else is_penalised.astype(np.float64)
        # A general penalty ties a constant column's coefficient to its neighbours'.
        is_general = self.penalty is not None and self.penalty.ndim == 2
        self.scale = np.where(scale > 0, scale, 1) if is_general and not standardize else scale
        self.constant_scale *= not is_general
        is_unscaled = ((scale == 1) | ((uncentred_norms == 0) & (w is None))).all()
        column_scale = None if is_unscaled else scale
        self.design = Design(matrix, self.root_weights, column_scale, None, means, self.intercept)
        self.squared_norms, self.uncentred_norms = (
            sums if is_unscaled else sums * scale**2 for sums in (squares, uncentred_norms)
        )

        self.is_small = self._is_within(matrix.exact_limit, _DENSE_PENALTY[0], _DENSE_ENTRIES[0])

    def _is_within(self, side: float, penalty_size: int, entries: int) -> bool:
        small, p = min(self.shape), self.shape[1]
        if self.penalty is None or small > side:
            return small <= side
        return p <= penalty_size if self.penalty.ndim == 2 else small * p <= entries

    def _afresh(self) -> "Regression":
        """A copy without what has been computed from the set-up."""
        other = copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        return other

    def reweighted(self, weights: Array) -> "Regression":
        """The same X and options under other checked weights."""
        predictors = self.description.design
        matrix = predictors.matrix.for_other_weights(predictors.standardize)
        return self._of(matrix, weights)

    def _of(self, matrix: Matrix, weights: Array | None) -> "Regression":
        predictors = replace(self.description.design, matrix=matrix)
        return Regression(replace(self.description, design=predictors, weights=weights))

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
        if self.weights is not None or (np.abs(level) > 10 * np.abs(centred[:16]).max(0)).any():
            correction = self.level(centred)  # what rounding left of a large level
            centred -= correction
            level = level + correction
        return scale_by(centred, self.root_weights), level

    def centre(self, whitened: Array) -> Array:
        """Project whitened data off the intercept and the rows of weight 0."""
        root = self.root_weights
        if root is None:
            return whitened - self.level(whitened)
        whitened = scale_by(whitened, root > 0)
        if self.intercept:
            whitened -= np.outer(root, column_totals(root, whitened) / self.total_weight)
        return whitened

    def solution(self, standard: Array, level: Array, report: SolveReport) -> Solution:
        """Standard coefficients in the units of X, with their intercept."""
        coef = scale_by(standard, self.scale)
        return Solution(None, coef, level - column_totals(self.means, coef), report)

    def fitted(self, coef: Array, level: Array) -> Array:
        """The fitted values in every row, from coefficients in the units of X."""
        design = self.design
        centred = Design(design.matrix, None, None, None, design.right)
        return centred.apply(coef) + level

    def with_repeats_merged(self, y: Array) -> "Regression | None":
        """The same fits from fewer rows, if X is wide and some rows repeat others, y and all."""
        if self.shape[1] < self.n_observed:
            return None
        weights = np.ones(len(y)) if self.weights is None else self.weights
        rng, rows = np.random.default_rng(0), np.flatnonzero(weights)
        mix = rng.standard_normal(self.shape[1]) / np.sqrt(
            np.where(self.squared_norms, self.squared_norms, 1)
        )
        design = self.design
        keys = np.hstack([design.unweighted().apply(mix[:, None]), y @ rng.random((y.shape[1], 1))])
        keys = keys[rows] / np.maximum(np.abs(keys[rows]).max(axis=0), 1e-300)
        order = np.argsort(keys.sum(axis=1), kind="stable")
        is_first = np.r_[True, (np.abs(np.diff(keys[order], axis=0)) > _SAME_ROW).any(axis=1)]
        if is_first.all():
            return None
        merged, starts = self._afresh(), np.flatnonzero(is_first)
        merged.weights = np.zeros(len(y))
        merged.weights[rows[order[starts]]] = np.add.reduceat(weights[rows[order]], starts)
        merged.root_weights, merged.n_observed = np.sqrt(merged.weights), len(starts)
        merged.design = Design(
            design.matrix, merged.root_weights, design.column_scale, None, design.right
        )
        return merged

    @cached_property
    def decomposition(self) -> Decomposition:
        plain = decompose(self.design, self.uncentred_norms)
        if self.penalty is None:
            return plain
        is_mask = self.penalty.ndim == 1
        return with_penalty(plain, self.penalty if is_mask else dense_penalty(self.penalty))

    def _standard_preconditioner(self, lam: float) -> BlockMap:
        given = users_preconditioner(self.preconditioner, lam, self.shape[1])
        inverse = 1 / np.where(self.scale > 0, self.scale, 1)
        return lambda block: scale_by(given(scale_by(block, inverse)), inverse)

    @cached_property
    def primal(self) -> Pencil:
        """The pencil over the standard coefficients."""
        given = None if self.preconditioner is None else self._standard_preconditioner
        if self.penalty is not None and self.penalty.ndim == 2:
            from mfshrink.structures.design.general_pencil import DesignPencil
            from mfshrink.structures.graph.penalty import as_penalty

            penalty = as_penalty(self.penalty, keep_operator=False)
            return DesignPencil(self.design, self.squared_norms, self.centre, penalty, given)
        squares = self.squared_norms, self.uncentred_norms
        if self.penalty is not None:
            self._require_determined(np.flatnonzero(self.penalty == 0))
        return PrimalPencil(self.design, *squares, self.centre, self.penalty, given, self._forms)

    def _require_determined(self, free: Array) -> None:
        """Refuse unpenalised columns that are collinear, as the exact route does."""
        design = design_columns(self.design, self.design.matrix, free)
        if len(free) <= design.matrix.exact_limit:
            is_determined = decompose(design, self.uncentred_norms[free]).rank == len(free)
        else:
            squares = self.squared_norms[free], self.uncentred_norms[free]
            is_determined = PrimalPencil(design, *squares, self.centre).has_full_rank
        if not is_determined:
            raise ValueError(
                f"the penalty leaves {len(free)} directions free, and the observed data determine "
                "only some of them (besides any intercept): drop one level of each unpenalised "
                "category"
            )

    @cached_property
    def dual(self) -> DualPencil:
        """The pencil over the rows, for the identity penalty."""
        return DualPencil(self.design.transposed(), self.centre, self._forms)

    @property
    def _forms(self) -> bool:
        """Whether the smaller Gram matrix may be formed, for a Cholesky factor."""
        return self.method != "iterative" and min(self.shape) <= self.design.matrix.formed_limit

    @cached_property
    def is_wide(self) -> bool:
        """Whether there are as many columns that vary as observed rows."""
        return bool(np.count_nonzero(self.squared_norms) >= self.n_observed)

    @cached_property
    def pencil(self) -> Pencil:
        """The pencil over the smaller space, where that is safe."""
        if not self.is_wide or self.penalty is not None or self.preconditioner is not None:
            return self.primal
        live = self.squared_norms[self.squared_norms > 0]
        count, needed = max(1, len(live) - 100), live.max() * self.n_observed / _UNEVEN_COLUMNS
        bulk = live.sum() - (len(live) - count) * live.max()  # at least
        if bulk <= needed:
            bulk = np.partition(live, count - 1)[:count].sum()
        return self.dual if bulk > needed else self.primal

    def favours_rows(self, lam: float) -> bool:
        """Whether, at this lam, the system over the rows is the nearer to diagonal.

        It is not, even for a wide X, if fewer than n columns carry most of the df.
        """
        if not self.is_wide or not 0 < lam < np.inf:
            return self.is_wide
        shares = self.squared_norms + lam
        np.divide(self.squared_norms, shares, out=shares)
        shares /= shares.max()
        return bool(shares.sum() ** 2 >= self.n_observed * np.einsum("i,i", shares, shares))

    def pencil_at(self, lam: float) -> Pencil:
        """The pencil that is the quicker to solve and to probe at this lam."""
        return self.pencil if self._forms or self.favours_rows(lam) else self.primal

    @cached_property
    def direct(self) -> "Regression | None":
        """The same regression on the exact route; None if it is too large for that."""
        if self.is_small:
            return self
        if not self._is_within(MAX_DECOMPOSED, _DENSE_PENALTY[1], _DENSE_ENTRIES[1]):
            return None
        given = self.description.design.matrix
        matrix = given.for_decomposing()
        exact = self._afresh() if matrix is given else self._of(matrix, self.weights)
        exact.is_small, exact.method = True, "direct"
        return exact

    @property
    def steps_to_decompose(self) -> float | None:
        """About the steps of an iteration that the direct route is worth, if there is one."""
        if not self._is_within(MAX_DECOMPOSED, _DENSE_PENALTY[1], _DENSE_ENTRIES[1]):
            return None
        (n, p), entries = self.shape, self.design.matrix.nnz
        side = min(n, p) if self.penalty is None else p
        # In units of a quarter of a nanosecond; even an empty step has the interpreter's cost.
        return (side**3 + 4 * n * p) / (10 * (n * p / 4 if entries is None else entries) + 5e5)

    @cached_property
    def memo(self) -> dict[str, Any]:
        """What a route keeps between fits, such as the leading components that it last found."""
        return {}

    @cached_property
    def _iterative(self) -> "Regression":
        other = self._afresh()
        other.is_small, other.method = False, "iterative"
        return other

    def routed(self, method: str) -> "Regression":
        """The same regression on the route that a `method` argument names."""
        if method != "direct":
            return self._iterative if method == "iterative" else self
        if self.direct is None:
            raise NoSuchRoute(
                f"method='direct' is for min(n, p) up to {MAX_DECOMPOSED:,}, for p up to "
                f"{_DENSE_PENALTY[1]:,} under a general penalty, and for min(n, p) * p up to "
                f"{_DENSE_ENTRIES[1]:,} with unpenalised columns, but X is {self.shape[0]:,} x "
                f"{self.shape[1]:,}"
            )
        return self.direct

    @property
    def rescue(self) -> "Regression | None":
        """The regression that takes over from a failed iteration, if there is one."""
        return self.direct if self.method == "auto" else None

    @property
    def exactly(self) -> "Regression":
        """The same regression on the exact route if that takes a second or two; else itself."""
        limits = self.design.matrix.hard_job_limit, _DENSE_PENALTY[0], _DENSE_ENTRIES[0]
        is_quick = self.preconditioner is None and self._is_within(*limits)
        return (is_quick and self.rescue) or self
