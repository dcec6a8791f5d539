"""Activations and other math functions, decomposed into primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import is_float
from anyshape.primitives import GraphBuilder

# Up to this exponent, repeated multiplication stays within a few units in the last place.
_LARGEST_UNROLLED_POWER = 8
# Where the tail of erfc starts, and the terms that its continued fraction needs there, by the
# float's size in bytes.
_ERFC_TAIL, _ERFC_TERMS = 2, {4: 14, 8: 56}


def logistic(b: GraphBuilder, x: Value) -> Value:
    return b.div(1, b.add(1, b.apply("exp", b.apply("neg", x))))


def softplus(b: GraphBuilder, x: Value) -> Value:
    tail = b.apply("exp", b.apply("neg", b.apply("abs", x)))
    # log1p through log, which has a vector form: the quotient undoes the rounding of 1 + tail.
    rounded = b.add(1, tail)
    corrected = b.mul(b.apply("log", rounded), b.div(tail, b.sub(rounded, 1)))
    return b.add(b.apply("max", x, 0), b.where(b.apply("eq", rounded, 1), tail, corrected))


def hard_sigmoid(b: GraphBuilder, x: Value, alpha: float, beta: float) -> Value:
    return b.apply("max", b.apply("min", b.add(b.mul(x, alpha), beta), 1), 0)


def gelu(b: GraphBuilder, x: Value, approximate: bool) -> Value:
    if not approximate:
        return b.mul(b.mul(x, 0.5), b.add(b.apply("erf", b.mul(x, math.sqrt(0.5))), 1))
    # (1 + tanh(u))/2 is 1/(1 + exp(-2u)), which does not cancel for negative u.
    scale = -2 * math.sqrt(2 / math.pi)
    exponent = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * scale), scale))
    return b.div(x, b.add(1, b.apply("exp", exponent)))


def leaky_relu(b: GraphBuilder, x: Value, slope: Value | float) -> Value:
    return b.where(b.apply("lt", x, 0), b.mul(x, slope), x)


def hard_swish(b: GraphBuilder, x: Value) -> Value:
    return b.mul(x, hard_sigmoid(b, x, 1 / 6, 0.5))


def mish(b: GraphBuilder, x: Value) -> Value:
    return b.mul(x, b.apply("tanh", softplus(b, x)))


def log_softmax(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    shifted = b.sub(x, b.reduce("max_number", x, axes))
    return b.sub(shifted, b.log_of_total(shifted, b.apply("exp", shifted), axes))


def log2(b: GraphBuilder, x: Value) -> Value:
    """The result is exact for powers of two, since it is often rounded down to an exponent."""
    rough = b.div(b.apply("log", x), math.log(2))
    bits = b.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    fraction = b.apply("bit_and", bits, 2 ** np.finfo(x.dtype).nmant - 1)
    return b.where(b.apply("eq", fraction, 0), b.apply("round", rough), rough)


def erfc(b: GraphBuilder, tensor: Value) -> Value:
    """Uses Laplace's continued fraction in the tail, where `1 - erf(x)` would cancel to 0."""
    x = denominator = Formula(b, tensor)
    for term in range(_ERFC_TERMS[tensor.dtype.itemsize], 0, -1):
        denominator = x + term / 2 / denominator
    tail = (-x * x).apply("exp") / (denominator * math.sqrt(math.pi))
    return (x < _ERFC_TAIL).choose(1 - x.apply("erf"), tail).value


def small_power(b: GraphBuilder, x: Value, exponent: float) -> Value | None:
    if is_float(x.dtype) and exponent in (-0.5, -1, -2):
        positive = small_power(b, x, -exponent)
        return positive and b.div(1, positive)
    if is_float(x.dtype) and exponent == 0.5:
        return b.apply("sqrt", x)
    if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
        return functools.reduce(b.mul, [x] * int(exponent))
    return None


def floored_remainder(b: GraphBuilder, x: Value, y: Value) -> Value:
    """The remainder of floats, with the sign of the divisor."""
    rest, downward = b.apply("rem", x, y), b.apply("lt", y, 0)
    moved = b.where(b.apply("ne", b.apply("lt", rest, 0), downward), b.add(rest, y), rest)
    zero = b.where(downward, b.scalar(-0.0, x.dtype), 0.0)
    return b.where(b.apply("eq", rest, 0), zero, moved)


def sign(b: GraphBuilder, x: Value) -> Value:
    return b.where(b.apply("lt", 0, x), 1, b.where(b.apply("lt", x, 0), -1, x))


def log_sum_exp(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    peak = b.reduce("max_number", x, axes)
    shift = b.where(b.apply("lt", b.apply("abs", peak), math.inf), peak, 0)
    total = b.reduce("sum", b.apply("exp", b.sub(x, shift)), axes)
    return b.add(b.apply("log", total), shift)
