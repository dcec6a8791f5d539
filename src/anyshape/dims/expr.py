"""Symbolic size expressions, canonicalized as polynomials.

A size is an `int` or an `Expr`: a sorted sum of products of atoms. An atom is a symbol or an
opaque call such as `min(seq, 512)`. Equal polynomials are structurally equal, so `==` never
proves anything; ask `Facts` for that.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from anyshape.errors import SizeTooLongError

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
AtomT = TypeVar("AtomT", bound="Atom")

# Subexpressions are shared, so text can grow exponentially. Past these limits, a call prints as a
# short name.
_LONGEST_TEXT = 10_000
_DEEPEST_TEXT = 64
# Limits on a product of polynomials, which grows explosively when a sum is squared repeatedly.
_MOST_TERMS = 4096
_HIGHEST_DEGREE = 256

_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _unlock_in_child() -> None:
    global _interning
    _interning = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_in_child)


class Atom:
    """A factor that polynomial arithmetic does not look into. Atoms are interned (hash-consed)."""

    __slots__ = ("__weakref__", "order", "symbols")
    # The sort key, equal in every process. It starts with the depth, so an atom sorts after the
    # atoms that it is built from.
    order: tuple[int, str, int]
    symbols: frozenset[Symbol]

    def _intern(self: AtomT, *identity: Hashable) -> AtomT:
        with _interning:
            known: AtomT = _interned.setdefault((type(self), *identity), self)
        return known

    def _place(self, name: str, parts: Iterable[Size | None]) -> None:
        sizes = [part for part in parts if part is not None]
        depth = max((atom.order[0] + 1 for size in sizes for atom in atoms_of(size)), default=0)
        self.order = (depth, name, hash((zlib.crc32(name.encode()), *map(_digest, sizes))))

    @property
    def size(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A named integer within `[lower, upper]`; `None` leaves a side open.

    `born` orders symbols by when a run learns them: 0 for the sizes of inputs.
    """

    __slots__ = ("born", "lower", "name", "upper")
    name: str
    lower: Size | None
    upper: Size | None
    born: int

    @classmethod
    def named(
        cls, name: str, lower: Size | None = 0, upper: Size | None = None, born: int = 0
    ) -> Symbol:
        return cls()._define(name, lower, upper, born)._intern(name, lower, upper, born)

    def _define(self: SymbolT, name: str, lo: Size | None, hi: Size | None, born: int) -> SymbolT:
        self.name, self.lower, self.upper, self.born = name, lo, hi, born
        self.symbols = frozenset([self])
        self._place(name, (lo, hi))
        return self

    def __repr__(self) -> str:
        return self.name


SymbolT = TypeVar("SymbolT", bound=Symbol)


class Call(Atom):
    """One of `functions.FUNCTIONS`, applied to sizes. Build it through that module."""

    __slots__ = ("_text", "args", "function")
    function: str
    args: tuple[Size, ...]
    _text: str

    @classmethod
    def of(cls, function: str, *args: Size) -> Expr:
        call = cls()
        call.function, call.args, call._text = function, args, ""
        call.symbols = frozenset().union(*map(symbols_of, args))
        call._place(function, args)
        return call._intern(function, args).size

    def __repr__(self) -> str:
        if not self._text:
            depth, _, digest = self.order
            text = self._spelled() if depth <= _DEEPEST_TEXT else ""
            self._text = text if 0 < len(text) <= _LONGEST_TEXT else f"size_{digest % 2**64:x}"
        return self._text

    def _spelled(self) -> str:
        match self.function, self.args:
            case "floordiv" | "mod", (left, right):
                sign = "//" if self.function == "floordiv" else "%"
                return f"{_operand(left)} {sign} {_operand(right)}"
            case "if_zero" | "if_nonnegative", (test, then, otherwise):
                relation = "==" if self.function == "if_zero" else ">="
                return f"({then} if {test} {relation} 0 else {otherwise})"
        return f"{self.function}({', '.join(map(str, self.args))})"


class Expr:
    """A polynomial with at least one atom; arithmetic that cancels them all returns `int`."""

    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is symbolic and has no truth value")

    def __add__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        return self if type(other) is int and not other else total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Expr:
        return Expr(tuple((monomial, -factor) for monomial, factor in self.terms))

    def __sub__(self, other: Size) -> Size:
        return total((self, -other)) if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return total((-self, other))

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        if not isinstance(other, Expr):
            scale = other.__index__()
            if scale == 1:
                return self
            return Expr(tuple((m, factor * scale) for m, factor in self.terms)) if scale else 0
        degree = len(self.terms[0][0]) + len(other.terms[0][0])
        if degree > _HIGHEST_DEGREE or len(self.terms) * len(other.terms) > _MOST_TERMS:
            raise SizeTooLongError(
                f"a size expression is too large: over {_MOST_TERMS:,} terms, "
                f"or {_HIGHEST_DEGREE} factors in one"
            )
        return from_terms(
            (tuple(sorted(left + right, key=_atom_order)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    __rmul__ = __mul__

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: (term[1] < 0, not term[0])):
            alone = len(monomial) == 1 and (factor == 1 or (factor == -1 and text != ""))
            parts = [repr(atom) if alone else _operand(atom.size) for atom in monomial]
            if abs(factor) != 1 or not parts:
                parts.insert(0, str(abs(factor)))
            sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
            text += sign + "*".join(parts)
        return text


def _is_size(other: object) -> bool:
    return type(other) is Expr or hasattr(other, "__index__")


def _atom_order(atom: Atom) -> tuple[int, str, int]:
    return atom.order


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[tuple[int, str, int]]]:
    return -len(term[0]), [atom.order for atom in term[0]]


def _digest(size: Size) -> int:
    return hash(tuple((*(a.order[2] for a in m), factor * 2) for m, factor in terms_of(size)))


def _operand(size: Size) -> str:
    """The text of `size`, safe beside `*`, `//` and `%`."""
    atom = as_atom(size)
    infix = isinstance(atom, Call) and atom.function in ("floordiv", "mod")
    plain = size >= 0 if isinstance(size, int) else atom is not None and not infix
    return str(size) if plain else f"({size})"


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return (((), size.__index__()),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    merged: dict[Monomial, int] = {}
    for monomial, factor in terms:
        merged[monomial] = merged.get(monomial, 0) + factor
    kept = [term for term in merged.items() if term[1]]
    if not kept:
        return 0
    if len(kept) > 1:
        kept.sort(key=_term_order)
    return Expr(tuple(kept)) if kept[0][0] else kept[0][1]


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def symbol(name: str) -> Expr:
    """The non-negative size called `name`."""
    return Symbol.named(name).size


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        monomial, factor = size.terms[0]
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def atoms_of(size: Size) -> Iterator[Atom]:
    """The outermost atoms of `size`, with repeats."""
    if isinstance(size, Expr):
        for monomial, _ in size.terms:
            yield from monomial


def symbols_of(size: Size) -> frozenset[Symbol]:
    if not isinstance(size, Expr):
        return frozenset()
    if size._symbols is None:
        size._symbols = frozenset().union(*(atom.symbols for atom in atoms_of(size)))
    return size._symbols


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(slope, rest)` with `size == slope*atom + rest`, or None if `atom` is raised to a power.

    Other atoms may still hold `atom` in their arguments.
    """
    slope, rest = [], []
    for monomial, factor in terms_of(size):
        if atom not in monomial:
            rest.append((monomial, factor))
        elif monomial.count(atom) > 1:
            return None
        else:
            slope.append((tuple(other for other in monomial if other is not atom), factor))
    return from_terms(slope), from_terms(rest)
