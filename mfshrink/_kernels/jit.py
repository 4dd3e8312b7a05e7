"""The one way that kernels are compiled."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba

from mfshrink import __version__

# numba checks cached code against the kernel's own file only, and so misses a changed callee in
# another. It names the cache after the function, so each kernel's name carries a hash of them all.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("**/*kernels.py"), *_PACKAGE.glob("**/*kernels/*.py")])
_STAMP = sha256(b"".join([__version__.encode(), *map(Path.read_bytes, _SOURCES)])).hexdigest()[:12]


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
    function.__qualname__ = f"{function.__name__}_{_STAMP}"
    options = {"nogil": True, "error_model": "numpy", "_nrt": allocates, **options}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**options)(function)
