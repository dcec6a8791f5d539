"""The CPU's attention template. A task is a block of the queries of one head.

A thread packs a head's keys and values while it multiplies its first tile of rows by them. If
that tile is the only one, as in decoding, they are read in place or pass through the first-level
cache. Scores exist for one tile at a time, so memory is linear in the length, and the row-wise work
between the matmuls runs in the cache.

One tile of rows with many keys is split by blocks of keys instead. Each step is then a launch of
its own, and the scores and each block's sums lie in a workspace.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import partial

from anyshape.backends.cpu import scalars, streamed_attention
from anyshape.backends.cpu.accesses import MOST_LANES, lanes_below
from anyshape.backends.cpu.counting import bind_flat, ceil_div, count_of, row_tiles
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.nests import NestEmitter, emit_nest
from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.cpu.panel_sources import RowTile, transposed_source
from anyshape.backends.cpu.points import Span
from anyshape.backends.cpu.prefetching import prefetch_row
from anyshape.backends.cpu.rounded_attention import FEWEST_KEYS, FEWEST_ROWS, RoundedAttention
from anyshape.backends.cpu.streamed_attention import Streamed
from anyshape.backends.llvm.cells import Cells
from anyshape.backends.llvm.ir import BIT, F32, I32, I64, Function, Value
from anyshape.dims import Size, if_nonnegative
from anyshape.loops import AttentionKernel, Nest
from anyshape.loops.dots import select_dot
from anyshape.loops.kernels import MODERATE
from anyshape.loops.schedule import schedule
from anyshape.loops.weight_formats import FORMATS
from anyshape.tiling.matmul import (
    KEY_BLOCK,
    SUMMED_AT_ONCE,
    AttentionPlan,
    Tile,
    attention_tile,
    plan_attention,
)

_STREAMED_VALUES = 32
_UNKNOWN = -1
_MOST_PREFETCHED_KEYS, _WIDEST_PREFETCHED = 512, 256


class _Step(IntEnum):
    SCORE = 0
    WEIGH = 1
    MIX = 2
    FINISH = 3


def emit_attention(kernel: AttentionKernel, entry: KernelFunction, new_task: NewTask) -> None:
    tile, task = attention_tile(entry.target, kernel.dtype.itemsize), new_task()
    fn, sizes, plan = entry.fn, entry.sizes, _plan(kernel, entry, tile)
    heads, is_split = count_of(entry, kernel.batch), sizes(plan.key_blocks) > 1
    with fn.loop(0, fn.select(is_split, fn.constant(len(_Step), I64), 1)) as phase:
        plan = task.adopt(entry, plan._replace(phase=sizes.named("phase", phase)))
        _Attention(kernel, task, tile).emit(plan)
        tasks = heads * sizes(plan.row_blocks * plan.key_blocks)
        tasks = fn.select(sizes(kernel.column.extent) > 0, tasks, 0)
        split_heads = sizes.named("split heads", fn.select(is_split, heads, 0))
        workspace = split_heads * _workspace_of_head(kernel, plan) * kernel.dtype.itemsize
        task.launch(entry, tasks, sizes(plan.threads), workspace)


def _workspace_of_head(kernel: AttentionKernel, plan: AttentionPlan) -> Size:
    return kernel.row.extent * (kernel.score_pitch + plan.key_blocks * kernel.value_pitch)


def _plan(kernel: AttentionKernel, function: KernelFunction, tile: Tile) -> AttentionPlan:
    named = function.sizes.named
    return plan_attention(
        tile,
        named("batch", count_of(function, kernel.batch)),
        named("rows", kernel.row.extent),
        named("keys", kernel.key.extent),
        named("depths", kernel.depth + kernel.column.extent),
        function.threads,
    )


class _Attention:
    def __init__(self, kernel: AttentionKernel, task: Task, tile: Tile) -> None:
        self.kernel, self.task, self.tile, self.fn = kernel, task, tile, task.fn
        self.element = scalars.memory_type(kernel.dtype)
        self.micro = MicroKernel(
            tile, select_dot(kernel.dtype, task.target), FORMATS[kernel.dtype.name]
        )
        self.depth, self.keys, self.score_pitch, self.value_pitch = map(
            task.sizes, (kernel.depth, kernel.key.extent, kernel.score_pitch, kernel.value_pitch)
        )
        rows = task.sizes.named("rows", kernel.row.extent)
        self.streams = task.sizes(rows) <= tile.rows

        def room(count: Size) -> Value:
            return task.scratch(count * self.element.bytes)

        def held(streamed: int, every: Size) -> Size:
            return if_nonnegative(tile.rows - rows, streamed, every)

        self.queries, self.sums = (room(tile.rows * n) for n in (kernel.depth, kernel.value_pitch))
        self.scores = room(tile.rows * kernel.score_pitch)
        self.staged = room(tile.width * kernel.depth + tile.lanes)
        # The transposition writes whole squares, so the last may reach past the last panel.
        self.panels = room(
            held(tile.width, kernel.score_pitch) * kernel.depth + tile.lanes * tile.width
        )
        self.values = room(held(_STREAMED_VALUES, kernel.key.extent) * kernel.value_pitch)
        # Whether the keys and values that this thread has packed are moderate: 0, 1 or unknown.
        self.verdict = Cells(task.scratch(I64.bytes))
        self.rounded = RoundedAttention(kernel, task, tile) if kernel.may_round else None

    def _ways(self) -> Iterator[RoundedAttention | None]:
        """Emits the branch for heads that multiply in int16, if there are any, and the other."""
        for rounds in self.fn.either(self.rounds) if self.rounded else [False]:
            yield self.rounded if rounds else None

    def _in_place(self, hook: Nest) -> Iterator[Streamed | None]:
        """Emits the branch that reads the hook's operand where it is, if it can, and the other."""
        streamed = Streamed.of(self.task, hook)
        pays = self.streams & (self.keys >= streamed_attention.FEWEST_KEYS)
        for is_streamed in self.fn.either(pays) if streamed else [False]:
            yield streamed if is_streamed else None

    def emit(self, plan: AttentionPlan) -> None:
        kernel, task, fn, sizes = self.kernel, self.task, self.fn, self.task.sizes
        row_blocks, block_rows = sizes(plan.row_blocks), sizes(plan.block_rows)
        key_blocks, phase = sizes(plan.key_blocks), sizes(plan.phase)
        head = self.head = task.number / (row_blocks * key_blocks)
        is_whole, block = key_blocks <= 1, task.number % key_blocks
        bind_flat(sizes, kernel.batch, head)
        start, stop = fn.constant(0, I64), sizes(kernel.row.extent)
        if kernel.live:
            ranges = task.pointers[kernel.ranges] = task.scratch(3 * I32.bytes)
            emit_nest(task, sizes, kernel.live, {})
            start, stop, self.keys = (fn.load(fn.at(ranges, n, I32), I32).to(I64) for n in range(3))
        self.rounds = (stop - start >= FEWEST_ROWS) & (self.keys >= FEWEST_KEYS)
        top, last_top = (start + n % row_blocks * block_rows for n in (task.number, task.previous))
        is_packed = (task.previous >= 0) & (task.previous / row_blocks).eq(head) & (last_top < stop)
        is_new, bottom = self.streams | ~is_packed, fn.min(top + block_rows, stop)
        shared = fn.at(task.workspace, head * sizes(_workspace_of_head(kernel, plan)), self.element)
        self.scores = fn.select(is_whole, self.scores, shared)
        block_sums = sizes(kernel.row.extent) * self.value_pitch
        sums = fn.at(shared, sizes(kernel.row.extent) * self.score_pitch, self.element)
        self.sums = fn.select(is_whole, self.sums, fn.at(sums, block * block_sums, self.element))

        def takes(step: _Step) -> Value:
            is_own = phase.eq(step) & (block.eq(0) if step in (_Step.WEIGH, _Step.FINISH) else 1)
            return is_whole | is_own

        with fn.when(top < stop), row_tiles(fn, top, bottom, self.tile.rows) as tile:
            number, first, end = tile
            rows, packs = Span(first, end), is_new & number.eq(0)
            for buffer, memory, pitch in (
                (kernel.queries, self.queries, self.depth),
                (kernel.scores, self.scores, self.score_pitch),
                (kernel.tile, self.sums, self.value_pitch),
            ):
                task.pointers[buffer] = fn.at(memory, -(first * pitch), self.element)
            with fn.when(takes(_Step.SCORE) & (self.depth > 0)):
                emit_nest(task, sizes, kernel.q, {kernel.row: rows})
            keys = self._visible(kernel.visible, rows, packs) if kernel.visible else self.keys
            low = block * KEY_BLOCK
            own = Span(low, fn.select(is_whole, keys, fn.min(low + KEY_BLOCK, keys)))
            with fn.when(takes(_Step.SCORE)):
                for streamed in self._in_place(kernel.k):
                    if streamed:
                        scores = Matrix(self.scores, self.score_pitch)
                        streamed.score(end - first, self.queries, own, scores)
                    else:
                        self._score(end - first, own, packs)
            with fn.when(takes(_Step.WEIGH) & (keys > 0)):
                self._weigh(rows, keys)
            with fn.when(takes(_Step.MIX)):
                for streamed in self._in_place(kernel.v):
                    if streamed:
                        weights = Matrix(self.scores, self.score_pitch)
                        streamed.mix(end - first, weights, own, Matrix(self.sums, self.value_pitch))
                    else:
                        self._mix(end - first, own, packs)
            with fn.when(takes(_Step.FINISH)):
                self._add_blocks(key_blocks, block_sums)
                emit_nest(task, sizes, kernel.epilogue, {kernel.row: rows})

    def _add_blocks(self, count: Value, size: Value) -> None:
        """Adds the sums of the other blocks of keys to those of the first, in order."""
        fn, vector = self.fn, self.element.times(self.tile.lanes)
        with fn.loop(1, count) as block, fn.loop(0, size, self.tile.lanes) as place:
            total, part = (fn.at(self.sums, n, self.element) for n in (place, block * size + place))
            fn.store(total, fn.load(total, vector) + fn.load(part, vector))

    def _visible(self, hook: Nest, rows: Span, packs: Value) -> Value:
        """Returns how many keys `rows` need. Skipping whole vectors of zeros changes no bit."""
        fn, task, count = self.fn, self.task, self.fn.variable(self.keys)
        ends = task.scratch(self.tile.rows * I32.bytes)
        task.pointers[self.kernel.ends] = fn.at(ends, -rows.start, I32)
        for is_packing in fn.either(packs):
            if is_packing:
                self.verdict[0] = _UNKNOWN
                continue
            emit_nest(task, task.sizes, hook, {self.kernel.row: rows})
            last = fn.variable(1)
            with fn.loop(0, rows.stop - rows.start) as row:
                last.set(fn.max(last.get(), fn.load(fn.at(ends, row, I32), I32).to(I64)))
            needed = ceil_div(last.get(), MOST_LANES) * MOST_LANES
            with fn.when((needed < self.keys) & (self.keys < 2**31)):
                with fn.when(self.verdict[0].eq(_UNKNOWN)):
                    packed = ceil_div(self.keys, self.tile.width) * self.tile.width * self.depth
                    self.verdict[0] = (
                        self._is_moderate(self.panels, packed)
                        & self._is_moderate(self.values, self.keys * self.value_pitch)
                    ).to(I64)
                is_safe = self._is_moderate(self.queries, (rows.stop - rows.start) * self.depth)
                count.set(fn.select(is_safe & self.verdict[0].eq(1), needed, self.keys))
        return count.get()

    def _is_moderate(self, numbers: Value, count: Value) -> Value:
        body = partial(_test_moderation, self.tile.lanes)
        return self.fn.call_routine("is_moderate", BIT, [numbers, count], body)

    def _score(self, rows: Value, keys: Span, packs: Value) -> None:
        fn, width = self.fn, self.tile.width
        for rounded in self._ways():
            if rounded:
                rounded.take_queries(self.queries, rows)
        with fn.loop(keys.start, keys.stop, width) as key:
            stage = partial(self._stage_keys, key)
            source = transposed_source(self.micro, stage, self.depth, packs & (self.depth > 0))
            multiply = source.open(partial(self._key_panel, key))
            scores = Matrix(fn.at(self.scores, key, self.element), self.score_pitch)
            for rounded in self._ways():
                if rounded:
                    with fn.when(packs):
                        rounded.take_keys(self._key_panel(key), key)
                    rounded.score(rows, key, scores)
                else:
                    multiply(RowTile(0, rows, Matrix(self.queries, self.depth), scores))

    def _key_panel(self, first: Value) -> Value:
        offset = self.fn.select(self.streams, 0, first * self.depth)
        return self.fn.at(self.panels, offset, self.element)

    def _stage_keys(self, first: Value) -> Matrix:
        """Writes the keys of one panel as rows, with zeros after the last key."""
        fn, task, tile, element, depth = self.fn, self.task, self.tile, self.element, self.depth
        end = fn.min(first + tile.width, self.keys)
        with fn.when(end - first < tile.width):
            fn.zero(self.staged, depth * (tile.width * element.bytes))
        task.pointers[self.kernel.keys] = fn.at(self.staged, -(first * depth), element)
        emit_nest(task, task.sizes, self.kernel.k, {self.kernel.key: Span(first, end)})
        return Matrix(self.staged, depth)

    def _weigh(self, rows: Span, keys: Value) -> None:
        kernel, sizes = self.kernel, self.task.sizes
        whole = Span.over(kernel.key, sizes)
        # With either hook, every loop but that of the rows is one over the keys.
        granule = 1 if kernel.live else math.gcd(whole.granule, MOST_LANES)
        needed = Span(whole.start, keys, granule, whole.most)
        others = needed if kernel.visible or kernel.live else None
        with self.fn.loop(rows.start, rows.stop, opaque=True) as row:
            self._prefetch_next_head(row)
            one = Span(row, row + 1)
            NestEmitter(
                self.task,
                lambda loop, _: one if loop.axis is kernel.row and not loop.reduction else others,
            ).emit(schedule(kernel.weigh, kernel.weigh.axes), sizes)

    def _prefetch_next_head(self, row: Value) -> None:
        """A short head spends much of its time waiting for rows that lie pages apart."""
        kernel, fn, sizes = self.kernel, self.fn, self.task.sizes.inner()
        with fn.when(self.keys <= _MOST_PREFETCHED_KEYS):
            bind_flat(sizes, kernel.batch, self.head + 1)
            hooks = (kernel.q, kernel.k, kernel.v, kernel.epilogue)
            for hook in (hook for hook in hooks if len(hook.axes) == 2):
                line, column = hook.axes
                if isinstance(column.extent, int) and column.extent <= _WIDEST_PREFETCHED:
                    sizes.values[line], sizes.values[column] = row, fn.constant(0, I64)
                    prefetch_row(
                        self.task, sizes, hook, (line, column), column.extent, kernel.private
                    )

    def _mix(self, rows: Value, keys: Span, packs: Value) -> None:
        kernel, task, fn, element = self.kernel, self.task, self.fn, self.element
        pitch, every = self.value_pitch, fn.max(keys.stop, keys.start + 1)
        block = fn.select(self.streams, _STREAMED_VALUES, fn.constant(SUMMED_AT_ONCE, I64))
        with fn.loop(keys.start, every, block) as first:
            count, adds = fn.max(fn.min(block, keys.stop - first), 0), first - keys.start
            values = fn.at(self.values, fn.select(self.streams, 0, first * pitch), element)
            with fn.when(packs & (count > 0)):
                if kernel.value_pitch != kernel.column.extent:  # stale subnormals would be slow
                    fn.zero(values, count * pitch * element.bytes)
                task.pointers[kernel.values] = fn.at(values, -(first * pitch), element)
                emit_nest(task, task.sizes, kernel.v, {kernel.key: Span(first, first + count)})
            weights = Matrix(fn.at(self.scores, first, element), self.score_pitch)
            for rounded in self._ways():
                if rounded:
                    with fn.when(packs):
                        rounded.take_values(values, first, count)
                    rounded.mix(rows, weights, first, count, self.sums)
                    continue
                with fn.loop(0, pitch, self.tile.width) as column:
                    panel, part = (
                        Matrix(fn.at(x, column, element), pitch) for x in (values, self.sums)
                    )
                    self.micro.call(rows, count, weights, panel, part, adds)


def _test_moderation(lanes: int, fn: Function) -> None:
    """The routine returns whether `count` numbers are all below `MODERATE` in magnitude."""
    numbers, count = fn.parameters
    with fn.loop(0, count, lanes) as start:
        mask = lanes_below(count - start, lanes)
        part = fn.load(fn.at(numbers, start, F32), F32.times(lanes), mask)
        with fn.when(fn.any(~(fn.intrinsic("fabs", part) < MODERATE))):
            fn.ret(0)
    fn.ret(1)
