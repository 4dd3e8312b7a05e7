"""NumPy's passes over large arrays, on threads, and in pieces that keep temporaries small.

The pieces depend on the arrays alone, so no result here depends on the number of threads. Small
arrays, and those of other libraries, go straight to the function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges, serial_blas, threads_for

_PIECE = 2**16  # entries: it takes far longer to pass over so many than to hand over the GIL
_LARGE = 2 * _PIECE
_NARROW = 64  # columns: in Fortran order, any more are best taken a few at a time


def _is_small(array: Any) -> bool:
    return type(array) is not np.ndarray or array.size < _LARGE


def _rows(array: Any, rows: slice, count: int) -> Any:
    return array[rows] if np.shape(array)[:1] == (count,) else array


def map_rows(function: Callable[..., Any], first: Any, *others: Any, cost: float = 2) -> list[Any]:
    """The function of each group of rows of the arrays, at `cost` operations an entry of the first.

    An argument that is not as long as the first is passed whole.
    """
    if _is_small(first):
        return [function(first, *others)]
    count = len(first)
    step = max(1, _PIECE * count // first.size)

    def part(start: int, stop: int) -> list[Any]:
        groups = (slice(index * step, (index + 1) * step) for index in range(start, stop))
        return [function(*(_rows(a, rows, count) for a in (first, *others))) for rows in groups]

    parts = map_ranges(part, -(-count // step), cost * first.size)
    return [result for results in parts for result in results]


def reduce_rows(
    reduction: np.ufunc, function: Callable[..., Any], first: Any, *others: Any, cost: float = 2
) -> Any:
    """A function that reduces each column of some blocks, where `reduction` joins its results."""
    if _is_small(first):
        return function(first, *others)
    if not (first.flags.fnc and first.ndim == 2 and first.shape[1] > _NARROW):
        return reduction.reduce(map_rows(function, first, *others, cost=cost))

    def of_columns(*some: Array) -> Any:
        pairs = zip(some, (first, *others), strict=True)
        return function(*(part.T if np.ndim(whole) == 2 else whole for part, whole in pairs))

    transposes = (np.transpose(array) for array in (first, *others))
    return np.concatenate(map_rows(of_columns, *transposes, cost=cost), axis=-1)


def elementwise(
    function: Callable[..., Any], first: Any, *others: Any, out: Any = None, cost: float = 2
) -> Any:
    """``function(first, *others)``, entry by entry. The others broadcast to the first's shape."""
    is_ufunc = isinstance(function, np.ufunc)

    def fill(out: Array, *operands: Any) -> None:
        if is_ufunc:
            function(*operands, out=out)
        else:
            out[...] = function(*operands)

    if _is_small(first):
        if out is None:
            return function(first, *others)
        fill(out, first, *others)
        return out
    operands = [a if np.ndim(a) == 0 else np.broadcast_to(a, first.shape) for a in (first, *others)]
    if out is None:
        kind = function(*(_rows(a, slice(0), len(first)) for a in operands)).dtype
        out = np.empty_like(first, kind, "F" if first.flags.fnc else "C")
    arrays = [a.T if out.flags.fnc and np.ndim(a) else a for a in (out, *operands)]
    map_rows(fill, *arrays, cost=cost)
    return out


def copy_into(out: Array, values: Array | float) -> Array:
    """Set ``out[...] = values``, and return `out`."""
    if _is_small(out):
        out[...] = values
    else:
        pair = out, np.broadcast_to(values, out.shape)
        map_rows(
            partial(np.copyto, casting="unsafe"),
            *(array.T if out.flags.fnc else array for array in pair),
            cost=2 if out.flags.fnc == pair[1].flags.fnc else 8,  # a transposition is slow
        )
    return out


def copied(array: Array, dtype: Any = None) -> Array:
    """A C-ordered copy."""
    return copy_into(np.empty(array.shape, dtype or array.dtype), array)


def product(left: Array, right: Array) -> Array:
    """``left @ right`` for matrices, shared out along its longest side, with BLAS on one thread."""
    if type(left) is not np.ndarray or type(right) is not np.ndarray:
        return left @ right
    (rows, inner), columns = left.shape, right.shape[1]
    work = left.size + right.size + rows * columns * (1 + inner / 8)
    if threads_for(work) == 1:
        return left @ right
    with serial_blas:
        if inner > max(rows, columns):
            # Unlike @, dot lets other threads run however short its output.
            first, *others = map_ranges(lambda a, b: np.dot(left[:, a:b], right[a:b]), inner, work)
            return added(first, others)
        out = np.empty((rows, columns))
        if rows >= columns:
            map_ranges(lambda a, b: np.matmul(left[a:b], right, out=out[a:b]), rows, work)
        else:
            map_ranges(lambda a, b: np.matmul(left, right[:, a:b], out=out[:, a:b]), columns, work)
        return out


def added(first: Array, others: Sequence[Array]) -> Array:
    """Add the others to the first, in place."""

    def part(start: int, stop: int) -> None:
        for other in others:
            first[start:stop] += other[start:stop]

    map_ranges(part, len(first), 2 * first.size * len(others))
    return first
