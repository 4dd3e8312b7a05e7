"""Short vectors of floats for kernels, as LLVM vector types, which compile on any processor.

``load(array, offset, 8)`` reads 8 consecutive entries of a C-contiguous array at a flat offset,
unchecked. The width must be a compile-time constant, or a tuple of that length: a kernel that
takes ``lanes=(0,) * width`` as an argument is compiled and cached once per width. Vectors take
``+ - * /`` with each other and with scalars.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

# Callers leave out the typing context, which the type hints of numba do not know.
intrinsic: Any = extending.intrinsic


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


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for an address, to be read, in the second level of the data cache."""
    pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, pointer), number(0), number(2), number(1)])


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring the entry at flat index `offset` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, _address(context, builder, signature, args, Vector(array.dtype, 1)))
        return context.get_dummy_value()

    return types.void(array, offset), generate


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
    """By typing and lowering rules, since an `overload` is compiled for each pair of types."""

    def result(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, pairs = signature.return_type, zip(args, signature.args, strict=True)
        operands = (_as_vector(context, builder, *pair, vector) for pair in pairs)
        return getattr(builder, instruction)(*operands, flags=vector.flags)

    for python_operator in operators:
        type_callable(python_operator)(lambda _: result)
        for kinds in ((Vector, types.Any), (types.Number, Vector)):
            lower_builtin(python_operator, *kinds)(generate)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
