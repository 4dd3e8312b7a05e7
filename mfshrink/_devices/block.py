"""A block that lives on a device, for the code that is written for NumPy's.

It takes part in NumPy's dispatch (NEP 13 and 18), and hands each operation to the array API
namespace of its library. A NumPy operand is uploaded. Nothing comes back but through `to_host`:
any other conversion raises, also where the device is really the CPU.
"""

import math
import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mfshrink._devices.device import Device, detached, is_cupy, is_foreign, is_sparse_foreign
from mfshrink._types import Array

_STANDARD_NAMES = {"absolute": "abs", "power": "pow", "invert": "logical_not", "rint": "round"}
_IN_PLACE = {"add": operator.iadd, "subtract": operator.isub, "multiply": operator.imul}
_SINGLE = float(np.finfo(np.float32).eps)
_ON_MASKS = ("bitwise_and", "bitwise_or", "invert")


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(self: "DeviceBlock", axis: Any = None, keepdims: bool = False) -> Any:
        result = self.call(name, self, axis=axis, keepdims=keepdims)
        return to_host(result).item() if axis is None else result

    return reduce


class DeviceBlock(NDArrayOperatorsMixin):
    """An `array` of the `device`. A reduction over every axis gives a Python number."""

    def __init__(self, array: Any, device: Device) -> None:
        self.array, self.device = array, device
        self.shape: tuple[int, ...] = tuple(array.shape)

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(f"this step needs the CPU, but its arrays are on {self.device}")

    def __repr__(self) -> str:
        return f"DeviceBlock({self.shape}, on {self.device})"

    def _own(self, value: Any, as_number: bool = False) -> Any:
        """An operand, as the library takes it."""
        xp = self.device.xp
        if isinstance(value, DeviceBlock):
            array = value.array
        elif isinstance(value, np.ndarray):
            array = self.device.upload(value)
        else:  # filling does not wait for the device, as a copy would
            return xp.full((), float(value), dtype=xp.float64, device=self.device.place)
        is_number = not as_number or array.dtype in (xp.float64, xp.complex128)
        return array if is_number else xp.astype(array, xp.float64)

    def call(self, name: str, *operands: Any, **options: Any) -> Any:
        """The standard's function of this name."""
        is_on_masks = name in ("any", "all", "where")
        arrays = (self._own(value, not is_on_masks) for value in operands)
        return DeviceBlock(getattr(self.device.xp, name)(*arrays, **options), self.device)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, (out,) = ufunc.__name__, options.pop("out", (None,))
        if method != "__call__" or options or isinstance(out, np.ndarray):
            return NotImplemented
        arrays = [self._own(value, name not in _ON_MASKS) for value in inputs]
        if out is inputs[0] and name in _IN_PLACE:
            _IN_PLACE[name](*arrays)
            return out
        result = getattr(self.device.xp, _STANDARD_NAMES.get(name, name))(*arrays)
        if out is None:
            return DeviceBlock(result, self.device)
        out.array[...] = result
        return out

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        own = _FUNCTIONS.get(function)
        return NotImplemented if own is None else own(self, *args, **options)

    def _index(self, index: Any) -> tuple[Any, ...]:
        """The standard wants every axis accounted for, and no slice past an end."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(part is ... for part in parts):
            return tuple(parts)
        places = (at for at, part in enumerate(parts) if part is not None)
        for at, length in zip(places, self.shape, strict=False):
            if isinstance(part := parts[at], slice):
                start, stop, step = part.indices(length)
                parts[at] = slice(start, stop, step) if start < stop else slice(0, 0)
        return (*parts, ...)

    def __getitem__(self, index: Any) -> Any:
        *others, last = index if isinstance(index, tuple) else (index,)
        if not isinstance(last, np.ndarray):
            return DeviceBlock(self.array[self._index(index)], self.device)
        positions = self.device.held(np.flatnonzero(last) if last.dtype == bool else last)
        axis = self.ndim - 1 if others and others[0] is ... else len(others)
        taken = DeviceBlock(self.device.xp.take(self.array, positions, axis=axis), self.device)
        return taken[(*others, slice(None))]

    def __setitem__(self, index: Any, value: Any) -> None:
        *others, last = index if isinstance(index, tuple) else (index,)
        if not isinstance(last, np.ndarray):
            self.array[self._index(index)] = self._own(value, True)
        elif len(positions := np.flatnonzero(last) if last.dtype == bool else last):
            self._put(self.device.held(positions), self._own(value, True), len(others))

    def _put(self, positions: Any, values: Any, axis: int) -> None:
        if not self.device.is_standard_only:
            self.array[(*[slice(None)] * axis, positions)] = values
            return
        xp, (count,) = self.device.xp, positions.shape
        every, order = xp.arange(self.shape[axis], device=self.device.place), xp.argsort(positions)
        slots = xp.take(order, xp.searchsorted(positions, every, sorter=order) % count)
        is_set = xp.reshape(xp.take(positions, slots) == every, (-1, *[1] * (self.ndim - axis - 1)))
        values = xp.broadcast_to(values, (*self.shape[:axis], count, *self.shape[axis + 1 :]))
        self.array[...] = xp.where(is_set, xp.take(values, slots, axis=axis), self.array)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(to_host(self))

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    nbytes = property(lambda self: 8 * self.size)
    T = property(lambda self: self.transpose(*reversed(range(self.ndim))))
    mT = property(lambda self: self.transpose(*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))
    real = property(lambda self: self.call("real", self))
    imag = property(lambda self: self.call("imag", self))
    sum, mean, max, min, any, all = map(_reduction, ("sum", "mean", "max", "min", "any", "all"))

    def copy(self, order: str = "C") -> Any:
        """A copy whose rows are contiguous."""
        xp = self.device.xp
        array = xp.empty(self.shape, dtype=self.array.dtype, device=self.device.place)
        array[...] = self.array
        return DeviceBlock(array, self.device)

    def astype(self, _: type[np.float64]) -> Any:
        return 1.0 * self

    def clip(self, low: Any, high: Any = np.inf) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def take(self, positions: Array, axis: int) -> Any:
        return self[(*[slice(None)] * axis, positions)]

    def reshape(self, *shape: Any) -> Any:
        lengths = shape[0] if isinstance(shape[0], tuple) else shape
        return DeviceBlock(self.device.xp.reshape(self.array, lengths), self.device)

    def transpose(self, *axes: int) -> Any:
        return DeviceBlock(self.device.xp.permute_dims(self.array, axes), self.device)

    def diagonal(self) -> Any:
        return self.extension("linalg", "diagonal")

    def extension(self, module: str, name: str, **options: Any) -> Any:
        """A function of the standard's `linalg` or `fft`."""
        # Unless it is asked to raise, CuPy returns a factor that failed.
        with (
            import_module("cupyx").errstate(linalg="raise")
            if is_cupy(self.array)
            else nullcontext()
        ):
            found = getattr(getattr(self.device.xp, module), name)(self.array, **options)
        if isinstance(found, tuple):
            return tuple(DeviceBlock(part, self.device) for part in found)
        return DeviceBlock(found, self.device)

    def joined(self, name: str, parts: Any, axis: int) -> Any:
        arrays = [self._own(part, True) for part in parts]
        return DeviceBlock(getattr(self.device.xp, name)(arrays, axis=axis), self.device)

    def filled(self, value: float, shape: tuple[int, ...] | None = None) -> Any:
        xp, shape = self.device.xp, self.shape if shape is None else tuple(map(int, shape))
        array = xp.full(shape, value, dtype=xp.float64, device=self.device.place)
        return DeviceBlock(array, self.device)


def _of_complex(name: str, own: DeviceBlock, block: DeviceBlock, **options: Any) -> Any:
    xp = own.device.xp
    amounts = DeviceBlock(xp.astype(block.array, xp.complex128, copy=False), own.device)
    return amounts.extension("fft", name, **options)


def _einsum(own: DeviceBlock, subscripts: str, *operands: Any) -> Any:
    """For operands whose letters are in one order, which the result keeps."""
    given, _, kept = subscripts.partition("->")
    letters = list(dict.fromkeys(given.replace(",", "")))
    product: Any = math.prod(
        to_device(operand, own.device)[tuple(slice(None) if c in has else None for c in letters)]
        for operand, has in zip(operands, given.split(","), strict=True)
    )
    return product.sum(tuple(at for at, c in enumerate(letters) if c not in kept) if kept else None)


# Each takes the block that was asked, and then the arguments of NumPy's function.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda _, block: block.shape,
    np.ndim: lambda _, block: block.ndim,
    np.may_share_memory: lambda _, first, second: first is second,
    np.zeros_like: lambda _, block, shape=None: block.filled(0.0, shape),
    np.empty_like: lambda _, block, shape=None: block.filled(0.0, shape),
    np.ones_like: lambda _, block, shape=None: block.filled(1.0, shape),
    np.where: lambda own, *operands: own.call("where", *operands),
    np.stack: lambda own, parts, axis=0: own.joined("stack", parts, axis),
    np.concatenate: lambda own, parts, axis=0: own.joined("concat", parts, axis),
    np.hstack: lambda own, parts: own.joined("concat", parts, min(1, own.ndim - 1)),
    np.vstack: lambda own, parts: own.joined("concat", parts, 0),
    np.fft.rfftn: lambda _, block, **options: block.extension("fft", "rfftn", **options),
    np.fft.irfftn: partial(_of_complex, "irfftn"),
    np.fft.fftn: partial(_of_complex, "fftn"),
    np.clip: lambda _, block, low, high: block.clip(low, high),
    np.count_nonzero: lambda _, block, axis=None: to_host((block != 0).sum(axis)),
    np.vdot: lambda _, left, right: (left * right).sum(),
    np.broadcast_to: lambda own, block, shape: DeviceBlock(
        own.device.xp.broadcast_to(block.array, shape), own.device
    ),
    np.broadcast_arrays: lambda own, *blocks: [
        np.broadcast_to(to_device(block, own.device), np.broadcast_shapes(*map(np.shape, blocks)))
        for block in blocks
    ],
    np.einsum: _einsum,
    np.tensordot: lambda own, left, right, axes: own.call("tensordot", left, right, axes=axes),
    np.outer: lambda _, left, right: left[:, None] * right,
    np.linalg.cholesky: lambda _, matrix: matrix.extension("linalg", "cholesky"),
    np.linalg.eigvalsh: lambda _, matrix: matrix.extension("linalg", "eigvalsh"),
    np.linalg.eigh: lambda _, matrix: matrix.extension("linalg", "eigh"),
    np.linalg.inv: lambda _, matrix: matrix.extension("linalg", "inv"),
    np.linalg.qr: lambda _, matrix: matrix.extension("linalg", "qr"),
    np.linalg.norm: lambda _, block, axis=None: np.sqrt(to_host((block * block).sum(axis))),
}


def device_of(block: Any) -> Device | None:
    """Where a block is; None for the host."""
    return block.device if type(block) is DeviceBlock else None


def to_host(block: Any) -> Any:
    """A block as NumPy's. Anything but a `DeviceBlock` is unchanged."""
    return block.device.download(block.array) if type(block) is DeviceBlock else block


def to_device(block: Any, device: Device | None) -> Any:
    """A block on that device. With None it stays where it is."""
    if device is None or block is None or type(block) is DeviceBlock:
        return block
    return DeviceBlock(device.upload(block), device)


def moved_to(block: Any, device: Device | None) -> Any:
    """The block on that device, or with None on the host."""
    return to_host(block) if device is None else to_device(block, device)


def moved_like(block: Any, other: Any) -> Any:
    """The block, where the other one is."""
    return to_device(block, other.device) if type(other) is DeviceBlock else to_host(block)


def held_on(constant: Any, device: Device | None) -> Any:
    """As `to_device`, for an array that never changes. It is uploaded only once."""
    if device is not None and type(constant) is np.ndarray:
        return DeviceBlock(device.held(constant), device)
    return constant


def beside(constant: Any, block: Any) -> Any:
    """The same, where the block is."""
    return held_on(constant, block.device) if type(block) is DeviceBlock else to_host(constant)


def as_block(array: Any, name: str, device: Device | None = None) -> Any:
    """A user's dense array in double precision, where it is. It may share the user's memory."""
    if is_sparse_foreign(array):
        raise TypeError(f"{name} must be dense")
    own = Device(array)
    if device is not None and own != device:
        raise ValueError(f"{name} is on {own}, but the rest of the data is on {device}")
    if own.xp.isdtype(array.dtype, "complex floating"):
        raise TypeError(f"{name} must be real, not complex")
    return DeviceBlock(own.xp.astype(detached(array), own.xp.float64, copy=False), device or own)


def downloaded(value: Any, name: str) -> Any:
    """A user's dense array, such as of weights or labels, as NumPy's if it is on a device."""
    if not is_foreign(value) or is_sparse_foreign(value):
        return value
    if (device := Device(value)).xp.isdtype(value.dtype, ("bool", "integral")):
        return device.download(value)
    return to_host(as_block(value, name))


def users_stack(arrays: list[Any], device: Device | None) -> Any:
    """Results of one shape, as one array of their own kind."""
    return device.xp.stack(arrays) if device and is_foreign(arrays[0]) else np.array(arrays)


def as_users(block: Any, device: Device | None) -> Any:
    """A result as the user's kind of array, which shares no memory with it."""
    if device is None or not isinstance(block, np.ndarray | DeviceBlock):
        return to_host(block)
    placed = to_device(block, device)
    dtype = device.xp.float32 if device.eps > _SINGLE else device.dtype  # half ends at 65,504
    return device.xp.astype(placed.array, dtype, copy=placed is block)
