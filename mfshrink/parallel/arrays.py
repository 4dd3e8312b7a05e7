"""Running a function over the chunks of a dask array of many series."""

from collections.abc import Callable, Iterable
from typing import Any

import dask
import dask.array as da
import numpy as np

from mfshrink.parallel.calls import dask_array_in, on_one_thread


def _in_chunk(function: Callable[..., Any], *arrays: Any, block_info: Any) -> Any:
    try:
        return on_one_thread(function, *arrays)
    except ValueError as error:
        corner = tuple(start for start, _ in block_info[1]["array-location"])
        raise ValueError(f"{error} (within the chunk of y that starts at {corner})") from error


def per_chunk(function: Callable[..., Any], y: Any, *others: Any) -> Any:
    """A dask array like y, each of whose chunks is the object that `function` returns."""
    return da.map_blocks(
        _in_chunk, function, y, *others, chunks=y.chunks, meta=np.empty((0,) * y.ndim, object)
    )


def whole_series(y: Any, axes: tuple[int, ...]) -> Any:
    """y with no chunk empty, and none that splits a smoothed axis."""
    if np.isnan(y.shape).any():
        raise ValueError("y has chunks of unknown size: call y.compute_chunk_sizes() first")
    if y.size == 0:
        raise ValueError(f"y is empty: its shape is {y.shape}")
    if any(y.numblocks[axis] > 1 for axis in axes):
        return y.rechunk({axis: -1 if axis in axes else "auto" for axis in range(y.ndim)})
    return y.rechunk([tuple(size for size in sizes if size) for sizes in y.chunks])


def aligned(values: Any, y: Any, chunks: Any, name: str) -> Any:
    array = dask_array_in(values)
    array = da.asarray(np.asarray(values)) if array is None else array
    if array.shape != (shape := tuple(map(sum, chunks))):
        raise ValueError(
            f"{name} must have shape {shape} to match y's {y.shape}, not {array.shape}"
        )
    return array.rechunk(chunks)


def computed(*lazy: Any, client: Any = None) -> tuple[Any, ...]:
    """The values, from one run of their graphs."""
    return dask.compute(*lazy, scheduler=client)


def reduced(
    each: Callable[[Any], Any], join: Callable[[list[Any]], Any], parts: Iterable[Any]
) -> Any:
    """Lazily, `join` of the list of `each` of the parts."""
    return dask.delayed(join)([dask.delayed(each)(part) for part in parts])
