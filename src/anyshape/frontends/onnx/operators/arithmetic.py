"""Converters for elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math

import ml_dtypes
from onnx import TensorProto

from anyshape.frontends.layers import functions
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    first_element,
    is_float,
    is_integer,
    widened,
)

_SAME_NAME = (
    "Abs Neg Not Sqrt Exp Log Log1p Expm1 Sin Cos Tan Asin Acos Atan "
    "Sinh Cosh Tanh Asinh Acosh Atanh"
)
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "And": "and", "Or": "or", "Xor": "ne",
    "BitwiseAnd": "bit_and", "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
}  # fmt: skip
_MIRRORED = {"Greater": "lt", "GreaterOrEqual": "le"}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


@converter(*_SAME_NAME.split())
def unary(n: NodeContext) -> Value:
    return n.b.apply(n.op_type.lower(), n[0])


@converter("Floor", "Ceil", "Round")
def rounding(n: NodeContext) -> Value:
    return n[0] if is_integer(n[0].dtype) else unary(n)


@converter("Erf")
def erf(n: NodeContext) -> Value:
    x = n[0]
    return n.b.cast(n.b.apply("erf", x if is_float(x.dtype) else n.b.cast(x, FLOAT32)), x.dtype)


def _pair(n: NodeContext) -> tuple[Value, Value]:
    a, b = n[0], n[1]
    if n.has("axis") and n.flag("broadcast"):  # before opset 7, `b` could start at any axis
        trailing = a.rank - b.rank - n.b.axis(n.integer("axis"), a.rank)
        b = n.b.reshape(b, (*b.shape, *[1] * trailing))
    return a, b


@converter(*_BINARY, *_MIRRORED)
def binary(n: NodeContext) -> Value:
    a, b = _pair(n)
    if n.op_type in _MIRRORED:
        return n.b.apply(_MIRRORED[n.op_type], b, a)
    function = _BINARY[n.op_type]
    if function in ("add", "sub", "mul", "div") and (_adjusts(n, a, b) or _adjusts(n, b, a)):
        wide = (n.b.cast(n.unrounded(x), FLOAT32) for x in (a, b))
        return n.rounded(n.b.apply(function, *wide), a.dtype)
    return n.b.apply(function, a, b)


def _adjusts(n: NodeContext, vector: Value, x: Value) -> bool:
    """Whether `vector` is a scale or a bias for the 16-bit result `x` of a matmul."""
    is_vector = sum(size != 1 for size in vector.shape) <= 1
    return is_vector and vector.dtype == x.dtype and n.unrounded(x) is not x


@converter(*_VARIADIC)
def variadic(n: NodeContext) -> Value:
    return functools.reduce(functools.partial(n.b.apply, _VARIADIC[n.op_type]), n.operands)


@converter("Mean")
def mean(n: NodeContext) -> Value:
    return n.b.div(functools.reduce(n.b.add, n.operands), len(n.operands))


@converter("Reciprocal")
def reciprocal(n: NodeContext) -> Value:
    return n.b.div(1, n[0])


@converter("Sign")
def sign(n: NodeContext) -> Value:
    return functions.sign(n.b, n[0])


@converter("BitwiseNot")
def bitwise_not(n: NodeContext) -> Value:
    return n.b.apply("bit_xor", n[0], -1)


@converter("BitShift")
def bit_shift(n: NodeContext) -> Value:
    return n.b.apply(f"shift_{n.choice('direction', 'LEFT', 'RIGHT').lower()}", n[0], n[1])


@converter("Mod")
def modulo(n: NodeContext) -> Value:
    b, x, y = n.b, n[0], n[1]
    if n.flag("fmod") or not is_float(x.dtype):
        return b.apply("rem" if n.flag("fmod") else "mod", x, y)
    return functions.floored_remainder(b, x, y)


@converter("Pow")
def power(n: NodeContext) -> Value:
    b, (x, exponent) = n.b, _pair(n)
    if exponent.constant is not None and exponent.constant.size == 1:
        base = b.cast(x, widened(x.dtype))
        if result := functions.small_power(b, base, float(first_element(exponent.constant))):
            shape = b.broadcast_shapes(x.shape, exponent.shape)
            return b.broadcast_to(b.cast(result, x.dtype), shape)
    if is_float(x.dtype):
        dtype = FLOAT64 if exponent.dtype == FLOAT64 else widened(x.dtype)
    else:
        dtype = FLOAT64 if is_float(exponent.dtype) else x.dtype
    return b.cast(b.apply("pow", b.cast(x, dtype), b.cast(exponent, dtype)), x.dtype)


@converter("Where")
def where(n: NodeContext) -> Value:
    return n.b.where(n[0], n[1], n[2])


@converter("Clip")
def clip(n: NodeContext) -> Value:
    """A missing bound is the last finite number: before opset 11, that of a float attribute."""
    x = n[0]
    for position, name, function, sign in ((1, "min", "max", -1), (2, "max", "min", 1)):
        if n.opset < 11 and n.has(name):
            x = n.b.apply(function, x, n.real(name))
        elif bound := n.optional(position):
            x = n.b.apply(function, x, n.b.reshape(bound, ()))
        elif is_float(x.dtype):
            largest = ml_dtypes.finfo(FLOAT32 if n.opset < 11 else x.dtype).max  # type: ignore[no-untyped-call]
            x = n.b.apply(function, x, sign * float(largest))
    return x


def _as_float(n: NodeContext) -> Value:
    return n[0] if is_float(n[0].dtype) else n.call("Cast", n[0], to=TensorProto.FLOAT)


@converter("IsNaN")
def is_nan(n: NodeContext) -> Value:
    x = _as_float(n)
    return n.b.apply("ne", x, x)


@converter("IsInf")
def is_inf(n: NodeContext) -> Value:
    b, x = n.b, _as_float(n)
    positive, negative = n.flag("detect_positive", True), n.flag("detect_negative", True)
    if positive and negative:
        return b.apply("eq", b.apply("abs", x), math.inf)
    if positive or negative:
        return b.apply("eq", x, math.inf if positive else -math.inf)
    return b.full(x.shape, 0, BOOL)
