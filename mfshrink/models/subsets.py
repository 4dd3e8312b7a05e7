"""An ensemble of regressions on random subsets of the columns."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._checks import check_integer
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.models.base import Model, options_for
from mfshrink.models.regression import RegressionModel
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.design.regression import read_regression
from mfshrink.structures.design.subsets import Members, SubsetsProblem

_MAX_ENTRIES = 2**28


class RandomSubsets(RegressionModel):
    """The mean of many regressions, each on a random set of the columns of X.

    Each member is a ridge fit with the given lam, so ``lam=0`` averages least-squares fits. Every
    member is decomposed once; after that a fit costs two passes over X, and df is exact.

    Parameters
    ----------
    X, intercept, standardize, weights, column_norms
        As in `Ridge`. Every member has the intercept.
    n_columns
        The number of columns in each set, drawn without replacement.
    n_models
        The number of sets, drawn independently.
    rng
        A seed or Generator for the sets. The default seed is fixed.

    Attributes
    ----------
    subsets
        The indices of the columns, with one row for each member.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((30, 8))
    >>> RandomSubsets(X, n_columns=3).fit(X[:, 0], lam=0).df.value
    4.0
    """

    def __init__(
        self,
        X: Any,
        n_columns: int,
        n_models: int = 100,
        *,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        column_norms: Any = None,
        rng: Any = None,
    ) -> None:
        options = {"weights": weights, "column_norms": column_norms}
        super().__init__(
            read_regression(X, intercept=intercept, standardize=standardize, **options)
        )
        n, p = self.regression.shape
        size, count = (
            check_integer(n_columns, "n_columns", 1, p),
            check_integer(n_models, "n_models"),
        )
        if (entries := count * size * min(size, n)) > _MAX_ENTRIES:
            raise ValueError(
                f"the members would hold {entries:.3g} numbers, and the limit is "
                f"{_MAX_ENTRIES:.3g}: lower n_columns or n_models"
            )
        if min(size, n) > MAX_DENSE_SIDE:
            raise ValueError(
                f"each member is decomposed, so n_columns may be at most {MAX_DENSE_SIDE:,}, "
                f"not {size}"
            )
        generator = np.random.default_rng(ProbeOptions.read(rng).seed)
        self.subsets = np.sort([generator.choice(p, size, replace=False) for _ in range(count)])

    @cached_property
    def _members(self) -> Members:
        return Members.of(self.regression, self.subsets)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return SubsetsProblem(self.regression, self._members, data, settings)

    def _for_search(self, data: Data) -> Model:
        return self  # the members were fitted to every row

    def _boosted(self, rounds: int) -> Model:
        raise TypeError(f"{self!r} cannot be boosted: use twice(model.smoother(lam), rounds)")

    def equivalent_ridge(
        self,
        lam: float = 0.0,
        *,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Smoother:
        """The ridge smoother of all of X that has the same df as this ensemble at `lam`.

        Its own `lam` is the equivalent penalty. The options are those of `smoother`.
        """
        df = self.smoother(lam).exact_trace(1)
        return RegressionModel(self.regression).smoother(**options_for(Model.smoother, locals()))
