"""The other elementary functions, with the promises of `vector_math`, for float32 and float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyshape.backends.cpu import coefficients, vector_math_64
from anyshape.backends.cpu.vector_math import (
    FLOAT32_FUNCTIONS,
    ROUNDER_32,
    ROUNDER_64,
    by_lane,
    clamp,
    except_where,
    polynomial,
)
from anyshape.backends.cpu.vector_math_64 import FLOAT64_FUNCTIONS, LOG2_HIGH, LOG2_LOW
from anyshape.backends.llvm.ir import F32, F64, I32, Type, Value

# By the bits of a float.
_BIAS, _FRACTION_BITS = {32: 127, 64: 1023}, {32: 23, 64: 52}
_HALF_EXP_OVERFLOWS = {32: 89.5, 64: 710.6}

_TINY, _HUGE = 2.0**-60, 2.0**60  # beside 1, or with 1 beside it, the smaller one vanishes
_LARGEST_QUOTIENT = 2.0**28  # float64 holds its product with a float32


def _size(x: Value) -> Value:
    return x.fn.intrinsic("fabs", x)


def _signed_as(size: Value, x: Value) -> Value:
    return x.fn.intrinsic("copysign", size, x)


def _root(x: Value) -> Value:
    return x.fn.intrinsic("sqrt", x)


def _itself_if_tiny(x: Value, usual: Value) -> Value:
    return x.fn.select(_size(x) < _TINY, x, usual)


def _half_expm1(x: Value) -> Value:
    """`(exp(x) - 1) / 2`, which is finite wherever sinh is."""
    fn, bits = x.fn, x.type.bits
    rounder = (ROUNDER_32 if bits == 32 else ROUNDER_64) + _BIAS[bits] - 2
    high = math.floor(LOG2_HIGH * 2**15) / 2**15 if bits == 32 else LOG2_HIGH
    x = clamp(x, -50, _HALF_EXP_OVERFLOWS[bits])
    rounded = fn.multiply_add(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = fn.multiply_add(n, high - LOG2_HIGH - LOG2_LOW, fn.multiply_add(n, -high, x))
    excess = fn.multiply_add(r * r, polynomial(coefficients.EXPM1[bits], r), r)
    quarter = (rounded.bits_as(Type("u", bits)) << _FRACTION_BITS[bits]).bits_as(x.type)  # of 2^n
    return 2 * fn.multiply_add(quarter, excess, quarter - 0.25)


def expm1(x: Value) -> Value:
    return _itself_if_tiny(x, 2 * _half_expm1(x))


def sinh(x: Value) -> Value:
    half = _half_expm1(_size(x))
    finite = x.fn.min(_HUGE, half)
    return _itself_if_tiny(x, _signed_as(x.fn.multiply_add(finite / (finite + 0.5), 0.5, half), x))


def cosh(x: Value) -> Value:
    half = _half_expm1(_size(x)) + 0.5
    return x.fn.max(1, half + 0.25 / half)


def log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    logarithm = math_function("log", x.type)(rounded)
    return _itself_if_tiny(x, logarithm + x.fn.select(lost.eq(lost), lost, 0))


def _area(size: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where that is `log(2 size)` for a size whose square may overflow."""
    fn, is_huge = size.fn, size > _HUGE
    logarithm = log1p(fn.select(is_huge, size, excess))
    return fn.select(is_huge, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size, square = _size(x), x * x
    return _signed_as(_area(size, size + square / (1 + _root(square + 1))), x)


def acosh(x: Value) -> Value:
    above = x - 1
    return x.fn.select(x < 1, math.nan, _area(x, above + _root(above * (x + 1))))


def atanh(x: Value) -> Value:
    size = _size(x)
    return _signed_as(0.5 * log1p(2 * size / (1 - size)), x)


def _angle(rise: Value, run: Value) -> Value:
    """The angle of a point in the first quadrant."""
    fn, is_steep = rise.fn, rise > run
    slope = fn.select(is_steep, run, rise) / fn.select(is_steep, rise, run)
    square = slope * slope
    tail = polynomial(coefficients.ATAN[rise.type.bits], square)
    angle = fn.multiply_add(slope * square, tail, slope)
    return fn.select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    return _signed_as(_angle(_size(x), x.fn.constant(1, x.type)), x)


def asin(x: Value) -> Value:
    return _signed_as(_angle(_size(x), _root((1 - x) * (1 + x))), x)


def acos(x: Value) -> Value:
    angle = _angle(_root((1 - x) * (1 + x)), _size(x))
    return x.fn.select(x < 0, math.pi - angle, angle)


def power(x: Value, y: Value) -> Value:
    """C's `pow`. float32 is computed in float64; for float64 there is nothing wider but libm."""
    if x.type.scalar == F64:
        return by_lane("pow", x, y)
    fn, logarithm = x.fn, vector_math_64.log(_size(x).to(F64))
    is_one = y.eq(0) | x.eq(1) | (x.eq(-1) & _size(y).eq(math.inf))
    size = fn.select(is_one, 1, vector_math_64.exp(logarithm * y.to(F64)).to(F32))
    limited = fn.select(_size(y) < 2.0**24, y, 0)  # all larger floats are even
    whole = limited.to(I32)
    signed = (size.bits_as(I32) | x.bits_as(I32) & whole << 31).bits_as(F32)
    is_whole = whole.to(F32).eq(limited)
    return fn.select(is_whole, signed, fn.select((x < 0) & (x > -math.inf), math.nan, size))


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, which is exact. So is `x - q y`, if the product is not rounded."""
    fn = x.fn
    if x.type.scalar == F64 and fn.module.features.isdisjoint(("fma", "neon")):
        return by_lane("fmod", x, y)
    a, b = _size(x).to(F64), _size(y).to(F64)
    quotient = a / b
    nearest = quotient + ROUNDER_64 - ROUNDER_64
    rest = a - nearest * b if x.type.scalar == F32 else fn.intrinsic("fma", -nearest, b, a)
    rest = fn.select(a < b, a, fn.select(rest < 0, rest + b, rest))
    largest = _LARGEST_QUOTIENT if x.type.scalar == F32 else 2.0**50
    return except_where(quotient > largest, _signed_as(rest.to(x.type), x), "fmod", x, y)


_OF_ONE = (expm1, sinh, cosh, log1p, asinh, acosh, atanh, atan, asin, acos)
_DERIVED: dict[str, Callable[..., Value]] = {
    **{function.__name__: function for function in _OF_ONE},
    "pow": power,
    "rem": remainder,
}
MATH_FUNCTIONS = (*FLOAT32_FUNCTIONS, *_DERIVED)


def math_function(name: str, type: Type) -> Callable[..., Value]:
    """One of `MATH_FUNCTIONS`, for floats of `type`."""
    return _DERIVED.get(name) or (FLOAT32_FUNCTIONS if type.bits == 32 else FLOAT64_FUNCTIONS)[name]
