"""Ridge regression."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import PencilProblem
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.engines.profile import Profile
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.estimate import Estimate
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.projection import Projection, bisecting_order
from mfshrink.linalg.report import SolveReport
from mfshrink.structures.design.formed import Cholesky, steps_before_forming
from mfshrink.structures.design.pencils import GramPencil
from mfshrink.structures.design.problem import DecomposedProblem, RegressionModel, RegressionProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge import RidgeSmoother, probed_by_rows

_ANCHORS = 9  # solves along a path, from which the others are guessed
_EXACT = 1e-8  # the estimate of an error is cautious, so this leaves about ten digits


class Ridge(RegressionModel):
    """Ridge regression: minimises ``sum(w * (y - intercept - X @ b)**2) + lam * b'Pb``.

    lam is scikit-learn's ``alpha``. It may be 0, which gives the least-squares fit of least
    penalty, or negative. A design with a small side is decomposed, and every result is exact.
    A large one is only ever multiplied by blocks of vectors.

    Parameters
    ----------
    X
        A dense or sparse matrix, DataFrame, LinearOperator or dask array. It is never modified.
        Over 64 MB it is not copied, and a later change to it raises ValueError.
    intercept
        Fit an unpenalised intercept, which counts as one degree of freedom.
    standardize
        Penalise as if each column (centred, if there is an intercept) had Euclidean norm 1.
        Coefficients stay in the units of X.
    weights
        One precision per row. A zero weight drops the row.
    penalty
        P: a vector of factors (zeros allowed), or a positive semidefinite matrix or operator.
        The default is the identity.
    preconditioner
        An approximate inverse of ``X'WX + lam P``, or a function from lam to one. By default it
        is chosen from the structure of X.
    column_norms
        For an operator X, ``sqrt(sum(w * x**2))`` for each column x. It saves computing them.

    Examples
    --------
    >>> fit = Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).fit([1, 2], lam=1)
    >>> fit.coef.round(3), round(fit.df.value, 3)
    (array([0.125, 0.625, 0.75 ]), 1.25)
    """

    _least_lam = -np.inf

    def __init__(
        self,
        X: Any,
        *,
        intercept: bool = True,
        standardize: bool = False,
        weights: Any = None,
        penalty: Any = None,
        preconditioner: Any = None,
        column_norms: Any = None,
    ) -> None:
        super().__init__(
            Regression(
                X,
                intercept=intercept,
                standardize=standardize,
                weights=weights,
                penalty=penalty,
                preconditioner=preconditioner,
                column_norms=column_norms,
            )
        )

    def _bind(self, data: Data, settings: Settings) -> Problem:
        regression = self._regression_for(data, settings)
        if regression.is_small:
            return SmallRidgeProblem(regression, RIDGE, data, settings)
        return RidgeProblem(regression, data, settings)


class SmallRidgeProblem(DecomposedProblem):
    """Ridge on a design with a small side. One given lam needs no decomposition."""

    def solve(self, lam: float | Array) -> Solution:
        is_searched = "coordinates" in vars(self)
        is_plain = np.ndim(lam) == 0 and 0 < lam < np.inf and self.regression.penalty is None
        found = self._without_decomposing(float(lam)) if is_plain and not is_searched else None
        if found is None:
            return super().solve(lam)
        return self.regression.solution(found[0], self.centred[1], found[1])

    def _without_decomposing(self, lam: float) -> tuple[Array, SolveReport] | None:
        regression, whitened, rtol = self.regression, self.centred[0], self.settings.rtol
        design = regression.design
        if self.settings.method == "auto" and steps_before_forming(design, whitened.shape[1]):
            pencil = regression.pencil
            assert isinstance(pencil, GramPencil)
            sources = pencil.response_source(whitened)
            if easy := pencil.solve_if_easy(sources, lam, rtol, self.settings.max_iter):
                return pencil.coefficients(easy[0]), easy[1]
        live, is_wide = regression.squares > 0, design.shape[0] < design.shape[1]
        cancellation = np.max(regression.raw_squares[live] / regression.squares[live], initial=1)
        inverse = Cholesky(design.transposed() if is_wide else design, lam, cancellation)
        if inverse.error > min(rtol, _EXACT):
            return None
        if is_wide:
            return design.apply_adjoint(inverse(whitened)), SolveReport()
        return inverse(design.apply_adjoint(whitened)), SolveReport()


class RidgeProblem(RegressionProblem, PencilProblem):
    """Ridge on a large design. A wide one may suit the primal pencil at large lam only."""

    def __init__(
        self, regression: Regression, data: Data, settings: Settings, pencil: Pencil | None = None
    ) -> None:
        pencil = pencil or regression.pencil_at(regression.primal.typical_lam)
        super().__init__(pencil, regression.weights, data, settings)
        self.regression = regression
        self._gathered: Array | None = None

    def _sources(self, pencil: Pencil) -> Array:
        """The right-hand sides of all the targets, which every lam shares."""
        if pencil.data_is_source:
            return self.centred[0]
        if self._gathered is None:
            self._gathered = pencil.gather(self.whitened())
        return self._gathered

    @property
    def n_unit(self) -> int:  # type: ignore[override]
        return self.regression.intercept + self.pencil.n_unit

    def smoother(self, lam: float) -> RidgeSmoother:  # type: ignore[override]
        return RidgeSmoother(self.regression, lam, self.settings.rtol, self.settings.max_iter)

    def span(self) -> Span:
        span, (least, most) = super().span(), self.pencil.lam_range
        if self.regression.penalty is None:
            return span
        # With a penalty the limits may not be solvable, so an end is reported as itself.
        df = self.terms(np.array([[span.low], [max(least, span.low)]]), ["df"]).df[:, 0]
        return replace(span, below=least if df[0] - df[1] < 1e-2 else span.low, above=most)

    def _blank(self, lam: float) -> Profile:
        """Near interpolation, only probes over the rows give n - df a small relative error."""
        regression, pencil = self.regression, self.pencil
        if lam < np.inf and not pencil.fits_any_data and regression.favours_rows(lam):
            if regression.pencil.data_is_source:
                pencil = regression.pencil
            elif not pencil.n_unit:
                pencil = probed_by_rows(regression.pencil)
        return self._basis(pencil)

    def _start(self, lam: float, targets: Array) -> Array | None:
        start, known = super()._start(lam, targets), self._known
        if start is None or known is None:
            return None
        if known.pencil.data_is_source == self.regression.pencil_at(lam).data_is_source:
            return start
        return known.pencil.coefficients(start) if known.pencil.data_is_source else None

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if (lams >= 0).all() or "press" in needs:
            return super().final_terms(lams, needs)
        return Terms.join([self._direct_terms(row) for row in lams], 0)

    def _direct_terms(self, lams: Array) -> Terms:
        """From a solve and a trace, since the surrogate does not reach below lam = 0."""
        lam = lams if lams.size > 1 else float(lams[0])
        residuals = self.regression.whiten(self.data.filled - self.fitted(self.solve(lam)))[0]
        rss, df = (residuals**2).sum(axis=0)[None], np.reshape(self.df(lam).value, (1, -1))
        if lams.min() < 0:  # there is no likelihood
            return Terms(rss, df, None, np.nan * rss, np.nan * df)
        return replace(self.final_terms(lams[None], ("energy", "log_det")), rss=rss, df=df)

    def _on(self, pencil: Pencil) -> "RidgeProblem":
        return RidgeProblem(self.regression, self.data, self.settings, pencil)

    def _by_pencil(self, lams: Array, method: Callable[[Any, Array], Any]) -> list[Any]:
        """One row per lam, from a call of `method` for each pencil on the lams that suit it."""
        pencils, rows = [self.regression.pencil_at(lam) for lam in lams], {}
        for pencil in dict.fromkeys(pencils):
            own = np.flatnonzero([other is pencil for other in pencils])
            part = method(self._on(pencil), lams[own])
            rows.update({index: part[row] for row, index in enumerate(own.tolist())})
        return [rows[index] for index in range(len(lams))]

    def _solve_each(
        self, pencil: GramPencil, lams: Array, targets: Array, start: Array | None
    ) -> Solution:
        """One column per pair of a lam and a target, solved in blocks."""
        settings, sources = self.settings, self._sources(pencil)[:, targets]
        vectors, report = pencil.solve_each(sources, lams, settings.rtol, settings.max_iter, start)
        standard = pencil.coefficients(vectors)
        return self.regression.solution(standard, self.centred[1][targets], report)

    def solve(self, lam: float | Array) -> Solution:
        pencil, lams = self.pencil, np.asarray(lam)
        if not (lams.ndim and isinstance(pencil, GramPencil)):
            return super().solve(lam)
        together = np.flatnonzero(pencil.in_range(lams))
        solution = self._solve_each(pencil, lams[together], together, None)
        if not solution.report.converged:
            return super().solve(lam)
        alone = np.flatnonzero(~pencil.in_range(lams))
        if not alone.size:
            return solution
        return Solution.merge([solution, self._solve_by_lam(lams[alone], alone)], [together, alone])

    def _projected_guesses(self, lams: Array) -> Array:
        """Starting points of shape (size, lams, targets), from solves at a few of the lams."""
        sources, settings = self._sources(self.pencil), self.settings
        projection = Projection(self.pencil, sources)
        for lam in lams[bisecting_order(lams)[:_ANCHORS]]:
            guess = projection.guess(lam) if projection.basis else None
            solution = self.pencil.solve(sources, lam, settings.rtol, settings.max_iter, guess)[0]
            projection = projection.extended(lam, solution)
        return np.stack([projection.guess(lam) for lam in lams], axis=1)

    def _path_in_blocks(self, lams: Array) -> list[Solution]:
        """Many lams of one pencil: guessed together, and then checked and finished in blocks."""
        pencil, regular, settings = self.pencil, self.pencil.in_range(lams), self.settings
        own, count = lams[regular], self.data.n_targets
        if not isinstance(pencil, GramPencil) or len(own) < 3:
            return PencilProblem.solve_path(self, lams)
        if pencil.is_even(own.min()):
            start = pencil.path_guesses(
                self._sources(pencil), own, settings.rtol, settings.max_iter
            )
        elif len(own) > 2 * _ANCHORS:
            start = self._projected_guesses(own)
        else:
            return PencilProblem.solve_path(self, lams)
        pairs = np.repeat(own, count), np.tile(np.arange(count), len(own))
        whole = self._solve_each(pencil, *pairs, start.reshape(pencil.size, -1))
        if not whole.report.converged:  # a lam alone has more ways out of a stall
            return PencilProblem.solve_path(self, lams)
        rows = map(whole.targets, spans(len(own) * count, count))
        cases = zip(lams, regular, strict=True)
        return [next(rows) if known else self.solve(lam) for lam, known in cases]

    def solve_path(self, lams: Array) -> list[Solution]:
        least = np.min(lams[self.pencil.in_range(lams)], initial=np.inf)
        pencil = self.regression.pencil_at(least)
        if isinstance(pencil, GramPencil) and least < np.inf and pencil.is_even(least):
            return self._on(pencil)._path_in_blocks(lams)
        return self._by_pencil(lams, RidgeProblem._path_in_blocks)

    def df_path(self, lams: Array) -> Estimate:
        return Estimate.stack(self._by_pencil(lams, PencilProblem.df_path))

    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        smoother = self.smoother(lam)
        if smoother.decomposed is not None:
            standard, report = smoother.coefficients(self.whitened(targets))
            return self.regression.solution(standard, self.centred[1][targets], report), standard
        is_alike = smoother.pencil.data_is_source == self.regression.pencil_at(lam).data_is_source
        start = start if is_alike else None
        vectors, report = smoother.solve_sources(self._sources(smoother.pencil)[:, targets], start)
        standard = smoother.pencil.coefficients(vectors)
        return self.regression.solution(standard, self.centred[1][targets], report), vectors
