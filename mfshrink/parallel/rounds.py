"""Rounds of tasks over the parts of a matrix, on a cluster or on local threads.

Parts stay in memory as far as they fit. The others are loaded by the task that needs them, and
dropped when it ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import add, iadd
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
import numpy as np
from dask.optimization import cull
from dask.sizeof import sizeof

from mfshrink._arrays import aligned_copy
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.parallel.calls import (
    call_on,
    client_for,
    is_open,
    itself,
    on_one_thread,
    sending_data,
)
from mfshrink.parallel.chunks import Chunks, Graph, Part
from mfshrink.parallel.placement import Layout, on_threads, on_workers
from mfshrink.parallel.threads import thread_count

Sums = tuple[Any, ...]

_FAN_IN = 4  # a power of two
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


def _pairwise(terms: list[Any], value: Callable[[Any], Sums], plus: Any) -> Sums:
    """The sum over a binary tree. Summing aligned runs of 2^k terms first gives the same bits."""
    if len(terms) == 1:
        return value(terms[0])
    half = 1 << (len(terms) - 1).bit_length() - 1
    left, right = (_pairwise(side, value, plus) for side in (terms[:half], terms[half:]))
    return tuple(map(plus, left, right))


def _added(*terms: Sums) -> Sums:
    return _pairwise(list(terms), itself, add)


class _Common:
    """The arguments that every part gets. Blocks arrive as the kernels want them: aligned."""

    def __init__(self, values: Iterable[Any], arriving: bool = False) -> None:
        self.values = tuple(
            aligned_copy(v) if arriving and isinstance(v, np.ndarray) and v.dtype == float else v
            for v in values
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Common, (self.values, True)

    def __sizeof__(self) -> int:
        return sizeof(self.values)


def _on_run(function: Callable[..., Any], summed: bool, common: _Common, jobs: list[Any]) -> Any:
    """A job is a loaded part, or a part and its inputs; and its share of the arrays by row."""

    def result(job: list[Any]) -> Any:
        part, inputs, rows = job
        return function(
            part.load(*inputs) if isinstance(part, Part) else part, *common.values, *rows
        )

    return _pairwise(jobs, result, iadd) if summed else [result(job) for job in jobs]


def _constant(value: Any) -> tuple[Any]:
    """A task that dask does not search for keys."""
    return (partial(itself, value),)


@dataclass
class _Placement:
    """Where the parts live on one set of workers, and the futures (or values) held there."""

    client: Any
    workers: dict[str, int]
    layout: Layout
    parts: dict[int, Any] = field(default_factory=dict)
    vectors: list[tuple[Array, list[Any]]] = field(default_factory=list)

    def release(self) -> None:
        if self.client is not None:
            _release(self.parts.values())
            _release(future for _, futures in self.vectors for future in futures)


class Rounds(DropsCaches):
    """Runs ``function(loaded part, *common)`` on every part.

    It uses the client of the call in progress, or else the last one it was given, or else the
    one that dask would use for `array`. Unless `keep`, no part stays in memory.
    """

    _caches = ("_given", "_placement")
    _given: Any = None
    _placement: _Placement | None = None

    def __init__(self, array: Any, chunks: Chunks, keep: bool = True) -> None:
        self.array, self.chunks, self.keep = array, chunks, keep

    def use(self, client: Any) -> None:
        """Run on this client from now on, for as long as it is open."""
        self._given = client

    def each(
        self, function: Callable[..., Any], *common: Any, only: Iterable[int] | None = None
    ) -> list[Any]:
        """The result of each part, or of `only` some."""
        with self._placed() as placement:
            graph, homes = self._graph(placement, function, common, None, only)
            return list(chain(*compute(placement.client, graph, list(homes), homes)))

    def total(
        self,
        function: Callable[..., Sums],
        *common: Any,
        by_row: Sequence[Array] = (),
        kept: Sequence[Array | None] = (),
    ) -> Sums:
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
            sums = _added(*compute(placement.client, graph, level, homes))
        # Callers overwrite their results, and what a worker sent may be read-only.
        return tuple(total.copy() for total in sums) if len(level) == 1 else sums

    def _graph(
        self,
        placement: _Placement,
        function: Callable[..., Any],
        common: tuple[Any, ...],
        columns: list[list[Any]] | None,
        only: Iterable[int] | None,
    ) -> tuple[Graph, Graph]:
        """The round's tasks, and each one's worker, in order. With `columns`, tasks give sums."""
        parts, layout, token = self.chunks.parts, placement.layout, uuid4().hex
        runs = defaultdict(list)
        for index in range(len(parts)) if only is None else only:
            held, rows = placement.parts.get(index), [column[index] for column in columns or ()]
            source = [parts[index], parts[index].inputs] if held is None else [held, []]
            runs[index - index % layout.run].append([*source, rows])
        graph, homes = dict(self.chunks.shared), {}
        arguments: Any = _Common(common)
        if len(runs) * sizeof(arguments) > _INLINE_BYTES:
            key = f"mfshrink-block-{token}"
            graph[key], arguments = _constant(arguments), key
        name = f"mfshrink-{function.__name__.strip('_')}-{token}"
        task = partial(on_one_thread, _on_run, function, columns is not None)
        for first, jobs in runs.items():
            graph[name, first], homes[name, first] = (task, arguments, jobs), layout.homes[first]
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
        homes = {key: placement.layout.homes[key[1]] for key in graph}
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
        sizes = np.array([part.nbytes for part in parts], np.float64)
        if client is None:
            layout = on_threads(sizes, thread_count())
        else:
            known = client.scheduler_info()["workers"]
            limits = {address: info["memory_limit"] or np.inf for address, info in known.items()}
            layout = on_workers(sizes, workers, limits)
        placement, resident = _Placement(client, workers, layout), layout.resident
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
