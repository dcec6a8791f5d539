"""Emits a scheduled loop nest: its vectorized loops, and the terms in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import MOST_LANES, Accesses, Lanes, all_of, lanes_below
from anyshape.backends.cpu.accumulators import Accumulator
from anyshape.backends.cpu.frame import Task
from anyshape.backends.llvm.ir import BIT, F64, I64, U8, Type, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Call, Size, as_atom, estimate, symbols_of, terms_of
from anyshape.loops import Axis, Nest
from anyshape.loops import terms as ir
from anyshape.loops.access import is_contiguous
from anyshape.loops.schedule import Loop, Step, evaluations, own_cost, schedule
from anyshape.target import TargetMachine

_LARGE_BODY = 120  # beyond this cost, unrolling only spills registers
_MOST_UNROLLED = 48


@dataclass(frozen=True)
class Span:
    """The part of an axis to run. Its length is a multiple of `granule`, and at most `most`."""

    start: Value
    stop: Value
    granule: int = 1
    most: int | None = None

    @classmethod
    def over(cls, axis: Axis, sizes: Sizes) -> Span:
        return cls(sizes.fn.constant(0, I64), sizes(axis.extent), *_known_of(axis.extent))


def _known_of(extent: Size) -> tuple[int, int | None]:
    """Returns a number that divides `extent`, and one that it does not exceed."""
    granule = math.gcd(*(factor for _, factor in terms_of(extent)))
    return granule or 1, extent if isinstance(extent, int) else None


@dataclass
class Point:
    """A place in the generated code, with all that has a value there."""

    sizes: Sizes
    terms: dict[ir.Term, Value]
    lanes: Lanes | None = None
    rows: dict[ir.Term, Value] = field(default_factory=dict)  # what the passes here have saved

    def inside(self, axis: Axis, position: Value, lanes: Lanes | None) -> Point:
        """Returns the point in a loop over `axis`, which may shadow an outer loop over it."""
        atoms = self.sizes.values
        if axis in atoms:
            atoms = {
                atom: value for atom, value in atoms.items() if axis not in ir.axes_of([atom.size])
            }
        terms = {term: value for term, value in self.terms.items() if axis not in term.axes}
        return Point(Sizes(self.sizes.fn, {**atoms, axis: position}), terms, lanes)


# The span of a loop, given the point just before it; None for its whole axis.
Spans = Callable[[Loop, Point], Span | None]


def vector_width(loop: Loop, target: TargetMachine, span: Span | None = None) -> int:
    """Returns the lanes of a step. Several registers at once hide the latency of long chains."""
    lanes = target.lanes(4)
    granule, most = (span.granule, span.most) if span else _known_of(loop.axis.extent)
    items = [item for item, _ in evaluations(loop.steps)]
    terms = [item for item in items if isinstance(item, ir.Term) and loop.axis in item.axes]
    gathers = any(
        isinstance(t, ir.Load | ir.Store) and not is_contiguous(t.offset, loop.axis) for t in terms
    )
    is_heavy = (
        gathers
        or sum(map(own_cost, items)) > _LARGE_BODY
        or any(t.dtype.itemsize > 4 for t in terms)
    )
    widest = lanes if is_heavy else min(lanes * target.vector_registers // 8, MOST_LANES)
    if granule % lanes == 0:
        return max(
            width
            for width in (lanes, 2 * lanes, 4 * lanes)
            if width <= widest and granule % width == 0
        )
    if most is None:
        return widest
    if most <= lanes:
        return max(1 << (most - 1).bit_length(), 2)
    return min(widest, 1 << most.bit_length() - 1)


def _is_worth_unrolling(loop: Loop) -> bool:
    """The taps of a small window are unrolled, since counting them costs more than they do."""
    if not (loop.reduction and isinstance(loop.axis.extent, int)):
        return False
    counts = evaluations(loop.steps, loop.axis.extent)
    return sum(own_cost(item) * count for item, count in counts) <= _MOST_UNROLLED


def emit_nest(task: Task, sizes: Sizes, nest: Nest, spans: Mapping[Axis, Span]) -> None:
    emitter = NestEmitter(task, lambda loop, _: None if loop.reduction else spans.get(loop.axis))
    emitter.emit(schedule(nest), sizes)


class NestEmitter:
    def __init__(self, task: Task, spans: Spans) -> None:
        self.task, self.fn, self._spans = task, task.fn, spans

    def emit(self, steps: Sequence[Step], sizes: Sizes) -> None:
        self._steps(steps, Point(sizes.inner(), {}))

    def _steps(self, steps: Sequence[Step], point: Point) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step, point)
                continue
            for size in step.args if isinstance(step, Call) else step.sizes:
                for symbol in sorted(symbols_of(size), key=lambda symbol: symbol.order):
                    if isinstance(symbol, ir.Indirect) and symbol.term in point.terms:
                        point.sizes.values[symbol] = point.terms[symbol.term]
            if isinstance(step, Call):
                _evaluate(step, point.sizes)
            elif (value := self._term(step, point)) is not None:
                point.terms[step] = value

    def _loop(self, loop: Loop, point: Point) -> None:
        fn, reduction = self.fn, loop.reduction
        span = self._spans(loop, point) or Span.over(loop.axis, point.sizes)
        width = vector_width(loop, self.task.target, span) if loop.is_vector else 0
        around = point.lanes
        if reduction and around and around.axis not in reduction.axes:
            around = None
        for term in loop.saved:
            point.rows[term] = self.task.scratch(loop.axis.extent * _saved_type(term).bytes)
        total: Accumulator | None = None
        for count, most_steps, iterations in self._parts(loop, span, width, point, around):
            if reduction:
                total = Accumulator(fn, reduction, count, most_steps, total)
            for inner in iterations:
                self._restore(loop, point.rows, inner)
                self._steps(loop.steps, inner)
                self._save(loop, point.rows, inner)
                if total and width and inner.lanes:
                    total.add(inner.terms, inner.lanes.first, count, inner.lanes.mask)
                elif total:
                    total.add(inner.terms, inner.sizes.values[loop.axis])
        if reduction and total:
            point.terms[reduction] = fn.extract(total.result(1), 0) if width else total.result()

    def _parts(
        self, loop: Loop, span: Span, width: int, point: Point, around: Lanes | None
    ) -> Iterator[tuple[int, float, Iterator[Point]]]:
        """Yields each copy of a loop, with its lanes and a bound on its steps.

        Whole vectors come first, then a masked remainder.
        """
        fn, axis, most = self.fn, loop.axis, math.inf if span.most is None else span.most

        def scalar() -> Iterator[Point]:
            if around and _is_worth_unrolling(loop):
                for tap in range(estimate(axis.extent)):
                    yield point.inside(axis, fn.constant(tap, I64), around)
                return
            with fn.loop(span.start, span.stop, opaque=True) as position:
                yield point.inside(axis, position, around)

        def vectors(start: Value, stop: Value, count: int, masked: bool) -> Iterator[Point]:
            with fn.loop(start, stop, count, opaque=True) as first:
                positions = fn.splat(first, count) + fn.vector(range(count), I64)
                mask = lanes_below(stop - first, count) if masked else None
                yield point.inside(axis, positions, Lanes(axis, count, first, mask))

        if not width:
            yield around.count if around else 0, most, scalar()
            return
        has_tail, whole = span.granule % width != 0, span.start
        if not has_tail or most >= width:
            whole = span.stop - ((span.stop - span.start) & width - 1) if has_tail else span.stop
            yield width, most / width, vectors(span.start, whole, width, masked=False)
        if has_tail:
            narrow = min(width, self.task.target.lanes(4))
            yield narrow, width / narrow, vectors(whole, span.stop, narrow, masked=True)

    def _save(self, loop: Loop, rows: Mapping[ir.Term, Value], point: Point) -> None:
        for term in loop.saved:
            value = point.terms[term].to(_saved_type(term))
            Accesses(point.sizes, point.lanes).store(rows[term], loop.axis.size, (), value)

    def _restore(self, loop: Loop, rows: Mapping[ir.Term, Value], point: Point) -> None:
        for term in loop.restored:
            saved = Accesses(point.sizes, point.lanes).load(
                rows[term], loop.axis.size, (), _saved_type(term)
            )
            point.terms[term] = saved.to(scalars.register_type(term.dtype))

    def _term(self, term: ir.Term, point: Point) -> Value | None:
        fn = self.fn
        lanes = point.lanes if point.lanes and point.lanes.axis in term.axes else None
        count = lanes.count if lanes else 0
        accesses, operands = Accesses(point.sizes, lanes), [point.terms[x] for x in term.operands]
        match term:
            case ir.Literal():
                return fn.constant(term.value, scalars.register_type(term.dtype))
            case ir.Index():
                return point.sizes(term.size)
            case ir.Test():
                return accesses.holds(term.when)
            case ir.Broadcast():
                return fn.splat(operands[0], count)
            case ir.Apply():
                return scalars.apply(term.function, *operands)
            case ir.Convert():
                return scalars.convert(operands[0], term.dtype)
            case ir.Reinterpret():
                bits = scalars.to_memory(operands[0], term.operands[0].dtype)
                return scalars.from_memory(
                    bits.bits_as(scalars.memory_type(term.dtype)), term.dtype
                )
            case ir.Address():
                return accesses.address(self.task.pointers[term.buffer], term)
            case ir.Load():
                pointer, element = self.task.pointers[term.buffer], scalars.memory_type(term.dtype)
                return scalars.from_memory(
                    accesses.load(pointer, term.offset, term.when, element), term.dtype
                )
            case ir.Store():
                value = scalars.to_memory(fn.splat(operands[0], count), term.dtype)
                accesses.store(self.task.pointers[term.buffer], term.offset, term.when, value)
                return None
        assert isinstance(term, ir.Checked)
        return self._checked(term, accesses, *operands)

    def _checked(self, term: ir.Checked, accesses: Accesses, value: Value, ok: Value) -> Value:
        fn, lanes = self.fn, accesses.lanes
        bad = all_of(~ok, accesses.holds(term.when), lanes.mask if lanes else None)
        assert bad is not None
        limit = accesses.sizes(term.limit)
        with fn.when(fn.any(bad)):
            culprit = value
            if lanes:
                bits = fn.bitcast(bad, Type("u", lanes.count)).to(I64)
                culprit = fn.extract(
                    value, fn.call("llvm.cttz.i64", I64, [bits, fn.constant(1, BIT)])
                )
            self.task.fail(term.failure, culprit.to(I64), limit)
        return fn.select(ok, value, 1)


def _evaluate(call: Call, sizes: Sizes) -> None:
    """Vectors have no integer division. That of float64 is exact for all that a loop counts to."""
    if call not in sizes.values and _divides_a_counter(call):
        fn, (a, b) = sizes.fn, map(sizes, call.args)
        if a.type.lanes and not (isinstance(b.known, int) and b.known.bit_count() == 1):
            b = fn.splat(fn.max(b, 1), a.type.lanes)
            quotient = (a.to(F64) / b.to(F64)).to(I64)
            sizes.values[call] = quotient if call.function == "floordiv" else a - quotient * b
    sizes.atom(call)


def _divides_a_counter(call: Call) -> bool:
    dividend = as_atom(call.args[0])
    return call.function in ("floordiv", "mod") and (
        _divides_a_counter(dividend)
        if isinstance(dividend, Call)
        else isinstance(dividend, Axis) and dividend.extent != 1
    )


def _saved_type(term: ir.Term) -> Type:
    element = scalars.register_type(term.dtype)
    return U8 if element == BIT else element
