"""Running blocks of probes on threads or with dask, and handing back results in index order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import is_dataclass
from functools import partial
from itertools import chain, islice
from typing import Any
from uuid import uuid4

from threadpoolctl import threadpool_limits

from mfshrink.parallel.calls import call_on, on_one_thread, sending_data
from mfshrink.parallel.shipping import Parcel, Pending, Shipments, StaysHere, unpack
from mfshrink.parallel.threads import serial_blas, side_by_side, thread_count, thread_limit

Task = Callable[[Any], Any]

# Quick blocks share a task, until it is long enough to hide the scheduler's few milliseconds.
_TASK_SECONDS = 0.4
_MAX_BLOCKS_PER_TASK = 64
_ROLL_CALL_SECONDS = 0.5

# Blocks side by side each take about ten times their own memory. Past this many entries in all,
# threads share a block.
_ENTRIES_AT_ONCE = 2**21

_turn, _preparing = threading.Lock(), threading.Lock()


def run_blocks(task: Task, blocks: Iterator[Any], wanted: Callable[[], int], client: Any) -> Any:
    """A generator of ``task(block)`` for each block in turn. Close it to cancel the rest.

    `wanted()` forecasts how many more results will be read, which limits the work done ahead.
    Unless ``task.concurrent`` is false, several threads of a process may call the task at once.
    They first run any ``task.prepare()`` together, and its `size` and `block` limit their number.
    """
    if client is None:
        return _on_threads(task, blocks, wanted)
    return _on_cluster(task, blocks, wanted, client)


def map_blocks(
    task: Task,
    blocks: Iterable[Any],
    count: int,
    client: Any,
    concurrent: bool,
    shape: tuple[int, ...] = (0, 0),
) -> Iterator[Any]:
    """Yield ``task(block)`` for each of `count` blocks, such as groups of a basis's columns."""
    marked: Any = partial(task)
    marked.concurrent, (marked.size, marked.block) = concurrent, shape
    with closing(run_blocks(marked, iter(blocks), lambda: count, client)) as results:
        for result in results:
            count -= 1
            yield result


def _is_concurrent(task: Task) -> bool:
    # A user's own operator may hold state, so only tasks that say so run side by side.
    return getattr(task, "concurrent", True)


def _prepare(task: Task) -> None:
    if prepare := getattr(task, "prepare", None):
        prepare()


def _on_threads(task: Task, blocks: Iterator[Any], wanted: Callable[[], int]) -> Iterator[Any]:
    threads = thread_count() if _is_concurrent(task) else 1
    entries = (getattr(task, "size", None) or 0) * getattr(task, "block", 0)
    most = max(2, _ENTRIES_AT_ONCE // (entries + 1))
    # Each block gets the same number of threads, so that few are left over.
    at_once = threads // -(-threads // most)
    while wave := list(islice(blocks, max(1, min(at_once, wanted())))):
        if len(wave) == 1:
            yield task(wave[0])
            continue
        _prepare(task)
        with serial_blas:
            results = side_by_side([partial(task, block) for block in wave])
        yield from results


def _timed(task: Task, blocks: list[Any]) -> tuple[list[Any], float]:
    start = time.perf_counter()
    return [task(block) for block in blocks], time.perf_counter() - start


def _on_worker(blocks: list[Any], *parcels: Parcel) -> tuple[list[Any], float]:
    """The blocks' results, and the seconds they took."""
    from distributed import get_worker

    task, threads = unpack(parcels), get_worker().state.nthreads
    if _is_concurrent(task):
        with _preparing, thread_limit(threads), serial_blas:
            _prepare(task)
        return on_one_thread(_timed, task, blocks)
    # The worker's other threads wait for their turn, so this one may use their cores.
    with _turn, thread_limit(threads), threadpool_limits(threads):
        return _timed(task, blocks)


def _on_cluster(
    task: Task, blocks: Iterator[Any], wanted: Callable[[], int], client: Any
) -> Iterator[Any]:
    with call_on(client) as call:
        shipments = call.once(Shipments, partial(Shipments, client))
        try:
            parcels = shipments.send(task)
        except StaysHere as found:
            found.matrix.rounds.use(client)
            results: Iterator[Any] = map(task, blocks)
        else:
            results = _stream(blocks, wanted, client, shipments, parcels)
        yield from results


def _resumed(shipments: Shipments, blocks: Iterator[Any]) -> tuple[Pending, Iterator[Any]]:
    """The tasks that the last stream ran ahead on these very probes, and the blocks after them."""
    done = [block for _, some in shipments.ahead for block in some]
    first = list(islice(blocks, len(done)))
    if all(map(is_dataclass, done)) and first == done:
        pending, shipments.ahead = shipments.ahead, deque()
        return pending, blocks
    shipments.drop_ahead()
    return deque(), chain(first, blocks)


def _stream(
    blocks: Iterator[Any],
    wanted: Callable[[], int],
    client: Any,
    shipments: Shipments,
    parcels: list[Any],
) -> Iterator[Any]:
    finished = threading.Event()
    pending, blocks = _resumed(shipments, blocks)
    for future, _ in pending:
        future.add_done_callback(lambda _: finished.set())
    name = f"mfshrink-probes-{uuid4().hex}"
    submitted, batch, threads, roll_call = 0, 1, 1, -float("inf")
    try:
        while True:
            if time.monotonic() >= roll_call:
                workers = client.nthreads()
                shipments.keep(parcels, workers)
                threads = max(1, sum(workers.values()))
                roll_call = time.monotonic() + _ROLL_CALL_SECONDS
            finished.clear()
            running = sum(not future.done() for future, _ in pending)
            # Every thread gets a task; a second waits behind it only if the forecast needs it.
            # Results are read in order, so they may pile up behind a slow one, within limits.
            while running < 2 * threads and len(pending) < 6 * threads:
                short = wanted() - sum(len(own) for _, own in pending)
                if short <= 0 and len(pending) >= threads:
                    break
                some = list(islice(blocks, max(1, min(batch, short // threads))))
                if not some:
                    break
                with sending_data():
                    future = client.submit(_on_worker, some, *parcels, key=(name, submitted))
                future.add_done_callback(lambda _: finished.set())
                submitted, running = submitted + 1, running + 1
                pending.append((future, some))
            if not pending:
                return
            head, some = pending[0]
            if not head.done():
                finished.wait(_ROLL_CALL_SECONDS)
                continue
            results, seconds = head.result()
            pending.popleft()[0].release()
            fitting = int(_TASK_SECONDS * len(some) / max(seconds, 1e-6))
            batch = max(1, min(fitting, _MAX_BLOCKS_PER_TASK))
            yield from results
    finally:
        shipments.drop_ahead()
        shipments.ahead = pending
