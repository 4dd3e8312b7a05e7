"""Which missing points a seasonal fit leaves unfilled."""

from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.series import gaps


def vague_fills(fit: Any, missing: Array) -> Array:
    """Those of any series. A bound on the variance usually spares its backward pass."""
    problem = fit._problem
    if (moderate := problem.data.moderated()) is not problem.data:
        return vague_fills(fit._model.fit(moderate, fit.lam), missing)
    values = np.where(missing, np.nan, problem.data.values)
    extent = np.nanmax(values, axis=0) - np.nanmin(values, axis=0)
    bound = (
        problem.by_row(lambda group: group.system.variance_bound() + group.unseen())
        * fit._noise_var
    )
    doubtful = missing & (4 * bound > extent**2)
    return gaps.vague_fills(fit, doubtful) if doubtful.any() else doubtful
