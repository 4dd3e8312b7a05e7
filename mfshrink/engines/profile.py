"""A criterion's terms as lam varies: all that the search for lam sees of a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms


@dataclass(frozen=True)
class Span:
    """The range of lam to search, scanned every `step` decades.

    At its ends the fit should be as good as at its limits. A minimum at an end is reported as
    `below` or `above`: give the end itself if the model cannot be solved at the limit.
    """

    low: float
    high: float
    below: float = 0.0
    above: float = np.inf
    step: float = 0.5
    # For a family with few members: the lam of each, in falling order. Only these are tried.
    members: Array | None = None
    # If only a part of the range is known so far: the ends of all of it, which `bounds` covers.
    whole: tuple[float, float] | None = None


class Profile(ABC):
    """It never changes: more work returns another profile, or None if none is left to do."""

    @abstractmethod
    def span(self) -> Span:
        """The range that `terms` can be asked about."""

    def starts(self) -> Array | None:
        """If `terms` takes any lam: where the scan of each target would start if it were alone."""
        return None

    @abstractmethod
    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        """The named terms, for `lams` of shape (lams, 1), or (lams, targets) if targets differ.

        The log determinant may lack a constant.
        """

    def refined(self, near: Array, needs: Collection[str]) -> "Profile | None":
        """With terms that are more accurate near these lams, or a range that reaches past them."""
        return None

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        """The most hopeful terms that the truth could have, at ascending lams over `Span.whole`.

        Sampling errors are counted relative to those at the best lams so far, `near`.
        """
        return self.terms(lams[:, None], needs)

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> "Profile | None":
        """With tighter `bounds` at these lams or, if there are none, any probes that are wanted."""
        return None


@dataclass(frozen=True)
class ExactProfile(Profile):
    """Terms that need no bounds. `refine` stands for `refined`."""

    range: Span
    evaluate: Callable[[Array, Collection[str]], Terms]
    refine: Callable[[Array, Collection[str]], Profile | None] | None = None

    def span(self) -> Span:
        return self.range

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        return self.evaluate(lams, needs)

    def refined(self, near: Array, needs: Collection[str]) -> Profile | None:
        return None if self.refine is None else self.refine(near, needs)
