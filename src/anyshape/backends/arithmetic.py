"""The operators that the values of every builder have."""

from __future__ import annotations

from typing import Protocol, Self, TypeVar

_V = TypeVar("_V")


class _Builder(Protocol[_V]):
    def binary(self, symbol: str, left: _V, right: _V | int | float) -> _V: ...


class Arithmetic:
    """Each operator emits an instruction into the function `fn`."""

    __slots__ = ()

    fn: _Builder[Self]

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
        """True also if either side is NaN."""
        return self.fn.binary("!=", self, other)
