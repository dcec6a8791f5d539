"""The non-polynomial functions of sizes, with the simplifications that hold for all integers.

Each constructor also computes its function on plain integers, so substituting numbers for
symbols evaluates an expression. Rewrites that need ranges live in `Facts.simplify`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from anyshape.dims.expr import (
    Atom,
    Call,
    Expr,
    Monomial,
    Size,
    Symbol,
    as_atom,
    atoms_of,
    from_terms,
    product,
    split_linear,
    terms_of,
    total,
)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def split_multiple(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(quotient, rest)` with `size == quotient*divisor + rest`, for a divisor that is not 0."""
    if isinstance(divisor, int):
        pairs = [(monomial, divmod(factor, divisor)) for monomial, factor in terms_of(size)]
        return from_terms((m, q) for m, (q, _) in pairs), from_terms((m, r) for m, (_, r) in pairs)
    lead, lead_factor = divisor.terms[0]
    quotient: Size = 0
    rest = size
    for monomial, factor in terms_of(size):
        others = _without(monomial, lead)
        if others is not None and factor % lead_factor == 0:
            step = from_terms([(others, factor // lead_factor)])
            smaller = rest - step * divisor
            # Keeps a // (a + b) from becoming 1 + -b // (a + b).
            if len(terms_of(smaller)) < len(terms_of(rest)):
                quotient, rest = quotient + step, smaller
    return quotient, rest


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if the polynomials divide."""
    if divisor == 0:
        return None
    quotient, rest = split_multiple(size, divisor)
    return quotient if rest == 0 else None


def _common_factor(size: Size, divisor: int) -> int:
    return math.gcd(divisor, *(factor for monomial, factor in terms_of(size) if monomial))


def floordiv(size: Size, divisor: Size) -> Size:
    """Python's `//`. A zero divisor gives an unspecified number and never traps."""
    if divisor == 0:
        return 0
    if type(size) is int and type(divisor) is int:
        return size // divisor
    if isinstance(divisor, int) and divisor < 0:
        return floordiv(-size, -divisor)
    quotient, rest = split_multiple(size, divisor)
    if isinstance(divisor, Expr):
        return quotient if rest == 0 else quotient + Call.of("floordiv", rest, divisor)
    if isinstance(rest, int):
        return quotient
    if (common := _common_factor(rest, divisor)) > 1:
        return quotient + floordiv(split_multiple(rest, common)[0], divisor // common)
    for atom in atoms_of(rest):
        if isinstance(atom, Call) and atom.function == "floordiv":
            inner, by = atom.args
            parts = split_linear(rest, atom)
            if isinstance(by, int) and parts and parts[0] == 1:
                return quotient + floordiv(inner + parts[1] * by, by * divisor)
    return quotient + Call.of("floordiv", rest, divisor)


def ceildiv(size: Size, divisor: Size) -> Size:
    """`size / divisor` rounded up, for a positive divisor."""
    return floordiv(size + divisor - 1, divisor)


def mod(size: Size, divisor: Size) -> Size:
    """Python's `%`. A zero divisor gives an unspecified number and never traps."""
    if divisor == 0:
        return size
    if type(size) is int and type(divisor) is int:
        return size % divisor
    if isinstance(divisor, int) and divisor < 0:
        return -mod(-size, -divisor)
    rest = split_multiple(size, divisor)[1]
    if isinstance(divisor, Expr):
        return 0 if rest == 0 else Call.of("mod", rest, divisor)
    if isinstance(rest, int):
        return rest
    if (common := _common_factor(rest, divisor)) > 1:
        reduced, low = split_multiple(rest, common)
        return common * mod(reduced, divisor // common) + low
    return Call.of("mod", rest, divisor)


def _commuting(function: str, a: Size, b: Size) -> Size:
    """A canonical call of a commutative function: sorted arguments, and f(a, f(a, b)) absorbed."""
    for outer, inner in ((a, b), (b, a)):
        atom = as_atom(inner)
        if isinstance(atom, Call) and atom.function == function and outer in atom.args:
            return inner

    def order(size: Size) -> tuple[bool, list[tuple[list[tuple[int, str, int]], int]]]:
        terms = [([atom.order for atom in m], factor) for m, factor in terms_of(size)]
        return isinstance(size, int), terms

    return Call.of(function, *sorted((a, b), key=order))


def _clamp(function: str, a: Size, b: Size) -> Size:
    """Drops a bound that a later one covers: `max(max(n - 2, 0) - 2, 0)` is `max(n - 4, 0)`."""
    for size, bound in ((a, b), (b, a)):
        if isinstance(size, Expr) and isinstance(bound, int) and len(size.terms) == 2:
            (_, (rest, shift)) = size.terms
            inner = None if rest else as_atom(size - shift)
            if isinstance(inner, Call) and inner.function == function:
                free, earlier = inner.args
                if (
                    isinstance(earlier, int)
                    and FUNCTIONS[function](earlier + shift, bound) == bound
                ):
                    return FUNCTIONS[function](free + shift, bound)
    return _commuting(function, a, b)


def minimum(a: Size, b: Size) -> Size:
    gap = a - b
    return (a if gap <= 0 else b) if isinstance(gap, int) else _clamp("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    gap = a - b
    return (a if gap >= 0 else b) if isinstance(gap, int) else _clamp("max", a, b)


def bcast(a: Size, b: Size) -> Size:
    """The size that `a` and `b` broadcast to, given that they do: 0 with 1 gives 0."""
    if a == 1 or a == b:
        return b
    if b == 1 or isinstance(a, int):
        return a
    return b if isinstance(b, int) else _commuting("bcast", a, b)


def opaque(size: Size) -> Size:
    """`size` as one atom, even if it is a number. A kernel takes it as an argument."""
    return Call.of("max", size, size)


def if_zero(test: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(test, int) or then == otherwise:
        return then if test == 0 else otherwise
    return Call.of("if_zero", test if test.terms[0][1] > 0 else -test, then, otherwise)


def if_nonnegative(test: Size, then: Size, otherwise: Size) -> Size:
    if then == otherwise:
        return then
    if isinstance(test, int):
        return then if test >= 0 else otherwise
    return Call.of("if_nonnegative", test, then, otherwise)


def truncdiv(size: Size, divisor: Size) -> Size:
    """Division that rounds toward zero, as ONNX's integer Div does."""
    away = -floordiv(-size, divisor)
    down = floordiv(size, divisor)
    return if_nonnegative(
        divisor, if_nonnegative(size, down, away), if_nonnegative(size, away, down)
    )


FUNCTIONS: dict[str, Callable[..., Size]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "bcast": bcast,
    "if_zero": if_zero,
    "if_nonnegative": if_nonnegative,
}


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """`size` with each of its outermost atoms replaced."""
    if not isinstance(size, Expr):
        return size
    replaced = {atom: replace(atom) for atom in atoms_of(size)}
    if all(as_atom(new) is atom for atom, new in replaced.items()):
        return size
    return total(product(replaced[atom] for atom in m) * factor for m, factor in size.terms)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    done: dict[Atom, Size] = {}

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.size)
        assert isinstance(atom, Call)
        if atom not in done:
            done[atom] = FUNCTIONS[atom.function](*(map_atoms(a, replace) for a in atom.args))
        return done[atom]

    return map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for the symbols in {result}")
    return result


def remainder(size: Size, divisor: Size) -> Size:
    """`mod` as shapes need it: `n + (7 - n % 7) % 7` comes out as `7*((n + 6) // 7)`."""
    if isinstance(divisor, int) and divisor > 1:
        plain = _expand_remainders(size, lambda by: isinstance(by, int) and by % divisor == 0)
        factors = [factor for atoms, factor in terms_of(plain) if atoms and factor % divisor]
        if factors and max(factors) < 0:
            return plain + divisor * ceildiv(-plain, divisor)
        size = plain
    return mod(size, divisor)


def without_remainders(size: Size) -> Size:
    """Turns `n - n % 7` into `7*(n // 7)`, where that leaves fewer terms."""
    expanded = _expand_remainders(size, lambda by: isinstance(by, int))
    return expanded if len(terms_of(expanded)) < len(terms_of(size)) else size


def _expand_remainders(size: Size, wanted: Callable[[Size], bool]) -> Size:
    def expand(atom: Atom) -> Size:
        if isinstance(atom, Call) and atom.function == "mod" and wanted(atom.args[1]):
            dividend, divisor = atom.args
            return dividend - divisor * floordiv(dividend, divisor)
        return atom.size

    return map_atoms(size, expand)


def recombine(size: Size) -> Size:
    """Turns `n*(x // n) + x % n`, which a reshape leaves in a flat offset, back into `x`."""
    for atom in sorted(set(atoms_of(size)), key=lambda atom: atom.order, reverse=True):
        if isinstance(atom, Call) and atom.function == "mod":
            dividend, divisor = atom.args
            if parts := split_linear(size, atom):
                expanded = parts[0] * (dividend - divisor * floordiv(dividend, divisor)) + parts[1]
                if _count_calls(expanded) < _count_calls(size):
                    return recombine(expanded)
    return size


def _count_calls(size: Size) -> int:
    return len({atom for atom in atoms_of(size) if isinstance(atom, Call)})
