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
    """A request for a term. The options of a spline have an entry for each column."""

    kind: str
    name: str
    columns: tuple[Hashable, ...] = ()
    by: Hashable | None = None
    n_knots: tuple[int | None, ...] = ()
    periodic: tuple[bool, ...] = ()
    bounds: tuple[Any, ...] = field(default=(), repr=False)
    even: tuple[bool, ...] = ()
    X: Any = field(default=None, repr=False)
    penalty: Any = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"terms.{self.kind}({self.name!r})"


def _term(kind: str, columns: tuple[Any, ...], by: Any, name: str | None, *options: Any) -> Term:
    named = columns if by is None else (*columns, by)
    if not columns:
        raise ValueError(f"{kind} needs the name of a column")
    if not all(isinstance(column, Hashable) for column in named):
        raise TypeError(
            f"{kind} takes the names of columns, one to an argument, and not their data"
        )
    if len(set(named)) < len(named):
        raise ValueError(f"{kind} names a column twice: {named}")
    return Term(kind, ":".join(map(str, named)) if name is None else name, columns, by, *options)


def _axis(n_knots: Any, periodic: Any, bounds: Any, even: Any) -> tuple[Any, ...]:
    """The options of a spline along one column, checked."""
    if periodic and even is not None and not even:
        raise ValueError("a periodic spline has even knots: leave out even=False")
    is_even = bool(periodic) or (n_knots is not None if even is None else bool(even))
    count = None if n_knots is None else check_integer(n_knots, "n_knots", 4, MAX_KNOTS)
    return count, bool(periodic), bounds, is_even


def _spline(kind: str, columns: tuple[Any, ...], by: Any, name: str | None, *options: Any) -> Term:
    by_option = zip(*map(_axis, *options), strict=True)
    return _term(kind, columns, by, name, *by_option)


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
    even: bool | None = None,
    by: Hashable | None = None,
    name: str | None = None,
) -> Term:
    """A curve: cubic B-splines with second differences, as in `PSpline`.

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
    even
        Whether the knots must be even, as by default they are if `n_knots` is given. Otherwise
        they lie closer wherever a skewed column, such as incomes, is crowded.
    by
        A column of text or categories gives a curve for each level, all with one lam. A numeric
        column is multiplied by the curve, which is then its varying coefficient.
    """
    return _spline("smooth", (column,), by, name, [n_knots], [periodic], [bounds], [even])


def tensor(
    *columns: Hashable,
    n_knots: Any = None,
    periodic: Any = False,
    bounds: Any = None,
    even: Any = None,
    name: str | None = None,
) -> Term:
    """A surface over two or three columns: products of their B-splines, with a lam for each axis.

    It leaves out whatever a `smooth` or a smaller tensor of the same columns holds, and so beside
    smooths of them all it is their interaction alone. `n_knots`, `periodic` and `even` are as in
    `smooth`, for all the columns or for each; `bounds` has a pair, or None, for each. The default
    is 10 knots along each of two columns, and 6 along each of three.
    """
    if (count := len(columns)) not in (2, 3):
        raise ValueError(f"tensor takes 2 or 3 columns, not {count}")

    def each(value: Any, what: str) -> tuple[Any, ...]:
        values = tuple(value) if hasattr(value, "__len__") else (value,) * count
        if len(values) != count:
            raise ValueError(f"{what} must have an entry for each of {count} columns, not {value}")
        return values

    options = {"n_knots": n_knots, "periodic": periodic, "bounds": bounds, "even": even}
    return _spline("tensor", columns, None, name, *map(each, options.values(), options))


def linear(*columns: Hashable, name: str | None = None) -> Term:
    """Unpenalised columns. Text and categories get a contrast of each level with the first.

    A column that the intercept and earlier ones already span gets coefficient 0, with a standard
    error of NaN.
    """
    return _term("linear", columns, None, name)


def block(X: Any, *, name: str, penalty: Any = None) -> Term:
    """Any matrix or operator that `Ridge` takes, with a row for each of the table's.

    `penalty` is as in `Ridge`, such as a graph Laplacian. To predict, pass a mapping that holds
    the new rows of X under this `name`, beside the other columns.
    """
    return Term("block", name, X=X, penalty=penalty)
