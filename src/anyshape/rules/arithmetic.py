"""Exact rational arithmetic for shape rules. Numbers and symbolic sizes take the same path."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

from anyshape import dims
from anyshape.dims import Atom, Call, Condition, Expr, Facts, Size, eq, le, lt, ne
from anyshape.errors import ModelError
from anyshape.rules.syntax import ARITIES, Steps

# Limits on every intermediate result, so that no text takes long.
_MOST_BITS = 4096
_MOST_COMPILED_BITS = 63
_MOST_TERMS = 128
_MOST_WEIGHT = 8192
_EXPONENT_BITS = 6  # of a symbolic exponent: 2**64 is no size


class Ratio(NamedTuple):
    top: Size
    bottom: Size = 1  # positive


class Arithmetic:
    """Evaluates one item of a rule. What must hold for that becomes a guard in `facts`."""

    def __init__(self, facts: Facts, item: str) -> None:
        self._facts, self._item = facts, item
        self._weights: dict[Atom, int] = {}

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self._facts.origin}: {self._item}: {reason}")

    def require(self, condition: Condition, reason: str) -> None:
        if self._facts.prove(condition) is False:
            self.refuse(reason)
        self._facts.require(condition, f"{self._item}: {reason}")

    def size(self, steps: Steps, symbols: Mapping[str, Size]) -> Size:
        operations: dict[str, Callable[..., Ratio]] = {
            "+": self._add,
            "-": lambda a, b: self._add(a, _negated(b)),
            "*": self._multiply,
            "negate": _negated,
            "Div": self._divide,
            "Floor": self._floor,
            "Ceil": lambda a: self._ratio(dims.ceildiv(*a)),
            "Pow": self._power,
            "Mod": self._modulo,
        }
        stack: list[Ratio] = []
        for step in steps:
            if isinstance(step, int):
                stack.append(self._ratio(step))
            elif step in symbols:
                given = self._facts.simplify(symbols[step])
                self._weights.update(dict.fromkeys(dims.atoms_of(given), 1))
                stack.append(Ratio(given))
            else:
                first = len(stack) - ARITIES[step]
                stack[first:] = [operations[step](*stack[first:])]
        ((top, bottom),) = stack
        # Truncation takes all that is above -1 to 0 or more.
        self.require(lt(-bottom, top), "the size is negative")
        return self._facts.simplify(dims.maximum(dims.floordiv(top, bottom), 0))

    def _add(self, a: Ratio, b: Ratio) -> Ratio:
        if a.bottom == b.bottom:
            return self._ratio(a.top + b.top, a.bottom)
        return self._ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom)

    def _multiply(self, a: Ratio, b: Ratio) -> Ratio:
        return self._ratio(a.top * b.top, a.bottom * b.bottom)

    def _divide(self, a: Ratio, b: Ratio) -> Ratio:
        self.require(ne(b.top, 0), "division by zero")
        size = self._facts.simplify(dims.maximum(b.top, -b.top))
        sign = self._facts.simplify(dims.if_nonnegative(b.top, 1, -1))
        return self._multiply(a, Ratio(sign * b.bottom, size))

    def _floor(self, a: Ratio) -> Ratio:
        return self._ratio(dims.floordiv(*a))

    def _modulo(self, a: Ratio, b: Ratio) -> Ratio:
        self.require(ne(b.top, 0), "division by zero")
        dividend, divisor = self._bounded(a.top * b.bottom), self._bounded(b.top * a.bottom)
        return self._ratio(dims.mod(dividend, divisor), a.bottom * b.bottom)

    def _power(self, base: Ratio, exponent: Ratio) -> Ratio:
        match (*base, *exponent):
            case int(top), int(bottom), int(), int(degree) if degree > 1:
                base = Ratio(self._root(top, degree), self._root(bottom, degree))
                whole = exponent.top
            case _:
                self.require(eq(dims.mod(*exponent), 0), "the exponent is not an integer")
                whole = dims.floordiv(*exponent)
        up, down = (
            self._ratio(*(self._raised(part, dims.maximum(count, 0)) for part in base))
            for count in (whole, -whole)
        )
        return self._divide(up, down)

    def _root(self, number: int, degree: int) -> int:
        degree = min(degree, number.bit_length() + 1)  # from there on only 0 and 1 have roots
        root = 0
        for bit in reversed(range(number.bit_length() // degree + 1)):
            if (root | 1 << bit) ** degree <= number:
                root |= 1 << bit
        if root**degree != number:
            self.refuse("the power is not a rational number")
        return root

    def _raised(self, base: Size, count: Size) -> Size:
        count = self._facts.simplify(count)
        magnitude = self._facts.simplify(dims.maximum(base, -base))
        most = 2**_EXPONENT_BITS - 1 if isinstance(count, Expr) else _MOST_BITS
        if base == 1 or count == 0:
            return 1
        self.require(
            le(dims.if_nonnegative(magnitude - 2, count, 0), most), "the power is too large"
        )
        # Beyond `most` the base is -1, 0 or 1, so only the parity counts.
        count = dims.if_nonnegative(most - count, count, 2 + dims.mod(count, 2))
        count = self._facts.simplify(count)
        # Horner's scheme on the bits, in which no step is larger than the result.
        result: Size = 1
        for bit in reversed(range(most.bit_length())):
            is_set = self._facts.simplify(dims.mod(dims.floordiv(count, 2**bit), 2))
            result = self._bounded(self._bounded(result * result) * dims.if_zero(is_set, 1, base))
        return result

    def _ratio(self, top: Size, bottom: Size = 1) -> Ratio:
        """Returns `top / bottom` in lowest terms, as far as the polynomials show."""
        top, bottom = self._bounded(top), self._bounded(bottom)
        if (quotient := dims.exact_quotient(top, bottom)) is not None:
            return Ratio(quotient)
        parts = dims.terms_of(top), dims.terms_of(bottom)
        common = math.gcd(*(factor for terms in parts for _, factor in terms))
        ratio = Ratio(dims.floordiv(top, common), dims.floordiv(bottom, common))
        if isinstance(top, Expr) or isinstance(bottom, Expr):
            for part in ratio:
                self._weight(part)
        return ratio

    def _bounded(self, size: Size) -> Size:
        if isinstance(size, int):
            if size.bit_length() > _MOST_BITS:
                self.refuse(f"a number is too large, with over {_MOST_BITS} bits")
        elif len(size.terms) > _MOST_TERMS or self._weight(size) > _MOST_WEIGHT:
            self.refuse("the symbolic expression is too large")
        return size

    def _weight(self, size: Size) -> int:
        """Estimates the length of the text of `size`.

        Refuses numbers that compiled code cannot hold.
        """
        weight = 0
        for atoms, factor in dims.terms_of(size):
            if factor.bit_length() > _MOST_COMPILED_BITS:
                self.refuse("a number in a symbolic expression is too large for 64 bits")
            for atom in atoms:
                if atom not in self._weights:
                    parts = atom.args if isinstance(atom, Call) else ()
                    self._weights[atom] = 1 + sum(map(self._weight, parts))
            weight += 1 + sum(self._weights[atom] for atom in atoms)
        return weight


def _negated(a: Ratio) -> Ratio:
    return Ratio(-a.top, a.bottom)
