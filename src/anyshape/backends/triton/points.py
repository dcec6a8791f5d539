"""Emits Triton code for terms over a block of positions, on demand. A reduction becomes a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anyshape.backends.scalars import two_sum
from anyshape.backends.triton import scalars
from anyshape.backends.triton.indices import Indices, Run
from anyshape.backends.triton.routines import Writer, fitted
from anyshape.backends.triton.values import I32, I64, Operand, Type, Value, Variable, all_of
from anyshape.dims import Size, ceildiv, product
from anyshape.loops import Axis, Buffer
from anyshape.loops import terms as ir
from anyshape.loops.access import is_contiguous
from anyshape.loops.functions import LONGEST_PLAIN_SUM, identity_of
from anyshape.tiling.shares import Shares

_SHORT_LOOP = 8

# What a template has computed in place of a private buffer, at the offset of a load.
Given = Callable[["Point", ir.Load], Value]


class Tile(NamedTuple):
    """A tile: each program takes `lanes` positions of `axes`, along `dimension` of its blocks."""

    axes: Sequence[Axis]
    lanes: int = 1
    dimension: int = 0


def bare(term: ir.Term) -> ir.Term:
    """What `term` broadcasts, or else `term`."""
    while isinstance(term, ir.Broadcast):
        term = term.operands[0]
    return term


def wants_lanes(axis: Axis, roots: Sequence[ir.Term]) -> bool:
    """Whether a loop should take a block at each step. Of nested loops, only one can."""
    terms = [term for term in ir.walk(roots) if axis in term.axes]
    if any(isinstance(t, ir.Reduce) and wants_lanes(t.axis, t.operands) for t in terms):
        return False
    is_short = isinstance(axis.extent, int) and axis.extent <= _SHORT_LOOP
    return not is_short or any(walks_along(term, axis) for term in terms)


def walks_along(term: ir.Term, axis: Axis) -> bool:
    """Whether `term` touches neighbouring elements of memory along `axis`."""
    is_access = isinstance(term, ir.Load | ir.Store) and axis in term.axes
    return is_access and is_contiguous(term.sizes[0], axis)


class Point(Indices):
    """A place in a routine, with all that has a value there.

    Loops that take blocks put `least_lanes` to `most_lanes` lanes on the last dimension.
    """

    def __init__(self, writer: Writer, most_lanes: int = 1, least_lanes: int = 1) -> None:
        super().__init__(writer, {})
        self._lanes = most_lanes, least_lanes
        self.values: dict[ir.Term, Value] = {}
        self.given: dict[Buffer, Given] = {}

    def at(self, *runs: Run) -> Point:
        """A point with more axes bound. They may shadow outer loops over the same axes."""
        inner = Point(self.writer, *self._lanes)
        bound = {axis: run for run in runs for axis in run.axes}
        inner.runs, inner.given = self.runs | bound, self.given
        inner.values = {t: value for t, value in self.values.items() if t.axes.isdisjoint(bound)}
        return inner

    @contextmanager
    def program(self, count: Size) -> Iterator[Value]:
        """Yields the index of a work item. An NPU has one program per core, with a run of items."""
        device = self.scene.device
        if device.is_gpu:
            self.writer.programs = count
            yield self.fn.call("tl.program_id", I32, (), 0)
        else:
            with self.fn.loop(*self.share(Shares.of(count, device.cores), I32)) as item:
                yield item

    def share(self, shares: Shares, type: Type = I64) -> tuple[Value, Value]:
        """Launches a program for each core of `shares`. Returns its first unit, and its end."""
        self.writer.programs = shares.cores
        core = self.fn.call("tl.program_id", I32, (), 0).to(type)
        small, big_cores = self.size(shares.small, type), self.size(shares.big_cores, type)
        first, end = (n * small + self.fn.map("tl.minimum", n, big_cores) for n in (core, core + 1))
        return first, end

    def blocks(self, tile: Tile) -> Size:
        return ceildiv(self.scene.count(tile.axes), tile.lanes)

    def block(self, tile: Tile, number: Value) -> Run:
        first = number.to(self.counter_type(tile.axes)) * tile.lanes
        return self.run_at(tile.axes, first, tile.lanes, tile.dimension)

    @contextmanager
    def tiled(self, *tiles: Tile) -> Iterator[Point]:
        """Distributes the tiles over programs. The last tile varies fastest."""
        counts = [self.blocks(tile) for tile in tiles]
        with self.program(product(counts)) as number:
            runs = []
            for place, (tile, count) in reversed(list(enumerate(zip(tiles, counts, strict=True)))):
                own = number % self.size(count, I32) if place else number
                number = number // self.size(count, I32) if place else number
                runs.append(self.block(tile, own))
            yield self.at(*runs)

    @contextmanager
    def starts(
        self, axis: Axis, lanes: int, start: Operand = 0, stop: Value | None = None
    ) -> Iterator[Value]:
        """The first position of each step along `axis`. One step needs no loop.

        Steps from `stop` on may be left out. `start` is a multiple of `lanes` inside the axis.
        """
        type = self.counter_type([axis])
        if self.is_one_step(axis, lanes):
            yield self.fn.constant(0, type)
        else:
            end = self.size(axis.extent, type) if stop is None else stop.to(type)
            with self.fn.loop(start, end, lanes) as first:
                if lanes > 1 and self.fn.for_gpu:
                    first = self.fn.call("tl.multiple_of", type, (), first, lanes)
                yield first

    def is_one_step(self, axis: Axis, lanes: int) -> bool:
        low, high = self.scene.interval(axis.extent)
        return 1 <= low <= high <= lanes

    @contextmanager
    def loop(self, axis: Axis, lanes: int) -> Iterator[Point]:
        with self.starts(axis, lanes) as first:
            yield self.at(self.run_at([axis], first, lanes, self.writer.rank - 1))

    def lanes_for(self, axis: Axis, roots: Sequence[ir.Term]) -> int:
        around = frozenset().union(*(root.axes for root in roots)).intersection(self.runs) - {axis}
        is_taken = self.shape(around)[-1:] not in ((), (1,))
        if is_taken or not wants_lanes(axis, roots):
            return 1
        return fitted(self.scene.most([axis]), *self._lanes)

    def hoist(self, roots: Sequence[ir.Term], inner: Sequence[Axis]) -> None:
        """Evaluates the reductions and checks that are invariant in the loops over `inner`."""
        bound = self.runs.keys() - inner
        for term in ir.walk(roots):
            if isinstance(term, ir.Reduce | ir.Checked) and term.axes <= bound:
                self.value(term)

    def run(self, stores: Sequence[ir.Store], axes: Sequence[Axis] = ()) -> None:
        """Runs `stores` in loops over `axes`, of which the last may take blocks."""
        with ExitStack() as loops:
            point = self
            for place, axis in enumerate(axes):
                point.hoist(stores, axes[place:])
                lanes = point.lanes_for(axis, stores) if axis is axes[-1] else 1
                point = loops.enter_context(point.loop(axis, lanes))
            for store in stores:
                value = scalars.to_memory(point.value(store.operands[0]), store.dtype)
                self.fn.store(point.place(store), value, point.mask(store.axes, store.when))

    def place(self, access: ir.Load | ir.Store) -> Value:
        return self.address(self.writer.pointers[access.buffer], access.offset)

    def value(self, term: ir.Term) -> Value:
        def missing(term: ir.Term) -> Sequence[ir.Term]:
            return () if term in self.values or isinstance(term, ir.Reduce) else term.inputs

        for part in ir.postorder([term], missing):
            if part not in self.values:
                self.values[part] = self._evaluate(part)
        return self.values[term]

    def _evaluate(self, term: ir.Term) -> Value:
        if isinstance(term, ir.Reduce):
            return self._reduce(term)
        operands = [self.values[operand] for operand in term.operands]
        match term:
            case ir.Literal():
                return self.fn.constant(term.value, scalars.register_type(term.dtype))
            case ir.Index():
                return self.size(term.size, I64)
            case ir.Test():
                holds = self.mask(frozenset(), term.when)
                assert holds is not None
                return holds
            case ir.Broadcast():
                return operands[0]
            case ir.Apply():
                return scalars.apply(term.function, *operands)
            case ir.Convert():
                return scalars.convert(operands[0], term.dtype)
            case ir.Reinterpret():
                bits = scalars.to_memory(operands[0], term.operands[0].dtype)
                stored = bits.bits_as(scalars.memory_type(term.dtype))
                return scalars.from_memory(stored, term.dtype)
            case ir.Load() if term.buffer in self.given:
                return self.given[term.buffer](self, term)
            case ir.Load():
                return scalars.from_memory(self._load(term), term.dtype)
        assert isinstance(term, ir.Checked), term
        return self._checked(term, *operands)

    def _load(self, load: ir.Load) -> Value:
        fn, mask = self.fn, self.mask(load.axes, load.when)
        if fn.for_gpu or not self.shape(ir.axes_of(load.when)):
            return fn.load(self.place(load), mask, load.buffer in self.scene.written)
        # An NPU's masks only cut off the end of a block. It reads every lane of any other.
        place = self.writer.pointers[load.buffer] + fn.where(mask, self.size(load.offset), 0)
        return fn.load(place, mask, load.buffer in self.scene.written)

    def _reduce(self, term: ir.Reduce) -> Value:
        axis, (body,) = term.axis, term.operands
        self.hoist([body], [axis])
        lanes = self.lanes_for(axis, [body])
        line = self.fn.lanes(lanes, self.writer.rank - 1, self.writer.rank) if lanes > 1 else None
        total = Accumulator(self, term, line)
        with self.loop(axis, lanes) as inner:
            total.add(inner)
        return total.result()

    def _checked(self, term: ir.Checked, value: Value, ok: Value) -> Value:
        bad = all_of(~ok, self.mask(term.axes, term.when))
        assert bad is not None
        self.report(term.failure, bad, value, term.limit)
        return self.fn.where(ok, value, 1)

    def report(self, failure: ir.Failure, bad: Value, value: Value, limit: Size = 0) -> None:
        """Records a failure where `bad`: the limit plus one, so never zero, and a bad value."""
        fn, record = self.fn, self.writer.records[failure]
        with fn.when(scalars.fold("max", bad, whole=True)):
            here = fn.ordered(bad.type, bad.shape, bad.name)  # what follows from it stays in here
            culprits = fn.where(here, value.to(I64), -(2**63))
            fn.store(record + 1, scalars.fold("max", culprits, whole=True))
            fn.store(record, self.size(limit, I64) + 1)


class Accumulator:
    """A reduction under way. It is kept lane by lane, and folded once, after its loop."""

    def __init__(self, point: Point, term: ir.Reduce, line: Value | None) -> None:
        self._term, self._has_lanes = term, line is not None
        self._identity = identity_of(term.kind, term.dtype)
        outer = point.shape(term.axes)
        self._shape = outer if line is None else (*(outer or line.shape)[:-1], line.shape[-1])
        lanes = 1 if line is None else line.shape[-1]
        self._is_one_step = point.is_one_step(term.axis, lanes)
        start = point.fn.constant(self._identity, scalars.register_type(term.dtype), self._shape)
        self._total = Running(term.kind, start, point.scene.most([term.axis]) / lanes)

    def add(self, inner: Point) -> None:
        term = self._term
        value = inner.value(term.operands[0])
        value = inner.fn.where(inner.runs[term.axis].mask, value, self._identity)
        if self._is_one_step and term.kind != "max_number":  # which must drop NaN
            self._total.set(value)
        else:
            self._total.add(value)

    def result(self) -> Value:
        total = self._total.get()
        return scalars.fold(self._term.kind, total) if self._has_lanes else total


class Running(Variable):
    """The total that a loop of up to `most_steps` carries. A long sum of floats is compensated."""

    def __init__(self, kind: str, identity: Value, most_steps: float) -> None:
        super().__init__(identity)
        may_drift = kind == "sum" and identity.type.is_float and most_steps > LONGEST_PLAIN_SUM
        self._kind, self._lost = kind, Variable(identity) if may_drift else None

    def add(self, value: Value) -> None:
        if self._lost is None:
            self.set(scalars.combine(self._kind, self.get(), value))
        else:
            total, lost = two_sum(self.get(), value + self._lost.get())
            self.set(total)
            self._lost.set(lost)
