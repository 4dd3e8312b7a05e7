"""The result of fitting a model with several penalties, and its terms."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from mfshrink._borrowed import computes_later
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.fitting.families import on_scale_of_y
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.labels import Axis, label_rows
from mfshrink.models.fit import Fit
from mfshrink.structures.additive.design import LINES, PlacedTerm
from mfshrink.structures.additive.formula import new_table
from mfshrink.structures.additive.problem import AdditiveProblem
from mfshrink.structures.additive.table import Table
from mfshrink.structures.additive.variances import Variance, variance_parts


@computes_later
class AdditiveFit(Fit):
    """A `Fit` with several penalties.

    Attributes
    ----------
    lam
        A mapping from the name of each penalised term to its lam; for a tensor, to a tuple.
        If the curves' straight lines share a ridge, its lam is under "(lines)".
    terms
        A mapping from the name of each term to its `FittedTerm`.
    coef
        The coefficients of all the terms, in order.
    at_boundary
        Whether any lam ended at a limit.
    """

    _problem: AdditiveProblem

    def __init__(
        self, model: Any, problem: AdditiveProblem, criterion: str, per_target: bool
    ) -> None:
        ends = problem.by_target(lambda s: s.optimum is not None and s.optimum.at_boundary.any())
        self._has_own_lams = per_target
        super().__init__(model, problem, 1.0, problem.solve(1.0), criterion, ends)

    def _lay_out(self) -> None:
        problem, per_target, ends = self._problem, self._has_own_lams, self._at_boundary
        lams = problem.by_target(lambda share: share.lams[:, None])
        each = [self._layout.by_target(row) if per_target else float(row[0]) for row in lams]
        self.at_boundary = self._layout.by_target(ends) if per_target else bool(ends[0])
        self.lam = {
            name: each[own[0]] if len(own) == 1 else tuple(each[j] for j in own)
            for name, own in problem.design.named_lams.items()
        }
        self._lams = dict(self.lam)

    def _noise_at(self, lam: Any) -> tuple[Array, Array]:
        """At REML's optimum, RSS / (n - df) is also the penalised RSS over n less the nullity.

        That needs no probes. It is also the penalties over their df, and where there is next to no
        noise, only that gives the terms their variances.
        """
        problem, optima = self._problem, [share.optimum for share in self._problem.shares]
        chosen = [optimum for optimum in optima if optimum and optimum.has_free_scale]
        is_noiseless = [o.is_least.any() or o.score.interpolates for o in chosen]
        is_cheaper = not problem.exact and problem.data.n_targets == 1
        if len(chosen) < len(optima) or not (is_cheaper or any(is_noiseless)):
            return super()._noise_at(lam)
        terms = self._terms(lam, ("rss", "penalised_rss"))
        whole, count = terms.penalised_rss[0], np.atleast_1d(problem.n_observed - problem.n_unit)
        if any(is_noiseless):
            is_own = problem.by_target(dict(zip(problem.shares, is_noiseless, strict=True)).get)
            count = np.where(is_own, problem.term_df(lam).value[-1] - problem.n_unit, count)
            whole = whole - is_own * terms.rss[0]
        return whole / np.where(count > 0, count, np.nan), count

    @cached_property
    def _fitted_terms(self) -> dict[Any, "FittedTerm"]:
        placed = enumerate(self._problem.design.terms)
        return {term.name: FittedTerm(self, term, place) for place, term in placed}

    @property
    def terms(self) -> "MappingProxyType[Any, FittedTerm]":
        return MappingProxyType(self._fitted_terms)

    def predict(
        self, new: Any, deriv: int = 0, *, offset: Any = None, return_stderr: bool = False
    ) -> Any:
        """Values in the rows of another table, or at new rows of X.

        With `return_stderr`, a pair: the values and their posterior standard errors. A level that
        the fit has not seen has effect 0, and the variance of its factor counts in those.
        """
        if deriv:
            raise ValueError("deriv is for splines: an additive model has no derivative to predict")
        return self._in_new(self._problem.new_table(new), None, offset, return_stderr)

    def _in_new(self, table: Table, term: PlacedTerm | None, offset: Any, with_stderr: bool) -> Any:
        """The fit on the scale of y, or one term's effect on that of the link."""
        problem, layout, stderr = self._problem, self._layout, None
        values = problem.effects(self._solution, table, term)
        offset = None if offset is None else layout.offset_of_new(offset, table.rows)
        if with_stderr:
            stderr = np.sqrt(problem.variance_in(self._lam, table, term) * self._noise_var)
        family = self.family if term is None else "gaussian"
        blocks = on_scale_of_y(family, lambda _: values, 0, offset, stderr)
        arranged = [
            label_rows(layout.by_target(b), table.rows, layout.target_labels) for b in blocks
        ]
        return tuple(arranged) if with_stderr else arranged[0]

    def summary(self) -> str:
        """A table of the terms, for a person to read. This computes `df`."""
        cells = [("term", "kind", "size", "df", "lam", "variance (95% interval)")]
        for term in self.terms.values():
            lam = brief(term.lam) if term.name in self.lam else ""
            cells.append(
                (
                    str(term.name),
                    term.kind,
                    str(term.size),
                    brief(np.round(term.df.value, 2)),
                    lam,
                    _interval(term),
                )
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        rows = {
            "observations": brief(self._problem.n_observed),
            "df": self.df.summary(),
            **({"lam of lines": brief(self.lam[LINES])} if LINES in self.lam else {}),
            **self._noise_rows(),
            "solve": f"{self.method}; {self.solve.reason}",
        }
        return "\n".join([summary_text(repr(self.model), rows, {}, self.remarks), "", *lines])

    def __repr__(self) -> str:
        return f"Fit({self.model!r})"


def _interval(term: "FittedTerm") -> str:
    if not term.has_variance:
        return ""
    if np.ndim((variance := term.variance).value):
        return brief(variance.value)
    return f"{variance.value:.4g} ({variance.interval[0]:.3g} to {variance.interval[1]:.3g})"


@computes_later
class FittedTerm:
    """One term of a fit. Whatever costs extra is computed on first use.

    Attributes
    ----------
    name, kind
        The kind is the name of the function of `mfshrink.terms` that made it.
    size
        The number of its coefficients.
    lam
        A number; a tuple for a tensor; 0 for a linear term.
    """

    def __init__(self, fit: AdditiveFit, term: PlacedTerm, place: int) -> None:
        self._fit, self._term, self._place, design = fit, term, place, fit._problem.design
        self._basis, self._places = design.bases[term.basis], design.coefficients_of(term)
        self.name, self.kind, self.size = term.name, self._basis.kind, len(self._places)
        self._coef = np.asarray(fit._solution.coef)[self._places]
        self.lam = fit._lams.get(term.name, 0.0)

    @cached_property
    def df(self) -> Estimate:
        """Its degrees of freedom. With the other terms' and the intercept, they make `fit.df`."""
        df = self._fit._problem.term_df(self._fit._lam)[self._place]
        return df.rearranged(self._fit._layout.by_target) if np.ndim(self._fit.df.value) else df[0]

    @cached_property
    def _labels(self) -> Axis:
        labels, chosen = self._basis.labels(), self._term.coefficients
        return Axis.named(
            labels[chosen] if isinstance(chosen, slice) else [labels[i] for i in chosen]
        )

    def _labelled(self, block: Array) -> Any:
        layout = self._fit._layout
        return label_rows(layout.by_target(block), self._labels, layout.target_labels)

    @cached_property
    def coef(self) -> Any:
        """Its coefficients, labelled by level or column; a spline's are those of its B-splines."""
        return self._labelled(self._coef)

    @cached_property
    def coef_stderr(self) -> Any:
        """Posterior standard errors of `coef`, which allow for bias; NaN for an aliased column."""
        fit, problem = self._fit, self._fit._problem
        variance = problem.variance_of(fit._lam, problem.design.of_coefficients(self._places))
        variance = np.where(problem.aliased[self._places], np.nan, variance)
        return self._labelled(np.sqrt(variance * fit._noise_var))

    def effect(self, new: Any = None, return_stderr: bool = False) -> Any:
        """Its part of the fitted values: in the fit's own rows, or else in those of `new`.

        `new` is a table; or the column or matrix itself, for a term that reads only one. With
        `return_stderr`, a pair: the values and their posterior standard errors.
        """
        fit, problem = self._fit, self._fit._problem
        if new is not None:
            return fit._in_new(self._table(new), self._term, None, return_stderr)
        values = fit._layout.like_y(problem.design.effect(self._term, self._coef))
        if not return_stderr:
            return values
        variance = problem.variance_in(fit._lam, None, self._term)
        return values, fit._layout.like_y(np.sqrt(variance * fit._noise_var))

    def _table(self, new: Any) -> Table:
        names = self._basis.column_names
        is_table = isinstance(new, Mapping) or (self.kind != "block" and len(np.shape(new)) == 2)
        return new_table((self._basis,), new if is_table or len(names) > 1 else {names[0]: new})

    @property
    def has_variance(self) -> bool:
        return self.kind in ("factor", "block")

    @cached_property
    def variance(self) -> Variance:
        """For a factor, block or group: the noise variance over lam, with a 95% interval."""
        if not self.has_variance:
            raise AttributeError(f"only factors and blocks have a variance, and not a {self.kind}")
        fit, number = self._fit, self._term.lams[0]
        noise = np.broadcast_to(fit._noise_var, fit._problem.data.n_targets)
        parts = fit._problem.by_target(lambda s: variance_parts(s, number, noise[s.targets]))
        value, stderr, low, high = map(fit._layout.by_target, parts)
        return Variance(value, stderr, (low, high), 0, "reml")

    def __repr__(self) -> str:
        return f"FittedTerm({self.name!r}, {self.kind}, lam={brief(self.lam)})"
