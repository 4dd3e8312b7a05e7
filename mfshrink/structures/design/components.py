"""Sharp principal component regression of a design that is too large to decompose."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import SHARP
from mfshrink.linalg.cg import DEFAULT_MAX_ITER
from mfshrink.linalg.decomposition import from_eigenpairs
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.linalg.leading import Cut, Leading, leading_pairs, most_pairs
from mfshrink.linalg.report import SolveReport, StopReason
from mfshrink.parallel.threads import serial_blas
from mfshrink.probing.probes import Probes
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.regression import Regression

MAX_COMPONENTS = 1000
_COUNTING_DEGREE = 40
_FORMING_SHARE = 64


def component_limit(regression: Regression) -> int:
    """The most components that are found without a full decomposition."""
    return min(MAX_COMPONENTS, most_pairs(regression.pencil.size))


def count_above(regression: Regression, lam: float) -> tuple[float, float]:
    """A rough lower bound on the number of eigenvalues above lam, and a rough estimate.

    The weights of a Gauss rule bracket the count (Chebyshev, Markov and Stieltjes).
    """
    pencil, probes = regression.pencil, Probes(0, 0, 8)
    run = Lanczos(pencil.gram, probes.signs(pencil.size))
    run.advance(_COUNTING_DEGREE)
    rules = (run.gauss_rule(column) for column in range(probes.count))
    above = [weights[nodes > lam] for nodes, weights in rules]
    return np.mean([w[1:].sum() for w in above]), np.mean([w.sum() for w in above])


@dataclass(frozen=True)
class Components:
    """Principal components, as a `regression` whose decomposition holds them: here, all."""

    regression: Regression

    def eigenvalues(self) -> tuple[Array, float]:
        """Theirs, and the one that follows."""
        return self.regression.decomposition.eigenvalues, 0.0

    def report(self, lam: float) -> SolveReport:
        """The error of the fit at lam, relative to the fit to white noise of the same length."""
        return SolveReport()

    def may_omit(self, count: int) -> bool:
        """Whether X may have more components than the `count` that were asked for."""
        return False


@dataclass(frozen=True)
class LeadingComponents(Components):
    """Those of the largest eigenvalues, by block Lanczos."""

    pairs: Leading
    rtol: float
    max_steps: int

    @classmethod
    def find(
        cls, regression: Regression, cut: Cut, expected: int, rtol: float, max_iter: int | None
    ) -> "LeadingComponents":
        pencil, limit = regression.pencil, DEFAULT_MAX_ITER if max_iter is None else max_iter
        tolerance = rtol * _noise_share(regression, max(1, expected // 2))
        # A dense design's pencil forms its Gram matrix, which a few components do not repay.
        apply = pencil.accurate_gram if _FORMING_SHARE * expected < pencil.size else pencil.gram
        diagonal = (regression.dual if pencil.is_dual else regression).squared_norms
        with serial_blas if pencil.concurrent else nullcontext():
            pairs = leading_pairs(apply, diagonal, cut, expected, tolerance, limit)
        found = from_eigenpairs(
            regression.design, pairs.values, pairs.vectors.T, of_rows=pencil.is_dual
        )
        return cls(regression.truncated(found), pairs, rtol, limit)

    def eigenvalues(self) -> tuple[Array, float]:
        return self.pairs.values, self.pairs.next_value

    def may_omit(self, count: int) -> bool:
        return len(self.pairs.values) >= count

    def report(self, lam: float) -> SolveReport:
        pairs, count = self.pairs, int(np.count_nonzero(self.pairs.values > lam))
        error = pairs.angle(count) / _noise_share(self.regression, max(1, count))
        if error <= self.rtol and (count < len(pairs.values) or pairs.next_bound <= lam):
            return SolveReport(pairs.steps, error, StopReason.ESTIMATED)
        reason = StopReason.MAX_ITER if pairs.steps >= self.max_steps else StopReason.STALLED
        return SolveReport(pairs.steps, min(error, 1.0) if error > self.rtol else 1.0, reason)


def _noise_share(regression: Regression, count: int) -> float:
    """The share of the length of white noise that this many components hold."""
    return float(np.sqrt(count / regression.n_observed))


class ComponentsSmoother(DecomposedSmoother):
    """The projection on the components above lam. Its rank is exact, and its span is not."""

    def __init__(self, components: Components, lam: float) -> None:
        super().__init__(components.regression, SHARP, lam)
        self.report = components.report(lam)

    def coefficients(self, whitened: Array) -> tuple[Array, SolveReport]:
        return super().coefficients(whitened)[0], self.report
