"""The rule of prediction of an additive model, and its form in format 1."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.labels import Axis
from mfshrink.saved.fields import (
    Document,
    numbers,
    positive,
    read_axis,
    read_scale,
    write_axis,
    write_scale,
)
from mfshrink.structures.additive.formula import Basis, MatrixBasis, TableBasis, predicted
from mfshrink.structures.additive.levels import Levels
from mfshrink.structures.additive.margins import BSplines, Indicators, Margin, Slope
from mfshrink.structures.additive.table import Table


@dataclass(frozen=True, eq=False)
class Terms:
    """The intercept plus each basis times its share of `coef`, with a column for each target."""

    bases: tuple[Basis, ...]
    coef: Array
    intercept: Array

    @property
    def labels(self) -> Axis:
        return Axis.named([(basis.name, label) for basis in self.bases for label in basis.labels()])

    def predict(self, new: Any, deriv: int = 0) -> Array:
        if deriv:
            raise ValueError("deriv is for splines: an additive model has no derivative to predict")
        table = new if isinstance(new, Table) else Table(new)
        return predicted(self.bases, self.coef, table) + self.intercept


def _write_margin(margin: Any) -> Document:
    if isinstance(margin, Indicators):
        levels = [v if v.dtype.kind in "biuf" else v.tolist() for v in margin.levels.values]
        columns = list(margin.names)
        return {"kind": "levels", "columns": columns, "levels": levels, "skipped": margin.skipped}
    column = {"column": margin.name, "scale": write_scale(margin.abscissa)}
    if isinstance(margin, Slope):
        return {"kind": "slope", **column, "origin": margin.origin}
    if margin.knots is not None:
        return {"kind": "knots", **column, "knots": margin.knots}
    knots = {"start": margin.start, "stop": margin.stop, "intervals": margin.intervals}
    return {"kind": "bsplines", **column, **knots, "periodic": margin.periodic}


def _read_margin(fields: Document) -> Margin:
    if fields["kind"] == "levels":
        values = [np.fromiter(v, object) if type(v) is list else v for v in fields["levels"]]
        if [v.shape for v in values] != [(len(values[0]),)] * len(fields["columns"]):
            raise ValueError(f"the levels of {fields['columns']} do not fit together")
        return Indicators(tuple(fields["columns"]), Levels(tuple(values)), int(fields["skipped"]))
    name, abscissa = fields["column"], read_scale(fields["scale"])
    if fields["kind"] == "knots":
        knots = numbers(fields, "knots", len(fields["knots"]))
        positive(np.diff(knots).min(), f"the spacing of the knots of {name!r}")
        return BSplines(name, abscissa, knots[0], knots[-1], len(knots) - 1, False, knots)
    if {"slope": True, "bsplines": False}[fields["kind"]]:
        return Slope(name, abscissa, float(fields["origin"]))
    start, stop, intervals = fields["start"], fields["stop"], int(fields["intervals"])
    positive(min(stop - start, intervals), f"the extent of the knots of {name!r}")
    return BSplines(name, abscissa, start, stop, intervals, bool(fields["periodic"]))


def _write_basis(basis: Basis) -> Document:
    named = {"name": basis.name, "kind": basis.kind}
    if isinstance(basis, MatrixBasis):
        return named | {"size": basis.size, "columns": write_axis(basis.axis)}
    return named | {"products": [list(map(_write_margin, product)) for product in basis.products]}


def _read_basis(fields: Document) -> Basis:
    if fields["kind"] == "block":
        size = int(fields["size"])
        return MatrixBasis(fields["name"], size, read_axis(fields["columns"], size))
    products = tuple(tuple(map(_read_margin, product)) for product in fields["products"])
    return TableBasis(fields["name"], fields["kind"], products)


def write_terms(rule: Terms) -> Document:
    terms = list(map(_write_basis, rule.bases))
    return {"coef": rule.coef, "intercept": rule.intercept, "terms": terms}


def read_terms(fields: Document, count: int) -> Terms:
    bases = tuple(map(_read_basis, fields["terms"]))
    coef = numbers(fields, "coef", sum(basis.size for basis in bases), count)
    return Terms(bases, coef, numbers(fields, "intercept", count))
