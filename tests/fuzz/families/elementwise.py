"""Pointwise operators, with run-time broadcasts and every dtype."""

import numpy as np

from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_fixed

_SMOOTH = """
    Abs Atan Asinh Celu Cos Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Relu Selu
    Sigmoid Sigmoid Sin Softplus Softsign Tanh Tanh
""".split()
_NARROW = (np.float16, np.float16, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64)


def either_order(g, x, y):
    return (x, y) if g.chance(0.5) else (y, x)


def exact_partner(g, x):
    y = g.partner(x)
    require(x.exact and y.exact)
    return y


@step(5)
def smooth(g, x):
    require(x.is_float)
    op_type = g.pick(*_SMOOTH)
    tuned = op_type in ("Celu", "Elu", "HardSigmoid", "LeakyRelu") and g.chance(0.5)
    return g.op(op_type, x, alpha=g.pick(0.3, 1.5) if tuned else None)


@step(2)
def restricted(g, x):
    """Functions that are well conditioned on a part of the line only."""
    require(x.is_float)
    match g.random.randrange(4):
        case 0:
            return g.op(g.pick("Exp", "Exp", "Sinh", "Cosh"), g.tamed(x, 2))
        case 1:
            return g.op(g.pick("Log", "Sqrt", "Reciprocal"), g.positive(x))
        case 2:
            inside = g.op("Mul", g.op("Tanh", x), 0.75)
            return g.op(g.pick("Asin", "Acos", "Atanh", "Tan"), inside)
    return g.op("Acosh", g.op("Add", g.positive(x), 0.5))


@step(8)
def arithmetic(g, x):
    require(x.is_number)
    op_type = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max")
    return g.op(op_type, *either_order(g, x, g.tamed(g.partner(x))))


@step(2)
def with_scalar(g, x):
    require(x.is_number)
    number = g.pick(0, 1, 1, 2, 3, *((-1, 0.5, 0.1) if x.is_float else ()))
    y = g.constant(np.full([1] * g.pick(0, 0, 1, x.rank + 1), number), x.dtype)
    return g.op(g.pick("Add", "Sub", "Mul"), *either_order(g, x, y))


@step()
def shared_scalar(g, x):
    """One computed scalar that is consumed at several shapes."""
    require(x.is_float)
    scalar = g.op("Sigmoid", g.input((), x.dtype))
    others = [g.tamed(y) for y in g.pool if y.dtype == x.dtype][-2:]
    return [g.op(g.pick("Add", "Mul"), y, scalar) for y in (x, *others, g.partner(x))]


@step(2)
def divide(g, x):
    require(x.is_number)
    divisor = g.positive(g.tamed(g.partner(x))) if g.chance(0.6) else g.constant(3, x.dtype)
    if x.dtype.kind != "u" and g.chance(0.4):
        divisor = g.op("Neg", divisor)
    require(all((np.abs(value.astype(FLOAT64)) >= 1).all() for value in divisor.values))
    if x.exact and divisor.exact and g.chance(0.5):
        return g.op("Mod", x, divisor, fmod=1 if x.is_float else g.pick(0, 1))
    return g.op("Div", x, divisor)


@step()
def power(g, x):
    require(x.is_float)
    x = g.tamed(x, 2)
    if g.chance(0.5):
        return g.op("Pow", x, g.constant(g.pick(0, 1, 2, 2, 3), g.pick(x.dtype, x.dtype, INT64)))
    exponent = g.op("Tanh", g.partner(x)) if g.chance(0.5) else g.pick(0.5, -0.5, -1, -2, 1.5)
    return g.op("Pow", g.positive(x), exponent)


@step()
def variadic(g, x):
    require(x.is_float)
    others = [g.operand(g.broadcastable(x.shape), x.dtype) for _ in range(g.pick(0, 1, 2, 3, 14))]
    op_type = g.pick("Sum", "Max", "Min", "Mean")
    return g.op(op_type, x, *map(g.tamed, others))


@step()
def clip(g, x):
    require(x.is_number)
    if g.chance(0.25):
        return g.op("PRelu", x, g.tamed(g.operand(g.broadcastable(x.shape), x.dtype)))
    if g.chance(0.3):
        return g.op("Clip", x, min=g.input((), x.dtype), max=g.input((), x.dtype))
    return g.op("Clip", x, min=g.pick(None, 0.0, 1.0), max=g.pick(None, 1.5, 6.0))


@step()
def rounding(g, x):
    require(x.is_number and x.exact)
    if g.chance(0.15):
        bias = g.pick(0.0, 0.5, 1.0)  # at most lambd, so that no integer wraps
        require(all(np.abs(value.astype(FLOAT64)).max(initial=0) < 2**20 for value in x.values))
        return g.op("Shrink", x, bias=bias, lambd=g.pick(1.0, 1.5))
    return g.op(g.pick("Floor", "Ceil", "Round", "Sign", "Abs", "Neg", "ThresholdedRelu"), x)


@step(2)
def compare(g, x):
    op_type = g.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    return g.op(op_type, *either_order(g, x, exact_partner(g, x)))


@step(3)
def logic(g, x):
    require(x.dtype == BOOL)
    return g.op("Not", x) if g.chance(0.3) else g.op(g.pick("And", "Or", "Xor"), x, g.partner(x))


@step(3)
def where(g, x):
    if x.dtype == BOOL:
        dtype = g.pick(FLOAT32, FLOAT32, INT64)
        return g.op("Where", x, *(g.operand(g.broadcastable(x.shape), dtype) for _ in range(2)))
    other = g.operand(g.broadcastable(x.shape), x.dtype)
    return g.op("Where", g.partner(x, BOOL), *either_order(g, x, other))


@step(2)
def bits(g, x):
    op_type = g.pick("BitShift", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
    if x.dtype.kind not in ("u" if op_type == "BitShift" else "iu"):
        x = g.input(x.shape, g.pick(np.uint8, np.uint32, np.uint64))
    if op_type == "BitShift":
        counts = g.pick(0, 1, 3, 7) if g.chance(0.5) else g.op("Mod", g.partner(x), 8)
        return g.op(op_type, x, counts, direction=g.pick("LEFT", "RIGHT"))
    return g.op(op_type, x) if op_type == "BitwiseNot" else g.op(op_type, x, g.partner(x))


@step(4)
def cast(g, x):
    dtype = np.dtype(g.pick(*[FLOAT32] * 5, FLOAT64, INT64, INT32, BOOL, g.pick(*_NARROW)))
    if x.is_float and dtype.kind != "f":
        require(x.exact)
        x = g.op("Abs", x) if dtype.kind == "u" else x
    if g.chance(0.15):
        return g.op("CastLike", x, g.input((), dtype))
    return g.cast(x, dtype)


@step()
def with_constant_subgraph(g, x):
    """Work on constants alone, which is folded or else done once at load."""
    require(x.rank and is_fixed(x.shape[-1]))
    rows = x.shape[-2] if x.rank > 1 and is_fixed(x.shape[-2]) else g.fixed_dim(x.shape[-1:])
    y = g.tamed(wander(g, g.weights((rows, x.shape[-1]), x.dtype), g.pick(1, 2, 3), True))
    if x.rank > 1 and rows == x.shape[-2]:
        return g.op("Add" if x.is_number else "Xor", x, y)
    return g.op("MatMul", x, g.op("Transpose", y))


@step(0.7)
def special_values(g, x):
    """NaN and the infinities must come through."""
    require(x.is_float)
    special = g.constant(g.pick(np.nan, np.inf, -np.inf), x.dtype)
    y = g.op("Where", g.input(x.shape, BOOL), special, x)
    if g.chance(0.3):
        return g.op(g.pick("Add", "Sub", "Max", "Min"), *either_order(g, y, g.partner(x)))
    if g.chance(0.15):  # a missing bound is finite; its huge number must go no further
        return g.op("IsInf", g.op("Clip", y, **g.pick({"min": 0.0}, {"max": 1.0})))
    return g.op(g.pick("IsNaN", "IsInf", "Exp", "Tanh", "Erf", "Sigmoid", "Abs", "Sin"), y)
