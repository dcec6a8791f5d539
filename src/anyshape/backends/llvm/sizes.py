"""Evaluates size expressions in generated code."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from anyshape.backends.llvm.ir import I64, Function, Value
from anyshape.backends.scalars import floor_divide
from anyshape.dims import Atom, Call, Expr, Size, Symbol, as_atom, atoms_of, terms_of


class Sizes:
    """The atoms that have values at one point of a function. Any may be a vector."""

    def __init__(self, fn: Function, values: dict[Atom, Value]) -> None:
        self.fn = fn
        self.values = values  # in the order of the loops that bind them

    def inner(self) -> Sizes:
        """A scope for a nested block, whose values the code after the block cannot use."""
        return Sizes(self.fn, dict(self.values))

    def named(self, name: str, size: Size | Value) -> Size:
        """An opaque symbol for `size`, so that a formula built from it never looks inside."""
        if isinstance(size, int):
            return size
        if isinstance(size, Value) and isinstance(size.known, int):
            return size.known
        symbol = Symbol.named(f"<{name}>")
        self.values[symbol] = size if isinstance(size, Value) else self(size)
        return symbol.size

    def __call__(self, size: Size) -> Value:
        if not isinstance(size, Expr):
            return self.fn.constant(size, I64)
        if (atom := as_atom(size)) is not None:
            return self.atom(atom)
        key = size, *(self.atom(atom).ref for atom in atoms_of(size))
        return self.fn.body.once(key, lambda: self._polynomial(size))

    def _polynomial(self, size: Size) -> Value:
        """Evaluates the oldest atoms first, so that the loop-invariant part can be hoisted."""
        age = {atom: position for position, atom in enumerate(self.values)}.__getitem__
        result = self.fn.constant(0, I64)
        for atoms, factor in sorted(terms_of(size), key=lambda t: max(map(age, t[0]), default=-1)):
            term = self.fn.constant(factor, I64)
            for atom in sorted(atoms, key=age):
                term = operator.mul(*self._same_lanes([term, self.values[atom]]))
            result = operator.add(*self._same_lanes([result, term]))
        return result

    def _same_lanes(self, values: Sequence[Value]) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [self.fn.splat(value, lanes) for value in values]

    def atom(self, atom: Atom) -> Value:
        if atom not in self.values:
            assert isinstance(atom, Call), f"{atom} has no value here"
            self.values[atom] = apply_size_function(
                atom.function, self._same_lanes([self(a) for a in atom.args])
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
