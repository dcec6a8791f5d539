"""The scalar functions of kernels: their meaning in NumPy and on sizes, and their rough cost."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.graph.dtypes import Array, DType, is_float, is_integer


@dataclass(frozen=True)
class Function:
    """A scalar function. Operands and result share a dtype, except in comparisons and `select`."""

    arity: int
    accepts: str  # any of b(ool), i(nteger), f(loat)
    on_arrays: Callable[..., Any]
    on_sizes: Callable[..., Size] | None = None  # booleans are 0 and 1
    cost: int = 1  # in vector instructions
    compares: bool = False

    def takes(self, dtype: DType) -> bool:
        kind = "f" if is_float(dtype) else "i" if is_integer(dtype) else dtype.kind
        return kind in self.accepts


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b
    return quotient


def _power(base: Array, exponent: Array) -> Array:
    if not is_integer(base.dtype):
        return np.asarray(np.power(base, exponent))
    # The real power, truncated: below 0 only the bases 1 and -1 leave anything.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _comparison(numpy: Callable[..., Any], relate: Callable[..., dims.Condition]) -> Function:
    return Function(2, "bif", numpy, lambda a, b: relate(a, b).truth, compares=True)


_DIVISION_COST = 30  # with its corrections, or of integers

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, "if", np.add, operator.add),
    "sub": Function(2, "if", np.subtract, operator.sub),
    "mul": Function(2, "if", np.multiply, operator.mul),
    # Integer `div` truncates and `rem` takes the dividend's sign; `mod` takes the divisor's.
    "div": Function(2, "if", _divide, dims.truncdiv, cost=6),
    "rem": Function(2, "if", np.fmod, lambda a, b: a - b * dims.truncdiv(a, b), _DIVISION_COST),
    "mod": Function(2, "i", np.mod, dims.mod, _DIVISION_COST),
    "pow": Function(2, "if", _power, cost=100),
    # `max` and `min` return NaN if either operand is NaN.
    "max": Function(2, "bif", np.maximum, dims.maximum),
    "min": Function(2, "bif", np.minimum, dims.minimum),
    "neg": Function(1, "if", np.negative, operator.neg),
    "abs": Function(1, "if", np.abs, lambda a: dims.maximum(a, -a)),
    "and": Function(2, "b", np.logical_and, operator.mul),
    "or": Function(2, "b", np.logical_or, dims.maximum),
    "not": Function(1, "b", np.logical_not, lambda a: 1 - a),
    "bit_and": Function(2, "i", np.bitwise_and),
    "bit_or": Function(2, "i", np.bitwise_or),
    "bit_xor": Function(2, "i", np.bitwise_xor),
    # A shift by the width or more, or by a negative count, moves every bit out.
    "shift_left": Function(2, "i", np.left_shift),
    "shift_right": Function(2, "i", np.right_shift),
    "eq": _comparison(np.equal, dims.eq),
    "ne": _comparison(np.not_equal, dims.ne),
    "lt": _comparison(np.less, dims.lt),
    "le": _comparison(np.less_equal, dims.le),
    "select": Function(3, "bif", np.where, lambda test, a, b: dims.if_zero(test, b, a)),
    "floor": Function(1, "f", np.floor),
    "ceil": Function(1, "f", np.ceil),
    "round": Function(1, "f", np.rint),
    "sqrt": Function(1, "f", np.sqrt, cost=8),
    "exp": Function(1, "f", np.exp, cost=12),
    "log": Function(1, "f", np.log, cost=20),
    "tanh": Function(1, "f", np.tanh, cost=16),
    "erf": Function(1, "f", _erf, cost=16),
    "sin": Function(1, "f", np.sin, cost=24),
    "cos": Function(1, "f", np.cos, cost=24),
    **{
        name: Function(1, "f", getattr(np, name), cost=40)
        for name in "tan asin acos atan sinh cosh asinh acosh atanh log1p expm1".split()
    },
}

# The function that folds each kind of reduction. `max_number` skips NaN, and so is cheaper.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "max_number": "max"}

# The error of a running float sum grows with its terms. Beyond this many it is kept from drifting.
LONGEST_PLAIN_SUM = 128


def conversion_type(integer: DType) -> DType:
    """The type that floats pass through on their way to `integer`."""
    return np.dtype(np.uint64 if integer == np.uint64 else np.promote_types(integer, np.int32))


def identity_of(reduction: str, dtype: DType) -> int | float:
    """The identity element of `reduction`: its result over no elements."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    rising = reduction != "min"
    if is_integer(dtype):
        return int(np.iinfo(dtype).min if rising else np.iinfo(dtype).max)
    return (-math.inf if rising else math.inf) if is_float(dtype) else int(not rising)
