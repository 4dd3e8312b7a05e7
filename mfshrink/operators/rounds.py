"""Rounds of tasks over the parts of a matrix, on a cluster or on local threads.

Parts stay in memory as far as they fit. The others are loaded by the task that needs them, and
dropped when it ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
import numpy as np
from dask.optimization import cull
from dask.sizeof import sizeof

from mfshrink._cluster import call_on, client_for, is_open, itself, on_one_thread, sending_data
from mfshrink._threads import thread_count
from mfshrink._types import Array
from mfshrink.operators.chunks import Chunks, Graph, Part

_FAN_IN = 4
_LOCAL_BYTES = 2**28
# Dask starts to spill when a worker's process reaches 70% of its limit.
_WORKER_SHARE, _PROCESS_BYTES, _COPIES_WHILE_LOADING = 0.6, 2**28, 3
# Arguments this small ride inside every task, which is quicker than fetching them from a peer.
_INLINE_BYTES = 2**21
_KEPT_VECTORS = 2


def compute(client: Any, graph: Graph, keys: list[Any], homes: Graph | None = None) -> list[Any]:
    """The values of some keys. `homes` maps keys to the workers that should run them."""
    results = _start(client, graph, keys, homes)
    if client is None:
        return results
    try:
        return client.gather(results)
    finally:
        _release(results)


def _start(client: Any, graph: Graph, keys: list[Any], homes: Graph | None) -> list[Any]:
    """Futures of the keys; without a client, their values."""
    graph = cull(graph, keys)[0]
    if client is None:
        return list(dask.threaded.get(graph, keys, num_workers=thread_count()))
    workers = defaultdict(list, homes or {}).__getitem__
    with sending_data(), dask.annotate(workers=workers, allow_other_workers=True):
        return client.get(graph, keys, sync=False)


def _release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()


def _added(*terms: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(reduce(add, column) for column in zip(*terms, strict=True))


def _on_part(function: Callable[..., Any], loaded: Any, common: tuple[Any, ...], *rows: Any) -> Any:
    return on_one_thread(function, loaded, *common, *rows)


def _constant(value: Any) -> tuple[Any]:
    """A task that dask does not search for keys."""
    return (partial(itself, value),)


@dataclass
class _Placement:
    """Where the parts live on one set of workers, and the futures (or values) held there."""

    client: Any
    workers: dict[str, int]
    homes: list[list[str]]
    parts: dict[int, Any] = field(default_factory=dict)
    vectors: list[tuple[Array, list[Any]]] = field(default_factory=list)

    def release(self) -> None:
        if self.client is not None:
            _release(self.parts.values())
            _release(future for _, futures in self.vectors for future in futures)


def _divide(parts: list[Part], client: Any, workers: dict[str, int]) -> tuple[list[Any], list[int]]:
    """Each part's worker, in runs of equal bytes per thread, and the parts that fit in memory."""
    sizes = np.array([part.nbytes for part in parts], np.float64)
    if client is None:
        return [[]] * len(parts), np.flatnonzero(np.cumsum(sizes) <= _LOCAL_BYTES).tolist()
    if not workers:
        return [[]] * len(parts), []
    addresses = sorted(workers)
    threads = np.cumsum([workers[address] for address in addresses])
    owners = np.searchsorted(threads / threads[-1], (np.cumsum(sizes) - sizes / 2) / sizes.sum())
    limits = {
        address: info["memory_limit"] or np.inf
        for address, info in client.scheduler_info()["workers"].items()
    }
    resident: list[int] = []
    for owner, address in enumerate(addresses):
        own = np.flatnonzero(owners == owner)
        limit = limits.get(address, min(limits.values(), default=0))
        loading = _COPIES_WHILE_LOADING * workers[address] * sizes.max()
        resident += own[
            np.cumsum(sizes[own]) <= _WORKER_SHARE * limit - _PROCESS_BYTES - loading
        ].tolist()
    return [[addresses[owner]] for owner in owners], resident


class Rounds:
    """Runs ``function(loaded part, *common)`` on every part.

    It uses the client of the call in progress, or else the last one it was given, or else the
    one that dask would use for `array`. Unless `keep`, no part stays in memory.
    """

    def __init__(self, array: Any, chunks: Chunks, keep: bool = True) -> None:
        self.array, self.chunks, self.keep = array, chunks, keep
        self._given: Any = None
        self._placement: _Placement | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": None, "_placement": None}

    def use(self, client: Any) -> None:
        """Run on this client from now on, for as long as it is open."""
        self._given = client

    def each(
        self, function: Callable[..., Any], *common: Any, only: Iterable[int] | None = None
    ) -> list[Any]:
        """The result of each part, or of `only` some."""
        with self._placed() as placement:
            graph, homes = self._graph(placement, function, common, [], only)
            return compute(placement.client, graph, list(homes), homes)

    def total(
        self,
        function: Callable[..., tuple[Any, ...]],
        *common: Any,
        by_row: Sequence[Array] = (),
        kept: Sequence[Array | None] = (),
    ) -> tuple[Any, ...]:
        """The sums of the parts' results, over a tree that no number of workers changes.

        The function also gets its rows of the arrays in `by_row` and then in `kept`. The latter
        stay on the workers for later rounds.
        """
        with self._placed() as placement:
            columns = [*map(self._by_part, by_row), *(self._kept(placement, v) for v in kept)]
            graph, homes = self._graph(placement, function, common, columns, None)
            level, name = list(homes), f"mfshrink-sum-{uuid4().hex}"
            while len(level) > _FAN_IN:
                groups = [level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN)]
                level = [(name, len(graph) + index) for index in range(len(groups))]
                for key, group in zip(level, groups, strict=True):
                    graph[key], homes[key] = (_added, *group), homes[group[len(group) // 2]]
            return _added(*compute(placement.client, graph, level, homes))

    def _graph(
        self,
        placement: _Placement,
        function: Callable[..., Any],
        common: tuple[Any, ...],
        columns: list[list[Any]],
        only: Iterable[int] | None,
    ) -> tuple[Graph, Graph]:
        """The round's tasks, and the worker for each part's, in order."""
        parts, token = self.chunks.parts, uuid4().hex
        graph, homes = dict(self.chunks.shared), {}
        arguments: Any = _constant(common)
        if len(parts) * sizeof(common) > _INLINE_BYTES:
            key = f"mfshrink-block-{token}"
            graph[key], arguments = arguments, key
        name = f"mfshrink-{function.__name__.strip('_')}-{token}"
        for index in range(len(parts)) if only is None else only:
            part, rows = parts[index], (column[index] for column in columns)
            loaded = placement.parts.get(index) or (part.load, *part.inputs)
            graph[name, index] = (partial(_on_part, function), loaded, arguments, *rows)
            homes[name, index] = placement.homes[index]
        return graph, homes

    def _by_part(self, array: Array | None) -> list[Any]:
        return [_constant(None if array is None else array[p.rows]) for p in self.chunks.parts]

    def _kept(self, placement: _Placement, array: Array | None) -> list[Any]:
        tasks = self._by_part(array)
        if array is None or placement.client is None:
            return tasks
        for vector, futures in placement.vectors:
            if vector is array:
                return futures
        futures = self._hold(placement, "weights", dict(enumerate(tasks)))
        # Older ones go with their last reference, since another thread may be using them.
        placement.vectors = [*placement.vectors, (array, futures)][-_KEPT_VECTORS:]
        return futures

    def _hold(self, placement: _Placement, label: str, tasks: dict[int, Any]) -> list[Any]:
        name = f"mfshrink-{label}-{uuid4().hex}"
        graph = {(name, index): task for index, task in tasks.items()}
        homes = {key: placement.homes[key[1]] for key in graph}
        return _start(placement.client, self.chunks.shared | graph, list(graph), homes)

    @contextmanager
    def _placed(self) -> Iterator[_Placement]:
        """The placement on the present workers. When they change, the parts are dealt out again."""
        with call_on(None) as call:
            call.once(self, self._freed_if_interrupted)
            if call.client is not None:
                self.use(call.client)
            client = self._given if is_open(self._given) else client_for(self.array)
            workers = {} if client is None else client.nthreads()
            placement = self._placement
            if placement is None or placement.client is not client or placement.workers != workers:
                self._placement = placement = None  # free the old parts before loading new ones
                self._placement = placement = self._place(client, workers)
            try:
                yield placement
            except Exception:
                self._free()  # a part that failed to load would stay failed
                raise

    def _place(self, client: Any, workers: dict[str, int]) -> _Placement:
        parts = self.chunks.parts
        homes, resident = _divide(parts, client, workers)
        placement = _Placement(client, workers, homes)
        if self.keep and resident:
            loads = {i: (on_one_thread, parts[i].load, *parts[i].inputs) for i in resident}
            placement.parts = dict(zip(resident, self._hold(placement, "part", loads), strict=True))
        return placement

    def _free(self) -> None:
        placement, self._placement = self._placement, None
        if placement is not None:
            placement.release()

    @contextmanager
    def _freed_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._free()
            raise
