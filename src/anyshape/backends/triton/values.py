"""Triton's types and values. A Python number takes the type of the value beside it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from anyshape.backends.arithmetic import Arithmetic

if TYPE_CHECKING:
    from anyshape.backends.triton.source import Function


class Type(NamedTuple):
    kind: str  # int, uint, float or bfloat
    bits: int
    is_pointer: bool = False

    def __str__(self) -> str:
        return "tl.int1" if self.bits == 1 else f"tl.{self.kind}{self.bits}"

    @property
    def is_float(self) -> bool:
        return self.kind.endswith("float")

    @property
    def is_signed(self) -> bool:
        return self.kind == "int"

    @property
    def pointer(self) -> Type:
        return self._replace(is_pointer=True)

    @property
    def signature(self) -> str:
        """How Triton's compiler spells the type of a parameter."""
        prefix = {"int": "i", "uint": "u", "float": "fp", "bfloat": "bf"}[self.kind]
        return f"{'*' * self.is_pointer}{prefix}{self.bits}"


BIT, I32, I64 = Type("uint", 1), Type("int", 32), Type("int", 64)
F32, F64 = Type("float", 32), Type("float", 64)

Block: TypeAlias = tuple[int, ...]  # the shape of a value; () for a scalar
Operand: TypeAlias = "Value | int | float"


@dataclass(frozen=True)
class Name:
    """A constant of Triton's own, such as `tl.PropagateNan.ALL`."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(eq=False)
class Value(Arithmetic):
    """A scalar or a block. As in C, integer `//` and `%` truncate."""

    fn: Function
    type: Type
    shape: Block
    name: str
    depth: int  # of the loop that defines it
    known: int | float | None = None
    narrower: Value | None = None  # the float that it was widened from

    def __repr__(self) -> str:
        return self.name

    def __floordiv__(self, other: Operand) -> Value:
        return self.fn.binary("//", self, other)

    def __neg__(self) -> Value:
        """Negates a float by `* -1.0`: Triton's minus subtracts from zero, and loses -0.0."""
        return self * -1.0 if self.type.is_float else self.fn.binary("-", 0, self)

    def __invert__(self) -> Value:
        return self.fn.pure(self.type, self.shape, f"~{self}", [self])

    def quotient(self, divisor: Value) -> Value:
        """Divides magnitudes: Triton's axis analysis takes a signed `//` for floor division.

        It would give all of -8, -7, ..., -1 the quotient by 8 that it finds for the first.
        """
        if not self.type.is_signed:
            return self // divisor
        unsigned = self.type._replace(kind="uint")
        a, b = (self.fn.map("tl.abs", x).bits_as(unsigned) for x in (self, divisor))
        magnitude = (a // b).bits_as(self.type)
        return ((self ^ divisor) < 0).choose(-magnitude, magnitude)

    def choose(self, then: Operand, otherwise: Operand) -> Value:
        return self.fn.where(self, then, otherwise)

    def to(self, type: Type) -> Value:
        """The same number in another type. Floats truncate to integers, and must then fit."""
        if type == self.type:
            return self
        if self.narrower is not None and self.narrower.type == type:
            return self.narrower
        if isinstance(self.known, int) and type == I64 and self.type == I32:
            return self.fn.constant(self.known, type)
        result = self.fn.pure(type, self.shape, f"{self}.to({type})", [self])
        if self.type.is_float and type.is_float and type.bits > self.type.bits:
            result.narrower = self
        return result

    def bits_as(self, type: Type) -> Value:
        return self.fn.pure(type, self.shape, f"{self}.to({type}, bitcast=True)", [self])

    def spread(self, shape: Block) -> Value:
        if shape == self.shape:
            return self
        return self.fn.pure(self.type, shape, f"tl.broadcast_to({self}, {shape})", [self])


def common_shape(*values: Value | None) -> Block:
    return np.broadcast_shapes(*(value.shape for value in values if value is not None))


def all_of(*masks: Value | None) -> Value | None:
    """The conjunction of `masks`. None stands for true."""
    present = sorted((m for m in masks if m is not None), key=lambda m: (m.depth, m.shape))
    result = None
    for mask in dict.fromkeys(present):
        result = mask if result is None else result & mask
    return result


class Variable:
    """A value that a loop carries. It keeps its type and its shape."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.fn.ordered(initial.type, initial.shape, initial.name)

    def get(self) -> Value:
        slot = self._slot
        return slot.fn.ordered(slot.type, slot.shape, slot.name)

    def set(self, value: Value) -> None:
        slot = self._slot
        slot.fn.statement(f"{slot} = {slot.fn.operand(value, slot.type).spread(slot.shape)}")
