"""The steps of conjugate gradients, in as few passes and calls as they allow."""

import numpy as np

from mfshrink._kernels.blocks import by_column, summed, tiled
from mfshrink._kernels.jit import kernel
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges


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


@kernel(fastmath={"reassoc", "contract"})
def _advance_one(
    x: Array, r: Array, direction: Array, image: Array, lengths: Array, inverse: Array
) -> Array:
    length, on_x, on_r, mixed, on_z = lengths[0], 0.0, 0.0, 0.0, 0.0
    for i in range(x.size):
        solution, residual = x[i] + length * direction[i], r[i] - length * image[i]
        x[i], r[i], scaled = solution, residual, inverse[i] * residual
        on_x, on_r = on_x + solution * solution, on_r + residual * residual
        mixed, on_z = mixed + residual * scaled, on_z + scaled * scaled
    return np.array([[on_x], [on_r], [mixed], [on_z]])


@kernel(allocates=False)
def _turn_one(direction: Array, keep: float, r: Array, inverse: Array) -> None:
    for i in range(len(r)):
        direction[i] = keep * direction[i] + inverse[i] * r[i]


def advance(
    x: Array, r: Array, direction: Array, image: Array, lengths: Array, inverse: Array | None
) -> Array:
    """Step along CG's direction, in place. The rows of the result are x'x and r'r.

    For one column and the `inverse` of a diagonal, r'z and z'z follow, where ``z = inverse * r``.
    """

    def part(a: int, b: int) -> Array:
        flat = x[a:b].ravel(), r[a:b].ravel(), direction[a:b].ravel(), image[a:b].ravel()
        if inverse is None:
            return _advance(*flat, lengths)
        return _advance_one(*flat, lengths, inverse[a:b])

    return summed(part, x, 6)


def turn(direction: Array, keep: float, r: Array, inverse: Array) -> None:
    """Set ``direction = keep * direction + inverse * r``, for one column."""
    flat, residual = direction.ravel(), r.ravel()
    map_ranges(lambda a, b: _turn_one(flat[a:b], keep, residual[a:b], inverse[a:b]), len(r), len(r))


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
