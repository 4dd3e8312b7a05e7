"""Pictures of results. Each draws on `ax`, or on a new figure, and returns its axes.

Needs the ``plots`` extra.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._extras import needs_extra
from mfshrink._types import Array
from mfshrink.labels import axis_of, by_name, check_same_order, points_axis

with needs_extra("plots"):
    from matplotlib.dates import ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from mfshrink.estimate import Estimate
    from mfshrink.models.fit import Fit
    from mfshrink.models.path import Path

__all__ = ["coefficients", "filters", "fit", "image", "loe", "path", "risk", "spectrum", "terms"]

_MAX_POINTS = 100_000
_MAX_SERIES = 10  # matplotlib's colours repeat after this many
_MAX_CURVES = 200
_MAX_NAMED = 40
_FAINT = "0.7"


def _axes(ax: Any, panels: int = 1) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(1, panels, figsize=(4 + 3 * panels, 4), layout="constrained")[1]


def _named(items: Any) -> list[tuple[Any, Any]]:
    """One result, a list of them or a dict from names to them, as (name, result) pairs."""
    if isinstance(items, Mapping):
        return list(items.items())
    return list(enumerate(items, 1)) if isinstance(items, Sequence) else [(None, items)]


def _legend(ax: Any, lines: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    if any(name is not None for name in names):
        legend = ax.legend(lines, [str(name) for name in names], frameon=False, **options)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a name may hold dollar signs


def _label(ax: Any, x: Any, y: Any) -> None:
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)


def _name(labelled: Any) -> Any:
    name = getattr(labelled, "name", None) if np.ndim(labelled) == 1 else None
    return "" if name is None else name


def _lam_axis(ax: Any, lams: Array) -> Array:
    """Give `ax` a scale that holds these lams, and return the finite ones' places, in order."""
    order = np.argsort(lams)
    order = order[np.isfinite(lams[order])]
    if (lams > 0).all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=np.abs(lams[lams != 0]).min(initial=1))
    return order


def spectrum(spectra: Any, *, ax: Any = None) -> Any:
    """The distribution of N: one `Spectrum`, or a list or dict of them, overlaid."""
    ax, named, lines = _axes(ax), _named(spectra), []
    for _, N in named:
        visible = np.flatnonzero(np.abs(N.probabilities) > 1e-4 * np.abs(N.probabilities).max())
        sizes = np.arange(max(N.sizes[visible[0]] - 1, 0), N.sizes[visible[-1]] + 2)
        (line,) = ax.plot(sizes, N.pmf(sizes), marker="o" * (len(sizes) < 60), markersize=4)
        if len(named) <= 2:
            ax.fill_between(sizes, N.pmf(sizes), color=line.get_color(), alpha=0.12, linewidth=0)
        lines.append(line)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.ticklabel_format(axis="x", useOffset=False)
    _label(ax, "model size N", "probability")
    _legend(ax, lines, [name for name, _ in named])
    return ax


def _positions(fit: "Fit", x: Any) -> Any:
    labels = axis_of(fit.fitted, fit._layout.axes[0])
    check_same_order(labels, points_axis(x), "x")
    x = getattr(fit.model, "x", None) if x is None else x
    if x is None:
        x = np.arange(fit.model.shape[0]) if labels is None else labels.index
    if np.shape(x) != fit.model.shape:
        raise ValueError(f"x must have shape {fit.model.shape}, not {np.shape(x)}")
    return x.to_timestamp() if hasattr(x, "start_time") else x  # pandas periods


def fit(fit: "Fit", x: Any = None, *, level: float | None = 0.95, ax: Any = None) -> Any:
    """A series with its fitted curve and pointwise band.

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
    x, size = _positions(fit, x), fit.model.shape[0]
    places = np.asarray(getattr(x, "values", x))
    rows = np.arange(size) if places.dtype.kind in "OU" else np.argsort(places, kind="stable")
    rows = rows[:: -(-size // _MAX_POINTS)]
    arrays = [fit.fitted, fit.residuals, *(() if level is None else fit.band(level))]
    columns = [np.moveaxis(np.asarray(a), fit._layout.axes[0], 0).reshape(size, -1) for a in arrays]
    ax, places, several = _axes(ax), places[rows], columns[0].shape[1] > 1
    lines = []
    for fitted, residuals, *band in zip(*(a[rows, :_MAX_SERIES].T for a in columns), strict=True):
        (line,) = ax.plot(places, fitted, zorder=3)
        lines.append(line)
        dots = {"color": line.get_color() if several else "0.45", "alpha": 0.6, "rasterized": True}
        ax.plot(places, fitted + residuals, ".", markersize=5 if size < 500 else 2, **dots)
        if band:
            shade = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0, "zorder": 2}
            ax.fill_between(places, *band, **shade)
    if places.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    _label(ax, _name(x), _name(fit.fitted))
    if (targets := fit._layout.target_labels) is not None:
        _legend(ax, lines, targets.index[:_MAX_SERIES])
    return ax


def image(fit: "Fit", *, ax: Any = None) -> Any:
    """A raster before and after smoothing, on one colour scale. `ax` is a pair of axes."""
    after = np.asarray(fit.fitted)
    if after.ndim != 2:
        raise ValueError(f"fit must be of an array with 2 axes, not of shape {after.shape}")
    if ax is not None and np.shape(ax) != (2,):
        raise ValueError("ax must be a pair of axes: one for the data and one for the fit")
    ax, before = _axes(ax, 2), after + np.asarray(fit.residuals)
    low, high = np.nanquantile(before, [0.005, 0.995])
    aspect = "equal" if max(after.shape) <= 3 * min(after.shape) else "auto"
    for panel, values, title in zip(ax, (before, after), ("data", "fit"), strict=True):
        shown = panel.imshow(values, vmin=low, vmax=high, aspect=aspect)
        panel.set_title(title)
    ax[1].figure.colorbar(shown, ax=list(ax), shrink=0.8)
    return ax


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
        _label(panel, *draw(panel, term, reach))
        panel.set_title(f"{term.name}, df {term.df.value:.1f}", parse_math=False)
    return ax


def path(path: "Path", *, ax: Any = None) -> Any:
    """The criterion against lam, with its least value marked, and df on a second scale.

    Several targets are averaged.
    """
    ax = _axes(ax)
    order = _lam_axis(ax, path.lams)
    lams = path.lams[order]
    score, df = (np.reshape(a, (len(path.lams), -1)).mean(1)[order] for a in (path.score, path.df))
    ax.plot(lams, np.where(np.isfinite(score), score, np.nan), color="C0")
    ax.plot(lams[score.argmin()], score.min(), "o", color="C0")
    ax.set_xlabel("lam")
    ax.set_ylabel(path.criterion.upper().replace("CC", "Cc"), color="C0")
    right = ax.twinx()
    right.plot(lams, df, "--", color="C1")
    right.set_ylabel("degrees of freedom", color="C1")
    return ax


def coefficients(path: "Path", names: Sequence[Any] | None = None, *, ax: Any = None) -> Any:
    """The coefficients against lam. The 200 largest are drawn, and the 10 largest are named."""
    if np.ndim(path.coef) != 2:
        raise ValueError("path must be of a model with coefficients, fitted to one target")
    coef, labels = np.asarray(path.coef), axis_of(path.coef, 1)
    if names is None:
        names = range(coef.shape[1]) if labels is None else labels.index
    names = by_name(names, [labels], "names")
    if len(names) != coef.shape[1]:
        raise ValueError(f"names must have {coef.shape[1]} entries, not {len(names)}")
    ax = _axes(ax)
    order = _lam_axis(ax, path.lams)
    largest = np.argsort(-np.abs(coef).max(axis=0), kind="stable")[:_MAX_CURVES]
    curves = coef[:, largest][order]
    if len(largest) > _MAX_SERIES:
        ax.plot(path.lams[order], curves[:, _MAX_SERIES:], color=_FAINT, linewidth=0.5)
    lines = ax.plot(path.lams[order], curves[:, :_MAX_SERIES])
    _label(ax, "lam", "coefficient")
    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": "small"}
    _legend(ax, lines, np.asarray(names, object)[largest[:_MAX_SERIES]].tolist(), **beside)
    return ax


def loe(loe: "Estimate | Array", thresholds: Sequence[float] = (), *, ax: Any = None) -> Any:
    """Each predictor's level of expression, with a dashed line at each threshold.

    Up to 40 predictors get their names and, if they are estimated, their 95% intervals.
    """
    values = np.asarray(loe)
    if values.ndim != 1:
        raise ValueError(f"loe must have one value per predictor, not shape {values.shape}")
    ax, places = _axes(ax), np.arange(len(values))
    if len(values) > _MAX_NAMED:
        ax.plot(places, values, ".", markersize=4 if len(values) < 2000 else 1, rasterized=True)
    else:
        ax.plot(places, values, "o")
        ax.vlines(places, *getattr(loe, "interval", (values, values)))
        labels = axis_of(getattr(loe, "value", loe), 0)
        names = map(str, places if labels is None else labels.index)
        ax.set_xticks(places, list(names), rotation=90 * (labels is not None), parse_math=False)
    for threshold in thresholds:
        ax.axhline(threshold, color="C3", linestyle="--", linewidth=1)
    ax.set_ylim(min(0, values.min()) - 0.03, max(1, values.max()) + 0.03)
    _label(ax, "predictor", "level of expression")
    return ax


def filters(smoothers: Any, eigenvalues: Any = (), *, ax: Any = None) -> Any:
    """The share of each principal direction that regression smoothers keep.

    Parameters
    ----------
    smoothers
        One smoother of `Ridge`, `Boosted`, `GradientFlow` or `PCR`, or a list or dict of them.
    eigenvalues
        Those of X'X, to mark on the axis.
    """
    named = _named(smoothers)
    if unknown := [A for _, A in named if not hasattr(A, "filter")]:
        raise TypeError(f"smoothers must come from a regression model, but one is {unknown[0]!r}")
    ax = _axes(ax)
    marks = np.extract(np.greater(eigenvalues, 0), eigenvalues)
    lams = np.array([abs(A.lam) for _, A in named if 0 < abs(A.lam) < np.inf] or [1])
    ends = np.concatenate([marks, lams / 30, lams * 30])
    mu = np.geomspace(ends.min(), ends.max(), 1000)
    lines = [ax.semilogx(mu, A.filter.kept(mu, A.lam))[0] for _, A in named]
    ax.scatter(marks, np.full(marks.size, -0.03), marker="|", color="0.3")
    _label(ax, "eigenvalue of X'X", "share kept")
    _legend(ax, lines, [name for name, _ in named])
    return ax


def risk(risk: Any, *, ax: Any = None) -> Any:
    """Squared bias, variance and their sum against lam, for `mfshrink.risk` along a path."""
    ax, lams = _axes(ax), np.atleast_1d(risk.lams)
    order = _lam_axis(ax, lams)
    mse = risk.total_mse
    parts = {"squared bias": risk.total_squared_bias, "variance": risk.total_variance, "MSE": mse}
    lines = [ax.plot(lams[order], np.ravel(part)[order])[0] for part in parts.values()]
    ax.plot(lams[np.argmin(mse)], np.min(mse), "o", color=lines[-1].get_color())
    _label(ax, "lam", "squared error")
    _legend(ax, lines, list(parts))
    return ax
