"""The terms of an `Additive` model.

A term's name is its columns joined by ``":"``, with any `by` column last, unless `name` gives one.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from mfshrink._checks import check_integer

__all__ = ["Term", "block", "factor", "linear", "smooth", "tensor"]

MAX_KNOTS = 2000  # the eigenvectors of the penalty along one axis take a few seconds


@dataclass(frozen=True, eq=False)
class Term:
    """A request for a term. Knots, periods and bounds have an entry for each column."""

    kind: str
    name: str
    columns: tuple[Hashable, ...] = ()
    by: Hashable | None = None
    n_knots: tuple[int | None, ...] = ()
    periodic: tuple[bool, ...] = ()
    bounds: tuple[Any, ...] = field(default=(), repr=False)
    X: Any = field(default=None, repr=False)
    penalty: Any = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"terms.{self.kind}({self.name!r})"


def _term(kind: str, columns: tuple[Any, ...], by: Any, name: str | None, **options: Any) -> Term:
    named = columns if by is None else (*columns, by)
    if not columns:
        raise ValueError(f"{kind} needs the name of a column")
    if not all(isinstance(column, Hashable) for column in named):
        raise TypeError(
            f"{kind} takes the names of columns, one to an argument, and not their data"
        )
    if len(set(named)) < len(named):
        raise ValueError(f"{kind} names a column twice: {named}")
    return Term(kind, ":".join(map(str, named)) if name is None else name, columns, by, **options)


def _knots(count: Any) -> int | None:
    return None if count is None else check_integer(count, "n_knots", 4, MAX_KNOTS)


def factor(*columns: Hashable, by: Hashable | None = None, name: str | None = None) -> Term:
    """A random effect for each level of a column, or for each combination of several.

    The penalty is the identity, so the effects have variance ``noise_var / lam``. With `by`, each
    level has a slope on that numeric column in place of an intercept. A missing level is a level.
    """
    return _term("factor", columns, by, name)


def smooth(
    column: Hashable,
    *,
    n_knots: int | None = None,
    periodic: bool = False,
    bounds: Any = None,
    by: Hashable | None = None,
    name: str | None = None,
) -> Term:
    """A curve: cubic B-splines on even knots with second differences, as in `PSpline`.

    Parameters
    ----------
    column
        Of numbers, dates or durations.
    n_knots
        Counting both bounds. The default grows with the rows, from 10 to 40 at 10,000 rows.
    periodic
        Join the two bounds smoothly; values beyond them wrap round.
    bounds
        The first and last knot: by default, the least and greatest value.
    by
        A column of text or categories gives a curve for each level, all with one lam. A numeric
        column is multiplied by the curve, which is then its varying coefficient.
    """
    options = {"n_knots": (_knots(n_knots),), "periodic": (bool(periodic),), "bounds": (bounds,)}
    return _term("smooth", (column,), by, name, **options)


def tensor(
    *columns: Hashable,
    n_knots: Any = None,
    periodic: Any = False,
    bounds: Any = None,
    name: str | None = None,
) -> Term:
    """A surface over two or three columns: products of their B-splines, with a lam for each axis.

    It leaves out whatever a `smooth` or a smaller tensor of the same columns holds, and so beside
    smooths of them all it is their interaction alone. `n_knots` and `periodic` are as in `smooth`,
    for all the columns or for each; `bounds` has a pair, or None, for each. The default is 10 knots
    along each of two columns, and 6 along each of three.
    """
    if (count := len(columns)) not in (2, 3):
        raise ValueError(f"tensor takes 2 or 3 columns, not {count}")

    def each(value: Any, what: str) -> tuple[Any, ...]:
        values = tuple(value) if hasattr(value, "__len__") else (value,) * count
        if len(values) != count:
            raise ValueError(f"{what} must have an entry for each of {count} columns, not {value}")
        return values

    return _term(
        "tensor",
        columns,
        None,
        name,
        n_knots=tuple(map(_knots, each(n_knots, "n_knots"))),
        periodic=tuple(map(bool, each(periodic, "periodic"))),
        bounds=each(bounds, "bounds"),
    )


def linear(*columns: Hashable, name: str | None = None) -> Term:
    """Unpenalised columns. Text and categories get a contrast of each level with the first.

    A column that the intercept and earlier ones already span gets coefficient 0.
    """
    return _term("linear", columns, None, name)


def block(X: Any, *, name: str, penalty: Any = None) -> Term:
    """Any matrix or operator that `Ridge` takes, with a row for each of the table's.

    `penalty` is as in `Ridge`, such as a graph Laplacian. To predict, pass a mapping that holds
    the new rows of X under this `name`, beside the other columns.
    """
    return Term("block", name, X=X, penalty=penalty)
