"""How a linear solve ended."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from mfshrink.errors import ConvergenceError

Result = TypeVar("Result")


class StopReason(StrEnum):
    """Why a solve stopped, from best to worst."""

    EXACT = "exact"
    CERTIFIED = "certified"
    ESTIMATED = "estimated"
    MAX_ITER = "max_iter"
    STALLED = "stalled"


_REMEDIES = {
    StopReason.MAX_ITER: "raise max_iter, rtol or lam, or supply a preconditioner",
    StopReason.STALLED: "rounding allows no better at this conditioning; raise rtol or change lam",
}


@dataclass(frozen=True)
class SolveReport:
    """The iterations taken, the relative error of the answer, and the reason for stopping."""

    iterations: int = 0
    error: float = 0.0
    reason: StopReason = StopReason.EXACT

    @classmethod
    def worst(cls, reports: "Iterable[SolveReport]") -> "SolveReport":
        """One report that is true of all."""
        every = [cls(), *reports]
        return cls(
            max(report.iterations for report in every),
            max(report.error for report in every),
            max((report.reason for report in every), key=list(StopReason).index),
        )

    @property
    def converged(self) -> bool:
        return self.reason not in _REMEDIES

    def require(self, result: Result) -> Result:
        """Return `result` if the tolerance was met; otherwise raise an error that carries it."""
        if self.converged:
            return result
        raise ConvergenceError(
            f"the solve reached a relative error of {self.error:.2g} after {self.iterations} "
            f"iterations: {_REMEDIES[self.reason]}",
            result,
        )
