"""Lowerings of elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from anyshape.frontends.aten.calls import Call, Number, Operand, lowers, promoted
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, is_float
from anyshape.primitives import GraphBuilder

_SAME_NAME = (
    "neg sqrt exp log log1p expm1 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = {"and": "and", "or": "or", "xor": "ne"}

_FORMULAS: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "reciprocal": lambda b, x: b.div(1, x),
    "rsqrt": lambda b, x: b.div(1, b.apply("sqrt", x)),
    "log2": functions.log2,
    "log10": lambda b, x: b.div(b.apply("log", x), math.log(10)),
    "exp2": lambda b, x: b.apply("pow", 2, x),
    "erfc": functions.erfc,
    "relu": lambda b, x: b.apply("max", x, 0),
    "relu6": lambda b, x: b.apply("min", b.apply("max", x, 0), 6),
    "sigmoid": functions.logistic,
    "silu": lambda b, x: b.mul(x, functions.logistic(b, x)),
    "mish": functions.mish,
    "hardsigmoid": lambda b, x: functions.hard_sigmoid(b, x, 1 / 6, 0.5),
    "hardswish": functions.hard_swish,
}


def _both(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


@lowers(_SAME_NAME)
def unary(c: Call, x: Value) -> Value:
    return c.b.apply(c.op, c.wide(x))


@lowers(*_FORMULAS)
def formula(c: Call, x: Value) -> Value:
    return _FORMULAS[c.op](c.b, c.wide(x))


@lowers("abs")
def absolute(c: Call, x: Value) -> Value:
    return x if x.dtype == BOOL else c.b.apply("abs", x)


@lowers("sign sgn")
def sign(c: Call, x: Value) -> Value:
    return x if x.dtype == BOOL else c.b.where(c.b.apply("ne", x, x), 0, functions.sign(c.b, x))


@lowers("floor ceil round")
def rounding(c: Call, x: Value) -> Value:
    return c.b.apply(c.op, x) if is_float(x.dtype) else x


@lowers("hypot")
def hypotenuse(c: Call, x: Value, y: Value) -> Value:
    p, q = (abs(Formula(c.b, c.wide(side))) for side in (x, y))
    longer = p.max(q)
    ratio = p.apply("eq", q).choose(1, p.min(q) / longer)
    is_infinite = p.apply("eq", math.inf) | q.apply("eq", math.inf)  # even beside a NaN
    return is_infinite.choose(math.inf, longer * (1 + ratio * ratio).apply("sqrt")).value


@lowers("trunc")
def truncate(c: Call, x: Value) -> Value:
    if not is_float(x.dtype):
        return x
    return c.b.where(c.b.apply("lt", x, 0), c.b.apply("ceil", x), c.b.apply("floor", x))


@lowers(_both("add", "sub"), "prims::add prims::sub")
def add(c: Call, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    b, other = c.b, c.wide(y)
    if alpha != 1:
        other = multiply(c, other, alpha)
    return b.apply("or" if c.dtype == BOOL else c.op.removeprefix("prims::")[:3], c.wide(x), other)


@lowers(_both("rsub"))
def subtract_from(c: Call, x: Operand, y: Operand, alpha: Number) -> Value:
    return c.b.sub(c.wide(y), c.wide(x) if alpha == 1 else multiply(c, x, alpha))


@lowers(_both("mul"))
def multiply(c: Call, x: Operand, y: Operand) -> Value:
    return c.b.apply("and" if c.dtype == BOOL else "mul", c.wide(x), c.wide(y))


@lowers(_both("div"), _both("true_divide"), "div.Tensor_mode div.Scalar_mode prims::div")
def divide(c: Call, x: Operand, y: Operand, mode: str | None = None) -> Value:
    if mode == "floor":
        return floor_divide(c, x, y)
    result = c.b.div(c.wide(x), c.wide(y))
    return truncate(c, c.b.cast(result, c.dtype)) if mode else result


@lowers("floor_divide floor_divide.Scalar")
def floor_divide(c: Call, x: Operand, y: Operand) -> Value:
    return floored_quotient(c.b, c.wide(x), c.wide(y))


def floored_quotient(b: GraphBuilder, top: Value, bottom: Value) -> Value:
    rest = Formula(b, b.apply("rem", top, bottom))
    moves = (rest.apply("ne", 0) & (rest < 0).apply("ne", b.apply("lt", bottom, 0))).to(top.dtype)
    plain = Formula(b, b.div(top, bottom))
    if not is_float(top.dtype):
        return (plain - moves).value
    # As in Python, 1 // 0.1 is 9: the rounded quotient would give 10.
    floored = ((-rest + top) / bottom).apply("round") - moves
    floored = floored.apply("eq", 0).choose(
        _is_negative(plain).choose(b.scalar(-0.0, top.dtype), 0.0), floored
    )
    return b.where(b.apply("eq", bottom, 0), plain.value, floored.value)


@lowers(_both("remainder"), "remainder.Scalar_Tensor")
def remainder(c: Call, x: Operand, y: Operand) -> Value:
    if is_float(c.dtype):
        return functions.floored_remainder(c.b, c.rounded(x), c.rounded(y))
    return c.b.apply("mod", c.wide(x), c.wide(y))


@lowers(_both("fmod"))
def truncated_remainder(c: Call, x: Operand, y: Operand) -> Value:
    return c.b.apply("rem", c.rounded(x), c.rounded(y))


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(c: Call, x: Operand, y: Operand) -> Value:
    small = functions.small_power(c.b, c.wide(x), y) if isinstance(y, int | float) else None
    return small or c.b.apply("pow", c.wide(x), c.wide(y))


@lowers("atan2")
def angle(c: Call, y: Value, x: Value) -> Value:
    up, along = (Formula(c.b, c.wide(side)) for side in (y, x))
    ratio = abs(up).apply("eq", abs(along)).choose(abs(up).min(1).apply("ceil"), abs(up / along))
    first = ratio.apply("atan")
    upper = _is_negative(along).choose(math.pi - first, first)
    return _is_negative(up).choose(-upper, upper).value


def _is_negative(x: Formula) -> Formula:
    """Tests the sign bit, so -0.0 counts as negative."""
    return Formula(x.b, x.b.bitcast(x.value, np.dtype(f"i{x.value.dtype.itemsize}"))) < 0


@lowers("signbit")
def sign_bit(c: Call, x: Value) -> Value:
    return _is_negative(Formula(c.b, x)).value if is_float(x.dtype) else c.b.apply("lt", x, 0)


@lowers("maximum minimum max.other min.other")
def extreme(c: Call, x: Value, y: Value) -> Value:
    return c.b.apply(c.op[:3], c.wide(x), c.wide(y))


@lowers("fmax fmin")
def extreme_number(c: Call, x: Value, y: Value) -> Value:
    b, x, y = c.b, c.wide(x), c.wide(y)
    return b.where(is_nan(c, x), y, b.where(is_nan(c, y), x, b.apply(c.op[1:], x, y)))


@lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor hardtanh")
def clamp(c: Call, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    x = c.wide(x) if low is None else c.b.apply("max", c.wide(x), c.wide(low))
    return x if high is None else c.b.apply("min", x, c.wide(high))


@lowers("clamp_max clamp_max.Tensor")
def clamp_above(c: Call, x: Value, high: Operand) -> Value:
    return clamp(c, x, None, high)


@lowers(_both(*_COMPARISONS))
def compare(c: Call, x: Operand, y: Operand) -> Value:
    dtype, function = promoted(x, y), c.op[:2]
    if function[0] == "g":
        function, x, y = f"l{function[1]}", y, x
    return c.b.apply(function, c.tensor(x, dtype), c.tensor(y, dtype))


@lowers(*(_both(f"bitwise_{name}", f"__{name}__") + f" logical_{name}" for name in _BITWISE))
def bitwise(c: Call, x: Operand, y: Operand) -> Value:
    name = c.op.partition(".")[0].strip("_").rpartition("_")[2]
    return c.b.apply(_BITWISE[name] if c.dtype == BOOL else f"bit_{name}", c.wide(x), c.wide(y))


@lowers("bitwise_not logical_not")
def invert(c: Call, x: Value) -> Value:
    return c.b.apply("not", c.wide(x)) if c.dtype == BOOL else c.b.apply("bit_xor", x, -1)


@lowers(
    _both("__lshift__", "__rshift__"),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar",
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar",
)
def shift(c: Call, x: Operand, y: Operand) -> Value:
    is_left = c.op.startswith(("__l", "bitwise_left"))
    return c.b.apply("shift_left" if is_left else "shift_right", c.wide(x), c.wide(y))


@lowers("isnan")
def is_nan(c: Call, x: Value) -> Value:
    return c.b.apply("ne", x, x)


@lowers("isinf")
def is_infinite(c: Call, x: Value) -> Value:
    if not is_float(x.dtype):
        return c.b.full(x.shape, False, BOOL)
    return c.b.apply("eq", c.b.apply("abs", x), math.inf)


@lowers("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def where(c: Call, test: Value, then: Operand, otherwise: Operand) -> Value:
    return c.b.where(c.b.cast(test, BOOL), c.tensor(then, c.dtype), c.tensor(otherwise, c.dtype))


@lowers(_both("masked_fill"))
def masked_fill(c: Call, x: Value, mask: Value, fill: Operand) -> Value:
    return where(c, mask, fill, x)


@lowers("gelu")
def gelu(c: Call, x: Value, approximate: str) -> Value:
    return functions.gelu(c.b, c.wide(x), approximate == "tanh")


@lowers("leaky_relu _prelu_kernel")
def leaky_relu(c: Call, x: Value, slope: Operand) -> Value:
    return functions.leaky_relu(c.b, c.wide(x), c.wide(slope))


@lowers("elu")
def elu(c: Call, tensor: Value, alpha: Number, scale: Number, input_scale: Number) -> Value:
    x = Formula(c.b, c.wide(tensor))
    below = (x * c.wide(input_scale)).apply("expm1") * c.wide(alpha)
    return ((x < 0).choose(below, x) * c.wide(scale)).value


@lowers("softplus")
def softplus(c: Call, x: Value, beta: Number, threshold: Number) -> Value:
    b, x, sharpness = c.b, c.wide(x), c.wide(beta)
    scaled = b.mul(x, sharpness)
    soft = b.div(functions.softplus(b, scaled), sharpness)
    return b.where(b.apply("lt", c.wide(threshold), scaled), x, soft)


@lowers(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout",
    only_if=lambda args, _: args[1] == 0 or not args[2],
)
def dropout(c: Call, x: Value, share: float, is_training: bool) -> Value:
    if is_training and share:
        c.unsupported("dropout in training mode")
    return x
