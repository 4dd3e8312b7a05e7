"""Spreading serial, GIL-free kernels over the cores that this call may use.

Numba's own `parallel=True` aborts under dask's threads or after a fork, so it is not used.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")

# Handing work to a thread costs about as much as this many simple operations.
_WORK_PER_THREAD = 200_000

_local = threading.local()


@cache
def _cores() -> int:
    if given := os.environ.get("MFSHRINK_THREADS"):
        try:
            return max(1, int(given))
        except ValueError:
            raise ValueError(f"MFSHRINK_THREADS must be a whole number, not {given!r}") from None
    from dask.system import cpu_count  # unlike those in `os`, it reads a container's CPU quota

    return cpu_count()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores(), thread_name_prefix="mfshrink")


def _forget_pools() -> None:
    """A forked child inherits pools without their threads, and would wait on them for ever."""
    _cores.cache_clear()
    _pool.cache_clear()
    # Probes, row chunks and any dask array that an argument holds all run on dask's pools.
    threaded: Any = sys.modules.get("dask.threaded")
    if threaded is not None:
        threaded.pools.clear()
        threaded.default_pool, threaded.pools_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)


def thread_count() -> int:
    """How many threads the calling thread may keep busy."""
    return getattr(_local, "limit", None) or _cores()


@contextmanager
def thread_limit(count: int) -> Iterator[None]:
    """Let kernels called from this thread use `count` threads."""
    previous = getattr(_local, "limit", None)
    _local.limit = max(1, count)
    try:
        yield
    finally:
        _local.limit = previous


def map_ranges(task: Callable[[int, int], Result], size: int, work: float) -> list[Result]:
    """Call ``task(start, stop)`` on consecutive pieces of ``range(size)``, side by side.

    `work` is the rough number of operations in all; small jobs run as one piece.
    """
    pieces = int(min(size, work // _WORK_PER_THREAD))
    if pieces <= 1 or (pieces := min(pieces, thread_count())) == 1:
        return [task(0, size)]

    def run(piece: int) -> Result:
        with thread_limit(1):
            return task(size * piece // pieces, size * (piece + 1) // pieces)

    others = [_pool().submit(run, piece) for piece in range(1, pieces)]
    try:
        first = run(0)
    finally:
        wait(others)
    return [first, *(future.result() for future in others)]


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """Holds BLAS to one thread while any caller is inside: idle BLAS threads spin on our cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._limiter = _blas().limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._limiter.restore_original_limits()


serial_blas = _SerialBlas()
