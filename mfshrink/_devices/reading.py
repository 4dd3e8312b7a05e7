"""Reading a user's matrix that lives on a device."""

from typing import Any

import numpy as np

from mfshrink._arrays import EPS
from mfshrink._checks import check_finite_sparse, finite_array
from mfshrink._devices.block import as_block, downloaded, to_host
from mfshrink._devices.device import Device, is_foreign, is_sparse_foreign
from mfshrink._devices.sparse import DeviceSparse, as_sparse


def device_matrix(given: Any, name: str) -> Any:
    """A `DeviceBlock` or `DeviceSparse`. A dense one may share the user's memory."""
    matrix = as_sparse(given, name) if is_sparse_foreign(given) else as_block(given, name)
    if len(matrix.shape) != 2:
        raise ValueError(f"{name} must have 2 axes, not shape {matrix.shape}")
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}")
    return matrix


def require_finite(matrix: Any, name: str) -> None:
    """Refuse NaN and infinity. Only a matrix that has some is downloaded, to say where."""
    if isinstance(matrix, DeviceSparse):
        if not np.isfinite(matrix.data).all():
            check_finite_sparse(matrix.downloaded(), name)
    elif not np.isfinite(matrix).all():
        finite_array(to_host(matrix), name)


def host_matrix(given: Any, name: str) -> Any:
    """A user's array, dense or sparse, as NumPy's or SciPy's if it is on a device.

    It keeps its precision, which says how far rounding has blurred it.
    """
    if not is_foreign(given):
        return given
    own = (
        as_sparse(given, name).downloaded() if is_sparse_foreign(given) else downloaded(given, name)
    )
    return own.astype(np.float32) if Device(given).eps > EPS else own
