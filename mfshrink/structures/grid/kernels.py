"""Loops over fields: stacks of 3-D grids whose rows are padded to a multiple of `LANES` cells.

Each loop covers a range of rows, so threads can share it. Loads run up to `LANES` cells past
either end of a field; what they find there is finite and is multiplied by zero.
"""

from typing import Any

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import load, splat, store
from mfshrink._types import Array

LANES = 4


@kernel(forceinline=True)
def _bend(x: Array, at: int, steps: Any, stiffness: Any, order: int) -> Any:
    """Entries of ``D' diag(stiffness) D x`` along the axis whose neighbours lie at `steps`.

    Differencing repeatedly keeps the digits that a multiplied-out stencil loses on smooth fields.
    """
    centre = load(x, at, LANES)
    left, right = load(x, at + steps[2], LANES), load(x, at + steps[3], LANES)
    before, after = centre - left, right - centre
    if order == 1:
        return stiffness[0] * before - stiffness[1] * after
    far_left, far_right = load(x, at + steps[1], LANES), load(x, at + steps[4], LANES)
    far_before, far_after = left - far_left, far_right - right
    low, middle, high = before - far_before, after - before, far_after - after
    if order == 2:
        return stiffness[0] * low + stiffness[2] * high - 2.0 * stiffness[1] * middle
    lowest = far_before - (far_left - load(x, at + steps[0], LANES))
    highest = (load(x, at + steps[5], LANES) - far_right) - far_after
    outer = stiffness[0] * (low - lowest) - stiffness[3] * (highest - high)
    return outer + 3.0 * (stiffness[2] * (high - middle) - stiffness[1] * (middle - low))


@kernel(forceinline=True)
def _neighbours(index: int, length: int, stride: int) -> Any:
    back, ahead = index, length - 1 - index
    return (
        -min(3, back) * stride,
        -min(2, back) * stride,
        -min(1, back) * stride,
        min(1, ahead) * stride,
        min(2, ahead) * stride,
        min(3, ahead) * stride,
    )


@kernel(forceinline=True)
def _four(values: Array, at: int, factor: float) -> Any:
    return (
        factor * values[at],
        factor * values[at + 1],
        factor * values[at + 2],
        factor * values[at + 3],
    )


@kernel(allocates=False)
def relax(
    out: Array,
    x: Array,
    rhs: Array,
    weights: Array,
    scale: Array,
    axes: Array,
    keep: float,
    step: float,
    orders: tuple[int, ...],
    start: int,
    stop: int,
) -> None:
    """Set ``out = keep * x + step * scale * (rhs - K x)``, or ``K x`` if `rhs` is empty.

    K is `weights` plus a penalty for each axis, of order ``len(orders)``. ``axes[a]`` holds the
    weight of each difference along axis a, after `order` zeros, and the mass of each cell.
    """
    order = len(orders)
    planes, rows, pitch = weights.shape
    stiffness, mass = axes[2, 0], axes[2, 1]
    plane_stiffness, row_stiffness = axes[0, 0], axes[1, 0]
    plane_mass, row_mass = axes[0, 1], axes[1, 1]
    plane, row = start // rows % planes, start % rows
    for line in range(start, stop):
        plane_steps = _neighbours(plane, planes, rows * pitch)
        row_steps = _neighbours(row, rows, pitch)
        across_planes = _four(plane_stiffness, plane, row_mass[row])
        across_rows = _four(row_stiffness, row, plane_mass[plane])
        line_mass = plane_mass[plane] * row_mass[row]
        first_cell = (plane * rows + row) * pitch
        for column in range(0, pitch, LANES):
            at, cell = line * pitch + column, first_cell + column
            across = _bend(x, at, row_steps, across_rows, order)
            if planes > 1:
                across += _bend(x, at, plane_steps, across_planes, order)
            within = (
                load(stiffness, column, LANES),
                load(stiffness, column + 1, LANES),
                load(stiffness, column + 2, LANES),
                load(stiffness, column + 3, LANES),
            )
            along = _bend(x, at, (-3, -2, -1, 1, 2, 3), within, order)
            centre = load(x, at, LANES)
            value = across * load(mass, column, LANES) + along * line_mass
            value += load(weights, cell, LANES) * centre
            if rhs.size:
                residual = load(rhs, at, LANES) - value
                value = keep * centre + step * load(scale, cell, LANES) * residual
            store(out, at, value)
        row += 1
        if row == rows:
            plane, row = (plane + 1) % planes, 0


@kernel(allocates=False)
def scale_cells(out: Array, x: Array, scale: Array, step: float, start: int, stop: int) -> None:
    """Set ``out = step * scale * x``."""
    planes, rows, pitch = scale.shape
    for line in range(start, stop):
        at, cell = line * pitch, line % (planes * rows) * pitch
        for column in range(0, pitch, LANES):
            factor = step * load(scale, cell + column, LANES)
            store(out, at + column, factor * load(x, at + column, LANES))


@kernel(allocates=False)
def mix_rows(
    out: Array, x: Array, sources: Array, shares: Array, scale: Array, start: int, stop: int
) -> None:
    """Set row i of each grid in `out` to the sum of ``shares[i]`` times rows ``sources[i]`` of `x`.

    Unless `scale` is empty, that sum is multiplied by it and added to `out` instead.
    """
    pitch = out.shape[3]
    rows, terms = sources.shape
    for line in range(start, stop):
        grid, row = divmod(line, rows)
        origin = grid * x.shape[1] * x.shape[2] * pitch
        for column in range(0, pitch, LANES):
            total = splat(0.0, LANES)
            for term in range(terms):
                at = origin + sources[row, term] * pitch + column
                total += shares[row, term] * load(x, at, LANES)
            at = line * pitch + column
            if scale.size:
                total = load(out, at, LANES) + total * load(scale, row * pitch + column, LANES)
            store(out, at, total)


@kernel(allocates=False)
def mix_columns(out: Array, x: Array, sources: Array, shares: Array, start: int, stop: int) -> None:
    """Set cell j of each row of `out` to the sum of ``shares[j]`` times cells ``sources[j]``."""
    (columns, terms), pitch, source_pitch = sources.shape, out.shape[3], x.shape[3]
    for line in range(start, stop, 4):
        # Four rows share each look-up in the tables.
        second, third, fourth = (
            min(line + 1, stop - 1),
            min(line + 2, stop - 1),
            min(line + 3, stop - 1),
        )
        for column in range(pitch):
            a = b = c = d = splat(0.0, 1)
            for term in range(terms if column < columns else 0):
                source, share = sources[column, term], shares[column, term]
                a += share * load(x, line * source_pitch + source, 1)
                b += share * load(x, second * source_pitch + source, 1)
                c += share * load(x, third * source_pitch + source, 1)
                d += share * load(x, fourth * source_pitch + source, 1)
            store(out, line * pitch + column, a)
            store(out, second * pitch + column, b)
            store(out, third * pitch + column, c)
            store(out, fourth * pitch + column, d)
