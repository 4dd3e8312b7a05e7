"""The one way that kernels are compiled."""

import re
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.types.misc import unliteral

from mfshrink import __version__

_IMPORT = re.compile(r"from (?:mfshrink\._kernels)?\.(\w+) import")

_dispatchers: list[Any] = []


@cache
def _stamp(source: Path) -> str:
    """A hash of a kernel's file, of what it imports from this folder, and of its family's folder.

    numba checks cached code against the kernel's own file only, and so misses a changed callee in
    another. It names the cache after the function, so each kernel's name carries this hash.
    """
    files = sorted(source.parent.glob("*.py")) if source.parent.name == "kernels" else [source]
    for file in files:  # the list grows as imports are found
        for module in _IMPORT.findall(file.read_text("utf-8")):
            if (callee := Path(__file__).with_name(f"{module}.py")) not in files:
                files.append(callee)
    return sha256(b"".join([__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


def _for_any_constant(dispatcher: Any) -> Any:
    """Otherwise a kernel is compiled again for each constant that another kernel passes it."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(unliteral, args)), kws)
    return dispatcher


def kernel(
    function: Callable[..., Any] | None = None, *, allocates: bool = True, **options: Any
) -> Any:
    """Compile on first call, without the GIL, and cache on disk where that is possible.

    Use as ``@kernel``, or ``@kernel(forceinline=True)`` for a helper; options go to `numba.njit`.
    A kernel that makes and returns no array should say ``allocates=False``: numba then drops the
    atomic reference counts that it leaves around inlined calls, which can cost ten times the
    arithmetic. Making an array in a kernel also doubles the time to compile it.
    """
    if function is None:
        return lambda function: kernel(function, allocates=allocates, **options)
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but a problem of this kind and size needs mfshrink's "
            "compiled kernels, which use vector instructions that Python lacks: unset it"
        )
    source = Path(str(sys.modules[function.__module__].__file__))
    function.__qualname__ = f"{function.__name__}_{_stamp(source)}"
    options |= {"nogil": True, "error_model": "numpy", "_nrt": allocates, "no_cfunc_wrapper": True}
    if options.get("forceinline"):  # only other kernels call it, and their caches hold its code
        options |= {"no_cpython_wrapper": True, "_nrt": False}
        return _for_any_constant(numba.njit(**options)(function))
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable
        dispatcher = numba.njit(**options)(function)
    _dispatchers.append(dispatcher)
    return _for_any_constant(dispatcher)


def any_is_loaded() -> bool:
    """Whether this process has compiled a kernel, or read one from the cache."""
    return any(dispatcher.overloads for dispatcher in _dispatchers)


def is_cached(dispatcher: Any) -> bool:
    """Whether the disk holds code for the present version of a kernel."""
    folder, name = dispatcher.stats.cache_path, dispatcher.py_func.__qualname__
    return folder is not None and any(Path(folder).glob(f"*.{name}-*.nbi"))
