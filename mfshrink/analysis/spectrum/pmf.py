"""The exact distribution of a sum of independent Bernoulli variables.

Only direct convolutions are used: unlike an FFT they keep relative accuracy in the tails.
"""

import math

import numpy as np

from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges, serial_blas

# The lowest power of t that is kept, and the coefficients from there on.
Polynomial = tuple[int, Array]

# Below this many factors NumPy takes less time than loading the compiled kernel.
_COMPILE_FROM = 30_000
# Coefficients under a floor are dropped. The lower floor is just clear of underflow; the higher
# one leaves probabilities of 1e-30 their full relative accuracy at a seventh of the work.
_FLOOR_FEW, _FLOOR_MANY = 1e-300, 1e-46
_MANY = 2000
_LEAF = 64
_UNTRIMMED = 300  # looking for negligible ends of so short a product costs more than it saves


def bernoulli_sum(
    chances: Array, counts: Array | None = None, complements: Array | None = None
) -> Polynomial:
    """Multiply out ``prod((1 - q + q t) ** count)``; chances outside [0, 1] give mixed signs.

    `complements` holds 1 - q, where that is known better than by subtraction.
    """
    signed = chances.min(initial=0) < 0 or chances.max(initial=0) > 1
    floor = _FLOOR_FEW if signed or chances.size < _MANY else _FLOOR_MANY
    with serial_blas:
        if complements is None:
            shift, table = _repeated(chances, counts, floor)
        else:
            likely = chances > 0.5
            repeats = None if counts is None else counts[likely]
            total = int(np.count_nonzero(likely) if repeats is None else repeats.sum())
            lost, falling = _repeated(complements[likely], repeats, floor)
            reflected = total - lost - falling.size + 1, falling[::-1]
            unlikely = _repeated(np.where(likely, 0.0, chances), counts, floor)
            shift, table = _multiply(unlikely, reflected, floor)
    shift, table = _trimmed((shift, table), floor)
    # Rounding 1 - q errs the same way for equal chances, which only rescales the result.
    return shift, table if signed else table / table.sum()


def poisson_table(rate: float) -> Polynomial:
    """Poisson probabilities, built outwards from the mode so that no large terms cancel."""
    if rate <= 0:
        return 0, np.ones(1)
    mode, reach = int(rate), math.ceil(14 * math.sqrt(rate) + 40)
    above = np.cumprod(rate / np.arange(mode + 1, mode + reach))
    below = np.cumprod(np.arange(mode, max(0, mode - reach), -1) / rate)
    table = np.concatenate([below[::-1], [1.0], above])
    return mode - below.size, table / table.sum()


def _repeated(chances: Array, counts: Array | None, floor: float) -> Polynomial:
    """Raise the factors to their counts by repeated squaring."""
    if counts is None:
        return _product(chances, floor)
    result: Polynomial = (0, np.ones(1))
    for bit in reversed(range(int(counts.max(initial=0)).bit_length())):
        fresh = _product(chances[(counts & (1 << bit)) > 0], floor)
        result = _multiply(_multiply(result, result, floor), fresh, floor)
    return result


def _product(chances: Array, floor: float) -> Polynomial:
    if floor == _FLOOR_FEW or chances.size < _COMPILE_FROM:
        parts = [(int(np.count_nonzero(chances == 1)), np.ones(1))]
        parts += _leaves(chances[(chances != 0) & (chances != 1)])
    else:
        from mfshrink._kernels.pmf import product

        parts = map_ranges(
            lambda start, stop: product(chances[start:stop], floor), chances.size, 10 * chances.size
        )
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=False)
        parts = [_multiply(*pair, floor) for pair in pairs] + parts[len(parts) // 2 * 2 :]
    return parts[0]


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
    product = left[0] + right[0], np.convolve(left[1], right[1])
    return product if product[1].size <= _UNTRIMMED else _trimmed(product, floor)


def _trimmed(polynomial: Polynomial, floor: float) -> Polynomial:
    shift, coefficients = polynomial
    if not np.isfinite(coefficients).all():
        raise ValueError(
            "eigenvalues lie so far outside [0, 1] that the signed probabilities overflow; "
            "`trace` still gives the mean and variance of N"
        )
    kept = np.flatnonzero(np.abs(coefficients) >= floor)
    return shift + int(kept[0]), coefficients[kept[0] : kept[-1] + 1]
