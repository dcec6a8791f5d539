"""The common elementary functions of float32 scalars and vectors, as straight-line code.

LLVM's own intrinsics for these become one libm call per lane. All functions here keep NaN,
infinities, signed zeros and subnormal results, and give a number the same result whatever the
number of lanes. Their error bounds are stated and checked in tests/backends/test_vector_math.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from anyshape.backends.cpu import coefficients
from anyshape.backends.llvm.ir import F32, F64, I32, U16, U32, U64, Operand, Value

_ZMM_LANES = 16
_CURRENT_ROUNDING = 4

# Adding one of these rounds to an integer, and leaves that integer in the sum's low bits.
ROUNDER_32, ROUNDER_64 = 1.5 * 2**23, 1.5 * 2**52

# The high parts are short, so that their products with the multiples are exact even without FMA.
_LOG2_HIGH = math.floor(math.log(2) * 2**15) / 2**15
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what `math.pi` lacks of pi
_LARGEST_REDUCED_ANGLE = 2.0**22

_EXP_OVERFLOWS, _EXP_VANISHES = 89.0, -104.0
_BIAS, _FRACTION_BITS = 127, 23
_SQRT_HALF_BITS = 0x3F3504F3


def exp(x: Value) -> Value:
    """Computes `2^n exp(r)`. A very negative `x` gives 0 with no underflow, which may be slow."""
    if _has_avx512(x):
        return _per_zmm(_exp_by_scalef, x)
    # 2^n is applied in two halves, since it may be no normal number. At the lower clamp both are 0.
    clamped = clamp(x, -2 * _BIAS * math.log(2), _EXP_OVERFLOWS)
    rounded, _, fraction = _exp_parts(clamped, ROUNDER_32 + 2 * _BIAS)
    both = rounded.bits_as(U32)
    half = both >> 1
    first, second = ((part << _FRACTION_BITS).bits_as(F32) for part in (half, both - half))
    return fraction * first * second


def _exp_by_scalef(x: Value) -> Value:
    fn = x.fn
    _, n, fraction = _exp_parts(fn.min(_EXP_OVERFLOWS, x), ROUNDER_32)
    return _masked("scalef", fraction, n, keep=fn.bitcast(~(x < _EXP_VANISHES), U16))


def _exp_parts(x: Value, rounder: float) -> tuple[Value, Value, Value]:
    """Returns `n + rounder`, `n` and `exp(r)`, where `x = n log(2) + r`."""
    fn = x.fn
    rounded = fn.multiply_add(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = fn.multiply_add(n, -_LOG2_LOW, fn.multiply_add(n, -_LOG2_HIGH, x))
    return rounded, n, polynomial(coefficients.EXP, r)


def log(x: Value) -> Value:
    """Computes `n log(2) + log(1 + f)`, with `1 + f` between sqrt(1/2) and sqrt(2)."""
    fn = x.fn
    subnormal = x < 2.0 ** (1 - _BIAS)
    bits = fn.select(subnormal, x * 2.0**_FRACTION_BITS, x).bits_as(I32)
    exponent = (bits - _SQRT_HALF_BITS) >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).bits_as(F32) - 1
    n = fn.select(subnormal, exponent - _FRACTION_BITS, exponent).to(F32)
    small_terms = fn.multiply_add(f * f, polynomial(coefficients.LOG, f), n * _LOG2_LOW)
    result = fn.multiply_add(n, _LOG2_HIGH, f + small_terms)
    result = fn.select(x < math.inf, result, x)
    return fn.select(x.eq(0), -math.inf, fn.select(x < 0, math.nan, result))


def tanh(x: Value) -> Value:
    return _saturating_rational(x, *coefficients.TANH)


def erf(x: Value) -> Value:
    if _has_avx512(x):
        return _per_zmm(_erf_by_pieces, x)
    return _saturating_rational(x, *coefficients.ERF)


def _erf_by_pieces(x: Value) -> Value:
    """Each lane picks its own polynomial, by one permutation per coefficient."""
    fn, width = x.fn, 2.0**-coefficients.ERF_PIECE_BITS
    size = fn.min((2 * _ZMM_LANES - 1) * width, fn.intrinsic("fabs", x))
    piece = (size + ROUNDER_32 * width).bits_as(I32)
    offset = _masked("reduce", size, fn.constant(coefficients.ERF_PIECE_BITS << 4, I32))
    terms = [
        fn.call(
            "llvm.x86.avx512.vpermi2var.ps.512",
            x.type,
            [fn.vector(row[:_ZMM_LANES], F32), piece, fn.vector(row[_ZMM_LANES:], F32)],
        )
        for row in coefficients.ERF_PIECES
    ]
    return fn.intrinsic("copysign", polynomial(terms, offset), x)


def _saturating_rational(
    x: Value, numerator: Sequence[float], denominator: Sequence[float], limit: float
) -> Value:
    """Computes an odd function that never passes 1, and is exactly 1 from `limit` on."""
    x = clamp(x, -limit, limit)
    square = x * x
    return clamp(x * polynomial(numerator, square) / polynomial(denominator, square), -1, 1)


def sin(x: Value) -> Value:
    return except_huge_angles("sin", x, _shifted_sine(x, 0).to(F32))


def cos(x: Value) -> Value:
    return except_huge_angles("cos", x, _shifted_sine(x, 0.5).to(F32))


def tan(x: Value) -> Value:
    return except_huge_angles("tan", x, (_shifted_sine(x, 0) / _shifted_sine(x, 0.5)).to(F32))


def _shifted_sine(x: Value, shift: float) -> Value:
    """Computes `sin(x + shift pi)` in float64, since near a root most digits cancel."""
    fn, angle = x.fn, x.to(F64)
    rounded = fn.multiply_add(angle, 1 / math.pi, shift) + ROUNDER_64
    multiple = rounded - ROUNDER_64 - shift
    r = fn.multiply_add(multiple, -_PI_LOW, fn.multiply_add(multiple, -_PI_HIGH, angle))
    sine = r * polynomial(coefficients.SIN, r * r)
    return (sine.bits_as(U64) ^ (rounded.bits_as(U64) << 63)).bits_as(F64)


def except_huge_angles(name: str, x: Value, usual: Value) -> Value:
    """Returns `usual`, but calls libm in lanes that need more digits of pi than are kept here."""
    return except_where(x.fn.intrinsic("fabs", x) > _LARGEST_REDUCED_ANGLE, usual, name, x)


def except_where(is_hard: Value, usual: Value, name: str, *operands: Value) -> Value:
    """Returns `usual`, but libm's function `name` of the operands in the lanes that are hard."""
    fn, result = usual.fn, usual.fn.variable(usual)
    with fn.when(fn.any(is_hard)):
        result.set(fn.select(is_hard, by_lane(name, *operands), usual))
    return result.get()


def by_lane(name: str, *operands: Value) -> Value:
    """Calls a function of the C math library for each lane."""
    fn, type = operands[0].fn, operands[0].type
    symbol, lanes = name if type.scalar == F64 else f"{name}f", max(type.lanes, 1)
    arrays = [fn.stack(type.scalar, lanes) for _ in operands]
    for array, operand in zip(arrays, operands, strict=True):
        fn.store(array, operand)
    with fn.loop(0, lanes) as lane:
        places = [fn.at(array, lane, type) for array in arrays]
        fn.store(places[0], fn.call(symbol, type.scalar, [fn.load(x, type.scalar) for x in places]))
    return fn.load(arrays[0], type)


def polynomial(terms: Sequence[Operand], x: Value) -> Value:
    return functools.reduce(
        lambda total, term: x.fn.multiply_add(total, x, term),
        reversed(terms[:-1]),
        x.fn.operand(terms[-1], x.type),
    )


def clamp(x: Value, low: float, high: float) -> Value:
    """Clamps `x`, and lets NaN pass through."""
    return x.fn.min(high, x.fn.max(low, x))


def _has_avx512(x: Value) -> bool:
    return x.fn.module.features >= {"avx512f", "avx512dq"}


def _masked(instruction: str, x: Value, operand: Value, keep: Operand = -1) -> Value:
    """Emits an AVX-512 instruction. Lanes whose bit of `keep` is clear become 0."""
    fn = x.fn
    tail = [fn.constant(0, x.type), fn.operand(keep, U16), fn.constant(_CURRENT_ROUNDING, I32)]
    return fn.call(f"llvm.x86.avx512.mask.{instruction}.ps.512", x.type, [x, operand, *tail])


def _per_zmm(function: Callable[[Value], Value], x: Value) -> Value:
    """Applies a function of exactly one 512-bit register to any number of lanes."""
    fn, lanes = x.fn, x.type.lanes
    if lanes >= _ZMM_LANES:
        return fn.join([function(part) for part in fn.split(x, _ZMM_LANES)])
    if not lanes:
        return fn.extract(function(fn.splat(x, _ZMM_LANES)), 0)
    result = function(fn.shuffle(x, x, [lane % lanes for lane in range(_ZMM_LANES)]))
    return fn.shuffle(result, result, range(lanes))


FLOAT32_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    function.__name__: function for function in (exp, log, tanh, erf, sin, cos, tan)
}
