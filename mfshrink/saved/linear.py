"""The rule of prediction of a regression."""

from dataclasses import dataclass
from typing import Any

from mfshrink._types import Array
from mfshrink.labels import Axis, in_order
from mfshrink.structures.design.reading import times


@dataclass(frozen=True, eq=False)
class Linear:
    """``X @ coef + intercept``, with a column for each target. `labels` name the columns of X."""

    coef: Array
    intercept: Array
    labels: Axis | None

    def predict(self, new: Any, deriv: int = 0) -> Array:
        if deriv:
            raise ValueError("deriv is for splines: a regression has no derivative to predict")
        new = new if self.labels is None else in_order(new, self.labels)
        return times(new, self.coef, "X") + self.intercept
