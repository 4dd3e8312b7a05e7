"""What the pictures share: new axes, their scales, labels and legends."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink._types import Array

with needs_extra("plots"):
    from matplotlib.dates import ConciseDateFormatter

MAX_SERIES = 10  # matplotlib's colours repeat after this many


def axes_for(ax: Any, panels: int = 1) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(1, panels, figsize=(4 + 3 * panels, 4), layout="constrained")[1]


def with_names(items: Any) -> list[tuple[Any, Any]]:
    """One result, a list of them or a dict from names to them, as (name, result) pairs."""
    if isinstance(items, Mapping):
        return list(items.items())
    return list(enumerate(items, 1)) if isinstance(items, Sequence) else [(None, items)]


def add_legend(ax: Any, lines: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    if any(name is not None for name in names):
        legend = ax.legend(lines, [str(name) for name in names], frameon=False, **options)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a name may hold dollar signs


def set_labels(ax: Any, x: Any, y: Any) -> None:
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)


def name_of(labelled: Any) -> Any:
    name = getattr(labelled, "name", None) if np.ndim(labelled) == 1 else None
    return "" if name is None else name


def lam_axis(ax: Any, lams: Array) -> Array:
    """Give `ax` a scale that holds these lams, and return the finite ones' places, in order."""
    order = np.argsort(lams)
    order = order[np.isfinite(lams[order])]
    if (lams > 0).all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=np.abs(lams[lams != 0]).min(initial=1))
    return order


def shorten_dates(ax: Any, places: Array) -> None:
    if places.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
