"""A limit on the steps of all the iterations that one job runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mfshrink.errors import ConvergenceError

_PLENTY = 2.0**40
_left: ContextVar[list[float] | None] = ContextVar("mfshrink_steps_left", default=None)


class OutOfSteps(ConvergenceError):
    """The limit is reached, though the job might yet have converged."""


@contextmanager
def at_most(steps: float | None) -> Iterator[None]:
    """Allow so many steps within, or with None any number, which an outer limit does not count.

    Probes that may run on other threads must not count, or the outcome would depend on threads.
    """
    token = _left.set(None if steps is None else [steps])
    try:
        yield
    finally:
        _left.reset(token)


def counting(job: Callable[[], object]) -> float:
    """Run a job with no limit, and return its steps, for whoever has the limit to `spend`."""
    with at_most(_PLENTY):
        job()
        return _PLENTY - (_left.get() or [0])[0]


def spend(steps: float) -> None:
    """Count steps against the limit, if there is one."""
    if (left := _left.get()) is not None:
        left[0] -= steps
        if left[0] < 0:
            raise OutOfSteps("the search for lam is slower than the direct route would be")
