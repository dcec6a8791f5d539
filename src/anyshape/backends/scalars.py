"""The scalar functions and casts of the loop IR whose code is the same in every back end."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from anyshape.backends.arithmetic import Arithmetic
from anyshape.graph.dtypes import BOOL, DType, is_float
from anyshape.loops.functions import conversion_type

V = TypeVar("V", bound=Arithmetic)


def cast(value: V, dtype: DType, register_type: Callable[[DType], Any]) -> V:
    """Converts `value` to the register type of `dtype`. It does not round to 16-bit floats."""
    if dtype == BOOL:
        return value.ne(0)
    if value.type.is_float and not is_float(dtype):
        limits = np.iinfo(conversion_type(dtype))
        low, high = float(limits.min), limits.max + 1.0
        inside = (value < high).choose((value > low).choose(value, low), 0.0)  # NaN becomes 0
        whole = inside.to(register_type(limits.dtype))
        value = (value >= high).choose(int(high) - 1, whole)
    return value.to(register_type(dtype))


def two_sum(a: V, b: V) -> tuple[V, V]:
    """Knuth's TwoSum: the rounded `a + b`, and what rounding lost, or 0 if that is not finite."""
    total = a + b
    part_of_b = total - a
    lost = (a - (total - part_of_b)) + (b - part_of_b)
    return total, lost.eq(lost).choose(lost, 0.0)


def truncated_quotient(a: V, b: V) -> V:
    """Divides integers as C does, but never traps. A zero divisor gives 0."""
    if isinstance(b.known, int) and b.known > 0:
        return a.quotient(b)
    # The hardware traps on 0, and on -1 under the smallest number.
    traps = b.eq(0) | b.eq(-1) if a.type.is_signed else b.eq(0)
    return traps.choose(a * b, a.quotient(traps.choose(1, b)))


def floor_divide(a: V, b: V) -> tuple[V, V]:
    """Computes Python's `divmod`, but never traps. A zero divisor gives `(0, a)`."""
    positive = b.known if isinstance(b.known, int) and b.known > 0 else None
    if positive and positive.bit_count() == 1:
        return a >> positive.bit_length() - 1, a & positive - 1
    quotient = truncated_quotient(a, b)
    rest = a - quotient * b
    if not a.type.is_signed:
        return quotient, rest
    if positive:
        sign = rest >> a.type.bits - 1
        return quotient + sign, rest + (sign & b)
    overshot = rest.ne(0) & ((rest ^ b) < 0) & b.ne(0)
    return overshot.choose(quotient - 1, quotient), overshot.choose(rest + b, rest)


def integer_power(base: V, exponent: V, natural_power: Callable[[V, V], V]) -> V:
    """Truncates the real power: for a negative exponent, only the bases 1 and -1 leave anything."""
    if not base.type.is_signed:
        return natural_power(base, exponent)
    negative = exponent < 0
    power = natural_power(base, negative.choose(exponent & 1, exponent))
    return (negative & base.ne(1) & base.ne(-1)).choose(0, power)


def _shift(x: V, count: V, left: bool) -> V:
    """A count that is negative, or at least the width, moves every bit out."""
    bits = x.type.bits
    inside, safe = (count >= 0) & (count < bits), count & bits - 1
    emptied = x >> bits - 1 if x.type.is_signed and not left else 0
    return inside.choose(x << safe if left else x >> safe, emptied)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "div": truncated_quotient,
    "rem": lambda a, b: a - truncated_quotient(a, b) * b,
    "mod": lambda a, b: floor_divide(a, b)[1],
    "shift_left": lambda x, count: _shift(x, count, left=True),
    "shift_right": lambda x, count: _shift(x, count, left=False),
}
_ON_ANY_TYPE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "eq": Arithmetic.eq,
    "ne": Arithmetic.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": lambda test, a, b: test.choose(a, b),
}


def function_for(name: str, x: V, own: Mapping[str, Callable[..., V]]) -> Callable[..., V] | None:
    """Looks up the function `name` for the operand `x`, given a back end's `own` functions."""
    if name in _ON_INTEGERS and not x.type.is_float:
        return _ON_INTEGERS[name]
    return own.get(name) or _ON_ANY_TYPE.get(name)
