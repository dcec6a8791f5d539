"""The scan template. Totals stay in registers, as float64 for floats, so that they do not drift."""

from __future__ import annotations

from dataclasses import replace

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.frame import KernelFunction, NewTask
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.points import Span
from anyshape.backends.cpu.rows import Row, each_row
from anyshape.graph.dtypes import FLOAT64, is_float
from anyshape.loops.functions import REDUCTIONS, identity_of
from anyshape.loops.row_kernels import ScanKernel

_TILE_ELEMENTS = 4096
_WORK_PER_STEP = 4


def emit_scan(kernel: ScanKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task, (buffer,), column = new_task(), kernel.private, kernel.column
    fn, dtype, columns = task.fn, buffer.dtype, column.extent if column else 1
    rounds = is_float(dtype) and kernel.kind in ("sum", "prod")
    wide = FLOAT64 if rounds else dtype
    lanes = task.target.lanes(4) if column else 0
    if column and isinstance(columns, int):
        lanes = min(lanes, 1 << (columns - 1).bit_length())
    # Only -0.0 leaves every first element as it is.
    identity = -0.0 if rounds and kernel.kind == "sum" else identity_of(kernel.kind, dtype)
    tile = Row.private(task, buffer, _TILE_ELEMENTS)
    carried = Row.scratch(task, scalars.memory_type(wide), kernel.pitch)
    work = kernel.step.extent * (kernel.pitch + _WORK_PER_STEP)
    with each_row(task, entry, kernel.rows, work, kernel.step.extent) as (row, sizes):
        length, pitch, stride = map(sizes, (kernel.step.extent, kernel.pitch, columns))
        blocks = kernel.rows[-1]
        left = sizes.values[blocks] * pitch
        width, steps = fn.min(pitch, stride - left), _TILE_ELEMENTS / pitch
        result = Row(task.pointers[kernel.result], tile.element)
        result = result.after(row / sizes(blocks.extent) * length * stride + left)
        with fn.loop(0, length, steps) as top:
            bottom = fn.min(top + steps, length)
            spans = {kernel.step: Span(top, bottom)}
            if column and kernel.pitch != columns:
                spans[column] = Span(left, left + width)
            task.pointers[buffer] = tile.after(-(top * pitch + left)).pointer
            if column:
                emit_nest(task, sizes, kernel.fill, spans)
            else:  # a load of one element would wait for a masked store to reach the cache
                one_by_one = replace(kernel.fill, ordered=frozenset([kernel.step]))
                for is_short in fn.either(length < task.target.lanes(4)):
                    emit_nest(task, sizes, one_by_one if is_short else kernel.fill, spans)
            with fn.loop(0, width, max(lanes, 1)) as first:
                is_whole = not lanes or (isinstance(columns, int) and columns % lanes == 0)
                mask = None if is_whole else lanes_below(width - first, lanes)
                before = scalars.from_memory(carried.load(first, lanes), wide)
                total = fn.variable(fn.select(top > 0, before, identity))
                with fn.loop(top, bottom) as step:
                    stored = tile.load((step - top) * pitch + first, lanes)
                    element = scalars.from_memory(stored, dtype).to(total.type)
                    total.set(scalars.apply(REDUCTIONS[kernel.kind], total.get(), element))
                    rounded = total.get().to(scalars.register_type(dtype))
                    result.store(step * stride + first, scalars.to_memory(rounded, dtype), mask)
                carried.store(first, scalars.to_memory(total.get(), wide))
