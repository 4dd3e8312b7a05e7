"""The mean of many small regressions, each on some of the columns of one design."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import (
    CHUNK_ENTRIES,
    column_products,
    contiguous,
    resident_totals,
    scale_by,
    spans,
)
from mfshrink._devices.block import to_device, to_host
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import ExactProfile, Profile, Span
from mfshrink.engines.smoothers.base import Smoother, Solution
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.estimate import Estimate
from mfshrink.linalg.decomposition import decompose
from mfshrink.linalg.report import SolveReport
from mfshrink.operators.base import Symmetric
from mfshrink.operators.columns import design_columns, sliceable
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Eigenvalues, SpectralForm
from mfshrink.structures.design.decomposed import intercept_leverage
from mfshrink.structures.design.problem import LinearProblem
from mfshrink.structures.design.regression import Regression

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Members:
    """Every member's principal components: their eigenvalues, and the `lifts` L as sparse rows.

    For the design D, the columns of D L' that belong to one member are orthonormal.
    """

    eigenvalues: Array
    lifts: sp.csr_array
    count: int

    @classmethod
    def of(cls, regression: Regression, subsets: Array) -> "Members":
        design, matrix = regression.design, sliceable(regression.design.matrix)
        values, lifts = [], []
        for subset in subsets:
            own = decompose(
                design_columns(design, matrix, subset), regression.uncentred_norms[subset]
            )
            values.append(own.eigenvalues)
            lifts.append(own.lifted(slice(0, own.rank)).T.ravel())
        indices = np.repeat(subsets, [len(own) for own in values], axis=0)
        starts = np.arange(len(indices) + 1) * subsets.shape[1]
        entries = np.concatenate(lifts), indices.ravel(), starts
        shape = len(indices), regression.shape[1]
        return cls(np.concatenate(values), sp.csr_array(entries, shape), len(subsets))


class SubsetsSmoother(Smoother):
    """A product costs two passes over the design, however many members there are."""

    lam: float

    def __init__(self, regression: Regression, members: Members, lam: float) -> None:
        super().__init__(regression.shape[0], regression.weights)
        self._regression, self._lifts, self.lam = regression, members.lifts, lam
        self.device = regression.device
        self._shares = RIDGE.kept(members.eigenvalues, lam) / members.count
        self.n_unit, self.concurrent = (
            int(regression.intercept),
            regression.design.matrix.concurrent,
        )

    def _mean_inverse(self, sources: Array) -> Array:
        """The mean of the members' (G + lam I)^-1, each padded with zeros."""
        lifts = sparse_beside(self._lifts, sources)
        return lifts.T @ scale_by(lifts @ sources, self._shares)

    def _fit(self, block: Array) -> tuple[Array, Array, Array]:
        """The fitted values, the standard coefficients and the level."""
        regression = self._regression
        whitened, level = regression.whiten(block)
        standard = self._mean_inverse(regression.design.apply_adjoint(whitened))
        return regression.fitted(scale_by(standard, regression.scale), level), standard, level

    def solve(self, block: Array) -> Solution:
        fitted, standard, level = self._fit(block)
        return replace(self._regression.solution(standard, level, SolveReport()), fitted=fitted)

    def smoothed(self, block: Array) -> Solution:
        return Solution(self._fit(block)[0])

    def apply_adjoint(self, block: Array) -> Array:
        regression = self._regression
        design = regression.design.unweighted()
        level = regression.intercept * resident_totals(None, block) / regression.total_weight
        fitted = design.apply(self._mean_inverse(design.apply_adjoint(block))) + level
        return scale_by(fitted, self.weights)

    def exact_trace(self, power: int) -> float | None:
        return self.n_unit + float(self._shares.sum()) if power == 1 else super().exact_trace(power)

    @cached_property
    def _in_components(self) -> Array:
        """U'AU, for the left singular vectors U of a small design."""
        whole = self._regression.decomposition
        reduced = whole.lift(np.diag(whole.eigenvalues))
        matrix = np.zeros((whole.rank, whole.rank))
        for rows in spans(len(self._shares), CHUNK_ENTRIES // max(1, whole.rank)):
            part = self._lifts[rows] @ reduced
            matrix += part.T @ scale_by(part, self._shares[rows])
        return matrix

    def eigenvalues(self) -> Eigenvalues | None:
        if not self._regression.is_small:
            return None
        values = np.clip(np.linalg.eigvalsh(self._in_components), 0, 1)
        return Eigenvalues(np.append(values, np.ones(self.n_unit)))

    def exact_diagonal(self) -> Array | None:
        if not self._regression.is_small:
            return None
        whole, diagonal = self._regression.decomposition, intercept_leverage(self._regression)
        values, vectors = np.linalg.eigh(self._in_components)
        for group in spans(whole.rank, CHUNK_ENTRIES // self.shape[0]):
            own = to_device(contiguous(vectors[:, group]), self.device)
            diagonal += to_host(whole.expand(own) ** 2 @ values[group])
        return diagonal

    def _whitened(self, block: Array) -> Array:
        design = self._regression.design
        return design.apply(self._mean_inverse(design.apply_adjoint(block)))

    def variance(self, options: ProbeOptions) -> Array:
        """The members' mean posterior variance in each row, those of weight 0 included."""
        regression = self._regression
        design, matrix = regression.design.unweighted(), sliceable(regression.design.matrix)
        total = np.full(self.shape[0], regression.intercept / regression.total_weight)
        for rows in spans(len(self._shares), min(_ROWS_AT_ONCE, CHUNK_ENTRIES // self.shape[0])):
            lifts = self._lifts[rows]
            used = np.unique(lifts.indices)
            block = to_device(lifts[:, used].T.toarray(order="C"), self.device)
            total += to_host(
                design_columns(design, matrix, used).apply(block) ** 2 @ self._shares[rows]
            )
        return total

    def spectral_form(self) -> SpectralForm:
        return SpectralForm(
            Symmetric(self.shape[0], self._whitened, self.device), None, self.n_unit
        )


class SubsetsProblem(LinearProblem):
    """Every member is decomposed, so df is exact."""

    method = "direct: a decomposition of each member"

    def __init__(
        self, regression: Regression, members: Members, data: Data, settings: Settings
    ) -> None:
        super().__init__(data, settings)
        self.regression, self._members = regression, members
        self.n_observed, self.n_unit = regression.n_observed, int(regression.intercept)

    def smoother(self, lam: float) -> SubsetsSmoother:
        return SubsetsSmoother(self.regression, self._members, lam)

    def profile(self, needs: Collection[str]) -> Profile:
        mu = self._members.eigenvalues
        span = Span(1e-8 * mu.min(), 1e8 * mu.max()) if mu.size else Span(0.1, 10)
        return ExactProfile(span, self.terms)

    def df(self, lam: float | Array) -> Estimate:
        kept = RIDGE.kept(self._members.eigenvalues[:, None], lam)
        df = self.n_unit + kept.sum(axis=0) / self._members.count
        return Estimate.exact(df if np.ndim(lam) else df[0])

    def _squares(self, lam: Array, leave_out: bool) -> Array:
        own = float(lam[0]) if len(lam) == 1 else lam
        residuals = self.response - self.fitted(self.solve(own))
        if leave_out:
            residuals = np.where(np.isnan(self.data.values), 0, self.loo_residuals(own))
        return column_products(scale_by(residuals, self.regression.weights), residuals)

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs:
            raise ValueError("criterion='reml' is not defined for an ensemble: use another")
        terms = {"df": np.array([self.df(row).value for row in lams])}
        for name in {"rss", "press"}.intersection(needs):
            terms[name] = np.array([self._squares(row, name == "press") for row in lams])
        return Terms(**terms)
