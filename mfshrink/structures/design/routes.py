"""The choice of route for a regression."""

from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import RIDGE, SHARP, Filter
from mfshrink.errors import NoSuchRoute
from mfshrink.structures.design.components import (
    AllComponentsProblem,
    LeadingComponentsProblem,
)
from mfshrink.structures.design.direct_cost import LARGEST
from mfshrink.structures.design.krylov import KrylovProblem, gram_serves
from mfshrink.structures.design.problem import DecomposedProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge_problem import RidgeProblem

_COLUMNS_PER_TARGET = 10  # with fewer, the targets' solves cost more than a decomposition
_SEARCH_PRODUCTS = 1000  # the fewest that a search takes


def _as_asked(regression: Regression, method: str) -> Regression:
    if method != "direct":
        return regression.iterative if method == "iterative" else regression
    if regression.direct is None:
        (n, p), limit = regression.shape, LARGEST.exceeded_by(regression)
        raise NoSuchRoute(f"method='direct' is for {limit}, but X is {n:,} x {p:,}")
    return regression.direct


def choose(regression: Regression, shrink: Filter, data: Data, settings: Settings) -> Problem:
    """A decomposition for a small side or a hard job; otherwise CG, or Lanczos for a filter.

    What depends on lam is left to the smoother: primal or dual (`Regression.pencil_at`), and
    Lanczos on the Gram matrix or on a ridge smoother (`gram_serves`).
    """
    regression = _as_asked(regression, settings.method)
    if shrink == SHARP:
        kind = AllComponentsProblem if regression.is_small else LeadingComponentsProblem
        return kind(regression, data, settings)
    is_hard = data.n_targets * _COLUMNS_PER_TARGET >= min(regression.shape)
    if not (regression.is_small or is_hard or shrink == RIDGE):
        # Where the Gram matrix does not serve, each product takes dozens of solves.
        is_hard = not gram_serves(regression, RIDGE, regression.pencil.typical_lam)
    if (regression := regression.for_hard_jobs if is_hard else regression).is_small:
        return DecomposedProblem(regression, shrink, data, settings)
    if shrink == RIDGE:
        return RidgeProblem(regression, data, settings)
    return KrylovProblem(regression, shrink, data, settings)


def repays_decomposing(regression: Regression, shrink: Filter, criterion: str) -> bool:
    """Whether a search by this criterion is sure to be quicker on the direct route."""
    is_read = not regression.design.matrix.is_stored and min(regression.shape) <= _SEARCH_PRODUCTS
    return (
        is_read or (criterion == "loo" and shrink != RIDGE)
    ) and regression.for_hard_jobs.is_small
