"""The criteria that choose lam, from sums that each model provides in its own way."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.linalg.measure import Measure

# The terms that each criterion reads.
NEEDS = {
    "gcv": ("rss", "df"),
    "aicc": ("rss", "df"),
    "reml": ("penalised_rss", "log_det"),
    "loo": ("press",),
}


def is_for_df(needs: Collection[str]) -> bool:
    """Whether a search that reads these terms is for a given df, and not for a best score."""
    return tuple(needs) == ("df",)


@dataclass(frozen=True)
class Terms:
    """Sums of shape (lams, 1 or targets), for residuals e and eigenvalues q. Others are None.

    A sum of squares that is only rounding error should be given as 0.
    """

    rss: Any = None  # e'We
    df: Any = None  # tr A
    residual_df: Any = None  # n - df; give it with df where subtracting would lose digits
    penalised_rss: Any = None  # y'We, which is the RSS plus the penalty
    log_det: Any = None  # minus the sum of log(1 - q) over the penalised directions
    press: Any = None  # the weighted sum of squared leave-one-out residuals
    n_unit: Any = None  # the unpenalised directions, if more were found than the problem knows

    @classmethod
    def merged(cls, parts: "list[Terms]", merge: Callable[[list[Array]], Array]) -> "Terms":
        """Merge each term that all the parts have."""
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(cls)}
        given = {name: c for name, c in columns.items() if all(part is not None for part in c)}
        return cls(**{name: merge(column) for name, column in given.items()})

    @classmethod
    def join(cls, parts: "list[Terms]", axis: int) -> "Terms":
        """Concatenate along lams (axis 0) or targets (axis 1)."""
        return cls.merged(parts, lambda column: np.concatenate(column, axis))

    def per_target(self, shape: tuple[int, ...]) -> "Terms":
        """From a row for every entry of lams of this shape, each target's terms at its own lams."""
        targets = np.arange(shape[1])

        def own(rows: Array) -> Array:
            every = np.broadcast_to(rows, (len(rows), shape[1])).reshape(*shape, -1)
            return every[:, targets, targets]

        return Terms(**{name: own(rows) for name, rows in vars(self).items() if rows is not None})

    def nearer_zero(self, share: Array, n_penalised: int) -> "Terms":
        """The terms at a share of these lams, where each residual is proportional to lam."""
        terms = self if self.rss is None else replace(self, rss=self.rss * share**2)
        if terms.df is not None:
            left = terms.residual_df
            terms = replace(terms, df=terms.df + left * (1 - share), residual_df=left * share)
        if terms.penalised_rss is not None:
            log_det = terms.log_det - n_penalised * np.log(share)
            terms = replace(terms, penalised_rss=terms.penalised_rss * share, log_det=log_det)
        return terms

    def left_over(self, n_observed: Any) -> Array:
        """n - df."""
        return n_observed - self.df if self.residual_df is None else self.residual_df


def score(criterion: str, terms: Terms, n: Any, n_unit: Any) -> Array:
    """The criterion, of shape (lams, targets): lower is better, and undefined is infinite."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if criterion == "loo":
            values = terms.press / n
        elif criterion == "reml":
            n_unit = n_unit if terms.n_unit is None else terms.n_unit
            values = (n - n_unit) * np.log(terms.penalised_rss) + terms.log_det
        elif criterion == "gcv":
            values = n * terms.rss / terms.left_over(n) ** 2
        else:
            room = terms.left_over(n) - 2
            values = np.log(terms.rss / n) + 1 + 2 * (terms.df + 1) / room
            values = np.where(room > 0, values, np.inf)
    return np.where(np.isnan(values), np.inf, values)


def spectral_terms(
    shrink: Filter,
    signal: Measure,
    modes: Measure,
    lams: Array,
    needs: Collection[str],
) -> Terms:
    """The terms of any filter, from spectral measures of the base operator.

    `signal` is the measure of each whitened target. `modes` counts the eigenvalues of the whole
    observed space, with zeros and infinite ones, so that its weights sum to n.
    """
    widest = max(signal.nodes.size, signal.nodes.shape[0] * lams.shape[1], modes.nodes.size)
    groups = spans(len(lams), 2**21 // widest)
    if len(groups) > 1:
        return Terms.join(
            [spectral_terms(shrink, signal, modes, lams[g], needs) for g in groups], 0
        )
    lam, terms = lams[:, None, :], {}
    if "rss" in needs:
        terms["rss"] = signal.integrate(shrink.dropped(signal.nodes, lam) ** 2)
    if "penalised_rss" in needs:
        terms["penalised_rss"] = signal.integrate(shrink.dropped(signal.nodes, lam))
    if "df" in needs or "log_det" in needs:
        counts = modes.weights[:, 0]
        if "df" in needs:
            terms["df"] = counts @ shrink.kept(modes.nodes, lam)
            terms["residual_df"] = counts @ shrink.dropped(modes.nodes, lam)
        if "log_det" in needs:
            penalised = np.isfinite(modes.nodes[:, 0]) & (counts != 0)
            with np.errstate(invalid="ignore"):
                logs = shrink.log_dropped(modes.nodes[penalised], lam)
                terms["log_det"] = -counts[penalised] @ logs
    return Terms(**terms)
