"""Running a recursion over many columns: uncompiled while that is quicker, then on all cores."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._threads import map_ranges
from mfshrink._types import Array

LANES = 8
# A kernel is compiled once running it uncompiled would have taken about as long, in seconds.
PATIENCE = 1.0
# Uncompiled, an operation takes this many seconds on a float, and ten times more on an array.
_OPERATION = 1.5e-7
_ARRAY_COST = 10


class Sweep:
    """A kernel ``function(*columns, *shared, memory, lanes)`` written with `lanes` numbers."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._spent = 0.0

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
        width = LANES if count > 1 and dtype.kind == "f" and cells * LANES < 2**25 else 1
        key = (width, dtype, *[len(arg) for arg in shared if isinstance(arg, tuple)])
        if key not in self._compiled:
            together = count > _ARRAY_COST and dtype.kind == "f"
            cost = _ARRAY_COST + count / 50 if together else count
            if self._spent + operations * _OPERATION * cost < PATIENCE:
                start = time.perf_counter()
                with np.errstate(all="ignore"):
                    lanes = (0,) * (count if together else 1)
                    self._function(*columns, *shared, np.empty((cells, 0)), lanes)
                self._spent += time.perf_counter() - start
                return
            from mfshrink._kernels.series.lowering import compile_for

            example = (*columns, *shared, np.empty((1, 1), dtype), (0,) * width)
            self._compiled[key] = compile_for(self._function, example)
        compiled = self._compiled[key]

        def run(first: int, last: int) -> None:
            piece = [array[:, first * width : last * width] for array in columns]
            compiled(*piece, *shared, aligned_empty((cells, width), dtype), (0,) * width)

        groups = -(-count // width)
        map_ranges(run, groups, operations * groups)
