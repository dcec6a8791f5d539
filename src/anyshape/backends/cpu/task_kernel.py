"""Emits the operator kit's kernels, which are written as statements."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import Accesses
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.panel_readers import LINE_BYTES
from anyshape.backends.llvm.ir import I64, U8
from anyshape.backends.llvm.sizes import Sizes
from anyshape.loops import Nest
from anyshape.loops.statements import Bind, For, OnlyIf, Prefetch, Statement, TaskKernel
from anyshape.runtime.abi import Header
from anyshape.tiling.threads import useful_threads

_MOST_PREFETCHED_BYTES = 1024  # beyond this, the hardware prefetcher takes over


def emit_task_kernel(kernel: TaskKernel, entry: KernelFunction, new_task: NewTask) -> None:
    for phase in kernel.phases:
        task = new_task()
        for buffer, count in phase.locals:
            element = scalars.memory_type(buffer.dtype)
            in_register = count == 1  # SROA promotes it
            task.pointers[buffer] = (
                task.fn.stack(element, 1) if in_register else task.scratch(count * element.bytes)
            )
        task.sizes.values[phase.task] = task.number
        _emit(task, task.sizes.inner(), phase.body)
        sizes = entry.sizes.inner()
        threads = sizes(useful_threads(sizes.named("work", phase.work), entry.threads))
        task.launch(entry, sizes(phase.task.extent), threads)
        with entry.fn.when(entry.frame[Header.STATUS].ne(0)):  # later phases may trust the checks
            entry.fn.ret()


def _emit(task: Task, sizes: Sizes, body: Sequence[Statement]) -> None:
    fn = task.fn
    for statement in body:
        match statement:
            case Nest():
                emit_nest(task, sizes, statement, {})
            case Bind():
                sizes.values[statement.variable] = fn.load(task.pointers[statement.source], I64)
            case Prefetch():
                element = scalars.memory_type(statement.buffer.dtype)
                first = fn.at(task.pointers[statement.buffer], sizes(statement.offset), element)
                size = fn.min(sizes(statement.count) * element.bytes, _MOST_PREFETCHED_BYTES)
                with fn.loop(0, size, LINE_BYTES) as byte:
                    fn.prefetch(fn.at(first, byte, U8), level=2)
            case For():
                start, stop, step = map(sizes, (statement.start, statement.stop, statement.step))
                with fn.loop(start, stop, fn.max(step, 1)) as position:
                    inner = sizes.inner()
                    inner.values[statement.variable] = position
                    _emit(task, inner, statement.body)
            case OnlyIf():
                with fn.when(Accesses(sizes, None).holds(statement.when)):
                    _emit(task, sizes.inner(), statement.body)
