"""The operations that an iteration runs on its blocks, wherever those live.

NumPy's blocks go to kernels that repay compiling, and others through each function's formula.
A number for each column stays where the block is, so that a device is not waited for.
"""

from functools import cache
from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import resident_products, scale_by, unit_columns
from mfshrink._devices.block import DeviceBlock, beside
from mfshrink._devices.device import Device
from mfshrink._kernels.patience import kernels_repay
from mfshrink._types import Array


@cache
def _kernels() -> Any:
    """Loading numba is slow, and small problems never iterate."""
    from mfshrink._kernels import blocks

    return blocks


def is_compiled(block: Array) -> bool:
    """Whether the kernels take this block. A call of the formula costs a few thousand entries."""
    return isinstance(block, np.ndarray) and kernels_repay(2 * block.size + 3000)


def column_dots(left: Array, right: Array) -> Array:
    """The inner product of each column of `left` with the same column of `right`."""
    if is_compiled(left):
        return _kernels().column_dots(left, right)
    return resident_products(left, right)


def combine(target: Array, keep: Array | float, source: Array, add: Array | float) -> Array:
    """Set ``target = keep * target + add * source``, and return its squared column norms."""
    if is_compiled(target):
        return _kernels().combine(target, keep, source, add)
    if np.ndim(keep) or keep != 1:
        target *= keep
    if np.ndim(add) or add != 0:
        target += source if not np.ndim(add) and add == 1 else add * source
    return resident_products(target, target)


def scale_rows(block: Array, factors: Array) -> Array:
    """``factors[:, None] * block``, for factors that never change."""
    return _kernels().scale_rows(block, factors) if is_compiled(block) else scale_by(block, factors)


def finish_gram(
    out: Array, centres: Array, totals: Array, scales: Array, shifts: Array, block: Array
) -> Array:
    """Overwrite `out` with ``scales * (out - outer(centres, totals)) + shifts * block``."""
    if is_compiled(out):
        return _kernels().finish_gram(out, centres, totals, scales, shifts, block)
    out -= np.outer(beside(centres, out), totals)
    out *= beside(scales, out)[:, None]
    out += scale_by(block, shifts)
    return out


def orthonormalised(block: Array) -> tuple[Array, Array]:
    """The thin QR factorisation, which may overwrite the block."""
    if isinstance(block, np.ndarray):
        return scipy.linalg.qr(block, overwrite_a=True, mode="economic")
    return np.linalg.qr(block)


def unit_block(size: int, positions: Array | slice, device: Device | None) -> Any:
    """`unit_columns`, made on the device if there is one."""
    if device is None:
        return unit_columns(size, positions)
    if isinstance(positions, slice):
        positions = np.arange(positions.start, positions.stop)
    rows = DeviceBlock(device.xp.arange(size, device=device.place), device)
    return 1.0 * (rows[:, None] == positions)
