"""The sort template: a stable merge sort of each row's positions, by their keys."""

from __future__ import annotations

from anyshape.backends.cpu.counting import bind_flat, ceil_div, count_of
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.llvm.cells import Cells
from anyshape.backends.llvm.ir import I64, Function, Value
from anyshape.loops import SortKernel
from anyshape.tiling.threads import useful_threads

_WORK_PER_KEY = 50
_KEYS_PER_TASK = 1024


def emit_sort(kernel: SortKernel, entry: KernelFunction, new_task: NewTask) -> None:
    fn, sizes, task = entry.fn, entry.sizes, new_task()
    _emit_task(kernel, task)
    rows = count_of(entry, kernel.rows)
    work = sizes.named("work", rows * sizes(kernel.length) * _WORK_PER_KEY)
    tasks = fn.select(sizes(kernel.count) > 0, ceil_div(rows, _rows_per_task(kernel, entry)), 0)
    task.launch(entry, tasks, sizes(useful_threads(work, entry.threads)))


def _rows_per_task(kernel: SortKernel, function: KernelFunction) -> Value:
    return _KEYS_PER_TASK / (function.sizes(kernel.length) + 1) + 1


def _emit_task(kernel: SortKernel, task: Task) -> None:
    fn = task.fn
    length, count = task.sizes(kernel.length), task.sizes(kernel.count)
    keys, first, second = (task.scratch(kernel.length * I64.bytes) for _ in range(3))
    task.pointers[kernel.keys] = keys
    each = _rows_per_task(kernel, task)
    top = task.number * each
    with fn.loop(top, fn.min(top + each, count_of(task, kernel.rows))) as row:
        sizes = task.sizes.inner()
        bind_flat(sizes, kernel.rows, row)
        emit_nest(task, sizes, kernel.fill, {})
        with fn.loop(0, length) as position:
            Cells(first)[position] = position
        source, target, run = fn.variable(first), fn.variable(second), fn.variable(1)
        with fn.forever() as leave:
            leave.unless(run.get() < length)
            sorted_runs, merged = source.get(), target.get()
            with fn.loop(0, length, run.get() * 2) as start:
                _merge(
                    fn,
                    Cells(keys),
                    Cells(sorted_runs),
                    Cells(merged),
                    start,
                    run.get(),
                    length,
                    count,
                )
            source.set(merged)
            target.set(sorted_runs)
            run.set(run.get() * 2)
        fn.copy(
            fn.at(task.pointers[kernel.result], row * count, I64), source.get(), count * I64.bytes
        )


def _merge(
    fn: Function,
    keys: Cells,
    source: Cells,
    target: Cells,
    start: Value,
    run: Value,
    length: Value,
    count: Value,
) -> None:
    """Only the first `count` of any run can be among the first of all, so only they are merged."""
    middle, end = fn.min(start + run, length), fn.min(start + run * 2, length)
    left, right = fn.variable(start), fn.variable(middle)
    with fn.loop(start, fn.min(end, start + count)) as place:
        i, j = left.get(), right.get()
        a, b = source[fn.select(i < middle, i, start)], source[fn.select(j < end, j, start)]
        takes_left = (j >= end) | ((i < middle) & (keys[a] <= keys[b]))
        target[place] = fn.select(takes_left, a, b)
        left.set(i + takes_left.to(I64))
        right.set(j + (~takes_left).to(I64))
