"""Pictures of an additive model: one panel for each kind of term."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.plots._axes import MAX_SERIES, add_legend, set_labels, shorten_dates
from mfshrink.structures.additive.margins import BSplines, Slope

_CURVE_POINTS, _SURFACE_POINTS = 200, 80
_MAX_NAMED = 40


def _along(splines: BSplines, count: int) -> Array:
    """Points between the bounds, spaced as the knots are, in the column's own units."""
    knots = [splines.start, splines.stop] if splines.knots is None else splines.knots
    points = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(knots)), knots)
    return _as_given(splines.abscissa, points)


def _as_given(abscissa: Any, points: Array) -> Array:
    if abscissa.kind in "Mm":
        return abscissa.origin + (points * 86_400e6).astype("m8[us]")
    return points + abscissa.origin


def _drawn(points: Array) -> Array:
    """Matplotlib has no axis for durations."""
    return points / np.timedelta64(1, "D") if points.dtype.kind == "m" else points


def _axis_name(splines: BSplines) -> str:
    scale = splines.abscissa
    return f"{splines.name}{' (UTC)' * (scale.clock == 'zoned')}{' (days)' * (scale.kind == 'm')}"


def _open_out(set_scale: Any, splines: BSplines) -> None:
    """A logarithmic axis, if half the knots would be squeezed into a tenth of a plain one."""
    if splines.knots is None or splines.abscissa.kind != "f" or splines.start < 0:
        return
    if np.median(splines.knots) < splines.stop / 10:
        set_scale("log") if splines.start else set_scale("symlog", linthresh=splines.knots[1])


def _curves(ax: Any, term: Any, margins: list[Any], reach: float | None) -> tuple[Any, Any]:
    *by, splines = margins
    x, lines = _along(splines, _CURVE_POINTS), []
    _open_out(ax.set_xscale, splines)
    name, levels = None, list[Any]([None])
    if is_slope := bool(by) and isinstance(by[0], Slope):
        name, levels = by[0].name, list(_as_given(by[0].abscissa, np.ones(1)))
    elif by:
        name, levels = by[0].names[0], by[0].labels()[:MAX_SERIES]
    new: dict[Any, Any] = {splines.name: np.tile(x, len(levels))}
    if by:
        new[name] = np.repeat(levels, len(x)) if is_slope else [own for own in levels for _ in x]
    found = term.effect(new, return_stderr=True) if reach else (term.effect(new),)
    x = _drawn(x)
    for effect, *stderr in zip(*(np.reshape(a, (len(levels), -1)) for a in found), strict=True):
        lines += ax.plot(x, effect)
        for error in stderr:
            shade = {"color": lines[-1].get_color(), "alpha": 0.25, "linewidth": 0}
            ax.fill_between(x, effect - reach * error, effect + reach * error, **shade)
    add_legend(ax, lines, [None] if is_slope else levels)
    shorten_dates(ax, x)
    return _axis_name(splines), f"slope on {name}" if is_slope else "effect"


def _surface(ax: Any, term: Any, margins: list[BSplines]) -> tuple[Any, Any]:
    """Of three columns, the last is held in the middle of its knots."""
    axes = [
        *(_along(m, _SURFACE_POINTS) for m in margins[:2]),
        *(_along(m, 3)[1:2] for m in margins[2:]),
    ]
    grids = np.meshgrid(*axes, indexing="ij")
    effect = term.effect({m.name: grid.ravel() for m, grid in zip(margins, grids, strict=True)})
    axes = list(map(_drawn, axes))
    most = np.quantile(np.abs(term.effect()[np.isfinite(term.effect())]), 0.999) or 1.0
    shown = ax.pcolormesh(
        *axes[:2], effect.reshape(_SURFACE_POINTS, -1).T, cmap="RdBu_r", vmin=-most, vmax=most
    )
    _open_out(ax.set_xscale, margins[0])
    _open_out(ax.set_yscale, margins[1])
    ax.figure.colorbar(shown, ax=ax)
    shorten_dates(ax, axes[0])
    return _axis_name(margins[0]), _axis_name(margins[1])


def _effects(ax: Any, term: Any, reach: float | None) -> tuple[Any, Any]:
    """In rising order. Many levels are not named, and have no intervals."""
    coef = np.asarray(term.coef)
    order, places = np.argsort(coef, kind="stable"), np.arange(len(coef))
    if len(coef) > _MAX_NAMED:
        ax.plot(places, coef[order], ".", markersize=2, rasterized=True)
        return f"{len(coef):,} effects, in order", "effect"
    errors = reach * np.asarray(term.coef_stderr)[order] if reach else None
    ax.errorbar(places, coef[order], errors, fmt="o", markersize=4)
    names = [str(name) for name in term._labels.index[order]]
    ax.set_xticks(places, names, rotation=90, fontsize="small", parse_math=False)
    return "", "effect"


def _draw(ax: Any, term: Any, reach: float | None) -> tuple[Any, Any]:
    """Draw a fitted term, with `reach` standard errors either way. Returns the axes' labels."""
    if term.kind == "tensor":
        return _surface(ax, term, term._basis.margins)
    ax.axhline(0, color="0.85", linewidth=1, zorder=0)
    if term.kind == "smooth":
        return _curves(ax, term, term._basis.margins, reach)
    return _effects(ax, term, reach)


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
        set_labels(panel, *_draw(panel, term, reach))
        panel.set_title(f"{term.name}, df {term.df.value:.1f}", parse_math=False)
    return ax
