"""A variance inflation factor in two components, which exists for any rank.

Keith Knight, "Shrinkage estimation, model averaging, and degrees of freedom".
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from mfshrink._checks import check_choice, check_number
from mfshrink._types import Array
from mfshrink.analysis.loe.exact import ridgeless_pair
from mfshrink.labels import axis_of
from mfshrink.structures.design.directions import by_predictor, decomposable, refuse_large
from mfshrink.structures.design.regression import Regression, read_regression


@dataclass(frozen=True, eq=False, repr=False)
class VarianceInflation:
    """Two numbers for each predictor. At full rank they are 1 and the classical VIF.

    Attributes
    ----------
    loe
        The ridgeless level of expression: 1 exactly when the column is outside the span of the
        others, and lower the more it is aliased with them.
    variance
        The diagonal of the pseudo-inverse of X'X: the ridgeless coefficient's variance per unit
        of noise.
    eigenvalues
        The positive eigenvalues of X'X, largest first.
    n_predictors
        The number of columns that are not constant. The others have both numbers 0.
    standardized
        Whether the columns were scaled to length 1.
    """

    loe: Any
    variance: Any
    eigenvalues: Array
    n_predictors: int
    standardized: bool

    @property
    def rank(self) -> int:
        return len(self.eigenvalues)

    def thresholds(self, method: str = "beta", *, tail: float = 0.025) -> tuple[float, float]:
        """A rough range for `loe` if no predictor were special. Look at those outside it.

        ``"beta"`` gives the `tail` and ``1 - tail`` quantiles of a Beta reference law, and
        ``"normal"`` its mean plus and minus sqrt(2 log p) standard deviations.
        """
        check_choice(method, "method", ("beta", "normal"))
        tail = check_number(tail, "tail", 0, 0.5, strict=True)
        r, p = self.rank, self.n_predictors
        if not self.standardized:
            raise ValueError("thresholds need standardize=True")
        if not 1 < r < p:
            raise ValueError(f"thresholds need 1 < rank < p, but the rank is {r} and p is {p}")
        if method == "beta":
            shares = betaincinv((r - 1) / 2, (p - r) / 2, [tail, 1 - tail])
        else:
            mean = (r - 1) / (p - 1)
            shares = mean + np.array([-2, 2]) * np.sqrt(mean * (1 - mean) * np.log(p) / (p + 1))
        floor = 1 / self.eigenvalues[0]
        low, high = floor + (1 - floor) * shares
        return float(low), float(high)

    @property
    def reference_correlation(self) -> float:
        """The correlation of the two components under random loadings; NaN at full rank."""
        if not 0 < self.rank < self.n_predictors:
            return np.nan
        inverse, share = self.eigenvalues[-1] / self.eigenvalues, self.rank / self.n_predictors
        return float(np.sqrt((1 - share) / (np.mean(inverse**2) / inverse.mean() ** 2 - share)))

    def summary(self) -> str:
        """The ten predictors that are most aliased and, among equals, most inflated."""
        levels, variances = np.asarray(self.loe), np.asarray(self.variance)
        labels = axis_of(self.loe, 0)
        names = range(len(levels)) if labels is None else labels.index
        worst = np.lexsort((-variances, levels.round(9), levels == 0))[:10]
        rows = [f"  {names[j]!s:20}{levels[j]:10.4f}{variances[j]:14.6g}" for j in worst]
        return "\n".join([repr(self), f"  {'predictor':20}{'loe':>10}{'variance':>14}", *rows])

    def __repr__(self) -> str:
        return f"VarianceInflation({self.n_predictors} predictors, rank {self.rank})"


def vif(
    X: Any, *, intercept: bool = True, standardize: bool = True, weights: Any = None
) -> VarianceInflation:
    """The two-component variance inflation factor, which also works for p > n.

    It is a dense method: min(n, p) may be at most 5,000.

    Parameters
    ----------
    X
        A design, of any kind that `Ridge` takes.
    intercept, standardize
        Centre the columns, and scale them to length 1. The classical VIF does both.
    weights
        One precision per row.

    Examples
    --------
    >>> pair = vif([[1, 0, 1], [0, 1, 1]], intercept=False, standardize=False)
    >>> pair.loe.round(3), pair.variance.round(3)
    (array([0.667, 0.667, 0.667]), array([0.556, 0.556, 0.222]))
    """
    if hasattr(X, "regression") and isinstance(X.regression, Regression):
        raise TypeError("X must be the design itself, not a model or smoother")
    # A dask table does not know its length yet, and is refused below.
    shape: Any = getattr(X, "shape", ())
    if len(shape) == 2 and isinstance(shape[0], int):
        refuse_large(shape, "vif")
    regression = read_regression(X, intercept=intercept, standardize=standardize, weights=weights)
    regression = decomposable(regression, "vif")
    decomposition = regression.decomposition
    levels, variances = ridgeless_pair(decomposition)
    decomposition.eigenvalues.flags.writeable = False  # the thresholds are computed from them
    return VarianceInflation(
        by_predictor(regression, levels),
        by_predictor(regression, variances),
        decomposition.eigenvalues,
        int(np.count_nonzero(regression.squared_norms)),
        bool(standardize),
    )
