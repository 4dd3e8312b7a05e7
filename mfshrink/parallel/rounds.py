"""Rounds over the parts of a matrix, on a cluster or on local threads.

Parts stay in memory as far as they fit. The others are loaded by the task that needs them, and
dropped when it ends. A round on a cluster is a call along a `Tree` of workers where it can be.
Any other, and one whose call fails, is a graph of tasks, which dask repairs if a worker is lost.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
import numpy as np
from dask.optimization import cull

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
from mfshrink.parallel.chunks import Chunks, Graph, Loaded, Part
from mfshrink.parallel.columns import ColumnBlock
from mfshrink.parallel.placement import Layout, on_threads, on_workers
from mfshrink.parallel.tasks import Common, Run, Step, Sums, as_graph, constant, summed
from mfshrink.parallel.threads import thread_count

_KEPT_VECTORS = 2


def compute(client: Any, graph: Graph, keys: list[Any], homes: Graph | None = None) -> list[Any]:
    """The values of some keys. `homes` maps keys to the workers that should run them."""
    results = _start(client, graph, keys, homes or {})
    if client is None:
        return results
    try:
        return client.gather(results, direct=reaches_workers(client))
    finally:
        _release(results)


def _start(client: Any, graph: Graph, keys: list[Any], homes: Graph) -> list[Any]:
    """Futures of the keys; without a client, their values."""
    graph = cull(graph, keys)[0]
    if client is None:
        return list(dask.threaded.get(graph, keys, num_workers=thread_count()))

    def workers(key: Any) -> list[str]:
        return [home] if (home := homes.get(key)) else []

    with sending_data(), dask.annotate(workers=workers, allow_other_workers=True):
        return client.get(graph, keys, sync=False)


def _release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()


def _load(part: Part, _previous: Any, *inputs: Any) -> Loaded:
    return on_one_thread(part.load, *inputs)


@dataclass
class _Placement:
    """Where the parts live on one set of workers, and the futures (or values) held there."""

    client: Any
    workers: dict[str, int]
    layout: Layout
    parts: dict[int, Any] = field(default_factory=dict)
    vectors: list[tuple[Array, list[Any]]] = field(default_factory=list)  # a future for each run
    tree: Any = None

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
        wanted = set(range(len(self.chunks.parts)) if only is None else only)
        with self._placed() as placement:
            client, layout, runs = placement.client, placement.layout, []
            if client is None:
                by_row, kept = [*by_row, *kept], []  # type: ignore[list-item]
            held = [None if array is None else self._kept(placement, array) for array in kept]
            for number, run in enumerate(layout.runs):
                if own := [index for index in run if index in wanted]:
                    parts = [placement.parts.get(i, self.chunks.parts[i]) for i in own]
                    inputs = [part.inputs if isinstance(part, Part) else [] for part in parts]
                    rows = [self._rows(array, own) for array in by_row]
                    futures = [by_run and by_run[number] for by_run in held]
                    runs.append(Run(layout.homes[run[0]], parts, inputs, rows, futures))
            if placement.tree and (results := placement.tree.call(step, common, runs)):
                return results
            graph, keys, homes = as_graph(step, common, runs, 1 if client else thread_count())
            return compute(client, self.chunks.shared | graph, keys, homes)

    def _rows(self, array: Array | None, indices: list[int]) -> list[Array] | None:
        return None if array is None else [array[self.chunks.parts[i].rows] for i in indices]

    def _kept(self, placement: _Placement, array: Array) -> list[Any]:
        for vector, futures in placement.vectors:
            if vector is array:
                return futures
        name, layout = f"mfshrink-weights-{uuid4().hex}", placement.layout
        graph = {(name, run[0]): constant(self._rows(array, run)) for run in layout.runs}
        futures = self._hold(placement, graph)
        # Older ones go with their last reference, since another thread may be using them.
        placement.vectors = [*placement.vectors, (array, futures)][-_KEPT_VECTORS:]
        return futures

    def _hold(self, placement: _Placement, graph: Graph) -> list[Any]:
        """Run and keep each task at the home of the part whose number ends its key."""
        client, homes = placement.client, {key: placement.layout.homes[key[1]] for key in graph}
        held = _start(client, self.chunks.shared | graph, list(graph), homes)
        if client is not None:
            try:
                for future in held:
                    future.exception()  # only to wait: the round that needs it raises
            except BaseException:
                _release(held)
                raise
        return held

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
        # A thread's loads follow one another, since dask lets an idle worker steal any that queue.
        name = f"mfshrink-part-{uuid4().hex}"
        before = {i: (name, last) for run in layout.runs for last, i in pairwise(run)}
        loads = {(name, i): (_load, parts[i], before.get(i), *parts[i].inputs) for i in resident}
        placement.parts = dict(zip(resident, self._hold(placement, loads), strict=True))
        # Only tasks can wait for other tasks, or be cancelled part of the way through a long round.
        waits = any(part.inputs for i, part in enumerate(parts) if i not in placement.parts)
        if len(layout.runs) <= sum(workers.values()) and not waits:
            from mfshrink.parallel.tree import Tree  # which needs the cluster extra

            placement.tree = Tree(client, list(workers), self.chunks)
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
