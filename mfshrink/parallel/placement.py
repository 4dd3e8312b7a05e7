"""Which worker has which parts of a matrix, which parts share a task, and which stay in memory."""

from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array

_LOCAL_BYTES = 2**28
# Dask starts to spill when a worker's process reaches 70% of its limit.
_WORKER_SHARE, _PROCESS_BYTES, _COPIES_WHILE_LOADING = 0.6, 2**28, 3
_MOST_LOADS = 16  # in one task, whose inputs must all be at hand, and which Ctrl-C waits for


@dataclass(frozen=True)
class Layout:
    """The parts of each task, which are neighbours. `homes` has each part's worker, or None."""

    runs: list[list[int]]
    homes: list[str | None]
    resident: list[int]


def _threads_of_parts(sizes: Array, threads: int) -> Array:
    """Each part's thread, in stretches of about equal bytes."""
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    return (middles * threads).astype(int)


def _layout(thread_of: Array, homes: list[str | None], resident: list[int]) -> Layout:
    """One task for each thread, unless it would load too many parts."""
    is_loaded, runs = np.ones(len(homes), bool), []
    is_loaded[resident] = False
    for thread in np.unique(thread_of):
        own = np.flatnonzero(thread_of == thread)
        turns = np.maximum(np.cumsum(is_loaded[own]) - 1, 0) // _MOST_LOADS
        runs += [own[turns == turn].tolist() for turn in range(turns[-1] + 1)]
    return Layout(runs, homes, resident)


def on_threads(sizes: Array, threads: int, keep: bool = True) -> Layout:
    """The layout in this process, for parts of these many bytes."""
    resident = np.flatnonzero(np.cumsum(sizes) <= keep * _LOCAL_BYTES).tolist()
    return _layout(_threads_of_parts(sizes, threads), [None] * len(sizes), resident)


def on_workers(
    sizes: Array, threads: dict[str, int], limits: dict[str, float], keep: bool = True
) -> Layout:
    """The layout on workers with these threads and memory limits, by address."""
    if not threads:
        return on_threads(sizes, len(sizes), keep=False)
    addresses = sorted(threads)
    thread_of = _threads_of_parts(sizes, sum(threads.values()))
    owners = np.repeat(np.arange(len(addresses)), [threads[a] for a in addresses])[thread_of]
    resident: list[int] = []
    for owner, address in enumerate(addresses):
        # Some versions of dask describe only the first few workers.
        limit = limits.get(address, min(limits.values(), default=0))
        loading = _COPIES_WHILE_LOADING * threads[address] * sizes.max()
        own = np.flatnonzero(owners == owner)
        fits = np.cumsum(sizes[own]) <= _WORKER_SHARE * limit - _PROCESS_BYTES - loading
        resident += own[fits & keep].tolist()
    return _layout(thread_of, [addresses[owner] for owner in owners], resident)
