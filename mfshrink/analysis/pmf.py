"""The exact distribution of a sum of independent Bernoulli variables.

Only direct convolutions are used: unlike an FFT they keep relative accuracy in the tails.
"""

import numpy as np

from mfshrink._threads import map_ranges, serial_blas
from mfshrink._types import Array

# The lowest power of t that is kept, and the coefficients from there on.
Polynomial = tuple[int, Array]

# Below this many factors NumPy takes less time than loading the compiled kernel.
_COMPILE_FROM = 30_000
# Coefficients under a floor are dropped. The lower floor is just clear of underflow; the higher
# one leaves probabilities of 1e-30 their full relative accuracy at a seventh of the work.
_FLOOR_FEW, _FLOOR_MANY = 1e-300, 1e-46
_LEAF = 64


def bernoulli_sum(chances: Array) -> Polynomial:
    """Multiply out ``prod(1 - q + q t)``. Chances outside [0, 1] give signed coefficients."""
    signed = chances.size > 0 and (chances.min() < 0 or chances.max() > 1)
    if signed or chances.size < _COMPILE_FROM:
        floor = _FLOOR_FEW
        parts = [(int(np.count_nonzero(chances == 1)), np.ones(1))]
        parts += _leaves(chances[(chances != 0) & (chances != 1)])
    else:
        from mfshrink._kernels.pmf import product

        floor = _FLOOR_MANY
        parts = map_ranges(
            lambda start, stop: product(chances[start:stop], floor), chances.size, 10 * chances.size
        )
    with serial_blas:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [_multiply(*pair, floor) for pair in pairs] + parts[len(parts) // 2 * 2 :]
    shift, coefficients = parts[0]
    # Rounding 1 - q errs the same way for equal chances, which only rescales the result.
    return shift, coefficients if signed else coefficients / coefficients.sum()


def _leaves(chances: Array) -> list[Polynomial]:
    """The products of `_LEAF` factors at a time, all built side by side."""
    height = max(1, min(_LEAF, chances.size))
    table = np.append(chances, np.zeros(-chances.size % height)).reshape(height, -1)
    rows = np.zeros((height + 1, table.shape[1]))
    rows[0] = 1
    for done, chance in enumerate(table, start=1):
        raised = rows[:done] * chance
        rows[:done] *= 1 - chance
        rows[1 : done + 1] += raised
    return [(0, column) for column in rows.T]


def _multiply(left: Polynomial, right: Polynomial, floor: float) -> Polynomial:
    coefficients = np.convolve(left[1], right[1])
    kept = np.flatnonzero(np.abs(coefficients) >= floor)
    return left[0] + right[0] + int(kept[0]), coefficients[kept[0] : kept[-1] + 1]
