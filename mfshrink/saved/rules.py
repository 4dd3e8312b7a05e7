"""Each kind of rule of prediction, to and from its form in format 1.

Files outlive classes. So the fields are spelled out here, and a change to one is a new version.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfshrink.saved.fields import (
    Document,
    numbers,
    positive,
    read_axis,
    read_scale,
    write_axis,
    write_scale,
)
from mfshrink.saved.linear import Linear
from mfshrink.saved.terms import Terms, read_terms, write_terms
from mfshrink.structures.seasonal.curve import SeasonalCurve
from mfshrink.structures.seasonal.states import RUN, transitions
from mfshrink.structures.series.basis import EvenPieces, Knots
from mfshrink.structures.series.curves import NO_BREAKS, EvenValues, NaturalSpline


def _write_linear(rule: Linear) -> Document:
    return {"coef": rule.coef, "intercept": rule.intercept, "columns": write_axis(rule.labels)}


def _read_linear(fields: Document, count: int) -> Linear:
    coef, intercept = numbers(fields, "coef", None, count), numbers(fields, "intercept", count)
    return Linear(coef, intercept, read_axis(fields["columns"], len(coef)))


def _write_spline(rule: NaturalSpline) -> Document:
    return {
        "scale": write_scale(rule.abscissa),
        "knots": rule.x,
        "unit": rule.length,
        "values": rule.values,
        "slopes": rule.slopes,
        "starts": rule.starts,
        "ends": rule.ends,
    }


def _read_spline(fields: Document, count: int) -> NaturalSpline:
    x = numbers(fields, "knots", None)
    if len(x) < 2 or not (np.diff(x) >= 0).all():
        raise ValueError("the knots are not in order")
    return NaturalSpline(
        x,
        positive(fields["unit"], "unit"),
        *(numbers(fields, name, len(x), count) for name in ("values", "slopes")),
        *(numbers(fields, name, len(x) - 1, count) for name in ("starts", "ends")),
        abscissa=read_scale(fields["scale"]),
    )


def _write_pieces(rule: EvenPieces) -> Document:
    return {
        "scale": write_scale(rule.abscissa),
        "start": rule.knots.start,
        "stop": rule.knots.stop,
        "periodic": rule.knots.periodic,
        "polynomials": rule.polynomials,
    }


def _read_pieces(fields: Document, count: int) -> EvenPieces:
    polynomials = numbers(fields, "polynomials", None, None, count)
    start, stop, (intervals, terms, _) = fields["start"], fields["stop"], polynomials.shape
    positive((stop - start) * intervals * terms, "the extent of the pieces")
    knots = Knots(start, stop, intervals, terms - 1, 0, bool(fields["periodic"]), np.empty(0))
    return EvenPieces(knots, polynomials, abscissa=read_scale(fields["scale"]))


def _write_values(rule: EvenValues) -> Document:
    return {"values": rule.values, "before": rule.before, "after": rule.after} | (
        {"breaks": rule.breaks} if len(rule.breaks) else {}
    )


def _read_values(fields: Document, count: int) -> EvenValues:
    arrays = [numbers(fields, name, None, count) for name in ("values", "before", "after")]
    positive(min(map(len, arrays)), "the number of values")
    breaks = numbers(fields, "breaks", None, 2) if "breaks" in fields else NO_BREAKS
    positive(np.diff(breaks.ravel(), prepend=-1)[::2].min(initial=1), "the length of a piece")
    return EvenValues(arrays[0], arrays[1], arrays[2], breaks)


def _origin(values: Any) -> int:
    """The step at which a seasonal curve holds its states."""
    return (len(values) - 1) // RUN * RUN


def _write_seasonal(rule: SeasonalCurve) -> Document:
    return {
        "scale": write_scale(rule.abscissa),
        "first": rule.first,
        "step": rule.step,
        "jitter": rule.jitter,
        "values": rule.values,
        "line": rule.line,
        "motions": rule.motions,
        "states": rule.states,
        "origin": _origin(rule.values),
        "growth": rule.growth,
    }


def _read_seasonal(fields: Document, count: int) -> SeasonalCurve:
    values, motions = numbers(fields, "values", None, count), numbers(fields, "motions", 2, None)
    positive(min(len(values) - 2, motions.shape[1]), "the number of values or states")
    moves = transitions(motions, np.array([_origin(values) - float(fields["origin"])]))[:, :, 0]
    return SeasonalCurve(
        first=float(fields["first"]),
        step=positive(fields["step"], "step"),
        jitter=float(fields["jitter"]),
        motions=motions,
        values=values,
        line=numbers(fields, "line", 2, count),
        states=np.einsum(
            "ijp,pjc->pic", moves, numbers(fields, "states", moves.shape[2], 2, count)
        ),
        growth=numbers(fields, "growth", count),
        abscissa=read_scale(fields["scale"]),
    )


_KINDS: dict[str, tuple[type, Callable[[Any], Document], Callable[[Document, int], Any]]] = {
    "linear": (Linear, _write_linear, _read_linear),
    "terms": (Terms, write_terms, read_terms),
    "spline": (NaturalSpline, _write_spline, _read_spline),
    "pieces": (EvenPieces, _write_pieces, _read_pieces),
    "values": (EvenValues, _write_values, _read_values),
    "seasonal": (SeasonalCurve, _write_seasonal, _read_seasonal),
}


def write_rule(rule: Any) -> Document | None:
    """None stands for a fit that cannot predict."""
    if rule is None:
        return None
    [(kind, write)] = [(name, own[1]) for name, own in _KINDS.items() if type(rule) is own[0]]
    return {"kind": kind, **write(rule)}


def read_rule(fields: Document | None, n_targets: int) -> Any:
    return None if fields is None else _KINDS[fields["kind"]][2](fields, n_targets)
