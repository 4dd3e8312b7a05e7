"""The pictures of a regression's predictors: which of them matter, and the terms they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.labels import Axis, by_name

_BINS = 20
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


def own_groups(problem: Any) -> list[Any] | None:
    """The group of each column, for a ridge regression that has groups."""
    design = getattr(problem, "design", None)
    if not getattr(design, "is_one_matrix", False):
        return None
    owners = {int(j): term.name for term in design.terms for j in term.coefficients}  # type: ignore[union-attr]
    return [owners[j] for j in range(len(owners))]


def spreads(problem: Any) -> Array | float:
    """How far each column varies, which makes coefficients comparable; 1 if that is unknown."""
    if (regression := getattr(problem, "regression", None)) is None:
        return 1.0
    return quotient(np.sqrt(regression.squared_norms), regression.scale)


def draw_sizes(ax: Any, coef: Array, shown: Array, predictors: Predictors) -> None:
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


def draw_by_term(ax: Any, values: Array, predictors: Predictors) -> None:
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


def draw_against_fitted(ax: Any, fitted: Array, values: Array, colour: str | None) -> Any:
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
