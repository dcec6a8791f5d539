"""The functions of `vector_math`, with its promises, for float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyshape.backends.cpu import coefficients
from anyshape.backends.cpu.vector_math import ROUNDER_64, clamp, except_huge_angles, polynomial
from anyshape.backends.llvm.ir import F64, U64, Value

# The high part is short, so that its products with the multiples are exact even without FMA.
LOG2_HIGH, LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10

_BIAS, _FRACTION_BITS = 1023, 52
_EXP_OVERFLOWS = 710.0
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_TANH_SATURATES, _ERF_SATURATES = 20.0, 6.0


def exp(x: Value) -> Value:
    """Computes `2^n exp(r)`. The power is applied in two halves, which are 0 at the lower clamp."""
    clamped = clamp(x, -2 * _BIAS * math.log(2), _EXP_OVERFLOWS)
    both, excess = _exp_parts(clamped, 2 * _BIAS)
    half = both >> 1
    first, second = ((part << _FRACTION_BITS).bits_as(F64) for part in (half, both - half))
    return (excess + 1) * first * second


def _exp_parts(x: Value, bias: int) -> tuple[Value, Value]:
    """Returns `n + bias` in the low bits and `exp(r) - 1`, where `x = n log(2) + r`."""
    fn = x.fn
    rounded = fn.multiply_add(x, 1 / math.log(2), ROUNDER_64 + bias)
    n = rounded - (ROUNDER_64 + bias)
    r = fn.multiply_add(n, -LOG2_LOW, fn.multiply_add(n, -LOG2_HIGH, x))
    return rounded.bits_as(U64), fn.multiply_add(r * r, polynomial(coefficients.EXPM1[64], r), r)


def log(x: Value) -> Value:
    """Computes `n log(2) + 2 atanh(f / (2 + f))`, with `1 + f` between sqrt(1/2) and sqrt(2)."""
    fn = x.fn
    subnormal = x < 2.0 ** (1 - _BIAS)
    bits = fn.select(subnormal, x * 2.0**_FRACTION_BITS, x).bits_as(U64)
    biased = (bits + ((_BIAS << _FRACTION_BITS) - _SQRT_HALF_BITS)) >> _FRACTION_BITS
    f = (bits - ((biased - _BIAS) << _FRACTION_BITS)).bits_as(F64) - 1
    # Before AVX-512, no instruction converts 64-bit integers.
    n = (biased | (_BIAS + _FRACTION_BITS) << _FRACTION_BITS).bits_as(F64) - (2.0**52 + _BIAS)
    n = fn.select(subnormal, n - _FRACTION_BITS, n)
    s = f / (f + 2)
    tail = 2 * (s * s) * polynomial(coefficients.ATANH_64, s * s)  # and 2 s is f - s f
    result = fn.multiply_add(n, LOG2_HIGH, f + fn.multiply_add(s, tail - f, n * LOG2_LOW))
    result = fn.select(x < math.inf, result, x)
    return fn.select(x.eq(0), -math.inf, fn.select(x < 0, math.nan, result))


def tanh(x: Value) -> Value:
    fn = x.fn
    exponent, excess = _exp_parts(2 * fn.min(_TANH_SATURATES, fn.intrinsic("fabs", x)), _BIAS)
    power = (exponent << _FRACTION_BITS).bits_as(F64)
    expm1 = fn.multiply_add(power, excess, power - 1)
    return fn.intrinsic("copysign", expm1 / (expm1 + 2), x)


def erf(x: Value) -> Value:
    fn, (middle, terms) = x.fn, coefficients.ERFC_64
    size = fn.min(_ERF_SATURATES, fn.intrinsic("fabs", x))
    near = size * polynomial(coefficients.ERF_64, size * size)
    far = 1 - exp(-(size * size)) * polynomial(terms, (size - middle) / (size + middle))
    return fn.intrinsic("copysign", fn.select(size < 1, near, far), x)


def sin(x: Value) -> Value:
    return except_huge_angles("sin", x, _shifted_sine(x, 0))


def cos(x: Value) -> Value:
    return except_huge_angles("cos", x, _shifted_sine(x, 1))


def tan(x: Value) -> Value:
    return except_huge_angles("tan", x, _shifted_sine(x, 0) / _shifted_sine(x, 1))


def _shifted_sine(x: Value, quarters: int) -> Value:
    """Computes `sin(x + quarters pi / 2)`, from the nearest multiple of pi / 2."""
    fn, r = x.fn, x
    rounded = fn.multiply_add(x, 2 / math.pi, ROUNDER_64)
    for part in coefficients.HALF_PI_PARTS:
        r = fn.multiply_add(rounded - ROUNDER_64, -part, r)
    square, quadrant = r * r, rounded.bits_as(U64) + quarters
    sine = fn.multiply_add(r * square, polynomial(coefficients.SIN_64, square), r)
    cosine = fn.multiply_add(square, polynomial(coefficients.COS_64, square), 1)
    result = fn.select((quadrant & 1).eq(0), fn.intrinsic("copysign", sine, r), cosine)
    return (result.bits_as(U64) ^ (quadrant >> 1 << 63)).bits_as(F64)


FLOAT64_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    function.__name__: function for function in (exp, log, tanh, erf, sin, cos, tan)
}
