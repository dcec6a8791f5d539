"""The templates that select positions: those of true elements, and non-maximum suppression."""

from __future__ import annotations

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.frame import KernelFunction, NewTask
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.rows import Row, each_match, each_row
from anyshape.backends.cpu.sort import WORK_PER_KEY, Sorter
from anyshape.backends.llvm.ir import BIT, I64, Value
from anyshape.loops.row_kernels import CompactKernel, SuppressionKernel, overlap


def emit_compaction(kernel: CompactKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task = new_task()
    fn, mask = task.fn, Row.private(task, kernel.private[0], kernel.length)
    result = Row(task.pointers[kernel.result], I64)
    with each_row(task, entry, (), kernel.length, kernel.count) as (_, sizes):
        emit_nest(task, sizes, kernel.fill, {})
        found, length, count = fn.variable(0), sizes(kernel.length), sizes(kernel.count)
        with (
            each_match(mask, 0, length, lambda vector: vector.ne(0)) as position,
            fn.when(found.get() < count),  # another thread may be writing to an input
        ):
            result[found.get()] = position
            found.set(found.get() + 1)


def emit_suppression(kernel: SuppressionKernel, entry: KernelFunction, new_task: NewTask) -> None:
    """Sorts a row's candidates, and compares each with the boxes that are picked so far."""
    task, length = new_task(), kernel.box.extent
    keys_buffer, box_buffer = kernel.private
    fn, keys, box = (
        task.fn,
        Row.private(task, keys_buffer, length),
        Row.private(task, box_buffer, 5),
    )
    sorter, excluded = Sorter(task, keys, length), 2 ** (keys.element.bits - 1) - 1
    picked = [Row.scratch(task, box.element, kernel.count) for _ in range(4)]
    lanes = task.target.lanes(box.element.bytes)
    work = length + kernel.count * WORK_PER_KEY
    with each_row(task, entry, kernel.rows, work, kernel.count) as (row, sizes):
        most = sizes(kernel.count)
        result = Row(task.pointers[kernel.result], I64).after(row * most)
        emit_nest(task, sizes, kernel.fill, {})
        candidates, tried, found = (fn.variable(0) for _ in range(3))
        with each_match(keys, 0, sizes(length), lambda vector: vector < excluded) as position:
            sorter.pairs.put(candidates.get(), keys[position], position)
            candidates.set(candidates.get() + 1)
        sorter.sort(candidates.get())
        with fn.forever() as leave:
            leave.unless((tried.get() < candidates.get()) & (found.get() < most))
            inner = sizes.inner()
            inner.values[kernel.box] = place = sorter.pairs.places[tried.get()]
            tried.set(tried.get() + 1)
            emit_nest(task, inner, kernel.describe, {})
            *edges, allowed = (fn.splat(box[n], lanes) for n in range(5))
            with fn.when(_is_clear(edges, allowed, picked, found.get())):
                for n, column in enumerate(picked):
                    column[found.get()] = box[n]
                result[found.get()] = place
                found.set(found.get() + 1)
        with fn.loop(found.get(), most) as unused:
            result[unused] = fn.constant(-1, I64)


def _is_clear(edges: list[Value], allowed: Value, others: list[Row], count: Value) -> Value:
    """Whether a box overlaps none of the first `count` others by more than `allowed`."""
    fn, lanes = count.fn, allowed.type.lanes
    is_clear, first = fn.variable(1, BIT), fn.variable(0)
    with fn.forever() as leave:
        leave.unless(is_clear.get() & (first.get() < count))
        theirs = [column.load(first.get(), lanes) for column in others]
        ratio = overlap(scalars.apply, edges, theirs, fn.constant(0, allowed.type))
        is_clear.set(~fn.any((ratio > allowed) & lanes_below(count - first.get(), lanes)))
        first.set(first.get() + lanes)
    return is_clear.get()
