"""Anti-unification: one kernel for several that differ only in their extents and strides.

The layers of a convolutional network have 64, 128 and 256 channels. Their common kernel has
`64*c` channels, and each launch passes its `c`. The factor keeps its vectors whole.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from anyshape.dims import Atom, Call, Expr, Size, Symbol, product, total
from anyshape.dims.functions import FUNCTIONS
from anyshape.loops.access import is_local
from anyshape.loops.kernels import Kernel, Nest, Rows
from anyshape.loops.listing import listing_of
from anyshape.loops.terms import Indirect, Term, walk
from anyshape.loops.views import Axis, View


def pattern_of(kernel: Kernel, least: int, granule: int) -> str:
    """Kernels of one pattern can be generalized.

    Their numbers may differ from `least` on, if they have the same factor in common with `granule`.
    """

    def spell(number: int) -> str:
        common = math.gcd(number, granule)
        return str(number) if abs(number) < least else f"#{math.copysign(common, number)}"

    return listing_of(kernel, spell).text


def generalized(kernels: Sequence[Kernel]) -> tuple[Kernel, Mapping[Atom, Sequence[int]]]:
    """Returns a kernel with the arguments of the first, and with further sizes.

    Given the value that each of those has for one of `kernels`, it computes what that one does.
    """
    unifier = _Unifier()
    for terms in zip(*(walk(kernel.stores) for kernel in kernels), strict=True):
        unifier.known[terms[0]] = unifier.record(terms)
    return unifier.record(kernels), {symbol: values for values, symbol in unifier.symbols.items()}


class _Unifier:
    def __init__(self) -> None:
        self.known: dict[Term | Atom, Any] = {}  # by the part of the first kernel
        self.symbols: dict[tuple[int, ...], Symbol] = {}

    def record(self, parts: Sequence[Any]) -> Any:
        names = (field.name for field in fields(parts[0]))
        return replace(parts[0], **{n: self._unify([getattr(x, n) for x in parts]) for n in names})

    def _unify(self, parts: Sequence[Any]) -> Any:
        match first := parts[0]:
            case Term():
                return self.known[first]
            case Nest() | Rows():
                return self.record(parts)
            case View():
                return View.dense(self._unify([view.axes for view in parts]))
            case tuple() if type(first) is tuple:
                return tuple(map(self._unify, zip(*parts, strict=True)))
            case frozenset():
                return frozenset(self.known[axis] for axis in first)
            case Atom():
                if first not in self.known:
                    self.known[first] = self._atom(parts)
                return self.known[first]
            case Expr():
                return total(map(self._monomial, zip(*(x.terms for x in parts), strict=True)))
            case int() if len(set(parts)) > 1:
                common = math.gcd(*parts) * (1 if first > 0 else -1)
                values = tuple(number // common for number in parts)
                symbol = self.symbols.setdefault(values, Symbol.named(f"<c{len(self.symbols)}>", 1))
                return common * symbol.size
        return first

    def _monomial(self, terms: Sequence[tuple[tuple[Atom, ...], int]]) -> Size:
        atoms, factor = (self._unify(parts) for parts in zip(*terms, strict=True))
        return product([factor, *(x.size if isinstance(x, Atom) else x for x in atoms)])

    def _atom(self, atoms: Sequence[Any]) -> Atom | Size:
        match first := atoms[0]:
            case Axis() if first.extent != 1:
                return Axis.over(self._unify([x.extent for x in atoms]), first.ordinal)
            case Indirect():
                return Indirect.of(self.known[first.term], len(self.known), None)
            case Call() if is_local(first):
                return FUNCTIONS[first.function](*self._unify([x.args for x in atoms]))
        return first  # type: ignore[no-any-return]
