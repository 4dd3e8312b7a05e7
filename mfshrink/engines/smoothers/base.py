"""The base of every smoother, and what a smoother returns for a block of data."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mfshrink._arrays import contiguous
from mfshrink._pickling import Versioned
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import Polynomial
from mfshrink.linalg.report import SolveReport
from mfshrink.probing.diagonal import (
    VARIANCE_BIAS,
    SquareSampler,
    measure_diagonal,
    variances_resolved,
)
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Measurable


@dataclass(frozen=True)
class Solution:
    """Fitted values and, where there are any, coefficients. The last axis runs over targets.

    `fitted` may be None where it can be made later from the coefficients.
    """

    fitted: Array | None
    coef: Array | None = None
    intercept: Array | None = None
    report: SolveReport = field(default_factory=SolveReport)

    def targets(self, index: Array | slice) -> "Solution":
        """The solution for some of the targets."""
        arrays = (self.fitted, self.coef, self.intercept)
        fitted, coef, intercept = (None if a is None else a[..., index] for a in arrays)
        return Solution(fitted, coef, intercept, self.report)

    @classmethod
    def merge(cls, parts: "list[Solution]", targets: list[Array]) -> "Solution":
        """Join solutions, each of which holds the targets with the given indices."""
        places = np.concatenate(targets)
        order = np.argsort(places) if (np.diff(places) < 0).any() else slice(None)

        def join(name: str) -> Array | None:
            arrays = [getattr(part, name) for part in parts]
            return None if arrays[0] is None else np.concatenate(arrays, axis=-1)[..., order]

        report = SolveReport.worst(part.report for part in parts)
        return cls(join("fitted"), join("coef"), join("intercept"), report)


class Smoother(Versioned, Measurable):
    """A linear map from data to fitted values, as a SciPy LinearOperator: ``A @ y``.

    A subclass writes `solve` or `apply`.

    Attributes
    ----------
    lam
        The amount of shrinkage, for a member of a model.
    weights
        Flat weights w, or None for ones. If `self_adjoint`, diag(w) A is symmetric; columns of
        A with weight 0 are zero.
    """

    self_adjoint = True

    def __init__(self, size: int, weights: Array | None = None) -> None:
        super().__init__((size, size))
        self.weights = weights

    @cached_property
    def symmetric(self) -> bool:  # type: ignore[override]
        return self.weights is None and self.self_adjoint

    def solve(self, block: Array) -> Solution:
        """Smooth each column. The report may say that the tolerance was missed."""
        return Solution(self.apply(block))

    def smoothed(self, block: Array) -> Solution:
        """As `solve`, but it need not bring coefficients to the host."""
        return self.solve(block)

    def apply(self, block: Array) -> Array:
        solution = self.smoothed(block)
        assert solution.fitted is not None
        return solution.report.require(contiguous(solution.fitted))

    def variance(self, options: ProbeOptions) -> Array:
        """The flat diagonal of B (B'WB + lam P)^-1 B'. This default serves positive weights."""
        if self.weights is not None and not self.weights.all():
            raise NotImplementedError("this model gives no standard errors inside gaps")
        leverages = measure_diagonal(self, VARIANCE_BIAS, options, variances_resolved).value
        return leverages if self.weights is None else leverages / self.weights

    def composed(self, polynomial: Polynomial) -> "Smoother | None":
        """That polynomial of this smoother, if it is just another filter of the same kind."""
        return None

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        return SquareSampler(self, self.weights) if self.self_adjoint else None

    def __repr__(self) -> str:
        lam = f", lam={self.lam:.6g}" if isinstance(self.lam, float) else ""
        return f"{type(self).__name__}(size={self.shape[0]}{lam})"
