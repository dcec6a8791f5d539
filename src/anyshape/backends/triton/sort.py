"""The Triton sort template. An element's place is the count of those before it, so it is stable.

Within a run, all pairs are compared, which keeps every core busy on a single row. Each later pass
merges 32 runs, and counts by a binary search in each. Runs hold positions, not keys, and only
as many as the result keeps: so TopK merges almost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.backends.triton import scalars
from anyshape.backends.triton.indices import Run
from anyshape.backends.triton.points import Point, Tile
from anyshape.backends.triton.routines import Routine, Scene, Writer, fitted
from anyshape.backends.triton.values import I32, I64, Value, Variable, all_of
from anyshape.dims import Size, ceildiv, dense_strides, flatten, minimum
from anyshape.loops import Axis, Buffer, SortKernel
from anyshape.loops.kernels import SORTED_RUN

_SIDE = 64
_WAYS, _MOST_PASSES = 32, 4  # the last pass merges however many runs are left


def sort_routines(kernel: SortKernel, scene: Scene) -> Iterator[Routine]:
    sort = _Sort(kernel, scene)
    yield sort.rank()
    for number in range(_MOST_PASSES if kernel.runs else 0):
        if scene.most([sort.axis]) > SORTED_RUN * _WAYS**number:
            yield sort.merge(number)


def _is_before(key: Value, position: Value, other_key: Value, other_position: Value) -> Value:
    return (key < other_key) | (key.eq(other_key) & (position < other_position))


class _Sort:
    def __init__(self, kernel: SortKernel, scene: Scene) -> None:
        self.kernel, self.scene = kernel, scene
        (self.key,) = kernel.fill.stores[0].operands
        (self.axis,) = kernel.fill.axes or (Axis.over(1, 0),)
        self.length, self.count = scene.opaque(kernel.length), scene.opaque(kernel.count)

    def rank(self) -> Routine:
        kernel, axis, scene = self.kernel, self.axis, self.scene
        lanes, writer = fitted(scene.most([axis]), _SIDE, 2), Writer(scene, "sort", 2)
        with Point(writer, _SIDE).tiled(Tile(kernel.rows), Tile([axis], lanes)) as point:
            fn, own = point.fn, point.runs[axis]
            mine, type = point.value(self.key), own.flat.type
            start, stop = fn.constant(0, type), point.size(self.length, type)
            if kernel.runs:
                start = scalars.fold("min", own.flat, whole=True) // SORTED_RUN * SORTED_RUN
                stop = fn.map("tl.minimum", start + SORTED_RUN, stop)
            counts = Variable(fn.constant(0, type, (lanes, lanes)))
            with point.starts(axis, lanes, start, stop) as first:
                other = point.run_at([axis], first, lanes, 1)
                theirs = point.at(other).value(self.key)
                counted = all_of(_is_before(theirs, other.flat, mine, own.flat), other.mask)
                assert counted is not None
                counts.set(counts.get() + counted.to(type))
            place = scalars.fold("sum", counts.get()).to(I64)
            self._store(point, own, place, start.to(I64) // SORTED_RUN, 0, not kernel.runs)
        return writer.finish([self.count - 1])

    def merge(self, number: int) -> Routine:
        """Pass `number`. A program places some elements of one run among those of its group."""
        kernel, writer = self.kernel, Writer(self.scene, "merge", 2)
        span, is_last = SORTED_RUN * _WAYS**number, number == _MOST_PASSES - 1
        runs, kept = ceildiv(self.length, span), minimum(self.count, span)
        blocks, fn, start = ceildiv(kept, _WAYS), writer.fn, Point(writer, _WAYS)
        with start.program(self.scene.count(kernel.rows) * runs * blocks) as item:
            rest, block = item // start.size(blocks, I32), item % start.size(blocks, I32)
            row, run = rest // start.size(runs, I32), (rest % start.size(runs, I32)).to(I64)
            point = start.at(start.block(Tile(kernel.rows), row))
            source = self._row(point, kernel.runs[number % 2], kernel.run_pitch)
            length, pitch = point.size(self.length, I64), point.size(kept, I64)

            def element(run: Value, place: Value) -> tuple[Run, Value]:
                """The position and the key at a place of a run, which may be past its end."""
                is_there = place < fn.map("tl.minimum", length - run * span, pitch)
                position = fn.load(source + run * pitch + place, is_there, stays_here=True)
                found = Run((self.axis,), position.to(point.counter_type([self.axis])), is_there)
                return found, point.at(found).value(self.key)

            own, mine = element(run, fn.lanes(_WAYS, 0, 2).to(I64) + block.to(I64) * _WAYS)
            group = fn.constant(0, I64) if is_last else run // _WAYS
            end = point.size(runs, I64) if is_last else (group + 1) * _WAYS
            place = Variable(fn.constant(0, I64, (_WAYS, 1)))
            with fn.loop(group * _WAYS, end, _WAYS) as first:
                others = fn.lanes(_WAYS, 1, 2).to(I64) + first
                before = Variable(fn.constant(0, I64, (_WAYS, _WAYS)))
                with fn.loop(0, fn.constant(span.bit_length(), I64)) as halvings:
                    probe = before.get() + (fn.constant(span, I64) >> halvings)
                    other, theirs = element(others, probe - 1)
                    moves = all_of(_is_before(theirs, other.flat, mine, own.flat), other.mask)
                    before.set(fn.where(moves, probe, before.get()))
                place.set(place.get() + scalars.fold("sum", before.get()))
            self._store(point, own, place.get(), group, number + 1, is_last)
        return writer.finish([self.length - span - 1])

    def _row(self, point: Point, buffer: Buffer, pitch: Size) -> Value:
        rows = self.kernel.rows
        strides = dense_strides([*(row.extent for row in rows), pitch])
        start = flatten([row.size for row in rows], strides[:-1])
        return point.address(point.writer.pointers[buffer], start)

    def _store(
        self, point: Point, own: Run, place: Value, run: Value, merges: int, is_last: bool
    ) -> None:
        """Writes positions to their places in `run`, or in the result if that is the only run."""
        kernel, span = self.kernel, SORTED_RUN * _WAYS**merges
        target = self._row(point, kernel.result, kernel.count)
        if not is_last:
            runs = self._row(point, kernel.runs[merges % 2], kernel.run_pitch)
            runs += run * point.size(minimum(self.count, span), I64)
            target = point.fn.where(point.size(self.length - span) > 0, runs, target)
        is_kept = all_of(own.mask, place < point.size(kernel.count, I64))
        point.fn.store(target + place, own.flat.to(I64), is_kept)
