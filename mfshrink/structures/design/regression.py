"""A regression's solvers, each set up once: its decomposition, and its primal and dual pencils."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import scale_by
from mfshrink._devices.reading import host_matrix
from mfshrink._types import Array, BlockMap
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.labels import axis_of, by_name
from mfshrink.linalg.decomposition import Decomposition, decompose
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.preconditioners import users_preconditioner
from mfshrink.operators.columns import design_columns
from mfshrink.operators.penalties import dense_penalty, read_penalty
from mfshrink.structures.design.direct_cost import LARGEST, Sizes
from mfshrink.structures.design.pencils import DualPencil, PrimalPencil
from mfshrink.structures.design.reading import read_design
from mfshrink.structures.design.scales import ColumnScales
from mfshrink.structures.design.standard_form import Predictors, StandardForm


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
        penalty = read_penalty(host_matrix(penalty, "penalty"), matrix.shape[1], "penalty", labels)
    options = bool(intercept), standardize, preconditioner
    predictors = Predictors(matrix, *options, labels, observations)
    return Regression(LeastSquares(predictors, (penalty,), weights))


class Regression(StandardForm):
    """The standard form on one route. `routes.choose` picks among its twins on the others.

    Attributes
    ----------
    is_small
        Whether the route is the exact `decomposition`, as opposed to an iterative `pencil`.
    method
        The route that the user asked for.
    """

    method = "auto"
    dual_margin = 1.0  # the ratio of columns to rows from which the dual is preferred

    def __init__(self, description: LeastSquares) -> None:
        super().__init__(description)
        self.is_small = not Sizes(self.design.matrix.exact_limit).exceeded_by(self)

    @cached_property
    def decomposition(self) -> Decomposition:
        penalty = dense_penalty(self.penalty) if self.has_general_penalty else self.penalty
        return decompose(self.design, self.uncentred_norms, penalty)

    def truncated(self, decomposition: Decomposition) -> "Regression":
        """The same regression, as if these were all its components."""
        return replaced(self, is_small=True, decomposition=decomposition)

    def _standard_preconditioner(self, lam: float) -> BlockMap:
        given = users_preconditioner(self.preconditioner, lam, self.shape[1])
        inverse = 1 / np.where(self.scale > 0, self.scale, 1)
        return lambda block: scale_by(given(scale_by(block, inverse)), inverse)

    @cached_property
    def primal(self) -> Pencil:
        """The pencil over the standard coefficients."""
        given = None if self.preconditioner is None else self._standard_preconditioner
        if self.has_general_penalty:  # imported here, since it loads SciPy's graph algorithms
            from mfshrink.structures.design.general_pencil import DesignPencil
            from mfshrink.structures.graph.penalty import as_penalty

            penalty = as_penalty(self.penalty, keep_operator=False)
            return DesignPencil(self.design, self.squared_norms, self.centre, penalty, given)
        squares = self.squared_norms, self.uncentred_norms
        if self.penalty is not None:
            self._require_determined(np.flatnonzero(self.penalty == 0))
        return PrimalPencil(self.design, *squares, self.centre, self.penalty, given, self._forms)

    @cached_property
    def unpenalised(self) -> Decomposition | None:
        """The decomposition of the columns that penalty factors leave free, if they are few."""
        if self.penalty is None or self.has_general_penalty:
            return None
        free = np.flatnonzero(self.penalty == 0)
        design = design_columns(self.design, self.design.matrix, free)
        is_small = len(free) <= design.matrix.exact_limit
        return decompose(design, self.uncentred_norms[free]) if is_small else None

    def penalised_part(self, whitened: Array) -> Array:
        """As `centre`, and off the `unpenalised` columns too."""
        centred, free = self.centre(whitened), self.unpenalised
        return centred if free is None else centred - free.expand(free.project(centred))

    def _require_determined(self, free: Array) -> None:
        """Refuse unpenalised columns that are collinear, as the exact route does."""
        if self.unpenalised is not None:
            is_determined = self.unpenalised.rank == len(free)
        else:
            design = design_columns(self.design, self.design.matrix, free)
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
        return DualPencil(
            self.design.transposed(), self.squared_norms.sum(), self.centre, self._forms
        )

    @property
    def _forms(self) -> bool:
        """Whether the smaller Gram matrix may be formed, for a Cholesky factor."""
        return self.method != "iterative" and min(self.shape) <= self.design.matrix.formed_limit

    @cached_property
    def scales(self) -> ColumnScales:
        return ColumnScales(self.squared_norms)

    @cached_property
    def is_wide(self) -> bool:
        """Whether there are as many columns that vary as observed rows."""
        return bool(np.count_nonzero(self.squared_norms) >= self.n_observed)

    @cached_property
    def pencil(self) -> Pencil:
        """The pencil over the smaller space, where that is safe."""
        if not self.is_wide or self.penalty is not None or self.preconditioner is not None:
            return self.primal
        return self.dual if self.scales.allow_dual(self.n_observed) else self.primal

    def favours_rows(self, lam: float) -> bool:
        """Whether, at this lam, the system over the rows is the nearer to diagonal.

        It is not, even for a wide X, if fewer than n columns carry most of the df.
        """
        if not self.is_wide or not 0 < lam < np.inf:
            return self.is_wide
        return self.scales.effective_count(lam) >= self.dual_margin * self.n_observed

    def pencil_at(self, lam: float) -> Pencil:
        """The pencil that is the quicker to solve and to probe at this lam."""
        return self.pencil if self._forms or self.favours_rows(lam) else self.primal

    @cached_property
    def direct(self) -> "Regression | None":
        """The same regression on the exact route; None if it is too large for that."""
        if self.is_small:
            return self
        if LARGEST.exceeded_by(self):
            return None
        given = self.description.design.matrix
        matrix = given.for_decomposing()
        read = self if matrix is given else self._of(matrix, self.weights)
        return replaced(read, is_small=True, method="direct")

    @cached_property
    def iterative(self) -> "Regression":
        """The same regression, kept from every factorisation."""
        return replaced(self, is_small=False, method="iterative")

    @property
    def rescue(self) -> "Regression | None":
        """The regression that takes over from a failed iteration, if there is one."""
        return self.direct if self.method == "auto" else None

    @property
    def for_hard_jobs(self) -> "Regression":
        """For hundreds of solves: the direct route if it takes a second or two, or else this."""
        is_slow = Sizes(self.design.matrix.hard_job_limit).exceeded_by(self)
        return self if is_slow or self.preconditioner is not None else self.rescue or self

    @cached_property
    def memo(self) -> dict[str, Any]:
        """What a route keeps between fits, such as the leading components that it last found."""
        return {}
