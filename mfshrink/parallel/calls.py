"""The `client` of the call in progress, and what that call keeps on the cluster."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from mfshrink._borrowed import users_call
from mfshrink._extras import needs_extra
from mfshrink.parallel.threads import serial_blas, thread_limit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Call(ExitStack):
    """One call of a public function. What it holds is let go when it returns or raises."""

    def __init__(self, client: Any) -> None:
        super().__init__()
        self.client = client
        self._held: dict[Hashable, Any] = {}
        # The client's event loop may keep a copy of the context, and so this call, for long after.
        self.callback(self._held.clear)

    def once(self, key: Hashable, make: Callable[[], AbstractContextManager[Result]]) -> Result:
        """Enter ``make()`` the first time that `key` is asked for, and return its value."""
        if key not in self._held:
            self._held[key] = self.enter_context(make())
        return self._held[key]


_call: ContextVar[Call | None] = ContextVar("mfshrink_call", default=None)


@contextmanager
def call_on(client: Any) -> Iterator[Call]:
    """The enclosing call, unless there is none or `client` differs from its own."""
    call = _call.get()
    if call is not None and (client is None or client is call.client):
        yield call
    else:
        with Call(client) as call:
            yield call


def takes_client(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function's ``client=`` reach any dask array below it, and its probes share a copy."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with users_call(), call_on(check_client(keywords.get("client"))) as call:
            token = _call.set(call)
            try:
                return function(*args, **keywords)
            finally:
                _call.reset(token)

    return wrapper


def check_client(client: Any) -> Any:
    """None, or a client that can be waited on."""
    if client is None:
        return None
    if not hasattr(client, "scheduler_info") or not hasattr(client, "submit"):
        raise TypeError(f"client must be a dask.distributed Client, not {client!r}")
    if client.asynchronous:
        raise ValueError("client must not be asynchronous")
    if not is_open(client):
        raise ValueError("client is closed")
    return client


def connect(address: str) -> Any:
    """A client of the scheduler at this address, which does not become dask's default."""
    with needs_extra("cluster"):
        from distributed import Client
    return Client(address, set_as_default=False)


def is_open(client: Any) -> bool:
    return client is not None and client.status not in ("closing", "closed")


def reaches_workers(client: Any) -> bool:
    """Whether data may go straight between a client and its workers, and so be copied just once."""
    if client.direct_to_workers is not None:
        return bool(client.direct_to_workers)
    from distributed import LocalCluster

    return isinstance(client.cluster, LocalCluster)


def client_for(array: Any) -> Any:
    """The client that holds a dask array's chunks or that dask would compute it on, or None."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import futures_of

    if futures := futures_of(array):
        return futures[0].client
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


def dask_array_in(value: Any) -> Any:
    """The value if it is a dask array, the dask array behind a DataArray, and otherwise None."""
    if "dask.array" not in sys.modules:
        return None
    from dask.array import Array

    array = getattr(value, "data", None) if hasattr(value, "dims") else value
    return array if isinstance(array, Array) else None


def sending_data() -> AbstractContextManager[Any]:
    """Allow data inside tasks. The scheduler can send those again; scattered data can be lost."""
    import dask

    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})


def on_one_thread(function: Callable[..., Result], *args: Any) -> Result:
    """Run a task within the one thread that dask gave it."""
    with thread_limit(1), serial_blas:
        return function(*args)


def itself(value: Result) -> Result:
    return value
