"""The product of many factors ``1 - q + q t``, by a tree of direct convolutions."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, splat, store
from mfshrink._types import Array

_LANES = 8
_BLOCK = 4 * _LANES


@kernel(allocates=False)
def _leaves(chances: Array, floor: float, rows: Array) -> int:
    """Multiply out every `_LANES`-th factor in each lane; returns the number of rows in use."""
    top = 0
    store(rows, 0, splat(1.0, _LANES))
    for start in range(0, chances.size, _LANES):
        chance = load(chances, start, _LANES)
        rest = 1.0 - chance
        carry = splat(0.0, _LANES)
        for row in range(top + 1):
            old = load(rows, row * _LANES, _LANES)
            store(rows, row * _LANES, old * rest + carry)
            carry = old * chance
        spare = (top + 1) * _LANES
        store(rows, spare, carry)
        grown = False
        for lane in range(_LANES):
            grown |= rows[spare + lane] > floor
        top += grown
    return top + 1


@kernel(allocates=False)
def _convolve(left: Array, right: Array, padded: Array, out: Array) -> int:
    """Four vectors of outputs stay in registers while `left` streams past them."""
    for i in range(_BLOCK):
        padded[i] = padded[_BLOCK + right.size + i] = 0.0
    for i in range(right.size):
        padded[_BLOCK + i] = right[i]
    size = left.size + right.size - 1
    for start in range(0, size, _BLOCK):
        a = b = c = d = splat(0.0, _LANES)
        for i in range(max(0, start - right.size + 1), min(left.size, start + _BLOCK)):
            factor, at = left[np.uintp(i)], _BLOCK + start - i
            a += factor * load(padded, at, _LANES)
            b += factor * load(padded, at + _LANES, _LANES)
            c += factor * load(padded, at + 2 * _LANES, _LANES)
            d += factor * load(padded, at + 3 * _LANES, _LANES)
        store(out, start, a)
        store(out, start + _LANES, b)
        store(out, start + 2 * _LANES, c)
        store(out, start + 3 * _LANES, d)
    return size


@kernel
def _product(chances: Array, leaf: int, floor: float, space: Array) -> tuple[int, int]:
    """Leaves go on a stack and merge like the digits of a binary counter."""
    stack, padded, out = space[0], space[1], space[2]
    rows, batch = np.empty((leaf + 2) * _LANES), np.empty(leaf * _LANES)
    ends = np.zeros(66, np.intp)
    depth = shift = pushed = 0
    for start in range(0, chances.size, batch.size):
        part = chances[start : start + batch.size]
        last = start + batch.size >= chances.size
        if part.size < batch.size:
            for i in range(batch.size):
                batch[i] = part[i] if i < part.size else 0.0
            part = batch
        height = _leaves(part, floor, rows)
        for lane in range(_LANES):
            for row in range(height):
                stack[ends[depth] + row] = rows[row * _LANES + lane]
            depth += 1
            ends[depth] = ends[depth - 1] + height
            pushed += 1
            digits = 0 if last and lane == _LANES - 1 else pushed
            while depth > 1 and digits % 2 == 0:
                base, middle = ends[depth - 2], ends[depth - 1]
                stop = _convolve(stack[base:middle], stack[middle : ends[depth]], padded, out)
                first = 0
                while out[first] < floor:
                    first += 1
                while out[stop - 1] < floor:
                    stop -= 1
                for i in range(stop - first):
                    stack[base + i] = out[first + i]
                shift += first
                depth -= 1
                ends[depth] = base + stop - first
                digits //= 2
    return shift, ends[1]


def product(chances: Array, floor: float) -> tuple[int, Array]:
    """The lowest power kept and the coefficients from there on, for chances in [0, 1]."""
    leaf = 256
    # By Hoeffding's bound m factors keep at most this many coefficients above the floor. The
    # stack holds one product per power of two, which comes to under five times as many.
    widest = int(np.sqrt(-2 * np.log(floor) * chances.size)) + leaf + 2
    space = np.empty((3, 5 * widest + 64 * _BLOCK))
    shift, size = _product(np.require(chances, requirements=("C", "W")), leaf, floor, space)
    return shift, space[0, :size].copy()
