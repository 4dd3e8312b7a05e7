"""Pictures of a fit beside its data."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._types import Array
from mfshrink.labels import Axis, all_axes, axis_of, check_same_order, points_axis
from mfshrink.plots._axes import (
    MAX_SERIES,
    add_legend,
    axes_for,
    name_of,
    set_labels,
    shorten_dates,
)
from mfshrink.structures.series.abscissa import clock_of

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit

_MAX_POINTS = 100_000
_BINS = 20


def _columns(fit: "Fit", like_y: Any) -> Array:
    """The targets that are drawn, side by side."""
    rows = np.moveaxis(np.asarray(like_y), fit._layout.axes[0], 0)
    return rows.reshape(len(rows), -1)[:, :MAX_SERIES]


def _base(fit: "Fit") -> Any:
    """The model, or the one that it boosts."""
    return getattr(fit.model, "model", fit.model)


def _is_drawable(index: Any) -> bool:
    """Whether labels can stand for positions. A fit that went by rows needs them in order."""
    if index.nlevels > 1 or index.inferred_type == "interval":
        return False
    is_text = index.inferred_type in ("string", "categorical")
    return is_text or index.is_monotonic_increasing or index.is_monotonic_decreasing


def _positions(fit: "Fit", x: Any) -> Any:
    labels = axis_of(fit.fitted, fit._layout.axes[0])
    check_same_order(labels, points_axis(x), "x")
    x = getattr(_base(fit), "x", None) if x is None else x
    if x is None:
        x = labels.index if labels and _is_drawable(labels.index) else np.arange(fit.model.shape[0])
    if np.shape(x) != fit.model.shape:
        raise ValueError(f"x must have shape {fit.model.shape}, not {np.shape(x)}")
    return x.to_timestamp() if hasattr(x, "start_time") else x  # pandas periods


def _axis_name(fit: "Fit", x: Any) -> str:
    """Times are drawn in UTC, which needs saying if they were given in another zone."""
    description = getattr(_base(fit), "_description", None)
    scale = getattr(getattr(description, "design", None), "abscissa", None)
    is_zoned = getattr(scale, "clock", None) == "zoned" or clock_of(x) == "zoned"
    return f"{name_of(x)}{' (UTC)' * is_zoned}".strip()


def _draw_against_fitted(ax: Any, fitted: Array, values: Array, colour: str | None) -> Any:
    """Dots and, if there are many, their means in bins: all that a binary response can show."""
    size = 5 if len(fitted) < 500 else 2
    alpha = float(np.clip(3000 / len(fitted), 0.05, 0.6))
    [dots] = ax.plot(fitted, values, ".", markersize=size, color=colour, alpha=alpha)
    dots.set_rasterized(True)
    if len(fitted) >= 10 * _BINS:
        bins = np.array_split(np.argsort(fitted), _BINS)
        means = np.array([[fitted[own].mean(), values[own].mean()] for own in bins])
        ax.plot(*means.T, "o-", markersize=3, color="C1" if colour else dots.get_color(), zorder=3)
    return dots


def _regression(fit: "Fit", ax: Any) -> Any:
    ax, size = axes_for(ax, 2), fit.model.shape[0]
    if np.shape(ax) not in ((), (2,)):
        raise ValueError("ax must be a pair of axes, or one for the first picture alone")
    fitted, residuals = _columns(fit, fit.fitted), _columns(fit, fit.residuals)
    pictures = {"observed": (fitted + residuals, 1), "residual": (residuals, 0)}
    for panel, (title, (values, slope)) in zip(np.ravel(ax), pictures.items(), strict=False):
        dots, colour = [], None if fitted.shape[1] > 1 else "0.45"
        for own, other in zip(fitted.T, values.T, strict=True):
            rows = np.flatnonzero(np.isfinite(other))[:: -(-size // _MAX_POINTS)]
            dots.append(_draw_against_fitted(panel, own[rows], other[rows], colour))
        middle = np.nanmean(fitted)
        panel.axline((middle, slope * middle), slope=slope, color="C0", linewidth=1)
        set_labels(panel, f"fitted {name_of(fit.fitted)}".strip(), title)
        if slope and (targets := fit._layout.target_labels) is not None:
            add_legend(panel, dots, targets.index[:MAX_SERIES])
    return ax


def fit(fit: "Fit", x: Any = None, *, level: float | None = 0.95, ax: Any = None) -> Any:
    """A series with its fitted curve and pointwise band.

    For a regression without `x`, the observed values and the residuals against the fitted values,
    on a pair of axes.

    Parameters
    ----------
    fit
        Of several targets, the first 10 are drawn; of a long series, 100,000 evenly spread points.
    x
        The positions: by default a spline's x, or y's index.
    level
        The coverage of the band; None leaves it out.
    """
    if len(fit.model.shape) > 1:
        raise ValueError(f"fit is of a grid of shape {fit.model.shape}: draw it with plots.image")
    if x is None and fit.intercept is not None:
        return _regression(fit, ax)
    x, size = _positions(fit, x), fit.model.shape[0]
    places = np.asarray(getattr(x, "values", x))
    rows = np.arange(size) if places.dtype.kind in "OU" else np.argsort(places, kind="stable")
    rows = rows[:: -(-size // _MAX_POINTS)]
    arrays = [fit.fitted, fit.residuals, *(() if level is None else fit.band(level))]
    columns = [_columns(fit, array)[rows] for array in arrays]
    ax, places, several = axes_for(ax), places[rows], columns[0].shape[1] > 1
    lines = []
    for fitted, residuals, *band in zip(*(a.T for a in columns), strict=True):
        (line,) = ax.plot(places, fitted, zorder=3)
        lines.append(line)
        dots = {"color": line.get_color() if several else "0.45", "alpha": 0.6, "rasterized": True}
        ax.plot(places, fitted + residuals, ".", markersize=5 if size < 500 else 2, **dots)
        if band:
            shade = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0, "zorder": 2}
            ax.fill_between(places, *band, **shade)
    shorten_dates(ax, places)
    set_labels(ax, _axis_name(fit, x), name_of(fit.fitted))
    if (targets := fit._layout.target_labels) is not None:
        add_legend(ax, lines, targets.index[:MAX_SERIES])
    return ax


def _outline(values: Array) -> Array:
    """The rows to draw. Thinning evenly could fall in step with a season, so keep the extremes."""
    width = -(-2 * len(values) // _MAX_POINTS)
    blocks = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = width * np.arange(len(blocks))
    return np.union1d(starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1))


def components(fit: Any, x: Any = None, *, level: float | None = 0.95, ax: Any = None) -> Any:
    """A seasonal fit, one panel above another: the data, the trend, each season, and the rest.

    Parameters
    ----------
    fit
        Of one series.
    x
        The positions: by default the model's x, or y's index.
    level
        The coverage of the bands; None leaves them out.
    ax
        An axes for each component, and two more.
    """
    if not hasattr(fit, "components") or np.size(fit.fitted) != fit.model.shape[0]:
        raise ValueError("fit must be of one series, and made with period= or by Seasonal")
    x, count = _positions(fit, x), len(fit.components) + 2
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(count, sharex=True, figsize=(9, 1.7 * count), layout="constrained")[1]
    if np.size(ax) != count:
        raise ValueError(f"ax must have {count} axes: for the data, each component, and the rest")
    ax, places = np.ravel(ax), np.asarray(getattr(x, "values", x))
    order = np.arange(len(places)) if places.dtype.kind in "OU" else np.argsort(places)
    thin = {"linewidth": 1.2 if len(places) < 1000 else 0.6}

    def draw(panel: Any, values: Any, *marker: str, band: Any = (), **style: Any) -> None:
        rows = order[_outline(np.ravel(values)[order])]
        panel.plot(places[rows], np.ravel(values)[rows], *marker, **style)
        if band:
            edges = (np.ravel(edge)[rows] for edge in band)
            panel.fill_between(places[rows], *edges, color="C0", alpha=0.25, linewidth=0)

    fitted, rest = np.ravel(fit.fitted), np.ravel(fit.residuals)
    dots = {"color": "0.45", "markersize": 4 if len(places) < 500 else 1, "rasterized": True}
    draw(ax[0], fitted + rest, ".", **dots)
    draw(ax[0], fitted, band=level and fit.band(level), **thin)
    for panel, (name, values) in zip(ax[1:], fit.components.items(), strict=False):
        draw(panel, values, band=level and fit.band(level, component=name), **thin)
        set_labels(panel, "", name if isinstance(name, str) else f"period\n{name}")
    draw(ax[-1], rest, ".", **dots)
    set_labels(ax[0], "", name_of(fit.fitted) or "data")
    set_labels(ax[-1], _axis_name(fit, x), "remainder")
    shorten_dates(ax[-1], places)
    return ax


def _has_coordinates(axis: Axis | None) -> bool:
    """Whether its labels are evenly spaced numbers, other than a count of the cells."""
    if axis is None or axis.is_numbering or axis.index.dtype.kind not in "iuf":
        return False
    steps = np.diff(np.asarray(axis.index, float))
    return bool(steps.any() and np.allclose(steps, steps.mean(), rtol=0.01, atol=0))


def _outer_edges(axis: Axis | None, count: int) -> tuple[float, float]:
    """Where the first cell begins and the last one ends."""
    if axis is None or not _has_coordinates(axis):
        return -0.5, count - 0.5
    first, last = float(axis.index[0]), float(axis.index[-1])
    half = (last - first) / (count - 1) / 2
    return first - half, last + half


def image(fit: "Fit", *, ax: Any = None) -> Any:
    """A raster before and after smoothing, on one colour scale. `ax` is a pair of axes."""
    after = np.asarray(fit.fitted)
    if after.ndim != 2:
        raise ValueError(f"fit must be of an array with 2 axes, not of shape {after.shape}")
    if ax is not None and np.shape(ax) != (2,):
        raise ValueError("ax must be a pair of axes: one for the data and one for the fit")
    ax, before = axes_for(ax, 2), after + np.asarray(fit.residuals)
    low, high = np.nanquantile(before, [0.005, 0.995])
    if low == high:  # a few cells stand out from a flat field
        low, high = np.nanmin(before), np.nanmax(before)
    aspect = "equal" if max(after.shape) <= 3 * min(after.shape) else "auto"
    rows, columns = all_axes(fit.fitted)
    down, across = map(_outer_edges, (rows, columns), after.shape)
    for panel, values, title in zip(ax, (before, after), ("data", "fit"), strict=True):
        shown = panel.imshow(values, vmin=low, vmax=high, aspect=aspect, extent=across + down[::-1])
        panel.set(title=title, xlim=sorted(across))
        if _has_coordinates(rows):  # a map has north at the top, whichever row that is
            panel.set_ylim(sorted(down))
        panel.set(xlabel=columns and columns.dim, ylabel=rows and rows.dim)
    ax[1].figure.colorbar(shown, ax=list(ax), shrink=0.8)
    return ax
