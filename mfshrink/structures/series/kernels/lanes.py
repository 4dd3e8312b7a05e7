"""Numbers for recursions that are written once and run on one series, or on several at a time.

A kernel's number is a float, a complex number, or one float per lane, each lane being a column of
the kernel's arrays. Every function here has a plain Python meaning, and a compiled one in
`lowering`. The two round alike, so a kernel gives the same bits before and after it is compiled,
and a small job never imports numba.

Kernels must not use ``+=`` and the like on numbers: uncompiled lanes are NumPy arrays.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mfshrink._types import Array

Number = Any
# A tuple whose length, unlike an integer's value, is known when a kernel is compiled.
Count = Any
Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERS = 256
# The steps that numba has yet to be told of.
new_steps: list[Callable[..., Any]] = []


def step(function: Function) -> Function:
    """Let kernels call this function, which is then compiled into them."""
    new_steps.append(function)
    return function


def take(array: Array, row: int, column: int, lanes: Count) -> Number:
    """The number that starts at ``array[row, column]``; the array may have any strides."""
    if len(lanes) == 1:
        return array.item(row, column)
    return array[row, column : column + len(lanes)].copy()


def put(array: Array, row: int, column: int, value: Number) -> None:
    """The reverse of `take`."""
    if isinstance(value, np.ndarray):
        array[row, column : column + len(value)] = value
    else:
        array[row, column] = value


def filled(value: float, like: Number) -> Number:
    """`value` as a number of the same kind as `like`."""
    return np.full(len(like), value) if isinstance(like, np.ndarray) else value


def if_observed(y: Number, value: Number) -> Number:
    """`value`, or 0 where `y` is NaN."""
    if isinstance(y, np.ndarray):
        return np.where(y == y, value, 0.0)
    return value if y == y else 0.0


def if_positive(weight: Number, value: Number) -> Number:
    """`value`, or 0 where `weight` is 0."""
    if isinstance(weight, np.ndarray):
        return np.where(weight > 0, value, 0.0)
    return value if weight > 0 else 0.0


def split_exponent(value: Number) -> tuple[Number, Number]:
    """A mantissa and a power of 2: a long product then neither overflows nor needs logarithms."""
    if isinstance(value, np.ndarray):
        return np.frexp(value)
    if isinstance(value, complex):
        exponent = math.frexp(abs(value.real) + abs(value.imag))[1]
        return value * math.ldexp(1.0, -exponent), exponent
    return math.frexp(value)


def registers(like: Number) -> Any:
    """Room for 256 numbers, which the compiler keeps in registers if indices are constant."""
    return [like] * REGISTERS


def cells(memory: Array, like: Number) -> Any:
    """A contiguous array of shape (count, lanes), used as room for that count of numbers."""
    return [like] * len(memory)
