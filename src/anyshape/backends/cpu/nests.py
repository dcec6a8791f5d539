"""Emits a scheduled loop nest: its vectorized loops, and the terms in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import MOST_LANES, Accesses, Lanes, all_of
from anyshape.backends.cpu.accumulators import Accumulator
from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.pixel_prefetch import prefetch_pixels
from anyshape.backends.cpu.points import Point, Span, known_of
from anyshape.backends.cpu.transposition import Tile
from anyshape.backends.llvm.ir import BIT, F64, I64, U8, Type, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Call, as_atom, estimate, symbols_of
from anyshape.loops import Axis, Nest
from anyshape.loops import terms as ir
from anyshape.loops.access import is_contiguous, stride_along
from anyshape.loops.functions import LONGEST_PLAIN_SUM
from anyshape.loops.schedule import Loop, Step, evaluations, schedule
from anyshape.loops.vectorization import JAM, own_cost
from anyshape.target import TargetMachine

_LARGE_BODY = 120  # beyond this cost, unrolling only spills registers
_MOST_UNROLLED = 48
_MOST_JAMMED_TAPS = 11


# The span of a loop, given the point just before it; None for its whole axis.
Spans = Callable[[Loop, Point], Span | None]


def vector_width(loop: Loop, target: TargetMachine, span: Span | None = None) -> int:
    """Returns the lanes of a step. Several registers at once hide the latency of long chains."""
    lanes = target.lanes(4)
    if any(isinstance(step, Loop) and step.transposed for step in loop.steps):
        return lanes
    granule, most = (span.granule, span.most) if span else known_of(loop.axis.extent)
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
    if loop.is_in_jam:  # registers hold the sums and the inputs of each point
        widest = lanes if most is None else min(widest, 2 * lanes)
    if granule % lanes == 0:
        return math.gcd(widest, granule)
    if most is None:
        return widest
    if most <= lanes:
        return max(1 << (most - 1).bit_length(), 2)
    return min(widest, 1 << most.bit_length() - 1)


def _is_worth_unrolling(loop: Loop, jammed: Axis | None) -> bool:
    """The taps of a small window are unrolled, since counting them costs more than they do."""
    if not (loop.reduction and isinstance(loop.axis.extent, int)):
        return False
    if jammed:  # only as far out as the axis along which neighbours share their loads
        loads = [
            (x, n) for x, n in evaluations(loop.steps, loop.axis.extent) if isinstance(x, ir.Load)
        ]
        shares = any(
            (stride := stride_along(x.offset, loop.axis)) is not None
            and stride_along(x.offset, jammed) in {stride, 2 * stride} - {0}
            for x, _ in loads
        )
        is_innermost = not any(isinstance(step, Loop) for step in loop.steps)
        return (is_innermost or shares) and all(n <= _MOST_JAMMED_TAPS for _, n in loads)
    counts = evaluations(loop.steps, loop.axis.extent)
    return sum(own_cost(item) * count for item, count in counts) <= _MOST_UNROLLED


def _window_of(loop: Loop) -> list[Loop]:
    """Returns `loop` and those in it that can share its accumulator, like a window's two axes."""
    loops, steps = [loop], 1
    while (outer := loops[-1].reduction) and isinstance(outer.axis.extent, int):
        inner, steps = loops[-1].steps[-1] if loops[-1].steps else None, steps * outer.axis.extent
        if not (
            isinstance(inner, Loop)
            and inner.reduction
            and (inner.reduction,) == outer.operands
            and inner.reduction.kind == outer.kind
            and isinstance(inner.axis.extent, int)
            and steps * inner.axis.extent <= LONGEST_PLAIN_SUM
            and not any(x.is_vector or x.saved for x in (loops[-1], inner))
        ):
            break
        loops.append(inner)
    return loops


def emit_nest(task: Task, sizes: Sizes, nest: Nest, spans: Mapping[Axis, Span]) -> None:
    emitter = NestEmitter(task, lambda loop, _: None if loop.reduction else spans.get(loop.axis))
    cut = [axis for axis, span in spans.items() if not (span.is_exact and span.most == axis.extent)]
    emitter.emit(schedule(nest, cut), sizes)


class NestEmitter:
    """Emits each step at a list of points: one, or several that differ along the `_spread` axis."""

    def __init__(self, task: Task, spans: Spans, prefetched: Mapping[Loop, Axis] = {}) -> None:
        self.task, self.fn, self._spans = task, task.fn, spans
        self._prefetched = prefetched  # loops over a pixel's channels, with the pixels' axis
        self._strips: dict[Axis, Span] = {}
        self._spread: Axis | None = None
        self._is_rare = False  # such code should rather be small than fast
        self._loaded: dict[Hashable, Value] | None = None  # in an unrolled row of jammed windows

    def emit(self, steps: Sequence[Step], sizes: Sizes) -> None:
        self._steps(steps, [Point(sizes.inner(), {})])

    def _steps(self, steps: Sequence[Step], points: Sequence[Point]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step, points)
                continue
            for size in step.args if isinstance(step, Call) else step.sizes:
                for symbol in sorted(symbols_of(size), key=lambda symbol: symbol.order):
                    if isinstance(symbol, ir.Indirect) and symbol.term in points[0].terms:
                        for point in points:
                            point.sizes.values[symbol] = point.terms[symbol.term]
            for point in points:
                if isinstance(step, Call):
                    _evaluate(step, point.sizes)
                elif point is not points[0] and self._spread not in step.axes:
                    point.terms[step] = points[0].terms[step]
                elif (value := self._term(step, point)) is not None:
                    point.terms[step] = value

    def _loop(self, loop: Loop, points: Sequence[Point]) -> None:
        point = points[0]
        span = self._strips[loop.axis] if loop.transposed else self._spans(loop, point)
        span = span or Span.over(loop.axis, point.sizes)
        if loop.strip:
            with self.fn.loop(span.start, span.stop, loop.strip, opaque=True) as first:
                self._strips[loop.axis] = Span(first, self.fn.min(first + loop.strip, span.stop))
                self._steps(
                    loop.steps, [replace(point, sizes=point.sizes.inner(), terms={**point.terms})]
                )
        elif loop.transposed:
            self._transposing(loop, span, point)
        elif loop.is_interleaved:
            self._interleaving(loop, point)
        elif loop.is_jammed:
            self._jamming(loop, span, point)
        else:
            self._plain(loop, span, points)

    def _transposing(self, loop: Loop, span: Span, point: Point) -> None:
        """Runs a strip between filling the tiles of its loads and flushing those of its stores."""
        assert point.lanes
        tiles = {
            term: Tile(
                term, self.task.pointers[term.buffer], point.sizes, point.lanes, loop.axis, span
            )
            for term in loop.transposed
            if isinstance(term, ir.Load | ir.Store)
        }
        for tile in tiles.values():
            tile.fill()
        with self.fn.loop(span.start, span.stop, opaque=True) as position:
            inner = point.inside(loop.axis, position, point.lanes)
            inner.tiles = {term: tile.row(position) for term, tile in tiles.items()}
            self._steps(loop.steps, [inner])
        for tile in tiles.values():
            tile.flush()

    def _interleaving(self, loop: Loop, point: Point) -> None:
        positions, self._spread = range(estimate(loop.axis.extent)), loop.axis
        points = [point.unrolled_at(loop.axis, n, point.lanes) for n in positions]
        self._steps([step for step in loop.steps if not isinstance(step, ir.Store)], points)
        for step in loop.steps:
            if isinstance(step, ir.Store):
                values = [scalars.to_memory(x.terms[step.operands[0]], step.dtype) for x in points]
                accesses = Accesses(points[0].sizes, point.lanes)
                accesses.interleave(self.task.pointers[step.buffer], step.offset, values)

    def _jamming(self, loop: Loop, span: Span, point: Point) -> None:
        """The last group overlaps the one before it, so only a very short span runs singly."""
        fn, self._spread = self.fn, loop.axis
        for is_long in fn.either(span.stop - span.start >= JAM):
            self._is_rare = not is_long
            with fn.loop(span.start, span.stop, JAM if is_long else 1, opaque=True) as first:
                if is_long:
                    points = point.jammed(loop.axis, fn.min(first, span.stop - JAM), JAM)
                else:
                    points = [point.inside(loop.axis, first, None)]
                self._steps(loop.steps, points)

    def _plain(self, loop: Loop, span: Span, points: Sequence[Point]) -> None:
        fn, reduction, window = self.fn, loop.reduction, _window_of(loop)
        width = vector_width(loop, self.task.target, span) if loop.is_vector else 0
        around = points[0].lanes
        if reduction and around and around.axis not in reduction.axes:
            around = None
        for point, term in itertools.product(points, loop.saved):
            point.rows[term] = self.task.scratch(loop.axis.extent * _saved_type(term).bytes)
        totals: list[Accumulator] = []

        def run(loops: Sequence[Loop], outer: Sequence[Point], inner: Sequence[Point]) -> None:
            for before, point in zip(outer, inner, strict=True):
                self._restore(loops[0], before.rows, point)
            if loops[1:]:
                self._steps(loops[0].steps[:-1], inner)
                for taps in self._scalars(loops[1], None, inner, around):
                    run(loops[1:], inner, taps)
                return
            self._steps(loops[0].steps, inner)
            for before, point in zip(outer, inner, strict=True):
                self._save(loops[0], before.rows, point)
            for total, point in zip(totals, inner, strict=False):
                if width and point.lanes:
                    total.add(point.terms, point.lanes.first, point.lanes.count, point.lanes.mask)
                else:
                    total.add(point.terms, point.sizes.values[loops[0].axis])

        for count, most_steps, iterations in self._parts(loop, span, width, points, around):
            if summed := window[-1].reduction:
                earlier: Sequence[Accumulator | None] = [*totals] or [None] * len(points)
                totals = [Accumulator(fn, summed, count, most_steps, x) for x in earlier]
            for inner in iterations:
                if loop in self._prefetched and not self._is_rare:
                    prefetch_pixels(self.task, loop, self._prefetched[loop], inner)
                run(window, points, inner)
        for total, point in zip(totals, points, strict=False):
            assert reduction
            point.terms[reduction] = fn.extract(total.result(1), 0) if width else total.result()

    def _scalars(
        self, loop: Loop, span: Span | None, points: Sequence[Point], around: Lanes | None
    ) -> Iterator[list[Point]]:
        jammed, outer = self._spread if points[0].origin else None, self._loaded
        if around and not self._is_rare and _is_worth_unrolling(loop, jammed):
            self._loaded = {} if jammed and outer is None else outer
            for tap in range(estimate(loop.axis.extent)):
                yield [point.unrolled_at(loop.axis, tap, around) for point in points]
            self._loaded = outer
            return
        span = span or Span.over(loop.axis, points[0].sizes)
        with self.fn.loop(span.start, span.stop, opaque=True) as position:
            yield [point.inside(loop.axis, position, around) for point in points]

    def _parts(
        self, loop: Loop, span: Span, width: int, points: Sequence[Point], around: Lanes | None
    ) -> Iterator[tuple[int, float, Iterator[list[Point]]]]:
        """Yields each copy of a loop, with its lanes and a bound on its steps.

        Whole vectors come first, then a masked remainder.
        """
        fn, axis, most = self.fn, loop.axis, math.inf if span.most is None else span.most

        def vectors(start: Value, length: Value, count: int, masked: bool) -> Iterator[list[Point]]:
            is_single = length.known in range(1, count + 1)
            steps = fn.loop(start, start + length, count, opaque=True)
            with nullcontext(start) if is_single else steps as first:
                positions = fn.splat(first, count) + fn.vector(range(count), I64)
                left = length if is_single else start + length - first
                lanes = Lanes(axis, count, first, left if masked else None)
                yield [point.inside(axis, positions, lanes) for point in points]

        if not width:
            yield around.count if around else 0, most, self._scalars(loop, span, points, around)
            return
        length = fn.constant(most, I64) if span.is_exact else span.stop - span.start
        has_tail, whole = span.granule % width != 0, fn.constant(0, I64)
        if not has_tail or most >= width:
            whole = fn.max(length, 0) & -width if has_tail else length
            yield width, most / width, vectors(span.start, whole, width, masked=False)
        if has_tail:
            narrow = min(width, self.task.target.lanes(4))
            rest = length - whole
            is_ragged = span.granule % narrow != 0
            yield narrow, width / narrow, vectors(span.start + whole, rest, narrow, is_ragged)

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
                return accesses.holds(point.conditions(term.when))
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
            case ir.Padding():
                return accesses.padding(term.element, term.length, term.fill)
            case ir.Address():
                return accesses.address(self.task.pointers[term.buffer], term)
            case ir.Load():
                return scalars.from_memory(self._load(term, point, accesses), term.dtype)
            case ir.Store():
                value = scalars.to_memory(fn.splat(operands[0], count), term.dtype)
                if term in point.tiles:
                    fn.store(point.tiles[term], value)
                else:
                    pointer = self.task.pointers[term.buffer]
                    accesses.store(pointer, point.offset(term.offset), term.when, value)
                return None
        assert isinstance(term, ir.Checked)
        return self._checked(term, accesses, *operands)

    def _load(self, term: ir.Load, point: Point, accesses: Accesses) -> Value:
        element = scalars.memory_type(term.dtype)
        if point.lanes and term in point.tiles:
            return self.fn.load(point.tiles[term], element.times(point.lanes.count))
        key = (
            self.task.pointers[term.buffer],
            point.offset(term.offset),
            point.conditions(term.when),
        )
        if self._loaded is None:
            return accesses.load(*key, element)
        if key not in self._loaded:
            self._loaded[key] = accesses.load(*key, element)
        return self._loaded[key]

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
