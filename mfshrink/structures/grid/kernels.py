"""Loops over stacks of grids, each over a range of slabs or rows, so that threads can share it.

`fields.py` has the layouts; here all arrays are flat. A stencil reads from a ring of the last few
slabs, which stays in the cache. Its loads run past the ends of a row: what they find is finite, and
is multiplied by 0. The order is ``len(orders)``, so that it is known on compiling.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.tracing import each, traced
from mfshrink._types import Array

Whole = tuple[int, ...]
MARGIN = 32  # cells around the work space, for alignment and for loads that overrun


@traced
def _copy(out: Any, to: Any, x: Any, at: Any, counts: Any, factor: Any) -> None:
    """Scale and convert a row. `to` and `at` are starts and strides, and `counts` are the cells
    that may be taken as vectors and all the cells.
    """
    for j in each(0, counts[0], 8):
        out[to[0] + j] = factor * x[at[0] + j]
    for j in each(counts[0], counts[1]):
        out[to[0] + to[1] * j] = factor * x[at[0] + at[1] * j]


@traced
def _move(out: Any, to: Any, x: Any, at: Any, count: Any) -> None:
    for j in each(0, count, x.lanes):
        out[to + j] = x[at + j]


@traced
def _clear(out: Any, start: Any, stop: Any) -> None:
    for j in each(start, stop):
        out[j] = 0


@traced
def _mix(out: Any, to: Any, x: Any, at: Any, pitch: Any, mixing: Any, row: Any, count: Any) -> None:
    """Sum the shares of rows of x that one row of a table names. It has an even number of terms."""
    sources, shares, terms = mixing

    def two(first: Any, keep: bool) -> None:
        starts = [at + sources[first + k] * pitch for k in (0, 1)]
        factors = [shares[first + k].as_float(x.kind) for k in (0, 1)]
        for j in each(0, count, x.lanes):
            total = factors[0] * x[starts[0] + j] + factors[1] * x[starts[1] + j]
            out[to + j] = out[to + j] + total if keep else total

    two(row * terms, False)
    for term in each(2, terms, step=2):
        two(row * terms + term, True)


@kernel(forceinline=True)
def _origin(rings: Array) -> Any:
    """The last index within the margin that starts a cache line."""
    return MARGIN - np.intp(rings.ctypes.data & 63) // rings.itemsize


def _total(terms: list[Any]) -> Any:
    return sum(terms[1:], terms[0])


def _neighbours(slots: Any, at: Any, axis: Any, order: int) -> list[Any]:
    """Where the rows lie that are up to `order` steps from a row along an axis."""
    return [at + slots[axis + k] - slots[axis + order] for k in range(2 * order + 1)]


def _bend(values: list[Any], stiffness: list[Any]) -> Any:
    """An entry of ``D' diag(stiffness) D x``, from the entries of x around it.

    Differencing repeatedly keeps the digits that a multiplied-out stencil loses on smooth fields.
    """
    order = len(stiffness) - 1
    for _ in range(order):
        values = [right - left for left, right in pairwise(values)]
    signed = [(-1) ** k * math.comb(order, k) * weight for k, weight in enumerate(stiffness)]
    return _total([factor * value for factor, value in zip(signed, values, strict=True)])


@traced
def _multiply_row(
    rings: Any, places: Any, lam: Any, table: Any, slots: Any, axes: Any, columns: Any, orders: Any
) -> None:
    """`axes` are where the tables hold the slab, in a volume the row, and the first column."""
    (line, weights, at), (*others, first), order = places, axes, len(orders)
    across = [
        (_neighbours(slots, at, axis, order), [table[axis + k] for k in range(order + 1)])
        for axis in others
    ]
    for j in each(0, columns, rings.lanes):
        values = [rings[at + j + k] for k in range(-order, order + 1)]
        total = _bend(values, [table[first + j + k] for k in range(order + 1)])
        for starts, stiffness in across:
            total += _bend([rings[start + j] for start in starts], stiffness)
        rings[line + j] = lam * total + rings[weights + j] * values[order]


@kernel(allocates=False)
def multiply(
    out: Array,
    block: Array,
    strides: Whole,
    weights: Array,
    lam: float,
    table: Array,
    grids: int,
    sizes: Whole,
    slots: Array,
    orders: Whole,
    rings: Array,
    start: int,
    stop: int,
) -> None:
    """Set ``out = (W + lam P) block`` on the finest grid. Empty `weights` stand for 0."""
    order, (slabs, rows, columns, pitch, row_zero, column_zero, _, _) = len(orders), sizes
    line, (down, across, along) = _origin(rings), strides
    held, ring = line + pitch, line + 2 * pitch
    counts = columns // 8 * 8 * (along == 1), columns
    for grid in range(grids):
        for slab in range(start - 2 * order, stop):
            for row in range(rows * (0 <= slab + order < slabs)):
                at = ring + slots[slab + 2 * order] + row * pitch
                place = grid + (slab + order) * down + row * across
                _copy(rings, (at, 1), block, (place, along), counts, 1.0)
            for row in range(rows * (slab >= start)):
                place = slab * down + row * across
                if weights.size:
                    _copy(rings, (held, 1), weights, (place // grids, along // grids), counts, 1.0)
                places = line, held, ring + slots[slab + order] + row * pitch
                if rows > 1:
                    axes = slab, row_zero + row, column_zero
                    _multiply_row(rings, places, lam, table, slots, axes, columns, orders)
                else:
                    plane = slab, column_zero
                    _multiply_row(rings, places, lam, table, slots, plane, columns, orders)
                _copy(out, (grid + place, along), rings, (line, 1), counts, 1.0)


@traced
def _begin(rings: Any, new: Any, given: Any, step: Any, cells: Any, cell: Any, pitch: Any) -> None:
    for j in each(0, pitch, rings.lanes):
        rings[new + j] = step.as_float(rings.kind) * cells[cell + j] * rings[given + j]


@traced
def _correct(rings: Any, new: Any, x: Any, at: Any, cells: Any, cell: Any, pitch: Any) -> None:
    for j in each(0, pitch, rings.lanes):
        rings[new + j] = x[at + j] + cells[cell + j] * rings[new + j]


@traced
def _relax(
    rings: Any, rule: Any, cells: Any, table: Any, slots: Any, row: Any, axes: Any, orders: Any
) -> None:
    """Set a new row to ``keep * x + step * scale * (rhs - K x)``.

    The stencil is multiplied out, which in a smoother costs no more digits than storing x does.
    From `left` to `right` it does not change, and so stays in registers.
    """
    (keep, step, scale), order = rule, len(orders)
    new, at, given, cell, span, left, right, columns = row
    keep, step = keep.as_float(rings.kind), step.as_float(rings.kind)

    def band(axis: Any) -> list[Any]:
        """The row of an axis's penalty matrix, and then the mass."""
        return [table[axis + span * k] for k in range(2 * order + 2)]

    *others, first = axes
    bands = [band(axis) for axis in others]
    starts = [*(_neighbours(slots, at, axis, order) for axis in others)]
    starts.append([at + k for k in range(-order, order + 1)])

    def run(start: Any, stop: Any, even: list[Any] | None) -> None:
        for j in each(start, stop, rings.lanes):
            every = [*bands, even or band(first + j)]
            centre, own, parts = rings[at + j], [], []
            for axis, (entries, places) in enumerate(zip(every, starts, strict=True)):
                mass = math.prod(other[-1] for other in every[:axis] + every[axis + 1 :])
                taps = [mass * entry for entry in entries[:-1]]
                terms = [tap * rings[place + j] for tap, place in zip(taps, places, strict=True)]
                own.append(taps[order])
                parts.append(_total(terms[:order] + terms[order + 1 :]))
            image = (cells[cell + j] + _total(own)) * centre + _total(parts)
            rings[new + j] = keep * centre + step * cells[scale + j] * (rings[given + j] - image)

    run(0, left, None)
    run(left, right, band(first + left))
    run(right, columns, None)


@kernel(allocates=False)
def smooth(
    result: Array,
    block: Array,
    strides: Whole,
    units: Array,
    rhs: Array,
    x: Array,
    out: Array,
    correction: Array,
    mixing: Any,
    cells: Array,
    steps: Array,
    even: tuple[int, int],
    table: Array,
    grids: int,
    sizes: Whole,
    slots: Array,
    orders: Whole,
    rings: Array,
    start: int,
    stop: int,
) -> None:
    """Take the steps ``x += step * inverse * (rhs - K x)``, all in one pass over memory.

    With no `correction` they start from 0. If `x` is not empty it then gets their result, and `out`
    the freedom times its residual. With a `correction`, whose rows are still to be mixed, they
    start from `x` plus the freedom times that. On the finest grid the blocks `block` and `result`,
    scaled by `units`, take the place of `rhs` and of the answer in `out`.

    Each stage follows `order` slabs behind the last, and covers what later stages need of it.
    """
    order, (slabs, rows, columns, pitch, row_zero, column_zero, span, ring) = len(orders), sizes
    size, origin, (down, across, along) = slabs * rows * pitch, _origin(rings), strides
    counts = columns // 8 * 8 * (along == 1), columns
    is_first = correction.size == 0
    is_last = x.size == 0 or not is_first
    stages = len(steps) - (is_first and is_last)
    for grid in range(grids):
        for front in range(start - stages * order, stop + stages * order):
            for stage in range(stages + 1):
                slab = front - stage * order
                is_needed = 0 <= slab < slabs and slab >= start - (stages - stage) * order
                for row in range(rows * is_needed):
                    given, line = origin + slots[slab + order] + row * pitch, slab * rows + row
                    new, old = given + ring * (1 + (stage & 1)), given + ring * (2 - (stage & 1))
                    cell, place = line * pitch, (grid + slab * down + row * across, along)
                    at = grid * size + cell
                    if stage == 0:
                        if block.size:
                            _copy(rings, (given, 1), block, place, counts, units[grid])
                        else:
                            _move(rings, given, rhs, at, pitch)
                        if is_first:
                            _begin(rings, new, given, steps[0], cells, size + cell, pitch)
                        else:
                            first = grid * (correction.size // grids)
                            _mix(rings, new, correction, first, pitch, mixing, line, pitch)
                            _correct(rings, new, x, at, cells, 2 * size + cell, pitch)
                    else:
                        if stage < stages or is_last:
                            rule = 1.0, steps[stage - 1 + is_first], size + cell
                        else:
                            _move(x, at, rings, old, pitch)
                            rule = 0.0, 1.0, 2 * size + cell
                        here = new, old, given, cell, span, even[0], even[1], columns
                        axes, plane = (slab, row_zero + row, column_zero), (slab, column_zero)
                        if rows > 1:
                            _relax(rings, rule, cells, table, slots, here, axes, orders)
                        else:
                            _relax(rings, rule, cells, table, slots, here, plane, orders)
                    if stage == stages and block.size and is_last:
                        _copy(result, place, rings, (new, 1), counts, units[grids + grid])
                    elif stage == stages:
                        _move(out, at, rings, new, pitch)


@traced
def _weigh_row(
    cells: Any, at: Any, size: Any, table: Any, axes: Any, span: Any, *rest: Any
) -> None:
    fading, pitch = rest[0].as_float(cells.kind), rest[1]
    (slab_mass, slab_sum), (mass, total) = ((table[a], table[a + span]) for a in axes[:2])
    across, along = slab_sum * mass + slab_mass * total, slab_mass * mass
    for j in each(0, pitch, cells.lanes):
        weight, (masses, sums, real) = (
            cells[at + j],
            (table[axes[2] + span * k + j] for k in (0, 1, 2)),
        )
        bound = across * masses + along * sums
        freedom = real * fading * bound / (weight + fading * bound)
        for k, value in enumerate((real / (weight + bound), freedom, weight * freedom), 1):
            cells[at + size * k + j] = value


@kernel(allocates=False)
def weigh(
    cells: Array,
    block: Array,
    strides: Whole,
    unit: float,
    fading: float,
    easy: float,
    table: Array,
    sizes: Whole,
    start: int,
    stop: int,
) -> bool:
    """Fill `cells` from its weights, which on the finest grid are first read from the `block`.

    `table` starts at the masses. Return whether every weight is over the share `easy` of its bound.
    """
    (slabs, rows, columns, pitch, row_zero, column_zero, span), is_easy = sizes, True
    size, (down, across, along) = slabs * rows * pitch, strides
    counts = columns // 8 * 8 * (along == 1), columns
    for slab in range(start, stop):
        for row in range(rows):
            at = (slab * rows + row) * pitch
            if block.size:
                _copy(cells, (at, 1), block, (slab * down + row * across, along), counts, unit)
                _clear(cells, at + columns, at + pitch)
            _weigh_row(
                cells, at, size, table, (slab, row_zero + row, column_zero), span, fading, pitch
            )
            for cell in range(at, at + columns * is_easy):
                if cells[cell] * cells[size + cell] <= easy:
                    is_easy = False
                    break
    return is_easy


@kernel(allocates=False)
def transfer(
    out: Array, x: Array, rows: Any, columns: Any, sizes: Whole, lines: Array, start: int, stop: int
) -> None:
    """Map a field to another grid: by a table for the `rows`, and by a `Filter` along each."""
    count, size, source_pitch, length, pitch, phases, step = sizes
    mixed = _origin(lines)
    filtered = mixed + source_pitch + MARGIN
    for line in range(start, stop):
        grid = line // count
        _mix(lines, mixed, x, grid * size, source_pitch, rows, line - grid * count, source_pitch)
        for phase in range(phases):
            cells = (length - phase + phases - 1) // phases
            _mix(lines, filtered, lines, mixed, 1, columns, phase, cells * step)
            counts = cells // 8 * 8 * (phases * step == 1), cells
            _copy(out, (line * pitch + phase, phases), lines, (filtered, step), counts, 1.0)
        _clear(out, line * pitch + length, (line + 1) * pitch)
