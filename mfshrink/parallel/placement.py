"""Which worker has which parts of a matrix, which parts share a task, and which stay in memory."""

from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array

_LOCAL_BYTES = 2**28
# Dask starts to spill when a worker's process reaches 70% of its limit.
_WORKER_SHARE, _PROCESS_BYTES, _COPIES_WHILE_LOADING = 0.6, 2**28, 3
# Longer runs mean fewer tasks, and are used unless they add this much to the busiest thread.
_RUN_LENGTHS, _IMBALANCE = (16, 8, 4, 2, 1), 1.1


@dataclass(frozen=True)
class Layout:
    """Each task takes a `run` of parts, a power of two. `homes` has each part's worker, or []."""

    run: int
    homes: list[list[str]]
    resident: list[int]


def _threads_of_parts(sizes: Array, threads: int) -> tuple[int, Array]:
    """The length of a run, and each part's thread, in stretches of about equal bytes."""

    def dealt(run: int) -> Array:
        totals = np.add.reduceat(sizes, np.arange(0, len(sizes), run))
        middles = (np.cumsum(totals) - totals / 2) / totals.sum()
        return np.repeat((middles * threads).astype(int), run)[: len(sizes)]

    busiest = {run: np.bincount(dealt(run), sizes).max() for run in _RUN_LENGTHS}
    run = next(run for run in _RUN_LENGTHS if busiest[run] <= _IMBALANCE * busiest[1])
    return run, dealt(run)


def on_threads(sizes: Array, threads: int) -> Layout:
    """The layout in this process, for parts of these many bytes."""
    resident = np.flatnonzero(np.cumsum(sizes) <= _LOCAL_BYTES).tolist()
    return Layout(_threads_of_parts(sizes, threads)[0], [[]] * len(sizes), resident)


def on_workers(sizes: Array, threads: dict[str, int], limits: dict[str, float]) -> Layout:
    """The layout on workers with these threads and memory limits, by address."""
    if not threads:
        return Layout(1, [[]] * len(sizes), [])
    addresses = sorted(threads)
    run, thread_of = _threads_of_parts(sizes, sum(threads.values()))
    owners = np.repeat(np.arange(len(addresses)), [threads[a] for a in addresses])[thread_of]
    resident: list[int] = []
    for owner, address in enumerate(addresses):
        # Some versions of dask describe only the first few workers.
        limit = limits.get(address, min(limits.values(), default=0))
        loading = _COPIES_WHILE_LOADING * threads[address] * sizes.max()
        own = np.flatnonzero(owners == owner)
        fits = np.cumsum(sizes[own]) <= _WORKER_SHARE * limit - _PROCESS_BYTES - loading
        resident += own[fits].tolist()
    return Layout(run, [[addresses[owner]] for owner in owners], resident)
