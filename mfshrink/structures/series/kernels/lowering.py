"""What the functions of `lanes` mean in compiled code."""

import operator
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model, type_callable

from mfshrink._kernels.jit import kernel
from mfshrink._kernels.simd import Vector
from mfshrink.structures.series.kernels.lanes import (
    REGISTERS,
    cells,
    filled,
    if_observed,
    if_positive,
    new_steps,
    put,
    registers,
    split_exponent,
    take,
)

_lock = threading.Lock()


def compile_for(function: Callable[..., None], example: Sequence[Any]) -> Any:
    """The kernel's machine code for arguments like these, from the disk cache if it is there."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return np.errstate(all="ignore")(function)
    with _lock:
        while new_steps:
            step = new_steps.pop()
            # `register_jitable` would compile a step again for each kind of caller.
            infer_global(step, types.Dispatcher(_dispatcher(step, forceinline=True)))
        return _dispatcher(function).compile(tuple(map(_loose_type, example)))


@cache  # which also keeps it alive: numba's types refer to it weakly
def _dispatcher(function: Callable[..., Any], **options: bool) -> Any:
    return kernel(function, allocates=False, **options)


def _loose_type(value: Any) -> Any:
    """One type for arrays of any strides, so that each layout is not compiled afresh."""
    kind = numba.typeof(value)
    return kind.copy(layout="A", readonly=True) if isinstance(value, np.ndarray) else kind


class Lanes(Vector):
    """A vector whose products and sums are never fused, as NumPy's are not."""

    flags = ()

    def __init__(self, width: int) -> None:
        self.dtype, self.width = types.float64, width
        types.Type.__init__(self, name=f"Lanes({width})")


class Cells(types.Type):
    """Unchecked storage for numbers."""

    def __init__(self, number: Any) -> None:
        self.number = number
        super().__init__(name=f"Cells({number})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(ir.DoubleType(), lanes.width))


@register_model(Cells)
class _CellsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, cells: Cells) -> None:
        super().__init__(manager, cells, manager.lookup(cells.number).get_value_type().as_pointer())


@infer_global(operator.getitem)
class _GetCell(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        if isinstance(args[0], Cells):
            return signature(args[0].number, args[0], types.intp)
        return None


@infer_global(operator.setitem)
class _SetCell(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        if isinstance(args[0], Cells):
            return signature(types.none, args[0], types.intp, args[0].number)
        return None


@lower_builtin(operator.getitem, Cells, types.intp)
def _get_cell(context: Any, builder: Any, call: Any, args: Any) -> Any:
    return builder.load(builder.gep(args[0], [args[1]]), align=8)


@lower_builtin(operator.setitem, Cells, types.intp, types.Any)
def _set_cell(context: Any, builder: Any, call: Any, args: Any) -> Any:
    builder.store(args[2], builder.gep(args[0], [args[1]]), align=8)
    return context.get_dummy_value()


def _compiles(function: Any, typer: Any) -> Callable[[Any], Any]:
    """Register the decorated code generator, with result type ``typer(*types)``, for `function`."""
    type_callable(function)(lambda _: typer)
    return lower_builtin(function, *[types.Any] * function.__code__.co_argcount)


def _each_lane(builder: Any, kind: Lanes, make: Callable[[int], Any]) -> Any:
    vector = ir.Constant(ir.VectorType(ir.DoubleType(), kind.width), ir.Undefined)
    for lane in range(kind.width):
        vector = builder.insert_element(vector, make(lane), ir.IntType(32)(lane))
    return vector


def _entry(context: Any, builder: Any, call: Any, args: Any, lane: int) -> Any:
    """The address of a lane's entry. Lanes past the last column repeat it."""
    array = context.make_array(call.args[0])(context, builder, args[0])
    row, column = (context.cast(builder, args[i], call.args[i], types.intp) for i in (1, 2))
    if lane:
        last = builder.sub(builder.extract_value(array.shape, 1), column.type(1))
        column = builder.add(column, column.type(lane))
        column = builder.select(builder.icmp_signed("<", column, last), column, last)
    down, across = cgutils.unpack_tuple(builder, array.strides)
    offset = builder.add(builder.mul(row, down), builder.mul(column, across))
    start = builder.bitcast(array.data, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [offset]), array.data.type)


@_compiles(
    take, lambda array, row, column, lanes: Lanes(len(lanes)) if len(lanes) > 1 else array.dtype
)
def _take(context: Any, builder: Any, call: Any, args: Any) -> Any:
    def read(lane: int) -> Any:
        return builder.load(_entry(context, builder, call, args, lane))

    kind = call.return_type
    if not isinstance(kind, Lanes):
        return read(0)
    # When the lanes are different lams for one series, one load serves them all.
    strides = context.make_array(call.args[0])(context, builder, args[0]).strides
    across, first = builder.extract_value(strides, 1), read(0)
    slot = cgutils.alloca_once_value(builder, _each_lane(builder, kind, lambda _: first))
    with builder.if_then(cgutils.is_not_null(builder, across)):
        builder.store(_each_lane(builder, kind, read), slot)
    return builder.load(slot)


@_compiles(put, lambda array, row, column, value: types.none)
def _put(context: Any, builder: Any, call: Any, args: Any) -> Any:
    kind = call.args[3]
    if isinstance(kind, Lanes):
        for lane in range(kind.width):
            value = builder.extract_element(args[3], ir.IntType(32)(lane))
            builder.store(value, _entry(context, builder, call, args, lane))
    else:
        value = context.cast(builder, args[3], kind, call.args[0].dtype)
        builder.store(value, _entry(context, builder, call, args, 0))
    return context.get_dummy_value()


@_compiles(filled, lambda value, like: like)
def _filled(context: Any, builder: Any, call: Any, args: Any) -> Any:
    if isinstance(call.return_type, Lanes):
        return _each_lane(builder, call.return_type, lambda _: args[0])
    return context.cast(builder, args[0], call.args[0], call.return_type)


@_compiles(if_observed, lambda y, value: value)
def _if_observed(context: Any, builder: Any, call: Any, args: Any) -> Any:
    y = builder.extract_value(args[0], 0) if isinstance(call.args[0], types.Complex) else args[0]
    observed = builder.fcmp_ordered("ord", y, y)
    return builder.select(observed, args[1], args[1].type(None))


@_compiles(if_positive, lambda weight, value: value)
def _if_positive(context: Any, builder: Any, call: Any, args: Any) -> Any:
    positive = builder.fcmp_ordered(">", args[0], args[0].type(None))
    return builder.select(positive, args[1], args[1].type(None))


@_compiles(split_exponent, lambda value: types.UniTuple(value, 2))
def _split_exponent(context: Any, builder: Any, call: Any, args: Any) -> Any:
    kind = call.args[0]
    size = args[0]
    if isinstance(kind, types.Complex):
        size = context.compile_internal(
            builder, lambda z: abs(z.real) + abs(z.imag), types.float64(kind), args
        )
    word, half = ir.IntType(64), ir.IntType(32)
    if isinstance(kind, Lanes):
        word, half = ir.VectorType(word, kind.width), ir.VectorType(half, kind.width)
    bits = builder.bitcast(size, word)
    power = builder.sub(builder.lshr(bits, word(52)), word(1022))
    exponent = builder.sitofp(builder.trunc(power, half), size.type)
    if isinstance(kind, types.Complex):
        scale = builder.bitcast(builder.shl(builder.sub(word(1023), power), word(52)), size.type)
        mantissa = context.compile_internal(
            builder, lambda z, by: z * by, kind(kind, types.float64), (args[0], scale)
        )
        exponent = context.cast(builder, exponent, types.float64, kind)
    else:
        fraction = builder.and_(bits, word(2**52 - 1))
        mantissa = builder.bitcast(builder.or_(fraction, word(1022 << 52)), size.type)
    return context.make_tuple(builder, call.return_type, (mantissa, exponent))


@_compiles(registers, lambda like: Cells(like))
def _registers(context: Any, builder: Any, call: Any, args: Any) -> Any:
    return cgutils.alloca_once(builder, args[0].type, size=REGISTERS)


@_compiles(cells, lambda memory, like: Cells(like))
def _cells(context: Any, builder: Any, call: Any, args: Any) -> Any:
    data = context.make_array(call.args[0])(context, builder, args[0]).data
    return builder.bitcast(data, args[1].type.as_pointer())
