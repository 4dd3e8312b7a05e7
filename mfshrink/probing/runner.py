"""Running blocks of probes with dask, and handing back their results in index order."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from mfshrink._threads import serial_blas, thread_count, thread_limit
from mfshrink.probing.probes import Probes

Task = Callable[[Probes], Any]


def run_blocks(
    task: Task, blocks: Iterator[Probes], wanted: Callable[[], int], client: Any
) -> Iterator[Any]:
    """Yield ``task(block)`` for each block in turn, working ahead by at most `wanted()` blocks."""
    if client is None:
        return _on_threads(task, blocks, wanted)
    return _on_cluster(task, blocks, client)


def _with_threads(task: Task, block: Probes, threads: int) -> Any:
    with thread_limit(threads):
        return task(block)


def _on_threads(task: Task, blocks: Iterator[Probes], wanted: Callable[[], int]) -> Iterator[Any]:
    # A user's own operator may hold state, so only tasks that say so run side by side.
    threads = thread_count() if getattr(task, "concurrent", True) else 1
    while wave := list(islice(blocks, max(1, min(threads, wanted())))):
        if len(wave) == 1:
            yield task(wave[0])
            continue
        from dask.threaded import get

        share = threads // len(wave)
        graph = {f"probes-{b.start}": (partial(_with_threads, task, b, share),) for b in wave}
        with serial_blas:
            results = get(graph, list(graph), num_workers=threads)
        yield from results


def _same(task: Task) -> Task:
    return task


def _on_cluster(task: Task, blocks: Iterator[Probes], client: Any) -> Iterator[Any]:
    # Built by `submit`, so that the scheduler can rebuild it when a worker is lost.
    shared = client.submit(partial(_same, task), pure=False)
    pending: deque[Any] = deque()
    try:
        while True:
            room = 2 * max(1, sum(client.nthreads().values())) - len(pending)
            for block in islice(blocks, max(0, room)):
                pending.append(client.submit(_with_threads, shared, block, 1, pure=False))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        client.cancel([*pending, shared])
