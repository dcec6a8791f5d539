"""Loops that the row templates share: tasks over rows, and a vectorized search within one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import MOST_LANES, lanes_below
from anyshape.backends.cpu.counting import bind_flat, ceil_div, count_of
from anyshape.backends.cpu.frame import KernelFunction, Task
from anyshape.backends.llvm.ir import BIT, I64, U64, Operand, Type, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Size
from anyshape.loops import Axis, Buffer
from anyshape.tiling.threads import useful_threads

_WORK_PER_TASK = 8192
_SEARCHED_BYTES = 128  # at each step


class Row:
    """An array of `element` in memory."""

    def __init__(self, pointer: Value, element: Type) -> None:
        self.fn, self.pointer, self.element = pointer.fn, pointer, element

    @classmethod
    def scratch(cls, task: Task, element: Type, count: Size) -> Row:
        """A row of the task's own. A vector that starts inside it may run past its end."""
        return cls(task.scratch((count + MOST_LANES) * element.bytes), element)

    @classmethod
    def private(cls, task: Task, buffer: Buffer, count: Size) -> Row:
        """The scratch row behind one of the kernel's private buffers."""
        row = cls.scratch(task, scalars.memory_type(buffer.dtype), count)
        task.pointers[buffer] = row.pointer
        return row

    def after(self, count: Operand) -> Row:
        return Row(self.fn.at(self.pointer, count, self.element), self.element)

    def __getitem__(self, position: Operand) -> Value:
        return self.load(position, 0)

    def __setitem__(self, position: Operand, value: Value) -> None:
        self.store(position, value)

    def load(self, position: Operand, lanes: int, mask: Value | None = None) -> Value:
        return self.fn.load(self.after(position).pointer, self.element.times(lanes), mask)

    def store(self, position: Operand, value: Value, mask: Value | None = None) -> None:
        self.fn.store(self.after(position).pointer, value, mask)

    def copy_from(self, source: Row, count: Value) -> None:
        self.fn.copy(self.pointer, source.pointer, count * self.element.bytes)


@contextmanager
def each_row(
    task: Task, entry: KernelFunction, rows: Sequence[Axis], work: Size, results: Size
) -> Iterator[tuple[Value, Sizes]]:
    """Loops over the task's share of `rows`, and then launches it, unless a row has no `results`.

    It yields the row's number and sizes. `work` is that of a row, in vector instructions.
    """

    def share(function: KernelFunction) -> Value:
        return _WORK_PER_TASK / (function.sizes(work) + 1) + 1

    first = task.number * share(task)
    with task.fn.loop(first, task.fn.min(first + share(task), count_of(task, rows))) as row:
        sizes = task.sizes.inner()
        bind_flat(sizes, rows, row)
        yield row, sizes
    count, sizes = count_of(entry, rows), entry.sizes
    tasks = entry.fn.select(sizes(results) > 0, ceil_div(count, share(entry)), 0)
    threads = useful_threads(sizes.named("work", count * sizes(work)), entry.threads)
    task.launch(entry, tasks, sizes(threads))


@contextmanager
def each_match(
    row: Row, start: Operand, stop: Value, test: Callable[[Value], Value]
) -> Iterator[Value]:
    """Loops over the positions in a scratch row whose elements pass `test`, which gets vectors."""
    fn, lanes = row.fn, min(_SEARCHED_BYTES // row.element.bytes, MOST_LANES)
    with fn.loop(start, stop, lanes) as first:
        passed = test(row.load(first, lanes))
        with fn.when(fn.any(passed)):
            inside = passed & lanes_below(stop - first, lanes)
            left = fn.variable(fn.bitcast(inside, Type("u", lanes)).to(U64))
            with fn.forever() as leave:
                bits = left.get()
                leave.unless(bits.ne(0))
                left.set(bits & bits - 1)
                yield first + fn.call("llvm.cttz.i64", I64, [bits, fn.constant(1, BIT)])
