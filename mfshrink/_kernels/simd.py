"""Short vectors of floats for kernels, as LLVM vector types, which compile on any processor.

``load(array, offset, 8)`` reads 8 consecutive entries of a C-contiguous array at a flat offset,
unchecked. The width must be a compile-time constant, or a tuple of that length: a kernel that
takes ``lanes=(0,) * width`` as an argument is compiled and cached once per width. Vectors take
``+ - * /`` with each other and with scalars.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Callers leave out the typing context, which the type hints of numba do not know.
intrinsic: Any = extending.intrinsic

_ENTRIES_AHEAD = np.uint64(512)


class Vector(types.Type):
    """The numba type of `width` floats held in registers."""

    flags: tuple[str, ...] = ("contract",)  # LLVM may fuse a product and a sum, but not reorder

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(name=f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _width(lanes: Any) -> int | None:
    if isinstance(lanes, types.BaseTuple):
        return len(lanes)
    return lanes.literal_value if isinstance(lanes, types.IntegerLiteral) else None


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    lane = ir.IntType(32)
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, kind, vector.dtype), lane(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(lane, vector.width)(None))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The entries of `array` from flat index `offset` on."""
    width = _width(lanes)
    if width is None or array.layout != "C":
        return None
    vector = Vector(array.dtype, width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, vector)
        return builder.load(address, align=array.dtype.bitwidth // 8)

    return vector(array, offset, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array` from flat index `offset` on."""
    if array.layout != "C" or array.dtype != vector.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, vector)
        builder.store(args[2], address, align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(array, offset, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring the entry at a flat index into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = _address(context, builder, signature, args, Vector(array.dtype, 1))
        # For reading, into the second level of the data cache.
        builder.call(function, [builder.bitcast(address, pointer), number(0), number(2), number(1)])
        return context.get_dummy_value()

    return types.void(array, offset), generate


@extending.register_jitable(inline="always")
def read_ahead(array: Any, offset: Any) -> None:
    """Ask for what a pass over the array will soon reach, which the processor does too late."""
    prefetch(array, np.uint64(offset) + _ENTRIES_AHEAD)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A vector with the float `value` in every lane."""
    width = _width(lanes)
    if width is None or not isinstance(value, types.Float):
        return None
    vector = Vector(value, width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value, vector)

    return vector(value, lanes), generate


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def combine(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = _as_vector(context, builder, args[0], left, vector)
            second = _as_vector(context, builder, args[1], right, vector)
            return getattr(builder, instruction)(first, second, flags=vector.flags)

        return vector(left, right), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the signatures
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: combine(left, right)
        return None

    for python_operator in operators:
        overload(python_operator)(choose)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
