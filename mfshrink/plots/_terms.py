"""Pictures of an additive model: one panel for each kind of term."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink.plots._axes import set_labels


def terms(
    fit: Any, names: Sequence[Any] | None = None, *, level: float | None = 0.95, ax: Any = None
) -> Any:
    """The terms of an additive fit: curves with their bands, surfaces, and factors' effects.

    Parameters
    ----------
    names
        The terms to draw: by default all.
    level
        The coverage of the bands and intervals; None leaves them out.
    ax
        An axes for each term.
    """
    from scipy.special import ndtri

    from mfshrink._term_plots import draw

    if not hasattr(fit, "terms") or np.ndim(fit.coef) != 1:
        raise ValueError("fit must be of an additive model or of groups, and of one target")
    names = list(fit.terms) if names is None else [names] if isinstance(names, str) else names
    reach = level and ndtri((1 + check_number(level, "level", 0, 1, strict=True)) / 2)
    if ax is None:
        from matplotlib import pyplot

        rows, columns = -(-len(names) // 3), min(len(names), 3)
        figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
        ax = [figure.add_subplot(rows, columns, 1 + place) for place in range(len(names))]
    if np.size(ax) != len(names):
        raise ValueError(f"ax must have an axes for each of {len(names)} terms")
    for panel, term in zip(ax := np.ravel(ax), map(fit.terms.__getitem__, names), strict=True):
        set_labels(panel, *draw(panel, term, reach))
        panel.set_title(f"{term.name}, df {term.df.value:.1f}", parse_math=False)
    return ax
