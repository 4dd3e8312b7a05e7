"""The one way that kernels are compiled."""

import re
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba

from mfshrink import __version__

_IMPORT = re.compile(r"from (?:mfshrink\._kernels)?\.(\w+) import")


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


def kernel(
    function: Callable[..., Any] | None = None, *, allocates: bool = True, **options: Any
) -> Any:
    """Compile on first call, without the GIL, and cache on disk where that is possible.

    Use as ``@kernel`` or ``@kernel(inline="always")``; options go to `numba.njit`. A kernel that
    makes and returns no array should say ``allocates=False``: numba then drops the atomic reference
    counts that it leaves around inlined calls, which can cost ten times the arithmetic.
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
    options = {"nogil": True, "error_model": "numpy", "_nrt": allocates, **options}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**options)(function)
