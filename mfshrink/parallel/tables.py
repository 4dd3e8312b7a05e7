"""A dask frame, or an array of columns, as partitions of whole rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from mfshrink.parallel.calls import call_on, dask_array_in, on_one_thread


def partitions(table: Any) -> list[Any]:
    """Each partition, lazily."""
    if (array := dask_array_in(table)) is None:
        return table.to_delayed()
    return list(array.rechunk({1: -1}).to_delayed().ravel())


def first_rows(table: Any) -> Any:
    """Rows that show the kind of each column, without reading any."""
    array = dask_array_in(table)
    return table._meta_nonempty if array is None else np.ones((1, *array.shape[1:]), array.dtype)


def over_partitions(function: Callable[[Any], Any], parts: list[Any]) -> tuple[Any, ...]:
    """``function(partition)`` for each, from one run."""
    task = dask.delayed(partial(on_one_thread, function))
    with call_on(None) as call:
        return dask.compute(*map(task, parts), scheduler=call.client)


def stacked(rows: Callable[[Any], Any], parts: list[Any], lengths: list[int], width: int) -> Any:
    """A dask array with the chunk ``rows(partition)`` for each partition that is not empty."""
    task, pairs = dask.delayed(partial(on_one_thread, rows)), zip(parts, lengths, strict=True)
    return da.concatenate([da.from_delayed(task(p), (n, width), float) for p, n in pairs if n])
