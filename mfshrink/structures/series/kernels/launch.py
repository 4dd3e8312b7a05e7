"""Running a recursion over many columns: interpreted while the job is small, then on all cores.

The choice counts operations and reads no clock. Both ways give the same bits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

LANES = 8
# A kernel is compiled once this many operations would have been interpreted: about a second's work,
# which is what compiling takes.
PATIENCE = 1.4e7
# So it is for one job that would take this share of them, since more usually follow.
_LARGE_SHARE = 0.25
# And on a series longer than this, a third call is taken for the start of a loop.
_SHORT, _TRIAL_CALLS = 500, 2
# Interpreted, an operation on an array of lanes costs as much as this many on a float.
_ARRAY_COST = 10
# Past this many numbers of working memory, the lanes would cost more than they save.
_MOST_CELLS = 2**25


class _Variant:
    """A kernel for one kind of number and one order."""

    code: Any = None
    interpreted = 0.0  # operations so far
    long_calls = 0


class Sweep:
    """A kernel ``function(*columns, *shared, memory, lanes)`` written with `lanes` numbers.

    `effort` is how many times longer than usual it takes to compile.
    """

    def __init__(self, function: Callable[..., None], effort: float = 1.0) -> None:
        self._function, self._effort = function, effort
        self._variants: dict[tuple[Any, ...], _Variant] = defaultdict(_Variant)

    def __call__(
        self, columns: Sequence[Array], shared: Sequence[Any], *, cells: int, operations: float
    ) -> None:
        """Run the kernel.

        Parameters
        ----------
        columns
            Inputs and outputs with one column per problem; the third holds lam.
        shared
            The arguments that all problems share.
        cells, operations
            The numbers of working memory, and roughly the operations, that one problem needs.
        """
        count, dtype = columns[2].shape[1], columns[2].dtype
        real = dtype.kind == "f"
        width = LANES if count > 1 and real and cells * LANES < _MOST_CELLS else 1
        variant = self._variants[width, real, *[len(a) for a in shared if isinstance(a, tuple)]]
        if variant.code is None:
            together = count > _ARRAY_COST and real
            cost = operations * (_ARRAY_COST + count / 50 if together else count)
            variant.long_calls += len(columns[0]) > _SHORT
            patience = PATIENCE * self._effort
            affordable = cost < min(_LARGE_SHARE * patience, patience - variant.interpreted)
            if affordable and variant.long_calls <= _TRIAL_CALLS:
                with np.errstate(all="ignore"):
                    lanes = (0,) * (count if together else 1)
                    self._function(*columns, *shared, np.empty((cells, 0)), lanes)
                variant.interpreted += cost
                return
            from mfshrink.structures.series.kernels.lowering import compile_for

            example = (*columns, *shared, np.empty((1, 1), dtype), (0,) * width)
            variant.code = compile_for(self._function, example)
        if count == 1:
            variant.code(*columns, *shared, np.empty((cells, 1), dtype), (0,))
            return

        def run(first: int, last: int) -> None:
            piece = [array[:, first * width : last * width] for array in columns]
            variant.code(*piece, *shared, aligned_empty((cells, width), dtype), (0,) * width)

        groups = -(-count // width)
        map_ranges(run, groups, operations * groups)
