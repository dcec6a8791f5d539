"""The sort template: a stable sort of keys with their positions, after a selection if few are kept.

A short row is sorted by ranks and a long one by radix, so no branch depends on a comparison.
"""

from __future__ import annotations

from typing import NamedTuple

from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.rows import Row, each_match, each_row
from anyshape.backends.llvm.ir import I64, VOID, Function, Type, Value
from anyshape.dims import Size, minimum
from anyshape.loops import SortKernel

WORK_PER_KEY = 30
_SPARE_CANDIDATES = 16
_DIGIT_BITS = 8
_RANKED_PER_VECTOR_BYTE = 4  # ranks take quadratic time, but in whole vectors


class Pairs(NamedTuple):
    keys: Row
    places: Row

    def put(self, position: Value, key: Value, place: Value) -> None:
        self.keys[position], self.places[position] = key, place

    def copy_from(self, source: Pairs, count: Value) -> None:
        for own, other in zip(self, source, strict=True):
            own.copy_from(other, count)


class Sorter:
    """Sorts up to `most` of the `keys` in place, and the places beside them."""

    def __init__(self, task: Task, keys: Row, most: Size) -> None:
        self.pairs = Pairs(keys, Row.scratch(task, I64, most))
        self._spare = [Row.scratch(task, row.element, most) for row in self.pairs]
        self._vector_bytes = task.target.vector_bytes

    def sort(self, count: Value) -> None:
        key, vector_bytes = self.pairs.keys.element, self._vector_bytes

        def body(fn: Function) -> None:
            *rows, count = fn.parameters
            pairs, spare = (Pairs(Row(rows[n], key), Row(rows[n + 1], I64)) for n in (0, 2))
            most_ranked = _RANKED_PER_VECTOR_BYTE * vector_bytes
            for is_short in fn.either(count <= most_ranked):
                if is_short:
                    _sort_by_ranks(pairs, spare, count, vector_bytes // key.bytes)
                else:
                    _sort_by_radix(pairs, spare, count)

        pointers = [row.pointer for row in (*self.pairs, *self._spare)]
        count.fn.call_routine(f"sort_{key.suffix}", VOID, [*pointers, count], body)


def emit_sort(kernel: SortKernel, entry: KernelFunction, new_task: NewTask) -> None:
    """Keys below the worst that is still kept gather at the row's start. Whenever those fill
    their room, they are sorted and cut back. In a long row, nearly all keys are only compared.
    """
    task, room = new_task(), minimum(kernel.length, 2 * kernel.count + _SPARE_CANDIDATES)
    fn, sorter = task.fn, Sorter(task, Row.private(task, kernel.keys, kernel.length), room)
    keys, places = sorter.pairs
    work = kernel.length + room * WORK_PER_KEY
    with each_row(task, entry, kernel.rows, work, kernel.count) as (row, sizes):
        length, count, full = map(sizes, (kernel.length, kernel.count, room))
        emit_nest(task, sizes, kernel.fill, {})
        with fn.loop(0, full) as position:
            places[position] = position
        sorter.sort(full)
        held, worst = fn.variable(count), fn.variable(keys[count - 1])

        def is_better(vector: Value) -> Value:
            return vector < fn.splat(worst.get(), vector.type.lanes)

        with each_match(keys, full, length, is_better) as position:
            sorter.pairs.put(held.get(), keys[position], position)
            held.set(held.get() + 1)
            with fn.when(held.get().eq(full)):
                sorter.sort(full)
                held.set(count)
                worst.set(keys[count - 1])
        with fn.when(held.get() > count):
            sorter.sort(held.get())
        Row(task.pointers[kernel.result], I64).after(row * count).copy_from(places, count)


def _sort_by_ranks(pairs: Pairs, spare: Pairs, count: Value, lanes: int) -> None:
    """A key's place is the number of keys that come before it."""
    fn, keys = count.fn, pairs.keys
    ranks = Row(fn.stack(keys.element, lanes), keys.element)
    with fn.loop(0, count, lanes) as first:
        own, last = keys.load(first, lanes), fn.min(first + lanes, count)
        before = fn.variable(0, own.type)

        def count_if(comes_before: Value) -> None:
            before.set(fn.select(comes_before, before.get() + 1, before.get()))

        with fn.loop(0, first) as other:
            count_if(fn.splat(keys[other], lanes) <= own)
        with fn.loop(first, last) as other:
            key, lane = fn.splat(keys[other], lanes), (other - first).to(keys.element)
            is_earlier = fn.splat(lane, lanes) < fn.vector(range(lanes), keys.element)
            count_if((key < own) | (key.eq(own) & is_earlier))
        with fn.loop(last, count) as other:
            count_if(fn.splat(keys[other], lanes) < own)
        ranks.store(0, before.get())
        with fn.loop(first, last) as position:
            spare.put(ranks[position - first].to(I64), keys[position], pairs.places[position])
    pairs.copy_from(spare, count)


def _sort_by_radix(pairs: Pairs, spare: Pairs, count: Value) -> None:
    """One counting sort for each digit of `key - least` in which the keys differ, lowest first."""
    fn, key = count.fn, pairs.keys.element
    unsigned, buckets = Type("u", key.bits), 1 << _DIGIT_BITS
    lowest, highest = fn.variable(pairs.keys[0]), fn.variable(pairs.keys[0])
    changed = fn.variable(0, key)
    with fn.loop(1, count) as position:
        each = pairs.keys[position]
        changed.set(changed.get() | each ^ pairs.keys[0])
        lowest.set(fn.min(each, lowest.get()))
        highest.set(fn.max(each, highest.get()))
    least, differing = lowest.get(), changed.get().to(unsigned)
    spread = (highest.get() - least).to(unsigned)
    starts = Row(fn.stack(I64, buckets), I64)
    pointers = [fn.variable(row.pointer) for row in (*pairs, *spare)]

    def side(first: int) -> Pairs:
        return Pairs(Row(pointers[first].get(), key), Row(pointers[first + 1].get(), I64))

    with fn.loop(0, key.bits, _DIGIT_BITS) as bit:
        shift = bit.to(unsigned)
        differs_by_here = (differing << (key.bits - _DIGIT_BITS - shift)).ne(0)

        def digit(number: Value) -> Value:
            return ((number - least).to(unsigned) >> shift & buckets - 1).to(I64)

        with fn.when(differs_by_here & (spread >> shift).ne(0)):
            source, target = side(0), side(2)
            fn.zero(starts.pointer, fn.constant(buckets * I64.bytes, I64))
            with fn.loop(0, count) as position:
                starts[digit(source.keys[position])] += 1
            total = fn.variable(0)
            with fn.loop(0, buckets) as bucket:
                size, starts[bucket] = starts[bucket], total.get()
                total.set(total.get() + size)
            with fn.loop(0, count) as position:
                each = source.keys[position]
                place = starts[digit(each)]
                starts[digit(each)] = place + 1
                target.put(place, each, source.places[position])
            for pointer, row in zip(pointers, (*target, *source), strict=True):
                pointer.set(row.pointer)
    with fn.when(side(0).keys.pointer.ne(pairs.keys.pointer)):
        pairs.copy_from(spare, count)
