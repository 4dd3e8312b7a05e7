"""What is solved: a penalised least-squares problem, before any response or lam."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mfshrink._types import Array

SetUp = TypeVar("SetUp")
Original = TypeVar("Original")


def replaced(original: Original, **attributes: Any) -> Original:
    """A copy with other attributes, and without the properties that were cached from the old."""
    other = copy(original)
    for name in list(vars(other)):
        if isinstance(getattr(type(other), name, None), cached_property):
            delattr(other, name)
    vars(other).update(attributes)
    return other


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """``(y - B z)' W (y - B z) + sum of lam_k z' P_k z``, to be minimised over z.

    The design and the penalties keep whatever set-up depends on them alone, such as a sparsity
    pattern, a multigrid hierarchy or a symbol. A description under other weights shares them.

    Attributes
    ----------
    design
        B, in the form that its structure reads; None for the identity.
    penalties
        The P_k, likewise.
    weights
        The flat diagonal of W, or None for ones. A series may have a column for each target.
    correlation
        For a series, that of neighbouring noise, which makes W tridiagonal.
    """

    design: Any
    penalties: tuple[Any, ...]
    weights: Array | None = None
    correlation: float = 0.0
    _set_ups: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def reweighted(self, weights: Array | None) -> "LeastSquares":
        """The same design and penalties under other weights."""
        return self if weights is self.weights else replace(self, weights=weights)

    @property
    def one_weight(self) -> float | None:
        """The weight of every observation, if they are all equal."""
        if self.weights is None:
            return 1.0
        return float(self.weights[0]) if np.ptp(self.weights) == 0 else None

    def set_up(self, make: Callable[["LeastSquares"], SetUp]) -> SetUp:
        """``make(self)``, computed once: the set-up that depends on the weights too."""
        if make not in self._set_ups:
            self._set_ups[make] = make(self)
        return self._set_ups[make]
