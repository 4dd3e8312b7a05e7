"""The Kalman filter and its backward pass (Durbin and Koopman 2012, chapter 4).

The states are held in the frame of the start of a run of `RUN` steps, so the transition is the
identity except between runs. Row k of `rows` reads the series from them at step k of a run.

A block-diagonal matrix is an (m, 4) array of 4 x 4 tiles. A symmetric one is packed as the tiles on
and below its diagonal. The noise has variance 1 / weight. Series lie in the rows of their blocks.
"""

from functools import reduce
from typing import Any

from llvmlite import ir

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import intrinsic, load, splat, store
from mfshrink._types import Array

_TINY = 1e-100  # keeps what decays from becoming subnormal, which is slow


@intrinsic
def _total(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [builder.extract_element(args[0], ir.IntType(32)(i)) for i in range(vector.width)]
        return reduce(builder.fadd, lanes)

    return vector.dtype(vector), generate


@intrinsic
def _totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The vector of the sums of four vectors of width 4."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def added(left: Any, right: Any, *orders: list[int]) -> Any:
            masks = (ir.VectorType(ir.IntType(32), 4)(order) for order in orders)
            return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

        halves = (added(*pair, [0, 4, 2, 6], [1, 5, 3, 7]) for pair in (args[:2], args[2:]))
        return added(next(halves), next(halves), [0, 1, 4, 5], [2, 3, 6, 7])

    return a(a, b, c, d), generate


@kernel(forceinline=True)
def _four(array: Array, at: int, step: int) -> Any:
    """Four numbers, `step` apart."""
    first, second = _total(load(array, at, 1)), _total(load(array, at + step, 1))
    third, fourth = _total(load(array, at + 2 * step, 1)), _total(load(array, at + 3 * step, 1))
    return first, second, third, fourth


@kernel(forceinline=True)
def _tile(array: Array, at: int) -> Any:
    first, second = load(array, at, 4), load(array, at + 4, 4)
    return first, second, load(array, at + 8, 4), load(array, at + 12, 4)


@kernel(forceinline=True)
def _mix(tile: Any, x: Any) -> Any:
    return (tile[0] * x[0] + tile[1] * x[1]) + (tile[2] * x[2] + tile[3] * x[3])


@kernel(forceinline=True)
def _dot(a: Array, a_at: int, b: Array, b_at: int, size: int) -> float:
    sums = splat(0.0, 4)
    for i in range(0, size, 4):
        sums += load(a, a_at + i, 4) * load(b, b_at + i, 4)
    return _total(sums)


@kernel(forceinline=True)
def _blend(a: Array, a_at: int, keep: float, b: Array, b_at: int, add: float, size: int) -> None:
    for i in range(0, size, 4):
        store(a, a_at + i, load(a, a_at + i, 4) * keep + load(b, b_at + i, 4) * add)


@kernel(allocates=False)
def _turn_vectors(vectors: Array, tiles: Array) -> None:
    """Multiply each row on the right by a block-diagonal matrix."""
    size = len(tiles)
    for at in range(0, vectors.size, size):
        for i in range(0, size, 4):
            store(vectors, at + i, _mix(_tile(tiles, 4 * i), _four(vectors, at + i, 1)) + _TINY)


@kernel(allocates=False)
def _turn_matrix(packed: Array, tiles: Array) -> None:
    """M becomes T'MT."""
    at = 0
    for i in range(0, len(tiles), 4):
        for j in range(0, i + 4, 4):
            right = _tile(tiles, 4 * j)
            for row in range(at, at + 16, 4):
                store(packed, row, _mix(right, _four(packed, row, 1)))
            half = _tile(packed, at)
            for k in range(4):
                store(packed, at + 4 * k, _mix(half, _four(tiles, 4 * i + k, 4)) + _TINY)
            at += 16


@kernel(forceinline=True)
def _update_and_multiply(
    packed: Array, ab: Array, is_pair: bool, x: Array, x_at: int, out: Array, out_at: int
) -> None:
    """Add ab' to M, and ba' too if `is_pair`, and write Mx: all in one pass over M."""
    size, at = ab.shape[1], 0
    for i in range(0, size, 4):
        a, b, own = _four(ab, i, 1), _four(ab, size + i, 1), _four(x, x_at + i, 1)
        s0 = s1 = s2 = s3 = splat(0.0, 4)
        for j in range(0, i + 4, 4):
            m0, m1, m2, m3 = _tile(packed, at)
            v = load(ab, size + j, 4)
            m0, m1, m2, m3 = m0 + v * a[0], m1 + v * a[1], m2 + v * a[2], m3 + v * a[3]
            if is_pair:
                v = load(ab, j, 4)
                m0, m1, m2, m3 = m0 + v * b[0], m1 + v * b[1], m2 + v * b[2], m3 + v * b[3]
            store(packed, at, m0)
            store(packed, at + 4, m1)
            store(packed, at + 8, m2)
            store(packed, at + 12, m3)
            at += 16
            v = load(x, x_at + j, 4)
            s0, s1, s2, s3 = s0 + m0 * v, s1 + m1 * v, s2 + m2 * v, s3 + m3 * v
            v = load(out, out_at + j, 4) + m0 * own[0] + m1 * own[1] + m2 * own[2] + m3 * own[3]
            store(out, out_at + j, v)  # on the diagonal this is overwritten
        store(out, out_at + i, _totals(s0, s1, s2, s3))


@kernel(allocates=False)
def _after_one(packed: Array, ab: Array, x: Array, x_at: int, out: Array, out_at: int) -> None:
    _update_and_multiply(packed, ab, False, x, x_at, out, out_at)


@kernel(allocates=False)
def _after_pair(packed: Array, ab: Array, x: Array, x_at: int, out: Array) -> None:
    _update_and_multiply(packed, ab, True, x, x_at, out, 0)


@kernel(forceinline=True)
def _diagonal_tile(i: int) -> int:
    return i * (i + 12) // 2


@kernel(allocates=False)
def filter_covariance(
    packed: Array,
    start: int,
    rows: Array,
    turn: Array,
    noise: Array,
    weights: Array,
    gains: Array,
    spreads: Array,
    readout: Array,
    read: Array,
    ab: Array,
) -> None:
    """Advance the covariance P from step `start`, writing Pz to `gains` and z'Pz to `spreads`.

    If `read` has rows, it gets P times those of `readout`. `ab` is a (2, m) block of zeros.
    """
    run, size = rows.shape
    for step in range(len(weights)):
        k, at = (start + step) % run, step * size
        if k == 0:
            _turn_matrix(packed, turn)
            _turn_vectors(ab, turn)
        source = 4 * size * (k if start + step else run)
        for i in range(0, size, 4):
            _blend(packed, _diagonal_tile(i), 1.0, noise, source + 4 * i, 1.0, 16)
        _after_one(packed, ab, rows, k * size, gains, at)
        if len(read) > 0:
            _blend(ab, 0, 0.0, ab, 0, 0.0, size)
            _after_one(packed, ab, readout, k * size, read, at)
        spreads[step] = spread = max(_dot(gains, at, rows, k * size, size), 0.0)
        _blend(ab, 0, 0.0, gains, at, -weights[step] / (1 + weights[step] * spread), size)
        _blend(ab, size, 0.0, gains, at, 1.0, size)
    _after_one(packed, ab, rows, 0, gains, len(weights) * size)


@kernel(allocates=False)
def filter_means(
    states: Array, start: int, rows: Array, turn: Array, gains: Array, precisions: Array, y: Array
) -> None:
    """Advance the states of each series, and replace it by its errors of prediction."""
    run, size = rows.shape
    for step in range(len(precisions)):
        k = (start + step) % run
        if k == 0:
            _turn_vectors(states, turn)
        for j in range(len(y)):
            y[j, step] = error = y[j, step] - _dot(states, j * size, rows, k * size, size)
            _blend(states, j * size, 1.0, gains, step * size, error * precisions[step], size)


@kernel(allocates=False)
def smooth_means(
    sums: Array, start: int, rows: Array, turn: Array, gains: Array, precisions: Array, y: Array
) -> None:
    """Carry r back to step `start`, and take g'r from each error of prediction.

    Times the precision, that leaves the inverse of the series' covariance times the series.
    """
    run, size = rows.shape
    for step in range(len(precisions) - 1, -1, -1):
        k = (start + step) % run
        for j in range(len(y)):
            y[j, step] = error = y[j, step] - _dot(sums, j * size, gains, step * size, size)
            _blend(sums, j * size, 1.0, rows, k * size, error * precisions[step], size)
        if k == 0:
            _turn_vectors(sums, turn)


@kernel(allocates=False)
def smooth_covariance(
    packed: Array,
    start: int,
    rows: Array,
    turn: Array,
    gains: Array,
    precisions: Array,
    read: Array,
    forms: Array,
    tiles: Array,
    ab: Array,
    image: Array,
) -> None:
    """Carry N, the variance of r, back to step `start`, adding its diagonal tiles to `tiles`.

    `forms` gets g'Ng before each step is taken in; or if `read` has rows, their forms after.
    """
    run, size = rows.shape
    steps = len(precisions)
    _after_pair(packed, ab, gains, (steps - 1) * size, image)
    for step in range(steps - 1, -1, -1):
        k, at, precision = (start + step) % run, step * size, precisions[step]
        forms[step] = form = _dot(image, 0, gains, at, size)
        _blend(ab, 0, 0.0, rows, k * size, 1.0, size)
        _blend(ab, size, 0.0, rows, k * size, precision * (1 + precision * form) / 2, size)
        _blend(ab, size, 1.0, image, 0, -precision, size)
        if len(read) > 0:
            _after_pair(packed, ab, read, at, image)
            forms[step] = _dot(image, 0, read, at, size)
            _blend(ab, 0, 0.0, ab, 0, 0.0, size)
        _after_pair(packed, ab, gains, max(at - size, 0), image)
        target = 4 * size * (k if start + step else run)
        for i in range(0, size, 4):
            _blend(tiles, target + 4 * i, 1.0, packed, _diagonal_tile(i), 1.0, 16)
        if k == 0:
            _turn_matrix(packed, turn)
            _blend(ab, 0, 0.0, ab, 0, 0.0, size)
            _after_pair(packed, ab, gains, max(at - size, 0), image)


@kernel(allocates=False)
def covariance_times(
    rows: Array, turns: Array, noise: Array, u: Array, out: Array, ends: Array, sums: Array
) -> None:
    """Write K u, for the covariance K of the series that `noise` drives.

    `ends` is zeros with a row for each run. `sums` is zeros with a row for each step of a run, and
    two more: for r and for the state.
    """
    run, size = rows.shape
    for first in range((len(ends) - 1) * run, -1, -run):
        _blend(ends, first // run * size, 0.0, sums, run * size, 1.0, size)
        for k in range(min(run, len(u) - first)):
            _blend(sums, run * size, 1.0, rows, k * size, u[first + k], size)
        _turn_vectors(sums[run : run + 1], turns[1])
    state = (run + 1) * size
    for first in range(0, len(u), run):
        steps = min(run, len(u) - first)
        _blend(sums, steps * size, 0.0, ends, first // run * size, 1.0, size)
        for k in range(steps - 1, -1, -1):
            for i in range(k * size, (k + 1) * size, 4):
                store(sums, i, load(sums, i + size, 4) + load(rows, i, 4) * u[first + k])
        for k in range(steps):
            source, value = 4 * size * (k if first + k else run), splat(0.0, 4)
            for i in range(0, size, 4):
                shock = _mix(_tile(noise, source + 4 * i), _four(sums, k * size + i, 1))
                now = load(sums, state + i, 4) + shock
                store(sums, state + i, now)
                value += now * load(rows, k * size + i, 4)
            out[first + k] = _total(value)
        _turn_vectors(sums[run + 1 :], turns[0])
