"""The matmul template. A task is one block of rows times one panel.

Tasks are numbered panel by panel within a block, and a thread takes them in order. So it stages
a block once, and while it multiplies by one panel it prefetches the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.block_codes import DIRECT_ROWS, CodedPanel
from anyshape.backends.cpu.counting import bind_flat, ceil_div, count_of, row_tiles
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.micro_kernel import LINE_BYTES, Matrix, MicroKernel, Prefetch
from anyshape.backends.cpu.nests import Span, emit_nest
from anyshape.backends.llvm.ir import I64, Value
from anyshape.dims import Size, floordiv
from anyshape.loops import Load, MatmulKernel, Nest, Store
from anyshape.loops.access import is_plain, linear_in
from anyshape.loops.kernels import BlockCodes
from anyshape.loops.terms import walk
from anyshape.tiling.matmul import MatmulPlan, plan_matmul, tile_of_width

# From this many row tiles on, 16-bit weights are widened once and not by each tile, since most
# CPUs convert on the units that multiply. AMD's Zen has units to spare, and is faster without.
_WORTH_WIDENING = 16
# A single tile reads a panel as fast as memory gives it, and prefetches only this far ahead.
_STREAMING_BYTES = 1024

# Emits the product of one tile: (its number, its rows, the left operand, where the sums go).
_Multiply = Callable[[Value, Value, Matrix, Value], None]


@dataclass(frozen=True)
class _Terms:
    """A part of the inner axis, by which `rows` rows are multiplied."""

    first: Value
    count: Value
    rows: Value


def emit_matmul(kernel: MatmulKernel, entry: KernelFunction, new_task: NewTask) -> None:
    tile, task = tile_of_width(entry.target, kernel.dtype.itemsize, kernel.width), new_task()
    micro = MicroKernel(
        tile, kernel.dtype, kernel.dtype if kernel.codes else kernel.panels.buffer.dtype
    )
    plan = task.adopt(entry, _plan(kernel, entry, micro))
    _emit_task(kernel, task, micro, plan)
    tasks = count_of(entry, kernel.batch) * entry.sizes(plan.row_blocks * plan.panels)
    task.launch(entry, tasks, entry.sizes(plan.threads))


def _plan(kernel: MatmulKernel, function: KernelFunction, micro: MicroKernel) -> MatmulPlan:
    named, is_staged = function.sizes.named, isinstance(kernel.a, Nest)
    batch = named("batch", count_of(function, kernel.batch))
    rows, columns = named("rows", kernel.row.extent), named("columns", kernel.column.extent)
    steps = floordiv(named("inner", kernel.inner), micro.group)
    return plan_matmul(
        function.target,
        micro.tile,
        is_staged,
        batch,
        rows,
        columns,
        steps,
        function.threads,
        kernel.codes.block if kernel.codes else 1,
    )


def _emit_task(kernel: MatmulKernel, task: Task, micro: MicroKernel, plan: MatmulPlan) -> None:
    fn, sizes = task.fn, task.sizes
    element, width = micro.element, kernel.width
    a_element, b_element = map(
        scalars.memory_type, (kernel.staged.dtype, kernel.panels.buffer.dtype)
    )
    panels, row_blocks, block_rows = map(sizes, (plan.panels, plan.row_blocks, plan.block_rows))
    inner, block_inner = sizes(kernel.inner), sizes(plan.block_inner * micro.group)
    block, panel = task.number / panels, task.number % panels
    bind_flat(sizes, kernel.batch, block / row_blocks)
    top, left = block % row_blocks * block_rows, panel * width
    bottom = fn.min(top + block_rows, sizes(kernel.row.extent))
    a = _left_operand(kernel, task, plan.block_rows, Span(top, bottom), panels)
    b_offset = sizes(kernel.panels.offset) + panel * sizes(kernel.panels.stride)
    b = fn.at(task.pointers[kernel.panels.buffer], b_offset, b_element)
    sums = task.scratch(plan.block_rows * width * element.bytes)
    whole = Span.over(kernel.column, sizes)
    granule, most = math.gcd(width, whole.granule), min(width, whole.most or width)
    columns = Span(left, fn.min(left + width, whole.stop), granule, most)

    with fn.loop(0, fn.max(inner, 1), block_inner, opaque=True) as k:
        count = fn.min(block_inner, inner - k)
        terms = _Terms(k, count, bottom - top)
        multiply = (
            _coded_block(task, micro, b, terms, kernel.codes, plan.block_inner)
            if kernel.codes
            else _plain_block(task, micro, b, terms, plan.block_inner)
        )
        with row_tiles(fn, top, bottom, micro.tile.rows) as (number, first, end):
            rows = Matrix(fn.at(a.pointer, first * a.stride + k, a_element), a.stride)
            # Sums that are finished at once can all use the same lines of the cache.
            c = fn.at(sums, fn.select(inner > block_inner, (first - top) * width, 0), element)
            is_last = k + count >= inner
            with fn.when(is_last):
                _prefetch_epilogue(kernel, task, Span(first, end), left)
            multiply(number, end - first, rows, c)
            with fn.when(is_last):
                task.pointers[kernel.tile] = fn.at(c, -(first * width + left), element)
                spans = {kernel.row: Span(first, end), kernel.column: columns}
                emit_nest(task, sizes, kernel.epilogue, spans)


def _plain_block(
    task: Task, micro: MicroKernel, panel: Value, terms: _Terms, most: Size
) -> _Multiply:
    fn, width, element = task.fn, micro.tile.width, scalars.memory_type(micro.right)
    stored = fn.at(panel, terms.first * width, element)
    tiles, size = ceil_div(terms.rows, micro.tile.rows), terms.count * width
    distance = fn.select(tiles > 1, size, _STREAMING_BYTES // element.bytes)

    def reading(kernel: MicroKernel, right: Value) -> _Multiply:
        step = ceil_div(
            fn.constant(LINE_BYTES * element.bytes // kernel.right.itemsize, I64), tiles
        )

        def multiply(number: Value, rows: Value, left: Matrix, sums: Value) -> None:
            # Each row tile prefetches its share of the next block of the panels.
            ahead = Prefetch(fn.at(stored, distance + number * size / tiles, element), step)
            kernel.call(
                rows,
                terms.count,
                left,
                Matrix(right, width),
                Matrix(sums, width),
                terms.first,
                ahead,
            )

        return multiply

    if not micro.widens or task.target.cpu.startswith("znver"):
        return reading(micro, stored)
    widened, is_tall = task.scratch(most * width * micro.element.bytes), tiles >= _WORTH_WIDENING
    with fn.when(is_tall):
        micro.widen(stored, size, widened)
    wide = reading(replace(micro, right=micro.dtype), widened)
    return _one_of(is_tall, wide, reading(micro, stored))


def _one_of(test: Value, then: _Multiply, otherwise: _Multiply) -> _Multiply:
    def multiply(number: Value, rows: Value, left: Matrix, sums: Value) -> None:
        for holds in test.fn.either(test):
            (then if holds else otherwise)(number, rows, left, sums)

    return multiply


def _coded_block(
    task: Task, micro: MicroKernel, panel: Value, terms: _Terms, codes: BlockCodes, most: Size
) -> _Multiply:
    fn, width, coded = task.fn, micro.tile.width, CodedPanel(micro.tile, codes)
    words = fn.at(panel, terms.first / codes.block * (codes.panel_rows * width), micro.element)
    decoded, is_direct = task.scratch(most * width * micro.element.bytes), terms.rows <= DIRECT_ROWS
    with fn.when(~is_direct):
        coded.decode(words, terms.count, decoded)

    def directly(_: Value, rows: Value, left: Matrix, sums: Value) -> None:
        coded.multiply(rows, terms.count, left, words, sums, terms.first)

    def from_cache(_: Value, rows: Value, left: Matrix, sums: Value) -> None:
        right = Matrix(decoded, width)
        micro.call(rows, terms.count, left, right, Matrix(sums, width), terms.first)

    return _one_of(is_direct, directly, from_cache)


def _prefetch_epilogue(kernel: MatmulKernel, task: Task, rows: Span, left: Value) -> None:
    """The lines that a tile's epilogue will touch arrive while the tile is multiplied."""
    fn, sizes = task.fn, task.sizes.inner()
    own_axes = {*kernel.batch, kernel.row, kernel.column}  # any other is that of a reduction
    sizes.values[kernel.column] = left
    with fn.loop(rows.start, rows.stop, opaque=True) as row:
        sizes.values[kernel.row] = row
        for term in walk(kernel.epilogue.stores):
            if (
                isinstance(term, Load | Store)
                and term.buffer is not kernel.tile
                and term.axes <= own_axes
                and is_plain(term.offset)
            ):
                along = linear_in(term.offset, kernel.column)
                if kernel.row in term.axes and along and along[0] == 1:
                    element = scalars.memory_type(term.dtype)
                    start = fn.at(task.pointers[term.buffer], sizes(term.offset), element)
                    for column in range(0, kernel.width, LINE_BYTES // element.bytes):
                        fn.prefetch(
                            fn.at(start, column, element), level=2, writes=isinstance(term, Store)
                        )


def _left_operand(
    kernel: MatmulKernel, task: Task, block_rows: Size, rows: Span, panels: Value
) -> Matrix:
    """With its pointer at row 0, wherever the rows at hand are."""
    fn, sizes, element = task.fn, task.sizes, scalars.memory_type(kernel.staged.dtype)
    if not isinstance(kernel.a, Nest):
        start = fn.at(task.pointers[kernel.a.buffer], sizes(kernel.a.offset), element)
        return Matrix(start, sizes(kernel.a.stride))
    inner = sizes(kernel.inner)
    staged = task.scratch(block_rows * kernel.inner * element.bytes)
    task.pointers[kernel.staged] = fn.at(staged, -(rows.start * inner), element)
    is_new = (task.previous < 0) | (task.previous / panels).ne(task.number / panels)
    with fn.when(is_new & (inner > 0)):
        emit_nest(task, sizes, kernel.a, {kernel.row: rows})
    return Matrix(task.pointers[kernel.staged], inner)
