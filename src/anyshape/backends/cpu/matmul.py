"""The CPU's matmul template. A task multiplies one block of rows by one panel.

Tasks are numbered panel by panel within a block, and a thread takes them in order. So it stages
a block once, and while it multiplies by one panel it prefetches the next.
"""

from __future__ import annotations

import math

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.counting import bind_flat, count_of, row_tiles
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.panel_readers import Addressed, Columns, Matrix
from anyshape.backends.cpu.panel_sources import (
    PanelSource,
    RowTile,
    StridedPart,
    columns_source,
    rows_source,
    stored_source,
)
from anyshape.backends.cpu.points import Span
from anyshape.backends.cpu.prefetching import prefetch_row
from anyshape.backends.cpu.rows import Row
from anyshape.backends.cpu.strided_panels import StridedPacker
from anyshape.backends.cpu.upcoming_rows import upcoming_rows
from anyshape.backends.llvm.ir import I64, Value
from anyshape.dims import Size, floordiv
from anyshape.loops import MatmulKernel, Nest
from anyshape.tiling.matmul import MatmulPlan, most_dot_rows, plan_matmul, round_up, tile_of_width

_MOST_WAITING_ROWS = 2  # more take longer to multiply than their weights take to arrive
_SHORT_SUM, _LONG_ROW = 32, 1024


def emit_matmul(kernel: MatmulKernel, entry: KernelFunction, new_task: NewTask) -> None:
    tile, task = tile_of_width(entry.target, kernel.dot.sum.itemsize, kernel.width), new_task()
    micro = MicroKernel(tile, kernel.dot, kernel.format)
    plan = task.adopt(entry, _plan(kernel, entry, micro))
    _emit_task(kernel, task, micro, plan)
    tasks = count_of(entry, kernel.batch) * entry.sizes(plan.row_blocks * plan.panels)
    task.launch(entry, tasks, entry.sizes(plan.threads))


def _plan(kernel: MatmulKernel, function: KernelFunction, micro: MicroKernel) -> MatmulPlan:
    # Staged rows should fit the cache, unless each further block means packing all panels again.
    named = function.sizes.named
    is_staged = isinstance(kernel.a, Nest) and not (kernel.lines or kernel.runs)
    unit = -(-(kernel.runs.length if kernel.runs else kernel.format.block) // kernel.dot.terms)
    batch = named("batch", count_of(function, kernel.batch))
    rows, columns = named("rows", kernel.row.extent), named("columns", kernel.column.extent)
    steps = floordiv(named("inner", kernel.inner), kernel.dot.terms)
    return plan_matmul(
        function.target,
        micro.tile,
        is_staged,
        batch,
        rows,
        columns,
        steps,
        function.threads,
        kernel.lines.unit(micro.tile.lanes) if kernel.lines else unit,
    )


def _emit_task(kernel: MatmulKernel, task: Task, micro: MicroKernel, plan: MatmulPlan) -> None:
    fn, sizes = task.fn, task.sizes
    element, width, a_element = micro.element, kernel.width, scalars.memory_type(kernel.dot.left)
    panels, row_blocks, block_rows = map(sizes, (plan.panels, plan.row_blocks, plan.block_rows))
    block_inner = sizes(plan.block_inner * kernel.dot.terms)
    block, panel = task.number / panels, _panel(kernel, task, plan)
    bind_flat(sizes, kernel.batch, block / row_blocks)
    top, left = block % row_blocks * block_rows, panel * width
    bottom = fn.min(top + block_rows, sizes(kernel.row.extent))
    a = _left_operand(kernel, task, micro, plan.block_rows, Span(top, bottom), panels)
    sums = task.scratch(plan.block_rows * width * element.bytes)
    whole = Span.over(kernel.column, sizes)
    granule, most = math.gcd(width, whole.granule), min(width, whole.most or width)
    columns = Span(left, fn.min(left + width, whole.stop), granule, most)
    if whole.most and (whole.most <= width or granule == width):  # all panels are alike
        columns = Span(left, left + most, most, most, is_exact=True)
    packed_terms = round_up(plan.block_inner, micro.tile.lanes if kernel.lines else 1)
    upcoming = upcoming_rows(kernel, task, Span(top, bottom), panel, panels)
    start, stop = _segment(kernel, task)

    with fn.loop(start, fn.max(stop, start + 1), block_inner, opaque=True) as k:
        count = fn.min(block_inner, stop - k)
        source = _right_operand(kernel, task, micro, panel, Span(k, k + count), bottom - top)
        multiply = source.open(lambda: task.scratch(packed_terms * width * element.bytes))
        with row_tiles(fn, top, bottom, micro.tile.rows) as (number, first, end):
            rows: Matrix | Columns | Addressed
            if isinstance(a, Addressed):
                rows = a._replace(pointer=fn.at(a.pointer, k / a.length * a.stride + first, I64))
            elif isinstance(a, Columns):
                rows = a._replace(pointer=fn.at(a.pointer, k * a.stride + first, a_element))
            else:
                rows = Matrix(fn.at(a.pointer, first * a.stride + k, a_element), a.stride)
            # Sums that are finished at once can all use the same lines of the cache.
            c = fn.at(
                sums, fn.select(stop - start > block_inner, (first - top) * width, 0), element
            )
            is_last = k + count >= stop
            with fn.when(is_last):
                _prefetch_epilogue(kernel, task, Span(first, end), left)
            ahead = upcoming.share(number, first, end) if upcoming else None
            multiply(RowTile(number, end - first, rows, Matrix(c, width), k - start, ahead))
            with fn.when(is_last):
                task.pointers[kernel.tile] = fn.at(c, -(first * width + left), element)
                spans = {kernel.row: Span(first, end), kernel.column: columns}
                emit_nest(task, sizes, kernel.epilogue, spans)


def _segment(kernel: MatmulKernel, task: Task) -> tuple[Value, Value]:
    """Returns the first and the end of the terms that the task sums."""
    if not kernel.segment:
        return task.fn.constant(0, I64), task.sizes(kernel.inner)
    bounds = Row.private(task, kernel.segment.stores[0].buffer, 2)
    emit_nest(task, task.sizes, kernel.segment, {})
    return bounds[0], bounds[1]


def _panel(kernel: MatmulKernel, task: Task, plan: MatmulPlan) -> Value:
    """In every other turn of a loop, each thread goes through its share of the panels backwards.

    So a few rows, which wait for their weights, begin with those that the cache still has.
    """
    fn, sizes, number, count = task.fn, task.sizes, task.number, task.count
    panels = sizes(plan.panels)
    if kernel.turn == 0:
        return number % panels
    threads = fn.min(sizes(plan.threads), count)
    owner = ((number + 1) * threads - 1) / count
    mirrored = count * owner / threads + count * (owner + 1) / threads - 1 - number
    waits = count.eq(panels) & (sizes(kernel.row.extent) <= _MOST_WAITING_ROWS)
    return fn.select(waits & (sizes(kernel.turn) & 1).ne(0), mirrored, number % panels)


def _right_operand(
    kernel: MatmulKernel, task: Task, micro: MicroKernel, panel: Value, terms: Span, rows: Value
) -> PanelSource:
    """Returns the source of these `terms` of a panel, for a task of `rows` rows."""
    fn, sizes, format, lines = task.fn, task.sizes, kernel.format, kernel.lines
    element, width = scalars.memory_type(format.dtype), kernel.width
    count = terms.stop - terms.start
    b = fn.at(task.pointers[kernel.b.buffer], sizes(kernel.b.offset), element)
    stride = sizes(kernel.b.stride)
    if lines is None:
        offset = panel * stride + terms.start / format.block * (format.block_elements * width)
        return stored_source(micro, fn.at(b, offset, element), count, rows)

    def at(k: Value | int, column: Value) -> Value:
        return fn.at(b, column * stride + k if lines.are_columns else stride * k + column, element)

    left, inner = panel * width, sizes(kernel.inner)
    following = fn.select(terms.stop < inner, at(terms.stop, left), at(0, left + width))
    columns = fn.min(sizes(kernel.column.extent) - left, width)
    part = StridedPart(Matrix(at(terms.start, left), stride), count, columns, following)
    if not lines.are_columns:
        return rows_source(micro, lines, part, rows)
    return columns_source(micro, lines, part, rows, _is_short(kernel, task))


def _is_short(kernel: MatmulKernel, task: Task) -> Value:
    """The task's own rows must not decide this, since they depend on the number of threads."""
    sizes = task.sizes.inner()
    return sizes(kernel.row.extent) <= sizes(most_dot_rows(sizes.named("inner", kernel.inner)))


def _prefetch_epilogue(kernel: MatmulKernel, task: Task, rows: Span, left: Value) -> None:
    """Prefetches the lines that a tile's epilogue will touch, while the tile is multiplied."""
    fn, sizes = task.fn, task.sizes.inner()
    # A short sum ends before its lines could arrive, so in a long row it asks for later ones.
    if kernel.inner in range(_SHORT_SUM) and kernel.column.extent not in range(_LONG_ROW):
        left += 2 * kernel.width
    sizes.values[kernel.column], axes = left, (kernel.row, kernel.column)
    with fn.loop(rows.start, rows.stop, opaque=True) as row:
        sizes.values[kernel.row] = row
        prefetch_row(task, sizes, kernel.epilogue, axes, kernel.width, kernel.private)


def _left_operand(
    kernel: MatmulKernel,
    task: Task,
    micro: MicroKernel,
    block_rows: Size,
    rows: Span,
    panels: Value,
) -> Matrix | Columns | Addressed:
    """Stages `rows` if they are not read in place. The result's pointer is that of row 0."""
    fn, sizes, element = task.fn, task.sizes, scalars.memory_type(kernel.staged.dtype)
    if not isinstance(kernel.a, Nest):
        start = fn.at(task.pointers[kernel.a.buffer], sizes(kernel.a.offset), element)
        return (Columns if kernel.a.is_transposed else Matrix)(start, sizes(kernel.a.stride))
    inner = sizes(kernel.inner)
    is_new = (task.previous < 0) | (task.previous / panels).ne(task.number / panels)
    if runs := kernel.runs:
        table = task.scratch(block_rows * floordiv(kernel.inner, runs.length) * I64.bytes)
        task.pointers[kernel.staged] = fn.at(table, -rows.start, I64)
        pitch = sizes.values[runs.PITCH] = sizes(block_rows)
        with fn.when(is_new):
            emit_nest(task, sizes, kernel.a, {kernel.row: rows})
        return Addressed(task.pointers[kernel.staged], pitch, fn.constant(runs.length, I64))
    staged = task.scratch(block_rows * kernel.inner * element.bytes)
    task.pointers[kernel.staged] = fn.at(staged, -(rows.start * inner), element)
    with fn.when(is_new & (inner > 0)):
        emit_nest(task, sizes, kernel.a, {kernel.row: rows})
        if kernel.lines and kernel.lines.taps > 1:
            with fn.when(_is_short(kernel, task)):
                StridedPacker(micro, kernel.lines).reorder(staged, (rows.stop - rows.start) * inner)
    return Matrix(task.pointers[kernel.staged], inner)
