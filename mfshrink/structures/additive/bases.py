"""From the terms that a user asks for, to their bases over a table."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink import terms
from mfshrink._checks import check_integer
from mfshrink.structures.additive.formula import TableBasis
from mfshrink.structures.additive.knots import spread_knots
from mfshrink.structures.additive.margins import BSplines, Indicators, Margin, Product, Slope
from mfshrink.structures.additive.table import Names, Table
from mfshrink.structures.series.abscissa import Abscissa, check_extent
from mfshrink.terms import Term

_TENSOR_KNOTS = {2: 10, 3: 6}
_MAX_COEFFICIENTS = 10**6  # of one spline


def read_terms(given: Any, table: Table) -> list[Term]:
    """The user's terms, checked. By default numbers get a smooth, and other columns a factor."""
    if given is None:
        given = [
            terms.factor(n) if table.is_categorical(n) else terms.smooth(n) for n in table.names
        ]
    listed: list[Any] = [given] if isinstance(given, Term | str) else list(given)
    for term in listed:
        if not isinstance(term, Term):
            raise TypeError(f"terms must come from mfshrink.terms, such as terms.smooth({term!r})")
    if not listed:
        raise ValueError("an additive model needs at least one term, or a table with a column")
    names = [term.name for term in listed]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two terms are named {repeated[0]!r}: give one of them another name=")
    return listed


def needs(listed: Sequence[Term], table: Table) -> tuple[list[Hashable], list[Names]]:
    """The numeric columns that the terms read, and the sets of columns whose levels they do."""
    numeric: list[Hashable] = []
    level_sets: list[Names] = []
    for term in listed:
        either = [] if term.by is None else [term.by]
        if term.kind == "factor":
            level_sets.append(term.columns)
            numeric += either
            continue
        numeric += term.columns if term.kind != "linear" else ()
        for name in term.columns if term.kind == "linear" else either:
            level_sets.append((name,)) if table.is_categorical(name) else numeric.append(name)
    return list(dict.fromkeys(numeric)), list(dict.fromkeys(level_sets))


def basis_of(term: Term, table: Table, n_rows: int) -> TableBasis:
    """The basis of any term but a block."""
    products: list[Product]
    if term.kind == "linear":
        products = [(_either(name, table, skipped=1),) for name in term.columns]
    elif term.kind == "factor":
        slope = () if term.by is None else (_slope(term.by, table),)
        products = [(Indicators(term.columns, table.levels(term.columns)), *slope)]
    else:
        default = _TENSOR_KNOTS.get(len(term.columns)) or int(np.clip(4 * n_rows**0.25, 10, 40))
        options = zip(
            term.columns, term.n_knots, term.periodic, term.bounds, term.even, strict=True
        )
        splines = [_splines(table, name, knots or default, *rest) for name, knots, *rest in options]
        products = [(*(() if term.by is None else (_either(term.by, table),)), *splines)]
    basis = TableBasis(term.name, term.kind, tuple(products))
    if term.kind in ("smooth", "tensor"):
        check_integer(basis.size, f"the number of coefficients of {term!r}", 1, _MAX_COEFFICIENTS)
    return basis


def _either(name: Hashable, table: Table, skipped: int = 0) -> Margin:
    if table.is_categorical(name):
        return Indicators((name,), table.levels((name,)), skipped)
    return _slope(name, table)


def _slope(name: Hashable, table: Table) -> Slope:
    abscissa = Abscissa.of(table.extent(name), table.column(name))[0]
    is_duration = abscissa.kind == "m"  # which, unlike a date, has a zero of its own
    return Slope(name, replace(abscissa, origin=0 * abscissa.origin) if is_duration else abscissa)


def centred(product: Product, table: Table) -> Product:
    """A linear term's column less the middle of its range, so that no digits cancel."""
    if not isinstance(slope := product[0], Slope):
        return product
    ends = slope.abscissa.read(table.extent(slope.name), "x")
    return (replace(slope, origin=ends[0] / 2 + ends[1] / 2),)


def _splines(
    table: Table, name: Hashable, n_knots: int, periodic: bool, bounds: Any, even: bool
) -> BSplines:
    abscissa, ends = Abscissa.of(table.extent(name), table.column(name))
    start, stop = ends.tolist()
    if bounds is not None:
        given = abscissa.read(bounds, f"the bounds of {name!r}").tolist()
        if len(given) != 2 or given[0] >= given[1]:
            raise ValueError(f"bounds must be a lower and a higher point, not {bounds!r}")
        if not periodic and (start < given[0] or stop > given[1]):
            raise ValueError(f"column {name!r} has values outside the bounds {bounds!r}")
        start, stop = given
    elif start == stop:  # a constant column, whose curve the intercept spans
        start, stop = start - max(abs(start), 1), stop + max(abs(start), 1)
    check_extent(start, stop, f"column {name!r}")
    x = None if even else abscissa.read(table.observed(name), f"column {name!r}")
    knots = None if x is None else spread_knots(x, start, stop, n_knots - 1)
    intervals = (n_knots if knots is None else len(knots)) - 1
    return BSplines(name, abscissa, start, stop, intervals, periodic, knots)
