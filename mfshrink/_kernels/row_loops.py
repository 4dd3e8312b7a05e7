"""The two loops over a row of a CSR matrix, for blocks whose rows are SIMD vectors.

They write LLVM's instructions straight into a kernel. As numba helpers they would be compiled twice
for each width, which doubles the time of a first run. Empty `values` stand for all ones.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mfshrink._kernels.simd import Vector, emit_prefetch, intrinsic
from mfshrink._kernels.tracing import Value, each

_WHOLE = ir.IntType(64)
_RUN = 4  # entries in one turn of a loop
_AHEAD = 512  # entries: the processor would ask for them too late


class _Row:
    """The entries from ``args[0]`` to ``args[1]`` of indices and values, which meet a block."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, width: int) -> None:
        self.builder, self.start, self.stop, self.width = builder, args[0], args[1], width
        pairs = zip(signature.args[2:5], args[2:5], strict=True)
        self.indices, self.values, self.block = (
            context.make_array(kind)(context, builder, code) for kind, code in pairs
        )

    def _at(self, array: Any, index: Any) -> Any:
        return self.builder.gep(array.data, [index])

    def _term(self, at: Any, has_values: bool) -> tuple[Any, Callable[[Any], Any]]:
        """Where the entry's row of the block lies, and the product of its value with a vector."""
        builder, vector = self.builder, ir.VectorType(ir.DoubleType(), self.width)
        column = builder.zext(builder.load(self._at(self.indices, at)), _WHOLE)
        place = self._at(self.block, builder.mul(column, _WHOLE(self.width)))
        address = builder.bitcast(place, vector.as_pointer())
        if not has_values:
            return address, lambda factor: factor
        lane, value = ir.IntType(32), builder.load(self._at(self.values, at))
        first = builder.insert_element(vector(ir.Undefined), value, lane(0))
        every = builder.shuffle_vector(first, first, ir.VectorType(lane, self.width)(None))
        return address, lambda factor: builder.fmul(every, factor, flags=Vector.flags)

    def runs(self, reads_ahead: bool) -> Iterator[Iterator[tuple[Any, Callable[[Any], Any]]]]:
        """The terms of one turn of each compiled loop."""
        builder = self.builder
        rest = builder.and_(builder.sub(self.stop, self.start), _WHOLE(_RUN - 1))
        ends = [
            Value(builder, code) for code in (self.start, builder.sub(self.stop, rest), self.stop)
        ]
        with builder.if_else(cgutils.is_not_null(builder, self.values.nitems)) as branches:
            for has_values, branch in zip((True, False), branches, strict=True):
                with branch:
                    for at in each(ends[0], ends[1], step=_RUN):
                        for array in (self.indices, self.values) * (has_values and reads_ahead):
                            emit_prefetch(builder, self._at(array, (at + _AHEAD).code))
                        yield (self._term((at + step).code, has_values) for step in range(_RUN))
                    for at in each(ends[1], ends[2]):
                        yield iter([self._term(at.code, has_values)])


@intrinsic
def row_times(
    _: Any, start: Any, stop: Any, indices: Any, values: Any, block: Any, lanes: Any
) -> Any:
    """The row times the block. Each run is summed apart, to hide the latency of an addition."""
    vector = Vector(types.float64, len(lanes))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = cgutils.alloca_once_value(builder, context.get_value_type(vector)(None))
        for run in _Row(context, builder, signature, args, vector.width).runs(True):
            found, *others = (times(builder.load(address, align=8)) for address, times in run)
            for term in (*others, builder.load(total)):
                found = builder.fadd(found, term, flags=Vector.flags)
            builder.store(found, total)
        return builder.load(total)

    return vector(types.uint64, types.uint64, indices, values, block, lanes), generate


@intrinsic
def add_row(_: Any, start: Any, stop: Any, indices: Any, values: Any, out: Any, factor: Any) -> Any:
    """Add the outer product of the row and the vector `factor` to `out`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for run in _Row(context, builder, signature, args, factor.width).runs(False):
            for address, times in run:
                total = builder.fadd(
                    builder.load(address, align=8), times(args[5]), flags=Vector.flags
                )
                builder.store(total, address, align=8)
        return context.get_dummy_value()

    return types.void(types.uint64, types.uint64, indices, values, out, factor), generate
