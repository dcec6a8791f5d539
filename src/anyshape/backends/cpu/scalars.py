"""The CPU's own scalar functions and conversions of the loop IR, on LLVM scalars and vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from anyshape.backends.cpu.derived_math import MATH_FUNCTIONS, math_function
from anyshape.backends.llvm.ir import BIT, F16, F32, U8, U16, U32, Type, Value
from anyshape.backends.scalars import cast, function_for, integer_power
from anyshape.graph.dtypes import BOOL, DType, is_float, widened
from anyshape.target import HALF_CONVERSIONS


def memory_type(dtype: DType) -> Type:
    if dtype.kind == "i" or (is_float(dtype) and dtype.itemsize > 2):
        return Type(dtype.kind, 8 * dtype.itemsize)
    return Type("u", 8 * dtype.itemsize)


def register_type(dtype: DType) -> Type:
    """16-bit floats are computed in 32 bits, and rounded when they are converted or stored."""
    return BIT if dtype == BOOL else memory_type(widened(dtype))


def from_memory(bits: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return bits.ne(0)
    if not is_float(dtype) or dtype.itemsize > 2:
        return bits
    if dtype != np.float16:
        return (bits.to(U32) << 16).bits_as(F32)
    if _converts_halves(bits):
        return bits.bits_as(F16).to(F32)
    wide = bits.to(U32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.bits_as(F32) * 2.0**112).bits_as(U32)
    unsigned = bits.fn.select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return (unsigned | (wide & 0x8000) << 16).bits_as(F32)


def to_memory(value: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return value.to(U8)
    if not is_float(dtype) or dtype.itemsize > 2:
        return value
    fn, bits = value.fn, value.bits_as(U32)
    if dtype != np.float16:
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return fn.select(value.ne(value), 0x7FC0, nearest).to(U16)
    if _converts_halves(value):
        return value.to(F16).bits_as(U16)
    magnitude = bits & 0x7FFFFFFF
    subnormal = (magnitude.bits_as(F32) + 0.5).bits_as(U32) - 0x3F000000  # the addition rounds
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    half = fn.select(magnitude < 113 << 23, subnormal, fn.min(normal, 0x7C00))
    return (fn.select(value.ne(value), 0x7E00, half) | bits >> 16 & 0x8000).to(U16)


def _converts_halves(value: Value) -> bool:
    """Without conversion instructions, LLVM would call a compiler's support library."""
    return not value.fn.module.features.isdisjoint(HALF_CONVERSIONS)


def convert(value: Value, dtype: DType) -> Value:
    result = cast(value, dtype, register_type)
    return from_memory(to_memory(result, dtype), dtype) if is_float(dtype) else result


def _square_and_multiply(base: Value, exponent: Value) -> Value:
    fn = base.fn
    result, square, rest = map(fn.variable, (fn.constant(1, base.type), base, exponent))
    with fn.forever() as leave:
        leave.unless(fn.any(rest.get().ne(0)))
        result.set(fn.select((rest.get() & 1).ne(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return result.get()


def _extreme(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """`pick` gives its second operand if either is NaN."""

    def keeping_nan(a: Value, b: Value) -> Value:
        if b.known is not None and not math.isnan(b.known):
            return pick(b, a)
        if not a.type.is_float or (a.known is not None and not math.isnan(a.known)):
            return pick(a, b)
        return a.fn.select(a.ne(a), a, pick(a, b))

    return keeping_nan


def _absolute(x: Value) -> Value:
    return x.fn.intrinsic("fabs", x) if x.type.is_float else x.fn.select(x < 0, -x, x)


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.fn.intrinsic(name, x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "div": operator.truediv,
    "pow": lambda base, exponent: integer_power(base, exponent, _square_and_multiply),
    "max": _extreme(lambda a, b: a.fn.max(a, b)),
    "min": _extreme(lambda a, b: a.fn.min(a, b)),
    "abs": _absolute,
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt")},
}


def apply(name: str, *operands: Value) -> Value:
    if operands[0].type.is_float and name in MATH_FUNCTIONS:
        return math_function(name, operands[0].type)(*operands)
    function = function_for(name, operands[0], _FUNCTIONS)
    assert function, name
    return function(*operands)
