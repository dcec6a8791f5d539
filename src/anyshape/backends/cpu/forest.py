"""The template for ensembles of decision trees.

A step down a tree is two dependent loads and a comparison that no predictor can guess. So no step
branches, and several walks take turns, which hides both their latency and their cache misses.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.counting import ceil_div
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.rows import Row
from anyshape.backends.llvm.ir import F64, I64, U8, Type, Value
from anyshape.loops.functions import REDUCTIONS, identity_of
from anyshape.loops.row_kernels import CHILD, FEATURE, LOW, SPAN, ForestKernel
from anyshape.tiling.threads import useful_threads

_WALKS = 12  # at a time: each takes a register
# A task takes all its rows through a few trees at a time. The more rows, the fewer nodes miss.
_MOST_ROWS, _MOST_TASK_BYTES = 4096, 512 << 10
_DEEPEST_UNTESTED = 4  # for deeper trees it pays to test whether all walks have ended
_WORK_PER_STEP = 2
_LANES = 16


def emit_forest(kernel: ForestKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task, (staged,) = new_task(), kernel.private
    fn, features = task.fn, kernel.features
    row_bytes = features * staged.dtype.itemsize + kernel.targets * F64.bytes
    most = max(1, min(_MOST_ROWS, _MOST_TASK_BYTES // row_bytes))
    keys = Row.private(task, staged, most * features)
    rows = task.sizes(kernel.row.extent)
    share = ceil_div(rows, task.count)
    first = task.number * share
    count = fn.min(share, rows - first)
    result = Row(task.pointers[kernel.result], scalars.memory_type(kernel.result.dtype))
    totals = Row.scratch(task, F64, most * kernel.targets)
    with fn.loop(0, count) as row:
        sizes = task.sizes.inner()
        sizes.values[kernel.row] = first + row
        task.pointers[staged] = keys.after(row * features).pointer
        emit_nest(task, sizes, kernel.fill, {})
    with fn.loop(0, count * kernel.targets) as place:
        totals[place] = fn.constant(identity_of(kernel.kind, kernel.result.dtype), F64)

    groups = _Groups(task, kernel, keys, totals, count)
    size = min(_WALKS, kernel.trees)
    whole = kernel.trees - kernel.trees % size
    with fn.loop(0, whole, size) as tree:
        groups.emit(tree, size)
    if whole < kernel.trees:
        groups.emit(fn.constant(whole, I64), kernel.trees - whole)
    with fn.loop(0, count * kernel.targets) as place:
        result[first * kernel.targets + place] = totals[place].to(result.element)

    rows, sizes = entry.sizes(kernel.row.extent), entry.sizes
    work = sizes.named("work", rows * (kernel.trees * (kernel.depth + 1) * _WORK_PER_STEP))
    threads = sizes(useful_threads(work, entry.threads))
    tasks = ceil_div(rows, threads * most) * threads
    task.launch(entry, entry.fn.min(tasks, rows), threads)


class _Groups:
    """Takes a task's `count` rows through groups of trees."""

    def __init__(
        self, task: Task, kernel: ForestKernel, keys: Row, totals: Row, count: Value
    ) -> None:
        self._fn, self._kernel = task.fn, kernel
        self._keys, self._totals, self._count = keys, totals, count
        self._nodes, self._votes, self._firsts = (
            Row(task.pointers[buffer], scalars.memory_type(buffer.dtype))
            for buffer in (kernel.nodes, kernel.votes, kernel.firsts)
        )
        self._unsigned = Type("u", keys.element.bits)
        self._node_bytes = 4 * keys.element.bytes

    def emit(self, first_tree: Value, trees: int) -> None:
        """A small group takes several rows at once, of which the last may repeat."""
        fn, kernel, together = self._fn, self._kernel, _WALKS // trees
        with fn.loop(0, self._count, together) as first:
            rows = [first, *(fn.min(first + n, self._count - 1) for n in range(1, together))]
            keys = [self._keys.after(row * kernel.features) for row in rows]
            leaves = self._walk([(own, first_tree + n) for own in keys for n in range(trees)])
            for n, row in enumerate(rows):
                with fn.when(first + n < self._count):
                    self._vote(row, leaves[n * trees : (n + 1) * trees])

    def _field(self, place: Value, column: int) -> Value:
        """`place` is a node's offset in bytes, which addressing need not scale."""
        node = Row(self._fn.at(self._nodes.pointer, place, U8), self._unsigned)
        return node[column]

    def _walk(self, starts: Sequence[tuple[Row, Value]]) -> list[Value]:
        fn, depth = self._fn, self._kernel.depth
        places = [fn.variable(root * self._node_bytes) for _, root in starts]
        level, before = fn.variable(0), fn.variable(0)
        with fn.forever() as leave:
            for (keys, _), variable in zip(starts, places, strict=True):
                place = variable.get()
                key = keys[self._field(place, FEATURE).to(I64)].to(self._unsigned)
                is_outside = self._field(place, SPAN) < key - self._field(place, LOW)
                child = self._field(place, CHILD) + is_outside.to(self._unsigned)
                variable.set(child.to(I64) * self._node_bytes)
            level.set(level.get() + 1)
            leave.unless(level.get() < depth)
            if depth > _DEEPEST_UNTESTED:  # places only grow, so their sum tells if any has moved
                total = sum((place.get() for place in places), fn.constant(0, I64))
                leave.unless(total.ne(before.get()))
                before.set(total)
        return [place.get() for place in places]

    def _vote(self, row: Value, leaves: Sequence[Value]) -> None:
        kernel, votes = self._kernel, [self._field(leaf, LOW).to(I64) for leaf in leaves]
        totals = self._totals.after(row * kernel.targets)
        weights = [self._votes.after(vote * kernel.width) for vote in votes]
        if kernel.width == kernel.targets:
            self._combine(totals, weights)
        else:
            for vote, own in zip(votes, weights, strict=True):
                self._combine(totals.after(self._firsts[vote].to(I64)), [own])

    def _combine(self, totals: Row, weights: Sequence[Row]) -> None:
        def combine(start: Value | int, count: int) -> None:
            lanes = count if count > 1 else 0
            total = totals.load(start, lanes)
            for own in weights:
                total = scalars.apply(
                    REDUCTIONS[self._kernel.kind], total, own.load(start, lanes).to(F64)
                )
            totals.store(start, total)

        whole, rest = divmod(self._kernel.width, _LANES)
        if whole:
            with self._fn.loop(0, whole * _LANES, _LANES) as start:
                combine(start, _LANES)
        if rest:
            combine(whole * _LANES, rest)
