"""Casts to and from float8, int4 and the other narrow types, which kernels can only move.

Each element takes one byte, with its bit pattern in the low bits.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from anyshape.graph import Array, DType, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, is_float
from anyshape.primitives import GraphBuilder


def _limits(dtype: DType) -> Any:
    describe: Any = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return describe(dtype)


def _values(dtype: DType) -> Array:
    """The value of each of the 256 bit patterns, as float32."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)


def _pattern_of(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, FLOAT32).astype(dtype).view(UINT8))


def decode(b: GraphBuilder, x: Value) -> Value:
    """Converts `x` to float32, which holds every value exactly."""
    return b.gather(b.constant(_values(x.dtype)), b.cast(b.bitcast(x, UINT8), INT32))


def encode(
    b: GraphBuilder, x: Value, dtype: DType, saturate: bool = True, rounding: str = "up"
) -> Value:
    """Converts `x` to `dtype`. `rounding` is for float8e8m0; other floats round to even.

    An integer type wraps integers. For a float that it cannot hold ONNX defines nothing, and its
    reference does as ml_dtypes does: that wraps too before 0.7, and gives 0 since.
    """
    if "int" in dtype.name:
        limits, whole = _limits(dtype), b.cast(x, INT64)
        with np.errstate(invalid="ignore"):
            wraps = np.float32(2**limits.bits + 1).astype(dtype) == 1
        if is_float(x.dtype) and not wraps:
            inside = b.apply(
                "and", b.apply("le", limits.min, whole), b.apply("le", whole, limits.max)
            )
            whole = b.where(inside, whole, 0)
        patterns = b.apply("bit_and", whole, 2**limits.bits - 1)
    elif _limits(dtype).nmant == 0:
        patterns = _power_of_two_patterns(b, b.cast(x, FLOAT32), saturate, rounding)
    else:
        patterns = _float_patterns(b, b.cast(x, FLOAT64), dtype, saturate)
    return b.bitcast(b.cast(patterns, UINT8), dtype)


def _float_patterns(b: GraphBuilder, x: Value, dtype: DType, saturate: bool) -> Value:
    info = _limits(dtype)
    digits, bias, lowest = np.finfo(FLOAT64).nmant, 1023, int(info.minexp)
    magnitude = b.apply("min", b.apply("abs", x), 2 * float(info.max))
    exponent = b.sub(b.apply("shift_right", b.bitcast(magnitude, INT64), digits), bias)
    exponent = b.apply("max", exponent, lowest)
    # Bit patterns count up with the magnitude, so a mantissa that rounds up carries into the
    # exponent.
    scale = b.bitcast(b.apply("shift_left", b.sub(bias + info.nmant, exponent), digits), FLOAT64)
    steps = b.cast(b.apply("round", b.mul(magnitude, scale)), INT64)
    patterns = b.add(b.apply("shift_left", b.sub(exponent, lowest), info.nmant), steps)
    largest = _pattern_of(float(info.max), dtype)
    overflow = largest if saturate else _pattern_of(math.inf, dtype)
    patterns = b.where(b.apply("lt", largest, patterns), overflow, patterns)
    negative = b.apply("lt", b.bitcast(x, INT64), 0)
    if _pattern_of(-0.0, dtype) == 0:  # the pattern of -0 stands for NaN
        negative = b.apply("and", negative, b.apply("ne", patterns, 0))
    patterns = b.where(negative, b.apply("bit_or", patterns, 1 << (info.bits - 1)), patterns)
    return b.where(b.apply("ne", x, x), _pattern_of(math.nan, dtype), patterns)


def _power_of_two_patterns(b: GraphBuilder, x: Value, saturate: bool, rounding: str) -> Value:
    digits, nan = np.finfo(FLOAT32).nmant, 255
    bits = b.cast(b.bitcast(b.apply("abs", x), INT32), INT64)
    carry = {"up": (1 << digits) - 1, "nearest": 1 << (digits - 1), "down": 0}[rounding]
    patterns = b.apply("shift_right", b.add(bits, carry), digits)
    return b.where(b.apply("ne", x, x), nan, b.apply("min", patterns, nan - 1 if saturate else nan))
