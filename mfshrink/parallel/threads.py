"""Spreading serial, GIL-free kernels over the cores that this call may use.

Numba's own `parallel=True` aborts under dask's threads or after a fork, so it is not used.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

# A further thread delays a job by about this many simple operations, since they take turns with the
# GIL. The quickest count of threads is then the root of the work over this.
_HANDOVER = 100_000

_local = threading.local()
_idle: list[SimpleQueue[Any]] = []  # the inboxes of the helper threads that no call is using


@cache
def _cores() -> int:
    if given := os.environ.get("MFSHRINK_THREADS"):
        try:
            return max(1, int(given))
        except ValueError:
            raise ValueError(f"MFSHRINK_THREADS must be a whole number, not {given!r}") from None
    from dask.system import cpu_count  # unlike those in `os`, it reads a container's CPU quota

    return cpu_count()


def _serve(inbox: SimpleQueue[Any]) -> None:
    while True:
        inbox.get()()


def _helper() -> SimpleQueue[Any]:
    """A thread that is free now, so that calls within calls never wait for each other.

    A `ThreadPoolExecutor` has neither that, nor gives a thread the rows that are in its cache.
    """
    try:
        return _idle.pop()
    except IndexError:
        inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="mfshrink", daemon=True).start()
        return inbox


def _forget_pools() -> None:
    """A forked child inherits pools without their threads, and would wait on them for ever."""
    _cores.cache_clear()
    _idle.clear()
    # Row chunks, and any dask array that an argument holds, run on dask's pools.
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


def _run_together(calls: Sequence[Callable[[], object]]) -> None:
    """Run calls that raise nothing, the first on this thread and each other on a helper."""
    done: SimpleQueue[object] = SimpleQueue()
    helpers = [_helper() for _ in calls[1:]]
    for helper, call in zip(helpers, calls[1:], strict=True):
        helper.put(partial(copy_context().run, lambda call: done.put(call()), call))
    try:
        calls[0]()
        for _ in helpers:
            done.get()
    finally:
        _idle.extend(reversed(helpers))


def side_by_side(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of the calls, which share out the caller's threads."""
    threads = thread_count()
    if (count := min(threads, len(calls))) <= 1:
        return [call() for call in calls]
    results: list[Any] = [None] * len(calls)
    errors: dict[int, BaseException] = {}
    later = iter(range(count, len(calls)))

    def work(index: Any) -> None:
        previous = getattr(_local, "limit", None)
        _local.limit = threads // count
        try:
            while index is not None:
                results[index] = calls[index]()
                index = None if errors else next(later, None)
        except BaseException as error:
            errors[index] = error
        _local.limit = previous

    _run_together([partial(work, index) for index in range(count)])
    if errors:
        raise errors[min(errors)]
    return results


def threads_for(work: float, most: float = math.inf) -> int:
    """How many threads, up to `most`, will finish about so many operations soonest."""
    if work < 4 * _HANDOVER or most < 2:
        return 1
    return int(min(math.sqrt(work / _HANDOVER), most, thread_count()))


def map_ranges(
    task: Callable[[int, int], Result], size: int, work: float, most: float = math.inf
) -> list[Result]:
    """Call ``task(start, stop)`` on consecutive pieces of ``range(size)``, side by side.

    `work` is the rough number of operations in all; small jobs run as one piece. A task that fills
    a whole result of its own should say how many such pieces are worth having, at `most`.
    """
    if (pieces := threads_for(work, min(size, most))) == 1:
        return [task(0, size)]
    ends = [(size * piece // pieces, size * (piece + 1) // pieces) for piece in range(pieces)]
    return side_by_side([partial(task, *pair) for pair in ends])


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


def lapack_threads(operations: float) -> AbstractContextManager[None]:
    """For a factorisation by SciPy. Its threads are not NumPy's, and each set spins while the other
    works, which costs a small matrix ten times its own time.
    """
    return serial_blas if 1e5 < operations < 2e9 else nullcontext()
