"""Where a user's array lives, and the only two ways in which numbers cross to and from there."""

import sys
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._types import Array

_PLAIN = (np.ndarray, np.generic, float, int, str, list, tuple, type(None))


def is_tensor(value: Any) -> bool:
    """Whether it is PyTorch's, without importing that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(value: Any) -> bool:
    """Whether it is a dense array of CuPy's, without importing that."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_sparse_foreign(value: Any) -> bool:
    """Whether it is a sparse matrix of PyTorch or CuPy."""
    if is_tensor(value):
        return value.layout != sys.modules["torch"].strided
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and module.issparse(value)


def is_foreign(value: Any) -> bool:
    """Whether it is an array that may live on a device. Immutable ones are read by NumPy."""
    if isinstance(value, _PLAIN):
        return False
    if is_cupy(value) or is_tensor(value) or is_sparse_foreign(value):
        return True
    if not hasattr(type(value), "__array_namespace__"):
        return False
    from array_api_compat import is_writeable_array

    return is_writeable_array(value)


def detached(array: Any) -> Any:
    """The same numbers, with no record for automatic differentiation."""
    return array.detach().resolve_neg() if is_tensor(array) else array


class Device:
    """The library and the place of the array `like`. Work there is in double precision.

    `dtype` is the array's own, if it holds fractions.
    """

    def __init__(self, like: Any) -> None:
        from array_api_compat import array_namespace, device

        like = like.data if is_sparse_foreign(like) and not is_tensor(like) else like
        xp, place = array_namespace(like), device(like)
        dtype = like.dtype if xp.isdtype(like.dtype, "real floating") else xp.float64
        try:
            xp.empty(0, dtype=xp.float64, device=place)
        except (TypeError, ValueError):
            raise TypeError(
                f"the device {place} has no double precision, which the solvers need: move the "
                "arrays to the CPU"
            ) from None
        self._sample = xp.empty(0, dtype=dtype, device=place)  # unlike a module, it pickles
        if self.place != place:  # CuPy makes every array on its current device
            raise ValueError(
                f"the array is on {place}, but the current device is {self.place}: make this call "
                "inside `with array.device:`"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"_sample": self._sample}

    @cached_property
    def xp(self) -> Any:
        from array_api_compat import array_namespace

        return array_namespace(self._sample)

    @cached_property
    def place(self) -> Any:
        from array_api_compat import device

        return device(self._sample)

    @property
    def dtype(self) -> Any:
        return self._sample.dtype

    @property
    def eps(self) -> float:
        """The rounding error of `dtype`."""
        return float(self.xp.finfo(self.dtype).eps)

    @property
    def is_standard_only(self) -> bool:
        """Whether it may lack what PyTorch and CuPy add: sparse matrices, and ``a[index] = b``."""
        return not (is_tensor(self._sample) or is_cupy(self._sample))

    @property
    def is_cpu(self) -> bool:
        return "cpu" in str(self.place).lower()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.xp is other.xp and self.place == other.place

    def __hash__(self) -> int:
        return hash(self.xp)

    def __repr__(self) -> str:
        return f"{self.place} of {type(self._sample).__module__.partition('.')[0]}"

    def upload(self, array: Array) -> Any:
        """A copy of a NumPy array, here."""
        return self.xp.asarray(np.require(array, None, ("C", "W")), device=self.place, copy=True)

    def download(self, array: Any) -> Array:
        """A NumPy copy of an array that is here. It waits for all the work that is queued."""
        from array_api_compat import to_device

        if not self.is_standard_only:
            moved = np.asarray(to_device(detached(array), "cpu"))
            return np.array(moved, order="C", copy=self.is_cpu or None)
        return np.array(np.from_dlpack(array, device="cpu"), order="C")

    @cached_property
    def _held(self) -> dict[int, Any]:
        return {}

    def held(self, array: Any, upload: "Callable[[Any, Device], Any] | None" = None) -> Any:
        """As `upload`, but only once in the life of an array, which must not change."""
        if (key := id(array)) not in self._held:
            self._held[key] = upload(array, self) if upload else self.upload(array)
            weakref.finalize(array, _forget, weakref.ref(self), key)
        return self._held[key]


def _forget(reference: "weakref.ref[Device]", key: int) -> None:
    if (device := reference()) is not None:
        device._held.pop(key, None)
