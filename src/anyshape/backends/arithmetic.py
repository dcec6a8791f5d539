"""The base class of LLVM's and Triton's values, with the operators that both have."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Protocol, Self, TypeVar

_V = TypeVar("_V")


class _Builder(Protocol[_V]):
    def binary(self, symbol: str, left: _V, right: _V | int | float) -> _V: ...


class _Type(Protocol):
    @property
    def bits(self) -> int: ...

    @property
    def is_float(self) -> bool: ...

    @property
    def is_signed(self) -> bool: ...


class Arithmetic:
    """Each operator emits an instruction into the function `fn`."""

    __slots__ = ()

    fn: _Builder[Self]
    type: _Type
    known: int | float | None  # the number in every lane of a constant

    @abstractmethod
    def to(self, type: Any, /) -> Self: ...

    @abstractmethod
    def quotient(self, divisor: Self) -> Self:
        """Emits the hardware's integer division, which truncates and may trap."""

    @abstractmethod
    def choose(self, then: Self | int | float, otherwise: Self | int | float) -> Self:
        """Selects `then` in the lanes where this value is true."""

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth value while compiling")

    def __add__(self, other: Self | int | float) -> Self:
        return self.fn.binary("+", self, other)

    def __sub__(self, other: Self | int | float) -> Self:
        return self.fn.binary("-", self, other)

    def __mul__(self, other: Self | int | float) -> Self:
        return self.fn.binary("*", self, other)

    def __mod__(self, other: Self | int | float) -> Self:
        return self.fn.binary("%", self, other)

    def __and__(self, other: Self | int | float) -> Self:
        return self.fn.binary("&", self, other)

    def __or__(self, other: Self | int | float) -> Self:
        return self.fn.binary("|", self, other)

    def __xor__(self, other: Self | int | float) -> Self:
        return self.fn.binary("^", self, other)

    def __lshift__(self, other: Self | int | float) -> Self:
        return self.fn.binary("<<", self, other)

    def __rshift__(self, other: Self | int | float) -> Self:
        return self.fn.binary(">>", self, other)

    def __lt__(self, other: Self | int | float) -> Self:
        return self.fn.binary("<", self, other)

    def __le__(self, other: Self | int | float) -> Self:
        return self.fn.binary("<=", self, other)

    def __gt__(self, other: Self | int | float) -> Self:
        return self.fn.binary(">", self, other)

    def __ge__(self, other: Self | int | float) -> Self:
        return self.fn.binary(">=", self, other)

    def eq(self, other: Self | int | float) -> Self:
        return self.fn.binary("==", self, other)

    def ne(self, other: Self | int | float) -> Self:
        """The result is also true if either side is NaN."""
        return self.fn.binary("!=", self, other)
