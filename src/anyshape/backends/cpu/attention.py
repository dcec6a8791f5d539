"""The attention template. A task is a block of the queries of one head.

A thread packs a head's keys and values once. Scores exist for one tile of rows at a time, so
memory is linear in the length, and the row-wise work between the products runs in the cache.
"""

from __future__ import annotations

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.micro_kernel import Matrix, MicroKernel
from anyshape.backends.cpu.nests import Span, emit_nest
from anyshape.backends.cpu.templates import bind_flat, count_of, row_tiles
from anyshape.backends.native.llvm import I64, PTR, VOID, Module, Type, Value
from anyshape.loops import AttentionKernel
from anyshape.tiling.matmul import AttentionPlan, Tile, attention_tile, plan_attention


def emit_attention(kernel: AttentionKernel, entry: KernelFunction, new_task: NewTask) -> None:
    tile, task = attention_tile(entry.target, kernel.dtype.itemsize), new_task()
    _emit_task(kernel, task, tile)
    plan, fn = _plan(kernel, entry, tile), entry.fn
    tasks = count_of(entry, kernel.batch) * entry.sizes(plan.row_blocks)
    task.launch(
        entry, fn.select(entry.sizes(kernel.column.extent) > 0, tasks, 0), entry.sizes(plan.threads)
    )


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


def _emit_task(kernel: AttentionKernel, task: Task, tile: Tile) -> None:
    fn, sizes, plan = task.fn, task.sizes, _plan(kernel, task, tile)
    element = scalars.memory_type(kernel.dtype)
    depth, keys, score_pitch, value_pitch = map(
        sizes, (kernel.depth, kernel.key.extent, kernel.score_pitch, kernel.value_pitch)
    )
    row_blocks, block_rows = sizes(plan.row_blocks), sizes(plan.block_rows)
    head, micro = task.number / row_blocks, MicroKernel(tile, kernel.dtype, kernel.dtype)
    bind_flat(sizes, kernel.batch, head)
    queries = task.scratch(tile.rows * kernel.depth * element.bytes)
    scores = task.scratch(tile.rows * kernel.score_pitch * element.bytes)
    sums = task.scratch(tile.rows * kernel.value_pitch * element.bytes)
    # The transposition writes whole squares, so the last may reach past the last panel.
    panels = task.scratch(
        (kernel.score_pitch * kernel.depth + tile.lanes * tile.width) * element.bytes
    )
    values = task.pointers[kernel.values] = task.scratch(
        kernel.key.extent * kernel.value_pitch * element.bytes
    )
    with fn.when((task.previous < 0) | (task.previous / row_blocks).ne(head)):
        _pack_keys(kernel, task, tile, panels)
        if kernel.value_pitch != kernel.column.extent:  # stale subnormal numbers would be slow
            fn.zero(values, keys * value_pitch * element.bytes)
        emit_nest(task, sizes, kernel.v, {})

    top = task.number % row_blocks * block_rows
    bottom = fn.min(top + block_rows, sizes(kernel.row.extent))
    with row_tiles(fn, top, bottom, tile.rows) as (_, first, end):
        rows = {kernel.row: Span(first, end)}
        for buffer, memory, pitch in (
            (kernel.queries, queries, depth),
            (kernel.scores, scores, score_pitch),
            (kernel.tile, sums, value_pitch),
        ):
            task.pointers[buffer] = fn.at(memory, -(first * pitch), element)
        with fn.when(depth > 0):
            emit_nest(task, sizes, kernel.q, rows)
        with fn.loop(0, keys, tile.width) as key:
            panel, part = fn.at(panels, key * depth, element), fn.at(scores, key, element)
            micro.call(
                end - first,
                depth,
                Matrix(queries, depth),
                Matrix(panel, tile.width),
                Matrix(part, score_pitch),
            )
        with fn.when(keys > 0):
            emit_nest(task, sizes, kernel.weigh, rows)
        with fn.loop(0, value_pitch, tile.width) as column:
            panel, part = fn.at(values, column, element), fn.at(sums, column, element)
            micro.call(
                end - first,
                keys,
                Matrix(scores, score_pitch),
                Matrix(panel, value_pitch),
                Matrix(part, value_pitch),
            )
        emit_nest(task, sizes, kernel.epilogue, rows)


def _pack_keys(kernel: AttentionKernel, task: Task, tile: Tile, panels: Value) -> None:
    """Stages one panel's keys as rows, and transposes them in registers."""
    fn, sizes, element = task.fn, task.sizes.inner(), scalars.memory_type(kernel.dtype)
    depth, keys = sizes(kernel.depth), sizes(kernel.key.extent)
    staged = task.scratch((tile.width * kernel.depth + tile.lanes) * element.bytes)
    with fn.when(depth > 0), fn.loop(0, keys, tile.width) as first:
        end = fn.min(first + tile.width, keys)
        with fn.when(end - first < tile.width):
            fn.zero(staged, depth * (tile.width * element.bytes))
        task.pointers[kernel.keys] = fn.at(staged, -(first * depth), element)
        emit_nest(task, sizes, kernel.k, {kernel.key: Span(first, end)})
        with fn.loop(0, depth, tile.lanes) as d, fn.loop(0, tile.width, tile.lanes) as key:
            source = fn.at(staged, key * depth + d, element)
            target = fn.at(panels, first * depth + d * tile.width + key, element)
            fn.call(
                _transposer(fn.module, element, tile.lanes),
                VOID,
                [source, depth, target, tile.width],
            )


def _transposer(module: Module, element: Type, lanes: int) -> str:
    """A function (source, stride, target, stride) that transposes one square of vectors."""
    name = f"transpose_{element.times(lanes).suffix}"
    if name not in module.functions:
        fn = module.function(name, VOID, [PTR, I64, PTR, I64])
        source, source_stride, target, target_stride = fn.parameters
        rows = [
            fn.load(fn.at(source, source_stride * n, element), element.times(lanes))
            for n in range(lanes)
        ]
        half = lanes // 2
        zips = [
            [side * lanes + start + n for n in range(half) for side in (0, 1)]
            for start in (0, half)
        ]
        for _ in range(lanes.bit_length() - 1):  # this many perfect shuffles are a transposition
            rows = [
                fn.shuffle(rows[n], rows[n + half], picks) for n in range(half) for picks in zips
            ]
        for n, row in enumerate(rows):
            fn.store(fn.at(target, target_stride * n, element), row)
    return name
