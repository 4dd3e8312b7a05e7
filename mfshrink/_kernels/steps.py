"""The steps of conjugate gradients, in as few passes and calls as they allow."""

import numpy as np

from mfshrink._kernels.blocks import by_column, summed, tiled
from mfshrink._kernels.jit import kernel
from mfshrink._types import Array


@kernel
def _advance(x: Array, r: Array, direction: Array, image: Array, lengths: Array) -> Array:
    steps = tiled(lengths)
    on_x, on_r = np.zeros(steps.size), np.zeros(steps.size)
    for start in range(0, x.size, steps.size):
        a, b, p, q = x[start : start + steps.size], r[start:], direction[start:], image[start:]
        for i in range(a.size):
            a[i] += steps[i] * p[i]
            on_x[i] += a[i] * a[i]
        for i in range(a.size):
            b[i] -= steps[i] * q[i]
            on_r[i] += b[i] * b[i]
    sums = np.empty((2, lengths.size))
    sums[0], sums[1] = by_column(on_x, lengths.size), by_column(on_r, lengths.size)
    return sums


def advance(x: Array, r: Array, direction: Array, image: Array, lengths: Array) -> Array:
    """Step along CG's direction, in place. The rows of the result are x'x and r'r."""

    def part(a: int, b: int) -> Array:
        return _advance(*(block[a:b].ravel() for block in (x, r, direction, image)), lengths)

    return summed(part, x, 6)


@kernel(allocates=False)
def step_lengths(rho: Array, curvature: Array, active: Array, lengths: Array) -> bool:
    """Fill in CG's step for each active column; False if one meets no positive curvature."""
    for column in range(rho.size):
        if active[column] and curvature[column] <= 0:
            return False
        lengths[column] = rho[column] / curvature[column] if active[column] else 0.0
    return True


@kernel(allocates=False)
def record_step(
    lengths: Array, before: Array, rho: Array, ratios: Array, form: Array, radau: Array, ritz: Array
) -> bool:
    """Bring CG's scalars up to date, in place; False if some `rho` is negative or not finite."""
    for column in range(rho.size):
        if not 0 <= rho[column] < np.inf:
            return False
        ratios[column] = rho[column] / before[column] if lengths[column] else 0.0
        if lengths[column]:
            form[column] += lengths[column] * before[column]
            radau[column] /= radau[column] + ratios[column]
            ritz[column] = min(ritz[column], 1 / lengths[column])
    return True
