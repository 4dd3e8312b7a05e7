"""Whether to compile the kernels that have a portable formula. No clock is read.

A process starts on the formulas only if nothing is compiled yet, and leaves them for good once they
have cost about what compiling would. The two ways differ by rounding.
"""

from functools import cache

PATIENCE = 4e8  # operations that the formulas may take: most of a second
_FEWEST_PASSES = 50  # that a job makes over its data, so a large pass need not wait

_spent = 0.0


@cache
def _are_cached() -> bool:
    from mfshrink._kernels import blocks, jit

    return jit.is_cached(blocks._dots)  # every iteration runs this one


def kernels_repay(operations: float) -> bool:
    """Whether a kernel should take this pass. If not, the pass is counted."""
    global _spent
    if _spent < PATIENCE:
        from mfshrink._kernels.jit import any_is_loaded

        is_due = _FEWEST_PASSES * operations > PATIENCE or _are_cached() or any_is_loaded()
        _spent += PATIENCE if is_due else operations
    return _spent >= PATIENCE
