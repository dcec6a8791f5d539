"""LLVM's types and values.

Values carry their signedness, so operators pick the instruction: `a < b`, `a >> 2` and `a * 0.5`
work on scalars and vectors alike. A Python number takes the type of the value beside it.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from anyshape.backends.arithmetic import Arithmetic

if TYPE_CHECKING:
    from anyshape.backends.llvm.ir.functions import Function


class Type(NamedTuple):
    kind: str  # i(nteger), u(nsigned), f(loat), p(ointer) or v(oid)
    bits: int
    lanes: int = 0  # 0 for a scalar

    @functools.cache  # noqa: B019  (there are only a few types)
    def __str__(self) -> str:
        match self.kind:
            case "f":
                name = {16: "half", 32: "float", 64: "double"}[self.bits]
            case "i" | "u":
                name = f"i{self.bits}"
            case _:
                name = "ptr" if self.kind == "p" else "void"
        return f"<{self.lanes} x {name}>" if self.lanes else name

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.kind == "i"

    @property
    def bytes(self) -> int:
        """The size of one element."""
        return max(self.bits // 8, 1)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        name = "p0" if self.kind == "p" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return f"v{self.lanes}{name}" if self.lanes else name


BIT, U8, U16, U32, U64 = (Type("u", bits) for bits in (1, 8, 16, 32, 64))
I32, I64 = Type("i", 32), Type("i", 64)
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
PTR, VOID = Type("p", 64), Type("v", 0)

Operand: TypeAlias = "Value | int | float"


class Value(Arithmetic):
    """An SSA value or a constant. As in C, integer `/` and `%` truncate, and trap on zero."""

    __slots__ = ("fn", "known", "ref", "type")

    fn: Function
    type: Type

    def __init__(
        self, fn: Function, type: Type, ref: str, known: int | float | None = None
    ) -> None:
        self.fn, self.type, self.ref = fn, type, ref
        self.known = known

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __radd__(self, other: Operand) -> Value:
        return self.fn.binary("+", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.fn.binary("-", other, self)

    def __rmul__(self, other: Operand) -> Value:
        return self.fn.binary("*", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.fn.binary("/", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.fn.binary("/", other, self)

    def __neg__(self) -> Value:
        return self.fn.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def quotient(self, divisor: Value) -> Value:
        """No CPU divides vectors of integers, but float64 is exact for those of 32 bits."""
        if not self.type.lanes or divisor.known is not None:
            return self / divisor
        if self.type.bits <= 32:
            return (self.to(F64) / divisor.to(F64)).to(self.type)
        result = self.fn.variable(0, self.type)
        for is_wide in self.fn.either(self.fn.any(((self | divisor) >> 31).ne(0))):
            narrow = (x.to(I32) for x in (self, divisor))
            result.set(self / divisor if is_wide else Value.quotient(*narrow).to(self.type))
        return result.get()

    def choose(self, then: Operand, otherwise: Operand) -> Value:
        return self.fn.select(self, then, otherwise)

    def to(self, element: Type) -> Value:
        """The same number in another element type. Floats truncate, and must then fit."""
        old, new = self.type, element.times(self.type.lanes)
        if old.is_float and new.is_float:
            name = "fpext" if new.bits > old.bits else "fptrunc"
        elif old.is_float or new.is_float:
            sign = "si" if "i" in (old.kind, new.kind) else "ui"
            name = f"fpto{sign}" if old.is_float else f"{sign}tofp"
        elif "p" in (old.kind, new.kind):
            name = "inttoptr" if new.kind == "p" else "ptrtoint"
        else:
            name = "trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext"
        if isinstance(self.known, int) and old.kind in "iu" and new.kind in "iu":
            return self.fn.constant(self.known, new)
        if str(old) == str(new):
            return self if old == new else Value(self.fn, new, self.ref)
        return self.fn.pure(new, f"{name} {self} to {new}", self)

    def bits_as(self, element: Type) -> Value:
        """The same bits in another element type of the same width."""
        return self.fn.bitcast(self, element.times(self.type.lanes))


class Variable:
    """A mutable local. It lives in a register once SROA has run."""

    def __init__(self, slot: Value, type: Type) -> None:
        self._slot, self.type = slot, type

    def get(self) -> Value:
        return self._slot.fn.emit(self.type, f"load {self.type}, {self._slot}")

    def set(self, value: Operand) -> None:
        fn = self._slot.fn
        fn.emit(VOID, f"store {fn.operand(value, self.type)}, {self._slot}")
