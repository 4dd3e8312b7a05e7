"""What a model knows of its observations before it sees y."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_weights, real_array
from mfshrink._frames import in_memory
from mfshrink._types import Array
from mfshrink.labels import Axis, axis_of, check_same_order


@dataclass(frozen=True)
class Observations:
    """Positions are flat, and None stands for none.

    Attributes
    ----------
    labels
        For each axis of the model, the labels that y's must not contradict.
    without_weight
        Where the weight is NaN. It counts as 0, and y must be missing there.
    dropped
        A mask of the rows of a regression that have weight 0, where y may be missing.
    without_predictors
        Those of them where X is missing, and which so have no fitted value.
    """

    labels: tuple[Axis | None, ...] = ()
    without_weight: Array | None = None
    dropped: Array | None = None
    without_predictors: Array | None = None

    @property
    def rows(self) -> Axis | None:
        """The labels of a model that has one axis."""
        return self.labels[0] if len(self.labels) == 1 else None


def read_weights(
    weights: Any, shape: tuple[int, ...], rows: Axis | None = None
) -> tuple[Array | None, Observations]:
    """Flat private weights, and what they say. `rows` are any labels that the model has already."""
    if weights is None:
        return None, Observations(() if rows is None else (rows,))
    weights = in_memory(weights)
    labels = [axis_of(weights, position) for position in range(len(shape))]
    check_same_order(rows, labels[0], "weights")
    if rows is not None and (labels[0] is None or not rows.is_numbering):
        labels[0] = rows
    values, missing = real_array(weights, "weights"), None
    if (is_missing := np.isnan(values)).any():
        values, missing = np.where(is_missing, 0, values), np.flatnonzero(is_missing)
    return check_weights(values, shape), Observations(tuple(labels), missing)
