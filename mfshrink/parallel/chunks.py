"""Reading a dask array as parts: runs of whole rows, each of which one task can load."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any
from uuid import uuid4

import dask
import numpy as np
import scipy.sparse as sp
from dask.core import get_dependencies, toposort

from mfshrink._checks import real_array
from mfshrink._types import Array
from mfshrink.operators.stored import as_stored
from mfshrink.parallel.calls import itself

Graph = dict[Any, Any]

# Small chunks are joined up to this size, but never into fewer than _MIN_PARTS.
_PART_BYTES, _MIN_PARTS = 2**25, 16
_DENSE_BAND_BYTES, _MAX_SPARSE_BAND_BYTES = 2**27, 2**29


def _read(chunk: Any, name: str) -> Any:
    array = chunk.tocsr() if hasattr(chunk, "tocsr") else real_array(chunk, name)
    if array.ndim != 2:
        raise ValueError(f"each chunk of {name} must have 2 axes, not shape {array.shape}")
    # As float64 first, or repeated small integers could overflow.
    return as_stored(chunk if sp.issparse(chunk) else array, name).array if array.size else array


@dataclass(frozen=True)
class Band:
    """The chunks side by side in some rows, and the tasks that only they need.

    `inputs` are the keys of the tasks that they share with other bands. Sizes may be NaN.
    """

    name: str
    tasks: Graph
    inputs: list[Any]
    keys: list[Any]
    shape: tuple[Any, Any]

    def load(self, *values: Any) -> Any:
        given = {key: (partial(itself, v),) for key, v in zip(self.inputs, values, strict=True)}
        chunks = [_read(chunk, self.name) for chunk in dask.core.get(self.tasks | given, self.keys)]
        if len(chunks) == 1:
            array = chunks[0]
        elif any(map(sp.issparse, chunks)):
            array = sp.hstack([sp.csr_array(chunk) for chunk in chunks], "csr")
        else:
            array = np.hstack(chunks)
        pairs = zip(self.shape, array.shape, strict=True)
        if any(declared != found and not np.isnan(declared) for declared, found in pairs):
            raise ValueError(
                f"a chunk of {self.name} has shape {array.shape}, but its dask array "
                f"declares {self.shape}"
            )
        return array


@dataclass(frozen=True)
class Size:
    """What a band holds. `nnz` is None if it is dense."""

    rows: int
    columns: int
    nnz: int | None

    @property
    def nbytes(self) -> int:
        """In memory, with the copy of the indices that the kernels read."""
        return 8 * self.rows * self.columns if self.nnz is None else 16 * (self.nnz + self.rows)


def _measure(band: Band, *values: Any) -> Size:
    array = band.load(*values)
    return Size(array.shape[0], array.shape[1], array.nnz if sp.issparse(array) else None)


@dataclass(frozen=True)
class Loaded:
    """A part in memory. It tells dask its size, so that dask can place and spill it."""

    matrix: Any
    part_bytes: int
    first_row: int

    def __sizeof__(self) -> int:
        return self.part_bytes


@dataclass(frozen=True)
class Part:
    """Consecutive bands, less `shifts` from each column, and with 0 for NaN in `blanked` rows."""

    bands: list[Band]
    rows: slice
    nbytes: int
    is_sparse: bool
    shifts: Array | None = None
    blanked: Array | None = None

    @property
    def inputs(self) -> list[Any]:
        return [key for band in self.bands for key in band.inputs]

    def load(self, *values: Any) -> Loaded:
        given = iter(values)
        arrays = [band.load(*islice(given, len(band.inputs))) for band in self.bands]
        if self.is_sparse:
            arrays = [sp.csr_array(array) for array in arrays]
            array = arrays[0] if len(arrays) == 1 else sp.vstack(arrays, "csr")
        else:
            arrays = [array.toarray() if sp.issparse(array) else array for array in arrays]
            array = np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.vstack(arrays))
        matrix = as_stored(array)
        if self.blanked is not None:
            matrix = matrix.without_missing(self.blanked)[0]
        if self.shifts is not None:
            matrix = matrix.shifted(self.shifts)
        return Loaded(matrix, self.nbytes, self.rows.start)

    def shifted(self, shifts: Array) -> "Part":
        filled = 16 * (self.rows.stop - self.rows.start) * np.count_nonzero(shifts) * self.is_sparse
        total = shifts if self.shifts is None else self.shifts + shifts
        return replace(self, shifts=total, nbytes=self.nbytes + int(filled))


@dataclass(frozen=True)
class Chunks:
    """A matrix as parts, and the `shared` tasks that their inputs come from."""

    parts: list[Part]
    shared: Graph
    shape: tuple[int, int]
    nnz: int | None


def _bands(X: Any, name: str) -> tuple[list[Band], Graph]:
    """Split the array's graph into what each band alone needs, and the rest."""
    keys = X.__dask_keys__()
    whole = X.__dask_graph__()
    # The futures of a persisted array drop out of the optimised graph.
    futures = {task.key: task for task in whole.values() if hasattr(task, "client")}
    graph = dict(X.__dask_optimize__(whole, keys)) | futures
    needs = {key: set() if key in futures else get_dependencies(graph, key) for key in graph}
    users: dict[Any, set[int]] = defaultdict(set)
    for index, row in enumerate(keys):
        for key in row:
            users[key].add(index)
    tasks: list[Graph] = [{} for _ in keys]
    shared: Graph = {}
    for key in reversed(toposort(graph, dependencies=needs)):
        if not users[key]:
            continue
        is_own = len(users[key]) == 1 and -1 not in users[key] and key not in futures
        (tasks[min(users[key])] if is_own else shared)[key] = graph[key]
        for needed in needs[key]:
            users[needed] |= users[key] if is_own else {-1}
    bands = []
    for own, row, height in zip(tasks, keys, X.chunks[0], strict=True):
        inputs = [key for key in set(row).union(*(needs[key] for key in own)) if key not in own]
        bands.append(Band(name, own, inputs, row, (height, X.shape[1])))
    return bands, shared


def _sizes(bands: list[Band], shared: Graph, run: Callable[[Graph, list[Any]], Any]) -> list[Size]:
    name = f"mfshrink-measure-{uuid4().hex}"
    graph = {(name, i): (partial(_measure, band), *band.inputs) for i, band in enumerate(bands)}
    return list(run(shared | graph, list(graph)))


def _joined(bands: list[Band], sizes: list[Size], is_sparse: bool) -> list[Part]:
    most = min(_PART_BYTES, sum(size.nbytes for size in sizes) / _MIN_PARTS)
    parts: list[Part] = []
    start = 0
    for band, size in zip(bands, sizes, strict=True):
        if not size.rows:
            continue
        part = Part([band], slice(start, start + size.rows), size.nbytes, is_sparse)
        start += size.rows
        if parts and parts[-1].nbytes + size.nbytes <= most:
            last = parts.pop()
            rows = slice(last.rows.start, start)
            part = Part([*last.bands, band], rows, last.nbytes + size.nbytes, is_sparse)
        parts.append(part)
    return parts


def read_chunks(X: Any, name: str, run: Callable[[Graph, list[Any]], Any]) -> Chunks:
    """Check a dask array and divide it into parts. ``run(graph, keys)`` computes tasks."""
    if X.ndim != 2:
        hint = f": for one predictor, pass {name}[:, None]" if X.ndim == 1 else ""
        raise ValueError(f"{name} must have 2 axes, not shape {X.shape}{hint}")
    if 0 in X.shape:
        raise ValueError(f"{name} is empty: its shape is {X.shape}")
    # An array's `meta` often says dense when its chunks are not, so look at one.
    [first] = _sizes(*_bands(X.blocks[:1, :1], name), run)
    is_known = not np.isnan(X.shape).any()
    if X.numblocks[1] > 1:
        X = _with_short_bands(X, name, first, is_known)
    bands, shared = _bands(X, name)
    if is_known and first.nnz is None and first.rows:
        sizes = [Size(*band.shape, None) for band in bands]
    else:
        sizes = _sizes(bands, shared, run)
    widths = sorted({size.columns for size in sizes})
    if len(widths) > 1:
        raise ValueError(f"the chunks of {name} differ in width: {widths[0]} and {widths[-1]}")
    shape = sum(size.rows for size in sizes), widths[0]
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {shape}")
    is_sparse = any(size.nnz is not None for size in sizes)
    entries = (size.rows * size.columns if size.nnz is None else size.nnz for size in sizes)
    return Chunks(
        _joined(bands, sizes, is_sparse), shared, shape, sum(entries) if is_sparse else None
    )


def _with_short_bands(X: Any, name: str, first: Size, is_known: bool) -> Any:
    """An array that is split by column, with chunks of few enough rows to join side by side."""
    if first.nnz is None and is_known:
        rows = max(1, _DENSE_BAND_BYTES // (8 * X.shape[1]))
        return X if max(X.chunks[0]) <= rows else X.rechunk({0: rows}, method="tasks")
    if first.nbytes * X.numblocks[1] > _MAX_SPARSE_BAND_BYTES:
        raise ValueError(
            f"{name} is split by column into chunks that are too large to join side by side: "
            "give it chunks of whole rows"
        )
    return X
