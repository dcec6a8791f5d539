"""The Triton kernels of scatter mean and its gradient.

Adding rows atomically would read and write a target for each of its sources. So the forward pass
first lists each target's sources, and then reads each row once. A list has room for about twice
the mean; only the sources that find it full are added atomically, on a GPU in float64, since there
may be any number of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anyshape import kit
from anyshape.backends.triton.scalars import apply, fold, register_type
from anyshape.backends.triton.values import I32, I64, Value, Variable
from anyshape.dims import Size
from anyshape.graph.dtypes import widened
from anyshape.kit.device_kernel import DeviceKernel, Program
from anyshape.loops import Buffer, Failure
from anyshape.ops.scatter.layout import OUT_OF_RANGE, Layout

_SHORT_ROW = 32
_SHORTEST_LISTED_ROW, _LONGEST_LIST = 8, 64
_SOURCES_AT_ONCE = 4  # their loads are in flight together
_ENTRIES = 256


class _Tile(NamedTuple):
    rows: int
    columns: int
    multiple: int  # a known divisor of the row length
    when: list[Size]


def _tiles(k: DeviceKernel, tail: Size) -> Iterator[_Tile]:
    """The tiles for short rows and for long ones. An NPU moves long rows one at a time."""
    columns = k.lanes(tail, 8, 1) if k.device.is_gpu else 8
    yield _Tile(k.lanes(2**20, 1024, 256) // columns, columns, 1, [_SHORT_ROW - 1 - tail])
    columns = k.lanes(tail, 128, 64)
    for multiple, when in k.alignments(k.results[0].dtype.itemsize, tail):
        rows = 1024 // columns if k.device.is_gpu else 1
        yield _Tile(rows, columns, multiple, [tail - _SHORT_ROW, *when])


def _target_row(
    p: Program,
    layout: Layout,
    index: Buffer,
    entry: Value,
    is_there: Value,
    failure: Failure | None,
) -> tuple[Value, Value]:
    """The row that an entry of the index points at, and whether there is one."""
    before, length, after, _, targets = layout
    target = p.load(index, entry, is_there).to(I64)
    is_valid = (target >= 0) & (target < p.long(targets))
    if failure:
        p.report(failure, is_there & ~is_valid, target, targets)
    target = p.fn.where(is_valid, target, 0)  # wherever there is an entry, there is a target
    if before != 1:
        target += entry // p.long(length * after) * p.long(targets)
    return target * p.long(after) + entry % p.long(after), is_there & is_valid


class Gradient:
    """The operands of the gradient, and the steps of its line mode."""

    def __init__(self, k: DeviceKernel, call: kit.Call, layout: Layout) -> None:
        self.k, self.layout, (self.result,) = k, layout, k.results
        self.gradient, self.index, self.count = map(
            k.reads, (call.grad_out, call.index, call.count)
        )
        self.failure, self.wide = k.failure(OUT_OF_RANGE), register_type(self.gradient.dtype)

    def rows(self, p: Program, entry: Value, is_there: Value) -> tuple[Value, Value]:
        """The rows that entries of the index point at, and their counts."""
        row, _ = _target_row(p, self.layout, self.index, entry, is_there, self.failure)
        return row, p.fn.where(is_there, p.load(self.count, row, is_there).to(self.wide), 1)

    def divide(self, p: Program, source: Value, count: Value, place: Value, mask: Value) -> None:
        quotient = apply("div", p.load(self.gradient, source, mask).to(self.wide), count)
        p.store(self.result, place, quotient, mask, is_streamed=True)


def write_gradient(k: DeviceKernel, call: kit.Call, layout: Layout) -> None:
    """For a GPU, whose cache makes line mode the only one."""
    gradient = Gradient(k, call, layout)
    for tile in _tiles(k, layout.tail):
        # Even the indices of empty rows are checked.
        pieces = kit.maximum(kit.ceildiv(layout.tail, tile.columns), 1)
        with (
            k.routine("scatter_gradient", 2, tile.when) as p,
            p.grid(kit.ceildiv(layout.indices, tile.rows), pieces) as (group, piece),
        ):
            entry = p.line(tile.rows, 0) + group * tile.rows
            tail, is_there = p.long(layout.tail, tile.multiple), entry < p.long(layout.indices)
            row, count = gradient.rows(p, entry, is_there)
            column = p.line(tile.columns) + piece * tile.columns
            mask = is_there & (column < tail)
            gradient.divide(p, row * tail + column, count, entry * tail + column, mask)


def write_mean(k: DeviceKernel, call: kit.Call, layout: Layout) -> None:
    call.require(kit.le(layout.indices, 2**31 - 1), "index has more entries than int32 can count")
    mean = _Mean(k, call, layout)
    mean.clear()
    mean.list_sources()
    for tile in _tiles(k, layout.tail):
        mean.sum_lists(tile)
        mean.add_the_rest(tile)
        mean.divide_the_rest(tile)


class _Mean:
    def __init__(self, k: DeviceKernel, call: kit.Call, layout: Layout) -> None:
        self.k, self.layout, (result,) = k, layout, k.results
        self.src, self.index = k.reads(call.src), k.reads(call.index)
        self.out, self.failure = call.out and k.reads(call.out), k.failure(OUT_OF_RANGE)
        self.rows = layout.before * layout.targets * layout.after
        room = 2 * kit.ceildiv(layout.length, kit.maximum(layout.targets, 1)) + 12
        is_listed = layout.tail - _SHORTEST_LISTED_ROW
        self.room = kit.if_nonnegative(is_listed, kit.minimum(room, _LONGEST_LIST), 0)
        self.counts = k.workspace(np.int32, self.rows)
        self.lists = k.workspace(np.int32, self.rows * self.room)
        self.is_unlisted = k.workspace(np.int8, layout.indices)
        self.type = register_type(result.dtype)
        wide = np.float64 if k.device.is_gpu else widened(result.dtype)
        self.sums = k.workspace(wide, self.rows * layout.tail)  # of the rows whose lists are full

    def clear(self) -> None:
        with self.k.routine("scatter_clear", 1) as p, p.grid(kit.ceildiv(self.rows, 1024)) as (n,):
            row = p.line(1024) + n * 1024
            p.store(self.counts, row, 0, row < p.long(self.rows))

    def list_sources(self) -> None:
        count = self.layout.indices
        with self.k.routine("scatter_list", 1) as p, p.grid(kit.ceildiv(count, _ENTRIES)) as (n,):
            entry, room = p.line(_ENTRIES) + n * _ENTRIES, p.long(self.room)
            is_there = entry < p.long(count)
            row, is_valid = _target_row(p, self.layout, self.index, entry, is_there, self.failure)
            place = p.add_to(self.counts, row, p.fn.constant(1, I32), is_valid).to(I64)
            p.store(self.lists, row * room + place, entry, is_valid & (place < room))
            p.store(self.is_unlisted, entry, is_valid & (place >= room), is_there)

    def _divided(self, sums: Value, count: Value) -> Value:
        return apply("div", sums, sums.fn.map("tl.maximum", count, 1).to(sums.type))

    def sum_lists(self, tile: _Tile) -> None:
        groups = kit.ceildiv(self.rows, tile.rows)
        pieces = kit.ceildiv(self.layout.tail, tile.columns)
        with (
            self.k.routine("scatter_sum", 2, tile.when) as p,
            p.grid(groups, pieces) as (group, piece),
        ):
            fn, room, tail = p.fn, p.long(self.room), p.long(self.layout.tail, tile.multiple)
            row = p.line(tile.rows, 0) + group * tile.rows
            column = p.line(tile.columns) + piece * tile.columns
            is_row = row < p.long(self.rows)
            count, is_inside = p.load(self.counts, row, is_row), is_row & (column < tail)
            listed = fn.map("tl.minimum", count, room.to(I32))
            sums = Variable(fn.constant(0, self.type, (tile.rows, tile.columns)))
            if self.out:
                sums.set(p.load(self.out, row * tail + column, is_inside).to(self.type))
            with fn.loop(0, fold("max", listed, whole=True), _SOURCES_AT_ONCE) as first:
                places = [first + n for n in range(_SOURCES_AT_ONCE)]
                entries = [p.load(self.lists, row * room + n.to(I64), n < listed) for n in places]
                for place, entry in zip(places, entries, strict=True):
                    mask = (place < listed) & (column < tail)
                    source = p.load(self.src, entry.to(I64) * tail + column, mask)
                    sums.set(sums.get() + source.to(self.type))
            place, total = row * tail + column, sums.get()
            p.store(self.k.results[0], place, self._divided(total, count), is_inside)
            p.store(self.sums, place, total, is_inside & (count > listed))

    def add_the_rest(self, tile: _Tile) -> None:
        count, span = self.layout.indices, max(_ENTRIES, tile.rows)
        with (
            self.k.routine("scatter_rest", 2, tile.when) as p,
            p.grid(kit.ceildiv(count, span)) as (n,),
        ):
            fn, tail = p.fn, p.long(self.layout.tail, tile.multiple)

            def is_unlisted(entry: Value) -> Value:
                return p.load(self.is_unlisted, entry, entry < p.long(count)).ne(0)

            with (
                fn.when(fold("max", is_unlisted(p.line(span) + n * span), whole=True)),
                p.steps(p.long(span), tile.rows, 0) as (offset, _),
            ):
                entry = offset + n * span
                row, _ = _target_row(p, self.layout, self.index, entry, entry < p.long(count), None)
                is_left = is_unlisted(entry)
                with p.steps(tail, tile.columns) as (column, is_inside):
                    source = p.load(self.src, entry * tail + column, is_left & is_inside)
                    wide = source.to(register_type(self.sums.dtype))
                    p.add_to(self.sums, row * tail + column, wide, is_left & is_inside)

    def divide_the_rest(self, tile: _Tile) -> None:
        with (
            self.k.routine("scatter_divide", 2, tile.when) as p,
            p.grid(kit.ceildiv(self.rows, tile.rows)) as (group,),
        ):
            row, tail = p.line(tile.rows, 0) + group * tile.rows, p.long(self.layout.tail)
            count = p.load(self.counts, row, row < p.long(self.rows))
            is_full = count > p.long(self.room).to(I32)
            with (
                p.fn.when(fold("max", is_full, whole=True)),
                p.steps(tail, tile.columns) as (column, is_inside),
            ):
                place, mask = row * tail + column, is_full & is_inside
                mean = self._divided(p.load(self.sums, place, mask), count).to(self.type)
                p.store(self.k.results[0], place, mean, mask)
