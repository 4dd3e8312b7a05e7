"""Pictures of results. Each draws on `ax`, or on a new figure, and returns its axes.

Needs the ``plots`` extra.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink import _predictor_plots as by_predictor
from mfshrink._checks import check_number
from mfshrink._extras import needs_extra
from mfshrink._types import Array
from mfshrink.labels import axis_of, check_same_order, points_axis

with needs_extra("plots"):
    from matplotlib.dates import ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from mfshrink.estimate import Estimate
    from mfshrink.models.fit import Fit
    from mfshrink.models.path import Path

__all__ = [
    "coefficients",
    "components",
    "filters",
    "fit",
    "image",
    "loe",
    "path",
    "risk",
    "spectrum",
    "terms",
]

_MAX_POINTS = 100_000
_MAX_SERIES = 10  # matplotlib's colours repeat after this many
_MAX_CURVES = 200
_MAX_NAMED = 40
_MAX_BARS = 20
_FAINT = "0.7"
_BESIDE = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": "small"}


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


def _regression(fit: "Fit", ax: Any) -> Any:
    ax, size = _axes(ax, 2), fit.model.shape[0]
    if np.shape(ax) not in ((), (2,)):
        raise ValueError("ax must be a pair of axes, or one for the first picture alone")
    fitted, residuals = (
        np.moveaxis(np.asarray(a), fit._layout.axes[0], 0).reshape(size, -1)[:, :_MAX_SERIES]
        for a in (fit.fitted, fit.residuals)
    )
    pictures = {"observed": (fitted + residuals, 1), "residual": (residuals, 0)}
    for panel, (title, (values, slope)) in zip(np.ravel(ax), pictures.items(), strict=False):
        dots, colour = [], None if fitted.shape[1] > 1 else "0.45"
        for own, other in zip(fitted.T, values.T, strict=True):
            rows = np.flatnonzero(np.isfinite(other))[:: -(-size // _MAX_POINTS)]
            dots.append(by_predictor.draw_against_fitted(panel, own[rows], other[rows], colour))
        middle = np.nanmean(fitted)
        panel.axline((middle, slope * middle), slope=slope, color="C0", linewidth=1)
        _label(panel, f"fitted {_name(fit.fitted)}".strip(), title)
        if slope and (targets := fit._layout.target_labels) is not None:
            _legend(panel, dots, targets.index[:_MAX_SERIES])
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


def _outline(values: Array) -> Array:
    """The rows to draw. Thinning evenly could fall in step with a season, so keep the extremes."""
    width = -(-2 * len(values) // _MAX_POINTS)
    blocks = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = width * np.arange(len(blocks))
    return np.union1d(starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1))


def components(fit: Any, x: Any = None, *, level: float | None = 0.95, ax: Any = None) -> Any:
    """A seasonal fit, one panel above another: the data, the trend, each season, and the rest.

    The trend's panel also has `fit.long_run`, where that differs.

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
        _label(panel, "", name if isinstance(name, str) else f"period\n{name}")
    if not np.array_equal(fit.long_run, fit.components["trend"], equal_nan=True):
        draw(ax[1], fit.long_run, color="C1", linewidth=1.2)
        _legend(ax[1], ax[1].lines[-1:], ["long run"], fontsize="small")
    draw(ax[-1], rest, ".", **dots)
    _label(ax[0], "", _name(fit.fitted) or "data")
    _label(ax[-1], _name(x), "remainder")
    if places.dtype.kind == "M":
        ax[-1].xaxis.set_major_formatter(ConciseDateFormatter(ax[-1].xaxis.get_major_locator()))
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


def coefficients(
    path: "Path | Fit", names: Sequence[Any] | None = None, *, groups: Any = None, ax: Any = None
) -> Any:
    """The coefficients of a path against lam, or those of one fit as bars.

    A coefficient matters by its size, at the best lam, times the spread of its column. Of a path,
    the 200 that matter most are drawn and 10 are named; of a fit, 20.

    Parameters
    ----------
    names
        Those of the predictors: by default, their labels.
    groups
        The term of each predictor, which sets its colour. The default is an additive model's
        terms, a ridge's groups, or the first part of names such as ``site=north``.
    """
    lams: Any = getattr(path, "lams", None)
    if np.ndim(path.coef) != 1 + (lams is not None):
        raise ValueError("path must be of a model with coefficients, fitted to one target")
    coef, labels = np.asarray(path.coef), axis_of(path.coef, np.ndim(path.coef) - 1)
    groups = by_predictor.own_groups(path._problem) if groups is None else groups
    predictors = by_predictor.Predictors.read(coef.shape[-1], labels, names, groups)
    sizes = np.abs(np.atleast_2d(coef)) * by_predictor.spreads(path._problem)
    best = sizes[0 if lams is None else np.argmin(path.score)]
    ax, ranked = _axes(ax), np.lexsort((-sizes.max(axis=0), -best))
    if lams is None:
        by_predictor.draw_sizes(ax, coef, ranked[:_MAX_BARS], predictors)
        return ax
    order, has_terms = _lam_axis(ax, lams), len(predictors.terms) > 1
    named = (predictors.leaders(ranked) if has_terms else ranked)[:_MAX_SERIES]
    colours = dict(zip(predictors.codes[named] if has_terms else (), range(10), strict=False))
    for index in ranked[:_MAX_CURVES][~np.isin(ranked[:_MAX_CURVES], named)]:
        colour = f"C{colours[code]}" if (code := predictors.codes[index]) in colours else _FAINT
        ax.plot(lams[order], coef[order, index], color=colour, linewidth=0.5, alpha=0.5)
    lines = [ax.plot(lams[order], coef[order, j], color=f"C{k}")[0] for k, j in enumerate(named)]
    _label(ax, "lam", "coefficient")
    texts = map(predictors.with_term if has_terms else predictors.name, named)
    _legend(ax, lines, list(texts), **_BESIDE)
    return ax


def loe(
    loe: "Estimate | Array",
    thresholds: Sequence[float] = (),
    *,
    names: Sequence[Any] | None = None,
    groups: Any = None,
    ax: Any = None,
) -> Any:
    """Each predictor's level of expression, with a dashed line at each threshold.

    Up to 40 predictors get their names and, if they are estimated, their 95% intervals. Of more,
    the 10 highest are named; or each term gets a strip, with its total and its highest. `names`
    and `groups` are as in `coefficients`.
    """
    values = np.asarray(loe)
    if values.ndim != 1:
        raise ValueError(f"loe must have one value per predictor, not shape {values.shape}")
    labels = axis_of(getattr(loe, "value", loe), 0)
    predictors = by_predictor.Predictors.read(len(values), labels, names, groups)
    ax, places, is_named = _axes(ax), np.arange(len(values)), labels or names is not None
    if len(values) <= _MAX_NAMED:
        order = np.argsort(predictors.codes, kind="stable")
        for code in np.unique(predictors.codes):
            own = predictors.codes[order] == code
            ax.plot(places[own], values[order][own], "o")
        ends = (np.asarray(end)[order] for end in getattr(loe, "interval", (values, values)))
        ax.vlines(places, *ends, colors=list(map(predictors.colour, order)))
        texts = list(map(predictors.name, order))
        ax.set_xticks(places, texts, rotation=90 * bool(is_named), parse_math=False)
    elif len(predictors.terms) > 1:
        by_predictor.draw_by_term(ax, values, predictors)
    else:
        size = 4 if len(values) < 2000 else 1
        ax.plot(places, values, ".", markersize=size, color="0.55", rasterized=True)
        highest = np.argsort(-values, kind="stable")[:_MAX_SERIES]
        dots = [ax.scatter(j, values[j], 16, f"C{k}", zorder=3) for k, j in enumerate(highest)]
        _legend(ax, dots, list(map(predictors.name, highest)), **_BESIDE)
    for threshold in thresholds:
        ax.axhline(threshold, color="C3", linestyle="--", linewidth=1)
    ax.set_ylim(min(0, values.min()) - 0.03, max(1, values.max()) + 0.07)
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
