"""Relations between sizes, and the guards that check them at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anyshape.dims.expr import Call, Size, Symbol, atoms_of, product, symbols_of, terms_of
from anyshape.dims.functions import if_nonnegative, if_zero, map_atoms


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
        """The size that is 1 where the condition holds and 0 elsewhere."""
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


def deciding_test(condition: Condition) -> Condition | None:
    """Reduces a condition on a conditional size to one on its test, where that is possible.

    `(1 if n >= 0 else 2) == 1` becomes `n >= 0`.
    """
    atoms = {*atoms_of(condition.left), *atoms_of(condition.right)}
    choice = atoms.pop()
    if atoms or not isinstance(choice, Call) or not choice.function.startswith("if_"):
        return None
    test, *arms = choice.args

    def truth(arm: Size) -> Size:
        left, right = (map_atoms(side, lambda _: arm) for side in (condition.left, condition.right))
        return Condition(left, condition.relation, right).truth

    outcomes = tuple(map(truth, arms))
    if outcomes not in ((1, 0), (0, 1)):
        return None
    if choice.function == "if_nonnegative":
        return le(0, test) if outcomes[0] else le(test, -1)
    constant = dict(terms_of(test)).get((), 0)
    return Condition(test - constant, "==" if outcomes[0] else "!=", -constant)


def plain_bound(condition: Condition) -> Condition | None:
    """A bound on one atom in a plainer form, if it has one: `n // 4 - 8 >= 0` is `n >= 32`."""
    terms = dict(terms_of(condition.right - condition.left))
    constant = terms.pop((), 0)
    if condition.relation != "<=" or len(terms) != 1:
        return None
    ((atoms, slope),) = terms.items()
    size, unit = product(atom.size for atom in atoms), 1
    match atoms:
        case [Call(function="floordiv", args=(dividend, int(divisor)))]:
            if len(list(atoms_of(dividend))) == 1:
                size, unit = dividend, divisor
    if slope > 0:
        plain = le(-(constant // slope) * unit, size)
    else:
        plain = le(size, (constant // -slope + 1) * unit - 1)
    return None if plain == condition else plain


@dataclass(frozen=True)
class Guard:
    """A condition that is checked as soon as a run knows all its symbols.

    A call that breaks a requirement is refused. A call that breaks an assumption is valid,
    and runs on a program compiled without assumptions, or else for the other side of `choice`.
    """

    condition: Condition
    origin: str
    reason: str
    is_assumption: bool = False
    choice: str = ""
