"""Principal component regression, with a sharp or a soft cut."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._checks import check_integer
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.engines.smoothers.filters import RIDGE, SHARP, Bernstein
from mfshrink.fitting.search import Choice
from mfshrink.models.base import Model, options_for
from mfshrink.models.fit import Fit
from mfshrink.models.regression import RegressionModel
from mfshrink.models.ridge import Ridge
from mfshrink.structures.design import routes
from mfshrink.structures.design.regression import read_regression


class PCR(RegressionModel):
    """Least squares on the principal components of X whose eigenvalue of X'WX exceeds lam.

    A large X is never decomposed. The sharp cut finds only the components that it keeps, and the
    soft cut finds none.

    Parameters
    ----------
    X, intercept, standardize, weights, column_norms
        As in `Ridge`. With an intercept, the components are those of the centred X.
    degree
        None for a sharp cut. An even number softens it: the smoother is then
        ``bernstein(Ridge(X).smoother(lam), degree)``, and higher degrees cut more sharply.

    Examples
    --------
    >>> fit = PCR([[1, 0, 1], [0, 1, 1]], intercept=False).fit([1, 2], n_components=1)
    >>> fit.coef.round(3), fit.df.value
    (array([0.5, 0.5, 1. ]), 1.0)
    """

    def __init__(
        self,
        X: Any,
        *,
        degree: int | None = None,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        column_norms: Any = None,
    ) -> None:
        shrink = SHARP if degree is None else Bernstein(degree).of(RIDGE)
        options = {"weights": weights, "column_norms": column_norms}
        regression = read_regression(X, intercept=intercept, standardize=standardize, **options)
        super().__init__(regression, shrink)
        self.degree = degree

    def _searched(
        self, data: Data, criterion: str | None, per_target: bool, settings: Settings
    ) -> tuple[Problem, Choice]:
        """On few rows GCV's count is noisy. So unless it scores better than ridge, it moves halfway
        to the count above ridge's lam, which is the best cut under ridge's prior.
        """
        problem, choice = super()._searched(data, criterion, per_target, settings)
        assert choice.profile is not None
        span, is_wide = choice.profile.span(), self._may_interpolate(problem.n_observed)
        if criterion is not None or span.members is None or span.whole or not is_wide:
            return problem, choice
        ridge = replaced(self, filter=RIDGE, _misled=Ridge._misled)
        rival = ridge._searched(data, None, per_target, problem.settings)[1]
        own, other = (np.sum(span.members[:, None] > c.lam, axis=0) for c in (choice, rival))
        place = np.where(choice.score < rival.score, own, (own + other) // 2)
        lam = span.members[np.minimum(place, len(span.members) - 1)]
        return problem, replace(choice, lam=lam, at_boundary=(lam == 0) | np.isinf(lam))

    def _read_count(
        self, data: Data, lam: Any, n_components: Any, options: dict[str, Any]
    ) -> dict[str, Any]:
        """The options, with lam or df in place of n_components."""
        if n_components is None:
            return {"lam": lam, **options}
        if lam is not None or options.get("df") is not None:
            raise ValueError("give only one of lam, df and n_components")
        count = check_integer(n_components, "n_components", 0, min(self.regression.shape))
        if self.degree is None:
            return {**options, "df": count + self.regression.intercept}
        settings = Settings.read(1e-6, None, options.get("method", "auto"))
        columns = data.values.T[: data.n_targets if data.gaps_differ else 1]
        parts = (data.with_values(column[:, None]) for column in columns)
        cuts = (
            routes.choose(self._for_gaps(one).regression, SHARP, one, settings) for one in parts
        )
        lams = [cut.lam_with_df(float(count + self.regression.intercept)) for cut in cuts]
        return {"lam": np.squeeze(lams), **options}

    def smoother(
        self,
        lam: Any = None,
        *,
        n_components: int | None = None,
        df: float | None = None,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Smoother:
        """The smoother with this `lam`, `df` or `n_components`, as a LinearOperator. See `fit`."""
        options = options_for(Model.smoother, locals())
        return super().smoother(
            **self._read_count(Data.blank(self.shape), lam, n_components, options)
        )

    def fit(
        self,
        y: Any,
        lam: Any = None,
        *,
        n_components: int | None = None,
        df: float | None = None,
        family: Any = "gaussian",
        offset: Any = None,
        dispersion: float | None = None,
        criterion: str | None = None,
        per_target: bool = False,
        per_axis: bool = False,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Fit:
        """Fit y, choosing lam from the data unless `lam`, `df` or `n_components` is given.

        Parameters
        ----------
        y, lam
            As for every model.
        n_components
            Put lam between that eigenvalue and the next, at their geometric mean.
        df, rtol
            For a sharp cut, `df` is a whole number, and `rtol` bounds the error in the span of the
            components. The other options are those of `Model.fit`.
        """
        options = options_for(Model.fit, locals())
        data = self._read(y)
        return super().fit(data, **self._read_count(data, lam, n_components, options))

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self.degree is None else f"{text[:-1]}, degree={self.degree})"
