"""The pictures of a regression's predictors: which of them matter, and the terms they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.labels import Axis, axis_of, by_name
from mfshrink.plots._axes import MAX_SERIES, add_legend, axes_for, lam_axis, set_labels

if TYPE_CHECKING:
    from mfshrink.estimate import Estimate
    from mfshrink.models.fit import Fit
    from mfshrink.models.path import Path

_MAX_CURVES, _MAX_NAMED, _MAX_BARS = 200, 40, 20
_FAINT = "0.7"
_BESIDE = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": "small"}
_FEW = 4  # so many numeric columns beside coded ones are each a term


def _text(label: Any) -> str:
    return ", ".join(map(_text, label)) if isinstance(label, tuple) else str(label)


@dataclass(frozen=True)
class Predictors:
    """Their `names`, and each one's place among the names of the `terms`, if there are any."""

    names: Sequence[Any]
    terms: list[Any]
    codes: Array

    @classmethod
    def read(cls, size: int, labels: Axis | None, names: Any, groups: Any) -> "Predictors":
        """Without `groups`, pairs and names such as ``site=north`` tell their own terms."""
        if names is None:
            names = range(size) if labels is None else labels.index
        names = list(by_name(names, [labels], "names"))
        if groups is not None:
            groups = list(by_name(groups, [labels], "groups"))
        elif all(isinstance(name, tuple) for name in names):
            groups = [name[0] for name in names]
        elif any(isinstance(name, str) and "=" in name for name in names):
            groups = [str(name).split("=")[0] for name in names]
            if sum("=" not in str(name) for name in names) > _FEW:
                groups = [
                    g if "=" in str(n) else "others" for g, n in zip(groups, names, strict=True)
                ]
        for what, given in ("names", names), ("groups", names if groups is None else groups):
            if len(given) != size:
                raise ValueError(f"{what} must have {size} entries, not {len(given)}")
        places = {term: place for place, term in enumerate(dict.fromkeys(groups or ()))}
        codes = np.array([places[term] for term in groups] if groups else [0] * size)
        return cls(names, list(places), codes)

    def name(self, index: int, *, within_term: bool = False) -> str:
        name = self.names[index]
        if within_term and isinstance(name, tuple) and name[0] == self.terms[self.codes[index]]:
            return _text(name[1:])
        if within_term and isinstance(name, str):
            return name.removeprefix(f"{self.terms[self.codes[index]]}=")
        return _text(name)

    def with_term(self, index: int) -> str:
        term, name = _text(self.terms[self.codes[index]]), self.name(index, within_term=True)
        return name if name == term else f"{term}: {name}"

    def colour(self, index: int) -> str:
        return f"C{self.codes[index] % 10}"

    def leaders(self, order: Array) -> Array:
        """The first of each term in this order."""
        return order[np.sort(np.unique(self.codes[order], return_index=True)[1])]


def _own_groups(problem: Any) -> list[Any] | None:
    """The group of each column, for a ridge regression that has groups."""
    design = getattr(problem, "design", None)
    if not getattr(design, "is_one_matrix", False):
        return None
    owners = {int(j): term.name for term in design.terms for j in term.coefficients}  # type: ignore[union-attr]
    return [owners[j] for j in range(len(owners))]


def _spreads(problem: Any) -> Array | float:
    """How far each column varies, which makes coefficients comparable; 1 if that is unknown."""
    design: Any = getattr(problem, "design", None)
    if hasattr(design, "coefficient_columns"):
        sums, squares = design.columns.moments(None)
        centred = squares - design.intercept * sums**2 / design.columns.shape[0]
        return np.sqrt(centred.clip(0))[design.coefficient_columns]
    if (regression := getattr(problem, "regression", None)) is None:
        return 1.0
    return quotient(np.sqrt(regression.squared_norms), regression.scale)


def _draw_sizes(ax: Any, coef: Array, shown: Array, predictors: Predictors) -> None:
    """A row for each coefficient that is shown, with those of a term together."""
    rank = {code: place for place, code in enumerate(predictors.codes[predictors.leaders(shown)])}
    shown = np.array(sorted(shown, key=lambda index: rank[predictors.codes[index]]))
    rows, colours = np.arange(len(shown)), list(map(predictors.colour, shown))
    ax.barh(rows, coef[shown], color=colours)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(rows, list(map(predictors.name, shown)), parse_math=False, fontsize="small")
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.set_xlabel("coefficient")
    if len(shown) < len(coef):
        ax.set_title(f"the {len(shown)} of {len(coef):,} that matter most", fontsize="medium")


def _draw_by_term(ax: Any, values: Array, predictors: Predictors) -> None:
    """Each term's values from high to low, in a strip of its own, with the highest named."""
    order, ticks = np.argsort(-values, kind="stable"), []
    for code, term in enumerate(predictors.terms):
        own = order[predictors.codes[order] == code]
        places = code + 0.8 * ((np.arange(len(own)) + 0.5) / len(own) - 0.5)
        ax.plot(places, values[own], ".", markersize=7 if len(own) < 40 else 2, rasterized=True)
        name = predictors.name(own[0], within_term=True)
        if len(own) > 1:
            place = {"xytext": (2, 3), "textcoords": "offset points", "fontsize": "x-small"}
            ax.annotate(name, (places[0], values[own[0]]), parse_math=False, rotation=40, **place)
        ticks.append(f"{_text(term)}\n{values[own].sum():.4g} of {len(own):,}")
    ax.set_xticks(range(len(ticks)), ticks, parse_math=False, rotation=90 * (len(ticks) > 6))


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
    groups = _own_groups(path._problem) if groups is None else groups
    predictors = Predictors.read(coef.shape[-1], labels, names, groups)
    sizes = np.abs(np.atleast_2d(coef)) * _spreads(path._problem)
    best = sizes[0 if lams is None else np.argmin(path.score)]
    ax, ranked = axes_for(ax), np.lexsort((-sizes.max(axis=0), -best))
    if lams is None:
        _draw_sizes(ax, coef, ranked[:_MAX_BARS], predictors)
        return ax
    order, has_terms = lam_axis(ax, lams), len(predictors.terms) > 1
    named = (predictors.leaders(ranked) if has_terms else ranked)[:MAX_SERIES]
    colours = dict(zip(predictors.codes[named] if has_terms else (), range(10), strict=False))
    for index in ranked[:_MAX_CURVES][~np.isin(ranked[:_MAX_CURVES], named)]:
        colour = f"C{colours[code]}" if (code := predictors.codes[index]) in colours else _FAINT
        ax.plot(lams[order], coef[order, index], color=colour, linewidth=0.5, alpha=0.5)
    lines = [ax.plot(lams[order], coef[order, j], color=f"C{k}")[0] for k, j in enumerate(named)]
    set_labels(ax, "lam", "coefficient")
    texts = map(predictors.with_term if has_terms else predictors.name, named)
    add_legend(ax, lines, list(texts), **_BESIDE)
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
    predictors = Predictors.read(len(values), labels, names, groups)
    ax, places, is_named = axes_for(ax), np.arange(len(values)), labels or names is not None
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
        _draw_by_term(ax, values, predictors)
    else:
        size = 4 if len(values) < 2000 else 1
        ax.plot(places, values, ".", markersize=size, color="0.55", rasterized=True)
        highest = np.argsort(-values, kind="stable")[:MAX_SERIES]
        dots = [ax.scatter(j, values[j], 16, f"C{k}", zorder=3) for k, j in enumerate(highest)]
        add_legend(ax, dots, list(map(predictors.name, highest)), **_BESIDE)
    for threshold in thresholds:
        ax.axhline(threshold, color="C3", linestyle="--", linewidth=1)
    ax.set_ylim(min(0, values.min()) - 0.03, max(1, values.max()) + 0.07)
    set_labels(ax, "predictor", "level of expression")
    return ax
