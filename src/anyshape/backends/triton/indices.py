"""Evaluates index expressions for a block, in 32 bits where their ranges allow it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.backends.scalars import floor_divide
from anyshape.backends.triton.routines import Writer
from anyshape.backends.triton.values import I32, I64, Block, Type, Value, all_of, common_shape
from anyshape.dims import Atom, Call, Size, Symbol, product, terms_of
from anyshape.dims.expr import Monomial, from_terms
from anyshape.loops import Axis, Term, When
from anyshape.loops.access import linear_in
from anyshape.loops.terms import Indirect, axes_of


@dataclass(frozen=True, eq=False)
class Run:
    """Positions in the row-major order of `axes`: one, or a line of a block.

    Lanes that `mask` turns off hold any number, and so does all that is computed from them.
    """

    axes: tuple[Axis, ...]
    flat: Value
    mask: Value | None = None


class Indices:
    """The axes that have values at one point of a routine."""

    def __init__(self, writer: Writer, runs: dict[Axis, Run]) -> None:
        self.writer, self.runs = writer, runs
        self.fn, self.scene = writer.fn, writer.scene
        self._spans: dict[Atom, Value] = {}

    def value(self, term: Term) -> Value:
        raise NotImplementedError

    def shape(self, axes: frozenset[Axis]) -> Block:
        return common_shape(*(self.runs[axis].flat for axis in axes))

    def mask(self, axes: frozenset[Axis], when: When = ()) -> Value | None:
        """The mask of the lanes where `axes` are in range and `when` holds."""
        masks = [run.mask for axis, run in self.runs.items() if axis in axes]
        return all_of(*masks, *map(self._is_nonnegative, when))

    def _is_nonnegative(self, size: Size) -> Value:
        """`size >= 0`, compared with a scalar so that Triton sees where whole vectors agree."""
        terms = terms_of(size)
        varying = from_terms(t for t in terms if axes_of([from_terms([t])]))
        fixed = size - varying
        if any(factor > 0 for _, factor in terms_of(varying)):
            return operator.ge(*self._same_type(varying, -fixed))  # type: ignore[no-any-return]
        return operator.lt(*self._same_type(-varying, fixed + 1))  # type: ignore[no-any-return]

    def _same_type(self, *sizes: Size) -> list[Value]:
        type = I64 if I64 in map(self.scene.index_type, sizes) else I32
        return [self.size(size, type) for size in sizes]

    def size(self, size: Size, type: Type | None = None) -> Value:
        """The value of `size`. Partial results may wrap, which is harmless if the result fits."""
        own = self.scene.index_type(size)
        parts = [self._polynomial(part, own) for part in self._parts(size)]
        total = functools.reduce(operator.add, parts) if parts else self.fn.constant(0, own)
        return total.to(type or own)

    def address(self, pointer: Value, offset: Size) -> Value:
        for part in self._parts(offset):
            pointer = pointer + self._polynomial(part, self.scene.index_type(part))
        return pointer

    def _parts(self, size: Size) -> list[Size]:
        """Summands that each vary in one way, those of outer loops and of fewer lanes first."""
        parts: dict[tuple[int, Block], list[tuple[Monomial, int]]] = {}
        for monomial, factor in terms_of(self._merged(size)):
            values = list(map(self._atom, monomial))
            depth = max((value.depth for value in values), default=0)
            parts.setdefault((depth, common_shape(*values)), []).append((monomial, factor))
        return [from_terms(parts[key]) for key in sorted(parts)]

    def _polynomial(self, size: Size, type: Type) -> Value:
        summands = []
        for monomial, factor in terms_of(size):
            values = sorted(map(self._atom, monomial), key=lambda x: (x.depth, x.shape))
            factor = (factor + 2 ** (type.bits - 1)) % 2**type.bits - 2 ** (type.bits - 1)
            term = values[0].to(type) * factor if values else self.fn.constant(factor, type)
            summands.append(functools.reduce(operator.mul, (x.to(type) for x in values[1:]), term))
        return functools.reduce(operator.add, summands)

    def _merged(self, size: Size) -> Size:
        """`size` with axes coalesced where it walks through them as one, which saves divisions."""
        for run in dict.fromkeys(self.runs.values()):
            slopes = [linear_in(size, axis) for axis in run.axes] if len(run.axes) > 1 else []
            start = 0
            for end, (outer, inner) in enumerate(itertools.pairwise([*slopes, None]), 1):
                if outer and inner and outer[0] == inner[0] * run.axes[end].extent:
                    continue
                axes = run.axes[start:end]
                if outer and len(axes) > 1 and all(self.runs[axis] is run for axis in axes):
                    span = Symbol.named(f"<{axes}>", 0, self.scene.count(axes) - 1)
                    self._spans[span] = self._span(run, start, end)
                    flat: Size = 0
                    for axis in axes:
                        flat = flat * axis.extent + axis.size
                    size = size + outer[0] * (span.size - flat)
                start = end
        return size

    def _span(self, run: Run, start: int, end: int) -> Value:
        """The position among `run.axes[start:end]`. No extent is 0 where this code runs."""
        position, count = run.flat, self.scene.count
        if end < len(run.axes):
            position = position // self.size(count(run.axes[end:]), position.type)
        if start:
            position = position % self.size(count(run.axes[start:end]), position.type)
        return position

    def _atom(self, atom: Atom) -> Value:
        if (known := self.writer.sizes.get(atom, self._spans.get(atom))) is not None:
            return known
        if isinstance(atom, Axis):
            place = self.runs[atom].axes.index(atom)
            return self._span(self.runs[atom], place, place + 1)
        if isinstance(atom, Indirect):
            return self.value(atom.term)
        assert isinstance(atom, Call), f"{atom} has no value here"
        return self._call(atom.function, atom.args)

    def _call(self, function: str, arguments: Sequence[Size]) -> Value:
        fn, (a, b) = self.fn, self._same_type(*arguments[-2:])
        match function:
            case "floordiv" | "mod":
                dividend, divisor = (self.scene.interval(size).low for size in arguments)
                if min(dividend, divisor) < 0:
                    return floor_divide(a, b)[function == "mod"]
                safe = b if divisor > 0 else fn.map("tl.maximum", b, 1)
                return a % safe if function == "mod" else a // safe
            case "min" | "max":
                return fn.map(f"tl.{function}imum", a, b)
            case "bcast":
                return fn.where(a.eq(1), b, a)
        test = self.size(arguments[0])
        return fn.where(test.eq(0) if function == "if_zero" else test >= 0, a, b)

    def run_at(self, axes: Sequence[Axis], first: Value, lanes: int, dimension: int) -> Run:
        """`lanes` positions from `first`, a multiple of `lanes`. A single one is a scalar."""
        count = self.scene.count(axes)
        if lanes == 1:
            return Run(tuple(axes), first)
        flat = self.fn.lanes(lanes, dimension, self.writer.rank).to(first.type) + first
        is_whole = all(factor % lanes == 0 for _, factor in terms_of(count))
        return Run(tuple(axes), flat, None if is_whole else flat < self.size(count, flat.type))

    def counter_type(self, axes: Sequence[Axis]) -> Type:
        return self.scene.index_type(product(axis.extent for axis in axes))
