"""Letting a task on a dask worker reuse the memory that it frees.

Dask starts workers with MALLOC_TRIM_THRESHOLD_ set. glibc then maps and unmaps every array over
128 kB, and the page faults slow an iterative solver by 40%.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_DEFAULT_MMAP_BYTES, _LARGEST_MMAP_BYTES = 2**17, 2**25

_lock = threading.Lock()
_users = 0


@cache
def _eager_glibc() -> Any:
    """The C library, if it has been told to give memory back at once."""
    is_eager = os.environ.get(_VARIABLE, "").isdigit() and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if is_eager else None


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory while any task is inside; then give it back, as dask expects."""
    global _users
    if (libc := _eager_glibc()) is None:
        yield
        return
    with _lock:
        _users += 1
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_BYTES)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                libc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_BYTES)
                libc.mallopt(_M_TRIM_THRESHOLD, int(os.environ[_VARIABLE]))
                libc.malloc_trim(0)
