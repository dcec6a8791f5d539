"""The scalar functions, conversions and reductions of the loop IR, on Triton's blocks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from anyshape.backends.triton.values import BIT, F32, I32, Name, Type, Value, common_shape
from anyshape.graph.dtypes import BOOL, DType, is_float
from anyshape.loops.functions import REDUCTIONS, conversion_type

_KEEP_NAN = Name("tl.PropagateNan.ALL")


def memory_type(dtype: DType) -> Type:
    if is_float(dtype):
        return Type("float" if dtype.name != "bfloat16" else "bfloat", 8 * dtype.itemsize)
    return Type("int" if dtype.kind in "ib" else "uint", 8 * dtype.itemsize)


def register_type(dtype: DType) -> Type:
    """16-bit floats are computed in 32 bits, and rounded when they are converted or stored."""
    if dtype == BOOL:
        return BIT
    return F32 if is_float(dtype) and dtype.itemsize == 2 else memory_type(dtype)


def from_memory(stored: Value, dtype: DType) -> Value:
    return stored.ne(0) if dtype == BOOL else stored.to(register_type(dtype))


def to_memory(value: Value, dtype: DType) -> Value:
    return value.to(memory_type(dtype))


def convert(value: Value, dtype: DType) -> Value:
    target, fn = register_type(dtype), value.fn
    if dtype == BOOL:
        return value.ne(0)
    if value.type.is_float and not target.is_float:
        limits = np.iinfo(conversion_type(dtype))
        wide, low, high = memory_type(limits.dtype), float(limits.min), limits.max + 1.0
        inside = fn.where(value < high, fn.where(value < low, low, value), 0.0)  # NaN becomes 0
        return fn.where(value >= high, int(high) - 1, inside.to(wide)).to(target)
    return from_memory(to_memory(value.to(target), dtype), dtype)


def floor_divide(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's `divmod`. A zero divisor gives `(0, a)`."""
    fn, quotient = a.fn, _truncated_quotient(a, b)
    rest = a - quotient * b
    if a.type.kind == "uint":
        return quotient, rest
    overshot = rest.ne(0) & ((rest ^ b) < 0) & b.ne(0)
    return fn.where(overshot, quotient - 1, quotient), fn.where(overshot, rest + b, rest)


def _truncated_quotient(a: Value, b: Value) -> Value:
    if isinstance(b.known, int) and b.known > 0:
        return a // b
    is_undefined = b.eq(0) | b.eq(-1) if a.type.kind == "int" else b.eq(0)
    return a.fn.where(is_undefined, a * b, a // a.fn.where(is_undefined, 1, b))


def _divide(a: Value, b: Value) -> Value:
    if not a.type.is_float:
        return _truncated_quotient(a, b)
    # On a GPU, float32's `/` is off by up to two units in the last place.
    return _library("tl.div_rn", a, b) if a.type == F32 and a.fn.for_gpu else a.fn.binary("/", a, b)


def _remainder(a: Value, b: Value) -> Value:
    if a.type.is_float:
        return _library("libdevice.fmod", a, b)
    return a - _truncated_quotient(a, b) * b


def _library(function: str, *operands: Value) -> Value:
    shape = common_shape(*operands)
    return operands[0].fn.map(function, *(operand.spread(shape) for operand in operands))


def _power(base: Value, exponent: Value) -> Value:
    fn = base.fn
    if base.type.is_float:
        return _library("libdevice.pow", base, exponent)
    negative = exponent < 0
    rest, result, square = fn.where(negative, exponent & 1, exponent), None, base
    bits = abs(exponent.known).bit_length() if isinstance(exponent.known, int) else base.type.bits
    for bit in range(max(bits, 1)):
        factor = fn.where((fn.binary(">>", rest, bit) & 1).ne(0), square, 1)
        result, square = factor if result is None else result * factor, square * square
    assert result is not None
    return fn.where(negative & _absolute(base).ne(1), 0, result)


def _extreme(name: str, on_bits: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def pick(a: Value, b: Value) -> Value:
        if a.type == BIT:
            return on_bits(a, b)
        options = {"propagate_nan": _KEEP_NAN} if a.type.is_float else {}
        return a.fn.map(name, a, b, **options)

    return pick


def _absolute(x: Value) -> Value:
    return x.fn.map("tl.abs", x)


def _shift(symbol: str) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        fn, bits = x.fn, x.type.bits
        keeps_sign = symbol == ">>" and x.type.kind == "int"
        emptied = fn.binary(">>", x, bits - 1) if keeps_sign else 0
        inside = (count >= 0) & (count < bits)
        return fn.where(inside, fn.binary(symbol, x, count & bits - 1), emptied)

    return shift


def _ordering(relate: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: relate(a.to(I32), b.to(I32)) if a.type == BIT else relate(a, b)


def _exact_on_gpus(name: str, exact: str) -> Callable[[Value], Value]:
    """Triton's own float32 function is an approximation there."""
    return lambda x: x.fn.map(exact if x.type == F32 and x.fn.for_gpu else f"tl.{name}", x)


def _round(x: Value) -> Value:
    """Halves go to the even neighbour. An NPU's library has no such function."""
    fn = x.fn
    if fn.for_gpu:
        return fn.map("libdevice.rint", x)
    below = fn.map("tl.floor", x)
    is_odd, excess = (fn.map("tl.floor", below * 0.5) * 2).ne(below), x - below
    return fn.where((excess > 0.5) | (excess.eq(0.5) & is_odd), below + 1, below)


def _of_triton(name: str) -> Callable[[Value], Value]:
    return lambda x: x.fn.map(f"tl.{name}", x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "mod": lambda a, b: floor_divide(a, b)[1],
    "pow": _power,
    "max": _extreme("tl.maximum", operator.or_),
    "min": _extreme("tl.minimum", operator.and_),
    "neg": operator.neg,
    "abs": _absolute,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shift_left": _shift("<<"),
    "shift_right": _shift(">>"),
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": _ordering(operator.lt),
    "le": _ordering(operator.le),
    "select": lambda test, a, b: test.fn.where(test, a, b),
    "round": _round,
    "sqrt": _exact_on_gpus("sqrt", "tl.sqrt_rn"),
    "exp": _exact_on_gpus("exp", "libdevice.exp"),
    **{name: _of_triton(name) for name in ("floor", "ceil", "log", "erf", "sin", "cos")},
}


def apply(name: str, *operands: Value) -> Value:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*operands)
    return _library(f"libdevice.{name}", *operands)


def combine(kind: str, total: Value, value: Value) -> Value:
    """One step of a reduction."""
    if kind == "max_number" and total.type.is_float:
        return total.fn.where(value > total, value, total)
    return apply(REDUCTIONS[kind], total, value)


def fold(kind: str, block: Value, whole: bool = False) -> Value:
    """Reduces the last dimension of `block`, which stays if there are two; or else all of it."""
    fn = block.fn
    if not block.shape:
        return block
    if block.type.bits < 32:
        wide = fold(kind, block.to(I32), whole)
        return wide.ne(0) if block.type == BIT else wide.to(block.type)
    keeps = len(block.shape) == 2 and not whole
    shape, axis = ((block.shape[0], 1), 1) if keeps else ((), len(block.shape) - 1)
    if not keeps and axis:
        block, axis = fn.call("tl.ravel", block.type, (math.prod(block.shape),), block), 0
    if kind == "prod":
        return fn.call("tl.reduce", block.type, shape, block, axis, Name("multiply"), keeps)
    name = "tl.max" if kind == "max_number" else f"tl.{kind}"
    result = fn.call(name, block.type, shape, block, axis, keep_dims=keeps)
    if kind in ("max", "min") and block.type.is_float:  # Triton's own skip NaN
        return fn.where(fold("max", block.ne(block), whole), math.nan, result)
    return result
