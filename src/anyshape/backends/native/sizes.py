"""Evaluates size expressions in generated code."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from anyshape.backends.native.division import floor_divide
from anyshape.backends.native.llvm import I64, Function, Value
from anyshape.dims import Atom, Call, Size, Symbol, terms_of


class Sizes:
    """The atoms that have values at one point of a function. Any may be a vector."""

    def __init__(self, fn: Function, values: dict[Atom, Value] | None = None) -> None:
        self.fn = fn
        self.values = {} if values is None else values  # in the order of the loops that bind them

    def inner(self) -> Sizes:
        """For a nested block, whose values the code after it cannot use."""
        return Sizes(self.fn, dict(self.values))

    def named(self, name: str, size: Size | Value) -> Size:
        """An opaque stand-in, so that a formula built from `size` never looks inside it."""
        if isinstance(size, int):
            return size
        if isinstance(size, Value) and isinstance(size.known, int):
            return size.known
        symbol = Symbol.named(f"<{name}>")
        self.values[symbol] = size if isinstance(size, Value) else self(size)
        return symbol.size

    def __call__(self, size: Size) -> Value:
        terms = [
            ([self.atom(atom) for atom in monomial], factor) for monomial, factor in terms_of(size)
        ]
        age = {id(value): position for position, value in enumerate(self.values.values())}
        # Oldest first, so that what a loop does not change is a partial result that LLVM can hoist.
        terms.sort(key=lambda term: max((age[id(value)] for value in term[0]), default=-1))
        result = self.fn.constant(0, I64)
        for values, factor in terms:
            values.sort(key=lambda value: age[id(value)])
            term = functools.reduce(
                lambda a, b: operator.mul(*self.alike([a, b])),
                values,
                self.fn.constant(factor, I64),
            )
            result, term = self.alike([result, term])
            result = result + term
        return result

    def alike(self, values: Sequence[Value]) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [self.fn.splat(value, lanes) for value in values]

    def atom(self, atom: Atom) -> Value:
        if atom not in self.values:
            assert isinstance(atom, Call), f"{atom} has no value here"
            self.values[atom] = apply_size_function(
                atom.function, self.alike([self(a) for a in atom.args])
            )
        return self.values[atom]


def apply_size_function(function: str, arguments: Sequence[Value]) -> Value:
    fn, (a, b) = arguments[0].fn, arguments[-2:]
    match function:
        case "floordiv" | "mod":
            return floor_divide(a, b)[function == "mod"]
        case "min":
            return fn.min(a, b)
        case "max":
            return fn.max(a, b)
        case "bcast":
            return fn.select(a.eq(1), b, a)
    return fn.select(arguments[0].eq(0) if function == "if_zero" else arguments[0] >= 0, a, b)
