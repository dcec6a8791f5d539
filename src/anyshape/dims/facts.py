"""The shape constraints of one scope: what is known about sizes, and the guards that ensure it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from anyshape.dims.conditions import Condition, Guard, deciding_test, eq, le, plain_bound
from anyshape.dims.expr import (
    Atom,
    Call,
    Expr,
    Size,
    Symbol,
    as_atom,
    atoms_of,
    from_terms,
    split_linear,
    symbols_of,
    terms_of,
)
from anyshape.dims.functions import (
    FUNCTIONS,
    bcast,
    exact_quotient,
    floordiv,
    map_atoms,
    mod,
    split_multiple,
    substitute,
)
from anyshape.dims.prover import SHALLOW, Interval, Prover
from anyshape.errors import ModelError


class Facts:
    """Proves and simplifies sizes. An unproved requirement becomes a guard, and then a fact."""

    def __init__(self, optimistic: bool = True, assumes_ranges: bool = False) -> None:
        """`assumes_ranges` lets `assume_within` speculate even if these are not `optimistic`."""
        self.optimistic, self._assumes_ranges = optimistic, optimistic or assumes_ranges
        self.guards: list[Guard] = []
        self.origin = ""  # the source node that new guards are blamed on
        self.reserved_names: set[str] = set()
        self._births: Iterator[int] = itertools.count()
        self._ranges: dict[Atom, Interval] = {}
        self._equal: dict[Atom, Size] = {}
        self._inequalities: list[tuple[Size, Guard]] = []
        self._recorded: set[Condition] = set()
        self._nonzero: set[Size] = set()
        self._bounded_by: dict[tuple[Atom, bool], Guard] = {}  # by atom, and whether from below
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._prover = Prover(self._ranges, [size for size, _ in self._inequalities])
        self._simplified: dict[Atom | Expr, Size] = {}
        self._verdicts: dict[Condition, bool | None] = {}

    def branch(self) -> Facts:
        """A nested scope, which inherits these facts and keeps what it learns to itself."""
        inner = Facts(self.optimistic, self._assumes_ranges)
        inner.origin, inner.reserved_names = self.origin, self.reserved_names
        inner._births = self._births
        inner._ranges, inner._equal = dict(self._ranges), dict(self._equal)
        inner._inequalities, inner._recorded = list(self._inequalities), set(self._recorded)
        inner._nonzero, inner._bounded_by = set(self._nonzero), dict(self._bounded_by)
        inner._forget_answers()
        return inner

    def copy(self) -> Facts:
        copied = self.branch()
        copied.guards = list(self.guards)
        return copied

    @property
    def knowledge(self) -> Hashable:
        """A key that is equal for scopes with the same facts, which can share their proofs."""
        bounds = frozenset(self._ranges.items()), frozenset(self._equal.items())
        return frozenset(self._recorded), frozenset(self._nonzero), bounds

    def fresh(self, lower: Size | None = 0, upper: Size | None = None) -> Symbol:
        """A new symbol for a data-dependent size. Its bounds are trusted, not checked."""
        birth = next(n for n in self._births if f"u{n}" not in self.reserved_names)
        return Symbol.named(f"u{birth}", lower, upper, born=birth + 1)

    @property
    def constraints(self) -> list[Condition]:
        """The requirements on every call, without the bounds that a later one tightens."""
        kept: dict[object, Condition] = {}
        for condition in (guard.condition for guard in self.guards if not guard.is_assumption):
            sides = [None if isinstance(s, int) else s for s in (condition.left, condition.right)]
            kept[tuple(sides) if condition.relation == "<=" else condition] = condition
        return list(kept.values())

    def interval(self, size: Size) -> Interval:
        return self._prover.interval(self.simplify(size))

    def prove(self, condition: Condition) -> bool | None:
        """Whether `condition` holds, or None if neither it nor its negation can be proved."""
        if condition not in self._verdicts:
            self._verdicts[condition] = self._decide(condition)
        return self._verdicts[condition]

    def _decide(self, condition: Condition) -> bool | None:
        left, right = self.simplify(condition.left), self.simplify(condition.right)
        if Condition(left, condition.relation, right) in self._recorded:
            return True
        holds = self._prover.is_nonnegative
        gap = right - left
        if condition.relation == "<=":
            return True if holds(gap) else False if holds(-gap - 1) else None
        if condition.relation == "broadcasts with":
            if Condition(right, condition.relation, left) in self._recorded:
                return True
            cases = [self.prove(eq(*pair)) for pair in ((left, right), (left, 1), (right, 1))]
            return True if True in cases else None if None in cases else False
        if holds(gap) and holds(-gap):
            return condition.relation == "=="
        known = gap in self._nonzero or -gap in self._nonzero
        if known or holds(gap - 1) or holds(-gap - 1) or _never_zero(gap):
            return condition.relation == "!="
        return None

    def proves(self, condition: Condition) -> bool:
        return self.prove(condition) is True

    def same(self, a: Size, b: Size) -> bool:
        """Whether two sizes are provably equal."""
        return a == b or self.proves(eq(a, b))

    def require(self, condition: Condition, reason: str) -> None:
        """Refuses every call that breaks `condition`; refuses the model if all calls would."""
        if not self.proves(condition):
            self._record(Guard(condition, self.origin, reason))

    def assume(self, condition: Condition, reason: str) -> bool:
        """Whether the caller may rely on a condition that only unusual calls break.

        On False the caller must handle the general case.
        """
        if any(symbol.born for symbol in condition.symbols):  # never speculate on data
            return self.proves(condition)
        return self._assume(condition, reason, self.optimistic)

    def assume_within(self, size: Size, low: int, high: int, reason: str) -> bool:
        """Like `assume`, for the range of an integer type; data-dependent sizes are included."""
        bounds = le(low, size), le(size, high)
        return all(self._assume(bound, reason, self._assumes_ranges) for bound in bounds)

    def choose(self, condition: Condition, reason: str, choice: str) -> None:
        """Assumes one side of a `choice` that no single program can cover, such as a rank."""
        self._record(Guard(condition, self.origin, reason, is_assumption=True, choice=choice))

    def _assume(self, condition: Condition, reason: str, speculates: bool) -> bool:
        verdict = self.prove(condition)
        if verdict is not None or not speculates:
            return bool(verdict)
        self._record(Guard(condition, self.origin, reason, is_assumption=True))
        return True

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size that two sizes broadcast to, with the guard that they do."""
        a, b = self.simplify(a), self.simplify(b)
        reason = "sizes must be equal or 1 to broadcast"
        if a == 1 or b == 1 or a == b:
            return bcast(a, b)
        if self._one_only_with(a, b) and self._one_only_with(b, a):
            self.require(eq(a, b), reason)
            return self.simplify(b if isinstance(b, int) else a)
        for full, other in ((a, b), (b, a)):
            if _absorbs(full, other):
                return full
        self.require(Condition(a, "broadcasts with", b), reason)
        return self.simplify(_balanced_bcast(a, b))

    def _one_only_with(self, a: Size, b: Size) -> bool:
        """Whether `a` is 1 only if `b` is 1 too."""
        verdict = self.prove(eq(a, 1))
        if verdict is not None:
            return not verdict
        if max(_depth(a), _depth(b)) >= SHALLOW:  # a trial would simplify all of both again
            return False
        trial = self.branch()
        try:
            trial.require(eq(a, 1), "")
        except ModelError:
            return True
        return trial.proves(eq(b, 1))

    def _record(self, guard: Guard) -> None:
        left, right = self.simplify(guard.condition.left), self.simplify(guard.condition.right)
        condition = Condition(left, guard.condition.relation, right)
        verdict = self.prove(condition)
        if verdict is False:
            raise ModelError(f"{guard.origin}: {guard.reason}, but {guard.condition} never holds")
        if verdict:
            return
        if solved := self._solve(condition):
            for part in solved:
                self._record(replace(guard, condition=part))
            return
        guard = replace(guard, condition=condition)
        self.guards.append(guard)
        self._recorded.add(condition)
        self._verdicts = {}
        if condition.relation == "<=":
            self._learn_nonnegative(right - left, guard)
        elif condition.relation == "==" and not self._learn_substitution(right - left, guard):
            self._learn_nonnegative(right - left, guard)
            self._learn_nonnegative(left - right, guard)
        elif condition.relation == "!=":
            self._nonzero.add(right - left)
            self._forget_answers()

    def _solve(self, condition: Condition) -> list[Condition]:
        """Plainer conditions with the same meaning: `min(n, 512) == n` is `n <= 512`."""
        left, right = condition.left, condition.right
        if plainer := deciding_test(condition) or plain_bound(condition):
            return [plainer]
        if condition.relation == "!=":
            for low, high in ((left, right), (right, left)):
                if self.proves(le(low, high)):
                    return [le(low + 1, high)]
        for side, other in ((left, right), (right, left)):
            atom = as_atom(side)
            if not isinstance(atom, Call) or atom.function not in ("min", "max"):
                continue
            is_min = atom.function == "min"
            for a, b in (atom.args, atom.args[::-1]):
                if condition.relation == "==" and a == other:
                    return [le(a, b) if is_min else le(b, a)]
                beyond = le(other + 1, b) if is_min else le(b + 1, other)
                if condition.relation == "==" and self.proves(beyond):
                    return [eq(a, other)]
                bounded = condition.relation == "<=" and is_min == (side is left)
                if bounded and self.proves(beyond):
                    return [le(a, other) if is_min else le(other, a)]
            if condition.relation == "<=" and is_min == (side is right):
                return [le(other, arg) if is_min else le(arg, other) for arg in atom.args]
        return []

    def _learn_nonnegative(self, size: Size, guard: Guard) -> None:
        atom, *others = atoms_of(size)
        if others:
            self._inequalities.append((size, guard))
        else:
            slope, rest = split_linear(size, atom) or (0, 0)
            assert isinstance(slope, int) and isinstance(rest, int)
            low, high = self._prover.atom_interval(atom)
            if slope > 0:
                low = max(low, -(rest // slope))
            else:
                high = min(high, rest // -slope)
            self._ranges[atom] = Interval(low, high)
            self._bounded_by[atom, slope > 0] = guard
        self._forget_answers()

    def _learn_substitution(self, zero: Size, guard: Guard) -> bool:
        """Eliminates a symbol by `zero == 0`, but never in favour of one that is bound later."""
        latest = max(symbol.born for symbol in symbols_of(zero))
        options: list[tuple[Symbol, Size]] = []
        for atom in set(atoms_of(zero)):
            parts = split_linear(zero, atom)
            if isinstance(atom, Symbol) and atom.born == latest and parts:
                value = exact_quotient(-parts[1], parts[0]) if isinstance(parts[0], int) else None
                if value is not None and atom not in symbols_of(value):
                    options.append((atom, value))
        if not options:
            return False
        symbol, value = max(options, key=lambda o: (self.interval(o[1]).low >= 0, o[0].name))
        low, high = self._prover.atom_interval(symbol)
        stale = [entry for entry in self._inequalities if symbol in symbols_of(entry[0])]
        self._inequalities = [entry for entry in self._inequalities if entry not in stale]
        self._equal[symbol] = value
        self._forget_answers()
        # What was known of the symbol is now known of its value, which may be in use before the
        # symbol is bound. So it is guarded anew.
        for bound, is_lower in ((low, True), (high, False)):
            if isinstance(bound, int):
                source = self._bounded_by.get((symbol, is_lower), guard)
                condition = le(bound, value) if is_lower else le(value, bound)
                self._record(replace(source, condition=condition))
        for size, source in stale:
            self._record(replace(source, condition=le(0, size)))
        return True

    def simplify(self, size: Size) -> Size:
        if not isinstance(size, Expr):
            return size
        if size not in self._simplified:
            self._simplified[size] = map_atoms(size, self._simplify_atom)
        return self._simplified[size]

    def _simplify_atom(self, atom: Atom) -> Size:
        if atom not in self._simplified:
            if atom in self._equal:
                result = self.simplify(self._equal[atom])
            elif isinstance(atom, Call):
                result = self._simplify_call(atom.function, *map(self.simplify, atom.args))
            else:
                result = atom.size
            low, high = self._prover.interval(result)
            self._simplified[atom] = low if low == high and isinstance(low, int) else result
        return self._simplified[atom]

    def _simplify_call(self, function: str, *args: Size) -> Size:
        holds = self._prover.is_nonnegative
        a, b = args[-2:]
        match function:
            case "min" | "max":
                for low, high in ((a, b), (b, a)):
                    if holds(high - low):
                        return low if function == "min" else high
            case "floordiv" | "mod":
                return self.divide(a, b)[function == "mod"]
            case "bcast":
                for full, other in ((a, b), (b, a)):
                    if _absorbs(full, other) or holds(full - 2) or _is_one_with(full, other):
                        return full
            case "if_zero" | "if_nonnegative":
                verdict = self.prove((eq if function == "if_zero" else le)(0, args[0]))
                if verdict is not None:
                    return a if verdict else b
        return FUNCTIONS[function](*args)

    def divide(self, size: Size, divisor: Size) -> tuple[Size, Size]:
        """Floor quotient and remainder: `(i*n + j, n)` gives `(i, j)` if `0 <= j < n`."""
        holds = self._prover.is_nonnegative
        if divisor == 0 or (isinstance(size, int) and isinstance(divisor, int)):
            return floordiv(size, divisor), mod(size, divisor)
        if holds(size) and holds(divisor - 1 - size):
            return 0, size
        for unit in _units(size, divisor):
            high, low = split_multiple(size, unit)
            if holds(low) and holds(unit - 1 - low):
                if unit == divisor:
                    return high, low
                fewer = exact_quotient(divisor, unit)
                if fewer is not None and high != 0 and holds(fewer):  # else `low` can carry
                    quotient, rest = self.divide(high, fewer)
                    return quotient, rest * unit + low
        return floordiv(size, divisor), mod(size, divisor)


def _units(size: Size, divisor: Size) -> list[Size]:
    """Factors of `divisor` at which `size` may fall into a high and a low part."""
    units = [divisor]
    if len(terms_of(divisor)) == 1:
        atoms, scale = terms_of(divisor)[0]
        for monomial, factor in terms_of(size):
            shared = tuple(atom for atom in dict.fromkeys(atoms) if atom in monomial)
            unit = from_terms([(shared, math.gcd(scale, factor))])
            if unit != 1 and unit not in units:
                units.append(unit)
    return units


def _never_zero(size: Size) -> bool:
    """Whether divisibility shows that `size` is never 0: `2*n - 1` is odd."""
    terms = dict(terms_of(size))
    constant = terms.pop((), 0)
    return bool(terms) and constant % math.gcd(*terms.values()) != 0


def _is_one_with(size: Size, other: Size) -> bool:
    """Whether `size` is a symbol, and `other` is 1 wherever that is."""
    atom = as_atom(size)
    if not isinstance(atom, Symbol) or _depth(other) >= SHALLOW:
        return False
    return substitute(other, {atom: 1}) == 1


def _broadcast_parts(size: Size) -> tuple[Size, ...]:
    atom = as_atom(size)
    return atom.args if isinstance(atom, Call) and atom.function == "bcast" else ()


def _depth(size: Size) -> int:
    """The levels of `size`, if it is a broadcast."""
    return next(atoms_of(size)).order[0] if _broadcast_parts(size) else 0


def _balanced_bcast(a: Size, b: Size) -> Size:
    """Adds to the shallower side of a deep broadcast, so a chain of n has about log(n) levels."""

    def added(tree: Size, size: Size) -> Size:
        if parts := _broadcast_parts(tree):
            low, high = sorted(parts, key=_depth)
            if _depth(size) <= _depth(low) < _depth(high):
                return bcast(added(low, size), high)
        return bcast(tree, size)

    low, high = sorted((a, b), key=_depth)
    return added(high, low) if _depth(high) >= SHALLOW else bcast(a, b)


def _absorbs(full: Size, other: Size) -> bool:
    """Whether `full` is already a broadcast of `other` with something."""
    parts = _broadcast_parts(full)
    if not parts or not symbols_of(other) <= symbols_of(full):
        return False
    if any(part == other or _absorbs(part, other) for part in parts):
        return True
    pieces = _broadcast_parts(other)
    return bool(pieces) and all(_absorbs(full, piece) for piece in pieces)
