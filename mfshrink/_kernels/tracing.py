"""Inner loops that Python unrolls while a kernel compiles.

A `traced` function runs once for each compilation, on stand-ins that write LLVM's instructions. So
it may loop over the taps of a stencil, and it compiles several times faster than a numba helper. It
cannot branch on a value or carry one from turn to turn of an `each` loop, and it returns nothing.
"""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

_WHOLE, _LANE = ir.IntType(64), ir.IntType(32)


def _shaped(kind: Any, width: int) -> Any:
    return ir.VectorType(kind, width) if width > 1 else kind


class Value:
    """A float, or a vector of `width` floats, or the first of `width` consecutive indices.

    Arithmetic takes the higher precision and the greater width. Python's numbers take the other's.
    """

    def __init__(self, builder: Any, code: Any, width: int = 1) -> None:
        self.builder, self.code, self.width = builder, code, width
        self.kind = getattr(code.type, "element", code.type)

    def as_float(self, kind: Any, width: int = 1) -> "Value":
        builder, code = self.builder, self.code
        if kind != self.kind:
            convert = builder.fpext if kind == ir.DoubleType() else builder.fptrunc
            code = convert(code, _shaped(kind, self.width))
        if width > self.width:
            blank = ir.VectorType(kind, width)(ir.Undefined)
            first = builder.insert_element(blank, code, _LANE(0))
            code = builder.shuffle_vector(first, blank, ir.VectorType(_LANE, width)(None))
        return Value(builder, code, max(width, self.width))

    def _combined(self, name: str, order: int, other: Any) -> "Value":
        builder = self.builder
        other = other if isinstance(other, Value) else Value(builder, self.kind(other))
        pair, width = (self, other)[::order], max(self.width, other.width)
        if self.kind == _WHOLE:
            return Value(builder, getattr(builder, name)(*(each.code for each in pair)), width)
        kind = self.kind if self.kind == other.kind else ir.DoubleType()
        codes = (each.as_float(kind, width).code for each in pair)
        return Value(builder, getattr(builder, f"f{name}")(*codes, flags=["contract"]), width)

    __add__, __radd__ = partialmethod(_combined, "add", 1), partialmethod(_combined, "add", -1)
    __mul__, __rmul__ = partialmethod(_combined, "mul", 1), partialmethod(_combined, "mul", -1)
    __sub__, __truediv__ = partialmethod(_combined, "sub", 1), partialmethod(_combined, "div", 1)


class Memory:
    """The entries of a C-contiguous array, by their flat index, unchecked."""

    def __init__(self, data: Any, array: Any) -> None:
        self._data, self._bytes = data, array.dtype.bitwidth // 8
        self.kind, self.lanes = data.type.pointee, 32 // self._bytes

    def _address(self, index: Value) -> Any:
        entry = index.builder.gep(self._data, [index.code])
        return index.builder.bitcast(entry, _shaped(self.kind, index.width).as_pointer())

    def __getitem__(self, index: Value) -> Value:
        code = index.builder.load(self._address(index), align=self._bytes)
        return Value(index.builder, code, index.width)

    def __setitem__(self, index: Value, value: Any) -> None:
        value = value if isinstance(value, Value) else Value(index.builder, self.kind(value))
        code = value.as_float(self.kind, index.width).code
        index.builder.store(code, self._address(index), align=self._bytes)


def each(start: Value | int, stop: Value, width: int = 1, step: int = 0) -> Iterator[Any]:
    """A compiled loop over indices, `width` at a time. The last turn may run past `stop`."""
    builder, first = stop.builder, start.code if isinstance(start, Value) else _WHOLE(start)
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", first, stop.code), body, after)
    builder.position_at_end(body)
    index = builder.phi(_WHOLE)
    yield Value(builder, index, width)
    following = builder.add(index, _WHOLE(step or width))
    index.add_incoming(first, before)
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop.code), body, after)
    # LLVM would take longer to unroll and vectorise the loop than to compile it.
    hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
    loop = builder.module.add_metadata([body.name, builder.function.name])
    loop.operands = loop, hint
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def _stand_in(context: Any, builder: Any, code: Any, kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return Memory(context.make_array(kind)(context, builder, code).data, kind)
    if isinstance(kind, types.Tuple | types.UniTuple):
        parts = zip(cgutils.unpack_tuple(builder, code), kind.types, strict=True)
        return [_stand_in(context, builder, *part) for part in parts]
    return Value(builder, code)


def traced(function: Callable[..., None]) -> Any:
    """Let kernels call the function, with arrays, floats, 64-bit integers and tuples of those."""

    class Call(AbstractTemplate):
        key = function

        def generic(self, args: Any, _: Any) -> Any:
            return signature(types.none, *map(types.unliteral, args))

    @lower_builtin(function, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, call: Any, args: Any) -> Any:
        function(
            *(_stand_in(context, builder, *pair) for pair in zip(args, call.args, strict=True))
        )
        return context.get_dummy_value()

    infer_global(function, types.Function(Call))
    return function
