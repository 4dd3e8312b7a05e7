"""From a fit to its predictor."""

import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._borrowed import users_call
from mfshrink._types import Array
from mfshrink.engines.data import Layout
from mfshrink.engines.smoothers.base import Solution
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate

if TYPE_CHECKING:
    from mfshrink.saved.predictor import Predictor


def _if_known(fit: Any, name: str, unknown: Any) -> Any:
    """A figure that prediction does not need must not cost the user the model."""
    try:
        return deepcopy(getattr(fit, name))
    except (ConvergenceError, ValueError) as error:
        warnings.warn(f"the predictor's {name} is NaN: {error}", stacklevel=2)
        return unknown


def rule_of(problem: Any, lam: Any, solution: Solution, layout: Layout) -> Any:
    """What turns new rows into the linear predictor, with a column for each target."""
    from mfshrink.saved.linear import Linear
    from mfshrink.saved.terms import Terms

    if solution.intercept is not None:
        coef = np.ascontiguousarray(solution.coef)
        if not getattr(getattr(problem, "design", None), "is_one_matrix", True):
            return Terms(problem.design.bases, coef, solution.intercept)
        return Linear(coef, solution.intercept, problem.coef_labels)

    def with_empty_targets(arrays: list[Array]) -> Array:
        return np.reshape(layout.by_target(arrays[0]), (*arrays[0].shape[:-1], -1))

    curve = problem.curve(lam)
    return curve.joined([curve], with_empty_targets)


@users_call()
def predictor_of(fit: Any) -> "Predictor":
    from mfshrink.saved.predictor import Predictor
    from mfshrink.saved.targets import Targets

    rule = rule_of(fit._problem, fit._lam, fit._solution, fit._layout)
    unknown = Estimate(np.nan, np.nan, (np.nan, np.nan), 0, "unknown")
    df, noise_var = _if_known(fit, "df", unknown), _if_known(fit, "noise_var", np.nan)
    targets, lam = Targets.of(fit._layout), deepcopy(fit.lam)
    roles = {} if getattr(fit, "_offset", None) is None else {"offset": ""}
    return Predictor(rule, targets, repr(fit.model), fit.family, lam, df, noise_var, roles)


class Saves:
    """The methods of a `Fit` that leave its data behind."""

    def predictor(self) -> "Predictor":
        """What prediction needs, without the data. This computes `df` and `noise_var`."""
        return predictor_of(self)

    def save(self, path: Any) -> None:
        """Write `predictor` to a file that `load` reads, whole or not at all.

        It holds no pickle and no rows of data. A `Spline`'s knots are its x, though, and it and
        `Whittaker` keep their fitted values.
        """
        self.predictor().save(path)
