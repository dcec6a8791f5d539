"""Triton's own scalar functions, conversions and reductions of the loop IR, on blocks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from anyshape.backends.scalars import cast, function_for, integer_power
from anyshape.backends.triton.values import BIT, F32, I32, Name, Type, Value, common_shape
from anyshape.graph.dtypes import BOOL, DType, is_float, widened
from anyshape.loops.functions import REDUCTIONS

_KEEP_NAN = Name("tl.PropagateNan.ALL")


def memory_type(dtype: DType) -> Type:
    if is_float(dtype):
        return Type("float" if dtype.name != "bfloat16" else "bfloat", 8 * dtype.itemsize)
    return Type("int" if dtype.kind in "ib" else "uint", 8 * dtype.itemsize)


def register_type(dtype: DType) -> Type:
    """16-bit floats are computed in 32 bits, and rounded when they are converted or stored."""
    return BIT if dtype == BOOL else memory_type(widened(dtype))


def from_memory(stored: Value, dtype: DType) -> Value:
    return stored.ne(0) if dtype == BOOL else stored.to(register_type(dtype))


def to_memory(value: Value, dtype: DType) -> Value:
    return value.to(memory_type(dtype))


def convert(value: Value, dtype: DType) -> Value:
    result = cast(value, dtype, register_type)
    return from_memory(to_memory(result, dtype), dtype) if is_float(dtype) else result


def _divide(a: Value, b: Value) -> Value:
    # On a GPU, float32's `/` is off by up to two units in the last place.
    return _library("tl.div_rn", a, b) if a.type == F32 and a.fn.for_gpu else a.fn.binary("/", a, b)


def _library(function: str, *operands: Value) -> Value:
    shape = common_shape(*operands)
    return operands[0].fn.map(function, *(operand.spread(shape) for operand in operands))


def _power(base: Value, exponent: Value) -> Value:
    if base.type.is_float:
        return _library("libdevice.pow", base, exponent)
    bits = abs(exponent.known).bit_length() if isinstance(exponent.known, int) else base.type.bits
    return integer_power(base, exponent, partial(_square_and_multiply, bits))


def _square_and_multiply(bits: int, base: Value, exponent: Value) -> Value:
    """The loop over the exponent's `bits` bits is unrolled."""
    result, square = (exponent & 1).ne(0).choose(base, 1), base
    for bit in range(1, bits):
        square *= square
        result *= (exponent >> bit & 1).ne(0).choose(square, 1)
    return result


def _extreme(name: str, on_bits: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def pick(a: Value, b: Value) -> Value:
        if a.type == BIT:
            return on_bits(a, b)
        options = {"propagate_nan": _KEEP_NAN} if a.type.is_float else {}
        return a.fn.map(name, a, b, **options)

    return pick


def _ordering(relate: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: relate(a.to(I32), b.to(I32)) if a.type == BIT else relate(a, b)


def _exact_on_gpus(name: str, exact: str) -> Callable[[Value], Value]:
    """On a GPU, Triton's own float32 function is an approximation."""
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
    "div": _divide,
    "rem": partial(_library, "libdevice.fmod"),
    "pow": _power,
    "max": _extreme("tl.maximum", operator.or_),
    "min": _extreme("tl.minimum", operator.and_),
    "lt": _ordering(operator.lt),
    "le": _ordering(operator.le),
    "round": _round,
    "sqrt": _exact_on_gpus("sqrt", "tl.sqrt_rn"),
    "exp": _exact_on_gpus("exp", "libdevice.exp"),
    **{name: _of_triton(name) for name in ("abs", "floor", "ceil", "log", "erf", "sin", "cos")},
}


def apply(name: str, *operands: Value) -> Value:
    function = function_for(name, operands[0], _FUNCTIONS)
    return function(*operands) if function else _library(f"libdevice.{name}", *operands)


def combine(kind: str, total: Value, value: Value) -> Value:
    """Emits one step of a reduction."""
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
