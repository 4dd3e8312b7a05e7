"""One ridge for the straight lines of all the curves, which their own penalties leave free.

A few correlated lines can all but separate two classes, and a link magnifies their errors.
"""

from dataclasses import replace

import numpy as np

from mfshrink._arrays import column_totals, spans, unit_columns
from mfshrink.engines.description import LeastSquares
from mfshrink.linalg.limits import ROUNDING
from mfshrink.structures.additive.blocks import Block

_FEWEST = 3  # shrinking fewer by an estimated amount gains nothing (Stein 1956)


def with_lines_penalised(description: LeastSquares) -> LeastSquares | None:
    """The model with a last lam, on each line's variance over the data; None if lines are few."""
    design, weights = description.design, description.weights
    is_line = np.zeros(design.size, bool)
    for term in design.curves:
        is_line[design.coordinates_of(term)] = True
    lines = np.flatnonzero(is_line & ~(design.is_penalised | design.unused))
    total = design.columns.shape[0] if weights is None else weights.sum()
    means, squares = np.zeros((2, len(lines)))
    for some in spans(len(lines), 8):
        values = design.values(unit_columns(design.size, lines[some]))
        means[some] = column_totals(weights, values) / total
        squares[some] = column_totals(weights, values * values) / total
    variances = squares - means**2
    if (varies := variances > ROUNDING**0.5 * squares).sum() < _FEWEST:
        return None
    blocks = (*design.blocks, block := Block(lines[varies], variances[None, varies]))
    return LeastSquares(replace(design, blocks=blocks, lines=block), blocks, weights)
