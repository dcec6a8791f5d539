"""Interval analysis, and proofs of `size >= 0` from bounds on atoms and recorded inequalities."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anyshape.dims.expr import (
    Atom,
    Call,
    Size,
    Symbol,
    atoms_of,
    split_linear,
    symbols_of,
    terms_of,
)
from anyshape.dims.functions import exact_quotient, mod, split_multiple
from anyshape.dims.samples import Sample

# Proofs are searches. One that runs out of steps answers "unknown", which is always safe.
_STEPS_PER_PROOF = 200
_TERMS_PER_STEP = 6  # a longer goal is charged more, as it costs more and branches more
SHALLOW = 4  # no proof looks inside a broadcast of this many levels
# Samples use round sizes, since models often require divisibility, and some small and odd ones.
_SAMPLES = [(0, 1920), (-1, 1920), (1, 1920), (2, 1920), (3, 0), (4, 37), (-1, 37)]


class Interval(NamedTuple):
    """Inclusive bounds: exact integers, or infinite."""

    low: int | float
    high: int | float


EVERYTHING = Interval(-math.inf, math.inf)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Interval(min(corners), max(corners))


def _floor_ratio(a: int | float, b: int | float) -> int | float:
    if isinstance(a, float):
        return a
    return -(a < 0) if isinstance(b, float) else a // b


def _born(size: Size) -> int:
    return max(symbol.born for symbol in symbols_of(size))


class Prover:
    """A prover for one fixed set of facts, which lets it cache its answers."""

    def __init__(self, ranges: Mapping[Atom, Interval], nonnegative: Sequence[Size]) -> None:
        self._ranges, self._nonnegative = ranges, nonnegative
        self._intervals: dict[Atom, Interval] = {}
        self._proofs: dict[Size, bool] = {}
        self._steps = 0
        self._samples = [Sample(self.atom_interval, seed, far) for seed, far in _SAMPLES]

    def interval(self, size: Size) -> Interval:
        low: int | float = 0
        high: int | float = 0
        for monomial, factor in terms_of(size):
            term = Interval(factor, factor)
            for atom in monomial:
                term = _times(term, self.atom_interval(atom))
            low, high = low + term.low, high + term.high
        return Interval(low, high)

    def atom_interval(self, atom: Atom) -> Interval:
        if atom not in self._intervals:
            own, learned = self._own_interval(atom), self._ranges.get(atom, EVERYTHING)
            self._intervals[atom] = Interval(max(own.low, learned.low), min(own.high, learned.high))
        return self._intervals[atom]

    def _own_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, Symbol):
            low = -math.inf if atom.lower is None else self.interval(atom.lower).low
            high = math.inf if atom.upper is None else self.interval(atom.upper).high
            return Interval(low, max(low, high))
        assert isinstance(atom, Call)
        a, b = map(self.interval, atom.args[-2:])
        match atom.function:
            case "min":
                return Interval(min(a.low, b.low), min(a.high, b.high))
            case "max":
                return Interval(max(a.low, b.low), max(a.high, b.high))
            case "floordiv" if b.low >= 0:
                corners = [_floor_ratio(x, max(y, 1)) for x in a for y in b]
                corners += [0] * (b.low == 0)
                return Interval(min(corners), max(corners))
            case "mod" if b.low > 0:
                return Interval(0, min(b.high - 1, a.high if a.low >= 0 else math.inf))
            case "mod" if b.low == 0 and a.low >= 0:
                return Interval(0, a.high)
            case "floordiv" | "mod":
                return EVERYTHING
        return Interval(min(a.low, b.low), max(a.high, b.high))

    def is_nonnegative(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        if size not in self._proofs:
            self._steps = _STEPS_PER_PROOF
            self._proofs[size] = self._search(size)
        return self._proofs[size]

    def _search(self, size: Size) -> bool:
        low, high = self.interval(size)
        self._steps -= 1 + len(terms_of(size)) ** 2 // _TERMS_PER_STEP**2
        if low >= 0 or high < 0 or self._steps < 0:
            return low >= 0
        if self._has_counterexample(size):
            return False
        atoms = set(atoms_of(size))
        for known in self._nonnegative:
            # A fact is checked once its symbols are bound, and `size` may be in use before that.
            applies = not atoms.isdisjoint(atoms_of(known)) and _born(known) <= _born(size)
            if applies and self.interval(size - known).low >= 0:
                return True
        for atom in sorted(atoms, key=lambda atom: atom.order, reverse=True):
            if parts := split_linear(size, atom):
                options = list(self._eliminate(atom, *parts))
                if any(all(map(self._search, goals)) for goals in options):
                    return True
                if options and isinstance(atom, Symbol):
                    return False  # symbols are independent: another order ends in the same goal
            elif self.atom_interval(atom).low >= 0:  # a power: 2*n*n - n is n times 2*n - 1
                quotient, rest = split_multiple(size, atom.size)
                if self._search(quotient) and self._search(rest):
                    return True
        return False

    def _has_counterexample(self, size: Size) -> bool:
        # Claims about loop counters are many, and hardly ever rest on recorded inequalities.
        counts = any(symbol.upper is not None and not symbol.born for symbol in symbols_of(size))
        for sample in self._samples:
            if (sample.value(size) or 0) < 0:
                facts = (sample.value(known) for known in self._nonnegative if not counts)
                if all(value is not None and value >= 0 for value in facts):
                    return True
        return False

    def _eliminate(self, atom: Atom, slope: Size, rest: Size) -> Iterator[list[Size]]:
        """Sets of goals without `atom`, any of which implies `slope*atom + rest >= 0`.

        For `n - 1 - i` with `i <= n - 1` that is the one goal `0`.
        """
        rising = self.interval(slope).low >= 0
        falling = not rising and self.interval(slope).high <= 0

        def at(value: Size) -> Size:
            return slope * value + rest

        if isinstance(atom, Symbol):
            bound = atom.lower if rising else atom.upper if falling else None
            if bound is not None and not isinstance(bound, int):
                yield [at(bound)]
            edge = self.atom_interval(atom)[0 if rising else 1]
            if (rising or falling) and isinstance(edge, int) and not isinstance(slope, int):
                yield [at(edge)]
            return
        assert isinstance(atom, Call)
        a, b = atom.args[-2:]
        match atom.function:
            case "min" | "max" if falling if atom.function == "min" else rising:
                yield [at(a)]
                yield [at(b)]
            case "mod":
                if falling and self.interval(b).low > 0:
                    yield [at(b - 1)]
                if self.interval(a).low >= 0 and self.interval(b).low >= 0:
                    yield from [[at(a)]] if falling else [[rest]] if rising else []
            case "floordiv":
                yield from self._eliminate_quotient(a, b, slope, rest)
            case "bcast" if atom.order[0] >= SHALLOW:
                pass
            case _:
                yield [at(a), at(b)]

    def _eliminate_quotient(
        self, a: Size, b: Size, slope: Size, rest: Size
    ) -> Iterator[list[Size]]:
        if (multiple := exact_quotient(slope, b)) is not None:
            yield [multiple * (a - mod(a, b)) + rest]
        elif isinstance(b, int):
            # The goal is scaled by b, and uses that an integer above -1 is not negative.
            yield [slope * (a - mod(a, b)) + rest * b + b - 1]
        elif self.interval(a).low >= 0 and self.interval(b).low >= 0:
            if slope == -1:
                yield [(rest + 1) * b - 1 - a]
            if self.interval(slope).high <= 0:
                yield [slope * a + rest]
