"""Relations between sizes, and the guards that check them at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anyshape.dims.expr import Size, Symbol, symbols_of
from anyshape.dims.functions import if_nonnegative, if_zero


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Literal["==", "!=", "<=", "broadcasts with"]
    right: Size

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left) | symbols_of(self.right)

    @property
    def truth(self) -> Size:
        """1 where the condition holds and 0 elsewhere."""
        gap = self.right - self.left
        match self.relation:
            case "==":
                return if_zero(gap, 1, 0)
            case "!=":
                return if_zero(gap, 0, 1)
            case "<=":
                return if_nonnegative(gap, 1, 0)
        return if_zero(gap, 1, if_zero(self.left - 1, 1, if_zero(self.right - 1, 1, 0)))

    def __str__(self) -> str:
        if self.relation == "<=" and isinstance(self.left, int):
            return f"{self.right} >= {self.left}"
        return f"{self.left} {self.relation} {self.right}"


def eq(left: Size, right: Size) -> Condition:
    return Condition(left, "==", right)


def ne(left: Size, right: Size) -> Condition:
    return Condition(left, "!=", right)


def le(left: Size, right: Size) -> Condition:
    return Condition(left, "<=", right)


def lt(left: Size, right: Size) -> Condition:
    return Condition(left, "<=", right - 1)


@dataclass(frozen=True)
class Guard:
    """A condition that is checked as soon as a run knows all its symbols.

    A call that breaks a requirement is refused. A call that breaks an assumption is valid,
    and runs on a program compiled without assumptions.
    """

    condition: Condition
    origin: str
    reason: str
    is_assumption: bool = False
