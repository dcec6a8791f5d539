"""Saturating int64 arithmetic for size polynomials, with an overflow flag."""

from __future__ import annotations

from collections.abc import Mapping

from anyshape.backends.llvm.ir import I64, PTR, Function, Value
from anyshape.dims import Atom, Size, terms_of

SMALLEST, LARGEST = -(2**63), 2**63 - 1


class Saturating:
    """Emits each operation as a call: inlined, they would be most of a CNN's main function."""

    def __init__(self, fn: Function, atoms: Mapping[Atom, Value]) -> None:
        self._fn, self._atoms = fn, atoms
        self._flag: Value | None = None

    @property
    def may_overflow(self) -> bool:
        return self._flag is not None

    def has_overflowed(self) -> Value:
        return self._fn.load(self._flag_address(), I64).ne(0)

    def evaluate(self, size: Size) -> Value:
        fn = self._fn
        total = fn.constant(0, I64)
        for monomial, factor in terms_of(size):
            if not SMALLEST <= factor <= LARGEST:
                fn.store(self._flag_address(), fn.constant(1, I64))
            term = fn.constant(max(SMALLEST, min(factor, LARGEST)), I64)
            for atom in monomial:
                term = self._combine("mul", term, self._atoms[atom])
            total = self._combine("add", total, term)
        return total

    def _flag_address(self) -> Value:
        if self._flag is None:
            self._flag = self._fn.stack(I64, 1)
            self._fn.store(self._flag, self._fn.constant(0, I64))
        return self._flag

    def _combine(self, operation: str, a: Value, b: Value) -> Value:
        if a.known == int(operation == "mul"):
            return b
        module, name = self._fn.module, f"saturating_{operation}"
        if name not in module.functions:
            _define(operation, module.function(name, I64, [I64, I64, PTR]))
        return self._fn.call(name, I64, [a, b, self._flag_address()])


def _define(operation: str, fn: Function) -> None:
    a, b, flag = fn.parameters
    exact, overflow = fn.with_overflow(operation, a, b)
    with fn.when(overflow):
        fn.store(flag, fn.constant(1, I64))
        is_negative = (a ^ b if operation == "mul" else a) < 0
        fn.ret(fn.select(is_negative, fn.constant(SMALLEST, I64), LARGEST))
    fn.ret(exact)
