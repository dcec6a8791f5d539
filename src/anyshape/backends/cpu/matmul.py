"""The matmul template. A task is one block of rows times one panel.

Tasks are numbered panel by panel within a block, and a thread takes them in order. So it stages
a block once, and while it multiplies by one panel it prefetches the next.
"""

from __future__ import annotations

import math

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.llvm import I64, Value
from anyshape.backends.cpu.micro_kernel import Matrix, Prefetch, lines_per_row, multiply
from anyshape.backends.cpu.nests import Span, emit_nest
from anyshape.backends.cpu.templates import bind_flat, ceil_div, count_of, row_tiles
from anyshape.dims import Size
from anyshape.loops import MatmulKernel, Nest
from anyshape.tiling.matmul import MatmulPlan, Tile, plan_matmul, tile_of_width


def emit_matmul(kernel: MatmulKernel, entry: KernelFunction, new_task: NewTask) -> None:
    tile, task = tile_of_width(entry.target, kernel.dtype.itemsize, kernel.width), new_task()
    _emit_task(kernel, task, tile)
    plan = _plan(kernel, entry, tile)
    tasks = count_of(entry, kernel.batch) * entry.sizes(plan.row_blocks * plan.panels)
    task.launch(entry, tasks, entry.sizes(plan.threads))


def _plan(kernel: MatmulKernel, function: KernelFunction, tile: Tile) -> MatmulPlan:
    named = function.sizes.named
    return plan_matmul(
        function.target,
        tile,
        isinstance(kernel.a, Nest),
        named("batch", count_of(function, kernel.batch)),
        named("rows", kernel.row.extent),
        named("columns", kernel.column.extent),
        named("inner", kernel.inner),
        function.threads,
    )


def _emit_task(kernel: MatmulKernel, task: Task, tile: Tile) -> None:
    fn, sizes, plan = task.fn, task.sizes, _plan(kernel, task, tile)
    element, width = scalars.memory_type(kernel.dtype), tile.width
    panels, row_blocks, block_rows, block_inner = map(
        sizes, (plan.panels, plan.row_blocks, plan.block_rows, plan.block_inner)
    )
    inner, block, panel = sizes(kernel.inner), task.number / panels, task.number % panels
    bind_flat(sizes, kernel.batch, block / row_blocks)
    top = block % row_blocks * block_rows
    bottom = fn.min(top + block_rows, sizes(kernel.row.extent))
    a = _left_operand(kernel, task, plan.block_rows, Span(top, bottom), panels)
    b = fn.at(
        task.pointers[kernel.panels.buffer],
        sizes(kernel.panels.offset) + panel * inner * width,
        element,
    )
    sums = task.scratch(plan.block_rows * width * element.bytes)
    whole = Span.over(kernel.column, sizes)
    left = panel * width
    columns = Span(
        left,
        fn.min(left + width, whole.stop),
        math.gcd(width, whole.granule),
        min(width, whole.most or width),
    )

    # Each row tile prefetches its share of the next block of the panels.
    tiles = ceil_div(bottom - top, tile.rows)
    step = ceil_div(fn.constant(width * element.bytes // lines_per_row(tile, element), I64), tiles)
    with fn.loop(0, fn.max(inner, 1), block_inner) as k:
        count = fn.min(block_inner, inner - k)
        b_block = fn.at(b, k * width, element)
        with row_tiles(fn, top, bottom, tile.rows) as (number, first, end):
            # Sums that are finished at once can all use the same lines of the cache.
            c = fn.at(sums, fn.select(inner > block_inner, (first - top) * width, 0), element)
            rows = Matrix(fn.at(a.pointer, first * a.stride + k, element), a.stride)
            ahead = Prefetch(
                fn.at(b_block, count * width + number * count * width / tiles, element), step
            )
            multiply(
                fn,
                element,
                tile,
                end - first,
                count,
                rows,
                Matrix(b_block, width),
                Matrix(c, width),
                k,
                ahead,
            )
            with fn.when(k + count >= inner):
                task.pointers[kernel.tile] = fn.at(c, -(first * width + left), element)
                emit_nest(
                    task,
                    sizes,
                    kernel.epilogue,
                    {kernel.row: Span(first, end), kernel.column: columns},
                )


def _left_operand(
    kernel: MatmulKernel, task: Task, block_rows: Size, rows: Span, panels: Value
) -> Matrix:
    """With its pointer at row 0, wherever the rows at hand are."""
    fn, sizes, element = task.fn, task.sizes, scalars.memory_type(kernel.dtype)
    if not isinstance(kernel.a, Nest):
        return Matrix(
            fn.at(task.pointers[kernel.a.buffer], sizes(kernel.a.offset), element),
            sizes(kernel.a.stride),
        )
    inner = sizes(kernel.inner)
    staged = task.scratch(block_rows * kernel.inner * element.bytes)
    task.pointers[kernel.staged] = fn.at(staged, -(rows.start * inner), element)
    is_new = (task.previous < 0) | (task.previous / panels).ne(task.number / panels)
    with fn.when(is_new & (inner > 0)):
        emit_nest(task, sizes, kernel.a, {kernel.row: rows})
    return Matrix(task.pointers[kernel.staged], inner)
