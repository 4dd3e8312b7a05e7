"""Noticing that a user has changed data which is too large to copy, or cannot be copied.

A user's code runs only between calls, so the data is checked once in each call that reads it.
Results that come from what was stored earlier need no check.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import count
from types import FunctionType
from typing import Any, TypeVar

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges

Class = TypeVar("Class", bound=type)

_PIECE_BYTES = 2**22
_numbers = count(1)
_latest_call = 0  # shared, since the threads that work for a call do not inherit its context
_is_inside = ContextVar("mfshrink_is_inside", default=False)


@contextmanager
def users_call() -> Iterator[None]:
    """Mark a way into the package. Within another such call it does nothing."""
    global _latest_call
    if _is_inside.get():
        yield
        return
    token, _latest_call = _is_inside.set(True), next(_numbers)
    try:
        yield
    finally:
        _is_inside.reset(token)
        _latest_call = next(_numbers)  # so that a way in which is not marked checks too


def computes_later(cls: Class) -> Class:
    """Make each public method and property of a class a `users_call`."""
    marked: Any = users_call()
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, cached_property):
            member.func = marked(member.func)
        elif isinstance(member, property):
            setattr(cls, name, member.getter(marked(member.fget)))
        elif isinstance(member, FunctionType):
            setattr(cls, name, marked(member))
    return cls


class Watch:
    """Raises if `is_same` finds that the data has changed. A plain ``Watch()`` watches nothing."""

    def __init__(self, name: str = "", is_same: Callable[[], bool] | None = None) -> None:
        self._name, self._is_same, self._checked = name, is_same, _latest_call

    def check(self) -> None:
        if self._is_same is None or self._checked == (call := _latest_call):
            return
        if not self._is_same():
            raise ValueError(
                f"{self._name} has changed since the model was made from it: make a new model, or "
                f"give the model a copy of {self._name} that stays as it is"
            )
        self._checked = call

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds data of its own, which must be sound when it is written."""
        self._checked = -1
        self.check()
        return Watch, ()


def _checksums(array: Array) -> list[int]:
    from xxhash import xxh3_64_intdigest

    flat = array.ravel("K")
    pieces = spans(len(flat), _PIECE_BYTES // flat.itemsize)

    def some(first: int, last: int) -> list[int]:
        return [xxh3_64_intdigest(flat[piece].data) for piece in pieces[first:last]]

    return [value for part in map_ranges(some, len(pieces), flat.size / 4) for value in part]


def watch_arrays(name: str, *arrays: Array) -> Watch:
    """A watch on every byte of these arrays."""
    known = list(map(_checksums, arrays))
    return Watch(name, lambda: list(map(_checksums, arrays)) == known)
