"""Rounds of tasks over the parts of a matrix, on a cluster or on local threads.

Parts stay in memory as far as they fit. The others are loaded by the task that needs them, and
dropped when it ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
import numpy as np
from dask.optimization import cull
from dask.sizeof import sizeof

from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.parallel.calls import (
    call_on,
    client_for,
    is_open,
    on_one_thread,
    reaches_workers,
    sending_data,
)
from mfshrink.parallel.chunks import Chunks, Graph, Loaded
from mfshrink.parallel.columns import ColumnBlock, mask_of
from mfshrink.parallel.placement import Layout, on_threads, on_workers
from mfshrink.parallel.tasks import (
    FAN,
    RELAY,
    Common,
    Step,
    Sums,
    Tasks,
    Worker,
    branches,
    constant,
    summed,
)
from mfshrink.parallel.threads import thread_count

# Arguments this small ride inside every task, which is quicker than fetching them from a peer.
_INLINE_BYTES = 2**21
_SCATTER_SECONDS = 0.2  # the wait for a worker that has paused or left
_KEPT_VECTORS = 2


def compute(client: Any, graph: Graph, keys: list[Any], homes: Graph | None = None) -> list[Any]:
    """The values of some keys. `homes` maps keys to the workers that should run them."""
    results = _start(client, graph, keys, homes)
    if client is None:
        return results
    try:
        return client.gather(results, direct=reaches_workers(client))
    finally:
        _release(results)


def _start(client: Any, graph: Graph, keys: list[Any], homes: Graph | None) -> list[Any]:
    """Futures of the keys; without a client, their values."""
    graph = cull(graph, keys)[0]
    if client is None:
        return list(dask.threaded.get(graph, keys, num_workers=thread_count()))
    workers = defaultdict(list, homes or {}).__getitem__
    # Other workers wait for a relay, so it goes before its own worker's share.
    where = dask.annotate(workers=workers, allow_other_workers=True, priority=_is_relay)
    with sending_data(), where:
        return client.get(graph, keys, sync=False)


def _release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()


def _is_relay(key: Any) -> int:
    return int(isinstance(key, tuple) and str(key[0]).startswith(RELAY))


def _columns(part: Loaded, so_far: Sums | None) -> Sums:
    is_met = np.zeros(part.matrix.shape[1], bool) if so_far is None else so_far[0]
    is_met[part.matrix.csr.indices] = True
    return (is_met,)


@dataclass
class _Placement:
    """Where the parts live on one set of workers, and the futures (or values) held there."""

    client: Any
    workers: dict[str, int]
    layout: Layout
    parts: dict[int, Any] = field(default_factory=dict)
    vectors: list[tuple[Array, list[Any]]] = field(default_factory=list)
    columns: dict[Worker, Array] | None = None  # those that each worker meets, as packed bits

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
        return list(chain(*self._round(Step(function), Common(common), only=only)))

    def total(
        self,
        function: Callable[..., Sums],
        *common: Any,
        by_row: Sequence[Array] = (),
        kept: Sequence[Array | None] = (),
        running: bool = False,
    ) -> Sums:
        """The sums of the parts' results. Their rounding depends on the workers.

        The function also gets its rows of the arrays in `by_row` and then in `kept`. The latter
        stay on the workers for later rounds. A `ColumnBlock`, in either direction, arrives as an
        array. See `Step` for `running`.
        """
        terms = self._round(Step(function, True, running), Common(common), by_row, kept)
        # Callers overwrite their results, and what a worker sent may be read-only.
        first = [v if isinstance(v, ColumnBlock) else v.copy() for v in terms[0]]
        sums = summed(tuple(first), *terms[1:], in_place=True)
        return tuple(v.values if isinstance(v, ColumnBlock) else v for v in sums)

    def _round(
        self,
        step: Step,
        common: Common,
        by_row: Sequence[Array] = (),
        kept: Sequence[Array | None] = (),
        only: Iterable[int] | None = None,
    ) -> list[Any]:
        wanted = None if only is None else set(only)

        def attempt(placement: _Placement, scatters: bool) -> list[Any]:
            columns = [*map(self._by_part, by_row), *(self._kept(placement, v) for v in kept)]
            return self._run(
                placement, step, common, self._jobs(placement, columns, wanted), scatters
            )

        with self._placed() as placement:
            is_large = sizeof(common) * len(placement.layout.runs) > _INLINE_BYTES
            if placement.workers and is_large and reaches_workers(placement.client):
                # Scattered data dies with its worker. The scheduler keeps what is in the graph.
                with suppress(OSError, CancelledError):
                    return attempt(placement, True)
            return attempt(placement, False)

    def _jobs(
        self, placement: _Placement, columns: list[list[Any]], wanted: set[int] | None = None
    ) -> dict[Worker, list[list[Any]]]:
        """The jobs of each task of each worker, with their shares of some arrays by row."""

        def job(index: int) -> list[Any]:
            part, held = self.chunks.parts[index], placement.parts.get(index)
            source = [part, part.inputs] if held is None else [held, []]
            return [*source, [column[index] for column in columns]]

        jobs = defaultdict(list)
        for run in placement.layout.runs:
            if own := [job(index) for index in run if wanted is None or index in wanted]:
                jobs[placement.layout.homes[run[0]]].append(own)
        return jobs

    def _run(
        self,
        placement: _Placement,
        step: Step,
        common: Common,
        jobs: dict[Worker, list[list[Any]]],
        scatters: bool,
    ) -> list[Any]:
        client, workers, keys = placement.client, list(jobs), []
        rides = client is None or sizeof(common) * sum(map(len, jobs.values())) <= _INLINE_BYTES
        has_block = any(isinstance(value, ColumnBlock) for value in common.values)
        if has_block and not rides and len(workers) > 1 and self.chunks.nnz is not None:
            placement.columns = placement.columns or self._met_columns(placement)

        @cache
        def mask(*group: Worker) -> Array | None:
            met = placement.columns
            return (
                None if met is None else mask_of(map(met.__getitem__, group), self.chunks.shape[1])
            )

        tasks, most = Tasks(step, jobs, lambda group: mask(*group)), thread_count()
        with ExitStack() as scattered:
            # Through the scheduler, each copy of the arguments would be sent twice.
            for branch in branches(workers, FAN if rides or scatters else 1):
                source: Any = common if rides else common.narrowed(mask(*branch))
                if scatters and not rides:
                    options = {"direct": True, "hash": False, "timeout": _SCATTER_SECONDS}
                    [source] = client.scatter([source], branch[:1], **options)
                    scattered.callback(source.release)
                elif not rides:
                    source = tasks.put("mfshrink-block", constant(source), branch[0])
                keys += tasks.under(branch, source, most if client is None else 1)
            return compute(client, self.chunks.shared | tasks.graph, keys, tasks.homes)

    def _met_columns(self, placement: _Placement) -> dict[Worker, Array]:
        jobs = self._jobs(placement, [])
        tasks = Tasks(Step(_columns, True, True), jobs, lambda _: None)
        keys = [key for worker in jobs for key in tasks.under([worker], Common(()))]
        found = compute(placement.client, self.chunks.shared | tasks.graph, keys, tasks.homes)
        return {worker: np.packbits(met) for worker, (met,) in zip(jobs, found, strict=True)}

    def _by_part(self, array: Array | None) -> list[Any]:
        return [None if array is None else constant(array[p.rows]) for p in self.chunks.parts]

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
        homes = {key: [home] for key in graph if (home := placement.layout.homes[key[1]])}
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
            layout = on_threads(sizes, thread_count(), self.keep)
        else:
            known = client.scheduler_info()["workers"]
            limits = {address: info["memory_limit"] or np.inf for address, info in known.items()}
            layout = on_workers(sizes, workers, limits, self.keep)
        placement, resident = _Placement(client, workers, layout), layout.resident
        if resident:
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
