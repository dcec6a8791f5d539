"""LLVM constants: their spelling, and constant folding of integer arithmetic."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence

from anyshape.backends.llvm.ir.values import BIT, Type, Value

_EXACT: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
# C and Python agree on these where the left side is not negative and the right side is positive.
_FOR_POSITIVES: dict[str, Callable[[int, int], int]] = {
    "/": operator.floordiv,
    "%": operator.mod,
    ">>": operator.rshift,
}
_TESTS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "&": -1, "|": 0, "^": 0, "<<": 0, ">>": 0}


def wrapped(number: int, type: Type) -> int:
    """The value that `number` has as an integer of `type`."""
    lowest = -(1 << type.bits - 1) if type.kind == "i" else 0
    return (number - lowest) % (1 << type.bits) + lowest


def spelled(number: int | float, type: Type) -> str:
    if type.kind == "p":
        return "null"
    if not type.is_float:
        whole = int(number)
        fits = 0 <= whole < 1 << type.bits - 1
        return str(whole if fits else wrapped(whole, Type("i", type.bits)))
    if type.bits == 32 and math.isfinite(number):
        try:
            (number,) = struct.unpack("f", struct.pack("f", number))
        except OverflowError:
            number = math.copysign(math.inf, number)
    return "0x" + struct.pack(">d", number).hex().upper()


def spelled_vector(numbers: Sequence[int | float], element: Type) -> str:
    name = str(element)
    return f"<{', '.join(f'{name} {spelled(number, element)}' for number in numbers)}>"


def folded(symbol: str, a: Value, b: Value) -> Value | None:
    """`a symbol b` on integers, if constants decide it. Most sizes of a layer are constants."""
    fn, type, x, y = a.fn, a.type, a.known, b.known
    if isinstance(x, int) and isinstance(y, int):
        if symbol in _TESTS:
            return fn.constant(_TESTS[symbol](x, y), BIT.times(type.lanes))
        if symbol in _EXACT:
            return fn.constant(_EXACT[symbol](x, y), type)
        if symbol in _FOR_POSITIVES and x >= 0 and y > 0:
            return fn.constant(_FOR_POSITIVES[symbol](x, y), type)
    if symbol in _NEUTRAL:
        neutral = wrapped(_NEUTRAL[symbol], type)
        if y == neutral:
            return a
        if x == neutral and symbol in "+*&|^":
            return b
    return None
