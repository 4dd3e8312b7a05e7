"""Ridge on a design that is too large to decompose."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._arrays import quotient, scale_by
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.description import replaced
from mfshrink.engines.iterative import PencilProblem
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Solution
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.smoothers.pencil import PencilSampler
from mfshrink.engines.surrogate import Surrogate
from mfshrink.estimate import Estimate
from mfshrink.linalg.pencil import Pencil
from mfshrink.probing.loop import Sampler
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.design.pencils import GramPencil
from mfshrink.structures.design.problem import RegressionProblem
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge import RidgeSmoother, probed_by_rows


class RidgeProblem(RegressionProblem, PencilProblem):
    """Ridge on a large design. A wide one may suit the primal pencil at large lam only."""

    def __init__(
        self, regression: Regression, data: Data, settings: Settings, pencil: Pencil | None = None
    ) -> None:
        pencil = pencil or regression.pencil_at(regression.primal.typical_lam)
        super().__init__(pencil, regression.weights, data, settings)
        self.regression, self.n_removed = regression, int(regression.intercept)

    def smoother(self, lam: float) -> RidgeSmoother:
        return RidgeSmoother(self.regression, lam, self.settings.rtol, self.settings.max_iter)

    def _blank(self, lam: float) -> Surrogate:
        """Near interpolation, only probes over the rows give n - df a small relative error."""
        regression, pencil = self.regression, self.pencil
        if lam < np.inf and not pencil.fits_any_data and regression.favours_rows(lam):
            if regression.pencil.is_dual:
                pencil = regression.pencil
            elif not pencil.nullity:
                pencil = probed_by_rows(regression.pencil)
            elif regression.unpenalised is not None:
                pencil = replaced(probed_by_rows(pencil), centre=regression.penalised_part)
        return self._basis(pencil)

    def _start(self, lam: float, targets: Array, given: Solution | None) -> Array | None:
        regression, known = self.regression, self._known
        is_dual = regression.pencil_at(lam).is_dual
        if given is not None and given.coef is not None and 0 < lam < np.inf:
            standard = scale_by(given.coef[:, targets], quotient(1, regression.scale))
            if not is_dual:
                return np.ascontiguousarray(standard)
            return (self.whitened(targets) - regression.design.apply(standard)) / lam
        if known is None or (start := known.start(lam, targets)) is None:
            return None
        if known.pencil.is_dual == is_dual:
            return start
        return None if is_dual else known.pencil.coefficients(start)

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return PencilSampler(self.pencil, lams, request, self.settings.max_iter, self.n_unit)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if (lams >= 0).all() or "press" in needs:
            return super().terms(lams, needs)
        return Terms.join([self._direct_terms(row) for row in lams], 0)

    def _direct_terms(self, lams: Array) -> Terms:
        """From a solve and a trace, since the surrogate does not reach below lam = 0."""
        lam = lams if lams.size > 1 else float(lams[0])
        residuals = self.regression.whiten(
            self.data.filled - to_host(self.fitted(self.solve(lam)))
        )[0]
        rss, df = (residuals**2).sum(axis=0)[None], np.reshape(self.df(lam).value, (1, -1))
        if lams.min() < 0:  # there is no likelihood
            return Terms(rss, df, None, np.nan * rss, np.nan * df)
        return replace(self.terms(lams[None], ("penalised_rss", "log_det")), rss=rss, df=df)

    def _by_pencil(self, lams: Array, method: Callable[[Any, Array], Any]) -> list[Any]:
        """One row per lam, from a call of `method` for each pencil on the lams that suit it."""
        pencils, rows = [self.regression.pencil_at(lam) for lam in lams], {}
        for pencil in dict.fromkeys(pencils):
            own = np.flatnonzero([other is pencil for other in pencils])
            part = method(
                RidgeProblem(self.regression, self.data, self.settings, pencil), lams[own]
            )
            rows.update({index: part[row] for row, index in enumerate(own.tolist())})
        return [rows[index] for index in range(len(lams))]

    def solve_path(self, lams: Array) -> list[Solution]:
        """From one Lanczos run if the columns are even; or else each lam starts from the others."""
        pencil = self.regression.pencil_at(lams[self.pencil.in_range(lams)].min(initial=np.inf))
        regular = pencil.in_range(lams)
        own, rtol, limit = lams[regular], self.settings.rtol, self.settings.max_iter
        if len(own) >= 3 and isinstance(pencil, GramPencil) and pencil.is_even(own.min()):
            rhs = pencil.response_rhs(self.whitened())
            # A little under rtol, so that CG has only to check the residuals.
            starts = zip(own, pencil.filtered(RIDGE, own, rhs, 0.88 * rtol, limit)[0], strict=True)
            found = [pencil.iterate(rhs, lam, rtol, limit, start) for lam, start in starts]
            if all(report.converged for _, report in found):  # a lam alone has more ways out
                level, solution = self.centred[1], self.regression.solution
                rows = (solution(pencil.coefficients(x), level, report) for x, report in found)
                cases = zip(lams, regular, strict=True)
                return [next(rows) if known else self.solve(lam) for lam, known in cases]
        return self._by_pencil(lams, PencilProblem.solve_path)

    def df_path(self, lams: Array) -> Estimate:
        return Estimate.stack(self._by_pencil(lams, PencilProblem.df_path))

    def _solve_targets(
        self, lam: float, targets: Array, start: Array | None
    ) -> tuple[Solution, Array]:
        smoother = self.smoother(lam)
        if smoother.decomposed is not None:
            standard, report = smoother.coefficients(self.whitened(targets))
            return self.regression.solution(standard, self.centred[1][targets], report), standard
        is_alike = smoother.pencil.is_dual == self.regression.pencil_at(lam).is_dual
        start = start if is_alike else None
        vectors, report = smoother.solve_rhs(
            smoother.pencil.response_rhs(self.whitened(targets)), start
        )
        standard = smoother.pencil.coefficients(vectors)
        return self.regression.solution(standard, self.centred[1][targets], report), vectors
