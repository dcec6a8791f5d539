"""Plain loop kernels: each task takes an even share of the outer iterations of a nest."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from anyshape.backends.cpu.counting import ceil_div, count_of
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import NestEmitter, vector_width
from anyshape.backends.cpu.points import Point, Span
from anyshape.backends.llvm.ir import BIT, I64, Value
from anyshape.dims import atoms_of
from anyshape.loops import Load, LoopKernel, Nest, Store, Term
from anyshape.loops.schedule import Loop, Step, evaluations, nest_loops, schedule
from anyshape.loops.terms import Indirect, Reduce
from anyshape.loops.vectorization import own_cost
from anyshape.target import TargetMachine
from anyshape.tiling.threads import TASKS_PER_THREAD, useful_threads

_MOST_WORK_LOG2 = 24  # bounds a task, since a run can only be stopped between tasks
_OWNED_ROWS_LOG2 = 5  # rows are owned in runs, or prefetchers would take other threads' lines
_SHORT_LOOP = 1 << 16  # in scalar instructions
_GOLDEN_FRACTION = 40503  # of 2**16


def emit_loop_kernel(kernel: LoopKernel, entry: KernelFunction, new_task: NewTask) -> None:
    fn, one = entry.fn, entry.fn.constant(1, I64)
    for nest in kernel.nests:
        steps, task = schedule(nest), new_task()
        shared = _shared_loops(nest, steps)
        if target := _scattered_row(nest, steps):
            _emit_owned_rows(task, steps, *target)
        else:
            _emit_share(task, steps, shared)
        units = math.prod(
            (_count(entry, loop, _unit(loop, entry.target)) for loop in shared), start=one
        )
        sizes = entry.sizes.inner()
        work = sizes.named("work", _work(steps, entry))
        threads = sizes(useful_threads(work, entry.threads))
        # Every task runs through all of an ordered axis, so there should be few.
        each = 1 if nest.ordered else TASKS_PER_THREAD
        tasks = fn.select(threads > 1, threads * each, 1)
        if not nest.ordered:
            tasks = fn.max(tasks, sizes(work) >> _MOST_WORK_LOG2)
        tasks = fn.min(tasks, threads if target else units)
        is_empty = count_of(entry, nest.axes) <= 0
        task.launch(entry, fn.select(is_empty, 0, tasks), threads)


def _shared_loops(nest: Nest, steps: Sequence[Step]) -> list[Loop]:
    """Returns the loops that tasks may split: the unordered ones, up to one after a pass."""
    shared: list[Loop] = []
    for loop in nest_loops(steps):
        is_whole = loop.is_interleaved or loop.is_in_jam
        if is_whole or any(isinstance(step, Loop) for step in steps[:-1]):
            break
        if loop.axis not in nest.ordered:
            shared.append(loop)
        if loop.strip:
            break
        steps = loop.steps
    if len(shared) > 1 and _is_short(shared[-1]):  # whole, it has constant bounds and masks
        shared.pop()
    return shared


def _is_short(loop: Loop) -> bool:
    counts = list(evaluations([loop]))
    extents = [loop.axis.extent, *(x.axis.extent for x, _ in counts if isinstance(x, Reduce))]
    is_fixed = loop.is_vector and all(isinstance(extent, int) for extent in extents)
    is_innermost = loop is nest_loops([loop])[-1]
    return is_fixed and is_innermost and sum(own_cost(x) * n for x, n in counts) <= _SHORT_LOOP


def _scattered_row(nest: Nest, steps: Sequence[Step]) -> tuple[Loop, Term] | None:
    """Returns the innermost loop and a loaded position, if the loop writes one row there."""
    loops = nest_loops(steps)
    if len(loops) > 1 and len(nest.stores) == 1 and loops[0].axis in nest.ordered:
        for atom in atoms_of(nest.stores[0].offset):
            if isinstance(atom, Indirect) and loops[-1].axis not in atom.term.axes:
                return loops[-1], atom.term
    return None


def _emit_owned_rows(task: Task, steps: Sequence[Step], row_loop: Loop, position: Term) -> None:
    """Every task reads all positions and writes the rows that it owns, so updates keep their order.

    Owners are scattered by a hash, since a few neighbouring rows often take most updates.
    """

    def span(loop: Loop, point: Point) -> Span | None:
        if loop is not row_loop:
            return None
        fraction = (point.terms[position] >> _OWNED_ROWS_LOG2) * _GOLDEN_FRACTION & 0xFFFF
        whole = Span.over(loop.axis, point.sizes)
        is_owner = (fraction * task.count >> 16).eq(task.number)
        return dataclasses.replace(
            whole, stop=task.fn.select(is_owner, whole.stop, 0), is_exact=False
        )

    NestEmitter(task, span).emit(steps, task.sizes)


def _unit(loop: Loop, target: TargetMachine) -> int:
    return vector_width(loop, target) if loop.is_vector else loop.strip or 1


def _count(function: KernelFunction, loop: Loop, unit: int) -> Value:
    return ceil_div(function.sizes(loop.axis.extent), unit)


def _work(steps: Sequence[Step], entry: KernelFunction) -> Value:
    """Estimates the work in vector instructions. A line from memory counts as several."""
    work = entry.fn.constant(0, I64)
    for step in steps:
        if isinstance(step, Loop):
            count = _count(entry, step, entry.target.lanes(4) if step.is_vector else 1)
            work += (1 if step.strip else count) * _work(step.steps, entry)
        else:
            work += 4 if isinstance(step, Load | Store) else own_cost(step)
    return work


def _emit_share(task: Task, steps: Sequence[Step], shared: Sequence[Loop]) -> None:
    """The share is a range in the order of the loops, so only its first and last rows are cut."""
    fn, target = task.fn, task.target
    counts = [_count(task, loop, _unit(loop, target)) for loop in shared]
    units = math.prod(counts, start=fn.constant(1, I64))
    each, extra = units / task.count, units % task.count
    first = each * task.number + fn.min(task.number, extra)
    last = first + each + (task.number < extra).to(I64) - 1
    ends: dict[Loop, tuple[Value, Value]] = {}
    for loop, count in zip(reversed(shared), reversed(counts), strict=True):
        ends[loop] = first % count, last % count
        first, last = first / count, last / count

    def span(loop: Loop, point: Point) -> Span | None:
        if loop not in ends:
            return None
        at_start = at_end = fn.constant(1, BIT)
        for outer in shared[: shared.index(loop)]:
            position = (
                point.lanes.first
                if outer.is_vector and point.lanes
                else point.sizes.values[outer.axis]
            )
            position /= _unit(outer, target)
            at_start &= position.eq(ends[outer][0])
            at_end &= position.eq(ends[outer][1])
        unit, whole = _unit(loop, target), Span.over(loop.axis, point.sizes)
        stop = fn.select(at_end, fn.min((ends[loop][1] + 1) * unit, whole.stop), whole.stop)
        return Span(fn.select(at_start, ends[loop][0] * unit, 0), stop, whole.granule, whole.most)

    loops = nest_loops(steps)
    is_image = len(loops) > 2 and loops[-1].is_vector
    NestEmitter(task, span, {loops[-1]: loops[-2].axis} if is_image else {}).emit(steps, task.sizes)
